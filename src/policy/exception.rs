//! A compiled PolicyException.

use jiff::Timestamp;
use serde_json::Value;

use super::cel::Exemption;
use super::condition::Conditions;
use super::diagnostic::Diagnostic;
use super::filter::{Filters, Role};
use super::key::Key;
use super::pod_security::Exclusion;
use super::reader::{Node, Reader};
use crate::expr::glob::Glob;

pub(crate) struct Exception {
    pub(crate) key: Key,
    /// Each a policy as its [`Key`] is written, and globs on its rule names. Empty in an exception
    /// that cannot be read, which so exempts nothing.
    pub(super) covered: Vec<(String, Vec<Glob>)>,
    pub(crate) matches: Filters,
    pub(crate) conditions: Conditions,
    /// If there are any, only these are lifted from a `podSecurity` rule.
    pub(crate) pod_security: Vec<Exclusion>,
    /// Whether scans honour it too.
    pub(crate) background: bool,
    /// Whether its conditions may read `request.roles` or `request.clusterRoles`.
    pub(crate) reads_roles: bool,
    /// All that an exception of policies.kyverno.io says. The fields above are then empty.
    pub(crate) exemption: Option<Exemption>,
    /// By `expiresAt` or the TTL label, whichever comes first.
    pub(crate) expires: Option<Timestamp>,
    pub(super) problems: Vec<Diagnostic>,
    pub(super) warnings: Vec<Diagnostic>,
}

impl Exception {
    pub(super) fn compile(mut reader: Reader, document: &Value) -> Self {
        let root = Node::root(document);
        let nothing = serde_json::json!({});
        let spec = reader
            .spec(&root)
            .unwrap_or_else(|| root.child("spec", &nothing));
        reader.fields(
            &spec,
            &[
                "exceptions",
                "match",
                "conditions",
                "podSecurity",
                "background",
            ],
        );
        reader.read_background(&spec);
        let background = reader.background;
        reader.required(&spec, "exceptions");
        let mut covered = reader.each(&spec, "exceptions", |reader, item| {
            reader.fields(item, &["policyName", "ruleNames"]);
            reader.required(item, "ruleNames");
            let rules = reader.globs(item, "ruleNames");
            Some((reader.required_text(item, "policyName")?.to_owned(), rules))
        });
        let matches = reader.exception_match(&spec);
        // Conditions may use the context of whichever rule they are evaluated for.
        reader.rule.takes_any_variable = true;
        let conditions = reader.conditions(&spec, "conditions");
        let pod_security = spec
            .get("podSecurity")
            .and_then(|node| reader.adopt(&node, Exclusion::parse_list(node.value)));
        let expires = reader.end_of_ttl(&root);
        if !reader.rule.faults.is_empty() {
            covered.clear();
        }
        Self {
            key: reader.key,
            covered,
            matches,
            conditions,
            pod_security: pod_security.unwrap_or_default(),
            background,
            reads_roles: reader.rule.reads_roles,
            exemption: None,
            expires,
            problems: reader.problems,
            warnings: reader.warnings,
        }
    }

    pub(super) fn of_exemption(
        reader: Reader,
        exemption: Exemption,
        expires: Option<Timestamp>,
    ) -> Self {
        Self {
            key: reader.key,
            covered: Vec::new(),
            matches: Filters::default(),
            conditions: Conditions::default(),
            pod_security: Vec::new(),
            background: true,
            reads_roles: false,
            exemption: Some(exemption),
            expires,
            problems: reader.problems,
            warnings: reader.warnings,
        }
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|end| end <= Timestamp::now())
    }

    pub(super) fn covers(&self, policy: &Key, rule: &str) -> bool {
        if let Some(exemption) = &self.exemption {
            return exemption.covers(policy);
        }
        let names_rule = |rules: &[Glob]| rules.iter().any(|glob| glob.matches(rule));
        !policy.kind.is_cel()
            && (self.covered.iter())
                .any(|(name, rules)| names_rule(rules) && *name == policy.to_string())
    }
}

impl Reader {
    fn exception_match(&mut self, spec: &Node) -> Filters {
        let Some(node) = self.required(spec, "match") else {
            return Filters::default();
        };
        if node.value.is_object() && node.filled("any").or_else(|| node.filled("all")).is_none() {
            self.warn(
                &node.path,
                "this exempts nothing; an exception's filters go under `any` or `all`",
            );
            return Filters::default();
        }
        self.as_filters(&node, Role::Match)
    }
}

//! A compiled PolicyException.

use jiff::Timestamp;

use super::cel::Exemption;
use super::condition::Conditions;
use super::diagnostic::Diagnostic;
use super::filter::{FilterRole, Filters};
use super::key::Key;
use super::pod_security::Exclusion;
use super::reader::{Node, PolicyReader};
use crate::expr::glob::Glob;

pub(crate) struct Exception {
    pub(crate) key: Key,
    /// The policies that it names, as `namespace/name` or `name`, each with globs on rule names.
    pub(super) covered: Vec<(String, Vec<Glob>)>,
    pub(crate) matches: Filters,
    pub(crate) conditions: Conditions,
    /// If there are any, only these are lifted from a `podSecurity` rule.
    pub(crate) pod_security: Vec<Exclusion>,
    /// Whether scans honour it too.
    pub(crate) background: bool,
    /// Whether its conditions may read `request.roles` or `request.clusterRoles`.
    pub(crate) reads_roles: bool,
    /// Set for an exception of policies.kyverno.io, which uses none of the fields above but `key`.
    pub(crate) exemption: Option<Exemption>,
    /// By `expiresAt` or the TTL label, whichever comes first.
    pub(crate) expires: Option<Timestamp>,
    pub(crate) problems: Vec<Diagnostic>,
    pub(super) warnings: Vec<Diagnostic>,
}

impl Exception {
    pub(super) fn compile(mut reader: PolicyReader, root: &Node, spec: &Node) -> Self {
        let mut exception = Self {
            key: reader.key.clone(),
            covered: Vec::new(),
            matches: Filters::default(),
            conditions: Conditions::default(),
            pod_security: Vec::new(),
            background: true,
            reads_roles: false,
            exemption: None,
            expires: None,
            problems: Vec::new(),
            warnings: Vec::new(),
        };
        if reader.key.kind.is_cel() {
            exception.exemption = Some(reader.exemption(spec));
            exception.expires = reader.expiry(spec);
        } else {
            exception.read_classic(&mut reader, spec);
        }
        let ends = [exception.expires, reader.end_of_ttl(root)];
        exception.expires = ends.into_iter().flatten().min();
        // An exception that cannot be read exempts nothing, but keeps a policy from deleting.
        if !reader.rule.faults.is_empty() {
            exception.covered.clear();
            if let Some(exemption) = &mut exception.exemption {
                exemption.policies.retain(|(kind, _)| kind.deletes());
            }
        }
        (exception.problems, exception.warnings) = (reader.problems, reader.warnings);
        exception
    }

    fn read_classic(&mut self, reader: &mut PolicyReader, spec: &Node) {
        let fields = [
            "exceptions",
            "match",
            "conditions",
            "podSecurity",
            "background",
        ];
        reader.fields(spec, &fields);
        reader.read_background(spec);
        self.background = reader.background;
        reader.required(spec, "exceptions");
        self.covered = reader.each(spec, "exceptions", |reader, item| {
            reader.fields(item, &["policyName", "ruleNames"]);
            reader.required(item, "ruleNames");
            let rules = reader.globs(item, "ruleNames");
            Some((reader.required_text(item, "policyName")?.to_owned(), rules))
        });
        self.matches = reader.exception_match(spec).unwrap_or_default();
        // Conditions may use the context of whichever rule they are evaluated for.
        reader.rule.takes_any_variable = true;
        self.conditions = reader.conditions(spec, "conditions");
        self.reads_roles = reader.rule.reads_roles;
        self.pod_security = reader.pod_security_exclusions(spec, "podSecurity");
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|end| end <= Timestamp::now())
    }

    pub(super) fn covers(&self, policy: &Key, rule: &str) -> bool {
        if let Some(exemption) = &self.exemption {
            return exemption.covers(policy);
        }
        let names_rule = |rules: &[Glob]| rules.iter().any(|glob| glob.matches(rule));
        !(policy.kind.is_cel() || policy.kind.deletes())
            && (self.covered.iter())
                .any(|(name, rules)| names_rule(rules) && *name == policy.to_string())
    }
}

impl PolicyReader {
    fn exception_match(&mut self, spec: &Node) -> Option<Filters> {
        let node = self.required(spec, "match")?;
        if node.value.is_object() && node.filled("any").or_else(|| node.filled("all")).is_none() {
            let message = "this exempts nothing; an exception's filters go under `any` or `all`";
            self.warn(&node.path, message);
            return None;
        }
        Some(self.as_filters(&node, FilterRole::Exception))
    }
}

//! What the rules that run after a write, or on a schedule, have in common.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::filter::{Filter, Filters};
use super::reader::{Node, PolicyReader};
use super::rule::Rule;
use super::variables::{Tree, has_variable};
use crate::expr::glob::has_wildcard;
use crate::k8s::pointer::text;

/// Empty in a rule that runs at admission.
#[derive(Default)]
pub(crate) struct Background {
    /// Whether a write of a trigger fires the rule.
    pub(crate) fires_on_write: bool,
    /// Whether a pass over the existing triggers fires it, as under `generateExisting`.
    pub(crate) fires_on_existing: bool,
    pub(crate) skips_background_requests: bool,
    /// Whether a filter or a variable depends on who wrote the trigger.
    pub(crate) reads_user: bool,
    pub(crate) reads_old_object: bool,
    /// Whether it may draw a random value or read the clock.
    pub(crate) varies: bool,
    /// Of everything in the document that bears on this rule. It is the same in every process.
    pub(crate) digest: String,
    /// The kinds that it reads and writes, as far as the document spells them out.
    pub(crate) access: Vec<BackgroundAccess>,
}

/// Something that a rule does to objects of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BackgroundAccess {
    /// Empty where the rule gives only a kind.
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) subresource: String,
    /// `None` where it depends on the trigger, or is any.
    pub(crate) namespace: Option<String>,
    pub(crate) verbs: Vec<&'static str>,
    /// The place in the document, for a message.
    pub(crate) field: String,
}

/// Goes by the names of the functions, in JMESPath and in CEL, so it errs towards yes.
pub(super) fn may_vary(document: &str) -> bool {
    (["random(", "now(", "time_now_utc(", "time_since("].iter()).any(|call| document.contains(call))
}

/// What the `spec` of a ClusterPolicy or Policy says to its generate and mutate-existing rules.
#[derive(Default)]
pub(super) struct SpecSwitches {
    pub(super) generate_existing: bool,
    pub(super) mutate_existing: bool,
    pub(super) server_side_apply: bool,
    admission: bool,
    /// As JSON.
    match_conditions: String,
}

impl PolicyReader {
    pub(super) fn read_switches(&mut self, spec: &Node, admission: bool) {
        let conditions = spec.value.pointer("/webhookConfiguration/matchConditions");
        self.switches = SpecSwitches {
            generate_existing: self.flag(spec, "generateExisting") == Some(true),
            mutate_existing: self.flag(spec, "mutateExistingOnPolicyUpdate") == Some(true),
            server_side_apply: self.flag(spec, "useServerSideApply") == Some(true),
            admission,
            match_conditions: conditions.map(Value::to_string).unwrap_or_default(),
        };
    }

    /// Completes what was noted while a rule with triggers was read.
    pub(super) fn take_background(&mut self, rule: &Node, filters: [&Filters; 2]) -> Background {
        let (noted, switches) = (std::mem::take(&mut self.rule.background), &self.switches);
        let conditions = &switches.match_conditions;
        let whole = json!([
            rule.value,
            noted.fires_on_existing,
            switches.server_side_apply,
            switches.admission,
            conditions
        ]);
        let whole = whole.to_string();
        let background = Background {
            fires_on_write: switches.admission,
            skips_background_requests: rule.value.get("skipBackgroundRequests")
                != Some(&Value::Bool(false)),
            reads_user: noted.reads_user
                || (filters.iter()).any(|it| it.filters.iter().any(Filter::names_identity))
                || self.rule.reads_roles && whole.contains("userInfo")
                || conditions.contains("userInfo")
                || conditions.contains("authorizer"),
            reads_old_object: noted.reads_old_object || conditions.contains("oldObject"),
            varies: may_vary(&whole),
            digest: hex::encode(Sha256::digest(&whole)),
            ..noted
        };
        if background.reads_user && background.fires_on_existing && rule.get("mutate").is_some() {
            let message =
                "existing triggers have no user; set mutateExistingOnPolicyUpdate to false";
            self.refuse_in_cluster(&rule.path, message);
        }
        background
    }

    /// The checks that span a policy's rules, if some of them have triggers.
    pub(super) fn check_triggered(&mut self, spec: &Node, rules: &mut [Rule]) {
        if !rules.iter().any(|rule| rule.body.has_triggers()) {
            return;
        }
        if !self.switches.admission {
            let message = "a generate or mutate rule is fired by writes; remove `admission: false`";
            self.refuse_in_cluster("spec.admission", message);
        }
        if let Some(found) = spec.get("generateExistingOnPolicyUpdate") {
            let message = "generateExistingOnPolicyUpdate is deprecated; use generateExisting";
            self.refuse_in_cluster(&found.path, message);
        }
        // As in Kyverno, one rule that needs a user keeps the whole policy from passes.
        if rules.iter().any(|rule| rule.background.reads_user) {
            for rule in rules {
                if std::mem::take(&mut rule.background.fires_on_existing) {
                    let message = format!(
                        "rule {} is not run on existing triggers, since the policy depends on who writes them",
                        rule.name
                    );
                    self.warn("spec.rules", message);
                }
            }
        }
    }

    /// `node` has the namespace, if any. A kind with a variable cannot be noted.
    pub(super) fn note_access(
        &mut self,
        node: &Node,
        (api_version, kind): (&str, &str),
        subresource: &str,
        verbs: &[&'static str],
    ) {
        let is_literal = |it: &&str| !it.is_empty() && !has_variable(it) && !has_wildcard(it);
        if !is_literal(&kind) || has_variable(api_version) {
            return;
        }
        let namespace = Some(text(node.value, "/namespace")).filter(is_literal);
        self.rule.background.access.push(BackgroundAccess {
            api_version: (Some(api_version).filter(is_literal).unwrap_or_default()).to_owned(),
            kind: kind.to_owned(),
            subresource: subresource.to_owned(),
            namespace: (self.key.namespace.clone()).or(namespace.map(str::to_owned)),
            verbs: verbs.to_vec(),
            field: node.path.clone(),
        });
    }

    /// A label selector whose keys and values may have variables.
    pub(super) fn selector_template(&mut self, parent: &Node) -> Option<Tree> {
        self.selector(parent, "selector")?;
        self.as_tree(&parent.get("selector")?)
    }
}

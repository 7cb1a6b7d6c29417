//! One compiled rule.

use std::sync::Arc;

use serde_json::Value;

use super::action::{Action, Actions};
use super::condition::Conditions;
use super::context::{Entry, ImageExtractor, declared_names};
use super::filter::{Filters, Role};
use super::mutation::Mutation;
use super::reader::{Node, Reader, RuleNotes};
use super::target::KindSelector;
use super::validation::{Check, Validation};
use super::variables::{Message, Tree, for_each_string};

const FIELDS: [&str; 13] = [
    "name",
    "match",
    "exclude",
    "context",
    "preconditions",
    "celPreconditions",
    "validate",
    "mutate",
    "generate",
    "verifyImages",
    "imageExtractors",
    "reportProperties",
    "skipBackgroundRequests",
];

/// How many of a rule's faults go into each of its errors. Its policy's status has them all.
pub(super) const FAULTS_TOLD: usize = 3;

/// The stage of admission in which a rule runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Mutate,
    Validate,
}

pub(crate) struct Rule {
    pub(crate) name: Arc<str>,
    pub(crate) phase: Phase,
    pub(crate) matches: Filters,
    pub(crate) excludes: Filters,
    pub(crate) actions: Actions,
    pub(crate) context: Vec<Entry>,
    pub(crate) image_extractors: Vec<ImageExtractor>,
    pub(crate) preconditions: Conditions,
    pub(crate) body: Body,
    pub(crate) report_properties: Vec<(String, Message)>,
    /// The path of the Pod template in a rule generated for controllers; otherwise empty.
    pub(crate) pod_template: Vec<String>,
    /// Whether a variable may read `request.roles` or `request.clusterRoles`.
    pub(crate) reads_roles: bool,
    /// Why a request to the API server that has no `default` is sure to fail.
    pub(crate) barred_call: Option<String>,
    /// Made once, so that a pass allocates nothing.
    pub(crate) pass_message: Arc<str>,
}

pub(crate) enum Body {
    Validate(Validation),
    Mutate {
        mutation: Mutation,
        /// Kyverno expands a rule without `foreach` as a whole, so a variable in its context or
        /// preconditions must resolve even where nothing uses it.
        expanded_first: Option<Tree>,
    },
    /// A rule that is broken or unsupported. It yields an error on all that it matches.
    Unrunnable {
        reason: String,
        /// False for a rule that would never have refused a request, such as `generate`, and
        /// for one that names no readable kind and so is reported on every write.
        guards: bool,
        /// Whether it is of a sort that has nothing to say about a deletion.
        ignores_deletion: bool,
    },
}

impl Rule {
    /// The rule of a CEL policy, which keeps its variables and conditions in its body.
    pub(super) fn plain(
        name: &str,
        phase: Phase,
        matches: Filters,
        excludes: Filters,
        body: Body,
    ) -> Self {
        Self {
            name: name.into(),
            phase,
            matches,
            excludes,
            actions: Actions::default(),
            context: Vec::new(),
            image_extractors: Vec::new(),
            preconditions: Conditions::default(),
            body,
            report_properties: Vec::new(),
            pod_template: Vec::new(),
            reads_roles: false,
            barred_call: None,
            pass_message: "success".into(),
        }
    }
}

impl Reader {
    /// Compiles a rule. `inherited` are faults of the policy that no rule can run with.
    pub(super) fn as_rule(
        &mut self,
        node: &Node,
        pod_template: &[String],
        inherited: &[String],
    ) -> Rule {
        let name = node.value.get("name").and_then(Value::as_str);
        self.rule = RuleNotes {
            name: name.map(str::to_owned),
            pod_template: pod_template.to_vec(),
            ..RuleNotes::default()
        };
        declared_names(node.value, &mut self.rule.context_names);
        self.fields(node, &FIELDS);
        self.required_text(node, "name");
        self.flag(node, "skipBackgroundRequests");
        let (matches, is_aimed) = self.matches(node);
        let excludes = self.excludes(node);
        let context = self.context(node);
        let image_extractors = self.image_extractors(node);
        let preconditions = self.conditions(node, "preconditions");
        let actions = self.rule_actions(node);
        let report_properties = self.report_properties(node);
        let body = self.body(node);
        self.check_rule(node, &matches);

        let mut notes = std::mem::take(&mut self.rule);
        notes
            .faults
            .extend(inherited.iter().take(FAULTS_TOLD).cloned());
        notes.faults.truncate(FAULTS_TOLD);
        let is_background_work = node.filled("generate").is_some()
            || node
                .get("mutate")
                .is_some_and(|m| m.filled("targets").is_some());
        let body = body
            .filter(|_| notes.faults.is_empty())
            .unwrap_or_else(|| Body::Unrunnable {
                reason: notes.faults.join("; "),
                guards: is_aimed && !is_background_work,
                ignores_deletion: ignores_deletion(node),
            });
        let name = name.unwrap_or(&node.path);
        let mutates = node.filled("mutate").is_some() && !is_background_work;
        Rule {
            name: name.into(),
            phase: if mutates || matches!(body, Body::Mutate { .. }) {
                Phase::Mutate
            } else {
                Phase::Validate
            },
            matches,
            excludes,
            actions,
            context,
            image_extractors,
            preconditions,
            pass_message: pass_message(name, &body).into(),
            body,
            report_properties,
            pod_template: notes.pod_template,
            reads_roles: notes.reads_roles,
            barred_call: notes.barred_call,
        }
    }

    /// The rule's `match`, and whether it tells what the rule is aimed at. One that cannot be read
    /// widens to all of the kinds that it mentions, or else to everything.
    fn matches(&mut self, rule: &Node) -> (Filters, bool) {
        let faults = self.rule.faults.len();
        let filters = self
            .required(rule, "match")
            .map(|found| self.as_filters(&found, Role::Match));
        if let Some(filters) = filters.filter(|_| self.rule.faults.len() == faults) {
            return (filters, true);
        }
        let mut kinds = Vec::new();
        mentioned_kinds(rule.value.get("match").unwrap_or(&Value::Null), &mut kinds);
        let is_aimed = !kinds.is_empty();
        kinds.extend(KindSelector::parse("*").filter(|_| !is_aimed));
        (Filters::of_kinds(kinds), is_aimed)
    }

    /// An `exclude` that cannot be read excludes nothing.
    fn excludes(&mut self, rule: &Node) -> Filters {
        let faults = self.rule.faults.len();
        let filters = rule
            .get("exclude")
            .map(|found| self.as_filters(&found, Role::Exclude));
        filters
            .filter(|_| self.rule.faults.len() == faults)
            .unwrap_or_default()
    }

    fn rule_actions(&mut self, rule: &Node) -> Actions {
        let validate = rule.get("validate");
        let mut actions = validate
            .map(|found| self.actions(&found, "failureAction"))
            .unwrap_or_default();
        let verified = self.each(rule, "verifyImages", |reader, item| {
            reader.action(item, "failureAction")
        });
        let strictest = verified
            .iter()
            .max_by_key(|action| **action == Action::Enforce);
        actions.action = actions.action.or(strictest.copied());
        actions
    }

    fn report_properties(&mut self, rule: &Node) -> Vec<(String, Message)> {
        let parent = rule.get("reportProperties");
        (self.entries(rule, "reportProperties").into_iter())
            .filter_map(|(name, _)| Some((name.to_owned(), self.message(parent.as_ref()?, name)?)))
            .collect()
    }

    fn body(&mut self, rule: &Node) -> Option<Body> {
        for key in ["generate", "verifyImages"] {
            if let Some(found) = rule.filled(key) {
                self.unsupported(&found, &format!("rules with `{key}`"));
            }
        }
        if let Some(found) = rule.filled("celPreconditions")
            && rule.value.pointer("/validate/cel").is_none()
        {
            let message = "celPrecondition can only be used with validate.cel; use `preconditions`";
            self.broken(&found.path, message);
        }
        // The API server defaults a field into a `validate: {}` that says nothing.
        let says_something = |node: &Node| {
            let mut keys = node
                .value
                .as_object()
                .into_iter()
                .flat_map(|fields| fields.keys());
            !node.value.is_object() || keys.any(|key| key != "allowExistingViolations")
        };
        match (
            rule.get("validate").filter(says_something),
            rule.filled("mutate"),
        ) {
            (Some(validate), None) => self.as_validation(rule, &validate).map(Body::Validate),
            (None, Some(mutate)) => {
                let mutation = self.as_mutation(&mutate)?;
                let whole = ["context", "preconditions"].map(|key| rule.value.get(key).cloned());
                let expanded_first = Tree::unchecked(&Value::from_iter(whole)).filter(|tree| {
                    tree.template.as_literal().is_none()
                        && !matches!(mutation, Mutation::ForEach(_))
                });
                Some(Body::Mutate {
                    mutation,
                    expanded_first,
                })
            }
            (Some(_), Some(_)) => {
                self.broken(
                    &rule.path,
                    "a rule does one thing; split `mutate` and `validate` into two rules",
                );
                None
            }
            (None, None) => {
                if self.rule.faults.is_empty() {
                    self.broken(
                        &rule.path,
                        "no operation defined in the rule; add `validate` or `mutate`",
                    );
                }
                None
            }
        }
    }
}

fn ignores_deletion(rule: &Node) -> bool {
    let checks = ["pattern", "anyPattern", "podSecurity", "manifests"];
    let has_check = |validate: Node| checks.iter().any(|key| validate.get(key).is_some());
    let asserted = rule
        .value
        .pointer("/validate/assert")
        .and_then(Value::as_object);
    asserted.is_some_and(|tree| tree.keys().eq(["object"]))
        || rule.filled("verifyImages").is_some()
        || rule.get("validate").is_some_and(has_check)
}

fn mentioned_kinds(value: &Value, kinds: &mut Vec<KindSelector>) {
    for (key, field) in value.as_object().into_iter().flatten() {
        if key == "kinds" || key == "kind" && value.get("name").is_none() {
            for_each_string(field, &mut |text| {
                kinds.extend(KindSelector::parse(text).filter(|_| !text.contains("{{")));
            });
        } else {
            mentioned_kinds(field, kinds);
        }
    }
    for item in value.as_array().into_iter().flatten() {
        mentioned_kinds(item, kinds);
    }
}

fn pass_message(name: &str, body: &Body) -> String {
    match body {
        Body::Validate(Validation {
            check: Check::ForEach(_),
            ..
        }) => "rule passed".to_owned(),
        Body::Validate(Validation {
            check: Check::PodSecurity(_) | Check::Cel(_) | Check::Assert(_),
            ..
        }) => format!("Validation rule '{name}' passed."),
        _ => format!("validation rule '{name}' passed."),
    }
}

//! A compiled policy, and how a ClusterPolicy or Policy becomes one.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::action::{Action, Actions, FailurePolicy};
use super::autogen;
use super::cel::Program;
use super::checks::MAX_NAME;
use super::diagnostic::Diagnostic;
use super::key::Key;
use super::kind::{Enforcement, Phase};
use super::reader::{Node, PolicyReader};
use super::rule::Rule;
use crate::k8s::server_generated::LAST_APPLIED;

const FIELDS: [&str; 15] = [
    "rules",
    "admission",
    "background",
    "applyRules",
    "emitWarning",
    "failurePolicy",
    "validationFailureAction",
    "validationFailureActionOverrides",
    "webhookConfiguration",
    "webhookTimeoutSeconds",
    "schemaValidation",
    "useServerSideApply",
    "generateExisting",
    "generateExistingOnPolicyUpdate",
    "mutateExistingOnPolicyUpdate",
];

pub(crate) struct Policy {
    key: Key,
    annotations: BTreeMap<String, String>,
    settings: PolicySettings,
    /// The written rules, then the generated ones, and last those that pin images.
    rules: Box<[Rule]>,
    /// Kept as text, which is a fraction of the size of the tree.
    status: Box<str>,
    pub(super) problems: Vec<Diagnostic>,
    pub(super) warnings: Vec<Diagnostic>,
}

pub(super) struct PolicySettings {
    pub(super) admission: bool,
    pub(super) background: bool,
    pub(super) emits_warnings: bool,
    pub(super) stops_at_first_rule: bool,
    pub(super) failure_policy: FailurePolicy,
    pub(super) timeout_seconds: Option<u8>,
    pub(super) actions: Actions,
    pub(super) match_conditions: Option<Program>,
}

impl Policy {
    pub(super) fn compile(mut reader: PolicyReader, root: &Node, spec: &Node) -> Self {
        let mut settings = reader.settings(spec);
        let written = reader.each(spec, "rules", |_, rule| Some(rule.clone()));
        if written.is_empty() && reader.rule.faults.is_empty() {
            reader.warn(&spec.path_to("rules"), "the policy has no rules");
        }
        reader.check_rule_names(&written);
        // A setting that cannot be read may change what any rule means.
        let inherited = std::mem::take(&mut reader.rule.faults);

        let plan = autogen::plan(
            &written,
            &annotations(root.value),
            &reader.options.controllers,
        );
        let is_replaced =
            |rule: &Node| !plan.copies.is_empty() && autogen::is_generated(rule.value);
        let (mut rules, mut pinning) = (Vec::new(), Vec::new());
        for node in written.iter().filter(|rule| !is_replaced(rule)) {
            let read = |it: &mut PolicyReader| it.as_rule(node, &[], &inherited);
            let rule = read(&mut reader);
            reader.check_pinning(node, &rule, &settings.actions);
            pinning.extend(rule.pinning(|| reader.generated(read)));
            rules.push(rule);
        }
        for copy in &plan.copies {
            let node = copy.original.with(&copy.rule);
            let mut read = || reader.generated(|it| it.as_rule(&node, &copy.template, &inherited));
            let original = copy.original.value.get("name").and_then(Value::as_str);
            let rule = Rule {
                original: original.unwrap_or_default().into(),
                ..read()
            };
            pinning.extend(rule.pinning(read));
            rules.push(rule);
        }
        for (field, reason) in &plan.omissions {
            reader.warn(field, reason);
        }
        if !settings.admission && rules.iter().any(|rule| rule.phase == Phase::Mutate) {
            reader.refuse_in_cluster(
                "spec.admission",
                "a mutate rule runs only at admission; remove `admission: false`",
            );
        }
        reader.check_triggered(spec, &mut rules);
        rules.extend(pinning);
        settings.background = reader.background;
        Self::assemble(reader, root, settings, rules, &status(&written, &plan))
    }

    pub(super) fn assemble(
        mut reader: PolicyReader,
        root: &Node,
        settings: PolicySettings,
        rules: Vec<Rule>,
        status: &Value,
    ) -> Self {
        reader.warn_of_ttl(root);
        Self {
            key: reader.key,
            annotations: annotations(root.value),
            settings,
            rules: rules.into(),
            status: status.to_string().into(),
            problems: reader.problems,
            warnings: reader.warnings,
        }
    }

    pub(crate) fn key(&self) -> &Key {
        &self.key
    }

    pub(crate) fn has_problems(&self) -> bool {
        !self.problems.is_empty()
    }

    pub(crate) fn annotations(&self) -> &BTreeMap<String, String> {
        &self.annotations
    }

    pub(crate) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Kyverno's status for this kind of policy, less its conditions.
    pub(crate) fn status(&self) -> Value {
        serde_json::from_str(&self.status).unwrap_or_else(|_| json!({}))
    }

    pub(crate) fn failure_policy(&self) -> FailurePolicy {
        self.settings.failure_policy
    }

    /// How long the API server waits for the webhook.
    pub(crate) fn timeout_seconds(&self) -> u8 {
        self.settings.timeout_seconds.unwrap_or(10)
    }

    pub(crate) fn admission(&self) -> bool {
        self.settings.admission
    }

    pub(crate) fn background(&self) -> bool {
        self.settings.background
    }

    pub(crate) fn emits_warnings(&self) -> bool {
        self.settings.emits_warnings
    }

    /// `applyRules: One`.
    pub(crate) fn stops_at_first_rule(&self) -> bool {
        self.settings.stops_at_first_rule
    }

    /// `webhookConfiguration.matchConditions`, which every rule is subject to.
    pub(crate) fn match_conditions(&self) -> Option<&Program> {
        self.settings.match_conditions.as_ref()
    }

    pub(crate) fn actions(&self) -> &Actions {
        &self.settings.actions
    }

    /// The action of `rule` before any override.
    pub(crate) fn base_action(&self, rule: &Rule) -> Action {
        (rule.actions.action)
            .or(self.actions().action)
            .unwrap_or(Action::Audit)
    }

    /// Whether `rule` can change or refuse a request in some namespace.
    pub(crate) fn can_intervene(&self, rule: &Rule) -> bool {
        match rule.body.enforcement() {
            Enforcement::Always => true,
            Enforcement::Never => false,
            Enforcement::ByAction => {
                self.base_action(rule) == Action::Enforce
                    || rule.actions.can_enforce()
                    || self.actions().can_enforce()
            }
        }
    }
}

impl PolicyReader {
    fn settings(&mut self, spec: &Node) -> PolicySettings {
        self.fields(spec, &FIELDS);
        self.read_background(spec);
        if self.key.name.len() > MAX_NAME {
            let message =
                format!("a policy's name must be no more than {MAX_NAME} bytes; shorten it");
            self.refuse_in_cluster("metadata.name", message);
        }
        let admission = self.flag(spec, "admission").unwrap_or(true);
        self.read_switches(spec, admission);
        if !admission && !self.background {
            self.refuse_in_cluster(
                &spec.path,
                "admission and background are both false, so the policy never runs",
            );
        }
        let mut timeout_seconds = self.timeout(spec, "webhookTimeoutSeconds");
        let mut failure_policy = self.failure_policy(spec);
        let mut match_conditions = None;
        let known = ["failurePolicy", "timeoutSeconds", "matchConditions"];
        if let Some(webhook) = self.section(spec, "webhookConfiguration", &known) {
            timeout_seconds = self.timeout(&webhook, "timeoutSeconds").or(timeout_seconds);
            failure_policy = self.failure_policy(&webhook).or(failure_policy);
            match_conditions = self.match_conditions(&webhook);
        }
        PolicySettings {
            admission,
            background: self.background,
            emits_warnings: self.flag(spec, "emitWarning").unwrap_or(false),
            stops_at_first_rule: self
                .choice(spec, "applyRules", &[("All", false), ("One", true)])
                .unwrap_or(false),
            failure_policy: failure_policy.unwrap_or(FailurePolicy::Fail),
            timeout_seconds,
            actions: self.actions(spec, "validationFailureAction"),
            match_conditions,
        }
    }
}

fn annotations(document: &Value) -> BTreeMap<String, String> {
    let annotations = document.pointer("/metadata/annotations");
    (annotations.and_then(Value::as_object).into_iter().flatten())
        .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())))
        .filter(|(key, _)| key != LAST_APPLIED)
        .collect()
}

fn status(written: &[Node], plan: &autogen::Autogen) -> Value {
    let own = written
        .iter()
        .filter(|rule| !autogen::is_generated(rule.value));
    let count = |key| own.clone().filter_map(|rule| rule.filled(key)).count();
    let copies: Vec<&Value> = plan.copies.iter().map(|copy| &copy.rule).collect();
    json!({
        "autogen": if copies.is_empty() { json!({}) } else { json!({ "rules": copies }) },
        "rulecount": {
            "validate": count("validate"),
            "mutate": count("mutate"),
            "generate": count("generate"),
            "verifyimages": count("verifyImages"),
        },
    })
}

//! A policy of policies.kyverno.io: one rule, and its copies for Pod controllers.

use serde_json::{Map, json};

use crate::policy::action::{Action, Actions, FailurePolicy};
use crate::policy::definition::{Policy, PolicySettings};
use crate::policy::filter::Filters;
use crate::policy::key::Purpose;
use crate::policy::kind::{Phase, RuleBody};
use crate::policy::mutation::Mutation;
use crate::policy::reader::{Node, PolicyReader};
use crate::policy::rule::Rule;
use crate::policy::target::KindSelector;
use crate::policy::validation::{Check, Validation};

const SHARED: [&str; 8] = [
    "matchConstraints",
    "matchConditions",
    "variables",
    "auditAnnotations",
    "failurePolicy",
    "evaluation",
    "autogen",
    "webhookConfiguration",
];
const VALIDATING: [&str; 2] = ["validations", "validationActions"];
const MUTATING: [&str; 4] = [
    "mutations",
    "reinvocationPolicy",
    "targetMatchConstraints",
    "targetMatchConditions",
];

/// What `evaluation.mode` says that a policy judges.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EvalMode {
    Kubernetes,
    Json,
    /// Requests to another kind of server.
    Other,
}

impl Policy {
    pub(in crate::policy) fn compile_cel(
        mut reader: PolicyReader,
        root: &Node,
        spec: &Node,
    ) -> Self {
        let own: &[&str] = match reader.key.kind.purpose() {
            Purpose::Mutate => &MUTATING,
            Purpose::Validate => &VALIDATING,
            // The last two are never the purpose of a CEL policy.
            Purpose::Generate
            | Purpose::Delete
            | Purpose::VerifyImages
            | Purpose::Any
            | Purpose::Exempt => return Self::unsupported(reader, root, spec),
        };
        reader.fields(spec, &[own, &SHARED].concat());
        let (settings, mode) = reader.cel_settings(spec);
        let copies = reader.cel_copies(spec);
        let inherited = std::mem::take(&mut reader.rule.faults);
        let mut rules = vec![reader.as_cel_rule(spec, "", mode, &inherited)];
        let mut configs = Map::new();
        reader.generated(|reader| {
            for copy in copies.into_iter().filter(|_| mode == EvalMode::Kubernetes) {
                let node = spec.with(&copy.spec);
                let mut rule = reader.as_cel_rule(&node, copy.rule, mode, &inherited);
                rule.pod_template = copy.template.iter().map(|&step| step.to_owned()).collect();
                rules.push(rule);
                let config = json!({"spec": copy.spec, "targets": copy.targets});
                configs.insert(copy.family.to_owned(), config);
            }
        });
        let autogen = if configs.is_empty() {
            json!({})
        } else {
            json!({"configs": configs})
        };
        let status = json!({"autogen": autogen, "generated": false});
        Self::assemble(reader, root, settings, rules, &status)
    }

    /// A kind that this version cannot run. Only one that would have checked writes denies them.
    fn unsupported(mut reader: PolicyReader, root: &Node, spec: &Node) -> Self {
        let kind = reader.key.kind;
        let (settings, mode) = reader.cel_settings(spec);
        let (matches, excludes) = reader.constraints(spec);
        // Its kind is the only problem worth reporting.
        reader.problems.clear();
        reader.warnings.clear();
        reader.rule.faults.clear();
        let what = format!("{} of {}", kind.kind(), kind.group());
        reader.unsupported(&root.child("kind", root.value), &what);
        let body = RuleBody::Unrunnable {
            reason: reader.rule.faults.join("; "),
            phase: Phase::Validate,
            may_block: kind.purpose() == Purpose::VerifyImages,
            ignores_deletion: true,
        };
        let is_at_admission = kind.purpose() != Purpose::Delete && mode == EvalMode::Kubernetes;
        let rule = is_at_admission.then(|| Rule::new("", matches, excludes, body));
        Self::assemble(reader, root, settings, Vec::from_iter(rule), &json!({}))
    }
}

impl PolicyReader {
    fn cel_settings(&mut self, spec: &Node) -> (PolicySettings, EvalMode) {
        const EVALUATION: [&str; 6] = [
            "mode",
            "admission",
            "background",
            "mutateExisting",
            "skipBackgroundRequests",
            "useServerSideApply",
        ];
        const MODES: [(&str, EvalMode); 4] = [
            ("Kubernetes", EvalMode::Kubernetes),
            ("JSON", EvalMode::Json),
            ("Envoy", EvalMode::Other),
            ("HTTP", EvalMode::Other),
        ];
        let nothing = json!({});
        let evaluation =
            (spec.get("evaluation")).unwrap_or_else(|| spec.child("evaluation", &nothing));
        self.fields(&evaluation, &EVALUATION);
        let mode = self
            .choice(&evaluation, "mode", &MODES)
            .unwrap_or(EvalMode::Kubernetes);
        if let Some(found) = evaluation.get("mode").filter(|_| mode == EvalMode::Other) {
            self.unsupported(&found, "policies for Envoy or HTTP authorization");
        }
        let [admission, background, existing] =
            ["admission", "background", "mutateExisting"].map(|key| {
                let node = self.section(&evaluation, key, &["enabled"])?;
                self.flag(&node, "enabled")
            });
        if existing == Some(true) {
            let message = "kubegate cannot mutate existing resources; turn this off, or leave this policy to Kyverno";
            self.refuse(&evaluation.path_to("mutateExisting"), message);
        }
        let webhook = self.section(spec, "webhookConfiguration", &["timeoutSeconds"]);
        let timeout_seconds = webhook.and_then(|node| self.timeout(&node, "timeoutSeconds"));
        let is_on = |enabled: Option<bool>| enabled.unwrap_or(true) && mode == EvalMode::Kubernetes;
        let settings = PolicySettings {
            admission: is_on(admission),
            background: is_on(background),
            emits_warnings: false,
            stops_at_first_rule: false,
            failure_policy: self.failure_policy(spec).unwrap_or(FailurePolicy::Fail),
            timeout_seconds,
            actions: Actions {
                action: Some(self.validation_action(spec)),
                overrides: Vec::new(),
            },
            match_conditions: None,
        };
        (settings, mode)
    }

    /// Warn and Audit mean the same here, since every failure that does not block gives a warning.
    fn validation_action(&mut self, spec: &Node) -> Action {
        const ACTIONS: [(&str, bool); 3] = [("Deny", true), ("Warn", false), ("Audit", false)];
        let denies = self.each(spec, "validationActions", |reader, item| {
            Some(reader.as_choice(item, &ACTIONS).unwrap_or(true))
        });
        if denies.is_empty() || denies.contains(&true) {
            Action::Enforce
        } else {
            Action::Audit
        }
    }

    fn as_cel_rule(
        &mut self,
        spec: &Node,
        name: &str,
        mode: EvalMode,
        inherited: &[String],
    ) -> Rule {
        let (matches, excludes) = match mode {
            EvalMode::Kubernetes => self.constraints(spec),
            EvalMode::Json => {
                // A document that is not a Kubernetes object counts as a resource with an empty name.
                let kinds = vec![KindSelector::of_resource("", "", "")];
                (Filters::of_kinds(kinds), Filters::default())
            }
            EvalMode::Other => Default::default(),
        };
        let targets = spec.filled("targetMatchConstraints");
        if let Some(found) = &targets {
            self.unsupported(found, "mutations of other resources");
        }
        let purpose = self.key.kind.purpose();
        let mutates = purpose == Purpose::Mutate && targets.is_none();
        let body = match purpose {
            // Their expressions use variables and libraries that do not exist here.
            _ if mode == EvalMode::Other || targets.is_some() => None,
            Purpose::Mutate => Some(RuleBody::Mutate {
                mutation: Mutation::Cel(self.mutating_policy(spec)),
                expanded_first: None,
            }),
            Purpose::Validate => Some(RuleBody::Validate(Validation {
                message: None,
                allows_existing_violations: false,
                check: Check::Cel(self.validating_policy(spec)),
            })),
            Purpose::Generate | Purpose::Delete | Purpose::VerifyImages => None,
            Purpose::Any | Purpose::Exempt => None,
        };
        let body = match (body, self.take_faults(inherited)) {
            (Some(body), None) => body,
            (_, reason) => RuleBody::Unrunnable {
                reason: reason.unwrap_or_default(),
                phase: if mutates {
                    Phase::Mutate
                } else {
                    Phase::Validate
                },
                may_block: targets.is_none(),
                ignores_deletion: mutates,
            },
        };
        Rule {
            barred_call: self.rule.barred_call.take(),
            ..Rule::new(name, matches, excludes, body)
        }
    }
}

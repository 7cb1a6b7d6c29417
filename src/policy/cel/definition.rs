//! A policy of policies.kyverno.io: one rule, and its copies for Pod controllers.

use serde_json::{Map, json};

use crate::policy::action::{Action, Actions, FailurePolicy};
use crate::policy::background::Background;
use crate::policy::definition::{Policy, PolicySettings};
use crate::policy::filter::Filters;
use crate::policy::generate::{Generation, GenerationBody};
use crate::policy::images::{ImageVerification, source_digest};
use crate::policy::key::Purpose;
use crate::policy::kind::{Phase, RuleBody};
use crate::policy::mutate_existing::ExistingMutation;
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

const GENERATING: [&str; 9] = [
    "matchConstraints",
    "matchConditions",
    "variables",
    "auditAnnotations",
    "failurePolicy",
    "evaluation",
    "webhookConfiguration",
    "generate",
    "useServerSideApply",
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
            Purpose::Generate => return Self::generating(reader, root, spec),
            Purpose::VerifyImages => &super::images::FIELDS,
            // None of these comes here.
            Purpose::Delete | Purpose::Any | Purpose::Exempt => &[],
        };
        reader.fields(spec, &[own, &SHARED].concat());
        let (settings, mode) = reader.cel_settings(spec);
        let mutates = reader.key.kind.purpose() == Purpose::Mutate && mode == EvalMode::Kubernetes;
        let mutates_existing =
            mutates && reader.mutates_existing(spec, settings.admission, settings.background);
        // With targets of its own, it leaves the trigger as it is.
        let has_targets = mutates && spec.filled("targetMatchConstraints").is_some();
        let mut copies = reader.cel_copies(spec);
        copies.retain(|_| !has_targets);
        let inherited = std::mem::take(&mut reader.rule.faults);
        let (mut rules, mut pinning) = (Vec::new(), Vec::new());
        if !has_targets {
            let read = |it: &mut PolicyReader| it.as_cel_rule(spec, "", mode, &inherited);
            let rule = read(&mut reader);
            pinning.extend(rule.pinning(|| reader.generated(read)));
            rules.push(rule);
        }
        if mutates_existing || has_targets {
            let read = |it: &mut PolicyReader| it.as_existing_rule(spec, false, &inherited);
            let mut on_write = if has_targets {
                read(&mut reader)
            } else {
                reader.generated(read)
            };
            on_write.background.fires_on_write = settings.admission;
            let on_pass = reader.generated(|it| it.as_existing_rule(spec, true, &inherited));
            let on_pass = Some(on_pass).filter(|rule| rule.background.fires_on_existing);
            rules.extend(
                [on_write]
                    .into_iter()
                    .chain(on_pass)
                    .filter(|_| mutates_existing),
            );
        }
        let mut configs = Map::new();
        reader.generated(|reader| {
            for copy in copies.into_iter().filter(|_| mode == EvalMode::Kubernetes) {
                let node = spec.with(&copy.spec);
                let mut read = || Rule {
                    original: "".into(),
                    pod_template: copy.template.iter().map(|&step| step.to_owned()).collect(),
                    ..reader.as_cel_rule(&node, copy.rule, mode, &inherited)
                };
                let rule = read();
                pinning.extend(rule.pinning(read));
                rules.push(rule);
                let config = json!({"spec": copy.spec, "targets": copy.targets});
                configs.insert(copy.family.to_owned(), config);
            }
        });
        rules.extend(pinning);
        let autogen = if configs.is_empty() {
            json!({})
        } else {
            json!({"configs": configs})
        };
        let status = json!({"autogen": autogen, "generated": false});
        Self::assemble(reader, root, settings, rules, &status)
    }

    fn generating(mut reader: PolicyReader, root: &Node, spec: &Node) -> Self {
        reader.fields(spec, &GENERATING);
        let (settings, mode) = reader.cel_settings(spec);
        if mode == EvalMode::Json {
            let message = "only a Kubernetes object can be a trigger; remove this field";
            reader.broken(&spec.path_to("evaluation.mode"), message);
        }
        let [synchronize, existing, orphans] = [
            "synchronize",
            "generateExisting",
            "orphanDownstreamOnPolicyDelete",
        ]
        .map(|name| reader.switch(spec, name) == Some(true));
        let filters = reader.constraints(spec);
        let generation = reader.generating_policy(spec);
        let needs = Background {
            fires_on_write: settings.admission,
            fires_on_existing: existing,
            ..reader.generation_needs(spec, &generation, synchronize)
        };
        let body = RuleBody::Generate(Generation {
            synchronize,
            // Clones outlive the policy even if the switch is written as off.
            orphans_downstream: orphans.then_some(true),
            uses_server_side_apply: reader.flag(spec, "useServerSideApply") == Some(true),
            body: GenerationBody::Cel(generation),
        });
        let rule = Rule {
            pass_message: "policy evaluated successfully".into(),
            ..reader.triggered_rule(spec, "", filters, body, needs, &[])
        };
        Self::assemble(reader, root, settings, vec![rule], &json!({}))
    }
}

impl PolicyReader {
    fn cel_settings(&mut self, spec: &Node) -> (PolicySettings, EvalMode) {
        const EVALUATION: [&str; 4] = ["mode", "admission", "background", "skipBackgroundRequests"];
        let own: &[&str] = match self.key.kind.purpose() {
            Purpose::Generate => &[
                "synchronize",
                "generateExisting",
                "orphanDownstreamOnPolicyDelete",
            ],
            _ => &["mutateExisting", "useServerSideApply"],
        };
        const MODES: [(&str, EvalMode); 4] = [
            ("Kubernetes", EvalMode::Kubernetes),
            ("JSON", EvalMode::Json),
            ("Envoy", EvalMode::Other),
            ("HTTP", EvalMode::Other),
        ];
        let nothing = json!({});
        let evaluation =
            (spec.get("evaluation")).unwrap_or_else(|| spec.child("evaluation", &nothing));
        self.fields(&evaluation, &[&EVALUATION, own].concat());
        let mode = self
            .choice(&evaluation, "mode", &MODES)
            .unwrap_or(EvalMode::Kubernetes);
        if let Some(found) = evaluation.get("mode").filter(|_| mode == EvalMode::Other) {
            self.unsupported(&found, "policies for Envoy or HTTP authorization");
        }
        let [admission, background] =
            ["admission", "background"].map(|name| self.switch(spec, name));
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
        let purpose = self.key.kind.purpose();
        let mutates = purpose == Purpose::Mutate;
        let body = match purpose {
            // Their expressions use variables and libraries that do not exist here.
            _ if mode == EvalMode::Other => None,
            Purpose::Mutate => Some(RuleBody::Mutate {
                mutation: Mutation::Cel(self.mutating_policy(spec)),
                expanded_first: None,
            }),
            Purpose::Validate => Some(RuleBody::Validate(Validation {
                message: None,
                allows_existing_violations: false,
                check: Check::Cel(self.validating_policy(spec)),
            })),
            Purpose::VerifyImages => {
                let policy = Box::new(self.image_policy(spec));
                Some(RuleBody::VerifyImages(ImageVerification::Cel(policy)))
            }
            Purpose::Generate | Purpose::Delete | Purpose::Any | Purpose::Exempt => None,
        };
        let background = Background {
            skips_background_requests: mutates && self.skips_background_requests(spec),
            ..Background::default()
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
                may_block: true,
                ignores_deletion: mutates || purpose == Purpose::VerifyImages,
            },
        };
        Rule {
            background,
            barred_call: self.rule.barred_call.take(),
            image_source: source_digest(&body, spec.value),
            ..Rule::new(name, matches, excludes, body)
        }
    }

    fn as_existing_rule(&mut self, spec: &Node, is_for_passes: bool, inherited: &[String]) -> Rule {
        let (mut name, mut filters) = ("mutate-existing", self.constraints(spec));
        let mut targets = self.cel_targets(spec, is_for_passes);
        if is_for_passes {
            (name, filters) = (
                "mutate-existing-pass",
                self.pass_filters(spec, &targets, filters),
            );
        }
        let needs = self.target_needs(spec, &mut targets);
        let body = RuleBody::MutateExisting(ExistingMutation::Cel(Box::new(targets)));
        self.triggered_rule(spec, name, filters, body, needs, inherited)
    }

    fn triggered_rule(
        &mut self,
        spec: &Node,
        name: &str,
        (matches, excludes): (Filters, Filters),
        body: RuleBody,
        needs: Background,
        inherited: &[String],
    ) -> Rule {
        let background = self.cel_background(spec, needs);
        let body = (self.take_faults(inherited)).map_or(body, |reason| RuleBody::Unrunnable {
            reason,
            phase: Phase::Background,
            may_block: false,
            ignores_deletion: false,
        });
        Rule {
            background,
            barred_call: self.rule.barred_call.take(),
            ..Rule::new(name, matches, excludes, body)
        }
    }
}

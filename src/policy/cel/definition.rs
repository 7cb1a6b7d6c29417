//! A policy of policies.kyverno.io: one rule, and its copies for Pod controllers.

use serde_json::{Map, Value, json};

use crate::policy::action::{Action, Actions, FailurePolicy};
use crate::policy::definition::{Policy, Settings};
use crate::policy::filter::{Filter, Filters};
use crate::policy::key::Purpose;
use crate::policy::mutation::Mutation;
use crate::policy::reader::{Node, Reader};
use crate::policy::rule::{Body, FAULTS_TOLD, Phase, Rule};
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
enum Mode {
    Kubernetes,
    Json,
    /// Requests to another kind of server.
    Other,
}

impl Policy {
    pub(in crate::policy) fn compile_cel(mut reader: Reader, document: &Value) -> Self {
        let (root, nothing) = (Node::root(document), json!({}));
        let spec = (reader.spec(&root)).unwrap_or_else(|| root.child("spec", &nothing));
        let purpose = reader.key.kind.purpose();
        if !reader.key.kind.is_supported() {
            return Self::unsupported(reader, document, &spec);
        }
        let own = if purpose == Purpose::Mutate {
            MUTATING.as_slice()
        } else {
            &VALIDATING
        };
        reader.fields(&spec, &[own, &SHARED].concat());
        let (settings, mode) = reader.cel_settings(&spec);
        let copies = reader.cel_copies(&spec);
        let inherited = std::mem::take(&mut reader.rule.faults);
        let mut rules = vec![reader.as_cel_rule(&spec, "", mode, &inherited)];
        let (problems, warnings) = (reader.problems.len(), reader.warnings.len());
        let mut configs = Map::new();
        for copy in copies.into_iter().filter(|_| mode == Mode::Kubernetes) {
            let mut rule = reader.as_cel_rule(&spec.with(&copy.spec), copy.rule, mode, &inherited);
            rule.pod_template = copy.template.iter().map(|&step| step.to_owned()).collect();
            rules.push(rule);
            let config = json!({"spec": copy.spec, "targets": copy.targets});
            configs.insert(copy.family.to_owned(), config);
        }
        // The copies repeat what was said of the rule that they came from.
        reader.warnings.truncate(warnings);
        if problems > 0 {
            reader.problems.truncate(problems);
        }
        let autogen = if configs.is_empty() {
            json!({})
        } else {
            json!({"configs": configs})
        };
        let status = json!({"autogen": autogen, "generated": false});
        Self::assemble(reader, document, settings, rules, &status)
    }

    /// A kind that this version cannot run. Only one that would have guarded writes denies them.
    fn unsupported(mut reader: Reader, document: &Value, spec: &Node) -> Self {
        let kind = reader.key.kind;
        let (settings, mode) = reader.cel_settings(spec);
        let (matches, excludes) = reader.constraints(spec);
        // Whatever else is wrong with it is beside the point.
        reader.problems.clear();
        reader.warnings.clear();
        reader.rule.faults.clear();
        let what = format!("{} of {}", kind.kind(), kind.group());
        reader.unsupported(&Node::root(document).child("kind", document), &what);
        let body = Body::Unrunnable {
            reason: reader.rule.faults.join("; "),
            guards: kind.purpose() == Purpose::VerifyImages,
            ignores_deletion: true,
        };
        let is_at_admission = kind.purpose() != Purpose::Delete && mode == Mode::Kubernetes;
        let rule =
            is_at_admission.then(|| Rule::plain("", Phase::Validate, matches, excludes, body));
        Self::assemble(reader, document, settings, Vec::from_iter(rule), &json!({}))
    }
}

impl Reader {
    fn cel_settings(&mut self, spec: &Node) -> (Settings, Mode) {
        const EVALUATION: [&str; 6] = [
            "mode",
            "admission",
            "background",
            "mutateExisting",
            "skipBackgroundRequests",
            "useServerSideApply",
        ];
        const MODES: [(&str, Mode); 4] = [
            ("Kubernetes", Mode::Kubernetes),
            ("JSON", Mode::Json),
            ("Envoy", Mode::Other),
            ("HTTP", Mode::Other),
        ];
        let nothing = json!({});
        let evaluation =
            (spec.get("evaluation")).unwrap_or_else(|| spec.child("evaluation", &nothing));
        self.fields(&evaluation, &EVALUATION);
        let mode = self
            .choice(&evaluation, "mode", &MODES)
            .unwrap_or(Mode::Kubernetes);
        if let Some(found) = evaluation.get("mode").filter(|_| mode == Mode::Other) {
            self.unsupported(&found, "policies for Envoy or HTTP authorization");
        }
        let [admission, background, existing] =
            ["admission", "background", "mutateExisting"].map(|key| {
                let node = evaluation.get(key)?;
                self.fields(&node, &["enabled"]);
                self.flag(&node, "enabled")
            });
        if existing == Some(true) {
            let message = "kubegate cannot mutate existing resources; turn this off, or leave this policy to Kyverno";
            self.refuse(&evaluation.path_to("mutateExisting"), message);
        }
        let timeout_seconds = spec.get("webhookConfiguration").and_then(|webhook| {
            self.fields(&webhook, &["timeoutSeconds"]);
            self.timeout(&webhook, "timeoutSeconds")
        });
        let is_on = |enabled: Option<bool>| enabled.unwrap_or(true) && mode == Mode::Kubernetes;
        let settings = Settings {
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
            gate: None,
        };
        (settings, mode)
    }

    /// Warn and Audit are one here, since every failure that does not block is a warning.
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

    fn as_cel_rule(&mut self, spec: &Node, name: &str, mode: Mode, inherited: &[String]) -> Rule {
        let (matches, excludes) = match mode {
            Mode::Kubernetes => self.constraints(spec),
            Mode::Json => (payload_filters(), Filters::default()),
            Mode::Other => Default::default(),
        };
        let targets = spec.filled("targetMatchConstraints");
        if let Some(found) = &targets {
            self.unsupported(found, "mutations of other resources");
        }
        let mutates = self.key.kind.purpose() == Purpose::Mutate && targets.is_none();
        let body = match (mutates, mode, &targets) {
            // Their expressions use variables and libraries that do not exist here.
            (_, Mode::Other, _) | (.., Some(_)) => None,
            (true, ..) => Some(Body::Mutate {
                mutation: Mutation::Cel(self.mutating_policy(spec)),
                expanded_first: None,
            }),
            (false, ..) => Some(Body::Validate(Validation {
                message: None,
                allows_existing_violations: false,
                check: Check::Cel(self.validating_policy(spec)),
            })),
        };
        let mut faults = [&std::mem::take(&mut self.rule.faults), inherited].concat();
        faults.truncate(FAULTS_TOLD);
        let body = body
            .filter(|_| faults.is_empty())
            .unwrap_or_else(|| Body::Unrunnable {
                reason: faults.join("; "),
                guards: targets.is_none(),
                ignores_deletion: false,
            });
        let phase = if mutates {
            Phase::Mutate
        } else {
            Phase::Validate
        };
        Rule {
            barred_call: self.rule.barred_call.take(),
            ..Rule::plain(name, phase, matches, excludes, body)
        }
    }
}

/// A document that is no Kubernetes object is judged as a resource whose name is empty.
fn payload_filters() -> Filters {
    let filter = Filter {
        kinds: vec![KindSelector::of_resource("", "", "")],
        ..Filter::default()
    };
    Filters {
        needs_all: false,
        filters: vec![filter],
    }
}

//! The steps that every rule takes: match, preconditions, exceptions, and then its body.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::condition::Effect;
use super::filter::{Matcher, Sender};
use super::lookups::{Facts, Lookups};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::run::Run;
use super::scope::Frame;
use super::{action, cel, hidden};
use crate::policy::{
    Body, Check, Exception, FailurePolicy, Key, Part, Phase, Policy, Selected, Selection,
    Validation,
};

const UNMET: &str = "preconditions not met";
static UNMET_MESSAGE: LazyLock<Arc<str>> = LazyLock::new(|| UNMET.into());

/// What a rule found, before it is known whether that blocks.
pub(super) struct Finding {
    pub(super) status: Status,
    pub(super) message: Arc<str>,
    pub(super) exceptions: Vec<Key>,
    pub(super) properties: BTreeMap<String, String>,
    /// Whether an error blocks even under `failurePolicy: Ignore`.
    pub(super) ignores_failure_policy: bool,
}

impl Finding {
    pub(super) fn new(status: Status, message: impl Into<Arc<str>>) -> Self {
        Self {
            status,
            message: message.into(),
            exceptions: Vec::new(),
            properties: BTreeMap::new(),
            ignores_failure_policy: false,
        }
    }

    pub(super) fn error(doing: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(Status::Error, format!("{doing}: {cause}"))
    }

    pub(super) fn excepted(exceptions: &[&Exception]) -> Self {
        let keys: Vec<String> = exceptions
            .iter()
            .map(|exception| exception.key.to_string())
            .collect();
        let names: Vec<&str> = exceptions
            .iter()
            .map(|exception| exception.key.name.as_str())
            .collect();
        Self {
            exceptions: exceptions
                .iter()
                .map(|exception| exception.key.clone())
                .collect(),
            properties: [("exceptions".to_owned(), names.join(","))].into(),
            ..Self::new(
                Status::Skip,
                format!(
                    "rule is skipped due to policy exceptions: {}",
                    keys.join(", ")
                ),
            )
        }
    }
}

/// One selected rule, about to judge one request.
pub(super) struct Trial<'a> {
    pub(super) selected: Selected<'a>,
    pub(super) is_scan: bool,
    pub(super) request: &'a Request,
    pub(super) facts: &'a Facts<'a>,
}

impl<'a> Trial<'a> {
    /// Runs `body` if the rule applies. It is given the exceptions that lift only some Pod
    /// Security controls, or that allow only some images or values.
    pub(super) fn run(
        &self,
        body: impl FnOnce(&Frame, &[&Exception]) -> Option<Finding>,
    ) -> Option<RuleResult> {
        let Selected { policy, rule, .. } = self.selected;
        if self.passes_whatever_is_stored() {
            return None;
        }
        let matched = self.matcher().matches_rule(rule);
        if let Some(explainer) = self.facts.explainer {
            explainer.begin_rule(self, matched == Ok(true));
        }
        match matched {
            Ok(true) => {}
            Ok(false) => return None,
            Err(cause) => {
                return Some(self.result(Finding::error("failed to match the rule", cause)));
            }
        }
        if self.is_blind_to(Part::MatchConditions) {
            return Some(self.result(hidden::finding()));
        }
        let mut run = Run::new(self.request, self.facts, policy, rule);
        run.reads_roles |= self
            .selected
            .exceptions
            .iter()
            .any(|exception| exception.reads_roles);
        match cel::passes_gate(&run) {
            Ok(true) => {}
            Ok(false) => return None,
            Err(finding) => return Some(self.result(finding)),
        }
        let frame = Frame::root(&run);
        let is_blind = self.is_blind_to(Part::Rest);
        let unmet = match is_blind {
            true => self
                .unmet_whatever_is_stored(&frame)
                .then(|| Finding::new(Status::Skip, UNMET)),
            false => unmet_preconditions(&frame),
        };
        let mut finding = unmet.or_else(|| {
            let exceptions = self.exceptions(&frame);
            let is_pod_security = matches!(
                rule.body,
                Body::Validate(Validation {
                    check: Check::PodSecurity(_),
                    ..
                })
            );
            let is_total = |exception: &&Exception| match &exception.exemption {
                Some(exemption) => exemption.is_total(),
                None => !is_pod_security || exception.pod_security.is_empty(),
            };
            if exceptions.iter().any(is_total) {
                if policy.key().kind.is_cel() {
                    return Some(cel::excepted(&Vec::from_iter(
                        exceptions.into_iter().filter(is_total),
                    )));
                }
                return Some(Finding::excepted(&exceptions));
            }
            match &rule.body {
                Body::Unrunnable { reason, .. } => {
                    Some(Finding::error("the rule cannot be run", reason))
                }
                _ if is_blind => Some(hidden::finding()),
                _ => body(&frame, &exceptions).map(|found| self.unless_guessed(found)),
            }
        })?;
        for (name, value) in &rule.report_properties {
            finding
                .properties
                .insert(name.clone(), frame.all().message(value).into_owned());
        }
        Some(RuleResult {
            saw_credential: run.holds_credential.get(),
            ..self.result(finding)
        })
    }

    fn matcher(&self) -> Matcher<'a> {
        Matcher {
            request: self.request,
            facts: self.facts,
            sender: Sender::Actual,
        }
    }

    /// An exception that cannot be evaluated does not apply.
    fn exceptions(&self, frame: &Frame) -> Vec<&'a Exception> {
        let applies = |exception: &&Exception| {
            if self.is_blind_to(Part::Exception(exception)) {
                return false;
            }
            if let Some(exemption) = &exception.exemption {
                return cel::exempts(frame.run, exception, exemption);
            }
            (exception.background || !self.is_scan)
                && self.matcher().matches_exception(&exception.matches) == Ok(true)
                && frame
                    .all()
                    .decide(&exception.conditions, Effect::Exempts)
                    .is_ok_and(|found| found.holds)
        };
        self.selected
            .exceptions
            .iter()
            .map(Arc::as_ref)
            .filter(|exception| {
                frame
                    .run
                    .explain_exception(exception, || !exception.has_expired() && applies(exception))
            })
            .collect()
    }

    /// Whether the rule is one that changes or refuses this request, rather than reports on it.
    pub(super) fn intervenes(&self) -> bool {
        let Selected { policy, rule, .. } = self.selected;
        policy.can_intervene(rule)
            && (rule.phase == Phase::Mutate
                || action::enforces(policy, rule, self.request, self.facts))
    }

    /// A rule that cannot be run must not stand in the way of its own repair.
    fn is_repair(&self) -> bool {
        let (Key { kind, name, .. }, target) = (self.selected.policy.key(), self.request.target());
        matches!(self.selected.rule.body, Body::Unrunnable { .. })
            && target.group == kind.group()
            && target.kind == kind.kind()
            && self.request.subject_name() == name
    }

    fn result(&self, finding: Finding) -> RuleResult {
        let Selected { policy, rule, .. } = self.selected;
        let may_block = match finding.status {
            Status::Fail => true,
            Status::Error if finding.ignores_failure_policy => true,
            Status::Error => policy.failure_policy() == FailurePolicy::Fail && !self.is_repair(),
            Status::Pass | Status::Skip => false,
        };
        let is_cel_exception = policy.key().kind.is_cel() && !finding.exceptions.is_empty();
        RuleResult {
            policy: Arc::clone(policy),
            rule: if is_cel_exception {
                "exception".into()
            } else {
                Arc::clone(&rule.name)
            },
            phase: rule.phase,
            status: finding.status,
            message: finding.message,
            blocks: may_block && self.intervenes(),
            exceptions: finding.exceptions,
            properties: finding.properties,
            saw_credential: self.request.holds_credential(),
        }
    }
}

/// The skip or error with which a rule's preconditions end it.
pub(super) fn unmet_preconditions(frame: &Frame) -> Option<Finding> {
    let rule = frame.run.rule;
    let effect = match rule.body {
        _ if rule.preconditions.is_empty() => return None,
        // Some of its conditions may be the part that could not be read.
        Body::Unrunnable { .. } => return None,
        Body::Validate(_) => Effect::Restricts,
        Body::Mutate { .. } => Effect::Mutates,
    };
    match frame.all().decide(&rule.preconditions, effect) {
        Err(error) => Some(Finding::error("failed to evaluate preconditions", error)),
        Ok(decision) if decision.holds => None,
        Ok(decision) if decision.messages.is_empty() => {
            Some(Finding::new(Status::Skip, Arc::clone(&UNMET_MESSAGE)))
        }
        Ok(decision) => {
            let messages = decision.messages.iter();
            let text = messages.fold(UNMET.to_owned(), |text, message| {
                text + "; " + &frame.all().message(message)
            });
            Some(Finding::new(Status::Skip, text))
        }
    }
}

/// The selected rules of one phase, a policy at a time.
pub(super) fn by_policy<'s>(
    selection: &'s Selection<'s>,
    phase: Phase,
) -> impl Iterator<Item = impl Iterator<Item = Selected<'s>>> {
    let policies = selection
        .rules()
        .chunk_by(|a, b| Arc::ptr_eq(a.policy, b.policy));
    policies.map(move |rules| {
        rules
            .iter()
            .copied()
            .filter(move |selected| selected.rule.phase == phase)
    })
}

/// The enforcing and mutating rules whose `match` and `exclude` hold, or cannot be evaluated.
pub(crate) fn matching(
    selection: &Selection,
    request: &Request,
    lookups: &dyn Lookups,
) -> Vec<(Arc<Policy>, String)> {
    let facts = Facts::new(lookups);
    let is_matching = |selected: &&Selected| {
        let trial = Trial {
            selected: **selected,
            is_scan: selection.is_scan(),
            request,
            facts: &facts,
        };
        trial.intervenes() && trial.matcher().matches_rule(selected.rule).unwrap_or(true)
    };
    let name = |selected: &Selected| (Arc::clone(selected.policy), selected.rule.name.to_string());
    selection
        .rules()
        .iter()
        .filter(is_matching)
        .map(name)
        .collect()
}

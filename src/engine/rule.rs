//! The steps that every rule takes: match, preconditions, exceptions, and then its body.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::effect::Effect;
use super::filter::{FilterMatcher, Requester};
use super::lookups::{Facts, Lookups};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::run::Run;
use super::scope::Frame;
use super::{
    action, cel, cleanup, generate, hidden_old_object, images, mutate, mutate_existing, validate,
};
use crate::k8s::reference::ObjectReference;
use crate::policy::{
    Check, ConditionUse, Conditions, Enforcement, Exception, FailurePolicy, FilterRole, Key, Phase,
    Policy, RuleBody, RulePart, Selected, Selection,
};

pub(super) const SUBSTITUTION: &str = "variable substitution failed";
const UNMET: &str = "preconditions not met";
static UNMET_MESSAGE: LazyLock<Arc<str>> = LazyLock::new(|| UNMET.into());

/// A rule's result, before it is known whether that blocks.
pub(super) struct Response {
    pub(super) status: Status,
    pub(super) message: Arc<str>,
    pub(super) exceptions: Vec<Key>,
    pub(super) properties: BTreeMap<String, String>,
    /// Whether an error blocks even under `failurePolicy: Ignore`.
    pub(super) ignores_failure_policy: bool,
    pub(super) effects: Vec<Effect>,
    pub(super) target: Option<Box<ObjectReference>>,
    /// The responses for the rule's earlier targets.
    pub(super) earlier: Box<[Response]>,
}

impl Response {
    pub(super) fn new(status: Status, message: impl Into<Arc<str>>) -> Self {
        Self {
            status,
            message: message.into(),
            exceptions: Vec::new(),
            properties: BTreeMap::new(),
            ignores_failure_policy: false,
            effects: Vec::new(),
            target: None,
            earlier: Box::default(),
        }
    }

    /// Stands for all of `responses`, each of which becomes a result.
    pub(super) fn of_targets(mut responses: Vec<Self>) -> Option<Self> {
        let last = responses.pop()?;
        Some(Self {
            earlier: responses.into(),
            ..last
        })
    }

    pub(super) fn error(doing: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(Status::Error, format!("{doing}: {cause}"))
    }

    pub(super) fn pass(run: &Run) -> Self {
        Self::new(Status::Pass, Arc::clone(&run.rule.pass_message))
    }

    /// `start` is the message up to the list of exceptions.
    pub(super) fn excepted(status: Status, start: &str, exceptions: &[&Exception]) -> Self {
        let keys = Vec::from_iter(exceptions.iter().map(|it| it.key.clone()));
        let names = Vec::from_iter(keys.iter().map(|key| key.name.as_str())).join(",");
        let listed = Vec::from_iter(keys.iter().map(Key::to_string)).join(", ");
        Self {
            exceptions: keys,
            properties: [("exceptions".to_owned(), names)].into(),
            ..Self::new(status, format!("{start}: {listed}"))
        }
    }

    pub(super) fn skipped_for(exceptions: &[&Exception]) -> Self {
        let start = "rule is skipped due to policy exceptions";
        Self::excepted(Status::Skip, start, exceptions)
    }
}

/// One selected rule, about to judge one request.
pub(super) struct Invocation<'a> {
    pub(super) selected: Selected<'a>,
    is_scan: bool,
    pub(super) request: &'a Request,
    pub(super) facts: &'a Facts<'a>,
}

impl<'a> Invocation<'a> {
    pub(super) fn new(
        selection: &Selection,
        selected: Selected<'a>,
        request: &'a Request,
        facts: &'a Facts<'a>,
    ) -> Self {
        let is_scan = selection.is_scan();
        Self {
            selected,
            is_scan,
            request,
            facts,
        }
    }

    /// `None` if the rule does not match, or has nothing to examine.
    pub(super) fn run(&self) -> Option<RuleResult> {
        self.run_on_targets(&mut Vec::new())
    }

    /// Returns the last result, and adds those of any earlier targets to `earlier`.
    pub(super) fn run_on_targets(&self, earlier: &mut Vec<RuleResult>) -> Option<RuleResult> {
        let Selected { policy, rule, .. } = self.selected;
        if self.ignores_hidden_deletion() {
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
                return Some(self.result(Response::error("failed to match the rule", cause)));
            }
        }
        if self.lacks_old_object_for(RulePart::MatchConditions) {
            return Some(self.result(hidden_old_object::error()));
        }
        let mut run = Run::new(self.request, self.facts, policy, rule);
        run.is_scan = self.is_scan;
        run.reads_roles |= self.selected.exceptions.iter().any(|it| it.reads_roles);
        match cel::match_conditions_hold(&run) {
            Ok(true) => {}
            Ok(false) => return None,
            Err(response) => return Some(self.result(response)),
        }
        let frame = Frame::root(&run);
        let mut response = self.evaluate(&frame)?;
        let finish = |mut response: Response| {
            run.explain(|steps| steps.effects(&response));
            for (name, value) in &rule.report_properties {
                let value = frame.all().message(value).into_owned();
                response.properties.insert(name.clone(), value);
            }
            RuleResult {
                saw_credential: run.holds_credential.get(),
                ..self.result(response)
            }
        };
        earlier.extend(
            std::mem::take(&mut response.earlier)
                .into_iter()
                .map(finish),
        );
        Some(finish(response))
    }

    /// The preconditions, exceptions and body of a rule that matches.
    fn evaluate(&self, frame: &Frame) -> Option<Response> {
        let Selected { policy, rule, .. } = self.selected;
        let lacks_old_object = self.lacks_old_object_for(RulePart::Rest);
        if lacks_old_object {
            if self.is_unmet_without_old_object(frame) {
                return Some(Response::new(Status::Skip, UNMET));
            }
        } else if let Some(unmet) = unmet_preconditions(frame) {
            return Some(unmet);
        }
        // A cleanup has its own way with exceptions, and a MutatingPolicy tests them on each target.
        let tests_targets = policy.key().kind.is_cel() && rule.body.existing_mutation().is_some();
        let mut exceptions = match tests_targets || rule.body.cleanup().is_some() {
            true => Vec::new(),
            false => self.exceptions(frame),
        };
        let check = rule.body.validation().map(|validation| &validation.check);
        let is_pod_security = matches!(check, Some(Check::PodSecurity(_)));
        let is_about_images =
            (rule.body.image_verification().or(rule.body.image_pinning())).is_some();
        let is_total = |exception: &&Exception| match &exception.exemption {
            Some(exemption) => exemption.is_total() || is_about_images,
            None => !is_pod_security || exception.pod_security.is_empty(),
        };
        if exceptions.iter().any(is_total) {
            if !policy.key().kind.is_cel() {
                return Some(Response::skipped_for(&exceptions));
            }
            exceptions.retain(is_total);
            return Some(cel::excepted(&exceptions));
        }
        // The exceptions that are left lift only some controls, images or values.
        let response = match &rule.body {
            RuleBody::Unrunnable { reason, .. } => {
                Response::error("the rule cannot be run", reason)
            }
            RuleBody::Validate(_)
            | RuleBody::Mutate { .. }
            | RuleBody::VerifyImages(_)
            | RuleBody::PinImages(_)
                if lacks_old_object =>
            {
                hidden_old_object::error()
            }
            RuleBody::VerifyImages(verification) => images::verify(verification, frame)?,
            RuleBody::PinImages(verification) => images::pin(verification, frame)?,
            RuleBody::Validate(validation) => validate::evaluate(validation, frame, &exceptions)?,
            RuleBody::Mutate {
                mutation,
                expanded_first,
            } => mutate::evaluate(mutation, expanded_first.as_ref(), frame, &exceptions),
            RuleBody::Generate(generation) => generate::evaluate(generation, frame, &exceptions),
            RuleBody::MutateExisting(existing) => {
                mutate_existing::evaluate(existing, frame, self.selected.exceptions)?
            }
            RuleBody::Cleanup(body) => cleanup::evaluate(body, frame, self.selected.exceptions),
        };
        Some(self.unless_match_assumed(response))
    }

    fn matcher(&self) -> FilterMatcher<'a> {
        FilterMatcher {
            request: self.request,
            facts: self.facts,
            requester: Requester::Actual,
        }
    }

    /// An exception that cannot be evaluated does not apply.
    pub(super) fn exceptions(&self, frame: &Frame) -> Vec<&'a Exception> {
        let applies = |exception: &&Exception| {
            if exception.has_expired() || self.lacks_old_object_for(RulePart::Exception(exception))
            {
                return false;
            }
            if let Some(exemption) = &exception.exemption {
                return cel::exempts(frame.run, exception, exemption);
            }
            (exception.background || !self.is_scan)
                && self
                    .matcher()
                    .block(&exception.matches, FilterRole::Exception)
                    == Ok(true)
                && frame
                    .all()
                    .decide(&exception.conditions, ConditionUse::Exempt)
                    .is_ok_and(|found| found.holds)
        };
        let named = self.selected.exceptions.iter().map(Arc::as_ref);
        (named.filter(|it| frame.run.explain_exception(it, || applies(it)))).collect()
    }

    /// Whether the rule is one that changes or refuses this request, rather than reports on it.
    pub(super) fn intervenes(&self) -> bool {
        let Selected { policy, rule, .. } = self.selected;
        policy.can_intervene(rule)
            && (rule.body.enforcement() == Enforcement::Always
                || action::enforces(policy, rule, self.request, self.facts))
    }

    /// Whether this writes the policy of a rule that cannot be run, which must not block its own fix.
    fn is_repair(&self) -> bool {
        let (Key { kind, name, .. }, target) = (self.selected.policy.key(), self.request.target());
        self.selected.rule.body.unrunnable_reason().is_some()
            && target.group == kind.group()
            && target.kind == kind.kind()
            && self.request.subject_name() == name
    }

    fn result(&self, response: Response) -> RuleResult {
        let Selected { policy, rule, .. } = self.selected;
        let may_block = match response.status {
            Status::Fail => true,
            Status::Error if response.ignores_failure_policy => true,
            Status::Error => policy.failure_policy() == FailurePolicy::Fail && !self.is_repair(),
            Status::Pass | Status::Skip => false,
        };
        let is_cel_exception = policy.key().kind.is_cel() && !response.exceptions.is_empty();
        RuleResult {
            policy: Arc::clone(policy),
            rule: if is_cel_exception {
                "exception".into()
            } else {
                Arc::clone(&rule.name)
            },
            phase: rule.phase,
            status: response.status,
            message: response.message,
            offenders: Vec::new(),
            blocks: may_block && self.intervenes(),
            exceptions: response.exceptions,
            properties: response.properties,
            saw_credential: self.request.holds_credential(),
            effects: response.effects,
            target: response.target,
        }
    }
}

/// The skip or error with which a rule's preconditions end it.
pub(super) fn unmet_preconditions(frame: &Frame) -> Option<Response> {
    let rule = frame.run.rule;
    if rule.preconditions.is_empty() {
        return None;
    }
    unmet(frame, &rule.preconditions, rule.body.precondition_use()?)
}

pub(super) fn unmet(frame: &Frame, all: &Conditions, usage: ConditionUse) -> Option<Response> {
    match frame.all().decide(all, usage) {
        Err(error) => Some(Response::error("failed to evaluate preconditions", error)),
        Ok(decision) if decision.holds => None,
        Ok(decision) if decision.messages.is_empty() => {
            Some(Response::new(Status::Skip, Arc::clone(&UNMET_MESSAGE)))
        }
        Ok(decision) => {
            let messages = decision.messages.iter();
            let text = messages.fold(UNMET.to_owned(), |text, message| {
                text + "; " + &frame.all().message(message)
            });
            Some(Response::new(Status::Skip, text))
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
    policies.map(move |all| all.iter().copied().filter(move |it| it.rule.phase == phase))
}

/// The enforcing and mutating rules whose `match` and `exclude` hold, or cannot be evaluated.
pub(crate) fn matching(
    selection: &Selection,
    request: &Request,
    lookups: &dyn Lookups,
) -> Vec<(Arc<Policy>, String)> {
    let facts = Facts::new(lookups);
    let is_matching = |selected: &&Selected| {
        let invocation = Invocation::new(selection, **selected, request, &facts);
        invocation.intervenes() && invocation.matcher().matches_rule(selected.rule) != Ok(false)
    };
    let name = |selected: &Selected| (Arc::clone(selected.policy), selected.rule.name.to_string());
    let rules = selection.rules().iter();
    rules.filter(is_matching).map(name).collect()
}

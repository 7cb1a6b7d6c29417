//! Runs validate rules.

use std::borrow::Cow;

use serde_json::Value;

use super::filter::{FilterMatcher, Requester};
use super::lookups::{Facts, Lookups};
use super::pattern::{BoundPattern, PatternResult};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::{Invocation, Response, SUBSTITUTION, by_policy, unmet_preconditions};
use super::run::Run;
use super::scope::{Frame, elements};
use super::{cel, images, pod_security};
use crate::expr::EvalError;
use crate::expr::assertion::Mismatch;
use crate::k8s::attributes::Operation;
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::pod_path;
use crate::policy::pod_security::{Exclusion, PodSecurity};
use crate::policy::{
    Action, AssertionTree, Check, CheckLoop, ConditionUse, Conditions, Exception, Pattern, Phase,
    Selection, Validation,
};

pub(crate) const PRE_EXISTING: &str =
    "skipping the rule evaluation as pre-existing violations are allowed";
pub(crate) const ANCHORS_UNMET: &str = "the pattern's conditional anchors do not hold";

/// Runs the Enforce and Audit rules. None stops the others.
pub(crate) fn validate(
    selection: &Selection,
    request: &Request,
    lookups: &dyn Lookups,
) -> Vec<RuleResult> {
    let facts = Facts::new(lookups);
    let mut results = Vec::with_capacity(selection.rules().len());
    let mut unsigned = Vec::new();
    for rules in by_policy(selection, Phase::Validate) {
        // Under `applyRules: One`, Enforce and Audit rules each have their own first.
        let (mut enforced, mut audited) = (false, false);
        for selected in rules {
            let invocation = Invocation::new(selection, selected, request, &facts);
            let stops = selected.policy.stops_at_first_rule();
            let is_done = if stops && invocation.intervenes() {
                &mut enforced
            } else {
                &mut audited
            };
            if let Some(result) = (!*is_done).then(|| invocation.run()).flatten() {
                *is_done = stops && matches!(result.status, Status::Pass | Status::Fail);
                if facts.take_unsigned() {
                    unsigned.push((results.len(), invocation));
                }
                results.push(result);
            }
        }
    }
    // A later policy may have checked the image that an earlier one only requires to be signed.
    for (position, invocation) in unsigned {
        if position + 1 < results.len()
            && let Some((result, again)) = results.get_mut(position).zip(invocation.run())
        {
            *result = again;
        }
    }
    results
}

/// `None` if there was nothing to examine.
pub(super) fn evaluate(
    validation: &Validation,
    frame: &Frame,
    exceptions: &[&Exception],
) -> Option<Response> {
    let run = frame.run;
    let validator = Validator {
        validation,
        exceptions,
    };
    let response = validator.check(&validation.check, frame, None)?;
    let may_be_excused = response.status == Status::Fail
        && validation.allows_existing_violations
        && run.request.target().operation == Operation::Update
        && run.policy.base_action(run.rule) == Action::Enforce;
    if may_be_excused && validator.failed_before(frame) {
        return Some(Response::new(Status::Skip, PRE_EXISTING));
    }
    Some(response)
}

struct Validator<'a> {
    validation: &'a Validation,
    exceptions: &'a [&'a Exception],
}

impl Validator<'_> {
    /// Whether the old object fails the rule too, replayed as a creation.
    fn failed_before(&self, frame: &Frame) -> bool {
        let (request, facts) = (frame.run.request, frame.run.facts);
        let Run { policy, rule, .. } = *frame.run;
        if request.old_object().is_null() || request.hides_old_object() {
            return false;
        }
        let old = request.replay();
        let fails = |frame: &Frame| {
            let response = unmet_preconditions(frame)
                .or_else(|| self.check(&self.validation.check, frame, None));
            response.is_some_and(|response| response.status == Status::Fail)
        };
        // Kyverno replays with the new object's images and context values. Alone, that would excuse
        // any update that breaks a rule through those, so the old object must also fail on its own.
        let mut with_new_values = Run::new(&old, facts, policy, rule);
        with_new_values.images_of = request;
        let matcher = FilterMatcher {
            request: &old,
            facts,
            requester: Requester::Unlisted,
        };
        matcher.matches_rule(rule) == Ok(true)
            && fails(&frame.carried_over(&with_new_values))
            && fails(&Frame::root(&Run::new(&old, facts, policy, rule)))
    }

    /// Patterns apply to `element`, or without one to the object.
    fn check(&self, check: &Check, frame: &Frame, element: Option<&Value>) -> Option<Response> {
        let request = frame.run.request;
        if element.is_none() && request.is_deletion() && check.ignores_deletion() {
            return None;
        }
        let subject = || element.unwrap_or_else(|| request.object());
        let substitution = |error| Response::error(SUBSTITUTION, error);
        Some(match check {
            Check::Pattern(pattern) => self
                .pattern(pattern, frame, subject())
                .unwrap_or_else(substitution),
            Check::AnyPattern(patterns) => self
                .any_pattern(patterns, frame, subject())
                .unwrap_or_else(substitution),
            Check::Cel(check) => cel::validate(check, frame.run, self.exceptions),
            Check::Deny(conditions) => self.deny(conditions, frame),
            Check::PodSecurity(standard) => self.pod_security(standard, frame),
            Check::ForEach(loops) => return self.for_each(loops, frame, element),
            Check::Assert(assert) => self.assert(assert, frame),
            Check::Manifests(manifest) => images::verify_manifest(manifest, frame),
        })
    }

    /// `validation error: <message>. `, which starts the message of a failed pattern.
    fn preamble(&self, frame: &Frame) -> String {
        let view = frame.all();
        let message = self.validation.message.as_ref();
        match message.map(|message| view.message(message)) {
            None => "validation error: ".to_owned(),
            Some(message) if message.trim_end().ends_with('.') => {
                format!("validation error: {} ", message.trim_end())
            }
            Some(message) => format!("validation error: {}. ", message.trim_end()),
        }
    }

    fn pattern(
        &self,
        pattern: &Pattern,
        frame: &Frame,
        subject: &Value,
    ) -> Result<Response, EvalError> {
        let bound = BoundPattern::new(pattern, &frame.all())?;
        frame
            .run
            .explain(|steps| steps.pattern(frame, (pattern, &bound), subject));
        Ok(match bound.check(subject)? {
            PatternResult::Pass => Response::pass(frame.run),
            // Only a scan pays for the reason: a skip is common, and a writer never sees it.
            PatternResult::Skip if frame.run.request.user().is_none() => {
                let reason = Some(bound.trace(subject).unmet_anchors()).filter(|it| !it.is_empty());
                Response::new(Status::Skip, reason.as_deref().unwrap_or(ANCHORS_UNMET))
            }
            PatternResult::Skip => Response::new(Status::Skip, ANCHORS_UNMET),
            PatternResult::Fail => {
                let trace = bound.trace(subject);
                let start = format!("{}rule {}", self.preamble(frame), frame.run.rule.name);
                let path = trace.path();
                match trace.missing_anchor() {
                    None => Response::new(Status::Fail, format!("{start} failed at path {path}")),
                    Some(anchor) => Response::new(
                        Status::Error,
                        format!(
                            "{start} execution error: failed at path {path}, and the key of {anchor} is nowhere in the resource"
                        ),
                    ),
                }
            }
        })
    }

    fn any_pattern(
        &self,
        patterns: &[Pattern],
        frame: &Frame,
        subject: &Value,
    ) -> Result<Response, EvalError> {
        let bind = |pattern| BoundPattern::new(pattern, &frame.all());
        // A bad variable in any entry is an error, even if an earlier entry passes.
        for pattern in patterns.iter().skip(1) {
            bind(pattern)?;
        }
        for pattern in patterns {
            let bound = bind(pattern)?;
            frame
                .run
                .explain(|steps| steps.pattern(frame, (pattern, &bound), subject));
            if bound.check(subject)? == PatternResult::Pass {
                return Ok(Response::pass(frame.run));
            }
        }
        let mut failures = Vec::new();
        for (index, pattern) in patterns.iter().enumerate() {
            let bound = bind(pattern)?;
            if bound.check(subject)? == PatternResult::Fail {
                let (name, path) = (&frame.run.rule.name, bound.trace(subject).path());
                failures.push(format!("rule {name}[{index}] failed at path {path}"));
            }
        }
        Ok(if failures.is_empty() {
            Response::new(Status::Skip, ANCHORS_UNMET)
        } else {
            Response::new(Status::Fail, self.preamble(frame) + &failures.join(" "))
        })
    }

    fn assert(&self, assert: &AssertionTree, frame: &Frame) -> Response {
        let (run, view) = (frame.run, frame.all());
        let found = (assert.branches(run.request.is_deletion())).find_map(|it| {
            it.mismatch(run.request.as_value(), &view, &run.budget)
                .transpose()
        });
        let mismatch = match found.transpose() {
            Ok(mismatch) => mismatch,
            Err(error) => return Response::error("failed to apply assertion", run.censor(error)),
        };
        run.explain(|steps| steps.assertion(&assert.tree, mismatch.as_ref()));
        let Some(Mismatch { path, expected, .. }) = mismatch else {
            return Response::pass(frame.run);
        };
        // The actual value is left out: it may come from a lookup that the writer may not read.
        let (preamble, path) = (self.preamble(frame), path.trim_start_matches('.'));
        let name = &run.rule.name;
        Response::new(
            Status::Fail,
            format!("{preamble}rule {name} failed at path {path}: expected {expected}"),
        )
    }

    fn deny(&self, conditions: &Conditions, frame: &Frame) -> Response {
        let view = frame.all();
        let messages = match view.decide(conditions, ConditionUse::Restrict) {
            Err(error) => return Response::error("failed to check deny conditions", error),
            Ok(decision) if !decision.holds => return Response::pass(frame.run),
            Ok(decision) => decision.messages,
        };
        let all = self.validation.message.iter().chain(messages);
        let texts: Vec<Cow<str>> = all.map(|message| view.message(message)).collect();
        let text = match texts.join("; ") {
            text if text.is_empty() => {
                format!("validation error: rule {} failed", frame.run.rule.name)
            }
            text => text,
        };
        Response::new(Status::Fail, text)
    }

    fn pod_security(&self, standard: &PodSecurity, frame: &Frame) -> Response {
        let Run { request, rule, .. } = *frame.run;
        let (mut kind, mut object) = (request.object_kind(), request.object());
        // A controller that the operator added is judged by its template, as if that were a Pod.
        if pod_path(kind).is_none() && !rule.pod_template.is_empty() {
            kind = "Pod";
            object = at_path(object, &rule.pod_template).unwrap_or(&Value::Null);
        }
        let lifted = self.exceptions.iter().flat_map(|it| &it.pod_security);
        let lifted: Vec<&Exclusion> = lifted.collect();
        let violations = match pod_security::check(standard, &lifted, kind, object) {
            Ok(violations) => violations,
            Err(cause) => return Response::new(Status::Error, cause),
        };
        frame.run.explain(|steps| steps.violations(&violations));
        if !violations.is_empty() {
            let message = pod_security::message(&rule.name, standard, &violations);
            Response {
                properties: pod_security::properties(standard, &violations, kind, object),
                ..Response::new(Status::Fail, message)
            }
        } else if lifted.is_empty() {
            Response::pass(frame.run)
        } else {
            Response::skipped_for(self.exceptions)
        }
    }

    fn for_each(
        &self,
        loops: &[CheckLoop],
        frame: &Frame,
        enclosing: Option<&Value>,
    ) -> Option<Response> {
        let (mut has_passed, mut list_error) = (false, None);
        for entry in loops {
            let view = frame.all().for_query(&entry.each.list);
            let list = match view.list(&entry.each.list) {
                Ok(list) => list,
                Err(EvalError::MissingKey(_)) => continue,
                Err(error @ EvalError::Limit(_)) => {
                    return Some(Response::error("failed to evaluate list", error));
                }
                Err(error) => {
                    list_error = Some(Response::error("failed to evaluate list", error));
                    continue;
                }
            };
            for (index, element) in elements(&list) {
                let frame = frame.for_element(&entry.each, index, &element);
                let Some(response) = self.element(entry, &frame, &element, enclosing) else {
                    continue;
                };
                match response.status {
                    Status::Pass => has_passed = true,
                    Status::Skip => {}
                    status => {
                        let message = format!("validation failure: {}", response.message);
                        return Some(Response::new(status, message));
                    }
                }
            }
        }
        has_passed.then(|| Response::pass(frame.run)).or(list_error)
    }

    fn element(
        &self,
        entry: &CheckLoop,
        frame: &Frame,
        element: &Value,
        enclosing: Option<&Value>,
    ) -> Option<Response> {
        let subject = match (entry.element_scope, element.is_object()) {
            (Some(true), false) => {
                let message = "cannot use elementScope=true for elements that are not maps";
                return Some(Response::new(Status::Error, message));
            }
            (Some(false), _) | (None, false) => enclosing,
            (_, true) => Some(element),
        };
        let decide = |()| {
            frame
                .all()
                .decide(&entry.each.preconditions, ConditionUse::Restrict)
        };
        match frame.run.budget.spend(1).and_then(decide) {
            Ok(decision) if decision.holds => self.check(&entry.check, frame, subject),
            // Kyverno passes over an element whose preconditions fail, but a limit must not hide one.
            Err(error @ EvalError::Limit(_)) => {
                Some(Response::error("failed to evaluate preconditions", error))
            }
            Ok(_) | Err(_) => None,
        }
    }
}

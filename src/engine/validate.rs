//! Runs validate rules.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

use super::condition::Effect;
use super::filter::{Matcher, Sender};
use super::lookups::{Facts, Lookups};
use super::pattern::{Bound, Verdict};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::{Finding, Trial, by_policy, unmet_preconditions};
use super::run::Run;
use super::scope::{Frame, elements};
use super::{cel, pod_security};
use crate::expr::EvalError;
use crate::expr::assertion::Mismatch;
use crate::k8s::attributes::Operation;
use crate::k8s::pod_controllers::pod_path;
use crate::policy::pod_security::{Exclusion, PodSecurity};
use crate::policy::{
    Action, AssertionTree, Body, Check, CheckLoop, Conditions, Exception, Pattern, Phase,
    Selection, Validation,
};

const SUBSTITUTION: &str = "variable substitution failed";
const NOT_MEANT: &str = "the pattern's conditional anchors do not hold";

/// Runs the Enforce and Audit rules. None stops the others.
pub(crate) fn validate(
    selection: &Selection,
    request: &Request,
    lookups: &dyn Lookups,
) -> Vec<RuleResult> {
    let facts = Facts::new(lookups);
    let mut results = Vec::with_capacity(selection.rules().len());
    for rules in by_policy(selection, Phase::Validate) {
        // Under `applyRules: One`, Enforce and Audit rules each have their own first.
        let (mut enforced, mut audited) = (false, false);
        for selected in rules {
            let trial = Trial {
                selected,
                is_scan: selection.is_scan(),
                request,
                facts: &facts,
            };
            let stops = selected.policy.stops_at_first_rule();
            let is_done = if stops && trial.intervenes() {
                &mut enforced
            } else {
                &mut audited
            };
            if let Some(result) = (!*is_done).then(|| trial.run(judge)).flatten() {
                *is_done = stops && matches!(result.status, Status::Pass | Status::Fail);
                results.push(result);
            }
        }
    }
    results
}

fn judge(frame: &Frame, exceptions: &[&Exception]) -> Option<Finding> {
    let Run {
        request,
        policy,
        rule,
        ..
    } = *frame.run;
    let Body::Validate(validation) = &rule.body else {
        return None;
    };
    let judge = Judge {
        validation,
        exceptions,
    };
    let finding = judge.check(&validation.check, frame, None)?;
    let may_be_excused = finding.status == Status::Fail
        && validation.allows_existing_violations
        && request.target().operation == Operation::Update
        && policy.base_action(rule) == Action::Enforce;
    if may_be_excused && judge.failed_before(frame) {
        return Some(Finding::new(
            Status::Skip,
            "skipping the rule evaluation as pre-existing violations are allowed",
        ));
    }
    Some(finding)
}

struct Judge<'a> {
    validation: &'a Validation,
    exceptions: &'a [&'a Exception],
}

impl Judge<'_> {
    /// Whether the old object fails the rule too, replayed as a creation.
    fn failed_before(&self, frame: &Frame) -> bool {
        let Run {
            request,
            facts,
            policy,
            rule,
            ..
        } = *frame.run;
        if request.old_object().is_null() || request.hides_old_object() {
            return false;
        }
        let old = request.replay();
        let fails = |frame: &Frame| {
            let finding = unmet_preconditions(frame)
                .or_else(|| self.check(&self.validation.check, frame, None));
            finding.is_some_and(|finding| finding.status == Status::Fail)
        };
        // Kyverno replays with the new object's images and context values. Alone, that would excuse
        // any update that breaks a rule through those, so the old object must also fail on its own.
        let mut with_new_values = Run::new(&old, facts, policy, rule);
        with_new_values.images_of = request;
        Matcher {
            request: &old,
            facts,
            sender: Sender::Stranger,
        }
        .matches_rule(rule)
            == Ok(true)
            && fails(&frame.carried_over(&with_new_values))
            && fails(&Frame::root(&Run::new(&old, facts, policy, rule)))
    }

    /// Patterns apply to `element`, or without one to the object.
    fn check(&self, check: &Check, frame: &Frame, element: Option<&Value>) -> Option<Finding> {
        let request = frame.run.request;
        if element.is_none() && request.is_deletion() && check.ignores_deletion() {
            return None;
        }
        let subject = || element.unwrap_or_else(|| request.object());
        let substitution = |error| Finding::error(SUBSTITUTION, error);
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
        })
    }

    /// `validation error: <message>. `, which starts the message of a failed pattern.
    fn preamble(&self, frame: &Frame) -> String {
        let view = frame.all();
        match self
            .validation
            .message
            .as_ref()
            .map(|message| view.message(message))
        {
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
    ) -> Result<Finding, EvalError> {
        let bound = Bound::new(pattern, &frame.all())?;
        (frame.run).explain(|scribe| scribe.pattern(frame, (pattern, &bound), subject));
        Ok(match bound.check(subject)? {
            Verdict::Pass => pass(frame),
            // Only a scan pays for the reason: a skip is common, and a writer never sees it.
            Verdict::Skip if frame.run.request.user().is_none() => {
                let reason = bound.explain_skip(subject);
                Finding::new(Status::Skip, reason.as_deref().unwrap_or(NOT_MEANT))
            }
            Verdict::Skip => Finding::new(Status::Skip, NOT_MEANT),
            Verdict::Fail => {
                let mismatch = bound.explain(subject);
                let (start, path) = (
                    format!("{}rule {}", self.preamble(frame), frame.run.rule.name),
                    mismatch.path,
                );
                match mismatch.missing_anchor {
                    None => Finding::new(Status::Fail, format!("{start} failed at path {path}")),
                    Some(anchor) => Finding::new(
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
    ) -> Result<Finding, EvalError> {
        let bind = |pattern| Bound::new(pattern, &frame.all());
        // A bad variable in any entry is an error, even if an earlier entry passes.
        patterns
            .iter()
            .skip(1)
            .try_for_each(|pattern| bind(pattern).map(drop))?;
        for pattern in patterns {
            let bound = bind(pattern)?;
            (frame.run).explain(|scribe| scribe.pattern(frame, (pattern, &bound), subject));
            if bound.check(subject)? == Verdict::Pass {
                return Ok(pass(frame));
            }
        }
        let mut failures = Vec::new();
        for (index, pattern) in patterns.iter().enumerate() {
            let bound = bind(pattern)?;
            if bound.check(subject)? == Verdict::Fail {
                let path = bound.explain(subject).path;
                failures.push(format!(
                    "rule {}[{index}] failed at path {path}",
                    frame.run.rule.name
                ));
            }
        }
        Ok(if failures.is_empty() {
            Finding::new(Status::Skip, NOT_MEANT)
        } else {
            Finding::new(Status::Fail, self.preamble(frame) + &failures.join(" "))
        })
    }

    fn assert(&self, assert: &AssertionTree, frame: &Frame) -> Finding {
        let (run, view) = (frame.run, frame.all());
        let found = (assert.branches(run.request.is_deletion())).find_map(|it| {
            it.mismatch(run.request.as_value(), &view, &run.budget)
                .transpose()
        });
        let mismatch = match found.transpose() {
            Ok(mismatch) => mismatch,
            Err(error) => return Finding::error("failed to apply assertion", run.censor(error)),
        };
        run.explain(|scribe| scribe.assertion(&assert.tree, mismatch.as_ref()));
        let Some(Mismatch { path, expected, .. }) = mismatch else {
            return pass(frame);
        };
        // What was found stays out: it may be stored or looked up, and not the writer's to read.
        let (preamble, path) = (self.preamble(frame), path.trim_start_matches('.'));
        let name = &run.rule.name;
        Finding::new(
            Status::Fail,
            format!("{preamble}rule {name} failed at path {path}: expected {expected}"),
        )
    }

    fn deny(&self, conditions: &Conditions, frame: &Frame) -> Finding {
        let view = frame.all();
        let messages = match view.decide(conditions, Effect::Restricts) {
            Err(error) => return Finding::error("failed to check deny conditions", error),
            Ok(decision) if !decision.holds => return pass(frame),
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
        Finding::new(Status::Fail, text)
    }

    fn pod_security(&self, standard: &PodSecurity, frame: &Frame) -> Finding {
        let Run { request, rule, .. } = *frame.run;
        let (kind, object) = match request.object_kind() {
            kind if pod_path(kind).is_some() || rule.pod_template.is_empty() => {
                (kind, request.object())
            }
            _ => {
                let template = rule
                    .pod_template
                    .iter()
                    .try_fold(request.object(), |value, key| value.get(key));
                ("Pod", template.unwrap_or(&Value::Null))
            }
        };
        let check = |lifted: &[&Exclusion]| pod_security::check(standard, lifted, kind, object);
        let lifted: Vec<&Exclusion> = self
            .exceptions
            .iter()
            .flat_map(|exception| &exception.pod_security)
            .collect();
        match check(&lifted).inspect(|all| frame.run.explain(|scribe| scribe.violations(all))) {
            Err(cause) => Finding::new(Status::Error, cause),
            Ok(violations) if !violations.is_empty() => Finding {
                properties: pod_security::properties(standard, &violations, kind, object),
                ..Finding::new(
                    Status::Fail,
                    pod_security::message(&rule.name, standard, &violations),
                )
            },
            Ok(_) if lifted.is_empty() => pass(frame),
            Ok(_) => Finding::excepted(self.exceptions),
        }
    }

    fn for_each(
        &self,
        loops: &[CheckLoop],
        frame: &Frame,
        enclosing: Option<&Value>,
    ) -> Option<Finding> {
        let (mut has_passed, mut list_error) = (false, None);
        for entry in loops {
            let view = frame.all().for_query(&entry.each.list);
            let list = match view.list(&entry.each.list) {
                Ok(list) => list,
                Err(EvalError::MissingKey(_)) => continue,
                Err(error @ EvalError::Limit(_)) => {
                    return Some(Finding::error("failed to evaluate list", error));
                }
                Err(error) => {
                    list_error = Some(Finding::error("failed to evaluate list", error));
                    continue;
                }
            };
            for (index, element) in elements(&list) {
                let Some(finding) = self.element(
                    entry,
                    &frame.for_element(&entry.each, index, &element),
                    &element,
                    enclosing,
                ) else {
                    continue;
                };
                match finding.status {
                    Status::Pass => has_passed = true,
                    Status::Skip => {}
                    status => {
                        return Some(Finding::new(
                            status,
                            format!("validation failure: {}", finding.message),
                        ));
                    }
                }
            }
        }
        if has_passed {
            Some(pass(frame))
        } else {
            list_error
        }
    }

    fn element(
        &self,
        entry: &CheckLoop,
        frame: &Frame,
        element: &Value,
        enclosing: Option<&Value>,
    ) -> Option<Finding> {
        let subject = match (entry.element_scope, element.is_object()) {
            (Some(true), false) => {
                return Some(Finding::new(
                    Status::Error,
                    "cannot use elementScope=true for elements that are not maps",
                ));
            }
            (Some(false), _) | (None, false) => enclosing,
            (_, true) => Some(element),
        };
        let paid = frame.run.budget.spend(1);
        match paid.and_then(|()| {
            frame
                .all()
                .decide(&entry.each.preconditions, Effect::Restricts)
        }) {
            Ok(decision) if decision.holds => self.check(&entry.check, frame, subject),
            // Kyverno passes over an element whose preconditions fail, but a limit must not hide one.
            Err(error @ EvalError::Limit(_)) => {
                Some(Finding::error("failed to evaluate preconditions", error))
            }
            Ok(_) | Err(_) => None,
        }
    }
}

fn pass(frame: &Frame) -> Finding {
    Finding::new(Status::Pass, Arc::clone(&frame.run.rule.pass_message))
}

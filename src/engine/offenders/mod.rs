//! Lists every place that breaks a failed rule, so that one denial is enough to fix them all.
//!
//! A rule stops at its first offender, as in Kyverno. This goes over it again once all verdicts are
//! in, so it changes none, and a write that passes never comes here.

mod condition;
mod list;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

pub(super) use self::list::OffenderList;
use self::list::Place;
use super::lookups::{Facts, Lookups};
use super::pattern::{BoundPattern, PatternResult};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::Invocation;
use super::run::Run;
use super::scope::{Frame, elements};
use super::{cel, pod_security};
use crate::expr::Budget;
use crate::policy::{
    Check, CheckLoop, ConditionUse, Exception, FailurePolicy, Pattern, Phase, Query, Selected,
    Selection,
};

/// For all of a request's rules together. About 10 ms.
const STEPS: u64 = 500_000;
/// After this no further `foreach` element is begun, since each may make a lookup.
const PATIENCE: Duration = Duration::from_secs(2);

/// Fills in the offenders of the failures that are `wanted`. `results` are all of the request's.
pub(crate) fn find_offenders(
    selection: &Selection,
    request: &Request,
    lookups: &dyn Lookups,
    results: &mut [RuleResult],
    wanted: impl Fn(&RuleResult) -> bool,
) {
    let is_of = |result: &RuleResult, selected: &Selected| {
        Arc::ptr_eq(&result.policy, selected.policy)
            && (&result.rule, result.phase) == (&selected.rule.name, selected.rule.phase)
    };
    // A mutation that looks things up may have run in another call, and copied a Secret then.
    let is_tainted = results.iter().any(RuleResult::may_have_copied_credential)
        || selection.rules().iter().any(|it| {
            it.rule.body.mutation().is_some()
                && selection.footprint(*it).looks_up
                && !results.iter().any(|result| is_of(result, it))
        });
    let (facts, deadline) = (Facts::unexplained(lookups), Instant::now() + PATIENCE);
    let offenders = |result: &RuleResult| {
        let selected = *selection.rules().iter().find(|it| is_of(result, it))?;
        let (policy, rule) = (selected.policy, selected.rule);
        let check = &rule.body.validation()?.check;
        // Under `Ignore`, a lookup that outlasted the webhook's timeout would admit the write.
        let may_be_late = policy.failure_policy() == FailurePolicy::Ignore
            && selection.footprint(selected).looks_up;
        // In a CEL policy, a field that is missing is an error.
        if may_be_late || result.status == Status::Error && !matches!(check, Check::Cel(_)) {
            return None;
        }
        let mut run = Run::new(request, &facts, policy, rule);
        run.reads_roles |= selected.exceptions.iter().any(|it| it.reads_roles);
        let frame = Frame::root(&run);
        let mut search = Search {
            list: OffenderList::new(&run, is_tainted),
            exceptions: Invocation::new(selection, selected, request, &facts).exceptions(&frame),
            deadline,
        };
        search.check(check, &frame, (request.object(), &Place::root()), None);
        Some(search.list.into_lines())
    };
    Budget::within(STEPS, || {
        for result in results.iter_mut().filter(|it| it.phase == Phase::Validate) {
            if matches!(result.status, Status::Fail | Status::Error) && wanted(result) {
                result.offenders = offenders(result).unwrap_or_default();
            }
        }
    });
}

/// What a pattern applies to, and where that is.
type Subject<'s> = (&'s Value, &'s Place);

struct Search<'a> {
    list: OffenderList<'a>,
    exceptions: Vec<&'a Exception>,
    deadline: Instant,
}

impl Search<'_> {
    /// `element` is the place of the innermost `foreach` element.
    fn check(&mut self, check: &Check, frame: &Frame, subject: Subject, element: Option<&Place>) {
        match check {
            _ if subject.0.is_null() && check.ignores_deletion() => {}
            Check::Pattern(pattern) => self.patterns(std::slice::from_ref(pattern), frame, subject),
            Check::AnyPattern(patterns) => self.patterns(patterns, frame, subject),
            Check::Deny(conditions) => self.list.denied(conditions, &frame.all(), element),
            Check::ForEach(loops) => {
                for entry in loops {
                    self.for_each(entry, frame, subject, element);
                }
            }
            Check::Cel(check) => cel::offenders(check, frame.run, &self.exceptions, &mut self.list),
            Check::PodSecurity(standard) => {
                let lifted = Vec::from_iter(self.exceptions.iter().flat_map(|it| &it.pod_security));
                let Some(template) = frame.run.pod_path() else {
                    return;
                };
                for (path, expected) in
                    pod_security::offenders(standard, &lifted, &template, subject.0)
                {
                    self.list.field(&path, &expected);
                }
            }
            // Their messages say all that is known.
            Check::Assert(_) | Check::Manifests(_) => {}
        }
    }

    /// It is enough that one of `patterns` passes.
    fn patterns(&mut self, patterns: &[Pattern], frame: &Frame, (value, place): Subject) {
        let (view, mut failed) = (frame.all(), Vec::new());
        for (index, pattern) in patterns.iter().enumerate() {
            let Ok(bound) = BoundPattern::new(pattern, &view) else {
                return;
            };
            match bound.check(value) {
                Ok(PatternResult::Fail) => failed.push((index, pattern, bound)),
                Ok(PatternResult::Skip) => {}
                Ok(PatternResult::Pass) | Err(_) => return,
            }
        }
        for (index, pattern, bound) in failed {
            if patterns.len() > 1 {
                self.list.prefix = format!("for anyPattern[{index}], ");
            }
            let variables = pattern.variables.iter();
            let variables = variables.map(|text| self.list.variable(text, &view, place));
            bound.offenders(
                value,
                &Vec::from_iter(variables),
                &mut |steps, found, expected| {
                    self.list.within(place, steps, found, expected);
                },
            );
        }
        self.list.prefix.clear();
    }

    fn for_each(&mut self, entry: &CheckLoop, frame: &Frame, outer: Subject, near: Option<&Place>) {
        let (view, each) = (frame.all().for_query(&entry.each.list), &entry.each);
        let Ok(list) = view.list(&each.list) else {
            return;
        };
        let source = match &each.list {
            Query::Fixed(expression, _) => Cow::Borrowed(expression.as_str()),
            Query::Computed(text) => condition::written(&text.template).into(),
        };
        let is_shown = near.is_none_or(|it| it.is_shown)
            && self.list.may_show(&source, each.list.reads(), &view);
        for (index, element) in elements(&list) {
            if Instant::now() > self.deadline || frame.run.budget.spend(1).is_err() {
                self.list.is_cut_short = true;
                return;
            }
            let frame = frame.for_element(each, index, &element);
            let applies = (frame.all()).decide(&each.preconditions, ConditionUse::Restrict);
            if applies.is_ok_and(|it| it.holds) {
                let place = self.list.place_of(&element, index, near, is_shown);
                let subject = match entry.element_scope != Some(false) && element.is_object() {
                    true => (&*element, &place),
                    false => outer,
                };
                self.check(&entry.check, &frame, subject, Some(&place));
            }
        }
    }
}

//! Says why each rule came to its result.
//!
//! The engine tells an [`Explainer`] what it does while it judges, so there is no second
//! evaluation to disagree with the first. Without an explainer, each hook is one test for null.

mod assertion;
mod background;
mod cel;
mod classic;
mod images;
mod matching;
mod pattern;
mod redaction;
mod step;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde_json::Value;

pub(super) use self::pattern::{ExpectedField, FailedField, written as written_shape};
pub(crate) use self::step::TraceStep;
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::Invocation;
use super::run::Run;
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::support::{locked, one_line};
use crate::policy::{Phase, Selected};

/// The limit for one rule. Beyond it the middle is dropped, since the verdict comes at the end.
const MAX_STEPS: usize = 400;

/// How one rule came to its result for one request.
#[derive(Serialize)]
pub(crate) struct Explanation {
    pub(crate) policy: String,
    pub(crate) rule: String,
    pub(crate) phase: &'static str,
    pub(crate) matched: bool,
    /// `None` if the rule gave none.
    pub(crate) result: Option<&'static str>,
    pub(crate) blocks: bool,
    pub(crate) steps: Vec<TraceStep>,
}

impl Explanation {
    pub(crate) fn heading(&self) -> String {
        let name = format!("{} {}", self.policy, self.rule);
        let verdict = match (self.result, self.matched) {
            (Some(result), _) => result,
            (None, true) => "no result",
            (None, false) => "does not apply",
        };
        let blocks = if self.blocks { ", and blocks" } else { "" };
        let name = one_line(&name, usize::MAX);
        format!("{name} ({}): {verdict}{blocks}", self.phase)
    }
}

/// A heading, and a line for each step.
impl fmt::Display for Explanation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.heading())?;
        (self.steps.iter()).try_for_each(|step| writeln!(out, "  {step}"))
    }
}

/// Collects the steps of every rule, for one request at a time.
#[derive(Default)]
pub(crate) struct Explainer(Mutex<ExplainerState>);

#[derive(Default)]
struct ExplainerState {
    /// Counts the calls of `mutate` and `validate`. The proxy may mutate several times for one
    /// request, and only the last time is explained.
    round: u32,
    /// The last is that of the rule being run.
    records: Vec<RuleTrace>,
    /// The address of that rule's request, so that a replay of the old object records no steps.
    request: usize,
    /// Whether a rule that saw a Secret has changed the object.
    is_tainted: bool,
    /// Each round's object before and after its mutations.
    mutations: Vec<(Operation, [Value; 2])>,
    unmutated: Option<Value>,
}

struct RuleTrace {
    /// The addresses of the policy and the rule.
    id: [usize; 2],
    phase: Phase,
    target: Target,
    round: u32,
    matched: bool,
    /// How many `foreach` elements enclose the step to come.
    depth: usize,
    steps: VecDeque<TraceStep>,
    omitted: usize,
    /// The first step that belongs to the exception being tested.
    exception_start: Option<usize>,
}

fn address<T>(value: &T) -> usize {
    std::ptr::from_ref(value).addr()
}

fn id(selected: &Selected) -> [usize; 2] {
    [address(&**selected.policy), address(selected.rule)]
}

impl RuleTrace {
    fn push(&mut self, mut step: TraceStep) {
        step.depth += self.depth;
        if self.steps.len() >= MAX_STEPS {
            self.steps.remove(MAX_STEPS / 2);
            self.omitted += 1;
        }
        self.steps.push_back(step);
    }

    fn steps(&self) -> Vec<TraceStep> {
        let mut steps = Vec::from(self.steps.clone());
        if self.omitted > 0 {
            let gap = TraceStep::note(format!("{} steps are left out", self.omitted));
            steps.insert(steps.len().min(MAX_STEPS / 2), gap);
        }
        steps
    }
}

impl Explainer {
    pub(super) fn begin_round(&self) {
        let mut state = locked(&self.0);
        state.round = state.round.wrapping_add(1);
        state.unmutated = None;
    }

    /// `matched` is what the rule's `match` and `exclude` came to.
    #[cold]
    pub(super) fn begin_rule(&self, invocation: &Invocation, matched: bool) {
        let visibility = self.visibility_of(invocation.request);
        let mut steps = matching::of_rule(invocation, visibility);
        if matched {
            steps.extend(classic::presets(invocation, visibility));
        }
        let mut state = locked(&self.0);
        let (id, phase) = (id(&invocation.selected), invocation.selected.rule.phase);
        let (target, round) = (invocation.request.target(), state.round);
        state.request = address(invocation.request);
        if phase == Phase::Mutate && state.unmutated.is_none() {
            state.unmutated = Some(invocation.request.object().clone());
        }
        state.records.retain(|old| {
            old.round == round || (old.id[0], old.phase, &old.target) != (id[0], phase, target)
        });
        let earlier = (state.records.iter()).position(|old| (old.id, old.round) == (id, round));
        let mut record = match earlier {
            Some(position) => {
                steps = vec![TraceStep::note("run again, on the object as it now is")];
                state.records.remove(position)
            }
            None => RuleTrace {
                id,
                phase,
                target: target.clone(),
                round,
                matched,
                depth: 0,
                steps: VecDeque::new(),
                omitted: 0,
                exception_start: None,
            },
        };
        record.depth = 0;
        steps.into_iter().for_each(|step| record.push(step));
        state.records.push(record);
    }

    #[cold]
    pub(super) fn end_mutation(&self, request: &Request) {
        let mut state = locked(&self.0);
        if let Some(before) = state.unmutated.take() {
            let change = [before, request.object().clone()];
            state.mutations.push((request.target().operation, change));
        }
    }

    /// The object as the mutate rules found it and as they left it.
    pub(crate) fn mutation(&self, operation: Operation) -> Option<[Value; 2]> {
        let state = locked(&self.0);
        let found = state.mutations.iter().rfind(|(of, _)| *of == operation);
        found.map(|(_, change)| change.clone())
    }

    /// Whether a mutation may have copied a Secret's data into the object.
    pub(crate) fn is_tainted(&self) -> bool {
        locked(&self.0).is_tainted
    }

    /// Forgets the request that was judged last.
    pub(crate) fn reset(&self) {
        *locked(&self.0) = ExplainerState::default();
    }

    /// One explanation for each of `rules`. `not_run` gives the reason for a rule that fits the
    /// target but did not run. The messages of `results` are shown as they are.
    pub(crate) fn explain<'s>(
        &self,
        rules: impl Iterator<Item = Selected<'s>>,
        target: &Target,
        results: &[RuleResult],
        not_run: impl Fn(&Selected) -> Option<&'static str>,
    ) -> Vec<Explanation> {
        let state = locked(&self.0);
        let explain = |selected: Selected| {
            let Selected { policy, rule, .. } = selected;
            let record = state.records.iter().rfind(|record| {
                record.id == id(&selected) && record.target.operation == target.operation
            });
            let mut steps = match record {
                Some(record) => record.steps(),
                None => matching::of_unselected(&selected, target, not_run(&selected)),
            };
            let matched = record.is_some_and(|record| record.matched);
            // A CEL policy's exception takes the place of its rule's name.
            let is_own = |result: &&RuleResult| {
                Arc::ptr_eq(&result.policy, policy)
                    && result.phase == rule.phase
                    && (result.rule == rule.name
                        || matched && policy.key().kind.is_cel() && !result.exceptions.is_empty())
            };
            // Of the results for several targets, an error says the most and a skip the least.
            let rank = |it: &&RuleResult| (it.status != Status::Error, it.status == Status::Skip);
            let result = record.and_then(|_| results.iter().filter(is_own).min_by_key(rank));
            if matched {
                steps.extend(classic::unused_variables(rule, &steps));
            }
            steps.extend(match result {
                Some(result) if result.status == Status::Pass => None,
                Some(result) => Some(TraceStep::new("message", "", &result.message)),
                None => {
                    matched.then(|| TraceStep::note("nothing was examined, so there is no result"))
                }
            });
            Explanation {
                policy: policy.key().to_string(),
                rule: rule.name.to_string(),
                phase: match rule.phase {
                    Phase::Mutate => "mutate",
                    Phase::Validate => "validate",
                    Phase::Background => "background",
                },
                matched,
                result: result.map(|result| result.status.as_str()),
                blocks: result.is_some_and(|result| result.blocks),
                steps,
            }
        };
        // The rule that verifies an image shows its digest.
        let shown = rules.filter(|it| it.rule.body.image_pinning().is_none());
        shown.map(explain).collect()
    }

    fn with_record(&self, change: impl FnOnce(&mut RuleTrace)) {
        locked(&self.0).records.last_mut().map(change);
    }
}

/// Writes down the steps of the rule being run.
#[derive(Clone, Copy)]
pub(super) struct StepWriter<'a> {
    explainer: &'a Explainer,
    run: &'a Run<'a>,
}

impl Run<'_> {
    /// The hook: does nothing unless somebody asked for an explanation.
    #[inline(always)]
    pub(super) fn explain(&self, write: impl FnOnce(StepWriter)) {
        if let Some(explainer) = self.facts.explainer {
            record_with(explainer, self, write);
        }
    }
}

#[cold]
#[inline(never)]
fn record_with(explainer: &Explainer, run: &Run, write: impl FnOnce(StepWriter)) {
    let is_current = locked(&explainer.0).request == address(run.request);
    if is_current {
        write(StepWriter { explainer, run });
    }
}

impl StepWriter<'_> {
    fn write(self, step: TraceStep) {
        self.explainer.with_record(|record| record.push(step));
    }

    /// For what the engine may work out more than once within one element.
    fn write_once(self, step: TraceStep) {
        self.explainer.with_record(|record| {
            let steps = record.steps.iter().rev();
            let mut siblings =
                steps.take_while(|earlier| !matches!(earlier.kind, "element" | "target"));
            if !siblings.any(|earlier| earlier.repeats(&step)) {
                record.push(step);
            }
        });
    }

    fn set_depth(self, depth: usize) {
        self.explainer.with_record(|record| record.depth = depth);
    }
}

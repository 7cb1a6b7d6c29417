//! Runs mutate rules.

use serde_json::Value;

use super::effect::Effect;
use super::lookups::{Facts, Lookups};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::{Invocation, Response, SUBSTITUTION, by_policy};
use super::run::Run;
use super::scope::{Frame, elements};
use super::{cel, pattern, strategic_merge};
use crate::expr::EvalError;
use crate::k8s::credential::WITHHELD;
use crate::k8s::patch::json;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::policy::{
    ConditionUse, Exception, FailurePolicy, Mutation, MutationLoop, Phase, Rule, Selected,
    Selection, Tree,
};

pub(super) const NO_PATCHES: &str = "no patches applied";
const PATCH_FAILURE: &str = "failed to apply the patch";

/// Changes the request's object. Each rule sees what those before it made.
pub(crate) fn mutate(
    selection: &Selection,
    request: &mut Request,
    lookups: &dyn Lookups,
) -> Vec<RuleResult> {
    let facts = Facts::new(lookups);
    let attempt = |selected: Selected, request: &Request| {
        let invocation = Invocation::new(selection, selected, request, &facts);
        let mut result = invocation.run()?;
        let patched = result.take_patched_object();
        if let (Some(explainer), Some(patched)) = (facts.explainer, &patched) {
            explainer.patched(request, &result, patched);
        }
        Some((result, patched))
    };
    let mut results: Vec<RuleResult> = Vec::new();
    // Rules that asked to run again if the object changes after them, each with what it left.
    let mut reinvoked = Vec::new();
    for rules in by_policy(selection, Phase::Mutate) {
        // Under `failurePolicy: Ignore`, one rule's error undoes the whole policy.
        let (first_result, mut original, mut must_undo) = (results.len(), None, false);
        for selected in rules.filter(|it| it.rule.body.image_pinning().is_none()) {
            let (policy, rule) = (selected.policy, selected.rule);
            let Some((mut result, patched)) = attempt(selected, request) else {
                continue;
            };
            if let Some(object) = patched {
                let before = request.replace_object(object);
                // Pods made from the template are patched too, so a second run must change nothing.
                let acts_twice = !rule.pod_template.is_empty()
                    && has_json_patch(rule)
                    && attempt(selected, request)
                        .is_some_and(|(again, _)| again.status != Status::Skip);
                if acts_twice {
                    request.set_object(before);
                    let cause = "its JSON patch would act again, or fail, on each Pod";
                    result.withdraw(left_to_pods(cause));
                } else {
                    original.get_or_insert(before);
                }
            }
            // Kyverno copies no rule of a policy that has a JSON patch to controllers. Its rules
            // were not written for templates, so an error on one must not block.
            if result.status == Status::Error
                && !rule.pod_template.is_empty()
                && rule.body.mutation().is_some()
                && policy.rules().iter().any(has_json_patch)
            {
                result.withdraw(left_to_pods(&result.message));
            }
            if asks_for_reinvocation(rule) && result.status != Status::Error {
                reinvoked.push((selected, results.len(), request.object().clone()));
            }
            must_undo |= result.status == Status::Error
                && policy.failure_policy() == FailurePolicy::Ignore
                && rule.body.unrunnable_reason().is_none();
            let is_last = result.status == Status::Pass && policy.stops_at_first_rule();
            results.push(result);
            if is_last {
                break;
            }
        }
        if let Some(original) = original.filter(|_| must_undo) {
            request.set_object(original);
            let message = "no patches applied, since another rule of the policy had an error";
            let own = results.iter_mut().skip(first_result);
            for undone in own.filter(|result| result.status == Status::Pass) {
                undone.withdraw(message.to_owned());
            }
        }
    }
    for (selected, position, left) in reinvoked {
        if left != *request.object()
            && let Some((again, patched)) = attempt(selected, request)
            && again.status != Status::Skip
            && let Some(first) = results.get_mut(position)
        {
            *first = again;
            if let Some(object) = patched {
                request.set_object(object);
            }
        }
    }
    // Last, so that what is pinned is what the other rules have left.
    for selected in selection.rules() {
        if selected.rule.body.image_pinning().is_some()
            && let Some((result, Some(pinned))) = attempt(*selected, request)
        {
            request.set_object(pinned);
            results.push(result);
        }
    }
    facts.explainer.inspect(|each| each.end_mutation(request));
    results
}

fn has_json_patch(rule: &Rule) -> bool {
    rule.body.mutation().is_some_and(Mutation::has_json_patch)
}

fn left_to_pods(cause: &str) -> String {
    format!("the rule is applied to Pods only, not to this template: {cause}")
}

fn asks_for_reinvocation(rule: &Rule) -> bool {
    matches!(rule.body.mutation(), Some(Mutation::Cel(cel)) if cel.is_reinvoked)
}

/// Works out one rule's change, and returns it as an effect.
pub(super) fn evaluate(
    mutation: &Mutation,
    expanded_first: Option<&Tree>,
    frame: &Frame,
    exceptions: &[&Exception],
) -> Response {
    if let Mutation::Cel(mutation) = mutation {
        return cel::mutate(mutation, frame.run, exceptions);
    }
    if let Some(Err(error)) = expanded_first.map(|tree| frame.all().tree(tree).map(drop)) {
        return Response::error(SUBSTITUTION, error);
    }
    let request = frame.run.request;
    match apply(mutation, frame, request.object()) {
        Err(error) => error.response(frame.run),
        Ok(Some(object)) if object != *request.object() => {
            let (kind, name) = (request.object_kind(), request.subject_name());
            let message = message(kind, request.target().object_namespace(), name);
            Response {
                effects: vec![Effect::PatchAdmitted(object)],
                ..Response::new(Status::Pass, message)
            }
        }
        Ok(_) => Response::new(Status::Skip, NO_PATCHES),
    }
}

pub(super) fn message(kind: &str, namespace: &str, name: &str) -> String {
    match namespace {
        "" => format!("mutated {kind}/{name}"),
        _ => format!("mutated {kind}/{name} in namespace {namespace}"),
    }
}

pub(super) enum MutationError {
    /// The patch does not fit the object. The cause may quote either.
    Patch(String),
    Other(String),
}

impl MutationError {
    pub(super) fn response(self, run: &Run) -> Response {
        match self {
            Self::Patch(_) if run.holds_credential.get() => {
                Response::error(PATCH_FAILURE, WITHHELD)
            }
            Self::Patch(cause) => Response::error(PATCH_FAILURE, cause),
            Self::Other(message) => Response::new(Status::Error, message),
        }
    }
}

/// The error for a patch of a stored object that would make another object of it.
pub(super) fn changed_identity(before: &Value, after: &Value) -> Option<Response> {
    let identity = |it| {
        (
            ObjectReference::to(it),
            text(it, "/metadata/resourceVersion"),
        )
    };
    let cause = "it changes the target's kind, namespace, name, uid or resourceVersion";
    (identity(before) != identity(after)).then(|| Response::error(PATCH_FAILURE, cause))
}

/// `None` leaves the object as it is.
pub(super) fn apply(
    mutation: &Mutation,
    frame: &Frame,
    object: &Value,
) -> Result<Option<Value>, MutationError> {
    let (view, Run { rule, budget, .. }) = (frame.all(), frame.run);
    let substitution = |error| MutationError::Other(format!("{SUBSTITUTION}: {error}"));
    let patched = match mutation {
        Mutation::ForEach(loops) => return for_each(loops, frame, object),
        // `evaluate` runs these, and no `foreach` holds one.
        Mutation::Cel(_) => return Ok(None),
        Mutation::Merge(patch) => {
            let patch = view.merge_patch(patch).map_err(substitution)?;
            let template = Vec::from_iter(rule.pod_template.iter().map(String::as_str));
            let passes = |pattern: &Value, value: &Value| pattern::passes(pattern, value, budget);
            strategic_merge::apply_with_template(object, &patch, &template, &passes)
        }
        Mutation::Json(patch) => {
            json::apply(object, &view.json_patch(patch).map_err(substitution)?).map(Some)
        }
    };
    let patched = patched.map_err(|error| MutationError::Patch(error.to_string()))?;
    // Each patch copies the object, which a `foreach` multiplies.
    budget
        .spend_copy(patched.as_ref().unwrap_or(object))
        .map_err(|error| MutationError::Other(error.to_string()))?;
    match patched {
        Some(patched) if !patched.is_object() => Err(MutationError::Other(
            "the patch leaves something that is not an object".to_owned(),
        )),
        patched => Ok(patched),
    }
}

fn for_each(
    loops: &[MutationLoop],
    frame: &Frame,
    object: &Value,
) -> Result<Option<Value>, MutationError> {
    let mut patched = None;
    for entry in loops {
        // `request.object` catches up with the patches between entries, not between elements.
        let refreshed = frame.with_object(patched.as_ref().filter(|_| frame.target().is_none()));
        let next = each_element(entry, &refreshed, patched.as_ref().unwrap_or(object))?;
        patched = next.or(patched);
    }
    Ok(patched)
}

fn each_element(
    entry: &MutationLoop,
    frame: &Frame,
    object: &Value,
) -> Result<Option<Value>, MutationError> {
    let failure = |what: &'static str| {
        move |error: EvalError| MutationError::Other(format!("failed to evaluate {what}: {error}"))
    };
    let view = frame.all().for_query(&entry.each.list);
    let list = view.list(&entry.each.list).map_err(failure("list"))?;
    let mut elements: Vec<_> = elements(&list).collect();
    (frame.run.budget.spend_items(elements.len())).map_err(failure("list"))?;
    if entry.is_descending {
        elements.reverse();
    }
    let mut patched = None;
    for (index, element) in &elements {
        let frame = frame.for_element(&entry.each, *index, element);
        let decision = frame
            .all()
            .decide(&entry.each.preconditions, ConditionUse::Mutate);
        if decision.map_err(failure("preconditions"))?.holds {
            patched =
                apply(&entry.mutation, &frame, patched.as_ref().unwrap_or(object))?.or(patched);
        }
    }
    Ok(patched)
}

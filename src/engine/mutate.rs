//! Runs mutate rules.

use std::sync::Arc;

use serde_json::Value;

use super::condition::Effect;
use super::lookups::{Facts, Lookups};
use super::patch::{json, strategic};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::{Finding, Trial, by_policy};
use super::run::Run;
use super::scope::{Frame, elements};
use super::{cel, pattern};
use crate::expr::EvalError;
use crate::policy::{
    Body, Exception, FailurePolicy, Mutation, MutationLoop, Phase, Rule, Selected, Selection,
};

const SUBSTITUTION: &str = "variable substitution failed";

/// Changes the request's object. Each rule sees what those before it made.
pub(crate) fn mutate(
    selection: &Selection,
    request: &mut Request,
    lookups: &dyn Lookups,
) -> Vec<RuleResult> {
    let facts = Facts::new(lookups);
    let attempt = |selected: Selected, request: &Request| {
        let trial = Trial {
            selected,
            is_scan: selection.is_scan(),
            request,
            facts: &facts,
        };
        let mut patched = None;
        let result = trial.run(|frame, exceptions| Some(judge(frame, exceptions, &mut patched)))?;
        if let (Some(explainer), Some(patched)) = (facts.explainer, &patched) {
            explainer.patched(&trial, &result, patched);
        }
        Some((result, patched))
    };
    let mut results: Vec<RuleResult> = Vec::new();
    // Rules that asked to run again if the object changes after them, each with what it left.
    let mut reinvoked = Vec::new();
    for rules in by_policy(selection, Phase::Mutate) {
        let (first_result, mut original, mut is_void) = (results.len(), None, false);
        for selected in rules {
            let Some((mut result, patched)) = attempt(selected, request) else {
                continue;
            };
            if let Some(object) = patched {
                let before = request.replace_object(object);
                // The Pods made from a template are patched too, so the patch must bear a second run.
                let acts_twice = is_json_copy(selected.rule)
                    && attempt(selected, request)
                        .is_some_and(|(again, _)| again.status != Status::Skip);
                if acts_twice {
                    request.set_object(before);
                    leave_to_pods(
                        &mut result,
                        "its JSON patch would act again, or fail, on each Pod",
                    );
                } else {
                    original.get_or_insert(before);
                }
            }
            // Kyverno copies no rule of such a policy, so none was written with templates in mind.
            if result.status == Status::Error
                && !selected.rule.pod_template.is_empty()
                && matches!(selected.rule.body, Body::Mutate { .. })
                && selected.policy.rules().iter().any(has_json_patch)
            {
                let cause = Arc::clone(&result.message);
                leave_to_pods(&mut result, &cause);
            }
            if asks_for_reinvocation(selected) && result.status != Status::Error {
                reinvoked.push((selected, results.len(), request.object().clone()));
            }
            is_void |= result.status == Status::Error
                && selected.policy.failure_policy() == FailurePolicy::Ignore
                && !matches!(selected.rule.body, Body::Unrunnable { .. });
            let is_last = result.status == Status::Pass && selected.policy.stops_at_first_rule();
            results.push(result);
            if is_last {
                break;
            }
        }
        if let Some(original) = original.filter(|_| is_void) {
            request.set_object(original);
            for undone in results
                .iter_mut()
                .skip(first_result)
                .filter(|result| result.status == Status::Pass)
            {
                undone.status = Status::Skip;
                undone.message =
                    "no patches applied, since another rule of the policy had an error".into();
            }
        }
    }
    for (selected, position, left) in reinvoked {
        if left != *request.object()
            && let Some((again, patched)) = attempt(selected, request)
            && let Some(first) = results
                .get_mut(position)
                .filter(|_| again.status != Status::Skip)
        {
            *first = again;
            patched
                .into_iter()
                .for_each(|object| request.set_object(object));
        }
    }
    facts.explainer.inspect(|each| each.end_mutation(request));
    results
}

fn has_json_patch(rule: &Rule) -> bool {
    matches!(&rule.body, Body::Mutate { mutation, .. } if mutation.has_json_patch())
}

fn is_json_copy(rule: &Rule) -> bool {
    !rule.pod_template.is_empty() && has_json_patch(rule)
}

fn leave_to_pods(result: &mut RuleResult, cause: &str) {
    result.status = Status::Skip;
    result.blocks = false;
    result.message =
        format!("the rule is applied to Pods only, not to this template: {cause}").into();
}

fn asks_for_reinvocation(selected: Selected) -> bool {
    matches!(&selected.rule.body, Body::Mutate { mutation: Mutation::Cel(cel), .. } if cel.is_reinvoked)
}

fn judge(frame: &Frame, exceptions: &[&Exception], patched: &mut Option<Value>) -> Finding {
    let Run { request, rule, .. } = *frame.run;
    let unchanged = || Finding::new(Status::Skip, "no patches applied");
    let Body::Mutate {
        mutation,
        expanded_first,
    } = &rule.body
    else {
        return unchanged();
    };
    if let Mutation::Cel(mutation) = mutation {
        return cel::mutate(mutation, frame.run, exceptions, patched);
    }
    if let Some(Err(error)) = expanded_first
        .as_ref()
        .map(|tree| frame.all().tree(tree).map(drop))
    {
        return Finding::error(SUBSTITUTION, error);
    }
    match apply(mutation, frame, request.object()) {
        Err(message) => Finding::new(Status::Error, message),
        Ok(Some(object)) if object != *request.object() => {
            *patched = Some(object);
            let (kind, name) = (request.object_kind(), request.subject_name());
            let message = match request.target().object_namespace() {
                "" => format!("mutated {kind}/{name}"),
                namespace => format!("mutated {kind}/{name} in namespace {namespace}"),
            };
            Finding::new(Status::Pass, message)
        }
        Ok(_) => unchanged(),
    }
}

/// `None` leaves the object as it is.
fn apply(mutation: &Mutation, frame: &Frame, object: &Value) -> Result<Option<Value>, String> {
    let (view, budget) = (frame.all(), &frame.run.budget);
    let substitution = |error| format!("{SUBSTITUTION}: {error}");
    let patched = match mutation {
        Mutation::ForEach(loops) => return for_each(loops, frame, object),
        // `judge` runs these, and no `foreach` holds one.
        Mutation::Cel(_) => return Ok(None),
        Mutation::Merge(draft) => {
            let patch = view.merge_patch(draft).map_err(substitution)?;
            let template: Vec<&str> = frame
                .run
                .rule
                .pod_template
                .iter()
                .map(String::as_str)
                .collect();
            let passes = |pattern: &Value, value: &Value| pattern::passes(pattern, value, budget);
            strategic::apply_with_template(object, &patch, &template, &passes)
        }
        Mutation::Json(patch) => {
            json::apply(object, &view.json_patch(patch).map_err(substitution)?).map(Some)
        }
    };
    let patched = patched.map_err(|error| format!("failed to apply the patch: {error}"))?;
    // Each patch copies the object, which a `foreach` multiplies.
    budget
        .spend_copy(patched.as_ref().unwrap_or(object))
        .map_err(|error| error.to_string())?;
    match patched {
        Some(patched) if !patched.is_object() => {
            Err("the patch leaves something that is not an object".to_owned())
        }
        patched => Ok(patched),
    }
}

fn for_each(
    loops: &[MutationLoop],
    frame: &Frame,
    object: &Value,
) -> Result<Option<Value>, String> {
    let mut patched = None;
    for entry in loops {
        // `request.object` catches up with the patches between entries, not between elements.
        let refreshed = frame.with_object(patched.as_ref());
        let next = each_element(entry, &refreshed, patched.as_ref().unwrap_or(object))?;
        patched = next.or(patched);
    }
    Ok(patched)
}

fn each_element(
    entry: &MutationLoop,
    frame: &Frame,
    object: &Value,
) -> Result<Option<Value>, String> {
    let failure =
        |what: &'static str| move |error: EvalError| format!("failed to evaluate {what}: {error}");
    let view = frame.all().for_query(&entry.each.list);
    let list = view.list(&entry.each.list).map_err(failure("list"))?;
    let mut elements: Vec<_> = elements(&list).collect();
    frame
        .run
        .budget
        .spend_items(elements.len())
        .map_err(failure("list"))?;
    if entry.is_descending {
        elements.reverse();
    }
    let mut patched = None;
    for (index, element) in &elements {
        let frame = frame.for_element(&entry.each, *index, element);
        let decision = frame
            .all()
            .decide(&entry.each.preconditions, Effect::Mutates);
        if decision.map_err(failure("preconditions"))?.holds {
            patched =
                apply(&entry.mutation, &frame, patched.as_ref().unwrap_or(object))?.or(patched);
        }
    }
    Ok(patched)
}

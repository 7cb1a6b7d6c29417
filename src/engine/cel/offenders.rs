//! The offenders of a CEL rule: the parts of each validation that make it false.

use super::host::RuleHost;
use super::{conditions_hold, params};
use crate::engine::offenders::OffenderList;
use crate::engine::run::Run;
use crate::expr::cel::{Reading, Reason};
use crate::k8s::support::excerpt;
use crate::policy::{CelCheck, Exception};

const MAX_TEXT: usize = 200;

pub(in crate::engine) fn offenders(
    check: &CelCheck,
    run: &Run,
    exceptions: &[&Exception],
    list: &mut OffenderList,
) {
    let host = RuleHost::new(run, exceptions);
    let Some(params) = &check.params else {
        return validations(check, &host, list);
    };
    for params in &params::find(&host, params).unwrap_or_default() {
        let mut host = RuleHost::new(run, exceptions);
        host.params = params;
        validations(check, &host, list);
    }
}

fn validations(check: &CelCheck, host: &RuleHost, list: &mut OffenderList) {
    let evaluator = host.evaluator(&check.program);
    if !conditions_hold(host.run, &check.program, &evaluator).unwrap_or(false) {
        return;
    }
    let mut is_first = true;
    for validation in &check.validations {
        let holds = evaluator.holds(&validation.expression);
        // The rule's own message is only that of the first.
        if holds == Ok(true) {
            continue;
        } else if !std::mem::take(&mut is_first) && holds.is_ok() {
            list.add(
                &[],
                &format!("also: {}", excerpt(&validation.message, MAX_TEXT)),
            );
        }
        let reasons = evaluator.all_reasons(&validation.expression, &|it| list.locate(it));
        let mut guard_was_alternative = None;
        for (position, reason) in reasons.iter().enumerate() {
            let is_alternative = guard_was_alternative
                .take()
                .unwrap_or(reason.is_alternative);
            // In `!has(a) || a.b`, it is `a.b` that matters.
            let is_guard = reason.holds == Some(true)
                && reason.text.starts_with("has(")
                && (reasons.get(position + 1)).is_some_and(|next| next.is_alternative);
            if is_guard {
                guard_was_alternative = Some(is_alternative);
            } else {
                list.prefix = if is_alternative { "or else " } else { "" }.to_owned();
                add(reason, list);
            }
        }
        list.prefix.clear();
    }
}

fn add(reason: &Reason, list: &mut OffenderList) {
    let is_of_object = |it: &&Reading| it.keys.first().is_some_and(|root| root == "object");
    let readings = reason.readings.iter().rev().filter(is_of_object);
    // An error is the writer's to mend only if a field is missing.
    let readings = readings.filter(|it| reason.holds.is_some() || it.value.is_none());
    let wanted = reason.holds != Some(true);
    let Some(reading) = readings.max_by_key(|it| it.keys.len()) else {
        if reason.holds.is_some() {
            let text = excerpt(&reason.text, MAX_TEXT);
            list.add(&[], &format!("expected {text} to be {wanted}"));
        }
        return;
    };
    // An empty key stands for one that is computed.
    let known = reading.keys.iter().skip(1).take_while(|it| !it.is_empty());
    let path = Vec::from_iter(known.cloned());
    let is_word = |key: &&String| key.chars().all(|c| c.is_ascii_alphabetic());
    let text = match path.len() + 1 == reading.keys.len() {
        true => {
            let name = path.last().filter(is_word).map_or("self", String::as_str);
            reason.text.replace(&reading.path, name)
        }
        false => reason.text.clone(),
    };
    list.field(
        &path,
        &format!("{} to be {wanted}", excerpt(&text, MAX_TEXT)),
    );
}

//! Makes a result fit for Events and reports, which far more people can read than a Secret.

use std::sync::Arc;

use crate::engine::{ANCHORS_UNMET, PRE_EXISTING, Phase, RuleResult, Status};
use crate::k8s::attributes::Target;
use crate::k8s::credential::{self, WITHHELD};
use crate::k8s::support::clipped;
use crate::policy::{Check, Rule, RuleMessage};

pub(crate) const MAX_TEXT: usize = 4096;
const FIXED: [&str; 5] = [
    "skip",
    "preconditions not met",
    "no patches applied",
    ANCHORS_UNMET,
    PRE_EXISTING,
];
/// The properties that only name objects.
const OBJECT_NAMES: [&str; 2] = ["generated-resources", "patched-target"];

pub(crate) fn publishable(result: &RuleResult, target: &Target) -> RuleResult {
    let mut result = result.clone();
    // An effect holds whole objects, which may be Secrets.
    result.effects.clear();
    result.offenders.clear();
    if result.saw_credential || credential::in_resource(&target.resource, &target.subresource) {
        let policy = Arc::clone(&result.policy);
        let rule = policy.rules().iter().find(|rule| rule.name == result.rule);
        let is_fixed = !result.exceptions.is_empty() || FIXED.contains(&&*result.message);
        if !is_fixed && !rule.is_some_and(|rule| quotes_nothing(rule, &result)) {
            result.message = match rule.and_then(written_message) {
                Some(written) if result.status == Status::Fail => {
                    format!("{} ({WITHHELD})", written.source.trim_end()).into()
                }
                _ => WITHHELD.into(),
            };
        }
        (result.properties).retain(|name, _| OBJECT_NAMES.contains(&name.as_str()));
        if !result.exceptions.is_empty() {
            let names: Vec<&str> = result.exceptions.iter().map(|key| &*key.name).collect();
            (result.properties).insert("exceptions".to_owned(), names.join(","));
        }
    }
    if result.message.len() > MAX_TEXT {
        result.message = clipped(&result.message, MAX_TEXT).into();
    }
    for value in result.properties.values_mut() {
        if value.len() > MAX_TEXT {
            *value = clipped(value, MAX_TEXT);
        }
    }
    result
}

fn written_message(rule: &Rule) -> Option<&RuleMessage> {
    rule.body.validation()?.message.as_ref()
}

/// Whether the message holds only the policy's words and the object's name.
fn quotes_nothing(rule: &Rule, result: &RuleResult) -> bool {
    let has_fixed_message = written_message(rule).is_none_or(|text| !text.source.contains("{{"));
    match (result.status, rule.body.validation()) {
        (Status::Pass, _) => result.phase != Phase::Validate || result.message == rule.pass_message,
        (Status::Fail, Some(validation)) if has_fixed_message => match &validation.check {
            Check::Pattern(pattern) => pattern.variables.is_empty(),
            Check::AnyPattern(patterns) => patterns.iter().all(|p| p.variables.is_empty()),
            Check::Assert(assert) => !assert.tree.iterates(),
            Check::Cel(check) => {
                (check.validations.iter()).any(|own| *own.message == *result.message)
            }
            _ => written_message(rule).is_some_and(|text| *text.source == *result.message),
        },
        _ => false,
    }
}

//! Judges a Pod, or a controller's template, by the Pod Security Standards.

mod checks;
mod offenders;
mod pod;
mod report;
pub(super) mod standards;
#[cfg(test)]
mod tests;

use std::fmt;

use serde_json::Value;

pub(super) use self::offenders::offenders;
use self::pod::{FieldCause, FieldError, Pod};
pub(crate) use self::report::properties;
use crate::expr::glob::{self, Glob};
use crate::k8s::json::at_path;
use crate::k8s::pod_controllers::{POD_TEMPLATE_PATH, TEMPLATE, pod_path};
use crate::policy::pod_security::{Control, Exclusion, Level, PodSecurity};

/// One failed check.
#[derive(Debug)]
pub(crate) struct FailedCheck {
    control: Control,
    level: Level,
    reason: &'static str,
    errors: Vec<String>,
}

/// The checks that `object` fails, less what the rule and `extra` (from exceptions) waive.
pub(crate) fn check(
    rule: &PodSecurity,
    extra: &[&Exclusion],
    kind: &str,
    object: &Value,
) -> Result<Vec<FailedCheck>, String> {
    let path = template_path(kind);
    let prefix = || String::from_iter(path.iter().flat_map(|key| [key, "."]));
    let has_spec = |template: &&Value| template.get("spec").is_some_and(Value::is_object);
    let template = at_path(object, path).filter(has_spec).ok_or_else(|| {
        let prefix = prefix();
        format!("podSecurity needs a Pod or a Pod template, and this {kind} has no {prefix}spec")
    })?;
    let pod = Pod::new(template, rule.version);
    let exclusions = || rule.exclude.iter().chain(extra.iter().copied());
    let is_windows = pod.spec.get("os.name").is_some_and(|os| os == "windows");
    let checks =
        standards::checks(rule).filter(|it| !(is_windows && it.spares_windows(rule.version)));
    let violations = checks.filter_map(|check| {
        let mut failed = Vec::new();
        (check.restrictions.iter()).for_each(|it| pod.find(it, &mut failed));
        failed.retain(|found| !exclusions().any(|it| waives(it, check.control, found)));
        let errors = Vec::from_iter(failed.iter().map(|found| format!("{}{found}", prefix())));
        (!errors.is_empty()).then_some(FailedCheck {
            control: check.control,
            level: check.level,
            reason: check.reason,
            errors,
        })
    });
    Ok(violations.collect())
}

pub(crate) fn message(name: &str, rule: &PodSecurity, violations: &[FailedCheck]) -> String {
    let PodSecurity { level, version, .. } = rule;
    let checks: String = violations.iter().map(FailedCheck::to_string).collect();
    format!(
        "Validation rule '{name}' failed. It violates PodSecurity \"{level}:{version}\": {checks}"
    )
}

impl FailedCheck {
    /// Each with the name of the control.
    pub(super) fn errors(&self) -> impl Iterator<Item = (&str, &str)> {
        (self.errors.iter()).map(|error| (self.control.name(), error.as_str()))
    }
}

impl fmt::Display for FailedCheck {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (reason, errors) = (self.reason, self.errors.join(", "));
        write!(
            out,
            "(Forbidden reason: {reason}, field error list: [{errors}])"
        )
    }
}

/// An unknown kind is taken for a controller.
pub(super) fn template_path(kind: &str) -> &'static [&'static str] {
    match kind {
        "PodTemplate" => POD_TEMPLATE_PATH,
        _ => pod_path(kind).unwrap_or(TEMPLATE),
    }
}

fn waives(exclusion: &Exclusion, control: Control, error: &FieldError) -> bool {
    let listed = |globs: &[Glob], text: &str| globs.iter().any(|glob| glob.matches(text));
    let reaches = || match error.image {
        Some(image) => listed(&exclusion.images, image),
        None => exclusion.images.is_empty(),
    };
    // As in Kyverno, `values` does not narrow an error that has no value, such as a volume's type.
    let covers = |field: &String| {
        glob::matches(field, &error.field)
            && error
                .values()
                .iter()
                .all(|value| listed(&exclusion.values, value))
    };
    exclusion.control == control
        && reaches()
        && exclusion.restricted_field.as_ref().is_none_or(covers)
}

impl fmt::Display for FieldError<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = &self.field;
        match &self.cause {
            FieldCause::Missing => write!(out, "{field}: Required value"),
            FieldCause::Present => write!(out, "{field}: Forbidden"),
            FieldCause::Value(value) => {
                write!(out, "{field} is forbidden, forbidden values found: {value}")
            }
            FieldCause::Values(values) => write!(
                out,
                "{field} is forbidden, forbidden values found: [{}]",
                values.join(" ")
            ),
        }
    }
}

//! Says what the standard allows in each field that breaks it.

use serde_json::Value;

use super::pod::Pod;
use super::standards::{self, Allowed, DROPPED, LOCAL_PROFILE, Restriction, allowed_by};
use super::waives;
use crate::k8s::json::at_path;
use crate::policy::pod_security::{Exclusion, PodSecurity, Version};

/// Each field's path in `object`, whose Pod is at `template`, with what is expected there.
pub(in crate::engine) fn offenders(
    rule: &PodSecurity,
    extra: &[&Exclusion],
    template: &[&str],
    object: &Value,
) -> Vec<(Vec<String>, String)> {
    let pod = at_path(object, template).unwrap_or(&Value::Null);
    let (pod, mut found) = (Pod::new(pod, rule.version), Vec::new());
    let exclusions = || rule.exclude.iter().chain(extra.iter().copied());
    let is_windows = pod.spec.get("os.name").is_some_and(|os| os == "windows");
    for check in
        standards::checks(rule).filter(|it| !(is_windows && it.spares_windows(rule.version)))
    {
        for restriction in check.restrictions {
            let mut errors = Vec::new();
            pod.find(restriction, &mut errors);
            errors.retain(|error| !exclusions().any(|it| waives(it, check.control, error)));
            found.extend(errors.iter().map(|error| {
                let path = template.iter().copied().chain(steps(&error.field));
                let expected = expected(restriction, &error.field, rule.version);
                (path.map(str::to_owned).collect(), expected)
            }));
        }
    }
    found
}

fn steps(field: &str) -> Vec<&str> {
    let annotation = field.strip_prefix("metadata.annotations[");
    match annotation.and_then(|key| key.strip_suffix(']')) {
        Some(key) => vec!["metadata", "annotations", key],
        None => Vec::from_iter(field.split(['.', '[', ']']).filter(|it| !it.is_empty())),
    }
}

fn expected(restriction: &Restriction, field: &str, version: Version) -> String {
    let words = |allowed: Allowed| match allowed {
        Allowed::Flag(flag) => flag.to_string(),
        Allowed::Zero => "0".to_owned(),
        Allowed::NonZero => "anything but 0".to_owned(),
        Allowed::Texts([only]) => format!("{only:?}"),
        Allowed::Texts(texts) => format!("one of {texts:?}"),
        Allowed::TextsSince(texts) => {
            format!("one of {:?}", Vec::from_iter(allowed_by(version, texts)))
        }
        Allowed::Profiles(texts) => format!("one of {texts:?} or \"{LOCAL_PROFILE}*\""),
    };
    match *restriction {
        Restriction::Field(_, fields) => {
            let own = fields.iter().filter(|(path, _)| field.ends_with(path));
            String::from_iter(own.map(|(_, allowed)| words(*allowed) + ", or no such field"))
        }
        Restriction::Inherited(_, allowed) => words(allowed) + ", in the container or for the Pod",
        Restriction::CapabilityLists { .. } if field.ends_with(DROPPED) => {
            "a list with \"ALL\"".to_owned()
        }
        Restriction::CapabilityLists { may_add, .. } => format!("only {}", words(may_add)),
        Restriction::Explicit(_, allowed)
        | Restriction::Element { allowed, .. }
        | Restriction::Annotations(_, allowed)
        | Restriction::PartAnnotations { allowed, .. } => words(allowed),
        Restriction::NoHostPath => "no such field".to_owned(),
        Restriction::VolumeSources(safe) => format!("a volume of one of the types {safe:?}"),
    }
}

//! Parsers for the flag values that several commands take.

use std::time::Duration;

use crate::admission::pause::stored::is_policy_name;
use crate::admission::policies::ExceptionScope;
use crate::k8s::duration;
use crate::k8s::names::is_dns_label;

pub(super) fn namespace(text: &str) -> Result<String, &'static str> {
    let name = is_dns_label(text).then(|| text.to_owned());
    name.ok_or("expected one namespace's name: lower-case letters, digits and dashes")
}

pub(super) fn policy(text: &str) -> Result<String, &'static str> {
    let name = is_policy_name(text).then(|| text.to_owned());
    name.ok_or("expected a policy's NAME, NAMESPACE/NAME or KIND/NAME")
}

pub(super) fn exception_scope(text: &str) -> Result<ExceptionScope, &'static str> {
    match text {
        "*" => Ok(ExceptionScope::Everywhere),
        name => namespace(name).map(ExceptionScope::Namespace),
    }
}

pub(super) fn interval(text: &str) -> Result<Duration, &'static str> {
    duration::parse(text)
        .and_then(|signed| u64::try_from(signed).ok())
        .map(Duration::from_nanos)
        .filter(|time| time.as_secs() >= 1)
        .ok_or("expected a second or more, with a unit, such as 90s or 1h30m")
}

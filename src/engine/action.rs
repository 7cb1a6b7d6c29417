//! Decides whether a validate rule enforces in a request's namespace.

use super::lookups::Facts;
use super::request::Request;
use crate::policy::{Action, Override, Policy, Rule};

/// Kyverno resolves the action twice, in two ways, and blocks only if both say Enforce. If the
/// Namespace cannot be read, an override that needs it applies only if it says Enforce.
pub(super) fn enforces(policy: &Policy, rule: &Rule, request: &Request, facts: &Facts) -> bool {
    let first = |overrides: &[Override], needs_both: bool| {
        let applicable = overrides.iter().find(|entry| {
            applies(entry, needs_both, request, facts).unwrap_or(entry.action == Action::Enforce)
        });
        applicable.map(|entry| entry.action)
    };
    let (own, inherited) = (&rule.actions, policy.actions());
    let overrides = if own.overrides.is_empty() {
        &inherited.overrides
    } else {
        &own.overrides
    };
    let selecting = first(overrides, false).or(own.action).or(inherited.action);
    let blocking = || {
        let of_rule = first(&own.overrides, true).or(own.action);
        of_rule
            .or_else(|| first(&inherited.overrides, true))
            .or(inherited.action)
    };
    selecting == Some(Action::Enforce) && blocking() == Some(Action::Enforce)
}

fn applies(
    entry: &Override,
    needs_both: bool,
    request: &Request,
    facts: &Facts,
) -> Result<bool, String> {
    let namespace = request.target().object_namespace();
    let is_listed = entry.namespaces.iter().any(|glob| glob.matches(namespace));
    let Some(selector) = &entry.selector else {
        return Ok(is_listed || entry.namespaces.is_empty());
    };
    if !entry.namespaces.is_empty() && is_listed != needs_both {
        return Ok(is_listed);
    }
    Ok(selector.matches(facts.namespace(request)?))
}

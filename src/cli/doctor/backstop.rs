//! Whether the native policies that kubegate means to have are installed.

use std::collections::BTreeSet;

use super::paths::NativeState;
use super::{CheckResults, Health, Installation, poll_until};
use crate::cluster::api::ApiError;
use crate::cluster::owned;
use crate::controllers::coverage::Coverage;
use crate::k8s::admission::{BINDINGS, MUTATIONS, POLICIES};
use crate::k8s::pointer::text;

pub(super) async fn check(
    install: &Installation<'_>,
    coverage: Option<&Coverage>,
    is_suspended: Option<bool>,
    results: &mut CheckResults,
) -> NativeState {
    let is_on = install.any_replica(|replica| replica.has_backstop);
    let plan = coverage.filter(|_| is_on == Some(true));
    let rules = plan.into_iter().flat_map(|plan| &plan.rules);
    let wanted = BTreeSet::from_iter(rules.clone().filter_map(|rule| rule.native.clone()));
    // Nothing is installed during a pause.
    let is_settled = |found: &BTreeSet<_>| is_suspended == Some(true) || found.is_superset(&wanted);
    let unsure = match plan {
        _ if is_suspended == Some(true) => NativeState::None,
        Some(_) => NativeState::AsPlanned,
        None => NativeState::Unplanned,
    };
    let found = match poll_until(async || bound(install).await, is_settled).await {
        Ok(found) => found,
        Err(error) => {
            results.cannot_see("backstop", "the native policies", &error);
            return unsure;
        }
    };
    let (health, message, natives) = match is_on {
        Some(false) | None if found.is_empty() => {
            let state = is_on.map_or("no native policy is installed", |_| "off");
            let message = format!("{state}, so the API server enforces no rule by itself");
            (Health::Warning, message, NativeState::None)
        }
        _ if is_suspended == Some(true) => {
            let message = "suspended, so the API server only warns";
            (Health::Warning, message.to_owned(), NativeState::None)
        }
        Some(false) => {
            let message = format!(
                "no kubegate keeps these native policies in step, yet they are enforced: {}; start one with \
                 --backstop, or run `kubegate unregister`",
                names(found.iter())
            );
            (Health::Broken, message, unsure)
        }
        _ if plan.is_none() || is_suspended.is_none() => {
            let count = found.len();
            let message =
                format!("{count} native policies are bound; cannot see which rules they enforce");
            (Health::Unknown, message, unsure)
        }
        _ if !found.is_superset(&wanted) => {
            let message = format!(
                "not installed: {}; each policy's Backstop condition says why",
                names(wanted.difference(&found))
            );
            (Health::Broken, message, NativeState::InForce(found))
        }
        _ => {
            let enforcing =
                rules.filter(|rule| rule.at_admission && rule.action.contains("Enforce"));
            let native = enforcing.clone().filter(|rule| rule.native.is_some());
            let message = format!(
                "the API server enforces {} of {} enforcing rules by itself",
                native.count(),
                enforcing.count()
            );
            (Health::Ok, message, NativeState::InForce(found))
        }
    };
    results.add("backstop", health, message);
    let problems = plan.into_iter().flat_map(|plan| &plan.rules);
    let problems = problems.filter_map(|it| Some((&it.policy, it.list_problem.as_ref()?)));
    for (policy, problem) in BTreeSet::from_iter(problems) {
        results.add(
            "backstop",
            Health::Broken,
            format!("policy {policy}: {problem}"),
        );
    }
    natives
}

fn names<'n>(names: impl Iterator<Item = &'n String>) -> String {
    Vec::from_iter(names.map(String::as_str)).join(", ")
}

/// The names of our native policies that have a binding.
async fn bound(install: &Installation<'_>) -> Result<BTreeSet<String>, ApiError> {
    let name = |object: &_| text(object, "/metadata/name").to_owned();
    let names = |objects: Vec<_>| BTreeSet::from_iter(objects.iter().map(name));
    let mut bound = BTreeSet::new();
    for [policies, bindings] in [[POLICIES, BINDINGS]].into_iter().chain(MUTATIONS) {
        let policies = owned::list(install.api, policies, install.namespace).await?;
        let bindings = owned::list(install.api, bindings, install.namespace).await?;
        bound.extend(&names(policies) & &names(bindings));
    }
    Ok(bound)
}

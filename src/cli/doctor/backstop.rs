//! Whether the native policies that kubegate means to have are installed.

use std::collections::BTreeSet;

use super::paths::Natives;
use super::{Findings, Health, patiently};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::Instance;
use crate::cluster::owned;
use crate::controllers::coverage::Coverage;
use crate::k8s::admission::{BINDINGS, POLICIES};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;

/// Each `Option` is `None` where that cannot be seen.
pub(super) async fn check(
    api: &Api,
    namespace: &str,
    instances: Option<&[Instance]>,
    coverage: Option<&Coverage>,
    is_suspended: Option<bool>,
    findings: &mut Findings,
) -> Natives {
    let is_on = instances.map(|all| all.iter().any(|instance| instance.has_backstop));
    let plan = coverage.filter(|_| is_on == Some(true));
    let rules = plan.into_iter().flat_map(|plan| &plan.rules);
    let wanted = BTreeSet::from_iter(rules.clone().filter_map(|rule| rule.native.clone()));
    // Nothing is installed during a pause.
    let is_final = |found: &Result<BTreeSet<String>, ApiError>| {
        is_suspended == Some(true) || found.as_ref().map_or(true, |it| it.is_superset(&wanted))
    };
    let unsure = if plan.is_some() {
        Natives::AsPlanned
    } else {
        Natives::Unplanned
    };
    let found = match patiently(async || bound(api, namespace).await, is_final).await {
        Ok(found) => found,
        Err(error) => {
            findings.cannot_see("backstop", "the native policies", &error);
            return if is_suspended == Some(true) {
                Natives::None
            } else {
                unsure
            };
        }
    };
    let (health, message, natives) = match is_on {
        Some(false) | None if found.is_empty() => {
            let state = if is_on.is_some() {
                "off"
            } else {
                "no native policy is installed"
            };
            let message = format!("{state}, so the API server enforces no rule by itself");
            (Health::Warning, message, Natives::None)
        }
        _ if is_suspended == Some(true) => {
            let message = "suspended, so the API server only warns";
            (Health::Warning, message.to_owned(), Natives::None)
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
            let message = format!(
                "{} native policies are bound; cannot see which rules they enforce",
                found.len()
            );
            (Health::Unknown, message, unsure)
        }
        _ if !found.is_superset(&wanted) => {
            let message = format!(
                "not installed: {}; each policy's Backstop condition says why",
                names(wanted.difference(&found))
            );
            (Health::Broken, message, Natives::InForce(found))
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
            (Health::Ok, message, Natives::InForce(found))
        }
    };
    findings.add("backstop", health, message);
    natives
}

fn names<'n>(names: impl Iterator<Item = &'n String>) -> String {
    Vec::from_iter(names.map(String::as_str)).join(", ")
}

async fn bound(api: &Api, namespace: &str) -> Result<BTreeSet<String>, ApiError> {
    let list = async |collection: Collection<'_>| -> Result<BTreeSet<String>, ApiError> {
        let objects = owned::list(api, collection, namespace).await?;
        Ok(objects
            .iter()
            .map(|object| text(object, "/metadata/name").to_owned())
            .collect())
    };
    Ok(&list(POLICIES).await? & &list(BINDINGS).await?)
}

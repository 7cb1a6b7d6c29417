//! Whether the webhook judges direct writes. The check sends a canary of its own, so it does not
//! rely on what the replicas last reported.

use serde_json::Value;

use super::paths::Tristate;
use super::{CheckResults, Health, Installation, poll_until};
use crate::admission::webhook::DEFAULT_PORT;
use crate::admission::webhook::canary::{self, Reachability};
use crate::cluster::api::ApiError;
use crate::cluster::owned;
use crate::k8s::admission::{MUTATING, VALIDATING};

pub(super) async fn check(
    install: &Installation<'_>,
    is_suspended: Option<bool>,
    results: &mut CheckResults,
) -> Tristate {
    let (health, message) = match health(install, is_suspended).await {
        Ok(found) => found,
        Err(error) => (
            Health::Unknown,
            format!("cannot see the registration: {error}"),
        ),
    };
    results.add("webhook", health, message);
    match health {
        Health::Ok => Tristate::Yes,
        Health::Unknown if is_suspended != Some(true) => Tristate::Unknown,
        _ => Tristate::No,
    }
}

async fn health(
    install: &Installation<'_>,
    is_suspended: Option<bool>,
) -> Result<(Health, String), ApiError> {
    let (api, namespace, replicas) = (install.api, install.namespace, &install.replicas);
    let name = owned::name_prefix(namespace);
    let registered = async || -> Result<usize, ApiError> {
        let mut count = 0;
        for collection in [MUTATING, VALIDATING] {
            count += usize::from(api.find::<Value>(&collection.item(&name)).await?.is_some());
        }
        Ok(count)
    };
    let mut running = install.running().iter();
    let port = running.clone().find_map(|replica| replica.webhook_port);
    let is_orphaned = replicas.is_some() && port.is_none();
    if port.is_none() && registered().await? == 0 {
        let state = if is_orphaned { "off" } else { "not registered" };
        let message = format!("{state}, so it judges no write that goes around the proxy");
        return Ok((Health::Warning, message));
    }
    let send = async || Ok::<_, ApiError>(canary::send(api, namespace).await);
    let reach = poll_until(send, |reach| *reach != Reachability::Unknown).await?;
    let problem = reach.problem(port.unwrap_or(DEFAULT_PORT));
    let (health, message) = match (reach, problem) {
        (Reachability::Reachable | Reachability::Untested(_), _)
            if is_orphaned && running.any(|replica| replica.observes) =>
        {
            let message = "still registered, but a kubegate that only observes answers it: run `kubegate unregister`";
            (Health::Warning, message.to_owned())
        }
        (_, Some(problem)) if is_orphaned => (
            Health::Broken,
            format!(
                "registered, but no kubegate runs it: start one, or run `kubegate unregister`; {problem}"
            ),
        ),
        (Reachability::Untested(cause), _) => (
            Health::Unknown,
            format!("cannot see whether the API server reaches it: {cause}"),
        ),
        (_, Some(problem)) => (Health::Broken, problem),
        _ if is_orphaned => (
            Health::Unknown,
            format!(
                "cannot see who answers it: no kubegate with a webhook reports to the namespace {namespace}"
            ),
        ),
        _ if is_suspended == Some(true) => (
            Health::Warning,
            "the API server reaches it, but it is suspended and judges nothing".to_owned(),
        ),
        _ if poll_until(&registered, |count| *count == 2).await? < 2 => (
            Health::Broken,
            "reachable, but not registered for real resources; kubegate's log says why".to_owned(),
        ),
        // A replica that observes or is paused answers the canary too.
        _ if replicas.is_none() || is_suspended.is_none() => (
            Health::Unknown,
            "the API server reaches it; cannot see whether it judges".to_owned(),
        ),
        _ => (Health::Ok, "the API server reaches it".to_owned()),
    };
    Ok((health, message))
}

//! Whether the webhook judges direct writes. The canary is sent from here, so the answer is of
//! this moment.

use serde_json::Value;

use super::paths::Answer;
use super::{Findings, Health, patiently};
use crate::admission::webhook::DEFAULT_PORT;
use crate::admission::webhook::canary::{self, Reach};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::Instance;
use crate::cluster::owned;
use crate::k8s::admission::{MUTATING, VALIDATING};

/// `instances` and `is_suspended` are `None` where they cannot be seen.
pub(super) async fn check(
    api: &Api,
    namespace: &str,
    instances: Option<&[Instance]>,
    is_suspended: Option<bool>,
    findings: &mut Findings,
) -> Answer {
    let (health, message) = match health(api, namespace, instances, is_suspended).await {
        Ok(found) => found,
        Err(error) => (
            Health::Unknown,
            format!("cannot see the registration: {error}"),
        ),
    };
    findings.add("webhook", health, message);
    match health {
        Health::Ok => Answer::Yes,
        Health::Unknown if is_suspended != Some(true) => Answer::CannotSee,
        _ => Answer::No,
    }
}

async fn health(
    api: &Api,
    namespace: &str,
    instances: Option<&[Instance]>,
    is_suspended: Option<bool>,
) -> Result<(Health, String), ApiError> {
    let name = owned::name_prefix(namespace);
    let registered = async || -> Result<usize, ApiError> {
        let mut count = 0;
        for collection in [MUTATING, VALIDATING] {
            count += usize::from(api.find::<Value>(&collection.item(&name)).await?.is_some());
        }
        Ok(count)
    };
    let mut running = instances.into_iter().flatten();
    let port = running.clone().find_map(|instance| instance.webhook_port);
    let is_orphaned = instances.is_some() && port.is_none();
    if port.is_none() && registered().await? == 0 {
        let state = if is_orphaned { "off" } else { "not registered" };
        let message = format!("{state}, so it judges no write that goes around the proxy");
        return Ok((Health::Warning, message));
    }
    let send = async || canary::send(api, namespace).await;
    let reach = patiently(send, |reach| *reach != Reach::Unasked).await;
    let problem = reach.problem(port.unwrap_or(DEFAULT_PORT));
    let (health, message) = match (reach, problem) {
        (Reach::Reachable | Reach::Untested(_), _)
            if is_orphaned && running.any(|instance| instance.observes) =>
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
        (Reach::Untested(cause), _) => (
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
        _ if patiently(&registered, |count| !matches!(count, Ok(..2))).await? < 2 => (
            Health::Broken,
            "reachable, but not registered for real resources; kubegate's log says why".to_owned(),
        ),
        // An observer answers the canary too, and a pause waives every review.
        _ if instances.is_none() || is_suspended.is_none() => (
            Health::Unknown,
            "the API server reaches it; cannot see whether it judges".to_owned(),
        ),
        _ => (Health::Ok, "the API server reaches it".to_owned()),
    };
    Ok((health, message))
}

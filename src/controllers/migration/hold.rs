//! Holds a first start back while it would deny writes for want of running a rule.
//!
//! A held replica has no policies in force. So it is not ready, does not stand for leader, and
//! registers nothing.

use std::time::Duration;

use tracing::{error, info, warn};

use super::{Migration, compatibility};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned;
use crate::cluster::service_calls::AllowedUrl;
use crate::controllers::coverage::Coverage;
use crate::k8s::admission::VALIDATING;

const RECHECK: Duration = Duration::from_secs(2);
/// An Event lasts an hour, and a log scrolls.
const REMIND: Duration = Duration::from_secs(600);

pub(crate) const WAYS_ON: &str = "To go on, leave those policies out (--policy-selector, Helm value \
    policySelector), only observe (--observe, observe=true), change the policies, or accept the \
    denials (--accept-unrunnable, acceptUnrunnable=true)";

pub(super) async fn until_safe(migration: &Migration, namespace: &str, allowed: &[AllowedUrl]) {
    let mut changes = migration.policies.changes();
    let mut told: Option<(Vec<String>, std::time::Instant)> = None;
    loop {
        changes.mark_unchanged();
        if let Some(policies) = migration.policies.listed() {
            let denials = compatibility::denials(&policies, allowed);
            if denials.is_empty() {
                break;
            }
            let is_news = (told.as_ref())
                .is_none_or(|(known, since)| *known != denials || since.elapsed() > REMIND);
            match has_enforced(&migration.cluster.api, namespace).await {
                Ok(true) => break,
                Ok(false) if is_news => {
                    tell(migration, namespace, &denials).await;
                    told = Some((denials, std::time::Instant::now()));
                }
                Ok(false) => {}
                Err(error) => warn!(%error, "cannot tell whether this is a first start"),
            }
            tokio::time::sleep(RECHECK).await;
        } else if changes.changed().await.is_err() {
            return;
        }
    }
    if told.is_some() {
        info!("nothing holds the first start back any more");
    }
    migration.policies.release();
    migration.metrics.first_start_held(false);
}

async fn tell(migration: &Migration, namespace: &str, denials: &[String]) {
    migration.policies.held_by(denials);
    migration.metrics.first_start_held(true);
    for denial in denials {
        error!("{denial}");
    }
    let summary = format!(
        "kubegate holds its first start back and enforces nothing, because rules that it cannot run \
         would deny writes. {WAYS_ON}. `kubegate doctor` lists them"
    );
    error!("{summary}");
    let note = format!("{summary}: {}", denials.join("; "));
    migration
        .events
        .alarm(namespace, "FirstStartHeld", &note)
        .await;
}

/// Either sign is enough: a recovery deletes the registration, and anybody may delete the record.
async fn has_enforced(api: &Api, namespace: &str) -> Result<bool, ApiError> {
    let is_registered = match owned::list(api, VALIDATING, namespace).await {
        Ok(found) => !found.is_empty(),
        // Then it could not have registered either.
        Err(error) if error.code() == Some(403) => false,
        Err(error) => return Err(error),
    };
    Ok(is_registered || Coverage::shows_enforcement(api, namespace).await?)
}

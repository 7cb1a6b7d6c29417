//! Says so when the API server enforces something of ours that the leader does not keep in step.

use std::time::Duration;

use tracing::{debug, error};

use super::Migration;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned;
use crate::k8s::admission::{BINDINGS, MUTATING, VALIDATING};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;

/// An Event lasts an hour, and a log scrolls.
const REMIND: Duration = Duration::from_secs(600);

/// For a leader without the backstop. Never returns.
pub(crate) async fn native_policies(migration: &Migration, namespace: &str) {
    let advice = "Start kubegate with --backstop to keep them in step, or with --remove-backstop";
    remind(migration, namespace, &[BINDINGS], "native policies", advice).await;
}

/// For a leader without the webhook. Never returns.
pub(crate) async fn registration(migration: &Migration, namespace: &str) {
    let advice =
        "Start kubegate with --webhook-service or --webhook-url, or run `kubegate unregister`";
    remind(
        migration,
        namespace,
        &[VALIDATING, MUTATING],
        "webhook configurations",
        advice,
    )
    .await;
}

async fn remind(
    migration: &Migration,
    namespace: &str,
    collections: &[Collection<'_>],
    what: &str,
    advice: &str,
) {
    loop {
        match names(&migration.cluster.api, namespace, collections).await {
            Ok(names) if names.is_empty() => {}
            Ok(names) => {
                let note = format!(
                    "{what} from another run are still in force, and no longer follow the policies. {advice}. They are: {}",
                    names.join(", ")
                );
                error!("{note}");
                migration
                    .events
                    .alarm(namespace, "StaleEnforcement", &note)
                    .await;
            }
            // An installation that never had them need not have the right to look.
            Err(error) => debug!(%error, "cannot look for {what} from another run"),
        }
        tokio::time::sleep(REMIND).await;
    }
}

async fn names(
    api: &Api,
    namespace: &str,
    collections: &[Collection<'_>],
) -> Result<Vec<String>, ApiError> {
    let mut names = Vec::new();
    for &collection in collections {
        let found = owned::list(api, collection, namespace).await?;
        names.extend(found.iter().map(|it| text(it, "/metadata/name").to_owned()));
    }
    names.sort();
    names.dedup();
    Ok(names)
}

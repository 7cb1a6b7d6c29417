//! What makes it safe to start beside Kyverno, and to take Kyverno away.

mod alarms;
pub(crate) mod compatibility;
mod definitions;
mod hold;
pub(crate) mod leftovers;

use std::sync::Arc;

use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::cluster::Cluster;
use crate::cluster::service_calls::AllowedUrl;
use crate::controllers::coverage::Coverage;
use crate::controllers::events::EventWriter;

pub(crate) use hold::WAYS_ON;

pub(crate) struct Settings {
    /// Whether a first start waits while a rule that cannot run would deny.
    pub(crate) holds_first_start: bool,
    pub(crate) installs_crds: bool,
    pub(crate) allowed_services: Vec<AllowedUrl>,
}

pub(crate) struct Migration {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) events: Arc<EventWriter>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) observes: bool,
}

/// Comes before the policies are followed, while the last run's record is still as it left it.
pub(crate) async fn start(migration: &Arc<Migration>, namespace: &str, settings: Settings) {
    let last_run = Coverage::read(&migration.cluster.api, namespace).await;
    let had_policies = last_run.is_ok_and(|found| found.is_some_and(|run| run.has_policies()));
    if settings.installs_crds {
        definitions::install(migration, namespace, had_policies).await;
    }
    let holds = settings.holds_first_start && !migration.observes;
    if holds {
        migration.policies.hold();
    }
    let (migration, namespace) = (Arc::clone(migration), namespace.to_owned());
    tokio::spawn(async move {
        if holds {
            hold::until_safe(&migration, &namespace, &settings.allowed_services).await;
        }
        alarms::watch(
            &migration,
            &namespace,
            &settings.allowed_services,
            had_policies,
        )
        .await;
    });
}

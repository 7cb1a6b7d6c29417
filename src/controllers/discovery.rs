//! Keeps the catalog of served resources fresh.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::cluster::Cluster;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};

/// Discovery lists a new definition a little after it appears.
const DISCOVERY_LAG: Duration = Duration::from_secs(3);
/// An upgrade of the server changes its resources without any event.
const REFRESH: Duration = Duration::from_secs(60);

pub(crate) struct CatalogRefresher {
    cluster: Arc<Cluster>,
    definitions: watch::Receiver<()>,
    last_change: Instant,
}

impl CatalogRefresher {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            definitions: cluster.discovery.changes(),
            last_change: Instant::now(),
            cluster,
        }
    }
}

impl Controller for CatalogRefresher {
    const NAME: &str = "discovery";
    const JOB: &str = "list the resources that the API server serves";
    const MIN_INTERVAL: Duration = Duration::from_millis(300);

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.definitions.clone())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        if self.definitions.borrow_and_update().has_changed() {
            self.last_change = Instant::now();
        }
        self.cluster.catalog.refresh().await?;
        Ok(Some(match self.last_change.elapsed() < DISCOVERY_LAG {
            true => Duration::ZERO,
            false => REFRESH,
        }))
    }
}

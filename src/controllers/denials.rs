//! Adds this replica's denials to the ConfigMap that `kubegate denials` reads.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::admission::report::recent_denials::{CONFIG_MAP, KEY, PendingDenials, RecentDenials};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::owned::MANAGED_BY;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};

/// etcd keeps every version for some minutes, so the larger the ConfigMap, the rarer its writes.
const BYTES_A_SECOND: f64 = 32_768.0;
/// Against other replicas.
const ATTEMPTS: usize = 4;

#[derive(Clone)]
pub(crate) struct DenialWriter {
    api: Api,
    namespace: String,
    pending: Arc<PendingDenials>,
    /// Makes the last write wait for one that is under way.
    turn: Arc<Mutex<()>>,
}

impl Controller for DenialWriter {
    const NAME: &str = "recent-denials";
    const JOB: &str = "write the ConfigMap kubegate-denials, so `kubegate denials` will miss some";
    const MIN_INTERVAL: Duration = Duration::from_millis(500);
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.pending.added.subscribe())]
    }

    async fn reconcile(&mut self, work: &mut Work) -> Reconciled {
        // Each denial is a trigger, which would cut the back-off short.
        sleep(Duration::from_secs(work.failures.min(10).into())).await;
        let size = self.flush().await?;
        sleep(Duration::from_secs_f64(size as f64 / BYTES_A_SECOND)).await;
        Ok(None)
    }
}

impl DenialWriter {
    pub(crate) fn new(api: Api, namespace: &str, pending: Arc<PendingDenials>) -> Self {
        Self {
            api,
            namespace: namespace.to_owned(),
            pending,
            turn: Arc::default(),
        }
    }

    /// Stores what waits, before the process ends.
    pub(crate) async fn finish(&self, within: Duration) {
        if !matches!(timeout(within, self.flush()).await, Ok(Ok(_))) {
            warn!("the last denials are missing from the ConfigMap {CONFIG_MAP}");
        }
    }

    /// Gives the size that was written.
    async fn flush(&self) -> Result<usize, ApiError> {
        let _turn = self.turn.lock().await;
        let (new, mut outcome) = (self.pending.take(), Ok(0));
        for _ in (0..ATTEMPTS).take_while(|_| !new.items.is_empty()) {
            outcome = self.add(new.clone()).await;
            if !matches!(&outcome, Err(error) if error.code() == Some(409)) {
                break;
            }
        }
        outcome.inspect_err(|_| self.pending.put_back(new))
    }

    async fn add(&self, new: RecentDenials) -> Result<usize, ApiError> {
        let collection = CONFIG_MAPS.within(&self.namespace);
        let address = collection.item(CONFIG_MAP);
        let stored: Value = self.api.find(&address).await?.unwrap_or_default();
        let mut all = RecentDenials::read(&stored);
        all.merge(new, Timestamp::now());
        let all = json!(all).to_string();
        let metadata = json!({
            "name": CONFIG_MAP,
            "labels": {MANAGED_BY: "kubegate"},
            "resourceVersion": stored.pointer("/metadata/resourceVersion"),
        });
        let (method, address) = match stored {
            Value::Null => (Method::POST, collection.path()),
            _ => (Method::PATCH, address),
        };
        let object = json!({"metadata": metadata, "data": {KEY: all}});
        (self.api.send::<Value>(method, &address, Some(&object))).await?;
        Ok(all.len())
    }
}

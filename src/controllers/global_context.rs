//! Follows the cluster's GlobalContextEntries, and tells how each of them fares.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::warn;

use super::events::EventWriter;
use super::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::admission::metrics::Metrics;
use crate::cluster::Cluster;
use crate::cluster::events::Event;
use crate::cluster::global_context::Entry;
use crate::cluster::shared_watches::Subscription;
use crate::k8s::collection::Collection;
use crate::k8s::support::{clipped, now};
use crate::policy::GlobalEntry;

const MAX_MESSAGE: usize = 2000;
/// No trigger tells that an age has grown, or that a watched change has broken a projection.
const RECHECK: Duration = Duration::from_secs(10);

/// Every replica runs it. Readiness does not wait for it: a rule that needs an entry does.
pub(crate) struct EntryWatcher {
    cluster: Arc<Cluster>,
    /// To the entries, in the version that is stored.
    subscription: Option<(String, Subscription)>,
    changed: watch::Sender<()>,
}

impl EntryWatcher {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            subscription: None,
            changed: watch::Sender::new(()),
        }
    }
}

impl Controller for EntryWatcher {
    const NAME: &str = "global-context";
    const JOB: &str = "follow GlobalContextEntries";
    const MIN_INTERVAL: Duration = Duration::from_millis(200);
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

    fn triggers(&self) -> Vec<Trigger> {
        let is_ours = |name: &str| name.starts_with(GlobalEntry::ALL.resource);
        let definitions = crate::cluster::discovery::DEFINITIONS;
        vec![
            triggers::changes(self.changed.subscribe()),
            triggers::objects(&self.cluster.api, definitions, is_ours),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let (cluster, all) = (&*self.cluster, GlobalEntry::ALL);
        let stored = cluster.discovery.stored_version(all.group, all.resource);
        let Some(version) = &stored.await? else {
            self.subscription = None;
            cluster.lookups.follow_entries(&[]);
            return Ok(None);
        };
        let all = Collection { version, ..all };
        let documents = cluster.api.list(all.path(), |it| it).await?;
        cluster.lookups.follow_entries(&documents);
        if (self.subscription.as_ref()).is_none_or(|(known, _)| known != version) {
            let changed = self.changed.clone();
            let subscription = cluster
                .api
                .subscribe(all, move |_| changed.send_replace(()));
            self.subscription = Some((version.clone(), subscription));
        }
        Ok(None)
    }
}

/// Every replica runs it, since each has data of its own.
pub(crate) struct EntryMetrics(pub(crate) Arc<Cluster>, pub(crate) Arc<Metrics>);

impl Controller for EntryMetrics {
    const NAME: &str = "global-context-metrics";
    const JOB: &str = "measure GlobalContextEntries";

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.0.lookups.global.changes())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let entries = self.0.lookups.global.entries();
        self.1.global_context(entries.iter().map(|entry| {
            let age = (entry.refreshed()).map(|at| Timestamp::now().duration_since(at).as_secs());
            (&*entry.reference.name, entry.health() == Some(Ok(())), age)
        }));
        Ok((!entries.is_empty()).then_some(RECHECK))
    }
}

#[derive(Clone)]
pub(crate) struct EntryStatusWriter {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) events: Arc<EventWriter>,
    /// By uid.
    pub(crate) written: BTreeMap<String, WrittenStatus>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct WrittenStatus {
    generation: i64,
    failure: Option<String>,
    since: String,
    refreshed: Option<String>,
}

impl Controller for EntryStatusWriter {
    const NAME: &str = "global-context-status";
    const JOB: &str = "write a GlobalContextEntry's status";
    const MIN_INTERVAL: Duration = Duration::from_millis(200);
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.cluster.lookups.global.changes())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let entries = self.cluster.lookups.global.entries();
        (self.written).retain(|uid, _| entries.iter().any(|entry| entry.reference.uid == *uid));
        let mut outcome = Ok((!entries.is_empty()).then_some(RECHECK));
        for entry in &entries {
            if let Err(error) = self.write(entry).await {
                outcome = Err(error);
            }
        }
        outcome
    }
}

impl EntryStatusWriter {
    async fn write(&mut self, entry: &Entry) -> Reconciled {
        let Some(health) = entry.health() else {
            return Ok(None);
        };
        let broken = || tokio::task::block_in_place(|| entry.broken_projection());
        let failure = (health.err().or_else(broken)).map(|it| clipped(&it, MAX_MESSAGE));
        let (object, refreshed) = (&entry.reference, entry.refreshed());
        let last = self.written.get(&object.uid);
        let same = last.filter(|last| last.failure.is_some() == failure.is_some());
        let status = WrittenStatus {
            generation: entry.generation,
            since: same.map_or_else(now, |last| last.since.clone()),
            refreshed: (refreshed.filter(|_| entry.is_polled())).map(|at| format!("{at:.0}")),
            failure,
        };
        if last == Some(&status) {
            return Ok(None);
        }
        let (holds, reason, message) = match &status.failure {
            Some(failure) => ("False", "Failed", failure.as_str()),
            None => ("True", "Succeeded", "Ready"),
        };
        let ready = json!({
            "type": "Ready", "status": holds, "reason": reason, "message": message,
            "observedGeneration": status.generation, "lastTransitionTime": status.since,
        });
        let patch = json!({
            "metadata": {"uid": object.uid},
            "status": {"conditions": [ready], "lastRefreshTime": status.refreshed},
        });
        let all = Collection {
            version: object.api_version.rsplit('/').next().unwrap_or_default(),
            ..GlobalEntry::ALL
        };
        let path = format!("{}/status", all.item(&object.name));
        let sent = (self.cluster.api).send::<Value>(Method::PATCH, &path, Some(&patch));
        match sent.await {
            // It has been deleted or replaced.
            Err(error) if matches!(error.code(), Some(404 | 409)) => return Ok(None),
            outcome => outcome?,
        };
        if status.failure.is_some() && same.is_none_or(|it| it.generation != status.generation) {
            warn!(entry = object.name, "a GlobalContextEntry fails: {message}");
            let event = Event::warning(object.clone(), "PolicyError", "None", message);
            self.events.send(event.random_name(), event);
        }
        self.written.insert(object.uid.clone(), status);
        Ok(None)
    }
}

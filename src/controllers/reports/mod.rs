//! Policy reports: one for each object, kept true by admission and by scans.

mod access;
mod entry;
mod rules;
mod scan;
mod store;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::catalog::Served;
use super::trouble::is_passing;
use crate::admission::metrics::Metrics;
use crate::admission::pause::{self, Switch};
use crate::admission::policies::{Policies, Snapshot};
use crate::admission::report::admission_record::{AdmissionRecord, STORE_TIME};
use crate::admission::report::backlog::ReportQueue;
use crate::admission::report::events::Events;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::controllers::catalog::Catalog;
use crate::controllers::trouble::Trouble;
use crate::engine::Exclusions;
use crate::k8s::support::locked;
use access::Access;
use scan::Scan;
use store::{Cause, Store};

/// While judged writes keep coming, reports wait this long for each other: those writes need the
/// same API server.
const GIVE_WAY: Duration = Duration::from_millis(200);
/// A scan starts once policies have been still for the first time, or changing for the second.
const DEBOUNCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const FIRST_RETRY: Duration = Duration::from_secs(2);

pub(crate) struct ReportSettings {
    /// Whether stored objects are judged. Stale reports are removed either way.
    pub(crate) scans: bool,
    pub(crate) interval: Duration,
    /// The value of the label `app.kubernetes.io/managed-by`.
    pub(crate) manager: String,
}

pub(crate) struct Reports {
    pub(crate) settings: ReportSettings,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) queue: Arc<ReportQueue>,
    /// Takes the violations that a scan finds.
    pub(crate) events: Arc<Events>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) state: State,
}

#[derive(Default)]
pub(crate) struct State {
    access: Access,
    trouble: Trouble,
    /// Keeps a refresh that read an older object from writing after one that read a newer.
    turn: tokio::sync::Mutex<()>,
}

impl Reports {
    /// Brings the reports of this replica's decisions up to date. Never returns.
    pub(crate) async fn deliver(self: Arc<Self>) {
        loop {
            let Some(oldest) = locked(&self.queue.backlog).oldest() else {
                self.queue.offered.notified().await;
                continue;
            };
            sleep_until(oldest + STORE_TIME).await;
            let latest = Instant::now().checked_sub(STORE_TIME).unwrap_or(oldest);
            let writes = locked(&self.queue.backlog).take(latest.max(oldest));
            let mut outcome = self.report(&writes).await;
            if outcome.as_ref().is_err_and(is_passing) {
                sleep(FIRST_RETRY).await;
                outcome = self.report(&writes).await;
            }
            if let Err(error) = outcome {
                self.metrics.unreported("report", "error");
                self.state.trouble.log("update a policy report", &error);
            }
        }
    }

    async fn report(&self, writes: &[Arc<AdmissionRecord>]) -> Result<(), ApiError> {
        let Some(AdmissionRecord { target, object, .. }) = writes.first().map(Arc::as_ref) else {
            return Ok(());
        };
        if !self.is_granted().await? {
            return Ok(());
        }
        let resources = self.catalog.read().await?;
        // A new definition is served before discovery lists it.
        let unlisted = Served::of(target);
        let served = resources
            .named(&target.group, &target.resource)
            .unwrap_or(&unlisted);
        let store = Store { reports: self };
        let outcome = store.refresh(served, object, Cause::Writes(writes)).await;
        let last_offer = locked(&self.queue.backlog).last_offer;
        if last_offer.is_some_and(|at| at.elapsed() < GIVE_WAY) {
            sleep(GIVE_WAY).await;
        }
        match outcome {
            // A request that stores nothing, such as a binding.
            Err(error) if error.code() == Some(405) => Ok(()),
            outcome => outcome,
        }
    }

    /// Keeps all reports true. One replica is enough, and it may be dropped and started again.
    pub(crate) async fn maintain(self: Arc<Self>, pause: Arc<Switch>) {
        // A task of its own, since a lookup parks the thread. Dropping the set ends it.
        let mut task = tokio::task::JoinSet::new();
        task.spawn(async move {
            tokio::join!(self.scan(&pause), watch::follow(Store { reports: &self }));
        });
        task.join_next().await;
    }

    /// Scans at the start, after each change of policy, after a pause, and at each interval. Never returns.
    async fn scan(&self, pause: &Switch) {
        let mut definitions = self.cluster.discovery.changes();
        let mut pauses = pause.changes();
        let mut retry = FIRST_RETRY;
        while let Some(snapshot) = settled(&self.policies).await {
            definitions.mark_unchanged();
            let outcome = match self.is_granted().await {
                Ok(true) => Scan::run(Store { reports: self }, Arc::clone(&snapshot))
                    .await
                    .map(Some),
                other => other.map(|_| None),
            };
            let log = |error: &ApiError| self.state.trouble.log("scan the cluster", error);
            let is_complete = outcome.inspect_err(log).unwrap_or(Some(false));
            let wait = match is_complete {
                None => access::RECHECK.0,
                Some(true) => {
                    retry = FIRST_RETRY;
                    self.settings.interval
                }
                Some(false) => {
                    retry = retry.saturating_mul(2).min(self.settings.interval);
                    retry
                }
            };
            tokio::select! {
                () = self.policies.replaced(Some(&snapshot)) => {}
                Ok(()) = definitions.changed(), if is_complete.is_none() => {}
                () = pause::resumed(&mut pauses) => {}
                () = sleep(wait) => {}
            }
        }
    }
}

/// The policies in force, once they are loaded and have stopped changing.
async fn settled(policies: &Policies) -> Option<Arc<Snapshot>> {
    policies.replaced(None).await;
    let deadline = Instant::now() + DEBOUNCE.1;
    loop {
        let snapshot = policies.current();
        let change = timeout(DEBOUNCE.0, policies.replaced(snapshot.as_ref()));
        if Instant::now() >= deadline || change.await.is_err() {
            return policies.current();
        }
    }
}

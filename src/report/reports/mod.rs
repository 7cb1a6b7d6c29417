//! Policy reports: one for each object, kept true by admission and by scans.

mod access;
mod backlog;
mod entry;
mod rules;
mod scan;
mod store;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::catalog::Served;
use super::sighting::{STORE_TIME, Sighting};
use super::trouble::is_passing;
use super::{Decision, Outcome};
use crate::cluster::api::ApiError;
use crate::cluster::policies::{Policies, Snapshot};
use crate::gate::Gate;
use crate::metrics::Metrics;
use crate::pause;
use crate::policy::Operation;
use crate::support::locked;
use access::Access;
use backlog::Backlog;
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

pub(super) struct Reports {
    settings: ReportSettings,
    access: Access,
    backlog: Mutex<Backlog>,
    offered: Notify,
    /// Keeps a refresh that read an older object from writing after one that read a newer.
    turn: tokio::sync::Mutex<()>,
}

impl Reports {
    pub(super) fn new(settings: ReportSettings) -> Self {
        Self {
            settings,
            access: Access::default(),
            backlog: Mutex::default(),
            offered: Notify::new(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// A change that no rule matched may have ended a match.
    pub(super) fn wants(decision: &Decision<'_>) -> bool {
        let target = decision.request.target();
        decision.outcome == Outcome::Allowed
            && matches!(target.subresource.as_str(), "" | "ephemeralcontainers")
            && !target.is_review()
            && (target.operation != Operation::Create || !decision.results.is_empty())
    }

    pub(super) fn offer(&self, metrics: &Metrics, sighting: Arc<Sighting>) {
        if locked(&self.backlog).offer(sighting) {
            self.offered.notify_one();
        } else {
            metrics.unreported("report", "queue_full");
        }
    }

    /// Never returns.
    pub(super) async fn deliver(&self, gate: &Gate) {
        loop {
            let Some(oldest) = locked(&self.backlog).oldest() else {
                self.offered.notified().await;
                continue;
            };
            sleep_until(oldest + STORE_TIME).await;
            let latest = Instant::now().checked_sub(STORE_TIME).unwrap_or(oldest);
            let writes = locked(&self.backlog).take(latest.max(oldest));
            let mut outcome = self.report(gate, &writes).await;
            if outcome.as_ref().is_err_and(is_passing) {
                sleep(FIRST_RETRY).await;
                outcome = self.report(gate, &writes).await;
            }
            if let Err(error) = outcome {
                gate.metrics.unreported("report", "error");
                gate.recorder.trouble.log("update a policy report", &error);
            }
        }
    }

    async fn report(&self, gate: &Gate, writes: &[Arc<Sighting>]) -> Result<(), ApiError> {
        let Some(Sighting { target, object, .. }) = writes.first().map(Arc::as_ref) else {
            return Ok(());
        };
        if !self.access.is_granted(gate).await? {
            return Ok(());
        }
        let resources = gate.recorder.catalog.read(&gate.cluster).await?;
        // A new definition is served before discovery lists it.
        let unlisted = Served::of(target);
        let served = resources
            .named(&target.group, &target.resource)
            .unwrap_or(&unlisted);
        let store = Store {
            gate,
            reports: self,
        };
        let outcome = store.refresh(served, object, Cause::Writes(writes)).await;
        let last_offer = locked(&self.backlog).last_offer;
        if last_offer.is_some_and(|at| at.elapsed() < GIVE_WAY) {
            sleep(GIVE_WAY).await;
        }
        match outcome {
            // A request that stores nothing, such as a binding.
            Err(error) if error.code() == Some(405) => Ok(()),
            outcome => outcome,
        }
    }

    /// Never returns.
    pub(super) async fn maintain(&self, gate: &Gate) {
        tokio::join!(
            self.scan(gate),
            watch::follow(Store {
                gate,
                reports: self
            })
        );
    }

    /// Scans at the start, after each change of policy, after a pause, and at each interval. Never returns.
    async fn scan(&self, gate: &Gate) {
        let mut definitions = gate.cluster.discovery.changes();
        let mut pauses = gate.pause.changes();
        let mut retry = FIRST_RETRY;
        while let Some(snapshot) = settled(&gate.policies).await {
            definitions.mark_unchanged();
            let outcome = match self.access.is_granted(gate).await {
                Ok(true) => Scan::run(
                    Store {
                        gate,
                        reports: self,
                    },
                    Arc::clone(&snapshot),
                )
                .await
                .map(Some),
                other => other.map(|_| None),
            };
            let log = |error: &ApiError| gate.recorder.trouble.log("scan the cluster", error);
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
                () = gate.policies.replaced(Some(&snapshot)) => {}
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

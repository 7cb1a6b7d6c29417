//! Brings the reports of this replica's decisions up to date.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Reports;
use super::store::RefreshCause;
use crate::admission::report::admission_record::{AdmissionRecord, STORE_TIME};
use crate::admission::report::backlog::Backlog;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::ListableResource;
use crate::controllers::runtime::{Controller, ReconcileError, Reconciled, Work};
use crate::k8s::support::locked;

/// While judged writes keep coming, reports wait this long for each other: those writes need the
/// same API server.
const GIVE_WAY: Duration = Duration::from_millis(200);

type Writes = Work<u64, Arc<AdmissionRecord>>;

pub(super) struct WriteReporter(pub(super) Arc<Reports>, pub(super) Arc<Backlog>);

impl Controller<u64, Arc<AdmissionRecord>> for WriteReporter {
    const NAME: &str = "admission-reports";
    const JOB: &str = "update a policy report";
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(8));

    async fn reconcile(&mut self, work: &mut Writes) -> Reconciled {
        let wait = |write: &Arc<AdmissionRecord>| (write.at + STORE_TIME) - Instant::now();
        let is_stored = |write: &&Arc<AdmissionRecord>| wait(write).is_zero();
        let stored = Vec::from_iter(work.items.iter().take_while(is_stored).cloned());
        self.report(&stored).await?;
        work.items.drain(..stored.len());
        Ok(work.items.front().map(wait))
    }

    fn retries(&self, work: &Writes, error: &ReconcileError) -> bool {
        self.0.retries(work.failures, error)
    }
}

impl WriteReporter {
    async fn report(&self, writes: &[Arc<AdmissionRecord>]) -> Result<(), ApiError> {
        let Self(reports, backlog) = self;
        let Some(AdmissionRecord { target, object, .. }) = writes.first().map(Arc::as_ref) else {
            return Ok(());
        };
        if !reports.is_granted().await? {
            return Ok(());
        }
        let catalog = reports.cluster.catalog.get().await?;
        // A new definition is served before discovery lists it.
        let unlisted = ListableResource::of(target);
        let served = (catalog.named(&target.group, &target.resource)).unwrap_or(&unlisted);
        let outcome = reports
            .refresh(served, object, RefreshCause::Writes(writes))
            .await;
        let last_offer = *locked(&backlog.last_offer);
        if last_offer.is_some_and(|at| at.elapsed() < GIVE_WAY) {
            sleep(GIVE_WAY).await;
        }
        match outcome {
            // A request that stores nothing, such as a binding.
            Err(error) if error.code() == Some(405) => Ok(()),
            outcome => outcome,
        }
    }
}

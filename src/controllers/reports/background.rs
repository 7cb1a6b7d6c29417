//! Adds the results of generate and mutate-existing rules to reports.
//!
//! Nothing can work these out again, so each stays until its rule gives another, or is gone.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::Reports;
use super::entry::{self, ReportEntry};
use super::rules::settle;
use super::store::RefreshCause;
use crate::admission::report::backlog::BackgroundResult;
use crate::cluster::api::ApiError;
use crate::controllers::runtime::{Controller, ReconcileError, Reconciled, Work};
use crate::k8s::reference::ObjectReference;

/// In one report. A rule has one for each of its targets.
const MAX_ENTRIES: usize = 100;
const ATTEMPTS: usize = 4;

type Results = Work<ObjectReference, BackgroundResult>;

pub(super) struct BackgroundReporter(pub(super) Arc<Reports>);

impl Controller<ObjectReference, BackgroundResult> for BackgroundReporter {
    const NAME: &str = "background-reports";
    const JOB: &str = "update a policy report";
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(8));

    async fn reconcile(&mut self, work: &mut Results) -> Reconciled {
        if !self.0.is_granted().await? {
            return Ok(None);
        }
        // A new object has no report, which saves a read. If it has after all, the create conflicts.
        let is_new = work
            .items
            .front()
            .is_some_and(|it| it.is_first && !it.is_idle);
        for attempt in 1..=ATTEMPTS {
            match self.write(work, is_new && attempt == 1).await {
                Err(error) if error.code() == Some(409) && attempt < ATTEMPTS => {}
                Ok(false) => {}
                outcome => return Ok(outcome.map(|_| None)?),
            }
        }
        Ok(None)
    }

    fn retries(&self, work: &Results, error: &ReconcileError) -> bool {
        self.0.retries(work.failures, error)
    }
}

impl BackgroundReporter {
    /// False if the policies changed meanwhile, since their scan may have missed this write.
    async fn write(&self, work: &Results, is_new: bool) -> Result<bool, ApiError> {
        let reports = &self.0;
        let Some(snapshot) = reports.policies.current() else {
            return Ok(true);
        };
        let stored = match is_new {
            true => Value::Null,
            false => reports.find(&work.key).await?,
        };
        if !stored.is_null() && !entry::is_ours(&stored) {
            return Ok(true);
        }
        let mut entries = entry::entries(&stored);
        if !add(&mut entries, &work.items) {
            reports.metrics.unreported("report", "rate_limit");
        }
        entries.retain(|entry| !entry.is_background() || entry.has_background_rule(&snapshot.set));
        reports.save(&work.key, &stored, &entries).await?;
        // A scan that got to a target first has reported that the mutation is not applied.
        let mut fresh = work.items.iter().map(ReportEntry::of_background);
        if fresh.any(|fresh| {
            entries
                .iter()
                .any(|old| old.is("fail") && old.has_rule_of(&fresh))
        }) && let Some(served) = reports.cluster.catalog.get().await?.of(&work.key)
        {
            reports
                .refresh(served, &work.key, RefreshCause::Scan)
                .await?;
        }
        Ok((reports.policies.current()).is_none_or(|now| Arc::ptr_eq(&now, &snapshot)))
    }
}

/// False if there was no room for some.
pub(super) fn add(entries: &mut Vec<ReportEntry>, results: &VecDeque<BackgroundResult>) -> bool {
    let mut has_room = true;
    for result in results {
        let fresh = ReportEntry::of_background(result);
        entries.retain(|old| !(fresh.supersedes(old) && (!result.is_idle || old.is("error"))));
        if !result.is_idle {
            let fits = entries.iter().filter(|it| it.is_background()).count() < MAX_ENTRIES;
            entries.extend(fits.then_some(fresh));
            has_room &= fits;
        }
    }
    settle(entries);
    has_room
}

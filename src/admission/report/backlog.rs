//! The writes whose reports are still to be brought up to date, gathered by object.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;
use tokio::time::Instant;

use super::admission_record::{AdmissionRecord, digest};
use super::events::is_violation;
use super::{Decision, Outcome};
use crate::admission::metrics::Metrics;
use crate::k8s::attributes::Operation;
use crate::k8s::support::locked;

/// In bytes, roughly.
const CAPACITY: usize = 4 << 20;
const RECORD_SIZE: usize = 1024;
const RESULT_SIZE: usize = 128;

#[derive(Default)]
pub(crate) struct ReportQueue {
    pub(crate) backlog: Mutex<Backlog>,
    pub(crate) offered: Notify,
}

impl ReportQueue {
    /// A change that no rule matched may have ended a match.
    pub(super) fn wants(decision: &Decision<'_>) -> bool {
        let target = decision.request.target();
        decision.outcome == Outcome::Allowed
            && matches!(target.subresource.as_str(), "" | "ephemeralcontainers")
            && !target.is_review()
            && (target.operation != Operation::Create || !decision.results.is_empty())
    }

    pub(super) fn offer(&self, metrics: &Metrics, record: Arc<AdmissionRecord>) {
        if locked(&self.backlog).offer(record) {
            self.offered.notify_one();
        } else {
            metrics.unreported("report", "queue_full");
        }
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    order: VecDeque<u64>,
    objects: HashMap<u64, Vec<Arc<AdmissionRecord>>>,
    size: usize,
    pub(crate) last_offer: Option<Instant>,
}

fn size(record: &AdmissionRecord) -> usize {
    let texts = record.results.iter().flat_map(|result| {
        let properties = result.properties.values().map(String::len);
        properties.chain([RESULT_SIZE + result.message.len()])
    });
    RECORD_SIZE + texts.sum::<usize>()
}

impl Backlog {
    /// False if there is no room. Most of it is kept for violations.
    pub(crate) fn offer(&mut self, record: Arc<AdmissionRecord>) -> bool {
        self.last_offer = Some(record.at);
        let has_violation = record.results.iter().any(is_violation);
        let room = if has_violation {
            CAPACITY
        } else {
            CAPACITY / 4
        };
        let size = self.size + size(&record);
        if size > room {
            return false;
        }
        self.size = size;
        let (target, object) = (&record.target, &record.object);
        let key = digest((
            &target.group,
            &target.resource,
            &object.namespace,
            &object.name,
        ));
        let writes = self.objects.entry(key).or_default();
        if writes.is_empty() {
            self.order.push_back(key);
        }
        writes.push(record);
        true
    }

    /// When the write that has waited longest was seen.
    pub(crate) fn oldest(&self) -> Option<Instant> {
        Some(self.objects.get(self.order.front()?)?.first()?.at)
    }

    /// The next object's writes that were seen by `latest`, in order. Later ones queue again.
    pub(crate) fn take(&mut self, latest: Instant) -> Vec<Arc<AdmissionRecord>> {
        let Some(key) = self.order.pop_front() else {
            return Vec::new();
        };
        let writes = self.objects.remove(&key).unwrap_or_default();
        let (due, later): (Vec<_>, Vec<_>) = writes.into_iter().partition(|w| w.at <= latest);
        if !later.is_empty() {
            self.order.push_back(key);
            self.objects.insert(key, later);
        }
        let freed = due.iter().map(|write| size(write)).sum();
        self.size = self.size.saturating_sub(freed);
        due
    }
}

//! The writes whose reports are still to be brought up to date, gathered by object.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::admission_record::{AdmissionRecord, STORE_TIME};
use super::events::is_violation;
use super::{Decision, Outcome};
use crate::cluster::queue::Queue;
use crate::k8s::attributes::Operation;
use crate::k8s::support::{digest, locked};

/// In bytes, roughly.
const CAPACITY: usize = 4 << 20;
const RECORD_SIZE: usize = 1024;
const RESULT_SIZE: usize = 128;

pub(crate) struct Backlog {
    /// By a digest of the object's address.
    pub(crate) queue: Arc<Queue<u64, Arc<AdmissionRecord>>>,
    pub(crate) last_offer: Mutex<Option<Instant>>,
}

impl Backlog {
    pub(crate) fn new() -> Self {
        Self {
            queue: Arc::new(Queue::weighted(CAPACITY, |record| size(record))),
            last_offer: Mutex::default(),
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

    /// False if there is no room. Most of it is kept for violations.
    pub(crate) fn offer(&self, record: Arc<AdmissionRecord>) -> bool {
        *locked(&self.last_offer) = Some(record.at);
        if self.queue.weight() > CAPACITY / 4 && !record.results.iter().any(is_violation) {
            return false;
        }
        let (target, object) = (&record.target, &record.object);
        let resource = (&target.group, &target.resource);
        let key = digest((resource, &object.namespace, &object.name));
        let due = record.at + STORE_TIME;
        self.queue.push(key, Some(record), due)
    }
}

fn size(record: &AdmissionRecord) -> usize {
    let texts = record.results.iter().flat_map(|result| {
        let properties = result.properties.values().map(String::len);
        properties.chain([RESULT_SIZE + result.message.len()])
    });
    RECORD_SIZE + texts.sum::<usize>()
}

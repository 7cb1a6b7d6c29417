//! The writes whose reports are still to be brought up to date, gathered by object.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::admission_record::{AdmissionRecord, STORE_TIME};
use super::events::is_violation;
use super::{Decision, Outcome};
use crate::cluster::queue::Queue;
use crate::engine::RuleResult;
use crate::k8s::attributes::Operation;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::{digest, locked};

/// In bytes, roughly.
const CAPACITY: usize = 4 << 20;
const RECORD_SIZE: usize = 1024;
const RESULT_SIZE: usize = 128;

/// In bytes, roughly: some 10,000 results.
const BACKGROUND_CAPACITY: usize = 8 << 20;
const BACKGROUND_SIZE: usize = 640;

/// What a generate or mutate-existing rule adds to one report.
pub(crate) struct BackgroundResult {
    /// Fit to publish.
    pub(crate) result: RuleResult,
    /// Whether the report is a target's, rather than the trigger's.
    pub(crate) is_on_target: bool,
    /// Whether the rule had nothing to do. That only ends its error.
    pub(crate) is_idle: bool,
    /// Whether the object has just been created.
    pub(crate) is_first: bool,
}

pub(crate) struct Backlog {
    pub(crate) background: Arc<Queue<ObjectReference, BackgroundResult>>,
    /// By a digest of the object's address.
    pub(crate) queue: Arc<Queue<u64, Arc<AdmissionRecord>>>,
    pub(crate) last_offer: Mutex<Option<Instant>>,
}

impl Backlog {
    pub(crate) fn new() -> Self {
        Self {
            queue: Arc::new(Queue::weighted(CAPACITY, |record| size(record))),
            background: Arc::new(Queue::weighted(BACKGROUND_CAPACITY, |found| {
                BACKGROUND_SIZE + text_size(&found.result)
            })),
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

    /// False if there is no room. The wait lets an object's other rules join in one write.
    pub(crate) fn offer_background(
        &self,
        object: ObjectReference,
        found: BackgroundResult,
    ) -> bool {
        (self.background).push(object, Some(found), Instant::now() + STORE_TIME)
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
    let results = record.results.iter().map(|it| RESULT_SIZE + text_size(it));
    RECORD_SIZE + results.sum::<usize>()
}

fn text_size(result: &RuleResult) -> usize {
    result.message.len() + result.properties.values().map(String::len).sum::<usize>()
}

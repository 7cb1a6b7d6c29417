//! Queues the decisions that are to become Events, so that no request waits for one.
//!
//! Denials have a queue of their own, so that Audit findings cannot crowd them out, and each
//! namespace has its own rate limit, so that one tenant cannot silence another.

pub(crate) mod bucket;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::admission_record::AdmissionRecord;
use super::links::Source;
use super::{Decision, DenialId, Outcome};
use crate::admission::metrics::Metrics;
use crate::cluster::queue::Queue;
use crate::engine::{RuleResult, Status};
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::{digest, locked, one_line};
use bucket::Buckets;

const QUEUE: usize = 512;
/// Each gives two Events, and only so many are written for one result.
const MAX_CHANGED: usize = 26;
const MAX_FIELD: usize = 320;
/// In characters, so that it leaves room in a note.
const MAX_USER: usize = 200;
/// Decisions in one namespace: a burst, and the interval after it.
const NAMESPACE_RATE: (u32, Duration) = (50, Duration::from_millis(500));

/// What Events can be about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub(crate) enum Topic {
    /// PolicyViolation: a rule failed. PolicyError: a rule could not write
    Violations,
    /// PolicySkipped: an exception applied
    Skips,
    /// PolicyApplied: a policy passed, mutated or generated
    Successes,
}

pub(crate) struct Denial {
    pub(crate) id: Option<DenialId>,
    pub(crate) user: String,
    pub(crate) record: Arc<AdmissionRecord>,
    pub(crate) owner: Option<ObjectReference>,
    pub(crate) sources: Vec<Source>,
}

pub(crate) enum EventFinding {
    Admitted(Arc<AdmissionRecord>),
    Scanned(ObjectReference, Vec<RuleResult>),
}

/// What a generate or mutate-existing rule did.
pub(crate) struct Performed {
    /// The target, or else the trigger.
    pub(crate) subject: ObjectReference,
    /// Fit to publish.
    pub(crate) result: RuleResult,
    pub(crate) mutates: bool,
    /// The objects that were written, each with whether it was created.
    pub(crate) changed: Vec<(ObjectReference, bool)>,
}

/// A denial that kubegate took no part in.
pub(crate) enum Relayed {
    Quoted(Box<QuotedDenial>),
    /// A link's source, and a note for each rule that would deny its product.
    Predicted(ObjectReference, Vec<String>),
}

/// A native denial, as a controller's Event tells it.
pub(crate) struct QuotedDenial {
    /// What the Event is about. It may not exist.
    pub(crate) controller: ObjectReference,
    pub(crate) object: ObjectReference,
    pub(crate) result: RuleResult,
}

pub(crate) struct EventQueue<T> {
    /// By a digest of the namespace, so that namespaces take turns.
    pub(crate) queue: Arc<Queue<u64, T>>,
    namespaces: Mutex<Buckets>,
}

impl<T> EventQueue<T> {
    fn new() -> Self {
        Self {
            queue: Arc::new(Queue::new(QUEUE)),
            namespaces: Buckets::new(NAMESPACE_RATE.0, NAMESPACE_RATE.1).into(),
        }
    }

    /// False if it is dropped.
    fn offer(&self, metrics: &Metrics, namespace: &str, item: impl FnOnce() -> T) -> bool {
        let (key, now) = (digest(namespace), Instant::now());
        let reason = if !locked(&self.namespaces).take(key, now) {
            "rate_limit"
        } else if !self.queue.push(key, Some(item()), now) {
            "queue_full"
        } else {
            return true;
        };
        metrics.unreported("event", reason);
        false
    }
}

pub(crate) struct Events {
    pub(crate) topics: Vec<Topic>,
    pub(crate) denials: EventQueue<Denial>,
    pub(crate) findings: EventQueue<EventFinding>,
    /// Apart from `denials`, which forged Events could otherwise crowd out.
    pub(crate) relayed: EventQueue<Relayed>,
    pub(crate) background: EventQueue<Performed>,
}

impl Events {
    pub(super) fn new(topics: Vec<Topic>) -> Self {
        Self {
            topics,
            denials: EventQueue::new(),
            findings: EventQueue::new(),
            relayed: EventQueue::new(),
            background: EventQueue::new(),
        }
    }

    pub(super) fn wants(&self, decision: &Decision<'_>) -> bool {
        let topic = |result: &RuleResult| match result.status {
            _ if decision.outcome == Outcome::Denied => result.blocks.then_some(Topic::Violations),
            _ if is_violation(result) => Some(Topic::Violations),
            Status::Pass => Some(Topic::Successes),
            _ => (!result.exceptions.is_empty()).then_some(Topic::Skips),
        };
        let mut topics = decision.results.iter().filter_map(topic);
        topics.any(|topic| self.topics.contains(&topic))
    }

    pub(super) fn offer(
        &self,
        recorder: &super::Recorder,
        decision: &Decision<'_>,
        record: &Arc<AdmissionRecord>,
        id: Option<DenialId>,
    ) {
        let (request, namespace) = (decision.request, record.object.namespace.as_str());
        let record = Arc::clone(record);
        if !record.is_denied {
            (self.findings).offer(&recorder.metrics, namespace, || {
                EventFinding::Admitted(record)
            });
            return;
        }
        self.denials.offer(&recorder.metrics, namespace, || {
            // What is stored says more of an object's origin than what its writer wants stored.
            let object = match request.old_object() {
                Value::Null => request.object(),
                stored => stored,
            };
            Denial {
                id,
                user: (request.user().map(|it| one_line(&it.username, MAX_USER)))
                    .unwrap_or_default(),
                record,
                owner: claimed_owner(object, namespace),
                sources: recorder.links.sources_of(request.target(), object),
            }
        });
    }

    /// False if it makes no Event.
    pub(crate) fn relay(&self, metrics: &Metrics, relayed: Relayed) -> bool {
        let namespace = match &relayed {
            Relayed::Quoted(denial) => denial.controller.namespace.clone(),
            Relayed::Predicted(source, _) => source.namespace.clone(),
        };
        self.topics.contains(&Topic::Violations)
            && self.relayed.offer(metrics, &namespace, || relayed)
    }

    pub(crate) fn performed(&self, metrics: &Metrics, mut performed: Performed) {
        let topic = match performed.result.status {
            Status::Error | Status::Fail => Topic::Violations,
            Status::Skip => Topic::Skips,
            Status::Pass if !performed.result.exceptions.is_empty() => return,
            Status::Pass => Topic::Successes,
        };
        let is_told = self.topics.contains(&Topic::Successes);
        performed
            .changed
            .truncate(if is_told { MAX_CHANGED } else { 0 });
        performed.changed.shrink_to_fit();
        if self.topics.contains(&topic) || !performed.changed.is_empty() {
            let namespace = performed.subject.namespace.clone();
            self.background.offer(metrics, &namespace, || performed);
        }
    }

    /// Takes the violations that a scan has found.
    pub(crate) fn found(
        &self,
        metrics: &Metrics,
        object: &ObjectReference,
        results: Vec<RuleResult>,
    ) {
        if self.topics.contains(&Topic::Violations) {
            let finding = || EventFinding::Scanned(object.clone(), results);
            self.findings.offer(metrics, &object.namespace, finding);
        }
    }
}

/// The owner that manages `object`, or else its first. `namespace` is where `object` is.
pub(crate) fn claimed_owner(object: &Value, namespace: &str) -> Option<ObjectReference> {
    let owners = items(object, "/metadata/ownerReferences");
    let manages = |owner: &&Value| owner.get("controller") == Some(&Value::Bool(true));
    let owner = owners.iter().find(manages).or(owners.first())?;
    let field = |pointer| {
        let text = Some(text(owner, pointer)).filter(|text| (1..=MAX_FIELD).contains(&text.len()));
        text.map(str::to_owned)
    };
    Some(ObjectReference {
        api_version: field("/apiVersion")?,
        kind: field("/kind")?,
        namespace: namespace.to_owned(),
        name: field("/name")?,
        uid: field("/uid")?,
    })
}

pub(crate) fn is_violation(result: &RuleResult) -> bool {
    matches!(result.status, Status::Fail | Status::Error)
}

/// A CEL policy's rule has no name.
pub(crate) fn policy_and_rule(result: &RuleResult) -> String {
    let both = format!("{}/{}", result.policy.key().name, result.rule);
    both.trim_end_matches('/').to_owned()
}

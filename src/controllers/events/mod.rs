//! Writes the queued decisions as Kubernetes Events. Every replica writes its own.

mod draft;
mod owners;
mod series;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

pub(crate) use self::draft::BLOCKED;
use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::admission::report::admission_record::{AdmissionRecord, STORE_TIME};
use crate::admission::report::events::bucket::Buckets;
use crate::admission::report::events::{
    Denial, EventFinding, Events, Performed, QuotedDenial, Relayed,
};
use crate::admission::report::{EnforcementPath, blocking_rules};
use crate::cluster::api::Api;
use crate::cluster::catalog::SharedCatalog;
use crate::cluster::events::Event;
use crate::controllers::runtime::{Controller, FailureLog, Reconciled, Runtime, Work};
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::{digest, locked};
use crate::policy::Key;
use draft::Drafter;
use series::{Occurrence, SeriesCache};

const DENYING_RULES: &str = "kubegate.io/rules";
const MAX_PER_DECISION: usize = 50;
/// New Events from one queue: a burst, and the interval after it.
const WRITE_RATE: (u32, Duration) = (100, Duration::from_millis(100));

pub(crate) struct EventWriter {
    api: Api,
    catalog: SharedCatalog,
    queues: Arc<Events>,
    policies: Arc<Policies>,
    metrics: Arc<Metrics>,
    series: Mutex<SeriesCache>,
    failures: FailureLog,
}

/// Works through one queue, at a rate of its own.
struct QueueWriter {
    writer: Arc<EventWriter>,
    rate: Buckets,
}

impl Controller<u64, Denial> for QueueWriter {
    const NAME: &str = "denial-events";
    const JOB: &str = "write Events";

    async fn reconcile(&mut self, work: &mut Work<u64, Denial>) -> Reconciled {
        if let Some(Denial {
            id,
            user,
            record,
            owner,
            sources,
        }) = work.items.pop_front()
        {
            let owners = owners::find(&self.writer, owner, &sources).await;
            let drafter = Drafter {
                object: &record.object,
                stored: &|key| self.writer.stored(key),
            };
            let mut events = drafter.denied(&record.results, &owners);
            draft::requested_by(&user, &mut events);
            let annotations = json!({
                // The id is not in the note, or no denial would ever count as a repetition.
                "kubegate.io/denial-id": id.map(|id| id.to_string()),
                "kubegate.io/user": user,
                "kubegate.io/operation": record.target.operation.as_str(),
                DENYING_RULES: blocking_rules(&record.results).join(","),
            });
            (self.publish(events, occurrence(&record), Some(annotations))).await;
        }
        Ok((!work.items.is_empty()).then_some(Duration::ZERO))
    }
}

impl Controller<u64, EventFinding> for QueueWriter {
    const NAME: &str = "finding-events";
    const JOB: &str = "write Events";

    async fn reconcile(&mut self, work: &mut Work<u64, EventFinding>) -> Reconciled {
        let finding = work.items.pop_front();
        let found = match &finding {
            Some(EventFinding::Admitted(record)) => (self.writer.admitted_object(record).await)
                .map(|object| (object, &record.results, occurrence(record))),
            Some(EventFinding::Scanned(object, results)) => {
                Some((object.clone(), results, Occurrence::outside_admission()))
            }
            None => None,
        };
        if let Some((object, results, seen)) = found {
            let drafter = Drafter {
                object: &object,
                stored: &|key| self.writer.stored(key),
            };
            let mut events = drafter.admitted(results, &self.writer.queues.topics);
            if seen.path.is_none() {
                events = reported_by("kubegate-scan", events);
            }
            self.publish(events, seen, None).await;
        }
        Ok((!work.items.is_empty()).then_some(Duration::ZERO))
    }
}

impl Controller<u64, Relayed> for QueueWriter {
    const NAME: &str = "relayed-events";
    const JOB: &str = "write Events";

    async fn reconcile(&mut self, work: &mut Work<u64, Relayed>) -> Reconciled {
        let mut annotations = None;
        let events = match work.items.pop_front() {
            Some(Relayed::Quoted(denial)) => {
                let rules = blocking_rules(std::slice::from_ref(&denial.result)).join(",");
                annotations =
                    Some(json!({DENYING_RULES: rules, "kubegate.io/operation": "CREATE"}));
                self.writer.quoted(*denial).await
            }
            Some(Relayed::Predicted(source, notes)) => draft::predicted(&source, &notes),
            None => Vec::new(),
        };
        let events = reported_by("kubegate-backstop", events);
        (self.publish(events, Occurrence::outside_admission(), annotations)).await;
        Ok((!work.items.is_empty()).then_some(Duration::ZERO))
    }
}

impl Controller<u64, Performed> for QueueWriter {
    const NAME: &str = "background-events";
    const JOB: &str = "write Events";

    async fn reconcile(&mut self, work: &mut Work<u64, Performed>) -> Reconciled {
        if let Some(performed) = work.items.pop_front() {
            let drafter = Drafter {
                object: &performed.subject,
                stored: &|key| self.writer.stored(key),
            };
            let events = drafter.performed(&performed, &self.writer.queues.topics);
            (self.publish(events, Occurrence::outside_admission(), None)).await;
        }
        Ok((!work.items.is_empty()).then_some(Duration::ZERO))
    }
}

impl QueueWriter {
    async fn publish(&mut self, events: Vec<Event>, seen: Occurrence, annotations: Option<Value>) {
        let writer = &self.writer;
        if events.len() > MAX_PER_DECISION {
            writer.metrics.unreported("event", "rate_limit");
        }
        for event in events.into_iter().take(MAX_PER_DECISION) {
            let key = digest(&event);
            if locked(&writer.series).repeat(key, seen) {
                continue;
            }
            while !self.rate.take(0, Instant::now()) {
                sleep(WRITE_RATE.1).await;
            }
            let name = event.random_name();
            // The merge leaves out what is null.
            let mut metadata = json!({"name": name});
            json_patch::merge(&mut metadata, &json!({"annotations": annotations}));
            if writer.create(&event, metadata).await {
                locked(&writer.series).open(key, event.collection().item(&name), seen);
            }
        }
    }
}

/// Brings the counts of repeated Events up to date.
struct SeriesWriter(Arc<EventWriter>);

impl Controller for SeriesWriter {
    const NAME: &str = "event-series";
    const JOB: &str = "update the count of an Event";
    const MIN_INTERVAL: Duration = WRITE_RATE.1;

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let EventWriter { api, series, .. } = &*self.0;
        let Some(update) = locked(series).next_update(Instant::now()) else {
            return Ok(Some(Duration::from_secs(1)));
        };
        let last = format!("{:.6}", update.last);
        let patch = json!({"series": {"count": update.count, "lastObservedTime": last}});
        let sent = api.send::<Value>(Method::PATCH, &update.address, Some(&patch));
        match sent.await {
            Ok(_) => locked(series).published(&update),
            // It has expired or been deleted. The next occurrence makes a new one.
            Err(error) if error.code() == Some(404) => locked(series).close(update.key),
            Err(error) => return Err(error.into()),
        }
        Ok(Some(Duration::ZERO))
    }
}

impl EventWriter {
    pub(crate) fn new(
        api: Api,
        catalog: SharedCatalog,
        queues: Arc<Events>,
        policies: Arc<Policies>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            api,
            catalog,
            queues,
            policies,
            metrics,
            series: Mutex::default(),
            failures: FailureLog::default(),
        }
    }

    pub(crate) fn start(self: &Arc<Self>, runtime: &mut Runtime) {
        let writer = || QueueWriter {
            writer: Arc::clone(self),
            rate: Buckets::new(WRITE_RATE.0, WRITE_RATE.1),
        };
        runtime.consume(Arc::clone(&self.queues.denials.queue), writer());
        runtime.consume(Arc::clone(&self.queues.findings.queue), writer());
        runtime.consume(Arc::clone(&self.queues.relayed.queue), writer());
        runtime.consume(Arc::clone(&self.queues.background.queue), writer());
        runtime.spawn(SeriesWriter(Arc::clone(self)));
    }

    /// Writes one of the rare Events about kubegate itself, without holding up the caller.
    pub(crate) fn send(self: &Arc<Self>, name: String, event: Event) {
        let writer = Arc::clone(self);
        tokio::spawn(async move { writer.create(&event, json!({"name": name})).await });
    }

    async fn create(&self, event: &Event, metadata: Value) -> bool {
        let Err(error) = event.create(&self.api, metadata).await else {
            return true;
        };
        if !error.is_namespace_gone() {
            self.metrics.unreported("event", "error");
            self.failures.failed("write Events", &error.into());
        }
        false
    }

    pub(crate) fn stored(&self, key: &Key) -> Option<ObjectReference> {
        let (api_version, uid) = self.policies.identity(key)?;
        let namespace = key.namespace.as_deref().unwrap_or_default();
        let policy = ObjectReference::new(&api_version, key.kind.kind(), namespace, &key.name);
        Some(policy.with_uid(&uid))
    }

    /// Not even the policy hears of a controller that does not exist.
    async fn quoted(&self, denial: QuotedDenial) -> Vec<Event> {
        let Some(owner) = owners::top_in_namespace(self, denial.controller).await else {
            return Vec::new();
        };
        let drafter = Drafter {
            object: &denial.object,
            stored: &|key| self.stored(key),
        };
        drafter.denied(&[denial.result], &[owner])
    }

    /// The object with its uid, which `kubectl describe` selects by. `None` if it was not stored.
    async fn admitted_object(&self, record: &AdmissionRecord) -> Option<ObjectReference> {
        let mut object = record.object.clone();
        let target = &record.target;
        let stores = target.subresource.is_empty() && target.operation != Operation::Delete;
        let is_in_doubt = stores && record.path != EnforcementPath::Proxy;
        if is_in_doubt {
            sleep_until(record.at + STORE_TIME).await;
        } else if !object.uid.is_empty() {
            return Some(object);
        }
        match self.api.find::<Value>(&record.address()).await {
            Ok(Some(live)) if record.is_stored_as(&live) => {
                text(&live, "/metadata/uid").clone_into(&mut object.uid);
            }
            Ok(_) if is_in_doubt => return None,
            // An Event that lacks a uid is better than silence.
            _ => {}
        }
        Some(object)
    }
}

fn reported_by(controller: &'static str, mut events: Vec<Event>) -> Vec<Event> {
    for event in &mut events {
        event.controller = controller;
    }
    events
}

fn occurrence(record: &AdmissionRecord) -> Occurrence {
    Occurrence {
        path: Some(record.path),
        sender: record.sender,
        at: record.at,
    }
}

//! Writes the queued decisions as Kubernetes Events. Every replica writes its own.

mod alarm;
mod draft;
mod makers;
mod series;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::admission::report::admission_record::{AdmissionRecord, Reference, STORE_TIME, digest};
use crate::admission::report::events::bucket::Buckets;
use crate::admission::report::events::{Denial, Events, Finding};
use crate::admission::report::redact::clipped;
use crate::admission::report::{DenialId, Path};
use crate::cluster::api::{Api, ApiError};
use crate::controllers::catalog::Catalog;
use crate::controllers::trouble::{Trouble, is_namespace_gone, is_passing};
use crate::k8s::attributes::Operation;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::Key;
use draft::{Draft, Drafter};
use series::{Ledger, Occurrence};

const EVENTS: Collection<'static> = Collection::new("events.k8s.io", "v1", "events");
const MAX_PER_DECISION: usize = 50;
const MAX_INSTANCE: usize = 128;
const RETRY_WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// New Events from one queue.
const WRITE_RATE: (u32, Duration) = (100, Duration::from_millis(100));

pub(crate) struct EventWriter {
    api: Api,
    queues: Arc<Events>,
    policies: Arc<Policies>,
    catalog: Arc<Catalog>,
    metrics: Arc<Metrics>,
    instance: String,
    denial_rate: Mutex<Buckets>,
    finding_rate: Mutex<Buckets>,
    ledger: Mutex<Ledger>,
    trouble: Trouble,
}

impl EventWriter {
    pub(crate) fn new(
        api: Api,
        queues: Arc<Events>,
        policies: Arc<Policies>,
        catalog: Arc<Catalog>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let host = gethostname::gethostname();
        let rate = || Mutex::new(Buckets::new(WRITE_RATE.0, WRITE_RATE.1));
        Self {
            api,
            queues,
            policies,
            catalog,
            metrics,
            instance: clipped(&format!("kubegate-{}", host.display()), MAX_INSTANCE),
            denial_rate: rate(),
            finding_rate: rate(),
            ledger: Mutex::default(),
            trouble: Trouble::default(),
        }
    }

    /// Never returns.
    pub(crate) async fn run(self: Arc<Self>) {
        tokio::join!(
            self.deliver_denials(),
            self.deliver_findings(),
            self.deliver_counts()
        );
    }

    async fn deliver_denials(&self) {
        let mut queue = self.queues.denials.receiver.lock().await;
        while let Some(Denial {
            id,
            record,
            owner,
            sources,
        }) = queue.recv().await
        {
            let makers = makers::find(self, owner, &sources).await;
            let drafter = Drafter {
                object: &record.object,
                stored: &|key| self.stored(key),
            };
            let drafts = drafter.denied(&record.results, &makers);
            self.publish(&self.denial_rate, drafts, occurrence(&record), id)
                .await;
        }
    }

    async fn deliver_findings(&self) {
        let mut queue = self.queues.findings.receiver.lock().await;
        while let Some(finding) = queue.recv().await {
            let (object, results, seen) = match &finding {
                Finding::Admitted(record) => match self.admitted_object(record).await {
                    Some(object) => (object, &record.results, occurrence(record)),
                    None => continue,
                },
                Finding::Scanned(object, results) => {
                    let seen = Occurrence {
                        path: None,
                        sender: 0,
                        at: Instant::now(),
                    };
                    (object.clone(), results, seen)
                }
            };
            let drafter = Drafter {
                object: &object,
                stored: &|key| self.stored(key),
            };
            let drafts = drafter.admitted(results, &self.queues.topics);
            self.publish(&self.finding_rate, drafts, seen, None).await;
        }
    }

    async fn publish(
        &self,
        rate: &Mutex<Buckets>,
        drafts: Vec<Draft>,
        seen: Occurrence,
        id: Option<DenialId>,
    ) {
        if drafts.len() > MAX_PER_DECISION {
            self.metrics.unreported("event", "rate_limit");
        }
        let controller = match seen.path {
            Some(_) => "kubegate-admission",
            None => "kubegate-scan",
        };
        for draft in drafts.iter().take(MAX_PER_DECISION) {
            let key = digest((draft, controller));
            if locked(&self.ledger).repeat(key, seen) {
                continue;
            }
            while !locked(rate).take(0, Instant::now()) {
                sleep(WRITE_RATE.1).await;
            }
            let (events, name) = (EVENTS.within(draft.namespace()), draft.new_name());
            let mut event = draft.event(&name, controller, &self.instance);
            // Not in the note, or no denial would ever count as a repetition.
            if let Some(id) = id {
                let annotations = json!({"kubegate.io/denial-id": id.to_string()});
                json_patch::merge(
                    &mut event,
                    &json!({"metadata": {"annotations": annotations}}),
                );
            }
            match self.create(events, &event).await {
                Ok(()) => locked(&self.ledger).open(key, events.item(&name), seen),
                Err(error) if is_namespace_gone(&error) => {}
                Err(error) => {
                    self.metrics.unreported("event", "error");
                    self.trouble.log("write Events", &error);
                }
            }
        }
    }

    async fn deliver_counts(&self) {
        loop {
            let Some(update) = locked(&self.ledger).next_update(Instant::now()) else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            let series =
                json!({"count": update.count, "lastObservedTime": format!("{:.6}", update.last)});
            let patch = json!({ "series": series });
            let sent = self
                .api
                .send::<Value>(Method::PATCH, &update.address, Some(&patch));
            match sent.await {
                Ok(_) => locked(&self.ledger).published(&update),
                // It has expired or been deleted. The next occurrence makes a new one.
                Err(error) if error.code() == Some(404) => locked(&self.ledger).close(update.key),
                Err(error) => self.trouble.log("write Events", &error),
            }
            sleep(WRITE_RATE.1).await;
        }
    }

    fn stored(&self, key: &Key) -> Option<Reference> {
        let (api_version, uid) = self.policies.identity(key)?;
        Some(Reference {
            api_version,
            kind: key.kind.kind().to_owned(),
            namespace: key.namespace.clone().unwrap_or_default(),
            name: key.name.clone(),
            uid,
        })
    }

    /// The object with its uid, which `kubectl describe` selects by. `None` if it was not stored.
    async fn admitted_object(&self, record: &AdmissionRecord) -> Option<Reference> {
        let mut object = record.object.clone();
        let target = &record.target;
        let stores = target.subresource.is_empty() && target.operation != Operation::Delete;
        let is_in_doubt = stores && record.path != Path::Proxy;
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

    async fn create(&self, events: Collection<'_>, event: &Value) -> Result<(), ApiError> {
        let mut waits = RETRY_WAITS.into_iter();
        loop {
            match self.api.post(&events.path(), event).await {
                // An earlier attempt got through.
                Err(error) if error.code() == Some(409) => return Ok(()),
                Err(error) => match waits.next().filter(|_| is_passing(&error)) {
                    Some(wait) => sleep(wait).await,
                    None => return Err(error),
                },
                Ok(_) => return Ok(()),
            }
        }
    }
}

fn occurrence(record: &AdmissionRecord) -> Occurrence {
    Occurrence {
        path: Some(record.path),
        sender: record.sender,
        at: record.at,
    }
}

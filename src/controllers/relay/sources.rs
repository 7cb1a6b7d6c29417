//! Predicts the denials of links' products while the webhook does not see them. Such a controller
//! writes no Event that could be relayed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Relay;
use crate::admission::report::events::Relayed;
use crate::admission::report::links::Prediction;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::ListableResource;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::cluster::queue::Queue;
use crate::cluster::shared_watches::{Change, Subscription};
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Runtime, Trigger, When, Work, triggers,
};
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::reference::{ObjectReference, is_one_segment, is_terminating};
use crate::k8s::support::digest;

const CAPACITY: usize = 4096;
/// The time that a controller gets to make the product.
const HEAD_START: Duration = Duration::from_secs(2);
const DEBOUNCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// Finds what no watch shows: a changed lookup, a deleted product, a dropped Event.
const RESYNC: Duration = Duration::from_secs(10 * 60);
/// Soon enough to raise the Event's count, which keeps it from expiring.
const REMINDER: Duration = Duration::from_secs(15 * 60);
const MAX_RETRIES: u32 = 3;

#[derive(Clone, PartialEq, Eq, Hash)]
enum SourceKey {
    All,
    One(ObjectReference),
}

pub(super) fn start(runtime: &mut Runtime, relay: Arc<Relay>) {
    let queue = Arc::new(Queue::new(CAPACITY));
    let predictor = Predictor {
        relay,
        queue: Arc::clone(&queue),
        subscriptions: HashMap::new(),
        told: HashMap::new(),
    };
    let with_all_due = move || {
        queue.add(SourceKey::All);
        Arc::clone(&queue)
    };
    runtime.consume_while(When::Enforcing, with_all_due, predictor);
}

#[derive(Clone)]
struct Predictor {
    relay: Arc<Relay>,
    queue: Arc<Queue<SourceKey>>,
    /// By the collection's path.
    subscriptions: HashMap<String, Arc<Subscription>>,
    /// When each source last heard each prediction, by a digest of both.
    told: HashMap<u64, Instant>,
}

impl Controller<SourceKey> for Predictor {
    const NAME: &str = "link-sources";
    const JOB: &str = "predict denials for the sources of links";
    const MIN_INTERVAL: Duration = Duration::from_millis(50);
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), RESYNC);

    fn triggers(&self) -> Vec<Trigger<SourceKey>> {
        let policies = triggers::policy_set(&self.relay.policies);
        let mut ticks = vec![
            triggers::debounced(policies, DEBOUNCE.0, DEBOUNCE.1),
            triggers::changes(self.relay.cluster.catalog.changes()),
        ];
        ticks.extend(self.relay.webhook.clone().map(|webhook| {
            let states = triggers::changes(webhook.state.subscribe());
            triggers::distinct(states, move || webhook.is_live())
        }));
        let for_all = |tick: Trigger| tick.map(|()| SourceKey::All).boxed();
        ticks.into_iter().map(for_all).collect()
    }

    async fn reconcile(&mut self, work: &mut Work<SourceKey>) -> Reconciled {
        if self.relay.webhook.as_ref().is_some_and(|it| it.is_live()) {
            self.subscriptions.clear();
            return Ok(None);
        }
        match &work.key {
            SourceKey::All => self.check_all().await.map(|()| Some(RESYNC)),
            SourceKey::One(source) => self.check_one(source).await.map(|()| None),
        }
        .map_err(ReconcileError::from)
    }

    fn retries(&self, work: &Work<SourceKey>, _: &ReconcileError) -> bool {
        work.key == SourceKey::All || work.failures <= MAX_RETRIES
    }
}

impl Predictor {
    /// A failure is returned only once the other links have had their turn.
    async fn check_all(&mut self) -> Result<(), ApiError> {
        let relay = Arc::clone(&self.relay);
        let catalog = relay.cluster.catalog.get().await?;
        let is_source =
            |it: &&ListableResource| relay.recorder.links.is_source(&it.group, &it.resource);
        let sources = Vec::from_iter(catalog.listable.iter().filter(is_source));
        let is_served = |path: &String| sources.iter().any(|it| it.collection().path() == *path);
        self.subscriptions.retain(|path, _| is_served(path));
        self.told.retain(|_, when| when.elapsed() < REMINDER);
        let mut outcome = Ok(());
        for served in sources {
            outcome = outcome.and(self.check_resource(served).await);
        }
        outcome
    }

    async fn check_resource(&mut self, served: &ListableResource) -> Result<(), ApiError> {
        let api = self.relay.cluster.api.clone();
        let (mut pages, mut outcome) = (api.pages(served.collection().path()), Ok(()));
        while let Some(page) = pages.next().await? {
            // Only after a list has worked: a watch that is forbidden would ask every second.
            self.subscribe(served);
            for source in page {
                outcome = outcome.and(self.check(served, source).await);
            }
        }
        outcome
    }

    fn subscribe(&mut self, served: &ListableResource) {
        let collection = served.collection();
        let subscribe = || {
            let api_version = api_version(collection.group, collection.version);
            let (kind, queue) = (served.kind.clone(), Arc::clone(&self.queue));
            Arc::new(self.relay.cluster.api.subscribe(collection, move |change| {
                let sources = match change {
                    Change::Following => SourceKey::All,
                    Change::Object {
                        namespace, name, ..
                    } => SourceKey::One(ObjectReference::new(&api_version, &kind, namespace, name)),
                    Change::Lost => return,
                };
                // What finds no room waits for the next resync.
                queue.push(sources, None, Instant::now() + HEAD_START);
            }))
        };
        (self.subscriptions.entry(collection.path())).or_insert_with(subscribe);
    }

    async fn check_one(&mut self, source: &ObjectReference) -> Result<(), ApiError> {
        let catalog = self.relay.cluster.catalog.get().await?;
        let Some(served) = catalog.of(source) else {
            return Ok(());
        };
        let collection = served.collection().within(&source.namespace);
        let path = collection.item(&source.name);
        match self.relay.cluster.api.find(&path).await? {
            Some(source) => self.check(served, source).await,
            None => Ok(()),
        }
    }

    async fn check(
        &mut self,
        served: &ListableResource,
        mut source: Value,
    ) -> Result<(), ApiError> {
        if is_terminating(&source) {
            return Ok(());
        }
        // The items of a built-in kind's list lack these.
        let api_version = api_version(&served.group, served.collection().version);
        let kind = json!({"apiVersion": api_version, "kind": served.kind});
        json_patch::merge(&mut source, &kind);
        let reference = ObjectReference::to(&source);
        // Requests that share this worker thread must not wait behind the rules.
        for prediction in tokio::task::block_in_place(|| self.predict(served, &source)) {
            let notes = prediction.publishable_notes(&served.kind, &served.resource);
            let key = digest((&reference, &notes));
            let is_told = (self.told.get(&key)).is_some_and(|when| when.elapsed() < REMINDER);
            if is_told || !self.is_missing(&prediction).await? {
                continue;
            }
            let relayed = Relayed::Predicted(reference.clone(), notes);
            if (self.relay.recorder.events).relay(&self.relay.metrics, relayed) {
                self.told.insert(key, Instant::now());
            }
        }
        Ok(())
    }

    fn predict(&self, served: &ListableResource, source: &Value) -> Vec<Prediction> {
        let relay = &self.relay;
        let Some(snapshot) = relay.policies.current() else {
            return Vec::new();
        };
        let lookups = LookupScope::new(&relay.cluster.lookups, Authorization::Confirmed);
        (relay.recorder.links)
            .products_for(&served.group, &served.resource, source)
            .filter_map(|it| Prediction::of(it, &snapshot.set, &relay.exclusions, &lookups))
            .collect()
    }

    /// False also for a product without a name, which cannot be looked for.
    async fn is_missing(&self, prediction: &Prediction) -> Result<bool, ApiError> {
        let (target, name) = (prediction.product.target(), prediction.product.name());
        let namespace = target.object_namespace();
        if !is_one_segment(name) || !(namespace.is_empty() || is_one_segment(namespace)) {
            return Ok(false);
        }
        let collection = Collection::new(&target.group, &target.version, &target.resource);
        let path = collection.within(namespace).item(name);
        Ok(self.relay.cluster.api.find::<Value>(&path).await?.is_none())
    }
}

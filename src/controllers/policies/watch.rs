//! Follows the cluster's policies, whether their CRDs are ours, Kyverno's or not yet installed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::watch::Receiver;
use tower::BoxError;
use tracing::{info, warn};

use crate::admission::policies::{Policies, Stored, key_of};
use crate::cluster::Cluster;
use crate::cluster::api::{ApiError, root_cause};
use crate::cluster::watch::{Event, Watch};
use crate::k8s::collection::{Collection, escape};
use crate::k8s::pointer::{items, text};
use crate::policy::{Key, PolicyKind};

const RETRY: Duration = Duration::from_millis(500);
/// Even if each policy is as large as etcd allows, a page is within the size of a reply.
const PAGE_SIZE: usize = 20;
/// In case the watch on definitions is down.
const RECHECK_ABSENT: Duration = Duration::from_secs(15);

pub(crate) fn spawn(policies: &Arc<Policies>, cluster: &Arc<Cluster>) {
    for (kind, relists) in &policies.relists {
        let follower = Follower {
            policies: Arc::clone(policies),
            cluster: Arc::clone(cluster),
            kind: *kind,
            relists: relists.subscribe(),
            heard: Instant::now(),
            failure: None,
        };
        tokio::spawn(follower.run());
    }
}

struct Follower {
    policies: Arc<Policies>,
    cluster: Arc<Cluster>,
    kind: PolicyKind,
    relists: Receiver<u64>,
    /// When the set was last known to be current.
    heard: Instant,
    failure: Option<String>,
}

impl Follower {
    async fn run(mut self) {
        loop {
            let Err(error) = self.list_and_watch().await else {
                continue;
            };
            let error = root_cause(&*error);
            (self.policies.metrics).policy_source_lost(self.kind, self.heard);
            if self.failure.as_ref() != Some(&error) {
                warn!(
                    kind = self.kind.kind(),
                    error, "cannot follow policies; the last set stays in force"
                );
                self.failure = Some(error);
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Returns `Ok` when a fresh list is due.
    async fn list_and_watch(&mut self) -> Result<(), BoxError> {
        let (kind, ticket) = (self.kind, *self.relists.borrow_and_update());
        let cluster = Arc::clone(&self.cluster);
        let discovery = &cluster.discovery;
        let mut definitions = discovery.changes();
        // Only the definition says that a kind is gone: a starting server answers 404 for a while.
        let Some(version) = discovery
            .stored_version(kind.group(), kind.plural())
            .await?
        else {
            self.replace(None, ticket);
            tokio::select! {
                _ = definitions.changed() => {}
                _ = self.relists.changed() => {}
                () = tokio::time::sleep(RECHECK_ABSENT) => {}
            }
            return Ok(());
        };
        let collection = Collection::new(kind.group(), &version, kind.plural());
        let (listed, resource_version) = self.list(collection).await?;
        self.replace(Some(listed), ticket);
        let mut watch = Watch::of_objects(&cluster.api, collection, resource_version);
        loop {
            let event = tokio::select! {
                event = watch.next() => event?,
                _ = self.relists.changed() => return Ok(()),
            };
            self.heard = Instant::now();
            let (key, stored) = match event {
                Event::Alive => continue,
                Event::Applied(document) => self.read(&document),
                Event::Deleted(document) => (key_of(kind, &document), None),
            };
            let fingerprint = stored.as_ref().map(|stored| stored.fingerprint);
            self.policies.update(|state| {
                let previous = match stored {
                    Some(stored) => state.cluster.insert(key, stored),
                    None => state.cluster.remove(&key),
                };
                previous.map(|previous| previous.fingerprint) != fingerprint
            });
        }
    }

    /// Also gives the version from which to watch.
    async fn list(
        &self,
        collection: Collection<'_>,
    ) -> Result<(BTreeMap<Key, Stored>, String), ApiError> {
        let (mut listed, mut token) = (BTreeMap::new(), String::new());
        loop {
            let query = format!("?limit={PAGE_SIZE}&continue={}", escape(&token));
            let page: Value = self.cluster.api.get(&(collection.path() + &query)).await?;
            for document in items(&page, "/items") {
                let (key, stored) = self.read(document);
                listed.extend(stored.map(|stored| (key, stored)));
            }
            text(&page, "/metadata/continue").clone_into(&mut token);
            if token.is_empty() {
                return Ok((listed, text(&page, "/metadata/resourceVersion").to_owned()));
            }
        }
    }

    /// Gives only the key of a policy that is not ours to run.
    fn read(&self, document: &Value) -> (Key, Option<Stored>) {
        let is_ours = self.policies.selector.takes(document);
        (
            key_of(self.kind, document),
            is_ours.then(|| self.policies.stored(self.kind, document)),
        )
    }

    /// `listed` is `None` for a kind without a definition.
    fn replace(&mut self, listed: Option<BTreeMap<Key, Stored>>, ticket: u64) {
        let kind = self.kind;
        self.policies.update(|state| {
            state.note_definition(kind, listed.is_some());
            let listed = listed.unwrap_or_default();
            let before = state.cluster.iter().filter(|(key, _)| key.kind == kind);
            let after = listed.iter().map(|(key, stored)| (key, stored.fingerprint));
            let changed = before
                .map(|(key, stored)| (key, stored.fingerprint))
                .ne(after);
            state.cluster.retain(|key, _| key.kind != kind);
            state.cluster.extend(listed);
            state.listed.insert(kind, ticket);
            changed
        });
        self.policies.metrics.policy_source_synced(kind);
        self.heard = Instant::now();
        if self.failure.take().is_some() {
            info!(kind = kind.kind(), "following policies again");
        }
    }
}

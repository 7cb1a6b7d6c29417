//! What every replica has for running rules, and the way in for those that need the request.

use std::sync::Arc;

use quick_cache::sync::Cache;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::super::hold::{Hold, Holds, Job};
use super::super::outcomes::Outcomes;
use super::super::writer::Writer;
use super::evaluation::Evaluator;
use super::firing::{Context, Firing, Occasion};
use super::index::Index;
use super::ownership::Signer;
use super::rules::{Resource, Rules, TriggeredRule};
use crate::admission::policies::Snapshot;
use crate::admission::triggers::TriggerRequest;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::Catalog;
use crate::controllers::runtime::ReconcileError;
use crate::engine::Exclusions;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::digest;
use crate::policy::PolicySet;

/// A watch is seldom further behind than this many of our own writes.
const REMEMBERED_WRITES: usize = 20_000;

pub(crate) struct Reconciler {
    pub(super) cluster: Arc<Cluster>,
    pub(super) exclusions: Arc<Exclusions>,
    pub(super) namespace: String,
    pub(super) writer: Arc<Writer>,
    pub(super) holds: Arc<Holds>,
    outcomes: Arc<Outcomes>,
    signer: OnceCell<Signer>,
    memory: Memory,
}

/// What keeps rules from running for ever, on each other's writes or against another writer.
pub(super) struct Memory {
    /// For each of our writes, how many others led to it.
    writes: Cache<u64, u8>,
    /// When an object was first put back lately, and how often.
    pub(super) reverts: Cache<u64, (Instant, u8)>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            writes: Cache::new(REMEMBERED_WRITES),
            reverts: Cache::new(1024),
        }
    }
}

impl Memory {
    fn key(object: &Value, is_deletion: bool) -> u64 {
        let version = (!is_deletion).then(|| text(object, "/metadata/resourceVersion"));
        digest((text(object, "/metadata/uid"), version))
    }

    pub(super) fn wrote(&self, object: &Value, is_deletion: bool, depth: u8) {
        (self.writes).insert(Self::key(object, is_deletion), depth.saturating_add(1));
    }

    /// 0 for somebody else's write.
    pub(super) fn depth(&self, object: &Value, is_deletion: bool) -> u8 {
        (self.writes.get(&Self::key(object, is_deletion))).unwrap_or(0)
    }
}

impl Reconciler {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        exclusions: Arc<Exclusions>,
        namespace: String,
        writer: Arc<Writer>,
        holds: Arc<Holds>,
        outcomes: Arc<Outcomes>,
    ) -> Self {
        Self {
            cluster,
            exclusions,
            namespace,
            writer,
            holds,
            outcomes,
            signer: OnceCell::new(),
            memory: Memory::default(),
        }
    }

    pub(super) async fn context<'a>(
        &'a self,
        set: &'a PolicySet,
        rules: &'a Rules,
        catalog: &'a Catalog,
    ) -> Result<Context<'a>, ApiError> {
        let load = || Signer::load(&self.cluster.api, &self.namespace, false);
        let signer = self.signer.get_or_try_init(load).await?;
        Ok(Context {
            evaluator: Evaluator {
                cluster: &self.cluster,
                catalog,
                set,
                rights: self.writer.rights(),
                signer,
                exclusions: &self.exclusions,
            },
            rules,
            writer: &self.writer,
            outcomes: Some(&self.outcomes),
            memory: &self.memory,
        })
    }

    /// Runs the rules that need the request, for a write that is known to be stored. Gives whether
    /// a hold kept one from running.
    pub(crate) async fn perform_request(
        &self,
        item: &mut TriggerRequest,
        snapshot: &Snapshot,
    ) -> Result<bool, ReconcileError> {
        let request = &item.request;
        let (rules, catalog) = (
            TriggeredRule::all(&snapshot.set),
            self.cluster.catalog.get().await?,
        );
        let context = self.context(&snapshot.set, &rules, &catalog).await?;
        let (target, mut failures) = (request.target(), Vec::new());
        let resource = Resource::new(target);
        let mut trigger = ObjectReference::new(
            &resource.api_version(),
            &target.kind,
            target.object_namespace(),
            request.name(),
        );
        let objects = [request.object(), request.old_object()].map(ObjectReference::to);
        match objects
            .into_iter()
            .find(|it| it.kind == target.kind && !it.uid.is_empty())
        {
            Some(object) => trigger = object,
            // The body of a subresource can be of another kind.
            None => {
                let parent = context
                    .read(&trigger)
                    .await
                    .ok()
                    .flatten()
                    .unwrap_or_default();
                text(&parent, "/metadata/uid").clone_into(&mut trigger.uid);
            }
        }
        let (mut unfinished, mut is_held) = (Vec::new(), false);
        for rule in rules.values().filter(|it| it.rule().takes_request(target)) {
            let (id, key) = (rule.id.to_string(), rule.policy.key());
            if item.finished.contains(&id) {
                continue;
            }
            if let Some(hold) = self.holds.hold(Job::Triggered(key)) {
                if let Hold::Unknown(_) = hold {
                    failures.push(format!("{id}: kubegate cannot tell yet whether it may run"));
                    unfinished.push(key.clone());
                } else {
                    is_held = true;
                }
                continue;
            }
            if snapshot.pause_of(Some(key), &target.namespace).is_some() {
                is_held = true;
                continue;
            }
            let mut firing = Firing::new(rule, &trigger, Occasion::Write);
            firing.resource = Some(&resource);
            firing.patched = item.patched.remove(&id).unwrap_or_default();
            let evaluation = context.evaluator.evaluate(rule, request);
            let done = context
                .perform(&mut firing, request, evaluation, &mut Index::default())
                .await;
            if let Some(error) = done.error {
                failures.push(format!("{id}: {error}"));
                unfinished.push(key.clone());
                item.patched.insert(id, firing.patched);
            } else {
                item.finished.insert(id);
            }
        }
        unfinished.dedup();
        item.policies = unfinished;
        match failures.is_empty() {
            true => Ok(is_held),
            false => Err(ReconcileError::Other(failures.join("; "))),
        }
    }
}

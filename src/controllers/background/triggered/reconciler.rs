//! What every replica has for running rules, and the way in for those that need the request.

use std::sync::Arc;

use quick_cache::sync::Cache;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::super::hold::{Holds, Job};
use super::super::outcomes::Outcomes;
use super::super::writer::Writer;
use super::evaluation::Evaluator;
use super::firing::{Context, Firing, Occasion};
use super::index::Index;
use super::ownership::Signer;
use super::rules::{Resource, Rules, TriggeredRule};
use crate::admission::policies::Snapshot;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::Catalog;
use crate::controllers::runtime::ReconcileError;
use crate::engine::{Exclusions, Request};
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
                signer,
                exclusions: &self.exclusions,
            },
            rules,
            writer: &self.writer,
            outcomes: Some(&self.outcomes),
            memory: &self.memory,
        })
    }

    /// Runs the rules that need the request, for a write that is known to be stored.
    pub(crate) async fn perform_request(
        &self,
        request: &Request,
        snapshot: &Snapshot,
    ) -> Result<(), ReconcileError> {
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
        let is_due = |rule: &&TriggeredRule| {
            rule.rule().takes_request(target)
                && !self.holds.is_held(Job::Triggered(rule.policy.key()))
        };
        for rule in rules.values().filter(is_due) {
            let mut firing = Firing::new(rule, &trigger, Occasion::Write);
            firing.resource = Some(&resource);
            let evaluation = context.evaluator.evaluate(rule, request);
            let done = context
                .perform(&mut firing, request, evaluation, &mut Index::default())
                .await;
            failures.extend(done.error.map(|error| format!("{}: {error}", rule.id)));
        }
        match failures.is_empty() {
            true => Ok(()),
            false => Err(ReconcileError::Other(failures.join("; "))),
        }
    }
}

//! The policies in force, from the cluster and from files.
//!
//! A set is built on the side and swapped in whole. When a watch breaks or a file stops parsing,
//! the last good set stays in force.

pub(crate) mod files;
mod lapse;
mod load_history;
mod review;
mod rollout;
mod selector;
mod settle;
mod typos;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use arc_swap::ArcSwapOption;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::watch::{Receiver, Sender};
use tracing::{info, warn};

use crate::admission::metrics::Metrics;
use crate::admission::pause::Pause;
use crate::cluster::Cluster;
use crate::cluster::heartbeat::Instance;
use crate::k8s::managed_fields::written_at;
use crate::k8s::pointer::text;
use crate::k8s::reference::created;
use crate::k8s::support::locked;
use crate::policy::{self, Compiled, Key, Options, Policy, PolicyKind, PolicySet};
pub(crate) use selector::PolicySelector;
pub(crate) use typos::typos;

const MAX_RETIRED: usize = 128;

pub(crate) type Fingerprint = [u8; 32];

/// Which namespace's exceptions count.
#[derive(Clone, Debug, Default)]
pub(crate) enum ExceptionScope {
    #[default]
    Nowhere,
    Namespace(String),
    Everywhere,
}

impl ExceptionScope {
    /// Why `compiled` has no effect, if it is an exception from outside the scope.
    pub(crate) fn ignores(&self, compiled: &Compiled) -> Option<String> {
        let Compiled::Exception(_) = compiled else {
            return None;
        };
        let key = compiled.key();
        let reason = self.leaves_out(key.namespace.as_deref())?;
        Some(format!("the exception {key} has no effect: {reason}"))
    }

    /// Why the exceptions in `namespace` do not count, if they do not.
    pub(crate) fn leaves_out(&self, namespace: Option<&str>) -> Option<String> {
        match self {
            Self::Everywhere => None,
            Self::Namespace(name) if namespace == Some(name.as_str()) => None,
            Self::Namespace(name) => Some(format!("exceptions count only in the namespace {name}")),
            Self::Nowhere => Some("kubegate runs without --exception-namespace".to_owned()),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Nowhere => "",
            Self::Namespace(name) => name,
            Self::Everywhere => "*",
        }
    }

    /// That of a replica, if it says.
    pub(crate) fn of(replica: &Instance) -> Option<Self> {
        Some(match replica.exception_namespace.as_deref()? {
            "" => Self::Nowhere,
            "*" => Self::Everywhere,
            name => Self::Namespace(name.to_owned()),
        })
    }
}

/// One entry of a policy's `status.conditions`.
#[derive(Clone, PartialEq)]
pub(crate) struct StatusCondition {
    pub(crate) kind: &'static str,
    pub(crate) holds: bool,
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

/// The whole set at one moment.
pub(crate) struct Snapshot {
    pub(crate) set: PolicySet,
    /// Equal on replicas that hold the same policies.
    pub(crate) digest: String,
    /// Unlike `digest`, it also changes with `pause`, and when an exception expires.
    pub(crate) revision: String,
    /// One that names policies or namespaces. `set` follows it.
    pub(crate) pause: Option<Arc<Pause>>,
    /// The next end of an exception, or of `pause`.
    valid_until: Option<jiff::Timestamp>,
}

/// A policy or exception as the cluster holds it.
#[derive(Clone)]
pub(crate) struct StoredPolicy {
    pub(crate) compiled: Compiled,
    pub(crate) fingerprint: Fingerprint,
    /// When this version of the document was first seen.
    pub(crate) loaded: Instant,
    /// When it was written, in seconds since 1970, and its resourceVersion then.
    pub(crate) written: (i64, u64),
    pub(crate) created: Option<jiff::Timestamp>,
    pub(crate) api_version: String,
    pub(crate) uid: String,
    /// See [`version_of`].
    pub(crate) version: String,
    pub(crate) resource_version: u64,
    pub(crate) generation: i64,
    /// As JSON text: with the generated rules in it, a parsed one takes ten times the room.
    pub(crate) status: Arc<str>,
    /// From when a schedule counts: `status.lastExecutionTime`, or else the creation.
    pub(crate) since: Option<jiff::Timestamp>,
}

#[derive(Default)]
pub(crate) struct PolicyStore {
    pub(crate) cluster: BTreeMap<Key, StoredPolicy>,
    pub(crate) files: BTreeMap<Key, Compiled>,
    files_fingerprint: Fingerprint,
    pub(crate) has_broken_files: bool,
    pub(crate) rollout: rollout::Rollout,
    load_history: load_history::LoadHistory,
    pause: Option<Arc<Pause>>,
    pause_changed: Option<Instant>,
    /// For each kind that has been listed, the last relist request that its list satisfied.
    pub(crate) listed: BTreeMap<PolicyKind, u64>,
    /// What each enforcement path has to say in a policy's status.
    pub(crate) conditions: BTreeMap<&'static str, BTreeMap<Key, StatusCondition>>,
}

pub(crate) struct Policies {
    options: Options,
    pub(crate) exceptions: ExceptionScope,
    /// Asked for the scope of the kinds that a policy generates, when it is written.
    cluster: Option<Arc<Cluster>>,
    pub(crate) selector: PolicySelector,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) state: Mutex<PolicyStore>,
    current: ArcSwapOption<Snapshot>,
    /// The latest policies with generate rules to have been replaced or deleted, newest first.
    pub(crate) retired: Mutex<VecDeque<Arc<Policy>>>,
    /// Ticks on any change to `state`, a status included.
    touched: Sender<()>,
    pub(crate) relists: BTreeMap<PolicyKind, Sender<u64>>,
}

impl Policies {
    pub(crate) fn new(options: Options, exceptions: ExceptionScope, metrics: Arc<Metrics>) -> Self {
        Self {
            options,
            exceptions,
            cluster: None,
            selector: PolicySelector::default(),
            metrics,
            state: Mutex::default(),
            current: ArcSwapOption::empty(),
            retired: Mutex::default(),
            touched: Sender::new(()),
            relists: PolicyKind::ALL
                .iter()
                .map(|kind| (*kind, Sender::new(0)))
                .collect(),
        }
    }

    /// Takes only the policies that `selector` does. The others are never loaded.
    pub(crate) fn selecting(self, selector: PolicySelector) -> Self {
        Self { selector, ..self }
    }

    pub(crate) fn of_cluster(self, cluster: Arc<Cluster>) -> Self {
        let cluster = Some(cluster);
        Self { cluster, ..self }
    }

    pub(crate) fn selector(&self) -> &PolicySelector {
        &self.selector
    }

    /// Just these, whatever the cluster holds.
    pub(crate) fn fixed(options: Options, compiled: Vec<Compiled>, metrics: Arc<Metrics>) -> Self {
        let mut policies = Self::new(options, ExceptionScope::Everywhere, metrics);
        policies.relists.clear();
        policies.update(|state| {
            state
                .files
                .extend(compiled.into_iter().map(|each| (each.key().clone(), each)));
            true
        });
        policies
    }

    /// Whether the cluster's objects of this kind are ours to run.
    pub(crate) fn follows(&self, kind: PolicyKind) -> bool {
        self.relists.contains_key(&kind)
    }

    /// `None` until every kind has been listed once.
    pub(crate) fn current(&self) -> Option<Arc<Snapshot>> {
        self.current.load_full()
    }

    /// Ticks when the set, or the status of one of its policies, changes.
    pub(crate) fn changes(&self) -> Receiver<()> {
        self.touched.subscribe()
    }

    /// Returns once a set is in force.
    pub(crate) async fn loaded(&self) {
        let mut changes = self.changes();
        while self.current().is_none() && changes.changed().await.is_ok() {}
    }

    pub(crate) fn has_broken_files(&self) -> bool {
        locked(&self.state).has_broken_files
    }

    /// Replaces the status conditions that `source` gives.
    pub(crate) fn set_conditions(
        &self,
        source: &'static str,
        conditions: BTreeMap<Key, StatusCondition>,
    ) {
        let previous = locked(&self.state)
            .conditions
            .insert(source, conditions.clone());
        // Sources listen to `changes` themselves, and must not wake each other for nothing.
        if previous != Some(conditions) {
            self.touched.send_replace(());
        }
    }

    /// Like `set_conditions`, for a source that usually has none, and must then leave no trace: a new
    /// leader keeps the last one's conditions until some source has spoken.
    pub(crate) fn set_faults(
        &self,
        source: &'static str,
        conditions: BTreeMap<Key, StatusCondition>,
    ) {
        if !conditions.is_empty() || locked(&self.state).conditions.contains_key(source) {
            self.set_conditions(source, conditions);
        }
    }

    pub(crate) fn is_from_file(&self, key: &Key) -> bool {
        locked(&self.state).files.contains_key(key)
    }

    pub(crate) fn has(&self, key: &Key) -> bool {
        self.is_from_file(key) || locked(&self.state).cluster.contains_key(key)
    }

    /// The cluster's policy of that name.
    pub(crate) fn stored_policy(&self, key: &Key) -> Option<(Arc<Policy>, StoredPolicy)> {
        let stored = locked(&self.state).cluster.get(key)?.clone();
        Some((policy_in(stored.compiled.clone())?, stored))
    }

    pub(crate) fn compile_if_ours(&self, document: &Value) -> Option<Arc<Policy>> {
        let is_ours = self.selector.takes(document);
        policy_in(is_ours.then(|| policy::compile(document, &self.options))?)
    }

    /// The `apiVersion` and uid of the cluster's object that is in force under `key`.
    pub(crate) fn identity(&self, key: &Key) -> Option<(String, String)> {
        let state = locked(&self.state);
        let stored = state
            .cluster
            .get(key)
            .filter(|_| !state.files.contains_key(key))?;
        Some((stored.api_version.clone(), stored.uid.clone()))
    }

    /// Compiles only what changed: most events are status writes.
    pub(crate) fn stored(&self, kind: PolicyKind, document: &Value) -> StoredPolicy {
        let fingerprint = fingerprint(document);
        let known = locked(&self.state)
            .cluster
            .get(&key_of(kind, document))
            .cloned();
        let (compiled, loaded, written) = match known {
            Some(known) if known.fingerprint == fingerprint => {
                (known.compiled, known.loaded, known.written)
            }
            _ => {
                let compiled = policy::compile(document, &self.options);
                self.log_findings(&compiled);
                let written = (written_at(document), resource_version(document));
                (compiled, Instant::now(), written)
            }
        };
        StoredPolicy {
            compiled,
            fingerprint,
            loaded,
            written,
            created: created(document),
            api_version: text(document, "/apiVersion").to_owned(),
            uid: text(document, "/metadata/uid").to_owned(),
            version: version_of(document),
            resource_version: resource_version(document),
            generation: document
                .pointer("/metadata/generation")
                .and_then(Value::as_i64)
                .unwrap_or(0),
            status: status_text(document),
            since: ["/status/lastExecutionTime", "/metadata/creationTimestamp"]
                .into_iter()
                .find_map(|time| text(document, time).parse().ok()),
        }
    }

    fn log_findings(&self, compiled: &Compiled) {
        let problems = compiled.problems().iter().map(ToString::to_string);
        for finding in problems.chain(self.cautions(compiled)) {
            warn!(policy = %compiled.key(), "{finding}");
        }
    }

    /// What an author should hear about a document that is otherwise accepted.
    fn cautions(&self, compiled: &Compiled) -> Vec<String> {
        let warnings = compiled.warnings().iter().map(ToString::to_string);
        warnings.chain(self.exceptions.ignores(compiled)).collect()
    }

    fn is_listed(&self, state: &PolicyStore) -> bool {
        state.listed.len() == self.relists.len()
    }

    /// `change` returns whether it changed what is enforced.
    pub(crate) fn update(&self, change: impl FnOnce(&mut PolicyStore) -> bool) {
        let mut state = locked(&self.state);
        let changed = change(&mut state);
        state.note_policies();
        let is_loaded = self.is_listed(&state) && state.load_history.hold.is_none();
        if is_loaded && (changed || self.current.load().is_none()) {
            self.publish(&state);
        }
        drop(state);
        self.touched.send_replace(());
    }

    /// A policy's last version says what becomes of its downstreams, and a pause would hide it.
    fn retire(&self, next: &BTreeMap<&Key, &Compiled>) {
        let (current, mut retired) = (self.current(), locked(&self.retired));
        for policy in current.iter().flat_map(|it| it.set.policies()) {
            let stays = matches!(next.get(policy.key()), Some(Compiled::Policy(it)) if Arc::ptr_eq(it, policy));
            if !stays && (policy.rules().iter()).any(|it| it.body.generation().is_some()) {
                retired.push_front(Arc::clone(policy));
            }
        }
        retired.truncate(MAX_RETIRED);
    }

    fn publish(&self, state: &PolicyStore) {
        // A file is the operator's word, so nobody in the cluster can replace it.
        let mut all: BTreeMap<&Key, &Compiled> = state
            .cluster
            .iter()
            .map(|(key, stored)| (key, &stored.compiled))
            .collect();
        all.extend(&state.files);
        all.retain(|_, compiled| self.exceptions.ignores(compiled).is_none());
        let mut hash = Sha256::new_with_prefix(state.files_fingerprint);
        state
            .cluster
            .values()
            .for_each(|stored| hash.update(stored.fingerprint));
        let (documents, digest) = (all.values().copied().cloned(), hex::encode(hash.finalize()));
        let snapshot = Snapshot::new(documents.collect(), digest, state.pause.as_ref());
        let policies = all
            .values()
            .filter(|compiled| matches!(compiled, Compiled::Policy(_)));
        let not_ready = policies
            .filter(|compiled| !compiled.problems().is_empty())
            .count();
        let total = snapshot.set.policies().len();
        self.metrics.policies_loaded(&snapshot.set, not_ready);
        info!(
            policies = total,
            not_ready,
            exceptions = all.len().saturating_sub(total),
            "policies in force"
        );
        self.retire(&all);
        self.current.store(Some(Arc::new(snapshot)));
    }
}

fn policy_in(compiled: Compiled) -> Option<Arc<Policy>> {
    match compiled {
        Compiled::Policy(policy) => Some(policy),
        Compiled::Exception(_) => None,
    }
}

pub(crate) fn key_of(kind: PolicyKind, document: &Value) -> Key {
    let namespace = Some(text(document, "/metadata/namespace")).filter(|_| kind.namespaced());
    Key {
        kind,
        namespace: namespace.map(str::to_owned),
        name: text(document, "/metadata/name").to_owned(),
    }
}

/// The kind of policy that a resource holds, if any.
pub(crate) fn kind_served_as(group: &str, resource: &str) -> Option<PolicyKind> {
    PolicyKind::ALL
        .iter()
        .copied()
        .find(|kind| kind.group() == group && kind.plural() == resource)
}

/// Without `lastExecutionTime`, so that the writer of the rest neither sees nor removes it.
pub(crate) fn status_text(policy: &Value) -> Arc<str> {
    let mut status = policy.get("status").cloned().unwrap_or_default();
    if let Some(fields) = status.as_object_mut() {
        fields.remove("lastExecutionTime");
    }
    status.to_string().into()
}

/// Custom resources live in etcd, whose revisions are ordered integers.
pub(crate) fn resource_version(document: &Value) -> u64 {
    text(document, "/metadata/resourceVersion")
        .parse()
        .unwrap_or(0)
}

/// Names one spec of one object. No later write gives the same again, even with the same spec.
pub(crate) fn version_of(document: &Value) -> String {
    hex::encode(hash_of(
        document,
        &["/metadata/uid", "/metadata/generation", "/spec"],
    ))
}

/// Covers what compilation reads.
fn fingerprint(document: &Value) -> Fingerprint {
    hash_of(
        document,
        &[
            "/metadata/uid",
            "/metadata/labels",
            "/metadata/annotations",
            "/spec",
        ],
    )
}

fn hash_of(document: &Value, parts: &[&str]) -> Fingerprint {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(document.pointer(part).unwrap_or(&Value::Null).to_string());
    }
    hash.finalize().into()
}

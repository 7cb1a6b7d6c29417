//! Keeps the cluster's native policies in step with ours.

pub(crate) mod conditions;
mod image_lists;
mod inputs;
mod standby;
pub(crate) mod verifier;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tracing::{info, warn};

use self::conditions::ActivePaths;
use self::inputs::InputReader;
use self::standby::{Standby, WebhookHealth};
use crate::admission::backstop::duty::DutyGuard;
use crate::admission::backstop::plan::PhasePlan;
use crate::admission::backstop::{Backstop, Plan, SERVER_LAG};
use crate::admission::policies::{Policies, Snapshot};
use crate::admission::webhook::Webhook;
use crate::admission::webhook::canary::Reachability;
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned::{self, Owned, may_be_ours};
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Trigger, Work, triggers,
};
use crate::k8s::admission::{BINDINGS, MUTATIONS, POLICIES, matches_nothing, matching_nothing};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::support::clipped;
use crate::policy::Key;

const PATH: &str = "backstop";
const MAX_LOGGED: usize = 4096;
/// While time alone may decide who is to judge.
const RECHECK: Duration = Duration::from_millis(500);
/// For values that keep changing.
const MAX_INPUT_ROUNDS: usize = 4;
/// The value of one input can name another, and a plan that lacks one leaves its rule out.
const MAX_DISCOVERY_ROUNDS: usize = 64;

/// Each native object, by name, that is not as planned.
type Failures = Vec<(String, ApiError)>;
type Wanted<'a> = Box<dyn Iterator<Item = Value> + Send + 'a>;

/// Stopping it leaves the objects in force, as a restart must.
#[derive(Clone)]
pub(crate) struct NativePolicies {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    backstop: Arc<Backstop>,
    webhook: Option<Arc<Webhook>>,
    validating: Writer,
    /// For each of `MUTATIONS`.
    mutating: [Writer; 2],
    inputs: InputReader,
    standby: Option<(Standby, Arc<DutyGuard>)>,
    installed: Option<Weak<Snapshot>>,
    /// The policies for which we were not allowed to write MutatingAdmissionPolicies.
    refused_mutation: Option<Weak<Snapshot>>,
}

/// Admission policies of one kind, and their bindings.
#[derive(Clone)]
struct Writer {
    collection: Collection<'static>,
    policies: Owned,
    bindings: Owned,
}

impl Controller for NativePolicies {
    const NAME: &str = "native-policies";
    const JOB: &str = "keep the backstop in step";
    const MIN_INTERVAL: Duration = Duration::from_millis(50);

    fn triggers(&self) -> Vec<Trigger> {
        let mut all = vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.cluster.catalog.changes()),
            triggers::changes(self.inputs.changed.subscribe()),
            triggers::changes(self.backstop.duty.changes()),
            triggers::changes(self.backstop.images.kept.subscribe()),
            triggers::objects(&self.cluster.api, POLICIES, may_be_ours),
            triggers::objects(&self.cluster.api, BINDINGS, may_be_ours),
        ];
        all.extend((self.webhook.iter()).map(|it| triggers::changes(it.state.subscribe())));
        all
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        if self.standby.is_none() {
            self.policies.expect_path(PATH);
        }
        let backstop = Arc::clone(&self.backstop);
        let _installing = backstop.installing.lock().await;
        let (as_of, Some(snapshot)) = (Instant::now(), self.policies.current()) else {
            return Ok(None);
        };
        let mut plan = self.plan(&snapshot).await?;
        let compiled_before = self.compile_time();
        let mut failures = self.install_mutating(&plan).await;
        if plan.facts.mutation_version.is_some()
            && failures
                .iter()
                .any(|(_, it)| matches!(it.code(), Some(403 | 404)))
        {
            // Validation must not count on a mutation that the server will not make.
            let error = clipped(&listed(&failures), MAX_LOGGED);
            warn!(
                error,
                "cannot write a MutatingAdmissionPolicy, so the backstop does not mutate"
            );
            self.refused_mutation = Some(Arc::downgrade(&snapshot));
            plan = self.plan(&snapshot).await?;
            failures = self.install_mutating(&plan).await;
        }
        let (stands_by, may_change) = self.decide_standby().await?;
        let kept = (backstop.images.kept_for(&snapshot.set, &plan.image_lists)).await;
        let with_lists = |name: &str, policy: &Value, stored: Option<&Value>| {
            image_lists::filled(name, policy, stored, &plan, &kept)
        };
        let api = &self.cluster.api;
        let has_lists = plan.image_lists.values().map(String::as_str).collect();
        failures.extend(
            (self
                .validating
                .install(api, &plan.validating, stands_by, &has_lists, with_lists))
            .await,
        );
        let lists = backstop.images.states();
        // A rule does not deny until what is running has been verified.
        let waiting =
            (plan.image_lists.keys()).filter(|id| !kept.get(id).is_some_and(|it| it.list.denies));
        let is_catching_up = kept.values().any(|it| it.is_catching_up);
        let key_of = |name| {
            let mut phases = [&plan.validating, &plan.mutating].into_iter();
            phases.find_map(|it| Some(it.natives.get(name)?.key.clone()))
        };
        let failed: BTreeMap<Key, String> = (failures.iter())
            .filter_map(|(name, why)| Some((key_of(name)?, why.to_string())))
            .collect();
        if !stands_by {
            let keys = failed.keys().chain(waiting.map(|id| &id.key));
            backstop.duty.bound(keys.cloned().collect());
        }
        self.policies.metrics.backstop_denies(!stands_by);
        let paths = ActivePaths {
            webhook: self.health() == WebhookHealth::Live,
            natives: !stands_by,
            unconditional: backstop.duty.get().unconditional,
            lists,
        };
        (self.policies).set_conditions(
            PATH,
            conditions::backstop(&snapshot.set, &plan, &paths, &failed),
        );
        (self.policies).set_conditions(
            "direct",
            conditions::direct_writes(&snapshot.set, &plan, &paths, &failed),
        );
        let snapshot = Arc::downgrade(&snapshot);
        let is_judged = !stands_by && !is_catching_up || paths.webhook;
        if is_judged
            && (self.installed.replace(snapshot.clone())).is_none_or(|last| !last.ptr_eq(&snapshot))
        {
            let is_idle = stands_by && plan.mutating.natives.is_empty();
            let lag = match is_idle {
                true => Duration::ZERO,
                false => SERVER_LAG + (self.compile_time() - compiled_before),
            };
            self.policies.installed(PATH, as_of, lag);
        }
        if !failures.is_empty() {
            return Err(ReconcileError::Other(clipped(
                &listed(&failures),
                MAX_LOGGED,
            )));
        }
        // No watch tells of an edit of a mutating policy, nor of an input that we may only read.
        let needs_resync =
            !(plan.mutating.natives.is_empty() && plan.facts.inputs.found.is_empty());
        Ok(may_change
            .then_some(RECHECK)
            .or(self.inputs.has_failed.then_some(inputs::RETRY))
            .or(needs_resync.then_some(inputs::RESYNC)))
    }
}

fn listed(failures: &Failures) -> String {
    Vec::from_iter(failures.iter().map(|(name, why)| format!("{name}: {why}"))).join("; ")
}

impl NativePolicies {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        policies: Arc<Policies>,
        backstop: Arc<Backstop>,
        webhook: Option<Arc<Webhook>>,
    ) -> Self {
        policies.expect_path(PATH);
        let owned = |collection| Owned::new(cluster.api.clone(), collection, &backstop.namespace);
        let writer = |[collection, bindings]: [Collection<'static>; 2]| Writer {
            collection,
            policies: owned(collection),
            bindings: owned(bindings),
        };
        Self {
            validating: writer([POLICIES, BINDINGS]),
            mutating: MUTATIONS.map(writer),
            inputs: InputReader::default(),
            standby: None,
            installed: None,
            refused_mutation: None,
            cluster,
            policies,
            backstop,
            webhook,
        }
    }

    /// With what the rules look up, as it is now.
    async fn plan(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<Plan>, ReconcileError> {
        let (backstop, catalog) = (&self.backstop, self.cluster.catalog.get().await?);
        let is_refused =
            (self.refused_mutation.as_ref()).is_some_and(|it| it.ptr_eq(&Arc::downgrade(snapshot)));
        backstop.learn_cannot_mutate(is_refused).await;
        backstop.learn_kinds(&catalog.served).await;
        let mut rounds = 1..;
        loop {
            let plan = (backstop.plan(Arc::clone(snapshot)).await).ok_or_else(|| {
                ReconcileError::Other("the translation did not finish".to_owned())
            })?;
            let (wanted, known) = (plan.facts.inputs.wanted(), &plan.facts.inputs.found);
            let limit = match wanted.iter().all(|it| known.contains_key(it)) {
                true => MAX_INPUT_ROUNDS,
                false => MAX_DISCOVERY_ROUNDS,
            };
            let found = self
                .inputs
                .read(&self.cluster, &catalog, wanted, known)
                .await?;
            if found == *known || rounds.next() > Some(limit) {
                return Ok(plan);
            }
            backstop.learn_inputs(found).await;
        }
    }

    /// The server compiles a policy to accept it, and takes about as long again before it runs it.
    fn compile_time(&self) -> Duration {
        let writers = self.mutating.iter().chain([&self.validating]);
        writers.map(|it| it.policies.write_time).sum()
    }

    fn health(&self) -> WebhookHealth {
        let state = self.webhook.as_ref().map(|it| it.state.borrow().clone());
        match state
            .filter(|it| it.registration_error.is_none())
            .map(|it| it.reach)
        {
            Some(Reachability::Reachable) => WebhookHealth::Live,
            Some(Reachability::Unknown) => WebhookHealth::Unknown,
            _ => WebhookHealth::Failed,
        }
    }

    /// Also gives whether time alone may change the answer.
    async fn decide_standby(&mut self) -> Result<(bool, bool), ApiError> {
        let (mut standby, term) = match self.standby.take() {
            Some(known) => known,
            None => {
                let stored = self.validating.bindings.list().await?;
                (
                    Standby::new(stored.iter().all(matches_nothing)),
                    self.backstop.duty.term(),
                )
            }
        };
        let (before, may_change) = (
            standby.stands_by,
            standby.decide(self.health(), &self.backstop.duty),
        );
        let stands_by = standby.stands_by;
        match (before, stands_by, &self.webhook) {
            (false, true, _) => {
                info!("the webhook judges direct writes, and the native policies stand by")
            }
            (true, false, Some(_)) => {
                warn!("the native policies judge direct writes, until the webhook works")
            }
            _ => {}
        }
        self.standby = Some((standby, term));
        Ok((stands_by, may_change))
    }

    /// Returns once the server runs them, so that validation never sees an object that lacks them.
    async fn install_mutating(&mut self, plan: &Plan) -> Failures {
        let (api, version) = (&self.cluster.api, plan.facts.mutation_version);
        let Ok(catalog) = self.cluster.catalog.get().await else {
            return Vec::new();
        };
        let is_served = |it: &&mut Writer| {
            let Collection {
                group,
                version: own,
                resource,
                ..
            } = it.collection;
            version.is_none_or(|wanted| wanted == own)
                && catalog
                    .named(group, resource)
                    .is_some_and(|it| it.versions.iter().any(|v| v == own))
        };
        let Some(writer) = self.mutating.iter_mut().find(is_served) else {
            return Vec::new();
        };
        let writes = |it: &Writer| it.policies.writes + it.bindings.writes;
        let (before, compiled_before) = (writes(writer), writer.policies.write_time);
        let failures = writer
            .install(api, &plan.mutating, false, &BTreeSet::new(), |_, it, _| {
                it.clone()
            })
            .await;
        if writes(writer) != before && !plan.validating.natives.is_empty() {
            tokio::time::sleep(SERVER_LAG + (writer.policies.write_time - compiled_before)).await;
        }
        failures
    }
}

impl Writer {
    /// `complete` is given the name of each `incomplete` policy, its planned form, and the stored one.
    async fn install(
        &mut self,
        api: &Api,
        plan: &PhasePlan,
        stands_by: bool,
        incomplete: &BTreeSet<&str>,
        complete: impl Fn(&str, &Value, Option<&Value>) -> Value + Sync,
    ) -> Failures {
        let (policies, bindings) = match (
            self.policies.outlines(incomplete).await,
            self.bindings.outlines(&BTreeSet::new()).await,
        ) {
            (Ok(policies), Ok(bindings)) => (policies, bindings),
            (Err(error), _) | (_, Err(error)) => {
                let names =
                    (plan.natives.keys().cloned()).chain([self.collection.resource.to_owned()]);
                return names.map(|name| (name, error.clone())).collect();
            }
        };
        // One at a time, since all of them parsed would be most of our memory.
        let wanted: Wanted = Box::new(plan.natives.iter().map(|(name, it)| {
            if !incomplete.contains(name.as_str()) {
                return it.policy();
            }
            let stored = policies
                .iter()
                .find(|it| text(it, "/metadata/name") == name);
            complete(name, &it.policy(), stored)
        }));
        let mut failures = self.policies.sync(&policies, wanted).await;
        for (name, error) in &failures {
            // The version that a refused one was to replace may deny what is now allowed.
            if matches!(error.code(), Some(400 | 413 | 422))
                && let Err(error) = api.delete(&self.collection.item(name), None).await
            {
                warn!(name, %error, "cannot remove an outdated backstop policy");
            }
        }
        let bound = |mut binding: Value| {
            if stands_by {
                json_patch::merge(&mut binding, &json!({"spec": matching_nothing()}));
            }
            binding
        };
        let wanted = Vec::from_iter(plan.natives.values().map(|it| bound(it.binding.clone())));
        failures.extend(self.bindings.sync(&bindings, wanted).await);
        failures
    }
}

/// Removes what an earlier run with the backstop left.
#[derive(Clone)]
pub(crate) struct NativePolicyRemover {
    pub(crate) api: Api,
    pub(crate) namespace: String,
}

impl Controller for NativePolicyRemover {
    const NAME: &str = "native-policies";
    const JOB: &str =
        "remove the backstop, so its policies from an earlier run may still be enforced";
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        for collection in [[BINDINGS, POLICIES].as_slice(), MUTATIONS.as_flattened()].concat() {
            for object in owned::list(&self.api, collection, &self.namespace).await? {
                let (resource, name) = (collection.resource, text(&object, "/metadata/name"));
                self.api.delete(&collection.item(name), None).await?;
                warn!(resource, name, "removed, since the backstop is off");
            }
        }
        Ok(None)
    }
}

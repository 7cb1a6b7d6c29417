//! Keeps the webhook registered for what the policies match, and says on each policy if it works.
//!
//! Nothing is added while the canary fails, since every matching write would wait out a timeout.
//! What is already registered stays: then each policy's `failurePolicy` decides. For the same
//! reason, it moves to another address only once the canary has arrived there.

pub(crate) mod canary;
mod conditional;
mod configuration;
mod image_lists;
mod interest;
mod pause;
pub(crate) mod readers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::block_in_place;
use tracing::{debug, warn};

use self::conditional::{Calls, Planner};
use self::image_lists::ImageLists;
use crate::admission::backstop::duty::{Duty, DutyGuard};
use crate::admission::backstop::verified::{SEAL, seal};
use crate::admission::backstop::{Backstop, Plan};
use crate::admission::policies::{Policies, Snapshot, StatusCondition};
use crate::admission::report::{Recorder, Topic};
use crate::admission::webhook::canary::{Reachability, configuration_name, send};
use crate::admission::webhook::route::Seed;
use crate::admission::webhook::{REGISTRATION_LAG, Webhook, WebhookState};
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::Catalog;
use crate::cluster::config_maps::ConfigMapKey;
use crate::cluster::owned::{Owned, may_be_ours};
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::engine::Exclusions;
use crate::k8s::admission::{MUTATING, VALIDATING};
use crate::k8s::pointer::{items, text};
use crate::k8s::support::clipped;
use crate::policy::Phase;

const PATH: &str = "webhook";
const MAX_LOGGED: usize = 4096;
const RETRY: Duration = Duration::from_secs(1);
const RESYNC: Duration = Duration::from_secs(30);
/// Bounds the use of a secret that the server quoted when a single call failed.
const SECRET_LIFETIME: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Registrar {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    exclusions: Arc<Exclusions>,
    /// For its links.
    recorder: Arc<Recorder>,
    webhook: Arc<Webhook>,
    backstop: Option<Arc<Backstop>>,
    term: Option<Arc<DutyGuard>>,
    planned: Option<Planned>,
    image_lists: ImageLists,
    validating: Owned,
    mutating: Owned,
    /// With the time that it was made.
    seed: Option<(Seed, Instant)>,
    last_reach: Reachability,
    /// When we first registered the canary.
    canary_since: Option<Instant>,
    /// Whether the registration still has another address than ours.
    is_elsewhere: bool,
}

/// Translating the rules takes long, and most reconciliations would get the same answer.
#[derive(Clone)]
struct Planned {
    snapshot: Arc<Snapshot>,
    catalog: Arc<Catalog>,
    plan: Option<Arc<Plan>>,
    relieved_by: Option<Duty>,
    /// How often the server has refused the match conditions. First those of namespaced Policies are
    /// left out, and then all.
    refusals: u8,
    mutating: Calls,
    validating: Calls,
    /// The requests that fire a background rule by way of the webhook.
    triggers: Vec<interest::Interest>,
    /// The requests that a partial pause keeps a rule from.
    paused: Vec<interest::Interest>,
}

/// Where the leader tells the other replicas why it cannot register.
fn failure(webhook: &Webhook) -> ConfigMapKey<'_> {
    ConfigMapKey {
        namespace: &webhook.namespace,
        name: "kubegate-webhook",
        key: "registrationError",
    }
}

impl Controller for Registrar {
    const NAME: &str = "registration";
    const JOB: &str = "register the webhook";
    const MIN_INTERVAL: Duration = Duration::from_millis(50);
    const BACK_OFF: (Duration, Duration) = (RETRY, Duration::from_secs(2));

    fn triggers(&self) -> Vec<Trigger> {
        let mut all = vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.webhook.state.subscribe()),
            triggers::changes(self.webhook.serving.changes()),
            triggers::changes(self.cluster.catalog.changes()),
            triggers::objects(&self.cluster.api, VALIDATING, may_be_ours),
            triggers::objects(&self.cluster.api, MUTATING, may_be_ours),
        ];
        if let Some(backstop) = &self.backstop {
            all.push(triggers::changes(backstop.replanned.subscribe()));
            all.push(triggers::changes(backstop.duty.changes()));
            all.push(triggers::changes(backstop.images.kept.subscribe()));
        }
        all
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let (as_of, Some(snapshot)) = (Instant::now(), self.policies.current()) else {
            return Ok(None);
        };
        if self.seed.is_none() {
            self.policies.expect_path(PATH);
            self.term = self.backstop.as_ref().map(|it| it.duty.term());
        }
        let reach = self.webhook.state.borrow().reach.clone();
        let outcome = self.sync(&snapshot, &reach).await;
        let error = outcome.as_ref().err().map(ToString::to_string);
        (self.webhook).change(|state| state.registration_error.clone_from(&error));
        self.tell_policies(&snapshot);
        if reach != Reachability::Unknown {
            self.policies.installed(PATH, as_of, REGISTRATION_LAG);
        }
        let told = failure(&self.webhook).keep(&self.cluster.api, error.as_deref());
        // The heartbeat warns of the same causes.
        if let Err(error) = told.await {
            debug!(%error, "cannot tell the other replicas about the registration");
        }
        outcome?;
        // The native policies may be about to come into force.
        let awaits_natives = reach != Reachability::Reachable
            && self
                .backstop
                .as_ref()
                .is_some_and(|it| it.duty.get().natives_since.is_some())
            && self
                .planned
                .as_ref()
                .is_some_and(|it| it.relieved_by.is_none());
        let wait = if self.is_elsewhere || awaits_natives {
            RETRY
        } else {
            RESYNC
        };
        Ok(Some(self.image_lists.wait().unwrap_or(wait).min(wait)))
    }
}

impl Registrar {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        policies: Arc<Policies>,
        exclusions: Arc<Exclusions>,
        recorder: Arc<Recorder>,
        webhook: Arc<Webhook>,
        backstop: Option<Arc<Backstop>>,
    ) -> Self {
        policies.expect_path(PATH);
        let owned = |collection| Owned::new(cluster.api.clone(), collection, &webhook.namespace);
        Self {
            validating: owned(VALIDATING),
            mutating: owned(MUTATING),
            cluster,
            policies,
            exclusions,
            recorder,
            webhook,
            backstop,
            term: None,
            planned: None,
            image_lists: ImageLists::default(),
            seed: None,
            last_reach: Reachability::Unknown,
            canary_since: None,
            is_elsewhere: false,
        }
    }

    /// While calls failed, the server quoted the secrets to writers, and controllers put them in Events.
    fn current_seed(&mut self, reach: &Reachability) -> Seed {
        let has_recovered = *reach == Reachability::Reachable
            && matches!(
                self.last_reach,
                Reachability::Unreachable(_) | Reachability::Untested(_)
            );
        self.last_reach = reach.clone();
        (self.seed).take_if(|(_, made)| has_recovered || made.elapsed() > SECRET_LIFETIME);
        let (seed, _) = (self.seed).get_or_insert_with(|| (Seed::random(), Instant::now()));
        seed.clone()
    }

    /// The known reach may be that of the last leader's address, so the canary is sent anew.
    async fn is_own_address_proven(&self) -> bool {
        self.canary_since
            .is_some_and(|since| since.elapsed() >= RETRY)
            && send(&self.cluster.api, &self.webhook.namespace).await == Reachability::Reachable
    }

    async fn planned(
        &mut self,
        snapshot: &Arc<Snapshot>,
        is_reachable: bool,
    ) -> Result<Planned, ApiError> {
        let (catalog, mut plan, mut relieved_by) = (self.cluster.catalog.get().await?, None, None);
        if let Some(backstop) = &self.backstop {
            plan = backstop.plan(Arc::clone(snapshot)).await;
            relieved_by =
                (!is_reachable && backstop.duty.relieve_webhook()).then(|| backstop.duty.get());
        }
        let last = self.planned.take().filter(|last| {
            Arc::ptr_eq(&last.snapshot, snapshot)
                && last.plan.as_ref().map(Arc::as_ptr) == plan.as_ref().map(Arc::as_ptr)
        });
        let refusals = last.as_ref().map_or(0, |last| last.refusals);
        let is_same = |last: &Planned| {
            Arc::ptr_eq(&last.catalog, &catalog) && last.relieved_by == relieved_by
        };
        let planned = last.filter(is_same).unwrap_or_else(|| {
            let (snapshot, (mutating, validating)) = (Arc::clone(snapshot), Default::default());
            self.with_calls(Planned {
                snapshot,
                catalog,
                plan,
                relieved_by,
                refusals,
                mutating,
                validating,
                triggers: Vec::new(),
                paused: Vec::new(),
            })
        });
        Ok(self.planned.insert(planned).clone())
    }

    fn with_calls(&self, planned: Planned) -> Planned {
        let planner = Planner {
            set: &planned.snapshot.set,
            exclusions: &self.exclusions,
            catalog: &planned.catalog.served,
            plan: planned.plan.as_deref().filter(|_| planned.refusals < 2),
            includes_namespaced: planned.refusals == 0,
            relieved_by: planned.relieved_by.as_ref(),
            reports_passes: self.recorder.events.topics.contains(&Topic::Successes),
        };
        let [mutating, validating] =
            block_in_place(|| [Phase::Mutate, Phase::Validate].map(|it| planner.calls(it)));
        let Planner { set, catalog, .. } = planner;
        let triggers = (set.takes_requests())
            .then(|| interest::of(set, &self.exclusions, catalog, Phase::Background, |_| true));
        Planned {
            mutating,
            validating,
            triggers: triggers.into_iter().flatten().map(|(it, _)| it).collect(),
            paused: pause::interests(&planned.snapshot, &self.exclusions, catalog),
            ..planned
        }
    }

    async fn sync(
        &mut self,
        snapshot: &Arc<Snapshot>,
        reach: &Reachability,
    ) -> Result<(), ApiError> {
        let (seed, webhook) = (&self.current_seed(reach), Arc::clone(&self.webhook));
        let (mutating, validating) = (self.mutating.list().await?, self.validating.list().await?);
        let is_main = |object: &&Value| text(object, "/metadata/name") == webhook.name();
        let would_move = (mutating.iter().chain(&validating).filter(is_main))
            .flat_map(|stored| items(stored, "/webhooks"))
            .any(|hook| !webhook.is_called_by(hook));
        self.is_elsewhere = would_move
            && !(*reach == Reachability::Reachable && self.is_own_address_proven().await);
        let is_reachable = *reach == Reachability::Reachable && !self.is_elsewhere;
        if !is_reachable && !mutating.iter().chain(&validating).any(|it| is_main(&it)) {
            // Nothing needs translating yet, and the canary should not wait for that.
            let canary = vec![webhook.canary_configuration(seed)];
            let mut failures = self.validating.sync(&validating, canary).await;
            self.note_written(false, &failures);
            self.planned = None;
            return failures.pop().map_or(Ok(()), |(_, error)| Err(error));
        }
        let mut planned = self.planned(snapshot, is_reachable).await?;
        if let Some((backstop, plan)) = self.backstop.as_ref().zip(planned.plan.as_ref()) {
            let kept = (backstop.images.kept_for(&snapshot.set, &plan.image_lists)).await;
            self.image_lists.follow(&kept, &snapshot.set);
            self.image_lists.fill(&mut planned.validating);
        }
        let written_before = self.validating.write_time;
        let catalog = &planned.catalog.served;
        let mut failures = Vec::new();
        // Mutation first, or validation would for a moment deny what a mutation would have repaired.
        for (phase, owned, found, calls) in [
            (
                Phase::Mutate,
                &mut self.mutating,
                mutating,
                &planned.mutating,
            ),
            (
                Phase::Validate,
                &mut self.validating,
                validating,
                &planned.validating,
            ),
        ] {
            let registered = found.iter().find(is_main);
            let mut wanted = Vec::from_iter(
                (phase == Phase::Validate).then(|| webhook.canary_configuration(seed)),
            );
            if is_reachable || registered.is_some() {
                let mut calls = calls.clone();
                calls.retain(|i| {
                    is_reachable
                        || registered.is_some_and(|stored| configuration::covers(stored, i))
                });
                let is_served = |source: &(&str, &str)| {
                    (catalog.iter()).any(|served| (&*served.group, &*served.resource) == *source)
                };
                let sources = self.recorder.links.sources().filter(is_served);
                let sources = Vec::from_iter(sources.filter(|_| is_reachable));
                let mut main =
                    webhook.configuration(seed, phase, &calls, &self.exclusions, &sources);
                if is_reachable && phase == Phase::Validate && !planned.triggers.is_empty() {
                    let digest = crate::admission::triggers::digest(&snapshot.set);
                    webhook.add_triggers_hook(
                        &mut main,
                        (seed, digest),
                        &planned.triggers,
                        &self.exclusions,
                    );
                }
                if let Some(scope) = snapshot.pause.as_ref().map(|it| &it.scope) {
                    let warns = is_reachable && phase == Phase::Validate;
                    let warned = if warns { &*planned.paused } else { &[] };
                    webhook.note_pause(&mut main, (seed, scope), warned, &self.exclusions);
                }
                if let Some(stored) = registered.filter(|_| self.is_elsewhere) {
                    configuration::keep_address(&mut main, stored);
                }
                if is_reachable && phase == Phase::Validate && self.backstop.is_some() {
                    let sealed =
                        json!({"metadata": {"annotations": {SEAL: seal(snapshot, &main)}}});
                    json_patch::merge(&mut main, &sealed);
                }
                wanted.push(main);
            }
            failures.extend(owned.sync(&found, wanted).await);
        }
        (self.image_lists).written_in(self.validating.write_time - written_before);
        if let Some(backstop) = self.backstop.as_ref().filter(|_| is_reachable) {
            (backstop.duty).set_unconditional(
                &planned.validating.unconditional | &planned.mutating.unconditional,
            );
        }
        self.note_written(is_reachable, &failures);
        let refusal = failures
            .iter()
            .find(|(_, it)| matches!(it.code(), Some(400 | 413 | 422)));
        if let Some((_, error)) = refusal.filter(|_| planned.plan.is_some() && planned.refusals < 2)
        {
            let error = clipped(&error.to_string(), MAX_LOGGED);
            warn!(
                error,
                "the API server refuses the webhook's match conditions, so more writes will call it"
            );
            self.planned = Some(self.with_calls(Planned {
                refusals: planned.refusals + 1,
                ..planned
            }));
        }
        failures.pop().map_or(Ok(()), |(_, error)| Err(error))
    }

    fn note_written(&mut self, is_full: bool, failures: &[(String, ApiError)]) {
        let canary = configuration_name(&self.webhook.namespace);
        if failures.iter().all(|(name, _)| *name != canary) {
            self.canary_since.get_or_insert_with(Instant::now);
        }
        if let Some(backstop) = &self.backstop {
            backstop.duty.registered(is_full && failures.is_empty());
        }
    }

    fn tell_policies(&self, snapshot: &Snapshot) {
        let WebhookState {
            reach,
            registration_error,
        } = self.webhook.state.borrow().clone();
        let (holds, reason, message) =
            match (registration_error, reach.problem(self.webhook.port())) {
                (Some(error), _) => (
                    false,
                    "NotRegistered",
                    format!("kubegate cannot register the webhook: {error}"),
                ),
                (None, Some(_)) if reach == Reachability::Unknown => (
                    false,
                    "NotProven",
                    "the canary has not arrived yet".to_owned(),
                ),
                (None, Some(problem)) => (false, "Unreachable", problem),
                (None, None) => (
                    true,
                    "Reachable",
                    "the webhook judges writes that go around the proxy".to_owned(),
                ),
            };
        let condition = StatusCondition {
            kind: "WebhookReachable",
            holds,
            reason,
            message,
        };
        let affected = snapshot
            .set
            .policies()
            .iter()
            .filter(|policy| policy.admission());
        self.policies.set_conditions(
            PATH,
            affected
                .map(|policy| (policy.key().clone(), condition.clone()))
                .collect(),
        );
    }
}

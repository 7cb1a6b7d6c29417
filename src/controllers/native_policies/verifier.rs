//! Tells this replica's proxy which rules it may leave to the API server.
//!
//! It trusts only what it has read, and only until a watch shows a change or breaks.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::Instant;

use crate::admission::backstop::plan::Native;
use crate::admission::backstop::verified::{RuleSet, SEAL, TranslatedRules, VerifiedRules, seal};
use crate::admission::backstop::{Backstop, Plan, SERVER_LAG};
use crate::admission::policies::{Policies, Snapshot};
use crate::admission::webhook::Webhook;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::owned::{self, may_be_ours};
use crate::cluster::shared_watches::{Change, Subscription};
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::engine::native::coverage::RuleCover;
use crate::engine::native::match_conditions::reads_inputs;
use crate::k8s::admission::{BINDINGS, POLICIES, VALIDATING, without_defaults};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};
use crate::policy::{Action, FailurePolicy, Phase, Selected};

pub(crate) struct EnforcementVerifier {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    backstop: Arc<Backstop>,
    webhook: Option<Arc<Webhook>>,
    /// The resources whose watch is not running. It ticks at every change.
    unwatched: watch::Sender<BTreeSet<&'static str>>,
    _subscriptions: [Subscription; 3],
    /// The `exact_rules` of that snapshot. Finding them translates every rule.
    exact: (Weak<Snapshot>, RuleSet),
}

/// Each as its group and name.
type Resources = BTreeSet<(String, String)>;
/// Some rules, and the resources for which the server runs them.
type Enforced = (RuleSet, Resources);

impl EnforcementVerifier {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        policies: Arc<Policies>,
        backstop: Arc<Backstop>,
        webhook: Option<Arc<Webhook>>,
    ) -> Self {
        let watched = [VALIDATING, POLICIES, BINDINGS];
        let unwatched = watch::Sender::new(BTreeSet::from(watched.map(|it| it.resource)));
        let subscribe = |collection: Collection<'static>| {
            let (backstop, unwatched) = (Arc::clone(&backstop), unwatched.clone());
            cluster.api.subscribe(collection, move |change| {
                if matches!(change, Change::Object { name, .. } if !may_be_ours(name)) {
                    return;
                }
                unwatched.send_modify(|unwatched| {
                    backstop.verified.store(None);
                    match change {
                        Change::Following => drop(unwatched.remove(collection.resource)),
                        Change::Lost => drop(unwatched.insert(collection.resource)),
                        Change::Object { .. } => {}
                    }
                });
            })
        };
        Self {
            _subscriptions: watched.map(subscribe),
            exact: Default::default(),
            unwatched,
            cluster,
            policies,
            backstop,
            webhook,
        }
    }

    fn exact_where(&self, snapshot: &Snapshot, keep: impl Fn(&Selected) -> bool) -> RuleSet {
        let exact = snapshot.set.rules().filter(|it| self.exact.1.has(it.rule));
        exact.filter(keep).collect()
    }

    /// A webhook that fails open would let an enforcing rule slip.
    async fn by_webhook(
        &self,
        webhook: &Webhook,
        snapshot: &Snapshot,
    ) -> Result<Enforced, ApiError> {
        let found = self
            .cluster
            .api
            .find(&VALIDATING.item(&webhook.name()))
            .await?;
        let found: Value = found.unwrap_or_default();
        let sealed = found
            .pointer("/metadata/annotations")
            .and_then(|all| all.get(SEAL));
        let is_sealed = sealed.is_some_and(|it| *it == seal(snapshot, &found));
        let is_safe = |it: &Selected| {
            it.policy.failure_policy() == FailurePolicy::Fail || !it.policy.can_intervene(it.rule)
        };
        let rules = self.exact_where(snapshot, |it| is_sealed && is_safe(it));
        let hooks = items(&found, "/webhooks").iter();
        let judging = hooks.filter(|hook| text(hook, "/name").contains("validate-"));
        Ok((
            rules,
            resources_of(judging.flat_map(|hook| items(hook, "/rules"))),
        ))
    }

    /// A native policy reports nothing, so a rule that may only audit is not left to one.
    async fn by_natives(&self, plan: &Plan, snapshot: &Snapshot) -> Result<Enforced, ApiError> {
        let (api, namespace) = (&self.cluster.api, &self.backstop.namespace);
        let natives = &plan.validating.natives;
        // Gives the name of one that is as planned, and keeps no more of it than what it matches.
        let as_planned = |planned: fn(&Native) -> Value| {
            move |stored: Value| {
                let (name, native) = natives.get_key_value(text(&stored, "/metadata/name"))?;
                let spec = |object: &Value| object.get("spec").map(without_defaults);
                let matched = items(&stored, "/spec/matchConstraints/resourceRules");
                (spec(&stored) == spec(&planned(native))).then(|| (name, resources_of(matched)))
            }
        };
        let [policy, binding] = [Native::policy, |it: &Native| it.binding.clone()].map(as_planned);
        let policies = owned::list_reduced(api, POLICIES, namespace, policy).await?;
        let bindings = owned::list_reduced(api, BINDINGS, namespace, binding).await?;
        let bound = BTreeSet::from_iter(bindings.into_iter().flatten().map(|(name, _)| name));
        let (mut keys, mut matched) = (BTreeSet::new(), Resources::new());
        for (name, resources) in policies.into_iter().flatten() {
            if bound.contains(name) {
                keys.extend(natives.get(name).map(|it| &it.key));
                matched.extend(resources);
            }
        }
        let is_safe = |it: &Selected| {
            let Selected { policy, rule, .. } = it;
            policy.failure_policy() == FailurePolicy::Fail
                && policy.base_action(rule) == Action::Enforce
                && policy.actions().overrides.is_empty()
                && rule.actions.overrides.is_empty()
                && plan.cover(*it).is_some_and(RuleCover::is_complete)
                && keys.contains(policy.key())
        };
        Ok((self.exact_where(snapshot, is_safe), matched))
    }
}

/// Those of a webhook's `rules` or a policy's `resourceRules`.
fn resources_of<'r>(rules: impl IntoIterator<Item = &'r Value>) -> Resources {
    let mut resources = Resources::new();
    for rule in rules {
        let listed = |field| items(rule, field).iter().filter_map(Value::as_str);
        for group in listed("/apiGroups") {
            resources.extend(listed("/resources").map(|it| (group.to_owned(), it.to_owned())));
        }
    }
    resources
}

/// The validate rules that compile in no value of the cluster, which may be out of date. A list
/// of verified images is one, and lacks a digest that is new.
fn exact_rules(snapshot: &Snapshot) -> impl Iterator<Item = Selected<'_>> {
    (snapshot.set.rules()).filter(|it| {
        it.rule.phase == Phase::Validate
            && it.rule.body.image_verification().is_none()
            && !reads_inputs(*it)
    })
}

impl Controller for EnforcementVerifier {
    const NAME: &str = "server-enforcement";
    const JOB: &str = "read what the API server enforces, so the proxy judges every write itself";
    const MIN_INTERVAL: Duration = Duration::from_millis(500);

    fn triggers(&self) -> Vec<Trigger> {
        let mut all = vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.unwatched.subscribe()),
            triggers::changes(self.cluster.catalog.changes()),
        ];
        all.extend((self.webhook.iter()).map(|it| triggers::changes(it.state.subscribe())));
        all
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        self.backstop.verified.store(None);
        let changes = self.unwatched.subscribe();
        let Some(snapshot) = self.policies.current() else {
            return Ok(None);
        };
        self.backstop
            .learn_kinds(&self.cluster.catalog.get().await?.served)
            .await;
        let Some(plan) = self.backstop.plan(Arc::clone(&snapshot)).await else {
            return Ok(None);
        };
        self.backstop
            .translated
            .store(Some(Arc::new(TranslatedRules {
                rules: snapshot
                    .set
                    .rules()
                    .filter(|it| plan.is_translated(*it))
                    .collect(),
                snapshot: Arc::clone(&snapshot),
            })));
        let source = Arc::downgrade(&snapshot);
        if !self.exact.0.ptr_eq(&source) {
            self.exact = (source, block_in_place(|| exact_rules(&snapshot).collect()));
        }
        let (rules, resources) = match self.webhook.as_deref().filter(|it| it.is_live()) {
            Some(webhook) => self.by_webhook(webhook, &snapshot).await?,
            None => self.by_natives(&plan, &snapshot).await?,
        };
        let from = Instant::now() + SERVER_LAG;
        // While this is borrowed no change can be reported.
        let unwatched = changes.borrow();
        if unwatched.is_empty() && !unwatched.has_changed() {
            let verified = VerifiedRules {
                snapshot,
                from,
                rules,
                resources,
            };
            self.backstop.verified.store(Some(Arc::new(verified)));
        }
        Ok(None)
    }
}

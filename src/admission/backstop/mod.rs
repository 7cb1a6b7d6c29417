//! The backstop: native admission policies that the API server enforces by itself, for writers
//! that reach neither the proxy nor the webhook.

pub(crate) mod duty;
pub(crate) mod images;
pub(crate) mod plan;
#[cfg(test)]
mod tests;
pub(crate) mod verified;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use self::duty::SharedDuty;
use self::images::VerifiedImages;
pub(crate) use self::plan::{Plan, ServerFacts};
use self::verified::{TranslatedRules, VerifiedRules};
use crate::admission::policies::Snapshot;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::{self, ApiResource};
use crate::cluster::shared_watches::Change;
use crate::engine::Exclusions;
use crate::engine::native::Plurals;
use crate::engine::native::inputs::{Input, Inputs, Objects};
use crate::k8s::admission::{MUTATIONS, POLICIES};
use crate::k8s::attributes::Target;
use crate::k8s::support::locked;
use crate::policy::Phase;

/// The API server looks for changed admission policies once a second.
pub(crate) const SERVER_LAG: Duration = Duration::from_millis(1200);
const SETTLE_PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);

pub(crate) struct Backstop {
    pub(crate) namespace: String,
    exclusions: Arc<Exclusions>,
    memory: Mutex<Memory>,
    /// Held from reading the policies until their plan is installed.
    pub(crate) installing: tokio::sync::Mutex<()>,
    /// Ticks when the same policies would give another plan.
    pub(crate) replanned: watch::Sender<()>,
    pub(crate) duty: SharedDuty,
    pub(crate) images: VerifiedImages,
    pub(crate) translated: ArcSwapOption<TranslatedRules>,
    pub(crate) verified: ArcSwapOption<VerifiedRules>,
}

#[derive(Default)]
struct Memory {
    facts: ServerFacts,
    /// Whether the leader has found that it cannot write MutatingAdmissionPolicies.
    cannot_mutate: bool,
    /// The latest two, which `settle` compares.
    plans: VecDeque<(Weak<Snapshot>, Arc<Plan>)>,
}

impl Backstop {
    pub(crate) fn new(namespace: &str, exclusions: Arc<Exclusions>) -> Self {
        Self {
            namespace: namespace.to_owned(),
            exclusions,
            memory: Mutex::default(),
            installing: tokio::sync::Mutex::default(),
            replanned: watch::Sender::default(),
            duty: SharedDuty::default(),
            images: VerifiedImages::default(),
            translated: ArcSwapOption::empty(),
            verified: ArcSwapOption::empty(),
        }
    }

    /// Translating hundreds of policies is work for a thread of its own, and so is waiting for it.
    async fn remembering<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Memory) -> T + Send + 'static,
    ) -> Option<T> {
        let this = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&this, &mut locked(&this.memory)))
            .await
            .ok()
    }

    /// `change` returns whether it has changed anything.
    async fn learn(self: &Arc<Self>, change: impl FnOnce(&mut Memory) -> bool + Send + 'static) {
        let forget_plans = |this: &Self, memory: &mut Memory| {
            if change(memory) {
                memory.plans.clear();
                this.replanned.send_replace(());
            }
        };
        self.remembering(forget_plans).await;
    }

    /// Notes what the server calls the resource of each kind, and whether it mutates natively.
    pub(crate) async fn learn_kinds(self: &Arc<Self>, catalog: &[ApiResource]) {
        let mut plurals = Plurals::new();
        for served in catalog {
            (plurals.entry(served.kind.clone()).or_default()).insert(served.resource.clone());
        }
        let mut versions = MUTATIONS.iter().map(|[policies, _]| policies);
        let served = versions.find(|wanted| {
            (catalog.iter())
                .any(|it| it.resource == wanted.resource && it.version == wanted.version)
        });
        let (plurals, version) = (Some(plurals), served.map(|it| it.version));
        let targets = |it: &ApiResource| {
            Vec::from_iter(it.operations().into_iter().map(|each| it.target(each)))
        };
        let served: Arc<[Target]> = catalog.iter().flat_map(targets).collect();
        let change = move |Memory {
                               facts,
                               cannot_mutate,
                               ..
                           }: &mut Memory| {
            let version = version.filter(|_| !*cannot_mutate);
            let is_new = (&facts.served, facts.mutation_version) != (&served, version);
            (facts.plurals, facts.served, facts.mutation_version) = (plurals, served, version);
            is_new
        };
        self.learn(change).await;
    }

    /// Counts from the next `learn_kinds`.
    pub(crate) async fn learn_cannot_mutate(self: &Arc<Self>, cannot: bool) {
        self.remembering(move |_, memory| memory.cannot_mutate = cannot)
            .await;
    }

    pub(crate) async fn learn_inputs(self: &Arc<Self>, found: BTreeMap<Input, Objects>) {
        let change = |Memory { facts, .. }: &mut Memory| {
            let is_new = facts.inputs.found != found;
            facts.inputs = Arc::new(Inputs::new(found));
            is_new
        };
        self.learn(change).await;
    }

    pub(crate) async fn plan(self: &Arc<Self>, snapshot: Arc<Snapshot>) -> Option<Arc<Plan>> {
        let make = move |this: &Self, memory: &mut Memory| {
            let source = Arc::downgrade(&snapshot);
            if let Some((_, plan)) = memory.plans.iter().find(|(known, _)| known.ptr_eq(&source)) {
                return Arc::clone(plan);
            }
            let plan = Arc::new(Plan::new(
                &snapshot.set,
                &this.exclusions,
                &this.namespace,
                &memory.facts,
            ));
            memory.plans.push_front((source, Arc::clone(&plan)));
            memory.plans.truncate(2);
            plan
        };
        self.remembering(make).await
    }

    /// Waits until the API server has stopped enforcing what `before` had and `after` has not.
    /// False if that takes too long. A policy that is only added is not waited for.
    pub(crate) async fn settle(
        self: &Arc<Self>,
        api: &Api,
        before: Arc<Snapshot>,
        after: Arc<Snapshot>,
    ) -> bool {
        // Another replica may be the one that installs, and its plan must be ours.
        let Ok(served) = catalog::fetch(api).await else {
            return false;
        };
        self.learn_kinds(&served).await;
        let (Some(before), Some(after)) = (self.plan(before).await, self.plan(after).await) else {
            return false;
        };
        let mut mutating = MUTATIONS.iter().map(|[policies, _]| *policies);
        let mutating = mutating.find(|it| Some(it.version) == before.facts.mutation_version);
        let mut changed = Vec::new();
        for (phase, collection) in [(Phase::Validate, Some(POLICIES)), (Phase::Mutate, mutating)] {
            for (name, old) in &before.of_phase(phase).natives {
                let new = after.of_phase(phase).natives.get(name);
                let is_changed = new.is_none_or(|new| new.digest != old.digest);
                changed.extend(collection.filter(|_| is_changed).map(|it| (name, old, it)));
            }
        }
        if changed.is_empty() {
            return true;
        }
        // What is absent may be yet to come, from an installer that is still at work on `before`.
        // Ours can be waited for. Another replica's shows only in its writes.
        let written = Arc::new(Notify::new());
        let names = Vec::from_iter(changed.iter().map(|(name, ..)| (*name).clone()));
        let tell = Arc::clone(&written);
        let _subscription = api.subscribe(POLICIES, move |change| match change {
            Change::Object { name, .. } if !names.iter().any(|own| own == name) => {}
            Change::Object { .. } | Change::Following => tell.notify_one(),
            Change::Lost => {}
        });
        let replaced = async {
            drop(self.installing.lock().await);
            loop {
                for (name, old, collection) in &changed {
                    let is_stale = |live: Option<Value>| {
                        live.is_some_and(|live| {
                            plan::noted_digest(&live).is_some_and(|it| *it == old.digest)
                        })
                    };
                    let is_unseen = |error: ApiError| error.code() != Some(403);
                    while (api.find(&collection.item(name)).await).map_or_else(is_unseen, is_stale)
                    {
                        sleep(POLL).await;
                    }
                }
                if timeout(SERVER_LAG, written.notified()).await.is_err() {
                    break;
                }
            }
        };
        let outcome = timeout(SETTLE_PATIENCE + SERVER_LAG, replaced).await;
        outcome.is_ok()
    }
}

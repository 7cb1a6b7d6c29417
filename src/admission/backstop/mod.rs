//! The backstop: native admission policies that the API server enforces by itself, for writers
//! that reach neither the proxy nor the webhook.

pub(crate) mod plan;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

pub(crate) use self::plan::Plan;
use crate::admission::policies::Snapshot;
use crate::cluster::api::Api;
use crate::cluster::catalog::{self, Served};
use crate::cluster::shared_watches::Change;
use crate::engine::Exclusions;
use crate::engine::native::Plurals;
use crate::k8s::admission::POLICIES;
use crate::k8s::support::locked;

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
}

#[derive(Default)]
struct Memory {
    plurals: Option<Plurals>,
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

    /// Notes what the server calls the resource of each kind.
    pub(crate) async fn learn_plurals(self: &Arc<Self>, catalog: &[Served]) {
        let mut plurals = Plurals::new();
        for served in catalog {
            plurals
                .entry(served.kind.clone())
                .or_default()
                .insert(served.resource.clone());
        }
        let keep = move |_: &Self, memory: &mut Memory| {
            if memory.plurals.as_ref() != Some(&plurals) {
                *memory = Memory {
                    plurals: Some(plurals),
                    plans: VecDeque::new(),
                };
            }
        };
        self.remembering(keep).await;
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
                memory.plurals.as_ref(),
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
        self.learn_plurals(&served).await;
        let (Some(before), Some(after)) = (self.plan(before).await, self.plan(after).await) else {
            return false;
        };
        let is_changed = |(name, old): &(&String, &plan::Native)| {
            after
                .natives
                .get(*name)
                .is_none_or(|new| new.policy != old.policy)
        };
        let changed: Vec<_> = before.natives.iter().filter(is_changed).collect();
        if changed.is_empty() {
            return true;
        }
        // What is absent may be yet to come, from an installer that is still at work on `before`.
        // Ours can be waited for. Another replica's shows only in its writes.
        let written = Arc::new(Notify::new());
        let names = Vec::from_iter(changed.iter().map(|(name, _)| (*name).clone()));
        let tell = Arc::clone(&written);
        let _subscription = api.subscribe(POLICIES, move |change| match change {
            Change::Object { name, .. } if !names.iter().any(|own| own == name) => {}
            Change::Object { .. } | Change::Following => tell.notify_one(),
            Change::Lost => {}
        });
        let replaced = async {
            drop(self.installing.lock().await);
            loop {
                for (name, old) in &changed {
                    let is_stale = |live: Option<Value>| {
                        live.is_some_and(|live| digest(&live) == digest(&old.policy))
                    };
                    while api.find(&POLICIES.item(name)).await.map_or(true, is_stale) {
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

fn digest(object: &Value) -> Option<&Value> {
    object.pointer("/metadata/annotations")?.get(plan::DIGEST)
}

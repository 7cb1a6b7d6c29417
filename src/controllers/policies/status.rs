//! Keeps each policy's status true.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use serde_json::{Map, Value, json};

use crate::admission::policies::{
    Fingerprint, Policies, StatusCondition, StoredPolicy, resource_version, status_text,
};
use crate::cluster::api::{Api, ApiError};
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Trigger, Work, triggers,
};
use crate::k8s::collection::Collection;
use crate::k8s::patch::merge;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::locked;
use crate::policy::{Compiled, Key, Paused, Policy};

const SOON: Duration = Duration::from_millis(50);
/// The longest that we leave another controller's status standing, once it keeps undoing ours.
const MAX_HOLD_OFF: Duration = Duration::from_secs(60);
const MAX_MESSAGE_CHARS: usize = 8000;

/// What one write said, and what the server made of it after pruning and defaults.
#[derive(Clone)]
struct WrittenStatus {
    fingerprint: Fingerprint,
    conditions: Vec<StatusCondition>,
    resource_version: u64,
    status: Arc<str>,
    at: Instant,
    /// How long after `at` it is put back, if it is undone.
    hold_off: Duration,
}

#[derive(Clone)]
pub(crate) struct StatusWriter {
    api: Api,
    policies: Arc<Policies>,
    written: BTreeMap<Key, WrittenStatus>,
}

impl StatusWriter {
    pub(crate) fn new(api: Api, policies: Arc<Policies>) -> Self {
        let written = BTreeMap::new();
        Self {
            api,
            policies,
            written,
        }
    }
}

impl Controller for StatusWriter {
    const NAME: &str = "policy-status";
    const JOB: &str = "write a policy's status";
    const MIN_INTERVAL: Duration = SOON;

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.policies.changes())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let (cluster, files, given, rollout) = {
            let state = locked(&self.policies.state);
            let (cluster, files) = (state.cluster.clone(), state.files.clone());
            (
                cluster,
                files,
                state.conditions.clone(),
                state.rollout.clone(),
            )
        };
        self.written.retain(|key, _| cluster.contains_key(key));
        let pause = self.policies.current().and_then(|it| it.pause.clone());
        let is_starting = rollout.is_starting(Instant::now());
        let are_paths_silent = rollout.has_paths() && given.is_empty();
        let (mut is_deferred, mut failure) = (false, None);
        for (key, stored) in cluster {
            let Compiled::Policy(policy) = &stored.compiled else {
                continue;
            };
            let mut conditions = conditions(&stored.compiled, files.contains_key(&key));
            conditions.extend(given.values().filter_map(|path| path.get(&key)).cloned());
            let pause = pause
                .iter()
                .filter(|it| it.scope.of(&key) != Paused::Nowhere);
            conditions.extend(pause.map(|pause| StatusCondition {
                kind: "Paused",
                holds: true,
                reason: "EnforcementPaused",
                message: format!("enforcement is {pause}"),
            }));
            let same = (self.written.get(&key)).filter(|last| {
                (last.fingerprint, &last.conditions) == (stored.fingerprint, &conditions)
            });
            let is_current = same.is_some_and(|last| {
                stored.resource_version < last.resource_version || last.status == stored.status
            });
            if is_current {
                continue;
            }
            // A live Kyverno writes the status of our policies too.
            let holds_off = same.is_some_and(|last| last.at.elapsed() < last.hold_off);
            if holds_off || rollout.is_pending(stored.loaded, Instant::now()) {
                is_deferred = true;
                continue;
            }
            let old: Value = serde_json::from_str(&stored.status).unwrap_or_default();
            let new = status(policy, (&old, stored.generation), &conditions);
            // The last leader's conditions stand until the webhook and the backstop give this one
            // theirs. During a pause they give none, and there is no use in looking again.
            if (is_starting || are_paths_silent) && ready(&key, &old) == ready(&key, &new) {
                is_deferred |= !are_paths_silent;
                continue;
            }
            let hold_off = (same.filter(|last| last.at.elapsed() < MAX_HOLD_OFF * 2))
                .map_or(SOON, |last| (last.hold_off * 4).min(MAX_HOLD_OFF));
            let outcome = match old == new {
                true => Ok((stored.resource_version, Arc::clone(&stored.status))),
                false => (write(&self.api, &key, &stored, merge::between(&old, &new)).await)
                    .map(|reply| (resource_version(&reply), status_text(&reply))),
            };
            match outcome {
                Ok((resource_version, status)) => {
                    let last = WrittenStatus {
                        fingerprint: stored.fingerprint,
                        conditions,
                        resource_version,
                        status,
                        at: Instant::now(),
                        hold_off,
                    };
                    self.written.insert(key, last);
                }
                // The watch is about to bring the change that got there first.
                Err(error) if matches!(error.code(), Some(404 | 409)) => {}
                Err(error) => failure = Some(ReconcileError::Other(format!("{key}: {error}"))),
            }
        }
        failure.map_or(Ok(is_deferred.then_some(SOON)), Err)
    }
}

fn conditions(compiled: &Compiled, is_shadowed: bool) -> Vec<StatusCondition> {
    let joined = |lines: &[crate::policy::Diagnostic]| {
        lines
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join("; ")
    };
    let (holds, reason, message) = match compiled.problems() {
        _ if is_shadowed => (
            false,
            "Failed",
            crate::admission::policies::files::SHADOWED.to_owned(),
        ),
        [] => (true, "Succeeded", "Ready".to_owned()),
        problems => (false, "Failed", joined(problems)),
    };
    let mut conditions = vec![StatusCondition {
        kind: "Ready",
        holds,
        reason,
        message,
    }];
    if !compiled.warnings().is_empty() {
        let message = joined(compiled.warnings());
        conditions.push(StatusCondition {
            kind: "Warnings",
            holds: true,
            reason: "Found",
            message,
        });
    }
    conditions
}

fn conditions_in<'s>(key: &Key, status: &'s Value) -> &'s [Value] {
    match key.kind.is_cel() {
        true => items(status, "/conditionStatus/conditions"),
        false => items(status, "/conditions"),
    }
}

fn ready<'s>(key: &Key, status: &'s Value) -> Option<&'s Value> {
    (conditions_in(key, status).iter()).find(|condition| text(condition, "/type") == "Ready")
}

fn status(
    policy: &Policy,
    (old, generation): (&Value, i64),
    conditions: &[StatusCondition],
) -> Value {
    let is_cel = policy.key().kind.is_cel();
    let previous = conditions_in(policy.key(), old);
    let render = |condition: &StatusCondition| {
        let status = if condition.holds { "True" } else { "False" };
        let since = previous
            .iter()
            .find(|old| text(old, "/type") == condition.kind && text(old, "/status") == status)
            .map(|old| text(old, "/lastTransitionTime").to_owned());
        json!({
            "type": condition.kind,
            "status": status,
            "reason": condition.reason,
            "message": condition.message.chars().take(MAX_MESSAGE_CHARS).collect::<String>(),
            "observedGeneration": generation,
            "lastTransitionTime": since.unwrap_or_else(crate::k8s::support::now),
        })
    };
    let mut status = match policy.status() {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    let rendered: Value = conditions.iter().map(render).collect();
    if is_cel {
        let ready = rendered.get(0).unwrap_or(&Value::Null);
        let is_ready = text(ready, "/status") == "True";
        let message = if is_ready {
            ""
        } else {
            text(ready, "/message")
        };
        let summary = json!({"ready": is_ready, "message": message, "conditions": rendered});
        status.insert("conditionStatus".to_owned(), summary);
    } else {
        status.insert("conditions".to_owned(), rendered);
    }
    Value::Object(status)
}

async fn write(
    api: &Api,
    key: &Key,
    stored: &StoredPolicy,
    changes: Value,
) -> Result<Value, ApiError> {
    let version = stored.api_version.rsplit('/').next().unwrap_or_default();
    let collection = Collection::new(key.kind.group(), version, key.kind.plural())
        .within(key.namespace.as_deref().unwrap_or_default());
    let patch = json!({
        "metadata": {"resourceVersion": stored.resource_version.to_string()},
        "status": changes,
    });
    api.send(
        Method::PATCH,
        &format!("{}/status", collection.item(&key.name)),
        Some(&patch),
    )
    .await
}

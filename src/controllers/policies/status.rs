//! Keeps each policy's status true.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use serde_json::{Map, Value, json};
use tracing::warn;

use crate::admission::policies::{
    Condition, Fingerprint, Policies, Stored, resource_version, status_text,
};
use crate::cluster::api::{Api, ApiError};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::locked;
use crate::policy::{Compiled, Key, Policy};

/// Gathers a burst of changes.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(2);
/// The longest that we leave another controller's word standing, once it keeps undoing ours.
const MAX_TRUCE: Duration = Duration::from_secs(60);
const MAX_MESSAGE_CHARS: usize = 8000;

/// What one write said, and what the server made of it after pruning and defaults.
struct Written {
    fingerprint: Fingerprint,
    conditions: Vec<Condition>,
    resource_version: u64,
    status: Arc<str>,
    at: Instant,
    /// How long after `at` it is put back, if it is undone.
    truce: Duration,
}

pub(crate) async fn maintain(policies: Arc<Policies>, api: Api) {
    let mut changes = policies.changes();
    let mut written: BTreeMap<Key, Written> = BTreeMap::new();
    // The enforcement paths start beside this task, and first say that they are on.
    tokio::time::sleep(PAUSE).await;
    loop {
        changes.mark_unchanged();
        let pass = match policies.current() {
            Some(_) => write_all(&policies, &api, &mut written).await,
            None => Pass::Complete,
        };
        tokio::time::sleep(if pass == Pass::Failed { RETRY } else { PAUSE }).await;
        if pass == Pass::Complete && changes.changed().await.is_err() {
            return;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pass {
    Complete,
    Deferred,
    Failed,
}

async fn write_all(policies: &Policies, api: &Api, written: &mut BTreeMap<Key, Written>) -> Pass {
    let (cluster, files, given, rollout) = {
        let state = locked(&policies.state);
        (
            state.cluster.clone(),
            state.files.clone(),
            state.conditions.clone(),
            state.rollout.clone(),
        )
    };
    written.retain(|key, _| cluster.contains_key(key));
    let is_starting = rollout.is_starting(Instant::now());
    let is_unheard = rollout.has_paths() && given.is_empty();
    let mut pass = Pass::Complete;
    for (key, stored) in cluster {
        let Compiled::Policy(policy) = &stored.compiled else {
            continue;
        };
        let mut conditions = conditions(&stored.compiled, files.contains_key(&key));
        conditions.extend(
            given
                .values()
                .filter_map(|source| source.get(&key))
                .cloned(),
        );
        let said = (written.get(&key)).filter(|last| {
            (last.fingerprint, &last.conditions) == (stored.fingerprint, &conditions)
        });
        let is_current = said.is_some_and(|last| {
            stored.resource_version < last.resource_version || last.status == stored.status
        });
        if is_current {
            continue;
        }
        // A live Kyverno writes the status of our policies too.
        let is_in_truce = said.is_some_and(|last| last.at.elapsed() < last.truce);
        if is_in_truce || rollout.is_pending(stored.loaded, Instant::now()) {
            pass = pass.max(Pass::Deferred);
            continue;
        }
        let old: Value = serde_json::from_str(&stored.status).unwrap_or_default();
        let new = status(policy, (&old, stored.generation), &conditions);
        // What the last leader said of the paths stands until they have spoken to this one.
        // During a pause they do not, and there is no use in looking again.
        if (is_starting || is_unheard) && ready(&key, &old) == ready(&key, &new) {
            pass = pass.max(if is_unheard {
                Pass::Complete
            } else {
                Pass::Deferred
            });
            continue;
        }
        let truce = (said.filter(|last| last.at.elapsed() < MAX_TRUCE * 2))
            .map_or(PAUSE, |last| (last.truce * 4).min(MAX_TRUCE));
        let outcome = match old == new {
            true => Ok((stored.resource_version, Arc::clone(&stored.status))),
            false => write(
                api,
                &key,
                &stored,
                crate::k8s::patch::merge::between(&old, &new),
            )
            .await
            .map(|reply| (resource_version(&reply), status_text(&reply))),
        };
        match outcome {
            Ok((resource_version, status)) => {
                let last = Written {
                    fingerprint: stored.fingerprint,
                    conditions,
                    resource_version,
                    status,
                    at: Instant::now(),
                    truce,
                };
                written.insert(key, last);
            }
            // The watch is about to bring the change that got there first.
            Err(error) if matches!(error.code(), Some(404 | 409)) => {}
            Err(error) => {
                warn!(policy = %key, %error, "cannot write the policy's status");
                pass = Pass::Failed;
            }
        }
    }
    pass
}

fn conditions(compiled: &Compiled, is_shadowed: bool) -> Vec<Condition> {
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
    let mut conditions = vec![Condition {
        kind: "Ready",
        holds,
        reason,
        message,
    }];
    if !compiled.warnings().is_empty() {
        let message = joined(compiled.warnings());
        conditions.push(Condition {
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

fn status(policy: &Policy, (old, generation): (&Value, i64), conditions: &[Condition]) -> Value {
    let is_cel = policy.key().kind.is_cel();
    let previous = conditions_in(policy.key(), old);
    let render = |condition: &Condition| {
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

async fn write(api: &Api, key: &Key, stored: &Stored, changes: Value) -> Result<Value, ApiError> {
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

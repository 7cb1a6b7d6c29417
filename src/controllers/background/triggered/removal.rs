//! Deletes the downstreams of a rule that has been removed.

use serde_json::Value;

use super::super::hold::Job;
use super::super::writer::Cause;
use super::controller::{FeedKey, Session};
use super::feed::Purpose;
use super::firing::Context;
use super::index::{Entry, Index};
use super::progress::RuleProgress;
use super::rules::RuleId;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::discovery::DEFINITIONS;
use crate::controllers::runtime::{ReconcileError, Reconciled};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::is_terminating;
use crate::k8s::support::locked;
use crate::policy::PolicySet;
use crate::policy::{Key, PolicyKind};
use std::sync::Arc;
use std::time::Duration;

const REMOVALS_AT_ONCE: usize = 100;

/// `None` if the kind has no definition, or is losing it.
pub(super) async fn definition(api: &Api, kind: PolicyKind) -> Result<Option<Value>, ApiError> {
    let path = DEFINITIONS.item(&format!("{}.{}", kind.plural(), kind.group()));
    Ok(api.find(&path).await?.filter(|it| !is_terminating(it)))
}

/// Whether somebody deleted a policy that is no longer in force. It may also have been left to
/// another engine by its labels, or have gone with its definition when Kyverno was uninstalled.
pub(super) async fn was_deleted(
    api: &Api,
    policy: &Key,
    progress: &RuleProgress,
) -> Result<bool, ApiError> {
    if progress.policy_uid.is_empty() {
        return Ok(true);
    }
    let is_same = |it: &Value| text(it, "/metadata/uid") == progress.definition_uid;
    let Some(definition) = definition(api, policy.kind).await?.filter(is_same) else {
        return Ok(false);
    };
    let mut versions = items(&definition, "/spec/versions").iter();
    let served = versions.find(|it| it.get("served") == Some(&Value::Bool(true)));
    let version = served.map_or("", |it| text(it, "/name"));
    let collection = Collection::new(policy.kind.group(), version, policy.kind.plural());
    let path = collection
        .within(policy.namespace.as_deref().unwrap_or_default())
        .item(&policy.name);
    match api.get::<Value>(&path).await {
        Err(ApiError::Refused { code: 404, message }) if message.ends_with("\" not found") => {
            Ok(true)
        }
        found => found.map(|_| false),
    }
}

/// What goes with the rule.
pub(super) fn doomed<'a>(
    index: &'a Index,
    rule: &'a RuleId,
    progress: &'a RuleProgress,
) -> impl Iterator<Item = &'a Entry> {
    index.all().filter(move |entry| {
        let record = entry.origin.record().filter(|record| record.rule == *rule);
        record.is_some_and(|it| {
            if it.source.is_some() {
                progress.deletes_clones
            } else {
                progress.deletes_data
            }
        })
    })
}

impl Context<'_> {
    /// One that cannot be deleted stops no other. Returns the last error.
    pub(super) async fn remove(
        &self,
        rule: &RuleId,
        entries: &[Entry],
        index: &mut Index,
    ) -> Option<String> {
        let ((policy, name), mut last) = (rule.parts()?, None);
        for entry in entries {
            let cause = Cause {
                policy: Some(&policy),
                rule: name,
            };
            if let Err(error) = self.delete(cause, entry, index).await {
                last = Some(format!(
                    "{rule}: {}",
                    error.shown("delete", &entry.object, false)
                ));
            }
        }
        last
    }
}

/// Whether the rule is missing from `set` only because its policy has a fault.
pub(super) fn is_broken(set: &PolicySet, policy: &Key) -> Option<bool> {
    let found = set.policies().iter().find(|it| it.key() == policy)?;
    Some(found.has_problems())
}

impl Session {
    /// Deletes some of what a removed rule made, and forgets the rule once nothing is left.
    pub(super) async fn remove(&mut self, id: &RuleId) -> Reconciled {
        let (view, reconciler) = (Arc::clone(&self.view), Arc::clone(&self.reconciler));
        if let Some(progress) = self
            .progress
            .rules
            .get_mut(id)
            .filter(|_| !view.rules.contains_key(id))
        {
            let retired = locked(&self.policies.retired);
            let mut rules = retired
                .iter()
                .flat_map(|it| it.rules().iter().map(|rule| (it.key(), rule)));
            let last = rules.find(|(key, rule)| {
                rule.body.has_triggers() && RuleId::new(key, &rule.name) == *id
            });
            last.inspect(|(_, rule)| progress.follow(rule.body.generation()));
        }
        let gone = self
            .progress
            .rules
            .get(id)
            .filter(|_| !view.rules.contains_key(id));
        let (Some(progress), Some((policy, _))) = (gone, id.parts()) else {
            return Ok(None);
        };
        let is_broken = is_broken(&view.snapshot.set, &policy);
        if is_broken == Some(true) || reconciler.holds.is_held(Job::Triggered(&policy)) {
            return Ok(None);
        }
        if progress.deletes_data
            && (is_broken.is_some()
                || was_deleted(&reconciler.cluster.api, &policy, progress).await?)
        {
            let is_used = |key: &FeedKey| {
                key.0 == Purpose::Downstreams
                    && progress
                        .generates
                        .iter()
                        .any(|it| it.title() == key.1.title())
            };
            let mut feeds = self
                .feeds
                .iter()
                .filter(|(key, _)| is_used(key))
                .map(|it| it.1);
            if let Some(unfilled) = feeds.find(|it| it.resource_version == 0) {
                return match &unfilled.error {
                    Some(error) => Err(ReconcileError::Other(format!("{id}: {error}"))),
                    None => Ok(Some(Duration::from_millis(100))),
                };
            }
            let mut entries = Vec::from_iter(doomed(&self.index, id, progress));
            if !entries.is_empty() {
                // So that those which cannot be deleted do not fill every batch.
                fastrand::shuffle(&mut entries);
                let entries = Vec::from_iter(entries.into_iter().take(REMOVALS_AT_ONCE).cloned());
                let context = reconciler
                    .context(&view.snapshot.set, &view.rules, &view.catalog)
                    .await?;
                let error = context.remove(id, &entries, &mut self.index).await;
                return error.map_or(Ok(Some(Duration::ZERO)), |it| {
                    Err(ReconcileError::Other(it))
                });
            }
        }
        self.progress.rules.remove(id);
        self.unsaved.insert(id.clone());
        self.follow_downstreams();
        self.supervise_soon();
        Ok(None)
    }
}

//! Deletes the downstreams of a rule that has been removed.

use serde_json::Value;

use super::super::writer::Cause;
use super::downstream::is_terminating;
use super::index::{Entry, Index};
use super::progress::RuleProgress;
use super::reconciler::Context;
use super::rules::RuleId;
use crate::cluster::api::{Api, ApiError};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};
use crate::policy::{Key, PolicyKind};

const DEFINITIONS: Collection<'static> =
    Collection::new("apiextensions.k8s.io", "v1", "customresourcedefinitions");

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

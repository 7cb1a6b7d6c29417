//! Who wrote each namespaced policy, kept in ConfigMaps of our own namespace, where no tenant writes.
//!
//! An entry names one version of one object. The webhook makes it before the write is stored, so a
//! ConfigMap holds several for a time, and one for a write that failed matches nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::Rights;
use crate::admission::policies::version_of;
use crate::admission::webhook::handover::JUDGED;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::cluster::owned::MANAGED_BY;
use crate::k8s::attributes::UserInfo;
use crate::k8s::collection::escape;
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::Key;

/// Whoever changes this annotation becomes the policy's author, as if they had changed its spec.
pub(super) const ADOPTED: &str = "kubegate.io/adopted";
const PREFIX: &str = "kubegate-author-";
/// After the version, in the key of those who could have written it.
const POSSIBLE: &str = ".possible";
/// Longer than any write takes to be stored and loaded.
const GRACE_SECONDS: i64 = 120;

#[derive(Serialize, Deserialize)]
struct Entry {
    policy: String,
    users: Vec<Arc<UserInfo>>,
    /// In seconds since 1970.
    time: i64,
}

/// A controller that labels a tenant's policy must not lend it its rights.
pub(super) fn changes_author(document: &Value, old: &Value) -> bool {
    let adopted = format!("/metadata/annotations/{}", ADOPTED.replace('/', "~1"));
    (["/spec", &adopted].iter()).any(|part| document.pointer(part) != old.pointer(part))
}

pub(super) struct Record<'a> {
    pub(super) api: &'a Api,
    pub(super) home: &'a str,
    pub(super) key: &'a Key,
    pub(super) version: &'a str,
}

impl Record<'_> {
    fn title(&self) -> String {
        format!("{} {}", self.key.kind.kind(), self.key)
    }

    fn name(&self) -> String {
        format!("{PREFIX}{:.32}", hex::encode(Sha256::digest(self.title())))
    }

    /// The author, and those who could have been when the version was first seen.
    pub(super) async fn read(
        &self,
    ) -> Result<(Option<Arc<UserInfo>>, Option<Vec<Arc<UserInfo>>>), ApiError> {
        let path = CONFIG_MAPS.within(self.home).item(&self.name());
        let stored: Value = self.api.find(&path).await?.unwrap_or_default();
        let users = |suffix| {
            let entry = text(&stored, &format!("/data/{}{suffix}", self.version));
            Some(serde_json::from_str::<Entry>(entry).ok()?.users)
        };
        Ok((users("").and_then(|mut it| it.pop()), users(POSSIBLE)))
    }

    pub(super) async fn write_possible(&self, users: &[Arc<UserInfo>]) -> Result<(), ApiError> {
        self.write(POSSIBLE, users.to_vec()).await
    }

    async fn write(&self, suffix: &str, users: Vec<Arc<UserInfo>>) -> Result<(), ApiError> {
        let (policy, time) = (self.title(), jiff::Timestamp::now().as_second());
        let entry = json!(Entry {
            policy,
            users,
            time
        })
        .to_string();
        let (name, data) = (
            self.name(),
            json!({format!("{}{suffix}", self.version): entry}),
        );
        merge_data(self.api, self.home, &name, &data).await
    }
}

impl Rights {
    /// Notes that `writer` wrote `document`, which has its uid. Gives a warning if that fails.
    pub(crate) async fn record(
        &self,
        document: &Value,
        old: &Value,
        writer: &UserInfo,
    ) -> Option<String> {
        if text(document, "/metadata/namespace").is_empty() || !changes_author(document, old) {
            return None;
        }
        let (policy, version) = (self.compiled(document)?, &version_of(document));
        let mut writer = writer.clone();
        writer.extra.remove(JUDGED);
        let record = Record {
            api: &self.cluster.api,
            home: &self.namespace,
            key: policy.key(),
            version,
        };
        let error = record.write("", vec![Arc::new(writer)]).await.err()?;
        Some(format!(
            "kubegate cannot record that you wrote this policy: {error}"
        ))
    }

    /// Removes the entries of versions that are not stored.
    pub(crate) async fn prune_records(&self) -> Result<(), ApiError> {
        self.policies.loaded().await;
        let (api, collection) = (&self.cluster.api, CONFIG_MAPS.within(&self.namespace));
        let selector = format!("{MANAGED_BY}=kubegate");
        let path = format!("{}?labelSelector={}", collection.path(), escape(&selector));
        let keep = |it: Value| {
            text(&it, "/metadata/name")
                .starts_with(PREFIX)
                .then_some(it)
        };
        let records = api.list(path, keep).await?;
        let stored = BTreeSet::from_iter(
            locked(&self.policies.state)
                .cluster
                .values()
                .map(|it| it.version.clone()),
        );
        let latest = jiff::Timestamp::now().as_second() - GRACE_SECONDS;
        for record in records.iter().flatten() {
            let (outdated, is_all) = outdated(record, &stored, latest);
            let pin = json!({"resourceVersion": text(record, "/metadata/resourceVersion")});
            let path = collection.item(text(record, "/metadata/name"));
            if is_all {
                api.delete(&path, Some(&json!({"preconditions": pin})))
                    .await?;
            } else if !outdated.is_empty() {
                let patch = json!({"metadata": pin, "data": outdated});
                api.send::<Value>(Method::PATCH, &path, Some(&patch))
                    .await?;
            }
        }
        Ok(())
    }
}

/// As a merge patch of the data, and whether that leaves nothing.
fn outdated(record: &Value, stored: &BTreeSet<String>, latest: i64) -> (Map<String, Value>, bool) {
    let entries = record.get("data").and_then(Value::as_object);
    let is_outdated = |(key, entry): &(&String, &Value)| {
        let entry = serde_json::from_str::<Entry>(entry.as_str().unwrap_or_default());
        !stored.contains(key.trim_end_matches(POSSIBLE)) && !entry.is_ok_and(|it| it.time > latest)
    };
    let found = entries.into_iter().flatten().filter(is_outdated);
    let patch = Map::from_iter(found.map(|(key, _)| (key.clone(), Value::Null)));
    let is_all = patch.len() == entries.map_or(0, Map::len);
    (patch, is_all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_stays_while_its_version_is_stored_or_may_be_about_to_be() {
        let at = |time| json!({"policy": "", "users": [], "time": time}).to_string();
        let record = json!({"data": {"a": at(1), "a.possible": at(1), "b": at(1), "c": at(9)}});
        let (patch, is_all) = outdated(&record, &["a".to_owned()].into(), 5);
        assert_eq!((Value::from(patch), is_all), (json!({"b": null}), false));
        assert!(outdated(&record, &BTreeSet::new(), 10).1);
    }
}

//! How far each rule has got, kept in one ConfigMap so that the next leader can go on from there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::rules::{Resource, RuleId};
use crate::admission::policies::resource_version;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::k8s::managed_fields::{created_at, written_at};
use crate::k8s::reference::ObjectReference;
use crate::policy::Generation;

const NAME: &str = "kubegate-background-progress";
const STARTED: &str = "started";
/// A write is stored within this many seconds of the time that it carries.
const REQUEST_TIMEOUT: i64 = 60;

/// A point in the history of a resource.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Mark {
    /// In seconds since 1970.
    pub(super) time: i64,
    pub(super) resource_version: u64,
    /// Whether the version is the policy's own, which another etcd may have counted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_of_policy: bool,
}

impl Mark {
    /// Whether a write that a watch has shown came after this.
    pub(super) fn precedes_write(self, object: &Value) -> bool {
        resource_version(object) > self.resource_version || written_at(object) > self.time
    }

    /// Whether more than the status of a listed object has been written since.
    pub(super) fn precedes(self, object: &Value) -> bool {
        let earliest = match (self.is_of_policy, object.get("status")) {
            (true, _) => self.time,
            (false, Some(_)) => self.time - REQUEST_TIMEOUT,
            // Only its version shows that a field was removed.
            (false, None) => 0,
        };
        self.precedes_write(object) && written_at(object) >= earliest
    }

    pub(super) fn precedes_creation(self, object: &Value) -> bool {
        created_at(object) >= self.time
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct RuleProgress {
    /// Empty for a policy from a file.
    pub(super) policy_uid: String,
    /// Of the policy's CustomResourceDefinition. Losing that is not a deletion of the policy.
    pub(super) definition_uid: String,
    /// When the rule came into force.
    pub(super) since: Mark,
    /// For each resource, the point up to which the rule has seen every write.
    pub(super) seen: BTreeMap<String, Mark>,
    /// Triggers before that point, for which the rule failed.
    pub(super) failed: Vec<ObjectReference>,
    /// Where its downstreams are.
    pub(super) generates: BTreeSet<Resource>,
    /// What goes when the rule does.
    pub(super) deletes_data: bool,
    pub(super) deletes_clones: bool,
}

impl RuleProgress {
    pub(super) fn follow(&mut self, generation: Option<&Generation>) {
        let synchronized = generation.filter(|it| it.synchronize);
        self.deletes_data = synchronized.is_some_and(|it| it.orphans_downstream != Some(true));
        self.deletes_clones = synchronized.is_some_and(|it| it.orphans_downstream == Some(false));
    }

    /// Writes before `time` no longer count as missed.
    pub(super) fn skip_to(&mut self, time: i64) {
        for seen in self.seen.values_mut().filter(|it| it.time < time) {
            *seen = Mark {
                time,
                resource_version: 0,
                is_of_policy: true,
            };
        }
    }
}

#[derive(Default)]
pub(super) struct Progress {
    /// When background work first ran in this cluster. Earlier writes fire nothing.
    pub(super) started: i64,
    pub(super) rules: BTreeMap<RuleId, RuleProgress>,
    /// What the ConfigMap holds.
    stored: Map<String, Value>,
}

impl Progress {
    pub(super) async fn load(api: &Api, namespace: &str, now: i64) -> Result<Self, ApiError> {
        let found: Option<Value> = api.find(&CONFIG_MAPS.within(namespace).item(NAME)).await?;
        let data = found.and_then(|mut it| it.get_mut("data")?.as_object_mut().map(std::mem::take));
        Ok(Self::read(data.unwrap_or_default(), now))
    }

    /// An entry that cannot be read is that of a new rule, which deletes nothing.
    fn read(stored: Map<String, Value>, now: i64) -> Self {
        let started = stored.get(STARTED).and_then(|it| it.as_str()?.parse().ok());
        Self {
            started: started.unwrap_or(now),
            rules: stored.values().filter_map(parse).collect(),
            stored,
        }
    }

    /// Writes the entries of `changed` that differ. One that maps to true keeps its stored `seen`.
    pub(super) async fn save(
        &mut self,
        api: &Api,
        namespace: &str,
        changed: &BTreeMap<RuleId, bool>,
    ) -> Result<(), ApiError> {
        let entry = |(id, is_held_back): (&RuleId, &bool)| {
            let key = hex::encode(Sha256::digest(id.as_str()).get(..10).unwrap_or_default());
            let mut rule = self.rules.get(id).cloned();
            if let Some(rule) = rule.as_mut().filter(|_| *is_held_back) {
                let stored = self.stored.get(&key).and_then(parse);
                rule.seen = stored.map(|(_, it)| it.seen).unwrap_or_default();
            }
            (
                key,
                Value::from(rule.and_then(|rule| serde_json::to_string(&(id, rule)).ok())),
            )
        };
        let mut data = Map::from_iter(changed.iter().map(entry));
        data.retain(|key, text| self.stored.get(key).unwrap_or(&Value::Null) != text);
        if data.is_empty() && self.stored.contains_key(STARTED) {
            return Ok(());
        }
        data.insert(STARTED.to_owned(), self.started.to_string().into());
        merge_data(api, namespace, NAME, &data.clone().into()).await?;
        self.stored.extend(data);
        self.stored.retain(|_, text| !text.is_null());
        Ok(())
    }
}

fn parse(entry: &Value) -> Option<(RuleId, RuleProgress)> {
    serde_json::from_str(entry.as_str()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_write_is_not_a_missed_write() {
        let object = |version: u64, time: i64, status: bool| {
            let time = jiff::Timestamp::from_second(time).unwrap().to_string();
            let mut object = json!({"metadata": {"resourceVersion": version.to_string(), "creationTimestamp": time}});
            if status {
                object["status"] = json!({});
            }
            object
        };
        let seen = Mark {
            time: 1000,
            resource_version: 50,
            is_of_policy: false,
        };
        assert!(!seen.precedes(&object(50, 1000, true)));
        assert!(seen.precedes(&object(51, 999, true)));
        assert!(!seen.precedes(&object(51, 100, true)));
        assert!(seen.precedes(&object(51, 100, false)));
        // As after etcd is restored from a backup.
        assert!(seen.precedes(&object(7, 1001, true)));
        let policy = Mark {
            is_of_policy: true,
            ..seen
        };
        assert!(!policy.precedes(&object(51, 999, false)));
        assert!(policy.precedes(&object(51, 1000, false)));
        let mut rule = RuleProgress::default();
        rule.seen.insert(String::new(), seen);
        rule.skip_to(2000);
        assert!(!rule.seen[""].precedes(&object(60, 1999, false)));
        assert!(rule.seen[""].precedes(&object(60, 2000, false)));
    }

    /// Clusters hold this text, so it must always be read.
    #[test]
    fn the_stored_form_is_read() {
        let entry = r#"["Policy/a/p/r",{"policyUid":"u","definitionUid":"d","since":{"time":5,"resourceVersion":6,"isOfPolicy":true},"seen":{"pods":{"time":7,"resourceVersion":8}},"failed":[{"apiVersion":"v1","kind":"Pod","namespace":"a","name":"b","uid":"t"}],"generates":[{"group":"","version":"v1","resource":"secrets","kind":"Secret"}],"deletesData":true,"deletesClones":false}]"#;
        let data = json!({"started": "3", "k": entry, "broken": "{"});
        let progress = Progress::read(data.as_object().unwrap().clone(), 9);
        assert_eq!((progress.started, progress.rules.len()), (3, 1));
        assert_eq!(
            serde_json::to_string(&progress.rules.iter().next()).unwrap(),
            entry
        );
    }
}

//! Waits until a policy that was just written is in force here.

use std::time::Duration;

use serde_json::Value;
use tokio::time::timeout;

use super::{Policies, PolicyStore, resource_version};
use crate::cluster::api::Api;
use crate::k8s::collection::Collection;
use crate::k8s::support::locked;
use crate::policy::{Key, PolicyKind};

const WATCH_PATIENCE: Duration = Duration::from_millis(500);
const RELIST_PATIENCE: Duration = Duration::from_secs(10);

impl Policies {
    /// Whether the set caught up in time. Without a name the whole kind is read again.
    pub(crate) async fn settle(
        &self,
        api: &Api,
        kind: PolicyKind,
        collection: Collection<'_>,
        name: Option<&str>,
    ) -> bool {
        if let Some(name) = name
            && let Ok(live) = api.find::<Value>(&collection.item(name)).await
        {
            let key = Key {
                kind,
                namespace: kind.namespaced().then(|| collection.namespace.to_owned()),
                name: name.to_owned(),
            };
            let ours = live.as_ref().filter(|live| self.selector.takes(live));
            let wanted = ours.map(resource_version);
            let caught_up = |state: &PolicyStore| {
                let held = state
                    .cluster
                    .get(&key)
                    .map(|stored| stored.resource_version);
                if wanted.is_some() {
                    held >= wanted
                } else {
                    held.is_none()
                }
            };
            if timeout(WATCH_PATIENCE, self.until(caught_up)).await.is_ok() {
                return true;
            }
        }
        let mut ticket = 0;
        if let Some(requests) = self.relists.get(&kind) {
            requests.send_modify(|latest| {
                *latest += 1;
                ticket = *latest;
            });
        }
        let relisted = |state: &PolicyStore| state.listed.get(&kind) >= Some(&ticket);
        timeout(RELIST_PATIENCE, self.until(relisted)).await.is_ok()
    }

    async fn until(&self, holds: impl Fn(&PolicyStore) -> bool) {
        let mut changes = self.changes();
        while !holds(&locked(&self.state)) && changes.changed().await.is_ok() {}
    }
}

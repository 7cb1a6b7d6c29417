//! Says in a policy's status when requests that its rules need go unseen, or were dropped.
//!
//! Only the leader writes a status, so the replicas pass their losses on in a ConfigMap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::admission::pause::PauseSwitch;
use crate::admission::policies::{Policies, StatusCondition};
use crate::admission::triggers::Triggers;
use crate::admission::webhook::Webhook;
use crate::admission::webhook::canary::Reachability;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::policy::Key;

const NAME: &str = "kubegate-dropped-requests";
const SHOWN_FOR: SignedDuration = SignedDuration::from_hours(24);
const POLL: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct RequestStatus {
    pub(crate) api: Api,
    pub(crate) namespace: String,
    pub(crate) policies: Arc<Policies>,
    pub(crate) pause: Arc<PauseSwitch>,
    pub(crate) triggers: Arc<Triggers>,
    pub(crate) webhook: Option<Arc<Webhook>>,
}

fn entry(key: &Key) -> String {
    format!(
        "{:.32}",
        hex::encode(Sha256::digest(format!("{} {key}", key.kind.kind())))
    )
}

impl RequestStatus {
    /// Adds this replica's losses, and gives everybody's recent ones.
    async fn exchange(&self) -> Result<Map<String, Value>, ApiError> {
        let path = CONFIG_MAPS.within(&self.namespace).item(NAME);
        let stored: Value = self.api.find(&path).await?.unwrap_or_default();
        let mut all = stored
            .get("data")
            .cloned()
            .unwrap_or_else(|| Map::new().into());
        let is_old = |time: &Value| {
            let time = time.as_str().and_then(|it| it.parse().ok());
            time.is_none_or(|time| Timestamp::now().duration_since(time) > SHOWN_FOR)
        };
        let old = all
            .as_object()
            .into_iter()
            .flatten()
            .filter(|it| is_old(it.1));
        let mut patch = Map::from_iter(old.map(|(key, _)| (key.clone(), Value::Null)));
        let own = self.triggers.dropped.borrow().clone();
        patch.extend((own.iter()).map(|(key, time)| (entry(key), format!("{time:.0}").into())));
        if !patch.is_empty() {
            let patch = Value::from(patch);
            merge_data(&self.api, &self.namespace, NAME, &patch).await?;
            json_patch::merge(&mut all, &patch);
            self.triggers.dropped.send_if_modified(|dropped| {
                dropped.retain(|key, time| own.get(key) != Some(time));
                false
            });
        }
        Ok(all.as_object().cloned().unwrap_or_default())
    }

    fn fault(&self, dropped: Option<&str>) -> Option<StatusCondition> {
        let is_unseen = self.webhook.as_deref().is_none_or(|webhook| {
            !webhook.is_live() && webhook.state.borrow().reach != Reachability::Unknown
        });
        let lost = dropped.map(|time| format!("a request that may have fired a rule was dropped at {time}; kubegate's log says which, and why"));
        let unseen = is_unseen.then(|| {
            "a rule needs the request itself, and no webhook works: only writes through the proxy fire it".to_owned()
        });
        let message = Vec::from_iter(lost.into_iter().chain(unseen)).join(". Also, ");
        (!message.is_empty()).then_some(StatusCondition {
            kind: "RequestsSeen",
            holds: false,
            reason: if dropped.is_some() {
                "Dropped"
            } else {
                "ProxyOnly"
            },
            message,
        })
    }
}

impl Controller for RequestStatus {
    const NAME: &str = "request-status";
    const JOB: &str = "tell of dropped requests";
    const MIN_INTERVAL: Duration = Duration::from_millis(500);

    fn triggers(&self) -> Vec<Trigger> {
        let mut all = vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.triggers.dropped.subscribe()),
            triggers::changes(self.pause.changes()),
        ];
        all.extend((self.webhook.iter()).map(|it| triggers::changes(it.state.subscribe())));
        all
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Some(snapshot) = self
            .policies
            .current()
            .filter(|_| self.pause.current().is_none())
        else {
            return Ok(None);
        };
        let has_rules = snapshot.set.takes_requests();
        let dropped = match has_rules {
            true => self.exchange().await?,
            false => Map::new(),
        };
        let mut conditions = BTreeMap::new();
        for it in snapshot
            .set
            .background_rules()
            .filter(|it| it.rule.takes_requests())
        {
            let key = it.policy.key();
            let fault = self.fault(dropped.get(&entry(key)).and_then(Value::as_str));
            conditions.extend(fault.map(|fault| (key.clone(), fault)));
        }
        self.policies.set_faults(Self::NAME, conditions);
        Ok(has_rules.then_some(POLL))
    }
}

//! Each running kubegate says what it is, under a key of its own in one ConfigMap.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::warn;

use crate::cluster::api::{Api, ApiError};
use crate::cluster::notes::{CONFIG_MAPS, merge_data};
use crate::engine::UserInfo;
use crate::gate::Gate;
use crate::tls::Certificates;

const NAME: &str = "kubegate-instances";
const INTERVAL: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_secs(2);
const WHILE_STARTING: Duration = Duration::from_millis(250);
/// Leaves room for clocks that differ.
const SILENT_AFTER_SECONDS: i64 = 45;
pub(crate) const OWN_REVIEW: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

/// Other releases read this, so a field may be added but never changed.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Instance {
    pub(crate) version: String,
    pub(crate) host: String,
    pub(crate) listen: String,
    /// Whether it accepts client certificates.
    pub(crate) impersonates: bool,
    pub(crate) webhook_port: Option<u16>,
    pub(crate) has_backstop: bool,
    pub(crate) observes: bool,
    /// The end of the pause that it follows, in Unix seconds.
    pub(crate) paused_until: Option<i64>,
    pub(crate) reports: bool,
    pub(crate) scans: bool,
    pub(crate) generates_certificate: bool,
    /// When each certificate expires, in Unix seconds.
    pub(crate) certificates: BTreeMap<String, i64>,
    pub(crate) user: UserInfo,
    pub(crate) is_ready: bool,
    pub(crate) has_broken_files: bool,
    pub(crate) policy_selector: String,
    /// The rules that hold its first start back.
    pub(crate) held_by: Vec<String>,
    /// Whether it leads with no election.
    pub(crate) is_alone: bool,
    /// Why it does not take the Lease even when that is free.
    pub(crate) cannot_lead: Option<String>,
    pub(crate) seen: i64,
}

impl Instance {
    pub(crate) fn silent_for(&self) -> i64 {
        jiff::Timestamp::now().as_second().saturating_sub(self.seen)
    }

    pub(super) fn is_running(&self) -> bool {
        self.silent_for() < SILENT_AFTER_SECONDS
    }

    pub(crate) fn is_enforcer(&self) -> bool {
        self.is_running() && !self.observes
    }

    pub(super) fn is_scanning(&self) -> bool {
        self.is_ready && self.scans
    }

    /// Tells it from the other replicas, and survives its restart.
    pub(crate) fn key(&self) -> String {
        format!("{}_{}", self.host, self.listen)
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
    }
}

pub(crate) async fn read(
    api: &Api,
    namespace: &str,
) -> Result<BTreeMap<String, Instance>, ApiError> {
    let stored: Value = api
        .find(&CONFIG_MAPS.within(namespace).item(NAME))
        .await?
        .unwrap_or_default();
    let entries = stored
        .get("data")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let parse = |text: &Value| serde_json::from_str(text.as_str()?).ok();
    Ok(entries
        .map(|(key, text)| (key.clone(), parse(text).unwrap_or_default()))
        .collect())
}

/// Returns once an enforcing kubegate is known to be running, or known not to be.
pub(crate) async fn await_enforcer(api: &Api, namespace: &str, is_running: bool) {
    let is_so = |all: BTreeMap<_, Instance>| all.values().any(Instance::is_enforcer) == is_running;
    while !read(api, namespace).await.is_ok_and(is_so) {
        tokio::time::sleep(LOOK).await;
    }
}

pub(crate) async fn beat(
    gate: &Gate,
    namespace: &str,
    certificates: &Certificates,
    mut instance: Instance,
    mut cannot_lead: watch::Receiver<Option<String>>,
) {
    let mut has_warned = false;
    let mut pauses = gate.pause.changes();
    loop {
        instance.paused_until =
            (pauses.borrow_and_update().as_ref()).map(|it| it.until.as_second());
        instance.cannot_lead = cannot_lead.borrow_and_update().clone();
        instance.is_ready = gate.policies.current().is_some();
        instance.certificates = certificates.expiries();
        instance.has_broken_files = gate.policies.has_broken_files();
        instance.held_by = gate.policies.reasons_for_hold();
        let outcome = write(&gate.cluster.api, namespace, &mut instance).await;
        if let Err(error) = &outcome
            && !has_warned
        {
            warn!(%error, "cannot report to the namespace {namespace}, so `kubegate doctor` will not find us");
        }
        has_warned = outcome.is_err();
        let becomes_ready = async {
            while instance.is_ready
                || gate.policies.current().is_none()
                    && gate.policies.reasons_for_hold() == instance.held_by
            {
                tokio::time::sleep(if instance.is_ready {
                    INTERVAL
                } else {
                    WHILE_STARTING
                })
                .await;
            }
        };
        tokio::select! {
            _ = tokio::time::timeout(INTERVAL, becomes_ready) => {}
            Ok(()) = pauses.changed() => {}
            Ok(()) = cannot_lead.changed() => {}
        }
    }
}

async fn write(api: &Api, namespace: &str, instance: &mut Instance) -> Result<(), ApiError> {
    let others = read(api, namespace).await?;
    let mut review = api.post(OWN_REVIEW, &json!({})).await?;
    let user = review
        .pointer_mut("/status/userInfo")
        .map(Value::take)
        .unwrap_or_default();
    instance.user = serde_json::from_value(user).unwrap_or_default();
    instance.seen = jiff::Timestamp::now().as_second();
    let silent = others.into_iter().filter(|(_, other)| !other.is_running());
    let mut data: BTreeMap<String, Option<String>> = silent.map(|(key, _)| (key, None)).collect();
    data.insert(instance.key(), Some(json!(instance).to_string()));
    merge_data(api, namespace, NAME, &json!(data)).await
}

pub(crate) async fn leave(api: &Api, namespace: &str, instance: &Instance) {
    let patch = json!({"data": {instance.key(): null}});
    let path = CONFIG_MAPS.within(namespace).item(NAME);
    // At worst the entry falls silent by itself.
    let _ = tokio::time::timeout(
        Duration::from_secs(1),
        api.send::<Value>(Method::PATCH, &path, Some(&patch)),
    )
    .await;
}

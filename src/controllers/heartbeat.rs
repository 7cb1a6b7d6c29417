//! Keeps this process's entry among the instances fresh.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::warn;

use crate::admission::pause::Switch;
use crate::admission::policies::Policies;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::{Instance, NAME, OWN_REVIEW, read};
use crate::cluster::notes::{CONFIG_MAPS, merge_data};
use crate::k8s::support::LastFailure;
use crate::net::tls::Certificates;

const INTERVAL: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_secs(2);
const WHILE_STARTING: Duration = Duration::from_millis(250);

/// Returns once an enforcing kubegate is known to be running, or known not to be.
pub(crate) async fn await_enforcer(api: &Api, namespace: &str, is_running: bool) {
    let is_so = |all: BTreeMap<_, Instance>| all.values().any(Instance::is_enforcer) == is_running;
    while !read(api, namespace).await.is_ok_and(is_so) {
        tokio::time::sleep(LOOK).await;
    }
}

pub(crate) async fn beat(
    api: &Api,
    policies: &Policies,
    pause: &Switch,
    namespace: &str,
    certificates: &Certificates,
    mut instance: Instance,
    mut cannot_lead: watch::Receiver<Option<String>>,
) {
    let mut failure = LastFailure::default();
    let mut pauses = pause.changes();
    loop {
        instance.paused_until =
            (pauses.borrow_and_update().as_ref()).map(|it| it.until.as_second());
        instance.cannot_lead = cannot_lead.borrow_and_update().clone();
        instance.is_ready = policies.current().is_some();
        instance.certificates = certificates.expiries();
        instance.has_broken_files = policies.has_broken_files();
        instance.held_by = policies.reasons_for_hold();
        let outcome = write(api, namespace, &mut instance).await;
        if let Some(error) = failure.new_in(&outcome) {
            warn!(%error, "cannot report to the namespace {namespace}, so `kubegate doctor` will not find us");
        }
        let becomes_ready = async {
            while instance.is_ready
                || policies.current().is_none() && policies.reasons_for_hold() == instance.held_by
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

//! The checks of the server and of the running replicas.

use serde_json::Value;

use super::{Findings, Health, patiently};
use crate::cluster::api::Api;
use crate::cluster::heartbeat::{self, Instance};
use crate::cluster::version;
use crate::k8s::pointer::text;

const DAY: i64 = 86_400;
const RENEW_WITHIN_DAYS: i64 = 14;

/// Whether the other checks can go on.
pub(super) async fn server(api: &Api, findings: &mut Findings) -> bool {
    let (health, message) = match api.get::<Value>("/version").await {
        Ok(reply) => {
            let found = text(&reply, "/gitVersion");
            match version::check(found) {
                Ok(()) => (Health::Ok, format!("Kubernetes {found}")),
                Err(error) => (Health::Broken, error.to_string()),
            }
        }
        Err(error) if matches!(error.code(), Some(401 | 403)) => {
            (Health::Unknown, format!("cannot see its version: {error}"))
        }
        Err(error) => (Health::Broken, error.to_string()),
    };
    findings.add("server", health, message);
    health == Health::Ok
}

/// The instances that are running, if they can be seen.
pub(super) async fn instances(
    api: &Api,
    namespace: &str,
    findings: &mut Findings,
) -> Option<Vec<Instance>> {
    let look = async || heartbeat::read(api, namespace).await;
    let is_up = |instance: &Instance| instance.is_running() && instance.is_ready;
    let found = match patiently(look, |found| {
        found.as_ref().map_or(true, |all| all.values().any(is_up))
    })
    .await
    {
        Ok(found) => found,
        Err(error) => {
            findings.cannot_see(
                "proxy",
                "the replicas, their certificates or their rights",
                &error,
            );
            return None;
        }
    };
    let running: Vec<Instance> = found.into_values().filter(Instance::is_running).collect();
    if running.is_empty() {
        let message = format!(
            "no running kubegate reports to the namespace {namespace}: start `kubegate serve`, create that \
             namespace, or name the right one with --namespace"
        );
        findings.add("proxy", Health::Broken, message);
    }
    for instance in &running {
        let who = format!("kubegate {} on {}", instance.version, instance.host);
        if instance.is_ready {
            let seen = instance.silent_for().max(0);
            findings.add(
                "proxy",
                Health::Ok,
                format!("{who} listens on {} (heard {seen} s ago)", instance.listen),
            );
        } else if instance.held_by.is_empty() {
            findings.add(
                "proxy",
                Health::Broken,
                format!("{who} has not loaded its policies; its log says why"),
            );
        }
        if instance.observes {
            let message = format!("{who} only observes: it denies and changes nothing");
            findings.add("proxy", Health::Warning, message);
        }
        if instance.has_broken_files {
            findings.add(
                "policies",
                Health::Broken,
                format!("{who} cannot reload --policies; its log says why"),
            );
        }
    }
    Some(running)
}

pub(super) fn certificates(instances: &[Instance], findings: &mut Findings) {
    let all: std::collections::BTreeSet<(&String, &i64)> =
        instances.iter().flat_map(|i| &i.certificates).collect();
    for (flag, expires) in all {
        let left = expires.saturating_sub(jiff::Timestamp::now().as_second());
        let date = jiff::Timestamp::from_second(*expires).unwrap_or_default();
        let (health, message) = match left {
            ..0 => (Health::Broken, format!("{flag} expired at {date}")),
            _ if left < RENEW_WITHIN_DAYS * DAY => {
                (Health::Warning, format!("{flag} expires soon, at {date}"))
            }
            _ => (
                Health::Ok,
                format!("{flag} is valid for {} more days", left / DAY),
            ),
        };
        findings.add("certificates", health, message);
    }
}

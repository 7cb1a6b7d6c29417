//! Checks of what the running replicas report about themselves.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{CheckResults, Health, poll_until};
use crate::cluster::api::Api;
use crate::cluster::heartbeat::{self, Instance};

const DAY: i64 = 86_400;
const RENEW_WITHIN: i64 = 14 * DAY;

/// The running replicas, or `None` if their reports cannot be read.
pub(super) async fn read(
    api: &Api,
    namespace: &str,
    results: &mut CheckResults,
) -> Option<Vec<Instance>> {
    let is_up = |replica: &Instance| replica.is_running() && replica.is_ready;
    let has_one_up = |all: &BTreeMap<_, _>| all.values().any(is_up);
    let what = "the replicas, their certificates or their rights";
    let found = poll_until(async || heartbeat::read(api, namespace).await, has_one_up).await;
    let found = found.inspect_err(|error| results.cannot_see("proxy", what, error));
    let running = Vec::from_iter(found.ok()?.into_values().filter(Instance::is_running));
    if running.is_empty() {
        let message = format!(
            "no running kubegate reports to the namespace {namespace}: start `kubegate serve`, create that \
             namespace, or name the right one with --namespace"
        );
        results.add("proxy", Health::Broken, message);
    }
    for replica in &running {
        let who = format!("kubegate {} on {}", replica.version, replica.host);
        if replica.is_ready {
            let seen = replica.silent_for().max(0);
            let message = format!("{who} listens on {} (heard {seen} s ago)", replica.listen);
            results.add("proxy", Health::Ok, message);
        } else if replica.held_by.is_empty() {
            let message = format!("{who} has not loaded its policies; its log says why");
            results.add("proxy", Health::Broken, message);
        }
        if replica.observes {
            let message = format!("{who} only observes: it denies and changes nothing");
            results.add("proxy", Health::Warning, message);
        }
        if replica.has_broken_files {
            let message = format!("{who} cannot reload --policies; its log says why");
            results.add("policies", Health::Broken, message);
        }
    }
    Some(running)
}

/// Adds no result if every replica is a candidate for the Lease.
pub(super) fn check_leader(replicas: &[Instance], results: &mut CheckResults) {
    let enforcers = || replicas.iter().filter(|it| it.is_ready && !it.observes);
    let candidates = || enforcers().filter(|it| it.cannot_lead.is_none());
    let (health, effect) = match candidates().next() {
        Some(_) => (Health::Warning, ""),
        None => (
            Health::Broken,
            ". With no leader, policy status, the webhook, the backstop and scans are not kept up",
        ),
    };
    for replica in enforcers() {
        let who = format!("kubegate on {}", replica.host);
        if let Some(reason) = &replica.cannot_lead {
            let message = format!("{who} does not lead: {reason}{effect}");
            results.add("leader", health, message);
        }
        if replica.is_alone && candidates().any(|other| other.key() != replica.key()) {
            let message = format!("{who} leads with --leader-elect=false, but is not alone");
            results.add("leader", Health::Broken, message);
        }
    }
}

pub(super) fn check_certificates(replicas: &[Instance], results: &mut CheckResults) {
    for (name, expires) in BTreeSet::from_iter(replicas.iter().flat_map(|it| &it.certificates)) {
        let left = expires.saturating_sub(Timestamp::now().as_second());
        let date = Timestamp::from_second(*expires).unwrap_or_default();
        let days = left / DAY;
        let (health, message) = match left {
            ..0 => (Health::Broken, format!("{name} expired at {date}")),
            0..RENEW_WITHIN => (Health::Warning, format!("{name} expires soon, at {date}")),
            _ => (Health::Ok, format!("{name} is valid for {days} more days")),
        };
        results.add("certificates", health, message);
    }
}

//! The checks, in the order in which one failure would explain the next.

use std::sync::Arc;

use serde_json::Value;

use super::coverage::Coverage;
use super::heartbeat::{self, Instance};
use super::{Findings, Health, patiently, stored};
use crate::cluster::admission::{MUTATING, VALIDATING};
use crate::cluster::api::{Api, ApiError, Collection, text};
use crate::cluster::discovery::Discovery;
use crate::cluster::policies::PolicySelector;
use crate::cluster::{owned, version};
use crate::policy::{self, Compiled, Options, Policy, PolicyKind};
use crate::webhook::DEFAULT_PORT;
use crate::webhook::canary::{self, Reach};

const DAY: i64 = 86_400;
const RENEW_WITHIN_DAYS: i64 = 14;
pub(super) const REPORTS: (&str, [&str; 2]) =
    ("wgpolicyk8s.io", ["policyreports", "clusterpolicyreports"]);

pub(super) async fn server(api: &Api, findings: &mut Findings) -> bool {
    let reply = api
        .get::<Value>("/version")
        .await
        .map_err(|error| error.to_string());
    let outcome = reply.and_then(|reply| {
        let found = text(&reply, "/gitVersion");
        version::check(found)
            .map(|()| format!("Kubernetes {found}"))
            .map_err(|error| error.to_string())
    });
    let is_usable = outcome.is_ok();
    findings.add(
        "server",
        if is_usable {
            Health::Ok
        } else {
            Health::Broken
        },
        outcome.unwrap_or_else(|error| error),
    );
    is_usable
}

/// Also checks the definitions that hold them.
pub(super) async fn policies(
    api: &Api,
    selector: &PolicySelector,
    findings: &mut Findings,
) -> Vec<Arc<Policy>> {
    let (missing, mut documents) = match read_policies(api).await {
        Ok(found) => found,
        Err(error) => {
            findings.add(
                "crds",
                Health::Broken,
                format!("cannot read the policies: {error}"),
            );
            return Vec::new();
        }
    };
    match missing.as_slice() {
        [] => findings.add(
            "crds",
            Health::Ok,
            "the policy and report definitions are installed",
        ),
        _ => findings.add(
            "crds",
            Health::Warning,
            format!(
                "not installed: {}; `kubectl create --filename manifests/crds` adds them and replaces none",
                missing.join(", ")
            ),
        ),
    }
    let left = documents
        .extract_if(.., |document| !selector.takes(document))
        .count();
    if !selector.takes_all() {
        let message = format!("--policy-selector `{selector}` leaves out {left} of the cluster's");
        findings.add("policies", Health::Ok, message);
    }
    let compile = |document| policy::compile(document, &Options::default());
    let documents: Vec<Compiled> = documents.iter().map(compile).collect();
    let mut policies = Vec::new();
    for compiled in &documents {
        for problem in compiled.problems() {
            findings.add("policies", Health::Broken, format!("not Ready: {problem}"));
        }
        if let Compiled::Policy(policy) = compiled {
            policies.push(Arc::clone(policy));
        }
    }
    if documents
        .iter()
        .all(|compiled| compiled.problems().is_empty())
    {
        findings.add(
            "policies",
            Health::Ok,
            format!("{} in the cluster, all Ready", policies.len()),
        );
    }
    policies
}

async fn read_policies(api: &Api) -> Result<(Vec<String>, Vec<Value>), ApiError> {
    let discovery = Discovery::new(api.clone());
    let (mut missing, mut documents) = (Vec::new(), Vec::new());
    let policies = PolicyKind::ALL
        .iter()
        .map(|kind| (kind.group(), kind.plural(), Some(*kind)));
    for (group, plural, kind) in policies.chain(REPORTS.1.map(|plural| (REPORTS.0, plural, None))) {
        match discovery.stored_version(group, plural).await? {
            None if kind.is_some_and(|kind| !kind.is_supported()) => {}
            None => missing.push(format!("{plural}.{group}")),
            Some(version) if kind.is_some() => {
                documents
                    .extend(stored::list(api, Collection::new(group, &version, plural)).await?);
            }
            Some(_) => {}
        }
    }
    Ok((missing, documents))
}

/// The instances that are running.
pub(super) async fn instances(
    api: &Api,
    namespace: &str,
    findings: &mut Findings,
) -> Vec<Instance> {
    let look = async || heartbeat::read(api, namespace).await;
    let is_up = |instance: &Instance| instance.is_running() && instance.is_ready;
    let found = match patiently(look, |found| {
        found.as_ref().map_or(true, |all| all.values().any(is_up))
    })
    .await
    {
        Ok(found) => found,
        Err(error) => {
            findings.add(
                "proxy",
                Health::Broken,
                format!("cannot read what kubegate reports: {error}"),
            );
            return Vec::new();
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
    running
}

pub(super) async fn coverage(
    api: &Api,
    namespace: &str,
    policies: &[Arc<Policy>],
    findings: &mut Findings,
) -> Coverage {
    let unloaded = |coverage: &Coverage| -> Vec<Arc<Policy>> {
        policies
            .iter()
            .filter(|policy| !coverage.policies.contains(&policy.key().to_string()))
            .cloned()
            .collect()
    };
    let look = async || Coverage::read(api, namespace).await.ok().flatten();
    let is_complete = |found: &Option<Coverage>| {
        found
            .as_ref()
            .is_some_and(|found| unloaded(found).is_empty())
    };
    let mut coverage = patiently(look, is_complete).await.unwrap_or_default();
    let unloaded = unloaded(&coverage);
    for policy in &unloaded {
        findings.add(
            "policies",
            Health::Broken,
            format!("kubegate has not loaded {}", policy.key()),
        );
    }
    coverage.rules.extend(Coverage::unserved(&unloaded).rules);
    if coverage.rules.is_empty() {
        findings.add(
            "policies",
            Health::Warning,
            "no rule is loaded, so nothing is enforced",
        );
    }
    if coverage.rules_left_out > 0 {
        findings.add(
            "policies",
            Health::Warning,
            format!("{} rules do not fit in the list", coverage.rules_left_out),
        );
    }
    coverage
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

/// Whether it judges direct writes. The canary is sent from here, so the answer is of this moment.
pub(super) async fn webhook(
    api: &Api,
    namespace: &str,
    instances: &[Instance],
    findings: &mut Findings,
) -> bool {
    let (health, message) = webhook_health(api, namespace, instances)
        .await
        .unwrap_or_else(|error| {
            (
                Health::Broken,
                format!("cannot read the registration: {error}"),
            )
        });
    findings.add("webhook", health, message);
    health == Health::Ok
}

async fn webhook_health(
    api: &Api,
    namespace: &str,
    instances: &[Instance],
) -> Result<(Health, String), ApiError> {
    let name = owned::name_prefix(namespace);
    let registered = async || -> Result<usize, ApiError> {
        let mut count = 0;
        for collection in [MUTATING, VALIDATING] {
            count += usize::from(api.find::<Value>(&collection.item(&name)).await?.is_some());
        }
        Ok(count)
    };
    let port = instances.iter().find_map(|instance| instance.webhook_port);
    if port.is_none() && registered().await? == 0 {
        return Ok((
            Health::Warning,
            "off, so it judges no write that goes around the proxy".to_owned(),
        ));
    }
    let reach = patiently(
        async || canary::send(api, namespace).await,
        |reach| *reach != Reach::Unasked,
    )
    .await;
    Ok(match reach.problem(port.unwrap_or(DEFAULT_PORT)) {
        Some(problem) if port.is_none() => (
            Health::Broken,
            format!(
                "registered, but no kubegate runs it: start one, or run `kubegate unregister`; {problem}"
            ),
        ),
        Some(problem) => (Health::Broken, problem),
        None if port.is_none() && instances.iter().any(|instance| instance.observes) => (
            Health::Warning,
            "still registered, but a kubegate that only observes answers it: run `kubegate unregister`"
                .to_owned(),
        ),
        None if patiently(&registered, |count| matches!(count, Ok(2))).await? < 2 => (
            Health::Broken,
            "reachable, but not registered for real resources; kubegate's log says why".to_owned(),
        ),
        None => (Health::Ok, "the API server reaches it".to_owned()),
    })
}

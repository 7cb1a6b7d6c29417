//! Runs every check in order, and collects the results.

use std::fmt::Display;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;

use super::paths::{EnforcementPaths, RuleCoverage, Tristate};
use super::{backstop, exceptions, migration, pause, policies, replicas, rights, webhook};
use crate::cluster::api::Api;
use crate::cluster::heartbeat::Instance;
use crate::cluster::version;
use crate::k8s::pointer::text;

/// How long a check waits for a kubegate that has just started, or has just seen a policy.
const TIMEOUT: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(200);
/// An unknown result of these does not make the installation unhealthy.
const OPTIONAL_CHECKS: [&str; 2] = ["rbac", "kyverno"];

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Health {
    Ok,
    /// What the check needs could not be read.
    Unknown,
    Warning,
    Broken,
}

#[derive(Serialize)]
pub(super) struct CheckResult {
    pub(super) check: &'static str,
    pub(super) status: Health,
    pub(super) message: String,
}

#[derive(Default)]
pub(super) struct CheckResults(Vec<CheckResult>);

impl CheckResults {
    pub(super) fn add(&mut self, check: &'static str, status: Health, message: impl Into<String>) {
        self.0.push(CheckResult {
            check,
            status,
            message: message.into(),
        });
    }

    pub(super) fn cannot_see(&mut self, check: &'static str, what: &str, cause: &impl Display) {
        let message = format!("cannot see {what}: {cause}");
        self.add(check, Health::Unknown, message);
    }
}

/// In every check, `None` means that something cannot be read, and not that it is absent.
pub(super) struct Installation<'a> {
    pub(super) api: &'a Api,
    pub(super) namespace: &'a str,
    pub(super) replicas: Option<Vec<Instance>>,
}

impl Installation<'_> {
    /// The replicas that are known to run.
    pub(super) fn running(&self) -> &[Instance] {
        self.replicas.as_deref().unwrap_or_default()
    }

    pub(super) fn any_replica(&self, holds: fn(&Instance) -> bool) -> Option<bool> {
        Some(self.replicas.as_ref()?.iter().any(holds))
    }
}

#[derive(Serialize)]
pub(super) struct Diagnosis {
    /// False also when that cannot be told.
    pub(super) healthy: bool,
    pub(super) checks: Vec<CheckResult>,
    pub(super) rules: Vec<RuleCoverage>,
}

impl Diagnosis {
    pub(super) fn has(&self, health: Health) -> bool {
        self.checks.iter().any(|result| result.status == health)
    }
}

pub(super) async fn examine(api: &Api, namespace: &str) -> Diagnosis {
    let mut results = CheckResults::default();
    let (health, message) = server_version(api).await;
    results.add("server", health, message);
    let rules = match health {
        Health::Ok => examine_installation(api, namespace, &mut results).await,
        _ => Vec::new(),
    };
    let healthy = results.0.iter().all(|result| match result.status {
        Health::Ok | Health::Warning => true,
        Health::Unknown => OPTIONAL_CHECKS.contains(&result.check),
        Health::Broken => false,
    });
    Diagnosis {
        healthy,
        checks: results.0,
        rules,
    }
}

pub(super) async fn server_version(api: &Api) -> (Health, String) {
    match api.get::<Value>("/version").await {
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
    }
}

async fn examine_installation(
    api: &Api,
    namespace: &str,
    results: &mut CheckResults,
) -> Vec<RuleCoverage> {
    // The replicas are read first, for their policy selector, but listed after the policies.
    let mut later = CheckResults::default();
    let install = &Installation {
        api,
        namespace,
        replicas: replicas::read(api, namespace, &mut later).await,
    };
    let selector = install
        .replicas
        .as_ref()
        .map(|all| migration::selector(all, &mut later));
    let stored = policies::read(api, selector.as_ref(), results).await;
    let is_held = migration::is_first_start_held(install.running(), &mut later);
    let loaded = match &install.replicas {
        None => None,
        Some(all) if is_held || all.is_empty() => Some(stored.unserved(results)),
        Some(_) => stored.coverage(install, results).await,
    };
    let is_known = loaded.is_some();
    let coverage = loaded.unwrap_or_else(|| stored.unserved(results));
    let known = is_known.then_some(&coverage);
    results.0.append(&mut later.0);
    exceptions::check(&stored, install.running(), &coverage, results);
    policies::check_global_context(api, results).await;
    migration::check_background(install.running(), results);
    replicas::check_leader(install.running(), results);
    replicas::check_certificates(install.running(), results);
    rights::check(install, known, results).await;
    let suspended = pause::check(install, results).await;
    // Nothing is meant to be registered before the first start.
    let paths = if is_held {
        EnforcementPaths::default()
    } else {
        let enforces = Tristate::from(install.any_replica(|it| it.is_ready && !it.observes));
        EnforcementPaths {
            proxy: enforces.min(suspended.proxy.map(|is_paused| !is_paused).into()),
            webhook: webhook::check(install, suspended.webhook, results).await,
            backstop: backstop::check(install, known, suspended.backstop, results).await,
            scan: install.any_replica(Instance::is_scanning).into(),
        }
    };
    let mutates = (paths.proxy.max(paths.webhook)).min(is_known.then_some(true).into());
    let selector = selector.unwrap_or_default();
    migration::check_kyverno(api, &selector, &coverage, mutates, results).await;
    let rules = coverage.rules.into_iter();
    rules.map(|rule| paths.cover(rule, is_known)).collect()
}

/// Repeats `read` until it fails, `is_settled` holds or the timeout passes.
pub(super) async fn poll_until<T, E>(
    read: impl AsyncFn() -> Result<T, E>,
    is_settled: impl Fn(&T) -> bool,
) -> Result<T, E> {
    let started = Instant::now();
    loop {
        let seen = read().await?;
        if is_settled(&seen) || started.elapsed() > TIMEOUT {
            return Ok(seen);
        }
        tokio::time::sleep(POLL).await;
    }
}

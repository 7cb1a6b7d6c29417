//! Examines an installation from outside, for `kubegate doctor`.
//!
//! What only a running kubegate knows, it leaves in two ConfigMaps in its own namespace.

mod backstop;
mod checks;
pub(crate) mod command;
mod kyverno;
mod leader;
mod migration;
mod paths;
mod pause;
mod policies;
mod preflight;
mod render;
mod rights;
mod stored;
mod webhook;

use std::fmt::Display;
use std::time::Duration;

use serde::Serialize;

use crate::cluster::api::Api;
use crate::cluster::heartbeat::Instance;
use paths::{Answer, Covered, Paths};

/// For a kubegate that has only just started, or only just seen a policy.
const PATIENCE: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(200);
/// Without these checks it is still known what is enforced.
const SIDE_CHECKS: [&str; 2] = ["rbac", "kyverno"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    Ok,
    /// Whoever runs the check may not, or cannot, read what it needs.
    Unknown,
    Warning,
    Broken,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    check: &'static str,
    status: Health,
    message: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, check: &'static str, status: Health, message: impl Into<String>) {
        self.0.push(Finding {
            check,
            status,
            message: message.into(),
        });
    }

    fn cannot_see(&mut self, check: &'static str, what: &str, cause: &impl Display) {
        self.add(
            check,
            Health::Unknown,
            format!("cannot see {what}: {cause}"),
        );
    }
}

#[derive(Serialize)]
pub(crate) struct Diagnosis {
    /// Known to be so.
    pub(crate) healthy: bool,
    checks: Vec<Finding>,
    rules: Vec<Covered>,
}

impl Diagnosis {
    fn has(&self, health: Health) -> bool {
        self.checks.iter().any(|finding| finding.status == health)
    }

    pub(crate) fn is_inconclusive(&self) -> bool {
        !self.healthy && !self.has(Health::Broken)
    }
}

pub(crate) async fn examine(api: &Api, namespace: &str) -> Diagnosis {
    let mut findings = Findings::default();
    let rules = match checks::server(api, &mut findings).await {
        true => examine_installation(api, namespace, &mut findings).await,
        false => Vec::new(),
    };
    let healthy = findings.0.iter().all(|finding| match finding.status {
        Health::Ok | Health::Warning => true,
        Health::Unknown => SIDE_CHECKS.contains(&finding.check),
        Health::Broken => false,
    });
    Diagnosis {
        healthy,
        checks: findings.0,
        rules,
    }
}

/// Throughout, `None` stands for what cannot be seen, which is not the same as there being none.
async fn examine_installation(api: &Api, namespace: &str, findings: &mut Findings) -> Vec<Covered> {
    // The replicas say which policies are theirs, but are reported on after them.
    let mut later = Findings::default();
    let instances = checks::instances(api, namespace, &mut later).await;
    let (instances, running) = (
        instances.as_deref(),
        instances.as_deref().unwrap_or_default(),
    );
    let selector = instances.map(|all| migration::selector(all, &mut later));
    let stored = policies::read(api, selector.as_ref(), findings).await;
    let is_held = migration::first_start(running, &mut later);
    let loaded = match instances {
        None => None,
        Some(all) if is_held || all.is_empty() => Some(stored.unserved(findings)),
        Some(_) => stored.coverage(api, namespace, findings).await,
    };
    let is_known = loaded.is_some();
    let coverage = loaded.unwrap_or_else(|| stored.unserved(findings));
    let known = Some(&coverage).filter(|_| is_known);
    findings.0.append(&mut later.0);
    leader::check(running, findings);
    checks::certificates(running, findings);
    rights::check(api, namespace, running, known, findings).await;
    let suspended = pause::check(api, namespace, running, findings).await;
    let any =
        |holds: fn(&Instance) -> bool| Answer::from(instances.map(|all| all.iter().any(holds)));
    // Nothing is meant to be registered before the first start.
    let paths = if is_held {
        Paths::default()
    } else {
        let is_unpaused = Answer::from(suspended.proxy.map(|is_paused| !is_paused));
        Paths {
            proxy: any(|it| it.is_ready && !it.observes).min(is_unpaused),
            webhook: webhook::check(api, namespace, instances, suspended.webhook, findings).await,
            backstop: backstop::check(
                api,
                namespace,
                instances,
                known,
                suspended.backstop,
                findings,
            )
            .await,
            scan: any(Instance::is_scanning),
        }
    };
    let most = if is_known {
        Answer::Yes
    } else {
        Answer::CannotSee
    };
    let mutates = paths.proxy.max(paths.webhook).min(most);
    migration::kyverno(
        api,
        &selector.unwrap_or_default(),
        &coverage,
        mutates,
        findings,
    )
    .await;
    let rules = coverage.rules.into_iter();
    rules.map(|rule| paths.cover(rule, is_known)).collect()
}

/// Repeats `look` until `is_final` holds or patience runs out.
async fn patiently<T>(look: impl AsyncFn() -> T, is_final: impl Fn(&T) -> bool) -> T {
    let started = std::time::Instant::now();
    loop {
        let seen = look().await;
        if is_final(&seen) || started.elapsed() > PATIENCE {
            return seen;
        }
        tokio::time::sleep(POLL).await;
    }
}

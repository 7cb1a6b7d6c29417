//! Examines an installation from outside, for `kubegate doctor`.
//!
//! What only a running kubegate knows, it leaves in two ConfigMaps in its own namespace.

mod adoption;
mod backstop;
mod checks;
pub(crate) mod coverage;
pub(crate) mod heartbeat;
mod kyverno;
mod leader;
mod pause;
pub(crate) mod preflight;
pub(crate) mod render;
mod rights;
mod stored;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;

use crate::cluster::api::Api;
use coverage::{Coverage, Rule};
use heartbeat::Instance;

/// For a kubegate that has only just started, or only just seen a policy.
const PATIENCE: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    Ok,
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
}

/// A rule, and the paths that enforce it right now.
#[derive(Serialize)]
pub(crate) struct Covered {
    policy: String,
    rule: String,
    action: String,
    paths: Vec<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Diagnosis {
    pub(crate) healthy: bool,
    checks: Vec<Finding>,
    rules: Vec<Covered>,
}

/// Which paths work.
#[derive(Default)]
struct Paths {
    proxy: bool,
    webhook: bool,
    /// The native policies that are installed and bound.
    backstop: BTreeSet<String>,
    scan: bool,
    /// Those that a pause has suspended.
    idle: Vec<&'static str>,
}

pub(crate) async fn examine(api: &Api, namespace: &str) -> Diagnosis {
    let mut findings = Findings::default();
    let mut rules = Vec::new();
    if checks::server(api, &mut findings).await {
        // The replicas say which policies are theirs, but are reported on after them.
        let mut later = Findings::default();
        let instances = checks::instances(api, namespace, &mut later).await;
        let selector = adoption::selector(&instances, &mut later);
        let policies = checks::policies(api, &selector, &mut findings).await;
        findings.0.append(&mut later.0);
        let is_held = adoption::first_start(&instances, &mut findings);
        let coverage = match instances.is_empty() || is_held {
            true => Coverage::unserved(&policies),
            false => checks::coverage(api, namespace, &policies, &mut findings).await,
        };
        leader::check(&instances, &mut findings);
        checks::certificates(&instances, &mut findings);
        rights::check(api, namespace, &instances, &coverage, &mut findings).await;
        let idle = pause::check(api, namespace, &mut findings).await;
        // Nothing is meant to be registered before the first start.
        let paths = if is_held {
            Paths::default()
        } else {
            Paths {
                proxy: instances.iter().any(|it| it.is_ready && !it.observes),
                webhook: checks::webhook(api, namespace, &instances, &mut findings).await,
                backstop: backstop::check(api, namespace, &instances, &coverage, &mut findings)
                    .await,
                scan: instances.iter().any(Instance::is_scanning),
                idle,
            }
        };
        adoption::kyverno(api, &selector, &coverage, &mut findings).await;
        rules = coverage
            .rules
            .into_iter()
            .map(|rule| covered(rule, &paths))
            .collect();
    }
    let healthy = findings
        .0
        .iter()
        .all(|finding| finding.status != Health::Broken);
    Diagnosis {
        healthy,
        checks: findings.0,
        rules,
    }
}

fn covered(rule: Rule, paths: &Paths) -> Covered {
    let candidates = [
        ("proxy", rule.at_admission && paths.proxy),
        ("webhook", rule.at_admission && paths.webhook),
        (
            "backstop",
            rule.native
                .as_ref()
                .is_some_and(|name| paths.backstop.contains(name)),
        ),
        ("scan", rule.in_scans && paths.scan),
    ];
    Covered {
        paths: candidates
            .into_iter()
            .filter(|(path, covers)| *covers && !paths.idle.contains(path))
            .map(|(path, _)| path)
            .collect(),
        policy: rule.policy,
        rule: rule.rule,
        action: rule.action,
        notes: rule.notes,
    }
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

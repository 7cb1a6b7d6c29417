//! Prometheus metrics. Labels hold only our own words and the names of loaded policies.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use prometheus_client::encoding::{EncodeLabelSet, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::admission::report::{Decision, Path};
use crate::engine::RuleResult;
use crate::k8s::support::locked;
use crate::policy::{PolicyKind, PolicySet};

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Clone, PartialEq, Eq, Hash, Debug, EncodeLabelSet)]
struct RuleLabels {
    policy: String,
    rule: String,
    path: &'static str,
    outcome: &'static str,
}

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<Labels<3>, Counter>,
    decisions: Family<RuleLabels, Counter>,
    /// The series in `decisions`, so that those of a removed policy can go with it.
    decided_rules: Mutex<HashSet<RuleLabels>>,
    latency: Family<Labels<1>, Histogram, fn() -> Histogram>,
    previews: Counter,
    local_decisions: Counter,
    previewed_writes: Family<Labels<1>, Counter>,
    forecast_misses: Counter,
    policies: Family<Labels<1>, Gauge>,
    files_broken: Gauge,
    crds_lost: Gauge,
    policies_lost: Gauge,
    first_start_held: Gauge,
    unreported: Family<Labels<2>, Counter>,
    /// Has no series where there is no webhook.
    webhook_reachable: Family<Labels<0>, Gauge>,
    observed: Family<Labels<1>, Counter>,
    observed_decisions: Family<RuleLabels, Counter>,
    disagreements: Family<Labels<1>, Counter>,
    paused: Gauge,
    paused_until: Gauge,
    paused_requests: Family<Labels<1>, Counter>,
    sync_age: Gauge<f64, AtomicU64>,
    /// Since when each kind of policy has not been followed.
    unsynced: Mutex<BTreeMap<PolicyKind, Instant>>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("kubegate");
        let r = &mut registry;
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0005, 2.0, 16));
        Self {
            requests: add(r, "requests", "Judged requests", Family::default()),
            decisions: add(r, "decisions", "Rule results", Family::default()),
            latency: add(
                r,
                "decision_duration_seconds",
                "Time taken by a judged request",
                Family::new_with_constructor(buckets),
            ),
            previews: add(
                r,
                "previews",
                "Dry runs sent to learn what a write would store",
                Counter::default(),
            ),
            local_decisions: add(
                r,
                "local_decisions",
                "Writes decided without a preview",
                Counter::default(),
            ),
            previewed_writes: add(
                r,
                "previewed_writes",
                "Writes that needed a preview",
                Family::default(),
            ),
            forecast_misses: add(
                r,
                "forecast_misses",
                "Writes stored otherwise than a local decision foresaw",
                Counter::default(),
            ),
            policies: add(r, "policies", "Policies loaded", Family::default()),
            files_broken: add(
                r,
                "policy_files_broken",
                "1 while --policies fails to reload",
                Gauge::default(),
            ),
            crds_lost: add(
                r,
                "policy_crds_lost",
                "Policy CRDs that were deleted and are not back",
                Gauge::default(),
            ),
            policies_lost: add(
                r,
                "policies_lost",
                "1 while none is left of the cluster's policies",
                Gauge::default(),
            ),
            first_start_held: add(
                r,
                "first_start_held",
                "1 while rules that cannot run hold the first start back",
                Gauge::default(),
            ),
            sync_age: add(
                r,
                "policy_sync_age_seconds",
                "Time for which policy changes have not been followed",
                Gauge::default(),
            ),
            unreported: add(
                r,
                "reporting_dropped",
                "Events and report updates that were given up",
                Family::default(),
            ),
            webhook_reachable: add(
                r,
                "webhook_reachable",
                "1 while the API server reaches the webhook",
                Family::default(),
            ),
            observed: add(
                r,
                "observed_requests",
                "Requests by what enforcing would have done",
                Family::default(),
            ),
            observed_decisions: add(
                r,
                "observed_decisions",
                "Rule results that changed nothing",
                Family::default(),
            ),
            disagreements: add(
                r,
                "observed_disagreements",
                "Observed requests that the API server answered otherwise",
                Family::default(),
            ),
            paused: add(
                r,
                "paused",
                "1 while enforcement is paused",
                Gauge::default(),
            ),
            paused_until: add(
                r,
                "paused_until_timestamp_seconds",
                "When the pause ends, or 0",
                Gauge::default(),
            ),
            paused_requests: add(
                r,
                "paused_requests",
                "Requests that passed unjudged during a pause",
                Family::default(),
            ),
            decided_rules: Mutex::default(),
            unsynced: Mutex::new(
                PolicyKind::ALL
                    .iter()
                    .map(|kind| (*kind, Instant::now()))
                    .collect(),
            ),
            registry,
        }
    }

    pub(crate) fn render(&self) -> Result<String, std::fmt::Error> {
        let oldest = locked(&self.unsynced).values().min().map(Instant::elapsed);
        self.sync_age.set(oldest.unwrap_or_default().as_secs_f64());
        let mut page = String::new();
        text::encode(&mut page, &self.registry)?;
        Ok(page)
    }

    pub(crate) fn decided(&self, decision: &Decision<'_>) {
        let path = decision.path.as_str();
        let operation = decision.request.target().operation.as_str();
        let labels = [
            ("path", path),
            ("operation", operation),
            ("outcome", decision.outcome.as_str()),
        ];
        self.requests.get_or_create(&labels).inc();
        self.latency
            .get_or_create(&[("path", path)])
            .observe(decision.elapsed.as_secs_f64());
        self.count_rules(&self.decisions, path, decision.results);
    }

    fn count_rules<'r>(
        &self,
        family: &Family<RuleLabels, Counter>,
        path: &'static str,
        results: impl IntoIterator<Item = &'r RuleResult>,
    ) {
        for result in results {
            let labels = RuleLabels {
                policy: result.policy.key().to_string(),
                rule: escaped(&result.rule),
                path,
                outcome: result.status.as_str(),
            };
            if family.get_or_create(&labels).inc() == 0 {
                locked(&self.decided_rules).insert(labels);
            }
        }
    }

    pub(crate) fn observed<'r>(
        &self,
        would: &'static str,
        results: impl IntoIterator<Item = &'r RuleResult>,
    ) {
        self.observed.get_or_create(&[("would", would)]).inc();
        self.count_rules(&self.observed_decisions, Path::Proxy.as_str(), results);
    }

    pub(crate) fn disagreed(&self, kind: &'static str) {
        self.disagreements.get_or_create(&[("kind", kind)]).inc();
    }

    pub(crate) fn paused(&self, until: Option<jiff::Timestamp>) {
        self.paused.set(i64::from(until.is_some()));
        self.paused_until.set(until.unwrap_or_default().as_second());
    }

    pub(crate) fn passed_paused(&self, path: Path) {
        self.paused_requests
            .get_or_create(&[("path", path.as_str())])
            .inc();
    }

    pub(crate) fn previewed(&self) {
        self.previews.inc();
    }

    pub(crate) fn decided_locally(&self) {
        self.local_decisions.inc();
    }

    pub(crate) fn needed_preview(&self, reason: &'static str) {
        self.previewed_writes
            .get_or_create(&[("reason", reason)])
            .inc();
    }

    pub(crate) fn forecast_missed(&self) {
        self.forecast_misses.inc();
    }

    pub(crate) fn policies_loaded(&self, set: &PolicySet, not_ready: usize) {
        let count = |number: usize| i64::try_from(number).unwrap_or(i64::MAX);
        self.policies
            .get_or_create(&[("ready", "true")])
            .set(count(set.policies().len().saturating_sub(not_ready)));
        self.policies
            .get_or_create(&[("ready", "false")])
            .set(count(not_ready));
        let names: HashSet<String> = set
            .policies()
            .iter()
            .map(|policy| policy.key().to_string())
            .collect();
        let remove =
            |labels: &_| self.decisions.remove(labels) || self.observed_decisions.remove(labels);
        locked(&self.decided_rules)
            .retain(|labels| names.contains(&labels.policy) || !remove(labels));
    }

    pub(crate) fn unreported(&self, output: &'static str, reason: &'static str) {
        let labels = [("output", output), ("reason", reason)];
        self.unreported.get_or_create(&labels).inc();
    }

    pub(crate) fn webhook_reachable(&self, reachable: bool) {
        self.webhook_reachable
            .get_or_create(&[])
            .set(i64::from(reachable));
    }

    pub(crate) fn policy_files_broken(&self, broken: bool) {
        self.files_broken.set(i64::from(broken));
    }

    pub(crate) fn policies_lost(&self, crds: usize, all: bool) {
        self.crds_lost.set(i64::try_from(crds).unwrap_or(i64::MAX));
        self.policies_lost.set(i64::from(all));
    }

    pub(crate) fn first_start_held(&self, held: bool) {
        self.first_start_held.set(i64::from(held));
    }

    pub(crate) fn policy_source_synced(&self, kind: PolicyKind) {
        locked(&self.unsynced).remove(&kind);
    }

    /// A watch that went silent was lost when it was last `heard`, and not when that was noticed.
    pub(crate) fn policy_source_lost(&self, kind: PolicyKind, heard: Instant) {
        locked(&self.unsynced).entry(kind).or_insert(heard);
    }
}

/// A rule's name is free text, and the encoder writes label values as they are.
fn escaped(value: &str) -> String {
    value
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('\n', "\\n")
}

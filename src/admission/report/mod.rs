//! Tells people what was decided.

pub(crate) mod admission_record;
pub(crate) mod audit_log;
pub(crate) mod backlog;
mod denial_id;
mod denied_request;
pub(crate) mod events;
#[cfg(test)]
pub(crate) mod fixtures;
pub(crate) mod links;
pub(crate) mod log;
pub(crate) mod recent_denials;
pub(crate) mod redact;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

use crate::admission::metrics::Metrics;
use crate::engine::{Request, RuleResult};
use admission_record::AdmissionRecord;
use audit_log::AuditLog;
use backlog::Backlog;
pub(crate) use denial_id::{DenialId, worded_denial};
pub(crate) use denied_request::{DeniedRequest, blocking_rules};
use events::Events;
pub(crate) use events::{Topic, policy_and_rule};
pub(crate) use links::Links;
use recent_denials::PendingDenials;
pub(crate) use redact::publishable;

/// The enforcement path that decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EnforcementPath {
    Proxy,
    Webhook,
}

impl EnforcementPath {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Proxy => "proxy",
            Self::Webhook => "webhook",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Allowed,
    Denied,
    /// The policies allowed it and the API server did not.
    Failed,
}

impl Outcome {
    pub(crate) fn of_commit(code: StatusCode) -> Self {
        if code.is_success() {
            Self::Allowed
        } else {
            Self::Failed
        }
    }

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Denied => "denied",
            Self::Failed => "failed",
        }
    }
}

pub(crate) struct Decision<'a> {
    pub(crate) path: EnforcementPath,
    pub(crate) request: &'a Request,
    pub(crate) results: &'a [RuleResult],
    pub(crate) outcome: Outcome,
    pub(crate) elapsed: Duration,
}

/// What the server called an object that it has just created.
#[derive(serde::Deserialize)]
pub(crate) struct Created {
    pub(crate) name: String,
    pub(crate) uid: String,
}

/// Takes each decision, and never makes its request wait.
pub(crate) struct Recorder {
    pub(crate) links: Links,
    pub(crate) events: Arc<Events>,
    /// `None` where reports are off.
    pub(crate) reports: Option<Arc<Backlog>>,
    pub(crate) audit_log: Option<AuditLog>,
    /// `None` outside `serve`, where nothing stores them.
    pub(crate) denials: Option<Arc<PendingDenials>>,
    metrics: Arc<Metrics>,
}

impl Recorder {
    pub(crate) fn new(
        metrics: Arc<Metrics>,
        links: Links,
        topics: Vec<Topic>,
        reports: bool,
    ) -> Self {
        Self {
            links,
            events: Arc::new(Events::new(topics)),
            reports: reports.then(|| Arc::new(Backlog::new())),
            audit_log: None,
            denials: None,
            metrics,
        }
    }

    pub(crate) fn record(&self, decision: &Decision<'_>) {
        self.record_committed(decision, || None);
    }

    pub(crate) fn record_denial(&self, decision: &Decision<'_>) -> Option<DenialId> {
        let id = DenialId::new();
        log::write(decision, id);
        self.metrics.decided(decision);
        self.queue(decision, || None, id);
        id
    }

    /// Follows `record_denial`, once the path has added what it knows of the request.
    pub(crate) fn audit(&self, denied: &DeniedRequest) {
        if let Some(log) = &self.audit_log {
            log.offer(&denied.audit_event());
        }
        if let Some(denials) = self.denials.as_ref().filter(|_| !denied.is_dry_run) {
            denials.offer(denied.entry());
        }
    }

    /// For a path that has the server's reply. `created` is asked only if the answer is needed.
    pub(crate) fn record_committed(
        &self,
        decision: &Decision<'_>,
        created: impl FnOnce() -> Option<Created>,
    ) {
        self.metrics.decided(decision);
        self.publish(decision, created);
    }

    /// Everything but the metrics.
    pub(crate) fn publish(
        &self,
        decision: &Decision<'_>,
        created: impl FnOnce() -> Option<Created>,
    ) {
        log::write(decision, None);
        self.queue(decision, created, None);
    }

    /// Takes a validation that no rule matched. It is not logged, but may end a reported result.
    pub(crate) fn record_unmatched(&self, decision: &Decision<'_>) {
        self.queue(decision, || None, None);
    }

    fn queue(
        &self,
        decision: &Decision<'_>,
        created: impl FnOnce() -> Option<Created>,
        id: Option<DenialId>,
    ) {
        let (request, target) = (decision.request, decision.request.target());
        let is_moot = request.dry_run() || decision.outcome == Outcome::Failed;
        if is_moot || is_record(&target.group, &target.resource) {
            return;
        }
        let makes_events = self.events.wants(decision);
        let reports = self.reports.as_ref().filter(|_| Backlog::wants(decision));
        if (makes_events || reports.is_some())
            && let Some(record) = AdmissionRecord::of(decision, created).map(Arc::new)
        {
            if makes_events {
                self.events.offer(self, decision, &record, id);
            }
            if reports.is_some_and(|reports| !reports.offer(record)) {
                self.metrics.unreported("report", "queue_full");
            }
        }
    }
}

/// Events and reports are never the subject of another, which could go on for ever.
pub(crate) fn is_record(group: &str, resource: &str) -> bool {
    match group {
        "" => resource == "events",
        "events.k8s.io" | "wgpolicyk8s.io" | "openreports.io" | "reports.kyverno.io" => true,
        _ => false,
    }
}

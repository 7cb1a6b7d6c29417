//! Tells the caller, the log and the metrics what would have happened, and where the server's real
//! answer differed.

use tracing::{info, warn};

use super::change::ObservedChange;
use super::outcome::ServerOutcome;
use crate::admission::judge::Judged;
use crate::admission::metrics::Metrics;
use crate::admission::report::{DenialId, log, policy_and_rule};
use crate::engine::{OFFENDERS_HEADING, Phase, RuleResult, Status};
use crate::proxy::classify::Route;
use crate::proxy::refusal::Refusal;

#[derive(Default)]
pub(super) struct ObservedVerdict {
    /// None where no rule matches, and one for each object of a collection delete.
    pub(super) judged: Vec<Judged>,
    pub(super) change: Option<ObservedChange>,
    /// Whether the body stood in for the preview, and so lacked the server's defaults.
    pub(super) is_from_body: bool,
}

impl ObservedVerdict {
    pub(super) fn mutates(&self) -> bool {
        self.change.is_some()
    }
}

pub(super) struct Observation<'a> {
    pub(super) metrics: &'a Metrics,
    pub(super) route: &'a Route,
    pub(super) outcome: ServerOutcome,
}

impl Observation<'_> {
    /// Gives the warnings for the caller.
    pub(super) fn record(&self, verdict: &ObservedVerdict) -> Vec<String> {
        let denial = (verdict.judged.iter()).find_map(|judged| Some((judged, judged.denial()?)));
        let change = verdict.change.as_ref().filter(|_| denial.is_none());
        let subject = (denial.as_ref().map(|(judged, _)| *judged)).or(verdict.judged.first());
        let disagreement = self.disagreement(denial.is_some(), change);
        let id = (denial.is_some() || disagreement.is_some())
            .then(DenialId::new)
            .flatten();
        let mut warnings = Vec::new();
        if let Some(judged) = subject {
            let paths = change.map(ObservedChange::paths);
            let (would, warning) = match (&denial, &paths) {
                (Some((_, message)), _) => ("deny", Some(would_deny(message, id))),
                (None, Some(paths)) => ("mutate", Some(would_mutate(&judged.results, paths))),
                (None, None) => ("allow", None),
            };
            let line = log::Observed {
                would,
                server: self.outcome.as_str(),
                paths: paths.as_deref(),
                is_from_body: verdict.is_from_body,
                id,
            };
            line.write(judged);
            let results = verdict.judged.iter().flat_map(|judged| &judged.results);
            self.metrics.observed(would, results);
            warnings.extend(warning);
        }
        if let Some((kind, detail)) = disagreement {
            let route = self.route;
            self.metrics.disagreed(kind);
            warn!(
                disagreement = kind,
                action = ?route.action,
                resource = route.resource,
                namespace = route.namespace,
                name = subject.map_or(&*route.name, |judged| judged.request.name()),
                id = id.map(tracing::field::display),
                "the API server disagrees: {detail}"
            );
        }
        if self.outcome == ServerOutcome::Forbidden {
            return Vec::new();
        }
        warnings.extend(verdict.judged.iter().flat_map(Judged::warnings));
        warnings
    }

    fn disagreement(
        &self,
        denies: bool,
        change: Option<&ObservedChange>,
    ) -> Option<(&'static str, String)> {
        match &self.outcome {
            ServerOutcome::Allowed(_) if denies => Some((
                "would_deny",
                "it allowed what kubegate would deny".to_owned(),
            )),
            ServerOutcome::Denied(name) if !denies => Some((
                "would_allow",
                format!("{name} denied what kubegate would allow"),
            )),
            ServerOutcome::Allowed(object) => {
                // A Table or a Status does not show what was stored.
                let change = change.filter(|it| it.after.get("kind") == object.get("kind"))?;
                let paths = change.missing_from(object)?;
                Some((
                    "would_mutate",
                    format!("it lacks kubegate's change at {paths}"),
                ))
            }
            _ => None,
        }
    }

    /// A request that the server refuses before admission needed no verdict.
    pub(super) fn record_failure(&self, refusal: &Refusal) -> Vec<String> {
        if matches!(
            self.outcome,
            ServerOutcome::Forbidden | ServerOutcome::Failed
        ) {
            return Vec::new();
        }
        let (route, (code, _)) = (self.route, refusal.code_and_reason());
        self.metrics.observed("unjudged", []);
        // Only our own faults are quoted: other messages may repeat the body.
        let cause = match code.is_server_error() {
            true => refusal.to_string(),
            false => code.to_string(),
        };
        info!(
            action = ?route.action,
            resource = route.resource,
            namespace = route.namespace,
            name = route.name,
            would = "unjudged",
            server = self.outcome.as_str(),
            cause,
            "observed"
        );
        vec![format!(
            "kubegate only observes, and could not judge this request: {refusal}"
        )]
    }
}

/// The id goes first, since a long warning is cut.
fn would_deny(message: &str, id: Option<DenialId>) -> String {
    let id = id.map(|id| format!(" (id {id})")).unwrap_or_default();
    // A warning has no room for the offenders.
    let (message, _) = message
        .split_once(OFFENDERS_HEADING)
        .unwrap_or((message, ""));
    let message = Vec::from_iter(message.split_whitespace()).join(" ");
    format!("kubegate would deny this request{id}: {message}")
}

fn would_mutate(results: &[RuleResult], paths: &str) -> String {
    let applied = (results.iter())
        .filter(|result| result.phase == Phase::Mutate && result.status == Status::Pass)
        .map(policy_and_rule);
    let rules = Vec::from_iter(applied).join(", ");
    format!("kubegate would mutate this request: {rules} would change {paths}")
}

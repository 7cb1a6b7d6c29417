//! One log line for each decision. A rule's message can quote a Secret, and is never logged as it is.

use tracing::info;

use super::{Decision, DenialId, redact};
use crate::admission::judge::Judged;
use crate::engine::{RuleResult, Status};
use crate::k8s::attributes::Target;
use crate::k8s::support::one_line;

/// A line that starts with who did what to which object.
macro_rules! info_about {
    ($request:expr, $($rest:tt)*) => {{
        let (request, target) = ($request, $request.target());
        info!(
            user = request.user().map(|user| user.username.as_str()),
            operation = target.operation.as_str(),
            kind = target.kind,
            resource = resource(target),
            namespace = target.namespace,
            name = request.name(),
            dry_run = request.dry_run(),
            $($rest)*
        )
    }};
}

pub(super) fn write(decision: &Decision<'_>, id: Option<DenialId>) {
    info_about!(
        decision.request,
        rules = rules(decision.results),
        outcome = decision.outcome.as_str(),
        path = decision.path.as_str(),
        duration_ms = decision.elapsed.as_micros() as f64 / 1000.0,
        id = id.map(tracing::field::display),
        "decision"
    );
}

/// A verdict that changed nothing.
pub(crate) struct Observed<'a> {
    pub(crate) would: &'static str,
    /// What the API server really did.
    pub(crate) server: &'static str,
    pub(crate) paths: Option<&'a str>,
    pub(crate) is_from_body: bool,
    pub(crate) id: Option<DenialId>,
}

impl Observed<'_> {
    pub(crate) fn write(&self, judged: &Judged) {
        let (request, target) = (&judged.request, judged.request.target());
        let blocking = judged.results.iter().find(|result| result.blocks);
        let reason = blocking.map(|result| redact::publishable(result, target).message);
        info_about!(
            request,
            rules = rules(&judged.results),
            would = self.would,
            reason = (reason.as_deref().or(judged.objection.as_deref()))
                .map(|reason| one_line(reason, 1024)),
            paths = self.paths,
            server = self.server,
            from_body = self.is_from_body,
            id = self.id.map(tracing::field::display),
            "observed"
        );
    }
}

fn resource(target: &Target) -> String {
    match target.subresource.as_str() {
        "" => target.resource.clone(),
        subresource => format!("{}/{subresource}", target.resource),
    }
}

/// Failures first, and only so many: a large set passes hundreds of rules on every write.
fn rules(results: &[RuleResult]) -> String {
    const MAX_OTHERS: usize = 10;
    let (failed, others): (Vec<&RuleResult>, Vec<&RuleResult>) = results
        .iter()
        .partition(|result| matches!(result.status, Status::Fail | Status::Error));
    let shown = failed.iter().chain(others.iter().take(MAX_OTHERS));
    let mut entries: Vec<String> = shown
        .map(|result| {
            format!(
                "{}/{}={}",
                result.policy.key(),
                result.rule,
                result.status.as_str()
            )
        })
        .collect();
    if others.len() > MAX_OTHERS {
        entries.push(format!("+{}", others.len() - MAX_OTHERS));
    }
    entries.join(",")
}

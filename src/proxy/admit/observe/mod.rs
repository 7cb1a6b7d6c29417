//! `--observe`: judges a copy of each write, then sends the caller's own whatever was concluded.
//!
//! The copy never comes near a commit, and its failure is only ever a warning.

mod change;
mod outcome;
mod replayable;
mod verdict;
mod write;

use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use tokio_util::task::AbortOnDropHandle;

use super::write::Write;
use super::{Opened, Shared, connect, delete};
use crate::net::server::Body;
use crate::proxy::authenticate::Caller;
use crate::proxy::classify::{Action, Route};
use crate::proxy::headers::add_warnings;
use crate::proxy::refusal::Refusal;
use outcome::ServerOutcome;
use replayable::ReplayableBody;
use verdict::{Observation, ObservedVerdict};

/// How long a write is held back for the sake of a verdict that changes nothing.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn pass(
    shared: &Arc<Shared>,
    request: Request<Body>,
    caller: Caller,
    route: &Route,
) -> Result<Response<Body>, Refusal> {
    let (head, body) = request.into_parts();
    let replayable = ReplayableBody::new(body);
    let copy = Request::from_parts(head.clone(), replayable.reader());
    // A lookup parks its task, and would keep a timer in the same task from firing.
    let judging = tokio::spawn({
        let (shared, caller, route) = (Arc::clone(shared), caller.clone(), route.clone());
        async move { judge(&shared, copy, caller, &route).await }
    });
    let verdict = match tokio::time::timeout(VERDICT_TIMEOUT, AbortOnDropHandle::new(judging)).await
    {
        Ok(Ok(verdict)) => verdict,
        _ => Err(Refusal::NoVerdict(VERDICT_TIMEOUT)),
    };
    let request = Request::from_parts(head, replayable.replay());
    let response = shared.pass(request, caller).await?;
    let wants_object = verdict.as_ref().is_ok_and(ObservedVerdict::mutates);
    let (outcome, mut response) = ServerOutcome::read(response, route, wants_object).await;
    let observation = Observation {
        metrics: &shared.parts.metrics,
        route,
        outcome,
    };
    let warnings = match verdict {
        Ok(verdict) => observation.record(&verdict),
        Err(refusal) => observation.record_failure(&refusal),
    };
    add_warnings(response.headers_mut(), &warnings);
    Ok(response)
}

/// No rule runs for a caller whom RBAC refuses.
async fn judge(
    shared: &Shared,
    request: Request<Body>,
    caller: Caller,
    route: &Route,
) -> Result<ObservedVerdict, Refusal> {
    let snapshot = (shared.parts.policies.current()).ok_or(Refusal::PoliciesNotLoaded)?;
    let mut resource = None;
    let opened = shared.open(request, caller, route, &snapshot, &mut resource);
    let Opened::Matched(exchange, body) = opened.await? else {
        return Ok(ObservedVerdict::default());
    };
    let judged = match route.action {
        Action::Connect => vec![connect::evaluate(&exchange).await?],
        Action::Delete | Action::DeleteCollection => delete::evaluate(&exchange, body).await?,
        Action::Create | Action::Replace | Action::Patch => {
            let (write, _permits) = Write::read(&exchange, body).await?;
            return write.observe().await;
        }
    };
    Ok(ObservedVerdict {
        judged,
        ..ObservedVerdict::default()
    })
}

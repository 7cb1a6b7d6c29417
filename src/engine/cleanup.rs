//! Decides whether a cleanup or deleting policy deletes an object: a pass means that it does.

use std::sync::Arc;

use super::cel;
use super::result::{RuleResult, Status};
use super::rule::Response;
use super::scope::Frame;
use crate::policy::{Cleanup, CleanupConditions, ConditionUse, Exception};

pub(super) fn evaluate(
    cleanup: &Cleanup,
    frame: &Frame,
    exceptions: &[Arc<Exception>],
) -> Response {
    let run = frame.run;
    // Elsewhere an exception that fails does not apply. Here that would delete what it protects.
    for exception in exceptions.iter().filter(|it| !it.has_expired()) {
        let mut outcome = Ok(false);
        run.explain_exception(exception, || {
            outcome = cel::spares(run, exception);
            outcome == Ok(true)
        });
        match outcome {
            Ok(false) => {}
            Ok(true) => return Response::skipped_for(&[exception]),
            Err(cause) => return Response::error(&format!("exception {}", exception.key), cause),
        }
    }
    let holds = match &cleanup.conditions {
        CleanupConditions::Classic(conditions) => {
            let frame = frame.for_target(run.request.object(), &run.rule.context);
            let decision = frame.all().decide(conditions, ConditionUse::Mutate);
            (decision.map(|it| it.holds)).map_err(|error| error.to_string())
        }
        CleanupConditions::Cel(program) => cel::all_hold(run, program),
    };
    match holds {
        Ok(true) => Response::pass(run),
        Ok(false) => Response::new(Status::Fail, "the conditions spare this resource"),
        Err(cause) => Response::error("failed to evaluate conditions", cause),
    }
}

impl RuleResult {
    pub(crate) fn deletes(&self) -> bool {
        self.policy.key().kind.deletes() && self.status == Status::Pass
    }
}

//! Runs a `validate.cel` rule or a ValidatingPolicy. Only the first failure is reported.

use super::host::RuleHost;
use super::{ExpressionError, conditions_hold, params, properties, text, unmatched};
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::run::Run;
use crate::expr::cel::Evaluator;
use crate::policy::{CelCheck, CelValidation, Exception};

const UNMET: &str = "cel preconditions not met";

pub(in crate::engine) fn validate(
    check: &CelCheck,
    run: &Run,
    exceptions: &[&Exception],
) -> Response {
    let host = RuleHost::new(run, exceptions);
    if run.policy.key().kind.is_cel() {
        return validating_policy(check, &host);
    }
    let Some(params) = &check.params else {
        return rule(check, &host);
    };
    let found = match params::find(&host, params) {
        Ok(found) => found,
        Err(error) => return Response::error("error in parameterized resource", error),
    };
    let mut outcome = if found.is_empty() {
        Response::pass(run)
    } else {
        Response::new(Status::Skip, UNMET)
    };
    for params in &found {
        let mut host = RuleHost::new(run, exceptions);
        host.params = params;
        let response = rule(check, &host);
        match response.status {
            Status::Fail | Status::Error => return response,
            Status::Pass => outcome = response,
            Status::Skip => {}
        }
    }
    outcome
}

fn validating_policy(check: &CelCheck, host: &RuleHost) -> Response {
    let evaluator = host.evaluator(&check.program);
    unmatched(host.run, &check.program, &evaluator).unwrap_or_else(|| {
        run_validations(check, host.run, &evaluator).unwrap_or_else(ExpressionError::response)
    })
}

/// Here Kyverno reports an expression's error as a violation.
fn rule(check: &CelCheck, host: &RuleHost) -> Response {
    let evaluator = host.evaluator(&check.program);
    let response = match conditions_hold(host.run, &check.program, &evaluator) {
        Ok(true) => run_validations(check, host.run, &evaluator),
        Ok(false) => Ok(Response::new(Status::Skip, UNMET)),
        Err((_, failure)) => Err(failure),
    };
    response.unwrap_or_else(|failure| match failure.is_limit {
        true => Response::new(Status::Error, failure.message),
        false => Response::new(Status::Fail, failure.message),
    })
}

pub(super) fn run_validations<'a>(
    check: &'a CelCheck,
    run: &Run,
    evaluator: &Evaluator<'a>,
) -> Result<Response, ExpressionError> {
    let properties = || properties(run, &check.annotations, evaluator);
    for validation in &check.validations {
        let expression = &validation.expression;
        let holds = evaluator.holds(expression);
        run.explain(|steps| steps.expression(("validation", ""), evaluator, expression, &holds));
        if !holds.map_err(|error| ExpressionError::new(run, expression, error))? {
            // Nothing that goes wrong from here on may turn the violation into an error.
            let mut response = Response::new(Status::Fail, message(validation, run, evaluator));
            response.properties = properties().unwrap_or_default();
            return Ok(response);
        }
    }
    Ok(Response {
        properties: properties()?,
        ..Response::pass(run)
    })
}

fn message<'a>(validation: &'a CelValidation, run: &Run, evaluator: &Evaluator<'a>) -> String {
    let computed = (validation.message_expression.as_ref()).map(|source| text(evaluator, source));
    match computed.transpose().map_err(|error| run.censor(error)) {
        Ok(Some(text)) if !text.is_empty() => text,
        Err(error) if run.policy.key().kind.is_cel() => {
            format!("failed to evaluate message expression: {error}")
        }
        _ => validation.message.clone(),
    }
}

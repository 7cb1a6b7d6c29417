//! Runs the parts of a rule that are written in CEL.

mod host;
mod mutate;
mod params;
mod validate;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use self::host::World;
pub(super) use self::host::version_path;
pub(super) use self::mutate::mutate;
pub(super) use self::validate::validate;
use super::result::Status;
use super::rule::Finding;
use super::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::{Evaluator, Expression};
use crate::policy::{Exception, Exemption, FailurePolicy, Program};

/// The property of a result that names the match condition whose error it is.
pub(super) const FAILED_CONDITION: &str = "matchCondition";

/// An expression that had no value.
struct Failure {
    /// In the API server's words.
    message: String,
    is_limit: bool,
}

impl Failure {
    fn new(run: &Run, expression: &Expression, error: EvalError) -> Self {
        let source: Vec<&str> = expression.as_str().split_whitespace().collect();
        Self {
            is_limit: matches!(error, EvalError::Limit(_)),
            message: format!(
                "expression '{}' resulted in error: {}",
                source.join(" "),
                run.censor(error)
            ),
        }
    }
}

/// Whether all of a program's conditions hold. One that is false outweighs another's error, which
/// comes with the name of its condition.
fn conditions_hold<'a>(
    run: &Run,
    program: &'a Program,
    evaluator: &Evaluator<'a>,
) -> Result<bool, (&'a str, Failure)> {
    let mut first_error = None;
    for (name, condition) in &program.conditions {
        let holds = evaluator.holds(condition);
        let place = ("matchCondition", name.as_str());
        run.explain(|scribe| scribe.expression(place, evaluator, condition, &holds));
        match holds {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(error) => {
                first_error
                    .get_or_insert_with(|| (name.as_str(), Failure::new(run, condition, error)));
            }
        }
    }
    first_error.map_or(Ok(true), Err)
}

fn condition_error((name, failure): (&str, Failure)) -> Finding {
    Finding {
        properties: [(FAILED_CONDITION.to_owned(), name.to_owned())].into(),
        ..Finding::new(Status::Error, failure.message)
    }
}

/// The skip or error with which the match conditions of a CEL policy end it.
fn unmatched<'a>(run: &Run, program: &'a Program, evaluator: &Evaluator<'a>) -> Option<Finding> {
    match conditions_hold(run, program, evaluator) {
        Ok(true) => None,
        Ok(false) => Some(Finding::new(Status::Skip, "skip")),
        Err((_, failure))
            if run.policy.failure_policy() == FailurePolicy::Ignore && !failure.is_limit =>
        {
            Some(Finding::new(Status::Skip, failure.message))
        }
        Err(error) => Some(condition_error(error)),
    }
}

/// Whether the `matchConditions` of a ClusterPolicy or Policy let the request in.
pub(super) fn passes_gate(run: &Run) -> Result<bool, Finding> {
    let Some(gate) = run.policy.gate() else {
        return Ok(true);
    };
    let world = World::new(run, &[]);
    conditions_hold(run, gate, &world.evaluator(gate)).map_err(condition_error)
}

/// An exception that cannot be evaluated does not apply. The right to write one gives no lookups
/// beyond its namespace.
pub(super) fn exempts(run: &Run, exception: &Exception, exemption: &Exemption) -> bool {
    let world = World::confined_to(exception.key.namespace.as_deref(), run);
    let evaluator = world.evaluator(&exemption.program);
    let is_payload = run.request.target().resource.is_empty();
    exemption.is_for_payloads.is_none_or(|it| it == is_payload)
        && conditions_hold(run, &exemption.program, &evaluator).unwrap_or(false)
}

/// The finding of a CEL policy from which `exceptions` exempt the request in full.
pub(super) fn excepted(exceptions: &[&Exception]) -> Finding {
    let exemptions = || {
        exceptions
            .iter()
            .filter_map(|exception| exception.exemption.as_ref())
    };
    let (status, verb) = if exemptions().all(|exemption| exemption.counts_as_pass) {
        (Status::Pass, "passed")
    } else {
        (Status::Skip, "skipped")
    };
    let mut finding = Finding::excepted(exceptions);
    let keys: Vec<String> = finding.exceptions.iter().map(ToString::to_string).collect();
    finding.status = status;
    finding.message = format!(
        "rule is {verb} due to policy exception: {}",
        keys.join(", ")
    )
    .into();
    for (name, value) in exemptions().flat_map(|exemption| &exemption.properties) {
        finding
            .properties
            .entry(name.clone())
            .or_insert_with(|| value.clone());
    }
    finding
}

fn pass(run: &Run) -> Finding {
    Finding::new(Status::Pass, Arc::clone(&run.rule.pass_message))
}

/// The text of an expression that gives a string, or null for none.
fn text<'a>(evaluator: &Evaluator<'a>, expression: &'a Expression) -> Result<String, EvalError> {
    match evaluator.json(expression)? {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Null => Ok(String::new()),
        _ => Err(EvalError::Other("the result is not a string".to_owned())),
    }
}

/// The `auditAnnotations` that are not empty.
fn properties<'a>(
    run: &Run,
    annotations: &'a [(String, Expression)],
    evaluator: &Evaluator<'a>,
) -> Result<BTreeMap<String, String>, Failure> {
    let mut properties = BTreeMap::new();
    for (key, expression) in annotations {
        let value =
            text(evaluator, expression).map_err(|error| Failure::new(run, expression, error))?;
        if !value.is_empty() {
            properties.insert(key.clone(), value);
        }
    }
    Ok(properties)
}

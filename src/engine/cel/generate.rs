//! Runs a GeneratingPolicy.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::host::RuleHost;
use super::{ExpressionError, properties, unmatched};
use crate::engine::effect::Downstream;
use crate::engine::generate::BackgroundError;
use crate::engine::lookups::MAX_LISTED;
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::Evaluator;
use crate::k8s::credential;
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, is_one_segment};
use crate::policy::{CelEntry, CelGeneration, CelTemplate, Exception};

/// As in Kyverno, what came before an error is still generated.
pub(in crate::engine) fn generate(
    generation: &CelGeneration,
    run: &Run,
    exceptions: &[&Exception],
) -> Response {
    let host = RuleHost::new(run, exceptions);
    let evaluator = host.evaluator(&generation.program);
    let response = unmatched(run, &generation.program, &evaluator).unwrap_or_else(|| {
        match run_entries(generation, &host, &evaluator) {
            Ok(properties) => Response {
                properties,
                ..Response::pass(run)
            },
            Err(failure) => Response::new(Status::Error, failure.message),
        }
    });
    // `||` and the like can hide a failure, and what is then missing must not count as unwanted.
    let response = match host.failure.take() {
        Some(error) if response.status != Status::Error => {
            Response::error("the policy was not evaluated in full", run.censor(error))
        }
        _ => response,
    };
    let mut all = host.generated.take();
    // The last word on an object stands.
    let mut seen = HashSet::new();
    all.reverse();
    all.retain(|it| seen.insert(ObjectReference::to(&it.object)));
    all.reverse();
    response.generating(all)
}

fn run_entries<'a>(
    generation: &'a CelGeneration,
    host: &RuleHost,
    evaluator: &Evaluator<'a>,
) -> Result<BTreeMap<String, String>, ExpressionError> {
    let run = host.run;
    for entry in &generation.entries {
        match entry {
            CelEntry::Expression(expression) => {
                let failure = |error| ExpressionError::new(run, expression, error);
                evaluator.holds(expression).map_err(failure)?;
            }
            CelEntry::Template(template) => {
                let documents = render(template, run, evaluator)?;
                (host.collect(None, documents)).map_err(|error| in_template(run, error))?;
            }
        }
    }
    properties(run, &generation.annotations, evaluator)
}

fn in_template(run: &Run, error: EvalError) -> ExpressionError {
    ExpressionError {
        is_limit: matches!(error, EvalError::Limit(_)),
        message: format!("a template resulted in error: {}", run.censor(error)),
    }
}

fn render<'a>(
    template: &'a CelTemplate,
    run: &Run,
    evaluator: &Evaluator<'a>,
) -> Result<Value, ExpressionError> {
    let inner = |template| render(template, run, evaluator);
    match template {
        CelTemplate::Scalar(value) => Ok(value.clone()),
        CelTemplate::Expression(expression) => (evaluator.json(expression))
            .map_err(|error| ExpressionError::new(run, expression, error)),
        CelTemplate::List(items) => items.iter().map(inner).collect(),
        CelTemplate::Map(fields) => {
            let field = |(key, field): &'a (String, _)| Ok((key.clone(), inner(field)?));
            fields.iter().map(field).collect()
        }
        CelTemplate::Joined(parts) => {
            let mut joined = String::new();
            for part in parts {
                let added = match inner(part)? {
                    Value::String(text) => run.budget.append(&mut joined, &text),
                    scalar @ (Value::Bool(_) | Value::Number(_)) => {
                        run.budget.append(&mut joined, &scalar.to_string())
                    }
                    _ => {
                        invalid("a placeholder within text must give a string, a number or a bool")
                    }
                };
                added.map_err(|error| match part {
                    CelTemplate::Expression(source) => ExpressionError::new(run, source, error),
                    _ => in_template(run, error),
                })?;
            }
            Ok(joined.into())
        }
    }
}

fn invalid<T>(cause: impl Into<String>) -> Result<T, EvalError> {
    Err(EvalError::Other(cause.into()))
}

impl RuleHost<'_> {
    /// Takes an object, a list of them, or a List. `namespace` overrides theirs, unless it is empty.
    pub(super) fn collect(
        &self,
        namespace: Option<&str>,
        mut objects: Value,
    ) -> Result<(), EvalError> {
        if text(&objects, "/kind").ends_with("List")
            && let Some(items) = objects.get_mut("items")
        {
            objects = items.take();
        }
        if let Value::Array(all) = objects {
            return (all.into_iter()).try_for_each(|object| self.collect(namespace, object));
        }
        (self.run.holds_credential).update(|it| it || credential::in_object(&objects));
        let given = ObjectReference::to(&objects);
        if given.api_version.is_empty() || given.kind.is_empty() || !is_one_segment(&given.name) {
            return invalid("a generated object needs apiVersion, kind and a valid metadata.name");
        }
        let kind = self.lookups.stored_kind(&given.api_version, &given.kind)?;
        let own = self.lookups.namespace();
        let namespace = match namespace {
            Some("") => own.unwrap_or(&given.namespace),
            Some(namespace) => namespace,
            None if given.namespace.is_empty() => own.unwrap_or_default(),
            None => &given.namespace,
        };
        let namespace = self.lookups.place(&kind, namespace)?;
        if !namespace.is_empty() && !is_one_segment(namespace) {
            return invalid("the namespace of a generated object is not valid");
        }
        let mut generated = self.generated.borrow_mut();
        if generated.len() >= MAX_LISTED {
            return Err(EvalError::Limit(BackgroundError::TooMany.to_string()));
        }
        let identity = ObjectReference::new(&kind.api_version, &kind.kind, namespace, &given.name);
        if text(&objects, "/metadata/resourceVersion").is_empty() {
            generated.push(Downstream::new(objects, &identity));
        } else if given.namespace != namespace {
            generated.push(Downstream::copy_of(objects, &identity));
        }
        Ok(())
    }
}

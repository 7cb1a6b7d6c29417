//! Runs a MutatingPolicy.

use std::cell::OnceCell;

use serde_json::Value;

use super::host::RuleHost;
use super::{ExpressionError, properties, unmatched};
use crate::engine::effect::Effect;
use crate::engine::lookups::LookupError;
use crate::engine::mutate::MutationError;
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::run::Run;
use crate::k8s::json::nested;
use crate::k8s::patch::{PatchError, apply, json};
use crate::k8s::pointer::{items, text};
use crate::policy::{CelMutation, Exception, PatchType, is_in_pod_template};

pub(in crate::engine) fn mutate(
    mutation: &CelMutation,
    run: &Run,
    exceptions: &[&Exception],
) -> Response {
    let mutator = CelMutator {
        mutation,
        host: RuleHost::new(run, exceptions),
        definition: OnceCell::new(),
    };
    let (mut response, changed) = match mutator.run(run.request.object()) {
        Ok(done) => done,
        Err(error @ MutationError::Patch(_)) if mutator.is_json_copy() => {
            return left_to_pods(&error.response(run).message);
        }
        Err(error) => return error.response(run),
    };
    // The Pods made from a template are mutated too, so a patch must be one that can run twice.
    if let Some(once) = changed.as_ref().filter(|_| mutator.is_json_copy())
        && !matches!(mutator.run(once), Ok((_, None)))
    {
        return left_to_pods("its JSON patch would act a second time on each Pod");
    }
    response.effects.extend(changed.map(Effect::PatchAdmitted));
    response
}

/// The response and the changed object, for a stored one whose conditions have been tested.
pub(super) fn patch_target<'a>(
    mutation: &'a CelMutation,
    host: RuleHost<'a>,
) -> Result<(Response, Option<Value>), Response> {
    let (run, definition) = (host.run, OnceCell::new());
    let mutator = CelMutator {
        mutation,
        host,
        definition,
    };
    mutator
        .run(run.request.object())
        .map_err(|error| error.response(run))
}

fn left_to_pods(cause: &str) -> Response {
    let message = format!("the policy is applied to Pods only, not to this template: {cause}");
    Response::new(Status::Skip, message)
}

impl From<ExpressionError> for MutationError {
    fn from(failure: ExpressionError) -> Self {
        Self::Other(failure.message)
    }
}

struct CelMutator<'a> {
    mutation: &'a CelMutation,
    host: RuleHost<'a>,
    /// The CRD of a custom resource, read only when a list must be merged.
    definition: OnceCell<Result<Value, LookupError>>,
}

impl CelMutator<'_> {
    /// Whether this is a copy for controllers that has a JSON patch.
    fn is_json_copy(&self) -> bool {
        !self.host.run.rule.pod_template.is_empty()
            && self
                .mutation
                .patches
                .iter()
                .any(|(kind, _)| *kind == PatchType::Json)
    }

    /// The response, and the object if it changed.
    fn run(&self, original: &Value) -> Result<(Response, Option<Value>), MutationError> {
        let (program, patches) = (&self.mutation.program, &self.mutation.patches);
        let run = self.host.run;
        // Variables borrow from the version that they first saw, so every version is kept.
        let versions = vec![OnceCell::new(); patches.len()];
        let evaluator = self.host.evaluator(program);
        evaluator.set_object(original);
        if !run.rule.body.has_triggers()
            && let Some(response) = unmatched(run, program, &evaluator)
        {
            return Ok((response, None));
        }
        let mut object = original;
        for ((kind, expression), version) in patches.iter().zip(&versions) {
            let failure = |error| ExpressionError::new(run, expression, error);
            let patch = evaluator.json(expression).map_err(failure)?;
            run.explain(|steps| steps.cel_patch(&evaluator, expression, &patch));
            let next = match kind {
                PatchType::ApplyConfiguration => self.apply_configuration(object, patch),
                PatchType::Json => self.json_patch(object, patch),
            };
            let next = next.map_err(|error| MutationError::Patch(error.to_string()))?;
            if let Some(next) = next {
                run.budget.spend_copy(&next).map_err(failure)?;
                object = version.get_or_init(|| next);
                evaluator.set_object(object);
            }
        }
        let response = Response {
            properties: properties(run, &self.mutation.annotations, &evaluator)?,
            ..Response::pass(run)
        };
        Ok((response, (object != original).then(|| object.clone())))
    }

    fn apply_configuration(
        &self,
        object: &Value,
        patch: Value,
    ) -> Result<Option<Value>, PatchError> {
        let patch = match patch {
            Value::Object(fields) if fields.is_empty() => return Ok(None),
            Value::Object(_) => nested(patch, &self.host.run.rule.pod_template),
            _ => return malformed("the expression must give an Object"),
        };
        let options = apply::ApplyOptions {
            replaces_lists: self.mutation.replaces_lists,
            custom_schema: &|| self.custom_schema(),
        };
        apply::merge(object, &patch, &options).map(Some)
    }

    /// Null where no definition is known, so that no list has a merge key.
    fn custom_schema(&self) -> Result<&Value, PatchError> {
        let Run { request, facts, .. } = self.host.run;
        let target = request.target();
        let read = || facts.definition(target);
        let definition = match self.definition.get_or_init(read) {
            Ok(definition) => definition,
            Err(LookupError::NotFound(_)) => &Value::Null,
            Err(error) => return malformed(&format!("cannot read the schema: {error}")),
        };
        let mut versions = items(definition, "/spec/versions").iter();
        let version = versions.find(|version| text(version, "/name") == target.version);
        let schema = version.and_then(|version| version.pointer("/schema/openAPIV3Schema"));
        Ok(schema.unwrap_or(&Value::Null))
    }

    fn json_patch(&self, object: &Value, patch: Value) -> Result<Option<Value>, PatchError> {
        let Value::Array(mut operations) = patch else {
            return malformed("the expression must give a list of JSONPatch");
        };
        let template = &self.host.run.rule.pod_template;
        let maps = operations.iter_mut().filter_map(Value::as_object_mut);
        for (key, field) in maps.flatten().filter(|_| !template.is_empty()) {
            if let ("path" | "from", Value::String(pointer)) = (key.as_str(), field) {
                if !is_in_pod_template(pointer) {
                    return malformed("a path is not under /spec or /metadata");
                }
                pointer.insert_str(0, &format!("/{}", template.join("/")));
            }
        }
        json::apply_strictly(object, &operations)
    }
}

fn malformed<T>(cause: &str) -> Result<T, PatchError> {
    Err(PatchError::Malformed(cause.to_owned()))
}

//! Works out the downstreams of a generate rule.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::{Value, json};

use super::effect::{Downstream, Effect};
use super::lookups::{Confined, LookupError, MAX_LISTED};
use super::result::Status;
use super::rule::{Response, SUBSTITUTION};
use super::scope::{Frame, View, elements};
use crate::expr::EvalError;
use crate::expr::glob::Glob;
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, is_one_segment};
use crate::policy::{
    ConditionUse, Content, Downstreams, Exception, ForEach, GeneratePattern, Generation,
    GenerationBody, Text, Tree, split_kind,
};

/// How many errors of a `foreach` go into its message.
const MAX_ERRORS_SHOWN: usize = 3;

#[derive(Debug, thiserror::Error)]
pub(super) enum BackgroundError {
    #[error("{SUBSTITUTION}: {0}")]
    Substitution(#[from] EvalError),
    #[error(transparent)]
    Lookup(#[from] LookupError),
    #[error("failed to evaluate {0}: {1}")]
    Evaluation(&'static str, EvalError),
    #[error("failed to read the source {0}: {1}")]
    Source(String, LookupError),
    #[error("the `{0}` is empty or not valid once its variables are filled in")]
    Invalid(&'static str),
    #[error("the rule yields more than the limit of {MAX_LISTED} objects")]
    TooMany,
}

pub(super) fn evaluate(
    generation: &Generation,
    frame: &Frame,
    exceptions: &[&Exception],
) -> Response {
    let (mut made, mut errors) = (Vec::new(), Vec::new());
    match &generation.body {
        GenerationBody::Cel(cel) => return super::cel::generate(cel, frame.run, exceptions),
        GenerationBody::Pattern(pattern) => {
            errors.extend(generate(pattern, frame.all(), &mut made).err());
        }
        GenerationBody::ForEach(entries) => {
            for (each, pattern) in entries {
                let listed = for_each(each, pattern, frame, &mut made, &mut errors);
                errors.extend(listed.err());
            }
        }
    }
    // Kyverno writes them in turn, so of two with one name the later stands only by overwriting.
    let mut seen = HashSet::new();
    let mut is_first = |it: &Downstream| seen.insert(ObjectReference::to(&it.object));
    if generation.synchronize {
        made = Vec::from_iter(made.into_iter().rev().filter(is_first));
        made.reverse();
    } else {
        made.retain(&mut is_first);
    }
    let shown = errors
        .iter()
        .take(MAX_ERRORS_SHOWN)
        .map(ToString::to_string);
    let status = match errors.is_empty() {
        true => Status::Pass,
        false => Status::Error,
    };
    Response::new(status, Vec::from_iter(shown).join("; ")).generating(made)
}

impl Response {
    pub(super) fn generating(mut self, made: Vec<Downstream>) -> Self {
        if !made.is_empty() {
            let listed = Vec::from_iter(
                made.iter()
                    .map(|it| ObjectReference::to(&it.object).described()),
            )
            .join("; ");
            (self.properties).insert("generated-resources".to_owned(), listed);
        }
        self.effects = made.into_iter().map(Effect::Generate).collect();
        self
    }
}

/// An element that fails adds to `errors`, and stops no other.
fn for_each(
    each: &ForEach,
    pattern: &GeneratePattern,
    frame: &Frame,
    made: &mut Vec<Downstream>,
    errors: &mut Vec<BackgroundError>,
) -> Result<(), BackgroundError> {
    let view = frame.all().for_query(&each.list);
    let list = (view.list(&each.list)).map_err(|it| BackgroundError::Evaluation("list", it))?;
    for (index, element) in elements(&list) {
        frame.run.budget.spend(1)?;
        if made.len() >= MAX_LISTED {
            return Err(BackgroundError::TooMany);
        }
        let frame = frame.for_element(each, index, &element);
        let view = frame.all();
        let outcome = match view.decide(&each.preconditions, ConditionUse::Mutate) {
            Ok(decision) if decision.holds => generate(pattern, view, made),
            Ok(_) => Ok(()),
            Err(error) => Err(BackgroundError::Evaluation("preconditions", error)),
        };
        errors.extend(outcome.err().filter(|_| errors.len() < MAX_ERRORS_SHOWN));
    }
    Ok(())
}

impl View<'_> {
    pub(super) fn text_or_empty(&self, text: Option<&Text>) -> Result<String, EvalError> {
        text.map_or(Ok(String::new()), |it| self.text(it).map(Cow::into_owned))
    }

    pub(super) fn tree_or_null(&self, tree: Option<&Tree>) -> Result<Value, EvalError> {
        tree.map_or(Ok(Value::Null), |it| self.tree(it).map(Cow::into_owned))
    }

    /// Null would otherwise be written out as `null`, which is a valid name.
    fn name(&self, text: Option<&Text>, field: &'static str) -> Result<String, BackgroundError> {
        match text.map(|text| self.value(text)).transpose()?.as_deref() {
            None => Ok(String::new()),
            Some(Value::String(name)) if name.is_empty() && field == "namespace" => {
                Ok(String::new())
            }
            Some(Value::String(name)) if is_one_segment(name) => Ok(name.clone()),
            Some(_) => Err(BackgroundError::Invalid(field)),
        }
    }
}

fn generate(
    pattern: &GeneratePattern,
    view: View,
    made: &mut Vec<Downstream>,
) -> Result<(), BackgroundError> {
    let (lookups, budget) = (Confined::new(view.run()), &view.run().budget);
    let namespace = view.name(pattern.namespace.as_ref(), "namespace")?;
    match &pattern.downstreams {
        Downstreams::One {
            api_version,
            kind,
            name,
            content,
        } => {
            let api_version = view.text_or_empty(api_version.as_ref())?;
            let kind = lookups.stored_kind(&api_version, &view.text(kind)?)?;
            let namespace = lookups.place(&kind, &namespace)?;
            let name = view.name(Some(name), "name")?;
            let identity = ObjectReference::new(&kind.api_version, &kind.kind, namespace, &name);
            let downstream = match &**content {
                Content::Bare => Downstream {
                    is_bare: true,
                    ..Downstream::new(json!({}), &identity)
                },
                Content::Data(data) => match view.tree(data)?.into_owned() {
                    data @ Value::Object(_) => Downstream::new(data, &identity),
                    _ => return Err(BackgroundError::Invalid("data")),
                },
                Content::Clone { namespace, name } => {
                    let namespace = view.name(namespace.as_ref(), "namespace")?;
                    let source = ObjectReference {
                        namespace: lookups.place(&kind, &namespace)?.to_owned(),
                        name: view.name(Some(name), "name")?,
                        ..identity.clone()
                    };
                    if source == identity {
                        return Ok(());
                    }
                    let found = lookups.stored(&kind, &source.namespace, &source.name, "");
                    let named = || format!("{} {}", source.kind, source.path());
                    let found = found.map_err(|error| BackgroundError::Source(named(), error))?;
                    Downstream::copy_of(found, &identity)
                }
            };
            budget.spend_copy(&downstream.object)?;
            made.push(downstream);
        }
        Downstreams::CloneList {
            namespace: from,
            kinds,
            selector,
        } => {
            let from = view.name(from.as_ref(), "namespace")?;
            let selector = view.tree_or_null(selector.as_ref())?;
            for entry in kinds {
                let entry = view.text(entry)?;
                let (api_version, kind) = split_kind(&entry);
                let kind = lookups.stored_kind(api_version, kind)?;
                let (from, to) = (
                    lookups.place(&kind, &from)?,
                    lookups.place(&kind, &namespace)?,
                );
                if from == to {
                    continue;
                }
                let (from, any) = (Glob::literal(from), Glob::new("*"));
                let sources = (lookups.list_stored(&kind, &from, &any, &selector))
                    .map_err(|error| BackgroundError::Source(entry.to_string(), error))?;
                for source in sources {
                    budget.spend_copy(&source)?;
                    let name = text(&source, "/metadata/name");
                    let identity = ObjectReference::new(&kind.api_version, &kind.kind, to, name);
                    made.push(Downstream::copy_of(source, &identity));
                }
            }
        }
    }
    Ok(())
}

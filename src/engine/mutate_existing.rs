//! Works out the patches of a mutate rule with `targets`.

use std::sync::Arc;

use std::collections::HashSet;

use serde_json::Value;

use super::effect::Effect;
use super::generate::BackgroundError;
use super::lookups::{Confined, StoredKind};
use super::mutate::{self, NO_PATCHES};
use super::result::Status;
use super::rule::{Response, unmet};
use super::scope::{Frame, View};
use crate::expr::glob::Glob;
use crate::k8s::reference::ObjectReference;
use crate::policy::{ConditionUse, Exception, ExistingMutation, Mutation, TargetSelector, Text};

/// `None` if there is no target.
pub(super) fn evaluate(
    existing: &ExistingMutation,
    frame: &Frame,
    exceptions: &[Arc<Exception>],
) -> Option<Response> {
    match existing {
        ExistingMutation::Cel(targets) => {
            super::cel::mutate_existing(targets, frame.run, exceptions)
        }
        ExistingMutation::Classic { targets, mutation } => {
            let mut responses = Vec::new();
            for selector in targets {
                if let Err(error) = patch_all(selector, mutation, frame, &mut responses) {
                    responses.push(Response::error("failed to load the targets", error));
                }
            }
            Response::of_targets(responses)
        }
    }
}

fn patch_all(
    selector: &TargetSelector,
    mutation: &Mutation,
    frame: &Frame,
    responses: &mut Vec<Response>,
) -> Result<(), BackgroundError> {
    let (view, lookups) = (frame.all(), Confined::new(frame.run));
    let written = view.text(&selector.kind)?;
    let (kind, subresource) = written.split_once('/').unwrap_or((&written, ""));
    let kind = lookups.stored_kind(&view.text_or_empty(selector.api_version.as_ref())?, kind)?;
    let is_patch = |it: &&Response| matches!(&*it.effects, [Effect::Patch { subresource: own, .. }] if own == subresource);
    let earlier = responses.iter().filter(is_patch);
    let patched: HashSet<_> = earlier.filter_map(|it| it.target.clone()).collect();
    for stored in find(selector, &kind, view)? {
        let target = ObjectReference::to(&stored);
        // A second patch of the same version could only conflict with the first.
        if patched.contains(&target) {
            continue;
        }
        frame.run.begin_target(&stored);
        // The other subresources that can be patched show the object itself.
        let scale = (subresource == "scale")
            .then(|| lookups.stored(&kind, &target.namespace, &target.name, subresource));
        let patched = match scale.transpose() {
            Ok(scale) => patch(selector, mutation, frame, scale.as_ref().unwrap_or(&stored)),
            Err(error) => Err(Response::error("failed to load the target", error)),
        };
        let response = match patched {
            Ok(patched) => {
                let message = mutate::message(&target.kind, &target.namespace, &target.name);
                Response::new(Status::Pass, message).patching(stored, patched, subresource)
            }
            Err(response) => response,
        };
        responses.push(Response {
            target: Some(Box::new(target)),
            ..response
        });
    }
    Ok(())
}

impl Response {
    pub(super) fn patching(mut self, stored: Value, patched: Value, subresource: &str) -> Self {
        (self.properties).insert(
            "patched-target".to_owned(),
            ObjectReference::to(&stored).described(),
        );
        self.target = Some(Box::new(ObjectReference::to(&stored)));
        self.effects = vec![Effect::Patch {
            stored,
            patched,
            subresource: subresource.to_owned(),
        }];
        self
    }
}

fn find(
    selector: &TargetSelector,
    kind: &StoredKind,
    view: View,
) -> Result<Vec<Value>, BackgroundError> {
    let lookups = Confined::new(view.run());
    let name = glob(view, selector.name.as_ref(), "name")?;
    let namespace = match (&selector.namespace, lookups.namespace()) {
        _ if !kind.is_namespaced => Glob::literal(""),
        (None, Some(own)) => Glob::literal(own),
        (written, _) => glob(view, written.as_ref(), "namespace")?,
    };
    if namespace.is_literal() && name.is_literal() {
        let found = lookups.stored(kind, namespace.as_str(), name.as_str(), "")?;
        return Ok(vec![found]);
    }
    let labels = view.tree_or_null(selector.selector.as_ref())?;
    Ok(lookups.list_stored(kind, &namespace, &name, &labels)?)
}

/// Only the author can ask for all, by a wildcard or by leaving the field empty.
fn glob(view: View, text: Option<&Text>, field: &'static str) -> Result<Glob, BackgroundError> {
    let Some(text) = text else {
        return Ok(Glob::new("*"));
    };
    let (value, provenance) = (view.value(text)?, view.provenance(&text.reads));
    match value.as_str() {
        Some("") if !provenance.request => Ok(Glob::new("*")),
        Some("") | None => Err(BackgroundError::Invalid(field)),
        Some(pattern) if provenance.has_only_authored_wildcards() => Ok(Glob::new(pattern)),
        Some(name) => Ok(Glob::literal(name)),
    }
}

/// The changed object, or the skip or error that this target ends in.
fn patch(
    selector: &TargetSelector,
    mutation: &Mutation,
    frame: &Frame,
    target: &Value,
) -> Result<Value, Response> {
    let frame = frame.for_target(target, &selector.context);
    if let Some(unmet) = unmet(&frame, &selector.preconditions, ConditionUse::Mutate) {
        return Err(unmet);
    }
    match mutate::apply(mutation, &frame, target) {
        Ok(Some(patched)) if let Some(error) = mutate::changed_identity(target, &patched) => {
            Err(error)
        }
        Ok(Some(patched)) if patched != *target => Ok(patched),
        Ok(_) => Err(Response::new(Status::Skip, NO_PATCHES)),
        Err(error) => Err(error.response(frame.run)),
    }
}

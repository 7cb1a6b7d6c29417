//! Picks the rules for a request and runs them, across the versions of its resource.
//!
//! Admission converts an object to the version that a rule names. We can do so only where the
//! versions share their fields, or by reading an object that is being deleted.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::cluster::api::{ApiError, Collection, api_version, escape, items, text};
use crate::cluster::discovery::{Origin, Resource};
use crate::engine::{self, Gvk, Request, RequestParts, RuleResult, UserInfo};
use crate::gate::Gate;
use crate::policy::{Footprint, Operation, PolicySet, Selection, Target};

/// What is known of a request before its body is read.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub(crate) gate: &'a Gate,
    pub(crate) set: &'a PolicySet,
    pub(crate) collection: Collection<'a>,
    pub(crate) subresource: &'a str,
    /// `None` where the body will give the name.
    pub(crate) name: Option<&'a str>,
    pub(crate) resource: &'a Resource,
}

/// Each rule under the first version that it matches, starting with the request's own.
pub(crate) struct Rules<'a>(Vec<(&'a str, Selection<'a>)>);

impl Rules<'_> {
    /// What the rules read. `None` if one of them names another version than `version`.
    pub(crate) fn footprints_in(&self, version: &str) -> Option<Vec<Arc<Footprint>>> {
        let selections = self.0.iter();
        let is_own = selections.clone().all(|(named, _)| *named == version);
        is_own.then(|| {
            selections
                .flat_map(|(_, selection)| selection.footprints().cloned())
                .collect()
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn mutates(&self) -> bool {
        self.0.iter().any(|(_, selection)| selection.mutates())
    }
}

impl<'a> Scope<'a> {
    pub(crate) fn rules(
        &self,
        operation: Operation,
        name: Option<&str>,
        user: Option<&UserInfo>,
    ) -> Rules<'a> {
        let mut target = self.target(operation, self.collection.version, name.unwrap_or_default());
        let exclusions = &self.gate.exclusions;
        let mut found: Vec<(&str, Selection<'_>)> = Vec::new();
        if exclusions.covers(&target, name) || user.is_some_and(|user| exclusions.covers_user(user))
        {
            return Rules(found);
        }
        let others = self.resource.other_versions.iter().map(String::as_str);
        for version in std::iter::once(self.collection.version).chain(others) {
            version.clone_into(&mut target.version);
            let selection = found
                .iter()
                .fold(self.set.select(&target), |rest, (_, seen)| {
                    rest.without(seen)
                });
            if !selection.is_empty() {
                found.push((version, selection));
            }
        }
        Rules(found)
    }

    fn target(&self, operation: Operation, version: &str, name: &str) -> Target {
        let Collection {
            group,
            resource,
            namespace,
            ..
        } = self.collection;
        // Admission gives a Namespace its own name as its namespace.
        let namespace = if (group, resource) == ("", "namespaces") {
            name
        } else {
            namespace
        };
        Target {
            group: group.to_owned(),
            version: version.to_owned(),
            kind: self.resource.kind.clone(),
            resource: resource.to_owned(),
            subresource: self.subresource.to_owned(),
            namespace: namespace.to_owned(),
            operation,
        }
    }

    /// The stored object, read with our own identity: a caller may write what they cannot read.
    pub(crate) async fn stored(
        &self,
        version: &str,
        name: &str,
    ) -> Result<Option<Value>, ApiError> {
        let mut path = Collection {
            version,
            ..self.collection
        }
        .item(name);
        if self.object_kind().kind != self.resource.kind {
            path = format!("{path}/{}", escape(self.subresource));
        }
        match self.gate.cluster.api.find(&path).await {
            Err(error)
                if error.code() == Some(405) && self.resource.origin == Origin::Aggregated =>
            {
                Ok(None)
            }
            found => found,
        }
    }

    /// The kind of the body, which for a subresource need not be the resource's.
    pub(crate) fn object_kind(&self) -> Gvk {
        self.resource
            .subresources
            .get(self.subresource)
            .cloned()
            .unwrap_or_else(|| Gvk {
                group: self.collection.group.to_owned(),
                version: self.collection.version.to_owned(),
                kind: self.resource.kind.clone(),
            })
    }

    fn converts_to(&self, version: &str) -> bool {
        version == self.collection.version
            || self.resource.origin == Origin::Custom { relabels: true }
            || self.object_kind().kind != self.resource.kind
    }
}

/// What admission would be told of one write.
#[derive(Clone)]
pub(crate) struct Facts {
    pub(crate) operation: Operation,
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    pub(crate) options: Value,
    pub(crate) dry_run: bool,
}

/// A request after its rules have run.
pub(crate) struct Judged {
    pub(crate) request: Request,
    pub(crate) results: Vec<RuleResult>,
    /// Warnings that are no rule's result.
    pub(crate) notes: Vec<String>,
    /// A denial that is no rule's result.
    pub(crate) objection: Option<String>,
}

impl Judged {
    pub(crate) fn denial(&self) -> Option<String> {
        engine::denial(&self.request, &self.results).or_else(|| self.objection.clone())
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = engine::warnings(&self.results);
        warnings.extend_from_slice(&self.notes);
        warnings
    }
}

/// A request's scope and its sender.
#[derive(Clone, Copy)]
pub(crate) struct Judge<'a> {
    pub(crate) scope: Scope<'a>,
    pub(crate) user: &'a UserInfo,
}

impl<'a> Judge<'a> {
    pub(crate) fn rules(&self, facts: &Facts) -> Rules<'a> {
        let name = Some(self.name(facts)).filter(|name| !name.is_empty());
        self.scope.rules(facts.operation, name, Some(self.user))
    }

    fn name<'f>(&'f self, facts: &'f Facts) -> &'f str {
        let subject = if facts.object.is_null() {
            &facts.old_object
        } else {
            &facts.object
        };
        self.scope
            .name
            .unwrap_or_else(|| text(subject, "/metadata/name"))
    }

    pub(crate) fn request(&self, version: &str, mut facts: Facts) -> Request {
        let name = self.name(&facts).to_owned();
        let mut object_kind = self.scope.object_kind();
        if version != self.scope.collection.version && object_kind.kind == self.scope.resource.kind
        {
            version.clone_into(&mut object_kind.version);
            relabel(&mut facts.object, &object_kind);
            relabel(&mut facts.old_object, &object_kind);
        }
        Request::new(RequestParts {
            uid: request_uid(),
            target: self.scope.target(facts.operation, version, &name),
            name,
            object_kind,
            user: Some(UserInfo::clone(self.user)),
            dry_run: facts.dry_run,
            object: facts.object,
            old_object: facts.old_object,
            options: facts.options,
        })
    }

    /// The request in the result holds the mutated object.
    pub(crate) fn mutate(&self, mut facts: Facts) -> Judged {
        let own = self.scope.collection.version;
        let mut results = Vec::new();
        let had_token = facts.operation == Operation::Create && has_token_volume(&facts.object);
        for (version, selection) in self.rules(&facts).0 {
            if selection.mutates() && self.scope.converts_to(version) {
                let mut request = self.request(version, facts.clone());
                results.extend(engine::mutate(
                    &selection,
                    &mut request,
                    &self.scope.gate.cluster.lookups,
                ));
                facts.object = request.into_object();
                if version != own {
                    relabel(&mut facts.object, &self.scope.object_kind());
                }
            }
        }
        // The server's own admission runs again after ours, and would put the token back.
        if had_token && !has_token_volume(&facts.object) {
            json_patch::merge(
                &mut facts.object,
                &json!({"spec": {"automountServiceAccountToken": false}}),
            );
        }
        Judged {
            request: self.request(own, facts),
            results,
            notes: Vec::new(),
            objection: None,
        }
    }

    /// `results` are the mutations that came before.
    pub(crate) async fn validate(
        &self,
        facts: Facts,
        results: Vec<RuleResult>,
    ) -> Result<Judged, ApiError> {
        let own = self.scope.collection.version;
        let lookups = &self.scope.gate.cluster.lookups;
        let rules = self.rules(&facts).0;
        let spare = rules
            .iter()
            .any(|(version, _)| *version != own)
            .then(|| facts.clone());
        let mut judged = Judged {
            request: self.request(own, facts),
            results,
            notes: Vec::new(),
            objection: None,
        };
        for (version, selection) in rules {
            let Some(mut facts) = spare.as_ref().filter(|_| version != own).cloned() else {
                judged
                    .results
                    .extend(engine::validate(&selection, &judged.request, lookups));
                continue;
            };
            if !self.scope.converts_to(version) {
                if facts.operation != Operation::Delete {
                    self.demand_version(version, &selection, facts, &mut judged);
                    continue;
                }
                // If it has changed or gone meanwhile, the delete's preconditions will fail.
                let converted = self.scope.stored(version, judged.request.name()).await?;
                facts.old_object = converted.unwrap_or(facts.old_object);
            }
            judged.results.extend(engine::validate(
                &selection,
                &self.request(version, facts),
                lookups,
            ));
        }
        Ok(judged)
    }

    fn demand_version(
        &self,
        version: &str,
        selection: &Selection<'_>,
        facts: Facts,
        judged: &mut Judged,
    ) {
        let (served, kind) = (self.scope.collection, &self.scope.resource.kind);
        let wanted = api_version(served.group, version);
        let sent = api_version(served.group, served.version);
        let lookups = &self.scope.gate.cluster.lookups;
        let matching = engine::matching(selection, &self.request(version, facts), lookups);
        if matching.is_empty() {
            judged.notes.push(format!(
                "Audit rules for {wanted} {kind} do not judge a write in {sent}"
            ));
            return;
        }
        let rules: Vec<String> = matching
            .iter()
            .map(|(policy, rule)| format!("{}/{rule}", policy.key()))
            .collect();
        let message = format!(
            "{} is written for {wanted} {kind}, and kubegate cannot convert from {sent}: send this write as {wanted}",
            rules.join(", ")
        );
        judged.objection = Some(message);
    }
}

/// How the name of the volume that the server adds to a Pod for its token begins.
pub(crate) const TOKEN_VOLUME: &str = "kube-api-access-";

fn has_token_volume(object: &Value) -> bool {
    (text(object, "/apiVersion"), text(object, "/kind")) == ("v1", "Pod")
        && items(object, "/spec/volumes")
            .iter()
            .any(|volume| text(volume, "/name").starts_with(TOKEN_VOLUME))
}

fn relabel(object: &mut Value, kind: &Gvk) {
    if let Some(fields) = object.as_object_mut() {
        fields.insert(
            "apiVersion".to_owned(),
            json!(api_version(&kind.group, &kind.version)),
        );
    }
}

fn request_uid() -> String {
    let (high, low) = (fastrand::u64(..), fastrand::u64(..));
    format!(
        "{:08x}-{:04x}-4{:03x}-8{:03x}-{:012x}",
        high >> 32,
        (high >> 16) & 0xffff,
        high & 0xfff,
        low >> 52,
        low & 0xffff_ffff_ffff
    )
}

//! Runs a request's rules, each on the version of the object that it names.

mod conversion;
mod evaluation;
mod pods;
mod scope;

use serde_json::{Value, json};

use crate::cluster::api::ApiError;
use crate::cluster::lookup_scope::{LookupScope, UnauthorizedLookup};
use crate::engine::{self, Lookups, Request, RequestParts, RuleResult};
use crate::k8s::attributes::{Operation, UserInfo};
use crate::k8s::collection::api_version;
use crate::k8s::patch::merge;
use crate::k8s::pointer::{items, text};
use crate::k8s::server_generated::TOKEN_VOLUME;
use crate::net::limits::BusyError;
use crate::policy::{Phase, PolicyKind, Selection, ttl};
use conversion::ConversionError;
pub(crate) use pods::{pod_creation, pod_of, pod_rules};
pub(crate) use scope::{RequestScope, VersionedRules};

#[derive(Debug, thiserror::Error)]
pub(crate) enum JudgeError {
    #[error(transparent)]
    Busy(#[from] BusyError),
    #[error(transparent)]
    Unauthorized(#[from] UnauthorizedLookup),
    #[error("kubegate cannot read the stored object: {0}")]
    Stored(#[from] ApiError),
}

/// What admission would be told of one write.
#[derive(Clone)]
pub(crate) struct Attributes {
    pub(crate) operation: Operation,
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    /// Whether `old_object` holds only the name of an object that may not be read.
    pub(crate) hides_old_object: bool,
    pub(crate) options: Value,
    pub(crate) dry_run: bool,
}

impl Attributes {
    pub(crate) fn of(request: &Request) -> Self {
        Self {
            operation: request.target().operation,
            object: request.object().clone(),
            old_object: request.old_object().clone(),
            hides_old_object: request.hides_old_object(),
            options: request.options().clone(),
            dry_run: request.dry_run(),
        }
    }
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
    fn new(request: Request, results: Vec<RuleResult>) -> Self {
        Self {
            request,
            results,
            notes: Vec::new(),
            objection: None,
        }
    }

    pub(crate) fn denial(&self) -> Option<String> {
        engine::denial(&self.request, &self.results).or_else(|| self.objection.clone())
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = engine::warnings(&self.results);
        warnings.extend_from_slice(&self.notes);
        warnings
    }
}

/// Runs the rules of one request.
#[derive(Clone, Copy)]
pub(crate) struct Judge<'a> {
    pub(crate) scope: RequestScope<'a>,
    pub(crate) user: &'a UserInfo,
    pub(crate) lookups: &'a LookupScope<'a>,
}

impl<'a> Judge<'a> {
    pub(crate) fn rules(&self, attributes: &Attributes) -> VersionedRules<'a> {
        let name = Some(self.name(attributes)).filter(|name| !name.is_empty());
        self.scope
            .rules(attributes.operation, name, Some(self.user))
    }

    fn name<'f>(&'f self, attributes: &'f Attributes) -> &'f str {
        let subject = if attributes.object.is_null() {
            &attributes.old_object
        } else {
            &attributes.object
        };
        self.scope
            .name
            .unwrap_or_else(|| text(subject, "/metadata/name"))
    }

    /// The objects of `attributes` are in `version`.
    pub(crate) fn request(&self, version: &str, attributes: Attributes) -> Request {
        let name = self.name(&attributes).to_owned();
        let mut object_kind = self.scope.object_kind();
        if self.scope.has_own_kind() {
            version.clone_into(&mut object_kind.version);
        }
        let mut request = Request::new(RequestParts {
            uid: uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes())
                .into_uuid()
                .to_string(),
            target: self.scope.target(attributes.operation, version, &name),
            name,
            object_kind,
            user: Some(UserInfo::clone(self.user)),
            dry_run: attributes.dry_run,
            object: attributes.object,
            old_object: attributes.old_object,
            options: attributes.options,
        });
        if attributes.hides_old_object {
            request.hide_old_object();
        }
        if version != self.scope.request_version {
            request.note_conversion_from(self.scope.request_version);
        }
        request
    }

    /// The write as the rules that it fires are to see it, if there are any.
    pub(crate) fn as_trigger(&self, attributes: &Attributes) -> Option<Request> {
        let target = self
            .scope
            .trigger(attributes.operation, Some(self.name(attributes)))?;
        if attributes.dry_run || self.scope.exclusions.covers_user(self.user) {
            return None;
        }
        let converted = self.converted(attributes, &target.version);
        let converted =
            converted.unwrap_or_else(|_| self.relabelled(attributes.clone(), &target.version));
        Some(self.request(&target.version, converted))
    }

    fn converted(
        &self,
        attributes: &Attributes,
        version: &str,
    ) -> Result<Attributes, ConversionError> {
        let old_object = match attributes.hides_old_object {
            true => self.scope.relabel(attributes.old_object.clone(), version),
            false => self.scope.convert(&attributes.old_object, version)?,
        };
        Ok(Attributes {
            object: self.scope.convert(&attributes.object, version)?,
            old_object,
            options: attributes.options.clone(),
            ..*attributes
        })
    }

    fn relabelled(&self, attributes: Attributes, version: &str) -> Attributes {
        Attributes {
            object: self.scope.relabel(attributes.object, version),
            old_object: self.scope.relabel(attributes.old_object, version),
            ..attributes
        }
    }

    /// The request in the result holds the mutated object.
    pub(crate) fn mutate(&self, mut attributes: Attributes) -> Result<Judged, JudgeError> {
        let own = self.scope.collection.version;
        let (mut results, mut unjudged) = (Vec::new(), Vec::new());
        let had_token =
            attributes.operation == Operation::Create && has_token_volume(&attributes.object);
        for (version, selection) in self.rules(&attributes).0 {
            let run = |selection: &Selection<'_>, attributes: &Attributes| {
                self.evaluate(|lookups| {
                    let mut request = self.request(version, attributes.clone());
                    let found = engine::mutate(selection, &mut request, lookups);
                    (found, request.into_object())
                })
            };
            if !selection.mutates() {
                continue;
            }
            if version == own {
                let (found, object) = run(&selection, &attributes)?;
                results.extend(found);
                attributes.object = object;
                continue;
            }
            let selection = selection.of_phase(Phase::Mutate);
            let outcome = match self.converted(&attributes, version) {
                Ok(converted) => {
                    let (found, object) = run(&selection, &converted)?;
                    (self.change_back(&converted.object, &object)).map(|change| (found, change))
                }
                Err(cause) => Err(cause),
            };
            match outcome {
                Ok((found, change)) => {
                    results.extend(found);
                    json_patch::merge(&mut attributes.object, &change);
                }
                Err(cause) => {
                    let (anywhere, versioned) = by_metadata_alone(&selection);
                    let (found, object) =
                        run(&anywhere, &self.relabelled(attributes.clone(), version))?;
                    results.extend(found);
                    attributes.object = self.scope.relabel(object, own);
                    unjudged.push((version, versioned, cause));
                }
            }
        }
        // The server's own admission runs again after ours, and would put the token back.
        if had_token && !has_token_volume(&attributes.object) {
            json_patch::merge(
                &mut attributes.object,
                &json!({"spec": {"automountServiceAccountToken": false}}),
            );
        }
        let mut judged = Judged::new(self.request(own, attributes), results);
        for (version, selection, cause) in unjudged {
            self.demand_version(version, &selection, &cause, &mut judged)?;
        }
        Ok(judged)
    }

    /// What a mutation in another version comes to in the request's own, as a merge patch. Both sides
    /// are converted, so that what a round trip loses is not taken for a change.
    fn change_back(&self, before: &Value, after: &Value) -> Result<Value, ConversionError> {
        if before == after {
            return Ok(json!({}));
        }
        let back = |object| self.scope.convert(object, self.scope.collection.version);
        Ok(merge::between(&back(before)?, &back(after)?))
    }

    /// `results` are the mutations that came before.
    pub(crate) async fn validate(
        &self,
        attributes: Attributes,
        results: Vec<RuleResult>,
    ) -> Result<Judged, JudgeError> {
        let own = self.scope.collection.version;
        let rules = self.rules(&attributes).0;
        let mut judged = Judged::new(self.request(own, attributes), results);
        let object = judged.request.object();
        // A policy's own checks speak of its label.
        (judged.notes).extend(ttl::warning(object).filter(|_| PolicyKind::of(object).is_none()));
        let mut own_rules = None;
        for (version, selection) in rules {
            let run = |selection: &Selection<'_>, request: &Request| {
                self.evaluate(|lookups| engine::validate(selection, request, lookups))
            };
            if version == own {
                judged.results.extend(run(&selection, &judged.request)?);
                own_rules = Some(selection);
                continue;
            }
            let selection = selection.of_phase(Phase::Validate);
            if selection.is_empty() {
                continue;
            }
            let attributes = Attributes::of(&judged.request);
            let converted = match self.converted(&attributes, version) {
                Err(cause) => Box::pin(self.deleted_in(version, &attributes))
                    .await?
                    .ok_or(cause),
                converted => converted,
            };
            let (selection, attributes) = match converted {
                Ok(converted) => (selection, converted),
                Err(cause) => {
                    let (anywhere, versioned) = by_metadata_alone(&selection);
                    self.demand_version(version, &versioned, &cause, &mut judged)?;
                    (anywhere, self.relabelled(attributes, version))
                }
            };
            (judged.results).extend(run(&selection, &self.request(version, attributes))?);
        }
        // A command that explains also shows the offenders of rules that only audit.
        let explains = self.lookups.explainer().is_some();
        let is_wanted = |result: &RuleResult| result.blocks || explains;
        if let Some(rules) = own_rules.filter(|_| judged.results.iter().any(is_wanted)) {
            let (request, results) = (&judged.request, &mut judged.results);
            engine::find_offenders(&rules, request, self.lookups, results, is_wanted);
        }
        Ok(judged)
    }

    /// A deletion's attributes, with the object as the server converts it. If that has changed or gone
    /// meanwhile, the delete's preconditions will fail.
    async fn deleted_in(
        &self,
        version: &str,
        attributes: &Attributes,
    ) -> Result<Option<Attributes>, ApiError> {
        if attributes.operation != Operation::Delete {
            return Ok(None);
        }
        let path = self.scope.stored_path(version, self.name(attributes));
        let stored = match self.scope.cluster.api.find(&path).await {
            Err(error) if error.code() == Some(403) => None,
            found => found?,
        };
        Ok(stored.map(|old_object| Attributes {
            old_object,
            ..attributes.clone()
        }))
    }

    /// Denies the write, or warns, for the rules that could not be given the object in their `version`.
    fn demand_version(
        &self,
        version: &str,
        selection: &Selection<'_>,
        cause: &ConversionError,
        judged: &mut Judged,
    ) -> Result<(), JudgeError> {
        let (served, kind) = (self.scope.collection, &self.scope.resource.kind);
        let wanted = api_version(served.group, version);
        let sent = api_version(served.group, served.version);
        let request = self.request(
            version,
            self.relabelled(Attributes::of(&judged.request), version),
        );
        let matching = engine::matching(selection, &request, self.lookups);
        self.lookups.check_authorized()?;
        let rules: Vec<String> = matching
            .iter()
            .map(|(policy, rule)| format!("{}/{rule}", policy.key()))
            .collect();
        if !rules.is_empty() {
            judged.objection = Some(format!(
                "{} is written for {wanted} {kind}, and kubegate cannot convert from {sent} ({cause}): \
                 send this write as {wanted}",
                rules.join(", ")
            ));
        } else if selection.validates() {
            judged.notes.push(format!(
                "Audit rules for {wanted} {kind} do not judge a write in {sent}"
            ));
        }
        Ok(())
    }
}

/// The rules that read and change only `metadata`, which every version shares, and the rest.
fn by_metadata_alone<'s>(selection: &Selection<'s>) -> (Selection<'s>, Selection<'s>) {
    let anywhere = (selection.clone()).only(|it| selection.footprint(*it).is_within_metadata());
    let versioned = selection.without(&anywhere);
    (anywhere, versioned)
}

fn has_token_volume(object: &Value) -> bool {
    (text(object, "/apiVersion"), text(object, "/kind")) == ("v1", "Pod")
        && items(object, "/spec/volumes")
            .iter()
            .any(|volume| text(volume, "/name").starts_with(TOKEN_VOLUME))
}

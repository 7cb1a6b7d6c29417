//! Runs a request's rules, each on the version of the object that it names.

mod conversion;
mod evaluation;
mod scope;

use serde_json::{Value, json};

use crate::cluster::api::ApiError;
use crate::cluster::lookup_scope::{LookupScope, UnauthorizedLookup};
use crate::engine::{self, Request, RequestParts, RuleResult};
use crate::k8s::attributes::{Operation, UserInfo};
use crate::k8s::collection::api_version;
use crate::k8s::patch::merge;
use crate::k8s::pointer::{items, text};
use crate::k8s::server_generated::TOKEN_VOLUME;
use crate::net::limits::BusyError;
use crate::policy::{Phase, Selection};
use conversion::ConversionError;
pub(crate) use scope::{Rules, Scope};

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
pub(crate) struct Facts {
    pub(crate) operation: Operation,
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    /// Whether `old_object` holds only the name of an object that may not be read.
    pub(crate) hides_old_object: bool,
    pub(crate) options: Value,
    pub(crate) dry_run: bool,
}

impl Facts {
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
    pub(crate) scope: Scope<'a>,
    pub(crate) user: &'a UserInfo,
    pub(crate) lookups: &'a LookupScope<'a>,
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

    /// The objects of `facts` are in `version`.
    pub(crate) fn request(&self, version: &str, facts: Facts) -> Request {
        let name = self.name(&facts).to_owned();
        let mut object_kind = self.scope.object_kind();
        if self.scope.has_own_kind() {
            version.clone_into(&mut object_kind.version);
        }
        let mut request = Request::new(RequestParts {
            uid: uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes())
                .into_uuid()
                .to_string(),
            target: self.scope.target(facts.operation, version, &name),
            name,
            object_kind,
            user: Some(UserInfo::clone(self.user)),
            dry_run: facts.dry_run,
            object: facts.object,
            old_object: facts.old_object,
            options: facts.options,
        });
        if facts.hides_old_object {
            request.hide_old_object();
        }
        if version != self.scope.request_version {
            request.note_conversion_from(self.scope.request_version);
        }
        request
    }

    fn converted(&self, facts: &Facts, version: &str) -> Result<Facts, ConversionError> {
        let old_object = match facts.hides_old_object {
            true => self.scope.relabel(facts.old_object.clone(), version),
            false => self.scope.convert(&facts.old_object, version)?,
        };
        Ok(Facts {
            object: self.scope.convert(&facts.object, version)?,
            old_object,
            options: facts.options.clone(),
            ..*facts
        })
    }

    fn relabelled(&self, facts: Facts, version: &str) -> Facts {
        Facts {
            object: self.scope.relabel(facts.object, version),
            old_object: self.scope.relabel(facts.old_object, version),
            ..facts
        }
    }

    /// The request in the result holds the mutated object.
    pub(crate) fn mutate(&self, mut facts: Facts) -> Result<Judged, JudgeError> {
        let own = self.scope.collection.version;
        let (mut results, mut unjudged) = (Vec::new(), Vec::new());
        let had_token = facts.operation == Operation::Create && has_token_volume(&facts.object);
        for (version, selection) in self.rules(&facts).0 {
            let run = |selection: &Selection<'_>, facts: &Facts| {
                self.evaluate(|lookups| {
                    let mut request = self.request(version, facts.clone());
                    let found = engine::mutate(selection, &mut request, lookups);
                    (found, request.into_object())
                })
            };
            if !selection.mutates() {
                continue;
            }
            if version == own {
                let (found, object) = run(&selection, &facts)?;
                results.extend(found);
                facts.object = object;
                continue;
            }
            let selection = selection.of_phase(Phase::Mutate);
            let outcome = match self.converted(&facts, version) {
                Ok(converted) => {
                    let (found, object) = run(&selection, &converted)?;
                    (self.change_back(&converted.object, &object)).map(|change| (found, change))
                }
                Err(cause) => Err(cause),
            };
            match outcome {
                Ok((found, change)) => {
                    results.extend(found);
                    json_patch::merge(&mut facts.object, &change);
                }
                Err(cause) => {
                    let (anywhere, versioned) = by_metadata_alone(&selection);
                    let (found, object) = run(&anywhere, &self.relabelled(facts.clone(), version))?;
                    results.extend(found);
                    facts.object = self.scope.relabel(object, own);
                    unjudged.push((version, versioned, cause));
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
        let mut judged = Judged::new(self.request(own, facts), results);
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
        facts: Facts,
        results: Vec<RuleResult>,
    ) -> Result<Judged, JudgeError> {
        let own = self.scope.collection.version;
        let rules = self.rules(&facts).0;
        let mut judged = Judged::new(self.request(own, facts), results);
        for (version, selection) in rules {
            let run = |selection: &Selection<'_>, request: &Request| {
                self.evaluate(|lookups| engine::validate(selection, request, lookups))
            };
            if version == own {
                judged.results.extend(run(&selection, &judged.request)?);
                continue;
            }
            let selection = selection.of_phase(Phase::Validate);
            if selection.is_empty() {
                continue;
            }
            let facts = Facts::of(&judged.request);
            let converted = match self.converted(&facts, version) {
                Err(cause) => Box::pin(self.deleted_in(version, &facts))
                    .await?
                    .ok_or(cause),
                converted => converted,
            };
            let (selection, facts) = match converted {
                Ok(converted) => (selection, converted),
                Err(cause) => {
                    let (anywhere, versioned) = by_metadata_alone(&selection);
                    self.demand_version(version, &versioned, &cause, &mut judged)?;
                    (anywhere, self.relabelled(facts, version))
                }
            };
            (judged.results).extend(run(&selection, &self.request(version, facts))?);
        }
        Ok(judged)
    }

    /// A deletion's facts, with the object as the server converts it. If that has changed or gone
    /// meanwhile, the delete's preconditions will fail.
    async fn deleted_in(&self, version: &str, facts: &Facts) -> Result<Option<Facts>, ApiError> {
        if facts.operation != Operation::Delete {
            return Ok(None);
        }
        let path = self.scope.stored_path(version, self.name(facts));
        let stored = match self.scope.cluster.api.find(&path).await {
            Err(error) if error.code() == Some(403) => None,
            found => found?,
        };
        Ok(stored.map(|old_object| Facts {
            old_object,
            ..facts.clone()
        }))
    }

    /// For the rules that could not be given the object in their `version`.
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
            self.relabelled(Facts::of(&judged.request), version),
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

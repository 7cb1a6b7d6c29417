//! Runs a MutatingPolicy on stored objects.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::host::RuleHost;
use super::mutate::patch_target;
use super::{ExpressionError, condition_error, each_holds, excepted, exempts, unmatched};
use crate::engine::filter::{FilterMatcher, Requester};
use crate::engine::lookups::{Confined, LookupError, MAX_LISTED, StoredKind};
use crate::engine::mutate::changed_identity;
use crate::engine::request::{Request, RequestParts};
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::run::Run;
use crate::expr::EvalError;
use crate::expr::cel::Expression;
use crate::expr::glob::Glob;
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::kinds::group_version;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::policy::{CelTargets, Exception, Exemption, Filter, FilterRole, KindSelector};

const NOT_LOADED: &str = "failed to load the targets";

/// `exceptions` are all that name the policy, since they are tested on each target.
pub(in crate::engine) fn mutate_existing(
    targets: &CelTargets,
    run: &Run,
    exceptions: &[Arc<Exception>],
) -> Option<Response> {
    let request = run.request;
    if targets.is_for_passes && !request.is_pass() {
        return None;
    }
    let is_stored = request.target().subresource.is_empty()
        && !text(request.object(), "/metadata/resourceVersion").is_empty();
    let is_own_target = match targets.is_for_passes {
        true => targets.expression.is_none(),
        false => targets.is_self_contained && is_stored,
    };
    let posed = (targets.is_for_passes)
        .then(|| as_update(request.target(), request.object().clone(), request));
    let mut sweep = Sweep {
        targets,
        run,
        exceptions,
        trigger: posed.as_ref().unwrap_or(request),
        seen: HashSet::new(),
        responses: Vec::new(),
    };
    if is_own_target {
        sweep.visit(request.target(), request.object().clone());
        return Response::of_targets(sweep.responses);
    }
    let mut host = RuleHost::new(run, &[]);
    host.request = sweep.trigger;
    let program = &targets.mutation.program;
    let evaluator = host.evaluator(program);
    if let Some(response) = unmatched(run, program, &evaluator) {
        // The admission rule has told of that skip, or has made the change that caused it.
        return Some(response).filter(|it| !targets.are_triggers || it.status != Status::Skip);
    }
    match &targets.expression {
        Some(expression) => sweep.visit_given(expression, evaluator.json(expression)),
        None => sweep.visit_listed(),
    }
    Response::of_targets(sweep.responses)
}

/// An UPDATE of a stored object, by the user of `trigger`.
fn as_update(place: &Target, object: Value, trigger: &Request) -> Request {
    let target = Target {
        operation: Operation::Update,
        ..place.clone().of_object(&object)
    };
    Request::new(RequestParts {
        user: trigger.user().cloned(),
        ..RequestParts::of(target, object)
    })
}

fn place_of(kind: &StoredKind) -> Target {
    let (group, version) = group_version(&kind.api_version);
    Target {
        group: group.to_owned(),
        version: version.to_owned(),
        kind: kind.kind.clone(),
        resource: kind.resource.clone(),
        subresource: String::new(),
        namespace: String::new(),
        operation: Operation::Update,
    }
}

/// One trigger's way through its targets.
struct Sweep<'a> {
    targets: &'a CelTargets,
    run: &'a Run<'a>,
    exceptions: &'a [Arc<Exception>],
    trigger: &'a Request,
    /// With the group in place of the API version, since an object may be listed in several.
    seen: HashSet<ObjectReference>,
    responses: Vec<Response>,
}

impl Sweep<'_> {
    fn visit_given(&mut self, expression: &Expression, given: Result<Value, EvalError>) {
        let mut given = match given {
            Ok(given) => given,
            Err(error) => {
                let failure = ExpressionError::new(self.run, expression, error);
                return self
                    .responses
                    .push(Response::error(NOT_LOADED, failure.message));
            }
        };
        let objects = match given.get_mut("items").map(Value::take).unwrap_or(given) {
            Value::Array(objects) => objects,
            Value::Null => Vec::new(),
            object => vec![object],
        };
        if objects.len() > MAX_LISTED {
            let cause = format!("there are more than the limit of {MAX_LISTED}");
            return self.responses.push(Response::error(NOT_LOADED, cause));
        }
        for object in objects {
            match self.load(object) {
                Ok((place, object)) => self.visit(&place, object),
                Err(error) => self
                    .responses
                    .push(Response::error(NOT_LOADED, self.run.censor(error.into()))),
            }
        }
    }

    /// An expression can make up any object. One that was not read is taken as the name of one.
    fn load(&self, object: Value) -> Result<(Target, Value), LookupError> {
        let (lookups, named) = (Confined::new(self.run), ObjectReference::to(&object));
        if named.api_version.is_empty() || named.kind.is_empty() {
            let cause =
                "the expression must give an object with apiVersion and kind, or a list of them";
            return Err(LookupError::Failed(cause.to_owned()));
        }
        let kind = lookups.stored_kind(&named.api_version, &named.kind)?;
        let namespace = lookups.place(&kind, &named.namespace)?;
        let object = match text(&object, "/metadata/resourceVersion") {
            "" => lookups.stored(&kind, namespace, &named.name, "")?,
            _ => object,
        };
        Ok((place_of(&kind), object))
    }

    fn visit_listed(&mut self) {
        for filter in &self.targets.matches.filters {
            for selector in &filter.kinds {
                if let Err(error) = self.visit_all(filter, selector) {
                    self.responses.push(Response::error(NOT_LOADED, error));
                }
            }
        }
    }

    fn visit_all(&mut self, filter: &Filter, selector: &KindSelector) -> Result<(), LookupError> {
        let (lookups, any) = (Confined::new(self.run), [Glob::new("*")]);
        let names = match &*filter.names {
            [] => &any,
            names => names,
        };
        // This only shortens the lists. `visit` tests the whole of the constraints.
        let labels = filter.selector.iter().flat_map(|it| &it.labels);
        let labels = labels.filter(|(key, value)| key.is_literal() && value.is_literal());
        let labels: Value = labels
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .collect();
        let labels = json!({"matchLabels": labels});
        for kind in lookups.stored_kinds(selector)? {
            if filter.is_namespaced == Some(!kind.is_namespaced) {
                continue;
            }
            let (place, [any]) = (place_of(&kind), &any);
            for name in names {
                for object in lookups.list_stored(&kind, any, name, &labels)? {
                    self.visit(&place, object);
                }
            }
        }
        Ok(())
    }

    /// Each target has limits and variables of its own.
    fn visit(&mut self, place: &Target, object: Value) {
        let named = ObjectReference::to(&object);
        let identity =
            ObjectReference::new(&place.group, &place.kind, &named.namespace, &named.name);
        let place = Target {
            subresource: self.subresource(place).to_owned(),
            ..place.clone()
        };
        let (request, facts) = (
            as_update(&place, object, self.trigger),
            self.run.facts.of_another_object(),
        );
        if self.seen.contains(&identity) || facts.is_excluded(&request) {
            return;
        }
        let run = Run::new(&request, &facts, self.run.policy, self.run.rule);
        run.holds_credential
            .update(|it| it || self.run.holds_credential.get());
        let matcher = FilterMatcher {
            request: &request,
            facts: &facts,
            requester: Requester::Actual,
        };
        let is_selected = || {
            Ok::<_, String>(
                matcher.block(&self.targets.matches, FilterRole::Match)?
                    && !matcher.block(&self.targets.excludes, FilterRole::Exclude)?,
            )
        };
        let response = match is_selected() {
            Ok(false) => return,
            Ok(true) => self.mutate(&run).unwrap_or_else(|response| response),
            Err(cause) => Response::error("failed to match the target", cause),
        };
        self.run.holds_credential.set(run.holds_credential.get());
        self.seen.insert(identity);
        let target = Some(Box::new(named));
        self.responses.push(Response { target, ..response });
    }

    /// A rule such as `pods/resize` routes the write, unless another names the object itself.
    fn subresource(&self, place: &Target) -> &str {
        let routes = |kind: &&KindSelector| {
            let subresource = kind.subresource.as_str().to_owned();
            kind.matches(&Target {
                subresource,
                ..place.clone()
            })
        };
        let routed = self
            .targets
            .matches
            .kinds()
            .filter(routes)
            .map(|kind| &kind.subresource);
        let names = routed.map(|glob| if glob.is_literal() { glob.as_str() } else { "" });
        names.min().unwrap_or_default()
    }

    /// The error is any response that ends the work on this target early.
    fn mutate(&self, run: &Run) -> Result<Response, Response> {
        let applies = |exception: &&Exception| {
            let exemption = exception.exemption.as_ref();
            !exception.has_expired() && exemption.is_some_and(|it| exempts(run, exception, it))
        };
        let mut exceptions =
            Vec::from_iter(self.exceptions.iter().map(Arc::as_ref).filter(applies));
        let is_total = |it: &&Exception| it.exemption.as_ref().is_some_and(Exemption::is_total);
        if exceptions.iter().any(is_total) {
            exceptions.retain(is_total);
            return Err(excepted(&exceptions));
        }
        let program = &self.targets.mutation.program;
        let mut host = RuleHost::new(run, &exceptions);
        if self.targets.are_triggers {
            unmatched(run, program, &host.evaluator(program)).map_or(Ok(()), Err)?;
        }
        host.request = self.trigger;
        if !each_holds(run, &self.targets.conditions, &host.evaluator(program))
            .map_err(condition_error)?
        {
            return Err(Response::new(Status::Skip, "skip"));
        }
        let (response, patched) = patch_target(&self.targets.mutation, host)?;
        let (stored, subresource) = (run.request.object(), &run.request.target().subresource);
        Ok(match patched {
            Some(patched) if let Some(error) = changed_identity(stored, &patched) => error,
            Some(patched) => response.patching(stored.clone(), patched, subresource),
            None => response,
        })
    }
}

//! Performs the effects of one rule for one trigger.

use super::super::outcomes::{BackgroundChange, BackgroundOutcome, Outcomes};
use super::super::writer::{Cause, Writer};
use super::evaluation::{self, Evaluation, Evaluator};
use super::index::Index;
use super::reconciler::Memory;
use super::rules::{Resource, Rules, TriggeredRule};
use crate::admission::report::publishable;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::Catalog;
use crate::engine::{Effect, Request, RuleResult, Status};
use crate::k8s::credential::{self, WITHHELD};
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, is_one_segment};
use crate::k8s::refusal::is_by_rbac;
use serde_json::Value;
use std::collections::{BTreeSet, HashSet};

/// How often a rule runs again at once, when what it read has changed before its write.
const CONFLICT_RETRIES: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) evaluator: Evaluator<'a>,
    /// Held ones too.
    pub(super) rules: &'a Rules,
    pub(super) writer: &'a Writer,
    pub(super) outcomes: Option<&'a Outcomes>,
    pub(super) memory: &'a Memory,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    Write,
    /// The trigger is as it was. A downstream, a source or the rule may not be.
    Repair,
    Pass,
}

/// One rule at work for one trigger.
pub(super) struct Firing<'a> {
    pub(super) rule: &'a TriggeredRule,
    pub(super) trigger: &'a ObjectReference,
    pub(super) occasion: Occasion,
    /// Whether the trigger is new, so that its downstreams are unlikely to exist.
    pub(super) is_creation: bool,
    /// The time and the resourceVersion of the write that fired it.
    pub(super) written: Option<(i64, u64)>,
    /// The trigger's, where the rule may have read more of the request than a watch shows.
    pub(super) resource: Option<&'a Resource>,
    /// How many of our own writes led to this.
    pub(super) depth: u8,
    /// Only these addresses may be written. It is for a rule that nothing but a claim has fired.
    pub(super) only: Option<HashSet<String>>,
    /// The uids of the targets that are done, which a second attempt must not patch again.
    pub(super) patched: BTreeSet<String>,
}

impl<'a> Firing<'a> {
    pub(super) fn new(
        rule: &'a TriggeredRule,
        trigger: &'a ObjectReference,
        occasion: Occasion,
    ) -> Self {
        Self {
            rule,
            trigger,
            occasion,
            is_creation: false,
            written: None,
            resource: None,
            depth: 0,
            only: None,
            patched: BTreeSet::new(),
        }
    }

    pub(super) fn cause(&self) -> Cause<'a> {
        Cause {
            policy: Some(self.rule.policy.key()),
            rule: &self.rule.rule().name,
        }
    }
}

/// What came of a firing.
#[derive(Default)]
pub(super) struct Performed {
    /// Fit to be shown to whoever can read the policy.
    pub(super) error: Option<String>,
    pub(super) has_matched: bool,
    /// What the rule wants to exist.
    pub(super) wanted: Vec<ObjectReference>,
    /// Whether that is all of it.
    pub(super) is_complete: bool,
    /// Whether the rule got past its preconditions and exceptions.
    pub(super) is_wanting: bool,
    pub(super) paths: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum WriteError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the cluster serves no kind {1} in {0}")]
    UnknownKind(String, String),
    #[error("it has no valid name")]
    Unnamed,
    #[error("it exists, and {0}; delete it for the rule to generate its own")]
    Taken(String),
    #[error("another writer keeps changing it, so kubegate waits before it puts it back")]
    Contested,
}

impl WriteError {
    fn is_conflict(&self) -> bool {
        matches!(self, Self::Api(error) if error.code() == Some(409))
    }

    /// The server quotes the values that it finds invalid.
    pub(super) fn shown(
        &self,
        verb: &str,
        object: &ObjectReference,
        saw_credential: bool,
    ) -> String {
        let is_secret = saw_credential || credential::in_kind(&object.kind);
        let cause = match self {
            Self::Api(error) if is_secret && matches!(error.code(), Some(400 | 422 | 500)) => {
                format!("the API server finds it invalid ({WITHHELD})")
            }
            // A denial can quote them too. Ours of a Secret, which has an id, is redacted already.
            Self::Api(ApiError::Refused { code: 403, message })
                if is_secret
                    && !is_about_rights(message)
                    && !(credential::in_kind(&object.kind) && message.contains("(id ")) =>
            {
                format!("it is denied ({WITHHELD})")
            }
            other => other.to_string(),
        };
        format!("cannot {verb} {} {}: {cause}", object.kind, object.path())
    }
}

fn is_about_rights(message: &str) -> bool {
    let starts = [
        "a namespaced policy may",
        "a policy may not",
        "kubegate did not see who",
    ];
    starts.iter().any(|it| message.starts_with(it)) || is_by_rbac(message)
}

impl Context<'_> {
    pub(super) async fn resource_of(
        &self,
        object: &ObjectReference,
    ) -> Result<Resource, WriteError> {
        let find =
            |catalog: &Catalog| Resource::of_kind(catalog, &object.api_version, &object.kind);
        if !is_one_segment(&object.name) {
            return Err(WriteError::Unnamed);
        }
        if let Some(known) = find(self.evaluator.catalog) {
            return Ok(known);
        }
        let shared = &self.evaluator.cluster.catalog;
        shared.refresh().await?;
        find(&*shared.get().await?)
            .ok_or_else(|| WriteError::UnknownKind(object.api_version.clone(), object.kind.clone()))
    }

    /// `None` only if the server says that this very object is not there. One that is starting
    /// answers 404 for whole resources.
    pub(super) async fn read(&self, object: &ObjectReference) -> Result<Option<Value>, WriteError> {
        let path = self
            .resource_of(object)
            .await?
            .within(&object.namespace)
            .item(&object.name);
        match self.evaluator.cluster.api.get(&path).await {
            Err(ApiError::Refused { code: 404, message }) if message.ends_with("\" not found") => {
                Ok(None)
            }
            found => Ok(Some(found?)),
        }
    }

    pub(super) async fn perform(
        &self,
        firing: &mut Firing<'_>,
        request: &Request,
        mut evaluation: Evaluation,
        index: &mut Index,
    ) -> Performed {
        let mut retries = CONFLICT_RETRIES;
        loop {
            let mut done = Performed {
                has_matched: !evaluation.results.is_empty(),
                is_complete: evaluation.passes(),
                is_wanting: evaluation
                    .results
                    .iter()
                    .any(|it| it.status != Status::Skip),
                ..Performed::default()
            };
            let allowed = self
                .writer
                .check_reads(firing.cause(), &evaluation.paths)
                .await;
            let needs_request = self.needs_request(firing, request, &evaluation);
            let mut has_conflict = false;
            for mut result in std::mem::take(&mut evaluation.results) {
                let effects = std::mem::take(&mut result.effects);
                if result.status == Status::Error {
                    done.error = Some(publishable(&result, request.target()).message.to_string());
                }
                let (objects, failures) = match &allowed {
                    Ok(()) => {
                        let made = (evaluation.input, needs_request);
                        self.write(firing, effects, made, index, &mut done.wanted)
                            .await
                    }
                    Err(error) => (
                        Vec::new(),
                        vec![("read for", firing.trigger.clone(), error.clone().into())],
                    ),
                };
                if retries > 0 && failures.iter().any(|(.., error)| error.is_conflict()) {
                    has_conflict = true;
                    continue;
                }
                if let Some((verb, object, error)) = failures.first() {
                    let message = error.shown(verb, object, result.saw_credential);
                    (result.status, result.message) = (Status::Error, message.as_str().into());
                    (done.error, done.is_complete) = (Some(message), false);
                }
                self.record(firing, request, &result, objects);
            }
            if !has_conflict {
                done.paths = evaluation.paths;
                return done;
            }
            retries -= 1;
            evaluation = self.evaluator.evaluate(firing.rule, request);
        }
    }

    fn record(
        &self,
        firing: &Firing<'_>,
        request: &Request,
        result: &RuleResult,
        objects: Vec<(ObjectReference, BackgroundChange)>,
    ) {
        let is_pass = firing.occasion != Occasion::Write;
        if let Some(outcomes) = self.outcomes {
            outcomes.record(&BackgroundOutcome {
                request,
                result,
                objects,
                is_pass,
            });
        }
    }

    /// Whether a repair, which has no request, would generate something else.
    fn needs_request(
        &self,
        firing: &Firing<'_>,
        request: &Request,
        evaluation: &Evaluation,
    ) -> bool {
        let Some(resource) = firing.resource else {
            return false;
        };
        if !firing.rule.synchronizes()
            || !request.target().subresource.is_empty()
            || request.object().is_null()
        {
            return true;
        }
        let plain = evaluation::request(
            resource,
            request.target().operation,
            request.object(),
            &Value::Null,
        );
        let again = self.evaluator.evaluate(firing.rule, &plain).results;
        !(again.iter().map(|it| &it.effects)).eq(evaluation.results.iter().map(|it| &it.effects))
    }

    async fn write(
        &self,
        firing: &mut Firing<'_>,
        effects: Vec<Effect>,
        (input, needs_request): (u64, bool),
        index: &mut Index,
        wanted: &mut Vec<ObjectReference>,
    ) -> (
        Vec<(ObjectReference, BackgroundChange)>,
        Vec<(&'static str, ObjectReference, WriteError)>,
    ) {
        let (mut objects, mut failures, mut downstreams) = (Vec::new(), Vec::new(), Vec::new());
        for effect in effects {
            match effect {
                Effect::Generate(downstream) => downstreams.push(downstream),
                Effect::Patch {
                    stored,
                    patched,
                    subresource,
                } => {
                    let target = ObjectReference::to(&stored);
                    match self.patch(firing, &stored, patched, &subresource).await {
                        Ok(change) => objects.extend(change.map(|change| (target, change))),
                        Err(error) => failures.push(("patch", target, error)),
                    }
                }
                Effect::PatchAdmitted(_) => {}
            }
        }
        let Some(generated) =
            self.prepare(firing, downstreams, (input, needs_request), index, wanted)
        else {
            return (objects, failures);
        };
        for (downstream, record) in generated {
            let object = ObjectReference::to(&downstream.object);
            match self.ensure(firing, downstream, record, index).await {
                Ok(done) => objects.extend(done),
                Err(error) => failures.push(("generate", object, error)),
            }
        }
        (objects, failures)
    }

    /// `None` if the target has gone.
    async fn patch(
        &self,
        firing: &mut Firing<'_>,
        stored: &Value,
        patched: Value,
        subresource: &str,
    ) -> Result<Option<BackgroundChange>, WriteError> {
        let target = ObjectReference::to(stored);
        if *stored == patched || firing.patched.contains(&target.uid) {
            return Ok(Some(BackgroundChange::Unchanged));
        }
        if firing.depth > 0 {
            self.count_revert(&target)?;
        }
        let resource = self.resource_of(&target).await?;
        let patched = super::content::pinned(patched, stored, false);
        let collection = resource.within(&target.namespace);
        let written = match self
            .writer
            .update(firing.cause(), collection, subresource, &patched)
            .await
        {
            Err(error) if error.code() == Some(404) => return Ok(None),
            written => written?,
        };
        firing.patched.insert(target.uid);
        Ok(Some(self.wrote(firing, Some(stored), &written)))
    }

    pub(super) fn wrote(
        &self,
        firing: &Firing<'_>,
        before: Option<&Value>,
        after: &Value,
    ) -> BackgroundChange {
        let version = |object| text(object, "/metadata/resourceVersion");
        let change = match before {
            None => BackgroundChange::Created,
            // That version is somebody else's write, which must still fire its rules.
            Some(before) if version(before) == version(after) => {
                return BackgroundChange::Unchanged;
            }
            Some(_) => BackgroundChange::Updated,
        };
        self.memory.wrote(after, false, firing.depth);
        change
    }
}

//! Tells what a generate or mutate-existing rule did, in Events, reports and metrics.

use std::sync::Arc;

use quick_cache::sync::Cache;

use crate::admission::metrics::Metrics;
use crate::admission::report::backlog::BackgroundResult;
use crate::admission::report::events::Performed;
use crate::admission::report::redact::{MAX_TEXT, publishable};
use crate::admission::report::{Recorder, is_record};
use crate::engine::{Request, RuleResult, Status};
use crate::k8s::attributes::Operation;
use crate::k8s::collection::api_version;
use crate::k8s::kinds::{group_version, plural};
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::{clipped, digest};

const REMEMBERED_ERRORS: usize = 10_000;

/// One result, once its effects have been performed.
pub(crate) struct BackgroundOutcome<'a> {
    /// The trigger's.
    pub(crate) request: &'a Request,
    /// It has been turned into an error if a write failed.
    pub(crate) result: &'a RuleResult,
    /// The downstreams or the target, as the server has them now.
    pub(crate) objects: Vec<(ObjectReference, BackgroundChange)>,
    /// Whether a pass or a repair ran the rule, and no write of the trigger.
    pub(crate) is_pass: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BackgroundChange {
    Created,
    Updated,
    Unchanged,
}

pub(crate) struct Outcomes {
    recorder: Arc<Recorder>,
    metrics: Arc<Metrics>,
    /// The errors in reports. Most skips end none, and so cost no request.
    errors: Cache<u64, ()>,
}

impl Outcomes {
    pub(crate) fn new(recorder: Arc<Recorder>, metrics: Arc<Metrics>) -> Self {
        let errors = Cache::new(REMEMBERED_ERRORS);
        Self {
            recorder,
            metrics,
            errors,
        }
    }

    /// It never waits.
    pub(crate) fn record(&self, outcome: &BackgroundOutcome<'_>) {
        let (target, rules) = (outcome.request.target(), outcome.result.policy.rules());
        self.metrics.performed(outcome.result, outcome.is_pass);
        let mutates = rules.iter().any(|rule| {
            let is_it =
                rule.name == outcome.result.rule || outcome.result.policy.key().kind.is_cel();
            is_it && rule.body.existing_mutation().is_some()
        });
        let (result, trigger) = (
            publishable(outcome.result, target),
            trigger(outcome.request),
        );
        let changed = outcome
            .objects
            .iter()
            .filter(|(_, change)| *change != BackgroundChange::Unchanged);
        let changed = Vec::from_iter(
            changed.map(|(object, change)| (object.clone(), *change == BackgroundChange::Created)),
        );
        for (_, is_created) in &changed {
            self.metrics.changed(match (mutates, is_created) {
                (true, _) => "mutated",
                (false, true) => "generated",
                (false, false) => "synchronized",
            });
        }
        // A pass repeats every exception.
        let is_excepted = !result.exceptions.is_empty() && !outcome.is_pass;
        if result.status == Status::Error || is_excepted || !changed.is_empty() {
            let performed = Performed {
                subject: result.target.as_deref().unwrap_or(&trigger).clone(),
                result: result.clone(),
                mutates,
                changed,
            };
            self.recorder.events.performed(&self.metrics, performed);
        }
        let is_on_target = mutates && result.policy.key().kind.is_cel();
        let subject = match &result.target {
            Some(object) if is_on_target => Some((**object).clone()),
            _ if is_on_target || target.operation == Operation::Delete => None,
            _ => Some(trigger),
        };
        if let Some(subject) = subject.filter(is_reported) {
            self.report(
                subject,
                named(result, outcome, mutates),
                is_on_target,
                outcome,
            );
        }
    }

    fn report(
        &self,
        subject: ObjectReference,
        result: RuleResult,
        is_on_target: bool,
        outcome: &BackgroundOutcome<'_>,
    ) {
        let Some(backlog) = &self.recorder.reports else {
            return;
        };
        let key = |target: Option<&ObjectReference>| {
            digest((&subject.uid, result.policy.key(), &result.rule, target))
        };
        let own = key(result.target.as_deref());
        let is_idle = result.status == Status::Skip && result.exceptions.is_empty();
        if result.status == Status::Error {
            self.errors.insert(own, ());
        } else if [own, key(None)].map(|key| self.errors.remove(&key)) == [None, None] && is_idle {
            return;
        }
        let is_new = outcome.request.target().operation == Operation::Create;
        let result = BackgroundResult {
            result,
            is_on_target,
            is_idle,
            is_first: is_new && !outcome.is_pass && !is_on_target,
        };
        if !backlog.offer_background(subject, result) {
            self.metrics.unreported("report", "queue_full");
        }
    }
}

/// It has no uid where the request's body is not the object.
fn trigger(request: &Request) -> ObjectReference {
    let target = request.target();
    let mut objects = [request.object(), request.old_object()].into_iter();
    let object = objects.find(|object| text(object, "/kind") == target.kind);
    let api_version = api_version(&target.group, &target.version);
    ObjectReference::new(
        &api_version,
        &target.kind,
        target.object_namespace(),
        request.name(),
    )
    .with_uid(object.map_or("", |object| text(object, "/metadata/uid")))
}

fn is_reported(object: &ObjectReference) -> bool {
    let (group, _) = group_version(&object.api_version);
    !object.uid.is_empty() && !is_record(group, &plural(&object.kind))
}

/// Gives `result` Kyverno's names. It lists only objects that exist: a name that the server has
/// refused may be a piece of a Secret.
fn named(mut result: RuleResult, outcome: &BackgroundOutcome<'_>, mutates: bool) -> RuleResult {
    let (property, listed) = match mutates {
        true => (
            "patched-target",
            Vec::from_iter(result.target.iter().map(|it| it.described())),
        ),
        false => (
            "generated-resources",
            Vec::from_iter(outcome.objects.iter().map(|(it, _)| it.described())),
        ),
    };
    result.properties.remove(property);
    let key = result.policy.key();
    if key.kind.is_cel() {
        result.rule = if mutates { "" } else { key.name.as_str() }.into();
    }
    let is_on_target = mutates && key.kind.is_cel();
    if !listed.is_empty() && !is_on_target {
        (result.properties).insert(property.to_owned(), clipped(&listed.join("; "), MAX_TEXT));
    }
    result
}

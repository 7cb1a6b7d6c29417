//! What each event in a trigger's life means for one rule and its downstreams.

use std::collections::BTreeSet;

use serde_json::Value;

use super::evaluation::{Evaluation, request};
use super::firing::{Context, Firing, Occasion, Performed, WriteError};
use super::index::{Entry, Index};
use super::ownership::address;
use super::rules::{Resource, TriggeredRule};
use crate::admission::policies::resource_version;
use crate::engine::Request;
use crate::k8s::attributes::Operation;
use crate::k8s::managed_fields::{created_at, written_at};
use crate::k8s::reference::ObjectReference;

/// How many of our own writes may follow from one another.
const MAX_CHAIN: u8 = 10;

/// Why a rule looks at a trigger.
#[derive(Clone, Default)]
pub(super) enum Event {
    Created,
    /// With the old object, which is null unless it was kept.
    Updated(Value),
    /// A list shows that it was written while nobody watched.
    Missed {
        is_new: bool,
    },
    /// With the object as it last was.
    Deleted(Value),
    /// `restores` if its downstreams may all have been deleted while nobody watched.
    Pass {
        restores: bool,
    },
    /// A downstream or a source has changed.
    #[default]
    Changed,
}

/// What a second attempt must know of the first.
#[derive(Clone, Default)]
pub(super) struct Attempt {
    pub(super) event: Event,
    /// How many of our own writes led to the event.
    pub(super) depth: u8,
    pub(super) patched: BTreeSet<String>,
}

/// One rule and one trigger.
pub(super) struct Visit<'a> {
    context: &'a Context<'a>,
    resource: &'a Resource,
    index: &'a mut Index,
    firing: Firing<'a>,
}

impl<'a> Context<'a> {
    /// `object` is the trigger, or `None` if it is gone.
    pub(super) async fn visit(
        &self,
        rule: &TriggeredRule,
        (resource, trigger): (&Resource, &ObjectReference),
        object: Option<&Value>,
        attempt: &mut Attempt,
        index: &mut Index,
    ) -> Performed {
        let mut firing = Firing::new(rule, trigger, Occasion::Write);
        (firing.depth, firing.patched) = (attempt.depth, std::mem::take(&mut attempt.patched));
        let mut visit = Visit {
            context: self,
            resource,
            index,
            firing,
        };
        let done = Box::pin(visit.run(&attempt.event, object)).await;
        attempt.patched = visit.firing.patched;
        done
    }
}

impl Visit<'_> {
    async fn run(&mut self, event: &Event, object: Option<&Value>) -> Performed {
        let rule = self.firing.rule;
        let owned = self.index.owned(rule, self.firing.trigger);
        let is_heard = |operation| {
            rule.watches(operation)
                && (self.firing.depth == 0 || !rule.rule().background.skips_background_requests)
        };
        let hears = [Operation::Create, Operation::Update, Operation::Delete].map(is_heard);
        let [hears_creation, hears_update, hears_deletion] = hears;
        let Some(object) = object else {
            return match event {
                Event::Deleted(last) if hears_deletion => {
                    self.fire(Operation::Delete, last, &Value::Null).await
                }
                _ if rule.deletes_with_trigger() => self.delete_all(&owned).await,
                _ => self.settled(&owned, Performed::default()),
            };
        };
        let was_updated = written_at(object) > created_at(object);
        match event {
            Event::Created if hears_creation => {
                self.fire(Operation::Create, object, &Value::Null).await
            }
            Event::Updated(old) if hears_update => self.updated(object, old, &owned).await,
            Event::Missed { is_new } if hears_update => {
                let mut done = Performed::default();
                if *is_new {
                    done = self.fire(Operation::Create, object, &Value::Null).await;
                }
                if !done.is_complete && done.error.is_none() && (was_updated || !is_new) {
                    done = self.updated(object, &Value::Null, &owned).await;
                }
                done
            }
            Event::Pass { restores } => {
                let mut done = Performed::default();
                if rule.rule().background.fires_on_existing && !rule.rule().needs_request() {
                    self.firing.occasion = Occasion::Pass;
                    let request = self
                        .request(Operation::Create, object, &Value::Null)
                        .as_pass();
                    let evaluation = self.evaluate(&request);
                    if !evaluation.is_unmet() {
                        return self.perform(&request, evaluation).await;
                    }
                    done.paths = evaluation.paths;
                }
                if !owned.is_empty() {
                    self.repair(object, &owned).await
                } else if *restores
                    && rule.synchronizes()
                    && hears_update
                    && !rule.rule().background.reads_old_object
                {
                    self.firing.occasion = Occasion::Pass;
                    let operation = if was_updated && rule.lists(Operation::Update) {
                        Operation::Update
                    } else {
                        Operation::Create
                    };
                    self.fire(operation, object, &Value::Null).await
                } else {
                    done
                }
            }
            Event::Changed => self.repair(object, &owned).await,
            _ => Performed::default(),
        }
    }

    fn request(&self, operation: Operation, object: &Value, old: &Value) -> Request {
        request(self.resource, operation, object, old)
    }

    /// Resource filters hide a trigger.
    fn evaluate(&self, request: &Request) -> Evaluation {
        match self
            .context
            .evaluator
            .exclusions
            .covers(request.target(), Some(request.name()))
        {
            true => Evaluation::hidden(),
            false => self.context.evaluator.evaluate(self.firing.rule, request),
        }
    }

    async fn fire(&mut self, operation: Operation, object: &Value, old: &Value) -> Performed {
        self.firing.is_creation =
            operation == Operation::Create && self.firing.occasion == Occasion::Write;
        let request = self.request(operation, object, old);
        let evaluation = self.evaluate(&request);
        self.perform(&request, evaluation).await
    }

    async fn updated(&mut self, object: &Value, old: &Value, owned: &[Entry]) -> Performed {
        let request = self.request(Operation::Update, object, old);
        let evaluation = self.evaluate(&request);
        // An objectSelector also matches the update that takes its label away.
        let is_relabelled = object.pointer("/metadata/labels") != old.pointer("/metadata/labels");
        let may_have_stopped = evaluation.is_unmet() || self.firing.rule.is_cel() && is_relabelled;
        if self.firing.rule.synchronizes()
            && !owned.is_empty()
            && may_have_stopped
            && self.has_stopped(object, old)
        {
            // The event may be old.
            match self.context.read_trigger(self.firing.trigger).await {
                Ok(Some(fresh)) if !self.has_stopped(&fresh, old) => {}
                Ok(_) => return self.delete_all(owned).await,
                Err(error) => return failed(&error, "read", self.firing.trigger),
            }
        }
        self.perform(&request, evaluation).await
    }

    /// Whether the change from `old` is what ended the match. A precondition that the rule's own
    /// downstream makes false is false for both.
    fn has_stopped(&self, object: &Value, old: &Value) -> bool {
        let at_rest = |object| self.evaluate(&self.request(Operation::Update, object, object));
        if !old.is_null() {
            return at_rest(object).is_unmet() && at_rest(old).passes();
        }
        let rule = self.firing.rule;
        !rule.rule().background.reads_old_object
            && rule.lists_or_omits(Operation::Update)
            && self.never_matches(object)
    }

    /// Whether the trigger alone shows that the rule has nothing to do with it.
    fn never_matches(&self, object: &Value) -> bool {
        [Operation::Create, Operation::Update]
            .into_iter()
            .all(|operation| {
                let evaluation = self.evaluate(&self.request(operation, object, object));
                evaluation.is_unmet() && !evaluation.looked_up
            })
    }

    /// Runs the rule again, as whichever operation it takes.
    async fn repair(&mut self, object: &Value, owned: &[Entry]) -> Performed {
        let rule = self.firing.rule;
        if !rule.synchronizes() {
            return self.settled(owned, Performed::default());
        }
        self.firing.occasion = Occasion::Repair;
        let records = || owned.iter().filter_map(|entry| entry.origin.record());
        if !owned.is_empty() && records().next().is_none() {
            self.firing.only = Some(owned.iter().map(|entry| address(&entry.object)).collect());
        }
        let mut done = Performed::default();
        let is_repeatable = records().next().is_some() && !records().any(|it| it.needs_request);
        if is_repeatable || !rule.rule().needs_request() {
            let requests = [
                self.request(Operation::Create, object, &Value::Null),
                self.request(Operation::Update, object, object),
                self.request(Operation::Create, object, &Value::Null)
                    .as_pass(),
            ];
            let tries = if rule.rule().background.fires_on_existing {
                3
            } else {
                2
            };
            let mut broken = None;
            for request in requests.into_iter().take(tries) {
                let evaluation = self.evaluate(&request);
                if evaluation.passes() {
                    return self.perform(&request, evaluation).await;
                } else if !evaluation.is_unmet() {
                    broken = broken.or(Some((request, evaluation)));
                }
            }
            if let Some((request, evaluation)) = broken {
                return self.perform(&request, evaluation).await;
            }
            let digest = self.context.rule_digest(rule);
            let is_outdated = records().any(|record| record.digests.rule != digest);
            if rule.is_cel()
                && is_outdated
                && self.context.evaluator.signer.has_key()
                && !rule.rule().needs_request()
                && !rule.rule().background.reads_old_object
                && self.never_matches(object)
            {
                return self.delete_all(owned).await;
            }
        }
        self.prune(&mut done).await;
        done
    }

    async fn perform(&mut self, request: &Request, evaluation: Evaluation) -> Performed {
        if self.firing.depth >= MAX_CHAIN && !evaluation.is_unmet() {
            let error = format!(
                "{MAX_CHAIN} of kubegate's own writes in a row have fired a rule, so this one does not; set `skipBackgroundRequests`"
            );
            return Performed {
                error: Some(error),
                ..Performed::default()
            };
        }
        let object = Some(request.object())
            .filter(|it| !it.is_null() && self.firing.occasion == Occasion::Write);
        self.firing.written = object.map(|it| (written_at(it), resource_version(it)));
        let mut done = (self.context)
            .perform(&mut self.firing, request, evaluation, self.index)
            .await;
        if done.has_matched
            && self.firing.rule.synchronizes()
            && request.target().operation != Operation::Delete
        {
            self.prune(&mut done).await;
        }
        done
    }

    /// Deals with the downstreams that the rule did not ask for this time.
    async fn prune(&mut self, done: &mut Performed) {
        let (rule, context, cause) = (self.firing.rule, self.context, self.firing.cause());
        let wanted = BTreeSet::from_iter(done.wanted.iter().map(address));
        for entry in self.index.owned(rule, self.firing.trigger) {
            let is_wanted = wanted.contains(&address(&entry.object));
            if done.is_complete && !entry.is_edited {
                self.index.settle(&entry.object);
            }
            let Some(record) = entry.origin.record().filter(|_| !is_wanted) else {
                continue;
            };
            let is_outdated = record.digests.rule != context.rule_digest(rule)
                && context.evaluator.signer.has_key();
            // A repair only poses as a write, so what it leaves out proves nothing by itself.
            let is_dropped = done.is_complete
                && match self.firing.occasion {
                    Occasion::Write => rule.is_cel() || is_outdated,
                    Occasion::Repair | Occasion::Pass => {
                        is_outdated && !rule.rule().background.reads_old_object
                    }
                };
            let source = match &record.source {
                Some(source) => context.read(source).await.map(|it| it.is_some()),
                None => Ok(true),
            };
            let outcome = match source {
                Ok(false) => context.delete(cause, &entry, self.index).await,
                Ok(true) if is_dropped && rule.is_cel() => {
                    context.delete(cause, &entry, self.index).await
                }
                Ok(true) if is_dropped => context.release(cause, &entry, self.index).await,
                other => other.map(drop),
            };
            if let Err(error) = outcome {
                done.error = Some(error.shown("remove", &entry.object, false));
            }
        }
    }

    async fn delete_all(&mut self, owned: &[Entry]) -> Performed {
        let mut done = Performed::default();
        for entry in owned.iter().filter(|it| it.origin.record().is_some()) {
            done.has_matched = true;
            if let Err(error) = self
                .context
                .delete(self.firing.cause(), entry, self.index)
                .await
            {
                done = failed(&error, "delete", &entry.object);
            }
        }
        self.settled(owned, done)
    }

    fn settled(&mut self, owned: &[Entry], done: Performed) -> Performed {
        owned.iter().for_each(|it| self.index.settle(&it.object));
        done
    }
}

pub(super) fn failed(error: &WriteError, verb: &str, object: &ObjectReference) -> Performed {
    Performed {
        error: Some(error.shown(verb, object, false)),
        ..Performed::default()
    }
}

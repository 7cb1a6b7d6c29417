//! Goes back to a trigger: for a repair, after a failure, or when a source has changed.

use super::controller::{Session, Task};
use super::firing::Performed;
use super::lifecycle::{Attempt, Event, failed};
use super::retries::{Pair, SourceKey};
use super::rules::Resource;
use crate::cluster::shared_watches::Change;
use crate::controllers::runtime::{ReconcileError, Reconciled};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::back_off;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use tracing::warn;

const BACK_OFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(120));
/// Enough for the longest back-off.
const PAUSED_FAILURES: u32 = 9;

impl Session {
    pub(super) fn revisit_soon(&self, pair: Pair) {
        if !self.queue.add(Task::Revisit(Box::new(pair))) {
            let full = ReconcileError::Other(
                "its queue is full, so it is left to the hourly pass".to_owned(),
            );
            self.log.failed("repair a downstream", &full);
        }
    }

    /// Goes back to a trigger, for a repair or after a failure.
    pub(super) async fn revisit(&mut self, pair: &Pair) -> Reconciled {
        let (view, reconciler) = (Arc::clone(&self.view), Arc::clone(&self.reconciler));
        let Some(rule) = view
            .rules
            .get(&pair.0)
            .filter(|_| view.active.contains_key(&pair.0))
        else {
            return Ok(None);
        };
        let context = reconciler
            .context(&view.snapshot.set, &view.rules, &view.catalog)
            .await?;
        let failure = self.failures.take(pair);
        let had_failed = failure.is_some();
        let (mut attempt, count) = failure.map(|it| (it.attempt, it.count)).unwrap_or_default();
        let mut trigger = pair.1.clone();
        let read = async {
            Ok((
                context.resource_of(&trigger).await?,
                context.read_trigger(&trigger).await?,
            ))
        };
        let (done, is_gone) = match read.await {
            Err(error) => (failed(&error, "read", &trigger), false),
            Ok((resource, mut object)) => {
                object.take_if(|_| matches!(attempt.event, Event::Deleted(_)));
                trigger = object.as_ref().map_or(trigger, ObjectReference::to);
                let done = context
                    .visit(
                        rule,
                        (&resource, &trigger),
                        object.as_ref(),
                        &mut attempt,
                        &mut self.index,
                    )
                    .await;
                object
                    .iter()
                    .for_each(|it| self.keep_as_old(&Arc::new(resource.clone()), &trigger, it));
                (done, object.is_none())
            }
        };
        if done.error.is_none() {
            for entry in self
                .index
                .owned(rule, &trigger)
                .iter()
                .filter(|it| it.is_missing)
            {
                self.index.remove(&entry.object);
            }
        }
        if had_failed {
            self.unsaved.insert(pair.0.clone());
            self.supervise_soon();
        }
        self.conclude((pair.0.clone(), trigger), attempt, count, done, is_gone);
        Ok(None)
    }

    /// Arranges for the rule to come back, when a source changes or after a failure.
    pub(super) fn conclude(
        &mut self,
        pair: Pair,
        attempt: Attempt,
        failures: u32,
        done: Performed,
        is_gone: bool,
    ) {
        let view = Arc::clone(&self.view);
        let (Some(rule), Some(progress)) = (
            view.rules.get(&pair.0),
            self.progress.rules.get_mut(&pair.0),
        ) else {
            return;
        };
        let known = progress.generates.len();
        let resource = |it: &ObjectReference| {
            Resource::of_kind(&view.catalog, &it.api_version, &it.kind)?.preferred(&view.catalog)
        };
        let is_listed =
            |it: &&ObjectReference| progress.generates.iter().any(|known| known.holds(it));
        let new = Vec::from_iter(
            done.wanted
                .iter()
                .filter(|it| !is_listed(it))
                .filter_map(resource),
        );
        progress.generates.extend(new);
        let generates = progress.generates.clone();
        if generates.len() > known {
            self.unsaved.insert(pair.0.clone());
            self.queue.add(Task::Supervise);
            self.follow_downstreams();
        }
        if is_gone || done.has_matched {
            let mut sources = BTreeSet::new();
            let waits =
                !is_gone && (rule.synchronizes() || done.error.is_some()) && done.is_wanting;
            for resource in generates.iter().filter(|_| waits) {
                let count = sources.len();
                sources.extend(
                    done.paths
                        .iter()
                        .filter_map(|path| SourceKey::read_by(path, resource)),
                );
                if sources.len() > count {
                    self.watch_sources(resource);
                }
            }
            self.dependents.set(&pair, sources);
        }
        let Some(message) = done.error else {
            if (is_gone || done.is_complete) && self.failures.take(&pair).is_some() {
                self.unsaved.insert(pair.0);
                self.supervise_soon();
            }
            return;
        };
        // However long a pause lasts, it must not use up the attempts for a deletion.
        let failures = match view.snapshot.pause {
            Some(_) => failures.min(PAUSED_FAILURES),
            None => failures,
        };
        // Only the first of a rule's failures is logged, as there may be thousands.
        if failures == 0 && self.failures.of(&pair.0).next().is_none() {
            warn!(rule = %pair.0, kind = pair.1.kind, trigger = pair.1.path(), "{message}");
        }
        if self
            .failures
            .insert(pair.clone(), attempt, failures + 1, &message)
        {
            let wait = back_off(BACK_OFF, failures);
            self.queue.push(
                Task::Revisit(Box::new(pair.clone())),
                None,
                Instant::now() + wait,
            );
        } else {
            let alarm = format!(
                "gave up on the deletion of {} {}: {message}",
                pair.1.kind,
                pair.1.path()
            );
            self.alarms.insert(pair.0.clone(), alarm);
        }
        self.unsaved.insert(pair.0);
        self.supervise_soon();
    }

    fn watch_sources(&mut self, resource: &Resource) {
        let (queue, title) = (Arc::clone(&self.queue), resource.title());
        let changed = move |change: Change<'_>| {
            let (namespace, name) = match change {
                Change::Object {
                    is_status: true, ..
                }
                | Change::Lost => return,
                Change::Object {
                    namespace, name, ..
                } => (namespace.to_owned(), name.to_owned()),
                // Anything may have changed before the watch began.
                Change::Following => Default::default(),
            };
            queue.add(Task::Source(SourceKey {
                resource: title.clone(),
                namespace,
                name,
            }));
        };
        let api = &self.reconciler.cluster.api;
        (self.sources.entry(resource.title()))
            .or_insert_with(|| api.subscribe(resource.within(""), changed));
    }
}

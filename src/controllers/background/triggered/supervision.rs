//! Starts the hourly pass, stores progress, and tells each policy how it stands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::controller::{Session, Task};
use super::feed::Purpose;
use super::lifecycle::Event;
use super::rules::Resource;
use crate::admission::policies::StatusCondition;
use crate::cluster::api::ApiError;
use crate::controllers::runtime::Reconciled;
use crate::policy::Key;

pub(super) const PASS_INTERVAL: Duration = Duration::from_secs(3600);
/// How long progress and status may lag. A crash repeats the work of that long.
const SAVE_DELAY: Duration = Duration::from_secs(1);
/// With more failing triggers than this, a rule's stored progress waits for them.
const MAX_STORED_FAILURES: usize = 64;

impl Session {
    pub(super) fn supervise_soon(&self) {
        self.queue
            .push(Task::Supervise, None, Instant::now() + SAVE_DELAY);
    }

    pub(super) async fn supervise(&mut self) -> Reconciled {
        if self.next_pass <= Instant::now() {
            self.next_pass = Instant::now() + PASS_INTERVAL;
            self.alarms.clear();
            self.follow_kyverno();
            let feeds = self
                .feeds
                .iter()
                .filter(|(key, _)| key.0 == Purpose::Triggers);
            for (resource, rules) in
                Vec::from_iter(feeds.map(|(key, it)| (Arc::clone(&key.1), it.rules.clone())))
            {
                self.start_pass(&resource, rules);
            }
        }
        self.sources
            .retain(|resource, _| self.dependents.reads(resource));
        self.publish_status();
        self.save().await?;
        Ok(Some(self.next_pass - Instant::now()))
    }

    pub(super) async fn save(&mut self) -> Result<(), ApiError> {
        let mut due = BTreeMap::new();
        for id in &self.unsaved {
            // The first pass of a synchronizing rule finds its failures again.
            let is_found_again = (self.view.rules.get(id))
                .is_some_and(|it| it.synchronizes() && !it.rule().background.reads_old_object);
            let needs_retry = |event: &Event| {
                !is_found_again
                    && matches!(
                        event,
                        Event::Created | Event::Updated(_) | Event::Missed { .. }
                    )
            };
            let has_deletion =
                (self.failures.of(id)).any(|(_, it)| matches!(it.attempt.event, Event::Deleted(_)));
            let failed = (self.failures.of(id)).filter(|(_, it)| needs_retry(&it.attempt.event));
            let mut failed =
                Vec::from_iter(failed.map(|it| it.0.clone()).take(MAX_STORED_FAILURES + 1));
            failed.sort_by(|a, b| a.uid.cmp(&b.uid));
            let is_held_back = has_deletion || failed.len() > MAX_STORED_FAILURES;
            if let Some(progress) = self
                .progress
                .rules
                .get_mut(id)
                .filter(|_| !is_held_back && self.view.active.contains_key(id))
            {
                progress.failed = failed;
            }
            due.insert(id.clone(), is_held_back);
        }
        let (api, namespace) = (&self.reconciler.cluster.api, &self.reconciler.namespace);
        match self.progress.save(api, namespace, &due).await {
            // Without a rule, there is nothing to lose.
            Err(_) if self.progress.rules.is_empty() => {}
            outcome => outcome?,
        }
        self.unsaved.clear();
        Ok(())
    }

    fn publish_status(&mut self) {
        let (mut messages, mut waiting) = (BTreeMap::<Key, Vec<String>>::new(), 0);
        for (id, resources) in &self.view.active {
            let Some(rule) = self.view.rules.get(id) else {
                continue;
            };
            // Any other rule reads a downstream when it needs to.
            let progress = self.progress.rules.get(id).filter(|_| rule.synchronizes());
            let generates = progress.map(|it| &it.generates);
            let is_used = |resource: &Resource| {
                resources.contains(resource) || generates.is_some_and(|it| it.contains(resource))
            };
            let feeds = self
                .feeds
                .iter()
                .filter(|((_, resource), _)| is_used(resource));
            let mut lines = BTreeSet::from_iter(feeds.filter_map(|(key, it)| {
                Some(format!(
                    "cannot follow {}: {}",
                    key.1.title(),
                    it.error.as_ref()?
                ))
            }));
            lines.extend(self.alarms.get(id).cloned());
            let failures = self.failures.of(id);
            // The first to fail is shown for as long as it does, so that retries write no status.
            if let Some((trigger, first)) = failures.clone().min_by_key(|(trigger, _)| &trigger.uid)
            {
                let count = failures.count();
                waiting += count;
                let others = if count > 1 {
                    format!(" and {} more", count - 1)
                } else {
                    String::new()
                };
                lines.insert(format!(
                    "will try again for {} {}{others}: {}",
                    trigger.kind,
                    trigger.path(),
                    first.message
                ));
            }
            let name = if rule.is_cel() {
                String::new()
            } else {
                format!("rule {}: ", rule.rule().name)
            };
            for line in lines {
                messages
                    .entry(rule.policy.key().clone())
                    .or_default()
                    .push(format!("{name}{line}"));
            }
        }
        self.policies.metrics.failing_triggers(waiting);
        let condition = |lines: Vec<String>| StatusCondition {
            kind: "Reconciled",
            holds: false,
            reason: "Failed",
            message: lines.join("; "),
        };
        if std::mem::replace(&mut self.has_conditions, !messages.is_empty()) || !messages.is_empty()
        {
            let conditions = messages
                .into_iter()
                .map(|(key, lines)| (key, condition(lines)));
            self.policies
                .set_conditions("background", conditions.collect());
        }
    }
}

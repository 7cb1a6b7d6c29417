//! Keeps the feeds in step with the rules in force.

use super::super::hold::Job;
use super::controller::{FeedKey, Followed, Session, Task, View};
use super::feed::{Purpose, Source};
use super::lifecycle::{Attempt, Event};
use super::progress::{Mark, RuleProgress};
use super::removal::definition;
use super::rules::{Resource, RuleId, TriggeredRule};
use crate::admission::policies::Snapshot;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::Catalog;
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::{Key, PolicyKind};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use tokio::time::Instant;

/// Kyverno may have left this much of its last work undone.
const HANDOVER_SECONDS: i64 = 300;

/// Where the policy itself says that the rule's downstreams go.
pub(super) fn generated_resources(rule: &TriggeredRule, catalog: &Catalog) -> Vec<Resource> {
    let access = rule.rule().background.access.iter();
    let created = access.filter(|it| it.verbs.contains(&"create"));
    (created
        .filter_map(|it| Resource::of_kind(catalog, &it.api_version, &it.kind)?.preferred(catalog)))
    .collect()
}

impl Session {
    pub(super) async fn follow(
        &mut self,
        snapshot: Arc<Snapshot>,
        catalog: Arc<Catalog>,
    ) -> Result<(), ApiError> {
        if Arc::ptr_eq(&snapshot, &self.view.snapshot)
            && Arc::ptr_eq(&catalog, &self.view.catalog)
            && !self.holds.has_changed().unwrap_or(false)
        {
            return Ok(());
        }
        let rules = TriggeredRule::all(&snapshot.set);
        let mut definitions = HashMap::new();
        for rule in rules.values() {
            self.register(rule, &catalog, &mut definitions).await?;
        }
        self.holds.mark_unchanged();
        let reconciler = Arc::clone(&self.reconciler);
        let is_free =
            |rule: &&TriggeredRule| !reconciler.holds.is_held(Job::Triggered(rule.policy.key()));
        let resources = |rule: &TriggeredRule| {
            (
                rule.id.clone(),
                rule.trigger_resources(&catalog, &reconciler.exclusions),
            )
        };
        let active = rules.values().filter(is_free).map(resources).collect();
        let view = Arc::new(View {
            snapshot,
            catalog,
            rules,
            active,
        });
        let before = std::mem::replace(&mut self.view, Arc::clone(&view));

        self.failures.0.retain(|id, _| view.active.contains_key(id));
        self.dependents.retain(|id| view.active.contains_key(id));
        self.alarms.retain(|id, _| view.active.contains_key(id));
        self.restoring
            .retain(|(id, _)| view.active.contains_key(id));
        if before.snapshot.pause.is_some() && before.snapshot.pause != view.snapshot.pause {
            for (id, triggers) in &self.failures.0 {
                (triggers.keys()).for_each(|it| self.revisit_soon((id.clone(), it.clone())));
            }
        }
        self.follow_kyverno();
        self.follow_downstreams();
        self.follow_triggers(&before);
        for id in self
            .progress
            .rules
            .keys()
            .filter(|id| !view.rules.contains_key(id))
        {
            self.queue.add(Task::Remove(id.clone()));
        }
        self.queue.add(Task::Supervise);
        Ok(())
    }

    /// What Kyverno has dealt with is not done again, once it hands over.
    pub(super) fn follow_kyverno(&mut self) {
        let before = std::mem::take(&mut self.left_to_kyverno);
        for (id, rule) in &self.view.rules {
            let is_left =
                (self.reconciler.holds).is_left_to_kyverno(Job::Triggered(rule.policy.key()));
            if is_left {
                self.left_to_kyverno.insert(id.clone());
            }
            if let Some(progress) = self
                .progress
                .rules
                .get_mut(id)
                .filter(|_| is_left || before.contains(id))
            {
                progress.skip_to(jiff::Timestamp::now().as_second() - HANDOVER_SECONDS);
                self.unsaved.insert(id.clone());
            }
        }
    }

    /// Notes what must still be known of a rule once it is gone.
    async fn register(
        &mut self,
        rule: &TriggeredRule,
        catalog: &Catalog,
        definitions: &mut HashMap<PolicyKind, String>,
    ) -> Result<(), ApiError> {
        let key = rule.policy.key();
        let (uid, written) = self.written(key);
        let known = self
            .progress
            .rules
            .get(&rule.id)
            .filter(|it| it.policy_uid == uid);
        let mut progress = match known {
            Some(known) => known.clone(),
            None => {
                if !uid.is_empty() && !definitions.contains_key(&key.kind) {
                    let found = definition(&self.reconciler.cluster.api, key.kind)
                        .await?
                        .unwrap_or_default();
                    definitions.insert(key.kind, text(&found, "/metadata/uid").to_owned());
                }
                let earlier = self.progress.rules.get(&rule.id);
                RuleProgress {
                    policy_uid: uid,
                    definition_uid: definitions.get(&key.kind).cloned().unwrap_or_default(),
                    since: written,
                    generates: earlier.map(|it| it.generates.clone()).unwrap_or_default(),
                    ..RuleProgress::default()
                }
            }
        };
        let resources = rule.trigger_resources(catalog, &self.reconciler.exclusions);
        for resource in resources {
            progress.seen.entry(resource.title()).or_insert(written);
        }
        progress
            .generates
            .extend(generated_resources(rule, catalog));
        progress.follow(rule.generation());
        // Writes that the old rule passed over must not count as missed by the new one.
        let is_edited = (self.view.rules.get(&rule.id))
            .is_some_and(|old| old.rule().background.digest != rule.rule().background.digest);
        if is_edited || self.progress.rules.get(&rule.id) != Some(&progress) {
            self.progress.rules.insert(rule.id.clone(), progress);
            self.unsaved.insert(rule.id.clone());
        }
        Ok(())
    }

    /// The uid of a policy, and the point from which writes fire its rules.
    fn written(&self, policy: &Key) -> (String, Mark) {
        let uid = self.policies.identity(policy).map(|it| it.1);
        let stored = locked(&self.policies.state)
            .cluster
            .get(policy)
            .map(|it| it.written);
        let now = jiff::Timestamp::now().as_second();
        let (time, resource_version) = match stored.filter(|_| uid.is_some()) {
            Some(written) if written.0 >= self.progress.started => written,
            Some(_) => (self.progress.started, 0),
            None => (now, 0),
        };
        (
            uid.unwrap_or_default(),
            Mark {
                time,
                resource_version,
                is_of_policy: true,
            },
        )
    }

    pub(super) fn follow_downstreams(&mut self) {
        let is_wanted =
            |id: &RuleId| self.view.active.contains_key(id) || !self.view.rules.contains_key(id);
        let progress = self.progress.rules.iter().filter(|(id, _)| is_wanted(id));
        let served = progress
            .flat_map(|(_, it)| &it.generates)
            .filter_map(|it| it.preferred(&self.view.catalog));
        let wanted = BTreeSet::from_iter(served);
        let count = self.feeds.len();
        self.feeds.retain(|(purpose, resource), _| {
            *purpose != Purpose::Downstreams || wanted.contains(&**resource)
        });
        if self.feeds.len() < count {
            self.index
                .retain(|entry| wanted.iter().any(|it| it.holds(&entry.object)));
        }
        for resource in wanted {
            let key = (Purpose::Downstreams, Arc::new(resource));
            if !self.feeds.contains_key(&key) {
                self.start_feed(key, Vec::new(), 0);
            }
        }
    }

    fn follow_triggers(&mut self, before: &View) {
        let view = Arc::clone(&self.view);
        let mut wanted: BTreeMap<&Resource, Vec<&TriggeredRule>> = BTreeMap::new();
        for rule in view.rules.values() {
            for resource in view.active.get(&rule.id).into_iter().flatten() {
                wanted.entry(resource).or_default().push(rule);
            }
        }
        self.feeds.retain(|(purpose, resource), _| {
            *purpose == Purpose::Downstreams || wanted.contains_key(&**resource)
        });
        let spec = |view: &View, id: &RuleId| {
            view.rules
                .get(id)
                .map(|it| it.rule().background.digest.clone())
        };
        for (resource, mut rules) in wanted {
            rules.sort_by_key(|rule| (rule.policy.key(), rule.position));
            let key = (Purpose::Triggers, Arc::new(resource.clone()));
            let followed = self.feeds.get(&key);
            let is_new = |rule: &TriggeredRule| {
                let seen = self.seen(&rule.id, resource);
                followed.is_none_or(|it| !it.rules.contains(&rule.id))
                    || seen.is_of_policy
                        && !before
                            .rules
                            .get(&rule.id)
                            .is_some_and(|it| Arc::ptr_eq(&it.policy, &rule.policy))
            };
            let new = Vec::from_iter(rules.iter().filter(|it| is_new(it)).map(|it| it.id.clone()));
            let ids = Vec::from_iter(rules.iter().map(|rule| rule.id.clone()));
            let versions = ids
                .iter()
                .map(|id| self.seen(id, resource).resource_version);
            // A feed goes back for a rule whose first writes it has passed, or which needs old objects.
            let since = versions.filter(|it| *it > 0).min().unwrap_or(0);
            match self.feeds.get_mut(&key).filter(|_| new.is_empty()) {
                Some(followed) => followed.rules = ids,
                None => self.start_feed(key.clone(), ids, since),
            }
            for id in &new {
                self.restoring.insert((id.clone(), Arc::clone(&key.1)));
                self.resume_failures(id);
            }
            let is_due = |rule: &&&TriggeredRule| {
                new.contains(&rule.id) || spec(before, &rule.id) != spec(&view, &rule.id)
            };
            self.start_pass(
                &key.1,
                rules
                    .iter()
                    .filter(is_due)
                    .map(|it| it.id.clone())
                    .collect(),
            );
        }
    }

    pub(super) fn seen(&self, rule: &RuleId, resource: &Resource) -> Mark {
        let progress = self.progress.rules.get(rule);
        progress
            .and_then(|it| it.seen.get(&resource.title()).copied())
            .unwrap_or_default()
    }

    fn resume_failures(&mut self, rule: &RuleId) {
        let stored = self.progress.rules.get(rule).map(|it| it.failed.clone());
        for trigger in stored.into_iter().flatten() {
            let pair = (rule.clone(), trigger);
            let attempt = Attempt {
                event: Event::Missed { is_new: true },
                ..Attempt::default()
            };
            self.failures
                .insert(pair.clone(), attempt, 0, "it failed before a restart");
            self.revisit_soon(pair);
        }
    }

    pub(super) fn start_pass(&mut self, resource: &Arc<Resource>, mut rules: Vec<RuleId>) {
        let has_pass =
            |rule: &TriggeredRule| rule.synchronizes() || rule.rule().background.fires_on_existing;
        rules.retain(|id| self.view.rules.get(id).is_some_and(has_pass));
        if !rules.is_empty() {
            let key = (Purpose::Pass, Arc::clone(resource));
            rules.extend(self.feeds.remove(&key).into_iter().flat_map(|it| it.rules));
            rules.sort_by_key(|id| {
                self.view
                    .rules
                    .get(id)
                    .map(|it| (it.policy.key(), it.position))
            });
            rules.dedup();
            self.start_feed(key, rules, 0);
        }
    }

    fn start_feed(&mut self, key: FeedKey, rules: Vec<RuleId>, since: u64) {
        let hears_deletions = |id| {
            self.view
                .rules
                .get(id)
                .is_some_and(|it| it.watches(Operation::Delete))
        };
        let source = Source {
            api: self.reconciler.cluster.api.clone(),
            purpose: key.0,
            resource: Resource::clone(&key.1),
            since,
            needs_deletions: key.0 == Purpose::Triggers && rules.iter().any(hears_deletions),
        };
        let (queue, task) = (Arc::clone(&self.queue), Task::Read(key.clone()));
        // A feed that is not woken stalls, so this goes past the queue's limit.
        let wake = move || {
            queue.requeue(
                crate::cluster::queue::Work {
                    key: task.clone(),
                    items: Default::default(),
                    failures: 0,
                },
                Instant::now(),
            )
        };
        let followed = Followed {
            feed: source.start(wake),
            rules,
            resource_version: 0,
            has_started: false,
            error: None,
            listed: None,
            known: self
                .feeds
                .remove(&key)
                .map(|it| it.known)
                .unwrap_or_default(),
            time: 0,
            saved: Instant::now(),
        };
        self.feeds.insert(key, followed);
    }
}

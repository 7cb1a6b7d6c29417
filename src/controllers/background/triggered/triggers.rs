//! Turns what the feeds show into visits of triggers.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use tracing::warn;

use super::super::writer::MANAGERS;
use super::content::content_digest;
use super::controller::{FeedKey, Session, Task};
use super::downstream::is_terminating;
use super::feed::{Item, Purpose};
use super::index::Entry;
use super::lifecycle::{Attempt, Event, failed};
use super::ownership::Origin;
use super::progress::Mark;
use super::reconciler::{Context, Performed};
use super::retries::{Pair, SourceKey};
use super::rules::{Resource, RuleId, TriggeredRule};
use crate::admission::policies::resource_version;
use crate::cluster::shared_watches::Change;
use crate::controllers::runtime::{ReconcileError, Reconciled};
use crate::k8s::attributes::Operation;
use crate::k8s::managed_fields::{writers, written_at};
use crate::k8s::pointer::{remove, text};
use crate::k8s::reference::ObjectReference;

/// How long one feed is read before the others have their turn.
const TURN: Duration = Duration::from_millis(50);
const BACK_OFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(120));

/// What is kept of each object of a resource that holds triggers.
pub(super) struct KnownTrigger {
    name: Box<str>,
    namespace: Box<str>,
    resource_version: u64,
    content: u64,
    is_terminating: bool,
    /// The object as text, only if a rule will need it as the old one.
    text: Option<Box<str>>,
}

impl KnownTrigger {
    fn reference(&self, resource: &Resource, uid: &str) -> ObjectReference {
        ObjectReference::new(
            &resource.api_version(),
            &resource.kind,
            &self.namespace,
            &self.name,
        )
        .with_uid(uid)
    }

    fn object(&self) -> Value {
        let parse = |text: &str| serde_json::from_str(text).ok();
        self.text.as_deref().and_then(parse).unwrap_or_default()
    }
}

fn as_text(object: &Value) -> Box<str> {
    let mut object = object.clone();
    remove(&mut object, "/metadata/managedFields");
    object.to_string().into()
}

/// The event that a listed object stands for, if it was written after `seen`.
pub(super) fn missed(context: &Context<'_>, seen: Mark, object: &Value) -> Option<Attempt> {
    let event = match is_terminating(object) {
        _ if !seen.precedes(object)
            && !(is_terminating(object) && seen.precedes_write(object) && !seen.is_of_policy) =>
        {
            return None;
        }
        true => Event::Deleted(object.clone()),
        false => Event::Missed {
            is_new: seen.precedes_creation(object),
        },
    };
    Some(Attempt {
        event,
        depth: u8::from(is_ours_alone(context, object)),
        ..Attempt::default()
    })
}

/// Whether it is a downstream that nobody else has written, whichever replica made it.
fn is_ours_alone(context: &Context<'_>, object: &Value) -> bool {
    !is_terminating(object)
        && writers(object).all(|entry| MANAGERS.contains(&text(entry, "/manager")))
        && matches!(
            context.evaluator.signer.origin(object),
            Some(Origin::Signed(_))
        )
}

impl Session {
    pub(super) async fn read(&mut self, key: &FeedKey) -> Reconciled {
        // What has been generated must be known before anything more is.
        let is_filling = |((purpose, _), it): (&FeedKey, &super::controller::Followed)| {
            *purpose == Purpose::Downstreams && !it.has_started
        };
        if key.0 != Purpose::Downstreams && self.feeds.iter().any(is_filling) {
            return Ok(Some(TURN));
        }
        let (view, reconciler) = (Arc::clone(&self.view), Arc::clone(&self.reconciler));
        let context = self.note_key_error(
            reconciler
                .context(&view.snapshot.set, &view.rules, &view.catalog)
                .await,
        )?;
        let end = Instant::now() + TURN;
        while Instant::now() < end {
            let Some(item) = self
                .feeds
                .get_mut(key)
                .and_then(|it| it.feed.items.try_recv().ok())
            else {
                return Ok(None);
            };
            self.take(&context, key, item).await;
        }
        Ok(Some(Duration::ZERO))
    }

    fn note_key_error<T>(
        &mut self,
        outcome: Result<T, crate::cluster::api::ApiError>,
    ) -> Result<T, ReconcileError> {
        const START: &str = "cannot get the key that signs what is generated";
        self.alarms.retain(|_, alarm| !alarm.starts_with(START));
        outcome.map_err(|error| {
            let message = format!("{START}: {error}");
            (self.alarms).extend(
                self.view
                    .active
                    .keys()
                    .map(|id| (id.clone(), message.clone())),
            );
            self.supervise_soon();
            ReconcileError::Other(message)
        })
    }

    async fn take(&mut self, context: &Context<'_>, key: &FeedKey, item: Item) {
        let Some(followed) = self.feeds.get_mut(key) else {
            return;
        };
        if let (Item::Listed(object), Some(listed)) = (&item, &mut followed.listed) {
            listed.insert(text(object, "/metadata/uid").to_owned());
        }
        match (key.0, item) {
            (Purpose::Pass, Item::Listing) => {}
            (_, Item::Listing) => followed.listed = Some(HashSet::new()),
            (_, Item::Failed(error)) => {
                (followed.has_started, followed.error) = (true, Some(error.clone()));
                self.log.failed(
                    &format!("follow {}", key.1.title()),
                    &ReconcileError::Other(error),
                );
                self.supervise_soon();
            }
            (_, Item::Watching) => {
                if followed.error.take().is_some() {
                    self.supervise_soon();
                }
            }
            (_, Item::LostDeletions) => self.lost_deletions(key),
            (
                _,
                Item::ListEnded {
                    resource_version,
                    is_current,
                },
            ) => self.list_ended(key, resource_version, is_current),
            (Purpose::Downstreams, Item::Listed(object) | Item::Applied(object)) => {
                let is_first_list = followed.resource_version == 0;
                self.downstream_applied(context, &object, is_first_list);
            }
            (Purpose::Downstreams, Item::Deleted(object)) => {
                let known = self.index.get(&ObjectReference::to(&object));
                let is_it = |it: &&Entry| {
                    it.object.uid == text(&object, "/metadata/uid")
                        && it.resource_version <= resource_version(&object)
                };
                if let Some(known) = known.filter(is_it).cloned() {
                    self.downstream_gone(known);
                }
            }
            (Purpose::Pass, Item::Listed(object)) => self.pass(context, key, &object).await,
            (Purpose::Pass, Item::Applied(_) | Item::Deleted(_)) => {}
            (Purpose::Triggers, Item::Listed(object)) => {
                self.trigger_changed(context, key, &object, None).await
            }
            (Purpose::Triggers, Item::Applied(object)) => {
                self.trigger_changed(context, key, &object, Some(false))
                    .await
            }
            (Purpose::Triggers, Item::Deleted(object)) => {
                self.trigger_changed(context, key, &object, Some(true))
                    .await
            }
        }
    }

    fn downstream_applied(&mut self, context: &Context<'_>, object: &Value, is_first_list: bool) {
        let Some(origin) = context.evaluator.signer.origin(object) else {
            return;
        };
        let mut entry = Entry::new(object, origin, false);
        if let Some(known) = self.index.get(&entry.object) {
            let is_same = known.object.uid == entry.object.uid;
            if known.resource_version >= entry.resource_version
                || is_same && known.content == entry.content
            {
                return;
            }
            entry.is_edited = true;
            if is_same && known.origin.record().is_some() && entry.origin.record().is_none() {
                entry.origin = known.origin.clone();
            }
        }
        let origin = entry.origin.clone();
        self.index.insert(entry);
        // A pass is about to go through those of the first list.
        let has_pass = self.feeds.keys().any(|key| key.0 == Purpose::Pass);
        if !(is_first_list && has_pass) {
            self.revisit_owner(&origin);
        }
    }

    /// The entry stays until its owner has looked, since the object may only have lost its labels.
    fn downstream_gone(&mut self, entry: Entry) {
        if self.revisit_owner(&entry.origin) && entry.origin.record().is_some() {
            self.index.insert(Entry {
                is_settled: false,
                is_edited: true,
                is_missing: true,
                ..entry
            });
        } else {
            self.index.remove(&entry.object);
        }
    }

    /// False unless a rule synchronizes the downstream.
    fn revisit_owner(&self, origin: &Origin) -> bool {
        let view = &self.view;
        let rule = match origin {
            Origin::Signed(record) => view.rules.get(&record.rule),
            Origin::Claimed { trigger, .. } => view.rules.values().find(|rule| {
                origin.is_of_rule(rule)
                    && (rule.policy.key().namespace.iter()).all(|own| *own == trigger.namespace)
            }),
        };
        let Some((rule, resources)) = rule
            .filter(|it| it.synchronizes())
            .and_then(|it| Some((it, view.active.get(&it.id)?)))
        else {
            return false;
        };
        let named = origin.trigger();
        let find = |resource: &Resource| match named.uid.as_str() {
            "" => Some(ObjectReference {
                api_version: resource.api_version(),
                ..named.clone()
            }),
            uid => {
                let followed = self
                    .feeds
                    .get(&(Purpose::Triggers, Arc::new(resource.clone())))?;
                Some(followed.known.get(uid)?.reference(resource, uid))
            }
        };
        let trigger = match origin {
            Origin::Signed(_) => Some(named.clone()),
            Origin::Claimed { .. } => resources
                .iter()
                .filter(|it| it.kind == named.kind)
                .find_map(find),
        };
        trigger
            .map(|trigger| self.revisit_soon((rule.id.clone(), trigger)))
            .is_some()
    }

    pub(super) fn revisit_soon(&self, pair: Pair) {
        if !self.queue.add(Task::Revisit(Box::new(pair))) {
            let full = ReconcileError::Other(
                "its queue is full, so it is left to the hourly pass".to_owned(),
            );
            self.log.failed("repair a downstream", &full);
        }
    }

    fn list_ended(&mut self, key: &FeedKey, resource_version: u64, is_current: bool) {
        let Some(followed) = self.feeds.get_mut(key) else {
            return;
        };
        let listed = followed.listed.take().unwrap_or_default();
        (followed.has_started, followed.resource_version) = (true, resource_version.max(1));
        match key.0 {
            Purpose::Downstreams => {
                let is_gone = |it: &&Entry| {
                    key.1.holds(&it.object)
                        && it.resource_version <= resource_version
                        && !listed.contains(&it.object.uid)
                };
                for entry in Vec::from_iter(self.index.all().filter(is_gone).cloned()) {
                    self.downstream_gone(entry);
                }
            }
            Purpose::Triggers => {
                let is_gone = |uid: &String, it: &mut KnownTrigger| {
                    it.resource_version <= resource_version && !listed.contains(uid)
                };
                let gone = Vec::from_iter(followed.known.extract_if(is_gone));
                for (uid, known) in gone {
                    let trigger = known.reference(&key.1, &uid);
                    self.index
                        .of_trigger(&trigger)
                        .for_each(|it| _ = self.revisit_owner(&it.origin));
                }
                self.advance(key, resource_version, is_current);
            }
            Purpose::Pass => {
                for id in self.feeds.remove(key).into_iter().flat_map(|it| it.rules) {
                    self.restoring.remove(&(id, Arc::clone(&key.1)));
                }
                self.supervise_soon();
                // What no pass has reached may have lost its trigger.
                if !self.feeds.keys().any(|key| key.0 == Purpose::Pass) {
                    (self.index.all().filter(|it| !it.is_settled))
                        .for_each(|it| _ = self.revisit_owner(&it.origin));
                }
            }
        }
    }

    /// Notes that the feed's rules have seen every write up to `resource_version`.
    fn advance(&mut self, key: &FeedKey, resource_version: u64, is_present: bool) {
        let Some(followed) = self.feeds.get(key) else {
            return;
        };
        for id in &followed.rules {
            let progress = self.progress.rules.get_mut(id);
            if let Some(seen) = progress.and_then(|it| it.seen.get_mut(&key.1.title()))
                && (is_present || resource_version >= seen.resource_version)
            {
                *seen = Mark {
                    time: seen.time.max(followed.time),
                    resource_version,
                    is_of_policy: false,
                };
            }
        }
        if self.is_ahead.remove(&key.1) {
            self.unsaved.extend(followed.rules.iter().cloned());
            self.supervise_soon();
        }
    }

    fn lost_deletions(&mut self, key: &FeedKey) {
        let hears = |id: &&RuleId| {
            self.view
                .rules
                .get(id)
                .is_some_and(|it| it.watches(Operation::Delete))
        };
        let rules = self.feeds.get(key).into_iter().flat_map(|it| &it.rules);
        for id in Vec::from_iter(rules.filter(hears).cloned()) {
            let since =
                jiff::Timestamp::from_second(self.seen(&id, &key.1).time).unwrap_or_default();
            let message = format!(
                "it may have missed deletions of {} since {since}, which the API server no longer remembers",
                key.1.title()
            );
            warn!(rule = %id, "{message}");
            self.policies.metrics.unreported("deletion", "history_gone");
            self.alarms.insert(id, message);
        }
        self.is_ahead.insert(Arc::clone(&key.1));
        self.supervise_soon();
    }

    async fn pass(&mut self, context: &Context<'_>, key: &FeedKey, object: &Value) {
        let trigger = ObjectReference::to(object);
        let known = (self.feeds.get(&(Purpose::Triggers, Arc::clone(&key.1))))
            .and_then(|it| it.known.get(&trigger.uid));
        // A long pass falls behind, and must not undo what a later write has led to.
        let is_stale = known.is_some_and(|it| {
            it.resource_version > resource_version(object) && it.content != content_digest(object)
        });
        let fresh = match is_stale {
            true => context.read_trigger(&trigger).await.ok().flatten(),
            false => None,
        };
        let object = fresh.as_ref().unwrap_or(object);
        if is_terminating(object) || is_stale && fresh.is_none() {
            return;
        }
        let attempt = |session: &Self, rule: &TriggeredRule| {
            let since = session.progress.rules.get(&rule.id)?.since;
            let restores = session
                .restoring
                .contains(&(rule.id.clone(), Arc::clone(&key.1)))
                && since.precedes(object)
                && !(rule.rule().background.skips_background_requests
                    && is_ours_alone(context, object));
            Some(Attempt {
                event: Event::Pass { restores },
                ..Attempt::default()
            })
        };
        self.visit_all(context, key, &trigger, Some(object), attempt)
            .await;
        self.keep_as_old(&key.1, &trigger, object);
    }

    /// `is_deletion` is `None` for the item of a list.
    async fn trigger_changed(
        &mut self,
        context: &Context<'_>,
        key: &FeedKey,
        object: &Value,
        is_deletion: Option<bool>,
    ) {
        let Some(followed) = self.feeds.get_mut(key) else {
            return;
        };
        let (trigger, is_gone) = (ObjectReference::to(object), is_deletion == Some(true));
        let now = KnownTrigger {
            name: trigger.name.as_str().into(),
            namespace: trigger.namespace.as_str().into(),
            resource_version: resource_version(object),
            content: content_digest(object),
            is_terminating: is_gone || is_terminating(object),
            text: None,
        };
        let (version, content, is_ending) = (now.resource_version, now.content, now.is_terminating);
        let is_in_order =
            followed.resource_version > 0 && followed.listed.is_none() && is_deletion.is_some();
        followed.time = followed.time.max(written_at(object));
        let before = match is_gone {
            true => followed.known.remove(&trigger.uid),
            false => followed.known.insert(trigger.uid.clone(), now),
        };
        let is_news = before
            .as_ref()
            .is_none_or(|it| !it.is_terminating && (is_ending || it.content != content));
        let depth = context.memory.depth(object, is_ending);
        let attempt = |session: &Self, rule: &TriggeredRule| {
            let seen = session.seen(&rule.id, &key.1);
            if is_deletion.is_none() {
                let mut attempt = missed(context, seen, object)?;
                if let (Some(before), false, true) = (&before, is_ending, is_news) {
                    attempt.event = Event::Updated(before.object());
                }
                attempt.depth = attempt.depth.max(depth);
                return (is_news || seen.is_of_policy).then_some(attempt);
            }
            let event = match &before {
                _ if !is_news || !seen.precedes_write(object) => return None,
                _ if is_ending => Event::Deleted(object.clone()),
                Some(before) => Event::Updated(before.object()),
                None => Event::Created,
            };
            let is_foreign_downstream =
                before.is_none() && !is_gone && is_ours_alone(context, object);
            Some(Attempt {
                event,
                depth: depth.max(is_foreign_downstream.into()),
                ..Attempt::default()
            })
        };
        if self
            .visit_all(
                context,
                key,
                &trigger,
                Some(object).filter(|_| !is_ending),
                attempt,
            )
            .await
        {
            self.is_ahead.insert(Arc::clone(&key.1));
        }
        self.keep_as_old(&key.1, &trigger, object);
        if is_in_order {
            self.advance(key, version, false);
        }
    }

    fn keep_as_old(&mut self, resource: &Arc<Resource>, trigger: &ObjectReference, object: &Value) {
        let Some(followed) = self
            .feeds
            .get_mut(&(Purpose::Triggers, Arc::clone(resource)))
        else {
            return;
        };
        let needs_it = |rule: &TriggeredRule| {
            let target = resource.target(&trigger.namespace, Operation::Update);
            let mut selected = self.view.snapshot.set.select_background(&target);
            selected = selected.only(|it| std::ptr::eq(it.rule, rule.rule()));
            !selected.is_empty()
                && (rule.rule().background.reads_old_object
                    || rule.synchronizes()
                        && self
                            .index
                            .of_trigger(trigger)
                            .any(|it| it.origin.is_of_rule(rule)))
        };
        if (followed.rules.iter()).any(|id| self.view.rules.get(id).is_some_and(needs_it))
            && let Some(known) = followed.known.get_mut(&trigger.uid)
            && known.text.is_none()
            && known.content == content_digest(object)
        {
            known.text = Some(as_text(object));
        }
    }

    /// Whether any of the feed's rules had to do with the trigger.
    async fn visit_all(
        &mut self,
        context: &Context<'_>,
        key: &FeedKey,
        trigger: &ObjectReference,
        object: Option<&Value>,
        attempt: impl Fn(&Self, &TriggeredRule) -> Option<Attempt>,
    ) -> bool {
        let (mut has_matched, mut stopped) = (false, None);
        for id in self
            .feeds
            .get(key)
            .map(|it| it.rules.clone())
            .unwrap_or_default()
        {
            let rule = context.rules.get(&id).filter(|it| {
                self.view.active.contains_key(&id) && stopped != Some(it.policy.key())
            });
            let Some((rule, mut attempt)) =
                rule.and_then(|rule| Some((rule, attempt(self, rule)?)))
            else {
                continue;
            };
            let done = context
                .visit(
                    rule,
                    (&key.1, trigger),
                    object,
                    &mut attempt,
                    &mut self.index,
                )
                .await;
            has_matched |= done.has_matched || done.error.is_some();
            if done.is_complete && rule.policy.stops_at_first_rule() {
                stopped = Some(rule.policy.key());
            }
            self.conclude((id, trigger.clone()), attempt, 0, done, object.is_none());
        }
        has_matched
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
    fn conclude(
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
        // Only the first of a rule's failures is logged, as there may be thousands.
        if failures == 0 && self.failures.of(&pair.0).next().is_none() {
            warn!(rule = %pair.0, kind = pair.1.kind, trigger = pair.1.path(), "{message}");
        }
        if self
            .failures
            .insert(pair.clone(), attempt, failures + 1, &message)
        {
            let wait = BACK_OFF
                .0
                .saturating_mul(2u32.saturating_pow(failures))
                .min(BACK_OFF.1);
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

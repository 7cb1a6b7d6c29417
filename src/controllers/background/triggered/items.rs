//! Takes the items of the feeds: downstreams that come and go, the ends of lists, and failures.

use super::controller::{FeedKey, Session};
use super::feed::{Item, Purpose};
use super::firing::Context;
use super::index::Entry;
use super::ownership::Origin;
use super::rules::{Resource, RuleId};
use super::triggers::KnownTrigger;
use crate::admission::policies::resource_version;
use crate::controllers::runtime::{ReconcileError, Reconciled};
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;
use serde_json::Value;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;
use tracing::warn;

/// How long one feed is read before the others have their turn.
const TURN: Duration = Duration::from_millis(50);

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
        // A pass that outlasts its list's token starts again, and skips what it has done.
        if let (Item::Listed(object), Some(listed)) = (&item, &mut followed.listed)
            && !listed.insert(text(object, "/metadata/uid").to_owned())
        {
            return;
        }
        match (key.0, item) {
            (Purpose::Pass, Item::Listing) => _ = followed.listed.get_or_insert_default(),
            (_, Item::Listing) => followed.listed = Some(HashSet::new()),
            (_, Item::Failed(error)) => {
                (followed.has_started, followed.error) = (true, Some(error.clone()));
                // Nothing would tell of their deletion, so such downstreams are read each time.
                let synchronizes = |it: &Entry| {
                    self.view
                        .rules
                        .get(it.origin.rule())
                        .is_some_and(|it| it.synchronizes())
                };
                if key.0 == Purpose::Downstreams && followed.resource_version == 0 {
                    self.index
                        .retain(|it| !key.1.holds(&it.object) || synchronizes(it));
                }
                self.log.failed(
                    &format!("follow {}", key.1.title()),
                    &ReconcileError::Other(error),
                );
                self.supervise_soon();
            }
            (purpose, Item::Bookmark(resource_version)) => {
                if followed.error.take().is_some() {
                    self.supervise_soon();
                }
                if purpose == Purpose::Triggers {
                    self.advance(key, resource_version, false);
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
    pub(super) fn revisit_owner(&self, origin: &Origin) -> bool {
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
                    // The watch is about to bring again what is newer than a list of the past.
                    (!is_current || it.resource_version <= resource_version)
                        && !listed.contains(uid)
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
                    let is_known =
                        |uid: &String| self.feeds.values().any(|it| it.known.contains_key(uid));
                    (self
                        .index
                        .all()
                        .filter(|it| !it.is_settled || !is_known(&it.origin.trigger().uid)))
                    .for_each(|it| _ = self.revisit_owner(&it.origin));
                }
            }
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
}

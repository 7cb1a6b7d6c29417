//! Turns what the feeds show into visits of triggers.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::super::writer::MANAGERS;
use super::content::content_digest;
use super::controller::{FeedKey, Session};
use super::feed::Purpose;
use super::firing::Context;
use super::lifecycle::{Attempt, Event};
use super::ownership::Origin;
use super::progress::Mark;
use super::rules::{Resource, TriggeredRule};
use crate::admission::policies::resource_version;
use crate::k8s::attributes::Operation;
use crate::k8s::managed_fields::{writers, written_at};
use crate::k8s::pointer::{remove, text};
use crate::k8s::reference::{ObjectReference, is_terminating};

/// Progress is stored this often even if nothing matches, to stay within the history that etcd keeps.
const HISTORY: Duration = Duration::from_secs(120);

/// What is kept of each object of a resource that holds triggers.
pub(super) struct KnownTrigger {
    name: Box<str>,
    namespace: Box<str>,
    pub(super) resource_version: u64,
    content: u64,
    is_terminating: bool,
    /// The object as text, only if a rule will need it as the old one.
    text: Option<Box<str>>,
}

impl KnownTrigger {
    pub(super) fn reference(&self, resource: &Resource, uid: &str) -> ObjectReference {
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
    // A deletion leaves no time in `managedFields`.
    let was_deleted = is_terminating(object) && seen.precedes_write(object) && !seen.is_of_policy;
    if !was_deleted && !seen.precedes(object) {
        return None;
    }
    let event = match is_terminating(object) {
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
    /// Notes that the feed's rules have seen every write up to `resource_version`.
    pub(super) fn advance(&mut self, key: &FeedKey, resource_version: u64, is_present: bool) {
        let Some(followed) = self.feeds.get_mut(key) else {
            return;
        };
        followed.resource_version = followed.resource_version.max(resource_version);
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

    pub(super) async fn pass(&mut self, context: &Context<'_>, key: &FeedKey, object: &Value) {
        let trigger = ObjectReference::to(object);
        let followed = self.feeds.get(&(Purpose::Triggers, Arc::clone(&key.1)));
        // A long pass falls behind, and must not undo what a later write has led to.
        let is_stale = followed.is_some_and(|followed| match followed.known.get(&trigger.uid) {
            Some(it) => {
                it.resource_version > resource_version(object)
                    && it.content != content_digest(object)
            }
            None => followed.resource_version > resource_version(object),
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
    pub(super) async fn trigger_changed(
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
                // Only its version shows that a label was removed, and synchronizing twice does no harm.
                let may_have_changed = rule.synchronizes()
                    && !is_ending
                    && !seen.is_of_policy
                    && seen.precedes_write(object)
                    && !session.index.owned(rule, &trigger).is_empty();
                let event = Event::Missed { is_new: false };
                let doubtful = may_have_changed.then(|| Attempt {
                    event,
                    ..Attempt::default()
                });
                let mut attempt = missed(context, seen, object).or(doubtful)?;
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
        let needs_history = |rule: &TriggeredRule| {
            rule.watches(Operation::Delete) || rule.rule().background.reads_old_object
        };
        if let Some(followed) = self.feeds.get_mut(key)
            && followed.saved.elapsed() > HISTORY
            && (followed.rules.iter()).any(|id| context.rules.get(id).is_some_and(needs_history))
        {
            followed.saved = Instant::now();
            self.is_ahead.insert(Arc::clone(&key.1));
        }
        if is_in_order {
            self.advance(key, version, false);
        }
    }

    pub(super) fn keep_as_old(
        &mut self,
        resource: &Arc<Resource>,
        trigger: &ObjectReference,
        object: &Value,
    ) {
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
}

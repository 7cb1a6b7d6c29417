//! Makes one downstream be as its rule wants it, or deletes it.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::super::outcomes::BackgroundChange;
use super::super::writer::Cause;
use super::content::{has_all_of, has_foreign_fields, pinned};
use super::firing::{Context, Firing, Occasion, WriteError};
use super::index::{Entry, Index};
use super::ownership::{Digests, Origin, Record, address, released};
use super::rules::TriggeredRule;
use crate::admission::policies::resource_version;
use crate::engine::Downstream;
use crate::k8s::managed_fields::created_at;
use crate::k8s::reference::{ObjectReference, is_terminating};
use crate::k8s::support::digest;

/// An object is put back this often in one window, and then not until the window ends.
const MAX_REVERTS: u8 = 10;
const REVERT_WINDOW: Duration = Duration::from_secs(60);

/// What would be lost with an object, beyond what its rule can make again.
fn only_data(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten();
    let content = fields.filter(|(key, _)| !["metadata", "status"].contains(&key.as_str()));
    content
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

impl Context<'_> {
    pub(super) fn rule_digest(&self, rule: &TriggeredRule) -> u32 {
        let digest = self.evaluator.signer.digest(&rule.rule().background.digest);
        u32::try_from(digest >> 32).unwrap_or_default()
    }

    /// Each downstream with its record. `None` if they are new only because the rule draws random
    /// values or reads the clock, which must not replace a password at every pass.
    pub(super) fn prepare(
        &self,
        firing: &Firing<'_>,
        mut downstreams: Vec<Downstream>,
        (input, needs_request): (u64, bool),
        index: &mut Index,
        wanted: &mut Vec<ObjectReference>,
    ) -> Option<Vec<(Downstream, Record)>> {
        if downstreams.is_empty() {
            return None;
        }
        let signer = self.evaluator.signer;
        let output = signer.digest(&Vec::from_iter(downstreams.iter().map(|it| &it.object)));
        let owned = index.owned(firing.rule, firing.trigger);
        let is_redrawn = |entry: &Entry| {
            let digests = entry.origin.record().map(|record| record.digests);
            digests.is_some_and(|it| it.input == input && it.output != output) && !entry.is_edited
        };
        if firing.rule.rule().background.varies
            && owned.iter().filter(|it| is_redrawn(it)).count() >= downstreams.len()
        {
            wanted.extend(owned.into_iter().map(|entry| entry.object));
            return None;
        }
        if let Some(only) = &firing.only {
            let is_claimed =
                |it: &Downstream| only.contains(&address(&ObjectReference::to(&it.object)));
            downstreams.retain(is_claimed);
        }
        let with_record = |downstream: Downstream| {
            wanted.push(ObjectReference::to(&downstream.object));
            let record = Record {
                rule: firing.rule.id.clone(),
                trigger: firing.trigger.clone(),
                source: downstream.source.clone(),
                digests: Digests {
                    rule: self.rule_digest(firing.rule),
                    input,
                    output,
                    object: signer.digest(&downstream.object),
                },
                needs_request,
            };
            (downstream, record)
        };
        Some(downstreams.into_iter().map(with_record).collect())
    }

    /// `None` if there is nothing of the rule's, and nothing amiss.
    pub(super) async fn ensure(
        &self,
        firing: &Firing<'_>,
        downstream: Downstream,
        record: Record,
        index: &mut Index,
    ) -> Result<Option<(ObjectReference, BackgroundChange)>, WriteError> {
        let (rule, object) = (firing.rule, ObjectReference::to(&downstream.object));
        let applies = rule
            .generation()
            .is_some_and(|it| it.uses_server_side_apply);
        let updates = !downstream.is_bare
            && (rule.synchronizes() || rule.is_cel() && firing.occasion == Occasion::Write);
        let known = index.get(&object).cloned();
        if let Some(known) = &known
            && let Some(had) = known
                .origin
                .record()
                .filter(|it| it.rule == rule.id && it.trigger.uid == firing.trigger.uid)
            && known.is_settled
            && (!updates
                || rule.synchronizes()
                    && had.digests.are_current(record.digests)
                    && had.source == record.source)
        {
            return Ok(Some((known.object.clone(), BackgroundChange::Unchanged)));
        }
        let resource = self.resource_of(&object).await?;
        let collection = resource.within(&object.namespace);
        // A first write finds out by itself that the name is taken.
        let mut live = match known.is_none() && firing.is_creation {
            true => None,
            false => self.read(&object).await?,
        };
        let marked = |record: &Record| {
            self.evaluator
                .signer
                .marked(downstream.object.clone(), rule, record)
        };
        if live.is_none() {
            if firing.occasion == Occasion::Repair {
                self.count_revert(&object)?;
            }
            let mut new = marked(&record);
            let created = if applies {
                // This version creates an absent object, and conflicts with a present one.
                json_patch::merge(&mut new, &json!({"metadata": {"resourceVersion": "1"}}));
                self.writer.apply(firing.cause(), collection, &new).await
            } else {
                self.writer.create(firing.cause(), collection, &new).await
            };
            match created {
                Ok(created) => return Ok(Some(self.stored(firing, None, &created, record, index))),
                Err(error) if error.code() == Some(403) && error.is_namespace_gone() => {
                    return Ok(None);
                }
                Err(error) if error.code() == Some(409) => {
                    live = Some(self.read(&object).await?.ok_or(error)?)
                }
                Err(error) => return Err(error.into()),
            }
        }
        let live = live.unwrap_or_default();
        let found = ObjectReference::to(&live);
        // Taking the marks off an object does not make it somebody else's.
        let remembered =
            known.filter(|it| it.object.uid == found.uid && it.origin.record().is_some());
        let marks = self.evaluator.signer.origin(&live);
        let origin = remembered
            .as_ref()
            .map(|it| it.origin.clone())
            .or(marks.clone());
        // Somebody made the same object in the moment between the trigger's write and ours.
        let is_twin = origin.is_none()
            && (firing.written).is_some_and(|(time, version)| {
                created_at(&live) >= time && resource_version(&live) > version
            })
            && live.pointer("/metadata/ownerReferences").is_none()
            && has_all_of(&live, &downstream.object)
            && has_all_of(&downstream.object, &only_data(&live));
        if !is_twin && let Some(owner) = self.other_owner(firing, origin.as_ref()).await? {
            let is_shared = origin.is_some_and(|it| it.is_of_rule(rule));
            return match rule.synchronizes() && !downstream.is_bare && !is_shared {
                true => Err(WriteError::Taken(owner)),
                false => Ok(None),
            };
        }
        let had = marks.as_ref().and_then(Origin::record);
        let is_current = had.is_some_and(|had| {
            let is_same =
                had.digests.are_current(record.digests) || !self.evaluator.signer.has_key();
            let expected = Record {
                digests: had.digests,
                ..record.clone()
            };
            is_same
                && *had == expected
                && has_all_of(&live, &marked(had))
                && (applies || !has_foreign_fields(&live))
        });
        if is_current || !updates || is_terminating(&live) {
            if let Some(origin) = origin {
                index.insert(Entry::new(&live, origin, true));
            }
            return Ok(Some((found, BackgroundChange::Unchanged)));
        }
        if had.is_none_or(|had| had.digests.input == record.digests.input) {
            self.count_revert(&object)?;
        }
        let new = pinned(marked(&record), &live, !applies);
        let written = match applies {
            true => self.writer.apply(firing.cause(), collection, &new).await?,
            false => {
                self.writer
                    .update(firing.cause(), collection, "", &new)
                    .await?
            }
        };
        Ok(Some(self.stored(
            firing,
            Some(&live),
            &written,
            record,
            index,
        )))
    }

    fn stored(
        &self,
        firing: &Firing<'_>,
        before: Option<&Value>,
        after: &Value,
        record: Record,
        index: &mut Index,
    ) -> (ObjectReference, BackgroundChange) {
        index.insert(Entry::new(after, Origin::Signed(record), true));
        (
            ObjectReference::to(after),
            self.wrote(firing, before, after),
        )
    }

    /// Whose an object is, unless this firing may take it. What a rule or a trigger left behind may
    /// be taken. Between two triggers of one rule, the last to be written wins, as in Kyverno.
    async fn other_owner(
        &self,
        firing: &Firing<'_>,
        origin: Option<&Origin>,
    ) -> Result<Option<String>, WriteError> {
        let Some(origin) = origin else {
            return Ok(Some("no policy generated it".to_owned()));
        };
        let is_taken = if !origin.is_of_rule(firing.rule) {
            // A tenant's policy inherits nothing.
            firing.rule.policy.key().namespace.is_some()
                && origin
                    .rule()
                    .parts()
                    .is_none_or(|(key, _)| key.namespace.is_none())
                || self.rules.values().any(|rule| origin.is_of_rule(rule))
        } else if origin.is_for(firing.trigger)
            || firing.occasion == Occasion::Write && !firing.rule.is_cel()
        {
            false
        } else {
            let other = origin.trigger();
            origin.record().is_some() && self.read_trigger(other).await?.is_some()
        };
        Ok(is_taken.then(|| format!("belongs to {}", origin.rule())))
    }

    /// `None` if it is gone, or going.
    pub(super) async fn read_trigger(
        &self,
        trigger: &ObjectReference,
    ) -> Result<Option<Value>, WriteError> {
        let is_it =
            |live: &Value| trigger.uid.is_empty() || ObjectReference::to(live).uid == trigger.uid;
        Ok(self
            .read(trigger)
            .await?
            .filter(|live| is_it(live) && !is_terminating(live)))
    }

    pub(super) fn count_revert(&self, object: &ObjectReference) -> Result<(), WriteError> {
        let key = digest(address(object));
        let lately =
            (self.memory.reverts.get(&key)).filter(|(since, _)| since.elapsed() < REVERT_WINDOW);
        match lately.unwrap_or((Instant::now(), 0)) {
            (_, MAX_REVERTS..) => Err(WriteError::Contested),
            (since, count) => {
                self.memory.reverts.insert(key, (since, count + 1));
                Ok(())
            }
        }
    }

    /// The object of `entry` as it is now, if it still has the signed record that `entry` has.
    async fn proven(&self, entry: &Entry) -> Result<Option<Value>, WriteError> {
        let Some(record) = entry.origin.record() else {
            return Ok(None);
        };
        let is_proven = |live: &Value| {
            let origin = self.evaluator.signer.origin(live);
            let signed = origin.as_ref().and_then(Origin::record);
            signed.is_some_and(|it| (&it.rule, &it.trigger) == (&record.rule, &record.trigger))
                && !is_terminating(live)
        };
        Ok(self.read(&entry.object).await?.filter(is_proven))
    }

    pub(super) async fn delete(
        &self,
        cause: Cause<'_>,
        entry: &Entry,
        index: &mut Index,
    ) -> Result<(), WriteError> {
        if let Some(live) = self.proven(entry).await? {
            let resource = self.resource_of(&entry.object).await?;
            let collection = resource.within(&entry.object.namespace);
            self.writer
                .delete(cause, collection, &live, Some("Background"))
                .await?;
            self.memory.wrote(&live, true, 0);
        }
        index.remove(&entry.object);
        Ok(())
    }

    /// Leaves the object in the cluster, as nobody's downstream.
    pub(super) async fn release(
        &self,
        cause: Cause<'_>,
        entry: &Entry,
        index: &mut Index,
    ) -> Result<(), WriteError> {
        if let Some(live) = self.proven(entry).await? {
            let resource = self.resource_of(&entry.object).await?;
            let collection = resource.within(&entry.object.namespace);
            let written = self
                .writer
                .update(cause, collection, "", &released(live))
                .await?;
            self.memory.wrote(&written, false, 0);
        }
        index.remove(&entry.object);
        Ok(())
    }
}

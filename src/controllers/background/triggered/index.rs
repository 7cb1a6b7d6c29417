//! What is known of the downstreams in the cluster, without their content.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::Value;

use super::content::{content_digest, has_foreign_fields};
use super::ownership::{Origin, address};
use super::rules::TriggeredRule;
use crate::admission::policies::resource_version;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::digest;

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) object: ObjectReference,
    pub(super) origin: Origin,
    pub(super) resource_version: u64,
    pub(super) content: u64,
    /// Whether this content has been checked against its rule.
    pub(super) is_settled: bool,
    /// Whether somebody else is known to have changed it.
    pub(super) is_edited: bool,
    /// Whether it has left the watch.
    pub(super) is_missing: bool,
}

impl Entry {
    pub(super) fn new(object: &Value, origin: Origin, is_settled: bool) -> Self {
        Self {
            object: ObjectReference::to(object),
            origin,
            resource_version: resource_version(object),
            content: content_digest(object),
            is_settled,
            is_missing: false,
            is_edited: !is_settled && has_foreign_fields(object),
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    /// By address.
    entries: HashMap<Arc<str>, Box<Entry>>,
    by_trigger: BTreeSet<(u64, Arc<str>)>,
}

/// By uid, or by name for a claim that has none.
fn trigger_key(trigger: &ObjectReference) -> u64 {
    match trigger.uid.as_str() {
        "" => digest((&trigger.kind, trigger.path())),
        uid => digest(uid),
    }
}

impl Index {
    pub(super) fn get(&self, object: &ObjectReference) -> Option<&Entry> {
        self.entries.get(address(object).as_str()).map(Box::as_ref)
    }

    pub(super) fn insert(&mut self, entry: Entry) {
        self.remove(&entry.object);
        let key: Arc<str> = address(&entry.object).into();
        (self.by_trigger).insert((trigger_key(entry.origin.trigger()), Arc::clone(&key)));
        self.entries.insert(key, Box::new(entry));
    }

    pub(super) fn remove(&mut self, object: &ObjectReference) -> Option<Entry> {
        let (key, entry) = self.entries.remove_entry(address(object).as_str())?;
        (self.by_trigger).remove(&(trigger_key(entry.origin.trigger()), key));
        Some(*entry)
    }

    pub(super) fn retain(&mut self, is_wanted: impl Fn(&Entry) -> bool) {
        self.entries.retain(|_, entry| is_wanted(entry));
        (self.by_trigger).retain(|(_, address)| self.entries.contains_key(address));
    }

    pub(super) fn settle(&mut self, object: &ObjectReference) {
        if let Some(entry) = self.entries.get_mut(address(object).as_str()) {
            (entry.is_settled, entry.is_edited) = (!entry.is_missing, entry.is_missing);
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(Box::as_ref)
    }

    pub(super) fn of_trigger<'a>(
        &'a self,
        trigger: &'a ObjectReference,
    ) -> impl Iterator<Item = &'a Entry> {
        let mut keys = vec![
            trigger_key(trigger),
            trigger_key(&trigger.clone().with_uid("")),
        ];
        keys.dedup();
        let under = move |key: u64| {
            (self.by_trigger.range((key, "".into())..)).take_while(move |it| it.0 == key)
        };
        (keys.into_iter().flat_map(under))
            .filter_map(|(_, address)| self.entries.get(address).map(Box::as_ref))
            .filter(|entry| entry.origin.is_for(trigger))
    }

    /// What `rule` has generated for `trigger`, or is said to have.
    pub(super) fn owned(&self, rule: &TriggeredRule, trigger: &ObjectReference) -> Vec<Entry> {
        let all = self.of_trigger(trigger);
        all.filter(|it| it.origin.is_of_rule(rule))
            .cloned()
            .collect()
    }
}

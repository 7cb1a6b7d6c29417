//! Puts the verified digests into match conditions, so that a write of them calls nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::conditional::Calls;
use crate::admission::backstop::images::list::in_parts;
use crate::admission::backstop::images::{KeptLists, ListId};
use crate::engine::native::match_conditions::{WebhookCondition, compile_time};
use crate::engine::native::verified_images::{binding_part, reads_part};
use crate::policy::PolicySet;

/// These two are for all the lists of one registration.
const MAX_BYTES: usize = 650_000;
const MAX_COMPILE_TIME: Duration = Duration::from_secs(4);
/// What the digests of a part add to the time for its condition.
const PART_COMPILE_TIME: Duration = Duration::from_millis(100);
/// What a part leaves of the longest expression.
const MAX_CONDITION_BYTES: usize = 25_000;
/// Each change has the server compile all conditions again, so new digests take this share of its time.
const COMPILE_SHARE: u32 = 20;

/// A digest that is missing here only costs a write a call.
#[derive(Clone, Default)]
pub(super) struct ImageLists {
    registered: BTreeMap<ListId, BTreeSet<String>>,
    may_grow_at: Option<Instant>,
    has_grown: bool,
    is_behind: bool,
}

impl ImageLists {
    /// A digest leaves at once, and also as soon as its rule's trust changes.
    pub(super) fn follow(&mut self, kept: &KeptLists, set: &PolicySet) {
        let may_grow = self.may_grow_at.is_none_or(|it| it <= Instant::now());
        let before = std::mem::take(&mut self.registered);
        (self.has_grown, self.is_behind) = (false, false);
        for (id, kept) in kept.iter().filter(|(_, it)| it.is_for(set)) {
            let current = (kept.list.entries.iter()).filter(|(_, it)| it.trust == kept.trust);
            let mut images = BTreeSet::from_iter(current.map(|(image, _)| image.clone()));
            let is_known = |image: &String| before.get(id).is_some_and(|it| it.contains(image));
            if !images.iter().all(is_known) {
                (self.has_grown, self.is_behind) = (may_grow, !may_grow);
                images.retain(|it| may_grow || is_known(it));
            }
            self.registered.insert(id.clone(), images);
        }
    }

    pub(super) fn written_in(&mut self, time: Duration) {
        if self.has_grown {
            self.may_grow_at = Some(Instant::now() + time * COMPILE_SHARE);
        }
    }

    /// How long until the digests that were held back are due.
    pub(super) fn wait(&self) -> Option<Duration> {
        let due = self.may_grow_at.filter(|_| self.is_behind)?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Each part of a list gets a webhook of its own, since conditions can only all hold.
    pub(super) fn fill(&self, calls: &mut Calls) {
        let mut left = (MAX_BYTES, MAX_COMPILE_TIME);
        for group in &mut calls.conditional {
            let Some(listed) = &group.listed else {
                continue;
            };
            let images = self.registered.get(&listed.id).into_iter().flatten();
            let mut parts = in_parts(images.map(String::as_str), |it| it.len() + 3);
            let mut reading = group.conditions.clone();
            reading.retain(|it| it.expression.as_deref().is_some_and(reads_part));
            let lengths = || {
                reading
                    .iter()
                    .filter_map(|it| Some(it.expression.as_ref()?.len()))
            };
            let may_skip = listed.may_skip && lengths().all(|it| it <= MAX_CONDITION_BYTES);
            let mut fits = |part: &&Vec<&str>| {
                let list: usize = part.iter().map(|it| it.len() + 3).sum();
                let bytes = left.0.checked_sub(lengths().map(|it| it + list).sum());
                let time = left
                    .1
                    .checked_sub(compile_time(&reading) + PART_COMPILE_TIME);
                bytes.zip(time).map(|rest| left = rest).is_some()
            };
            let count = parts.iter().take_while(|it| may_skip && fits(it)).count();
            if count < parts.len() {
                parts.truncate(count);
                parts.resize(count.max(1), Vec::new());
                calls.unconditional.extend(listed.rules.iter().cloned());
            }
            let filled = |condition: &WebhookCondition| match &condition.expression {
                Some(expression) if reads_part(expression) => {
                    let with = |position| {
                        let mut own = condition.clone();
                        own.expression = Some(binding_part(expression, &parts, position));
                        own
                    };
                    (0..parts.len()).map(with).collect()
                }
                _ => vec![condition.clone()],
            };
            group.conditions = group.conditions.iter().flat_map(filled).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::admission::backstop::images::Kept;
    use crate::admission::backstop::images::list::{List, ListedImage};
    use crate::policy::{Options, compile};

    #[test]
    fn a_digest_joins_when_there_is_time_and_leaves_at_once() {
        let policy = json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": {}});
        let [set, next] = [(); 2].map(|()| PolicySet::new([compile(&policy, &Options::default())]));
        let (key, rule) = (set.policies()[0].key().clone(), "r".into());
        let (id, mut lists) = (ListId { key, rule }, ImageLists::default());
        let mut follow = |entries: &[(&str, &str)], current: &PolicySet| {
            let entry = |(image, trust): &(&str, &str)| {
                let (by, trust) = (Default::default(), (*trust).to_owned());
                (
                    (*image).to_owned(),
                    ListedImage {
                        by,
                        trust,
                        verified: 0,
                        wanted: 0,
                    },
                )
            };
            let entries = entries.iter().map(entry).collect();
            let kept = Kept {
                list: Arc::new(List {
                    entries,
                    denies: true,
                }),
                policy: Arc::downgrade(&set.policies()[0]),
                trust: "new".to_owned(),
                is_catching_up: false,
                problem: None,
            };
            lists.follow(&Arc::new([(id.clone(), kept)].into()), current);
            lists.written_in(Duration::from_secs(5));
            let images = lists.registered.values().flatten().cloned();
            (String::from_iter(images), lists.wait().is_some())
        };
        let first = follow(&[("a", "new"), ("b", "new"), ("c", "old")], &set);
        assert_eq!(first, ("ab".to_owned(), false));
        assert_eq!(
            follow(&[("a", "new"), ("d", "new")], &set),
            ("a".to_owned(), true)
        );
        assert_eq!(follow(&[("a", "new")], &next), (String::new(), false));
    }
}

//! The latest denials of all replicas, in a ConfigMap of our own namespace.
//!
//! Events would not do: any tenant can write them, and the server keeps them for an hour.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Mutex;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::k8s::pointer::text;
use crate::k8s::support::{digest, locked};

pub(crate) const CONFIG_MAP: &str = "kubegate-denials";
pub(crate) const KEY: &str = "denials";
pub(crate) const RETENTION: SignedDuration = SignedDuration::from_hours(7 * 24);
/// Half of what a ConfigMap may hold: over 1,000 entries.
const MAX_BYTES: usize = 512 << 10;
const MAX_PENDING: usize = 4096;
/// Repetitions within one such stretch of the clock are one entry.
const FOLD_SECONDS: i64 = 300;

/// Other releases read this, so a field may be added but never changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DenialEntry {
    pub(crate) first_timestamp: String,
    pub(crate) last_timestamp: String,
    pub(crate) count: u64,
    pub(crate) user: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) impersonated_by: String,
    pub(crate) verb: String,
    pub(crate) kind: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) subresource: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) rules: Vec<String>,
    /// The last one's, as is the id.
    pub(crate) message: String,
    pub(crate) id: String,
}

impl DenialEntry {
    pub(crate) fn last(&self) -> Timestamp {
        self.last_timestamp.parse().unwrap_or_default()
    }

    /// The same for repetitions.
    fn key(&self) -> u64 {
        let who = (&self.user, &self.impersonated_by, &self.verb);
        let what = (&self.kind, &self.subresource, &self.namespace, &self.name);
        let when = self.last().as_second() / FOLD_SECONDS;
        digest((who, what, &self.rules, when))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RecentDenials {
    pub(crate) items: Vec<DenialEntry>,
    /// The time of the latest denial that there was no room for, in Unix seconds.
    pub(crate) dropped_until: i64,
}

impl RecentDenials {
    /// `stored` is the ConfigMap, or null. What cannot be read counts as dropped.
    pub(crate) fn read(stored: &Value) -> Self {
        match text(stored, &format!("/data/{KEY}")) {
            "" => Self::default(),
            stored => serde_json::from_str(stored).unwrap_or_else(|_| Self {
                items: Vec::new(),
                dropped_until: Timestamp::now().as_second(),
            }),
        }
    }

    /// Also folds repetitions, and keeps to the limits.
    pub(crate) fn merge(&mut self, other: Self, now: Timestamp) {
        self.dropped_until = self.dropped_until.max(other.dropped_until);
        let mut all = std::mem::take(&mut self.items);
        all.extend(other.items);
        all.retain(|entry| now.duration_since(entry.last()) < RETENTION);
        all.sort_by_cached_key(|entry| Reverse(entry.last()));
        let mut places = HashMap::new();
        for entry in all {
            let place = *places.entry(entry.key()).or_insert(self.items.len());
            match self.items.get_mut(place) {
                None => self.items.push(entry),
                // A write whose reply was lost has been made again.
                Some(later) if *later == entry => {}
                Some(later) => {
                    later.count = later.count.saturating_add(entry.count);
                    later.first_timestamp =
                        entry.first_timestamp.min(later.first_timestamp.clone());
                }
            }
        }
        self.trim();
    }

    /// Namespaces take turns at the room, and so do the users in each, newest first. So a flood
    /// pushes out only its own.
    fn trim(&mut self) {
        let groups: [fn(&DenialEntry) -> u64; 2] = [
            |entry| digest((&entry.namespace, &entry.user)),
            |entry| digest(&entry.namespace),
        ];
        for group in groups {
            let mut seen = HashMap::new();
            let turn = |entry: DenialEntry| {
                let count: &mut usize = seen.entry(group(&entry)).or_default();
                *count += 1;
                (*count, entry)
            };
            let mut turns = Vec::from_iter(self.items.drain(..).map(turn));
            turns.sort_by_key(|(turn, _)| *turn);
            self.items.extend(turns.into_iter().map(|(_, entry)| entry));
        }
        let mut size = 0;
        self.items.retain(|entry| {
            size += json!(entry).to_string().len() + 1;
            if size > MAX_BYTES {
                self.dropped_until = self.dropped_until.max(entry.last().as_second());
            }
            size <= MAX_BYTES
        });
    }
}

/// This replica's denials that are not stored yet.
#[derive(Default)]
pub(crate) struct PendingDenials {
    waiting: Mutex<RecentDenials>,
    pub(crate) added: watch::Sender<()>,
}

impl PendingDenials {
    pub(super) fn offer(&self, entry: DenialEntry) {
        let mut waiting = locked(&self.waiting);
        waiting.items.push(entry);
        if waiting.items.len() >= MAX_PENDING {
            waiting.merge(RecentDenials::default(), Timestamp::now());
        }
        self.added.send_replace(());
    }

    pub(crate) fn take(&self) -> RecentDenials {
        std::mem::take(&mut locked(&self.waiting))
    }

    pub(crate) fn put_back(&self, taken: RecentDenials) {
        locked(&self.waiting).merge(taken, Timestamp::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_800_000_000;

    fn entry(namespace: &str, user: &str, name: usize, age: i64) -> DenialEntry {
        let time = Timestamp::from_second(NOW - age).unwrap().to_string();
        DenialEntry {
            first_timestamp: time.clone(),
            last_timestamp: time,
            count: 1,
            user: user.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_string(),
            ..DenialEntry::default()
        }
    }

    fn merged(items: Vec<DenialEntry>) -> RecentDenials {
        let (mut all, dropped_until) = (RecentDenials::default(), 0);
        let new = RecentDenials {
            items,
            dropped_until,
        };
        all.merge(new, Timestamp::from_second(NOW).unwrap());
        all
    }

    #[test]
    fn repetitions_are_counted_and_old_entries_expire() {
        let ages = [30, 10, 10, 20, 4000, 8 * 24 * 3600];
        let all = merged(ages.map(|age| entry("a", "tom", 1, age)).into());
        let expected = DenialEntry {
            count: 3,
            first_timestamp: entry("", "", 0, 30).first_timestamp,
            ..entry("a", "tom", 1, 10)
        };
        assert_eq!(all.items, [expected, entry("a", "tom", 1, 4000)]);
        assert_eq!(all.dropped_until, 0);
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_and_leaves_a_mark() {
        let quiet = [entry("a", "ann", 0, 900), entry("b", "bob", 0, 900)];
        let one_user = (0..4000).map(|name| entry("a", "tom", name, 5));
        let many_users = (0..4000).map(|user| entry("c", &user.to_string(), 0, 5));
        let all = merged(one_user.chain(many_users).chain(quiet.clone()).collect());
        assert!(quiet.iter().all(|entry| all.items.contains(entry)));
        assert!(json!(all.items).to_string().len() <= MAX_BYTES + 1);
        assert_eq!(all.dropped_until, NOW - 5);
    }
}

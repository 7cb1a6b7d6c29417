//! One leader's work on the lists.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use serde_json::Value;
use tokio::task::block_in_place;
use tracing::warn;

use super::Parts;
use super::inbox::Inbox;
use super::ledger::{Candidate, Ledger, Room, Verdict};
use super::tasks::{Done, Tasks};
use super::workloads::Named;
use crate::admission::backstop::images::list::List;
use crate::admission::backstop::images::requests::{Refused, now};
use crate::admission::backstop::images::{Kept, ListId};
use crate::admission::policies::Snapshot;
use crate::cluster::api::ApiError;
use crate::k8s::admission::POLICIES;
use crate::policy::Policy;

// Times are in seconds.
const SWEEP_INTERVAL: i64 = 600;
/// Keys in Secrets are not watched.
const TRUST_INTERVAL: i64 = 5;
/// How long a trust that cannot be read is taken to be as it was.
const TRUST_PATIENCE: i64 = 60;
/// How long a changed policy's native form waits for what is running to be verified.
const CATCH_UP: i64 = 30;
/// Verifications at once: of one list's sweep, of all sweeps, and for one namespace's requests.
const AT_ONCE: [usize; 3] = [6, 24, 8];

pub(super) struct Keeper {
    parts: Parts,
    inbox: Inbox,
    tasks: Tasks,
    lists: BTreeMap<ListId, Tracked>,
    /// The keys and namespaces of the requests that are being verified.
    answering: HashSet<(String, String)>,
    /// The lists for which workloads are being read.
    reading_for: Option<Vec<ListId>>,
    may_read_at: i64,
    gap: Option<String>,
    published_at: i64,
    /// Whether somebody waits for a change that is not published yet.
    is_awaited: bool,
}

struct Tracked {
    ledger: Ledger,
    /// The version of the policy that the ledger's trust is that of.
    policy: Weak<Policy>,
    /// `None` while the trust is being read.
    trust_due: Option<i64>,
    trust_known_at: i64,
    /// Set from a change of the policy until a sweep has ended.
    changed_at: Option<i64>,
    sweep_due: i64,
    verifying: usize,
}

impl Tracked {
    fn is_for(&self, id: &ListId, snapshot: &Snapshot) -> bool {
        let own = id.rules(&snapshot.set).next();
        own.is_some_and(|it| std::ptr::eq(Arc::as_ptr(it.policy), self.policy.as_ptr()))
    }
}

/// The lists are the next leader's now.
impl Drop for Keeper {
    fn drop(&mut self) {
        self.parts.backstop.images.kept.send_replace(Arc::default());
        self.parts.policies.metrics.verified_images([]);
    }
}

impl Keeper {
    pub(super) fn new(parts: Parts) -> Self {
        Self {
            inbox: Inbox::new(&parts),
            tasks: Tasks::new(&parts),
            parts,
            lists: BTreeMap::new(),
            answering: HashSet::new(),
            reading_for: None,
            may_read_at: 0,
            gap: None,
            published_at: 0,
            is_awaited: false,
        }
    }

    pub(super) async fn reconcile(
        &mut self,
        snapshot: &Arc<Snapshot>,
        wanted: &BTreeMap<ListId, String>,
    ) -> Result<(), ApiError> {
        self.lists.retain(|id, _| wanted.contains_key(id));
        for (id, name) in wanted {
            if !self.lists.contains_key(id) {
                let stored = self.parts.cluster.api.find(&POLICIES.item(name)).await?;
                let stored: Value = stored.unwrap_or_default();
                let list = List::read(&stored, &id.variable());
                // An empty list loses nothing if its trust is taken to have changed.
                let patience = if list.entries.is_empty() {
                    2
                } else {
                    TRUST_PATIENCE
                };
                let tracked = Tracked {
                    ledger: Ledger::new(list, now()),
                    policy: Weak::new(),
                    trust_due: Some(0),
                    trust_known_at: now() - TRUST_PATIENCE + patience,
                    changed_at: Some(now()),
                    sweep_due: 0,
                    verifying: 0,
                };
                self.lists.insert(id.clone(), tracked);
            }
        }
        // The lists are kept even if requests cannot be read.
        let read = self.inbox.read().await;
        block_in_place(|| {
            while let Some(done) = self.tasks.next() {
                self.take(done, snapshot, now());
            }
            self.answer(snapshot, now());
            self.start(snapshot, now());
            self.publish(now());
        });
        read.and(self.inbox.write().await)
    }

    fn room(&self, id: &ListId) -> Room {
        let own = self.lists.iter().filter(|(other, _)| other.key == id.key);
        Room::left_by(own.map(|(_, it)| &*it.ledger.list))
    }

    fn take(&mut self, done: Done, snapshot: &Snapshot, now: i64) {
        match done {
            Done::Trust(id, policy, trust) => {
                let Some(tracked) = self.lists.get_mut(&id) else {
                    return;
                };
                let is_changed = !tracked.policy.ptr_eq(&policy);
                let may_wait = !is_changed || tracked.ledger.trust.is_empty();
                if trust.is_certain {
                    tracked.trust_known_at = now;
                } else if may_wait && now - tracked.trust_known_at < TRUST_PATIENCE {
                    tracked.trust_due = Some(now + 1);
                    return;
                }
                (tracked.policy, tracked.trust_due) = (policy, Some(now + TRUST_INTERVAL));
                if tracked.ledger.trust(trust.fingerprint, now) || is_changed {
                    tracked.sweep_due = 0;
                    tracked.changed_at = is_changed.then_some(now).or(tracked.changed_at);
                }
            }
            Done::Workloads(named, took) => {
                // A policy that is edited again and again must not keep the API server listing.
                self.may_read_at = now + took * 4 + if named.is_ok() { 0 } else { 3 };
                self.sweep(named, snapshot, now);
            }
            Done::Verdict(job, verdict) => {
                let mut room = match verdict {
                    Verdict::Passed(_) => self.room(&job.list),
                    _ => Room::default(),
                };
                let Some(tracked) = self.lists.get_mut(&job.list) else {
                    return self
                        .answering
                        .retain(|(key, _)| Some(key) != job.request.as_ref());
                };
                let (ledger, image) = (&mut tracked.ledger, job.candidate.image.clone());
                let is_current = ledger.trust == job.trust;
                let Some(key) = job.request else {
                    tracked.verifying = tracked.verifying.saturating_sub(1);
                    if is_current
                        && let Some(cause) = ledger.record(job.candidate, verdict, &mut room, now)
                    {
                        warn!(image, list = %job.list, cause, "not listed as verified");
                    }
                    return;
                };
                self.answering.retain(|(other, _)| *other != key);
                match verdict {
                    _ if !is_current => {}
                    Verdict::Passed(by) if ledger.add(&image, &by, &mut room, now) => {
                        self.is_awaited = true;
                    }
                    Verdict::Passed(_) => {
                        warn!(image, list = %job.list, "the list of verified images is full");
                        self.inbox.refuse(&key, Refused::Full, now);
                    }
                    Verdict::Failed(cause) | Verdict::Unknown(cause) => {
                        self.inbox.refuse(&key, Refused::Unverified(cause), now);
                    }
                }
            }
        }
    }

    fn sweep(&mut self, named: Result<Named, ApiError>, snapshot: &Snapshot, now: i64) {
        self.gap = match &named {
            Ok(named) => named.gap.clone(),
            Err(error) => Some(error.to_string()),
        };
        for id in self.reading_for.take().unwrap_or_default() {
            let Some(tracked) = self.lists.get_mut(&id) else {
                continue;
            };
            let Ok(named) = &named else {
                tracked.sweep_due = 0;
                continue;
            };
            let reach = id.reach(&snapshot.set, &self.parts.exclusions);
            let own = (named.images.iter())
                .filter_map(|(image, by)| Some((reach.rule(&by.namespace)?.entry(image)?, by)));
            let own = Vec::from_iter(own);
            let own = own.iter().map(|(image, by)| (image.as_str(), *by));
            (tracked.ledger).sweep(own.collect(), named.gap.is_none(), now);
        }
    }

    fn answer(&mut self, snapshot: &Arc<Snapshot>, now: i64) {
        for (key, request) in self.inbox.requests.clone() {
            let mut lists = self.lists.iter_mut();
            let found = lists.find(|(id, _)| id.to_string() == request.list);
            let Some((id, tracked)) = found.filter(|_| request.refused.is_none()) else {
                self.inbox.expire(&key, now);
                continue;
            };
            let namespace = &request.by.namespace;
            let reach = id.reach(&snapshot.set, &self.parts.exclusions);
            let others = self.answering.iter().filter(|(_, it)| it == namespace);
            let spelling = reach
                .rule(namespace)
                .and_then(|it| it.spelling(&request.image));
            if spelling.as_ref() != Some(&request.image) {
                let cause = "the rule does not verify that digest there".to_owned();
                self.inbox.refuse(&key, Refused::Unverified(cause), now);
            } else if !tracked.is_for(id, snapshot) {
                // Its trust is being read.
            } else if tracked.ledger.has(&request.image, now) {
                self.is_awaited = true;
                self.inbox.remove(&key);
            } else if others.count() < AT_ONCE[2]
                && self.answering.insert((key.clone(), namespace.clone()))
            {
                let candidate = Candidate {
                    image: request.image,
                    uses: vec![request.by],
                    errors: 0,
                };
                (self.tasks).verify(snapshot, id, &tracked.ledger.trust, candidate, Some(key));
            }
        }
    }

    fn start(&mut self, snapshot: &Arc<Snapshot>, now: i64) {
        let mut verifying: usize = self.lists.values().map(|it| it.verifying).sum();
        let (may_read, mut due) = (
            self.reading_for.is_none() && now >= self.may_read_at,
            vec![],
        );
        for (id, tracked) in &mut self.lists {
            let is_current = tracked.is_for(id, snapshot);
            let is_new = !is_current && !tracked.ledger.trust.is_empty();
            if (tracked.trust_due.take_if(|it| *it <= now || is_new)).is_some() {
                self.tasks.read_trust(snapshot, id);
            }
            // Every list gets one at a time, whatever the others wait for.
            while is_current
                && tracked.verifying
                    < if verifying < AT_ONCE[1] {
                        AT_ONCE[0]
                    } else {
                        1
                    }
                && let Some(candidate) = tracked.ledger.next(now)
            {
                (tracked.verifying, verifying) = (tracked.verifying + 1, verifying + 1);
                (self.tasks).verify(snapshot, id, &tracked.ledger.trust, candidate, None);
            }
            let is_read = !self.reading_for.iter().flatten().any(|it| it == id);
            let is_swept = (is_current && is_read && tracked.sweep_due != 0)
                && (tracked.ledger.is_swept() && tracked.verifying == 0);
            tracked.ledger.tick(is_swept, now);
            (tracked.changed_at).take_if(|it| is_swept || now - *it > CATCH_UP);
            // Those that are nearly due share the reading.
            due.extend((is_current && tracked.sweep_due <= now + 60).then(|| id.clone()));
        }
        let is_due = |id| self.lists.get(id).is_some_and(|it| it.sweep_due <= now);
        if may_read && due.iter().any(is_due) {
            for (_, tracked) in self.lists.iter_mut().filter(|(id, _)| due.contains(id)) {
                tracked.sweep_due = now + SWEEP_INTERVAL;
            }
            self.reading_for = Some(due);
            self.tasks.read_workloads();
        }
    }

    fn problem(&self, id: &ListId) -> Option<(&'static str, String)> {
        if self.room(id).is_short() {
            let message = "its list of verified images is full, so new digests are denied in the \
                namespaces that hold most; split the policy, or lower revisionHistoryLimit";
            return Some(("ListFull", message.to_owned()));
        }
        let message = format!(
            "what is running cannot all be verified: {}",
            self.gap.as_ref()?
        );
        Some(("WorkloadsUnread", message))
    }

    /// Each change rewrites a native policy, so those of a sweep are gathered.
    fn publish(&mut self, now: i64) {
        let before = Arc::clone(&self.parts.backstop.images.kept.borrow());
        let (is_awaited, is_due) = (
            std::mem::take(&mut self.is_awaited),
            now > self.published_at + 1,
        );
        let (mut all, mut is_changed) = (BTreeMap::new(), before.len() != self.lists.len());
        for (id, tracked) in &self.lists {
            let mut kept = Kept {
                list: Arc::clone(&tracked.ledger.list),
                policy: tracked.policy.clone(),
                trust: tracked.ledger.trust.clone(),
                is_catching_up: tracked.changed_at.is_some(),
                problem: self.problem(id),
            };
            let terms = |it: &Kept| {
                let flags = (it.policy.as_ptr(), it.is_catching_up, it.list.denies);
                (flags, it.trust.clone(), it.problem.clone())
            };
            match before.get(id).filter(|last| terms(last) == terms(&kept)) {
                Some(last) if Arc::ptr_eq(&last.list, &kept.list) => {}
                Some(last) => {
                    let has_others = !last.list.entries.keys().eq(kept.list.entries.keys());
                    match is_awaited || tracked.verifying == 0 || has_others && is_due {
                        true => is_changed = true,
                        false => kept = last.clone(),
                    }
                }
                None => is_changed = true,
            }
            all.insert(id.clone(), kept);
        }
        if is_changed {
            let counts = all.iter().map(|(id, it)| {
                let is_full = matches!(it.problem, Some(("ListFull", _)));
                (&id.key, &*id.rule, it.list.entries.len(), is_full)
            });
            self.parts.policies.metrics.verified_images(counts);
            self.parts.backstop.images.kept.send_replace(Arc::new(all));
            self.published_at = now;
        }
    }
}

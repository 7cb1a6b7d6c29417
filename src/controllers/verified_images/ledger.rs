//! What goes on one list and what leaves it. Times are in seconds since 1970.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use crate::admission::backstop::images::list::{List, ListedImage, Use};
use crate::admission::backstop::images::requests::RENEWAL_SECONDS;

/// For all the lists of one policy, which etcd stores as one object. About 5,000 digests.
const MAX_BYTES: usize = 850_000;
/// A namespace may hold this many times what is still free. So one alone gets four fifths.
const SHARE: usize = 4;
/// How long a digest stays that no workload names.
const GRACE: i64 = 24 * 3600;
/// Signatures are withdrawn, and conditions read the time.
const RECHECK: i64 = 3600;
/// How long a digest stays while its registry cannot be asked.
const MAX_AGE: i64 = 24 * 3600;
/// How long one stays that has yet to be verified under a new trust.
const STALE_FOR: i64 = 120;
/// A registry that hangs must not keep a new rule from ever denying.
const FIRST_SWEEP: i64 = 300;
/// The wait after an error doubles from this, until the next sweep comes first.
const RETRY: i64 = 4;
const MAX_RETRIES: u32 = 7;
const AWAITED_RETRIES: u32 = 3;
/// The credentials that one image is tried with.
const MAX_USES: usize = 4;

/// An image to verify.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Candidate {
    pub(super) image: String,
    pub(super) uses: Vec<Use>,
    pub(super) errors: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    Passed(Use),
    Failed(String),
    /// The rule could not tell.
    Unknown(String),
}

/// The bytes that each namespace holds in the lists of one policy.
#[derive(Default)]
pub(super) struct Room {
    taken: usize,
    by_namespace: HashMap<String, usize>,
}

impl Room {
    pub(super) fn left_by<'l>(lists: impl Iterator<Item = &'l List>) -> Self {
        let mut room = Self::default();
        for (image, entry) in lists.flat_map(|it| &it.entries) {
            room.take(&entry.by.namespace, entry.size(image));
        }
        room
    }

    fn take(&mut self, namespace: &str, bytes: usize) {
        self.taken += bytes;
        match self.by_namespace.get_mut(namespace) {
            Some(own) => *own += bytes,
            None => drop(self.by_namespace.insert(namespace.to_owned(), bytes)),
        }
    }

    fn has(&self, namespace: &str, bytes: usize) -> bool {
        let own = self.by_namespace.get(namespace).copied().unwrap_or(0);
        own + bytes <= MAX_BYTES.saturating_sub(self.taken + bytes) * SHARE
    }

    /// Whether some namespace may be refused its next digest.
    pub(super) fn is_short(&self) -> bool {
        !self.by_namespace.keys().all(|it| self.has(it, 1000))
    }
}

pub(super) struct Ledger {
    pub(super) list: Arc<List>,
    pub(super) trust: String,
    began: i64,
    /// When the entries of another trust go.
    stale_until: i64,
    /// When each image was last given a verdict under this trust, by this leader.
    checked: HashMap<String, i64>,
    /// What the last sweep has yet to verify.
    due: VecDeque<Candidate>,
    retries: Vec<(i64, Candidate)>,
}

impl Ledger {
    pub(super) fn new(stored: List, now: i64) -> Self {
        Self {
            list: Arc::new(stored),
            trust: String::new(),
            began: now,
            stale_until: now + STALE_FOR,
            checked: HashMap::new(),
            due: VecDeque::new(),
            retries: Vec::new(),
        }
    }

    /// Whether it is a new one, under which everything is to be verified again.
    pub(super) fn trust(&mut self, trust: String, now: i64) -> bool {
        if self.trust == trust {
            return false;
        }
        // A trust that keeps changing must not keep the entries of the first.
        if self.list.entries.values().all(|it| it.trust == self.trust) {
            self.stale_until = now + STALE_FOR;
        }
        self.trust = trust;
        self.checked.clear();
        self.due.clear();
        self.retries.clear();
        true
    }

    /// `named` is what workloads name, the most needed first. Unless it `is_whole`, an image that it
    /// lacks may be named all the same.
    pub(super) fn sweep(&mut self, named: Vec<(&str, &Use)>, is_whole: bool, now: i64) {
        let (mut order, mut uses) = (Vec::new(), BTreeMap::<&str, Vec<Use>>::new());
        for (image, by) in named {
            let known = uses.entry(image).or_default();
            order.extend(known.is_empty().then(|| image.to_owned()));
            if known.len() < MAX_USES && !known.contains(by) {
                known.push(by.clone());
            }
        }
        order.iter().for_each(|image| self.renew(image, now));
        let is_named = |image: &str| uses.contains_key(image);
        self.keep(|image, it| !is_whole || is_named(image) || now - it.wanted <= GRACE);
        order.extend((self.list.entries.keys().filter(|it| !is_named(it))).cloned());
        let known = HashSet::<&String>::from_iter(&order);
        (self.checked).retain(|image, at| known.contains(image) && now - *at < RECHECK);
        order.retain(|image| !self.checked.contains_key(image));
        let candidate = |image: String| {
            // The use that it passed for comes first, so that others' bad credentials cannot drop it.
            let own = self.list.entries.get(&image).map(|it| &it.by);
            let others = uses.get(&*image).into_iter().flatten();
            let uses = own.into_iter().chain(others.filter(|it| Some(*it) != own));
            let (uses, errors) = (uses.cloned().collect(), 0);
            Candidate {
                image,
                uses,
                errors,
            }
        };
        self.due = order.into_iter().map(candidate).collect();
        self.retries.clear();
    }

    pub(super) fn next(&mut self, now: i64) -> Option<Candidate> {
        self.due.pop_front().or_else(|| {
            let position = self.retries.iter().position(|(at, _)| *at <= now)?;
            Some(self.retries.swap_remove(position).1)
        })
    }

    /// An image that had an error gets about half a minute more.
    pub(super) fn is_swept(&self) -> bool {
        self.due.is_empty()
            && self
                .retries
                .iter()
                .all(|(_, it)| it.errors > AWAITED_RETRIES)
    }

    /// Whether the image is listed under the present trust. If so, its grace begins anew.
    pub(super) fn has(&mut self, image: &str, now: i64) -> bool {
        self.renew(image, now);
        (self.list.entries.get(image)).is_some_and(|it| it.trust == self.trust)
    }

    fn renew(&mut self, image: &str, now: i64) {
        let is_due = |it: &ListedImage| (now - it.wanted).abs() >= RENEWAL_SECONDS;
        if self.list.entries.get(image).is_some_and(is_due)
            && let Some(entry) = Arc::make_mut(&mut self.list).entries.get_mut(image)
        {
            entry.wanted = now;
        }
    }

    /// False if it has passed and there is no room for it.
    pub(super) fn add(&mut self, image: &str, by: &Use, room: &mut Room, now: i64) -> bool {
        let known = self.list.entries.get(image);
        let mut entry = ListedImage {
            by: by.clone(),
            trust: self.trust.clone(),
            verified: now,
            wanted: known.map_or(now, |it| it.wanted.min(now)),
        };
        let more = (entry.size(image)).saturating_sub(known.map_or(0, |it| it.size(image)));
        match known {
            _ if more == 0 || room.has(&by.namespace, more) => room.take(&by.namespace, more),
            Some(known) => entry.by = known.by.clone(),
            None => return false,
        }
        (Arc::make_mut(&mut self.list).entries).insert(image.to_owned(), entry);
        self.checked.insert(image.to_owned(), now);
        true
    }

    /// For a candidate of [`Self::next`]. Gives why its digest is not listed, if that is news.
    pub(super) fn record(
        &mut self,
        mut candidate: Candidate,
        verdict: Verdict,
        room: &mut Room,
        now: i64,
    ) -> Option<String> {
        let image = candidate.image.clone();
        let cause = match verdict {
            Verdict::Passed(by) => {
                self.add(&image, &by, room, now);
                return None;
            }
            Verdict::Failed(cause) => {
                self.checked.insert(image.clone(), now);
                cause
            }
            Verdict::Unknown(cause) => {
                let is_first = candidate.errors == 0;
                if candidate.errors < MAX_RETRIES {
                    let at = now + (RETRY << candidate.errors);
                    candidate.errors += 1;
                    self.retries.push((at, candidate));
                }
                let Some(entry) = self.list.entries.get(&image) else {
                    return is_first.then_some(cause);
                };
                // One of another trust has until `stale_until`.
                if entry.trust != self.trust || (now - entry.verified).abs() <= MAX_AGE {
                    return None;
                }
                cause
            }
        };
        self.keep(|other, _| other != image);
        Some(cause)
    }

    /// Applies the deadlines. `is_swept` is whether all that is running has been tried.
    pub(super) fn tick(&mut self, is_swept: bool, now: i64) {
        if now >= self.stale_until {
            let trust = self.trust.clone();
            self.keep(|_, entry| entry.trust == trust);
        }
        if !self.list.denies && (is_swept || now - self.began >= FIRST_SWEEP) {
            Arc::make_mut(&mut self.list).denies = true;
        }
    }

    fn keep(&mut self, stays: impl Fn(&str, &ListedImage) -> bool) {
        if !self.list.entries.iter().all(|(key, it)| stays(key, it)) {
            (Arc::make_mut(&mut self.list).entries).retain(|key, it| stays(key, it));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by(namespace: &str) -> Use {
        Use::new(namespace, std::iter::empty())
    }

    fn ledger_of(images: &[&str]) -> Ledger {
        let mut ledger = Ledger::new(List::default(), 0);
        ledger.trust("old".to_owned(), 0);
        for image in images {
            assert!(ledger.add(image, &by("a"), &mut Room::default(), 0));
        }
        ledger
    }

    /// Sweeps with `named` running, and gives each image that is due the verdict that it spells.
    fn swept(ledger: &mut Ledger, named: &[&str], now: i64) -> String {
        let own = by("a");
        ledger.sweep(named.iter().map(|it| (*it, &own)).collect(), true, now);
        while let Some(candidate) = ledger.next(now) {
            let verdict = match &*candidate.image {
                "unsigned" => Verdict::Failed(String::new()),
                "down" => Verdict::Unknown(String::new()),
                _ => Verdict::Passed(own.clone()),
            };
            ledger.record(candidate, verdict, &mut Room::default(), now);
        }
        Vec::from_iter(ledger.list.entries.keys().cloned()).join(" ")
    }

    #[test]
    fn a_digest_stays_while_it_is_named_and_passes_and_for_its_grace() {
        let mut ledger = ledger_of(&["down", "idle", "running", "unsigned"]);
        let named = ["down", "new", "running", "unsigned"];
        let all = "down idle new running unsigned";
        assert_eq!(swept(&mut ledger, &named, 1), all);
        assert_eq!(swept(&mut ledger, &named, RECHECK), "down idle new running");
        assert_eq!(swept(&mut ledger, &named, GRACE), "down idle new running");
        ledger.sweep(Vec::new(), false, GRACE + 1);
        assert!(ledger.list.entries.contains_key("idle"), "it may be named");
        assert_eq!(swept(&mut ledger, &named, GRACE + 1), "new running");
        assert_eq!(ledger.next(GRACE + 1 + RETRY).unwrap().image, "down");
        assert!(ledger.has("new", GRACE * 2));
        assert_eq!(swept(&mut ledger, &[], GRACE * 3), "new");
    }

    #[test]
    fn under_a_new_trust_only_what_passes_again_stays() {
        let mut ledger = ledger_of(&["down", "running", "unsigned"]);
        assert!(ledger.trust("new".to_owned(), 10) && !ledger.has("running", 10));
        ledger.tick(false, 10);
        assert_eq!(ledger.list.entries.len(), 3, "there is no gap");
        assert_eq!(swept(&mut ledger, &["running"], 11), "down running");
        assert!(!ledger.is_swept(), "the registry may come back");
        ledger.tick(false, 10 + STALE_FOR);
        assert_eq!(Vec::from_iter(ledger.list.entries.keys()), ["running"]);

        // No verdict ever comes, and the trust keeps changing.
        ledger.trust("third".to_owned(), 200);
        ledger.trust("fourth".to_owned(), 199 + STALE_FOR);
        ledger.tick(false, 200 + STALE_FOR);
        assert!(ledger.list.entries.is_empty());
    }

    #[test]
    fn it_denies_once_what_runs_is_verified_or_that_takes_too_long() {
        for (is_swept, now, denies) in [(false, 1, false), (true, 1, true), (false, 300, true)] {
            let mut ledger = ledger_of(&[]);
            ledger.tick(is_swept, now);
            assert_eq!(ledger.list.denies, denies);
        }
    }

    #[test]
    fn the_use_that_an_image_passed_for_is_always_tried() {
        let (mut ledger, others) = (ledger_of(&["app"]), ["b", "c", "d", "e", "f"].map(by));
        ledger.sweep(others.iter().map(|it| ("app", it)).collect(), true, RECHECK);
        let uses = ledger.next(RECHECK).unwrap().uses;
        assert_eq!(uses, ["a", "b", "c", "d", "e"].map(by));
    }

    #[test]
    fn one_namespace_cannot_take_all_the_room() {
        let (mut ledger, mut room) = (ledger_of(&[]), Room::default());
        let mut fill = |namespace: &str| {
            let image = |number| format!("registry.example/{namespace}/app@sha256:{number:064}");
            let added = |number: &u32| ledger.add(&image(*number), &by(namespace), &mut room, 0);
            (0..).take_while(added).count()
        };
        assert!(fill("greedy") > 4000);
        assert!(fill("second") > 800);
        assert!(fill("third") > 150);
        assert_eq!((0..20).map(|it| fill(&format!("n{it}"))).min(), Some(0));
        let room = Room::left_by([&*ledger.list].into_iter());
        assert!(room.taken <= MAX_BYTES && room.is_short() && !Room::default().is_short());
    }
}

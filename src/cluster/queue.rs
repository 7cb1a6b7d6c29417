//! The work queue of a controller: keyed, bounded, and ordered by when each key is due.
//!
//! A key waits once, however often it is added. Items that are pushed under it gather there.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Mutex;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::k8s::support::locked;

pub(crate) trait QueueKey: Clone + Eq + Hash + Send + 'static {}

impl<K: Clone + Eq + Hash + Send + 'static> QueueKey for K {}

/// One key, with all that was pushed under it.
#[derive(Default)]
pub(crate) struct Work<K = (), V = ()> {
    pub(crate) key: K,
    /// Oldest first.
    pub(crate) items: VecDeque<V>,
    /// How many attempts at it have failed in a row.
    pub(crate) failures: u32,
}

/// It has one consumer.
pub(crate) struct Queue<K = (), V = ()> {
    capacity: usize,
    weigh: fn(&V) -> usize,
    state: Mutex<QueueState<K, V>>,
    has_new_head: Notify,
}

/// When a key is due, and a serial number that breaks ties.
type Position = (Instant, u64);

struct QueueState<K, V> {
    positions: HashMap<K, Position>,
    waiting: BTreeMap<Position, Work<K, V>>,
    serial: u64,
    weight: usize,
    depth: Gauge,
}

impl<K: QueueKey, V> Queue<K, V> {
    /// Each key and each item counts 1 against `capacity`.
    pub(crate) fn new(capacity: usize) -> Self {
        Self::weighted(capacity, |_| 1)
    }

    pub(crate) fn weighted(capacity: usize, weigh: fn(&V) -> usize) -> Self {
        let state = QueueState {
            positions: HashMap::new(),
            waiting: BTreeMap::new(),
            serial: 0,
            weight: 0,
            depth: Gauge::default(),
        };
        Self {
            capacity,
            weigh,
            state: Mutex::new(state),
            has_new_head: Notify::new(),
        }
    }

    /// Keeps `gauge` at the number of keys that wait.
    pub(crate) fn report_depth(&self, gauge: Gauge) {
        locked(&self.state).depth = gauge;
    }

    /// How much of the capacity is in use.
    pub(crate) fn weight(&self) -> usize {
        locked(&self.state).weight
    }

    /// Makes `key` due now. False if there is no room.
    pub(crate) fn add(&self, key: K) -> bool {
        self.push(key, None, Instant::now())
    }

    /// Makes `key` due by `due` at the latest. False if there is no room.
    pub(crate) fn push(&self, key: K, item: Option<V>, due: Instant) -> bool {
        let mut state = locked(&self.state);
        let added =
            usize::from(!state.positions.contains_key(&key)) + item.as_ref().map_or(0, self.weigh);
        let fits = added == 0 || state.weight + added <= self.capacity;
        if fits {
            let (items, failures) = (item.into_iter().collect(), 0);
            let work = Work {
                key,
                items,
                failures,
            };
            self.insert(&mut state, work, due, false);
        }
        fits
    }

    /// Puts back what `next` gave. It is never refused, so the queue can be over by that much.
    pub(crate) fn requeue(&self, work: Work<K, V>, due: Instant) {
        self.insert(&mut locked(&self.state), work, due, true);
    }

    fn insert(
        &self,
        state: &mut QueueState<K, V>,
        mut work: Work<K, V>,
        due: Instant,
        is_older: bool,
    ) {
        state.serial += 1;
        state.weight += work.items.iter().map(self.weigh).sum::<usize>();
        let head = state.waiting.keys().next().copied();
        let mut position = (due, state.serial);
        match state.positions.entry(work.key.clone()) {
            Entry::Vacant(vacant) => {
                state.weight += 1;
                vacant.insert(position);
            }
            Entry::Occupied(mut known) => {
                position = position.min(*known.get());
                if let Some(mut other) = state.waiting.remove(&known.insert(position)) {
                    if !is_older {
                        std::mem::swap(&mut work, &mut other);
                    }
                    work.items.append(&mut other.items);
                }
            }
        }
        state.waiting.insert(position, work);
        state.measure();
        // Requests push too, and must not pay for waking a consumer that has nothing to do yet.
        if head.is_none_or(|head| position < head) {
            self.has_new_head.notify_one();
        }
    }

    /// Waits for the key that is due first. It may be cancelled.
    pub(crate) async fn next(&self) -> Work<K, V> {
        loop {
            match self.take_due() {
                Ok(work) => return work,
                Err(Some(due)) => drop(timeout_at(due, self.has_new_head.notified()).await),
                Err(None) => self.has_new_head.notified().await,
            }
        }
    }

    /// Or else when the first key is due, if there is one.
    fn take_due(&self) -> Result<Work<K, V>, Option<Instant>> {
        let mut state = locked(&self.state);
        let head = state.waiting.first_entry().ok_or(None)?;
        if head.key().0 > Instant::now() {
            return Err(Some(head.key().0));
        }
        let work = head.remove();
        state.positions.remove(&work.key);
        let freed = 1 + work.items.iter().map(self.weigh).sum::<usize>();
        state.weight = state.weight.saturating_sub(freed);
        state.measure();
        Ok(work)
    }
}

impl<K, V> QueueState<K, V> {
    fn measure(&self) {
        (self.depth).set(i64::try_from(self.waiting.len()).unwrap_or(i64::MAX));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn keys_come_once_each_and_when_they_are_first_due() {
        let (queue, start) = (Queue::new(100), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (key, item, due) in [
            ("a", 1, 9),
            ("b", 2, 5),
            ("a", 3, 2),
            ("b", 4, 7),
            ("c", 5, 5),
        ] {
            assert!(queue.push(key, Some(item), at(due)));
        }
        for expected in [
            ("a", vec![1, 3], 2),
            ("b", vec![2, 4], 5),
            ("c", vec![5], 5),
        ] {
            let work = queue.next().await;
            let seconds = start.elapsed().as_secs();
            assert_eq!((work.key, work.items.into(), seconds), expected);
        }
        assert_eq!(queue.weight(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_takes_only_known_keys_and_requeued_work() {
        let (queue, now) = (Queue::new(3), Instant::now());
        assert!(queue.push("a", Some(1), now));
        let mut taken = queue.next().await;
        assert!(queue.push("a", Some(2), now) && queue.add("b"));
        assert!(!queue.add("c") && !queue.push("a", Some(3), now));
        assert!(queue.add("b"));
        taken.failures = 1;
        queue.requeue(taken, now);
        let again = queue.next().await;
        assert_eq!((Vec::from(again.items), again.failures), (vec![1, 2], 1));
        assert!(queue.add("c"));
    }
}

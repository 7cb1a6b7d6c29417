//! Rate limits.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

const MAX_KEYS: usize = 4096;

/// For each key: `burst` at once, then one for each `interval`.
pub(crate) struct Buckets {
    burst: u32,
    interval: Duration,
    /// When each bucket that is not full will be.
    refilled: HashMap<u64, Instant>,
}

impl Buckets {
    pub(crate) fn new(burst: u32, interval: Duration) -> Self {
        Self {
            burst,
            interval,
            refilled: HashMap::new(),
        }
    }

    pub(crate) fn take(&mut self, key: u64, now: Instant) -> bool {
        if self.refilled.len() >= MAX_KEYS && !self.refilled.contains_key(&key) {
            self.refilled.retain(|_, refilled| *refilled > now);
            if self.refilled.len() >= MAX_KEYS {
                return false;
            }
        }
        let refilled = self.refilled.entry(key).or_insert(now);
        let later = (*refilled).max(now) + self.interval;
        let has_token = later <= now + self.interval * self.burst;
        if has_token {
            *refilled = later;
        }
        has_token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn each_key_gets_a_burst_and_then_its_rate() {
        let (mut buckets, start) = (Buckets::new(3, SECOND), Instant::now());
        let mut taken = |key, now| (0..10).filter(|_| buckets.take(key, now)).count();
        assert_eq!(taken(1, start), 3);
        assert_eq!(taken(2, start), 3);
        assert_eq!(taken(1, start + SECOND * 2), 2);
        assert_eq!(taken(1, start + SECOND * 60), 3);
    }

    #[test]
    fn keys_are_bounded_and_idle_ones_make_room() {
        let (mut buckets, start) = (Buckets::new(3, SECOND), Instant::now());
        let taken = (0..10_000).filter(|key| buckets.take(*key, start)).count();
        assert_eq!(taken, MAX_KEYS);
        assert!(buckets.take(20_000, start + SECOND));
    }
}

//! Folds the repetitions of an Event into a count.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::admission::report::EnforcementPath;

const CAPACITY: usize = 4096;
/// After this silence a repetition is a new Event. The server keeps one for an hour by default.
const IDLE: Duration = Duration::from_secs(30 * 60);
/// The wait between two updates of a count doubles from the first to the second.
const UPDATE_WAIT: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(120));
/// How far apart the webhook and the proxy can see one write.
const TWIN_WINDOW: Duration = Duration::from_secs(10);
const MAX_TWINS: usize = 16;

/// One cause for an Event.
#[derive(Clone, Copy)]
pub(super) struct Occurrence {
    /// `None` in a scan, and for what is relayed.
    pub(super) path: Option<EnforcementPath>,
    pub(super) sender: u64,
    pub(super) at: Instant,
}

impl Occurrence {
    pub(super) fn outside_admission() -> Self {
        let (path, sender, at) = (None, 0, Instant::now());
        Self { path, sender, at }
    }
}

struct Series {
    address: String,
    count: u32,
    published: u32,
    last: (Instant, Timestamp),
    wait: Duration,
    due: Instant,
    /// What one path saw, and the other may yet report.
    unpaired: Vec<Occurrence>,
}

/// A count that the server does not have yet.
pub(super) struct SeriesUpdate {
    pub(super) key: u64,
    pub(super) address: String,
    pub(super) count: u32,
    pub(super) last: Timestamp,
}

#[derive(Default)]
pub(super) struct SeriesCache(HashMap<u64, Series>);

impl SeriesCache {
    /// Counts an occurrence. False if its Event has to be created.
    pub(super) fn repeat(&mut self, key: u64, seen: Occurrence) -> bool {
        let Some(series) = self.0.get_mut(&key) else {
            return false;
        };
        if seen.at.duration_since(series.last.0) > IDLE {
            return false;
        }
        let unpaired = &mut series.unpaired;
        unpaired.retain(|earlier| seen.at.duration_since(earlier.at) < TWIN_WINDOW);
        // A token user's write passes the webhook on its way from the proxy to the store.
        let twin = unpaired.iter().position(|earlier| {
            earlier.path != seen.path
                && seen.path == Some(EnforcementPath::Proxy)
                && earlier.sender == seen.sender
        });
        if let Some(twin) = twin {
            unpaired.remove(twin);
            return true;
        }
        if unpaired.len() < MAX_TWINS && seen.path != Some(EnforcementPath::Proxy) {
            unpaired.push(seen);
        }
        series.count = series.count.saturating_add(1).min(i32::MAX.unsigned_abs());
        series.last = (seen.at, Timestamp::now());
        true
    }

    /// Starts counting for the Event that was created at `address`.
    pub(super) fn open(&mut self, key: u64, address: String, seen: Occurrence) {
        if self.0.len() >= CAPACITY {
            let oldest = self.0.iter().min_by_key(|(_, series)| series.last.0);
            if let Some(key) = oldest.map(|(key, _)| *key) {
                self.0.remove(&key);
            }
        }
        let series = Series {
            address,
            count: 1,
            published: 1,
            last: (seen.at, Timestamp::now()),
            wait: UPDATE_WAIT.0,
            due: seen.at + UPDATE_WAIT.0,
            unpaired: vec![seen],
        };
        self.0.insert(key, series);
    }

    /// The count that has waited longest. It is offered again later unless it is `published`.
    pub(super) fn next_update(&mut self, now: Instant) -> Option<SeriesUpdate> {
        let behind = (self.0.iter_mut()).filter(|(_, s)| s.count > s.published && s.due <= now);
        let (key, series) = behind.min_by_key(|(_, series)| series.due)?;
        series.wait = (series.wait * 2).min(UPDATE_WAIT.1);
        series.due = now + series.wait;
        Some(SeriesUpdate {
            key: *key,
            address: series.address.clone(),
            count: series.count,
            last: series.last.1,
        })
    }

    pub(super) fn published(&mut self, update: &SeriesUpdate) {
        if let Some(series) = self.0.get_mut(&update.key) {
            series.published = update.count;
        }
    }

    pub(super) fn close(&mut self, key: u64) {
        self.0.remove(&key);
    }
}

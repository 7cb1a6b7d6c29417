//! Limits a listener's connections. To make room it closes the one that has been idle longest,
//! so a flood of silent connections evicts its own and not those of active clients.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::k8s::support::locked;

const MAX_OPEN: u64 = 8192;
const MAX_IDLE: usize = 1024;
/// File descriptors that are kept for files, watches and the other listeners.
const RESERVED_FILES: u64 = 256;

pub(crate) struct Connections {
    max_open: usize,
    max_idle: usize,
    table: Mutex<ConnectionTable>,
}

#[derive(Default)]
struct ConnectionTable {
    open: usize,
    /// In the order in which they fell idle.
    idle: BTreeMap<u64, CancellationToken>,
    clock: u64,
}

impl ConnectionTable {
    fn mark_idle(&mut self, evicted: &CancellationToken) -> u64 {
        self.clock += 1;
        self.idle.insert(self.clock, evicted.clone());
        self.clock
    }
}

impl Connections {
    pub(crate) fn new() -> Arc<Self> {
        // Each busy connection needs a second descriptor, for the API server.
        let files = rlimit::increase_nofile_limit(4 * MAX_OPEN).unwrap_or(1024);
        let max_open = (files.saturating_sub(RESERVED_FILES) / 2).clamp(16, MAX_OPEN);
        Self::with_limits(usize::try_from(max_open).unwrap_or(usize::MAX), MAX_IDLE)
    }

    fn with_limits(max_open: usize, max_idle: usize) -> Arc<Self> {
        Arc::new(Self {
            max_open,
            max_idle,
            table: Mutex::default(),
        })
    }

    /// `None` when every connection is busy.
    pub(crate) fn admit(self: &Arc<Self>) -> Option<Arc<Connection>> {
        let mut table = locked(&self.table);
        if table.open >= self.max_open || table.idle.len() >= self.max_idle {
            table.idle.pop_first()?.1.cancel();
        }
        table.open += 1;
        let evicted = CancellationToken::new();
        let activity = Mutex::new(Activity {
            requests: 0,
            idle_since: table.mark_idle(&evicted),
        });
        Some(Arc::new(Connection {
            all: Arc::clone(self),
            evicted,
            activity,
        }))
    }
}

pub(crate) struct Connection {
    all: Arc<Connections>,
    pub(crate) evicted: CancellationToken,
    activity: Mutex<Activity>,
}

struct Activity {
    requests: usize,
    idle_since: u64,
}

/// Keeps a connection from eviction until its response has been sent.
pub(crate) struct ActiveRequest(Arc<Connection>);

impl Connection {
    pub(crate) fn begin_request(self: &Arc<Self>) -> ActiveRequest {
        let mut activity = locked(&self.activity);
        activity.requests += 1;
        locked(&self.all.table).idle.remove(&activity.idle_since);
        ActiveRequest(Arc::clone(self))
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let mut activity = locked(&self.0.activity);
        activity.requests -= 1;
        if activity.requests == 0 {
            activity.idle_since = locked(&self.0.all.table).mark_idle(&self.0.evicted);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let idle_since = locked(&self.activity).idle_since;
        let mut table = locked(&self.all.table);
        table.idle.remove(&idle_since);
        table.open -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_idle_connection_makes_room_and_a_busy_one_never_does() {
        let connections = Connections::with_limits(3, 3);
        let [busy, used, silent] = [(); 3].map(|()| connections.admit().unwrap());
        let _watch = busy.begin_request();
        drop(used.begin_request());
        let newest = connections.admit().unwrap();
        assert_eq!(
            [&busy, &used, &silent].map(|c| c.evicted.is_cancelled()),
            [false, false, true]
        );
        drop(silent);

        let requests = [used.begin_request(), newest.begin_request()];
        assert!(connections.admit().is_none());
        drop(requests);
        assert!(connections.admit().is_some());
    }
}

//! Holds a new policy's Ready back until the API server enforces it too.
//!
//! Scripts wait for Ready and then write at once, straight to the server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Policies;
use crate::k8s::support::locked;

/// A path that is stuck says so in a condition of its own, which must not wait either.
const PATIENCE: Duration = Duration::from_secs(3);
/// Each later install starts the server's lag again, so a stream of them must not hold Ready for ever.
const MAX_HOLD: Duration = Duration::from_secs(10);
/// Covers the webhook's first canary, and the translation of a large set for the backstop.
const START_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub(crate) struct Rollout {
    /// For each path that is on: the policies as of the first instant count from the second.
    paths: BTreeMap<&'static str, Option<(Instant, Instant)>>,
    /// When a path last started.
    started: Option<Instant>,
}

impl Rollout {
    pub(crate) fn is_pending(&self, loaded: Instant, now: Instant) -> bool {
        self.paths.values().any(|path| match *path {
            Some((as_of, from)) if loaded <= as_of => now < from.min(loaded + MAX_HOLD),
            _ => now < loaded + PATIENCE,
        })
    }

    /// From when the set of that moment counts on every path, once all have installed it.
    pub(super) fn counts_from(&self, published: Instant) -> Option<Instant> {
        self.paths.values().try_fold(published, |latest, path| {
            let (_, from) = path.filter(|(as_of, _)| published <= *as_of)?;
            Some(latest.max(from))
        })
    }

    pub(crate) fn has_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    /// Whether a path has yet to find out how things stand.
    pub(crate) fn is_starting(&self, now: Instant) -> bool {
        self.started.is_some_and(|at| now < at + START_PATIENCE)
            && self.paths.values().any(Option::is_none)
    }
}

impl Policies {
    /// Says that `path` will call `installed`.
    pub(crate) fn expect_path(&self, path: &'static str) {
        let rollout = &mut locked(&self.state).rollout;
        rollout.paths.insert(path, None);
        rollout.started = Some(Instant::now());
    }

    /// Says that the set which was current at `as_of` is with the server, and counts after `lag`.
    pub(crate) fn installed(&self, path: &'static str, as_of: Instant, lag: Duration) {
        let before = self.pause_installed();
        locked(&self.state)
            .rollout
            .paths
            .insert(path, Some((as_of, Instant::now() + lag)));
        if before.is_none() && self.pause_installed().is_some() {
            self.touched.send_replace(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_waits_for_every_path_but_not_for_ever() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let rollout = |path, installed| Rollout {
            paths: [(path, installed)].into(),
            started: Some(start),
        };
        assert!(!Rollout::default().is_pending(at(0), at(0)));

        let installed = rollout("backstop", Some((at(10), at(1000))));
        assert!(installed.is_pending(at(0), at(999)));
        assert!(!installed.is_pending(at(0), at(1000)));
        assert!(installed.is_pending(at(20), at(1000)));

        let compiling = rollout("backstop", Some((at(10), at(60_000))));
        assert!(compiling.is_pending(at(0), at(9999)));
        assert!(!compiling.is_pending(at(0), at(10_000)));

        let stuck = rollout("webhook", None);
        assert!(stuck.is_pending(at(0), at(2999)));
        assert!(!stuck.is_pending(at(0), at(3000)));
        assert!(stuck.is_starting(at(14_999)) && !stuck.is_starting(at(15_000)));
        assert!(!installed.is_starting(at(0)));
    }
}

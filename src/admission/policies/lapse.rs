//! What changes the set with no policy being written: a partial pause, and an exception's end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::{Policies, Snapshot};
use crate::admission::pause::Pause;
use crate::k8s::support::locked;
use crate::policy::{Compiled, Key, Paused, PolicySet, no_such_policy};

impl Snapshot {
    pub(super) fn new(
        documents: Vec<Compiled>,
        digest: String,
        pause: Option<&Arc<Pause>>,
    ) -> Self {
        let now = Timestamp::now();
        let pause = pause.filter(|it| now < it.until).cloned();
        let ends = documents.iter().filter_map(|it| match it {
            Compiled::Exception(exception) => exception.expires,
            Compiled::Policy(_) => None,
        });
        let (past, future): (Vec<_>, Vec<_>) = ends.partition(|end| *end <= now);
        let mut revision = digest.clone();
        revision.extend((!past.is_empty()).then(|| format!(", {} expired", past.len())));
        revision.extend(pause.iter().map(|it| format!(", {it}")));
        Self {
            set: PolicySet::new(documents).pausing(pause.as_ref().map(|it| &it.scope)),
            valid_until: (future.into_iter().chain(pause.iter().map(|it| it.until))).min(),
            digest,
            revision,
            pause,
        }
    }

    /// The pause that keeps `policy`, or else the TTL label, from acting in `namespace`.
    pub(crate) fn pause_of(&self, policy: Option<&Key>, namespace: &str) -> Option<&Pause> {
        (self.pause.as_deref()).filter(|it| it.scope.covers(policy, namespace))
    }

    /// One line for each name in the pause that means no policy.
    pub(crate) fn pause_problems(&self) -> Vec<String> {
        let keys = || self.set.policies().iter().map(|it| it.key());
        let Some(scope) = self.pause.as_ref().map(|it| &it.scope) else {
            return Vec::new();
        };
        let names = scope.policies.iter();
        let pauses = |name, key| scope.means(name, key) && scope.of(key) != Paused::Nowhere;
        let unknown = names.filter(|name| !keys().any(|key| pauses(name.as_str(), key)));
        unknown.map(|name| no_such_policy(name, keys())).collect()
    }
}

impl Policies {
    pub(crate) fn set_partial_pause(&self, pause: Option<&Pause>) {
        if locked(&self.state).pause.as_deref() != pause {
            self.update(|state| {
                state.pause = pause.cloned().map(Arc::new);
                state.pause_changed = Some(Instant::now());
                true
            });
        }
    }

    /// When the API server acts on the last change of a partial pause. Only the leader knows.
    pub(crate) fn pause_installed(&self) -> Option<Instant> {
        let state = locked(&self.state);
        let mut conditions = state.conditions.values().flat_map(|it| it.values());
        let is_stuck = conditions.any(|it| it.reason == "NotRegistered");
        (state.rollout.counts_from(state.pause_changed?)).filter(|_| !is_stuck)
    }

    /// Puts a new set in force if this one's time is up. Gives the time until that is next due.
    pub(crate) fn lapse(&self) -> Option<Duration> {
        if self.current()?.valid_until? <= Timestamp::now() {
            self.update(|_| true);
        }
        let left = Timestamp::now().duration_until(self.current()?.valid_until?);
        Some(left.try_into().unwrap_or_default())
    }
}

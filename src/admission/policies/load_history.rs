//! Keeps a first set from coming into force, and notes what the cluster has lost since.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Policies, PolicyStore};
use crate::k8s::support::locked;
use crate::policy::{Compiled, Policy, PolicyKind};

/// Each replica's heartbeat carries them, in one ConfigMap.
const MAX_REASONS: usize = 20;

#[derive(Default)]
pub(super) struct LoadHistory {
    /// While the first set is held back, the reasons known so far.
    pub(super) hold: Option<Vec<String>>,
    /// The kinds that have had a definition, and those of them that have none now.
    defined: BTreeSet<PolicyKind>,
    undefined: BTreeSet<PolicyKind>,
    has_had_policies: bool,
}

/// What was there at some time since the start, and is not now.
pub(crate) struct RemovedPolicies {
    pub(crate) kinds: BTreeSet<PolicyKind>,
    /// Whether none is left of the cluster's policies that we take.
    pub(crate) has_lost_all: bool,
}

impl PolicyStore {
    fn cluster_policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.cluster
            .values()
            .filter_map(|stored| match &stored.compiled {
                Compiled::Policy(policy) => Some(policy),
                Compiled::Exception(_) => None,
            })
    }

    pub(super) fn note_policies(&mut self) {
        let has_policies = self.cluster_policies().next().is_some();
        self.load_history.has_had_policies |= has_policies;
    }

    pub(crate) fn note_definition(&mut self, kind: PolicyKind, is_defined: bool) {
        let load_history = &mut self.load_history;
        if is_defined {
            load_history.defined.insert(kind);
            load_history.undefined.remove(&kind);
        } else if load_history.defined.contains(&kind) {
            load_history.undefined.insert(kind);
        }
    }
}

impl Policies {
    /// Until `release`, no set comes into force. It must precede the first one.
    pub(crate) fn hold(&self) {
        locked(&self.state).load_history.hold = Some(Vec::new());
    }

    pub(crate) fn held_by(&self, reasons: &[String]) {
        let mut kept = Vec::from_iter(reasons.iter().take(MAX_REASONS).cloned());
        if let more @ 1.. = reasons.len() - kept.len() {
            kept.push(format!("{more} more rules, which the log names"));
        }
        locked(&self.state).load_history.hold = Some(kept);
        self.touched.send_replace(());
    }

    pub(crate) fn reasons_for_hold(&self) -> Vec<String> {
        locked(&self.state)
            .load_history
            .hold
            .clone()
            .unwrap_or_default()
    }

    pub(crate) fn release(&self) {
        self.update(|state| state.load_history.hold.take().is_some());
    }

    pub(crate) fn are_listed(&self) -> bool {
        self.is_listed(&locked(&self.state))
    }

    /// The cluster's policies that would be in force, once every kind has been listed.
    pub(crate) fn listed(&self) -> Option<Vec<Arc<Policy>>> {
        let state = locked(&self.state);
        let unshadowed =
            (state.cluster_policies()).filter(|it| !state.files.contains_key(it.key()));
        self.is_listed(&state)
            .then(|| unshadowed.cloned().collect())
    }

    /// False while its watch is broken, or its definition has gone and taken its objects along.
    pub(crate) fn is_in_step(&self, kind: PolicyKind) -> bool {
        self.metrics.is_policy_source_synced(kind)
            && !locked(&self.state).load_history.undefined.contains(&kind)
    }

    pub(crate) fn losses(&self) -> RemovedPolicies {
        let state = locked(&self.state);
        RemovedPolicies {
            kinds: state.load_history.undefined.clone(),
            has_lost_all: state.load_history.has_had_policies
                && state.cluster_policies().next().is_none(),
        }
    }
}

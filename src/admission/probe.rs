//! Lets a command watch its own temporary proxy judge.

use std::sync::{Arc, Mutex};

use crate::cluster::overrides::Overrides;
use crate::engine::RuleResult;
use crate::k8s::attributes::UserInfo;
use crate::k8s::support::locked;

/// Hears of one request at a time.
#[derive(Default)]
pub(crate) struct Probe {
    /// Whom the rules see. The server still sees the caller.
    pub(crate) user: Option<Arc<UserInfo>>,
    pub(crate) overrides: Arc<Overrides>,
    /// Whether the policies are the cluster's, which its webhook may already have applied.
    pub(crate) has_cluster_policies: bool,
    pub(crate) result: Mutex<ProbeResult>,
}

#[derive(Default)]
pub(crate) struct ProbeResult {
    /// `None` if the rules came to no decision.
    pub(crate) results: Option<Vec<RuleResult>>,
    pub(crate) webhook_mutated: bool,
}

impl Probe {
    /// Forgets the last request.
    pub(crate) fn reset(&self) {
        self.take();
        self.overrides.explainer.reset();
    }

    pub(crate) fn take(&self) -> ProbeResult {
        std::mem::take(&mut locked(&self.result))
    }

    pub(crate) fn decided(&self, results: &[RuleResult]) {
        locked(&self.result).results = Some(results.to_vec());
    }

    /// Returns whether our own mutation would be a second one.
    pub(crate) fn webhook_mutated(&self) -> bool {
        locked(&self.result).webhook_mutated = true;
        self.has_cluster_policies
    }
}

//! What this replica has seen that the API server enforces, so that the proxy need not.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;

use super::plan::digest;
use crate::admission::policies::Snapshot;
use crate::k8s::admission::without_defaults;
use crate::k8s::pointer::items;
use crate::policy::{Rule, Selected};

/// On a validating registration that calls the webhook for every rule: its [`seal`].
pub(crate) const SEAL: &str = "kubegate.io/seal";

/// Differs for another set of policies, and after any edit of the webhooks.
pub(crate) fn seal(snapshot: &Snapshot, configuration: &Value) -> String {
    let hooks = Value::from(items(configuration, "/webhooks"));
    digest(&format!(
        "{}{}",
        snapshot.revision,
        without_defaults(&hooks)
    ))
}

/// Rules by address, which is stable for as long as their set lives.
#[derive(Clone, Default)]
pub(crate) struct RuleSet(HashSet<usize>);

impl RuleSet {
    pub(crate) fn has(&self, rule: &Rule) -> bool {
        self.0.contains(&std::ptr::from_ref(rule).addr())
    }
}

impl<'s> Extend<Selected<'s>> for RuleSet {
    fn extend<I: IntoIterator<Item = Selected<'s>>>(&mut self, rules: I) {
        (self.0).extend(
            rules
                .into_iter()
                .map(|it| std::ptr::from_ref(it.rule).addr()),
        );
    }
}

impl<'s> FromIterator<Selected<'s>> for RuleSet {
    fn from_iter<I: IntoIterator<Item = Selected<'s>>>(rules: I) -> Self {
        let mut set = Self::default();
        set.extend(rules);
        set
    }
}

/// Which rules of one snapshot have a native form.
pub(crate) struct TranslatedRules {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) rules: RuleSet,
}

/// The validate rules that the API server enforces just as the engine would.
pub(crate) struct VerifiedRules {
    pub(crate) snapshot: Arc<Snapshot>,
    /// When the server surely acts on what was read.
    pub(crate) from: Instant,
    pub(crate) rules: RuleSet,
    /// The groups and resources that it does so for. A new definition may not be among them yet.
    pub(crate) resources: BTreeSet<(String, String)>,
}

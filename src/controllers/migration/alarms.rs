//! Says so when enforcement changes in a way that nobody may have meant.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::{Migration, compatibility};
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::policy::PolicyKind;

/// An uninstall deletes one definition after another, and that is one alarm.
const GATHER: Duration = Duration::from_secs(1);

/// Every replica runs it, since each has metrics of its own.
pub(super) struct Alarms {
    migration: Arc<Migration>,
    had_policies: bool,
    /// What has been raised, and still holds.
    gone: BTreeSet<PolicyKind>,
    denials: BTreeSet<String>,
    is_empty: bool,
}

impl Alarms {
    pub(super) fn new(migration: Arc<Migration>, had_policies: bool) -> Self {
        Self {
            migration,
            had_policies,
            gone: BTreeSet::new(),
            denials: BTreeSet::new(),
            is_empty: false,
        }
    }
}

impl Controller for Alarms {
    const NAME: &str = "alarms";
    const JOB: &str = "look for lost policies";

    fn triggers(&self) -> Vec<Trigger> {
        let policies = Arc::clone(&self.migration.policies);
        let changes = || triggers::changes(self.migration.policies.changes());
        vec![
            triggers::distinct(changes(), move || policies.current().is_some()),
            triggers::debounced(changes(), GATHER, GATHER),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let migration = &self.migration;
        let Some(snapshot) = migration.policies.current() else {
            return Ok(None);
        };
        let raise = |reason, note: &str| {
            warn!(reason, "{note}");
            migration.warning_event(reason, note);
        };
        let losses = migration.policies.losses();
        let is_empty =
            losses.has_lost_all || self.had_policies && snapshot.set.policies().is_empty();
        migration
            .metrics
            .policies_lost(losses.kinds.len(), is_empty);

        let name = |kind: &PolicyKind| format!("{}.{}", kind.plural(), kind.group());
        let vanished = Vec::from_iter(losses.kinds.difference(&self.gone).map(name));
        if !vanished.is_empty() {
            let note = format!(
                "CRDs were deleted, and every policy or exception of their kinds with them. Run \
                 `kubectl create --filename manifests/crds`, then restore the policies. Gone: {}",
                vanished.join(", ")
            );
            raise("PolicyCRDsDeleted", &note);
        }
        if is_empty && !self.is_empty {
            let note = "the cluster had policies for kubegate and now has none: they were deleted, \
                        or --policy-selector no longer takes them";
            raise("NoPoliciesLeft", note);
        }
        let allowed = &migration.settings.allowed_services;
        let denials = compatibility::denials(snapshot.set.policies(), allowed);
        let denials = BTreeSet::from_iter(denials);
        let fresh = Vec::from_iter(denials.difference(&self.denials).map(String::as_str));
        if !migration.observes && !fresh.is_empty() {
            raise("RulesCannotRun", &fresh.join("; "));
        }
        (self.gone, self.is_empty, self.denials) = (losses.kinds, is_empty, denials);
        Ok(None)
    }
}

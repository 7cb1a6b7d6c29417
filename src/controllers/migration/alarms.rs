//! Says so when enforcement changes in a way that nobody may have meant.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::warn;

use super::{Migration, compatibility};
use crate::cluster::service_calls::AllowedUrl;
use crate::policy::PolicyKind;

/// An uninstall deletes one definition after another, and that is one alarm.
const GATHER: Duration = Duration::from_secs(1);

/// Never returns. Every replica runs it, since each has metrics of its own.
pub(super) async fn watch(
    migration: &Migration,
    namespace: &str,
    allowed: &[AllowedUrl],
    had_policies: bool,
) {
    let raise = async |reason, note: String| {
        warn!(reason, "{note}");
        if !migration.observes {
            migration.events.alarm(namespace, reason, &note).await;
        }
    };
    migration.policies.replaced(None).await;
    let mut changes = migration.policies.changes();
    let (mut gone, mut denying) = (BTreeSet::new(), BTreeSet::new());
    let mut was_empty = false;
    loop {
        changes.mark_unchanged();
        let Some(snapshot) = migration.policies.current() else {
            return;
        };
        let losses = migration.policies.losses();
        let is_empty = losses.has_lost_all || had_policies && snapshot.set.policies().is_empty();
        migration
            .metrics
            .policies_lost(losses.kinds.len(), is_empty);

        let name = |kind: &PolicyKind| format!("{}.{}", kind.plural(), kind.group());
        let vanished = Vec::from_iter(losses.kinds.difference(&gone).map(name));
        if !vanished.is_empty() {
            let note = format!(
                "CRDs were deleted, and every policy or exception of their kinds with them. Run \
                 `kubectl create --filename manifests/crds`, then restore the policies. Gone: {}",
                vanished.join(", ")
            );
            raise("PolicyCRDsDeleted", note).await;
        }
        if is_empty && !was_empty {
            let note = "the cluster had policies for kubegate and now has none: they were deleted, \
                        or --policy-selector no longer takes them";
            raise("NoPoliciesLeft", note.to_owned()).await;
        }
        let denials = compatibility::denials(snapshot.set.policies(), allowed);
        let denials = BTreeSet::from_iter(denials);
        let fresh = Vec::from_iter(denials.difference(&denying).map(String::as_str));
        if !migration.observes && !fresh.is_empty() {
            raise("RulesCannotRun", fresh.join("; ")).await;
        }
        (gone, was_empty, denying) = (losses.kinds, is_empty, denials);

        if changes.changed().await.is_err() {
            return;
        }
        tokio::time::sleep(GATHER).await;
    }
}

//! Says in a policy's status which right it lacks, and forgets the authors of policies that are gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::admission::policies::{Policies, StatusCondition};
use crate::admission::rights::Rights;
use crate::cluster::Cluster;
use crate::cluster::owned::CLUSTER_ROLES;
use crate::cluster::shared_watches::Subscription;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::collection::Collection;
use crate::policy::{Key, Phase};

/// While a right is missing, since no watch of ours shows every way of granting it.
const RECHECK: Duration = Duration::from_secs(5);
/// The server's authorizer sees a change a little after our watch does.
const QUIET: Duration = Duration::from_millis(300);
const PRUNE_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(crate) struct RightsChecker {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    rights: Arc<Rights>,
    rbac_changed: watch::Sender<()>,
    /// Only while there are background rules.
    watches: Option<Arc<[Subscription; 2]>>,
    conditions: BTreeMap<Key, StatusCondition>,
}

impl RightsChecker {
    pub(crate) fn new(cluster: Arc<Cluster>, policies: Arc<Policies>, rights: Arc<Rights>) -> Self {
        Self {
            cluster,
            policies,
            rights,
            rbac_changed: watch::Sender::new(()),
            watches: None,
            conditions: BTreeMap::new(),
        }
    }

    fn follow_rbac(&self) -> Arc<[Subscription; 2]> {
        Arc::new(
            [CLUSTER_ROLES.resource, "clusterrolebindings"].map(|resource| {
                let changed = self.rbac_changed.clone();
                let collection = Collection {
                    resource,
                    ..CLUSTER_ROLES
                };
                (self.cluster.api).subscribe(collection, move |_| changed.send_replace(()))
            }),
        )
    }
}

impl Controller for RightsChecker {
    const NAME: &str = "rights";
    const JOB: &str = "check the rights of background rules";
    const MIN_INTERVAL: Duration = QUIET;

    fn triggers(&self) -> Vec<Trigger> {
        vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.cluster.catalog.changes()),
            triggers::debounced(
                triggers::changes(self.rbac_changed.subscribe()),
                QUIET,
                RECHECK,
            ),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Some(snapshot) = self.policies.current() else {
            return Ok(None);
        };
        let has_rules = snapshot.set.background_rules().next().is_some();
        self.watches =
            has_rules.then(|| self.watches.clone().unwrap_or_else(|| self.follow_rbac()));
        let (mut conditions, mut failure) = (BTreeMap::new(), None);
        for policy in snapshot.set.policies() {
            if policy
                .rules()
                .iter()
                .all(|it| it.phase != Phase::Background)
            {
                continue;
            }
            let condition = match self.rights.check(policy).await {
                Ok(()) => None,
                Err(error) if error.code() == Some(403) => Some(StatusCondition {
                    kind: "RBACPermissionsGranted",
                    holds: false,
                    reason: "Failed",
                    message: error.to_string(),
                }),
                Err(error) => {
                    failure = Some(error);
                    self.conditions.get(policy.key()).cloned()
                }
            };
            conditions.extend(condition.map(|it| (policy.key().clone(), it)));
        }
        self.conditions.clone_from(&conditions);
        self.policies.set_faults(Self::NAME, conditions);
        let next = (!self.conditions.is_empty()).then_some(RECHECK);
        failure.map_or(Ok(next), |error| Err(error.into()))
    }
}

#[derive(Clone)]
pub(crate) struct AuthorPruner(pub(crate) Arc<Rights>);

impl Controller for AuthorPruner {
    const NAME: &str = "authors";
    const JOB: &str = "remove the records of former policies' authors";
    const BACK_OFF: (Duration, Duration) = (RECHECK, PRUNE_INTERVAL);

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        self.0.prune_records().await?;
        Ok(Some(PRUNE_INTERVAL))
    }
}

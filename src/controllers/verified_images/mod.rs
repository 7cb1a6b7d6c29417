//! Keeps the list of verified digests of each enforcing image rule. `native_policies` stores it.
//!
//! Verifications and the reading of workloads run beside the reconciliations, so a registry that
//! hangs holds up no other image.

mod inbox;
mod keeper;
mod ledger;
pub(crate) mod reader;
mod tasks;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use self::keeper::Keeper;
use crate::admission::backstop::Backstop;
use crate::admission::backstop::images::ListId;
use crate::admission::policies::{Policies, Snapshot};
use crate::cluster::Cluster;
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Trigger, Work, triggers,
};
use crate::engine::Exclusions;

const TICK: Duration = Duration::from_secs(1);

/// Stopping it leaves the lists in force, and the next leader reads them back.
pub(crate) struct ListKeeper {
    parts: Parts,
    keeper: Option<Keeper>,
}

#[derive(Clone)]
struct Parts {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    exclusions: Arc<Exclusions>,
    backstop: Arc<Backstop>,
    /// Ticks when a task has a result.
    finished: watch::Sender<()>,
}

impl ListKeeper {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        policies: Arc<Policies>,
        exclusions: Arc<Exclusions>,
        backstop: Arc<Backstop>,
    ) -> Self {
        let parts = Parts {
            cluster,
            policies,
            exclusions,
            backstop,
            finished: watch::Sender::default(),
        };
        let keeper = None;
        Self { parts, keeper }
    }
}

/// Each term of a leader starts from what is stored.
impl Clone for ListKeeper {
    fn clone(&self) -> Self {
        let (parts, keeper) = (self.parts.clone(), None);
        Self { parts, keeper }
    }
}

impl Controller for ListKeeper {
    const NAME: &str = "verified-images";
    const JOB: &str = "keep the lists of verified images";
    const MIN_INTERVAL: Duration = Duration::from_millis(20);
    const BACK_OFF: (Duration, Duration) = (TICK, Duration::from_secs(4));

    fn triggers(&self) -> Vec<Trigger> {
        let parts = &self.parts;
        vec![
            triggers::policy_set(&parts.policies),
            triggers::changes(parts.backstop.replanned.subscribe()),
            triggers::changes(parts.finished.subscribe()),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let parts = &self.parts;
        let Some(snapshot) = parts.policies.current() else {
            return Ok(None);
        };
        let lists = lists(&parts.cluster, &parts.backstop, &snapshot).await?;
        if lists.is_empty() {
            self.keeper = None;
            return Ok(None);
        }
        let keeper = self
            .keeper
            .get_or_insert_with(|| Keeper::new(parts.clone()));
        keeper.reconcile(&snapshot, &lists).await?;
        Ok(Some(TICK))
    }
}

/// The lists that the policies call for, each with the name of its native policy.
async fn lists(
    cluster: &Cluster,
    backstop: &Arc<Backstop>,
    snapshot: &Arc<Snapshot>,
) -> Result<BTreeMap<ListId, String>, ReconcileError> {
    if snapshot.set.rules().all(|it| ListId::of(it).is_none()) {
        return Ok(BTreeMap::new());
    }
    let plan = backstop.plan(Arc::clone(snapshot)).await;
    let plan = match plan.filter(|it| it.facts.plurals.is_some()) {
        None => {
            let catalog = cluster.catalog.get().await?;
            backstop.learn_kinds(&catalog.served).await;
            backstop.plan(Arc::clone(snapshot)).await
        }
        plan => plan,
    };
    let unfinished = || ReconcileError::Other("the translation did not finish".to_owned());
    Ok(plan.ok_or_else(unfinished)?.image_lists.clone())
}

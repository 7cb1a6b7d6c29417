//! Keeps the cluster's native policies in step with ours.

mod conditions;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::warn;

use crate::admission::backstop::plan::{Native, Plan};
use crate::admission::backstop::{Backstop, SERVER_LAG};
use crate::admission::policies::{Condition, Policies, Snapshot};
use crate::cluster::Cluster;
use crate::cluster::api::Api;
use crate::cluster::owned::{self, Owned, may_be_ours};
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Trigger, Work, triggers,
};
use crate::k8s::admission::{BINDINGS, POLICIES};
use crate::k8s::pointer::text;
use crate::k8s::support::clipped;
use crate::policy::Key;

const PATH: &str = "backstop";
const MAX_LOGGED: usize = 4096;

/// Why each native policy, by name, is not as planned.
type Failures = BTreeMap<String, String>;

/// Stopping it leaves the objects in force, as a restart must.
#[derive(Clone)]
pub(crate) struct NativePolicies {
    cluster: Arc<Cluster>,
    policies: Arc<Policies>,
    backstop: Arc<Backstop>,
    natives: Owned,
    bindings: Owned,
    installed: Option<Weak<Snapshot>>,
}

impl Controller for NativePolicies {
    const NAME: &str = "native-policies";
    const JOB: &str = "keep the backstop in step";
    const MIN_INTERVAL: Duration = Duration::from_millis(50);

    fn triggers(&self) -> Vec<Trigger> {
        vec![
            triggers::policy_set(&self.policies),
            triggers::changes(self.cluster.catalog.changes()),
            triggers::objects(&self.cluster.api, POLICIES, may_be_ours),
            triggers::objects(&self.cluster.api, BINDINGS, may_be_ours),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        if self.installed.is_none() {
            self.policies.expect_path(PATH);
        }
        let backstop = Arc::clone(&self.backstop);
        // Until this works, policies for custom kinds look at every resource.
        if let Ok(catalog) = self.cluster.catalog.get().await {
            backstop.learn_plurals(&catalog.served).await;
        }
        let _installing = backstop.installing.lock().await;
        let (as_of, Some(snapshot)) = (Instant::now(), self.policies.current()) else {
            return Ok(None);
        };
        let plan = (backstop.plan(Arc::clone(&snapshot)).await)
            .ok_or_else(|| ReconcileError::Other("the translation did not finish".to_owned()))?;
        let failures = self.install(&plan).await;
        (self.policies).set_conditions(PATH, conditions(&plan, &failures));
        let snapshot = Arc::downgrade(&snapshot);
        if (self.installed.replace(snapshot.clone())).is_none_or(|last| !last.ptr_eq(&snapshot)) {
            self.policies.installed(PATH, as_of, SERVER_LAG);
        }
        let lines = failures.iter().map(|(name, why)| format!("{name}: {why}"));
        match Vec::from_iter(lines).join("; ") {
            all if all.is_empty() => Ok(None),
            all => Err(ReconcileError::Other(clipped(&all, MAX_LOGGED))),
        }
    }
}

impl NativePolicies {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        policies: Arc<Policies>,
        backstop: Arc<Backstop>,
    ) -> Self {
        policies.expect_path(PATH);
        let owned = |collection| Owned::new(cluster.api.clone(), collection, &backstop.namespace);
        Self {
            natives: owned(POLICIES),
            bindings: owned(BINDINGS),
            installed: None,
            cluster,
            policies,
            backstop,
        }
    }

    async fn install(&mut self, plan: &Plan) -> Failures {
        let (natives, bindings) = match (self.natives.list().await, self.bindings.list().await) {
            (Ok(natives), Ok(bindings)) => (natives, bindings),
            (Err(error), _) | (_, Err(error)) => {
                let names = (plan.natives.keys().cloned()).chain([POLICIES.resource.to_owned()]);
                return names.map(|name| (name, error.to_string())).collect();
            }
        };
        let all = |part: fn(&Native) -> &Value| plan.natives.values().map(part).cloned().collect();
        let mut failures = self.natives.sync(&natives, all(|it| &it.policy)).await;
        for (name, error) in &failures {
            // The version that a refused one was to replace may deny what is now allowed.
            if matches!(error.code(), Some(400 | 413 | 422))
                && let Err(error) = self.cluster.api.delete(&POLICIES.item(name), None).await
            {
                warn!(name, %error, "cannot remove an outdated backstop policy");
            }
        }
        failures.extend(self.bindings.sync(&bindings, all(|it| &it.binding)).await);
        (failures.into_iter())
            .map(|(name, error)| (name, error.to_string()))
            .collect()
    }
}

fn conditions(plan: &Plan, failures: &Failures) -> BTreeMap<Key, Condition> {
    let translated = plan
        .coverage
        .iter()
        .map(|(key, rules)| (key.clone(), conditions::condition(rules)));
    let failed = failures.iter().filter_map(|(name, cause)| {
        Some((
            plan.natives.get(name)?.key.clone(),
            conditions::failure(cause),
        ))
    });
    translated.chain(failed).collect()
}

/// Removes what an earlier run with the backstop left.
#[derive(Clone)]
pub(crate) struct NativePolicyRemover {
    pub(crate) api: Api,
    pub(crate) namespace: String,
}

impl Controller for NativePolicyRemover {
    const NAME: &str = "native-policies";
    const JOB: &str =
        "remove the backstop, so its policies from an earlier run may still be enforced";
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        for collection in [BINDINGS, POLICIES] {
            for object in owned::list(&self.api, collection, &self.namespace).await? {
                let (resource, name) = (collection.resource, text(&object, "/metadata/name"));
                self.api.delete(&collection.item(name), None).await?;
                warn!(resource, name, "removed, since the backstop is off");
            }
        }
        Ok(None)
    }
}

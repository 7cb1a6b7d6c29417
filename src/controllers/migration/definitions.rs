//! Creates the CRDs that the cluster lacks. One that exists may be Kyverno's, and is never changed.
//!
//! It happens only at a start: a CRD that goes later may be on its way to being replaced, and its
//! loss must raise the alarm.

use std::sync::Arc;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::Migration;
use crate::cluster::api::ApiError;
use crate::cluster::discovery::DEFINITIONS;
use crate::controllers::runtime::{Controller, ReconcileError, Reconciled, Runtime, Work};
use crate::k8s::pointer::text;
use crate::k8s::yaml;
use crate::policy::PolicyKind;

/// A cluster that has this one has had Kyverno's or ours installed, so it is created last.
const CLUSTER_POLICIES: &str = "clusterpolicies.kyverno.io";
const MANIFESTS: [&str; 19] = [
    include_str!("../../../manifests/crds/globalcontextentries.yaml"),
    include_str!("../../../manifests/crds/clusterpolicyreports.yaml"),
    include_str!("../../../manifests/crds/policyreports.yaml"),
    include_str!("../../../manifests/crds/celpolicyexceptions.yaml"),
    include_str!("../../../manifests/crds/policyexceptions.yaml"),
    include_str!("../../../manifests/crds/generatingpolicies.yaml"),
    include_str!("../../../manifests/crds/namespacedgeneratingpolicies.yaml"),
    include_str!("../../../manifests/crds/mutatingpolicies.yaml"),
    include_str!("../../../manifests/crds/namespacedmutatingpolicies.yaml"),
    include_str!("../../../manifests/crds/validatingpolicies.yaml"),
    include_str!("../../../manifests/crds/namespacedvalidatingpolicies.yaml"),
    include_str!("../../../manifests/crds/imagevalidatingpolicies.yaml"),
    include_str!("../../../manifests/crds/namespacedimagevalidatingpolicies.yaml"),
    include_str!("../../../manifests/crds/clustercleanuppolicies.yaml"),
    include_str!("../../../manifests/crds/cleanuppolicies.yaml"),
    include_str!("../../../manifests/crds/deletingpolicies.yaml"),
    include_str!("../../../manifests/crds/namespaceddeletingpolicies.yaml"),
    include_str!("../../../manifests/crds/policies.yaml"),
    include_str!("../../../manifests/crds/clusterpolicies.yaml"),
];
const ESTABLISHED_WITHIN: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

/// After a failure it goes on in the background, since the obstacle may be our own webhook, which
/// answers only once the start is over.
pub(super) async fn install(runtime: &mut Runtime, migration: Arc<Migration>, had_policies: bool) {
    if let Err(error) = attempt(&migration, had_policies).await {
        error!(%error, "cannot create the missing CRDs, and will go on trying");
        runtime.spawn(CrdInstaller {
            migration,
            had_policies,
        });
    }
}

struct CrdInstaller {
    migration: Arc<Migration>,
    had_policies: bool,
}

impl Controller for CrdInstaller {
    const NAME: &str = "crds";
    const JOB: &str = "create the missing CRDs";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        attempt(&self.migration, self.had_policies).await?;
        Ok(None)
    }
}

async fn attempt(migration: &Migration, had_policies: bool) -> Result<(), ReconcileError> {
    let mut created = Vec::new();
    let outcome = create_missing(migration, &mut created).await;
    let names = Vec::from_iter(created.iter().map(|it| text(it, "/metadata/name")));
    if !names.is_empty() {
        info!(
            names = names.join(", "),
            "created the CRDs that were missing"
        );
    }
    let holds_policies = |name: &&str| {
        (PolicyKind::ALL.iter()).any(|kind| *name == format!("{}.{}", kind.plural(), kind.group()))
    };
    let emptied = Vec::from_iter(names.into_iter().filter(holds_policies));
    if had_policies && !emptied.is_empty() {
        let note = format!(
            "CRDs were missing at this start, and were created empty. If they held policies or \
             exceptions, restore those. Created: {}",
            emptied.join(", ")
        );
        warn!("{note}");
        migration.warning_event("PolicyCRDsCreated", &note);
    }
    // So that policies can be written as soon as we are ready. Late ones are followed all the same.
    let _ = timeout(ESTABLISHED_WITHIN, established(migration, &created)).await;
    outcome
}

async fn create_missing(
    migration: &Migration,
    created: &mut Vec<Value>,
) -> Result<(), ReconcileError> {
    let api = &migration.cluster.api;
    let exists = async |name: &str| -> Result<bool, ApiError> {
        let found: Option<IgnoredAny> = api.find(&DEFINITIONS.item(name)).await?;
        Ok(found.is_some())
    };
    // An observer leaves a cluster that has policies as it is.
    if migration.observes && exists(CLUSTER_POLICIES).await? {
        return Ok(());
    }
    for manifest in MANIFESTS {
        let definition =
            yaml::parse(manifest).map_err(|error| ReconcileError::Other(error.to_string()))?;
        if exists(text(&definition, "/metadata/name")).await? {
            continue;
        }
        match api.post(&DEFINITIONS.path(), &definition).await {
            Ok(_) => created.push(definition),
            // Another replica was first.
            Err(error) if error.code() == Some(409) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

async fn established(migration: &Migration, definitions: &[Value]) {
    for definition in definitions {
        let (group, plural) = (
            text(definition, "/spec/group"),
            text(definition, "/spec/names/plural"),
        );
        let discovery = &migration.cluster.discovery;
        while !matches!(discovery.stored_version(group, plural).await, Ok(Some(_))) {
            sleep(POLL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_manifest_is_embedded_and_cluster_policies_come_last() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/crds"));
        let files =
            (folder.unwrap()).map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
        assert!(BTreeSet::from_iter(files) == BTreeSet::from(MANIFESTS.map(str::to_owned)));
        let last = yaml::parse(MANIFESTS.last().unwrap()).unwrap();
        assert_eq!(text(&last, "/metadata/name"), CLUSTER_POLICIES);
    }
}

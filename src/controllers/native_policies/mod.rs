//! Keeps the cluster's native policies in step with ours.

mod conditions;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::warn;

use crate::admission::backstop::plan::{Native, Plan};
use crate::admission::backstop::{Backstop, SERVER_LAG};
use crate::admission::policies::{Condition, Policies};
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::Followed;
use crate::cluster::owned::{self, Owned};
use crate::k8s::admission::{BINDINGS, POLICIES};
use crate::k8s::pointer::text;
use crate::policy::Key;

const PATH: &str = "backstop";
/// Also slows a fight with another controller that writes the same objects.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(2);

/// Why each native policy, by name, is not as planned.
type Failures = BTreeMap<String, String>;

/// Never returns. Dropping it leaves the objects in force, as a restart must.
pub(crate) async fn maintain(backstop: &Arc<Backstop>, policies: &Policies, cluster: &Cluster) {
    let api = &cluster.api;
    let owned = |collection| Owned::new(api.clone(), collection, &backstop.namespace);
    let (mut natives, mut bindings) = (owned(POLICIES), owned(BINDINGS));
    let (mut served, mut reported) = (Followed::new(cluster), Failures::new());
    let mut installed = Weak::new();
    policies.expect_path(PATH);
    loop {
        // Until this works, policies for custom kinds look at every resource.
        if let Ok(served) = served.get().await {
            backstop.learn_plurals(served).await;
        }
        let installing = backstop.installing.lock().await;
        let (as_of, snapshot) = (Instant::now(), policies.current());
        if let Some(snapshot) = &snapshot
            && let Some(plan) = backstop.plan(Arc::clone(snapshot)).await
        {
            let failures = install(&plan, &mut natives, &mut bindings, api).await;
            for (name, error) in failures
                .iter()
                .filter(|(name, error)| reported.get(*name) != Some(error))
            {
                warn!(name, error, "cannot keep the backstop in step");
            }
            policies.set_conditions(PATH, conditions(&plan, &failures));
            if !std::mem::replace(&mut installed, Arc::downgrade(snapshot)).ptr_eq(&installed) {
                policies.installed(PATH, as_of, SERVER_LAG);
            }
            reported = failures;
        }
        drop(installing);
        sleep(PAUSE).await;
        tokio::select! {
            _ = policies.replaced(snapshot.as_ref()) => {}
            () = natives.disturbed() => {}
            () = bindings.disturbed() => {}
            () = served.changed() => {}
            () = sleep(RETRY), if !reported.is_empty() => {}
        }
    }
}

async fn install(plan: &Plan, natives: &mut Owned, bindings: &mut Owned, api: &Api) -> Failures {
    let (found_natives, found_bindings) = match (natives.list().await, bindings.list().await) {
        (Ok(natives), Ok(bindings)) => (natives, bindings),
        (Err(error), _) | (_, Err(error)) => {
            let names = plan
                .natives
                .keys()
                .map(String::as_str)
                .chain([POLICIES.resource]);
            return names
                .map(|name| (name.to_owned(), error.to_string()))
                .collect();
        }
    };
    let all = |part: fn(&Native) -> &serde_json::Value| {
        plan.natives.values().map(part).cloned().collect()
    };
    let mut failures = natives
        .sync(&found_natives, all(|native| &native.policy))
        .await;
    // The version that a refused one was to replace may deny what is now allowed.
    for (name, _) in failures
        .iter()
        .filter(|(_, error)| matches!(error.code(), Some(400 | 413 | 422)))
    {
        if let Err(error) = owned::delete(api, POLICIES, name).await {
            warn!(name, %error, "cannot remove an outdated backstop policy");
        }
    }
    failures.extend(
        bindings
            .sync(&found_bindings, all(|native| &native.binding))
            .await,
    );
    (failures.into_iter())
        .map(|(name, error)| (name, error.to_string()))
        .collect()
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
pub(crate) async fn remove(api: &Api, namespace: &str) {
    while let Err(error) = remove_all(api, namespace).await {
        warn!(%error, "the backstop is off, but its policies from an earlier run may still be enforced");
        sleep(30 * RETRY).await;
    }
}

async fn remove_all(api: &Api, namespace: &str) -> Result<(), ApiError> {
    for collection in [BINDINGS, POLICIES] {
        let found = owned::list(api, collection, namespace).await?;
        for name in found.iter().map(|object| text(object, "/metadata/name")) {
            owned::delete(api, collection, name).await?;
            warn!(
                resource = collection.resource,
                name, "removed, since the backstop is off"
            );
        }
    }
    Ok(())
}

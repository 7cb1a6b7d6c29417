//! Finds out whether Kyverno's background and cleanup controllers are alive.
//!
//! Any tenant can make a Lease or a Deployment of their names. So only namespaces that took a
//! cluster-wide right to set up are looked into: `kyverno`, and those whose service accounts
//! Kyverno's ClusterRoleBindings name. A cluster with neither is not polled.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::sync::watch;

use super::{Hold, Holds};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::leader::LEASES;
use crate::cluster::lookups::NAMESPACES;
use crate::cluster::owned::{CLUSTER_ROLES, may_be_ours};
use crate::cluster::shared_watches::Subscription;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::collection::{Collection, DEPLOYMENTS};
use crate::k8s::pointer::{items, text};

const KYVERNO: &str = "kyverno";
const COMPONENTS: [&str; 2] = ["background-controller", "cleanup-controller"];
const BINDINGS: Collection<'static> =
    Collection::new(CLUSTER_ROLES.group, "v1", "clusterrolebindings");
/// kubegate may not watch Leases.
const POLL: Duration = Duration::from_secs(2);
/// While neither controller is found. A Deployment that comes back is seen by a watch.
const IDLE_POLL: Duration = Duration::from_secs(10);

/// `None` if the controller is not alive.
pub(super) type Presence = Option<Hold>;

type ShowsLife = fn(&Value, &str) -> bool;

pub(super) struct KyvernoWatcher {
    holds: Arc<Holds>,
    api: Api,
    namespaces: BTreeSet<String>,
    are_namespaces_stale: Arc<AtomicBool>,
    /// To the Deployments of those namespaces.
    subscriptions: Vec<Subscription>,
    changed: watch::Sender<()>,
}

/// The chart's are `<release>:background-controller`, and so on.
fn is_kyvernos_binding(name: &str) -> bool {
    let is_for = |component: &&str| {
        let prefix = name.strip_suffix(component);
        prefix.is_some_and(|it| it.ends_with(':') || it.contains(KYVERNO))
    };
    COMPONENTS.iter().any(is_for) && !may_be_ours(name)
}

fn is_held_lease(lease: &Value, component: &str) -> bool {
    let seconds = lease.pointer("/spec/leaseDurationSeconds");
    let is_fresh = |renewed: Timestamp| {
        Some(Timestamp::now().duration_since(renewed).as_secs()) < seconds.and_then(Value::as_i64)
    };
    text(lease, "/metadata/name") == format!("{KYVERNO}-{component}")
        && !text(lease, "/spec/holderIdentity").is_empty()
        && text(lease, "/spec/renewTime").parse().is_ok_and(is_fresh)
}

fn is_ready_deployment(deployment: &Value, component: &str) -> bool {
    let ready = deployment.pointer("/status/readyReplicas");
    let names = [
        "/metadata/name",
        "/metadata/labels/app.kubernetes.io~1component",
    ];
    ready.and_then(Value::as_u64) > Some(0)
        && (names.iter()).any(|name| text(deployment, name).ends_with(component))
}

impl KyvernoWatcher {
    pub(super) fn new(holds: Arc<Holds>, api: Api) -> Self {
        Self {
            holds,
            api,
            namespaces: BTreeSet::new(),
            are_namespaces_stale: Arc::new(AtomicBool::new(true)),
            subscriptions: Vec::new(),
            changed: watch::Sender::new(()),
        }
    }

    async fn find_namespaces(&self) -> Result<BTreeSet<String>, ApiError> {
        let of_binding = |binding: Value| {
            let is_kyvernos = is_kyvernos_binding(text(&binding, "/metadata/name"));
            let subjects = items(&binding, "/subjects").iter().filter(|_| is_kyvernos);
            Vec::from_iter(subjects.map(|it| text(it, "/namespace").to_owned()))
        };
        let bound = match self.api.list(BINDINGS.path(), of_binding).await {
            Err(error) if error.code() == Some(403) => Vec::new(),
            found => found?,
        };
        let usual = self
            .api
            .find::<IgnoredAny>(&NAMESPACES.item(KYVERNO))
            .await?;
        let all = (bound.into_iter().flatten()).chain(usual.map(|_| KYVERNO.to_owned()));
        Ok(all.filter(|name| !name.is_empty()).collect())
    }

    async fn look(&mut self) -> Result<[Presence; 2], ApiError> {
        if self.are_namespaces_stale.swap(false, Ordering::SeqCst) {
            let mark = |_: &_| self.are_namespaces_stale.store(true, Ordering::SeqCst);
            self.namespaces = self.find_namespaces().await.inspect_err(mark)?;
            self.subscriptions = Vec::from_iter(self.namespaces.iter().map(|namespace| {
                let changed = self.changed.clone();
                (self.api).subscribe(DEPLOYMENTS.within(namespace), move |_| {
                    changed.send_replace(())
                })
            }));
        }
        let mut found = [None, None];
        let signs: [(_, _, ShowsLife); 2] = [
            ("Deployment", DEPLOYMENTS, is_ready_deployment),
            ("Lease", LEASES, is_held_lease),
        ];
        for namespace in &self.namespaces {
            for (kind, collection, shows) in signs {
                let path = collection.within(namespace).path();
                for object in self.api.list(path, |it| it).await? {
                    let name = text(&object, "/metadata/name");
                    for (presence, component) in found.iter_mut().zip(COMPONENTS) {
                        if presence.is_none() && shows(&object, component) {
                            let sign = format!("{component} runs ({kind} {namespace}/{name})");
                            *presence = Some(Hold::Kyverno(sign));
                        }
                    }
                }
            }
        }
        Ok(found)
    }
}

impl Controller for KyvernoWatcher {
    const NAME: &str = "kyverno";
    const JOB: &str = "tell whether Kyverno's controllers run";
    const MIN_INTERVAL: Duration = Duration::from_millis(200);

    fn triggers(&self) -> Vec<Trigger> {
        let marking = |trigger: Trigger| {
            let is_stale = Arc::clone(&self.are_namespaces_stale);
            (trigger.map(move |()| is_stale.store(true, Ordering::SeqCst))).boxed()
        };
        vec![
            triggers::changes(self.changed.subscribe()),
            marking(triggers::objects(&self.api, BINDINGS, is_kyvernos_binding)),
            marking(triggers::objects(&self.api, NAMESPACES, |it| it == KYVERNO)),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let found = self.look().await;
        self.holds.update(|state| {
            let both = [
                &mut state.background_controller,
                &mut state.cleanup_controller,
            ];
            match &found {
                Ok(found) => (both.into_iter().zip(found)).for_each(|(to, it)| to.clone_from(it)),
                // What was known stands through an outage, in which nothing can be written anyway.
                Err(error) => both.into_iter().for_each(|presence| {
                    if !error.is_transient() || matches!(presence, Some(Hold::Unknown(_))) {
                        *presence = Some(Hold::Unknown(format!("whether Kyverno runs: {error}")));
                    }
                }),
            }
        });
        let is_alive = found?.iter().any(Option::is_some);
        Ok((!self.namespaces.is_empty()).then_some(if is_alive { POLL } else { IDLE_POLL }))
    }
}

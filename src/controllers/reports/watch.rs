//! Follows the objects of policies with admission off, whose writes no enforcement path sees.

use std::collections::{HashSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::access::RECHECK;
use super::store::{Cause, Store};
use crate::admission::policies::Snapshot;
use crate::admission::report::admission_record::Reference;
use crate::admission::report::is_record;
use crate::cluster::api::ApiError;
use crate::cluster::changes::{self, Change};
use crate::controllers::catalog::Served;
use crate::k8s::support::locked;

const CAPACITY: usize = 4096;
const PAUSE: Duration = Duration::from_millis(50);

/// The position of a watched resource, and one of its objects.
type Changed = (usize, Reference);

/// Never returns. What changes while the watches are down is left to the next scan.
pub(super) async fn follow(store: Store<'_>) {
    let reports = store.reports;
    reports.policies.replaced(None).await;
    let mut definitions = reports.cluster.discovery.changes();
    while let Some(snapshot) = reports.policies.current() {
        let attempt = async {
            if let Err(error) = follow_set(store, &snapshot).await {
                reports.state.trouble.log("scan the cluster", &error);
            }
            sleep(RECHECK.0).await;
        };
        tokio::select! {
            () = attempt => {}
            () = reports.policies.replaced(Some(&snapshot)) => {}
            // Discovery follows a definition by a moment.
            Ok(()) = definitions.changed() => sleep(super::DEBOUNCE.0).await,
        }
    }
}

/// Returns at once if there is nothing to follow.
async fn follow_set(store: Store<'_>, snapshot: &Snapshot) -> Result<(), ApiError> {
    let reports = store.reports;
    let sees_all = snapshot
        .set
        .policies()
        .iter()
        .all(|policy| policy.admission());
    if sees_all || !reports.is_granted().await? {
        return Ok(());
    }
    let resources = reports.catalog.read().await?;
    let is_unseen = |served: &&Served| {
        let scanned = store.standard(snapshot).scanned_anywhere(served);
        let mut rules = scanned.iter().flat_map(|(_, selection)| selection.rules());
        !is_record(&served.group, &served.resource) && rules.any(|rule| !rule.policy.admission())
    };
    let watched: Vec<&Served> = resources.0.iter().filter(is_unseen).collect();
    if watched.is_empty() {
        return Ok(());
    }
    let pending = &Pending::default();
    let watches = watched.iter().enumerate().map(|(position, served)| {
        changes::follow(
            reports.cluster.api.clone(),
            served.collection(),
            move |change| {
                if let Change::Object { namespace, name } = change {
                    let (namespace, name) = (namespace.to_owned(), name.to_owned());
                    let object = Reference {
                        namespace,
                        name,
                        ..Reference::default()
                    };
                    if !pending.offer((position, object)) {
                        reports.metrics.unreported("report", "queue_full");
                    }
                }
            },
        )
    });
    let refresh = async {
        loop {
            let (position, object) = pending.next().await;
            if let Some(served) = watched.get(position)
                && let Err(error) = store.refresh(served, &object, Cause::Scan).await
            {
                reports.metrics.unreported("report", "error");
                reports.state.trouble.log("update a policy report", &error);
            }
            sleep(PAUSE).await;
        }
    };
    futures::future::join(join_all(watches), refresh).await;
    Ok(())
}

/// A queue that holds each object once.
#[derive(Default)]
struct Pending {
    queue: Mutex<(VecDeque<Changed>, HashSet<Changed>)>,
    offered: Notify,
}

impl Pending {
    fn offer(&self, changed: Changed) -> bool {
        let (order, known) = &mut *locked(&self.queue);
        if order.len() >= CAPACITY {
            return known.contains(&changed);
        }
        if known.insert(changed.clone()) {
            order.push_back(changed);
            self.offered.notify_one();
        }
        true
    }

    fn take(&self) -> Option<Changed> {
        let (order, known) = &mut *locked(&self.queue);
        known.take(&order.pop_front()?)
    }

    async fn next(&self) -> Changed {
        loop {
            if let Some(changed) = self.take() {
                return changed;
            }
            self.offered.notified().await;
        }
    }
}

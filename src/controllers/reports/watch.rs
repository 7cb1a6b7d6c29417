//! Follows the objects whose writes may reach neither the proxy nor the webhook: those of policies
//! with admission off, and with the backstop on those of every kind that a rule names.
//!
//! What changes while the watches are down is left to the next scan.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Reports;
use super::access::RECHECK;
use super::store::RefreshCause;
use crate::admission::report::is_record;
use crate::cluster::catalog::ListableResource;
use crate::cluster::queue::Queue;
use crate::cluster::shared_watches::{Change, Subscription};
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Runtime, Trigger, When, Work, triggers,
};
use crate::k8s::collection::api_version;
use crate::k8s::reference::ObjectReference;
use crate::policy::Selected;

/// The proxy or the webhook may have seen the write, and is to report it first.
const DELAY: Duration = Duration::from_secs(3);
const CAPACITY: usize = 4096;

pub(super) fn start(runtime: &mut Runtime, reports: Arc<Reports>) {
    let changed = Arc::new(Queue::new(CAPACITY));
    let subscriber = Subscriber {
        reports: Arc::clone(&reports),
        changed: Arc::clone(&changed),
        subscriptions: Arc::default(),
    };
    runtime.spawn_while(When::Leading, subscriber);
    let queue = move || Arc::clone(&changed);
    runtime.consume_while(When::Leading, queue, ChangeReporter(reports));
}

/// Keeps a watch on each resource that such a policy matches.
#[derive(Clone)]
struct Subscriber {
    reports: Arc<Reports>,
    changed: Arc<Queue<ObjectReference>>,
    subscriptions: Arc<[Subscription]>,
}

impl Controller for Subscriber {
    const NAME: &str = "report-watches";
    const JOB: &str = "watch the objects that reports are about";

    fn triggers(&self) -> Vec<Trigger> {
        vec![
            triggers::policy_set(&self.reports.policies),
            triggers::changes(self.reports.cluster.catalog.changes()),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let reports = &self.reports;
        let snapshot = (reports.policies.current()).filter(|snapshot| {
            reports.has_backstop || snapshot.set.policies().iter().any(|it| !it.admission())
        });
        let Some(snapshot) = snapshot else {
            self.subscriptions = Arc::default();
            return Ok(None);
        };
        if !reports.is_granted().await? {
            self.subscriptions = Arc::default();
            return Ok(Some(RECHECK.0));
        }
        let subscribe = |served: &ListableResource| {
            let scanned = reports.scope(&snapshot).scanned_anywhere(served);
            let mut rules = scanned.iter().flat_map(|(_, selection)| selection.rules());
            let is_unadmitted = rules.clone().any(|it| !it.policy.admission());
            // A wildcard would bring every Lease's renewals.
            let names_kinds =
                |it: &Selected| it.rule.matches.kinds().all(|kind| kind.name().is_some());
            let is_unseen = is_unadmitted || reports.has_backstop && rules.any(names_kinds);
            (is_unseen && !is_record(&served.group, &served.resource))
                .then(|| self.subscribe(served, is_unadmitted))
        };
        let catalog = reports.cluster.catalog.get().await?;
        // The old subscriptions go last, so a watch that is still needed is not broken.
        self.subscriptions = catalog.listable.iter().filter_map(subscribe).collect();
        Ok(None)
    }
}

impl Subscriber {
    fn subscribe(&self, served: &ListableResource, is_unadmitted: bool) -> Subscription {
        let (collection, kind) = (served.collection(), served.kind.clone());
        let api_version = api_version(collection.group, collection.version);
        let (changed, metrics) = (Arc::clone(&self.changed), Arc::clone(&self.reports.metrics));
        (self.reports.cluster.api).subscribe(collection, move |change| {
            if let Change::Object {
                namespace,
                name,
                is_status,
            } = change
                && (is_unadmitted || !is_status)
                && let due = Instant::now() + if is_unadmitted { Duration::ZERO } else { DELAY }
                && !changed.push(
                    ObjectReference::new(&api_version, &kind, namespace, name),
                    None,
                    due,
                )
            {
                metrics.unreported("report", "queue_full");
            }
        })
    }
}

#[derive(Clone)]
struct ChangeReporter(Arc<Reports>);

impl Controller<ObjectReference> for ChangeReporter {
    const NAME: &str = "watch-reports";
    const JOB: &str = "update a policy report";
    const MIN_INTERVAL: Duration = Duration::from_millis(50);

    async fn reconcile(&mut self, work: &mut Work<ObjectReference>) -> Reconciled {
        if let Some(served) = self.0.cluster.catalog.get().await?.of(&work.key) {
            self.0
                .refresh(served, &work.key, RefreshCause::Scan)
                .await?;
        }
        Ok(None)
    }

    fn retries(&self, work: &Work<ObjectReference>, error: &ReconcileError) -> bool {
        self.0.retries(work.failures, error)
    }
}

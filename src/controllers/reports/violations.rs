//! Keeps the gauge of current violations, from a watch on our reports: every replica writes those.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashSet};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::Reports;
use super::access::RECHECK;
use super::entry::own_reports;
use super::scan::subject;
use super::workloads::Workloads;
use crate::cluster::api::ApiError;
use crate::cluster::watch::{Watch, WatchError, WatchEvent};
use crate::controllers::runtime::{
    Controller, ReconcileError, Reconciled, Trigger, Work, triggers,
};
use crate::k8s::pointer::{items, text};
use crate::k8s::support::{clipped, digest};

const MAX_SERIES: usize = 1000;
/// Both labels of the series that sums up those past the limit. No object can have this name.
const OTHER: &str = "(other)";
const MAX_REPORTS: usize = 200_000;
const MAX_LABEL: usize = 320;
const TICK: Duration = Duration::from_secs(1);
/// Counting goes through every failure, so it rests this many times as long as it took.
const REST: u32 = 20;
/// Owners can change with no change to a report.
const RELIST: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub(super) struct ViolationCounter(pub(super) Arc<Reports>);

/// Only the leader has series, so that a sum over replicas is right.
impl Drop for ViolationCounter {
    fn drop(&mut self) {
        self.0.metrics.violations(BTreeMap::new());
    }
}

impl Controller for ViolationCounter {
    const NAME: &str = "violations";
    const JOB: &str = "follow the reports for the gauge kubegate_violations";
    const MIN_INTERVAL: Duration = TICK;
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(300));

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.0.cluster.catalog.changes())]
    }

    /// Lasts until reports move to another API, or for `RELIST`.
    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let (reports, client) = (&*self.0, &self.0.cluster.api);
        if !reports.is_granted().await? {
            reports.metrics.violations(BTreeMap::new());
            return Ok(Some(RECHECK.0));
        }
        let (api, end) = (reports.api(), Instant::now() + RELIST);
        let state = Mutex::new((Violations::default(), Workloads::new(client, None)));
        let mut watches = Vec::new();
        for path in api.collections().map(own_reports) {
            let mut pages = client.pages(path.clone());
            while let Some(page) = pages.next().await? {
                for report in &page {
                    note(reports, &state, report).await?;
                }
            }
            let watch = Watch::of_objects(client, &path, &pages.resource_version);
            watches.push(follow(reports, &state, watch));
        }
        let series = state.lock().await.0.series();
        reports.metrics.violations(series);
        let publish = async {
            let mut wait = TICK;
            while reports.is_granted().await? && reports.api() == api && Instant::now() < end {
                sleep(wait).await;
                let (violations, began) = (&mut state.lock().await.0, Instant::now());
                if violations.has_changed {
                    reports.metrics.violations(violations.series());
                }
                wait = TICK.max(began.elapsed() * REST);
            }
            Ok::<(), ReconcileError>(())
        };
        tokio::select! {
            outcome = publish => outcome?,
            outcome = futures::future::try_join_all(watches) => drop(outcome?),
        }
        Ok(Some(Duration::ZERO))
    }
}

type State<'a> = Mutex<(Violations, Workloads<'a>)>;

async fn follow(
    reports: &Reports,
    state: &State<'_>,
    mut watch: Watch,
) -> Result<(), ReconcileError> {
    loop {
        match watch.next().await {
            Ok(WatchEvent::Alive) => {}
            Ok(WatchEvent::Applied(report)) => note(reports, state, &report).await?,
            Ok(WatchEvent::Deleted(report)) => state.lock().await.0.remove(&report),
            Err(WatchError::Interrupted(_)) => sleep(TICK).await,
            Err(WatchError::Failed(error)) => return Err(error.into()),
        }
    }
}

async fn note(reports: &Reports, state: &State<'_>, report: &Value) -> Result<(), ApiError> {
    let (violations, workloads) = &mut *state.lock().await;
    violations.remove(report);
    if failed_policies(report).next().is_some() {
        let workload = workloads.of(subject(report)).await?;
        if !violations.insert(report, workload) {
            reports.metrics.unreported("violations", "queue_full");
        }
    }
    Ok(())
}

fn failed_policies(report: &Value) -> impl Iterator<Item = &str> {
    let results = items(report, "/results").iter();
    (results.filter(|it| text(it, "/result") == "fail")).map(|it| text(it, "/policy"))
}

type Name = Arc<str>;
type Names = Arc<[Name]>;

/// Most of a large cluster may fail the same few policies, so each name and list is held once.
#[derive(Default)]
struct Violations {
    /// For each report with a failure, by its namespace and uid: its workload and policies.
    reports: BTreeMap<(Name, u64), (u64, Names)>,
    names: HashSet<Name>,
    lists: HashSet<Names>,
    has_changed: bool,
}

fn shared<T: Eq + Hash + ?Sized>(known: &mut HashSet<Arc<T>>, value: Arc<T>) -> Arc<T> {
    known.get(&value).cloned().unwrap_or_else(|| {
        known.insert(Arc::clone(&value));
        value
    })
}

fn key_of(report: &Value) -> (Name, u64) {
    let namespace = clipped(text(report, "/metadata/namespace"), MAX_LABEL);
    (namespace.into(), digest(text(report, "/metadata/uid")))
}

impl Violations {
    fn remove(&mut self, report: &Value) {
        self.has_changed |= self.reports.remove(&key_of(report)).is_some();
    }

    /// False if there is no room.
    fn insert(&mut self, report: &Value, workload: u64) -> bool {
        if self.reports.len() >= MAX_REPORTS {
            return false;
        }
        let (namespace, uid) = key_of(report);
        let key = (shared(&mut self.names, namespace), uid);
        let policies = BTreeSet::from_iter(failed_policies(report)).into_iter();
        let policies = policies.map(|it| shared(&mut self.names, clipped(it, MAX_LABEL).into()));
        let policies = shared(&mut self.lists, policies.collect());
        self.reports.insert(key, (workload, policies));
        self.has_changed = true;
        true
    }

    /// How many workloads fail, by policy and namespace. The largest keep their labels.
    fn series(&mut self) -> BTreeMap<[String; 2], usize> {
        self.lists.retain(|it| Arc::strong_count(it) > 1);
        self.names.retain(|it| Arc::strong_count(it) > 1);
        self.has_changed = false;
        let (mut largest, mut other) = (BinaryHeap::new(), 0);
        let (mut reports, mut failures) = (self.reports.iter().peekable(), Vec::new());
        while let Some(((namespace, _), (workload, policies))) = reports.next() {
            failures.extend(policies.iter().map(|policy| (&**policy, *workload)));
            if reports
                .peek()
                .is_some_and(|((next, _), _)| next == namespace)
            {
                continue;
            }
            failures.sort_unstable();
            failures.dedup();
            for of_policy in failures.chunk_by(|a, b| a.0 == b.0) {
                let policy = of_policy.first().map_or("", |it| it.0);
                largest.push((Reverse(of_policy.len()), [policy, &**namespace]));
                if largest.len() > MAX_SERIES {
                    other += largest.pop().map_or(0, |(Reverse(count), _)| count);
                }
            }
            failures.clear();
        }
        largest.extend((other > 0).then_some((Reverse(other), [OTHER; 2])));
        let owned = |(Reverse(count), labels): (_, [&str; 2])| (labels.map(str::to_owned), count);
        largest.into_iter().map(owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_workload_counts_once_and_the_smallest_series_are_summed_up() {
        let report = |uid: &str, namespace: &str| {
            let results = [("p", "fail"), ("p", "fail"), ("q", "pass")]
                .map(|(policy, result)| json!({"policy": policy, "result": result}));
            json!({"metadata": {"uid": uid, "namespace": namespace}, "results": results})
        };
        let mut violations = Violations::default();
        for (uid, workload) in [("a", 1), ("b", 1), ("c", 2), ("d", 3)] {
            violations.insert(&report(uid, "shop"), workload);
        }
        violations.remove(&report("d", "shop"));
        for name in (0..MAX_SERIES + 4).map(|number| number.to_string()) {
            violations.insert(&report(&name, &name), 9);
        }
        let series = violations.series();
        assert_eq!(series.len(), MAX_SERIES + 1);
        assert_eq!(series[&["p", "shop"].map(str::to_owned)], 2);
        assert_eq!(series[&[OTHER, OTHER].map(str::to_owned)], 5);
        assert_eq!(violations.lists.len(), 1);
        for name in (0..MAX_SERIES + 4).map(|number| number.to_string()) {
            violations.remove(&report(&name, &name));
        }
        assert_eq!((violations.series().len(), violations.names.len()), (1, 2));
    }
}

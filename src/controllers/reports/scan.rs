//! One pass over the cluster, which leaves every report of ours true.
//!
//! It holds one page of objects, and a digest for each report up to a limit. Past the limit it
//! reads each report instead. An object whose report is current costs no request of its own.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::debug;

use super::entry::{self, ReportEntry};
use super::store::RefreshCause;
use super::{ReportApi, Reports, access};
use crate::admission::pause::PauseSwitch;
use crate::admission::policies::Snapshot;
use crate::admission::report::is_record;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::{Catalog, ListableResource};
use crate::cluster::pages::Pages;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, created};
use crate::k8s::support::digest;

/// About 4 MiB.
const MAX_INDEXED: usize = 200_000;
/// The kind of a younger report may be one that discovery has yet to list.
const DISCOVERY_LAG: SignedDuration = SignedDuration::from_secs(60);
/// A scan starts once policies have been still for the first time, or changing for the second.
const DEBOUNCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// The time that the other replicas and the API server take to enforce again after a pause.
const RESUME_LAG: Duration = Duration::from_secs(2);
/// The time within which the other replicas write to the same API for reports.
const SWITCH_LAG: Duration = Duration::from_secs(30);
pub(super) const FIRST_RETRY: Duration = Duration::from_secs(2);

/// Scans at the start, after each change of policy, after a pause, and at each interval.
#[derive(Clone)]
pub(super) struct Scanner {
    pub(super) reports: Arc<Reports>,
    pub(super) pause: Arc<PauseSwitch>,
    /// The wait after a scan that left something undone.
    pub(super) retry: Duration,
    /// Where the last scan wrote.
    pub(super) last_api: ReportApi,
    /// Until then, another replica may still write to the API before that.
    pub(super) settled_at: Instant,
}

impl Controller for Scanner {
    const NAME: &str = "scan";
    const JOB: &str = "scan the cluster";
    const BACK_OFF: (Duration, Duration) = (FIRST_RETRY, Duration::from_secs(60));

    fn triggers(&self) -> Vec<Trigger> {
        let (catalog, pause) = (self.reports.cluster.catalog.changes(), self.pause.changes());
        let (catalogs, pauses) = (catalog.clone(), triggers::changes(pause.clone()));
        let has_crds = move || {
            ReportApi::ALL.map(|api| match catalog.borrow().as_deref() {
                Some(catalog) => api.is_served(&catalog.served),
                None => api == ReportApi::default(),
            })
        };
        let has_resumed = move |(): &()| std::future::ready(pause.borrow().is_none());
        let pauses = triggers::debounced(pauses, RESUME_LAG, Duration::from_secs(3600));
        let policies = triggers::policy_set(&self.reports.policies);
        vec![
            triggers::debounced(policies, DEBOUNCE.0, DEBOUNCE.1),
            triggers::distinct(triggers::changes(catalogs), has_crds),
            triggers::changes(self.reports.state.access.api.subscribe()),
            pauses.filter(has_resumed).boxed(),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Some(snapshot) = self.reports.policies.current() else {
            return Ok(None);
        };
        if !self.reports.is_granted().await? {
            return Ok(Some(access::RECHECK.0));
        }
        let (api, mut interval) = (self.reports.api(), self.reports.settings.interval);
        let is_complete = Scan::run(&self.reports, snapshot).await?;
        if std::mem::replace(&mut self.last_api, api) != api {
            self.settled_at = Instant::now() + SWITCH_LAG;
        }
        if Instant::now() < self.settled_at {
            interval = interval.min(SWITCH_LAG);
        }
        // What failed was logged on the way, and the rest of the scan counts.
        self.retry = match is_complete {
            true => FIRST_RETRY,
            false => self.retry.saturating_mul(2).min(interval),
        };
        Ok(Some(if is_complete { interval } else { self.retry }))
    }
}

struct Scan<'a> {
    reports: &'a Reports,
    resources: Arc<Catalog>,
    snapshot: Arc<Snapshot>,
    /// The reports whose objects have not been met yet: hash of the uid, to digest of the results.
    unvisited: HashMap<u64, u64>,
    is_index_whole: bool,
    /// The resources that have reports.
    reported: BTreeSet<String>,
    is_complete: bool,
}

impl<'a> Scan<'a> {
    /// Whether nothing is left that another try could soon mend.
    async fn run(reports: &'a Reports, snapshot: Arc<Snapshot>) -> Result<bool, ApiError> {
        let resources = reports.cluster.catalog.get().await?;
        let mut scan = Self {
            reports,
            resources: Arc::clone(&resources),
            snapshot,
            unvisited: HashMap::new(),
            is_index_whole: true,
            reported: BTreeSet::new(),
            is_complete: true,
        };
        let api = reports.api();
        for old in ReportApi::ALL {
            if old != api && old.is_served(&resources.served) {
                match scan.visit_reports(old, ScanPass::CarryOver).await {
                    // We have not written where we may not read.
                    Err(error) if error.code() != Some(403) => scan.failed("move reports", error),
                    _ => {}
                }
            }
        }
        scan.visit_reports(api, ScanPass::Index).await?;
        let served = resources.listable.iter();
        for served in served.filter(|served| !is_record(&served.group, &served.resource)) {
            if let Err(error) = scan.visit_objects(served).await {
                scan.failed(&format!("scan {}", served.title()), error);
                // Its reports cannot be told from orphans.
                scan.reported.remove(&served.title());
            }
        }
        if !scan.unvisited.is_empty() || !scan.is_index_whole {
            scan.visit_reports(api, ScanPass::Sweep).await?;
        }
        debug!(complete = scan.is_complete, "scan finished");
        Ok(scan.is_complete)
    }

    fn failed(&mut self, doing: &str, error: ApiError) {
        self.is_complete &= !error.is_transient();
        self.reports.state.failures.failed(doing, &error.into());
    }

    fn note(&mut self, outcome: Result<(), ApiError>) {
        match outcome {
            Ok(()) => {}
            Err(error) if error.code() == Some(409) => self.is_complete = false,
            Err(error) => {
                self.reports.metrics.unreported("report", "error");
                self.failed("update a policy report", error);
            }
        }
    }

    /// A long scan judges by the newest policies. The one that their change starts does the rest.
    fn policies(&self) -> Arc<Snapshot> {
        let current = self.reports.policies.current();
        current.unwrap_or_else(|| Arc::clone(&self.snapshot))
    }

    /// A large scan outlasts etcd's history, and would never end if it had to start again.
    fn pages(&self, path: String) -> Pages<'a> {
        let mut pages = self.reports.cluster.api.pages(path);
        pages.may_be_inconsistent = true;
        pages
    }

    async fn visit_reports(&mut self, api: ReportApi, pass: ScanPass) -> Result<(), ApiError> {
        for reports in api.collections() {
            let mut pages = self.pages(entry::own_reports(reports));
            while let Some(page) = pages.next().await? {
                for report in &page {
                    let outcome = match pass {
                        ScanPass::CarryOver => {
                            self.reports.carry_over(&subject(report), report).await
                        }
                        ScanPass::Index => self.index(report).await,
                        ScanPass::Sweep => self.sweep(report).await,
                    };
                    self.note(outcome);
                }
            }
        }
        Ok(())
    }

    /// Also drops the results of rules that are gone, for which the object need not be read.
    async fn index(&mut self, report: &Value) -> Result<(), ApiError> {
        let (object, resources) = (subject(report), Arc::clone(&self.resources));
        let Some(served) = resources.of(&object) else {
            if created(report)
                .is_some_and(|time| Timestamp::now().duration_since(time) < DISCOVERY_LAG)
            {
                return Ok(());
            }
            return self.reports.delete(report).await;
        };
        let snapshot = self.policies();
        let rules = self
            .reports
            .scope(&snapshot)
            .rules(served, &object.namespace, &object.name);
        let mut entries = entry::entries(report);
        rules.retain_applying(&mut entries);
        self.reports.save(&object, report, &entries).await?;
        if entries.is_empty() {
            return Ok(());
        }
        self.reported.insert(served.title());
        if self.unvisited.len() < MAX_INDEXED {
            self.unvisited
                .insert(digest(&object.uid), entry::scan_digest(&entries));
        } else {
            self.is_index_whole = false;
        }
        Ok(())
    }

    async fn sweep(&self, report: &Value) -> Result<(), ApiError> {
        let object = subject(report);
        let is_suspect = !self.is_index_whole || self.unvisited.contains_key(&digest(&object.uid));
        match self.resources.of(&object) {
            Some(served) if is_suspect && self.reported.contains(&served.title()) => {
                self.reports
                    .refresh(served, &object, RefreshCause::Scan)
                    .await
            }
            _ => Ok(()),
        }
    }

    async fn visit_objects(&mut self, served: &ListableResource) -> Result<(), ApiError> {
        let snapshot = self.policies();

        let scanned = self.reports.scope(&snapshot).scanned_anywhere(served);
        let collection = match scanned.first() {
            Some((target, _)) => Collection {
                version: &target.version,
                ..served.collection()
            },
            None if self.reported.contains(&served.title()) => served.collection(),
            None => return Ok(()),
        };
        // The items of a built-in list do not say what they are.
        let identity = json!({"apiVersion": api_version(collection.group, collection.version), "kind": served.kind});
        let mut pages = self.pages(collection.path());
        while let Some(page) = pages.next().await? {
            for mut object in page {
                json_patch::merge(&mut object, &identity);
                let outcome = self.visit(served, object).await;
                self.note(outcome);
            }
        }
        Ok(())
    }

    async fn visit(&mut self, served: &ListableResource, listed: Value) -> Result<(), ApiError> {
        let (object, snapshot) = (ObjectReference::to(&listed), self.policies());
        if object.uid.is_empty() {
            return Ok(());
        }
        let known = self.unvisited.remove(&digest(&object.uid));
        let rules = self
            .reports
            .scope(&snapshot)
            .rules(served, &object.namespace, &object.name);
        let results = self.reports.judge(served, &rules, listed).await?;
        let entries: Vec<ReportEntry> = rules.merge(&[], &[], &results);
        match known {
            Some(digest) if digest == entry::scan_digest(&entries) => Ok(()),
            // Past the index's limit, the sweep looks at every report that exists.
            None if entries.is_empty() => Ok(()),
            None => match self.reports.save(&object, &Value::Null, &entries).await {
                Err(error) if error.code() == Some(409) => {
                    self.reports
                        .refresh(served, &object, RefreshCause::Scan)
                        .await
                }
                outcome => outcome.map(|()| self.reports.announce(&object, results, &[])),
            },
            // The page may be older than the report.
            Some(_) => {
                self.reports
                    .refresh(served, &object, RefreshCause::Scan)
                    .await
            }
        }
    }
}

#[derive(Clone, Copy)]
enum ScanPass {
    CarryOver,
    Index,
    Sweep,
}

/// Whoever can edit a report can edit its scope, but not move it out of the report's own place.
pub(super) fn subject(report: &Value) -> ObjectReference {
    let field = |pointer| text(report, pointer).to_owned();
    ObjectReference {
        api_version: field("/scope/apiVersion"),
        kind: field("/scope/kind"),
        name: field("/scope/name"),
        namespace: field("/metadata/namespace"),
        uid: field("/metadata/name"),
    }
}

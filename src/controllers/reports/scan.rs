//! One pass over the cluster, which leaves every report of ours true.
//!
//! It holds one page of objects, and a digest for each report up to a limit. Past the limit it
//! reads each report instead. An object whose report is current costs no request of its own.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tracing::debug;

use super::entry::{self, CLUSTER_WIDE, Entry, NAMESPACED, OWN_LABEL};
use super::store::{Cause, Store};
use crate::admission::policies::Snapshot;
use crate::admission::report::admission_record::{Reference, digest};
use crate::admission::report::is_record;
use crate::cluster::api::ApiError;
use crate::controllers::catalog::{Resources, Served};
use crate::controllers::trouble::is_passing;
use crate::k8s::collection::{Collection, api_version, escape};
use crate::k8s::pointer::text;

/// About 4 MiB.
const MAX_INDEXED: usize = 200_000;
/// The kind of a younger report may be one that discovery has yet to list.
const DISCOVERY_LAG: SignedDuration = SignedDuration::from_secs(60);

pub(super) struct Scan<'a> {
    store: Store<'a>,
    resources: Arc<Resources>,
    snapshot: Arc<Snapshot>,
    /// The reports whose objects have not been met yet: hash of the uid, to digest of the results.
    unmet: HashMap<u64, u64>,
    is_index_whole: bool,
    /// The resources that have reports.
    reported: BTreeSet<String>,
    is_complete: bool,
}

impl<'a> Scan<'a> {
    /// Whether nothing is left that another try could soon mend.
    pub(super) async fn run(store: Store<'a>, snapshot: Arc<Snapshot>) -> Result<bool, ApiError> {
        let reports = store.reports;
        let resources = reports.catalog.read().await?;
        let mut scan = Self {
            store,
            resources: Arc::clone(&resources),
            snapshot,
            unmet: HashMap::new(),
            is_index_whole: true,
            reported: BTreeSet::new(),
            is_complete: true,
        };
        scan.visit_reports(Pass::Index).await?;
        let served = resources.0.iter();
        for served in served.filter(|served| !is_record(&served.group, &served.resource)) {
            if let Err(error) = scan.visit_objects(served).await {
                scan.failed(&format!("scan {}", served.title()), &error);
                // Its reports cannot be told from orphans.
                scan.reported.remove(&served.title());
            }
        }
        if !scan.unmet.is_empty() || !scan.is_index_whole {
            scan.visit_reports(Pass::Sweep).await?;
        }
        debug!(complete = scan.is_complete, "scan finished");
        Ok(scan.is_complete)
    }

    fn failed(&mut self, doing: &str, error: &ApiError) {
        self.is_complete &= !is_passing(error);
        self.store.reports.state.trouble.log(doing, error);
    }

    fn note(&mut self, outcome: Result<(), ApiError>) {
        match outcome {
            Ok(()) => {}
            Err(error) if error.code() == Some(409) => self.is_complete = false,
            Err(error) => {
                self.store.reports.metrics.unreported("report", "error");
                self.failed("update a policy report", &error);
            }
        }
    }

    /// A long scan judges by the newest policies. The one that their change starts does the rest.
    fn policies(&self) -> Arc<Snapshot> {
        let current = self.store.reports.policies.current();
        current.unwrap_or_else(|| Arc::clone(&self.snapshot))
    }

    async fn visit_reports(&mut self, pass: Pass) -> Result<(), ApiError> {
        let api = &self.store.reports.cluster.api;
        for reports in [NAMESPACED, CLUSTER_WIDE] {
            let mut pages = api.pages(format!(
                "{}?labelSelector={}%3Dtrue",
                reports.path(),
                escape(OWN_LABEL)
            ));
            while let Some(page) = pages.next().await? {
                for report in &page {
                    let outcome = match pass {
                        Pass::Index => self.index(report).await,
                        Pass::Sweep => self.sweep(report).await,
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
            let created = text(report, "/metadata/creationTimestamp").parse::<Timestamp>();
            if created.is_ok_and(|time| Timestamp::now().duration_since(time) < DISCOVERY_LAG) {
                return Ok(());
            }
            return self.store.delete(report).await;
        };
        let snapshot = self.policies();
        let rules = self
            .store
            .standard(&snapshot)
            .rules(served, &object.namespace, &object.name);
        let mut entries = entry::entries(report);
        entries.retain(|entry| rules.upholds(entry));
        self.store.save(&object, report, &entries).await?;
        if entries.is_empty() {
            return Ok(());
        }
        self.reported.insert(served.title());
        if self.unmet.len() < MAX_INDEXED {
            self.unmet
                .insert(digest(&object.uid), entry::scan_digest(&entries));
        } else {
            self.is_index_whole = false;
        }
        Ok(())
    }

    async fn sweep(&self, report: &Value) -> Result<(), ApiError> {
        let object = subject(report);
        let is_suspect = !self.is_index_whole || self.unmet.contains_key(&digest(&object.uid));
        match self.resources.of(&object) {
            Some(served) if is_suspect && self.reported.contains(&served.title()) => {
                self.store.refresh(served, &object, Cause::Scan).await
            }
            _ => Ok(()),
        }
    }

    async fn visit_objects(&mut self, served: &Served) -> Result<(), ApiError> {
        let snapshot = self.policies();

        let scanned = self.store.standard(&snapshot).scanned_anywhere(served);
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
        let mut pages = self.store.reports.cluster.api.pages(collection.path());
        while let Some(page) = pages.next().await? {
            for mut object in page {
                json_patch::merge(&mut object, &identity);
                let outcome = self.visit(served, object).await;
                self.note(outcome);
            }
        }
        Ok(())
    }

    async fn visit(&mut self, served: &Served, listed: Value) -> Result<(), ApiError> {
        let (object, snapshot) = (Reference::to(&listed), self.policies());
        if object.uid.is_empty() {
            return Ok(());
        }
        let known = self.unmet.remove(&digest(&object.uid));
        let rules = self
            .store
            .standard(&snapshot)
            .rules(served, &object.namespace, &object.name);
        let results = self.store.judge(served, &rules, listed).await?;
        let entries: Vec<Entry> = rules.merge(&[], &[], &results);
        match known {
            Some(digest) if digest == entry::scan_digest(&entries) => Ok(()),
            // Past the index's limit, the sweep looks at every report that exists.
            None if entries.is_empty() => Ok(()),
            None => match self.store.save(&object, &Value::Null, &entries).await {
                Err(error) if error.code() == Some(409) => {
                    self.store.refresh(served, &object, Cause::Scan).await
                }
                outcome => outcome.map(|()| self.store.announce(&object, results, &[])),
            },
            // The page may be older than the report.
            Some(_) => self.store.refresh(served, &object, Cause::Scan).await,
        }
    }
}

#[derive(Clone, Copy)]
enum Pass {
    Index,
    Sweep,
}

/// Whoever can edit a report can edit its scope, but not move it out of the report's own place.
fn subject(report: &Value) -> Reference {
    let field = |pointer| text(report, pointer).to_owned();
    Reference {
        api_version: field("/scope/apiVersion"),
        kind: field("/scope/kind"),
        name: field("/scope/name"),
        namespace: field("/metadata/namespace"),
        uid: field("/metadata/name"),
    }
}

//! Brings one object's report up to date.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};

use super::entry::{self, Process, ReportEntry};
use super::rules::{self, ObjectRules, ReportScope};
use super::{ReportApi, Reports};
use crate::admission::policies::Snapshot;
use crate::admission::report::admission_record::AdmissionRecord;
use crate::admission::report::events::is_violation;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::ListableResource;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::controllers::runtime::ReconcileError;
use crate::engine::RuleResult;
use crate::k8s::attributes::Operation;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;

/// Against other replicas, and against policies that change meanwhile.
const ATTEMPTS: usize = 4;
/// Then the report is left to the next scan.
const MAX_FAILURES: u32 = 3;

/// Why a report is looked at.
#[derive(Clone, Copy)]
pub(super) enum RefreshCause<'a> {
    Writes(&'a [Arc<AdmissionRecord>]),
    Scan,
}

impl Reports {
    pub(super) fn scope<'s>(&'s self, snapshot: &'s Snapshot) -> ReportScope<'s> {
        ReportScope {
            set: &snapshot.set,
            exclusions: &self.exclusions,
            scans: self.settings.scans,
        }
    }

    /// Whether a refresh that failed is tried again. One that is not is counted as dropped.
    pub(super) fn retries(&self, failures: u32, error: &ReconcileError) -> bool {
        let is_transient = matches!(error, ReconcileError::Api(error) if error.is_transient());
        let retries = is_transient && failures < MAX_FAILURES;
        if !retries {
            self.metrics.unreported("report", "error");
        }
        retries
    }

    /// Works from the live object. If that is not `known`, the report of `known` goes.
    pub(super) async fn refresh(
        &self,
        served: &ListableResource,
        known: &ObjectReference,
        cause: RefreshCause<'_>,
    ) -> Result<(), ApiError> {
        let _turn = self.state.turn.lock().await;
        let mut outcome = Ok(());
        for attempt in 0..ATTEMPTS {
            let Some(snapshot) = self.policies.current() else {
                break;
            };
            let rules = self
                .scope(&snapshot)
                .rules(served, &known.namespace, &known.name);
            outcome = self
                .attempt(served, known, &rules, cause, attempt == 0)
                .await;
            let is_current = self
                .policies
                .current()
                .is_some_and(|now| Arc::ptr_eq(&now, &snapshot));
            match &outcome {
                Err(error) if error.code() == Some(409) => {}
                Ok(()) if !is_current => {}
                _ => break,
            }
        }
        outcome
    }

    async fn attempt(
        &self,
        served: &ListableResource,
        known: &ObjectReference,
        rules: &ObjectRules<'_>,
        cause: RefreshCause<'_>,
        is_first: bool,
    ) -> Result<(), ApiError> {
        let version = rules
            .scanned
            .first()
            .map(|(target, _)| target.version.as_str());
        let live = self.read(served, version, known).await?.unwrap_or_default();
        let object = ObjectReference::to(&live);
        if !known.uid.is_empty() && known.uid != object.uid {
            let orphan = self.find(known).await?;
            if entry::is_ours(&orphan) {
                self.delete(&orphan).await?;
            }
        }
        if object.uid.is_empty() {
            return Ok(());
        }
        let writes: Vec<&AdmissionRecord> = match cause {
            RefreshCause::Writes(writes) => (writes.iter().map(Arc::as_ref))
                .filter(|write| {
                    write.target.operation != Operation::Delete && write.is_stored_as(&live)
                })
                .collect(),
            RefreshCause::Scan => Vec::new(),
        };
        // A new object has no report, which saves a read. If it has after all, the create conflicts.
        let is_new = is_first
            && writes
                .first()
                .is_some_and(|w| w.target.operation == Operation::Create);
        let stored = if is_new {
            Value::Null
        } else {
            self.find(&object).await?
        };
        if !stored.is_null() && !entry::is_ours(&stored) {
            return Ok(());
        }
        let scanned = self.judge(served, rules, live).await?;
        let before = entry::entries(&stored);
        self.save(&object, &stored, &rules.merge(&before, &writes, &scanned))
            .await?;
        if matches!(cause, RefreshCause::Scan) {
            self.announce(&object, scanned, &before);
        }
        Ok(())
    }

    /// Gives Events for the violations that a scan is the first to find.
    pub(super) fn announce(
        &self,
        object: &ObjectReference,
        mut results: Vec<RuleResult>,
        before: &[ReportEntry],
    ) {
        results.retain(|result| {
            is_violation(result) && !before.contains(&ReportEntry::new(result, Process::Scan))
        });
        if !results.is_empty() {
            self.events.found(&self.metrics, object, results);
        }
    }

    /// Runs the scanned rules on `object`, reading it again for rules on other versions.
    pub(super) async fn judge(
        &self,
        served: &ListableResource,
        rules: &ObjectRules<'_>,
        object: Value,
    ) -> Result<Vec<RuleResult>, ApiError> {
        let reference = ObjectReference::to(&object);
        let own_version = reference.api_version.rsplit('/').next();
        let (mut object, mut results) = (Some(object), Vec::new());
        for (target, selection) in &rules.scanned {
            let version = Some(target.version.as_str());
            let converted = match object.take_if(|_| version == own_version) {
                None => self.read(served, version, &reference).await?,
                same => same,
            };
            results.extend(converted.into_iter().flat_map(|object| {
                // Requests that share this worker thread must not wait behind a scan.
                tokio::task::block_in_place(|| {
                    let lookups = LookupScope::new(&self.cluster.lookups, Authorization::Confirmed);
                    rules::judge(target, selection, object, &lookups)
                })
            }));
        }
        Ok(results)
    }

    async fn read(
        &self,
        served: &ListableResource,
        version: Option<&str>,
        object: &ObjectReference,
    ) -> Result<Option<Value>, ApiError> {
        let preferred = served.collection().within(&object.namespace);
        let collection = Collection {
            version: version.unwrap_or(preferred.version),
            ..preferred
        };
        self.cluster.api.find(&collection.item(&object.name)).await
    }

    /// The object's report, or null.
    pub(super) async fn find(&self, object: &ObjectReference) -> Result<Value, ApiError> {
        let address = self.api().collection(&object.namespace).item(&object.uid);
        Ok(self.cluster.api.find(&address).await?.unwrap_or_default())
    }

    /// Writes only a difference, and conflicts unless `stored` is what the server has.
    pub(super) async fn save(
        &self,
        object: &ObjectReference,
        stored: &Value,
        wanted: &[ReportEntry],
    ) -> Result<(), ApiError> {
        if wanted.is_empty() {
            return self.delete(stored).await;
        }
        if entry::entries(stored) == wanted {
            return Ok(());
        }
        let api = match stored {
            Value::Null => self.api(),
            stored => ReportApi::of(stored),
        };
        let report = entry::report(api, object, wanted, stored, &self.settings.manager);
        let collection = api.collection(&object.namespace);
        let (method, address) = match stored {
            Value::Null => (Method::POST, collection.path()),
            _ => (Method::PUT, collection.item(&object.uid)),
        };
        match self
            .cluster
            .api
            .send::<serde::de::IgnoredAny>(method, &address, Some(&report))
            .await
        {
            Err(error) if error.is_namespace_gone() => Ok(()),
            // The garbage collector has taken it, with its object.
            Err(error) if error.code() == Some(404) && !stored.is_null() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub(super) async fn delete(&self, report: &Value) -> Result<(), ApiError> {
        if report.is_null() {
            return Ok(());
        }
        let address = ReportApi::of(report)
            .collection(text(report, "/metadata/namespace"))
            .item(text(report, "/metadata/name"));
        let options = json!({"preconditions": {"resourceVersion": text(report, "/metadata/resourceVersion")}});
        self.cluster.api.delete(&address, Some(&options)).await
    }
}

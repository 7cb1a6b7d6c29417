//! Which rules have a say in one object's report, and which of their results still stand.
//!
//! A rule that scans can run is always judged from the stored object, also after a write. So
//! admission and scans never overwrite each other, in whichever order they come.

use serde_json::Value;

use super::entry::{Process, ReportEntry};
use crate::admission::report::admission_record::AdmissionRecord;
use crate::admission::report::redact::publishable;
use crate::cluster::catalog::ListableResource;
use crate::engine::Exclusions;
use crate::engine::{self, Lookups, Phase, Request, RequestParts, RuleResult, Status};
use crate::k8s::attributes::{Gvk, Operation, Target};
use crate::policy::{PolicySet, Selected, Selection};

/// What decides the content of every report.
#[derive(Clone, Copy)]
pub(super) struct ReportScope<'a> {
    pub(super) set: &'a PolicySet,
    pub(super) exclusions: &'a Exclusions,
    pub(super) scans: bool,
}

pub(super) struct ObjectRules<'a> {
    set: &'a PolicySet,
    /// Each rule under the first version that it matches.
    pub(super) scanned: Vec<(Target, Selection<'a>)>,
    admission_only: Vec<(Operation, Selected<'a>)>,
}

/// A rule that cannot be run is reported in its policy's status, not on every object.
fn is_scannable(selected: &Selected<'_>) -> bool {
    (selected.rule.phase == Phase::Validate || selected.policy.key().kind.is_cel())
        && selected.rule.body.unrunnable_reason().is_none()
}

impl<'a> ReportScope<'a> {
    /// The rules that scans run on some object of `served`.
    pub(super) fn scanned_anywhere(
        &self,
        served: &ListableResource,
    ) -> Vec<(Target, Selection<'a>)> {
        let namespace = if served.is_namespaced {
            Target::ANY_NAMESPACE
        } else {
            ""
        };
        self.scanned(served, namespace, None)
    }

    fn scanned(
        &self,
        served: &ListableResource,
        namespace: &str,
        name: Option<&str>,
    ) -> Vec<(Target, Selection<'a>)> {
        let mut found: Vec<(Target, Selection<'a>)> = Vec::new();
        for target in self.targets(served, namespace, name).filter(|_| self.scans) {
            let all = self.set.select_for_scan(&target).only(is_scannable);
            let rest = found
                .iter()
                .fold(all, |rest, (_, seen)| rest.without(seen))
                .only(|it| it.rule.body.image_pinning().is_none());
            if !rest.is_empty() {
                found.push((target, rest));
            }
        }
        found
    }

    pub(super) fn rules(
        &self,
        served: &ListableResource,
        namespace: &str,
        name: &str,
    ) -> ObjectRules<'a> {
        let scanned = self.scanned(served, namespace, Some(name));
        let mut admission_only = Vec::new();
        for mut target in self.targets(served, namespace, Some(name)) {
            for operation in [Operation::Create, Operation::Update] {
                target.operation = operation;
                let all = self.set.select_with_paused(&target);
                let rest = scanned
                    .iter()
                    .fold(all, |rest, (_, seen)| rest.without(seen));
                admission_only.extend(rest.rules().iter().map(|selected| (operation, *selected)));
            }
        }
        ObjectRules {
            set: self.set,
            scanned,
            admission_only,
        }
    }

    fn targets(
        &self,
        served: &ListableResource,
        namespace: &str,
        name: Option<&str>,
    ) -> impl Iterator<Item = Target> {
        let target = move |version: &String| {
            let mut target = Target {
                group: served.group.clone(),
                version: version.clone(),
                kind: served.kind.clone(),
                resource: served.resource.clone(),
                subresource: String::new(),
                namespace: namespace.to_owned(),
                operation: Operation::Create,
            };
            if target.is_namespace() {
                name.unwrap_or_default().clone_into(&mut target.namespace);
            }
            target
        };
        let targets = served.versions.iter().map(target);
        targets.filter(move |target| !self.exclusions.covers(target, name))
    }
}

impl ObjectRules<'_> {
    /// Whether the rule behind a stored entry still applies to the object in the same way.
    pub(super) fn still_applies(&self, entry: &ReportEntry) -> bool {
        if entry.is_background() {
            entry.has_background_rule(self.set)
        } else if entry.is_from(Process::Scan) {
            let mut rules = self
                .scanned
                .iter()
                .flat_map(|(_, selection)| selection.rules());
            rules.any(|selected| entry.belongs_to(selected))
        } else {
            (self.admission_only.iter()).any(|(_, selected)| entry.belongs_to(selected))
        }
    }

    /// What a report should hold, given what it holds, the writes since, and a fresh scan.
    pub(super) fn merge(
        &self,
        stored: &[ReportEntry],
        writes: &[&AdmissionRecord],
        scanned: &[RuleResult],
    ) -> Vec<ReportEntry> {
        let stands = |entry: &&ReportEntry| {
            (entry.is_from(Process::Admission) || entry.is_background())
                && self.still_applies(entry)
        };
        let mut entries: Vec<ReportEntry> = stored.iter().filter(stands).cloned().collect();
        for write in writes {
            self.admit(write, &mut entries);
        }
        entries.extend(
            scanned
                .iter()
                .map(|result| ReportEntry::new(result, Process::Scan)),
        );
        settle(&mut entries);
        entries
    }

    fn admit(&self, write: &AdmissionRecord, entries: &mut Vec<ReportEntry>) {
        // A mutation stays on record when later writes find nothing left to change.
        let is_news = |result: &&RuleResult| {
            result.phase == Phase::Validate
                || result.status != Status::Skip
                || !result.exceptions.is_empty()
                || result.policy.key().kind.is_cel()
        };
        let results = (write.results.iter().filter(is_news)).filter(|it| !it.is_pinning());
        let fresh: Vec<ReportEntry> = results
            .map(|result| ReportEntry::new(result, Process::Admission))
            .collect();
        for (operation, selected) in &self.admission_only {
            let result = fresh.iter().find(|entry| entry.belongs_to(selected));
            let was_tried = write.was_validated
                && selected.rule.phase == Phase::Validate
                && *operation == write.target.operation;
            if was_tried || result.is_some() {
                entries.retain(|entry| !entry.belongs_to(selected));
                entries.extend(result.cloned());
            }
        }
    }
}

/// Sorts a report's entries. A MutatingPolicy that a scan or admission has reported on keeps that
/// one result.
pub(super) fn settle(entries: &mut Vec<ReportEntry>) {
    let (mut background, others): (Vec<_>, Vec<_>) =
        entries.drain(..).partition(ReportEntry::is_background);
    background.retain(|entry| !others.iter().any(|other| other.has_rule_of(entry)));
    entries.extend(background.into_iter().chain(others));
    entries.sort();
}

/// Judges a stored object as if nobody in particular were creating it. The results are fit to publish.
pub(crate) fn judge(
    target: &Target,
    selection: &Selection<'_>,
    object: Value,
    lookups: &dyn Lookups,
) -> Vec<RuleResult> {
    let mut request = Request::new(RequestParts {
        uid: String::new(),
        target: target.clone(),
        name: crate::k8s::pointer::text(&object, "/metadata/name").to_owned(),
        object_kind: Gvk {
            group: target.group.clone(),
            version: target.version.clone(),
            kind: target.kind.clone(),
        },
        user: None,
        object,
        old_object: Value::Null,
        options: Value::Null,
        dry_run: false,
    });
    let results = engine::validate(selection, &request, lookups);
    let mut results: Vec<RuleResult> = results
        .iter()
        .map(|result| publishable(result, target))
        .collect();
    // A MutatingPolicy holds if it would change nothing. Each is tried on the object as stored.
    for selected in selection.clone().of_phase(Phase::Mutate).rules() {
        let alone = selection
            .clone()
            .only(|other| std::ptr::eq(other.rule, selected.rule));
        let stored = request.object().clone();
        for result in engine::mutate(&alone, &mut request, lookups) {
            let mut result = publishable(&result, target);
            if *request.object() != stored {
                result.status = Status::Fail;
                result.message = "mutation is not applied".into();
            }
            results.push(result);
        }
        request.set_object(stored);
    }
    results
}

//! Which rules have a say in one object's report, and which of their results still stand.
//!
//! A rule that scans can run is always judged from the stored object, also after a write. So
//! admission and scans never overwrite each other, in whichever order they come.

use std::collections::HashMap;

use serde_json::Value;

use super::entry::{Process, ReportEntry};
use crate::admission::backstop::verified::RuleSet;
use crate::admission::report::admission_record::AdmissionRecord;
use crate::admission::report::redact::publishable;
use crate::cluster::catalog::ListableResource;
use crate::engine::{self, Exclusions, Lookups, Phase, Request, RequestParts, RuleResult, Status};
use crate::k8s::attributes::{Operation, Target};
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
        let seen = RuleSet::from_iter(scanned.iter().flat_map(|(_, it)| it.rules()).copied());
        let mut admission_only = Vec::new();
        for mut target in self.targets(served, namespace, Some(name)) {
            for operation in [Operation::Create, Operation::Update] {
                target.operation = operation;
                let rest = (self.set.select_with_paused(&target)).only(|it| !seen.has(it.rule));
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
            let target = Target {
                group: served.group.clone(),
                version: version.clone(),
                kind: served.kind.clone(),
                resource: served.resource.clone(),
                subresource: String::new(),
                namespace: namespace.to_owned(),
                operation: Operation::Create,
            };
            target.at(namespace, name.unwrap_or_default())
        };
        let targets = served.versions.iter().map(target);
        targets.filter(move |target| !self.exclusions.covers(target, name))
    }
}

impl ObjectRules<'_> {
    /// Keeps the stored entries whose rule still applies to the object in the same way.
    pub(super) fn retain_applying(&self, entries: &mut Vec<ReportEntry>) {
        if entries.is_empty() {
            return;
        }
        let scanned = by_policy(self.scanned.iter().flat_map(|(_, it)| it.rules()));
        let admitted = by_policy(self.admission_only.iter().map(|(_, it)| it));
        entries.retain(|entry| {
            let rules = match entry.is_from(Process::Scan) {
                _ if entry.is_background() => return entry.has_background_rule(self.set),
                true => &scanned,
                false => &admitted,
            };
            let mut own = rules.get(entry.policy_name()).into_iter().flatten();
            own.any(|selected| entry.belongs_to(selected))
        });
    }

    /// What a report should hold, given what it holds, the writes since, and a fresh scan.
    pub(super) fn merge(
        &self,
        stored: &[ReportEntry],
        writes: &[&AdmissionRecord],
        scanned: &[RuleResult],
    ) -> Vec<ReportEntry> {
        let stands = |it: &&ReportEntry| it.is_from(Process::Admission) || it.is_background();
        let mut entries: Vec<ReportEntry> = stored.iter().filter(stands).cloned().collect();
        self.retain_applying(&mut entries);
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

/// By the policy's name, since hundreds of entries may each be looked for among hundreds of rules.
fn by_policy<'r, 's: 'r>(
    rules: impl Iterator<Item = &'r Selected<'s>>,
) -> HashMap<&'s str, Vec<Selected<'s>>> {
    let mut all: HashMap<_, Vec<_>> = HashMap::new();
    for selected in rules {
        let name = selected.policy.key().name.as_str();
        all.entry(name).or_default().push(*selected);
    }
    all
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
    let mut request = Request::new(RequestParts::of(target.clone(), object));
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

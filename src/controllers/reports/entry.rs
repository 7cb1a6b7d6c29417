//! One result in a report, and the report around it.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ReportApi;
use crate::admission::report::backlog::BackgroundResult;
use crate::engine::{RuleResult, Status};
use crate::k8s::collection::{Collection, escape};
use crate::k8s::pointer::items;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::digest;
use crate::policy::{PolicyKind, PolicySet, Selected};

/// The label, with the value `true`, of every report that we may change.
const OWN_LABEL: &str = "kubegate.io/report";
pub(crate) const SEVERITIES: [&str; 5] = ["critical", "high", "medium", "low", "info"];
pub(crate) const VERDICTS: [&str; 5] = ["pass", "fail", "warn", "error", "skip"];
const PROCESS: &str = "process";
const POLICY_KIND: &str = "policyKind";
/// Marks the result of a generate or mutate-existing rule, whose `process` is that of another.
const PHASE: (&str, &str) = ("rulePhase", "background");
const TARGET: &str = "patched-target";

/// How a result came about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Process {
    /// From the stored object, which can be judged again.
    Scan,
    /// From a request, which cannot.
    Admission,
}

impl Process {
    fn as_str(self) -> &'static str {
        match self {
            Self::Scan => "background scan",
            Self::Admission => "admission review",
        }
    }
}

/// Sorts by policy and rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ReportEntry {
    policy: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    rule: String,
    result: String,
    message: String,
    scored: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    category: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    severity: Option<String>,
    properties: BTreeMap<String, String>,
}

impl ReportEntry {
    /// `result` must be fit to publish.
    pub(super) fn new(result: &RuleResult, process: Process) -> Self {
        let key = result.policy.key();
        let annotation = |name: &str| {
            let annotations = result.policy.annotations();
            annotations
                .get(&format!("policies.kyverno.io/{name}"))
                .cloned()
        };
        let scored = annotation("scored").is_none_or(|scored| scored != "false");
        let mut properties = result.properties.clone();
        properties.insert(PROCESS.to_owned(), process.as_str().to_owned());
        properties.insert(POLICY_KIND.to_owned(), key.kind.kind().to_owned());
        Self {
            policy: key.to_string(),
            rule: result.rule.to_string(),
            result: match result.status {
                Status::Fail if !scored => "warn",
                status => status.as_str(),
            }
            .to_owned(),
            message: result.message.to_string(),
            scored,
            category: annotation("category"),
            // The definition would refuse the whole report for any other.
            severity: annotation("severity")
                .map(|severity| severity.to_lowercase())
                .filter(|severity| SEVERITIES.contains(&severity.as_str())),
            properties,
        }
    }

    pub(super) fn of_background(found: &BackgroundResult) -> Self {
        let process = match found.is_on_target {
            true => Process::Scan,
            false => Process::Admission,
        };
        let mut entry = Self::new(&found.result, process);
        entry
            .properties
            .insert(PHASE.0.to_owned(), PHASE.1.to_owned());
        entry
    }

    pub(super) fn is_from(&self, process: Process) -> bool {
        self.property(PROCESS) == process.as_str() && !self.is_background()
    }

    pub(super) fn is_background(&self) -> bool {
        self.property(PHASE.0) == PHASE.1
    }

    pub(super) fn is(&self, verdict: &str) -> bool {
        self.result == verdict
    }

    pub(super) fn has_background_rule(&self, set: &PolicySet) -> bool {
        set.background_rules().any(|rule| self.belongs_to(&rule))
    }

    /// Whether both are results of one rule, or of one CEL policy.
    pub(super) fn has_rule_of(&self, other: &Self) -> bool {
        let kind = self.property(POLICY_KIND);
        let is_cel = PolicyKind::ALL
            .iter()
            .any(|it| it.is_cel() && it.kind() == kind);
        (&self.policy, kind) == (&other.policy, other.property(POLICY_KIND))
            && (is_cel || self.rule == other.rule)
    }

    /// A result for one target also ends what was said of the rule as a whole.
    pub(super) fn supersedes(&self, old: &Self) -> bool {
        old.is_background()
            && self.has_rule_of(old)
            && ["", self.property(TARGET)].contains(&old.property(TARGET))
    }

    /// Without its namespace.
    pub(super) fn policy_name(&self) -> &str {
        (self.policy.split_once('/')).map_or(&self.policy, |(_, name)| name)
    }

    pub(super) fn belongs_to(&self, selected: &Selected<'_>) -> bool {
        let key = selected.policy.key();
        let (namespace, name) = match self.policy.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (None, self.policy.as_str()),
        };
        name == key.name
            && namespace == key.namespace.as_deref()
            && self.property(POLICY_KIND) == key.kind.kind()
            // A CEL policy has one result for an object, whose rule may be `exception`.
            && (key.kind.is_cel() || *self.rule == *selected.rule.name)
    }

    fn property(&self, name: &str) -> &str {
        self.properties.get(name).map_or("", String::as_str)
    }
}

/// Stands for the entries that a scan would write again.
pub(super) fn scan_digest(entries: &[ReportEntry]) -> u64 {
    let scanned = entries.iter().filter(|entry| entry.is_from(Process::Scan));
    scanned.map(digest).fold(0, u64::wrapping_add)
}

/// The path that lists those of `reports` that are ours.
pub(super) fn own_reports(reports: Collection<'_>) -> String {
    format!(
        "{}?labelSelector={}%3Dtrue",
        reports.path(),
        escape(OWN_LABEL)
    )
}

pub(super) fn is_ours(report: &Value) -> bool {
    let labels = report.pointer("/metadata/labels");
    labels
        .and_then(|labels| labels.get(OWN_LABEL))
        .is_some_and(|own| own == "true")
}

/// One for each of the report's results, in order. What cannot be read belongs to no rule.
pub(super) fn entries(report: &Value) -> Vec<ReportEntry> {
    let read = |result| ReportEntry::deserialize(result).unwrap_or_default();
    items(report, "/results").iter().map(read).collect()
}

/// An entry that `previous` also has keeps its time there.
pub(super) fn report(
    api: ReportApi,
    object: &ObjectReference,
    wanted: &[ReportEntry],
    previous: &Value,
    manager: &str,
) -> Value {
    let known = entries(previous);
    let results = known.iter().zip(items(previous, "/results"));
    let same: HashMap<&ReportEntry, &Value> = results.rev().collect();
    let now = json!({"seconds": jiff::Timestamp::now().as_second(), "nanos": 0});
    let render = |entry: &ReportEntry| {
        let time = same.get(entry).and_then(|it| it.get("timestamp"));
        let mut result = json!(entry);
        let rest = json!({"source": "kubegate", "timestamp": time.unwrap_or(&now)});
        json_patch::merge(&mut result, &rest);
        result
    };
    let count = |verdict| {
        wanted
            .iter()
            .filter(|entry| entry.result == verdict)
            .count()
    };
    let mut metadata = previous.get("metadata").cloned().unwrap_or_default();
    let own = json!({
        "name": object.uid,
        "labels": {"app.kubernetes.io/managed-by": manager, OWN_LABEL: "true"},
        "ownerReferences": [ObjectReference { namespace: String::new(), ..object.clone() }],
        "managedFields": null,
    });
    json_patch::merge(&mut metadata, &own);
    json!({
        "apiVersion": api.api_version(),
        "kind": api.kind(&object.namespace),
        "metadata": metadata,
        "scope": object,
        "results": Value::from_iter(wanted.iter().map(render)),
        "summary": Value::from_iter(VERDICTS.map(|verdict| (verdict, count(verdict)))),
    })
}

//! An entry of a test's `results`, and its comparison with what happened.

use std::{iter::successors, path::Path, str::FromStr};

use serde_json::Value;

use super::fields::{Fields, suggestion};
use super::judge::OfflineVerdict;
use super::values::{names_policy, names_rule};
use super::{FileResource, OfflineJudge, ReportRow, RuleOutcome, diff};
use crate::engine::{Phase, RuleResult};
use crate::expr::glob::Glob;
use crate::k8s::attributes::Operation;
use crate::k8s::credential::WITHHELD;
use crate::k8s::documents::InputError;
use crate::k8s::{documents, number};
use crate::policy::Key;

/// The `is...` flags are accepted and ignored: the policy's kind says the same.
pub(super) const FIELDS: [&str; 22] = [
    "policy",
    "rule",
    "result",
    "status",
    "kind",
    "namespace",
    "resource",
    "resources",
    "resourceSpecs",
    "operation",
    "patchedResources",
    "patchedResource",
    "generatedResource",
    "cloneSourceResource",
    "failOnMissingResources",
    "isValidatingAdmissionPolicy",
    "isMutatingAdmissionPolicy",
    "isValidatingPolicy",
    "isMutatingPolicy",
    "isGeneratingPolicy",
    "isDeletingPolicy",
    "isImageValidatingPolicy",
];
const SPEC_FIELDS: [&str; 6] = [
    "group",
    "version",
    "kind",
    "namespace",
    "subresource",
    "name",
];

pub(super) struct Expectation {
    policy: String,
    /// Empty for every rule of the policy.
    rule: String,
    outcome: RuleOutcome,
    specs: Vec<ResourceSpec>,
    pub(super) operation: Option<Operation>,
    /// The file's name, and the objects in it.
    patched: Option<(String, Vec<FileResource>)>,
}

/// Describes resources. An empty field fits any.
#[derive(Default)]
struct ResourceSpec {
    group: String,
    version: String,
    kind: String,
    namespace: String,
    name: String,
}

impl Expectation {
    pub(super) fn read(
        fields: &Fields<'_>,
        folder: &Path,
        notes: &mut Vec<String>,
    ) -> Result<Self, InputError> {
        // Each second name is the field's older spelling.
        let either = |name, older| match (fields.get(name), fields.get(older)) {
            (None, Some(_)) => older,
            _ => name,
        };
        let outcome = fields.required_text(either("result", "status"))?;
        let outcome = RuleOutcome::ALL
            .into_iter()
            .find(|it| it.as_str() == outcome);
        let operation = match fields.text("operation")?.as_str() {
            "" => None,
            written => Some(Operation::parse(written).ok_or_else(|| {
                fields.error("operation", "must be CREATE, UPDATE, DELETE or CONNECT")
            })?),
        };
        let patched = match fields.text(either("patchedResources", "patchedResource"))? {
            file if file.is_empty() => None,
            file => {
                let objects =
                    FileResource::all(documents::read(&[folder.join(&file)])?, "default", notes)?;
                Some((file, objects))
            }
        };
        Ok(Self {
            policy: fields.required_text("policy")?,
            rule: fields.text("rule")?,
            outcome: outcome
                .ok_or_else(|| fields.error("result", "must be pass, fail, warn, error or skip"))?,
            specs: ResourceSpec::read_all(fields)?,
            operation,
            patched,
        })
    }

    /// A row for each resource that this names, given each resource's verdict.
    pub(super) fn compare(
        &self,
        judge: &OfflineJudge,
        verdicts: &[(&FileResource, OfflineVerdict)],
    ) -> Vec<ReportRow> {
        let row = |resource: String| ReportRow {
            policy: self.policy.clone(),
            rule: self.rule.clone(),
            resource,
            expected: Some(self.outcome),
            ..ReportRow::default()
        };
        let unknown = self.unknown_name(judge);
        let mut rows = Vec::new();
        for spec in &self.specs {
            let mut found = Vec::from_iter(verdicts.iter().filter(|it| spec.fits(it.0)));
            // Of several resources that fit, those that the rule applies to are meant.
            let is_judged = |it: &&(_, OfflineVerdict)| self.results(&it.1).next().is_some();
            if found.iter().any(is_judged) {
                found.retain(is_judged);
            }
            if found.is_empty() {
                let names = verdicts.iter().map(|(resource, _)| resource.name());
                let hint = suggestion(&spec.name, names.filter(|name| *name != spec.name));
                let cause = format!("the test has no such resource{hint}");
                rows.push(row(spec.describe()).failing(cause));
            }
            for (resource, verdict) in found {
                let row = row(resource.to_string());
                rows.push(match &unknown {
                    Some(cause) => row.failing(cause.clone()),
                    None => self.compare_one(judge, row, resource, verdict),
                });
            }
        }
        rows
    }

    /// A misspelt name has no results, which would satisfy an expected skip.
    fn unknown_name(&self, judge: &OfflineJudge) -> Option<String> {
        let all = judge.policies.iter().map(|loaded| &loaded.policy);
        let named = Vec::from_iter(
            all.clone()
                .filter(|it| names_policy(&self.policy, it.key())),
        );
        if named.is_empty() {
            let hint = suggestion(&self.policy, all.map(|it| it.key().name.as_str()));
            return Some(format!("the test has no such policy{hint}"));
        }
        let rules = named.iter().flat_map(|it| it.rules()).map(|it| &*it.name);
        let is_known = named.iter().any(|policy| self.takes_any_rule(policy.key()))
            || rules.clone().any(|rule| names_rule(&self.rule, rule));
        (!is_known).then(|| {
            format!(
                "the policy has no such rule{}",
                suggestion(&self.rule, rules)
            )
        })
    }

    /// A CEL policy has no named rules, and Kyverno ignores the name that a test gives.
    fn takes_any_rule(&self, policy: &Key) -> bool {
        self.rule.is_empty() || policy.kind.is_cel()
    }

    /// The results that this expectation is about.
    fn results<'v>(&self, verdict: &'v OfflineVerdict) -> impl Iterator<Item = &'v RuleResult> {
        verdict.results.iter().filter(|result| {
            let policy = result.policy.key();
            names_policy(&self.policy, policy)
                && (self.takes_any_rule(policy) || names_rule(&self.rule, &result.rule))
        })
    }

    fn compare_one(
        &self,
        judge: &OfflineJudge,
        mut row: ReportRow,
        resource: &FileResource,
        verdict: &OfflineVerdict,
    ) -> ReportRow {
        let results = || self.results(verdict);
        let unexpected = results().find(|result| RuleOutcome::of(result, resource) != self.outcome);
        let result = unexpected.or_else(|| results().next());
        let mut outcome = result.map_or(RuleOutcome::Skip, |result| {
            RuleOutcome::of(result, resource)
        });
        row.message = match result {
            Some(result) => judge.redacted_message(resource, verdict, result),
            None => "the rule does not apply to this resource".to_owned(),
        };
        if let Some(result) = result.filter(|result| result.phase == Phase::Mutate)
            && matches!(outcome, RuleOutcome::Pass | RuleOutcome::Skip)
            && let Some(mutated) = verdict.mutated_by.get(result.policy.key())
            && let Some((file, objects)) = &self.patched
        {
            let actual = without_empty(mutated);
            match counterpart(objects, resource, &actual) {
                Some(expected) if without_empty(&expected.object) == actual => {}
                // A test may expect `fail` here, to show that the mutation does not give this object.
                Some(expected) => {
                    outcome = RuleOutcome::Fail;
                    let origin = &expected.origin;
                    row.message = format!("the mutated resource differs from the one at {origin}");
                    row.diff = match verdict.is_tainted() {
                        true => WITHHELD.to_owned(),
                        false => diff(
                            ["expected", "actual"],
                            &without_empty(&expected.object),
                            &actual,
                        ),
                    };
                }
                None if outcome == RuleOutcome::Skip => {}
                None => return row.failing(format!("{file} does not hold this resource")),
            }
        }
        ReportRow {
            outcome: Some(outcome),
            failed: outcome != self.outcome,
            ..row
        }
    }
}

/// The object to compare with. A mutation may change the name, so equality comes before identity.
fn counterpart<'o>(
    objects: &'o [FileResource],
    resource: &FileResource,
    actual: &Value,
) -> Option<&'o FileResource> {
    let find = |fits: &dyn Fn(&FileResource) -> bool| objects.iter().find(|object| fits(object));
    find(&|object| without_empty(&object.object) == *actual)
        .or_else(|| find(&|object| object.is_same_object(resource)))
        .or_else(|| {
            find(&|object| (object.kind(), object.name()) == (resource.kind(), resource.name()))
        })
        .or_else(|| find(&|_| objects.len() == 1))
}

/// Kyverno's comparison overlooks nulls and empty maps and lists.
fn without_empty(value: &Value) -> Value {
    let is_filled = |value: &Value| match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    match value {
        Value::Array(items) => items.iter().map(without_empty).filter(is_filled).collect(),
        Value::Object(entries) => entries
            .iter()
            .map(|(key, item)| (key, without_empty(item)))
            .filter(|(_, item)| is_filled(item))
            .collect(),
        Value::Number(written) if written.is_f64() => {
            written.as_f64().and_then(number::from_f64).into()
        }
        scalar => scalar.clone(),
    }
}

impl ResourceSpec {
    /// If no resource is named, one spec stands for every resource of the result's kind.
    fn read_all(result: &Fields<'_>) -> Result<Vec<Self>, InputError> {
        let (kind, namespace) = (result.text("kind")?, result.text("namespace")?);
        let named = |written: &str| {
            let (namespace, name) = written.split_once('/').unwrap_or((&namespace, written));
            Self {
                kind: kind.clone(),
                namespace: namespace.to_owned(),
                name: name.to_owned(),
                ..Self::default()
            }
        };
        let mut names = result.texts("resources")?;
        names.extend(Some(result.text("resource")?).filter(|name| !name.is_empty()));
        let mut specs: Vec<Self> = names.iter().map(|name| named(name)).collect();
        for spec in result.children("resourceSpecs", &SPEC_FIELDS)? {
            specs.push(Self {
                group: spec.text("group")?,
                version: spec.text("version")?,
                kind: spec.text("kind")?,
                namespace: spec.text("namespace")?,
                name: spec.text("name")?,
            });
        }
        if specs.is_empty() {
            specs.push(named(""));
        }
        Ok(specs)
    }

    fn fits(&self, resource: &FileResource) -> bool {
        if resource.is_payload() {
            let file = self.name.rsplit('/').next().unwrap_or_default();
            return file == resource.name() || file.is_empty() && self.kind.is_empty();
        }
        let (group, version) = resource.group_version();
        // Kyverno's CLI puts even a cluster-wide object in `default`.
        let namespace = match resource.namespace() {
            "" => "default",
            own => own,
        };
        let pairs = [
            (&self.group, group),
            (&self.version, version),
            (&self.kind, resource.kind()),
            (&self.namespace, namespace),
            (&self.name, resource.name()),
        ];
        pairs
            .iter()
            .all(|(wanted, found)| wanted.is_empty() || wanted == found)
    }

    fn describe(&self) -> String {
        let parts = [&*self.kind, &self.namespace, &self.name];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("/")
    }
}

/// Picks some of a test's results: `policy=a, rule=b*, resource=c`.
#[derive(Clone, Debug)]
pub(crate) struct TestCaseSelector([Glob; 3]);

impl TestCaseSelector {
    pub(crate) fn keeps(&self, row: &ReportRow) -> bool {
        // A glob may match the whole name, or what follows any `/` in it.
        let fits = |glob: &Glob, name: &str| {
            let mut tails = successors(Some(name), |rest| Some(rest.split_once('/')?.1));
            tails.any(|tail| glob.matches(tail))
        };
        let [policy, rule, resource] = &self.0;
        fits(policy, &row.policy) && fits(rule, &row.rule) && fits(resource, &row.resource)
    }
}

impl FromStr for TestCaseSelector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let [mut policy, mut rule, mut resource] = ["*"; 3];
        let usage = "expected policy=NAME, rule=NAME or resource=NAME, separated by commas";
        for term in text.split(',') {
            let (key, glob) = term.split_once('=').ok_or(usage)?;
            match key.trim() {
                "policy" => policy = glob.trim(),
                "rule" => rule = glob.trim(),
                "resource" => resource = glob.trim(),
                _ => return Err(usage),
            }
        }
        Ok(Self([policy, rule, resource].map(Glob::new)))
    }
}

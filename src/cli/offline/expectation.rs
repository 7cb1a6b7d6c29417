//! An entry of a test's `results`, and its comparison with what happened.

use std::{path::Path, str::FromStr};

use serde_json::Value;

use super::fields::{Fields, suggestion};
use super::judge::Verdict;
use super::values::{names_policy, names_rule};
use super::{Judge, Outcome, Resource, Row, diff};
use crate::engine::{Phase, RuleResult};
use crate::expr::glob::Glob;
use crate::k8s::attributes::Operation;
use crate::k8s::credential::WITHHELD;
use crate::k8s::documents::InputError;
use crate::k8s::{documents, number};

/// The `is...` flags repeat what the policy's own kind says.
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
    outcome: Outcome,
    subjects: Vec<Subject>,
    pub(super) operation: Option<Operation>,
    /// The file's name, and the objects in it.
    patched: Option<(String, Vec<Resource>)>,
}

/// Describes resources. An empty field fits any.
#[derive(Default)]
struct Subject {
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
        let either = |name, older| {
            if fields.get(name).is_none() && fields.get(older).is_some() {
                older
            } else {
                name
            }
        };
        let outcome = fields.required_text(either("result", "status"))?;
        let outcome = Outcome::ALL
            .into_iter()
            .find(|known| known.as_str() == outcome);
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
                    Resource::all(documents::read(&[folder.join(&file)])?, "default", notes)?;
                Some((file, objects))
            }
        };
        Ok(Self {
            policy: fields.required_text("policy")?,
            rule: fields.text("rule")?,
            outcome: outcome
                .ok_or_else(|| fields.error("result", "must be pass, fail, warn, error or skip"))?,
            subjects: Subject::read_all(fields)?,
            operation,
            patched,
        })
    }

    /// A row for each resource that this names, given each resource's verdict.
    pub(super) fn compare(&self, judge: &Judge, verdicts: &[(&Resource, Verdict)]) -> Vec<Row> {
        let row = |resource: String| Row {
            policy: self.policy.clone(),
            rule: self.rule.clone(),
            resource,
            expected: Some(self.outcome),
            ..Row::default()
        };
        let unknown = self.unknown_name(judge);
        let mut rows = Vec::new();
        for subject in &self.subjects {
            let mut found: Vec<_> = verdicts
                .iter()
                .filter(|(resource, _)| subject.fits(resource))
                .collect();
            // Of several resources that fit, those that the rule applies to are meant.
            let is_judged = |(_, verdict): &&(_, Verdict)| {
                verdict.results.iter().any(|result| self.covers(result))
            };
            if found.iter().any(is_judged) {
                found.retain(is_judged);
            }
            if found.is_empty() {
                let names = verdicts
                    .iter()
                    .map(|(resource, _)| resource.name())
                    .filter(|name| *name != subject.name);
                let cause = format!(
                    "the test has no such resource{}",
                    suggestion(&subject.name, names)
                );
                rows.push(row(subject.describe()).failing(cause));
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
    fn unknown_name(&self, judge: &Judge) -> Option<String> {
        let all = || judge.policies.iter().map(|loaded| &loaded.policy);
        let named = || all().filter(|policy| names_policy(&self.policy, policy.key()));
        let rules = || {
            named()
                .flat_map(|policy| policy.rules())
                .map(|rule| &*rule.name)
        };
        if named().next().is_none() {
            let names = all().map(|policy| policy.key().name.as_str());
            Some(format!(
                "the test has no such policy{}",
                suggestion(&self.policy, names)
            ))
        } else if !self.rule.is_empty()
            && !named().any(|policy| policy.key().kind.is_cel())
            && !rules().any(|rule| names_rule(&self.rule, rule))
        {
            Some(format!(
                "the policy has no such rule{}",
                suggestion(&self.rule, rules())
            ))
        } else {
            None
        }
    }

    fn covers(&self, result: &RuleResult) -> bool {
        // A CEL policy has no named rules, and Kyverno ignores the name that a test gives.
        names_policy(&self.policy, result.policy.key())
            && (self.rule.is_empty()
                || result.policy.key().kind.is_cel()
                || names_rule(&self.rule, &result.rule))
    }

    fn compare_one(
        &self,
        judge: &Judge,
        mut row: Row,
        resource: &Resource,
        verdict: &Verdict,
    ) -> Row {
        let results = || verdict.results.iter().filter(|result| self.covers(result));
        let unexpected = results().find(|result| Outcome::of(result, resource) != self.outcome);
        let result = unexpected.or_else(|| results().next());
        let mut outcome = result.map_or(Outcome::Skip, |result| Outcome::of(result, resource));
        row.message = match result {
            Some(result) => judge.printable(resource, verdict, result),
            None => "the rule does not apply to this resource".to_owned(),
        };
        if let Some(result) = result.filter(|result| result.phase == Phase::Mutate)
            && matches!(outcome, Outcome::Pass | Outcome::Skip)
            && let Some(mutated) = verdict.mutated_by.get(result.policy.key())
            && let Some((file, objects)) = &self.patched
        {
            let actual = tidied(mutated);
            match counterpart(objects, resource, &actual) {
                Some(expected) if tidied(&expected.object) == actual => {}
                // Tests expect `fail` to show that a mutation does not give some object.
                Some(expected) => {
                    outcome = Outcome::Fail;
                    row.message = format!(
                        "the mutated resource differs from the one at {}",
                        expected.origin
                    );
                    let is_tainted =
                        (verdict.results.iter()).any(RuleResult::may_have_copied_credential);
                    row.diff = match is_tainted {
                        true => WITHHELD.to_owned(),
                        false => diff(["expected", "actual"], &tidied(&expected.object), &actual),
                    };
                }
                None if outcome == Outcome::Skip => {}
                None => return row.failing(format!("{file} does not hold this resource")),
            }
        }
        Row {
            outcome: Some(outcome),
            failed: outcome != self.outcome,
            ..row
        }
    }
}

/// The object to compare with. A mutation may change the name, so equality comes before identity.
fn counterpart<'o>(
    objects: &'o [Resource],
    resource: &Resource,
    actual: &Value,
) -> Option<&'o Resource> {
    let find = |fits: &dyn Fn(&Resource) -> bool| objects.iter().find(|object| fits(object));
    find(&|object| tidied(&object.object) == *actual)
        .or_else(|| find(&|object| object.is_same_object(resource)))
        .or_else(|| {
            find(&|object| (object.kind(), object.name()) == (resource.kind(), resource.name()))
        })
        .or_else(|| find(&|_| objects.len() == 1))
}

/// Kyverno's comparison overlooks nulls and empty maps and lists.
fn tidied(value: &Value) -> Value {
    let is_filled = |value: &Value| match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    match value {
        Value::Array(items) => items.iter().map(tidied).filter(is_filled).collect(),
        Value::Object(entries) => entries
            .iter()
            .map(|(key, item)| (key, tidied(item)))
            .filter(|(_, item)| is_filled(item))
            .collect(),
        Value::Number(written) if written.is_f64() => {
            written.as_f64().and_then(number::from_f64).into()
        }
        scalar => scalar.clone(),
    }
}

impl Subject {
    /// With no resource named, one subject stands for all of the result's kind.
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
        let mut subjects: Vec<Self> = names.iter().map(|name| named(name)).collect();
        for spec in result.children("resourceSpecs", &SPEC_FIELDS)? {
            subjects.push(Self {
                group: spec.text("group")?,
                version: spec.text("version")?,
                kind: spec.text("kind")?,
                namespace: spec.text("namespace")?,
                name: spec.text("name")?,
            });
        }
        if subjects.is_empty() {
            subjects.push(named(""));
        }
        Ok(subjects)
    }

    fn fits(&self, resource: &Resource) -> bool {
        if resource.is_payload() {
            let file = self.name.rsplit('/').next().unwrap_or_default();
            return file == resource.name() || file.is_empty() && self.kind.is_empty();
        }
        let (group, version) = resource.group_version();
        // Kyverno's CLI puts even a cluster-wide object in `default`.
        let namespace = Some(resource.namespace())
            .filter(|own| !own.is_empty())
            .unwrap_or("default");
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
        let parts = [&self.kind, &self.namespace, &self.name]
            .into_iter()
            .filter(|part| !part.is_empty());
        parts.map(String::as_str).collect::<Vec<_>>().join("/")
    }
}

/// Picks some of a test's results: `policy=a, rule=b*, resource=c`.
#[derive(Clone, Debug)]
pub(crate) struct Selector([Glob; 3]);

impl Selector {
    pub(crate) fn keeps(&self, row: &Row) -> bool {
        let fits = |glob: &Glob, name: &str| {
            glob.matches(name)
                || name
                    .match_indices('/')
                    .any(|(at, _)| glob.matches(name.split_at(at + 1).1))
        };
        self.0
            .iter()
            .zip([&row.policy, &row.rule, &row.resource])
            .all(|(glob, name)| fits(glob, name))
    }
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let [mut policy, mut rule, mut resource] = ["*"; 3];
        for term in text.split(',') {
            match term
                .split_once('=')
                .map(|(key, glob)| (key.trim(), glob.trim()))
            {
                Some(("policy", glob)) => policy = glob,
                Some(("rule", glob)) => rule = glob,
                Some(("resource", glob)) => resource = glob,
                _ => {
                    return Err(
                        "expected policy=NAME, rule=NAME or resource=NAME, separated by commas",
                    );
                }
            }
        }
        Ok(Self([policy, rule, resource].map(Glob::new)))
    }
}

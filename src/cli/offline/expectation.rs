//! An entry of a test's `results`, and its comparison with what happened.

use std::iter::successors;
use std::path::Path;
use std::str::FromStr;

use super::comparison::{ExpectedObjects, Mismatch};
use super::fields::{Fields, suggestion};
use super::judge::OfflineVerdict;
use super::values::names_policy;
use super::{FileResource, OfflineJudge, ReportRow, RuleOutcome};
use crate::engine::{Effect, Phase, RuleResult, Status};
use crate::expr::glob::Glob;
use crate::k8s::attributes::Operation;
use crate::k8s::documents::InputError;
use crate::k8s::reference::ObjectReference;
use crate::policy::{Key, names_rule};

/// The `is...` flags are accepted and ignored: the policy's kind says the same.
pub(super) const FIELDS: [&str; 23] = [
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
    "generatedResources",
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
    patched: Option<ExpectedObjects>,
    generated: Option<ExpectedObjects>,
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
        let patched = vec![fields.text(either("patchedResources", "patchedResource"))?];
        let mut generated = fields.texts("generatedResources")?;
        generated.push(fields.text("generatedResource")?);
        // Tests name a file even for a skip, where it need not exist.
        generated.retain(|_| outcome != Some(RuleOutcome::Skip));
        Ok(Self {
            policy: fields.required_text("policy")?,
            rule: fields.text("rule")?,
            outcome: outcome
                .ok_or_else(|| fields.error("result", "must be pass, fail, warn, error or skip"))?,
            specs: ResourceSpec::read_all(fields)?,
            operation,
            patched: ExpectedObjects::read(patched, folder, notes)?,
            generated: ExpectedObjects::read(generated, folder, notes)?,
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
                    None => self.compare_one(judge, row, resource, verdict, verdicts),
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
        all: &[(&FileResource, OfflineVerdict)],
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
        if let Some(result) = result
            && matches!(outcome, RuleOutcome::Pass | RuleOutcome::Skip)
        {
            match self.compare_objects(result, resource, verdict, all) {
                Ok(()) => {}
                Err(Mismatch::Differs { message, diff }) => {
                    (outcome, row.message, row.diff) = (RuleOutcome::Fail, message, diff);
                }
                Err(Mismatch::Absent(_)) if outcome == RuleOutcome::Skip => {}
                Err(Mismatch::Absent(message)) => return row.failing(message),
            }
        }
        ReportRow {
            outcome: Some(outcome),
            failed: outcome != self.outcome,
            ..row
        }
    }

    /// `shown` is the result that the row is about.
    fn compare_objects(
        &self,
        shown: &RuleResult,
        resource: &FileResource,
        verdict: &OfflineVerdict,
        all: &[(&FileResource, OfflineVerdict)],
    ) -> Result<(), Mismatch> {
        let own = Vec::from_iter(self.results(verdict));
        if let Some(expected) = &self.patched {
            let mut rules = shown.policy.rules().iter();
            let pins = rules.any(|it| it.name == shown.rule && it.body.image_pinning().is_some());
            let mutated = verdict.mutated_by.get(shown.policy.key());
            if let Some(mutated) = mutated.filter(|_| shown.phase == Phase::Mutate || pins) {
                let resource = ObjectReference::to(&resource.object);
                expected.compare_mutated(&resource, mutated, verdict.is_tainted())?;
            }
            for result in &own {
                for effect in &result.effects {
                    if let Effect::Patch {
                        stored, patched, ..
                    } = effect
                    {
                        let target = ObjectReference::to(stored);
                        expected.compare_mutated(
                            &target,
                            patched,
                            result.may_have_copied_credential_elsewhere(),
                        )?;
                    }
                }
            }
        }
        match &self.generated {
            Some(expected) if shown.phase == Phase::Background && shown.status == Status::Pass => {
                expected.compare_generated(&own, all)
            }
            _ => Ok(()),
        }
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

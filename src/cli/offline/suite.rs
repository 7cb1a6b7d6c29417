//! One test of a `kyverno-test.yaml` file: loading what it names, and running it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::checks::ResultCheck;
use super::expectation::{self, Expectation};
use super::fields::Fields;
use super::global_context::GlobalContext;
use super::judge::OfflineVerdict;
use super::values::names_policy;
use super::{
    FileCluster, FileResource, OfflineJudge, PolicyList, ReportRow, RuleOutcome, User, Values,
};
use crate::cluster::image_scope::ImageSource;
use crate::engine::{Explainer, Explanation, Phase, RuleResult};
use crate::k8s::attributes::Operation;
use crate::k8s::documents::{self, Document, InputError};
use crate::policy::{Options, names_rule};

const FIELDS: [&str; 17] = [
    "name",
    "policies",
    "exceptions",
    "resources",
    "targetResources",
    "variables",
    "values",
    "userinfo",
    "context",
    "clusterResources",
    "paramResources",
    "apiCallResponses",
    "globalContextEntries",
    "jsonPayload",
    "jsonPayloads",
    "results",
    "checks",
];
/// Fields for kinds of rule and input that cannot run here.
const UNSUPPORTED: [&str; 2] = ["httpPayloads", "envoyPayloads"];

pub(crate) struct Suite {
    judge: OfflineJudge,
    resources: Vec<FileResource>,
    expectations: Vec<Expectation>,
    checks: Vec<ResultCheck>,
}

impl Suite {
    /// Paths in the test are relative to `folder`.
    pub(crate) fn read(
        test: &Document,
        folder: &Path,
        options: &Options,
        images: &Arc<ImageSource>,
        notes: &mut Vec<String>,
    ) -> Result<Self, InputError> {
        let fields = Fields::root(test, &[FIELDS.as_slice(), &UNSUPPORTED].concat())?;
        let is_used = |name: &&str| fields.get(name).is_some_and(|value| *value != json!([]));
        if let Some(name) = UNSUPPORTED.into_iter().find(is_used) {
            return Err(fields.error(name, "kubegate cannot run tests that use this field"));
        }
        let paths = |name| paths(&fields, name, folder);
        let path = |name| -> Result<_, InputError> {
            let path = fields.text(name)?;
            Ok((!path.is_empty()).then(|| folder.join(path)))
        };

        let sources = documents::read(&[paths("policies")?, paths("exceptions")?].concat())?;
        let policies = PolicyList::compile(&sources, options, notes)?;
        if policies.is_empty() {
            return Err(fields.error("policies", "no policy was found"));
        }
        let values = match (fields.child("values", &Values::FIELDS)?, path("variables")?) {
            (Some(_), Some(_)) => {
                return Err(fields.error("values", "give either `values` or `variables`, not both"));
            }
            (Some(inline), None) => Values::from_fields(&inline)?,
            (None, Some(file)) => Values::read(&file)?,
            (None, None) => Values::default(),
        };
        let user = path("userinfo")?.as_deref().map(User::read).transpose()?;
        let mut cluster = FileCluster::default();
        let mut objects = [paths("clusterResources")?, paths("paramResources")?].concat();
        objects.extend(path("context")?);
        cluster.read(&objects, notes)?;
        cluster.read_replies(&fields)?;
        cluster.global_context = GlobalContext::read(&fields, folder)?;

        let resources =
            FileResource::all(documents::read(&paths("resources")?)?, "default", notes)?;
        let mut resources = without_repeats(resources, notes);
        let objects = (resources.iter().map(|it| &it.object)).chain(cluster.objects());
        notes.extend(policies.typos(objects.chain(sources.iter().map(|it| &it.value))));
        let payloads = [paths("jsonPayloads")?, Vec::from_iter(path("jsonPayload")?)];
        resources.extend(FileResource::payloads(&payloads.concat())?);
        let results = fields.children("results", &expectation::FIELDS)?;
        let checks = fields.children("checks", &["match", "assert", "error"])?;
        if results.is_empty() && checks.is_empty() {
            return Err(fields.error("results", "the test expects nothing"));
        }
        let mut stored = Vec::new();
        let mut store = |policy: Option<String>, files: &[PathBuf]| {
            let objects = FileResource::all(documents::read(files)?, "default", notes)?;
            stored.extend(objects.into_iter().map(|object| (policy.clone(), object)));
            Ok::<_, InputError>(())
        };
        store(None, &paths("targetResources")?)?;
        let mut sources = BTreeSet::new();
        for result in &results {
            sources.insert((result.text("policy")?, result.text("cloneSourceResource")?));
        }
        for (policy, file) in sources.into_iter().filter(|(_, file)| !file.is_empty()) {
            store(Some(policy), &[folder.join(file)])?;
        }
        Ok(Self {
            judge: OfflineJudge {
                policies,
                values,
                user,
                cluster,
                stored,
                defaults: None,
                images: Arc::clone(images),
            },
            resources,
            expectations: results
                .iter()
                .map(|result| Expectation::read(result, folder, notes))
                .collect::<Result<_, _>>()?,
            checks: checks
                .iter()
                .map(ResultCheck::read)
                .collect::<Result<_, _>>()?,
        })
    }

    /// The rows for which `explains` holds get the steps of their rules.
    pub(crate) fn run(&self, explains: impl Fn(&ReportRow) -> bool) -> Vec<ReportRow> {
        let explained = |operation, mut row: ReportRow| {
            if explains(&row) {
                row.explanations = self.explain(&row, operation);
            }
            row
        };
        let usual = self.verdicts(None);
        let mut rows = Vec::new();
        for expectation in &self.expectations {
            let special = expectation.operation.map(|it| self.verdicts(Some(it)));
            let found = expectation.compare(&self.judge, special.as_ref().unwrap_or(&usual));
            rows.extend(
                found
                    .into_iter()
                    .map(|row| explained(expectation.operation, row)),
            );
        }
        for (index, check) in self.checks.iter().enumerate() {
            let found = self.run_check(check, &usual);
            if found.is_empty() {
                rows.push(
                    ReportRow::default().failing(format!("checks[{index}] matches no result")),
                );
            }
            rows.extend(found.into_iter().map(|row| explained(None, row)));
        }
        rows
    }

    /// Judges the row's resource once more. For a target, the steps are those of every trigger.
    fn explain(&self, row: &ReportRow, operation: Option<Operation>) -> Vec<Explanation> {
        let policies = self.judge.policies.iter().map(|it| it.policy.key());
        let keys = Vec::from_iter(policies.filter(|key| names_policy(&row.policy, key)));
        let is_own = |it: &Explanation| {
            let key = keys.iter().find(|key| key.to_string() == it.policy);
            key.is_some_and(|key| {
                key.kind.is_cel() || row.rule.is_empty() || names_rule(&row.rule, &it.rule)
            })
        };
        let own = self
            .resources
            .iter()
            .find(|it| it.to_string() == row.resource);
        let triggers = self
            .resources
            .iter()
            .filter(|_| own.is_none() && row.outcome.is_some());
        let mut found = Vec::new();
        for resource in own.into_iter().chain(triggers) {
            let explainer = Explainer::default();
            let results = self
                .judge
                .judge(resource, operation, Some(&explainer))
                .results;
            let redacted = self
                .judge
                .redact(resource, operation, results, Some(&explainer));
            found.extend(redacted.explanations.into_iter().filter(is_own));
        }
        found
    }

    fn verdicts(&self, operation: Option<Operation>) -> Vec<(&FileResource, OfflineVerdict)> {
        let judge = |resource| (resource, self.judge.judge(resource, operation, None));
        let mut verdicts = Vec::from_iter(self.resources.iter().map(judge));
        // A test names a target as it names a resource.
        let targets = self.judge.stored.iter().filter(|it| it.0.is_none());
        let targets = targets.map(|(_, target)| (target, true));
        let others = self.judge.cluster.resources().map(|object| (object, false));
        let mut of_targets = Vec::new();
        for (target, is_listed) in targets.chain(others) {
            let all = verdicts.iter().flat_map(|(_, verdict)| &verdict.results);
            let is_own = |it: &&RuleResult| it.target.as_ref().is_some_and(|it| target.is(it));
            let results = Vec::from_iter(all.filter(is_own).cloned());
            if is_listed || !results.is_empty() {
                let (object, mutated_by) = (target.object.clone(), BTreeMap::new());
                of_targets.push((
                    target,
                    OfflineVerdict {
                        results,
                        object,
                        mutated_by,
                    },
                ));
            }
        }
        verdicts.extend(of_targets);
        verdicts
    }

    fn run_check(
        &self,
        check: &ResultCheck,
        verdicts: &[(&FileResource, OfflineVerdict)],
    ) -> Vec<ReportRow> {
        let row = |resource: &FileResource, verdict, result: &RuleResult| {
            let mut policies = self.judge.policies.iter();
            let policy = policies.find(|loaded| loaded.policy.key() == result.policy.key())?;
            let rule = json!({
                "name": result.rule,
                "ruleType": match result.phase { Phase::Mutate => "Mutation", Phase::Validate => "Validation", Phase::Background if result.target.is_some() => "Mutation", Phase::Background => "Generation" },
                "status": result.status.as_str(),
                "message": result.message,
            });
            let mut row = ReportRow::of(result, resource, RuleOutcome::of(result, resource));
            row.message = self.judge.redacted_message(resource, verdict, result);
            match check.judge(&resource.object, &policy.document, &rule)? {
                Ok(()) => Some(row),
                Err(cause) => Some(row.failing(cause)),
            }
        };
        let mut rows = Vec::new();
        for (resource, verdict) in verdicts.iter().take(self.resources.len()) {
            let results = verdict.results.iter();
            rows.extend(results.filter_map(|result| row(resource, verdict, result)));
        }
        rows
    }
}

/// The files that a field lists, relative to `folder`.
pub(super) fn paths(
    fields: &Fields<'_>,
    name: &str,
    folder: &Path,
) -> Result<Vec<PathBuf>, InputError> {
    let listed = fields.texts(name)?;
    Ok(listed.iter().map(|path| folder.join(path)).collect())
}

/// An expected result names a resource, so of several with one name only the first is kept.
fn without_repeats(resources: Vec<FileResource>, notes: &mut Vec<String>) -> Vec<FileResource> {
    let mut kept: Vec<FileResource> = Vec::new();
    for resource in resources {
        let is_same =
            |first: &&FileResource| first.is_same_object(&resource) && !first.name().is_empty();
        match kept.iter().find(is_same) {
            Some(first) => notes.push(format!(
                "{}: passed over, since {resource} is already at {}",
                resource.origin, first.origin
            )),
            None => kept.push(resource),
        }
    }
    kept
}

//! One test of a `kyverno-test.yaml` file: loading what it names, and running it.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::checks::Check;
use super::expectation::{self, Expectation};
use super::fields::Fields;
use super::global_context::GlobalContext;
use super::judge::Verdict;
use super::{Cluster, Judge, Outcome, Policies, Resource, Row, User, Values};
use crate::engine::Phase;
use crate::k8s::attributes::Operation;
use crate::k8s::documents::InputError;
use crate::k8s::documents::{self, Document};
use crate::policy::Options;

const FIELDS: [&str; 16] = [
    "name",
    "policies",
    "exceptions",
    "resources",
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
const UNSUPPORTED: [&str; 3] = ["targetResources", "httpPayloads", "envoyPayloads"];

pub(crate) struct Suite {
    judge: Judge,
    resources: Vec<Resource>,
    expectations: Vec<Expectation>,
    checks: Vec<Check>,
}

impl Suite {
    /// Paths in the test are relative to `folder`.
    pub(crate) fn read(
        test: &Document,
        folder: &Path,
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<Self, InputError> {
        let fields = Fields::root(test, &[FIELDS.as_slice(), &UNSUPPORTED].concat())?;
        if let Some(name) = UNSUPPORTED
            .iter()
            .find(|name| fields.get(name).is_some_and(|value| *value != json!([])))
        {
            return Err(fields.error(name, "kubegate cannot run tests that use this field"));
        }
        let paths = |name| -> Result<Vec<PathBuf>, InputError> {
            Ok(fields
                .texts(name)?
                .iter()
                .map(|path| folder.join(path))
                .collect())
        };
        let path = |name| {
            fields
                .text(name)
                .map(|path| (!path.is_empty()).then(|| folder.join(path)))
        };

        let policies = documents::read(&[paths("policies")?, paths("exceptions")?].concat())?;
        let policies = Policies::compile(&policies, options, notes)?;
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
        let mut cluster = Cluster::default();
        cluster.read(
            &[
                paths("clusterResources")?,
                paths("paramResources")?,
                Vec::from_iter(path("context")?),
            ]
            .concat(),
            notes,
        )?;
        cluster.read_replies(&fields)?;
        cluster.global_context = GlobalContext::read(&fields, folder)?;

        let resources = Resource::all(documents::read(&paths("resources")?)?, "default", notes)?;
        let mut resources = without_repeats(resources, notes);
        let payloads = [paths("jsonPayloads")?, Vec::from_iter(path("jsonPayload")?)];
        resources.extend(Resource::payloads(&payloads.concat())?);
        let results = fields.children("results", &expectation::FIELDS)?;
        let checks = fields.children("checks", &["match", "assert", "error"])?;
        if results.is_empty() && checks.is_empty() {
            return Err(fields.error("results", "the test expects nothing"));
        }
        Ok(Self {
            judge: Judge {
                policies,
                values,
                user,
                cluster,
                defaults: None,
            },
            resources,
            expectations: results
                .iter()
                .map(|result| Expectation::read(result, folder, notes))
                .collect::<Result<_, _>>()?,
            checks: checks.iter().map(Check::read).collect::<Result<_, _>>()?,
        })
    }

    pub(crate) fn run(&self) -> Vec<Row> {
        let usual = self.verdicts(None);
        let mut rows = Vec::new();
        for expectation in &self.expectations {
            let special = expectation
                .operation
                .map(|operation| self.verdicts(Some(operation)));
            rows.extend(expectation.compare(&self.judge, special.as_ref().unwrap_or(&usual)));
        }
        for (index, check) in self.checks.iter().enumerate() {
            let found = self.run_check(check, &usual);
            if found.is_empty() {
                rows.push(Row::default().failing(format!("checks[{index}] matches no result")));
            }
            rows.extend(found);
        }
        rows
    }

    fn verdicts(&self, operation: Option<Operation>) -> Vec<(&Resource, Verdict)> {
        self.resources
            .iter()
            .map(|resource| (resource, self.judge.judge(resource, operation)))
            .collect()
    }

    fn run_check(&self, check: &Check, verdicts: &[(&Resource, Verdict)]) -> Vec<Row> {
        let results = verdicts.iter().flat_map(|(resource, verdict)| {
            verdict
                .results
                .iter()
                .map(move |result| (resource, verdict, result))
        });
        let rows = results.filter_map(|(resource, verdict, result)| {
            let policy = self
                .judge
                .policies
                .iter()
                .find(|loaded| loaded.policy.key() == result.policy.key())?;
            let rule = json!({
                "name": result.rule,
                "ruleType": match result.phase { Phase::Mutate => "Mutation", Phase::Validate => "Validation" },
                "status": result.status.as_str(),
                "message": result.message,
            });
            let mut row = Row::of(result, resource, Outcome::of(result, resource));
            row.message = self.judge.printable(resource, verdict, result);
            Some(
                match check.judge(&resource.object, &policy.document, &rule)? {
                    Ok(()) => row,
                    Err(cause) => row.failing(cause),
                },
            )
        });
        rows.collect()
    }
}

/// A result names a resource by its identity, so only the first of several can be meant.
fn without_repeats(resources: Vec<Resource>, notes: &mut Vec<String>) -> Vec<Resource> {
    let mut kept: Vec<Resource> = Vec::new();
    for resource in resources {
        match kept
            .iter()
            .find(|first| first.is_same_object(&resource) && !first.name().is_empty())
        {
            Some(first) => notes.push(format!(
                "{}: passed over, since {resource} is already at {}",
                resource.origin, first.origin
            )),
            None => kept.push(resource),
        }
    }
    kept
}

//! Dry runs of manifests against a cluster, for `compare` and `apply --cluster`. Nothing is stored.

mod connect;
mod request;

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::offline::{FileResource, RedactedResults};
use crate::admission::judge::{Attributes, Judge, JudgeError, RequestScope};
use crate::admission::policies::Policies;
use crate::admission::probe::Probe;
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::ApiResource;
use crate::cluster::discovery::Resource;
use crate::cluster::lookup_scope::{Authorization, LookupScope};
use crate::engine::{self, Exclusions, Phase, RuleResult};
use crate::k8s::attributes::{Operation, UserInfo};
use crate::k8s::collection::api_version;
use crate::k8s::diff::drop_bookkeeping;
use crate::k8s::documents::InputError;
use crate::k8s::names::is_dns_label;
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::Selected;
pub(super) use connect::ApiServer;
pub(super) use request::{DryRun, DryRunResult, DryRunVerdict};

/// Why a manifest has no result.
#[derive(Debug, thiserror::Error)]
pub(super) enum DryRunError {
    /// This manifest cannot be tried, and the next one may be.
    #[error("{0}")]
    Skipped(String),
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl DryRunError {
    pub(super) fn skipped(reason: impl ToString) -> Self {
        Self::Skipped(reason.to_string())
    }

    /// The reason to skip `manifest`, or else the error that ends the command.
    pub(super) fn skip_reason(self, manifest: &FileResource) -> Result<String, InputError> {
        match self {
            Self::Skipped(reason) => Ok(reason),
            Self::Api(error) => Err(InputError(format!("{manifest}: {error}"))),
        }
    }
}

impl From<JudgeError> for DryRunError {
    fn from(error: JudgeError) -> Self {
        match error {
            JudgeError::Busy(error) => Self::skipped(error),
            JudgeError::Unauthorized(error) => Self::skipped(error),
            JudgeError::Stored(error) => Self::Api(error),
        }
    }
}

pub(super) struct DryRunner {
    pub(super) cluster: Arc<Cluster>,
    pub(super) proxy: Api,
    policies: Arc<Policies>,
    exclusions: Arc<Exclusions>,
    catalog: Vec<ApiResource>,
    /// The user that the rules see.
    user: UserInfo,
}

impl DryRunner {
    /// Sets the manifest's namespace as its kind requires, and drops the fields that the server
    /// manages. `namespace` is for a manifest that names none.
    pub(super) fn prepare<'a>(
        &'a self,
        manifest: &'a mut FileResource,
        namespace: &str,
    ) -> Result<DryRun<'a>, DryRunError> {
        let mut object = manifest.as_written(manifest.object.clone());
        let (version, kind) = (text(&object, "/apiVersion"), text(&object, "/kind"));
        let served = self.catalog.iter().find(|served| {
            served.kind == kind
                && served.subresource.is_empty()
                && api_version(&served.group, &served.version) == version
                && served.verbs.iter().any(|verb| verb == "create")
        });
        let unserved = || DryRunError::Skipped(format!("the server takes no {kind} in {version}"));
        let served = served.ok_or_else(unserved)?;
        let own = Some(text(&object, "/metadata/namespace")).filter(|own| !own.is_empty());
        let namespace = served.namespaced.then_some(own.unwrap_or(namespace));
        let is_addressable = namespace.is_none_or(is_dns_label)
            && !matches!(text(&object, "/metadata/name"), "." | "..");
        let patch = json!({"metadata": {"namespace": namespace}});
        json_patch::merge(&mut object, &patch);
        drop_bookkeeping(&mut object);
        manifest.object = object;
        match is_addressable {
            true => Ok(DryRun::new(served, &manifest.object)),
            false => Err(DryRunError::skipped("its name or namespace is not valid")),
        }
    }

    /// Runs the engine on the manifest as written, without the server's defaults.
    pub(super) async fn judge(
        &self,
        write: &DryRun<'_>,
        resource: &Resource,
        probe: Option<&Probe>,
    ) -> Result<(DryRunResult, Vec<RuleResult>), DryRunError> {
        probe.inspect(|probe| probe.reset());
        let (sent, started) = (write.applied(), Instant::now());
        let snapshot = self.policies.current();
        let snapshot = snapshot.ok_or_else(|| DryRunError::skipped("no policies are loaded"))?;
        let scope = RequestScope::new(
            &self.cluster,
            &self.exclusions,
            &snapshot.set,
            write.collection,
            resource,
        );
        // Lookups are made with the credentials of whoever runs the command.
        let lookups = LookupScope::new(&self.cluster.lookups, Authorization::Confirmed);
        let judge = Judge {
            scope,
            lookups: &lookups,
            user: &self.user,
        };
        let (operation, options) = match write.stored {
            Some(_) => (Operation::Update, "UpdateOptions"),
            None => (Operation::Create, "CreateOptions"),
        };
        let attributes = |object: &Value| Attributes {
            operation,
            object: object.clone(),
            old_object: write.stored.clone().unwrap_or_default(),
            hides_old_object: false,
            options: json!({"apiVersion": "meta.k8s.io/v1", "kind": options, "dryRun": ["All"]}),
            dry_run: true,
        };
        let mut judged = judge.mutate(attributes(&sent))?;
        if judged.denial().is_none() {
            judged = judge
                .validate(attributes(judged.request.object()), judged.results)
                .await?;
        }
        probe.inspect(|probe| probe.decided(&judged.results));
        let result = match judged.denial() {
            Some(message) => DryRunResult::rejected(DryRunVerdict::Denied, message, started),
            None => DryRunResult::allowed(judged.request.object().clone(), started),
        };
        Ok((result, judged.results))
    }

    /// Runs the generate and mutate-existing rules that a write of `object` would fire, for `probe`.
    pub(super) fn trigger(
        &self,
        write: &DryRun<'_>,
        resource: &Resource,
        object: &Value,
        probe: &Probe,
    ) {
        let (target, exclusions) = (write.target(), &self.exclusions);
        let is_excluded =
            exclusions.covers(&target, write.name()) || exclusions.covers_user(&self.user);
        let Some(snapshot) = self.policies.current().filter(|_| !is_excluded) else {
            return;
        };
        let set = &snapshot.set;
        let rules = (set.select_background(&target)).only(|it| it.rule.background.fires_on_write);
        if rules.is_empty() {
            return;
        }
        let lookups = LookupScope::new(&self.cluster.lookups, Authorization::Confirmed);
        let judge = Judge {
            scope: RequestScope::new(&self.cluster, exclusions, set, write.collection, resource),
            lookups: &lookups,
            user: &self.user,
        };
        let attributes = Attributes {
            operation: target.operation,
            object: object.clone(),
            old_object: write.stored.clone().unwrap_or_default(),
            hides_old_object: false,
            options: Value::Null,
            dry_run: true,
        };
        let request = judge.request(write.collection.version, attributes);
        let results = engine::background(&rules, &request, &lookups);
        locked(&probe.result)
            .results
            .get_or_insert_default()
            .extend(results);
    }

    /// The results that `probe` has recorded since its reset, with each rule explained, and
    /// whether the cluster's webhook mutated the object.
    pub(super) fn explain(
        &self,
        probe: &Probe,
        write: &DryRun<'_>,
        result: &DryRunResult,
    ) -> (RedactedResults, bool) {
        let (heard, explainer, target) = (probe.take(), &probe.overrides.explainer, write.target());
        let results: &[RuleResult] = heard.results.as_deref().unwrap_or_default();
        let mut redacted = RedactedResults::new(Some(explainer), &target, results);
        // Without a decision, the traces of any mutations that did run have no results to go with.
        if heard.results.is_none() {
            explainer.reset();
        }
        let exclusions = &self.exclusions;
        let not_run = |selected: &Selected| {
            let is_stopped = |result: &RuleResult| result.blocks && result.phase == Phase::Mutate;
            Some(match selected.rule.phase {
                _ if exclusions.covers(&target, write.name()) => {
                    "the resource is excluded from all policies"
                }
                _ if exclusions.covers_user(&self.user) => "the user is excluded from all policies",
                _ if !selected.policy.admission() => "the policy is not for admission",
                _ if heard.results.is_none() && result.verdict != DryRunVerdict::Allowed => {
                    "the server refuses the write"
                }
                Phase::Mutate if heard.webhook_mutated && probe.has_cluster_policies => {
                    "the cluster's webhook has applied it to the preview"
                }
                Phase::Validate if results.iter().any(is_stopped) => "a mutation blocks the write",
                _ => return None,
            })
        };
        if let Some(snapshot) = self.policies.current() {
            redacted.explain(explainer, snapshot.set.all_rules(), &target, not_run);
        }
        (redacted, heard.webhook_mutated)
    }
}

//! `apply --cluster`: each manifest goes as a dry run through a temporary proxy.

use std::sync::Arc;

use futures::future::OptionFuture;
use serde_json::{Value, json};

use super::{Apply, ManifestResult};
use crate::admission::probe::Probe;
use crate::cli::dry_run::{ApiServer, DryRun, DryRunError, DryRunResult, DryRunVerdict, DryRunner};
use crate::cli::input;
use crate::cli::offline::{FileResource, RedactedResults, RuleOutcome};
use crate::cli::plan::{Extent, Plan};
use crate::cli::progress::ProgressBar;
use crate::cluster::discovery::ResourceOrigin;
use crate::cluster::overrides::Overrides;
use crate::engine::Roles;
use crate::k8s::admission::NAMESPACE_NAME;
use crate::k8s::attributes::Gvk;
use crate::k8s::credential::WITHHELD;
use crate::k8s::diff::drop_bookkeeping;
use crate::k8s::documents::InputError;
use crate::k8s::patch::carry;
use crate::k8s::pointer::text;
use crate::policy::PolicySet;

impl Apply {
    pub(super) async fn judge_live(
        &self,
        notes: &mut Vec<String>,
    ) -> Result<(Vec<ManifestResult>, Option<Plan>), InputError> {
        if self.policies.is_empty() && self.resources.is_empty() {
            return Err(InputError(
                "give --resource, policy files, or both".to_owned(),
            ));
        }
        let files = self.source.files()?;
        let (direct, proxied) = files.direct_and_proxied(self.source.context.as_deref())?;
        let usual = &proxied.as_ref().unwrap_or(&direct).namespace;
        let namespace = self.namespace.as_ref().unwrap_or(usual);
        let manifests = input::manifests(&self.resources, namespace, notes)?;
        let probe = Arc::new(self.probe(&manifests)?);

        let server = ApiServer::connect(&direct, &self.judging).await?;
        // Exceptions in files also apply to the cluster's policies.
        let documents = self.policy_documents(notes)?;
        let mut policies = input::compile(&self.judging, documents.clone(), notes)?;
        let exceptions = self.exception_namespace.as_ref();
        if self.policies.is_empty() {
            let (about, advice) = ((&*manifests, &**namespace), "give them as files");
            let stored = server.policies(exceptions, about, advice, notes).await?;
            policies.extend(stored.compiled);
        } else if input::count_policies(&policies) == 0 {
            return Err(input::nothing_in(&self.policies, "policy"));
        } else if exceptions.is_some() {
            let note = "--exception-namespace does nothing with policy files; use --exception";
            notes.push(note.to_owned());
        }
        let set = PolicySet::new(policies.iter().cloned());
        let runner = server
            .dry_runner(policies, Some(probe.clone()), None)
            .await?;

        notes.extend(input::typos(&self.judging, &runner.cluster, &documents).await);

        let mut progress = ProgressBar::new(manifests.len());
        let mut results = Vec::new();
        for mut resource in manifests {
            results.push(
                match preview(&runner, &probe, &mut resource, namespace, notes).await {
                    Ok(result) => result,
                    Err(error) => ManifestResult {
                        rejection: Some((RuleOutcome::Error, error.skip_reason(&resource)?)),
                        redacted: RedactedResults::default(),
                        mutated: Value::Null,
                        resource,
                    },
                },
            );
            progress.show(results.len());
        }
        let mut all = results.iter().flat_map(|it| &it.redacted.results);
        if all.any(|it| it.is_pre_existing()) {
            let note = "an object that exists is judged as an update, which may keep its violations; `kubegate scan` lists those";
            notes.push(note.to_owned());
        }
        // The cluster's own policies have done their work already.
        let has_work = !self.policies.is_empty() && set.background_rules().next().is_some();
        if !has_work && self.resources.is_empty() {
            let problem = "no policy generates, mutates existing objects or deletes; give --resource to judge manifests";
            return Err(InputError(problem.to_owned()));
        }
        let plan = Plan::of(
            &runner.cluster.api,
            &self.judging,
            "kubegate",
            &set,
            Extent::Policies,
        );
        let plan = OptionFuture::from(has_work.then_some(plan)).await;
        Ok((results, plan.transpose()?))
    }

    fn probe(&self, manifests: &[FileResource]) -> Result<Probe, InputError> {
        let user = self.sender.user()?;
        if user.as_ref().is_some_and(|it| it.info.username.is_empty()) {
            let problem = "with --cluster, groups and roles need a user's name; add --user";
            return Err(InputError(problem.to_owned()));
        }
        let is_namespace = |object: &&Value| {
            (text(object, "/apiVersion"), text(object, "/kind")) == ("v1", "Namespace")
        };
        let planned = |object: &Value| {
            let (name, mut object) = (text(object, "/metadata/name"), object.clone());
            let labels = json!({NAMESPACE_NAME: name});
            json_patch::merge(&mut object, &json!({"metadata": {"labels": labels}}));
            (name.to_owned(), object)
        };
        let objects = manifests.iter().map(|manifest| &manifest.object);
        let (user, roles) = user.map(|user| (Arc::new(user.info), user.roles)).unzip();
        let overrides = Overrides {
            roles: roles.filter(|roles| *roles != Roles::default()),
            labels: self.sender.labels.clone(),
            planned_namespaces: objects.filter(is_namespace).map(planned).collect(),
            ..Overrides::default()
        };
        Ok(Probe {
            user,
            overrides: Arc::new(overrides),
            has_cluster_policies: self.policies.is_empty(),
            ..Probe::default()
        })
    }
}

/// Sends one manifest through the proxy, or to the engine alone if the server cannot dry-run it.
async fn preview(
    runner: &DryRunner,
    probe: &Probe,
    manifest: &mut FileResource,
    namespace: &str,
    notes: &mut Vec<String>,
) -> Result<ManifestResult, DryRunError> {
    let (cluster, mut own_notes) = (&runner.cluster, Vec::new());
    let mut write = runner.prepare(manifest, namespace)?;
    let resource = write.discover(&cluster.discovery).await?;
    write.read_stored(&cluster.api).await?;
    probe.reset();
    let is_planned = probe
        .overrides
        .planned_namespaces
        .contains_key(write.collection.namespace);
    let previewed = match resource.origin {
        ResourceOrigin::Aggregated => Err("an aggregated API may ignore a dry run"),
        _ => Some(write.send(&runner.proxy, write.manifest).await?)
            .filter(|result| !(is_planned && write.lacks_namespace(result)))
            .ok_or("its namespace does not exist yet"),
    };
    let result = match previewed {
        Ok(result) => result,
        Err(cause) => {
            own_notes.push(format!(
                "it is judged as written, without a preview: {cause}"
            ));
            runner.judge(&write, &resource, Some(probe)).await?.0
        }
    };
    if result.verdict == DryRunVerdict::Allowed {
        runner.trigger(&write, &resource, &result.object, probe);
    }
    let (mut redacted, webhook_mutated) = runner.explain(probe, &write, &result);
    if webhook_mutated {
        let note = "the cluster's webhook mutates the preview, and its changes are not shown";
        own_notes.push(note.to_owned());
    }
    let rejection = rejection(&write, result, &redacted);
    let mut mutated = write.manifest.clone();
    if let Some([before, after]) = &mut redacted.mutation
        && before != after
    {
        let target = write.target();
        let kind = Gvk {
            group: target.group,
            version: target.version,
            kind: target.kind,
        };
        let schema = cluster.schemas.of(write.collection, &kind).await?;
        drop_bookkeeping(before);
        drop_bookkeeping(after);
        carry::into_manifest(before, after, &mut mutated, schema.root());
    }
    notes.extend(own_notes.iter().map(|note| format!("{manifest}: {note}")));
    Ok(ManifestResult {
        resource: manifest.clone(),
        redacted,
        rejection,
        mutated: manifest.as_written(mutated),
    })
}

/// The reason that the write is rejected, unless one of our own rules already gives it.
fn rejection(
    write: &DryRun<'_>,
    result: DryRunResult,
    redacted: &RedactedResults,
) -> Option<(RuleOutcome, String)> {
    let outcome = match result.verdict {
        DryRunVerdict::Allowed => return None,
        _ if redacted.results.iter().any(|result| result.blocks) => return None,
        DryRunVerdict::Denied => RuleOutcome::Fail,
        DryRunVerdict::Refused | DryRunVerdict::Error => RuleOutcome::Error,
    };
    let is_sensitive = redacted.is_tainted || write.may_expose_credential(&redacted.results);
    let forbidden = format!("{} is forbidden: User ", write.collection.resource);
    let is_harmless = write.lacks_namespace(&result) || result.message.starts_with(&forbidden);
    Some(match is_sensitive && !is_harmless {
        true => (outcome, format!("the write is refused; {WITHHELD}")),
        false => (outcome, result.message),
    })
}

//! `apply --cluster`: each manifest goes as a dry run through a temporary proxy.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Apply, Finding, nothing_in};
use crate::admission::probe::Probe;
use crate::cli::compare::Comparer;
use crate::cli::ephemeral_proxy;
use crate::cli::offline::Resource;
use crate::cli::personal::{self, unusable};
use crate::cli::progress::Progress;
use crate::cluster::api::Api;
use crate::cluster::catalog::{self, Served};
use crate::cluster::overrides::Overrides;
use crate::engine::Roles;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::policy::{self, Compiled};

impl Apply {
    pub(super) async fn judge_live(
        &self,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Finding>, InputError> {
        let files = self.source.files()?;
        let (direct, proxied) = files.direct_and_proxied(self.source.context.as_deref())?;
        let usual = &proxied.as_ref().unwrap_or(&direct).namespace;
        let namespace = self.namespace.as_ref().unwrap_or(usual);
        let manifests = self.manifests(namespace, notes)?;
        let probe = Arc::new(self.probe(&manifests)?);

        let sessions = ephemeral_proxy::reach(&direct).await?;
        let server = Api::new(sessions.clone());
        let catalog = catalog::fetch(&server).await.map_err(unusable)?;
        let policies = self.live_policies(&server, &catalog, notes).await?;
        let parts =
            personal::proxy_parts(&self.judging, server, policies, Some(Arc::clone(&probe)))?;
        let proxy = ephemeral_proxy::reach_ephemeral(Arc::clone(&parts), sessions, &direct).await?;
        let comparer = Comparer::new(&parts, (Api::new(proxy), true), catalog, Vec::new()).await;
        let comparer = comparer.map_err(unusable)?;

        let mut progress = Progress::new(manifests.len());
        let mut findings = Vec::new();
        for mut resource in manifests {
            let previewed = comparer.preview(&probe, &mut resource, namespace).await?;
            notes.extend((previewed.notes.iter()).map(|note| format!("{resource}: {note}")));
            findings.push(Finding {
                mutated: resource.as_written(previewed.mutated),
                obstacle: previewed.obstacle,
                account: previewed.account,
                resource,
            });
            progress.show(findings.len());
        }
        Ok(findings)
    }

    fn probe(&self, manifests: &[Resource]) -> Result<Probe, InputError> {
        let user = self.sender.user()?;
        if user
            .as_ref()
            .is_some_and(|user| user.info.username.is_empty())
        {
            let problem = "with --cluster, groups and roles need a user's name; add --user";
            return Err(InputError(problem.to_owned()));
        }
        let is_namespace = |object: &&Value| {
            (text(object, "/apiVersion"), text(object, "/kind")) == ("v1", "Namespace")
        };
        let planned = |object: &Value| {
            let (name, mut object) = (text(object, "/metadata/name"), object.clone());
            let labels = json!({"kubernetes.io/metadata.name": name});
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

    /// Exceptions in files count beside either source of policies.
    async fn live_policies(
        &self,
        server: &Api,
        catalog: &[Served],
        notes: &mut Vec<String>,
    ) -> Result<Vec<Compiled>, InputError> {
        let documents = self.policy_documents(notes)?;
        let mut all = policy::compile_documents(&documents, &self.judging.options())?;
        notes.extend((all.iter().flat_map(Compiled::warnings)).map(ToString::to_string));
        if self.policies.is_empty() {
            let source = personal::ClusterPolicies {
                judging: &self.judging,
                exceptions: self.exception_namespace.as_ref(),
                otherwise: "give them as files",
            };
            all.extend(source.fetch(server, catalog, notes).await?);
        } else if !all.iter().any(|each| matches!(each, Compiled::Policy(_))) {
            return Err(nothing_in(&self.policies, "policy"));
        } else if self.exception_namespace.is_some() {
            let note = "--exception-namespace does nothing with policy files; use --exception";
            notes.push(note.to_owned());
        }
        Ok(all)
    }
}

//! `apply` with files in place of a cluster.

use super::{Apply, Finding, nothing_in};
use crate::cli::offline::{Cluster, Defaults, Judge, Policies, Resource, Values};
use crate::engine::Explainer;
use crate::k8s::documents::InputError;

impl Apply {
    pub(super) fn judge_offline(
        &self,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Finding>, InputError> {
        if self.source.is_given() || self.judging.needs_cluster() {
            let note = "the flags for a cluster's context, exclusions and service URLs do nothing without --cluster";
            notes.push(note.to_owned());
        }
        let (judge, resources) = self.load(notes)?;
        let mut findings = Vec::new();
        for resource in resources {
            notes.extend(judge.policies.near_miss(&resource));
            let explainer = self.explain.then(Explainer::default);
            let verdict = judge.judge_aloud(&resource, None, explainer.as_ref());
            notes.extend(judge.caveats(&resource, &verdict));
            let mut account = judge.account(&resource, verdict.results, explainer.as_ref());
            account.mutation = Some([resource.object.clone(), verdict.object.clone()]);
            findings.push(Finding {
                mutated: resource.as_written(verdict.object),
                obstacle: None,
                account,
                resource,
            });
        }
        notes.extend(judge.cluster.guesses());
        Ok(findings)
    }

    fn load(&self, notes: &mut Vec<String>) -> Result<(Judge, Vec<Resource>), InputError> {
        let documents = self.policy_documents(notes)?;
        let policies = Policies::compile(&documents, &self.judging.options(), notes)?.sorted();
        if policies.is_empty() {
            return Err(nothing_in(&self.policies, "policy"));
        }
        let mut resources =
            self.manifests(self.namespace.as_deref().unwrap_or("default"), notes)?;
        let values = self.values_file.as_deref().map(Values::read);
        let mut values = values.transpose()?.unwrap_or_default();
        values.set(self.set.clone());
        values.namespace_labels.clone_from(&self.sender.labels);
        let user = self.sender.user()?;
        let mut cluster = Cluster::default();
        cluster.add(resources.clone());
        cluster.read(&self.context_files, notes)?;
        let defaults = Defaults::new(
            cluster
                .objects()
                .chain(documents.iter().map(|it| &it.value)),
        );
        cluster.fill_defaults(&defaults);
        resources.extend(Resource::payloads(&self.payloads)?);
        if resources.is_empty() {
            return Err(nothing_in(&self.payloads, "document"));
        }
        let judge = Judge {
            policies,
            values,
            user,
            cluster,
            defaults: Some(defaults),
        };
        Ok((judge, resources))
    }
}

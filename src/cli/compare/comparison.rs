//! Tries one manifest through the proxy, at the server and in the engine, and compares the results.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::denials::{RuleMessages, by_rule};
use super::differences::{FieldComparison, Objects};
use crate::admission::probe::Probe;
use crate::cli::dry_run::{DryRun, DryRunError, DryRunResult, DryRunVerdict, DryRunner};
use crate::cli::offline::FileResource;
use crate::cluster::discovery::{Discovery, ResourceOrigin};
use crate::engine::{Explanation, RuleResult};
use crate::expr::glob::Glob;
use crate::k8s::credential::WITHHELD;
use crate::k8s::diff::drop_bookkeeping;
use crate::k8s::documents::InputError;

#[derive(Serialize)]
pub(super) struct PerPath<T> {
    pub(super) proxy: T,
    pub(super) server: T,
    pub(super) offline: T,
}

impl<T> PerPath<T> {
    pub(super) fn named(&self) -> [(&'static str, &T); 3] {
        [
            ("proxy", &self.proxy),
            ("server", &self.server),
            ("offline", &self.offline),
        ]
    }

    pub(super) fn map<U>(&self, change: impl Fn(&T) -> U) -> PerPath<U> {
        PerPath {
            proxy: change(&self.proxy),
            server: change(&self.server),
            offline: change(&self.offline),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Agreement {
    Agree,
    Disagree,
    #[default]
    Skipped,
}

impl From<bool> for Agreement {
    fn from(agrees: bool) -> Self {
        if agrees { Self::Agree } else { Self::Disagree }
    }
}

#[derive(Default, Serialize)]
pub(super) struct ObjectComparison {
    pub(super) object: String,
    pub(super) origin: String,
    pub(super) outcome: Agreement,
    /// Why it was skipped.
    pub(super) reason: Option<String>,
    pub(super) operation: Option<&'static str>,
    pub(super) paths: Option<PerPath<DryRunResult>>,
    /// The rules that each path's denial names.
    #[serde(skip)]
    pub(super) denials: Option<PerPath<RuleMessages>>,
    pub(super) fields: Vec<FieldComparison>,
    /// By path. Only the engine and an ephemeral proxy can be explained.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) explanations: BTreeMap<&'static str, Vec<Explanation>>,
}

pub(super) struct Comparer {
    pub(super) runner: DryRunner,
    pub(super) probe: Option<Arc<Probe>>,
    /// Whether the proxy runs in this process, where the probe sees it.
    pub(super) is_ephemeral: bool,
    /// Whether the engine lacks policies that the user may not read.
    pub(super) is_partial: bool,
    /// The proxy's context may lead to another cluster.
    pub(super) behind_proxy: Discovery,
    pub(super) ignored: Vec<Glob>,
}

impl Comparer {
    /// `namespace` is for a manifest that names none.
    pub(super) async fn compare(
        &self,
        mut manifest: FileResource,
        namespace: &str,
    ) -> Result<ObjectComparison, InputError> {
        let mut comparison = ObjectComparison::default();
        let write = self.runner.prepare(&mut manifest, namespace);
        if let Err(error) = async { self.try_paths(write?, &mut comparison).await }.await {
            comparison.reason = Some(error.skip_reason(&manifest)?);
        }
        comparison.object = manifest.to_string();
        comparison.origin = manifest.origin.to_string();
        Ok(comparison)
    }

    async fn try_paths(
        &self,
        mut write: DryRun<'_>,
        comparison: &mut ObjectComparison,
    ) -> Result<(), DryRunError> {
        let (runner, api, probe) = (
            &self.runner,
            &self.runner.cluster.api,
            self.probe.as_deref(),
        );
        let discover = async |discovery| match write.discover(discovery).await? {
            resource if resource.origin != ResourceOrigin::Aggregated => Ok(resource),
            _ => Err(DryRunError::skipped(
                "an aggregated API may ignore a dry run and store it",
            )),
        };
        discover(&self.behind_proxy).await?;
        let resource = discover(&runner.cluster.discovery).await?;
        write.read_stored(api).await?;
        let mut explain = |path, result: &DryRunResult| {
            if let Some(probe) = probe {
                let (explained, _) = runner.explain(probe, &write, result);
                comparison.explanations.insert(path, explained.explanations);
            }
        };
        probe.inspect(|probe| probe.reset());
        let proxy = write.send(&runner.proxy, write.manifest).await?;
        if self.is_ephemeral {
            explain("proxy", &proxy);
        }
        let server = write.send(api, write.manifest).await?;
        let (offline, results) = runner.judge(&write, &resource, probe).await?;
        explain("offline", &offline);
        let mut paths = PerPath {
            proxy,
            server,
            offline,
        };
        let is_secret = write.may_expose_credential(&results);
        comparison.denials = Some(paths.map(|path| denying_rules(path, &results, is_secret)));
        if is_secret {
            redact(&mut paths, &results, &write);
        }
        let mut objects = Objects::new(write.applied(), &paths);
        if objects.needs_normalized() {
            let mut mutated = paths.offline.object.clone();
            drop_bookkeeping(&mut mutated);
            objects.normalized = write.send(api, &mutated).await?.object;
        }
        comparison.fields = objects.fields(&self.ignored, is_secret);
        comparison.operation = Some(write.target().operation.as_str());
        let [proxy, server, offline] = paths.named().map(|(_, result)| result.verdict);
        if [proxy, server] == [DryRunVerdict::Refused; 2] {
            comparison.reason = Some(format!("the server refuses it: {}", paths.server.message));
        } else {
            let fields_agree = comparison.fields.iter().all(|field| field.agrees);
            // A policy that the engine lacks may be the one that denies.
            let is_unseen = self.is_partial
                && (server, offline) == (DryRunVerdict::Denied, DryRunVerdict::Allowed);
            let engine_agrees = server == offline || is_unseen;
            comparison.outcome = (proxy == server && engine_agrees && fields_agree).into();
        }
        comparison.paths = Some(paths);
        Ok(())
    }
}

fn denying_rules(path: &DryRunResult, results: &[RuleResult], is_secret: bool) -> RuleMessages {
    let mut rules = match path.verdict {
        DryRunVerdict::Denied => by_rule(&path.message),
        _ => RuleMessages::new(),
    };
    if is_secret {
        // What reads like a name may be quoted data, unless the engine has such a rule.
        rules.retain(|[policy, rule], message| {
            WITHHELD.clone_into(message);
            (results.iter()).any(|it| {
                it.policy.key().name == *policy && (rule.is_empty() || *it.rule == **rule)
            })
        });
    }
    rules
}

/// Any message may quote the object, so only the names of policies that it mentions are kept.
fn redact(paths: &mut PerPath<DryRunResult>, results: &[RuleResult], write: &DryRun<'_>) {
    let blocking = results.iter().filter(|result| result.blocks);
    let mut names = Vec::from_iter(blocking.map(|result| result.policy.key().name.as_str()));
    names.dedup();
    for result in [&mut paths.proxy, &mut paths.server, &mut paths.offline] {
        if result.verdict != DryRunVerdict::Allowed && !write.lacks_namespace(result) {
            let mentioned = names.iter().filter(|name| result.message.contains(**name));
            let prefix: String = mentioned.map(|name| format!("{name}: ")).collect();
            result.message = prefix + WITHHELD;
        }
    }
}

//! `kubegate background`: shows what background work would do, and starts what an upgrade holds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::cluster_access::InstallationArgs;
use super::console::{self, CommandResult};
use super::doctor::stored;
use super::flags::exception_scope;
use super::input;
use super::judging::JudgingArgs;
use super::plan::{Extent, Plan};
use super::text::printable;
use crate::admission::policies::{ExceptionScope, key_of};
use crate::cluster::api::Api;
use crate::controllers::background::hold::PolicyOrigin;
use crate::controllers::background::hold::upgrade::{ALL, TTL, Upgrade, full_name};
use crate::k8s::documents::InputError;
use crate::k8s::reference::created;
use crate::policy::{self, Key, PolicyKind, PolicySet};

/// Show what generate, mutate-existing and cleanup would do, and approve it after an upgrade
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubegate background plan
  kubegate background approve ClusterPolicy/add-quota cleanup.kyverno.io/ttl
  kubegate background approve")]
pub(super) struct BackgroundCommand {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Plan(Box<PlanCommand>),
    Approve(ApproveCommand),
}

/// List what the policies and the TTL label would create, change and delete; writes nothing
#[derive(clap::Args)]
#[command(
    after_help = "Give it the policy flags that `serve` has. Exits 1 if an error leaves the list incomplete."
)]
struct PlanCommand {
    #[command(flatten)]
    cluster: InstallationArgs,
    /// The files that `serve --policies` loads beside the cluster's
    #[arg(long, value_name = "PATH")]
    policies: Vec<PathBuf>,
    /// The namespace whose PolicyExceptions count, or * for all [default: none]
    #[arg(long, value_name = "NAME", value_parser = exception_scope)]
    exception_namespace: Option<ExceptionScope>,
    /// The form of the output
    #[arg(long, short, value_parser = ["text", "json"], default_value = "text")]
    output: String,
    #[command(flatten, next_help_heading = "Judging, as for serve")]
    judging: JudgingArgs,
}

/// Start the background work that has waited since an upgrade
#[derive(clap::Args)]
struct ApproveCommand {
    /// A policy as `plan` names it, or cleanup.kyverno.io/ttl [default: everything]
    #[arg(value_name = "POLICY")]
    names: Vec<String>,
    #[command(flatten)]
    cluster: InstallationArgs,
}

impl BackgroundCommand {
    pub(super) async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        match &self.action {
            Action::Plan(plan) => plan.run(notes).await,
            Action::Approve(approve) => approve.run().await,
        }
    }
}

async fn stored_policies(api: &Api) -> Result<Vec<(Key, Value)>, InputError> {
    let mut all = Vec::new();
    for kind in PolicyKind::ALL {
        let documents = stored::custom(api, kind.group(), kind.plural()).await?;
        all.extend(documents.into_iter().map(|it| (key_of(kind, &it), it)));
    }
    Ok(all)
}

impl PlanCommand {
    async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let (api, namespace) = (self.cluster.connect().await?, &self.cluster.namespace);
        let upgrade = Upgrade::read(&api, namespace).await?.unwrap_or_default();
        let (options, selector) = (self.judging.options(), self.judging.selector());
        let mut all = BTreeMap::new();
        for (key, document) in stored_policies(&api).await? {
            if selector.takes(&document) {
                let origin = PolicyOrigin::Cluster(created(&document));
                all.insert(key, (policy::compile(&document, &options), origin));
            }
        }
        let files = input::compile(&self.judging, input::read(&self.policies)?, notes)?;
        all.extend((files.into_iter()).map(|it| (it.key().clone(), (it, PolicyOrigin::File))));
        let exceptions = self.exception_namespace.clone().unwrap_or_default();
        all.retain(|_, (compiled, _)| exceptions.ignores(compiled).is_none());
        let set = PolicySet::new(all.values().map(|(compiled, _)| compiled.clone()));
        if upgrade.is_pending() && !upgrade.files.is_empty() && self.policies.is_empty() {
            notes.push(
                "kubegate also runs policies from files; give them with --policies".to_owned(),
            );
        }

        let keys = set.background_rules().map(|it| it.policy.key());
        let is_held = |key: &&Key| (all.get(key)).is_some_and(|(_, it)| upgrade.holds(key, *it));
        let mut waiting = Vec::from_iter(keys.filter(is_held).map(full_name));
        waiting.dedup();
        waiting.extend(upgrade.holds_ttl(None).then(|| TTL.to_owned()));
        let plan = Plan::of(&api, &self.judging, namespace, &set, Extent::Installation).await?;
        console::print(&match self.output.as_str() {
            "json" => format!("{:#}\n", json!({"waiting": waiting, "plan": plan})),
            _ if waiting.is_empty() => format!("Nothing waits for approval.\n\n{}", plan.text()),
            _ => {
                let names = printable(&waiting.join(", "));
                format!("Waiting for approval: {names}\n\n{}", plan.text())
            }
        })?;
        Ok(plan.errors.is_empty())
    }
}

impl ApproveCommand {
    async fn run(&self) -> CommandResult {
        let (api, namespace) = (self.cluster.connect().await?, &self.cluster.namespace);
        let upgrade = Upgrade::read(&api, namespace).await?.ok_or_else(|| {
            InputError(format!(
                "no kubegate with background work has run in the namespace {namespace}; \
                 upgrade it first, or give --namespace"
            ))
        })?;
        if !upgrade.is_pending() {
            return console::print("nothing waits for approval\n").map(|()| true);
        }
        let mut names = self.names.clone();
        if names.is_empty() {
            names.push(ALL.to_owned());
        }
        let is_word = |name: &String| [ALL, TTL].contains(&name.as_str());
        if !names.iter().all(is_word) {
            let stored = stored_policies(&api).await?;
            let mut known = upgrade.files;
            known.extend(stored.iter().map(|(key, _)| full_name(key)));
            for name in names.iter().filter(|name| !is_word(name)) {
                let is_bare = |it: &&String| it.split_once('/').unzip().1 == Some(name);
                let deletes = |it: &&String| {
                    let kind = it.split('/').next();
                    (PolicyKind::ALL.iter()).any(|it| it.deletes() && kind == Some(it.kind()))
                };
                if let Some(full) = known.iter().filter(is_bare).find(deletes) {
                    return Err(InputError(format!(
                        "{full} deletes, so nothing was approved; give the kind with the name"
                    )));
                }
                let is_meant = |it: &String| it == name || is_bare(&it);
                if !known.iter().any(is_meant) {
                    return Err(InputError(format!(
                        "there is no policy {name}, so nothing was approved; `kubegate background plan` lists the names"
                    )));
                }
            }
        }
        Upgrade::approve(&api, namespace, &names).await?;
        let shown = |name: &String| match name.as_str() {
            ALL => "approved: everything\n".to_owned(),
            name => format!("approved: {name}\n"),
        };
        console::print(&String::from_iter(names.iter().map(shown)))?;
        Ok(true)
    }
}

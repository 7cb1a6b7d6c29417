//! `kubegate exception`: prints a PolicyException for one workload. It stores nothing.

mod named;
mod workload;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use self::named::NamedPolicy;
use self::workload::Workload;
use super::cluster_access::ContextArgs;
use super::console::{self, CommandResult};
use super::flags;
use super::objects::{NamespaceArgs, ObjectArgs, Objects, within};
use crate::admission::policies::ExceptionScope;
use crate::cluster::catalog::ApiResource;
use crate::cluster::heartbeat::{self, Instance};
use crate::k8s::attributes::Operation;
use crate::k8s::documents::InputError;
use crate::k8s::names::is_dns_subdomain;
use crate::k8s::pointer::text;
use crate::k8s::support::digest;
use crate::k8s::yaml;
use crate::policy::{Policy, PolicyKind, Rule, ttl};

const LONGEST: SignedDuration = SignedDuration::from_hours(24 * 3650);

/// Print a PolicyException that covers one workload and its Pods, for a while
#[derive(clap::Args)]
#[command(
    after_help = "It stores nothing. Exits 0 once it has printed, and otherwise 2.

Examples:
  kubegate exception deploy/api -n shop --policy require-limits --for 7d | kubectl apply -f -
  kubegate exception cronjob/backup --policy pod-security --rule host-path --for 12h --reason INC-1234"
)]
pub(super) struct ExceptionCommand {
    #[command(flatten)]
    object: ObjectArgs,
    #[command(flatten)]
    namespace: NamespaceArgs,
    /// The policy: NAME, or KIND/NAME if that is not enough. Repeatable
    #[arg(long = "policy", value_name = "NAME", required = true, value_delimiter = ',', value_parser = flags::policy)]
    policies: Vec<String>,
    /// Only this rule and its autogen copies. Repeatable [default: every rule for the workload]
    #[arg(long = "rule", value_name = "NAME")]
    rules: Vec<String>,
    /// How long from now, such as 12h, 7d or 2w
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: SignedDuration,
    /// Why; it is kept in an annotation
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Where to put it [default: where kubegate counts exceptions, or else beside the workload]
    #[arg(long, value_name = "NAME", value_parser = flags::exception_scope)]
    exception_namespace: Option<ExceptionScope>,
    /// kubegate's own namespace
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = flags::namespace)]
    kubegate_namespace: String,
    /// The form of the output
    #[arg(long, short, value_enum, default_value = "yaml")]
    output: ExceptionFormat,
    #[command(flatten)]
    cluster: ContextArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ExceptionFormat {
    Yaml,
    Json,
}

fn length(text: &str) -> Result<SignedDuration, &'static str> {
    let length =
        ttl::lifetime(text).filter(|it| (SignedDuration::from_secs(1)..=LONGEST).contains(it));
    length.ok_or("expected a second to ten years, with a unit, such as 12h, 7d or 2w")
}

impl ExceptionCommand {
    pub(super) async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let (kind, name) = self.object.kind_and_name()?;
        if !name
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || "-._:@".contains(it))
        {
            return Err(InputError(format!(
                "{name:?} is not the name of one object"
            )));
        }
        let objects = Objects::connect(&self.cluster).await?;
        let (served, given) = (
            objects.resolve(kind)?,
            self.namespace.namespace(&objects.context),
        );
        let given = flags::namespace(given)
            .map_err(|it| InputError(format!("the context's namespace: {it}")))?;
        let collection = within(served, &given);
        let workload = Workload {
            group: &served.group,
            kind: &served.kind,
            namespace: collection.namespace,
            name,
        };
        let path = Vec::from_iter(
            [workload.namespace, name]
                .into_iter()
                .filter(|it| !it.is_empty()),
        );
        let title = format!("{} {}", served.kind, path.join("/"));
        match objects.api.find::<Value>(&collection.item(name)).await {
            Ok(None) => notes.push(format!(
                "{title} does not exist yet; the exception will cover it"
            )),
            Ok(Some(live)) if live.pointer("/metadata/ownerReferences/0").is_some() => {
                let owner = |field| text(&live, &format!("/metadata/ownerReferences/0/{field}"));
                let (kind, name) = (owner("kind"), owner("name"));
                notes.push(format!(
                    "{title} belongs to {kind} {name}, which the exception does not cover"
                ));
            }
            // Nothing of it is needed, so neither is the right to read it.
            _ => {}
        }
        let dependents = workload.dependents();
        let kinds = dependents
            .iter()
            .filter_map(|it| objects.of_kind(it.api_version, it.kind));
        let kinds = Vec::from_iter(kinds.chain([served]));
        let home = self.home(&objects, &given, notes).await;
        let end = Timestamp::from_second(Timestamp::now().as_second() + self.length.as_secs());
        let end = end.map_err(|error| InputError(error.to_string()))?;

        let (mut documents, mut unused) = (Vec::new(), BTreeSet::from_iter(&self.rules));
        for name in BTreeSet::from_iter(&self.policies) {
            let places = (workload.namespace, self.kubegate_namespace.as_str());
            let (api_version, mut spec, policy) = match named::find(&objects, name, places, notes)
                .await?
            {
                NamedPolicy::Unread(name) => {
                    let copies =
                        |rule| ["", "autogen-", "autogen-cronjob-"].map(|it| format!("{it}{rule}"));
                    let mut rules = Vec::from_iter(self.rules.iter().flat_map(copies));
                    rules.extend(self.rules.is_empty().then(|| "*".to_owned()));
                    unused.clear();
                    (
                        "kyverno.io/v2".to_owned(),
                        classic(&workload, &name, &rules),
                        name,
                    )
                }
                NamedPolicy::Read(policy) => {
                    unused.retain(|name| !policy.rules().iter().any(|it| *it.name == ***name));
                    let (api_version, spec) = self.spec(&objects, &policy, &workload, &kinds)?;
                    // Policies of two kinds may share a name, and each needs its own exception.
                    let key = policy.key();
                    let name = match key.kind {
                        PolicyKind::ClusterPolicy => key.name.clone(),
                        kind => format!("{}.{}", kind.kind(), key.name),
                    };
                    (api_version, spec, name)
                }
            };
            if spec.get("policyRefs").is_some() {
                json_patch::merge(&mut spec, &json!({"expiresAt": end.to_string()}));
            }
            let mut document = json!({
                "apiVersion": api_version, "kind": "PolicyException",
                "metadata": {
                    "name": self.name(&workload, &policy), "namespace": home,
                    // A time and not a duration, which would start again if the object were made anew.
                    "labels": {ttl::LABEL: end.strftime("%Y-%m-%dT%H%M%SZ").to_string()},
                },
                "spec": spec,
            });
            if let Some(reason) = &self.reason {
                let metadata = json!({"annotations": {"kubernetes.io/description": reason}});
                json_patch::merge(&mut document, &json!({"metadata": metadata}));
            }
            documents.push(document);
        }
        if let Some(rule) = unused.first() {
            return Err(InputError(format!(
                "no policy that is given has a rule named {rule:?}"
            )));
        }
        console::print(&match (self.output, documents.as_slice()) {
            (ExceptionFormat::Yaml, all) => {
                Vec::from_iter(all.iter().map(yaml::to_string)).join("---\n")
            }
            (ExceptionFormat::Json, [one]) => format!("{one:#}\n"),
            (ExceptionFormat::Json, all) => format!(
                "{:#}\n",
                json!({"apiVersion": "v1", "kind": "List", "items": all})
            ),
        })?;
        Ok(true)
    }

    /// With the `apiVersion` that goes with it.
    fn spec(
        &self,
        objects: &Objects,
        policy: &Policy,
        workload: &Workload,
        kinds: &[&ApiResource],
    ) -> Result<(String, Value), InputError> {
        let key = policy.key();
        let refusal = |why: &str| InputError(format!("{} {key} {why}", key.kind.kind()));
        if key.kind.deletes() && !key.kind.is_cel() {
            return Err(refusal("takes no exceptions; add an `exclude` to it"));
        }
        if key.kind.is_cel() && !self.rules.is_empty() {
            return Err(refusal("can only be lifted whole; leave out --rule"));
        }
        // A rule may name any version.
        let is_among = |it: &&ApiResource| {
            it.subresource.is_empty()
                && kinds
                    .iter()
                    .any(|own| (&own.group, &own.kind) == (&it.group, &it.kind))
        };
        let targets = objects.served.iter().filter(is_among);
        let targets = Vec::from_iter(targets.map(|it| it.target(Operation::Create)));
        let is_wanted = |rule: &&Rule| {
            let is_meant =
                |name: &String| [&*rule.name, policy.written_name(rule)].contains(&name.as_str());
            (self.rules.is_empty() || self.rules.iter().any(is_meant))
                && (rule.matches.kinds()).any(|kind| targets.iter().any(|it| kind.matches(it)))
        };
        let rules = Vec::from_iter(policy.rules().iter().filter(is_wanted));
        if rules.is_empty() {
            let written =
                BTreeSet::from_iter(policy.rules().iter().map(|it| policy.written_name(it)));
            return Err(refusal(&match self.rules.is_empty() {
                true => format!("has no rule for a {}", workload.kind),
                false => format!(
                    "has no such rule for a {}; its rules are {}",
                    workload.kind,
                    Vec::from_iter(written).join(", ")
                ),
            }));
        }
        let group = key.kind.group();
        let mut served = objects.served.iter();
        let served = served.find(|it| it.group == group && it.resource == "policyexceptions");
        let served = served.ok_or_else(|| {
            InputError(format!(
                "the cluster lacks the CRD policyexceptions.{group}"
            ))
        })?;
        let spec = if key.kind.is_cel() {
            let mut filters = rules.iter().flat_map(|it| &it.matches.filters);
            let deletes = filters
                .any(|it| it.operations.is_empty() || it.operations.contains(&Operation::Delete));
            let mut spec = json!({"policyRefs": [{"name": key.name, "kind": key.kind.kind()}]});
            json_patch::merge(&mut spec, &workload.cel(deletes));
            spec
        } else {
            // A rule that pins images has the name of the one that verifies them.
            let mut seen = BTreeSet::new();
            let names = rules.iter().map(|it| it.name.to_string());
            classic(
                workload,
                &key.to_string(),
                &Vec::from_iter(names.filter(|it| seen.insert(it.clone()))),
            )
        };
        Ok((format!("{group}/{}", served.version), spec))
    }

    /// The same for the same grant, so that a new one extends it, and another for any other.
    fn name(&self, workload: &Workload, policy: &str) -> String {
        let parts = [workload.namespace, workload.kind, workload.name, policy].into_iter();
        let parts = parts.chain(BTreeSet::from_iter(self.rules.iter().map(String::as_str)));
        let name = Vec::from_iter(parts.filter(|it| !it.is_empty()))
            .join(".")
            .to_lowercase();
        match is_dns_subdomain(&name) {
            true => name,
            false => format!("{}-{:016x}", workload.kind.to_lowercase(), digest(&name)),
        }
    }

    /// The namespace for the exception. A note says if it would not count there.
    async fn home(&self, objects: &Objects, beside: &str, notes: &mut Vec<String>) -> String {
        let own = &self.kubegate_namespace;
        let scopes = match heartbeat::read(&objects.api, own).await {
            Ok(all) => {
                let running = all.into_values().filter(Instance::is_running);
                let scopes = Vec::from_iter(running.filter_map(|it| ExceptionScope::of(&it)));
                Some(scopes)
                    .filter(|it| !it.is_empty())
                    .ok_or(format!("no kubegate in the namespace {own} says so"))
            }
            Err(error) => Err(error.to_string()),
        };
        let scopes = scopes.unwrap_or_else(|cause| {
            notes.push(format!(
                "cannot see where exceptions count: {cause}. kubectl will warn if this one does not"
            ));
            Vec::new()
        });
        let home = match self.exception_namespace.as_ref().or(scopes.first()) {
            Some(ExceptionScope::Namespace(name)) => name.as_str(),
            _ => beside,
        };
        let reason = scopes.iter().find_map(|it| it.leaves_out(Some(home)));
        notes.extend(reason.map(|reason| {
            format!(
                "this exception will have no effect: {reason}. For it to count, an administrator can give \
                 `kubegate serve` --exception-namespace={home}, or set the Helm value exceptionNamespace"
            )
        }));
        home.to_owned()
    }
}

fn classic(workload: &Workload, policy: &str, rules: &[String]) -> Value {
    let mut spec = json!({"exceptions": [{"policyName": policy, "ruleNames": rules}]});
    json_patch::merge(&mut spec, &workload.classic());
    spec
}

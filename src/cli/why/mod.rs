//! `kubegate why`.

mod events;
mod trial;
mod violations;

use serde::Serialize;
use serde_json::{Value, json};

use super::cluster_access::ContextArgs;
use super::console::{self, CommandResult};
use super::flags::exception_scope;
use super::judging::JudgingArgs;
use super::objects::{NamespaceArgs, ObjectArgs, Objects, within};
use super::stored_policies::StoredPolicies;
use super::text::{BOLD, GREEN, RED, YELLOW, paint, printable};
use crate::admission::policies::ExceptionScope;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::ApiResource;
use crate::k8s::collection::api_version;
use crate::k8s::documents::InputError;
use crate::k8s::pod_controllers::PodController;
use crate::k8s::reference::ObjectReference;
use crate::k8s::yaml;
use events::WarningEvent;
use trial::Trial;
use violations::Violation;

const EXAMPLES: &str = "\
Examples:
  kubegate why deploy/api
  kubegate why cronjob nightly -n shop -o json

Exit code: 0 when nothing blocks it, 1 when something does, 2 on bad input or when your rights do not tell.";

/// Say what blocks a workload, and what to change
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Why {
    #[command(flatten)]
    object: ObjectArgs,
    #[command(flatten)]
    namespace: NamespaceArgs,
    /// The namespace whose PolicyExceptions in the cluster count, or * for all [default: none]
    #[arg(long, value_name = "NAME", value_parser = exception_scope)]
    exception_namespace: Option<ExceptionScope>,
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: WhyFormat,
    #[command(flatten)]
    cluster: ContextArgs,
    #[command(flatten, next_help_heading = "Judging")]
    judging: JudgingArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum WhyFormat {
    Text,
    Json,
    Yaml,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    object: ObjectReference,
    exists: bool,
    /// `None` where the user's rights do not tell.
    blocked: Option<bool>,
    /// `None` where the user may make none.
    dry_run: Option<Trial>,
    violations: Vec<Violation>,
    events: Vec<WarningEvent>,
    /// What could not be seen or tried.
    notes: Vec<String>,
}

impl Why {
    pub(super) async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        let (kind, name) = self.object.kind_and_name()?;
        let objects = Objects::connect(&self.cluster).await?;
        let served = objects.resolve(kind)?;
        let collection = within(served, self.namespace.namespace(&objects.context));
        let stored: Option<Value> = objects.api.find(&collection.item(name)).await?;
        let version = api_version(&served.group, &served.version);
        let named = ObjectReference::new(&version, &served.kind, collection.namespace, name);
        let mut answer = Answer {
            object: stored.as_ref().map_or(named, ObjectReference::to),
            exists: stored.is_some(),
            ..Answer::default()
        };
        answer.events = events::about(&objects, &answer.object, &mut answer.notes).await;
        let was_blocked = answer.events.iter().any(|event| event.tells_of_a_denial);
        match &stored {
            Some(object) => self.examine(&objects, served, object, &mut answer).await?,
            None if was_blocked => {}
            None => {
                return Err(InputError(format!(
                    "{} was not found\nA create that is denied leaves nothing behind; `kubegate apply --cluster -r FILE` says why a manifest is denied",
                    answer.title()
                )));
            }
        }
        let is_still_so = was_blocked && stored.as_ref().is_none_or(may_lack_pods);
        answer.blocked = answer.blocked.or(is_still_so.then_some(true));
        notes.extend_from_slice(&answer.notes);
        console::print(&match self.output {
            WhyFormat::Text => answer.text(console::has_colour(&std::io::stdout())),
            WhyFormat::Json => format!("{:#}\n", json!(answer)),
            WhyFormat::Yaml => yaml::to_string(&json!(answer)),
        })?;
        let unknown =
            || InputError("with your rights, it cannot be told whether it is blocked".into());
        answer.blocked.map(|it| !it).ok_or_else(unknown)
    }

    async fn examine(
        &self,
        objects: &Objects,
        served: &ApiResource,
        object: &Value,
        answer: &mut Answer,
    ) -> Result<(), InputError> {
        let notes = &mut answer.notes;
        answer.dry_run = Trial::of(&objects.api, served, object, notes).await?;
        let (source, exceptions) = ((&objects.api, &*objects.served), &self.exception_namespace);
        let namespaces = [answer.object.namespace.as_str()].into();
        let policies = StoredPolicies::read(
            source,
            &self.judging,
            exceptions.as_ref(),
            &namespaces,
            notes,
        )
        .await;
        let policies = or_note(policies, "the policies", notes).unwrap_or(StoredPolicies {
            compiled: Vec::new(),
            is_partial: true,
        });
        let judged = violations::judged(
            &objects.api,
            &self.judging,
            policies.compiled,
            served,
            object,
        )?;
        answer.violations = violations::with_reported(objects, &answer.object, judged, notes).await;
        // The server knows every policy and exception, so its verdict outranks ours.
        answer.blocked = match &answer.dry_run {
            Some(trial) => Some(trial.refusal.is_some()),
            None if answer.violations.iter().any(|it| it.blocks) => Some(true),
            None => (!policies.is_partial).then_some(false),
        };
        for violation in &mut answer.violations {
            violation.blocks &= answer.blocked == Some(true);
        }
        Ok(())
    }
}

/// An Event outlives the denial that it tells of.
fn may_lack_pods(object: &Value) -> bool {
    let count = |at| object.pointer(at).and_then(Value::as_u64);
    let has_all = count("/spec/replicas").is_some_and(|wanted| {
        let made = count("/status/updatedReplicas").or(count("/status/replicas"));
        made.unwrap_or(0) >= wanted
    });
    PodController::of_object(object).is_some() && !has_all
}

/// One source that fails must not hide what the others say.
fn or_note<T>(read: Result<T, ApiError>, what: &str, notes: &mut Vec<String>) -> Option<T> {
    let note = |error| notes.push(format!("could not see {what}: {error}"));
    read.map_err(note).ok()
}

impl Answer {
    fn title(&self) -> String {
        printable(&format!("{} {}", self.object.kind, self.object.path()))
    }

    fn text(&self, colour: bool) -> String {
        let (style, verdict) = match self.blocked {
            Some(true) if !self.exists => (RED, "does not exist, and its creation was denied"),
            Some(true) => (RED, "is blocked"),
            Some(false) => (GREEN, "is not blocked by any policy"),
            None => (YELLOW, "may be blocked by policies that you cannot see"),
        };
        let mut page = format!("{} {}\n", self.title(), paint(colour, style, verdict));
        let mut section = |heading: &str, body: String| {
            if !body.is_empty() {
                page += &format!("\n{}\n", paint(colour, BOLD, heading));
                let lines = body.lines().filter(|line| !line.trim().is_empty());
                page.extend(lines.map(|line| format!("  {}\n", printable(line.trim_end()))));
            }
        };
        let mut refusal = "";
        if let Some(trial) = &self.dry_run {
            refusal = trial.refusal.as_deref().unwrap_or_default();
            section(
                &format!("The server refuses {}:", trial.of),
                refusal.to_owned(),
            );
        }
        let untold = self.violations.iter().filter(|it| !it.is_told_by(refusal));
        let (blocking, others): (Vec<&Violation>, Vec<_>) = untold.partition(|it| it.blocks);
        let listed = |all: Vec<&Violation>| String::from_iter(all.iter().map(|it| it.text()));
        section("Rules that block it:", listed(blocking));
        section("Violations on record:", listed(others));
        let events = self.events.iter().map(WarningEvent::text);
        section("Warning Events, the latest first:", events.collect());
        page
    }
}

//! `kubegate pause` and `kubegate resume`.

mod change;

use std::time::Duration;

use super::cluster_access::InstallationArgs;
use super::console::{self, CommandResult};
use super::flags::{self, interval};
use super::text::printable;
use crate::admission::pause::stored::MAX_NAMES;
use crate::admission::pause::{LONGEST, Pause, PauseState};
use crate::cluster::api::Api;
use crate::k8s::documents::InputError;
use crate::policy::PauseScope;

/// Suspend enforcement for a while, on every path: all of it, or some policies or namespaces
#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 once it has taken effect, 1 if it is stored but has not, and 2 if it is not stored.

Examples:
  kubegate pause --for 30m --reason 'INC-1234: the registry policy blocks the fix'
  kubegate pause --for 1h --reason INC-1234 --policy allowed-registries -n shop"
)]
pub(super) struct PauseCommand {
    /// How long from now, up to 24h; it replaces a pause in force
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Duration,
    /// Why; every writer is shown this
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: String,
    /// Only this policy: NAME, NAMESPACE/NAME or KIND/NAME. Repeatable [default: all]
    #[arg(long = "policy", value_name = "NAME", value_delimiter = ',', value_parser = flags::policy)]
    policies: Vec<String>,
    /// Only in this namespace. Repeatable [default: all]
    #[arg(short = 'n', long = "in-namespace", value_name = "NAME", value_delimiter = ',', value_parser = flags::namespace)]
    namespaces: Vec<String>,
    #[command(flatten)]
    common: WaitArgs,
}

/// End a pause before its time
#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 once it has taken effect, 1 if it has not yet, and 2 if the pause could not be removed.

Example:
  kubegate resume"
)]
pub(super) struct ResumeCommand {
    #[command(flatten)]
    common: WaitArgs,
}

#[derive(clap::Args)]
struct WaitArgs {
    /// How long to wait for it to take effect
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = interval)]
    wait: Duration,
    #[command(flatten)]
    cluster: InstallationArgs,
}

fn length(text: &str) -> Result<Duration, String> {
    Some(interval(text)?)
        .filter(|length| *length <= LONGEST.unsigned_abs())
        .ok_or_else(|| format!("a pause lasts at most {LONGEST:#}"))
}

fn reason(text: &str) -> Result<String, &'static str> {
    match printable(text).trim() {
        "" => Err("expected some words"),
        reason => Ok(reason.to_owned()),
    }
}

fn say(line: &str) -> Result<(), InputError> {
    console::print(&format!("{line}\n"))
}

impl PauseCommand {
    pub(super) async fn run(&self) -> CommandResult {
        let WaitArgs { wait, cluster } = &self.common;
        let scope = PauseScope {
            policies: self.policies.iter().cloned().collect(),
            namespaces: self.namespaces.iter().cloned().collect(),
        };
        if scope.policies.len().max(scope.namespaces.len()) > MAX_NAMES {
            return Err(InputError(format!(
                "a pause names at most {MAX_NAMES} policies, and as many namespaces"
            )));
        }
        if scope.namespaces.contains(&cluster.namespace) {
            let problem = "-n names a namespace to pause, and no policy applies in kubegate's own";
            return Err(InputError(problem.to_owned()));
        }
        let api = cluster.connect().await?;
        for name in &scope.namespaces {
            if let Ok(None) = api
                .find::<serde_json::Value>(&format!("/api/v1/namespaces/{name}"))
                .await
            {
                console::tell("warning", &format!("there is no namespace {name}"));
            }
        }
        let before = PauseState::read(&api, &cluster.namespace)
            .await
            .unwrap_or_default();
        let pause = change::store(&api, &cluster.namespace, self.length, &self.reason, scope).await;
        let pause = pause.map_err(|error| InputError(format!("cannot pause: {error}")))?;
        say(&format!("stored: {pause}"))?;
        if let Some(before) = before
            .in_force()
            .filter(|it| pause.is_partial() && it.scope != pause.scope)
        {
            console::tell(
                "warning",
                &format!("this ends the pause that was in force: {before}"),
            );
        }
        let timeout = self.length.min(*wait);
        self.common
            .report(&api, Some(&pause), pause.is_partial(), timeout)
            .await
    }
}

impl ResumeCommand {
    pub(super) async fn run(&self) -> CommandResult {
        let WaitArgs { wait, cluster } = &self.common;
        let api = cluster.connect().await?;
        let before = change::remove(&api, &cluster.namespace).await;
        let before = before.map_err(|error| InputError(format!("cannot resume: {error}")))?;
        match before.in_force() {
            Some(pause) => say(&format!("removed: {pause}"))?,
            None => say("no pause was in force")?,
        }
        let was_partial = before.in_force().is_some_and(Pause::is_partial);
        self.common.report(&api, None, was_partial, *wait).await
    }
}

impl WaitArgs {
    async fn report(
        &self,
        api: &Api,
        pause: Option<&Pause>,
        is_partial: bool,
        timeout: Duration,
    ) -> CommandResult {
        let progress =
            change::await_effect(api, &self.cluster.namespace, pause, is_partial, timeout).await;
        progress.done.iter().try_for_each(|line| say(line))?;
        console::tell("warning", &progress.warnings.join("\n"));
        console::tell("error", &progress.pending.join("\n"));
        Ok(progress.pending.is_empty())
    }
}

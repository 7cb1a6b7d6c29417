//! `kubegate pause` and `kubegate resume`.

mod change;

use std::time::Duration;

use jiff::Timestamp;

use super::cluster_access::InstallationArgs;
use super::console::{self, CommandResult};
use super::flags::interval;
use super::text::printable;
use crate::admission::pause::{LONGEST, PauseState};
use crate::cluster::api::Api;
use crate::k8s::documents::InputError;

/// Suspend enforcement on every path and every replica, for a while
#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 once it has taken effect, 1 if it is stored but has not, and 2 if it is not stored.

Example:
  kubegate pause --for 30m --reason 'INC-1234: the registry policy blocks the fix'"
)]
pub(super) struct PauseCommand {
    /// How long from now, up to 24h; it replaces a pause in force
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Duration,
    /// Why; every writer is shown this
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: String,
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
        let api = cluster.connect().await?;
        let pause = change::store(&api, &cluster.namespace, self.length, &self.reason).await;
        let pause = pause.map_err(|error| InputError(format!("cannot pause: {error}")))?;
        say(&format!("stored: {pause}"))?;
        let timeout = self.length.min(*wait);
        self.common.report(&api, Some(pause.until), timeout).await
    }
}

impl ResumeCommand {
    pub(super) async fn run(&self) -> CommandResult {
        let WaitArgs { wait, cluster } = &self.common;
        let api = cluster.connect().await?;
        match change::remove(&api, &cluster.namespace).await {
            Ok(PauseState::Paused(pause)) => say(&format!("removed: {pause}"))?,
            Ok(_) => say("no pause was in force")?,
            Err(error) => return Err(InputError(format!("cannot resume: {error}"))),
        }
        self.common.report(&api, None, *wait).await
    }
}

impl WaitArgs {
    async fn report(
        &self,
        api: &Api,
        until: Option<Timestamp>,
        timeout: Duration,
    ) -> CommandResult {
        let progress = change::await_effect(api, &self.cluster.namespace, until, timeout).await;
        progress.done.iter().try_for_each(|line| say(line))?;
        console::tell("warning", &progress.warnings.join("\n"));
        console::tell("error", &progress.pending.join("\n"));
        Ok(progress.pending.is_empty())
    }
}

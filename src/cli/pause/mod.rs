//! `kubegate pause` and `kubegate resume`.

mod change;

use std::process::ExitCode;
use std::time::Duration;

use jiff::Timestamp;

use super::cluster_access::ClusterAccess;
use super::console::{self, Conclusion};
use super::reporting::interval;
use crate::admission::pause::{LONGEST, State};
use crate::cluster::api::Api;
use crate::k8s::documents::InputError;

/// Suspend enforcement on every path and every replica, for a while
#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 once it has taken effect, 1 if it is stored but has not, and 2 if it is not stored.

Example:
  kubegate pause --for 30m --reason 'INC-1234: the registry policy blocks the fix'"
)]
pub(super) struct Pause {
    /// How long from now, up to 24h; it replaces a pause in force
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Duration,
    /// Why; every writer is shown this
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: String,
    #[command(flatten)]
    common: Common,
}

/// End a pause before its time
#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 once it has taken effect, 1 if it has not yet, and 2 if the pause could not be removed.

Example:
  kubegate resume"
)]
pub(super) struct Resume {
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// How long to wait for it to take effect
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = interval)]
    wait: Duration,
    #[command(flatten)]
    cluster: ClusterAccess,
}

fn length(text: &str) -> Result<Duration, String> {
    Some(interval(text)?)
        .filter(|length| *length <= LONGEST.unsigned_abs())
        .ok_or_else(|| format!("a pause lasts at most {LONGEST:#}"))
}

fn reason(text: &str) -> Result<String, String> {
    let reason = text.replace(char::is_control, " ").trim().to_owned();
    (Some(reason).filter(|reason| !reason.is_empty()))
        .ok_or_else(|| "expected some words".to_owned())
}

fn say(line: &str) -> Result<(), InputError> {
    console::print(std::io::stdout(), &format!("{line}\n"))
}

impl Pause {
    pub(super) fn run(self) -> ExitCode {
        let (common, cluster) = (&self.common, &self.common.cluster);
        let pause = async |api: &Api| {
            let pause = change::store(api, &cluster.namespace, self.length, &self.reason)
                .await
                .map_err(|error| InputError(format!("cannot pause: {error}")))?;
            say(&format!("stored: {pause}"))?;
            let patience = common.wait.min(self.length);
            common.report(api, Some(pause.until), patience).await
        };
        console::finish(|_| cluster.with_api(pause)?)
    }
}

impl Resume {
    pub(super) fn run(self) -> ExitCode {
        let (common, cluster) = (&self.common, &self.common.cluster);
        let resume = async |api: &Api| {
            let removed = change::remove(api, &cluster.namespace)
                .await
                .map_err(|error| InputError(format!("cannot resume: {error}")))?;
            say(&match removed {
                State::Paused(pause) => format!("removed: {pause}"),
                _ => "no pause was in force".to_owned(),
            })?;
            common.report(api, None, common.wait).await
        };
        console::finish(|_| cluster.with_api(resume)?)
    }
}

impl Common {
    async fn report(&self, api: &Api, until: Option<Timestamp>, patience: Duration) -> Conclusion {
        let progress = change::await_effect(api, &self.cluster.namespace, until, patience).await;
        progress.done.iter().try_for_each(|line| say(line))?;
        console::tell("warning", &progress.cautions.join("\n"));
        console::tell("error", &progress.pending.join("\n"));
        Ok(progress.pending.is_empty())
    }
}

//! `kubegate exec`.

use std::ffi::OsString;
use std::fs::{OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use serde_json::Value;
use tracing_subscriber::EnvFilter;
use url::Host;

use super::cluster_access::{ContextArgs, block_on};
use super::ephemeral_proxy::child::{self, SignalRelay};
use super::ephemeral_proxy::{self, EphemeralProxy};
use super::judging::JudgingArgs;
use super::{console, input, personal};
use crate::cluster::api::Api;
use crate::k8s::documents::InputError;
use crate::net::proxy_url;

/// The exit codes of `env` and `timeout`, which leave the low ones to the command.
pub(super) const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
/// These make Helm bypass the proxy, whatever `KUBECONFIG` says.
const OVERRIDES: [&str; 3] = ["HELM_KUBEAPISERVER", "HELM_KUBETOKEN", "HELM_KUBECAFILE"];
const EXAMPLES: &str = "\
Examples:
  kubegate exec --policies policies/ -- kubectl apply -f app.yaml
  kubegate exec --policies policies/ --context staging -- helm install shop ./chart
  kubegate exec --policies policies/ -- bash

Exit code: the command's own; 125 if kubegate fails, 126 if the command cannot run, 127 if it is not found.";

/// Run one command through a temporary proxy, with your own kubeconfig and rights
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Exec {
    /// A file or folder of policies and their exceptions
    #[arg(long, value_name = "PATH", required = true)]
    policies: Vec<PathBuf>,
    /// Log each decision
    #[arg(short, long)]
    verbose: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    source: ContextArgs,
    #[command(flatten, next_help_heading = "Judging")]
    judging: JudgingArgs,
}

impl Exec {
    pub(super) fn run(self) -> ExitCode {
        let level = if self.verbose { "info" } else { "warn" };
        tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(format!("off,kubegate={level}")))
            .with_target(false)
            .without_time()
            .with_ansi(console::has_colour(&io::stderr()))
            .with_writer(io::stderr)
            .init();
        match block_on(self.supervise()) {
            Ok(status) => child::end_as(status),
            Err(error) => {
                console::tell("error", &error.0);
                ExitCode::from(OWN_FAILURE)
            }
        }
    }

    async fn supervise(&self) -> Result<ExitStatus, InputError> {
        let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if let Some(name) = OVERRIDES.into_iter().find(is_set) {
            return Err(InputError(format!(
                "{name} would take Helm around the proxy; unset it, and use a kubeconfig"
            )));
        }
        let mut notes = Vec::new();
        let policies = input::policies_flag(&self.judging, &self.policies, &mut notes)?;
        notes.iter().for_each(|note| console::tell("warning", note));
        let files = self.source.files()?;
        let context = files.context(self.source.context.as_deref())?;
        let sessions = ephemeral_proxy::reach(&context).await?;
        let api = Api::new(sessions.clone());
        let parts = personal::proxy_parts(&self.judging, api, policies, None)?;
        let proxy = EphemeralProxy::start(parts, sessions, &context).await?;
        let ended = tokio::task::block_in_place(|| self.run_command(&proxy.kubeconfig));
        let status =
            ended.map_err(|error| InputError(format!("cannot run the command: {error}")))?;
        if !proxy.stop().await && status.success() {
            let note = "the command sent nothing through kubegate, so nothing was judged; it must use $KUBECONFIG";
            console::tell("warning", note);
        }
        Ok(status)
    }

    fn run_command(&self, kubeconfig: &Value) -> io::Result<ExitStatus> {
        let (program, arguments) = self.command.split_first().ok_or(ErrorKind::InvalidInput)?;
        let mut relay = SignalRelay::new()?;
        let folder = tempfile::Builder::new()
            .prefix("kubegate-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let file = folder.path().join("kubeconfig");
        let mut private = OpenOptions::new();
        private.write(true).create_new(true).mode(0o600);
        private
            .open(&file)?
            .write_all(kubeconfig.to_string().as_bytes())?;
        let started = Command::new(program)
            .args(arguments)
            .env("KUBECONFIG", &file)
            .env_remove("KUBEGATE_KUBECONFIG")
            .envs(proxy_url::variables_exempting(&Host::Ipv4(
                ephemeral_proxy::ADDRESS,
            )))
            // Clients keep a discovery cache for each port, and ours changes on every run.
            .env("KUBECACHEDIR", folder.path().join("cache"))
            .spawn();
        match started {
            Ok(child) => relay.wait(child),
            Err(error) => {
                console::tell("error", &format!("{}: {error}", program.display()));
                let code = match error.kind() {
                    ErrorKind::NotFound => NOT_FOUND,
                    _ => CANNOT_RUN,
                };
                Ok(ExitStatus::from_raw(code << 8))
            }
        }
    }
}

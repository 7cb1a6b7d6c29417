//! `kubegate doctor`: examines an installation from outside.
//!
//! What only a running kubegate knows, it publishes in two ConfigMaps in its own namespace.

mod backstop;
mod diagnosis;
mod exceptions;
mod kyverno;
mod migration;
mod paths;
mod pause;
mod policies;
mod preflight;
mod render;
mod replicas;
mod rights;
pub(super) mod stored;
mod webhook;

use serde::Serialize;

use super::cluster_access::InstallationArgs;
use super::console::{self, CommandResult};
use crate::admission::policies::PolicySelector;
use crate::cluster::service_calls::AllowedUrl;
use crate::k8s::allowed_calls::CalledResource;
use crate::k8s::documents::InputError;
use diagnosis::{CheckResults, Health, Installation, poll_until};
use preflight::InstallFlags;

/// Check an installation, and list which path enforces each rule
#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 when healthy, 1 when something is broken, and 2 when your rights do not show which, or on
bad input. With --preflight: 0 when an install is safe, 1 when it would start denying or mutate twice,
and 2 when that cannot be told.

Examples:
  kubegate doctor
  kubegate doctor --preflight --policy-selector engine=kubegate
  kubegate doctor --kubeconfig prod.kubeconfig --output json"
)]
pub(super) struct Doctor {
    #[command(flatten)]
    cluster: InstallationArgs,
    /// The form of the output
    #[arg(long, short, value_enum, default_value = "text")]
    output: DoctorFormat,
    /// List every rule, with its copies for Pod controllers
    #[arg(long, short)]
    verbose: bool,
    /// Say what an install would do with the cluster's policies and beside Kyverno; writes nothing
    #[arg(long, help_heading = "Before an install")]
    preflight: bool,
    /// For --preflight: the --policy-selector that you mean to install with
    #[arg(long, value_name = "LABELS", help_heading = "Before an install")]
    policy_selector: Option<PolicySelector>,
    /// For --preflight: each --allow-service-url that you mean to install with
    #[arg(long, value_name = "URL", help_heading = "Before an install")]
    allow_service_url: Vec<AllowedUrl>,
    /// For --preflight: each --allow-api-call that you mean to install with
    #[arg(long, value_name = "RESOURCE", help_heading = "Before an install")]
    allow_api_call: Vec<CalledResource>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DoctorFormat {
    Text,
    Json,
}

impl Doctor {
    pub(super) async fn run(&self, notes: &mut Vec<String>) -> CommandResult {
        if self.preflight {
            return self.run_preflight().await;
        }
        if self.policy_selector.is_some()
            || !self.allow_service_url.is_empty()
            || !self.allow_api_call.is_empty()
        {
            notes.push("--policy-selector, --allow-service-url and --allow-api-call are for --preflight; the running replicas' own count here".to_owned());
        }
        let api = self.cluster.connect().await?;
        let diagnosis = diagnosis::examine(&api, &self.cluster.namespace).await;
        self.print(&diagnosis, |it| render::text(it, self.verbose))?;
        if !diagnosis.healthy && !diagnosis.has(Health::Broken) {
            let problem = "too little could be seen to tell whether kubegate is healthy";
            return Err(InputError(problem.to_owned()));
        }
        Ok(diagnosis.healthy)
    }

    async fn run_preflight(&self) -> CommandResult {
        let flags = InstallFlags {
            selector: self.policy_selector.clone().unwrap_or_default(),
            allowed_services: self.allow_service_url.clone(),
            allowed_calls: self.allow_api_call.clone(),
        };
        let api = self.cluster.connect().await?;
        let (health, message) = diagnosis::server_version(&api).await;
        if health != Health::Ok {
            return Err(InputError(message));
        }
        let found = preflight::examine(&api, &flags).await;
        self.print(&found, preflight::render::text)?;
        if found.risks.is_empty() && !found.unread.is_empty() {
            let problem = "not everything could be read, so an install may not be safe";
            return Err(InputError(problem.to_owned()));
        }
        Ok(found.safe)
    }

    fn print<T: Serialize>(
        &self,
        found: &T,
        text: impl Fn(&T) -> String,
    ) -> Result<(), InputError> {
        console::print(&match self.output {
            DoctorFormat::Text => text(found),
            DoctorFormat::Json => format!("{:#}\n", serde_json::json!(found)),
        })
    }
}

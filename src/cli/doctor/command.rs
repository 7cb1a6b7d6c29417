//! `kubegate doctor`.

use std::process::ExitCode;

use super::preflight::{self, Intent};
use super::render;
use crate::admission::policies::PolicySelector;
use crate::cli::cluster_access::ClusterAccess;
use crate::cli::console::{self, Conclusion};
use crate::cli::doctor;
use crate::cluster::service_calls::AllowedUrl;
use crate::k8s::allowed_calls::ApiResource;
use crate::k8s::documents::InputError;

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
pub(crate) struct Doctor {
    #[command(flatten)]
    cluster: ClusterAccess,
    /// The form of the output
    #[arg(long, short, value_enum, default_value = "text")]
    output: Output,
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
    allow_api_call: Vec<ApiResource>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

impl Doctor {
    pub(crate) fn run(self) -> ExitCode {
        console::finish(|notes| {
            if self.preflight {
                return self.look_ahead();
            }
            if self.policy_selector.is_some()
                || !self.allow_service_url.is_empty()
                || !self.allow_api_call.is_empty()
            {
                notes.push("--policy-selector, --allow-service-url and --allow-api-call are for --preflight; the running replicas' own count here".to_owned());
            }
            let diagnosis = self
                .cluster
                .with_api(async |api| doctor::examine(api, &self.cluster.namespace).await)?;
            let page = match self.output {
                Output::Text => render::text(&diagnosis),
                Output::Json => format!("{:#}\n", serde_json::json!(diagnosis)),
            };
            console::print(std::io::stdout(), &page)?;
            if diagnosis.is_inconclusive() {
                let problem = "too little could be seen to tell whether kubegate is healthy";
                return Err(InputError(problem.to_owned()));
            }
            Ok(diagnosis.healthy)
        })
    }

    fn look_ahead(&self) -> Conclusion {
        let intent = Intent {
            selector: self.policy_selector.clone().unwrap_or_default(),
            allowed_services: self.allow_service_url.clone(),
            allowed_calls: self.allow_api_call.clone(),
        };
        let found = (self.cluster).with_api(async |api| preflight::examine(api, &intent).await)?;
        let found = found.map_err(InputError)?;
        let page = match self.output {
            Output::Text => preflight::render::text(&found),
            Output::Json => format!("{:#}\n", serde_json::json!(found)),
        };
        console::print(std::io::stdout(), &page)?;
        if found.risks.is_empty() && !found.unread.is_empty() {
            let problem = "not everything could be read, so an install may not be safe";
            return Err(InputError(problem.to_owned()));
        }
        Ok(found.safe)
    }
}

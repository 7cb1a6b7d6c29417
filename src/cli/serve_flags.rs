//! The flags of `kubegate serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use tower::BoxError;

use super::certificates::CertificateArgs;
use super::flags::{exception_scope, namespace};
use super::judging::JudgingArgs;
use super::logging::LogFormat;
use super::reporting::ReportArgs;
use crate::admission::backstop::Backstop;
use crate::admission::metrics::Metrics;
use crate::admission::pause::PauseSwitch;
use crate::admission::policies::{ExceptionScope, Policies};
use crate::admission::rights::Rights;
use crate::admission::triggers::Triggers;
use crate::admission::webhook::{self, Address};
use crate::cluster::api::Api;
use crate::controllers::migration;
use crate::proxy::Parts;

/// Run the proxy in front of an API server
#[derive(clap::Args)]
#[command(after_help = "Examples:
  kubegate serve --kubeconfig admin.kubeconfig --tls-name gate.example --listen :8443
  kubegate serve --kubeconfig admin.kubeconfig --tls-cert tls.crt --tls-key tls.key \\
    --client-ca cluster-ca.crt --policies examples/policies")]
pub(super) struct Serve {
    /// kubegate's own credentials and the API server's address [default: the Pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,
    /// Where clients reach the proxy
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443", value_parser = address)]
    pub(super) listen: SocketAddr,
    /// Where /healthz, /readyz and /metrics are served, in plain HTTP
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = address)]
    pub(super) admin_listen: SocketAddr,
    /// kubegate's own namespace, which policies do not apply to
    #[arg(long, value_name = "NAME", default_value = "kubegate", value_parser = namespace)]
    pub(super) namespace: String,
    /// Lead only while holding the Lease; false says that no other process serves this namespace
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub(super) leader_elect: bool,
    /// Seconds that open requests get to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    pub(super) shutdown_grace: u32,
    /// The form of log lines; RUST_LOG sets their level
    #[arg(long, value_enum, default_value = "text")]
    pub(super) log_format: LogFormat,
    #[command(flatten)]
    pub(super) certificates: CertificateArgs,
    #[command(flatten)]
    pub(super) policies: PolicyArgs,
    #[command(flatten)]
    pub(super) reporting: ReportArgs,
    #[command(flatten)]
    pub(super) webhook: WebhookArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Fallback webhook")]
pub(super) struct WebhookArgs {
    /// Turn the webhook on, and have the API server call it at this URL
    #[arg(long, value_name = "URL", group = "webhook_address", value_parser = Address::url)]
    webhook_url: Option<Address>,
    /// The same, through a Service in kubegate's own namespace
    #[arg(long, value_name = "NAME[:PORT]", group = "webhook_address", value_parser = Address::service)]
    webhook_service: Option<Address>,
    /// Where the webhook listens [default: 0.0.0.0:10250]
    #[arg(long, value_name = "ADDR", requires = "webhook_address", value_parser = address)]
    webhook_listen: Option<SocketAddr>,
    /// Know the API server by a client certificate from this authority [default: by a secret path]
    #[arg(long, value_name = "FILE", requires = "webhook_address")]
    pub(super) webhook_client_ca: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Policies")]
pub(super) struct PolicyArgs {
    /// A file or folder of policies to enforce beside the cluster's, reloaded on change
    #[arg(long = "policies", value_name = "PATH")]
    pub(super) paths: Vec<PathBuf>,
    /// The namespace whose PolicyExceptions count, or * for all [default: none]
    #[arg(long, value_name = "NAME", value_parser = exception_scope)]
    exception_namespace: Option<ExceptionScope>,
    /// Also have the API server enforce what it can by itself, as native admission policies
    #[arg(long)]
    backstop: bool,
    /// Remove the native policies of an earlier run with --backstop
    #[arg(long, conflicts_with = "backstop")]
    pub(super) remove_backstop: bool,
    /// At the start, create the policy and report CRDs that are missing; none is ever replaced
    #[arg(long)]
    install_crds: bool,
    /// Judge everything and change nothing: warn of what would happen. Outranks the webhook, backstop and reporting flags
    #[arg(long)]
    pub(super) observe: bool,
    /// On a first start, stay unready while a rule that kubegate cannot run would deny writes
    #[arg(long)]
    hold_first_start: bool,
    /// Start all the same, and let such rules deny what they match
    #[arg(long)]
    accept_unrunnable: bool,
    /// Start a policy that waits since an upgrade, as `kubegate background approve` does; * is all
    #[arg(long, value_name = "POLICY")]
    approve_background: Vec<String>,
    // Last, because the heading of its registry flags also holds for whatever follows.
    #[command(flatten)]
    judging: JudgingArgs,
}

/// Also takes `:8443` for every interface, and a host name.
fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let found = format!("{host}{text}").to_socket_addrs().ok();
    let lowest = found.and_then(Iterator::min);
    lowest.ok_or("expected HOST:PORT, such as 127.0.0.1:8443")
}

impl WebhookArgs {
    /// `None` when the webhook is off.
    pub(super) fn address(&self) -> Option<&Address> {
        self.webhook_url.as_ref().or(self.webhook_service.as_ref())
    }

    pub(super) fn listen(&self) -> SocketAddr {
        self.webhook_listen
            .unwrap_or(SocketAddr::from(([0, 0, 0, 0], webhook::DEFAULT_PORT)))
    }
}

impl PolicyArgs {
    pub(super) fn adoption(&self) -> migration::MigrationSettings {
        migration::MigrationSettings {
            holds_first_start: self.hold_first_start && !self.accept_unrunnable,
            installs_crds: self.install_crds,
            approved: self.approve_background.clone(),
            allowed_services: self.judging.allow_service_url.clone(),
        }
    }

    pub(super) fn parts(
        self,
        api: Api,
        own_namespace: &str,
        reporting: &ReportArgs,
    ) -> Result<Parts, BoxError> {
        let metrics = Arc::new(Metrics::new());
        let options = self.judging.options();
        let exceptions = self.exception_namespace.unwrap_or(ExceptionScope::Nowhere);
        let policies = Policies::new(options, exceptions, Arc::clone(&metrics));
        let cluster = self.judging.cluster(api, Some(own_namespace))?;
        let cluster = Arc::new(cluster.observing(self.observe));
        let policies = policies.of_cluster(Arc::clone(&cluster));
        let policies = Arc::new(policies.selecting(self.judging.selector()));
        let exclusions = Arc::new(self.judging.exclusions(own_namespace));
        let backstop = (self.backstop && !self.observe)
            .then(|| Arc::new(Backstop::new(own_namespace, Arc::clone(&exclusions))));
        let rights = Rights::new(Arc::clone(&cluster), Arc::clone(&policies), own_namespace);
        Ok(Parts {
            cluster,
            rights: (!self.observe).then(|| Arc::new(rights)),
            triggers: (!self.observe).then(|| Arc::new(Triggers::new(Arc::clone(&metrics)))),
            policies,
            exclusions,
            backstop,
            recorder: Arc::new(reporting.recorder(Arc::clone(&metrics))?),
            metrics,
            webhook: None,
            observes: self.observe,
            pause: Arc::new(PauseSwitch::new(own_namespace)),
            probe: None,
        })
    }
}

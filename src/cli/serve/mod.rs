//! `kubegate serve`: starts every part, and drains them on a signal.

mod controllers;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::timeout;
use tower::BoxError;
use tracing::{info, warn};

use super::serve_flags::Serve;
use super::{admin, logging};
use crate::admission::webhook::callers::Callers;
use crate::admission::webhook::{self, Reviewer, Webhook};
use crate::cluster::api::Api;
use crate::cluster::connection::{self, ConfigSource};
use crate::cluster::heartbeat::Instance;
use crate::cluster::leader::{Election, Leadership};
use crate::cluster::version;
use crate::controllers::denials::DenialWriter;
use crate::controllers::heartbeat;
use crate::controllers::policies::files::PolicyFiles;
use crate::controllers::registration::readers::PathReader;
use crate::controllers::runtime::Runtime;
use crate::net::server::{self, Drain, Tls};
use crate::net::shards::{self, Shards};
use crate::proxy::{self, Upstream};
use controllers::Wiring;

const WEBHOOK_GRACE: Duration = Duration::from_secs(2);
/// For a controller that is in the middle of a long computation.
const STOP_WITHIN: Duration = Duration::from_secs(2);
/// Load balancers forget an idle connection within minutes, and HTTP/1.1 has no ping.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

impl Serve {
    pub(super) fn run(self) -> ExitCode {
        logging::start(self.log_format);
        let runtime = shards::runtime(shards::count()).build();
        let outcome = runtime.map_err(BoxError::from).and_then(|runtime| {
            let outcome = runtime.block_on(serve(self));
            // Whatever is left has had its grace.
            runtime.shutdown_background();
            outcome
        });
        match outcome {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error}");
                ExitCode::from(2)
            }
        }
    }
}

async fn bind(flag: &str, address: SocketAddr) -> Result<TcpListener, String> {
    let failed = |error| format!("{flag} {address}: {error}");
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    // Accepted connections inherit it.
    SockRef::from(&listener)
        .set_tcp_keepalive(&KEEPALIVE)
        .map_err(failed)?;
    info!(flag, address = %listener.local_addr().unwrap_or(address), "listening");
    Ok(listener)
}

async fn serve(mut args: Serve) -> Result<(), BoxError> {
    if args.policies.observe {
        warn!("this kubegate only observes: it denies and changes nothing");
        args.reporting.silence();
    }
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let (namespace, webhook_client_ca) = (
        args.namespace.as_str(),
        args.webhook.webhook_client_ca.as_deref(),
    );
    let certificates = Arc::new(args.certificates.load_files(webhook_client_ca)?);
    let config = certificates.serving.server_config()?;
    let tls = |clients| {
        Some(Tls {
            config: Arc::clone(&config),
            clients: Arc::clone(clients),
        })
    };
    let sessions = connection::connect(
        args.kubeconfig
            .map_or(ConfigSource::ServiceAccount, ConfigSource::Kubeconfig),
    )
    .await?;
    let (reports, scans) = (args.reporting.reports(), args.reporting.scans());
    let (adoption, removes_backstop) = (args.policies.adoption(), args.policies.remove_backstop);
    let paths = std::mem::take(&mut args.policies.paths);
    let mut parts = args
        .policies
        .parts(Api::new(sessions.clone()), namespace, &args.reporting)?;
    let leadership = watch::Sender::new(Leadership::No);
    let metrics = Arc::clone(&parts.metrics);
    let mut runtime = Runtime::new(metrics, leadership.subscribe(), parts.pause.changes());
    if !paths.is_empty() {
        let files = PolicyFiles::load(Arc::clone(&parts.policies), paths);
        runtime.spawn(files.map_err(|error| format!("--policies: {error}"))?);
    }
    let own_address = Some(args.listen.ip()).filter(|address| !address.is_unspecified());
    let mut hosts = Vec::from_iter(own_address.map(|address| address.to_string()));
    let mut reviews = None;
    if let Some(address) = args.webhook.address() {
        let (listen, serving) = (args.webhook.listen(), Arc::clone(&certificates.serving));
        reviews = Some(bind("--webhook-listen", listen).await?);
        hosts.push(address.host(namespace));
        // An observer still listens, so that a registration from an earlier run blocks nothing.
        parts.webhook = (!parts.observes).then(|| {
            Arc::new(Webhook::new(
                address.clone(),
                listen.port(),
                serving,
                namespace,
            ))
        });
    }
    let parts = Arc::new(parts);
    // The webhook drains second: the proxy's last writes still pass through it.
    let (drain, webhook_drain) = (Drain::default(), Drain::default());
    let (stack, background_writes) =
        proxy::stack(Arc::clone(&parts), Upstream::new(sessions, drain.clone()));
    let clients = bind("--listen", args.listen).await?;
    let probes = bind("--admin-listen", args.admin_listen).await?;
    let instance = Instance {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        host: gethostname::gethostname().to_string_lossy().into_owned(),
        listen: clients.local_addr()?.to_string(),
        reports,
        scans,
        generates_certificate: args.certificates.generates(),
        impersonates: args.certificates.accepts_clients(),
        webhook_port: parts.webhook.as_deref().map(Webhook::port),
        has_backstop: parts.backstop.is_some(),
        link_sources: (parts.recorder.links.sources())
            .map(|(group, resource)| (group.to_owned(), resource.to_owned()))
            .collect(),
        observes: parts.observes,
        is_alone: !args.leader_elect,
        policy_selector: parts.policies.selector().to_string(),
        exception_namespace: Some(parts.policies.exceptions.as_str().to_owned()),
        ..Instance::default()
    };
    let shards = Shards::start()?;
    tokio::spawn(server::serve_on(
        shards.handles(),
        clients,
        tls(&certificates.clients),
        stack,
        drain.clone(),
    ));
    if let Some(listener) = reviews {
        let api = parts.cluster.api.clone();
        let callers = Arc::new(Callers::new(api, namespace, webhook_client_ca.is_some()));
        if webhook_client_ca.is_none() {
            runtime.spawn(PathReader(Arc::clone(&callers)));
        }
        let reviewer = Reviewer {
            cluster: Arc::clone(&parts.cluster),
            policies: Arc::clone(&parts.policies),
            exclusions: Arc::clone(&parts.exclusions),
            recorder: Arc::clone(&parts.recorder),
            metrics: Arc::clone(&parts.metrics),
            pause: Arc::clone(&parts.pause),
            rights: parts.rights.clone(),
            triggers: parts.triggers.clone(),
            backstop: parts.backstop.clone(),
            observes: parts.observes,
        };
        let handler = webhook::endpoint::handler(Arc::new(reviewer), callers);
        tokio::spawn(server::serve(
            listener,
            tls(&certificates.webhook_clients),
            handler,
            webhook_drain.clone(),
        ));
    }
    // The admin port outlives the drain, to report it.
    tokio::spawn(server::serve(
        probes,
        None,
        admin::handler(
            Arc::clone(&parts.policies),
            Arc::clone(&parts.metrics),
            drain.clone(),
        ),
        Drain::default(),
    ));
    let (api, mut election) = (&parts.cluster.api, None);
    let denials = (parts.recorder.denials.clone())
        .map(|pending| DenialWriter::new(api.clone(), namespace, pending));
    if let Some(writer) = denials.clone() {
        runtime.spawn(writer);
    }
    let wiring = Wiring {
        namespace,
        instance: &instance,
        certificates: &certificates,
        leadership: &leadership,
        migration: adoption,
        reports: args.reporting.report_settings(),
        removes_backstop,
        background_writes,
    };
    let running = async {
        version::await_supported(api).await?;
        // Before the policies, so that ready also means able to shake hands.
        (args
            .certificates
            .load_from_cluster(&mut runtime, &certificates, api, namespace, &hosts))
        .await?;
        election = controllers::start(&mut runtime, &parts, wiring).await;
        Err::<(), BoxError>(format!("a controller stopped: {}", runtime.crashed().await).into())
    };
    tokio::select! {
        outcome = running => outcome?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("shutting down");
    let leave = async {
        // The Lease is freed only once nothing of the leader's can write. Otherwise it runs out.
        let has_stopped = timeout(STOP_WITHIN, runtime.stop()).await.is_ok();
        let release = OptionFuture::from(election.filter(|_| has_stopped).map(Election::leave));
        tokio::join!(heartbeat::leave(api, namespace, &instance), release)
    };
    let grace = Duration::from_secs(args.shutdown_grace.into());
    let (is_drained, _) = tokio::join!(drain.finish(grace), leave);
    if !is_drained {
        warn!("the grace period is over; closing what is still open");
    }
    webhook_drain.finish(WEBHOOK_GRACE).await;
    let audit_log = parts.recorder.audit_log.as_ref();
    tokio::join!(
        OptionFuture::from(parts.triggers.as_ref().map(|it| it.finish(STOP_WITHIN))),
        OptionFuture::from(denials.as_ref().map(|it| it.finish(STOP_WITHIN))),
        OptionFuture::from(audit_log.map(|it| it.finish(STOP_WITHIN))),
    );
    Ok(())
}

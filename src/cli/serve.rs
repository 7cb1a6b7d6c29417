//! `kubegate serve`: starts every part, and drains them on a signal.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{LocalBoxFuture, OptionFuture, join_all};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tower::BoxError;
use tracing::{info, warn};

use super::logging;
use super::serve_flags::Serve;
use crate::adoption::leftovers;
use crate::cluster::api::Api;
use crate::cluster::connection::{self, Source};
use crate::cluster::leader::Election;
use crate::cluster::{policies, version};
use crate::doctor::coverage;
use crate::doctor::heartbeat::{self, Instance};
use crate::gate::Gate;
use crate::pause::registrations::keep_suspended;
use crate::proxy::{self, Upstream};
use crate::server::{self, Drain, Tls};
use crate::shards::{self, Shards};
use crate::tls::{self, Certificates};
use crate::webhook::callers::Callers;
use crate::webhook::{self, Webhook};
use crate::{admin, adoption, backstop, pause, report};

const WEBHOOK_GRACE: Duration = Duration::from_secs(2);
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
    let certificates = args.certificates.load_files(webhook_client_ca)?;
    let config = certificates.serving.server_config()?;
    let tls = |clients| {
        Some(Tls {
            config: Arc::clone(&config),
            clients: Arc::clone(clients),
        })
    };
    let sessions = connection::connect(
        args.kubeconfig
            .map_or(Source::ServiceAccount, Source::Kubeconfig),
    )
    .await?;
    let (reports, scans) = (args.reporting.reports(), args.reporting.scans());
    let (adoption, removes_backstop) = (args.policies.adoption(), args.policies.remove_backstop);
    let mut gate = args
        .policies
        .gate(Api::new(sessions.clone()), namespace, args.reporting)?;
    let own_address = Some(args.listen.ip()).filter(|address| !address.is_unspecified());
    let mut hosts = Vec::from_iter(own_address.map(|address| address.to_string()));
    let mut reviews = None;
    if let Some(address) = args.webhook.address() {
        let (listen, serving) = (args.webhook.listen(), Arc::clone(&certificates.serving));
        reviews = Some(bind("--webhook-listen", listen).await?);
        hosts.push(address.host(namespace));
        // An observer still listens, so that a registration from an earlier run blocks nothing.
        gate.webhook = (!gate.observes)
            .then(|| Webhook::new(address.clone(), listen.port(), serving, namespace));
    }
    let gate = Arc::new(gate);
    // The webhook drains second: the proxy's last writes still pass through it.
    let (drain, webhook_drain) = (Drain::default(), Drain::default());
    let stack = proxy::stack(Arc::clone(&gate), Upstream::new(sessions, drain.clone()));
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
        webhook_port: gate.webhook.as_ref().map(Webhook::port),
        has_backstop: gate.backstop.is_some(),
        observes: gate.observes,
        is_alone: !args.leader_elect,
        policy_selector: gate.policies.selector().to_string(),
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
        let api = gate.cluster.api.clone();
        let callers = Arc::new(Callers::new(api, namespace, webhook_client_ca.is_some()));
        tokio::spawn(Arc::clone(&callers).follow());
        let handler = webhook::endpoint::handler(Arc::clone(&gate), callers);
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
        admin::handler(Arc::clone(&gate), drain.clone()),
        Drain::default(),
    ));
    let (api, mut election) = (&gate.cluster.api, None);
    let running = async {
        version::await_supported(api).await?;
        // Before the policies, so that ready also means able to shake hands.
        args.certificates
            .load_from_cluster(&certificates, api, namespace, &hosts)
            .await?;
        adoption::start(&gate, namespace, adoption).await;
        if gate.observes {
            observe_cluster(&gate, namespace, &instance, &certificates).await;
            return Ok(());
        }
        pause::follow::start(&gate, namespace).await;
        let policies = Arc::clone(&gate.policies);
        let ready = async move { policies.replaced(None).await };
        election =
            (args.leader_elect).then(|| Election::join(api.clone(), namespace, &instance, ready));
        let lead = async || lead(&gate, namespace, &certificates, removes_backstop).await;
        follow_cluster(
            &gate,
            namespace,
            &instance,
            &certificates,
            election.as_ref(),
            lead,
        )
        .await;
        Ok::<(), BoxError>(())
    };
    tokio::select! {
        outcome = running => outcome?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("shutting down");
    let grace = Duration::from_secs(args.shutdown_grace.into());
    let (is_drained, (), _) = tokio::join!(
        drain.finish(grace),
        heartbeat::leave(api, namespace, &instance),
        OptionFuture::from(election.map(Election::leave)),
    );
    if !is_drained {
        warn!("the grace period is over; closing what is still open");
    }
    webhook_drain.finish(WEBHOOK_GRACE).await;
    Ok(())
}

/// An observer stands for no Lease, and publishes only where no enforcer does. Never returns.
async fn observe_cluster(
    gate: &Arc<Gate>,
    namespace: &str,
    instance: &Instance,
    certificates: &Certificates,
) {
    let api = &gate.cluster.api;
    policies::watch::spawn(&gate.policies, &gate.cluster);
    let publish = async {
        loop {
            heartbeat::await_enforcer(api, namespace, false).await;
            tokio::select! {
                () = heartbeat::await_enforcer(api, namespace, true) => {}
                () = coverage::publish(gate, namespace) => {}
                () = tls::cluster::publish(api, namespace, &certificates.serving) => {}
            }
        }
    };
    tokio::join!(
        heartbeat::beat(
            gate,
            namespace,
            certificates,
            instance.clone(),
            no_obstacle()
        ),
        publish
    );
}

/// For a process that stands in no election.
fn no_obstacle() -> watch::Receiver<Option<String>> {
    watch::channel(None).1
}

/// What every enforcing replica does. With no `election`, it is alone and leads. Never returns.
async fn follow_cluster(
    gate: &Arc<Gate>,
    namespace: &str,
    instance: &Instance,
    certificates: &Certificates,
    election: Option<&Election>,
    lead: impl AsyncFn(),
) {
    if let Some(mutators) = &gate.cluster.mutators {
        mutators.follow();
    }
    policies::watch::spawn(&gate.policies, &gate.cluster);
    tokio::spawn(report::deliver_events(Arc::clone(gate)));
    tokio::spawn(report::deliver_reports(Arc::clone(gate)));
    let webhook = gate.webhook.as_ref();
    let follow = async || {
        OptionFuture::from(webhook.map(|webhook| webhook::registration::observe(gate, webhook)))
            .await;
    };
    let lead_or_follow = async {
        match election {
            Some(election) => election.run(lead, follow).await,
            None => {
                gate.policies.replaced(None).await;
                lead().await;
            }
        }
    };
    let obstacle = election.map_or_else(no_obstacle, Election::obstacle);
    tokio::join!(
        heartbeat::beat(gate, namespace, certificates, instance.clone(), obstacle),
        OptionFuture::from(webhook.map(|webhook| webhook::canary::run(gate, webhook))),
        (gate.pause).during(true, async || keep_suspended(gate, namespace).await),
        lead_or_follow,
    );
}

/// What only the leader does. It is dropped when the Lease is lost.
async fn lead(
    gate: &Arc<Gate>,
    namespace: &str,
    certificates: &Certificates,
    removes_backstop: bool,
) {
    let api = &gate.cluster.api;
    let mut tasks: Vec<LocalBoxFuture<'_, ()>> = vec![
        Box::pin(policies::status::maintain(
            Arc::clone(&gate.policies),
            api.clone(),
        )),
        Box::pin(coverage::publish(gate, namespace)),
        Box::pin(tls::cluster::publish(api, namespace, &certificates.serving)),
        Box::pin(report::scan(gate)),
    ];
    if let Some(webhook) = &gate.webhook {
        let maintain = async || webhook::registration::maintain(gate, webhook).await;
        tasks.push(Box::pin(gate.pause.during(false, maintain)));
    } else {
        tasks.push(Box::pin(leftovers::registration(gate, namespace)));
    }
    tasks.push(match &gate.backstop {
        Some(backstop) => Box::pin(gate.pause.during(false, async || {
            backstop::maintain(backstop, &gate.policies, &gate.cluster).await
        })),
        None if removes_backstop => Box::pin(backstop::remove(api, namespace)),
        None => Box::pin(leftovers::native_policies(gate, namespace)),
    });
    join_all(tasks).await;
}

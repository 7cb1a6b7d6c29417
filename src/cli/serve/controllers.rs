//! Hands each controller what it uses, and decides when this process runs it.

use std::sync::Arc;

use tokio::sync::watch;

use crate::admission::rights::BackgroundWrites;
use crate::cluster::heartbeat::Instance;
use crate::cluster::leader::{Election, Leadership};
use crate::controllers::background::hold::Holds;
use crate::controllers::background::outcomes::Outcomes;
use crate::controllers::background::requests::{RequestStatus, Requests};
use crate::controllers::background::rights::{AuthorPruner, RightsChecker};
use crate::controllers::background::writer::Writer;
use crate::controllers::background::{self, Reconciler};
use crate::controllers::certificates::CaPublisher;
use crate::controllers::cleanup::Cleaner;
use crate::controllers::coverage::CoveragePublisher;
use crate::controllers::discovery::CatalogRefresher;
use crate::controllers::events::EventWriter;
use crate::controllers::global_context::{EntryMetrics, EntryStatusWriter, EntryWatcher};
use crate::controllers::heartbeat::{Heartbeat, ObserverLeadership};
use crate::controllers::migration::leftovers::Leftovers;
use crate::controllers::migration::{self, Migration};
use crate::controllers::native_policies::verifier::EnforcementVerifier;
use crate::controllers::native_policies::{NativePolicies, NativePolicyRemover};
use crate::controllers::pause::registrations::{Registration, Suspender};
use crate::controllers::pause::state::PauseReader;
use crate::controllers::policies::expiry::Expiry;
use crate::controllers::policies::status::StatusWriter;
use crate::controllers::policies::watch::PolicyWatcher;
use crate::controllers::registration::Registrar;
use crate::controllers::registration::canary::Canary;
use crate::controllers::registration::readers::FailureReader;
use crate::controllers::relay::Relay;
use crate::controllers::reports::{ReportSettings, Reports};
use crate::controllers::runtime::{Runtime, When};
use crate::controllers::verified_images::ListKeeper;
use crate::controllers::verified_images::reader::ListReader;
use crate::net::tls::Certificates;
use crate::proxy::Parts;

/// What the controllers need besides the policies, caches and queues that they share with the proxy.
pub(super) struct Wiring<'a> {
    pub(super) namespace: &'a str,
    pub(super) instance: &'a Instance,
    pub(super) certificates: &'a Arc<Certificates>,
    pub(super) leadership: &'a watch::Sender<Leadership>,
    pub(super) migration: migration::MigrationSettings,
    pub(super) reports: ReportSettings,
    pub(super) removes_backstop: bool,
    pub(super) background_writes: BackgroundWrites,
}

/// Gives the election, unless this process observes or is alone.
pub(super) async fn start(
    runtime: &mut Runtime,
    parts: &Parts,
    wiring: Wiring<'_>,
) -> Option<Election> {
    let api = || parts.cluster.api.clone();
    let namespace = || wiring.namespace.to_owned();
    let cluster = || Arc::clone(&parts.cluster);
    let policies = || Arc::clone(&parts.policies);
    let exclusions = || Arc::clone(&parts.exclusions);
    let metrics = || Arc::clone(&parts.metrics);
    let pause = || Arc::clone(&parts.pause);
    let queues = || Arc::clone(&parts.recorder.events);
    let catalog = parts.cluster.catalog.clone();
    let writer = Arc::new(EventWriter::new(
        api(),
        catalog,
        queues(),
        policies(),
        metrics(),
    ));
    let events = || Arc::clone(&writer);

    // A hold and a pause must be known before any policy comes into force.
    let migration = Arc::new(Migration {
        settings: wiring.migration,
        cluster: cluster(),
        namespace: namespace(),
        policies: policies(),
        events: events(),
        metrics: metrics(),
        observes: parts.observes,
    });
    migration.start(runtime).await;
    let holds = Holds::start(runtime, &migration).await;
    if !parts.observes {
        let reader = PauseReader::start(api(), wiring.namespace, pause(), policies(), events());
        runtime.spawn(reader.await);
    }
    for watcher in PolicyWatcher::all(&parts.policies, &parts.cluster) {
        runtime.spawn(watcher);
    }
    runtime.spawn(Expiry(policies()));
    runtime.spawn(CatalogRefresher::new(cluster()));
    runtime.spawn(EntryWatcher::new(cluster()));
    runtime.spawn(EntryMetrics(cluster(), metrics()));

    let (leadership, mut election) = (wiring.leadership.clone(), None);
    let loaded = policies();
    let loaded = async move { loaded.loaded().await };
    if parts.observes {
        runtime.spawn(ObserverLeadership {
            api: api(),
            namespace: namespace(),
            leadership,
        });
    } else if wiring.instance.is_alone {
        tokio::spawn(async move {
            loaded.await;
            leadership.send_replace(Leadership::Unopposed)
        });
    } else {
        let (namespace, instance) = (wiring.namespace, wiring.instance);
        election = Some(Election::join(
            api(),
            namespace,
            instance,
            leadership,
            loaded,
        ));
    }

    // The ConfigMaps that `doctor` and clients read.
    let heartbeat = Heartbeat {
        api: api(),
        namespace: namespace(),
        policies: policies(),
        pause: pause(),
        certificates: Arc::clone(wiring.certificates),
        instance: wiring.instance.clone(),
        background_holds: holds.summary.subscribe(),
        cannot_lead: (election.as_ref())
            .map_or_else(|| watch::channel(None).1, |it| it.obstacle.clone()),
    };
    runtime.spawn_while(When::Serving, heartbeat);
    let coverage = CoveragePublisher {
        cluster: cluster(),
        namespace: namespace(),
        policies: policies(),
        exclusions: exclusions(),
        backstop: parts.backstop.clone(),
        webhook: parts.webhook.clone(),
        observes: parts.observes,
        installation: None,
    };
    runtime.spawn_while(When::Leading, coverage);
    let serving = Arc::clone(&wiring.certificates.serving);
    let publisher = CaPublisher {
        api: api(),
        namespace: namespace(),
        serving,
    };
    runtime.spawn_while(When::Leading, publisher);
    // An observer has none, and ends here.
    let (rights, triggers) = parts.rights.as_ref().zip(parts.triggers.as_ref())?;
    let background_writer = Arc::new(Writer::new(wiring.background_writes, Arc::clone(rights)));
    let checker = RightsChecker::new(cluster(), policies(), Arc::clone(rights));
    runtime.spawn_while(When::Enforcing, checker);
    runtime.spawn_while(When::Enforcing, AuthorPruner(Arc::clone(rights)));

    if let Some(mutators) = &parts.cluster.mutators {
        mutators.follow();
    }
    writer.start(runtime);
    if let Some(backlog) = parts.recorder.reports.clone() {
        let reports = Reports {
            settings: wiring.reports,
            cluster: cluster(),
            policies: policies(),
            exclusions: exclusions(),
            events: queues(),
            metrics: metrics(),
            has_backstop: parts.backstop.is_some(),
            state: Default::default(),
        };
        reports.start(runtime, backlog, pause());
    }

    let reconciler = Arc::new(Reconciler::new(
        cluster(),
        exclusions(),
        namespace(),
        Arc::clone(&background_writer),
        Arc::clone(&holds),
        Arc::new(Outcomes::new(Arc::clone(&parts.recorder), metrics())),
    ));
    background::start(runtime, Arc::clone(&reconciler), policies());

    let requests = Requests::new(api(), policies(), pause(), Arc::clone(triggers), reconciler);
    runtime.consume(Arc::clone(&triggers.queue), requests);
    let request_status = RequestStatus {
        api: api(),
        namespace: namespace(),
        policies: policies(),
        pause: pause(),
        triggers: Arc::clone(triggers),
        webhook: parts.webhook.clone(),
    };
    runtime.spawn_while(When::Serving, request_status);

    let entry_status = EntryStatusWriter {
        cluster: cluster(),
        events: events(),
        written: Default::default(),
    };
    runtime.spawn_while(When::Leading, entry_status);

    let cleaner = Cleaner {
        cluster: cluster(),
        namespace: namespace(),
        policies: policies(),
        exclusions: exclusions(),
        writer: background_writer,
        holds,
        topics: queues().topics.clone(),
        metrics: metrics(),
    };
    cleaner.start(runtime);

    let leftovers = |registration| Leftovers(Arc::clone(&migration), registration);
    let suspender = |registration| Suspender {
        api: api(),
        namespace: namespace(),
        registration,
        webhook: parts.webhook.clone(),
    };
    if let Some(webhook) = &parts.webhook {
        let (webhook, recorder) = (|| Arc::clone(webhook), Arc::clone(&parts.recorder));
        let registrar = Registrar::new(
            cluster(),
            policies(),
            exclusions(),
            recorder,
            webhook(),
            parts.backstop.clone(),
        );
        let canary = Canary::new(api(), webhook(), events(), metrics());
        runtime.spawn_while(When::Enforcing, registrar);
        runtime.spawn_while(When::Serving, canary);
        runtime.spawn_while(When::Following, FailureReader(api(), webhook()));
        runtime.spawn_while(When::Paused, suspender(Registration::Webhook));
    } else {
        runtime.spawn_while(When::Leading, leftovers(Registration::Webhook));
    }
    if let Some(backstop) = parts.backstop.clone() {
        let webhook = || parts.webhook.clone();
        runtime.spawn(EnforcementVerifier::new(
            cluster(),
            policies(),
            Arc::clone(&backstop),
            webhook(),
        ));
        let relay = Relay {
            cluster: cluster(),
            policies: policies(),
            exclusions: exclusions(),
            backstop: Arc::clone(&backstop),
            webhook: parts.webhook.clone(),
            recorder: Arc::clone(&parts.recorder),
            metrics: metrics(),
        };
        relay.start(runtime);
        runtime.spawn(ListReader {
            cluster: cluster(),
            policies: policies(),
            backstop: Arc::clone(&backstop),
        });
        let keeper = ListKeeper::new(cluster(), policies(), exclusions(), Arc::clone(&backstop));
        runtime.spawn_while(When::Enforcing, keeper);
        let natives = NativePolicies::new(cluster(), policies(), backstop, webhook());
        runtime.spawn_while(When::Enforcing, natives);
        runtime.spawn_while(When::Paused, suspender(Registration::Backstop));
    } else if wiring.removes_backstop {
        let (api, namespace) = (api(), namespace());
        runtime.spawn_while(When::Leading, NativePolicyRemover { api, namespace });
    } else {
        runtime.spawn_while(When::Leading, leftovers(Registration::Backstop));
    }
    // Last, since it waits for the webhook and the backstop only once they have been made.
    runtime.spawn_while(When::Leading, StatusWriter::new(api(), policies()));
    election
}

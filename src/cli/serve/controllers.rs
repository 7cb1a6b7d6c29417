//! Hands each controller what it uses, and decides which of them this process runs.

use std::sync::Arc;

use futures::future::{LocalBoxFuture, OptionFuture, join_all};
use tokio::sync::watch;

use crate::cluster::heartbeat::Instance;
use crate::cluster::leader::Election;
use crate::controllers::catalog::Catalog;
use crate::controllers::events::EventWriter;
use crate::controllers::migration::{self, Migration, leftovers};
use crate::controllers::pause::follow;
use crate::controllers::pause::registrations::keep_suspended;
use crate::controllers::registration::{self, canary_loop};
use crate::controllers::reports::{ReportSettings, Reports};
use crate::controllers::{certificates, coverage, heartbeat, native_policies, policies};
use crate::net::tls::Certificates;
use crate::proxy::Parts;

pub(super) struct Controllers<'a> {
    parts: &'a Parts,
    namespace: &'a str,
    instance: &'a Instance,
    certificates: &'a Certificates,
    events: Arc<EventWriter>,
    reports: Option<Arc<Reports>>,
    migration: Arc<Migration>,
}

impl<'a> Controllers<'a> {
    /// They share the proxy's policies, caches and queues.
    pub(super) fn new(
        parts: &'a Parts,
        namespace: &'a str,
        instance: &'a Instance,
        certificates: &'a Certificates,
        settings: ReportSettings,
    ) -> Self {
        let Parts {
            cluster,
            policies,
            recorder,
            metrics,
            ..
        } = parts;
        let catalog = Arc::new(Catalog::new(Arc::clone(cluster)));
        let events = Arc::new(EventWriter::new(
            cluster.api.clone(),
            Arc::clone(&recorder.events),
            Arc::clone(policies),
            Arc::clone(&catalog),
            Arc::clone(metrics),
        ));
        let reports = recorder.reports.clone().map(|queue| Reports {
            settings,
            cluster: Arc::clone(cluster),
            catalog,
            policies: Arc::clone(policies),
            exclusions: Arc::clone(&parts.exclusions),
            queue,
            events: Arc::clone(&recorder.events),
            metrics: Arc::clone(metrics),
            state: Default::default(),
        });
        let migration = Arc::new(Migration {
            cluster: Arc::clone(cluster),
            policies: Arc::clone(policies),
            events: Arc::clone(&events),
            metrics: Arc::clone(metrics),
            observes: parts.observes,
        });
        Self {
            parts,
            namespace,
            instance,
            certificates,
            events,
            reports: reports.map(Arc::new),
            migration,
        }
    }

    /// What must be settled before any policy comes into force.
    pub(super) async fn prepare(&self, settings: migration::Settings) {
        let (parts, namespace) = (self.parts, self.namespace);
        migration::start(&self.migration, namespace, settings).await;
        if !parts.observes {
            let (switch, metrics) = (Arc::clone(&parts.pause), Arc::clone(&parts.metrics));
            follow::start(parts.cluster.api.clone(), switch, metrics, namespace).await;
        }
    }

    /// An observer stands for no Lease, and publishes only where no enforcer does. Never returns.
    pub(super) async fn observe(&self) {
        let (api, namespace) = (&self.parts.cluster.api, self.namespace);
        policies::watch::spawn(&self.parts.policies, &self.parts.cluster);
        let publish = async {
            loop {
                heartbeat::await_enforcer(api, namespace, false).await;
                tokio::select! {
                    () = heartbeat::await_enforcer(api, namespace, true) => {}
                    () = self.publish() => {}
                }
            }
        };
        tokio::join!(self.heartbeat(None), publish);
    }

    /// What every enforcing replica does. With no `election`, it is alone and leads. Never returns.
    pub(super) async fn enforce(&self, election: Option<&Election>, removes_backstop: bool) {
        let (parts, api) = (self.parts, &self.parts.cluster.api);
        if let Some(mutators) = &parts.cluster.mutators {
            mutators.follow();
        }
        policies::watch::spawn(&parts.policies, &parts.cluster);
        tokio::spawn(Arc::clone(&self.events).run());
        if let Some(reports) = &self.reports {
            tokio::spawn(Arc::clone(reports).deliver());
        }
        let webhook = parts.webhook.as_deref();
        let lead = async || self.lead(removes_backstop).await;
        let follow = async || {
            OptionFuture::from(webhook.map(|webhook| registration::observe(api, webhook))).await;
        };
        let lead_or_follow = async {
            match election {
                Some(election) => election.run(lead, follow).await,
                None => {
                    parts.policies.replaced(None).await;
                    lead().await;
                }
            }
        };
        let suspend = async || {
            let has_backstop = parts.backstop.is_some();
            keep_suspended(api, &parts.policies, webhook, has_backstop, self.namespace).await;
        };
        let canary = webhook.map(|webhook| canary_loop::run(api, &parts.metrics, webhook));
        tokio::join!(
            self.heartbeat(election),
            OptionFuture::from(canary),
            parts.pause.during(true, suspend),
            lead_or_follow,
        );
    }

    /// What only the leader does. It is dropped when the Lease is lost.
    async fn lead(&self, removes_backstop: bool) {
        let (parts, namespace) = (self.parts, self.namespace);
        let (cluster, policies) = (&*parts.cluster, &parts.policies);
        let status = policies::status::maintain(Arc::clone(policies), cluster.api.clone());
        let mut tasks: Vec<LocalBoxFuture<'_, ()>> =
            vec![Box::pin(status), Box::pin(self.publish())];
        if let Some(reports) = self.reports.clone() {
            tasks.push(Box::pin(reports.maintain(Arc::clone(&parts.pause))));
        }
        let sources = registration::Sources {
            cluster,
            policies,
            exclusions: &parts.exclusions,
            links: &parts.recorder.links,
        };
        tasks.push(match &parts.webhook {
            Some(webhook) => Box::pin(parts.pause.during(false, async move || {
                registration::maintain(sources, webhook).await
            })),
            None => Box::pin(leftovers::registration(&self.migration, namespace)),
        });
        tasks.push(match &parts.backstop {
            Some(backstop) => Box::pin(parts.pause.during(false, async || {
                native_policies::maintain(backstop, policies, cluster).await
            })),
            None if removes_backstop => Box::pin(native_policies::remove(&cluster.api, namespace)),
            None => Box::pin(leftovers::native_policies(&self.migration, namespace)),
        });
        join_all(tasks).await;
    }

    /// The ConfigMaps that `doctor` and clients read.
    async fn publish(&self) {
        let (parts, namespace) = (self.parts, self.namespace);
        tokio::join!(
            coverage::publish(
                &parts.cluster,
                &parts.policies,
                &parts.exclusions,
                parts.backstop.as_ref(),
                parts.observes,
                namespace,
            ),
            certificates::publish(&parts.cluster.api, namespace, &self.certificates.serving),
        );
    }

    async fn heartbeat(&self, election: Option<&Election>) {
        let obstacle = election.map_or_else(|| watch::channel(None).1, Election::obstacle);
        heartbeat::beat(
            &self.parts.cluster.api,
            &self.parts.policies,
            &self.parts.pause,
            self.namespace,
            self.certificates,
            self.instance.clone(),
            obstacle,
        )
        .await;
    }
}

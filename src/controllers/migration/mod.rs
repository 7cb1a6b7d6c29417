//! What makes it safe to start beside Kyverno, and to take Kyverno away.

mod alarms;
pub(crate) mod compatibility;
mod definitions;
mod hold;
pub(crate) mod leftovers;

use std::sync::Arc;
use std::time::Duration;

use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::cluster::Cluster;
use crate::cluster::events::Event;
use crate::cluster::service_calls::AllowedUrl;
use crate::controllers::coverage::Coverage;
use crate::controllers::events::EventWriter;
use crate::controllers::runtime::Runtime;
use crate::k8s::reference::ObjectReference;

pub(crate) use hold::WAYS_ON;

/// An Event lasts an hour, and a log scrolls.
const REMIND: Duration = Duration::from_secs(600);

pub(crate) struct MigrationSettings {
    /// Whether a first start waits while a rule that cannot run would deny.
    pub(crate) holds_first_start: bool,
    pub(crate) installs_crds: bool,
    pub(crate) allowed_services: Vec<AllowedUrl>,
    /// The background work from before an upgrade that may start.
    pub(crate) approved: Vec<String>,
}

pub(crate) struct Migration {
    pub(crate) settings: MigrationSettings,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) namespace: String,
    pub(crate) policies: Arc<Policies>,
    pub(crate) events: Arc<EventWriter>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) observes: bool,
}

impl Migration {
    /// Comes before the policies are followed, while the last run's record is still as it left it.
    pub(crate) async fn start(self: &Arc<Self>, runtime: &mut Runtime) {
        let last_run = Coverage::read(&self.cluster.api, &self.namespace).await;
        let had_policies = last_run.is_ok_and(|found| found.is_some_and(|run| run.has_policies()));
        if self.settings.installs_crds {
            definitions::install(runtime, Arc::clone(self), had_policies).await;
        }
        if self.settings.holds_first_start && !self.observes {
            runtime.spawn(hold::FirstStartHold::new(Arc::clone(self)));
        }
        runtime.spawn(alarms::Alarms::new(Arc::clone(self), had_policies));
    }

    /// A Warning Event on our namespace, the one object that every installation has.
    fn warning_event(&self, reason: &'static str, note: &str) {
        if !self.observes {
            let own = ObjectReference::new("v1", "Namespace", &self.namespace, &self.namespace);
            let event = Event::warning(own, reason, "Load Policies", note);
            self.events.send(event.random_name(), event);
        }
    }
}

//! Sends the canary again and again, and says so when its result changes.

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use crate::admission::metrics::Metrics;
use crate::admission::webhook::Webhook;
use crate::admission::webhook::canary::{Reachability, configuration_name, send};
use crate::cluster::api::Api;
use crate::cluster::events::Event;
use crate::controllers::events::EventWriter;
use crate::controllers::runtime::{Controller, Reconciled, Work};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::Reminder;

const INTERVAL: Duration = Duration::from_secs(2);
/// Events expire after an hour.
const REMIND: Duration = Duration::from_secs(1800);
const RETRY: Duration = Duration::from_millis(200);
/// The server picks up a new registration within about a second.
const REGISTRATION_LAG: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Canary {
    api: Api,
    webhook: Arc<Webhook>,
    events: Arc<EventWriter>,
    metrics: Arc<Metrics>,
    /// When the server last had the canary's registration.
    last_registered: Instant,
    previous: Discriminant<Reachability>,
    announced: Reminder<Discriminant<Reachability>>,
}

impl Canary {
    pub(crate) fn new(
        api: Api,
        webhook: Arc<Webhook>,
        events: Arc<EventWriter>,
        metrics: Arc<Metrics>,
    ) -> Self {
        metrics.webhook_reachable(false);
        Self {
            api,
            webhook,
            events,
            metrics,
            last_registered: Instant::now(),
            previous: discriminant(&Reachability::Unknown),
            announced: Reminder::new(REMIND),
        }
    }

    fn announce(&self, reach: &Reachability) {
        self.metrics
            .webhook_reachable(*reach == Reachability::Reachable);
        self.webhook.change(|state| state.reach = reach.clone());
        let Some(problem) = reach.problem(self.webhook.port()) else {
            info!("the API server reaches the webhook");
            return;
        };
        warn!("the webhook is not judging writes that go around the proxy: {problem}");
        let (version, kind) = (
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
        );
        let name = configuration_name(&self.webhook.namespace);
        let regarding = ObjectReference::new(version, kind, "", &name);
        let event = Event::warning(regarding, "WebhookUnreachable", "Canary", &problem);
        self.events.send(event.random_name(), event);
    }
}

impl Controller for Canary {
    const NAME: &str = "canary";
    const JOB: &str = "send the canary";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let reach = send(&self.api, &self.webhook.namespace).await;
        let previous = std::mem::replace(&mut self.previous, discriminant(&reach));
        // One failure may be a blip, and a fresh registration takes a moment to count.
        let is_settled = match reach {
            Reachability::Reachable => true,
            Reachability::Unknown => self.last_registered.elapsed() > REGISTRATION_LAG,
            _ => previous == self.previous,
        };
        if is_settled && self.announced.is_due(self.previous) {
            self.announce(&reach);
        }
        if is_settled && reach != Reachability::Unknown {
            self.last_registered = Instant::now();
        }
        Ok(Some(if is_settled { INTERVAL } else { RETRY }))
    }
}

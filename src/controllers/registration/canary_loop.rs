//! Sends the canary again and again, and says so when what becomes of it changes.

use std::mem::Discriminant;
use std::time::{Duration, Instant};

use serde_json::json;
use tracing::{info, warn};

use crate::admission::metrics::Metrics;
use crate::admission::webhook::Webhook;
use crate::admission::webhook::canary::{Reach, configuration_name, send};
use crate::cluster::api::Api;
use crate::k8s::collection::Collection;

const INTERVAL: Duration = Duration::from_secs(2);
/// Events expire after an hour.
const REMINDER: Duration = Duration::from_secs(1800);
const RETRY: Duration = Duration::from_millis(200);
/// The server picks up a new registration within about a second.
const REGISTRATION_LAG: Duration = Duration::from_secs(5);

pub(crate) async fn run(api: &Api, metrics: &Metrics, webhook: &Webhook) {
    metrics.webhook_reachable(false);
    let mut last_settled = Instant::now();
    let mut previous = Reach::Unasked;
    let mut announced: Option<(Discriminant<Reach>, Instant)> = None;
    loop {
        let reach = send(api, &webhook.namespace).await;
        let sort = std::mem::discriminant(&reach);
        // One failure may be a blip, and a fresh registration takes a moment to count.
        let is_settled = match reach {
            Reach::Reachable => true,
            Reach::Unasked => last_settled.elapsed() > REGISTRATION_LAG,
            _ => sort == std::mem::discriminant(&previous),
        };
        previous = reach.clone();
        let is_news = announced.is_none_or(|(known, at)| known != sort || at.elapsed() > REMINDER);
        if is_settled && is_news {
            announce(api, metrics, webhook, &reach).await;
            announced = Some((sort, Instant::now()));
        }
        if is_settled && reach != Reach::Unasked {
            last_settled = Instant::now();
        }
        tokio::time::sleep(if is_settled { INTERVAL } else { RETRY }).await;
    }
}

async fn announce(api: &Api, metrics: &Metrics, webhook: &Webhook, reach: &Reach) {
    metrics.webhook_reachable(*reach == Reach::Reachable);
    webhook.change(|state| state.reach = reach.clone());
    let Some(problem) = reach.problem(webhook.port()) else {
        info!("the API server reaches the webhook");
        return;
    };
    warn!("the webhook is not judging writes that go around the proxy: {problem}");
    let name = configuration_name(&webhook.namespace);
    let event = json!({
        "metadata": {"generateName": format!("{name}-")},
        "type": "Warning",
        "reason": "WebhookUnreachable",
        "action": "Canary",
        "note": crate::k8s::support::one_line(&problem, 900),
        "eventTime": format!("{:.6}", jiff::Timestamp::now()),
        "reportingController": "kubegate",
        "reportingInstance": "kubegate",
        "regarding": {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "name": name},
    });
    let events = Collection::new("events.k8s.io", "v1", "events").within("default");
    if let Err(error) = api.post(&events.path(), &event).await {
        warn!(%error, "cannot write the Event about the webhook");
    }
}

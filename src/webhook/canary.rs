//! Proves, again and again, that the API server reaches the webhook.
//!
//! A registration of its own matches only the dry-run create of one labelled Lease, which the
//! webhook denies with a known text. It fails closed, so a failure comes back with its cause.

use std::mem::Discriminant;
use std::time::{Duration, Instant};

use serde_json::json;
use tracing::{info, warn};

use super::{Webhook, callers};
use crate::cluster::api::{Api, Collection};
use crate::cluster::leader::LEASES;
use crate::cluster::owned::name_prefix;
use crate::gate::Gate;

pub(super) const NAME: &str = "canary.kubegate.io";
pub(super) const LABEL: &str = "kubegate.io/canary";
pub(super) const REPLY: &str = "the kubegate canary arrived";
pub(super) const TIMEOUT_SECONDS: u8 = 3;
const INTERVAL: Duration = Duration::from_secs(2);
/// Events expire after an hour.
const REMINDER: Duration = Duration::from_secs(1800);
const RETRY: Duration = Duration::from_millis(200);
/// The server picks up a new registration within about a second.
const REGISTRATION_LAG: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Reach {
    /// The canary is not registered.
    #[default]
    Unasked,
    Reachable,
    /// With the API server's account of the call.
    Unreachable(String),
    /// The canary could not be sent.
    Untested(String),
}

impl Reach {
    /// What is wrong and what to do about it, for a webhook behind `port`.
    pub(crate) fn problem(&self, port: u16) -> Option<String> {
        Some(match self {
            Self::Reachable => return None,
            Self::Unasked => {
                "the API server does not call the canary: it is not registered".to_owned()
            }
            Self::Untested(cause) => format!("the canary cannot be sent: {cause}"),
            Self::Unreachable(cause) if cause.contains(callers::REFUSED) => {
                format!("the API server reaches the webhook, but is refused ({cause})")
            }
            Self::Unreachable(cause) if cause.contains("x509") || cause.contains("tls: ") => {
                format!(
                    "the API server reaches the webhook, but TLS fails: check --tls-ca, the names in \
                 --tls-cert and --webhook-client-ca ({cause})"
                )
            }
            Self::Unreachable(cause) => format!(
                "the API server cannot reach the webhook. If kubegate is running, the likely cause is a \
                 firewall: open TCP port {port} from the control plane to kubegate ({cause})"
            ),
        })
    }
}

pub(crate) fn configuration_name(namespace: &str) -> String {
    format!("{}-canary", name_prefix(namespace))
}

pub(crate) async fn send(api: &Api, namespace: &str) -> Reach {
    let lease =
        json!({"metadata": {"generateName": "kubegate-canary-", "labels": {LABEL: "true"}}});
    let path = format!("{}?dryRun=All", LEASES.within(namespace).path());
    match api
        .post(&path, &lease)
        .await
        .map_err(|error| error.to_string())
    {
        Ok(_) => Reach::Unasked,
        Err(message) if message.contains(REPLY) => Reach::Reachable,
        Err(message) if message.contains(NAME) => {
            let cause = message
                .rsplit("failed to call webhook: ")
                .next()
                .unwrap_or_default();
            Reach::Unreachable(cause.to_owned())
        }
        Err(message) => Reach::Untested(message),
    }
}

pub(crate) async fn run(gate: &Gate, webhook: &Webhook) {
    gate.metrics.webhook_reachable(false);
    let mut last_settled = Instant::now();
    let mut previous = Reach::Unasked;
    let mut announced: Option<(Discriminant<Reach>, Instant)> = None;
    loop {
        let reach = send(&gate.cluster.api, &webhook.namespace).await;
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
            announce(gate, webhook, &reach).await;
            announced = Some((sort, Instant::now()));
        }
        if is_settled && reach != Reach::Unasked {
            last_settled = Instant::now();
        }
        tokio::time::sleep(if is_settled { INTERVAL } else { RETRY }).await;
    }
}

async fn announce(gate: &Gate, webhook: &Webhook, reach: &Reach) {
    gate.metrics.webhook_reachable(*reach == Reach::Reachable);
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
        "note": crate::support::one_line(&problem, 900),
        "eventTime": format!("{:.6}", jiff::Timestamp::now()),
        "reportingController": "kubegate",
        "reportingInstance": "kubegate",
        "regarding": {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "name": name},
    });
    let events = Collection::new("events.k8s.io", "v1", "events").within("default");
    if let Err(error) = gate.cluster.api.post(&events.path(), &event).await {
        warn!(%error, "cannot write the Event about the webhook");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_fault_is_not_blamed_on_a_firewall() {
        let problem = |cause: &str| Reach::Unreachable(cause.to_owned()).problem(10250).unwrap();
        assert!(problem("context deadline exceeded").contains("firewall: open TCP port 10250"));
        assert!(!problem(callers::REFUSED).contains("firewall"));
        assert!(problem("net/http: TLS handshake timeout").contains("firewall"));
        assert!(
            !problem("tls: failed to verify certificate: x509: unknown authority")
                .contains("firewall")
        );
    }
}

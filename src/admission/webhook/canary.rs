//! Proves that the API server reaches the webhook.
//!
//! A registration of its own matches only the dry-run create of one labelled Lease, which the
//! webhook denies with a known text. It fails closed, so a failure comes back with its cause.

use serde_json::json;

use super::callers;
use crate::cluster::api::Api;
use crate::cluster::leader::LEASES;
use crate::cluster::owned::name_prefix;

pub(crate) const NAME: &str = "canary.kubegate.io";
pub(crate) const LABEL: &str = "kubegate.io/canary";
pub(super) const REPLY: &str = "the kubegate canary arrived";
pub(crate) const TIMEOUT_SECONDS: u8 = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Reachability {
    /// The canary is not registered.
    #[default]
    Unknown,
    Reachable,
    /// With the API server's account of the call.
    Unreachable(String),
    /// The canary could not be sent.
    Untested(String),
}

impl Reachability {
    /// What is wrong and what to do about it, for a webhook behind `port`.
    pub(crate) fn problem(&self, port: u16) -> Option<String> {
        Some(match self {
            Self::Reachable => return None,
            Self::Unknown => {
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

pub(crate) async fn send(api: &Api, namespace: &str) -> Reachability {
    let lease =
        json!({"metadata": {"generateName": "kubegate-canary-", "labels": {LABEL: "true"}}});
    let path = format!("{}?dryRun=All", LEASES.within(namespace).path());
    match api
        .post(&path, &lease)
        .await
        .map_err(|error| error.to_string())
    {
        Ok(_) => Reachability::Unknown,
        Err(message) if message.contains(REPLY) => Reachability::Reachable,
        Err(message) if message.contains(NAME) => {
            let cause = message
                .rsplit("failed to call webhook: ")
                .next()
                .unwrap_or_default();
            Reachability::Unreachable(cause.to_owned())
        }
        Err(message) => Reachability::Untested(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_fault_is_not_blamed_on_a_firewall() {
        let problem = |cause: &str| {
            Reachability::Unreachable(cause.to_owned())
                .problem(10250)
                .unwrap()
        };
        assert!(problem("context deadline exceeded").contains("firewall: open TCP port 10250"));
        assert!(!problem(callers::REFUSED).contains("firewall"));
        assert!(problem("net/http: TLS handshake timeout").contains("firewall"));
        assert!(
            !problem("tls: failed to verify certificate: x509: unknown authority")
                .contains("firewall")
        );
    }
}

//! The fallback for writers that go straight to the API server.

pub(crate) mod callers;
pub(crate) mod canary;
pub(crate) mod endpoint;
pub(crate) mod handover;
mod review;
pub(crate) mod route;
mod triggers;

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::sync::watch;
use url::Url;

use crate::k8s::admission;
use crate::k8s::names::is_dns_label;
use crate::k8s::pointer::text;
use crate::net::tls::Serving;
use canary::Reachability;
pub(crate) use review::Reviewer;

/// The time that the server usually takes to act on a changed registration.
pub(crate) const REGISTRATION_LAG: Duration = Duration::from_millis(300);

/// Private GKE clusters leave this port open from the control plane.
pub(crate) const DEFAULT_PORT: u16 = 10250;

/// The server calls no webhook about its own admission configuration.
pub(crate) fn is_called_for(group: &str) -> bool {
    group != admission::GROUP
}

/// How the API server finds the webhook.
#[derive(Clone, Debug)]
pub(crate) enum Address {
    Url(Url),
    /// In our own namespace.
    Service {
        name: String,
        port: u16,
    },
}

impl Address {
    pub(crate) fn url(text: &str) -> Result<Self, String> {
        let is_plain = |url: &Url| {
            url.query().is_none() && url.fragment().is_none() && url.username().is_empty()
        };
        match Url::parse(text) {
            Ok(url) if url.scheme() == "https" && is_plain(&url) => Ok(Self::Url(url)),
            _ => Err(
                "expected an https URL with no query, such as https://gate.example:10250"
                    .to_owned(),
            ),
        }
    }

    /// The name that the API server expects in the certificate.
    pub(crate) fn host(&self, namespace: &str) -> String {
        match self {
            Self::Url(url) => url
                .host_str()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .to_owned(),
            Self::Service { name, .. } => format!("{name}.{namespace}.svc"),
        }
    }

    pub(crate) fn service(text: &str) -> Result<Self, String> {
        let (name, port) = text.split_once(':').unwrap_or((text, "443"));
        match u16::from_str(port) {
            Ok(port) if port > 0 && is_dns_label(name) => Ok(Self::Service {
                name: name.to_owned(),
                port,
            }),
            _ => Err("expected NAME or NAME:PORT, such as kubegate-webhook:443".to_owned()),
        }
    }
}

/// One webhook listener, and what is known of the way to it.
pub(crate) struct Webhook {
    address: Address,
    /// The port that we listen on, which is the one that a firewall sees behind a Service.
    listen_port: u16,
    pub(crate) serving: Arc<Serving>,
    pub(crate) namespace: String,
    pub(crate) state: watch::Sender<WebhookState>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct WebhookState {
    pub(crate) reach: Reachability,
    /// Why the registration is not what it should be.
    pub(crate) registration_error: Option<String>,
}

impl Webhook {
    pub(crate) fn new(
        address: Address,
        listen_port: u16,
        serving: Arc<Serving>,
        namespace: &str,
    ) -> Self {
        let state = watch::Sender::new(WebhookState::default());
        Self {
            address,
            listen_port,
            serving,
            namespace: namespace.to_owned(),
            state,
        }
    }

    /// Whether the API server calls us for what the policies match, or is about to.
    pub(crate) fn is_live(&self) -> bool {
        let state = self.state.borrow();
        state.reach == Reachability::Reachable && state.registration_error.is_none()
    }

    pub(crate) fn is_cut_off(&self) -> bool {
        matches!(self.state.borrow().reach, Reachability::Unreachable(_))
    }

    /// The port that a firewall must let the control plane reach.
    pub(crate) fn port(&self) -> u16 {
        match &self.address {
            Address::Url(url) => url.port_or_known_default().unwrap_or(self.listen_port),
            Address::Service { .. } => self.listen_port,
        }
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut WebhookState)) -> bool {
        self.state.send_if_modified(|state| {
            let before = state.clone();
            change(state);
            *state != before
        })
    }

    /// Whether a stored webhook has our address.
    pub(crate) fn is_called_by(&self, hook: &Value) -> bool {
        match &self.address {
            Address::Url(url) => route::split(text(hook, "/clientConfig/url"))
                .is_some_and(|(prefix, _)| prefix == url.as_str().trim_end_matches('/')),
            Address::Service { name, port } => {
                text(hook, "/clientConfig/service/name") == name
                    && text(hook, "/clientConfig/service/namespace") == self.namespace
                    && hook.pointer("/clientConfig/service/port") == Some(&json!(port))
            }
        }
    }

    pub(crate) fn client_config(&self, path: &str) -> Value {
        let mut config = match &self.address {
            Address::Url(url) => {
                json!({"url": format!("{}{path}", url.as_str().trim_end_matches('/'))})
            }
            Address::Service { name, port } => {
                json!({"service": {"namespace": self.namespace, "name": name, "port": port, "path": path}})
            }
        };
        let bundle = self.serving.authority().map(|pem| STANDARD.encode(pem));
        json_patch::merge(&mut config, &json!({"caBundle": bundle}));
        config
    }
}

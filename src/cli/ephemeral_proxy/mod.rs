//! A temporary proxy on loopback that acts with a person's own credentials.

pub(crate) mod child;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower::BoxError;

use crate::cluster::api::{Api, ApiError};
use crate::cluster::kubeconfig::{Context, Files};
use crate::cluster::session::Sessions;
use crate::cluster::version;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::net::server::{self, Drain, Tls};
use crate::net::tls::{generated, pem, provider};
use crate::proxy::Parts;
use crate::proxy::{self, Owner, Upstream};

pub(crate) const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// For a write that the command gave up on, or left to a process in the background.
const GRACE: Duration = Duration::from_secs(1);

/// Connects, and fails with the cause if the cluster is of no use.
pub(crate) async fn reach(context: &Context) -> Result<Sessions, InputError> {
    let sessions = context.connect().await?;
    let checked = match Api::new(sessions.clone()).get::<Value>("/version").await {
        Ok(reply) => version::check(text(&reply, "/gitVersion")).map_err(|error| error.to_string()),
        Err(ApiError::Refused { code: 401, .. }) => {
            Err("the server does not accept its credentials".to_owned())
        }
        Err(error) => Err(error.to_string()),
    };
    checked.map_err(|cause| InputError(format!("the context {:?}: {cause}", context.name)))?;
    Ok(sessions)
}

/// Starts a temporary proxy that lasts as long as the runtime, and connects to it.
pub(crate) async fn reach_ephemeral(
    parts: Arc<Parts>,
    sessions: Sessions,
    context: &Context,
) -> Result<Sessions, InputError> {
    let temporary = EphemeralProxy::start(parts, sessions, context).await?;
    let files = Files::in_memory(temporary.kubeconfig);
    files.context(None)?.connect().await
}

pub(crate) struct EphemeralProxy {
    /// The way in, under the person's own context name. It holds none of their credentials.
    pub(crate) kubeconfig: Value,
    owner: Arc<Owner>,
    drain: Drain,
}

impl EphemeralProxy {
    pub(crate) async fn start(
        parts: Arc<Parts>,
        sessions: Sessions,
        context: &Context,
    ) -> Result<Self, InputError> {
        let started = Self::try_start(parts, sessions, context).await;
        started.map_err(|error| InputError(format!("cannot start a temporary proxy: {error}")))
    }

    async fn try_start(
        parts: Arc<Parts>,
        sessions: Sessions,
        context: &Context,
    ) -> Result<Self, BoxError> {
        let (owner, token) = Owner::new(sessions.acts_as());
        let (owner, drain) = (Arc::new(owner), Drain::default());
        let (tls, authority) = throwaway_certificate()?;
        let listener = TcpListener::bind((ADDRESS, 0)).await?;
        let (name, server) = (&context.name, format!("https://{}", listener.local_addr()?));
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": context.namespace}}],
            "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority-data": authority}}],
            "users": [{"name": name, "user": {"token": token}}],
        });
        let upstream = Upstream::new(sessions, drain.clone());
        let stack = proxy::personal_stack(parts, upstream, Arc::clone(&owner));
        tokio::spawn(server::serve(listener, Some(tls), stack, drain.clone()));
        Ok(Self {
            kubeconfig,
            owner,
            drain,
        })
    }

    /// Whether anything was sent through it.
    pub(crate) async fn stop(self) -> bool {
        self.drain.finish(GRACE).await;
        self.owner.has_called()
    }
}

/// With the certificate as a kubeconfig holds it. The key never leaves this process.
fn throwaway_certificate() -> Result<(Tls, String), BoxError> {
    let key = generated::new_key()?;
    let made = rcgen::CertificateParams::new([ADDRESS.to_string()])?.self_signed(&key)?;
    let chain = vec![made.der().clone()];
    let authority = BASE64_STANDARD.encode(pem::encode(&chain));
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key.into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let tls = Tls {
        config: Arc::new(config),
        clients: Arc::default(),
    };
    Ok((tls, authority))
}

//! Certificates that live in the cluster: our Secret, our published CA, and its client CA.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cluster::api::{Api, ApiError};
use crate::cluster::notes::Note;
use crate::cluster::owned::MANAGED_BY;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::support::LastFailure;
use crate::net::tls::clients::{Authority, Roots};
use crate::net::tls::generated::Generated;
use crate::net::tls::serving::ServingCertificate;
use crate::net::tls::{Pem, PemError, Serving};

pub(crate) const SECRET: &str = "kubegate-tls";
pub(crate) const SECRETS: Collection<'static> = Collection::new("", "v1", "secrets");
/// Where the API server publishes its `--client-ca-file`.
const CLIENT_CA: Note<'static> = Note {
    namespace: "kube-system",
    name: "extension-apiserver-authentication",
    key: "client-ca-file",
};
const POLL: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SourceError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Content(#[from] PemError),
}

impl SourceError {
    /// Whether it takes a person to mend.
    fn is_lasting(&self) -> bool {
        match self {
            Self::Api(error) => matches!(error.code(), Some(400..=404 | 422)),
            Self::Content(_) => true,
        }
    }
}

/// Something to read again and again, and to put in force when it has changed.
pub(crate) trait Source: Send + Sized + 'static {
    /// Completes "cannot ...".
    const JOB: &str;

    fn refresh(&mut self) -> impl Future<Output = Result<(), SourceError>> + Send;
}

/// Returns once `source` is in force, and keeps following it. Only the first load can fail.
pub(crate) async fn follow<S: Source>(mut source: S) -> Result<(), String> {
    let mut failure = LastFailure::default();
    let mut log = move |outcome: Result<(), SourceError>| {
        if let Some(error) = failure.new_in(&outcome) {
            warn!(error, "cannot {}", S::JOB);
        }
    };
    while let Err(error) = source.refresh().await {
        if error.is_lasting() {
            return Err(format!("cannot {}: {error}", S::JOB));
        }
        log(Err(error));
        sleep(RETRY).await;
    }
    tokio::spawn(async move {
        loop {
            sleep(POLL).await;
            log(source.refresh().await);
        }
    });
    Ok(())
}

/// The generated certificate. Any replica may write it, and serves only what was stored: the
/// server lets one of two writers win, and the other takes what it finds.
pub(crate) struct Shared {
    api: Api,
    namespace: String,
    names: BTreeSet<String>,
    serving: Arc<Serving>,
    in_use: Generated,
}

impl Shared {
    pub(crate) fn new(
        api: Api,
        namespace: &str,
        names: BTreeSet<String>,
        serving: Arc<Serving>,
    ) -> Self {
        Self {
            api,
            namespace: namespace.to_owned(),
            names,
            serving,
            in_use: Generated::default(),
        }
    }

    async fn reconcile(&mut self) -> Result<(), SourceError> {
        let secrets = SECRETS.within(&self.namespace);
        let origin = format!("the Secret {}/{SECRET}", self.namespace);
        let stored: Option<Value> = self.api.find(&secrets.item(SECRET)).await?;
        // A deleted Secret comes back with the same CA. An emptied one asks for a new CA.
        let found = stored.as_ref().map_or_else(|| self.in_use.clone(), decode);
        let wanted = found.renewed(&self.names, SystemTime::now());
        let wanted = wanted.map_err(|error| PemError {
            origin: origin.clone(),
            cause: error.to_string(),
        })?;
        let pem = |key: &str, text: &str| Pem {
            origin: format!("{key} in {origin}"),
            bytes: text.into(),
        };
        let credential = ServingCertificate::read(
            &pem("tls.crt", &wanted.certificate),
            &pem("tls.key", &wanted.key),
            Some(&pem("ca.crt", &wanted.authority)),
        )?;
        match stored {
            Some(_) if wanted == found => {}
            Some(mut secret) => {
                json_patch::merge(&mut secret, &encode(&wanted));
                self.api
                    .send::<Value>(Method::PUT, &secrets.item(SECRET), Some(&secret))
                    .await?;
            }
            None => drop(self.api.post(&secrets.path(), &encode(&wanted)).await?),
        }
        if wanted != self.in_use {
            info!("serving the certificate in {origin}");
            self.serving.replace(credential);
            self.in_use = wanted;
        }
        Ok(())
    }
}

impl Source for Shared {
    const JOB: &str = "keep a generated certificate in the Secret kubegate-tls, which is needed without --tls-cert";

    async fn refresh(&mut self) -> Result<(), SourceError> {
        match self.reconcile().await {
            Err(SourceError::Api(error)) if error.code() == Some(409) => self.reconcile().await,
            outcome => outcome,
        }
    }
}

fn decode(secret: &Value) -> Generated {
    let part = |key: &str| {
        let bytes = STANDARD.decode(text(secret, &format!("/data/{key}")));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    };
    Generated {
        authority: part("ca.crt"),
        authority_key: part("ca.key"),
        certificate: part("tls.crt"),
        key: part("tls.key"),
    }
}

fn encode(generated: &Generated) -> Value {
    json!({
        "metadata": {"name": SECRET, "labels": {MANAGED_BY: "kubegate"}},
        "data": {
            "ca.crt": STANDARD.encode(&generated.authority),
            "ca.key": STANDARD.encode(&generated.authority_key),
            "tls.crt": STANDARD.encode(&generated.certificate),
            "tls.key": STANDARD.encode(&generated.key),
        },
    })
}

/// The API server's own authority for client certificates.
pub(crate) struct ClientCa {
    api: Api,
    authority: Arc<Authority>,
    in_use: Option<Pem>,
}

impl ClientCa {
    pub(crate) fn new(api: Api, authority: Arc<Authority>) -> Self {
        Self {
            api,
            authority,
            in_use: None,
        }
    }
}

impl Source for ClientCa {
    const JOB: &str = "load --client-ca-from-cluster";

    async fn refresh(&mut self) -> Result<(), SourceError> {
        let Note {
            namespace,
            name,
            key,
        } = CLIENT_CA;
        let pem = Pem {
            origin: format!("{key} in the ConfigMap {namespace}/{name}"),
            bytes: CLIENT_CA.read(&self.api).await?.unwrap_or_default().into(),
        };
        if self.in_use.as_ref() == Some(&pem) {
            return Ok(());
        }
        // Unlike a file it is never seen half-written, so whatever it lacks was withdrawn.
        let roots = Roots::read(&pem).inspect_err(|_| self.authority.replace(Roots::default()));
        self.in_use = roots.is_ok().then_some(pem);
        self.authority.replace(roots?);
        info!("loaded the cluster's client CA");
        Ok(())
    }
}

/// Keeps the public part of the serving CA where clients can fetch it. Never returns.
pub(crate) async fn publish(api: &Api, namespace: &str, serving: &Serving) {
    let note = Note {
        namespace,
        name: "kubegate-ca",
        key: "ca.crt",
    };
    let mut failure = LastFailure::default();
    let mut changes = serving.changes();
    loop {
        let outcome = note.keep(api, serving.authority().as_deref()).await;
        if let Some(error) = failure.new_in(&outcome) {
            warn!(
                error,
                "cannot publish the serving CA in the ConfigMap kubegate-ca"
            );
        }
        // Either way it is time to look again.
        let _ = timeout(POLL, changes.changed()).await;
    }
}

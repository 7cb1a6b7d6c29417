//! Certificates that live in the cluster: our Secret, our published CA, and its client CA.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::info;

use crate::cluster::api::Api;
use crate::cluster::config_maps::ConfigMapKey;
use crate::cluster::owned::MANAGED_BY;
use crate::controllers::runtime::{
    Controller, FailureLog, ReconcileError, Reconciled, Runtime, Trigger, Work, triggers,
};
use crate::k8s::collection::SECRETS;
use crate::k8s::pointer::text;
use crate::net::tls::clients::{Authority, Roots};
use crate::net::tls::generated::Generated;
use crate::net::tls::serving::ServingCertificate;
use crate::net::tls::{Pem, PemError, Serving};

pub(crate) const SECRET: &str = "kubegate-tls";
/// Where the API server publishes its `--client-ca-file`.
const CLIENT_CA: ConfigMapKey<'static> = ConfigMapKey {
    namespace: "kube-system",
    name: "extension-apiserver-authentication",
    key: "client-ca-file",
};
const POLL: Duration = Duration::from_secs(5);

impl From<PemError> for ReconcileError {
    fn from(error: PemError) -> Self {
        Self::Other(error.to_string())
    }
}

/// Returns once `controller` has put its certificate in force, and leaves it running. Only this first
/// load can fail, and only for a cause that takes a person to mend.
pub(crate) async fn start<C: Controller>(
    runtime: &mut Runtime,
    mut controller: C,
) -> Result<(), String> {
    let log = FailureLog::default();
    while let Err(error) = controller.reconcile(&mut Work::default()).await {
        match &error {
            ReconcileError::Api(cause) if !matches!(cause.code(), Some(400..=404 | 422)) => {
                log.failed(C::JOB, &error);
                sleep(C::BACK_OFF.0).await;
            }
            _ => return Err(format!("cannot {}: {error}", C::JOB)),
        }
    }
    runtime.spawn(controller);
    Ok(())
}

/// The generated certificate. Any replica may write it, and serves only what was stored: the
/// server lets one of two writers win, and the other takes what it finds.
pub(crate) struct GeneratedCertificate {
    api: Api,
    namespace: String,
    names: BTreeSet<String>,
    serving: Arc<Serving>,
    in_use: Generated,
}

impl GeneratedCertificate {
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

    async fn renew(&mut self) -> Result<(), ReconcileError> {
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

impl Controller for GeneratedCertificate {
    const NAME: &str = "certificate";
    const JOB: &str = "keep a generated certificate in the Secret kubegate-tls, which is needed without --tls-cert";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        match self.renew().await {
            Err(ReconcileError::Api(error)) if error.code() == Some(409) => self.renew().await?,
            outcome => outcome?,
        }
        Ok(Some(POLL))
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

impl Controller for ClientCa {
    const NAME: &str = "client-ca";
    const JOB: &str = "load --client-ca-from-cluster";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let ConfigMapKey {
            namespace,
            name,
            key,
        } = CLIENT_CA;
        let pem = Pem {
            origin: format!("{key} in the ConfigMap {namespace}/{name}"),
            bytes: CLIENT_CA.read(&self.api).await?.unwrap_or_default().into(),
        };
        if self.in_use.as_ref() == Some(&pem) {
            return Ok(Some(POLL));
        }
        // Unlike a file it is never seen half-written, so whatever it lacks was withdrawn.
        let roots = Roots::read(&pem).inspect_err(|_| self.authority.replace(Roots::default()));
        self.in_use = roots.is_ok().then_some(pem);
        self.authority.replace(roots?);
        info!("loaded the cluster's client CA");
        Ok(Some(POLL))
    }
}

/// Keeps the public part of the serving CA where clients can fetch it.
#[derive(Clone)]
pub(crate) struct CaPublisher {
    pub(crate) api: Api,
    pub(crate) namespace: String,
    pub(crate) serving: Arc<Serving>,
}

impl Controller for CaPublisher {
    const NAME: &str = "ca-publisher";
    const JOB: &str = "publish the serving CA in the ConfigMap kubegate-ca";

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.serving.changes())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let note = ConfigMapKey {
            namespace: &self.namespace,
            name: "kubegate-ca",
            key: "ca.crt",
        };
        (note.keep(&self.api, self.serving.authority().as_deref())).await?;
        Ok(Some(POLL))
    }
}

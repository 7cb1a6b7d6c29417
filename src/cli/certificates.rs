//! The flags of `kubegate serve` that say where certificates come from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cluster::api::Api;
use crate::controllers::certificates::{self, ClientCa, GeneratedCertificate};
use crate::controllers::runtime::Runtime;
use crate::net::tls::files::{self, PemFile};
use crate::net::tls::{Certificates, PemError, generated};

#[derive(clap::Args)]
#[command(next_help_heading = "Certificates")]
pub(super) struct CertificateArgs {
    /// The serving certificate in PEM, reloaded on change [default: generated, and kept in the Secret kubegate-tls]
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The authority that signed it, for the API server and clients to trust
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
    /// A further host name or address for the generated certificate
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', conflicts_with = "tls_cert", value_parser = generated::name)]
    tls_name: Vec<String>,
    /// The API server's client authority, reloaded on change [default: only tokens are accepted]
    #[arg(long, value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// The same, as the API server publishes it; either needs the right to impersonate
    #[arg(long, conflicts_with = "client_ca")]
    client_ca_from_cluster: bool,
}

impl CertificateArgs {
    pub(super) fn accepts_clients(&self) -> bool {
        self.client_ca.is_some() || self.client_ca_from_cluster
    }

    pub(super) fn generates(&self) -> bool {
        self.tls_cert.is_none()
    }

    /// Loads the certificates that come from files, and reloads them on change.
    pub(super) fn load_files(
        &self,
        webhook_client_ca: Option<&Path>,
    ) -> Result<Certificates, PemError> {
        let pem = |flag, file: &Path| PemFile {
            flag,
            file: file.to_owned(),
        };
        let certificates = Certificates::default();
        if let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) {
            let authority = self.tls_ca.as_ref().map(|file| pem("--tls-ca", file));
            let (certificate, key) = (pem("--tls-cert", certificate), pem("--tls-key", key));
            files::follow_serving(&certificates.serving, certificate, key, authority)?;
        }
        if let Some(file) = &self.client_ca {
            files::follow_client_ca(&certificates.clients, pem("--client-ca", file))?;
        }
        if let Some(file) = webhook_client_ca {
            let file = pem("--webhook-client-ca", file);
            files::follow_client_ca(&certificates.webhook_clients, file)?;
        }
        Ok(certificates)
    }

    /// Loads and follows those that come from the cluster. `hosts` are our names from other flags.
    pub(super) async fn load_from_cluster(
        &self,
        runtime: &mut Runtime,
        certificates: &Certificates,
        api: &Api,
        namespace: &str,
        hosts: &[String],
    ) -> Result<(), String> {
        if self.client_ca_from_cluster {
            let authority = ClientCa::new(api.clone(), Arc::clone(&certificates.clients));
            certificates::start(runtime, authority).await?;
        }
        if self.generates() {
            let (names, serving) = (
                self.names(namespace, hosts),
                Arc::clone(&certificates.serving),
            );
            let generated = GeneratedCertificate::new(api.clone(), namespace, names, serving);
            certificates::start(runtime, generated).await?;
        }
        Ok(())
    }

    fn names(&self, namespace: &str, hosts: &[String]) -> BTreeSet<String> {
        let loopback = ["localhost", "127.0.0.1", "::1"].map(str::to_owned);
        let service =
            ["", ".svc", ".svc.cluster.local"].map(|end| format!("kubegate.{namespace}{end}"));
        let given = hosts.iter().chain(&self.tls_name).cloned();
        loopback.into_iter().chain(service).chain(given).collect()
    }
}

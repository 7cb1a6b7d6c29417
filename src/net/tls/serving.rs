//! The certificate that the proxy and the webhook present.

use std::sync::Arc;

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ServerConfig};
use tokio::sync::watch;

use super::clients::HoldsKey;
use super::{Pem, PemError, algorithms, expiries, pem, provider};

/// A certificate and key that were found to belong together.
#[derive(Debug)]
pub(crate) struct Credential {
    key: Arc<CertifiedKey>,
    /// Empty when clients are expected to know the authority already.
    authorities: Vec<CertificateDer<'static>>,
}

impl Credential {
    pub(crate) fn read(
        certificate: &Pem,
        key: &Pem,
        authority: Option<&Pem>,
    ) -> Result<Self, PemError> {
        let chain = certificate.parse(pem::certificates)?;
        check_dates(&chain).map_err(|cause| certificate.error(cause))?;
        let authorities = authority.map(|authority| signers(&chain, authority, certificate));
        let authorities = authorities.transpose()?.unwrap_or_default();
        match CertifiedKey::from_der(chain, key.parse(pem::private_key)?, &provider()) {
            Ok(key) => Ok(Self {
                key: Arc::new(key),
                authorities,
            }),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(key.error(format!("the key does not match {}", certificate.origin)))
            }
            Err(error @ rustls::Error::InvalidCertificate(_)) => Err(certificate.error(error)),
            Err(error) => Err(key.error(error)),
        }
    }
}

/// Each handshake takes the credential of its moment, and fails while there is none.
#[derive(Debug, Default)]
pub(crate) struct Serving(watch::Sender<Option<Credential>>);

impl Serving {
    pub(crate) fn replace(&self, credential: Credential) {
        self.0.send_replace(Some(credential));
    }

    pub(crate) fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.0.subscribe()
    }

    /// What clients must trust, in PEM: the certificates alone, whatever else their file held.
    pub(crate) fn authority(&self) -> Option<String> {
        let bundle = pem::encode(&self.0.borrow().as_ref()?.authorities);
        Some(bundle).filter(|bundle| !bundle.is_empty())
    }

    /// Of the certificate, and of its authority.
    pub(super) fn expiries(&self) -> (Option<i64>, Option<i64>) {
        match &*self.0.borrow() {
            Some(Credential { key, authorities }) => {
                (expiries(&key.cert).min(), expiries(authorities).max())
            }
            None => (None, None),
        }
    }

    /// Asks for a client certificate, and leaves judging it to `clients::Authority`.
    pub(crate) fn server_config(self: &Arc<Self>) -> Result<Arc<ServerConfig>, rustls::Error> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(HoldsKey))
            .with_cert_resolver(Arc::<Self>::clone(self));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.borrow().as_ref()?.key))
    }
}

fn check_dates(chain: &[CertificateDer<'_>]) -> Result<(), String> {
    let leaf = chain
        .first()
        .and_then(|leaf| x509_parser::parse_x509_certificate(leaf).ok());
    match leaf.map(|(_, leaf)| leaf.validity().clone()) {
        Some(dates) if !dates.is_valid() => Err(format!(
            "the certificate has expired or is not valid yet: it runs from {} to {}",
            dates.not_before, dates.not_after
        )),
        _ => Ok(()),
    }
}

/// The certificates in `authority`, provided that one of them signed `chain`.
fn signers(
    chain: &[CertificateDer<'_>],
    authority: &Pem,
    certificate: &Pem,
) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let (trusted, roots) = authority.authorities()?;
    let Some((leaf, intermediates)) = chain
        .split_first()
        .filter(|(leaf, _)| !trusted.contains(leaf))
    else {
        return Ok(trusted);
    };
    let leaf = ParsedCertificate::try_from(leaf).map_err(|error| certificate.error(error))?;
    let now = UnixTime::now();
    match verify_server_cert_signed_by_trust_anchor(
        &leaf,
        &roots,
        intermediates,
        now,
        algorithms().all,
    ) {
        Err(rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        )) => Err(authority.error(format!("it did not sign {}", certificate.origin))),
        // Go clients accept some certificates that rustls would not.
        _ => Ok(trusted),
    }
}

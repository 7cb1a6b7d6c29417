//! The certificate that the proxy and the webhook present.

use std::sync::Arc;

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ServerConfig};
use tokio::sync::watch;

use super::clients::KeyPossessionVerifier;
use super::{Pem, PemError, algorithms, expiries, parse, pem, provider};

/// A certificate and key that were found to belong together.
#[derive(Debug)]
pub(crate) struct ServingCertificate {
    key: Arc<CertifiedKey>,
    /// Empty when clients are expected to know the authority already.
    authorities: Vec<CertificateDer<'static>>,
}

impl ServingCertificate {
    pub(crate) fn read(
        certificate: &Pem,
        key: &Pem,
        authority: Option<&Pem>,
    ) -> Result<Self, PemError> {
        let chain = certificate.parse(pem::certificates)?;
        if let Some(leaf) = chain.first().and_then(|leaf| parse(leaf))
            && !leaf.validity().is_valid()
        {
            let (from, to) = (leaf.validity().not_before, leaf.validity().not_after);
            return Err(certificate.error(format!(
                "the certificate has expired or is not valid yet: it runs from {from} to {to}"
            )));
        }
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

/// The serving certificate in force. Handshakes fail until there is one.
#[derive(Debug, Default)]
pub(crate) struct Serving(watch::Sender<Option<ServingCertificate>>);

impl Serving {
    pub(crate) fn replace(&self, credential: ServingCertificate) {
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

    /// When the certificate and its CA expire, in Unix seconds.
    pub(super) fn expiries(&self) -> (Option<i64>, Option<i64>) {
        match &*self.0.borrow() {
            Some(ServingCertificate { key, authorities }) => {
                (expiries(&key.cert).min(), expiries(authorities).max())
            }
            None => (None, None),
        }
    }

    /// Asks for a client certificate, and leaves judging it to `clients::Authority`.
    pub(crate) fn server_config(self: &Arc<Self>) -> Result<Arc<ServerConfig>, rustls::Error> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(KeyPossessionVerifier))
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

/// The certificates in `authority`, provided that one of them signed `chain`.
fn signers(
    chain: &[CertificateDer<'_>],
    authority: &Pem,
    certificate: &Pem,
) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let (trusted, roots) = authority.authorities()?;
    let to_verify = chain.split_first().filter(|it| !trusted.contains(it.0));
    let Some((leaf, intermediates)) = to_verify else {
        return Ok(trusted);
    };
    let leaf = ParsedCertificate::try_from(leaf).map_err(|error| certificate.error(error))?;
    let (now, all) = (UnixTime::now(), algorithms().all);
    match verify_server_cert_signed_by_trust_anchor(&leaf, &roots, intermediates, now, all) {
        Err(rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        )) => Err(authority.error(format!("it did not sign {}", certificate.origin))),
        // Go clients accept some certificates that rustls would not.
        _ => Ok(trusted),
    }
}

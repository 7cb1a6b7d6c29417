//! The serving certificate, and the certificates of clients. Both can change while we serve.

pub(crate) mod clients;
pub(crate) mod files;
pub(crate) mod generated;
pub(crate) mod outbound;
pub(crate) mod pem;
pub(crate) mod serving;
mod signatures;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::X509Certificate;

use clients::Authority;
use pem::PemFormatError;
pub(crate) use serving::Serving;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{origin}: {cause}")]
pub(crate) struct PemError {
    pub(crate) origin: String,
    pub(crate) cause: String,
}

/// PEM text, and the flag or object that it came from.
#[derive(Clone, PartialEq)]
pub(crate) struct Pem {
    pub(crate) origin: String,
    pub(crate) bytes: Vec<u8>,
}

impl Pem {
    fn error(&self, cause: impl ToString) -> PemError {
        PemError {
            origin: self.origin.clone(),
            cause: cause.to_string(),
        }
    }

    fn parse<T>(&self, parser: fn(&[u8]) -> Result<T, PemFormatError>) -> Result<T, PemError> {
        parser(&self.bytes).map_err(|cause| self.error(cause))
    }

    fn authorities(&self) -> Result<(Vec<CertificateDer<'static>>, RootCertStore), PemError> {
        let certificates = self.parse(pem::certificates)?;
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            let added = roots.add(certificate.clone());
            added.map_err(|error| self.error(error))?;
        }
        Ok((certificates, roots))
    }
}

/// In Unix seconds. A chain is valid until the earliest, and a CA bundle until the latest.
fn expiries<'a>(certificates: &'a [CertificateDer<'_>]) -> impl Iterator<Item = i64> + 'a {
    parse_all(certificates).map(|certificate| certificate.validity().not_after.timestamp())
}

fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    Some(x509_parser::parse_x509_certificate(der).ok()?.1)
}

/// Leaves out those that cannot be parsed.
fn parse_all<'a>(all: &'a [CertificateDer<'_>]) -> impl Iterator<Item = X509Certificate<'a>> {
    all.iter().filter_map(|der| parse(der))
}

/// The one crypto provider.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

/// Everything that the listeners present and trust.
#[derive(Default)]
pub(crate) struct Certificates {
    pub(crate) serving: Arc<Serving>,
    pub(crate) clients: Arc<Authority>,
    pub(crate) webhook_clients: Arc<Authority>,
}

impl Certificates {
    /// When each of those in use expires, in Unix seconds.
    pub(crate) fn expiries(&self) -> BTreeMap<String, i64> {
        let (certificate, authority) = self.serving.expiries();
        let all = [
            ("the serving certificate", certificate),
            ("the serving CA", authority),
            ("the client CA", self.clients.expiry()),
            ("the webhook's client CA", self.webhook_clients.expiry()),
        ];
        all.into_iter()
            .filter_map(|(name, expires)| Some((name.to_owned(), expires?)))
            .collect()
    }
}

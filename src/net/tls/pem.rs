//! Reads PEM. The only user of rustls-pemfile, which is no longer maintained.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::parse;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PemFormatError {
    #[error("a PEM section is cut short or is not base64")]
    Malformed,
    #[error("no PEM certificate (BEGIN CERTIFICATE) in it")]
    NoCertificate,
    #[error("certificate {0} is not X.509")]
    NotX509(usize),
    #[error("no unencrypted PEM private key in it")]
    NoKey,
    #[error("a PEM section is encrypted, cut short or not base64")]
    MalformedKey,
}

pub(crate) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemFormatError> {
    let found: Result<Vec<_>, _> = rustls_pemfile::certs(&mut without_bom(pem)).collect();
    let certificates = found.map_err(|_| PemFormatError::Malformed)?;
    match certificates.iter().position(|der| parse(der).is_none()) {
        Some(index) => Err(PemFormatError::NotX509(index + 1)),
        None if certificates.is_empty() => Err(PemFormatError::NoCertificate),
        None => Ok(certificates),
    }
}

/// Skips broken certificates, as Go does in a CA bundle. Fails if none is left.
pub(crate) fn readable_certificates(
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, PemFormatError> {
    let is_x509 = |der: &CertificateDer<'_>| parse(der).is_some();
    let readable: Vec<_> = (rustls_pemfile::certs(&mut without_bom(pem)).flatten())
        .filter(is_x509)
        .collect();
    match readable.is_empty() {
        true => certificates(pem),
        false => Ok(readable),
    }
}

pub(crate) fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, PemFormatError> {
    rustls_pemfile::private_key(&mut without_bom(pem))
        .map_err(|_| PemFormatError::MalformedKey)?
        .ok_or(PemFormatError::NoKey)
}

pub(crate) fn encode(certificates: &[CertificateDer<'_>]) -> String {
    let section = |der: &CertificateDer<'_>| {
        let lines: Vec<String> = der.chunks(48).map(|chunk| STANDARD.encode(chunk)).collect();
        format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            lines.join("\n")
        )
    };
    certificates.iter().map(section).collect()
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

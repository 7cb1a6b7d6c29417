//! Reads PEM. The only user of rustls-pemfile, which is no longer maintained.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub(crate) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Result<Vec<_>, _> = rustls_pemfile::certs(&mut without_bom(pem)).collect();
    let certificates =
        found.map_err(|_| "a PEM section is cut short or is not base64".to_owned())?;
    if certificates.is_empty() {
        return Err("no PEM certificate (BEGIN CERTIFICATE) in it".to_owned());
    }
    for (index, certificate) in certificates.iter().enumerate() {
        x509_parser::parse_x509_certificate(certificate)
            .map_err(|_| format!("certificate {} is not X.509", index + 1))?;
    }
    Ok(certificates)
}

/// Those that can be read, as Go takes a bundle of authorities. Fails if there is none.
pub(crate) fn readable_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let is_x509 = |der: &CertificateDer<'_>| super::parse(der).is_some();
    let readable: Vec<_> = (rustls_pemfile::certs(&mut without_bom(pem)).flatten())
        .filter(is_x509)
        .collect();
    match readable.is_empty() {
        true => certificates(pem),
        false => Ok(readable),
    }
}

pub(crate) fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, String> {
    match rustls_pemfile::private_key(&mut without_bom(pem)) {
        Ok(Some(key)) => Ok(key),
        Ok(None) => Err("no unencrypted PEM private key in it".to_owned()),
        Err(_) => Err("a PEM section is encrypted, cut short or not base64".to_owned()),
    }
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

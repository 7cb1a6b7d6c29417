//! Checks signatures by a certificate's key, for the certificates that Go accepts and webpki
//! will not parse or trust: those of version 1, and a CA that serves as its own end entity.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, DigitallySignedStruct, Error};
use x509_parser::prelude::X509Certificate;

use super::{algorithms, parse};

/// x509-parser's own check lacks P-521, and allows SHA-1.
pub(super) fn is_issued_by(certificate: &X509Certificate<'_>, by: &X509Certificate<'_>) -> bool {
    let signed = certificate.tbs_certificate.as_ref();
    // The signed part names its algorithm. Looking for that only saves trying the others.
    let named = algorithms().all.iter().filter(|algorithm| {
        let id = algorithm.signature_alg_id();
        signed.windows(id.len()).any(|bytes| bytes == &*id)
    });
    by.subject() == certificate.issuer()
        && verifies(named, by, signed, &certificate.signature_value.data)
}

fn verifies<'a>(
    mut algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    signer: &X509Certificate<'_>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.public_key().subject_public_key.data;
    algorithms.any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}

pub(super) fn verify_tls12(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let signer = parse(certificate).ok_or(CertificateError::BadEncoding)?;
    let of_scheme = (algorithms().mapping.iter())
        .filter(|(scheme, _)| *scheme == signed.scheme)
        .flat_map(|(_, algorithms)| *algorithms);
    match verifies(of_scheme, &signer, message, signed.signature()) {
        true => Ok(HandshakeSignatureValid::assertion()),
        false => Err(CertificateError::BadSignature.into()),
    }
}

pub(super) fn verify_tls13(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let signer = parse(certificate).ok_or(CertificateError::BadEncoding)?;
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    verify_tls13_signature_with_raw_key(message, &key, signed, &algorithms())
}

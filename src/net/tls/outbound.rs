//! TLS for the connections that we open. It trusts and presents what Go would, so that a
//! kubeconfig that works with kubectl works here.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use x509_parser::prelude::X509Certificate;

use super::{algorithms, parse, parse_all, pem, provider, signatures};

/// Which server certificates to accept.
#[derive(Debug)]
pub(crate) enum Trust {
    Authorities(Vec<CertificateDer<'static>>, RootCertStore),
    /// `insecure-skip-tls-verify`.
    Anybody,
}

impl Trust {
    /// A certificate that cannot be read is passed over, as long as one can.
    pub(crate) fn bundle(pem: &[u8]) -> Result<Arc<Self>, pem::PemFormatError> {
        pem::readable_certificates(pem).map(Self::of)
    }

    /// The system's CAs. A container image may have none, which is no error until TLS is used.
    pub(crate) fn system() -> Arc<Self> {
        Self::system_and(&[])
    }

    pub(crate) fn system_and(others: &[CertificateDer<'static>]) -> Arc<Self> {
        let mut certificates = rustls_native_certs::load_native_certs().certs;
        certificates.extend_from_slice(others);
        Self::of(certificates)
    }

    fn of(certificates: Vec<CertificateDer<'static>>) -> Arc<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Arc::new(Self::Authorities(certificates, roots))
    }

    pub(crate) fn config(
        self: &Arc<Self>,
        identity: Option<ClientIdentity>,
    ) -> Result<Arc<ClientConfig>, String> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::<Self>::clone(self));
        Ok(Arc::new(match identity {
            Some(ClientIdentity(key)) => {
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key)))
            }
            None => builder.with_no_client_auth(),
        }))
    }
}

/// A client certificate and its key.
pub(crate) struct ClientIdentity(CertifiedKey);

impl ClientIdentity {
    /// rustls would match the two through webpki, which refuses a certificate of version 1.
    pub(crate) fn read(certificate: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = pem::certificates(certificate)
            .map_err(|cause| format!("the client certificate: {cause}"))?;
        let key = pem::private_key(key).map_err(|cause| format!("the client key: {cause}"))?;
        let key = provider().key_provider.load_private_key(key).map_err(
            |_| "the client key is not RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519",
        )?;
        let leaf = chain.first().and_then(|leaf| parse(leaf));
        if leaf.as_ref().map(|leaf| leaf.public_key().raw) != key.public_key().as_deref() {
            return Err("the client key does not match the client certificate".to_owned());
        }
        Ok(Self(CertifiedKey::new(chain, key)))
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Self::Authorities(authorities, roots) = self else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(der)?;
        let leaf = parse(der).ok_or(CertificateError::BadEncoding)?;
        // webpki wants every server to have an issuer, and none to be marked as a CA.
        if authorities.contains(der) || leaf.is_ca() && has_plain_issuer(&leaf, authorities) {
            check_may_serve(&leaf, now)?;
        } else {
            let all = algorithms().all;
            verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all)?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls12(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls13(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

/// Whether a CA without name constraints signed `leaf`. Only webpki can check such constraints.
fn has_plain_issuer(leaf: &X509Certificate<'_>, authorities: &[CertificateDer<'_>]) -> bool {
    parse_all(authorities).any(|authority| {
        authority.is_ca()
            && matches!(authority.name_constraints(), Ok(None))
            && signatures::is_issued_by(leaf, &authority)
    })
}

fn check_may_serve(leaf: &X509Certificate<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let (dates, now) = (leaf.validity(), i128::from(now.as_secs()));
    if now < dates.not_before.timestamp().into() {
        return Err(CertificateError::NotValidYet);
    }
    if now > dates.not_after.timestamp().into() {
        return Err(CertificateError::Expired);
    }
    match leaf.extended_key_usage() {
        Ok(None) => Ok(()),
        Ok(Some(usage)) if usage.value.server_auth || usage.value.any => Ok(()),
        _ => Err(CertificateError::InvalidPurpose),
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
        GeneralSubtree, IsCa, KeyPair, NameConstraints,
    };

    use super::*;

    type Made = CertifiedIssuer<'static, KeyPair>;

    /// A certificate for `api.example`, which is marked as a CA unless `change` says otherwise.
    fn made(by: Option<&Made>, change: impl Fn(&mut CertificateParams)) -> Made {
        let mut params = CertificateParams::new(["api.example".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let name = if by.is_some() { "server" } else { "root" };
        params.distinguished_name.push(DnType::CommonName, name);
        change(&mut params);
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512).unwrap();
        match by {
            Some(issuer) => CertifiedIssuer::signed_by(params, key, issuer).unwrap(),
            None => CertifiedIssuer::self_signed(params, key).unwrap(),
        }
    }

    fn accepts(trusted: &Made, served: &Made, name: &'static str) -> bool {
        let (trust, name) = (Trust::bundle(trusted.pem().as_bytes()), name.try_into());
        (trust.unwrap())
            .verify_server_cert(served.der(), &[], &name.unwrap(), &[], UnixTime::now())
            .is_ok()
    }

    #[test]
    fn a_servers_own_certificate_is_trusted_for_its_name_dates_and_purpose() {
        let root = made(None, |_| {});
        let leaf = made(Some(&root), |params| params.is_ca = IsCa::NoCa);
        for own in [&root, &leaf] {
            assert!(accepts(own, own, "api.example"));
            assert!(!accepts(own, own, "other.example"));
        }
        assert!(!accepts(&leaf, &root, "api.example"));
        assert!(!accepts(&root, &made(None, |_| {}), "api.example"));
        let faults: [fn(&mut CertificateParams); 3] = [
            |params| params.not_after = rcgen::date_time_ymd(2000, 1, 1),
            |params| params.not_before = rcgen::date_time_ymd(3000, 1, 1),
            |params| params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth],
        ];
        for unfit in faults.map(|fault| made(None, fault)) {
            assert!(!accepts(&unfit, &unfit, "api.example"));
        }
    }

    #[test]
    fn a_server_that_is_marked_as_a_ca_needs_an_issuer_that_may_vouch_for_it() {
        let vouches = |root: Made| accepts(&root, &made(Some(&root), |_| {}), "api.example");
        assert!(vouches(made(None, |_| {})));
        assert!(!vouches(made(None, |params| params.is_ca = IsCa::NoCa)));
        assert!(!vouches(made(None, |params| {
            params.name_constraints = Some(NameConstraints {
                permitted_subtrees: vec![GeneralSubtree::DnsName("other.example".to_owned())],
                excluded_subtrees: Vec::new(),
            });
        })));
        let by_another = made(Some(&made(None, |_| {})), |_| {});
        assert!(!accepts(&made(None, |_| {}), &by_another, "api.example"));
    }
}

//! Client certificates, read as kube-apiserver reads them.
//!
//! Like the server, the handshake proves only that the client holds the key. Trust is decided
//! afterwards, so that a caller with a stray certificate can still use a token or hear a 401.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, SignatureScheme};
use sha2::{Digest, Sha256};
use x509_parser::prelude::{AttributeTypeAndValue, X509Certificate, X509Version};

use super::signatures::{self, is_issued_by};
use super::{Pem, PemError, algorithms, parse, parse_all, provider};
use crate::k8s::attributes::{UserInfo, add_implied_group};
use crate::k8s::support::locked;

const UID_OID: &str = "1.3.6.1.4.1.57683.2";
const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

/// The certificate that a client sent in its handshake, if any.
#[derive(Clone, Default)]
pub(crate) struct ClientCertificate(Option<Arc<Chain>>);

struct Chain {
    leaf: CertificateDer<'static>,
    rest: Vec<CertificateDer<'static>>,
    authority: Arc<Authority>,
    /// The last result, and the roots that it was verified against.
    verified: Mutex<Option<(Arc<Roots>, Verification)>>,
}

type Verification = Result<VerifiedUser, String>;

#[derive(Clone)]
struct VerifiedUser {
    user: Arc<UserInfo>,
    expires: i64,
}

impl ClientCertificate {
    /// The user as of now: a connection can outlive its certificate, and its authority.
    pub(crate) fn user(&self) -> Result<Option<Arc<UserInfo>>, String> {
        let Some(chain) = &self.0 else {
            return Ok(None);
        };
        let VerifiedUser { user, expires } = chain.verify()?;
        if jiff::Timestamp::now().as_second() > expires {
            return Err("it has expired".to_owned());
        }
        Ok(Some(user))
    }
}

impl Chain {
    fn verify(&self) -> Verification {
        let roots = self.authority.0.load_full();
        let mut verified = locked(&self.verified);
        verified.take_if(|(by, _)| !Arc::ptr_eq(by, &roots));
        let verify = || (Arc::clone(&roots), roots.verify(&self.leaf, &self.rest));
        verified.get_or_insert_with(verify).1.clone()
    }
}

/// The client CAs in force. The default trusts nobody.
#[derive(Default)]
pub(crate) struct Authority(ArcSwap<Roots>);

impl Authority {
    /// Open connections are verified again on their next request.
    pub(crate) fn replace(&self, roots: Roots) {
        self.0.store(Arc::new(roots));
    }

    pub(super) fn expiry(&self) -> Option<i64> {
        super::expiries(&self.0.load().certificates).max()
    }

    /// Keeps a client's chain, to be verified when a request needs its user.
    pub(crate) fn presented(
        self: &Arc<Self>,
        chain: Option<&[CertificateDer<'static>]>,
    ) -> ClientCertificate {
        let chain = chain
            .and_then(<[_]>::split_first)
            .map(|(leaf, rest)| Chain {
                leaf: leaf.clone(),
                rest: rest.to_vec(),
                authority: Arc::clone(self),
                verified: Mutex::default(),
            });
        ClientCertificate(chain.map(Arc::new))
    }
}

#[derive(Default)]
pub(crate) struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    verifier: Option<Arc<dyn ClientCertVerifier>>,
}

impl Roots {
    pub(crate) fn read(pem: &Pem) -> Result<Self, PemError> {
        let (certificates, roots) = pem.authorities()?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider()).build();
        Ok(Self {
            certificates,
            verifier: Some(verifier.map_err(|error| pem.error(error))?),
        })
    }

    fn verify(&self, der: &CertificateDer<'_>, rest: &[CertificateDer<'_>]) -> Verification {
        let no_roots = "kubegate runs without --client-ca or --client-ca-from-cluster";
        let verifier = self.verifier.as_ref().ok_or(no_roots)?;
        let leaf = parse(der).ok_or("it is not X.509")?;
        let authorities = Vec::from_iter(parse_all(&self.certificates));
        if leaf.version() == X509Version::V1 {
            verify_version_1(&leaf, &authorities)?;
        } else {
            let verified = verifier.verify_client_cert(der, rest, UnixTime::now());
            verified.map_err(|error| error.to_string())?;
        }
        let issuers = Vec::from_iter(parse_all(rest).chain(authorities));
        let user = Arc::new(user(&leaf, der)?);
        Ok(VerifiedUser {
            user,
            expires: chain_expiry(&leaf, &issuers, rest.len()),
        })
    }
}

/// `openssl x509 -req` used to default to version 1, which the server accepts and webpki does not.
fn verify_version_1(
    leaf: &X509Certificate<'_>,
    authorities: &[X509Certificate<'_>],
) -> Result<(), String> {
    if !authorities.iter().any(|by| is_issued_by(leaf, by)) {
        return Err("no trusted authority signed it".to_owned());
    }
    if !leaf.validity().is_valid() {
        return Err("it has expired or is not valid yet".to_owned());
    }
    Ok(())
}

/// The earliest expiry in the chain, its CA included.
fn chain_expiry(leaf: &X509Certificate<'_>, issuers: &[X509Certificate<'_>], depth: usize) -> i64 {
    let end = |certificate: &X509Certificate<'_>| certificate.validity().not_after.timestamp();
    let (mut link, mut expires) = (leaf, end(leaf));
    for _ in 0..=depth.min(8) {
        let signers = issuers.iter().filter(|by| is_issued_by(link, by));
        let Some(signer) = signers.max_by_key(|signer| end(signer)) else {
            break;
        };
        (link, expires) = (signer, expires.min(end(signer)));
    }
    expires
}

fn user(leaf: &X509Certificate<'_>, der: &[u8]) -> Result<UserInfo, String> {
    let subject = leaf.subject();
    let mut names = texts(subject.iter_common_name())?;
    let username = names.pop().ok_or("it has no common name")?;
    let attributes = subject.iter_attributes();
    let mut uids = texts(attributes.filter(|part| part.attr_type().to_id_string() == UID_OID))?;
    if uids.len() > 1 {
        return Err("it has more than one uid".to_owned());
    }
    let mut groups = texts(subject.iter_organization())?;
    add_implied_group(&username, &mut groups);
    let fingerprint = format!("X509SHA256={}", hex::encode(Sha256::digest(der)));
    Ok(UserInfo {
        username,
        uid: uids.pop().unwrap_or_default(),
        groups,
        extra: BTreeMap::from([(CREDENTIAL_ID.to_owned(), vec![fingerprint])]),
    })
}

/// Refuses names that impersonation would change: a header trims `admin ` to `admin`, and an
/// empty name would leave our own identity in place.
fn texts<'a>(
    parts: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>,
) -> Result<Vec<String>, String> {
    let fits =
        |text: &&str| !text.is_empty() && text.trim() == *text && !text.contains(char::is_control);
    let texts: Option<Vec<String>> = parts
        .map(|part| part.as_str().ok().filter(fits).map(str::to_owned))
        .collect();
    texts.ok_or_else(|| "its subject has a name that cannot be impersonated exactly".to_owned())
}

/// Checks only that the client holds its key. It hints at no CA, since those can change.
#[derive(Debug)]
pub(super) struct KeyPossessionVerifier;

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        signatures::verify_tls12(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        signatures::verify_tls13(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;
    use crate::k8s::attributes::AUTHENTICATED;

    fn read(name: &str, group: Option<&str>) -> Result<UserInfo, String> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        if let Some(group) = group {
            params
                .distinguished_name
                .push(DnType::OrganizationName, group);
        }
        let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
        user(&parse(certificate.der()).unwrap(), certificate.der())
    }

    #[test]
    fn a_service_account_name_earns_no_service_account_groups() {
        assert_eq!(
            read("system:serviceaccount:a:b", None).unwrap().groups,
            [AUTHENTICATED]
        );
        assert_eq!(
            read("alice", Some("dev")).unwrap().groups,
            ["dev", AUTHENTICATED]
        );
    }

    #[test]
    fn names_that_a_header_would_change_are_refused() {
        for name in ["", "admin ", " admin", "admin\nx"] {
            assert!(read(name, None).is_err(), "{name:?}");
        }
        assert!(read("alice", Some("system:masters ")).is_err());
    }
}

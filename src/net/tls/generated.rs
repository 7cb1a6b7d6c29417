//! The CA and the serving certificate that kubegate generates.
//!
//! The CA's key and name never change, so a client that trusts it also trusts every renewal.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::X509Certificate;

use super::{parse, pem};
use crate::k8s::names::is_dns_word;

const DAY: Duration = Duration::from_secs(86_400);
const AUTHORITY: Lifetime = Lifetime {
    days: 20 * 365,
    renew_with_days_left: 5 * 365,
};
const SERVING: Lifetime = Lifetime {
    days: 90,
    renew_with_days_left: 30,
};

struct Lifetime {
    days: u32,
    renew_with_days_left: u32,
}

/// Normalizes a host name or an address to the form in which it is read back from a certificate.
pub(crate) fn name(text: &str) -> Result<String, String> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(address.to_string());
    }
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let host = name.strip_prefix("*.").unwrap_or(&name);
    if name.len() <= 253 && host.split('.').all(is_dns_word) {
        return Ok(name);
    }
    Err("expected a host name or an IP address, with no scheme or port".to_owned())
}

/// Each part is in PEM, and empty until it is made.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Generated {
    pub(crate) authority: String,
    pub(crate) authority_key: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum IssueError {
    #[error(
        "it holds something other than a CA that kubegate made; delete it, or give --tls-cert and --tls-key"
    )]
    Foreign,
    #[error("cannot make a certificate: {0}")]
    Failed(#[from] rcgen::Error),
}

impl Generated {
    /// A copy in which each part that is missing or about to expire is generated anew.
    pub(crate) fn renewed(
        &self,
        names: &BTreeSet<String>,
        now: SystemTime,
    ) -> Result<Self, IssueError> {
        let mut next = self.clone();
        let authority = authority_params(now);
        let authority_key = if *self == Self::default() {
            let key = new_key()?;
            next.authority_key = key.serialize_pem();
            next.authority = authority.self_signed(&key)?.pem();
            key
        } else {
            KeyPair::from_pem(&self.authority_key).map_err(|_| IssueError::Foreign)?
        };
        let is_due = inspect(&next.authority, |found| {
            let is_ours = found.subject().to_string() == "CN=kubegate-ca"
                && found.public_key().raw == authority_key.subject_public_key_info();
            is_ours.then(|| AUTHORITY.is_due(found, now))
        });
        if is_due.ok_or(IssueError::Foreign)? {
            next.authority = authority.self_signed(&authority_key)?.pem();
        }
        let held = inspect(&self.certificate, |found| {
            (!SERVING.is_due(found, now)).then(|| names_in(found))
        });
        let held = held.unwrap_or_default();
        if !held.is_superset(names) {
            // Existing names stay, or replicas with different flags would keep removing each other's.
            let mut params = CertificateParams::new(Vec::from_iter(names | &held))?;
            SERVING.stamp(&mut params, "kubegate", now);
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.use_authority_key_identifier_extension = true;
            let key = new_key()?;
            let issuer = Issuer::new(authority, authority_key);
            next.certificate = params.signed_by(&key, &issuer)?.pem();
            next.key = key.serialize_pem();
        }
        Ok(next)
    }
}

impl Lifetime {
    fn is_due(&self, certificate: &X509Certificate<'_>, now: SystemTime) -> bool {
        let end = u64::try_from(certificate.validity().not_after.timestamp()).unwrap_or_default();
        end < (since_epoch(now) + DAY * self.renew_with_days_left).as_secs()
    }

    fn stamp(&self, params: &mut CertificateParams, name: &str, now: SystemTime) {
        let now = rcgen::date_time_ymd(1970, 1, 1) + since_epoch(now);
        // Leaves room for clocks that differ.
        params.not_before = now - DAY;
        params.not_after = now + DAY * self.days;
        // The default derives from the key, which a renewed CA keeps.
        params.serial_number = Some(SerialNumber::from(rand::random::<u64>() | 1));
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
    }
}

/// P-256. rcgen's default, P-384, costs every handshake several times as much.
pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn since_epoch(now: SystemTime) -> Duration {
    now.duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn authority_params(now: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    AUTHORITY.stamp(&mut params, "kubegate-ca", now);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn inspect<T>(text: &str, look: impl FnOnce(&X509Certificate<'_>) -> Option<T>) -> Option<T> {
    let certificates = pem::certificates(text.as_bytes()).ok()?;
    look(&parse(certificates.first()?)?)
}

fn names_in(certificate: &X509Certificate<'_>) -> BTreeSet<String> {
    let name = |general: &GeneralName<'_>| match *general {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let four = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let address = four.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    };
    let listed = certificate.subject_alternative_name().ok().flatten();
    listed
        .iter()
        .flat_map(|list| &list.value.general_names)
        .filter_map(name)
        .collect()
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    fn day(number: u32) -> SystemTime {
        UNIX_EPOCH + DAY * (20_000 + number)
    }

    fn renewed(from: &Generated, names: &[&str], when: u32) -> Generated {
        let names = names.iter().map(|text| name(text).unwrap()).collect();
        from.renewed(&names, day(when)).unwrap()
    }

    /// Whether a client that was given the CA of `handed_out` accepts `served`.
    fn accepts(handed_out: &Generated, served: &Generated, name: &'static str, when: u32) -> bool {
        let der = |text: &str| pem::certificates(text.as_bytes()).unwrap().remove(0);
        let mut roots = RootCertStore::empty();
        roots.add(der(&handed_out.authority)).unwrap();
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), crate::net::tls::provider());
        let now = UnixTime::since_unix_epoch(since_epoch(day(when)));
        let verifier = verifier.build().unwrap();
        verifier
            .verify_server_cert(
                &der(&served.certificate),
                &[],
                &name.try_into().unwrap(),
                &[],
                now,
            )
            .is_ok()
    }

    #[test]
    fn every_renewal_is_trusted_through_the_first_authority() {
        let names = ["Gate.Example.", "10.0.0.1", "0:0::1"];
        let first = renewed(&Generated::default(), &names, 0);
        assert!(renewed(&first, &names, 59) == first);
        let second = renewed(&first, &names, 61);
        assert!(second.key != first.key && second.authority == first.authority);
        assert!(!accepts(&first, &first, "gate.example", 91));
        assert!(accepts(&first, &second, "gate.example", 91));
        let late = renewed(&second, &names, 16 * 365);
        assert_ne!(late.authority, first.authority);
        assert!(accepts(&first, &late, "::1", 16 * 365));
    }

    fn is_p256(key: &str) -> bool {
        KeyPair::from_pem(key).unwrap().algorithm() == &rcgen::PKCS_ECDSA_P256_SHA256
    }

    #[test]
    fn new_keys_are_p256_and_stored_p384_ones_stay_in_use() {
        let fresh = renewed(&Generated::default(), &["a"], 0);
        assert!(is_p256(&fresh.authority_key) && is_p256(&fresh.key));

        let [authority_key, key] =
            [(); 2].map(|()| KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap());
        let authority = authority_params(day(0));
        let mut params = CertificateParams::new(["a".to_owned()]).unwrap();
        SERVING.stamp(&mut params, "kubegate", day(0));
        let issuer = Issuer::from_params(&authority, &authority_key);
        let stored = Generated {
            authority: authority.self_signed(&authority_key).unwrap().pem(),
            authority_key: authority_key.serialize_pem(),
            certificate: params.signed_by(&key, &issuer).unwrap().pem(),
            key: key.serialize_pem(),
        };
        assert!(renewed(&stored, &["a"], 1) == stored);
        let next = renewed(&stored, &["a"], 61);
        assert!(is_p256(&next.key) && next.authority == stored.authority);
        assert!(accepts(&stored, &next, "a", 61));
    }

    #[test]
    fn a_name_is_added_at_once_and_dropped_at_the_next_renewal() {
        let first = renewed(&Generated::default(), &["old.example"], 0);
        let both = renewed(&first, &["*.new.example"], 1);
        assert!(
            accepts(&first, &both, "old.example", 1) && accepts(&first, &both, "a.new.example", 1)
        );
        assert!(renewed(&both, &["old.example"], 1) == both);
        assert!(!accepts(
            &first,
            &renewed(&both, &["*.new.example"], 70),
            "old.example",
            70
        ));
    }

    #[test]
    fn an_authority_that_is_not_ours_is_never_replaced() {
        let [ours, other] = [(); 2].map(|()| renewed(&Generated::default(), &["a"], 0));
        for authority_key in [String::new(), other.authority_key] {
            let found = Generated {
                authority_key,
                ..ours.clone()
            };
            assert!(matches!(
                found.renewed(&BTreeSet::new(), day(0)),
                Err(IssueError::Foreign)
            ));
        }
    }

    #[test]
    fn a_url_or_a_port_is_not_a_name() {
        for text in [
            "",
            "https://gate.example",
            "gate.example:443",
            "a..b",
            "a.*.b",
            "a b",
        ] {
            assert!(name(text).is_err(), "{text}");
        }
    }
}

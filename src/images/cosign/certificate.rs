//! Certificates: what they say, and whether they chain to a trusted one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use rustls::pki_types::{CertificateDer, UnixTime};
use sigstore_verify::types::TimeRange;
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::prelude::{FromDer as _, GeneralName, X509Certificate, X509Version};

use super::Refusal;
use super::encoding::{Element, pem};
use super::key::PublicKey;
use crate::k8s::image::signatures::{FULCIO_ARC, Identity};

const MAX_INTERMEDIATES: usize = 10;
const MAX_BYTES: usize = 64 * 1024;

pub(super) const UNREADABLE: Refusal = "its certificate cannot be read";
pub(in crate::images) const UNTRUSTED: Refusal =
    "its certificate does not chain to the trusted roots";
pub(in crate::images) const NOT_VALID_THEN: Refusal =
    "a certificate of its chain was not valid when it was signed";
pub(in crate::images) const NOT_VALID_NOW: Refusal =
    "a certificate of its chain is not valid now, and nothing trusted proves when it was signed";
pub(in crate::images) const WRONG_USAGE: Refusal = "its certificate is not for signing code";

#[derive(Clone, Copy)]
pub(in crate::images) enum Usage {
    /// A certificate that lists no extended usage is not restricted.
    CodeSigning,
    TimeStamping,
}

#[derive(Clone, PartialEq)]
pub(in crate::images) struct Certificate(pub(in crate::images) CertificateDer<'static>);

impl Certificate {
    pub(in crate::images) fn from_der(der: &[u8]) -> Option<Self> {
        let readable =
            der.len() <= MAX_BYTES && matches!(X509Certificate::from_der(der), Ok(([], _)));
        readable.then(|| Self(der.to_vec().into()))
    }

    /// At least one, and all readable. `field` names the text in the error.
    pub(in crate::images) fn all_from_pem(text: &str, field: &str) -> Result<Vec<Self>, String> {
        pem(text, "CERTIFICATE")
            .map(|block| Self::from_der(&block?))
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty())
            .ok_or_else(|| format!("{field} cannot be read as PEM certificates"))
    }

    /// What a signature carries: its own certificate, and then those that issued it.
    pub(in crate::images) fn carried(
        chain: impl Iterator<Item = Option<impl AsRef<[u8]>>>,
    ) -> Result<Vec<Self>, Refusal> {
        let read = |(index, der): (usize, Option<_>)| match index {
            ..=MAX_INTERMEDIATES => der
                .and_then(|der| Self::from_der(AsRef::as_ref(&der)))
                .ok_or(UNREADABLE),
            _ => Err("its chain has more than 10 certificates above its own"),
        };
        chain.enumerate().map(read).collect()
    }

    pub(in crate::images) fn parsed(&self) -> Result<X509Certificate<'_>, Refusal> {
        let (_, parsed) = X509Certificate::from_der(&self.0).map_err(|_| UNREADABLE)?;
        Ok(parsed)
    }

    pub(in crate::images) fn key(&self) -> Result<PublicKey, Refusal> {
        PublicKey::from_spki(self.parsed()?.public_key().raw)
            .ok_or("its certificate has a kind of key that is not supported")
    }

    pub(in crate::images) fn identity(&self) -> Result<Identity, Refusal> {
        let parsed = self.parsed()?;
        let names = parsed.subject_alternative_name().map_err(|_| UNREADABLE)?;
        let names = names.iter().flat_map(|names| &names.value.general_names);
        let mut extensions = BTreeMap::new();
        for extension in parsed.extensions() {
            let oid = extension.oid.to_id_string();
            let text = match oid.strip_prefix(FULCIO_ARC) {
                Some("1" | "2" | "3" | "4" | "5" | "6") => utf8(extension.value),
                Some(_) => Element::first(extension.value).and_then(|text| utf8(text.content)),
                None => None,
            };
            extensions.extend(text.map(|text| (oid, text)));
        }
        let fulcio = |number: u8| extensions.get(&format!("{FULCIO_ARC}{number}")).cloned();
        Ok(Identity {
            subjects: names.filter_map(subject).collect(),
            issuer: fulcio(8).or_else(|| fulcio(1)).unwrap_or_default(),
            extensions,
        })
    }

    pub(super) fn allows(&self, usage: Usage) -> bool {
        self.parsed().is_ok_and(|parsed| {
            let extended = match (parsed.extended_key_usage(), usage) {
                (Ok(None), Usage::CodeSigning) => true,
                (Ok(Some(listed)), Usage::CodeSigning) => listed.value.code_signing,
                (Ok(Some(listed)), Usage::TimeStamping) => listed.value.time_stamping,
                _ => false,
            };
            let signs = |bits: &x509_parser::prelude::KeyUsage| match usage {
                Usage::CodeSigning => bits.digital_signature(),
                Usage::TimeStamping => bits.digital_signature() || bits.non_repudiation(),
            };
            let basic = parsed.key_usage();
            extended && basic.is_ok_and(|bits| bits.is_none_or(|bits| signs(bits.value)))
        })
    }

    fn is_valid_at(&self, time: Timestamp) -> bool {
        self.parsed().is_ok_and(|parsed| {
            let life = parsed.validity();
            (life.not_before.timestamp()..=life.not_after.timestamp()).contains(&time.as_second())
        })
    }

    /// With so many authorities below it. webpki asks none of this of a root.
    fn may_issue(&self, below: usize) -> bool {
        self.parsed().is_ok_and(|parsed| {
            let authority = match parsed.basic_constraints() {
                Ok(Some(it)) => {
                    let most = it.value.path_len_constraint;
                    it.value.ca && most.is_none_or(|most| below <= most as usize)
                }
                _ => parsed.version() == X509Version::V1,
            };
            let usage = parsed.key_usage();
            authority && usage.is_ok_and(|bits| bits.is_none_or(|bits| bits.value.key_cert_sign()))
        })
    }

    /// The path from this certificate to one of `roots`, with both ends. It may be a root itself.
    pub(in crate::images) fn path<'a>(
        &'a self,
        roots: &[&'a Self],
        intermediates: &[&'a Self],
        time: Timestamp,
        usage: Usage,
    ) -> Result<Vec<&'a Self>, Refusal> {
        let path = match self.build_path(roots, intermediates, time, usage) {
            Err(_) if roots.contains(&self) => vec![self],
            built => built?,
        };
        if !self.allows(usage) {
            return Err(WRONG_USAGE);
        }
        let valid = path.iter().all(|link| link.is_valid_at(time));
        valid.then_some(path).ok_or(NOT_VALID_THEN)
    }

    fn build_path<'a>(
        &'a self,
        roots: &[&'a Self],
        intermediates: &[&'a Self],
        time: Timestamp,
        usage: Usage,
    ) -> Result<Vec<&'a Self>, Refusal> {
        // A renewed root may stand beside the expired one that has its name and key.
        let mut roots = roots.to_vec();
        roots.sort_by_cached_key(|root| !root.is_valid_at(time));
        let (roots, anchors): (Vec<_>, Vec<_>) = roots
            .into_iter()
            .filter_map(|root| Some((root, webpki::anchor_from_trusted_cert(&root.0).ok()?)))
            .unzip();
        // Many certificates of one name would make the search for a path exponential.
        let (mut names, mut candidates) = (Vec::new(), Vec::new());
        for intermediate in intermediates {
            let name = intermediate.parsed()?.subject().as_raw().to_vec();
            if names.iter().filter(|seen| **seen == name).count() < 2 {
                names.push(name);
                candidates.push(CertificateDer::from(intermediate.0.as_ref()));
            }
        }
        let issuers = |path: &VerifiedPath<'_>| -> Option<Vec<&'a Self>> {
            let root = anchors
                .iter()
                .position(|it| std::ptr::eq(it, path.anchor()));
            path.intermediate_certificates()
                .map(|link| intermediates.iter().find(|it| it.0 == link.der()))
                .chain([roots.get(root?)])
                .enumerate()
                .map(|(below, issuer)| issuer.copied().filter(|it| it.may_issue(below)))
                .collect()
        };
        let purpose = KeyUsage::required_if_present(match usage {
            Usage::CodeSigning => b"\x2b\x06\x01\x05\x05\x07\x03\x03",
            Usage::TimeStamping => b"\x2b\x06\x01\x05\x05\x07\x03\x08",
        });
        let seconds = u64::try_from(time.as_second()).map_err(|_| NOT_VALID_THEN)?;
        let leaf = EndEntityCert::try_from(&self.0).map_err(explain)?;
        let path = leaf.verify_for_usage(
            webpki::ALL_VERIFICATION_ALGS,
            &anchors,
            &candidates,
            UnixTime::since_unix_epoch(Duration::from_secs(seconds)),
            purpose,
            None,
            Some(&|path| issuers(path).map(drop).ok_or(webpki::Error::UnknownIssuer)),
        );
        let issuers = issuers(&path.map_err(explain)?).ok_or(UNTRUSTED)?;
        Ok([vec![self], issuers].concat())
    }
}

fn explain(error: webpki::Error) -> Refusal {
    use webpki::Error;
    match error {
        Error::CertExpired { .. } | Error::CertNotValidYet { .. } => NOT_VALID_THEN,
        Error::RequiredEkuNotFoundContext(_) => WRONG_USAGE,
        Error::CaUsedAsEndEntity => "its certificate is an authority's, not a signer's",
        Error::UnsupportedCertVersion => "its certificate is not of X.509 version 3",
        Error::UnsupportedCriticalExtension => "its certificate has an unknown critical extension",
        _ => UNTRUSTED,
    }
}

/// By seconds, since Sigstore's times are of another release of jiff.
pub(super) fn covers(period: TimeRange, time: Timestamp) -> bool {
    let end = period.end.map_or(i64::MAX, |end| end.as_second());
    (period.start.as_second()..=end).contains(&time.as_second())
}

fn utf8(bytes: &[u8]) -> Option<String> {
    str::from_utf8(bytes).ok().map(str::to_owned)
}

fn subject(name: &GeneralName<'_>) -> Option<String> {
    match name {
        GeneralName::RFC822Name(text) | GeneralName::URI(text) | GeneralName::DNSName(text) => {
            Some((*text).to_owned())
        }
        GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(*bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
            .ok()
            .map(|address| address.to_string()),
        // Fulcio's form for a user name.
        GeneralName::OtherName(oid, value) if oid.to_id_string() == format!("{FULCIO_ARC}7") => {
            utf8(Element::first(Element::first(value)?.content)?.content)
        }
        _ => None,
    }
}

/// Certificates that are trusted, perhaps only for what was signed in some period.
#[derive(Clone)]
pub(in crate::images) struct Authority {
    pub(in crate::images) certificates: Vec<Certificate>,
    pub(super) period: Option<TimeRange>,
}

impl Authority {
    pub(in crate::images) fn from_pem(text: &str, field: &str) -> Result<Self, String> {
        Ok(Self {
            certificates: Certificate::all_from_pem(text, field)?,
            period: None,
        })
    }

    pub(super) fn at(&self, time: Timestamp) -> impl Iterator<Item = &Certificate> {
        let trusted = self.period.is_none_or(|period| covers(period, time));
        self.certificates.iter().filter(move |_| trusted)
    }
}

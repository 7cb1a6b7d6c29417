//! Sigstore's trusted root: the authorities and logs that vouch for a signature.

use std::sync::LazyLock;

use jiff::Timestamp;
use sigstore_verify::crypto::sha256;
use sigstore_verify::trust_root::trusted_root::{
    self, SIGSTORE_PRODUCTION_TRUSTED_ROOT, TrustedRoot,
};
use sigstore_verify::types::TimeRange;

use super::certificate::{Authority, Certificate, covers};
use super::key::{Message, PublicKey};
use crate::k8s::image::signatures::HashAlgorithm;

static PUBLIC: LazyLock<Result<Root, String>> =
    LazyLock::new(|| Root::from_json(SIGSTORE_PRODUCTION_TRUSTED_ROOT));

/// The operator's trusted root. The default is that of the public instance.
#[derive(Clone, Default)]
pub(crate) struct SigstoreRoot {
    own: Option<(Root, String)>,
}

impl SigstoreRoot {
    pub(crate) fn from_json(text: &str) -> Result<Self, String> {
        let own = Some((Root::from_json(text)?, sha256(text.as_bytes()).to_hex()));
        Ok(Self { own })
    }

    pub(in crate::images) fn fingerprint(&self) -> String {
        match &self.own {
            Some((_, fingerprint)) => fingerprint.clone(),
            None => sha256(SIGSTORE_PRODUCTION_TRUSTED_ROOT.as_bytes()).to_hex(),
        }
    }

    pub(super) fn root(&self) -> Result<Root, String> {
        match &self.own {
            Some((root, _)) => Ok(root.clone()),
            None => PUBLIC.clone(),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Root {
    pub(super) certificate_authorities: Vec<Authority>,
    pub(super) timestamp_authorities: Vec<Authority>,
    pub(super) tlogs: Logs,
    pub(super) ctlogs: Logs,
}

impl Root {
    pub(super) fn from_json(text: &str) -> Result<Self, String> {
        let root: TrustedRoot = serde_json::from_str(text).map_err(|error| {
            // serde's other messages quote the text.
            let cause = Some(error.to_string()).filter(|it| it.starts_with("missing field"));
            let cause = cause.unwrap_or_else(|| format!("see line {}", error.line()));
            format!("the trusted root is not in Sigstore's JSON format: {cause}")
        })?;
        let authority = |chain: &trusted_root::CertChain, period| {
            let certificates = chain.certificates.iter();
            let certificates = certificates.map(|it| Certificate::from_der(it.raw_bytes.as_ref()));
            let certificates = certificates.collect::<Option<_>>();
            Ok(Authority {
                certificates: certificates.ok_or("the trusted root has a damaged certificate")?,
                period,
            })
        };
        Ok(Self {
            certificate_authorities: (root.certificate_authorities.iter())
                .map(|it| authority(&it.cert_chain, it.valid_for))
                .collect::<Result<_, String>>()?,
            timestamp_authorities: (root.timestamp_authorities.iter())
                .map(|it| authority(&it.cert_chain, it.valid_for))
                .collect::<Result<_, String>>()?,
            tlogs: Logs::new(root.tlogs.iter().map(|log| &log.public_key)),
            ctlogs: Logs::new(root.ctlogs.iter().map(|log| &log.public_key)),
        })
    }
}

/// A log is known by its key alone: a policy's PEM gives no more.
#[derive(Clone, Default)]
pub(super) struct Logs(Vec<(PublicKey, Option<TimeRange>)>);

impl Logs {
    /// A log with a new kind of key must not spoil the others, so it is left out.
    fn new<'a>(keys: impl Iterator<Item = &'a trusted_root::PublicKey>) -> Self {
        let read = |key: &trusted_root::PublicKey| {
            let der = key.raw_bytes.as_bytes();
            let parsed = PublicKey::from_spki(der).or_else(|| PublicKey::from_pkcs1(der));
            Some((parsed?, key.valid_for))
        };
        Self(keys.filter_map(read).collect())
    }

    pub(super) fn from_pem(text: &str, field: &str) -> Result<Self, String> {
        let keys = PublicKey::all_from_pem(text)
            .ok_or_else(|| format!("{field} cannot be read as PEM public keys"))?;
        Ok(Self(keys.into_iter().map(|key| (key, None)).collect()))
    }

    /// With no time known, a log that has since closed counts too.
    pub(super) fn signed(&self, message: &[u8], signature: &[u8], time: Option<Timestamp>) -> bool {
        self.0.iter().any(|(key, period)| {
            period.is_none_or(|period| match time {
                Some(time) => covers(period, time),
                None => period.start.as_second() <= Timestamp::now().as_second(),
            }) && key.signed(Message::Bytes(message), signature, HashAlgorithm::Sha256)
        })
    }
}

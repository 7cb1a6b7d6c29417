//! Verifies cosign's signatures and attestations, with no I/O.
//!
//! Both formats take one path, `Cosign::verify`. It uses sigstore-verify's parts and not its
//! verifier, which wants a proven time for every certificate, a log entry or a timestamp in every
//! bundle, and a key's default hash.

pub(super) mod certificate;
pub(super) mod encoding;
#[cfg(test)]
pub(super) mod fixtures;
mod formats;
pub(super) mod key;
mod rekor;
mod root;
mod sct;
#[cfg(test)]
mod tests;
pub(super) mod timestamp;

use jiff::Timestamp;

use self::certificate::{Authority, Certificate, NOT_VALID_NOW, NOT_VALID_THEN, UNTRUSTED, Usage};
use self::key::{Message, PublicKey};
use self::rekor::Entry;
pub(crate) use self::root::SigstoreRoot;
use self::root::{Logs, Root};
use crate::k8s::image::signatures::{self, CosignTrust, HashAlgorithm, Identity};

/// Why a signature does not count. Being static, it cannot quote what a registry sent.
pub(super) type Refusal = &'static str;

const UNREADABLE_KEY: &str =
    "the public key cannot be read as PEM of an ECDSA, Ed25519 or RSA (2048 to 8192 bits) key";

/// A `CosignTrust`, parsed.
pub(super) struct Cosign {
    signer: Signer,
    hash: HashAlgorithm,
    root: Root,
    /// Not trusted, but they may link a certificate to a policy's root: a bundle has no chain.
    intermediates: Vec<Certificate>,
    needs_entry: bool,
    needs_sct: bool,
    needs_timestamp: bool,
}

enum Signer {
    Key(PublicKey),
    Certificate { own: Certificate, has_chain: bool },
    Issued,
}

struct Signature<'a> {
    message: Message<'a>,
    bytes: &'a [u8],
    /// That of a DSSE envelope.
    payload: Option<&'a [u8]>,
    /// The whole layer of a `.att`.
    envelope: Option<&'a [u8]>,
}

impl<'a> Signature<'a> {
    fn plain(message: Message<'a>, bytes: &'a [u8]) -> Self {
        Self {
            message,
            bytes,
            payload: None,
            envelope: None,
        }
    }
}

/// What came with a signature. An unreadable part matters only if the policy needs it.
struct Material {
    /// The signer's is first.
    certificates: Result<Vec<Certificate>, Refusal>,
    entries: Result<Vec<Entry>, Refusal>,
    timestamps: Vec<Vec<u8>>,
}

impl Cosign {
    pub(super) fn new(trust: &CosignTrust, root: &SigstoreRoot) -> Result<Self, String> {
        let (signer, roots) = match &trust.signer {
            signatures::Signer::Key(text) => match PublicKey::all_from_pem(text).as_deref() {
                Some([key]) => (Signer::Key(key.clone()), None),
                Some(_) => return Err("the public key holds several keys".into()),
                None => return Err(UNREADABLE_KEY.into()),
            },
            signatures::Signer::Certificate { cert, chain } => {
                let own = Certificate::all_from_pem(cert, "cert")?.swap_remove(0);
                let has_chain = chain.is_some();
                let roots = chain.as_ref().map(|text| (text, "certChain"));
                (Signer::Certificate { own, has_chain }, roots)
            }
            signatures::Signer::Issued { roots } => (
                Signer::Issued,
                roots.as_ref().map(|text| (text, "roots or certChain")),
            ),
        };
        let key = match &signer {
            Signer::Key(key) => Some(key.clone()),
            Signer::Certificate { own, .. } => Some(
                own.key()
                    .map_err(|_| "cert has a kind of key that is not supported")?,
            ),
            Signer::Issued => None,
        };
        if key.is_some_and(|key| !key.supports(trust.hash)) {
            let hash = format!("{:?}", trust.hash).to_lowercase();
            return Err(format!("{hash} is not supported with this kind of key"));
        }
        let mut root = match (&trust.trusted_root, &signer) {
            (Some(text), _) => Root::from_json(text)?,
            (None, Signer::Key(_)) if trust.ignores_tlog => Root::default(),
            (None, _) => root.root()?,
        };
        let mut intermediates = Vec::new();
        if let Some((text, field)) = roots {
            let own = vec![Authority::from_pem(text, field)?];
            let replaced = std::mem::replace(&mut root.certificate_authorities, own);
            intermediates.extend(replaced.into_iter().flat_map(|it| it.certificates));
        }
        if let Some(text) = &trust.rekor_keys {
            root.tlogs = Logs::from_pem(text, "Rekor's public key")?;
        }
        if let Some(text) = &trust.ctlog_keys {
            root.ctlogs = Logs::from_pem(text, "the CT log's public key")?;
        }
        if let Some(text) = &trust.tsa_chain {
            root.timestamp_authorities = vec![Authority::from_pem(text, "tsaCertChain")?];
        }
        Ok(Self {
            signer,
            hash: trust.hash,
            root,
            intermediates,
            needs_entry: !trust.ignores_tlog,
            needs_sct: !trust.ignores_sct,
            needs_timestamp: trust.tsa_chain.is_some(),
        })
    }

    fn verify(&self, signature: &Signature<'_>, material: &Material) -> Result<Identity, Refusal> {
        let (key, certificate, carried) = match &self.signer {
            Signer::Key(key) => (key.clone(), None, None),
            Signer::Certificate { own, .. } => (own.key()?, Some(own), None),
            Signer::Issued => {
                let own = material
                    .certificates
                    .as_deref()
                    .map_err(|why| *why)?
                    .first();
                let own = own.ok_or("it was made with a key, and has no certificate")?;
                (own.key()?, Some(own), Some(own))
            }
        };
        if !key.signed(signature.message, signature.bytes, self.hash) {
            return Err(match carried {
                Some(_) => "it was not made with its certificate's key",
                None => "it was made with another key",
            });
        }
        let mut times = self.stamped(signature, material)?;
        if self.needs_entry {
            let entries = material.entries.as_deref().map_err(|why| *why)?;
            let logged = entries.iter().map(|entry| {
                let time = entry.verify(&self.root.tlogs, times.first().copied())?;
                entry.records(signature, &key, carried).map(|()| time)
            });
            let absent = "it has no transparency log entry, and Rekor is never searched for one; \
                to accept that, set rekor.ignoreTlog (ctlog.insecureIgnoreTlog in an ImageValidatingPolicy)";
            let logged = at_least_one(logged, absent)?;
            times.extend(logged.into_iter().flatten());
        }
        let Some(certificate) = certificate else {
            return Ok(Identity::default());
        };
        if !matches!(
            self.signer,
            Signer::Certificate {
                has_chain: false,
                ..
            }
        ) {
            self.check_chain(certificate, material, &times)?;
        }
        certificate.identity()
    }

    /// Unless the policy asks for a timestamp, one that does not count only proves no time.
    fn stamped(
        &self,
        signature: &Signature<'_>,
        material: &Material,
    ) -> Result<Vec<Timestamp>, Refusal> {
        let times = material.timestamps.iter().map(|token| {
            let of = |bytes| timestamp::verify(token, bytes, &self.root.timestamp_authorities);
            // cosign stamps the whole envelope of a `.att`.
            match signature.envelope {
                Some(envelope) => of(signature.bytes).or_else(|_| of(envelope)),
                None => of(signature.bytes),
            }
        });
        match at_least_one(times, "it has no timestamp, which tsaCertChain requires") {
            Err(_) if !self.needs_timestamp => Ok(Vec::new()),
            times => times,
        }
    }

    /// At every proven time, so that one authority cannot outvote another by backdating.
    fn check_chain(
        &self,
        own: &Certificate,
        material: &Material,
        times: &[Timestamp],
    ) -> Result<(), Refusal> {
        let carried: Vec<_> = material.certificates.iter().flatten().skip(1).collect();
        let intermediates: Vec<_> = carried.iter().copied().chain(&self.intermediates).collect();
        let now = times.is_empty().then(Timestamp::now);
        for &time in times.iter().chain(&now) {
            let authorities = self.root.certificate_authorities.iter();
            let roots: Vec<_> = authorities.flat_map(|it| it.at(time)).collect();
            let path = match own.path(&roots, &intermediates, time, Usage::CodeSigning) {
                Err(NOT_VALID_THEN) if now.is_some() => Err(NOT_VALID_NOW),
                Err(UNTRUSTED) if carried.is_empty() => Err(
                    "its certificate does not chain to the trusted roots; it came with no \
                     intermediates, so the roots must include its issuer",
                ),
                path => path,
            }?;
            if self.needs_sct {
                sct::verify(&path, &self.root.ctlogs)?;
            }
        }
        Ok(())
    }
}

/// Those that passed, or else the first refusal.
fn at_least_one<T>(
    outcomes: impl Iterator<Item = Result<T, Refusal>>,
    absent: Refusal,
) -> Result<Vec<T>, Refusal> {
    let mut refusal = None;
    let passed: Vec<_> = outcomes
        .filter_map(|outcome| outcome.map_err(|why| *refusal.get_or_insert(why)).ok())
        .collect();
    if passed.is_empty() {
        return Err(refusal.unwrap_or(absent));
    }
    Ok(passed)
}

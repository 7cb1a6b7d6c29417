//! Verifies Notary signatures at the level `strict`, for any identity, with no I/O.

mod envelope;
mod revocation;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use aws_lc_rs::signature::{self as aws, UnparsedPublicKey, VerificationAlgorithm};
use jiff::Timestamp;
use serde::Deserialize;
use sigstore_verify::crypto::KeyAlgorithm::{EcdsaP256, EcdsaP384, EcdsaP521, Rsa};

use self::envelope::{EXPIRY, Envelope, Protected, SIGNING_SCHEME};
pub(super) use self::revocation::Revocation;
use super::cosign::certificate::{
    Authority, Certificate, NOT_VALID_NOW, NOT_VALID_THEN, UNTRUSTED, Usage, WRONG_USAGE,
};
use super::cosign::{Refusal, timestamp};
use crate::k8s::image::signatures::{NotaryTrust, Signed};

/// A `NotaryTrust`, parsed.
pub(super) struct Notary {
    trusted: Vec<Certificate>,
    timestamp_authority: Option<Authority>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Payload {
    target_artifact: Descriptor,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
    size: u64,
    annotations: Option<BTreeMap<String, String>>,
}

impl Notary {
    pub(super) fn new(trust: &NotaryTrust) -> Result<Self, String> {
        let tsa = trust.tsa_certs.as_deref();
        Ok(Self {
            trusted: Certificate::all_from_pem(&trust.certs, "the Notary certificates")?,
            timestamp_authority: tsa
                .map(|it| Authority::from_pem(it, "tsaCerts"))
                .transpose()?,
        })
    }

    /// `media_type` is the layer's. `target` is the signed manifest's media type, digest and size.
    /// The signature counts only if each `Revocation` passes too.
    pub(super) fn signature(
        &self,
        envelope: &[u8],
        media_type: &str,
        target: (&str, &str, u64),
    ) -> Result<(Signed, Vec<Revocation>), String> {
        let envelope = Envelope::parse(envelope, media_type)?;
        let chain = Certificate::carried(envelope.chain.iter().map(Option::as_ref))?;
        let own = chain.first().ok_or("it has no certificate")?;
        check_signature(&envelope, own)?;
        check_header(&envelope.protected)?;
        let path = self.trusted_path(&envelope, own, &chain)?;
        let payload: Payload =
            serde_json::from_slice(&envelope.payload).map_err(|_| "its payload names no image")?;
        let named = payload.target_artifact;
        if (named.media_type.as_str(), named.digest.as_str(), named.size) != target {
            return Err("it signs another image".into());
        }
        let revocations = (path.iter().zip(path.iter().skip(1)))
            .filter_map(|(certificate, issuer)| Revocation::of(certificate, issuer).transpose())
            .collect::<Result<_, _>>()?;
        let ends = Timestamp::from_second(own.parsed()?.validity().not_after.timestamp()).ok();
        let ends = ends.filter(|_| self.timestamp_authority.is_none());
        let signed = Signed {
            expires: envelope.protected.expiry()?.into_iter().chain(ends).min(),
            identity: own.identity()?,
            annotations: named.annotations.unwrap_or_default(),
            ..Signed::default()
        };
        Ok((signed, revocations))
    }

    /// The envelope holds the whole chain, and any certificate on it may be the trusted one.
    fn trusted_path<'a>(
        &self,
        envelope: &Envelope,
        own: &'a Certificate,
        chain: &'a [Certificate],
    ) -> Result<Vec<&'a Certificate>, Refusal> {
        let trusted = |it: &Certificate| self.trusted.contains(it);
        let root = chain
            .last()
            .filter(|_| chain.iter().any(trusted))
            .ok_or(UNTRUSTED)?;
        // The chain is not signed. Cut short, it would hide the issuer who revokes.
        let top = root.parsed()?;
        if top.subject().as_raw() != top.issuer().as_raw() {
            return Err("its certificate chain does not end in a root");
        }
        let leaf = own.parsed()?;
        if leaf.is_ca() || !matches!(leaf.key_usage(), Ok(Some(_))) {
            return Err(WRONG_USAGE);
        }
        let intermediates: Vec<_> = chain.iter().skip(1).collect();
        let at = |time| own.path(&[root], &intermediates, time, Usage::CodeSigning);
        let path = match (&self.timestamp_authority, &envelope.timestamp) {
            (Some(authority), Some(token)) => {
                let authorities = std::slice::from_ref(authority);
                at(timestamp::verify(token, &envelope.signature, authorities)?)
            }
            (Some(_), None) => Err("it has no timestamp, which `tsaCerts` demands"),
            (None, _) => at(Timestamp::now()).map_err(|cause| match cause {
                NOT_VALID_THEN => NOT_VALID_NOW,
                other => other,
            }),
        }?;
        // What lies above the trusted one is the sender's word, and so are the addresses in it.
        let last = path.iter().copied().rposition(trusted).ok_or(UNTRUSTED)?;
        Ok(path.into_iter().take(last + 2).collect())
    }
}

/// The key fixes the algorithm, so that the envelope cannot choose a weaker one.
fn check_signature(envelope: &Envelope, own: &Certificate) -> Result<(), Refusal> {
    let key = own.key()?;
    let (name, algorithm): (_, &'static dyn VerificationAlgorithm) =
        match (key.algorithm, key.modulus_bits) {
            (Rsa, 2048) => ("PS256", &aws::RSA_PSS_2048_8192_SHA256),
            (Rsa, 3072) => ("PS384", &aws::RSA_PSS_2048_8192_SHA384),
            (Rsa, 4096) => ("PS512", &aws::RSA_PSS_2048_8192_SHA512),
            (EcdsaP256, _) => ("ES256", &aws::ECDSA_P256_SHA256_FIXED),
            (EcdsaP384, _) => ("ES384", &aws::ECDSA_P384_SHA384_FIXED),
            (EcdsaP521, _) => ("ES512", &aws::ECDSA_P521_SHA512_FIXED),
            _ => return Err("its certificate has a kind of key that Notary does not allow"),
        };
    if envelope.protected.alg != name {
        return Err("its algorithm is not the one for its certificate's key");
    }
    UnparsedPublicKey::new(algorithm, &key.raw)
        .verify(&envelope.message, &envelope.signature)
        .map_err(|_| "it was not made with its certificate's key")
}

fn check_header(header: &Protected) -> Result<(), Refusal> {
    let known = |name: &String| [SIGNING_SCHEME, EXPIRY].contains(&name.as_str());
    if header.cty != "application/vnd.cncf.notary.payload.v1+json" {
        Err("its content type is not that of a Notary payload")
    } else if header.signing_scheme != "notary.x509" {
        Err("its signing scheme is not notary.x509")
    } else if !header.crit.iter().all(known) {
        Err("it has a critical header that is not supported, such as a plugin's")
    } else if !header.crit.iter().any(|name| name == SIGNING_SCHEME) {
        Err("its signing scheme is not marked critical")
    } else if header.expiry()?.is_some_and(|it| it <= Timestamp::now()) {
        Err("it has expired")
    } else {
        Ok(())
    }
}

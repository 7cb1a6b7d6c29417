//! Public keys, and whether one made a signature.

use aws_lc_rs::digest::{self, Digest, SHA224, SHA256, SHA384, SHA512};
use aws_lc_rs::signature::{self as aws, UnparsedPublicKey, VerificationAlgorithm};
use sigstore_verify::crypto::{KeyAlgorithm, SigningScheme, verify_signature};
use sigstore_verify::types::DerPublicKey;
use x509_parser::prelude::{FromDer as _, SubjectPublicKeyInfo};

use super::encoding::{Element, SEQUENCE, der, pem};
use crate::k8s::image::signatures::HashAlgorithm::{self, Sha224, Sha256, Sha384, Sha512};

const RSA_ENCRYPTION: &[u8] = b"\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00";

#[derive(Clone, Copy)]
pub(super) enum Message<'a> {
    Bytes(&'a [u8]),
    /// Of bytes that are not at hand, as `sha256:…`.
    Digest(&'a str),
}

impl Message<'_> {
    pub(super) fn digest(self, hash: HashAlgorithm) -> Option<Digest> {
        let (prefix, algorithm) = match hash {
            Sha224 => ("sha224:", &SHA224),
            Sha256 => ("sha256:", &SHA256),
            Sha384 => ("sha384:", &SHA384),
            Sha512 => ("sha512:", &SHA512),
        };
        match self {
            Self::Bytes(bytes) => Some(digest::digest(algorithm, bytes)),
            Self::Digest(text) => {
                let bytes = hex::decode(text.strip_prefix(prefix)?).ok()?;
                Digest::import_less_safe(&bytes, algorithm).ok()
            }
        }
    }

    pub(super) fn hashes_to(self, wanted: &[u8]) -> bool {
        let hash = match wanted.len() {
            48 => Sha384,
            64 => Sha512,
            _ => Sha256,
        };
        self.digest(hash).is_some_and(|own| own.as_ref() == wanted)
    }
}

#[derive(Clone, PartialEq)]
pub(in crate::images) struct PublicKey {
    pub(in crate::images) algorithm: KeyAlgorithm,
    /// Zero unless it is RSA.
    pub(in crate::images) modulus_bits: usize,
    pub(in crate::images) raw: Vec<u8>,
    spki: DerPublicKey,
}

impl PublicKey {
    pub(in crate::images) fn from_spki(spki: &[u8]) -> Option<Self> {
        let (_, parsed) = SubjectPublicKeyInfo::from_der(spki).ok()?;
        let raw = parsed.subject_public_key.data.to_vec();
        let spki = DerPublicKey::from_bytes(spki);
        let algorithm = KeyAlgorithm::from_spki(&spki).ok()?;
        let mut modulus_bits = 0;
        if algorithm == KeyAlgorithm::Rsa {
            let modulus = Element::first(Element::first(&raw)?.content)?.content;
            modulus_bits = modulus.len() * 8 - modulus.first()?.leading_zeros() as usize;
            (2048..=8192).contains(&modulus_bits).then_some(())?;
        }
        Some(Self {
            algorithm,
            modulus_bits,
            raw,
            spki,
        })
    }

    pub(super) fn from_pkcs1(key: &[u8]) -> Option<Self> {
        let bits = der(0x03, &[&[0], key].concat());
        Self::from_spki(&der(SEQUENCE, &[RSA_ENCRYPTION, &bits].concat()))
    }

    /// At least one, and all readable.
    pub(super) fn all_from_pem(text: &str) -> Option<Vec<Self>> {
        let keys: Vec<_> = pem(text, "PUBLIC KEY")
            .map(|block| Self::from_spki(&block?))
            .chain(pem(text, "RSA PUBLIC KEY").map(|block| Self::from_pkcs1(&block?)))
            .collect::<Option<_>>()?;
        (!keys.is_empty()).then_some(keys)
    }

    pub(super) fn supports(&self, hash: HashAlgorithm) -> bool {
        self.algorithm == KeyAlgorithm::Ed25519 || self.scheme(hash).is_some()
    }

    fn scheme(&self, hash: HashAlgorithm) -> Option<&'static dyn VerificationAlgorithm> {
        use KeyAlgorithm::{EcdsaP256, EcdsaP384, EcdsaP521, Rsa};
        Some(match (self.algorithm, hash) {
            (EcdsaP256, Sha224 | Sha256) => &aws::ECDSA_P256_SHA256_ASN1,
            (EcdsaP256, Sha384) => &aws::ECDSA_P256_SHA384_ASN1,
            (EcdsaP256, Sha512) => &aws::ECDSA_P256_SHA512_ASN1,
            (EcdsaP384, Sha224 | Sha256) => &aws::ECDSA_P384_SHA256_ASN1,
            (EcdsaP384, Sha384) => &aws::ECDSA_P384_SHA384_ASN1,
            (EcdsaP384, Sha512) => &aws::ECDSA_P384_SHA512_ASN1,
            (EcdsaP521, Sha224 | Sha256) => &aws::ECDSA_P521_SHA256_ASN1,
            (EcdsaP521, Sha384) => &aws::ECDSA_P521_SHA384_ASN1,
            (EcdsaP521, Sha512) => &aws::ECDSA_P521_SHA512_ASN1,
            (Rsa, Sha256) => &aws::RSA_PKCS1_2048_8192_SHA256,
            (Rsa, Sha384) => &aws::RSA_PKCS1_2048_8192_SHA384,
            (Rsa, Sha512) => &aws::RSA_PKCS1_2048_8192_SHA512,
            _ => return None,
        })
    }

    /// SHA-256 is the default, and stands for a larger curve's own hash too, as cosign 3 signs.
    pub(super) fn signed(&self, message: Message, signature: &[u8], hash: HashAlgorithm) -> bool {
        let with = |hash| self.check(message, signature, hash).is_some();
        match (self.algorithm, hash, message) {
            // Ed25519 fixes its own hash. cosign signs with the prehashed form for Rekor's sake.
            (KeyAlgorithm::Ed25519, _, Message::Bytes(bytes)) => {
                [SigningScheme::Ed25519, SigningScheme::Ed25519Ph]
                    .into_iter()
                    .any(|it| verify_signature(&self.spki, bytes, &signature.into(), it).is_ok())
            }
            (KeyAlgorithm::EcdsaP384, Sha256, _) => with(Sha256) || with(Sha384),
            (KeyAlgorithm::EcdsaP521, Sha256, _) => with(Sha256) || with(Sha512),
            _ => with(hash),
        }
    }

    fn check(&self, message: Message, signature: &[u8], hash: HashAlgorithm) -> Option<()> {
        let mut digest = message.digest(hash)?;
        if hash == Sha224 {
            // ECDSA reads a digest as a number, which leading zeros do not change.
            let padded = [&[0; 4], digest.as_ref()].concat();
            digest = Digest::import_less_safe(&padded, &SHA256).ok()?;
        }
        let key = UnparsedPublicKey::new(self.scheme(hash)?, &self.raw);
        key.verify_digest(&digest, signature).ok()
    }
}

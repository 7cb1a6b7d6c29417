//! Whom a policy trusts to sign an image, and what a signature turned out to say.
//!
//! The engine and the verifier may not use each other, so they meet in these types. The verifier
//! checks the cryptography. The engine then matches identities, annotations and conditions, one
//! signature at a time.

use std::collections::BTreeMap;
use std::time::Instant;

use serde_json::Value;

use super::Image;

/// The start of the OID of each of Fulcio's certificate extensions.
pub(crate) const FULCIO_ARC: &str = "1.3.6.1.4.1.57264.1.";

/// Everything that the verifier's answer depends on, apart from the registry and the time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Verification {
    /// Canonical, with a digest and no tag.
    pub(crate) image: Image,
    /// Where the signatures are kept, if not beside the image: `registry/path`.
    pub(crate) repository: Option<String>,
    /// Put before `sha256-…` in the tags of cosign's older format.
    pub(crate) tag_prefix: String,
    /// A predicate type for cosign, or an artifact type for Notary. `None` asks for signatures.
    pub(crate) attestation: Option<String>,
    pub(crate) trust: SignatureTrust,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SignatureTrust {
    Cosign(CosignFormat, CosignTrust),
    Notary(NotaryTrust),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CosignFormat {
    /// The `.sig` and `.att` tags.
    Tags,
    /// `cosignOCI11`: the same layers among the referrers, or failing that in the tags.
    TagsOrReferrers,
    Bundles,
    /// Bundles if there are any, and else tags.
    Detected,
}

/// Keys and certificates are PEM.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CosignTrust {
    pub(crate) signer: Signer,
    pub(crate) hash: HashAlgorithm,
    pub(crate) ignores_tlog: bool,
    pub(crate) ignores_sct: bool,
    /// These three, and a signer's roots, each replace that part of the trusted root.
    pub(crate) rekor_keys: Option<String>,
    pub(crate) ctlog_keys: Option<String>,
    /// With one, a signature needs a timestamp.
    pub(crate) tsa_chain: Option<String>,
    /// Sigstore's JSON. Without one, the operator's file counts, or else the public root.
    pub(crate) trusted_root: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Signer {
    /// One public key.
    Key(String),
    /// The key of this certificate, which must be valid under `chain` if there is one.
    Certificate { cert: String, chain: Option<String> },
    /// The signature's own certificate, under these roots: `keyless`, or `certChain` alone.
    Issued { roots: Option<String> },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum HashAlgorithm {
    Sha224,
    #[default]
    Sha256,
    Sha384,
    Sha512,
}

/// Certificates are PEM.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NotaryTrust {
    pub(crate) certs: String,
    /// With these, a signature needs a timestamp.
    pub(crate) tsa_certs: Option<String>,
    /// Whether a namespaced policy chose the certificates, and so the addresses in them.
    pub(crate) is_tenants: bool,
}

/// Every signature, or attestation of the wanted type, that the registry held.
#[derive(Debug)]
pub(crate) struct Findings {
    /// When the registry was asked.
    pub(crate) read_at: Instant,
    pub(crate) signatures: Vec<Finding>,
    /// Where there are none: what there is instead, such as a signature in the other format.
    pub(crate) hint: Option<String>,
}

#[derive(Debug)]
pub(crate) struct Finding {
    /// Such as `bundle sha256:1a2b3c4d5e6f`.
    pub(crate) name: String,
    /// The error says why it does not count, and quotes nothing that the registry sent.
    pub(crate) outcome: Result<Signed, String>,
}

/// What a valid signature vouches for.
#[derive(Debug, Default)]
pub(crate) struct Signed {
    /// That of the certificate, if there is one.
    pub(crate) identity: Identity,
    pub(crate) annotations: BTreeMap<String, String>,
    /// Only where an attestation was asked for: the in-toto statement, or Notary's JSON layer.
    pub(crate) payload: Value,
    /// When it stops counting, if it says so.
    pub(crate) expires: Option<jiff::Timestamp>,
}

#[derive(Debug, Default)]
pub(crate) struct Identity {
    /// The subject alternative names.
    pub(crate) subjects: Vec<String>,
    /// The OIDC issuer. Empty if the certificate names none.
    pub(crate) issuer: String,
    /// Fulcio's extensions, by dotted OID.
    pub(crate) extensions: BTreeMap<String, String>,
}

/// A cosign signature of some bytes, and what the signer sent with it, as cosign writes each.
#[derive(Clone, Copy, Default)]
pub(crate) struct DetachedSignature<'a> {
    /// Base64.
    pub(crate) signature: &'a str,
    /// PEM.
    pub(crate) certificate: Option<&'a str>,
    pub(crate) chain: Option<&'a str>,
    /// The JSON of Rekor's promise.
    pub(crate) bundle: Option<&'a str>,
    pub(crate) timestamp: Option<&'a str>,
}

mod attestations;
mod signatures;

use std::collections::BTreeMap;

use rcgen::{KeyPair, SigningKey as _};
use serde_json::{Value, json};
use sigstore_verify::crypto::sha256;

use super::fixtures::*;
use super::{Cosign, SigstoreRoot};
use crate::k8s::image::signatures::{CosignTrust, HashAlgorithm, Signed, Signer};

const SCAN: &str = "https://example.com/scan/v1";
const IN_TOTO: &str = "application/vnd.in-toto+json";

/// Changes some fields of a trust.
macro_rules! with {
    ($base:expr, $($field:ident: $value:expr),+) => { CosignTrust { $($field: $value,)+ ..$base.clone() } };
}

use with;

fn unlogged(signer: Signer) -> CosignTrust {
    CosignTrust {
        signer,
        hash: HashAlgorithm::Sha256,
        ignores_tlog: true,
        ignores_sct: true,
        rekor_keys: None,
        ctlog_keys: None,
        tsa_chain: None,
        trusted_root: None,
    }
}

fn keyed(key: &KeyPair) -> CosignTrust {
    unlogged(Signer::Key(key.public_key_pem()))
}

fn under(root: &Holder) -> CosignTrust {
    unlogged(Signer::Issued {
        roots: Some(root.pem()),
    })
}

fn keyless(sigstore: &Sigstore) -> CosignTrust {
    with!(under(&sigstore.root), ignores_tlog: false, ignores_sct: false,
        rekor_keys: Some(sigstore.rekor.public_key_pem()), ctlog_keys: Some(sigstore.ctlog.public_key_pem()))
}

fn cosign(trust: &CosignTrust) -> Result<Cosign, String> {
    Cosign::new(trust, &SigstoreRoot::default())
}

/// Of a `.sig` or of a `.att`.
#[derive(Clone)]
struct Layer {
    bytes: Vec<u8>,
    signature: Vec<u8>,
    annotations: BTreeMap<String, String>,
}

impl Layer {
    fn signed_by(sign: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        let payload = json!({"critical": {"image": {"docker-manifest-digest": DIGEST}},
            "optional": {"env": "prod", "n": [1]}});
        let bytes = payload.to_string().into_bytes();
        let signature = sign(&bytes);
        let annotations = [("dev.cosignproject.cosign/signature".into(), b64(&signature))].into();
        Self {
            bytes,
            signature,
            annotations,
        }
    }

    fn signed(key: &KeyPair) -> Self {
        Self::signed_by(|bytes| key.sign(bytes).unwrap())
    }

    fn attested(key: &KeyPair) -> Self {
        let payload = statement().to_string();
        let signature = key
            .sign(format!("DSSEv1 28 {IN_TOTO} {} {payload}", payload.len()).as_bytes())
            .unwrap();
        let envelope = json!({"payloadType": IN_TOTO, "payload": b64(payload),
            "signatures": [{"sig": b64(&signature)}]});
        Self {
            bytes: envelope.to_string().into_bytes(),
            signature,
            annotations: BTreeMap::new(),
        }
    }

    fn and(&self, name: &str, value: impl ToString) -> Self {
        let mut layer = self.clone();
        layer
            .annotations
            .insert(format!("dev.sigstore.cosign/{name}"), value.to_string());
        layer
    }

    fn certified(holder: &Holder) -> Self {
        Self::signed(&holder.key).and("certificate", holder.pem())
    }

    fn stamped(&self, token: &[u8]) -> Self {
        self.and(
            "rfc3161timestamp",
            json!({"SignedRFC3161Timestamp": b64(token)}),
        )
    }

    fn check(&self, trust: &CosignTrust) -> Result<Signed, String> {
        cosign(trust)?.signature(&self.bytes, &self.annotations, DIGEST)
    }

    fn body(&self, signer: &str) -> Value {
        json!({"kind": "hashedrekord", "apiVersion": "0.0.1", "spec": {
            "data": {"hash": {"value": sha256(&self.bytes).to_hex()}},
            "signature": {"content": b64(&self.signature), "publicKey": {"content": b64(signer)}}}})
    }

    /// Each kind of entry for an attestation of `payload`.
    fn bodies(&self, signer: &Holder, payload: &str) -> [Value; 5] {
        let (pem, signature, hash) = (
            b64(signer.pem()),
            b64(&self.signature),
            sha256(payload.as_bytes()),
        );
        let pae = sha256(&sigstore_verify::types::dsse::pae(
            IN_TOTO,
            payload.as_bytes(),
        ));
        let envelope = String::from_utf8_lossy(&self.bytes)
            .replace(&b64(statement().to_string()), &b64(payload));
        let second = json!({"content": signature,
            "verifier": {"x509Certificate": {"rawBytes": b64(signer.certificate.der())}}});
        [
            (
                "dsse",
                "0.0.1",
                json!({"payloadHash": {"value": hash.to_hex()},
                "signatures": [{"signature": signature, "verifier": pem}]}),
            ),
            (
                "dsse",
                "0.0.2",
                json!({"dsseV002": {"payloadHash": {"digest": hash.to_base64()},
                "signatures": [second]}}),
            ),
            (
                "hashedrekord",
                "0.0.2",
                json!({"hashedRekordV002": {"data": {"digest": pae.to_base64()},
                "signature": second}}),
            ),
            (
                "intoto",
                "0.0.1",
                json!({"content": {"hash": {"value": sha256(envelope.as_bytes()).to_hex()}},
                "publicKey": pem}),
            ),
            (
                "intoto",
                "0.0.2",
                json!({"content": {"payloadHash": {"value": hash.to_hex()},
                "envelope": {"signatures": [{"sig": b64(&signature), "publicKey": pem}]}}}),
            ),
        ]
        .map(|(kind, version, spec)| json!({"kind": kind, "apiVersion": version, "spec": spec}))
    }

    fn bundle(&self, material: Value) -> Vec<u8> {
        let envelope: Value = serde_json::from_slice(&self.bytes).unwrap();
        let media_type = "application/vnd.dev.sigstore.bundle.v0.3+json";
        json!({"mediaType": media_type, "verificationMaterial": material, "dsseEnvelope": envelope})
            .to_string()
            .into_bytes()
    }
}

fn statement() -> Value {
    let subject = |digest: &str, env| {
        json!({"digest": {"sha256": digest.strip_prefix("sha256:")},
        "annotations": {"env": env}})
    };
    json!({"predicateType": SCAN, "subject": [subject("sha256:00", "test"), subject(DIGEST, "prod")],
        "predicate": {"critical": 0}})
}

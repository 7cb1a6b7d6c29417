//! Rekor's entries: that a trusted log holds one, and that it is of this very signature.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use sigstore_verify::types::bundle::{InclusionPromise, InclusionProof, LogId};
use sigstore_verify::types::{CanonicalizedBody, LogIndex, SignatureBytes};

use super::certificate::Certificate;
use super::encoding::{base64, pem};
use super::key::{Message, PublicKey};
use super::root::Logs;
use super::timestamp::is_in_the_future;
use super::{Refusal, Signature};

const MAX_CHECKPOINT_BYTES: usize = 16 * 1024;
const UNREADABLE: Refusal = "its log entry cannot be read";
const UNTRUSTED: Refusal = "its log entry is not signed by a trusted log";

/// As a bundle has it. sigstore-verify's own type refuses the kinds `intoto` 0.0.1 and `dsse` 0.0.2.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    #[serde(default)]
    log_index: LogIndex,
    log_id: LogId,
    /// Protobuf's JSON writes it as a string, and it has the same range as an index.
    #[serde(default)]
    integrated_time: LogIndex,
    inclusion_promise: Option<InclusionPromise>,
    inclusion_proof: Option<InclusionProof>,
    canonicalized_body: CanonicalizedBody,
}

impl Entry {
    /// From the `bundle` annotation of a layer.
    pub(super) fn from_annotation(text: &str) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Promise {
            signed_entry_timestamp: SignatureBytes,
            payload: Payload,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Payload {
            body: CanonicalizedBody,
            integrated_time: LogIndex,
            log_index: LogIndex,
            #[serde(rename = "logID")]
            log_id: String,
        }
        let promise: Promise = serde_json::from_str(text).map_err(|_| UNREADABLE)?;
        let log_id = hex::decode(promise.payload.log_id).map_err(|_| UNREADABLE)?;
        let signature = promise.signed_entry_timestamp.into_bytes();
        Ok(Self {
            log_index: promise.payload.log_index,
            log_id: LogId::new(log_id.into()),
            integrated_time: promise.payload.integrated_time,
            inclusion_promise: Some(InclusionPromise::new(signature.into())),
            inclusion_proof: None,
            canonicalized_body: promise.payload.body,
        })
    }

    pub(super) fn has_proof(&self) -> bool {
        (self.inclusion_proof.as_ref()).is_some_and(|proof| !proof.checkpoint.is_empty())
    }

    /// When the log took it in, if the log promised that: a proof alone shows no time.
    pub(super) fn verify(
        &self,
        logs: &Logs,
        stamped: Option<Timestamp>,
    ) -> Result<Option<Timestamp>, Refusal> {
        let promise = self.inclusion_promise.as_ref();
        let time = promise.map(|it| self.promised(it, logs)).transpose()?;
        match &self.inclusion_proof {
            Some(proof) => self.proven(proof, logs, time.or(stamped))?,
            None if time.is_none() => return Err(UNTRUSTED),
            None => {}
        }
        Ok(time)
    }

    fn promised(&self, promise: &InclusionPromise, logs: &Logs) -> Result<Timestamp, Refusal> {
        let time = Timestamp::from_second(self.integrated_time.as_i64()).map_err(|_| UNREADABLE)?;
        let canonical = format!(
            r#"{{"body":"{}","integratedTime":{},"logID":"{}","logIndex":{}}}"#,
            self.canonicalized_body.to_base64(),
            self.integrated_time,
            hex::encode(&self.log_id.key_id),
            self.log_index,
        );
        let signature = promise.signed_entry_timestamp.as_bytes();
        if !logs.signed(canonical.as_bytes(), signature, Some(time)) {
            return Err(UNTRUSTED);
        }
        if is_in_the_future(time) {
            return Err("its log entry is dated in the future");
        }
        Ok(time)
    }

    fn proven(
        &self,
        proof: &InclusionProof,
        logs: &Logs,
        time: Option<Timestamp>,
    ) -> Result<(), Refusal> {
        if proof.checkpoint.envelope().len() > MAX_CHECKPOINT_BYTES {
            return Err(UNREADABLE);
        }
        let Some(checkpoint) = proof.checkpoint.checkpoint() else {
            // The first bundles had proofs with no checkpoint. Only their promise counts.
            return self.inclusion_promise.as_ref().map(drop).ok_or(UNTRUSTED);
        };
        sigstore_merkle::verify_inclusion_proof(
            &sigstore_merkle::hash_leaf(self.canonicalized_body.as_bytes()),
            proof.log_index.get(),
            checkpoint.tree_size(),
            &proof.hashes,
            checkpoint.root_hash(),
        )
        .map_err(|_| "its log entry's inclusion proof is wrong")?;
        // The log's comes first, before those of its witnesses.
        let mut signatures = checkpoint.signatures().iter().take(4);
        let signed =
            signatures.any(|it| logs.signed(checkpoint.signed_data(), it.signature.as_ref(), time));
        signed.then_some(()).ok_or(UNTRUSTED)
    }

    /// With a `certificate`, the log must hold that one, and not another for the same key.
    pub(super) fn records(
        &self,
        signature: &Signature<'_>,
        key: &PublicKey,
        certificate: Option<&Certificate>,
    ) -> Result<(), Refusal> {
        let body: Value =
            serde_json::from_slice(self.canonicalized_body.as_bytes()).map_err(|_| UNREADABLE)?;
        let is_signer = |logged: Option<Vec<u8>>| {
            let logged = logged.unwrap_or_default();
            match (Certificate::from_der(&logged), certificate) {
                (logged, Some(own)) => logged.as_ref() == Some(own),
                (Some(logged), None) => logged.key().as_ref() == Ok(key),
                (None, None) => PublicKey::from_spki(&logged).as_ref() == Some(key),
            }
        };
        let is_signature = |logged: Option<Vec<u8>>| logged.as_deref() == Some(signature.bytes);
        let hashed = |message: Option<Message<'_>>, logged: Option<Vec<u8>>| {
            (message.zip(logged)).is_some_and(|(message, logged)| message.hashes_to(&logged))
        };
        let (message, payload) = (
            Some(signature.message),
            signature.payload.map(Message::Bytes),
        );
        let signatures = |path: &str| {
            body.pointer(path)
                .and_then(Value::as_array)
                .into_iter()
                .flatten()
        };
        let second_version = |it: &Value| {
            let certificate = decoded(it, "/verifier/x509Certificate/rawBytes");
            is_signature(decoded(it, "/content"))
                && is_signer(certificate.or_else(|| decoded(it, "/verifier/publicKey/rawBytes")))
        };
        let matches = match (text(&body, "/kind"), text(&body, "/apiVersion")) {
            (Some("hashedrekord" | "rekord"), Some("0.0.1")) => {
                hashed(message, unhexed(&body, "/spec/data/hash/value"))
                    && is_signature(decoded(&body, "/spec/signature/content"))
                    && is_signer(armoured(&body, "/spec/signature/publicKey/content"))
            }
            (Some("hashedrekord"), Some("0.0.2")) => {
                hashed(
                    message,
                    decoded(&body, "/spec/hashedRekordV002/data/digest"),
                ) && (body.pointer("/spec/hashedRekordV002/signature")).is_some_and(second_version)
            }
            (Some("dsse"), Some("0.0.1")) => {
                hashed(payload, unhexed(&body, "/spec/payloadHash/value"))
                    && signatures("/spec/signatures").any(|it| {
                        is_signature(decoded(it, "/signature"))
                            && is_signer(armoured(it, "/verifier"))
                    })
            }
            (Some("dsse"), Some("0.0.2")) => {
                hashed(payload, decoded(&body, "/spec/dsseV002/payloadHash/digest"))
                    && signatures("/spec/dsseV002/signatures").any(second_version)
            }
            // It has no signature, but the envelope's hash covers that and the payload.
            (Some("intoto"), Some("0.0.1")) => {
                let envelope = signature.envelope.map(Message::Bytes);
                hashed(envelope, unhexed(&body, "/spec/content/hash/value"))
                    && is_signer(armoured(&body, "/spec/publicKey"))
            }
            (Some("intoto"), Some("0.0.2")) => {
                hashed(payload, unhexed(&body, "/spec/content/payloadHash/value"))
                    && signatures("/spec/content/envelope/signatures").any(|it| {
                        let twice =
                            decoded(it, "/sig").and_then(|it| base64(str::from_utf8(&it).ok()?));
                        is_signature(twice) && is_signer(armoured(it, "/publicKey"))
                    })
            }
            _ => return Err("its log entry is of a kind that is not supported"),
        };
        matches
            .then_some(())
            .ok_or("its log entry is of another signature")
    }
}

fn text<'a>(value: &'a Value, path: &str) -> Option<&'a str> {
    value.pointer(path)?.as_str()
}

fn decoded(value: &Value, path: &str) -> Option<Vec<u8>> {
    base64(text(value, path)?)
}

fn unhexed(value: &Value, path: &str) -> Option<Vec<u8>> {
    hex::decode(text(value, path)?).ok()
}

/// A certificate or a key, as base64 of PEM.
fn armoured(value: &Value, path: &str) -> Option<Vec<u8>> {
    let text = String::from_utf8(decoded(value, path)?).ok()?;
    pem(&text, "CERTIFICATE")
        .chain(pem(&text, "PUBLIC KEY"))
        .next()?
}

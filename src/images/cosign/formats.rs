//! Reads cosign's two formats, and what their payloads say about an image.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use sigstore_verify::types::bundle::{
    MessageSignature, TimestampVerificationData, X509Certificate,
};
use sigstore_verify::types::{DsseEnvelope, MediaType, TimestampToken};

use super::certificate::Certificate;
use super::encoding::{base64, pem};
use super::key::Message;
use super::rekor::Entry;
use super::{Cosign, Material, Refusal, Signature};
use crate::images::findings::parse_statement;
use crate::k8s::image::signatures::{DetachedSignature, Identity, Signed};

const ANOTHER_IMAGE: Refusal = "it signs another image";
const NO_STATEMENT: Refusal = "it holds no in-toto statement";
/// Of log entries, and of timestamps.
const MAX_WITNESSES: usize = 8;

type Annotations = BTreeMap<String, String>;

impl Cosign {
    /// One layer of a `.sig`: its bytes and its descriptor's annotations. `digest` is the image's.
    pub(in crate::images) fn signature(
        &self,
        payload: &[u8],
        annotations: &Annotations,
        digest: &str,
    ) -> Result<Signed, String> {
        let identity = self.blob(payload, detached(annotations))?;
        let payload: Value = serde_json::from_slice(payload).unwrap_or_default();
        match payload.pointer("/critical/image/docker-manifest-digest") {
            Some(signed) if signed == digest => Ok(Signed {
                identity,
                annotations: as_text(payload.get("optional")),
                ..Signed::default()
            }),
            Some(_) => Err(ANOTHER_IMAGE.into()),
            None => Err("its payload names no image".into()),
        }
    }

    /// One layer of a `.att`. `None` if it is of another predicate type.
    pub(in crate::images) fn attestation(
        &self,
        envelope: &[u8],
        annotations: &Annotations,
        digest: &str,
        predicate_type: &str,
    ) -> Option<Result<Signed, String>> {
        let Ok(parsed) = serde_json::from_slice(envelope) else {
            return Some(Err("it is not a DSSE envelope with one signature".into()));
        };
        let material = Material::detached(detached(annotations));
        self.statement(
            &parsed,
            Some(envelope),
            &material,
            digest,
            Some(predicate_type),
        )
    }

    /// With no type wanted, any counts and `payload` stays null.
    pub(in crate::images) fn bundle(
        &self,
        bundle: &[u8],
        digest: &str,
        predicate_type: Option<&str>,
    ) -> Option<Result<Signed, String>> {
        let Ok(bundle) = serde_json::from_slice::<Bundle>(bundle) else {
            return Some(Err("it cannot be read as a Sigstore bundle".into()));
        };
        let material = Material::bundled(bundle.verification_material, bundle.media_type);
        match (&bundle.dsse_envelope, &bundle.message_signature) {
            (Some(envelope), None) => {
                self.statement(envelope, None, &material, digest, predicate_type)
            }
            (None, Some(signature)) => predicate_type.is_none().then(|| {
                let message = Message::Digest(digest);
                let named = signature.message_digest.as_ref();
                if named.is_some_and(|it| !message.hashes_to(it.digest.as_bytes())) {
                    return Err(ANOTHER_IMAGE.into());
                }
                let signature = Signature::plain(message, signature.signature.as_bytes());
                let identity = self.verify(&signature, &material)?;
                Ok(Signed {
                    identity,
                    ..Signed::default()
                })
            }),
            _ => Some(Err("it does not hold exactly one signature".into())),
        }
    }

    pub(in crate::images) fn blob(
        &self,
        blob: &[u8],
        signature: DetachedSignature<'_>,
    ) -> Result<Identity, String> {
        let bytes = base64(signature.signature).ok_or("its signature is not base64")?;
        let material = Material::detached(signature);
        Ok(self.verify(&Signature::plain(Message::Bytes(blob), &bytes), &material)?)
    }

    fn statement(
        &self,
        envelope: &DsseEnvelope,
        layer: Option<&[u8]>,
        material: &Material,
        digest: &str,
        wanted: Option<&str>,
    ) -> Option<Result<Signed, String>> {
        /// Nothing more is kept of a statement until its signature is known to be good.
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Head {
            predicate_type: String,
        }
        let payload = envelope.payload.as_bytes();
        let head = serde_json::from_slice::<Head>(payload).ok();
        let Some(head) = head.filter(|_| envelope.payload_type == "application/vnd.in-toto+json")
        else {
            return Some(Err(NO_STATEMENT.into()));
        };
        wanted.is_none_or(|it| it == head.predicate_type).then(|| {
            let signature = Signature {
                message: Message::Bytes(&envelope.pae()),
                bytes: envelope.signature.sig.as_bytes(),
                payload: Some(payload),
                envelope: layer,
            };
            let identity = self.verify(&signature, material)?;
            let statement = parse_statement(payload)?;
            let (algorithm, hex) = digest.split_once(':').ok_or(ANOTHER_IMAGE)?;
            let subjects = statement.get("subject").and_then(Value::as_array);
            let subject = subjects.into_iter().flatten().find(|subject| {
                let named = subject.get("digest").and_then(|it| it.get(algorithm));
                named.is_some_and(|it| it == hex)
            });
            Ok(Signed {
                identity,
                annotations: as_text(subject.ok_or(ANOTHER_IMAGE)?.get("annotations")),
                payload: wanted.map_or(Value::Null, |_| statement),
                expires: None,
            })
        })
    }
}

fn as_text(annotations: Option<&Value>) -> Annotations {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let all = annotations.and_then(Value::as_object).into_iter().flatten();
    all.map(|(name, value)| (name.clone(), text(value)))
        .collect()
}

fn detached(annotations: &Annotations) -> DetachedSignature<'_> {
    let get = |name: &str| {
        annotations
            .get(name)
            .map(String::as_str)
            .filter(|it| !it.is_empty())
    };
    DetachedSignature {
        signature: get("dev.cosignproject.cosign/signature").unwrap_or_default(),
        certificate: get("dev.sigstore.cosign/certificate"),
        chain: get("dev.sigstore.cosign/chain"),
        bundle: get("dev.sigstore.cosign/bundle"),
        timestamp: get("dev.sigstore.cosign/rfc3161timestamp"),
    }
}

impl Material {
    fn detached(sent: DetachedSignature<'_>) -> Self {
        #[derive(Deserialize)]
        struct Stamp {
            #[serde(rename = "SignedRFC3161Timestamp")]
            token: TimestampToken,
        }
        let own = sent
            .certificate
            .and_then(|text| pem(text, "CERTIFICATE").next());
        let chain = pem(
            sent.chain.filter(|_| own.is_some()).unwrap_or_default(),
            "CERTIFICATE",
        );
        let token = |text| serde_json::from_str(text).map(|it: Stamp| it.token.into_bytes());
        Self {
            certificates: Certificate::carried(own.into_iter().chain(chain)),
            entries: sent
                .bundle
                .into_iter()
                .map(Entry::from_annotation)
                .collect(),
            timestamps: Vec::from_iter(sent.timestamp.map(|text| token(text).unwrap_or_default())),
        }
    }

    fn bundled(sent: VerificationMaterial, version: MediaType) -> Self {
        let chain = sent
            .x509_certificate_chain
            .into_iter()
            .flat_map(|it| it.certificates);
        let chain = sent.certificate.into_iter().chain(chain);
        let stamps = sent
            .timestamp_verification_data
            .unwrap_or_default()
            .rfc3161_timestamps;
        let stamps = stamps
            .into_iter()
            .map(|it| it.signed_timestamp.into_bytes());
        let mut entries = sent.tlog_entries;
        entries.truncate(MAX_WITNESSES);
        let complete = version == MediaType::Bundle0_1 || entries.iter().all(Entry::has_proof);
        Self {
            certificates: Certificate::carried(chain.map(|it| Some(it.raw_bytes))),
            entries: complete
                .then_some(entries)
                .ok_or("its log entry has no inclusion proof"),
            timestamps: stamps.take(MAX_WITNESSES).collect(),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bundle {
    media_type: MediaType,
    verification_material: VerificationMaterial,
    dsse_envelope: Option<DsseEnvelope>,
    message_signature: Option<MessageSignature>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VerificationMaterial {
    certificate: Option<X509Certificate>,
    x509_certificate_chain: Option<Chain>,
    #[serde(default)]
    tlog_entries: Vec<Entry>,
    timestamp_verification_data: Option<TimestampVerificationData>,
}

#[derive(Deserialize)]
struct Chain {
    certificates: Vec<X509Certificate>,
}

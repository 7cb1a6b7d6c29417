//! Authorities, logs and signers for tests, made at run time.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData as _, SigningKey as _,
};
use serde_json::{Value, json};
use sigstore_verify::crypto::sha256;

use super::encoding::{SEQUENCE, der};

pub(in crate::images) const DIGEST: &str =
    "sha256:1111111111111111111111111111111111111111111111111111111111111111";
pub(in crate::images) const OTHER_DIGEST: &str =
    "sha256:2222222222222222222222222222222222222222222222222222222222222222";
pub(in crate::images) const HOUR: i64 = 3600;

pub(in crate::images) fn b64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub(in crate::images) fn ago(seconds: i64) -> i64 {
    Timestamp::now().as_second() - seconds
}

pub(in crate::images) fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

#[track_caller]
pub(in crate::images) fn refused<T>(outcome: Result<T, String>, cause: &str) {
    let said = outcome.err().unwrap_or_else(|| "accepted".into());
    assert!(said.contains(cause), "wanted \"{cause}\", got \"{said}\"");
}

/// For signing code, from two hours ago to two hours ahead.
pub(in crate::images) fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(fastrand::u64(1..).into());
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::CodeSigning];
    living(params, 2 * HOUR, -2 * HOUR)
}

/// From and until so many seconds ago.
pub(in crate::images) fn living(
    mut params: CertificateParams,
    from: i64,
    until: i64,
) -> CertificateParams {
    let at = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(ago(seconds) as u64);
    (params.not_before, params.not_after) = (at(from), at(until));
    params
}

pub(in crate::images) fn authority(name: &str) -> CertificateParams {
    let mut params = params(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.extended_key_usages.clear();
    params
}

pub(in crate::images) struct Holder {
    pub(in crate::images) params: CertificateParams,
    pub(in crate::images) key: KeyPair,
    pub(in crate::images) certificate: rcgen::Certificate,
}

impl Holder {
    pub(in crate::images) fn new(
        params: CertificateParams,
        key: KeyPair,
        issuer: Option<&Self>,
    ) -> Self {
        let certificate = match issuer {
            Some(issuer) => params.signed_by(&key, &issuer.issuer()),
            None => params.self_signed(&key),
        };
        Self {
            certificate: certificate.unwrap(),
            params,
            key,
        }
    }

    pub(in crate::images) fn root(name: &str) -> Self {
        Self::new(authority(name), new_key(), None)
    }

    pub(in crate::images) fn issue(&self, params: CertificateParams) -> Self {
        Self::new(params, new_key(), Some(self))
    }

    pub(in crate::images) fn issuer(&self) -> Issuer<'_, &KeyPair> {
        Issuer::from_params(&self.params, &self.key)
    }

    pub(in crate::images) fn pem(&self) -> String {
        self.certificate.pem()
    }

    pub(in crate::images) fn timestamper(&self) -> Self {
        let mut params = params("timestamps");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::TimeStamping];
        self.issue(params)
    }

    /// An RFC 3161 token, with only the fields that are read filled in.
    pub(in crate::images) fn stamp(&self, stamped: &[u8], time: i64) -> Vec<u8> {
        let sequence = |parts: &[&[u8]]| der(SEQUENCE, &parts.concat());
        let pkcs9 = |arc: &[u8]| der(6, &[b"\x2a\x86\x48\x86\xf7\x0d\x01\x09", arc].concat());
        let hash = sequence(&[&der(6, b"\x60\x86\x48\x01\x65\x03\x04\x02\x01")]);
        let hashed = |bytes: &[u8]| der(4, sha256(bytes).as_slice());
        let (filler, tst_info) = (der(2, &[1]), pkcs9(&[16, 1, 4]));
        let time = Timestamp::from_second(time)
            .unwrap()
            .strftime("%Y%m%d%H%M%SZ")
            .to_string();
        let imprint = sequence(&[&hash, &hashed(stamped)]);
        let info = sequence(&[
            &filler,
            &filler,
            &imprint,
            &filler,
            &der(0x18, time.as_bytes()),
        ]);
        let attributes = [
            sequence(&[&pkcs9(&[3]), &der(0x31, &tst_info)]),
            sequence(&[&pkcs9(&[4]), &der(0x31, &hashed(&info))]),
        ]
        .concat();
        let signature = der(4, &self.key.sign(&der(0x31, &attributes)).unwrap());
        let signer = sequence(&[
            &filler,
            &filler,
            &hash,
            &der(0xa0, &attributes),
            &filler,
            &signature,
        ]);
        let content = sequence(&[&tst_info, &der(0xa0, &der(4, &info))]);
        let own = der(0xa0, self.certificate.der());
        let data = sequence(&[&filler, &filler, &content, &own, &der(0x31, &signer)]);
        sequence(&[&filler, &der(0xa0, &data)])
    }
}

/// A private Fulcio, CT log and Rekor.
pub(super) struct Sigstore {
    pub(super) root: Holder,
    pub(super) intermediate: Holder,
    pub(super) ctlog: KeyPair,
    pub(super) rekor: KeyPair,
}

impl Sigstore {
    pub(super) fn new() -> Self {
        let root = Holder::root("root");
        Self {
            intermediate: root.issue(authority("intermediate")),
            root,
            ctlog: new_key(),
            rekor: new_key(),
        }
    }

    /// A certificate that lasted ten minutes, an hour ago.
    pub(super) fn certify(&self, key: KeyPair) -> Holder {
        let mut params = living(params("signer"), HOUR + 60, HOUR - 540);
        let email = "ci@example.com".try_into().unwrap();
        params.subject_alt_names = vec![rcgen::SanType::Rfc822Name(email)];
        let fulcio = |arc, value| {
            CustomExtension::from_oid_content(&[1, 3, 6, 1, 4, 1, 57264, 1, arc], value)
        };
        params.custom_extensions = vec![
            fulcio(1, b"https://old.example".to_vec()),
            fulcio(5, b"shop/app".to_vec()),
            fulcio(8, der(0x0c, b"https://issuer.example")),
        ];
        let Holder {
            mut params,
            key,
            certificate,
        } = Holder::new(params, key, Some(&self.intermediate));
        let (_, draft) = x509_parser::parse_x509_certificate(certificate.der()).unwrap();
        let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
        let time = (ago(HOUR) * 1000).to_be_bytes();
        let issuer = sha256(&self.intermediate.key.subject_public_key_info());
        let draft = sized(draft.tbs_certificate.as_ref());
        let logged = [
            &[0, 0][..],
            &time,
            &[0, 1],
            issuer.as_slice(),
            &[0],
            &draft,
            &[0, 0],
        ];
        let signature = sized(&self.ctlog.sign(&logged.concat()).unwrap());
        let sct = [&[0; 33][..], &time, &[0, 0, 4, 3], &signature].concat();
        let list = der(4, &sized(&sized(&sct)));
        let oid = [1, 3, 6, 1, 4, 1, 11129, 2, 4, 2];
        (params.custom_extensions).push(CustomExtension::from_oid_content(&oid, list));
        Holder::new(params, key, Some(&self.intermediate))
    }

    /// The `bundle` annotation.
    pub(super) fn promise(&self, body: &Value, time: i64) -> Value {
        let payload = json!({"body": b64(body.to_string()), "integratedTime": time, "logID": "ab", "logIndex": 0});
        let signature = self.rekor.sign(payload.to_string().as_bytes()).unwrap();
        json!({"SignedEntryTimestamp": b64(signature), "Payload": payload})
    }

    /// A bundle's entry, as the only leaf of a tree. With no time, it has no promise.
    pub(super) fn entry(&self, body: &Value, time: Option<i64>) -> Value {
        let root = sigstore_merkle::hash_leaf(body.to_string().as_bytes()).to_base64();
        let note = format!("log\n1\n{root}\n");
        let signature = [vec![0; 4], self.rekor.sign(note.as_bytes()).unwrap()].concat();
        let checkpoint = format!("{note}\n\u{2014} log {}\n", b64(signature));
        let promise = |time| json!({"signedEntryTimestamp": self.promise(body, time)["SignedEntryTimestamp"]});
        json!({
            "logId": {"keyId": b64([0xab])},
            "integratedTime": time.unwrap_or_default().to_string(),
            "inclusionPromise": time.map(promise),
            "inclusionProof": {"rootHash": root, "treeSize": "1", "checkpoint": {"envelope": checkpoint}},
            "canonicalizedBody": b64(body.to_string()),
        })
    }

    pub(super) fn trusted_root(&self, period: &Value) -> Value {
        let log = |key: &KeyPair| {
            let key = json!({"rawBytes": b64(key.subject_public_key_info()), "keyDetails": "", "validFor": period});
            json!([{"baseUrl": "", "hashAlgorithm": "SHA2_256", "logId": {"keyId": ""}, "publicKey": key}])
        };
        let chain = [&self.intermediate, &self.root]
            .map(|it| json!({"rawBytes": b64(it.certificate.der())}));
        json!({
            "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            "certificateAuthorities": [{"uri": "", "certChain": {"certificates": chain}, "validFor": period}],
            "tlogs": log(&self.rekor),
            "ctlogs": log(&self.ctlog),
        })
    }
}

/// The bytes with one changed, or with a run cut out or repeated.
pub(in crate::images) fn mutated(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let at = random.usize(..bytes.len());
    let end = bytes.len().min(at + random.usize(1..40));
    match random.u8(..6) {
        0 => [&bytes[..at], &bytes[end..]].concat(),
        1 => [&bytes[..end], &bytes[at..]].concat(),
        _ => [
            &bytes[..at],
            &[bytes[at] ^ (1 << random.u8(..8))],
            &bytes[at + 1..],
        ]
        .concat(),
    }
}

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self as aws, EcdsaKeyPair, RsaKeyPair};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ciborium::Value as Cbor;
use jiff::Timestamp;
use rcgen::{CertificateRevocationListParams, CrlDistributionPoint, CustomExtension, KeyPair};
use serde_json::{Value, json};

use super::envelope::{EXPIRY, SIGNING_SCHEME};
use super::{Notary, Revocation};
use crate::images::cosign::encoding::{SEQUENCE, der};
use crate::images::cosign::fixtures::*;
use crate::k8s::image::signatures::{NotaryTrust, Signed};

const JWS: &str = "application/jose+json";
const COSE: &str = "application/cose";
const TARGET: (&str, &str, u64) = ("application/vnd.oci.image.manifest.v1+json", DIGEST, 400);
const TIMESTAMP: &str = "io.cncf.notary.timestampSignature";

fn sign(key: &KeyPair, message: &[u8]) -> Vec<u8> {
    let random = SystemRandom::new();
    if let Ok(key) = RsaKeyPair::from_pkcs8(key.serialized_der()) {
        let mut signature = vec![0; key.public_modulus_len()];
        key.sign(&aws::RSA_PSS_SHA256, &random, message, &mut signature)
            .unwrap();
        return signature;
    }
    let key = EcdsaKeyPair::from_pkcs8(&aws::ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der());
    key.unwrap()
        .sign(&random, message)
        .unwrap()
        .as_ref()
        .to_vec()
}

/// `changes` are to the protected header, by its names in JWS. A `tsa` stamps it ten minutes ago.
fn envelope(format: &str, chain: &[&Holder], changes: Value, tsa: Option<&Holder>) -> Vec<u8> {
    let mut header = json!({"alg": "ES256", "cty": "application/vnd.cncf.notary.payload.v1+json",
        "crit": [SIGNING_SCHEME], SIGNING_SCHEME: "notary.x509"});
    json_patch::merge(&mut header, &changes);
    let target = json!({"mediaType": TARGET.0, "digest": TARGET.1, "size": TARGET.2,
        "annotations": {"env": "prod"}});
    let payload = json!({"targetArtifact": target}).to_string();
    let certificates = chain.iter().map(|it| it.certificate.der().to_vec());
    let stamp = |signature: &[u8]| tsa.map(|tsa| tsa.stamp(signature, ago(600)));
    if format == JWS {
        let [protected, payload] =
            [header.to_string(), payload].map(|it| URL_SAFE_NO_PAD.encode(it));
        let signature = sign(&chain[0].key, format!("{protected}.{payload}").as_bytes());
        let header = json!({"x5c": Vec::from_iter(certificates.map(b64)),
            TIMESTAMP: stamp(&signature).map(b64)});
        let signature = URL_SAFE_NO_PAD.encode(signature);
        return json!({"protected": protected, "payload": payload, "header": header,
            "signature": signature})
        .to_string()
        .into_bytes();
    }
    let bytes = |value: Cbor| {
        let mut bytes = Vec::new();
        ciborium::into_writer(&value, &mut bytes).unwrap();
        bytes
    };
    let fields = header
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| match name.as_str() {
            "alg" => (1.into(), if value == "ES256" { -7 } else { -37 }.into()),
            "crit" => (2.into(), Cbor::serialized(value).unwrap()),
            "cty" => (3.into(), Cbor::serialized(value).unwrap()),
            EXPIRY => {
                let time: Timestamp = value.as_str().unwrap().parse().unwrap();
                (
                    EXPIRY.into(),
                    Cbor::Tag(1, Box::new(time.as_second().into())),
                )
            }
            name => (name.into(), Cbor::serialized(value).unwrap()),
        });
    let (protected, payload) = (
        Cbor::Bytes(bytes(Cbor::Map(fields.collect()))),
        Cbor::Bytes(payload.into()),
    );
    let message = vec![
        "Signature1".into(),
        protected.clone(),
        Cbor::Bytes(vec![]),
        payload.clone(),
    ];
    let signature = sign(&chain[0].key, &bytes(Cbor::Array(message)));
    let mut unprotected = vec![(
        33.into(),
        Cbor::Array(certificates.map(Cbor::Bytes).collect()),
    )];
    unprotected.extend(stamp(&signature).map(|token| (TIMESTAMP.into(), Cbor::Bytes(token))));
    let parts = vec![
        protected,
        Cbor::Map(unprotected),
        payload,
        Cbor::Bytes(signature),
    ];
    bytes(Cbor::Tag(18, Box::new(Cbor::Array(parts))))
}

fn notary(trusted: &Holder, clock: Option<&Holder>) -> Notary {
    Notary::new(&NotaryTrust {
        certs: trusted.pem(),
        tsa_certs: clock.map(Holder::pem),
        is_tenants: false,
    })
    .unwrap()
}

fn check(
    format: &str,
    chain: &[&Holder],
    changes: Value,
    trusted: &Holder,
) -> Result<(Signed, Vec<Revocation>), String> {
    notary(trusted, None).signature(&envelope(format, chain, changes, None), format, TARGET)
}

#[test]
fn a_self_signed_certificate_signs_one_manifest_under_a_strict_header() {
    let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let (rsa, own) = (
        Holder::new(params("rsa"), key, None),
        Holder::new(params("own"), new_key(), None),
    );
    let expiry = |seconds| {
        json!({EXPIRY: Timestamp::from_second(ago(seconds)).unwrap().to_string(),
        "crit": [SIGNING_SCHEME, EXPIRY]})
    };
    for format in [JWS, COSE] {
        let (signed, revocations) = check(format, &[&rsa], json!({"alg": "PS256"}), &rsa).unwrap();
        assert_eq!(
            (signed.annotations["env"].as_str(), revocations.len()),
            ("prod", 0)
        );
        check(format, &[&own], expiry(-HOUR), &own).unwrap();
        refused(check(format, &[&own], json!({}), &rsa), "does not chain");
        for (changes, cause) in [
            (expiry(1), "has expired"),
            (json!({"alg": "PS256"}), "its algorithm"),
            (json!({"cty": "text/plain"}), "content type"),
            (
                json!({SIGNING_SCHEME: "notary.x509.signingAuthority"}),
                "signing scheme",
            ),
            (
                json!({"crit": [SIGNING_SCHEME, "io.cncf.notary.verificationPlugin"]}),
                "critical header",
            ),
            (json!({"crit": []}), "not marked critical"),
        ] {
            refused(check(format, &[&own], changes, &own), cause);
        }
        let bytes = envelope(format, &[&own], json!({}), None);
        for target in [
            ("other", DIGEST, 400),
            (TARGET.0, OTHER_DIGEST, 400),
            (TARGET.0, DIGEST, 401),
        ] {
            refused(
                notary(&own, None).signature(&bytes, format, target),
                "another image",
            );
        }
    }
}

#[test]
fn a_chain_must_pass_through_a_trusted_certificate_now_or_at_a_timestamp() {
    let (root, stranger, clock) = (
        Holder::root("root"),
        Holder::root("root"),
        Holder::root("clock"),
    );
    let middle = root.issue(authority("middle"));
    let (own, old) = (
        middle.issue(params("own")),
        root.issue(living(params("old"), HOUR, 60)),
    );
    let mut server = params("server");
    server.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    let (server, forged) = (root.issue(server), stranger.issue(params("own")));
    for format in [JWS, COSE] {
        for trusted in [&own, &middle, &root] {
            check(format, &[&own, &middle, &root], json!({}), trusted).unwrap();
        }
        for (chain, cause) in [
            (&[&forged, &root][..], "does not chain"),
            (&[&forged, &root, &stranger], "does not chain"),
            (
                &[&own.issue(params("minted")), &own, &middle, &root],
                "does not chain",
            ),
            (&[&server, &root], "not for signing code"),
            (&[&root], "not for signing code"),
            (&[&old, &root], "not valid now"),
            (&[&root; 12], "more than 10"),
        ] {
            refused(check(format, chain, json!({}), &root), cause);
        }
        refused(
            check(format, &[&own], json!({}), &own),
            "does not end in a root",
        );
        let stamped = envelope(
            format,
            &[&old, &root],
            json!({}),
            Some(&clock.timestamper()),
        );
        let trusting = |clock| notary(&root, clock).signature(&stamped, format, TARGET);
        trusting(Some(&clock)).unwrap();
        refused(trusting(Some(&stranger)), "not from a trusted authority");
        refused(trusting(None), "not valid now");
    }
}

#[test]
fn only_a_current_and_complete_list_from_the_issuer_clears_a_certificate() {
    let root = Holder::root("root");
    let point = |url: &str| CrlDistributionPoint {
        uris: vec![url.into()],
    };
    let naming = |mut params: rcgen::CertificateParams, url| {
        params.crl_distribution_points = vec![point(url)];
        params
    };
    let middle = root.issue(naming(authority("middle"), "http://ca.example/root"));
    let own = middle.issue(naming(params("own"), "http://ca.example/middle"));
    let (_, revocations) = check(JWS, &[&own, &middle, &root], json!({}), &root).unwrap();
    let urls: Vec<_> = revocations.iter().flat_map(|it| &it.urls).collect();
    assert_eq!(urls, ["http://ca.example/middle", "http://ca.example/root"]);
    let (_, pinned) = check(JWS, &[&own, &middle, &root], json!({}), &own).unwrap();
    assert_eq!(pinned.len(), 1);
    let list = |issuer: &Holder, revoked: &Holder, until, scope: Option<&str>| {
        let life = living(params(""), HOUR, until);
        let list = CertificateRevocationListParams {
            this_update: life.not_before,
            next_update: life.not_after,
            crl_number: 1.into(),
            issuing_distribution_point: scope.map(|url| rcgen::CrlIssuingDistributionPoint {
                distribution_point: point(url),
                scope: None,
            }),
            revoked_certs: vec![rcgen::RevokedCertParams {
                serial_number: revoked.params.serial_number.clone().unwrap(),
                revocation_time: life.not_before,
                reason_code: None,
                invalidity_date: None,
            }],
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        list.signed_by(&issuer.issuer()).unwrap().der().to_vec()
    };
    let clean = list(&middle, &root, -HOUR, Some(urls[0]));
    revocations[0].check(&clean).unwrap();
    refused(
        revocations[1].check(&list(&root, &middle, -HOUR, None)),
        "revoked",
    );
    for (crl, cause) in [
        (list(&middle, &own, -HOUR, None), "revoked"),
        (list(&middle, &root, 60, None), "out of date"),
        (
            list(&middle, &root, -HOUR, Some("http://ca.example/other")),
            "other certificates",
        ),
        (
            list(&Holder::root("middle"), &root, -HOUR, None),
            "not from",
        ),
    ] {
        refused(revocations[0].check(&crl), cause);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        // The outermost tag and length are not signed.
        let damaged = [
            &clean[..4],
            &mutated(&clean[4..clean.len() - 100], &mut random),
            &clean[clean.len() - 100..],
        ]
        .concat();
        refused(revocations[0].check(&damaged), "revocation list");
    }

    let mut online = params("online");
    let responder = [
        der(6, b"\x2b\x06\x01\x05\x05\x07\x30\x01"),
        der(0x86, b"http://ca.example/ocsp"),
    ];
    let access = der(SEQUENCE, &der(SEQUENCE, &responder.concat()));
    online.custom_extensions = vec![CustomExtension::from_oid_content(
        &[1, 3, 6, 1, 5, 5, 7, 1, 1],
        access,
    )];
    for (params, cause) in [
        (online, "OCSP"),
        (
            naming(params("ldap"), "ldap://ca.example"),
            "no HTTP address",
        ),
    ] {
        refused(
            check(JWS, &[&root.issue(params), &root], json!({}), &root),
            cause,
        );
    }
}

#[test]
fn damage_causes_no_panic_and_changes_nothing_that_is_vouched_for() {
    let root = Holder::root("root");
    let (own, tsa) = (
        root.issue(living(params("old"), HOUR, 60)),
        root.timestamper(),
    );
    let (notary, mut random) = (notary(&root, Some(&root)), fastrand::Rng::with_seed(1));
    for format in [JWS, COSE] {
        let check = |bytes: &[u8]| {
            notary
                .signature(bytes, format, TARGET)
                .map(|(it, _)| format!("{it:?}"))
        };
        let bytes = envelope(format, &[&own, &root], json!({}), Some(&tsa));
        let good = check(&bytes).unwrap();
        for _ in 0..200 {
            assert!(
                check(&mutated(&bytes, &mut random))
                    .ok()
                    .is_none_or(|it| it == good)
            );
        }
        for nested in [b'[', 0x81, 0xd2] {
            refused(check(&vec![nested; 100_000]), "cannot be read");
        }
    }
}

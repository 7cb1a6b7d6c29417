use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{CertificateRevocationListParams, CrlDistributionPoint, RevokedCertParams};

use super::*;
use crate::images::cosign::fixtures::{Holder, b64, params};
use crate::k8s::image::signatures::NotaryTrust;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const SERIAL: u64 = 7;

/// Stores a manifest, and gives all of its descriptor.
fn artifact(stub: &Stub, mut fields: Value) -> Value {
    fields["mediaType"] = MANIFEST.into();
    let content = manifest(fields).to_string();
    stub.store("manifests", &content);
    json!({"mediaType": MANIFEST, "digest": digest(&content), "size": content.len()})
}

fn refer(stub: &Stub, subject: &Value, referrers: &[&Value]) {
    let path = format!("referrers/{}", subject["digest"].as_str().unwrap());
    stub.put(&path, json!({"manifests": referrers}));
}

fn sign(stub: &Stub, target: &Value, [leaf, root]: [&Holder; 2]) {
    let header = json!({"alg": "ES256", "cty": "application/vnd.cncf.notary.payload.v1+json",
        "crit": ["io.cncf.notary.signingScheme"], "io.cncf.notary.signingScheme": "notary.x509"});
    let [protected, payload] = [header, json!({"targetArtifact": target})]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, leaf.key.serialized_der());
    let message = format!("{protected}.{payload}");
    let signature = key.unwrap().sign(&SystemRandom::new(), message.as_bytes());
    let chain = [leaf, root].map(|it| b64(it.certificate.der()));
    let envelope = json!({"protected": protected, "payload": payload, "header": {"x5c": chain},
        "signature": BASE64_URL_SAFE_NO_PAD.encode(signature.unwrap())});
    let mut layer = stub.store("blobs", envelope);
    layer["mediaType"] = "application/jose+json".into();
    let fields =
        json!({"artifactType": "application/vnd.cncf.notary.signature", "layers": [layer]});
    refer(stub, target, &[&artifact(stub, fields)]);
}

async fn ask(
    stub: &Stub,
    image: &Value,
    root: &Holder,
    attestation: Option<&str>,
) -> Result<Arc<Findings>, RegistryError> {
    let question = Verification {
        image: stub.image(&format!("@{}", image["digest"].as_str().unwrap())),
        repository: None,
        tag_prefix: String::new(),
        attestation: attestation.map(str::to_owned),
        trust: SignatureTrust::Notary(NotaryTrust {
            is_tenants: false,
            certs: root.pem(),
            tsa_certs: None,
        }),
    };
    (verifier(&[stub]).verify(&question, &Logins::default(), None)).await
}

#[tokio::test]
async fn a_revocation_list_is_fetched_only_for_a_trusted_chain_and_must_be_had() {
    let (stub, lists, root) = (
        Stub::start().await,
        Stub::start().await,
        Holder::root("root"),
    );
    let mut leaf = params("leaf");
    leaf.serial_number = Some(SERIAL.into());
    let uris = vec![format!("http://{}/crl", lists.host)];
    leaf.crl_distribution_points = vec![CrlDistributionPoint { uris }];
    let image = artifact(&stub, json!({}));
    sign(&stub, &image, [&root.issue(leaf), &root]);

    let untrusted = ask(&stub, &image, &Holder::root("other"), None).await;
    assert_eq!(
        (passes(&untrusted.unwrap()), lists.take().len()),
        (vec![false], 0)
    );
    assert_error(
        ask(&stub, &image, &root, None).await,
        ("Unavailable", "revocation list"),
    );
    for revoked in [SERIAL + 1, SERIAL] {
        let long_ago = rcgen::date_time_ymd(2000, 1, 1);
        let list = CertificateRevocationListParams {
            this_update: long_ago,
            next_update: rcgen::date_time_ymd(3000, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![RevokedCertParams {
                serial_number: revoked.into(),
                revocation_time: long_ago,
                reason_code: None,
                invalidity_date: None,
            }],
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        let list = list.signed_by(&root.issuer()).unwrap().der().to_vec();
        locked(&lists.files).insert("/crl".to_owned(), list.into());
        let findings = ask(&stub, &image, &root, None).await.unwrap();
        assert_eq!(passes(&findings), [revoked != SERIAL]);
    }
}

#[tokio::test]
async fn every_attestation_that_is_signed_and_is_about_the_image_counts() {
    let (stub, root) = (Stub::start().await, Holder::root("root"));
    let (leaf, image) = (root.issue(params("leaf")), artifact(&stub, json!({})));
    let attestation = |kind: &str, subject: &Value, content: &str| {
        let layers = [stub.store("blobs", content)];
        artifact(
            &stub,
            json!({"artifactType": kind, "subject": subject, "layers": layers}),
        )
    };
    let all = [
        attestation("scan", &image, "1"),
        attestation("scan", &image, "2"),
        attestation("scan", &json!({"digest": digest("other")}), "3"),
        attestation("sbom", &image, SECRET),
    ];
    all.iter().for_each(|it| sign(&stub, it, [&leaf, &root]));
    let unsigned = attestation("scan", &image, "4");
    refer(
        &stub,
        &image,
        &Vec::from_iter(all.iter().chain([&unsigned])),
    );

    let findings = ask(&stub, &image, &root, Some("scan")).await.unwrap();
    assert_eq!(passes(&findings), [true, true, false, false]);
    assert_eq!(findings.signatures[1].outcome.as_ref().unwrap().payload, 2);
    assert_error(
        ask(&stub, &image, &root, Some("sbom")).await,
        ("Failed", "not one piece of JSON"),
    );
}

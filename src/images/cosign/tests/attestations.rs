use std::path::PathBuf;

use super::*;

#[test]
fn an_attestation_is_bound_to_its_type_its_subject_and_each_kind_of_entry() {
    let sigstore = Sigstore::new();
    let signer = sigstore.certify(new_key());
    let layer = Layer::attested(&signer.key)
        .and("certificate", signer.pem())
        .and("chain", sigstore.intermediate.pem());
    let plain = cosign(&keyed(&signer.key)).unwrap();
    let read = |digest, kind| plain.attestation(&layer.bytes, &BTreeMap::new(), digest, kind);
    assert_eq!(read(DIGEST, SCAN).unwrap().unwrap().payload, statement());
    assert!(read(DIGEST, "https://example.com/scan").is_none());
    refused(read(OTHER_DIGEST, SCAN).unwrap(), "another image");

    let (verifier, payload) = (
        cosign(&keyless(&sigstore)).unwrap(),
        statement().to_string(),
    );
    let logged = |body: Value| {
        let layer = layer.and("bundle", sigstore.promise(&body, ago(HOUR)));
        verifier
            .attestation(&layer.bytes, &layer.annotations, DIGEST, SCAN)
            .unwrap()
    };
    for body in layer.bodies(&signer, &payload) {
        logged(body).unwrap();
    }
    let others = [
        Layer::attested(&signer.key).bodies(&signer, &payload),
        layer.bodies(&sigstore.certify(new_key()), &payload),
        layer.bodies(&signer, "{}"),
    ];
    for body in others.into_iter().flatten() {
        refused(logged(body), "of another signature");
    }
}

#[test]
fn a_bundle_needs_a_proof_and_takes_its_time_only_from_a_promise() {
    let sigstore = Sigstore::new();
    let signer = sigstore.certify(new_key());
    let layer = Layer::attested(&signer.key);
    let keyed = cosign(&keyed(&signer.key)).unwrap();
    let bare = layer.bundle(json!({"publicKey": {}}));
    let signed = keyed.bundle(&bare, DIGEST, None).unwrap().unwrap();
    assert_eq!(
        (signed.annotations["env"].as_str(), signed.payload),
        ("prod", Value::Null)
    );
    assert!(keyed.bundle(&bare, DIGEST, Some("other")).is_none());

    // The intermediate is in neither the bundle nor `roots`.
    let trust = with!(keyless(&sigstore),
        trusted_root: Some(sigstore.trusted_root(&Value::Null).to_string()));
    let check = |entry: Value| {
        let material = json!({"certificate": {"rawBytes": b64(signer.certificate.der())},
            "tlogEntries": [entry]});
        cosign(&trust)?
            .bundle(&layer.bundle(material), DIGEST, Some(SCAN))
            .unwrap()
    };
    let [body, other, ..] = layer.bodies(&signer, &statement().to_string());
    let entry = sigstore.entry(&body, Some(ago(HOUR)));
    assert_eq!(check(entry.clone()).unwrap().payload, statement());
    for (field, value, cause) in [
        ("inclusionPromise", Value::Null, "not valid now"),
        ("inclusionProof", Value::Null, "no inclusion proof"),
        (
            "inclusionProof",
            sigstore.entry(&other, None)["inclusionProof"].take(),
            "proof is wrong",
        ),
        (
            "inclusionProof",
            Sigstore::new().entry(&body, None)["inclusionProof"].take(),
            "trusted log",
        ),
        (
            "integratedTime",
            json!(ago(HOUR + 5).to_string()),
            "trusted log",
        ),
    ] {
        let mut entry = entry.clone();
        entry[field] = value;
        refused(check(entry), cause);
    }
}

#[test]
fn damage_to_any_part_causes_no_panic_and_changes_nothing_that_is_vouched_for() {
    let sigstore = Sigstore::new();
    let (signer, tsa) = (sigstore.certify(new_key()), sigstore.root.timestamper());
    let layer = Layer::attested(&signer.key);
    let [body, ..] = layer.bodies(&signer, &statement().to_string());
    let trust = with!(keyless(&sigstore), tsa_chain: Some(sigstore.root.pem()));
    let (verifier, entry) = (cosign(&trust).unwrap(), sigstore.entry(&body, None));
    let bundle = |[own, issuer, token]: &[Vec<u8>; 3]| {
        layer.bundle(json!({
            "x509CertificateChain": {"certificates": [{"rawBytes": b64(own)}, {"rawBytes": b64(issuer)}]},
            "timestampVerificationData": {"rfc3161Timestamps": [{"signedTimestamp": b64(token)}]},
            "tlogEntries": [entry]}))
    };
    let token = tsa.stamp(&layer.signature, ago(HOUR));
    let parts = [
        signer.certificate.der().to_vec(),
        sigstore.intermediate.certificate.der().to_vec(),
        token,
    ];
    let check = |bytes: &[u8]| {
        verifier
            .bundle(bytes, DIGEST, Some(SCAN))
            .and_then(Result::ok)
    };
    let good = format!("{:?}", check(&bundle(&parts)).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..400 {
        let mut parts = parts.clone();
        let damaged = match parts.get_mut(round % 4) {
            Some(part) => {
                *part = mutated(part, &mut random);
                bundle(&parts)
            }
            None => mutated(&bundle(&parts), &mut random),
        };
        assert!(
            check(&damaged).is_none_or(|it| round % 4 > 1 && format!("{it:?}") == good),
            "{round}"
        );
    }
    assert!(
        check(format!(r#"{{"verificationMaterial":{{"x":{}"#, "[".repeat(100_000)).as_bytes())
            .is_none()
    );
}

#[test]
#[ignore = "needs KUBEGATE_SIGSTORE_BUNDLES, a folder of bundles with their expected.json"]
fn real_bundles_get_their_listed_verdicts() {
    let folder = PathBuf::from(std::env::var_os("KUBEGATE_SIGSTORE_BUNDLES").unwrap());
    let read = |name: &Value| std::fs::read(folder.join(name.as_str().unwrap())).unwrap();
    let text = |name: &Value| String::from_utf8(read(name)).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&read(&json!("expected.json"))).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let signer = case
            .get("key")
            .map_or(Signer::Issued { roots: None }, |key| Signer::Key(text(key)));
        let trust = with!(unlogged(signer), ignores_tlog: false, ignores_sct: false,
            trusted_root: Some(text(&case["trustedRoot"])));
        let digest = format!("sha256:{}", sha256(&read(&case["artifact"])).to_hex());
        let check = |trust: &CosignTrust| {
            cosign(trust)
                .unwrap()
                .bundle(&read(&case["bundle"]), &digest, None)
                .unwrap()
        };
        let outcome = check(&trust).map(|signed| signed.identity);
        println!("{}: {:?}", case["name"], outcome.as_ref().err());
        assert_eq!(
            outcome.is_ok(),
            case["verifies"] == true,
            "{}",
            case["name"]
        );
        if let (Ok(identity), Some(subject)) = (outcome, case.get("identity")) {
            assert_eq!(
                json!([identity.subjects, identity.issuer]),
                json!([[subject], case["issuer"]])
            );
            if case["trustedRoot"] == "public-good.json" {
                let embedded = with!(trust, trusted_root: None);
                check(&embedded).unwrap();
                refused(
                    check(&with!(embedded, signer: under(&Holder::root("own")).signer)),
                    "does not chain",
                );
            }
        }
    }
}

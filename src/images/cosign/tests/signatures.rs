use aws_lc_rs::digest::{self, Digest};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use rcgen::PublicKeyData as _;

use super::*;

#[test]
fn a_key_of_each_kind_verifies_only_its_own_signature_of_this_image() {
    for (algorithm, hash) in [
        (&rcgen::PKCS_ECDSA_P256_SHA256, HashAlgorithm::Sha256),
        (&rcgen::PKCS_ECDSA_P384_SHA384, HashAlgorithm::Sha256),
        (&rcgen::PKCS_ECDSA_P521_SHA512, HashAlgorithm::Sha512),
        (&rcgen::PKCS_RSA_SHA384, HashAlgorithm::Sha384),
        (&rcgen::PKCS_ED25519, HashAlgorithm::Sha256),
    ] {
        let key = KeyPair::generate_for(algorithm).unwrap();
        let (layer, trust) = (Layer::signed(&key), with!(keyed(&key), hash: hash));
        assert_eq!(
            json!(layer.check(&trust).unwrap().annotations),
            json!({"env": "prod", "n": "[1]"})
        );
        refused(Layer::signed(&new_key()).check(&trust), "another key");
        refused(
            cosign(&trust)
                .unwrap()
                .signature(&layer.bytes, &layer.annotations, OTHER_DIGEST),
            "another image",
        );
        if algorithm == &rcgen::PKCS_RSA_SHA384 {
            refused(layer.check(&keyed(&key)), "another key");
            refused(
                layer.check(&with!(trust, hash: HashAlgorithm::Sha224)),
                "sha224 is not supported",
            );
            let pkcs1 = format!(
                "-----BEGIN RSA PUBLIC KEY-----{}-----END RSA PUBLIC KEY-----",
                b64(key.der_bytes())
            );
            layer
                .check(&with!(trust, signer: Signer::Key(pkcs1)))
                .unwrap();
        }
    }
    let key = new_key();
    let short = Layer::signed_by(|bytes| {
        let padded = [&[0; 4], digest::digest(&digest::SHA224, bytes).as_ref()].concat();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, key.serialized_der())
            .unwrap();
        key.sign_digest(&Digest::import_less_safe(&padded, &digest::SHA256).unwrap())
            .unwrap()
            .as_ref()
            .to_vec()
    });
    short
        .check(&with!(keyed(&key), hash: HashAlgorithm::Sha224))
        .unwrap();
    refused(short.check(&keyed(&key)), "another key");
}

#[test]
fn pem_is_read_as_pasted_and_a_bad_field_is_named() {
    let key = new_key();
    let (layer, pem, trust) = (Layer::signed(&key), key.public_key_pem(), keyed(&key));
    for text in [
        pem.replace('\n', "\r\n    "),
        pem.trim().replace('\n', " "),
        format!("ours:\n{pem}# end"),
    ] {
        layer.check(&unlogged(Signer::Key(text))).unwrap();
    }
    let bad = || Some(key.serialize_pem());
    for (trust, cause) in [
        (
            unlogged(Signer::Key(key.serialize_pem())),
            "the public key cannot",
        ),
        (unlogged(Signer::Key(pem.repeat(2))), "several keys"),
        (unlogged(Signer::Issued { roots: bad() }), "roots"),
        (with!(trust, rekor_keys: bad()), "Rekor's"),
        (with!(trust, ctlog_keys: bad()), "CT log's"),
        (with!(trust, tsa_chain: bad()), "tsaCertChain"),
        (
            with!(trust, trusted_root: Some("{}".into())),
            "missing field `mediaType`",
        ),
    ] {
        refused(cosign(&trust), cause);
    }
}

#[test]
fn a_key_needs_a_log_entry_for_this_very_signature() {
    let (sigstore, key) = (Sigstore::new(), new_key());
    let trust = with!(keyless(&sigstore), signer: keyed(&key).signer);
    let (layer, pem) = (Layer::signed(&key), key.public_key_pem());
    let logged = |body: Value, time| layer.and("bundle", sigstore.promise(&body, ago(time)));
    logged(layer.body(&pem), 0).check(&trust).unwrap();
    refused(layer.check(&trust), "rekor.ignoreTlog");
    refused(
        logged(layer.body(&pem), -HOUR).check(&trust),
        "in the future",
    );
    refused(
        logged(layer.body(&pem), 0).check(&with!(trust, rekor_keys: None)),
        "trusted log",
    );
    let other_payload = Layer {
        bytes: vec![],
        ..layer.clone()
    };
    for body in [
        Layer::signed(&key).body(&pem),
        layer.body(&new_key().public_key_pem()),
        other_payload.body(&pem),
    ] {
        refused(logged(body, 0).check(&trust), "of another signature");
    }
}

#[test]
fn an_expired_certificate_counts_at_the_time_that_the_log_promised() {
    let (sigstore, stranger) = (Sigstore::new(), Sigstore::new());
    let (signer, trust) = (sigstore.certify(new_key()), keyless(&sigstore));
    let bare =
        Layer::certified(&signer).and("chain", sigstore.intermediate.pem() + &sigstore.root.pem());
    let logged =
        |pem: String, time| bare.and("bundle", sigstore.promise(&bare.body(&pem), ago(time)));
    let layer = logged(signer.pem(), HOUR);
    let identity = layer.check(&trust).unwrap().identity;
    assert_eq!(identity.subjects, ["ci@example.com"]);
    assert_eq!(identity.issuer, "https://issuer.example");
    assert_eq!(identity.extensions["1.3.6.1.4.1.57264.1.5"], "shop/app");

    let same_key = sigstore.certify(KeyPair::from_pem(&signer.key.serialize_pem()).unwrap());
    refused(
        logged(same_key.pem(), HOUR).check(&trust),
        "of another signature",
    );
    refused(
        logged(signer.pem(), 0).check(&trust),
        "not valid when it was signed",
    );
    refused(
        layer
            .and("chain", sigstore.root.pem().repeat(11))
            .check(&trust),
        "more than 10",
    );
    refused(
        layer
            .and("certificate", sigstore.certify(new_key()).pem())
            .check(&trust),
        "its certificate's key",
    );
    refused(Layer::signed(&signer.key).check(&trust), "no certificate");
    refused(
        layer.check(&with!(trust, ignores_tlog: true)),
        "not valid now",
    );

    // Each field replaces its part of a root that would accept the signature.
    let root = sigstore.trusted_root(&Value::Null);
    let whole = with!(trust, signer: Signer::Issued { roots: None }, rekor_keys: None, ctlog_keys: None,
        trusted_root: Some(root.to_string()));
    layer.check(&whole).unwrap();
    let other = keyless(&stranger);
    refused(
        layer.check(&with!(whole, signer: other.signer)),
        "does not chain",
    );
    refused(
        layer.check(&with!(whole, rekor_keys: other.rekor_keys)),
        "entry is not signed",
    );
    refused(
        layer.check(&with!(whole, ctlog_keys: other.ctlog_keys)),
        "SCT is not from",
    );
    let retired = sigstore
        .trusted_root(&json!({"start": "2020-01-01T00:00:00Z", "end": "2021-01-01T00:00:00Z"}));
    for (part, cause) in [
        ("certificateAuthorities", "does not chain"),
        ("tlogs", "entry is not signed"),
        ("ctlogs", "SCT is not from"),
    ] {
        let mut root = root.clone();
        root[part] = retired[part].clone();
        refused(
            layer.check(&with!(whole, trusted_root: Some(root.to_string()))),
            cause,
        );
    }
    let operators = SigstoreRoot::from_json(&root.to_string()).unwrap();
    assert_ne!(
        operators.fingerprint(),
        SigstoreRoot::default().fingerprint()
    );
    let cosign = Cosign::new(&with!(whole, trusted_root: None), &operators).unwrap();
    cosign
        .signature(&layer.bytes, &layer.annotations, DIGEST)
        .unwrap();
}

#[test]
fn a_private_authority_is_checked_now() {
    let root = Holder::root("root");
    let (signer, trust) = (root.issue(params("signer")), under(&root));
    assert!(
        Layer::certified(&signer)
            .check(&trust)
            .unwrap()
            .identity
            .subjects
            .is_empty()
    );
    refused(
        Layer::certified(&signer).check(&with!(trust, ignores_sct: false)),
        "ctlog.ignoreSCT",
    );
    let mut server = params("server");
    server.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    refused(
        Layer::certified(&root.issue(server)).check(&trust),
        "not for signing code",
    );
    refused(
        Layer::certified(&root.issue(living(params("old"), HOUR, 60))).check(&trust),
        "not valid now",
    );
    let old_root = Holder::new(living(authority("old"), HOUR, 60), new_key(), None);
    refused(
        Layer::certified(&old_root.issue(params("new"))).check(&under(&old_root)),
        "not valid now",
    );
    // A signer is no authority, even when it is trusted itself.
    let minted = Layer::certified(&signer.issue(params("minted"))).and("chain", signer.pem());
    refused(minted.check(&trust), "does not chain");
    refused(minted.check(&under(&signer)), "does not chain");

    let pinned = |chain: Option<&Holder>| {
        unlogged(Signer::Certificate {
            cert: signer.pem(),
            chain: chain.map(Holder::pem),
        })
    };
    for chain in [None, Some(&root), Some(&signer)] {
        Layer::signed(&signer.key).check(&pinned(chain)).unwrap();
        refused(
            Layer::certified(&root.issue(params("sibling"))).check(&pinned(chain)),
            "another key",
        );
    }
    refused(
        Layer::signed(&signer.key).check(&pinned(Some(&Holder::root("root")))),
        "does not chain",
    );
}

#[test]
fn a_timestamp_proves_the_time_and_a_chain_requires_one() {
    let (root, clock) = (Holder::root("root"), Holder::root("clock"));
    let (layer, tsa) = (
        Layer::certified(&root.issue(living(params("old"), HOUR, 60))),
        clock.timestamper(),
    );
    let trust = with!(under(&root), tsa_chain: Some(clock.pem()));
    let by = |tsa: &Holder, time| layer.stamped(&tsa.stamp(&layer.signature, ago(time)));
    by(&tsa, 600).check(&trust).unwrap();
    refused(layer.check(&trust), "no timestamp");
    refused(by(&tsa, 0).check(&trust), "not valid when it was signed");
    refused(by(&tsa, 600).check(&under(&root)), "not valid now");
    refused(
        layer.stamped(&tsa.stamp(b"other", ago(600))).check(&trust),
        "of another signature",
    );
    for stranger in [root.timestamper(), clock.issue(params("no clock"))] {
        refused(
            by(&stranger, 600).check(&trust),
            "not from a trusted authority",
        );
    }
    let named = with!(trust, tsa_chain: Some(tsa.pem() + &clock.pem()));
    by(&tsa, 600).check(&named).unwrap();
    refused(
        by(&clock.timestamper(), 600).check(&named),
        "not from a trusted authority",
    );
}

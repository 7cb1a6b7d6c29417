use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use futures::future::join_all;
use rcgen::{KeyPair, SigningKey};

use super::*;
use crate::images::cosign::fixtures::new_key;
use crate::k8s::image::signatures::{CosignFormat, HashAlgorithm, Signer};

const SCAN: &str = "https://example.com/scan";

/// An image in a stub, and the key that signs it.
struct Case {
    stub: Arc<Stub>,
    verifier: Verifier,
    key: KeyPair,
    digest: String,
}

impl Case {
    async fn new() -> Self {
        let stub = Stub::start().await;
        Self {
            verifier: verifier(&[&stub]),
            stub,
            key: new_key(),
            digest: digest("image"),
        }
    }

    fn sign(&self, text: &str) -> String {
        BASE64_STANDARD.encode(self.key.sign(text.as_bytes()).unwrap())
    }

    fn signature(&self) -> Value {
        let payload = json!({"critical": {
            "type": "cosign container image signature", "identity": {"docker-reference": "app"},
            "image": {"docker-manifest-digest": self.digest}}});
        let mut layer = self.stub.store("blobs", &payload);
        let signature = self.sign(&payload.to_string());
        layer["annotations"] = json!({"dev.cosignproject.cosign/signature": signature});
        layer
    }

    fn attestation(&self) -> Value {
        let kind = "application/vnd.in-toto+json";
        let statement = json!({
            "_type": "https://in-toto.io/Statement/v0.1", "predicateType": SCAN, "predicate": {},
            "subject": [{"name": "app", "digest": {"sha256": self.digest.strip_prefix("sha256:")}}]});
        let text = statement.to_string();
        let signature = self.sign(&format!(
            "DSSEv1 {} {kind} {} {text}",
            kind.len(),
            text.len()
        ));
        let envelope = json!({"payloadType": kind, "payload": BASE64_STANDARD.encode(text),
            "signatures": [{"sig": signature}]});
        self.stub.store("blobs", envelope)
    }

    fn tag(&self, suffix: &str, fields: Value) {
        let tag = self.digest.replace(':', "-");
        (self.stub).put(&format!("manifests/{tag}{suffix}"), manifest(fields));
    }

    fn question(&self, format: CosignFormat, key: &KeyPair) -> Verification {
        let trust = CosignTrust {
            signer: Signer::Key(key.public_key_pem()),
            hash: HashAlgorithm::Sha256,
            ignores_tlog: true,
            ignores_sct: true,
            rekor_keys: None,
            ctlog_keys: None,
            tsa_chain: None,
            trusted_root: None,
        };
        Verification {
            image: self.stub.image(&format!("@{}", self.digest)),
            repository: None,
            tag_prefix: String::new(),
            attestation: None,
            trust: SignatureTrust::Cosign(format, trust),
        }
    }

    async fn ask(&self, question: &Verification) -> Result<Arc<Findings>, RegistryError> {
        (self
            .verifier
            .verify(question, &Logins::default(), Some(Instant::now())))
        .await
    }
}

#[tokio::test]
async fn callers_share_one_download_and_only_answers_are_kept() {
    let case = Case::new().await;
    let (stub, none) = (&case.stub, Logins::default());
    case.tag(".sig", json!({"layers": [case.signature()]}));
    let question = case.question(CosignFormat::Tags, &case.key);
    let many = || join_all((0..100).map(|_| case.verifier.verify(&question, &none, None)));

    stub.handle(|it| it.uri().path().contains("blobs").then(|| status(503)));
    for outcome in many().await {
        assert_error(outcome, ("Unavailable", "503"));
    }
    assert_eq!(stub.take().len(), 2);

    stub.handle(|_| None);
    let gave_up = case.verifier.verify(&question, &none, None).now_or_never();
    assert!(gave_up.is_none());
    let all = Vec::from_iter(many().await.into_iter().map(Result::unwrap));
    assert!(all.iter().all(|it| Arc::ptr_eq(it, &all[0])));
    assert_eq!(passes(&all[0]), [true]);
    let stranger = case.question(CosignFormat::Tags, &new_key());
    let findings = case.verifier.verify(&stranger, &none, None).await.unwrap();
    assert_eq!(
        (passes(&findings), findings.read_at),
        (vec![false], all[0].read_at)
    );
    let unrelated = Logins(vec![
        br#"{"r.example": {"auth": "YTpi"}}"#.as_slice().into(),
    ]);
    case.verifier
        .verify(&question, &unrelated, None)
        .await
        .unwrap();
    assert_eq!(stub.take().len(), 2);

    let logins = stub.login(&json!({"auth": "YTpi"}));
    case.verifier
        .verify(&question, &logins, None)
        .await
        .unwrap();
    assert_eq!(stub.take().len(), 2);
    case.tag(".sig", json!({"layers": []}));
    assert!(case.ask(&question).await.unwrap().signatures.is_empty());
    assert!(many().await[0].as_ref().unwrap().signatures.is_empty());
}

#[tokio::test]
async fn a_request_that_is_under_way_does_not_answer_a_later_caller() {
    let case = Case::new().await;
    let (stub, image, none) = (&case.stub, case.stub.image(":v1"), Logins::default());
    stub.put("manifests/v1", manifest(json!({})));
    let paused = stub.pause.write().await;
    let mut callers = Vec::new();
    for count in 1..=100 {
        callers.push(case.verifier.resolve(&image, &none));
        assert!(callers.last_mut().unwrap().now_or_never().is_none());
        while locked(&stub.seen).len() < count.min(4) {
            tokio::task::yield_now().await;
        }
    }
    drop(paused);
    assert!(join_all(callers).await.iter().all(Result::is_ok));
    assert_eq!(stub.take().len(), 5);
}

#[tokio::test]
async fn an_unreadable_layer_spoils_attestations_but_not_signatures() {
    let case = Case::new().await;
    let signed = case.question(CosignFormat::Tags, &case.key);
    let attestation = Some(SCAN.to_owned());
    let attested = Verification {
        attestation,
        ..signed.clone()
    };
    let (huge, forged) = (digest("huge"), digest("forged"));
    case.stub.put(&format!("blobs/{forged}"), SECRET);
    let path = format!("/v2/app/blobs/{huge}");
    (case.stub).handle(move |it| (it.uri().path() == path).then(endless));
    for (digest, cause) in [
        (huge.as_str(), "is over"),
        (&forged, "does not match"),
        (&digest("absent"), "has no"),
        ("hush", "invalid digest"),
    ] {
        case.tag(
            ".sig",
            json!({"layers": [{"digest": digest}, case.signature()]}),
        );
        let findings = case.ask(&signed).await.unwrap();
        assert_eq!(passes(&findings), [false, true]);
        let text = format!("{findings:?}");
        assert!(text.contains(cause) && !text.contains(SECRET), "{text}");
        case.tag(
            ".att",
            json!({"layers": [{"digest": digest}, case.attestation()]}),
        );
        assert_error(case.ask(&attested).await, ("Failed", cause));
    }
    let sbom = json!({"digest": huge, "size": 1 << 30, "annotations": {"predicateType": "sbom"}});
    case.tag(".att", json!({"layers": [sbom, case.attestation()]}));
    assert_eq!(passes(&case.ask(&attested).await.unwrap()), [true]);

    let mut layers = Vec::from_iter((0..1000).map(|n| json!({"digest": digest(&n.to_string())})));
    layers.push(case.signature());
    case.tag(".sig", json!({"layers": layers}));
    case.stub.take();
    assert!(passes(&case.ask(&signed).await.unwrap()).contains(&true));
    assert_eq!(case.stub.take().len(), 129);
    case.tag(".att", json!({"layers": vec![case.attestation(); 129]}));
    assert_error(
        case.ask(&attested).await,
        ("Failed", "more attestations than"),
    );
}

#[tokio::test]
async fn referrers_are_paged_within_bounds_and_the_other_format_is_named() {
    let case = Case::new().await;
    let ask = async |format| case.ask(&case.question(format, &case.key)).await;
    let referrer = |kind: &str, layer: Value| {
        let fields = json!({"config": {"mediaType": kind}, "layers": [layer]});
        case.stub.store("manifests", manifest(fields))
    };
    let link = |next: &str, listed: &Value| {
        let (next, listed) = (
            format!("<{next}>; rel=\"next\""),
            json!({"manifests": [listed]}),
        );
        case.stub.handle(move |it| match it.uri().query() {
            Some("last") => Some(json_reply(&listed)),
            _ => (it.uri().path().contains("/referrers/"))
                .then(|| with_header(json_reply(&json!({"manifests": null})), "link", &next)),
        });
    };
    let old = referrer(
        "application/vnd.dev.cosign.artifact.sig.v1+json",
        case.signature(),
    );
    link("?last", &old);
    assert_eq!(
        passes(&ask(CosignFormat::TagsOrReferrers).await.unwrap()),
        [true]
    );
    let hint = async |format| ask(format).await.unwrap().hint.clone().unwrap();
    assert!(hint(CosignFormat::Tags).await.contains("cosignOCI11"));
    let other = Stub::start().await;
    link(&format!("http://{}/hush?last", other.host), &old);
    assert_error(
        ask(CosignFormat::Bundles).await,
        ("Failed", "on another host"),
    );
    link("?again", &old);
    let mut attested = case.question(CosignFormat::Bundles, &case.key);
    attested.attestation = Some(SCAN.to_owned());
    assert_error(case.ask(&attested).await, ("Failed", "more referrers than"));

    // With no referrers API, a tag holds the list.
    case.stub.handle(|_| None);
    let bundle = referrer(
        "application/vnd.dev.sigstore.bundle.v0.3+json",
        case.signature(),
    );
    case.tag("", json!({"manifests": [bundle]}));
    assert!(
        hint(CosignFormat::Tags)
            .await
            .contains("type: SigstoreBundle")
    );
    case.tag(".sig", json!({"layers": [case.signature()]}));
    assert_eq!(passes(&ask(CosignFormat::Detected).await.unwrap()), [false]);
    case.tag("", json!({"manifests": []}));
    assert_eq!(passes(&ask(CosignFormat::Detected).await.unwrap()), [true]);
    assert!(hint(CosignFormat::Bundles).await.contains("type: Cosign"));
}

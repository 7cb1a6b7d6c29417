//! Image rules, on a real registry and with images that the real cosign and notation signed.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

const SCAN: &str = "https://example.com/scan/v1";

fn policy(lab: &Lab, entries: &Value) -> Value {
    let matches = json!({"any": [{"resources": {"kinds": ["Pod"], "namespaces": ["{ns}"]}}]});
    lab.policy(&json!([{"name": "signed", "match": matches, "verifyImages": entries}]).to_string())
}

/// An entry for the repositories under `folder`, in any registry.
fn entry(folder: &str, attestor: &Value, more: Value) -> Value {
    let references = [format!("127.0.0.1:*/{folder}/*")];
    with(
        json!({"imageReferences": references, "attestors": [{"entries": [attestor]}]}),
        more,
    )
}

fn running(image: &str) -> Value {
    with(
        pod(&format!("p-{}", fastrand::u32(..))),
        json!({"spec": {"containers": [{"name": "app", "image": image}]}}),
    )
}

#[track_caller]
fn pins(client: &Client, image: &Image) {
    let stored = client.create(&running(&image.tagged())).ok();
    assert_eq!(stored["spec"]["containers"][0]["image"], image.pinned());
}

#[track_caller]
fn denies(client: &Client, image: &Image, parts: &[&str]) {
    let reply = client.create(&running(&image.tagged()));
    assert_mentions(reply.failed(403), &[&[&*image.tagged()], parts].concat());
}

#[test]
fn every_format_is_verified_by_the_proxy_the_webhook_and_a_scan() {
    let (lab, registry) = (Lab::new(), Registry::open());
    let (key, notary) = (Cosign::key("ours"), Notation::key("ours"));
    let [tags, bundle, jws, cose, scanned, stranger] = [
        "tags/a:1",
        "bundle/a:1",
        "notary/a:1",
        "notary/b:1",
        "scanned/a:1",
        "tags/b:1",
    ]
    .map(|it| registry.push(it));
    key.sign_with(&tags, Format::Tags, |command| {
        command.arg("--annotations=stage=prod");
    });
    key.sign(&bundle, Format::Bundle);
    key.attest(&scanned, Format::Tags, SCAN, &json!({"critical": 0}));
    key.attest(&stranger, Format::Bundle, SCAN, &json!({}));
    // What kubegate accepts, cosign does too.
    key.verify(&bundle, Format::Bundle);
    notary.sign(&jws, "jws");
    notary.sign(&cose, "cose");
    notary.sign(
        &registry.attach(&cose, "scan/v1", &json!({"critical": 2})),
        "jws",
    );
    let (ours, certificate) = (
        key.attestor(),
        json!({"certificates": {"cert": notary.certificate}}),
    );
    let attested = |kind: &str, attestor: &Value| {
        let clean = json!({"key": "{{ critical }}", "operator": "Equals", "value": 0, "message": "has {{ critical }} findings"});
        json!([{"type": kind, "attestors": [{"entries": [attestor]}], "conditions": [{"all": [clean]}]}])
    };
    let entries = json!([
        entry("tags", &with(ours.clone(), json!({"annotations": {"stage": "prod"}})), json!({})),
        entry("bundle", &ours, json!({"type": "SigstoreBundle"})),
        entry("notary", &certificate, json!({"type": "Notary"})),
        entry("scanned", &ours, json!({"attestors": null, "attestations": attested(SCAN, &ours)})),
        {"imageReferences": ["*/notary/b:attested*"], "type": "Notary", "attestations": attested("scan/v1", &certificate)},
    ]);
    let earlier = lab.direct.create(&running(&stranger.pinned())).ok();
    let scanning = with(
        policy(&lab, &entries),
        json!({"spec": {"background": true}}),
    );
    let proxy = lab
        .serve()
        .policy(&scanning)
        .set("--insecure-registry", &registry.host)
        .start();
    let client = proxy.client(&lab.plane.tom);
    for writer in [&client, &lab.direct] {
        [&tags, &bundle, &jws, &cose, &scanned]
            .iter()
            .for_each(|image| pins(writer, image));
        denies(
            writer,
            &stranger,
            &["signed", "no signatures found", "type: SigstoreBundle"],
        );
    }
    for (folder, signed) in [
        ("tags", &tags),
        ("bundle", &bundle),
        ("notary", &jws),
        ("scanned", &scanned),
    ] {
        let copy = registry.push(&format!("{folder}/a:copy"));
        registry.copy_signatures(signed, &copy);
        denies(&client, &copy, &["signed"]);
    }
    let findings = running(&cose.pinned().replace(":1@", ":attested@"));
    assert_mentions(client.create(&findings).failed(403), &["has 2 findings"]);

    // A digest that has passed costs the registry nothing, and a tag one request, however it is written.
    let owner = |image: &str| {
        let spec = &running(image)["spec"];
        with(
            deployment("web"),
            json!({"spec": {"template": {"spec": spec}}}),
        )
    };
    let of_tags = || {
        registry
            .requests()
            .iter()
            .filter(|it| it.starts_with("/v2/bundle/a/manifests/1"))
            .count()
    };
    let before = of_tags();
    let stored = client.apply(&owner(&bundle.tagged())).ok();
    assert_eq!(
        stored["spec"]["template"]["spec"]["containers"][0]["image"],
        bundle.pinned()
    );
    eventually("the registry has logged it", || of_tags() > before);
    assert_eq!(of_tags(), before + 1);

    // A tag that moves is judged anew, and a signature counts as soon as it is pushed.
    let moved = registry.push("bundle/a:1");
    denies(&client, &moved, &["no signatures found"]);
    client
        .apply(&owner(&moved.tagged()))
        .denied_by("autogen-signed");
    key.sign(&moved, Format::Bundle);
    pins(&client, &moved);

    let reports = "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{ns}/policyreports";
    let report = format!("{reports}/{}", earlier["metadata"]["uid"].as_str().unwrap());
    eventually("a scan reports the Pod that came before the policy", || {
        lab.direct.exists(&report)
    });
    let results = lab.direct.get(&report).ok()["results"].clone();
    assert_eq!(
        (results.as_array().unwrap().len(), &results[0]["result"]),
        (1, &json!("fail"))
    );
}

#[test]
fn credentials_authorities_and_outages() {
    let lab = Lab::new().with_client_certificates();
    let (open, authority) = (Registry::open(), Authority::new());
    let (private, secure, key) = (
        open.with_login(),
        open.with_tls(&authority),
        Cosign::key("ours"),
    );
    let (mut flaky, home) = (open.with_tls(&authority), lab.home());
    let [image, by_policy] = ["apps/a:1", "own/a:1"].map(|it| open.push(it));
    [&image, &by_policy]
        .iter()
        .for_each(|it| key.sign(it, Format::Tags));
    let store = |namespace: &str, name: &str, data: Value| {
        let secret = with(named("v1", "Secret", name), json!({"stringData": data}));
        lab.direct
            .post(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret)
            .ok();
    };
    for namespace in [&*home, &lab.namespace] {
        store(
            namespace,
            "pull",
            json!({".dockerconfigjson": private.docker_config()}),
        );
    }
    store(&home, "key", json!({"cosign.pub": key.public_key}));
    let stored_key = json!({"keys": {"secret": {"namespace": home, "name": "key"}, "rekor": {"ignoreTlog": true}}});
    let entries = json!([
        entry(
            "apps",
            &stored_key,
            json!({"required": false, "verifyDigest": false})
        ),
        entry(
            "own",
            &stored_key,
            json!({"imageRegistryCredentials": {"secrets": ["pull"]}})
        ),
    ]);
    let lenient = with(
        policy(&lab, &entries),
        json!({"spec": {"failurePolicy": "Ignore"}}),
    );
    let proxy = (lab.serve().policy(&lenient).set("--namespace", &home))
        .set("--insecure-registry", &private.host)
        .set(
            "--registry-ca",
            &lab.files.write("registry.crt", authority.pem()),
        )
        .start();
    let client = proxy.client(&lab.plane.tom);
    pins(&client, &image.at(&secure));
    pins(&client, &by_policy.at(&private));

    // RBAC speaks first, and plain HTTP is only for the hosts that the flag names.
    let outsider = proxy.client(&lab.service_account("outsider"));
    assert_mentions(
        outsider
            .create(&running(&image.at(&flaky).tagged()))
            .failed(403),
        &["cannot create"],
    );
    client.create(&running(&by_policy.tagged())).failed(403);
    assert_eq!([flaky.requests(), open.requests()].concat(), [""; 0]);

    // A Pod's own pull secret counts once kubegate is given the role for it.
    let pulling = || {
        with(
            running(&image.at(&private).tagged()),
            json!({"spec": {"imagePullSecrets": [{"name": "pull"}]}}),
        )
    };
    assert_mentions(
        client.create(&pulling()).failed(403),
        &["cannot read Secret", "pull-secrets"],
    );
    let roles = lab
        .direct
        .get("/apis/rbac.authorization.k8s.io/v1/clusterroles")
        .ok();
    let names = roles["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|it| it["metadata"]["name"].as_str());
    let role = names
        .into_iter()
        .find(|it| it.ends_with(":pull-secrets"))
        .unwrap();
    let subject = json!({"kind": "User", "name": proxy.account()});
    lab.direct
        .create(&binding("RoleBinding", "pull", role, subject))
        .ok();
    eventually("the pull secret is used", || {
        client.create(&pulling()).succeeded()
    });
    client
        .create(&running(&image.at(&private).pinned()))
        .denied_by("signed");
    assert!(!proxy.log().contains(Registry::PASSWORD));

    // More writes than one user may have judged at once wait for a registry, and another still passes.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let stuck = &format!("{}/apps/a:1", silent.local_addr().unwrap());
    std::thread::scope(|threads| {
        let carol = || proxy.client(&lab.plane.carol);
        let write = move || carol().post(&format!("{PODS}?dryRun=All"), &running(stuck));
        let writes = Vec::from_iter((0..70).map(|_| threads.spawn(write)));
        let first = silent.accept().unwrap();
        // Longer than a request waits for a turn.
        std::thread::sleep(std::time::Duration::from_secs(6));
        pins(&carol(), &image.at(&secure));
        drop((first, silent));
        for write in writes {
            assert_mentions(&write.join().unwrap().warnings(), &[stuck]);
        }
    });

    flaky.stop();
    let reply = client.create(&running(&image.at(&flaky).tagged()));
    assert_mentions(&reply.warnings(), &["signed", &flaky.host]);
    reply.ok();
    flaky.start();
    pins(&client, &image.at(&flaky));
}

#[test]
fn the_commands_verify_and_explain() {
    let (lab, registry, key) = (Lab::new(), Registry::open(), Cosign::key("ours"));
    let login = registry.with_login();
    let root = registry.push_with("apps/a:arm", &json!({"User": "root"}));
    let user = registry.push_with("apps/a:amd", &json!({"User": "1000"}));
    let index = registry
        .push_index("all", &[(&root, "arm64"), (&user, "amd64")])
        .at(&login);
    Cosign::key("theirs").sign(&index.at(&registry), Format::Bundle);
    key.sign(&index.at(&registry), Format::Bundle);
    let cosign = json!({"key": {"data": key.public_key}, "ctlog": {"insecureIgnoreTlog": true}});
    let cel = with(
        named("policies.kyverno.io/v1", "ImageValidatingPolicy", "cel"),
        json!({"spec": {
            "matchConstraints": {"resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]},
            "attestors": [{"name": "ours", "cosign": cosign}],
            "validations": [
                {"expression": "images.containers.all(i, verifyImageSignatures(i, [attestors.ours]) > 0)"},
                {"expression": "images.containers.all(i, image.GetMetadata(i).config.config.User == '1000')"},
            ],
        }}),
    );

    let manifest = config_map("c", "blue").to_string();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(manifest.as_bytes()).unwrap();
    let annotations = json!({
        "cosign.sigstore.dev/message": BASE64_STANDARD.encode(packed.finish().unwrap()),
        "cosign.sigstore.dev/signature": key.sign_blob(&manifest),
    });
    let signed = |color| {
        with(
            config_map("c", color),
            json!({"metadata": {"annotations": annotations}}),
        )
    };
    let classic = lab.policy(&json!([
        {"name": "manifest", "match": {"resources": {"kinds": ["ConfigMap"]}},
         "validate": {"manifests": {"attestors": [{"entries": [key.attestor()]}]}}},
        {"name": "user", "match": {"resources": {"kinds": ["Pod"]}},
         "context": [{"name": "data", "imageRegistry": {"reference": "{{ request.object.spec.containers[0].image }}"}}],
         "validate": {"deny": {"conditions": [{"key": "{{ data.configData.config.User }}", "operator": "Equals", "value": "root"}]}}},
    ]).to_string());

    let laptop = Laptop::with(&lab.server.kubeconfig(&lab.plane.tom));
    let good = with(
        running(&index.tagged()),
        json!({"metadata": {"name": "good"}}),
    );
    for (name, content) in [
        ("policies.json", json!([cel, classic])),
        ("good.json", good),
        ("bad.json", running(&root.at(&login).tagged())),
        ("signed.json", signed("blue")),
        ("changed.json", signed("pink")),
        (
            "kyverno-test.yaml",
            json!({"policies": ["policies.json"], "resources": ["good.json"],
            "results": [{"policy": "cel", "resources": ["good"], "result": "pass"}]}),
        ),
    ] {
        laptop.home.write(name, content.to_string());
    }
    let flag = format!("--insecure-registry {}", login.host);
    let apply = |rest: &str| laptop.run(&format!("kubegate apply policies.json {flag} -r {rest}"));
    apply("good.json").ends(1, &["wants a login"]);
    // As PowerShell saves it.
    let config = format!("\u{feff}{}", login.docker_config());
    let config = Vec::from_iter(config.encode_utf16().flat_map(u16::to_le_bytes));
    laptop.home.write(".docker/config.json", config);
    apply("good.json -o yaml").ends(0, &[&index.pinned()]);
    apply("good.json --explain").ends(
        0,
        &[
            &index.digest,
            "counts for ours",
            "does not count for ours: it was made with another key",
        ],
    );
    apply("bad.json").ends(1, &["no signatures found", "2 fail"]);
    laptop
        .run(&format!("kubegate test kyverno-test.yaml {flag}"))
        .ends(0, &[]);
    let exec = |file: &str| {
        laptop.run(&format!("kubegate exec --policies policies.json {flag} -- kubectl -n {} create -o yaml -f {file}", lab.namespace))
    };
    exec("good.json").ends(0, &[&index.pinned()]);
    exec("changed.json").ends(1, &["differs from the signed one at data.color"]);
    exec("signed.json").ends(0, &[]);
}

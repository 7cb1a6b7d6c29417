//! The API server admits only the digests that have passed each enforcing image rule.

use std::process::Command;

use serde_json::{Value, json};

use super::paths::await_webhook;
use super::{POLICIES, condition, denies, own_plane};
use crate::support::*;

const UNLISTED: &str = "is not among the digests that kubegate has verified";

/// The key is in the ConfigMap `keys`.
const SIGNED: &str = "
- name: signed
  match: {resources: {kinds: [Pod], namespaces: ['{ns}']}}
  context: [{name: keys, configMap: {name: keys, namespace: '{ns}'}}]
  verifyImages:
  - imageReferences: ['127.0.0.1:*/apps/*:*']
    skipImageReferences: ['*/apps/spared@*']
    attestors: [{entries: [{keys: {publicKeys: '{{ keys.data.key }}', rekor: {ignoreTlog: true}}}]}]
- name: no-latest
  match: {resources: {kinds: [Pod], namespaces: ['{ns}']}}
  validate: {pattern: {spec: {containers: [{image: '!*:latest*'}]}}}
";

fn keys(key: &Cosign) -> Value {
    let data = json!({"data": {"key": key.public_key}});
    with(named("v1", "ConfigMap", "keys"), data)
}

fn spec(image: &str) -> Value {
    json!({"spec": {"containers": [{"name": "app", "image": image}]}})
}

fn pod_of(image: &str) -> Value {
    with(pod("direct"), spec(image))
}

fn deployment_of(name: &str, image: &str) -> Value {
    with(deployment(name), json!({"spec": {"template": spec(image)}}))
}

fn pushed<const N: usize>(registry: &Registry, tags: [&str; N], signer: &Cosign) -> [Image; N] {
    let images = tags.map(|tag| registry.push(&format!("apps/web:{tag}")));
    std::thread::scope(|scope| {
        for image in &images {
            scope.spawn(|| signer.sign(image, Format::Tags));
        }
    });
    images
}

#[track_caller]
fn await_pod(lab: &Lab, image: &str) {
    eventually(&format!("a Pod of {image} is created"), || {
        let pods = lab.direct.get(PODS).ok();
        let mut all = pods["items"].as_array().unwrap().iter();
        all.any(|it| it["spec"]["containers"][0]["image"] == image)
    });
}

fn delete_pods(lab: &Lab) {
    lab.direct.delete(PODS).ok();
}

fn verify(lab: &Lab, kubeconfig: &Value, image: &str) -> Output {
    let kubeconfig = (lab.files).write("ci.kubeconfig", kubeconfig.to_string());
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubegate"));
    command.env_clear().args(["verify", image]);
    Output::of(command.args(["--kubeconfig", &kubeconfig, "-n", &lab.namespace]))
}

#[test]
fn behind_a_firewall_only_verified_digests_run_and_a_rollback_survives_a_restart() {
    let mut plane = own_plane();
    plane.start_controllers(&["deployment", "replicaset"]);
    let (lab, registry) = (Lab::on(&plane).firewalled(), Registry::open());
    let (key, next_key) = (Cosign::key("release"), Cosign::key("other"));
    let [old, first, second, ahead] = pushed(&registry, ["old", "1", "2", "ahead"], key);
    let unsigned = registry.push("apps/web:unsigned");
    lab.direct.create(&keys(key)).ok();
    let no_replicas = json!({"spec": {"replicas": 0}});
    let running = with(deployment_of("old", &old.pinned()), no_replicas);
    lab.direct.create(&running).ok();
    let owner =
        json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "1", "controller": true});
    let legacy = json!({"metadata": {"name": "legacy", "ownerReferences": [owner]}});
    let legacy = with(pod_of(&unsigned.pinned()), legacy);
    lab.direct.create(&legacy).ok();

    let policy = lab.policy(SIGNED);
    lab.direct.create(&policy).ok();
    let serve = || lab.serve().set("--insecure-registry", &registry.host);
    let (mut leader, mut follower) = (serve().start(), serve().start_unready());
    eventually("an unsigned digest is denied", || {
        assert!(
            !denies(&lab.direct, &pod_of(&old.pinned())),
            "it was running"
        );
        denies(&lab.direct, &pod_of(&unsigned.pinned()))
    });
    let command = format!("kubegate verify --namespace {} ", lab.namespace);
    for (image, cause) in [
        (unsigned.pinned(), UNLISTED),
        (old.tagged(), "has no digest"),
    ] {
        let parts = [
            "rule signed",
            &format!("image {image} {cause}"),
            &format!("{command}{image}"),
        ];
        assert_mentions(lab.direct.create(&pod_of(&image)).failed(403), &parts);
    }
    assert_mentions(
        lab.direct.create(&pod_of("app:latest")).failed(403),
        &["no-latest"],
    );
    let spared = unsigned.by_digest().replace("/web", "/spared");
    for image in ["app:1", &spared, &old.by_digest()] {
        assert!(!denies(&lab.direct, &pod_of(image)), "{image}");
    }
    let label = json!({"metadata": {"labels": {"a": "b"}}});
    lab.direct.merge(&path(&legacy), &label).ok();
    let mut changed = lab.direct.get(&path(&legacy)).ok();
    changed["spec"]["containers"][0]["image"] = unsigned.by_digest().into();
    lab.direct.put(&changed).failed(403);
    let status = condition(&lab, &policy, "Enforced");
    assert_mentions(&status, &["denies an image without a digest"]);

    // None of these lists a digest: a dry run, a caller without the right, and a forged request.
    eventually("the follower is ready", || {
        follower.admin("/readyz") == Some(200)
    });
    let (client, nobody) = (follower.client(&plane.tom), lab.service_account("nobody"));
    let later = deployment_of("later", &ahead.tagged());
    (client.post(&format!("{}?dryRun=All", collection(&later)), &later)).ok();
    follower.client(&nobody).create(&later).failed(403);
    verify(&lab, &follower.kubeconfig(&nobody), &ahead.tagged()).fails_with("forbidden");
    let list = format!("ClusterPolicy {} rule signed", lab.namespace);
    let by = json!({"namespace": lab.namespace, "pullSecrets": []});
    let forged = json!({"list": list, "image": unsigned.by_digest(), "by": by, "time": 0});
    let requests = named("v1", "ConfigMap", "kubegate-image-requests");
    let requests = with(requests, json!({"data": {"forged": forged.to_string()}}));
    let home = "/api/v1/namespaces/kubegate/configmaps";
    lab.direct.post(home, &requests).ok();
    eventually("the leader has verified it, and refused", || {
        let stored = lab.direct.get(&format!("{home}/kubegate-image-requests"));
        stored.ok()["data"].to_string().contains("no signatures")
    });

    let web = deployment_of("web", &first.tagged());
    client.create(&web).ok();
    await_pod(&lab, &first.pinned());
    client.put(&deployment_of("web", &second.tagged())).ok();
    await_pod(&lab, &second.pinned());
    client
        .create(&pod_of(&unsigned.tagged()))
        .denied_by("signed");
    assert!(
        [&ahead, &unsigned]
            .iter()
            .all(|it| denies(&lab.direct, &pod_of(&it.pinned())))
    );

    let ci = |image: &Image| verify(&lab, &leader.kubeconfig(&plane.tom), &image.tagged());
    assert_eq!(ci(&ahead).standard_output().trim(), ahead.pinned());
    let native = format!("{POLICIES}/kubegate.clusterpolicy.{}", lab.namespace);
    assert_mentions(&lab.direct.get(&native).ok().to_string(), &[&ahead.digest]);
    eventually("the server has compiled the list", || {
        !denies(&lab.direct, &pod_of(&ahead.pinned()))
    });
    ci(&unsigned).fails_with("no signatures");
    verify(&lab, &lab.server.kubeconfig(&plane.tom), &ahead.tagged())
        .fails_with("does not go through a kubegate");
    assert_eq!(leader.count("kubegate_verified_images{"), 4);

    let roll_back_to = |image: &Image| {
        (lab.server.kubectl(
            &plane.admin,
            &format!("rollout undo deployment/web -n {}", lab.namespace),
        ))
        .ok();
        let stored = lab.direct.get(&path(&web)).ok();
        assert_eq!(
            stored["spec"]["template"]["spec"]["containers"][0]["image"],
            image.pinned()
        );
        delete_pods(&lab);
        await_pod(&lab, &image.pinned());
    };
    for replica in [&mut follower, &mut leader] {
        replica.terminate();
        replica.exit_status();
    }
    roll_back_to(&first);
    let restarted = serve().start();
    let holds = |image: &Image| {
        lab.direct
            .get(&native)
            .body
            .to_string()
            .contains(&image.digest)
    };
    let mut edited = lab.direct.get(&native).ok();
    edited = yaml(&edited.to_string().replace(&ahead.digest, &unsigned.digest));
    edited["metadata"]["resourceVersion"] = Value::Null;
    eventually("the leader keeps the list", || {
        restarted.count("kubegate_verified_images{") == 4
    });
    lab.direct
        .merge(&native, &json!({"spec": edited["spec"]}))
        .ok();
    eventually("an edit is undone", || holds(&ahead) && !holds(&unsigned));
    roll_back_to(&second);

    next_key.sign(&second, Format::Tags);
    lab.direct.put(&keys(next_key)).ok();
    eventually("what only the last key signed is dropped", || {
        assert!(
            !denies(&lab.direct, &pod_of(&second.pinned())),
            "there is a gap"
        );
        [&old, &first, &ahead]
            .iter()
            .all(|it| denies(&lab.direct, &pod_of(&it.pinned())))
    });
}

#[test]
fn a_listed_digest_needs_no_webhook_even_in_a_long_list() {
    let plane = own_plane();
    let (lab, registry) = (Lab::on(&plane), Registry::open());
    let key = Cosign::key("release");
    let [signed, fresh] = pushed(&registry, ["1", "2"], key);
    let unsigned = registry.push("apps/web:unsigned");
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE", "UPDATE"]});
    let each = "(images.containers + images.initContainers).map(i, verifyImageSignatures(i, [attestors.release]))";
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "not-spared", "expression": "!has(object.metadata.labels) || !('spared' in object.metadata.labels)"}],
        "matchImageReferences": [{"glob": "*/{apps,tools}/*"}, {"expression": "ref.contains('/other/')"}],
        "attestors": [{"name": "release", "cosign": {"key": {"data": key.public_key}, "ctlog": {"insecureIgnoreTlog": true}}}],
        "validations": [{"expression": format!("{each}.all(e, e > 0)"), "message": "unsigned"}],
    }});
    let policy = with(
        named("policies.kyverno.io/v1", "ImageValidatingPolicy", "signed"),
        policy,
    );
    let dead = format!("127.0.0.1:{}", free_port());
    let port = free_port();
    let mut firewall = Relay::to(port);
    let url = format!("https://127.0.0.1:{}", firewall.port);
    let start = || {
        let serve = (lab.serve().policy(&policy))
            .set("--webhook-listen", &format!("127.0.0.1:{port}"))
            .set("--webhook-url", &url)
            .set("--insecure-registry", &registry.host);
        let proxy = serve.flag(&format!("--insecure-registry={dead}")).start();
        await_webhook(&lab, &proxy);
        proxy
    };
    let registration =
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/kubegate";
    let await_registered = |digest: &str| {
        eventually("the webhook's conditions have it", || {
            lab.direct
                .get(registration)
                .body
                .to_string()
                .contains(digest)
        });
        plane.await_admission();
    };

    let mut proxy = start();
    lab.direct.create(&pod_of(&signed.tagged())).ok();
    await_pod(&lab, &signed.pinned());
    delete_pods(&lab);
    denial_id(lab.direct.create(&pod_of(&unsigned.pinned())).failed(403));
    await_registered(&signed.digest);
    proxy.terminate();
    proxy.exit_status();
    assert!(!denies(
        &lab.direct,
        &deployment_of("web", &signed.by_digest())
    ));
    assert!(!denies(
        &lab.direct,
        &labelled(pod_of(&unsigned.tagged()), "spared", "yes")
    ));
    for image in [unsigned.pinned(), signed.tagged()] {
        lab.direct.create(&pod_of(&image)).failed(500);
    }

    // As if these had passed before their registry went down.
    let native = format!("{POLICIES}/kubegate.imagevalidatingpolicy.signed");
    let mut stored = lab.direct.get(&native).ok();
    let many = |number: usize| format!("{dead}/other/app@sha256:{number:064}");
    let variables = stored["spec"]["variables"].as_array_mut().unwrap();
    let name = variables[0]["name"].as_str().unwrap().to_owned();
    let entry = yaml(variables[0]["expression"].as_str().unwrap())[signed.by_digest()].clone();
    variables.extend((0..3).map(|part| {
        let entries = Value::from_iter((0..400).map(|it| (many(part * 400 + it), entry.clone())));
        json!({"name": format!("{name}x{part}"), "expression": entries.to_string()})
    }));
    lab.direct
        .merge(&native, &json!({"spec": stored["spec"]}))
        .ok();
    let proxy = start();
    await_registered(&many(1199));
    let calls = || proxy.count("kubegate_requests_total{path=\"webhook\"");
    let container =
        |number: usize| json!({"name": format!("c{number}"), "image": many(number * 12)});
    let wide = json!({"spec": {"containers": Value::from_iter((0..100).map(container))}});
    let wide = with(pod("wide"), wide);
    assert!(!denies(&lab.direct, &wide) && calls() == 0);
    assert!(denies(&lab.direct, &pod_of(&unsigned.pinned())) && calls() == 1);

    firewall.swallow();
    eventually("the webhook is no longer called", || {
        assert!(!denies(&lab.direct, &wide));
        !lab.direct
            .get(registration)
            .body
            .to_string()
            .contains(&signed.digest)
    });
    plane.await_admission();
    proxy
        .client(&plane.tom)
        .create(&deployment_of("web", &fresh.tagged()))
        .ok();
    assert!(!denies(&lab.direct, &pod_of(&fresh.pinned())));
    let first =
        json!({"spec": {"initContainers": [{"name": "first", "image": unsigned.pinned()}]}});
    for (pod, cause) in [
        (with(pod_of("app:1"), first), UNLISTED),
        (pod_of(&fresh.tagged()), "has no digest"),
    ] {
        assert_mentions(
            lab.direct.create(&pod).failed(403),
            &["policy signed", cause],
        );
    }
}

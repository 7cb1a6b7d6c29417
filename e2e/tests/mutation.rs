//! Mutations reach the stored object on every write path, in one write.
//!
//! The webhook is firewalled here, which leaves every mutation to the proxy.

use serde_json::{Value, json};

use crate::support::*;

/// Copies a ConfigMap's color into a label, and then insists on that label.
const LABEL_COLOR: &str = "
- name: labelled
  match: {any: [{resources: {kinds: [ConfigMap], operations: [CREATE, UPDATE]}}]}
  validate: {allowExistingViolations: false, pattern: {metadata: {labels: {color: '{{ request.object.data.color }} & !pink'}}}}
- name: label
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {color: '{{ request.object.data.color }}'}}}}
";

fn mutating(kind: &str, patch: &str) -> String {
    format!(
        "
- name: change
  match: {{any: [{{resources: {{kinds: [{kind}]}}}}]}}
  mutate: {{{patch}}}
"
    )
}

#[test]
fn every_form_of_write_is_mutated_then_validated_and_stored_once() {
    let lab = Lab::new().with_client_certificates().firewalled();
    let proxy = lab.enforce(LABEL_COLOR);
    let mut watch = lab.direct.follow(&format!("{CONFIG_MAPS}?watch=true"));
    let mut next_version =
        || serde_json::from_str::<Value>(&watch.next().unwrap()).unwrap()["object"].clone();
    for user in lab.developers() {
        let client = proxy.client(user);
        let creates = Form::CREATES.map(|form| (form, "new"));
        for (form, age) in creates
            .into_iter()
            .chain(Form::UPDATES.map(|form| (form, "old")))
        {
            let name = form.name(&format!("{}-{age}", user.name));
            if age == "old" {
                assert_eq!(
                    lab.direct.create(&config_map(&name, "blue")).ok(),
                    next_version()
                );
            }
            form.write(&client, &name, "pink").denied_by("labelled");
            let reply = form.write(&client, &name, "green").ok();
            assert_eq!(
                reply["metadata"]["labels"],
                json!({"color": "green"}),
                "{name}"
            );
            assert_eq!(reply, next_version(), "{name}");
        }
    }
}

#[test]
fn a_mutated_apply_stays_an_apply_and_a_second_changes_nothing() {
    let lab = Lab::new().firewalled();
    let proxy = lab.enforce(LABEL_COLOR);
    let client = proxy.client(&lab.plane.tom);
    let first = client
        .apply(&with(
            config_map("c", "blue"),
            json!({"data": {"size": "s"}}),
        ))
        .ok();
    let managers = first["metadata"]["managedFields"].as_array().unwrap();
    let managers: Vec<_> = managers
        .iter()
        .map(|entry| [&entry["manager"], &entry["operation"]])
        .collect();
    assert_eq!(managers, [["test", "Apply"]]);

    let second = client.apply(&config_map("c", "blue")).ok();
    assert_eq!(second["data"], json!({"color": "blue"}));
    assert_eq!(second["metadata"]["labels"], json!({"color": "blue"}));
    assert_eq!(client.apply(&config_map("c", "blue")).ok(), second);
}

#[test]
fn an_apply_is_forced_for_a_mutation_but_not_for_the_callers_own_conflict() {
    let lab = Lab::new().firewalled();
    let proxy = lab.enforce(LABEL_COLOR);
    let client = proxy.client(&lab.plane.tom);
    let theirs = labelled(config_map("c", "blue"), "color", "theirs");
    lab.direct
        .send(
            "PATCH",
            &format!("{}?fieldManager=rival", path(&theirs)),
            APPLY,
            theirs.to_string(),
        )
        .ok();
    assert_mentions(
        client.apply(&config_map("c", "green")).failed(409),
        &["rival"],
    );
    assert_eq!(
        client.apply(&config_map("c", "blue")).ok()["metadata"]["labels"]["color"],
        "blue"
    );
}

#[test]
fn an_apply_is_refused_if_it_cannot_express_the_mutation() {
    let lab = Lab::new().firewalled();
    let proxy = lab.enforce(&mutating(
        "ConfigMap",
        "patchStrategicMerge: {data: {theirs: null}}",
    ));
    let before = lab
        .direct
        .create(&with(
            named("v1", "ConfigMap", "c"),
            json!({"data": {"theirs": "1"}}),
        ))
        .ok();
    let reply = proxy.client(&lab.plane.tom).apply(&config_map("c", "blue"));
    assert_mentions(reply.failed(reply.code), &["apply"]);
    assert_eq!(lab.direct.get(&path(&before)).ok(), before);
}

#[test]
fn a_mutated_strategic_patch_stores_what_the_server_would() {
    let lab = Lab::new().firewalled();
    let proxy = lab.enforce(&mutating(
        "Deployment",
        "patchStrategicMerge: {metadata: {labels: {seen: 'yes'}}}",
    ));
    let port = |number: u16, protocol: &str| json!({"containerPort": number, "protocol": protocol});
    let ports = json!([port(53, "TCP"), port(80, "TCP"), port(53, "UDP")]);
    let side_by_side = json!([ports[0], ports[2], ports[1]]);
    let in_template = |spec: Value| json!({"spec": {"template": {"spec": spec}}});
    let containers = json!([{"name": "app", "image": "app:1"}, {"name": "dns", "image": "dns:1", "ports": ports}]);
    let changes = [
        json!({"containers": [{"name": "new", "image": "dns:1", "ports": ports}]}),
        json!({"containers": [{"name": "app", "ports": ports}]}),
        json!({"containers": [{"name": "app", "ports": side_by_side, "$setElementOrder/ports": side_by_side}]}),
        json!({"containers": [{"name": "dns", "ports": [port(90, "TCP")]}]}),
        json!({"imagePullSecrets": [{}]}),
        json!({"nodeSelector": {"$patch": "replace", "disk": "ssd"}}),
        json!({"affinity": {"$patch": "delete"}, "nodeSelector": {"disk": "ssd", "zone": null}}),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let patch = in_template(change);
        let patched = |client: &Client, name: &str| {
            let object = with(
                deployment(&format!("{name}-{number}")),
                in_template(json!({"containers": containers})),
            );
            let at = path(&lab.direct.create(&object).ok());
            client.send("PATCH", &at, STRATEGIC, patch.to_string()).ok()
        };
        let direct = patched(&lab.direct, "direct");
        let through = patched(&proxy.client(&lab.plane.tom), "through");
        let pod = "/spec/template/spec";
        assert_eq!(through.pointer(pod), direct.pointer(pod), "{patch}");
        assert_eq!(through["metadata"]["labels"]["seen"], "yes");
    }
}

#[test]
fn a_change_to_the_defaulted_object_lands_on_the_right_list_element() {
    let lab = Lab::new().firewalled();
    let patch = "patchStrategicMerge: {spec: {containers: [{(imagePullPolicy): Always, env: [{name: FRESH, value: always}]}]}}";
    let proxy = lab.enforce(&mutating("Pod", patch));
    let containers = json!({"spec": {"containers": [{"name": "a", "image": "a:1"}, {"name": "b", "image": "b:latest"}]}});
    let client = proxy.client(&lab.plane.tom);
    let created = client
        .create(&with(pod("created"), containers.clone()))
        .ok();
    let applied = client
        .apply(&with(
            deployment("applied"),
            json!({"spec": {"template": containers}}),
        ))
        .ok();
    for spec in [&created["spec"], &applied["spec"]["template"]["spec"]] {
        let mut found: Vec<_> = spec["containers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| json!([one["name"], one["image"], one["env"][0]["name"]]))
            .collect();
        found.sort_by_key(Value::to_string);
        assert_eq!(
            found,
            [json!(["a", "a:1", null]), json!(["b", "b:latest", "FRESH"])]
        );
    }
    // The server adds the token volume to each preview, under a new name each time.
    assert_eq!(created["spec"]["volumes"].as_array().unwrap().len(), 1);
}

#[test]
fn values_that_a_preview_makes_up_are_not_committed() {
    let lab = Lab::new().firewalled();
    let proxy = lab.enforce(&mutating(
        "Service",
        "patchStrategicMerge: {metadata: {labels: {stamp: here}}}",
    ));
    let generated = with(
        service("unused"),
        json!({"metadata": {"name": null, "generateName": "s-"}, "spec": {"type": "NodePort"}}),
    );
    for name in ["a", "b"] {
        // kubectl sends protobuf, which has to be rebuilt to be changed.
        proxy
            .kubectl(
                &lab.plane.tom,
                &format!("create service nodeport {name} --tcp 80"),
            )
            .ok();
        proxy.client(&lab.plane.tom).create(&generated).ok();
    }
    let list = lab.direct.get(&collection(&generated)).ok();
    let distinct = |pointer| {
        let services = list["items"].as_array().unwrap().iter();
        services
            .map(|service| service.pointer(pointer).unwrap().to_string())
            .collect::<std::collections::BTreeSet<_>>()
            .len()
    };
    assert_eq!(
        [
            "/spec/clusterIP",
            "/spec/ports/0/nodePort",
            "/metadata/uid",
            "/metadata/labels/stamp"
        ]
        .map(distinct),
        [4, 4, 4, 1]
    );
}

#[test]
fn a_mutation_can_repair_what_the_server_would_refuse_as_sent() {
    let lab = Lab::new().proxy_only();
    let harden = "patchStrategicMerge: {spec: {hostPID: false, containers: [{(name): '*', image: 'app:1'}]}}";
    let proxy = lab.enforce(&mutating("Pod", harden));
    lab.direct
        .merge(
            &path(&namespace(&lab.namespace)),
            &labelled(json!({}), "pod-security.kubernetes.io/enforce", "baseline"),
        )
        .ok();
    let sharing = with(pod("sharing"), json!({"spec": {"hostPID": true}}));
    eventually("Pod Security refuses it", || {
        lab.direct
            .post(&format!("{PODS}?dryRun=All"), &sharing)
            .code
            == 403
    });
    let imageless = with(
        pod("imageless"),
        json!({"spec": {"containers": [{"name": "app"}]}}),
    );
    lab.direct.create(&imageless).failed(422);

    let client = proxy.client(&lab.plane.tom);
    assert!(client.create(&sharing).ok()["spec"]["hostPID"].is_null());
    assert!(
        client
            .apply(&with(
                sharing.clone(),
                json!({"metadata": {"name": "applied"}})
            ))
            .ok()["spec"]["hostPID"]
            .is_null()
    );
    assert_eq!(
        client.create(&imageless).ok()["spec"]["containers"][0]["image"],
        "app:1"
    );
    let beyond_repair = with(pod("beyond"), json!({"spec": {"hostIPC": true}}));
    assert_mentions(
        client.create(&beyond_repair).failed(403),
        &["violates PodSecurity"],
    );
}

#[test]
fn a_patch_that_appends_is_applied_once() {
    let lab = Lab::new().with_client_certificates().firewalled();
    let proxy = lab.enforce(&mutating("Pod", "patchesJson6902: '[{\"op\": \"add\", \"path\": \"/spec/containers/0/args/-\", \"value\": \"--safe\"}]'"));
    for user in lab.developers() {
        assert_eq!(
            proxy.client(user).create(&pod(&user.name)).ok()["spec"]["containers"][0]["args"],
            json!(["--safe"])
        );
    }
}

#[test]
fn text_from_a_request_is_neither_a_template_nor_part_of_a_patch() {
    let lab = Lab::new().firewalled();
    let proxy = lab.enforce(
        r#"
- name: merge
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  mutate: {patchStrategicMerge: {data: {merged: 'is {{ request.object.data.color }}'}}}
- name: patch
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  mutate:
    patchesJson6902: |-
      - op: add
        path: /data/patched
        value: "{{ request.object.data.color }}""#,
    );
    let client = proxy.client(&lab.plane.tom);
    for text in [
        "{{ request.userInfo.username }}",
        "x\"\n- op: remove\n  path: \"/data/color",
    ] {
        let stored = client
            .post(&format!("{CONFIG_MAPS}?dryRun=All"), &config_map("c", text))
            .ok();
        assert_eq!(
            stored["data"],
            json!({"color": text, "merged": format!("is {text}"), "patched": text})
        );
    }
}

#[test]
fn an_operator_can_name_a_further_pod_controller() {
    let lab = Lab::new().firewalled();
    let widget = lab
        .define_widgets(&json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    let rules = [
        mutating(
            "Pod",
            "patchStrategicMerge: {spec: {containers: [{name: sidecar, image: 'sidecar:1'}]}}",
        ),
        deny_when(
            "no-host",
            "{kinds: [Pod]}",
            "request.object.spec.hostPID == `true`",
        ),
    ];
    let proxy = lab
        .serve()
        .rules(&rules.concat())
        .set("--pod-controller", "{ns}.example/Widget=spec.template")
        .start();
    let client = proxy.client(&lab.plane.tom);
    let widget = with(
        widget,
        json!({"spec": {"template": {"spec": pod("p")["spec"]}}}),
    );
    client
        .create(&with(
            widget.clone(),
            json!({"spec": {"template": {"spec": {"hostPID": true}}}}),
        ))
        .denied_by("no-host");
    let containers = &client.create(&widget).ok()["spec"]["template"]["spec"]["containers"];
    assert_eq!(
        [&containers[0]["name"], &containers[1]["name"]],
        ["sidecar", "app"]
    );
}

#[test]
fn a_change_to_a_secret_outlasts_its_string_data() {
    let lab = Lab::new().with_client_certificates().firewalled();
    let proxy = lab.enforce(&mutating(
        "Secret",
        "patchStrategicMerge: {data: {changed: bmV3, removed: null}}",
    ));
    let client = proxy.client(&lab.plane.carol);
    let plain = json!({"stringData": {"changed": "old", "removed": "old", "kept": "old"}});
    let secret = |name| with(named("v1", "Secret", name), plain.clone());
    for reply in [
        client.create(&secret("a")),
        client.apply(&secret("b")),
        client.apply(&secret("b")),
        client.merge(&path(&secret("a")), &plain),
    ] {
        assert_eq!(
            reply.ok()["data"],
            json!({"changed": "bmV3", "kept": "b2xk"})
        );
    }
}

#[test]
fn applying_twice_keeps_an_immutable_field_that_a_rule_added() {
    let lab = Lab::new().with_client_certificates().firewalled();
    let addition = "{nodeSelector: {pool: batch}, containers: [{name: sidecar, image: 'registry.example/sidecar:1'}]}";
    for (number, operations) in ["[CREATE]", "[CREATE, UPDATE]"].into_iter().enumerate() {
        let rule = mutating("Pod", &format!("patchStrategicMerge: {{spec: {addition}}}"));
        let proxy =
            lab.enforce(&rule.replace("[Pod]", &format!("[Pod], operations: {operations}")));
        let client = proxy.client(&lab.plane.carol);
        let name = format!("once-{number}");
        let template = with(
            json!({"spec": pod("p")["spec"]}),
            json!({"spec": {"restartPolicy": "Never"}}),
        );
        let job = with(
            named("batch/v1", "Job", &name),
            json!({"spec": {"template": template}}),
        );
        for object in [job, pod(&name)] {
            let first = client.apply(&object).ok();
            assert_mentions(&first["spec"].to_string(), &["sidecar", "pool"]);
            assert_eq!(
                client.apply(&object).ok()["spec"],
                first["spec"],
                "{operations}"
            );
        }
    }
}

#[test]
fn a_removed_token_stays_removed() {
    let lab = Lab::new().firewalled();
    let removal = "[{op: remove, path: /spec/volumes/0}, {op: remove, path: /spec/containers/0/volumeMounts/0}]";
    let proxy = lab.enforce(&mutating("Pod", &format!("patchesJson6902: '{removal}'")));
    let stored = proxy.client(&lab.plane.tom).create(&pod("p")).ok();
    assert!(
        !stored["spec"].to_string().contains("kube-api-access"),
        "{stored}"
    );
}

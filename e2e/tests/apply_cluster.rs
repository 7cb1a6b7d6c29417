//! `kubegate apply --cluster`.

use serde_json::{Value, json};

use crate::support::*;

const APPLY: &str = "kubegate apply -r manifests.json";

fn laptop(lab: &Lab, user: &User, rules: &str, manifests: &[Value]) -> Laptop {
    let laptop = Laptop::with(&lab.server.kubeconfig(user));
    (laptop.home).write("policy.json", lab.policy(rules).to_string());
    (laptop.home).write("manifests.json", json!(manifests).to_string());
    laptop
}

/// The rules that fail or have an error, each as `name rule`.
fn failures(laptop: &Laptop, flags: &str) -> Vec<String> {
    let run = laptop.run(&format!("{APPLY} -o json {flags}"));
    let report: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:?}"));
    let rows = report["results"].as_array().unwrap().iter();
    let line = |row: &Value| {
        let name = row["resource"]
            .as_str()
            .unwrap()
            .rsplit('/')
            .next()
            .unwrap();
        format!("{name} {}", row["rule"].as_str().unwrap())
    };
    let failures: Vec<String> = rows.filter(|row| row["ok"] == false).map(line).collect();
    assert_eq!(run.status.success(), failures.is_empty(), "{run:?}");
    failures
}

#[test]
fn it_agrees_with_the_proxy_where_offline_apply_cannot() {
    let lab = Lab::new();
    let labels = json!({"metadata": {"labels": {"stage": "live"}}});
    lab.direct.merge("/api/v1/namespaces/{ns}", &labels).ok();
    lab.direct.create(&config_map("taken", "red")).ok();
    let stored = lab.direct.create(&config_map("old", "blue")).ok();
    let rules = [
        deny_when("defaulted", "{kinds: [Service]}", "(request.object.spec.type || '') == 'ClusterIP'"),
        deny_when(
            "selected",
            "{kinds: [ServiceAccount], namespaceSelector: {matchLabels: {stage: live}}}",
            "`true`",
        ),
        deny_when(
            "updated",
            "{kinds: [ConfigMap], operations: [UPDATE]}",
            "request.oldObject.data.color != request.object.data.color",
        ),
        deny_when("sender", "{kinds: [Secret]}", "(request.userInfo.username || '') == 'tom'"),
        "
- name: looked-up
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  context: [{name: taken, configMap: {name: taken, namespace: '{ns}'}}]
  validate: {pattern: {data: {color: '!{{ taken.data.color }}'}}}
- name: after-defaults
  match: {any: [{resources: {kinds: [Pod]}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {dns: \"{{ request.object.spec.dnsPolicy || 'none' }}\"}}}}
- name: mutated
  match: {any: [{resources: {kinds: [Pod]}}]}
  validate: {pattern: {metadata: {labels: {dns: ClusterFirst}}}}
"
        .to_owned(),
    ]
    .concat();
    let manifests = [
        service("a"),
        named("v1", "ServiceAccount", "b"),
        config_map("old", "green"),
        named("v1", "Secret", "d"),
        config_map("e", "red"),
        config_map("f", "green"),
        pod("g"),
    ];
    let laptop = laptop(&lab, &lab.plane.tom, &rules, &manifests);
    let live = failures(&laptop, "policy.json --cluster");
    assert_eq!(
        live,
        [
            "a defaulted",
            "b selected",
            "old updated",
            "d sender",
            "e looked-up"
        ]
    );
    assert_eq!(
        failures(&laptop, &format!("policy.json -n {}", lab.namespace)),
        ["a defaulted", "old looked-up", "e looked-up", "f looked-up"]
    );

    let piped = laptop.run(&format!("{APPLY} policy.json --cluster -o yaml"));
    let admitted: Vec<Value> = piped.out.split("---\n").map(yaml).collect();
    assert_eq!(
        admitted,
        [
            config_map("f", "green"),
            labelled(pod("g"), "dns", "ClusterFirst")
        ]
    );
    laptop
        .run(&format!("{APPLY} policy.json --cluster --explain -v"))
        .ends(
            1,
            &[
                "+    dns: ClusterFirst",
                r#"variable taken: value {"data":{"color":"red"}}"#,
                r#"operation: expected ["UPDATE"], actual "UPDATE""#,
                r#""stage":"live""#,
            ],
        );
    assert_eq!(lab.direct.get(&path(&stored)).ok(), stored);
    let is_stored = |manifest: &&Value| lab.direct.exists(&path(manifest));
    assert_eq!(manifests.iter().filter(is_stored).count(), 1);

    let proxy = lab.enforce(&rules);
    let tom = proxy.client(&lab.plane.tom);
    for manifest in &manifests {
        let prefix = format!("{} ", manifest["metadata"]["name"].as_str().unwrap());
        let reply = match is_stored(&manifest) {
            true => tom.put(manifest),
            false => tom.create(manifest),
        };
        match live.iter().find_map(|line| line.strip_prefix(&prefix)) {
            Some(rule) => reply.denied_by(rule),
            None => assert!(reply.succeeded(), "{manifest}"),
        }
    }
}

#[test]
fn a_given_user_and_labels_stand_in_for_the_real_ones() {
    let lab = Lab::new();
    let rules = "
- name: by-role
  match: {any: [{resources: {kinds: [ConfigMap]}, clusterRoles: [cluster-admin]}]}
  validate: {deny: {}}
- name: by-name
  match: {any: [{resources: {kinds: [ConfigMap]}, subjects: [{kind: User, name: ada}]}]}
  validate: {deny: {}}
- name: by-label
  match: {any: [{resources: {kinds: [ConfigMap], namespaceSelector: {matchLabels: {stage: live, kubernetes.io/metadata.name: '{ns}'}}}}]}
  validate: {deny: {}}";
    let laptop = laptop(&lab, &lab.plane.admin, rules, &[config_map("c", "blue")]);
    for (flags, expected) in [
        ("--user bob", &[][..]),
        ("--user ada", &["c by-name"]),
        ("--user bob --group system:masters", &["c by-role"]),
        ("--user bob --cluster-role cluster-admin", &["c by-role"]),
        ("--user bob --namespace-label stage=live", &["c by-label"]),
    ] {
        assert_eq!(
            failures(&laptop, &format!("policy.json -c {flags}")),
            expected,
            "{flags}"
        );
    }
    laptop
        .run(&format!("{APPLY} policy.json -c --group dev"))
        .ends(2, &["add --user"]);
}

#[test]
fn what_cannot_be_previewed_is_said() {
    let lab = Lab::new();
    let within = |object, name: &str| with(object, json!({"metadata": {"namespace": name}}));
    let planned = format!("{}-new", lab.namespace);
    let rules = deny_when(
        "selected",
        "{kinds: [ConfigMap], namespaceSelector: {matchLabels: {stage: live}}}",
        "`true`",
    ) + &deny_when("any-pod", "{kinds: [Pod]}", "`false`");
    let manifests = [
        labelled(namespace(&planned), "stage", "live"),
        within(config_map("planned", "blue"), &planned),
        within(config_map("lost", "blue"), "absent"),
        with(pod("invalid"), json!({"spec": {"containers": []}})),
        named("absent.example/v1", "Thing", "unserved"),
        within(config_map("excluded", "blue"), "kube-system"),
    ];
    let laptop = laptop(&lab, &lab.plane.admin, &rules, &manifests);
    assert_eq!(
        failures(&laptop, "policy.json --cluster"),
        [
            "planned selected",
            "lost (dry run)",
            "invalid (dry run)",
            "unserved (dry run)"
        ]
    );
    laptop.run(&format!("{APPLY} policy.json --cluster --explain")).ends(
        1,
        &[
            "planned: it is judged as written, without a preview: its namespace does not exist yet",
            "namespaces \"absent\" not found",
            "spec.containers: Required value",
            "not run: the server refuses the write",
            "the server takes no Thing",
            "not run: the resource is excluded from all policies",
        ],
    );
    assert!(!lab.direct.exists(&path(&namespace(&planned))));
}

#[test]
fn no_secret_of_the_cluster_is_printed() {
    let lab = Lab::new();
    let secret = named("v1", "Secret", "s");
    let data = json!({"stringData": {"key": "hunter2"}});
    lab.direct.create(&with(secret.clone(), data)).ok();
    let rules = "
- name: own
  match: {any: [{resources: {kinds: [Secret]}}]}
  validate: {allowExistingViolations: false, message: '{{ request.oldObject.data }}', pattern: {data: {key: other}}}
- name: copy
  match: {any: [{resources: {kinds: [ConfigMap, Service]}}]}
  context: [{name: found, apiCall: {urlPath: '/api/v1/namespaces/{ns}/secrets/s'}}]
  mutate: {patchStrategicMerge: {metadata: {annotations: {copy: '{{ found.data.key }}'}}}}
- name: invalid
  match: {any: [{resources: {kinds: [Service]}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {copy: '{{ request.object.metadata.annotations.copy }}'}}}}
- name: quote
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  validate: {message: '{{ request.object.metadata }}', pattern: {metadata: {annotations: {copy: other}}}}";
    let manifests = [secret, config_map("c", "blue"), service("web")];
    let laptop = laptop(&lab, &lab.plane.tom, rules, &manifests);
    assert_eq!(
        failures(&laptop, "policy.json -c"),
        ["s own", "c quote", "web (dry run)"]
    );
    for flags in [
        "",
        "--explain",
        "--explain -o json",
        "--explain -o junit",
        "--explain -o yaml",
    ] {
        let run = laptop
            .run(&format!("{APPLY} policy.json -c {flags}"))
            .ends(1, &["withheld"]);
        assert!(!format!("{run:?}").contains("aHVudGVyMg"), "{run:?}");
    }
}

#[test]
fn with_no_files_it_takes_the_clusters_policies_and_mutates_once_beside_the_webhook() {
    // Every policy of a cluster is read, so it cannot be one that other tests write to.
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane).proxy_only();
    let rules = "
- name: tally
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {data: {color: '{{ request.object.data.color }}+'}}}
- name: once
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  validate: {pattern: {data: {color: blue+}}}";
    let manifests = [config_map("a", "blue"), config_map("b", "pink")];
    let laptop = laptop(&lab, &plane.admin, rules, &manifests);
    let apply = format!("{APPLY} --cluster");
    laptop.run(&apply).ends(2, &["the cluster has no policies"]);
    lab.direct.create(&lab.policy(rules)).ok();
    assert_eq!(failures(&laptop, "--cluster"), ["b once"]);

    let _proxy = lab
        .serve()
        .set("--namespace", &lab.home())
        .webhook()
        .start();
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    eventually("the webhook mutates and validates", || {
        let [blue, pink] = manifests.each_ref().map(|each| lab.direct.post(&dry, each));
        blue.succeeded() && !pink.succeeded()
    });
    assert_eq!(failures(&laptop, "--cluster"), ["b once"]);
    laptop.run(&format!("{apply} --explain")).ends(
        1,
        &["the cluster's webhook has applied it", "actual \"pink+\""],
    );
}

#[test]
fn offline_verdicts_that_rest_on_defaults_are_the_clusters() {
    let lab = Lab::new();
    let rule = |name: &str, pattern: &str| {
        format!(
            "- {{name: {name}, match: {{any: [{{resources: {{kinds: [Pod]}}}}]}}, validate: {{pattern: {{spec: {pattern}}}}}}}\n"
        )
    };
    let rules = [
        rule("account", "{=(serviceAccountName): '!default'}"),
        rule("mounts", "{containers: [{X(volumeMounts): 'null'}]}"),
        rule("pull", "{containers: [{imagePullPolicy: IfNotPresent}]}"),
        rule("same", "{=(volumes): [{X(hostPath): 'null'}]}"),
        rule("tolerations", "{=(tolerations): [{effect: '!NoExecute'}]}"),
        rule("volumes", "{=(volumes): [{X(projected): 'null'}]}"),
    ];
    let laptop = laptop(&lab, &lab.plane.tom, &rules.concat(), &[pod("p")]);
    let live = failures(&laptop, "policy.json --cluster");
    assert_eq!(
        live,
        ["p account", "p mounts", "p tolerations", "p volumes"]
    );
    assert_eq!(failures(&laptop, "policy.json"), live);
}

#[test]
fn offline_rules_see_the_spec_that_the_server_makes() {
    let lab = Lab::new();
    let schema = json!({"type": "object", "properties": {
        "colour": {"type": "string", "default": "red"},
        "note": {"type": "string", "default": "none", "nullable": true},
        "size": {"type": "integer"},
    }});
    let mut widget = lab.define_widgets(&schema);
    widget["spec"] = json!({"colour": null, "note": null, "size": null});
    let spec = yaml(
        "
hostNetwork: true
hostPID: false
hostUsers: true
containers:
- {name: a, image: my_org/a, ports: [{containerPort: 80}], resources: {limits: {cpu: 0.5, memory: 1024Mi}}}
- {name: b, image: 'b:1', lifecycle: {preStop: {sleep: {seconds: 1}}}, readinessProbe: {httpGet: {port: 80}}}
volumes: [{name: v}, {name: w, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}}]",
    );
    let manifests = [
        with(pod("p"), json!({"spec": spec})),
        with(
            deployment("d"),
            json!({"spec": {"template": {"spec": spec}}}),
        ),
        widget,
    ];
    let rules = "
- name: show
  match: {any: [{resources: {kinds: [Pod, Deployment, Widget]}}]}
  validate: {message: 'is {{ request.object.spec }}', deny: {}}";
    let laptop = laptop(&lab, &lab.plane.tom, rules, &manifests);
    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.{ns}.example";
    (laptop.home).write("crd.json", lab.direct.get(definition).ok().to_string());
    let run = laptop.run(&format!(
        "{APPLY} policy.json --context-file crd.json -o json"
    ));
    let report: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:?}"));
    for (index, manifest) in manifests.iter().enumerate() {
        let message = report["results"][index]["message"].as_str().unwrap();
        let seen: Value = serde_json::from_str(message.strip_prefix("is ").unwrap()).unwrap();
        let mut made = lab
            .direct
            .post(&format!("{}?dryRun=All", collection(manifest)), manifest)
            .ok()["spec"]
            .take();
        if manifest["kind"] == "Pod" {
            // These depend on the cluster's PriorityClasses, and the token volume's name on chance.
            made = with(made, json!({"priority": null, "preemptionPolicy": null}));
            let name = made["volumes"][2]["name"].as_str().unwrap();
            made = yaml(&made.to_string().replace(name, "kube-api-access-xxxxx"));
        }
        assert_eq!(seen, made);
    }
}

//! `kubegate compare`.

use serde_json::{Value, json};

use crate::support::*;

const COMPARE: &str = "kubegate compare --policies policy.json -f manifests.json";

fn laptop(lab: &Lab, rules: &str, manifests: &[Value]) -> Laptop {
    let laptop = Laptop::with(&lab.server.kubeconfig(&lab.plane.tom));
    laptop
        .home
        .write("policy.json", lab.policy(rules).to_string());
    laptop
        .home
        .write("manifests.json", json!(manifests).to_string());
    laptop
}

fn objects(run: &Run) -> Vec<Value> {
    let report: Value = serde_json::from_str(&run.out).unwrap();
    report["objects"].as_array().unwrap().clone()
}

/// The operation, the three verdicts and the outcome.
fn summary(object: &Value) -> String {
    let verdicts = ["proxy", "server", "offline"].map(|path| &object["paths"][path]["verdict"]);
    let words = [
        &[&object["operation"]][..],
        &verdicts,
        &[&object["outcome"]],
    ]
    .concat();
    words
        .iter()
        .filter_map(|word| word.as_str())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn verdicts_stand_side_by_side_and_nothing_is_stored() {
    let lab = Lab::new();
    let stored = lab
        .direct
        .create(&labelled(config_map("old", "blue"), "team", "shop"))
        .ok();
    let rules = [
        NO_PINK,
        &deny_when(
            "no-cluster-ip",
            "{kinds: [Service]}",
            "(request.object.spec.type || '') == 'ClusterIP'",
        ),
        &deny_when(
            "keep-team",
            "{kinds: [ConfigMap], operations: [UPDATE]}",
            "request.oldObject.metadata.labels.team != request.object.metadata.labels.team",
        ),
    ];
    let exported = with(
        config_map("old", "green"),
        json!({"metadata": {"resourceVersion": "1", "uid": "gone"}}),
    );
    let manifests = [
        config_map("new", "blue"),
        config_map("new", "pink"),
        exported,
        config_map("old", "pink"),
        service("defaulted"),
        with(
            config_map("c", "blue"),
            json!({"metadata": {"namespace": "default"}}),
        ),
        named("absent.example/v1", "Thing", "t"),
    ];
    let laptop = laptop(&lab, &rules.concat(), &manifests);
    let run = laptop
        .run(&format!("{COMPARE} -o json"))
        .ends(1, &["cannot create resource", "takes no Thing"]);
    assert_eq!(
        objects(&run).iter().map(summary).collect::<Vec<_>>(),
        [
            "CREATE allowed allowed allowed agree",
            "CREATE denied allowed denied disagree",
            "UPDATE allowed allowed allowed agree",
            "UPDATE denied allowed denied disagree",
            "CREATE denied allowed allowed disagree",
            "CREATE refused refused allowed skipped",
            "skipped",
        ]
    );
    let table = laptop.run(COMPARE).ends(
        1,
        &[
            "DISAGREE",
            " ms",
            "pink is taken",
            "2 agree, 3 disagree, 2 skipped",
        ],
    );
    assert!(
        !table.out.contains('\x1b') && !table.err.contains('\r'),
        "{table:?}"
    );

    assert_eq!(lab.direct.get(&format!("{CONFIG_MAPS}/old")).ok(), stored);
    let seen = lab.audited("/namespaces/{ns}/", |event| event["verb"] == "patch");
    let mut writes = seen.iter().filter(|event| {
        event["user"]["username"] == "tom"
            && !["get", "list", "watch"].contains(&event["verb"].as_str().unwrap())
    });
    assert!(writes.clone().count() >= 10);
    assert_eq!(
        writes.find(|event| !event["requestURI"].as_str().unwrap().contains("dryRun=All")),
        None
    );
}

#[test]
fn values_that_the_server_makes_up_are_no_difference() {
    let lab = Lab::new();
    let generated = json!({"metadata": {"name": null, "generateName": "g-"}});
    let template = with(
        json!({"spec": pod("p")["spec"]}),
        json!({"spec": {"restartPolicy": "Never"}}),
    );
    let manifests = [
        with(pod("p"), generated.clone()),
        with(
            service("s"),
            json!({"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}}),
        ),
        with(
            with(named("batch/v1", "Job", "j"), generated),
            json!({"spec": {"template": template}}),
        ),
        deployment("d"),
    ];
    laptop(&lab, NO_PINK, &manifests)
        .run(COMPARE)
        .ends(0, &["4 agree, 0 disagree, 0 skipped"]);
}

#[test]
fn a_mutation_is_shown_for_each_path() {
    let lab = Lab::new();
    let rule = "
- name: tune
  match: {any: [{resources: {kinds: [Pod]}}]}
  mutate:
    patchStrategicMerge:
      spec:
        hostIPC: false
        containers: [{(name): '*', resources: {limits: {cpu: 1000m}}}]
";
    let laptop = laptop(&lab, rule, &[pod("p")]);
    let fields =
        objects(&laptop.run(&format!("{COMPARE} -o json")).ends(1, &[]))[0]["fields"].take();
    let field = |name: &str| {
        fields
            .as_array()
            .unwrap()
            .iter()
            .find(|field| field["field"] == name)
            .unwrap()
            .clone()
    };
    let cpu = "spec.containers[app].resources.limits.cpu";
    assert_eq!(
        field(cpu),
        json!({"field": cpu, "agrees": false, "manifest": null, "proxy": "1", "server": null, "offline": "1000m"})
    );
    assert_eq!(field("spec.hostIPC")["agrees"], true);
    laptop.run(COMPARE).ends(1, &[cpu, "\"1000m\""]);
    laptop
        .run(&format!("{COMPARE} --ignore-field '*.resources.*'"))
        .ends(0, &["1 agree"]);
}

#[test]
fn a_secrets_data_is_never_printed() {
    let lab = Lab::new();
    let rules = "
- name: copy
  match: {any: [{resources: {kinds: [Secret]}}]}
  mutate: {patchStrategicMerge: {metadata: {annotations: {copy: '{{ request.object.data.key }}'}}}}
- name: quote
  match: {any: [{resources: {kinds: [Secret], names: [denied]}}]}
  validate: {message: 'it is {{ request.object.data.key }}', deny: {}}
";
    let secret = |name: &str| {
        with(
            named("v1", "Secret", name),
            json!({"data": {"key": "aHVzaGh1c2gh"}}),
        )
    };
    lab.direct.create(&secret("stored")).ok();
    let invalid = with(
        secret("invalid"),
        json!({"metadata": {"labels": {"copy": "aHVzaGh1c2gh!"}}}),
    );
    let laptop = laptop(
        &lab,
        rules,
        &[
            secret("new"),
            named("v1", "Secret", "stored"),
            secret("denied"),
            invalid,
        ],
    );
    for (format, denial) in [
        ("text", "denied\n      details are withheld".to_owned()),
        ("json", format!("{}: details are withheld", lab.namespace)),
    ] {
        let expected = ["metadata.annotations.copy", "(hidden)", &denial];
        let run = laptop
            .run(&format!("{COMPARE} -o {format}"))
            .ends(1, &expected);
        assert!(!format!("{run:?}").contains("aHVzaGh1c2gh"), "{run:?}");
    }
}

#[test]
fn a_running_proxy_is_compared_with_the_servers_own_admission_and_the_clusters_policies() {
    // Every policy of a cluster is read, so it cannot be one that other tests write to.
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane);
    let laptop = laptop(
        &lab,
        NO_PINK,
        &[config_map("a", "blue"), config_map("b", "pink")],
    );
    let compare = "kubegate compare -f manifests.json";
    laptop
        .run(compare)
        .ends(0, &["could not see clusterpolicies", "you may read (0)"]);
    laptop.home.write(
        ".kube/config",
        lab.server.kubeconfig(&plane.admin).to_string(),
    );
    laptop
        .run(compare)
        .ends(2, &["the cluster has no policies"]);

    lab.direct.create(&lab.policy(NO_PINK)).ok();
    laptop
        .run(compare)
        .ends(1, &["a temporary one", "1 agree, 1 disagree"]);
    let native = yaml(
        "
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicy
  metadata: {name: no-pink}
  spec:
    matchConstraints:
      resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
    validations: [{expression: \"object.?data.color.orValue('') != 'pink'\"}]
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicyBinding
  metadata: {name: no-pink}
  spec: {policyName: no-pink, validationActions: [Deny]}
",
    );
    laptop.home.write(
        "native.json",
        json!({"apiVersion": "v1", "kind": "List", "items": native}).to_string(),
    );
    laptop.run("kubectl create -f native.json").ends(0, &[]);
    eventually("the server denies", || {
        !lab.direct
            .post(
                &format!("{CONFIG_MAPS}?dryRun=All"),
                &config_map("b", "pink"),
            )
            .succeeded()
    });

    let proxy = lab.serve().start();
    laptop.home.write("ca.crt", plane.authority.pem());
    laptop
        .run(&format!(
            "kubegate kubeconfig --ca-file ca.crt --server localhost:{} --use",
            proxy.port
        ))
        .ends(0, &[]);
    for flags in ["", "--context test --proxy-context test-kubegate"] {
        let run = laptop
            .run(&format!("{compare} -o json {flags}"))
            .ends(0, &["the context test-kubegate"]);
        assert_eq!(
            summary(&objects(&run)[1]),
            "CREATE denied denied denied agree"
        );
    }
    proxy.logged(&["decision", "dry_run=true"]);
}

#[test]
fn an_explanation_shows_where_the_proxy_and_the_engine_part() {
    let lab = Lab::new();
    let condition = "(request.object.spec.type || '') == 'ClusterIP'";
    let rules = deny_when("no-cluster-ip", "{kinds: [Service]}", condition)
        + "
- name: no-key
  match: {any: [{resources: {kinds: [Secret]}}]}
  validate: {message: '{{ request.object }}', pattern: {data: {key: other}}}";
    let secret = with(
        named("v1", "Secret", "s"),
        json!({"data": {"key": "aHVudGVyMg=="}}),
    );
    let laptop = laptop(&lab, &rules, &[service("web"), secret]);
    let text = laptop.run(&format!("{COMPARE} --explain")).ends(
        1,
        &[
            "proxy, rule by rule:",
            "no-cluster-ip (validate): fail, and blocks",
            "offline, where it differs:",
            "key false, value true",
            "pattern /data/key: expected \"other\", actual (withheld)",
        ],
    );
    let json = laptop.run(&format!("{COMPARE} --explain -o json"));
    let explanations = &objects(&json)[0]["explanations"];
    let operand = |path: &str| explanations[path][0]["steps"][1]["key"].clone();
    assert_eq!([operand("proxy"), operand("offline")], [true, false]);
    assert!(!(text.out + &json.out).contains("aHVudGVyMg"));
}

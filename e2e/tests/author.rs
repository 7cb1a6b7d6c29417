//! A policy's author, who may view one namespace and write its Policies, tries one before it is installed.

use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "
- name: pinned
  match: {any: [{resources: {kinds: [Pod]}}]}
  validate: {message: pin the image, pattern: {spec: {containers: [{image: '!*:latest'}]}}}
- name: databases
  match: {any: [{resources: {kinds: [Pod]}}]}
  preconditions: {all: [{key: '{{ request.name }}', operator: Equals, value: db}]}
  validate: {deny: {}}
- name: by-user
  match: {any: [{resources: {kinds: [Service]}, subjects: [{kind: User, name: eve}]}]}
  validate: {deny: {}}
";
const TYPOS: &str = "
- name: kinds
  match: {any: [{resources: {kinds: [Pods, Deploymnet, Gizmo]}}]}
  validate: {deny: {}}
- name: key
  match: {any: [{resources: {kinds: [Service]}}]}
  validate: {pattern: {spec: {=(externalIps): 'null'}}}
- name: field
  match: {any: [{resources: {kinds: ['{ns}.example/v1/Widget']}}]}
  validate: {cel: {expressions: [{expression: 'object.metadata.name != \"\" && !has(object.spec.colour)'}]}}
";
const WARNINGS: [&str; 5] = [
    "the cluster has no kind `Pods`; did you mean `Pod`?",
    "the cluster has no kind `Deploymnet`; did you mean `Deployment`?",
    "the cluster has no kind `Gizmo` yet",
    "Service has no field `spec.externalIps`; did you mean `externalIPs`?",
    "Widget has no field `spec.colour`; did you mean `color`?",
];

fn owned(object: Value, owner: &Value) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true});
    with(
        object,
        json!({"metadata": {"ownerReferences": [reference]}}),
    )
}

fn author(lab: &Lab) -> User {
    let user = lab.service_account("author");
    let rules = json!({"rules": [
        {"apiGroups": ["", "apps", "batch"], "verbs": ["get", "list"], "resources": [
            "pods", "services", "replicationcontrollers", "deployments", "replicasets", "daemonsets", "statefulsets", "jobs", "cronjobs"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["create", "patch"]},
        {"apiGroups": ["kyverno.io"], "resources": ["policies"], "verbs": ["*"]},
    ]});
    let role = named("rbac.authorization.k8s.io/v1", "Role", "author");
    lab.direct.create(&with(role, rules)).ok();
    let grant = binding(
        "RoleBinding",
        "author",
        "author",
        json!({"kind": "User", "name": user.name}),
    );
    lab.direct
        .create(&with(grant, json!({"roleRef": {"kind": "Role"}})))
        .ok();
    let client = lab.server.client(&user);
    eventually("the author has rights", || client.get(PODS).succeeded());
    user
}

#[test]
fn an_author_sees_a_policys_impact_and_typos_before_it_is_enforced() {
    let lab = Lab::new();
    let (ns, user) = (&lab.namespace, author(&lab));
    lab.define_widgets(&json!({"type": "object", "properties": {"color": {"type": "string"}}}));
    let latest = json!({"spec": {"containers": [{"name": "app", "image": "app:latest"}]}});
    let manifest = with(deployment("api"), json!({"spec": {"template": latest}}));
    let api = lab.direct.create(&manifest).ok();
    let patch = json!({"kind": "ReplicaSet", "metadata": {"name": "api-1"}});
    let current = owned(with(manifest.clone(), patch), &api);
    let current = lab.direct.create(&current).ok();
    let bad = |name| with(pod(name), latest.clone());
    let debug = labelled(bad("debug"), "app", "debug");
    for pod in [
        owned(bad("api-1-a"), &current),
        owned(bad("api-1-b"), &current),
        debug,
        pod("good"),
    ] {
        lab.direct.create(&pod).ok();
    }
    let proxy = lab.serve().start();
    let laptop = Laptop::with(&lab.server.kubeconfig(&user));
    let policy = |rules| {
        with(
            lab.policy(rules),
            json!({"kind": "Policy", "metadata": {"namespace": ns}}),
        )
    };
    for (name, value) in [
        ("policy", policy(RULES)),
        ("typos", policy(TYPOS)),
        ("api", manifest),
    ] {
        laptop
            .home
            .write(&format!("{name}.json"), value.to_string());
    }

    let owner =
        format!("Deployment/{ns}/api\n  fail  {ns}/{ns}  pinned  would be denied  3 objects\n");
    let shown = [
        &owner,
        "pin the image",
        "preconditions not met",
        "excluded from all policies",
        "by-user is skipped: it depends on who writes",
        "6 objects: 1 pass, 4 fail, 0 warn, 0 error, 6 skip. Owners that fail: 2",
    ];
    let text = laptop.run("kubegate scan policy.json").ends(1, &shown);
    assert!(
        !text.err.contains("has no") && !text.err.contains('\r'),
        "{text:?}"
    );
    for format in ["json", "yaml"] {
        let run = laptop.run(&format!(
            "kubegate scan policy.json -n {ns} -l app=debug -o {format}"
        ));
        let found = yaml(&run.ends(1, &[]).out);
        assert_eq!(found["owners"][0]["owner"]["name"], "debug", "{found}");
        assert_eq!(found["summary"]["objects"], 1, "{found}");
    }
    laptop
        .run("kubegate scan policy.json -l app=none")
        .ends(0, &["no rule applies to any object"]);
    laptop
        .run("kubegate scan policy.json -A")
        .ends(2, &["cannot see all pods", "may be missing"]);
    laptop
        .run("kubegate apply --cluster policy.json -r api.json")
        .ends(
            0,
            &["pre-existing violations are allowed", "`kubegate scan`"],
        );

    // The server publishes a definition's schema a moment after it serves the kind.
    eventually("the typos are found", || {
        let run = laptop.run("kubegate scan typos.json");
        WARNINGS.iter().all(|it| run.err.contains(it))
    });
    let policies = "/apis/kyverno.io/v1/namespaces/{ns}/policies";
    let dry_run = format!("{policies}?dryRun=All");
    for client in [proxy.client(&user), lab.server.client(&user)] {
        eventually("the writer is warned, once", || {
            let reply = client.post(&dry_run, &policy(TYPOS));
            let warnings = reply.warnings();
            reply.succeeded() && WARNINGS.iter().all(|it| warnings.matches(it).count() == 1)
        });
    }
    let installed = proxy.client(&user).post(policies, &policy(RULES));
    assert!(installed.succeeded() && !installed.warnings().contains("has no"));

    let new = with(deployment("new"), json!({"spec": {"template": latest}}));
    laptop.home.write("new.json", new.to_string());
    eventually("every path names the rule", || {
        let run = laptop.run("kubegate compare -f new.json --policies policy.json");
        let words = Vec::from_iter(run.out.split_whitespace()).join(" ");
        words.contains(&format!(
            "{ns} autogen-pinned denied denied denied validation error: pin the image"
        ))
    });
    let admin = Laptop::with(&lab.server.kubeconfig(&lab.plane.admin));
    let doctor = |flags| {
        admin
            .run(&format!(
                "kubegate doctor --namespace {} {flags}",
                proxy.home
            ))
            .out
    };
    eventually("doctor lists the copies on request", || {
        doctor("-v").contains("autogen-cronjob-pinned")
    });
    let brief = doctor("");
    assert!(
        brief.contains("--verbose lists all") && !brief.contains("autogen-cronjob-pinned"),
        "{brief}"
    );
}

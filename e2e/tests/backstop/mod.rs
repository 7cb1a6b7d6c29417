//! The native policies that judge writers who go around the proxy.

mod cel_mutation;
mod differential;
mod functions;
mod generate;
mod lookups;
mod match_conditions;
mod mutation;
mod paths;
mod pod_templates;
mod pods;
mod verified_images;

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const POLICIES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
const NATIVE_MUTATION: &[&str] = &[
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
];

fn kubegate(arguments: &[&str]) -> std::process::Output {
    Command::new(env!("CARGO_BIN_EXE_kubegate"))
        .args(arguments)
        .output()
        .unwrap()
}

/// The objects and the notes of `kubegate backstop`.
fn print(arguments: &[&str]) -> (Vec<Value>, String) {
    let output = kubegate(&[&["backstop"], arguments].concat());
    let [objects, notes] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{notes}");
    (objects.split("\n---\n").map(yaml).collect(), notes)
}

fn denies(client: &Client, object: &Value) -> bool {
    let reply = client.post(&format!("{}?dryRun=All", collection(object)), object);
    assert!([201, 403].contains(&reply.code), "{reply}");
    reply.code == 403
}

/// These tests use the namespace `kubegate`, where an earlier test's Lease would be in the way.
fn own_plane() -> Plane {
    let plane = Plane::start(&[]);
    plane.install_crds();
    plane
}

/// The same, serving MutatingAdmissionPolicies.
fn mutating_plane() -> Plane {
    let plane = Plane::start(NATIVE_MUTATION);
    plane.install_crds();
    plane
}

fn condition(lab: &Lab, policy: &Value, reason: &str) -> String {
    condition_of(lab, policy, "Backstop", reason)
}

/// Waits for a condition of the policy to have this reason, and gives its message.
fn condition_of(lab: &Lab, policy: &Value, kind: &str, reason: &str) -> String {
    let find = || {
        let stored = lab.direct.get(&path(policy)).ok();
        let mut conditions = stored["status"]["conditions"].as_array()?.iter();
        let found = conditions.find(|it| it["type"] == kind && it["reason"] == reason)?;
        Some(found["message"].as_str()?.to_owned())
    };
    eventually(&format!("{kind} is {reason}"), || find().is_some());
    find().unwrap()
}

#[test]
fn native_policies_follow_their_policy_from_start_to_end() {
    let plane = own_plane();
    let lab = Lab::on(&plane).proxy_only();

    let mut proxy = lab.serve().flag("--backstop").start();
    let client = proxy.client(&plane.admin);
    let (policy, pink) = (lab.policy(NO_PINK), config_map("c", "pink"));
    let name = format!("kubegate.clusterpolicy.{}", lab.namespace);
    client.create(&policy).ok();
    eventually("a direct write is denied", || denies(&lab.direct, &pink));
    assert_mentions(
        lab.direct.create(&pink).failed(403),
        &[&name, &format!("policy {} rule no-pink: ", lab.namespace)],
    );
    assert!(!denies(&lab.direct, &config_map("c", "blue")));
    condition(&lab, &policy, "Enforced");
    // The preview gets past the backstop, so the denial is the proxy's own.
    client.create(&pink).denied_by("no-pink");

    let (native, binding) = (format!("{POLICIES}/{name}"), format!("{BINDINGS}/{name}"));
    let installed = lab.direct.get(&native).ok();
    assert_eq!(
        installed["metadata"]["labels"]["app.kubernetes.io/managed-by"],
        "kubegate"
    );
    lab.direct
        .merge(
            &native,
            &json!({"spec": {"validations": [{"expression": "true"}]}}),
        )
        .ok();
    lab.direct.delete(&binding).ok();
    eventually("both are restored", || {
        lab.direct.get(&native).ok()["spec"] == installed["spec"] && lab.direct.exists(&binding)
    });
    eventually("a direct write is denied again", || {
        denies(&lab.direct, &pink)
    });

    let looks_up = "- name: looks-up
  match: {resources: {kinds: [Secret]}}
  context: [{name: list, apiCall: {urlPath: /api/v1/namespaces/default/configmaps/list}}]
  validate: {deny: {conditions: [{key: '{{ list.data.on }}', operator: Equals, value: 'on'}]}}";
    let rules = json!([policy["spec"]["rules"][0], yaml(looks_up)[0]]);
    client
        .merge(&path(&policy), &json!({"spec": {"rules": rules}}))
        .ok();
    assert_eq!(
        condition(&lab, &policy, "PartlyEnforced"),
        "rule looks-up is left out because it looks `list` up"
    );
    let kubeconfig = lab
        .files
        .write("admin", lab.server.kubeconfig(&plane.admin).to_string());
    let doctor =
        || String::from_utf8(kubegate(&["doctor", "--kubeconfig", &kubeconfig]).stdout).unwrap();
    eventually("doctor knows of both rules", || {
        doctor().contains("enforces 1 of 2 enforcing rules")
    });
    assert_mentions(
        &doctor(),
        &[
            "proxy, backstop",
            "backstop: left out because it looks `list` up",
        ],
    );

    client
        .merge(
            &path(&policy),
            &json!({"spec": {"validationFailureAction": "Audit"}}),
        )
        .ok();
    assert!(
        !lab.direct.exists(&native),
        "the reply came before the backstop let go"
    );
    eventually("a direct write is allowed", || !denies(&lab.direct, &pink));
    lab.direct
        .merge(
            &path(&policy),
            &json!({"spec": {"validationFailureAction": "Enforce"}}),
        )
        .ok();
    eventually("it is enforced anew", || denies(&lab.direct, &pink));
    lab.direct.delete(&path(&policy)).ok();
    eventually("both are removed", || {
        !lab.direct.exists(&native) && !lab.direct.exists(&binding)
    });

    lab.direct.create(&policy).ok();
    eventually("it is installed", || lab.direct.exists(&binding));
    proxy.terminate();
    proxy.exit_status();
    assert_mentions(
        &doctor(),
        &["no kubegate keeps these native policies in step", &name],
    );
    lab.serve().flag("--remove-backstop").start().logged(&[
        "removed, since the backstop is off",
        "validatingadmissionpolicies",
    ]);
    assert!(!lab.direct.exists(&native) && !lab.direct.exists(&binding));
}

const WORKLOAD_RULES: &str = "
- name: no-latest
  match: {resources: {kinds: [Pod], namespaces: ['{ns}']}}
  validate:
    message: '{{ request.namespace }} takes no latest'
    pattern: {spec: {containers: [{image: '!*:latest'}]}}
- name: needs-owner
  match: {resources: {kinds: [Secret], namespaces: ['{ns}']}}
  validate: {pattern: {metadata: {labels: {owner: '?*'}}}}
- name: adds-owner
  match: {resources: {kinds: [Secret], namespaces: ['{ns}']}}
  mutate: {patchStrategicMerge: {metadata: {labels: {+(owner): nobody}}}}
- name: no-scaling
  match: {resources: {kinds: [Deployment/scale], namespaces: ['{ns}']}}
  validate: {pattern: {spec: {replicas: '<3'}}}
- name: no-exec
  match: {resources: {kinds: [Pod/exec], namespaces: ['{ns}']}}
  validate: {deny: {}}
- name: any-widget
  match: {resources: {kinds: [Widget], namespaces: ['{ns}']}}
  validate: {deny: {}}
- name: namespace-size
  match: {resources: {kinds: [Namespace], namespaces: ['{ns}-*']}}
  validate: {pattern: {metadata: {name: '*-sm | *-lg'}}}
";

#[test]
fn controllers_subresources_exclusions_and_mutations_are_as_in_the_engine() {
    let lab = Lab::new().proxy_only();
    let _proxy = (lab
        .serve()
        .set("--namespace", &lab.home())
        .flag("--backstop"))
    .set("--exclude-user", &lab.plane.tom.name)
    .set("--exclude-resource", "[Pod,*,spared-*]")
    .rules(WORKLOAD_RULES)
    .start();
    let latest = json!({"spec": {"containers": [{"name": "c", "image": "app:latest"}]}});
    let bad_pod = |name| with(pod(name), latest.clone());
    eventually("a Pod is denied", || denies(&lab.direct, &bad_pod("p")));
    assert_mentions(
        lab.direct.create(&bad_pod("p")).failed(403),
        &[&format!("{} takes no latest", lab.namespace)],
    );
    let bad_deployment = with(deployment("d"), json!({"spec": {"template": latest}}));
    assert_mentions(
        lab.direct.create(&bad_deployment).failed(403),
        &["autogen-no-latest"],
    );
    assert!(!denies(&lab.direct, &bad_pod("spared-1")));
    assert!(!denies(&lab.server.client(&lab.plane.tom), &bad_pod("p")));
    assert!(!denies(&lab.direct, &named("v1", "Secret", "s")));

    let tagged = json!({"spec": {"containers": [{"name": "c", "image": "app:1"}]}});
    let good = with(deployment("d"), json!({"spec": {"template": tagged}}));
    lab.direct.create(&good).ok();
    let scale = |replicas| {
        lab.direct.merge(
            &format!("{}/scale", path(&good)),
            &json!({"spec": {"replicas": replicas}}),
        )
    };
    scale(2).ok();
    assert_mentions(scale(3).failed(403), &["no-scaling"]);
    lab.direct.create(&with(pod("p"), tagged)).ok();
    let exec = lab
        .direct
        .post(&format!("{PODS}/p/exec?command=ls&stdout=true"), &json!({}));
    assert_mentions(exec.failed(403), &["no-exec"]);

    let sized = |size| namespace(&format!("{}-{size}", lab.namespace));
    assert!(denies(&lab.direct, &sized("xl")));
    assert!(!denies(&lab.direct, &sized("sm")));
    lab.direct.put(&labelled(sized("home"), "a", "b")).ok();
    let widget = lab.define_widgets(&json!({"type": "object"}));
    assert!(denies(&lab.direct, &widget), "a new kind's first object");
}

#[test]
fn the_command_names_what_it_leaves_out() {
    let files = Scratch::new();
    let policy = json!({
        "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"},
        "spec": {"validationFailureAction": "Enforce", "background": false, "rules": yaml(&WORKLOAD_RULES.replace("{ns}", "shop"))},
    });
    let file = files.write("policy.json", policy.to_string());
    let (objects, notes) = print(&[&file]);
    let kinds: Vec<_> = objects.iter().map(|object| &object["kind"]).collect();
    assert_eq!(
        kinds,
        [
            "ValidatingAdmissionPolicy",
            "ValidatingAdmissionPolicyBinding"
        ]
    );
    assert_mentions(
        &notes,
        &[
            "ClusterPolicy p: rule needs-owner",
            "rule adds-owner may mutate `metadata.labels.owner`",
        ],
    );
    assert_eq!(
        kubegate(&["backstop", "--strict", &file]).status.code(),
        Some(1)
    );
    assert_eq!(
        kubegate(&["backstop", &files.write("none.yaml", "kind: Pod")])
            .status
            .code(),
        Some(2)
    );
}

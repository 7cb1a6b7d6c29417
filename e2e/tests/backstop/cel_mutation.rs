//! The API server makes of an object what a MutatingPolicy makes of it in the engine.

use serde_json::{Value, json};

use super::mutating_plane;
use crate::support::*;

/// Each has a namespace of its own. A patch that starts with `Object` is an apply configuration.
const TRANSLATED: &str = r#"
- patches:
  - "Object{metadata: Object.metadata{labels: {'x.io/team': 'red', 'tier': object.metadata.?labels.tier.orValue('basic')}}}"
- if: "!has(object.spec.subdomain)"
  patches:
  - "Object{spec: Object.spec{subdomain: 'sub', securityContext: Object.spec.securityContext{fsGroup: 7}}}"
- patches:
  - >-
    Object{spec: Object.spec{containers: object.spec.containers.filter(c, image(c.image).tag() == 'latest')
    .map(c, Object.spec.containers{name: c.name, workingDir: '/' + c.name, securityContext: {'runAsUser': 9}})}}
- if: "!object.spec.?tolerations.orValue([]).exists(t, t.key == 'spot')"
  patches:
  - >-
    has(object.spec.tolerations) ? [JSONPatch{op: 'add', path: '/spec/tolerations/-', value: {'key': 'spot', 'operator': 'Exists'}}]
    : [JSONPatch{op: 'add', path: '/spec/tolerations', value: [{'key': 'spot', 'operator': 'Exists'}]}]
- patches:
  - "has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {'a': 'b'}}]"
  - "[JSONPatch{op: 'add', path: '/metadata/annotations/' + jsonpatch.escapeKey('x.io/names'), value: object.spec.containers.map(c, c.name).join(',')}]"
- patches:
  - >-
    object.spec.containers.map(c, has(c.workingDir)
    ? JSONPatch{op: 'remove', path: '/spec/containers/' + string(object.spec.containers.indexOf(c)) + '/workingDir'} : null).filter(p, p != null)
- resources: [pods, deployments]
  patches: ["[JSONPatch{op: 'add', path: '/spec/hostname', value: 'only-in-a-pod'}]"]
"#;

/// Each with a part of the reason.
const LEFT_OUT: &str = r#"
- reason: a second run
  patches: ["Object{metadata: Object.metadata{labels: {'marks': object.metadata.labels.marks + 'x'}}}"]
- reason: a second run
  patches: ["[JSONPatch{op: 'add', path: '/spec/tolerations/-', value: {'key': 'spot'}}]"]
- reason: a second run
  patches: ["Object{spec: Object.spec{hostname: has(object.spec.hostname) ? 'again' : 'first'}}"]
- reason: a second run
  patches:
  - >-
    object.spec.containers.map(c, JSONPatch{op: 'replace', value: 'mirror/' + c.image,
    path: '/spec/containers/' + string(object.spec.containers.indexOf(c)) + '/image'})
- reason: condition of the next
  if: "!has(object.spec.hostname)"
  patches: ["Object{spec: Object.spec{hostname: 'a'}}", "Object{spec: Object.spec{subdomain: 'b'}}"]
- reason: the kind does not have
  patches: ["Object{spec: Object.spec{hostnme: 'a'}}"]
- reason: merges a list
  patches: ["Object{spec: Object.spec{volumes: [Object.spec.volumes{name: 'v'}]}}"]
"#;

fn policy(name: &str, case: &Value) -> Value {
    let mutation = |patch: &Value| match patch.as_str().unwrap().starts_with("Object") {
        true => {
            json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": patch}})
        }
        false => json!({"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}),
    };
    let rule = |resource: &Value| {
        let group = if resource == "pods" { "" } else { "apps" };
        json!({"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": ["CREATE"]})
    };
    let resources = case.get("resources").cloned().unwrap_or(json!(["pods"]));
    let condition = |it: &Value| json!({"name": "if", "expression": it});
    json!({
        "apiVersion": "policies.kyverno.io/v1alpha1", "kind": "NamespacedMutatingPolicy",
        "metadata": {"name": "m", "namespace": name},
        "spec": {
            "matchConstraints": {"resourceRules": Vec::from_iter(resources.as_array().unwrap().iter().map(rule))},
            "matchConditions": Vec::from_iter(case.get("if").map(condition)),
            "mutations": Vec::from_iter(case["patches"].as_array().unwrap().iter().map(mutation)),
        },
    })
}

fn objects() -> Vec<Value> {
    let containers = json!([
        {"name": "a", "image": "app:1", "workingDir": "/own"},
        {"name": "b", "image": "app"},
        {"name": "c", "image": "app:latest", "workingDir": "/own", "securityContext": {"runAsGroup": 5}},
    ]);
    let templates = [
        json!({}),
        json!({"metadata": {"labels": {"tier": "gold"}, "annotations": {"own": "1"}}}),
        json!({"spec": {"containers": containers, "tolerations": [{"key": "own", "operator": "Exists"}]}}),
        json!({"spec": {"subdomain": "own", "tolerations": [{"key": "spot", "value": "1"}]}}),
        json!({"spec": {"securityContext": {"runAsUser": 1, "fsGroup": 2}}}),
    ];
    let both = |template: Value| {
        let controller = with(deployment("d"), json!({"spec": {"template": template}}));
        [with(pod("p"), template), controller]
    };
    templates.into_iter().flat_map(both).collect()
}

/// Makes a namespace with the policy of each case, and gives their names.
fn install(lab: &Lab, cases: &Value) -> Vec<String> {
    let each = |(number, case): (usize, &Value)| {
        let name = format!("m{number}");
        prepare(lab, &name);
        let policies = format!(
            "/apis/policies.kyverno.io/v1alpha1/namespaces/{name}/namespacedmutatingpolicies"
        );
        lab.direct.post(&policies, &policy(&name, case)).ok();
        name
    };
    let cases = cases.as_array().unwrap().iter();
    cases.enumerate().map(each).collect()
}

fn prepare(lab: &Lab, name: &str) {
    lab.direct.create(&namespace(name)).ok();
    let account = with(
        named("v1", "ServiceAccount", "default"),
        json!({"automountServiceAccountToken": false}),
    );
    let accounts = format!("/api/v1/namespaces/{name}/serviceaccounts");
    lab.direct.post(&accounts, &account).ok();
}

fn await_status(lab: &Lab, namespace: &str, wanted: &str) {
    let path = format!(
        "/apis/policies.kyverno.io/v1alpha1/namespaces/{namespace}/namespacedmutatingpolicies/m"
    );
    eventually(&format!("the status in {namespace} has {wanted}"), || {
        (lab.direct.get(&path).ok()["status"].to_string()).contains(wanted)
    });
}

fn made(client: &Client, namespace: &str, object: &Value) -> Value {
    let path = collection(object).replace("{ns}", namespace);
    let made = client.post(&format!("{path}?dryRun=All"), object).ok();
    let metadata = &made["metadata"];
    json!([metadata["labels"], metadata["annotations"], made["spec"]])
}

#[test]
fn the_api_server_runs_a_mutating_policy_as_the_engine_does() {
    let plane = mutating_plane();
    let lab = Lab::on(&plane).with_client_certificates().firewalled();
    lab.make_administrator(&plane.carol);
    prepare(&lab, "plain");
    let names = install(&lab, &yaml(TRANSLATED));
    let proxy = lab.serve().start();
    for name in &names {
        await_status(&lab, name, "\"Enforced\"");
        eventually("the API server mutates", || {
            let differs =
                |it: &Value| made(&lab.direct, name, it) != made(&lab.direct, "plain", it);
            objects().iter().any(differs)
        });
    }
    let (proxied, direct) = (proxy.client(&plane.carol), lab.server.client(&plane.carol));
    // A token's write meets the engine and then the API server.
    lab.make_administrator(&plane.tom);
    let twice = proxy.client(&plane.tom);
    for name in &names {
        let mut changed = 0;
        for object in objects() {
            let by_server = made(&direct, name, &object);
            assert_eq!(by_server, made(&proxied, name, &object), "{name}: {object}");
            assert_eq!(by_server, made(&twice, name, &object), "{name}: {object}");
            changed += usize::from(by_server != made(&direct, "plain", &object));
        }
        assert!(changed > 1, "{name} changed {changed} objects");
    }
}

#[test]
fn the_webhook_is_called_for_what_a_mutating_policy_would_change() {
    let plane = super::own_plane();
    let lab = Lab::on(&plane).with_client_certificates();
    lab.make_administrator(&plane.carol);
    let names = install(&lab, &yaml(TRANSLATED));
    let proxy = lab.serve().start();
    let (proxied, direct) = (proxy.client(&plane.carol), lab.server.client(&plane.carol));
    eventually("the webhook mutates", || {
        made(&direct, "m0", &pod("p"))[0]["tier"] == "basic"
    });
    for name in &names {
        for object in objects() {
            let by_webhook = made(&direct, name, &object);
            assert_eq!(
                by_webhook,
                made(&proxied, name, &object),
                "{name}: {object}"
            );
        }
    }
}

#[test]
fn a_mutating_policy_that_could_act_otherwise_is_left_out() {
    let plane = mutating_plane();
    let lab = Lab::on(&plane).firewalled();
    let cases = yaml(LEFT_OUT);
    let names = install(&lab, &cases);
    let _proxy = lab.serve().start();
    for (name, case) in names.iter().zip(cases.as_array().unwrap()) {
        await_status(&lab, name, case["reason"].as_str().unwrap());
    }
}

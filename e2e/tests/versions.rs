//! A rule that names one version of a resource, and a write in another.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

fn scaler(version: &str, name: &str, spec: Value) -> Value {
    let base = json!({"maxReplicas": 3, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "d"}});
    let object = named(
        &format!("autoscaling/{version}"),
        "HorizontalPodAutoscaler",
        name,
    );
    with(object, json!({"spec": with(base, spec)}))
}

fn dry_run(client: &Client, object: &Value) -> Reply {
    client.post(&format!("{}?dryRun=All", collection(object)), object)
}

const ACROSS: &str = "
- name: modest
  match: {any: [{resources: {kinds: [autoscaling/v2/HorizontalPodAutoscaler]}}]}
  validate: {pattern: {spec: {maxReplicas: '<=5', metrics: [{resource: {target: {averageUtilization: '>=50'}}}]}}}
- name: not-too-hot
  match: {any: [{resources: {kinds: [autoscaling/v1/HorizontalPodAutoscaler]}}]}
  validate: {pattern: {spec: {targetCPUUtilizationPercentage: '<=90'}}}
- name: calm
  match: {any: [{resources: {kinds: [autoscaling/v2/HorizontalPodAutoscaler]}}]}
  mutate: {patchStrategicMerge: {spec: {behavior: {scaleDown: {stabilizationWindowSeconds: 77}}}}}
";

fn cpu(percentage: u32) -> Value {
    json!({"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": percentage}}})
}

#[test]
fn an_autoscaler_is_judged_and_mutated_in_the_version_that_each_rule_names() {
    for lab in [Lab::new(), Lab::new().firewalled()] {
        let proxy = lab.enforce(ACROSS);
        let client = proxy.client(&lab.plane.tom);
        let old = |spec| scaler("v1", "s", spec);
        (client.create(&old(json!({"maxReplicas": 9})))).denied_by("modest");
        (client.create(&old(json!({"targetCPUUtilizationPercentage": 10})))).denied_by("modest");
        (client.create(&scaler("v2", "s", json!({"metrics": [cpu(95)]})))).denied_by("not-too-hot");
        let at = path(&client.create(&old(json!({}))).ok());
        let percentage = |it: u32| json!({"spec": {"targetCPUUtilizationPercentage": it}});
        client.merge(&at, &percentage(10)).denied_by("modest");
        client.merge(&at, &percentage(60)).ok();
        let stored = lab.direct.get(&at.replace("/v1/", "/v2/")).ok();
        assert_eq!(stored["spec"]["metrics"], json!([cpu(60)]));
        assert_eq!(
            stored["spec"]["behavior"]["scaleDown"]["stabilizationWindowSeconds"],
            77
        );
        client.delete(&at).ok();
    }
}

/// Each rule quotes the object that it is given, which must be the server's own conversion.
#[test]
fn an_autoscaler_is_converted_as_the_server_converts_it() {
    let lab = Lab::new().proxy_only();
    let quote = |version: &str| {
        format!(
            "
- name: {version}
  match: {{any: [{{resources: {{kinds: [autoscaling/{version}/HorizontalPodAutoscaler]}}}}]}}
  validate:
    allowExistingViolations: false
    message: '{version}<{{{{ base64_encode(to_string(request.object)) }}}}>'
    deny: {{}}"
        )
    };
    let proxy = lab.enforce(&(quote("v1") + &quote("v2")));
    let selected = json!({"name": "m", "selector": {"matchLabels": {"a": "b"}}});
    let described = json!({"apiVersion": "v1", "kind": "Service", "name": "s"});
    let metrics = |role: &str| {
        let value = |sort: &str, field: &str| match role {
            "target" => json!({"type": sort, field: "2"}),
            _ => json!({field: "2"}),
        };
        let average = value("AverageValue", "averageValue");
        json!([
            {"type": "Pods", "pods": {"metric": selected, role: average}},
            {"type": "Object", "object": {"describedObject": described, "metric": selected, role: value("Value", "value")}},
            {"type": "External", "external": {"metric": selected, role: value("Value", "value")}},
            {"type": "Resource", "resource": {"name": "memory", role: average}},
            {"type": "ContainerResource", "containerResource": {"name": "cpu", "container": "c", role: average}},
        ])
    };
    let mut every_metric = metrics("target");
    let others = [
        json!({"type": "External", "external": {"metric": selected, "target": {"type": "AverageValue", "averageValue": "2"}}}),
        cpu(70),
    ];
    every_metric.as_array_mut().unwrap().extend(others);
    let behavior = json!({"scaleUp": {"selectPolicy": "Min", "policies": [{"type": "Pods", "value": 2, "periodSeconds": 30}]}});
    let busy = json!({
        "currentReplicas": 2, "desiredReplicas": 2, "currentMetrics": metrics("current"),
        "conditions": [{"type": "AbleToScale", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}],
    });
    for (name, spec, status) in [
        ("plain", json!({}), json!({})),
        (
            "full",
            json!({"metrics": every_metric, "behavior": behavior}),
            busy,
        ),
    ] {
        let at = path(&lab.direct.create(&scaler("v2", name, spec)).ok());
        (lab.direct
            .merge(&format!("{at}/status"), &json!({"status": status})))
        .ok();
        let at = |version: &str| at.replace("/v2/", &format!("/{version}/"));
        for (sent, named) in [("v1", "v2"), ("v2", "v1")] {
            let reply = proxy.client(&lab.plane.tom).merge(&at(sent), &json!({}));
            let quoted = reply
                .failed(403)
                .split(&format!("{named}<"))
                .nth(1)
                .unwrap();
            let judged = BASE64_STANDARD
                .decode(quoted.split('>').next().unwrap())
                .unwrap();
            assert_eq!(
                comparable(serde_json::from_slice(&judged).unwrap()),
                comparable(lab.direct.get(&at(named)).ok()),
                "{name} from {sent}"
            );
        }
    }
}

/// With annotations parsed, and without nulls, which the server writes in some of them.
fn comparable(value: Value) -> Value {
    match value {
        Value::Object(fields) => (fields.into_iter())
            .filter(|(name, field)| !field.is_null() && name != "managedFields")
            .map(|(name, field)| (name, comparable(field)))
            .collect(),
        Value::Array(items) => items.into_iter().map(comparable).collect(),
        Value::String(text) if text.starts_with(['[', '{']) => {
            comparable(serde_json::from_str(&text).unwrap())
        }
        scalar => scalar,
    }
}

#[test]
fn an_exact_policy_judges_only_the_version_that_it_names_on_every_path() {
    let policy = |name: &str, matching: &str, expression: &str| {
        let rule = json!({"apiGroups": ["autoscaling"], "apiVersions": ["v2"], "resources": ["horizontalpodautoscalers"], "operations": ["CREATE"]});
        with(
            named("policies.kyverno.io/v1", "ValidatingPolicy", name),
            json!({"spec": {
                "matchConstraints": {"matchPolicy": matching, "resourceRules": [rule]},
                "validationActions": ["Deny"], "validations": [{"expression": expression}],
            }}),
        )
    };
    let webhook_alone = Lab::new().with_values(json!({"backstop": false}));
    for lab in [webhook_alone, Lab::new().firewalled()] {
        lab.direct
            .create(&policy("exact", "Exact", "object.spec.maxReplicas != 7"))
            .ok();
        lab.direct
            .create(&policy(
                "equivalent",
                "Equivalent",
                "object.spec.maxReplicas != 8",
            ))
            .ok();
        let proxy = lab.serve().start();
        for client in [&proxy.client(&lab.plane.tom), &lab.direct] {
            let write = |version, most: u32| {
                dry_run(client, &scaler(version, "s", json!({"maxReplicas": most})))
            };
            assert_mentions(write("v2", 7).failed(403), &["exact"]);
            assert_mentions(write("v1", 8).failed(403), &["equivalent"]);
            write("v1", 7).ok();
        }
    }
}

/// Widgets have `spec.size` in v1, which is `spec.replicas` in v2.
fn convert(request: &str) -> Answer {
    let review: Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
    let wanted = review["request"]["desiredAPIVersion"].as_str().unwrap();
    let (from, to) = if wanted.ends_with("v2") {
        ("size", "replicas")
    } else {
        ("replicas", "size")
    };
    let objects = review["request"]["objects"]
        .as_array()
        .unwrap()
        .iter()
        .map(|object| {
            let change =
                json!({"apiVersion": wanted, "spec": {from: null, to: object["spec"][from]}});
            with(object.clone(), change)
        });
    let response = json!({"uid": review["request"]["uid"], "result": {"status": "Success"}, "convertedObjects": Vec::from_iter(objects)});
    Answer::Json(
        200,
        with(
            review.clone(),
            json!({"request": null, "response": response}),
        ),
    )
}

#[test]
fn a_custom_resource_is_converted_by_its_own_webhook() {
    // With a native policy on v2, the server itself refuses the writes that it cannot convert.
    let lab = Lab::new().proxy_only();
    let converter = Stub::https(&lab.plane.authority, convert);
    let mut relay = Relay::to(converter.port);
    let widget = lab.define_widgets(&json!({"type": "object"}));
    let group = format!("{}.example", lab.namespace);
    let version = |name: &str| {
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        json!({"name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": schema}})
    };
    let client_config = json!({"url": format!("https://127.0.0.1:{}/convert", relay.port), "caBundle": BASE64_STANDARD.encode(lab.plane.authority.pem())});
    let definition =
        format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.{group}");
    let versions = json!({"spec": {
        "versions": [version("v1"), version("v2")],
        "conversion": {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client_config}},
    }});
    lab.direct.merge(&definition, &versions).ok();
    let sized = |name: &str, size: u32| {
        with(
            widget.clone(),
            json!({"metadata": {"name": name}, "spec": {"size": size}}),
        )
    };
    eventually("the new schema is served", || {
        dry_run(&lab.direct, &sized("w", 1)).body["spec"]["size"] == 1
    });
    let proxy = lab.enforce(&format!(
        "
- name: few
  match: {{any: [{{resources: {{kinds: [{group}/v2/Widget], names: [w]}}}}]}}
  validate: {{pattern: {{spec: {{replicas: '<=5'}}}}}}
- name: some
  match: {{any: [{{resources: {{kinds: [{group}/v2/Widget], names: [w]}}}}]}}
  mutate: {{patchStrategicMerge: {{spec: {{+(replicas): 2}}}}}}
- name: not-expired
  match: {{any: [{{resources: {{kinds: [{group}/v2/Widget]}}}}]}}
  validate: {{pattern: {{metadata: {{=(labels): {{X(expired): 'null'}}}}}}}}"
    ));
    let client = proxy.client(&lab.plane.tom);
    client.create(&sized("w", 9)).denied_by("few");
    dry_run(&client, &sized("w", 3)).ok();
    let bare = with(widget.clone(), json!({"spec": {}}));
    assert_eq!(dry_run(&client, &bare).ok()["spec"], json!({"size": 2}));

    // Without the converter, only the rules on metadata can run.
    relay.cut();
    assert_mentions(
        client.create(&sized("w", 3)).failed(403),
        &[
            "conversion webhook failed",
            &format!("send this write as {group}/v2"),
        ],
    );
    client
        .create(&labelled(sized("other", 9), "expired", "yes"))
        .denied_by("not-expired");
    dry_run(&client, &sized("other", 9)).ok();
    lab.direct.delete(&definition).ok();
}

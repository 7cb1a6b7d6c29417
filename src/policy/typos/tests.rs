use serde_json::{Value, json};

use super::*;
use crate::k8s::documents;
use crate::policy::{Options, compile};

const WIDGETS: &str = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, spec: {
  group: x.io, names: {kind: Widget, plural: widgets}, versions: [{name: v1, schema: {openAPIV3Schema: {properties: {
    metadata: {type: object},
    spec: {properties: {size: {}, tags: {additionalProperties: {properties: {a: {}}}},
      free: {x-kubernetes-preserve-unknown-fields: true, properties: {a: {}}}}}}}}}]}}";

fn yaml(text: &str) -> Value {
    documents::parse("f", text.as_bytes())
        .unwrap()
        .remove(0)
        .value
}

fn found(api_version: &str, kind: &str, spec: &str) -> Vec<Diagnostic> {
    let document = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "p"}, "spec": yaml(spec)});
    let compiled = compile(&document, &Options::default());
    assert_eq!(compiled.problems(), []);
    find(
        &document,
        &compiled,
        &KnownKinds::among([yaml(WIDGETS)].iter()),
    )
}

fn of_rule(kinds: &str, body: &str) -> String {
    let spec = format!(
        "{{background: false, rules: [{{name: r, match: {{any: [{{resources: {{kinds: [{kinds}]}}}}]}}, {body}}}]}}"
    );
    let all = found("kyverno.io/v1", "ClusterPolicy", &spec);
    Vec::from_iter(all.into_iter().map(|it| it.message)).join("\n")
}

#[test]
fn with_no_cluster_only_a_kind_that_is_nearly_a_known_one_is_a_typo() {
    for (kind, meant) in [
        ("Pods", "Pod"),
        ("Deploymnet", "Deployment"),
        ("apps/v1/Job", "batch/v1/Job"),
        ("x.io/v1/Wigdet", "Widget"),
    ] {
        let expected = format!("no kind `{kind}` is known; did you mean `{meant}`?");
        assert_eq!(of_rule(kind, "validate: {deny: {}}"), expected);
    }
    let others = "Certificate, Route, serving.knative.dev/v1/Service, Pod/exec, 'Deploy*', Policy";
    assert_eq!(of_rule(others, "validate: {deny: {}}"), "");
}

#[test]
fn a_key_is_a_typo_if_no_matched_kind_has_it() {
    let pattern = |it: &str| format!("validate: {{pattern: {it}}}");
    let each =
        |list: &str| format!("validate: {{foreach: [{{list: '{list}', pattern: {{imag: x}}}}]}}");
    for (kinds, body, expected) in [
        (
            "Pod",
            pattern("{spec: {=(hostNetwrok): false}}"),
            "Pod has no field `spec.hostNetwrok`; did you mean `hostNetwork`?",
        ),
        (
            "Pod",
            pattern("{spec: {volumes: [{X(hostpath): 'null', =(emptyDir): {}}]}}"),
            "Pod has no field `spec.volumes[].hostpath`; did you mean `hostPath`?",
        ),
        (
            "Pod",
            pattern("{kind: Pod, metadata: {labels: {any: x}}}"),
            "",
        ),
        (
            "Pod, Service",
            pattern("{spec: {=(type): x, =(nodeName): z}}"),
            "",
        ),
        ("Pod, Unknown", pattern("{spec: {other: x}}"), ""),
        ("Pod/exec", pattern("{command: x}"), ""),
        (
            "Pod",
            each("request.object.spec.[containers, initContainers][]"),
            "Pod has no field `spec.containers[].imag`; did you mean `image`?",
        ),
        (
            "Pod",
            each("request.object.spec.contaners"),
            "Pod has no field `spec.contaners`; did you mean `containers`?",
        ),
        (
            "Pod",
            each("request.object.spec.containers[].{imag: image}"),
            "",
        ),
        (
            "Pod",
            "mutate: {patchStrategicMerge: {metadata: {+(lables): {a: b}}}}".into(),
            "Pod has no field `metadata.lables`; did you mean `labels`?",
        ),
        (
            "Widget",
            pattern("{spec: {sise: 1}}"),
            "Widget has no field `spec.sise`; did you mean `size`?",
        ),
        (
            "Widget",
            pattern("{metadata: {name: x}, spec: {tags: {any: {a: 1}}, free: {b: 1}}}"),
            "",
        ),
    ] {
        assert_eq!(of_rule(kinds, &body), expected, "{body}");
    }
}

#[test]
fn cel_is_followed_through_variables_loops_and_optionals() {
    let spec = "{matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [CREATE]}],
        excludeResourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [deployments], operations: [CREATE]}]},
      variables: [{name: all, expression: 'object.spec.containers + object.spec.?initContainers.orValue([])'}],
      validations: [{expression: 'object.metadata.labels.all(k, object.metadata.labels[k] != object.metadata.labels.any)'},
        {expression: 'variables.all.filter(c, has(c.name)).all(c, !c.?securityContext.?privilged.orValue(false))'}]}";
    let all = found("policies.kyverno.io/v1", "ValidatingPolicy", spec);
    assert_eq!(
        Vec::from_iter(all.iter().map(ToString::to_string)),
        [
            "no resource `deployments` in `v1` is known; did you mean `deployments` of `apps/v1`? (ValidatingPolicy p, at spec.matchConstraints.excludeResourceRules[0].resources[0])",
            "Pod has no field `spec.containers[].securityContext.privilged`; did you mean `privileged`? (ValidatingPolicy p, at spec.validations[1])",
        ]
    );
    let rule = "validate: {cel: {expressions: [{expression: '!has(object.spec.hostPid)'}]}}";
    assert_eq!(
        of_rule("Pod", rule),
        "Pod has no field `spec.hostPid`; did you mean `hostPID`?"
    );
}

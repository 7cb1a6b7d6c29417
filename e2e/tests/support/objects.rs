//! Sample objects, where they live, and rules that many tests use.

use serde_json::{Value, json};

pub(crate) const CONFIG_MAPS: &str = "/api/v1/namespaces/{ns}/configmaps";
pub(crate) const PODS: &str = "/api/v1/namespaces/{ns}/pods";

/// Denies a ConfigMap whose color is pink.
pub(crate) const NO_PINK: &str = "
- name: no-pink
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  validate: {message: pink is taken, pattern: {data: {color: '!pink'}}}
";

const CLUSTER_SCOPED: &[&str] = &[
    "APIService",
    "ClusterCleanupPolicy",
    "ClusterPolicy",
    "ClusterPolicyReport",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "DeletingPolicy",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingPolicy",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PriorityClass",
    "RuntimeClass",
    "SelfSubjectReview",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingPolicy",
];

pub(crate) fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}"))
}

pub(crate) fn collection(object: &Value) -> String {
    let (version, kind) = (
        object["apiVersion"].as_str().unwrap(),
        object["kind"].as_str().unwrap(),
    );
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = if CLUSTER_SCOPED.contains(&kind) {
        ""
    } else {
        "/namespaces/{ns}"
    };
    let plural = format!("{}s", kind.to_lowercase())
        .replace("cys", "cies")
        .replace("sss", "sses");
    format!("/{root}/{version}{scope}/{plural}")
}

pub(crate) fn path(object: &Value) -> String {
    format!(
        "{}/{}",
        collection(object),
        object["metadata"]["name"].as_str().unwrap()
    )
}

/// `object` with a merge patch applied.
pub(crate) fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub(crate) fn labelled(object: Value, key: &str, value: &str) -> Value {
    with(object, json!({"metadata": {"labels": {key: value}}}))
}

pub(crate) fn named(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

pub(crate) fn namespace(name: &str) -> Value {
    named("v1", "Namespace", name)
}

pub(crate) fn config_map(name: &str, color: &str) -> Value {
    with(
        named("v1", "ConfigMap", name),
        json!({"data": {"color": color}}),
    )
}

pub(crate) fn gadget(color: &str) -> Value {
    with(
        named("stub.example/v1", "Gadget", "g"),
        json!({"color": color}),
    )
}

pub(crate) fn service(name: &str) -> Value {
    with(
        named("v1", "Service", name),
        json!({"spec": {"ports": [{"port": 80}]}}),
    )
}

pub(crate) fn pod(name: &str) -> Value {
    with(
        named("v1", "Pod", name),
        json!({"spec": {"containers": [{"name": "app", "image": "registry.example/app:1"}]}}),
    )
}

pub(crate) fn deployment(name: &str) -> Value {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod(name)["spec"]});
    with(
        named("apps/v1", "Deployment", name),
        json!({"spec": {"selector": {"matchLabels": {"app": name}}, "template": template}}),
    )
}

pub(crate) fn binding(kind: &str, name: &str, cluster_role: &str, subject: Value) -> Value {
    let grant =
        json!({"roleRef": {"kind": "ClusterRole", "name": cluster_role}, "subjects": [subject]});
    with(named("rbac.authorization.k8s.io/v1", kind, name), grant)
}

/// A rule that denies writes to `resources` when the expression `condition` is true.
pub(crate) fn deny_when(name: &str, resources: &str, condition: &str) -> String {
    format!(
        r#"
- name: {name}
  match: {{any: [{{resources: {resources}}}]}}
  validate:
    allowExistingViolations: false
    deny: {{conditions: {{all: [{{key: "{{{{ {condition} }}}}", operator: Equals, value: true}}]}}}}
"#
    )
}

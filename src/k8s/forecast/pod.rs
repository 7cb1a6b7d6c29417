//! What defaulting and the server's own admission plugins do to a Pod.
//!
//! Clusters differ in their plugins. So a forecast only marks the fields that they may change, while
//! offline commands, which have no server to ask, fill in what a usual cluster would.

use serde_json::{Map, Value, json};

use super::CannotForecast;
use super::special_cases::{has_annotation, set, string_field};
use super::uncertain_fields::FieldMarker;
use crate::k8s::pointer::{items, text};
use crate::k8s::server_generated::TOKEN_VOLUME;

/// The lists of containers that a new Pod can have.
const CONTAINERS: [&str; 2] = ["containers", "initContainers"];
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// For the spec of a Pod or of a template, before its fields are walked.
pub(super) fn prepare_spec(spec: &mut Map<String, Value>, marker: &mut FieldMarker) {
    // Two names for one field, of which the newer wins.
    let names = ["serviceAccountName", "serviceAccount"];
    let mut accounts = names.into_iter().map(|name| string_field(spec, name));
    if let Some(account) = accounts.find(|it| !it.is_empty()).map(str::to_owned) {
        for name in names {
            set(spec, name, account.clone());
        }
    }
    let grace = spec.get("terminationGracePeriodSeconds");
    if grace.and_then(Value::as_i64).is_some_and(i64::is_negative) {
        marker.mark_field("terminationGracePeriodSeconds");
    }
    if spec.get("hostNetwork") == Some(&Value::Bool(true)) {
        mark_containers(spec, marker, |container, marker| {
            if container.get("ports").is_some() {
                marker.mark_field("ports");
            }
        });
    }
}

/// Marks what any admission plugin in the server's tree may change, enabled by default or not.
pub(super) fn mark_admitted(
    metadata: &Value,
    spec: &Value,
    marker: &mut FieldMarker,
) -> Result<(), CannotForecast> {
    // The server keeps these annotations and the fields in step, both ways.
    if has_annotation(metadata.get("annotations"), &["container.apparmor."]) {
        return Err(CannotForecast);
    }
    marker.beneath("metadata", |marker| {
        // A Pod that is created with a `nodeName` gets that node's topology labels.
        if spec.get("nodeName").is_some() {
            marker.mark_field("labels");
        }
        marker.mark_additions(metadata, "annotations");
        marker.mark_keys(metadata, "annotations", &["kubernetes.io/limit-ranger"]);
    });
    let fields = spec.as_object().ok_or(CannotForecast)?;
    marker.beneath("spec", |marker| {
        for name in [
            "overhead",
            "preemptionPolicy",
            "priority",
            "tolerations",
            "volumes",
        ] {
            marker.mark_field(name);
        }
        let filled = [
            "enableServiceLinks",
            "imagePullSecrets",
            "priorityClassName",
            "serviceAccount",
            "serviceAccountName",
        ];
        marker.mark_absent(spec, &filled);
        marker.mark_additions(spec, "nodeSelector");
        mark_containers(fields, marker, |container, marker| {
            for name in ["imagePullPolicy", "resizePolicy", "volumeMounts"] {
                marker.mark_field(name);
            }
            let resources = container.get("resources").unwrap_or(&Value::Null);
            marker.beneath("resources", |marker| {
                marker.mark_additions(resources, "limits");
                marker.mark_additions(resources, "requests");
            });
        });
    });
    Ok(())
}

fn mark_containers(
    spec: &Map<String, Value>,
    marker: &mut FieldMarker,
    mark: fn(&Value, &mut FieldMarker),
) {
    for list in CONTAINERS {
        let containers = spec.get(list).map_or(&[][..], |list| items(list, ""));
        for (index, container) in containers.iter().enumerate() {
            marker.beneath(list, |marker| {
                marker.beneath(index, |marker| mark(container, marker))
            });
        }
    }
}

/// Gives a Pod's spec the values that a usual cluster puts in the fields marked above.
pub(super) fn fill_usual_values(spec: &mut Value) {
    default_pod(spec);
    admit_pod(spec);
}

/// Stands for the name that the server would generate.
pub(crate) fn token_volume() -> String {
    format!("{TOKEN_VOLUME}xxxxx")
}

fn each_container(spec: &mut Value, mut visit: impl FnMut(&mut Value)) {
    for list in CONTAINERS {
        let containers = spec.get_mut(list).and_then(Value::as_array_mut);
        containers.into_iter().flatten().for_each(&mut visit);
    }
}

/// Adds the members of `defaults` that `parent` lacks.
fn add_missing(parent: &mut Value, defaults: &Value) {
    let Value::Object(parent) = parent else {
        return;
    };
    for (name, value) in defaults.as_object().into_iter().flatten() {
        add_missing(parent.entry(name).or_insert_with(|| value.clone()), value);
    }
}

/// The defaults that a Pod gets and a template does not.
fn default_pod(spec: &mut Value) {
    add_missing(spec, &json!({"enableServiceLinks": true}));
    let is_on_host = spec.get("hostNetwork") == Some(&Value::Bool(true));
    each_container(spec, |container| {
        if let Some(limits) = container.pointer("/resources/limits") {
            let requests = json!({"resources": {"requests": limits}});
            add_missing(container, &requests);
        }
        let ports = container.get_mut("ports").and_then(Value::as_array_mut);
        for port in ports.into_iter().flatten().filter(|_| is_on_host) {
            add_missing(port, &json!({"hostPort": port.get("containerPort")}));
        }
    });
}

/// What the admission plugins that are on by default give a Pod.
fn admit_pod(spec: &mut Value) {
    if text(spec, "/serviceAccountName").is_empty() {
        let account = json!({"serviceAccountName": "default", "serviceAccount": "default"});
        json_patch::merge(spec, &account);
    }
    for key in [
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/unreachable",
    ] {
        let toleration = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        let covers = |other: &Value| {
            [key, ""].contains(&text(other, "/key"))
                && ["NoExecute", ""].contains(&text(other, "/effect"))
        };
        add_unless(spec, "tolerations", toleration, covers);
    }
    if spec.get("automountServiceAccountToken") == Some(&Value::Bool(false)) {
        return;
    }
    let (name, mut is_mounted) = (token_volume(), false);
    each_container(spec, |container| {
        let mount = json!({"name": name, "mountPath": TOKEN_PATH, "readOnly": true});
        let is_token = |other: &Value| text(other, "/mountPath") == TOKEN_PATH;
        is_mounted |= add_unless(container, "volumeMounts", mount, is_token);
    });
    let sources = json!([
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}}]}},
    ]);
    let volume = json!({"name": name, "projected": {"defaultMode": 420, "sources": sources}});
    if is_mounted {
        add_unless(spec, "volumes", volume, |other| {
            text(other, "/name").starts_with(TOKEN_VOLUME)
        });
    }
}

/// Returns whether it added `item`.
fn add_unless(parent: &mut Value, list: &str, item: Value, has: impl Fn(&Value) -> bool) -> bool {
    let mut all = items(parent, &format!("/{list}")).to_vec();
    let is_missing = !all.iter().any(has);
    if let Some(fields) = parent.as_object_mut().filter(|_| is_missing) {
        all.push(item);
        fields.insert(list.to_owned(), all.into());
    }
    is_missing
}

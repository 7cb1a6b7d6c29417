//! The values that the server generates for an object. Those of a dry run must not be stored, and a
//! mutating webhook never sees them.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::pointer::{self, items, text};

/// Metadata that the server sets, and that an update's admission sees as it is stored.
pub(crate) const FIXED_METADATA: [&str; 3] = ["uid", "creationTimestamp", "resourceVersion"];
/// Metadata that the server may set anew on any write.
pub(crate) const CHANGING_METADATA: [&str; 3] = ["generation", "managedFields", "selfLink"];
pub(crate) const DELETION_METADATA: [&str; 2] = ["deletionTimestamp", "deletionGracePeriodSeconds"];
/// The annotation in which a client-side `kubectl apply` keeps a copy of the object.
pub(crate) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The start of the name of a Pod's service account token volume. Five random letters follow.
pub(crate) const TOKEN_VOLUME: &str = "kube-api-access-";
/// The labels by which a Job finds its Pods.
pub(crate) const JOB_LABELS: [&str; 4] = [
    "controller-uid",
    "job-name",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
];

/// The server cuts `generateName` to the first length, and adds the second.
const GENERATED: (usize, usize) = (58, 5);

/// A name such as the server would make from `prefix`.
pub(crate) fn generate_name(prefix: &str) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let (longest, added) = GENERATED;
    let suffix = (0..added).filter_map(|_| fastrand::choice(LETTERS));
    let kept = prefix.get(..longest).unwrap_or(prefix).chars();
    kept.chain(suffix.map(|letter| char::from(*letter)))
        .collect()
}

/// Whether the server chose, or will choose, the name.
pub(crate) fn is_generated(name: &str, prefix: &str) -> bool {
    let (longest, added) = GENERATED;
    let kept = prefix.get(..longest).unwrap_or(prefix);
    let suffix = name.strip_prefix(kept);
    !prefix.is_empty() && (name.is_empty() || suffix.is_some_and(|suffix| suffix.len() == added))
}

/// `actual`, with the generated names of `forecast` in place of its own.
pub(crate) fn with_names_of<'a>(actual: &'a Value, forecast: &Value) -> Cow<'a, Value> {
    fn token_volume(pod: &Value) -> Option<&str> {
        let mut names = items(pod, "/spec/volumes")
            .iter()
            .map(|it| text(it, "/name"));
        names.find(|name| is_generated(name, TOKEN_VOLUME))
    }
    let mut renamed = Cow::Borrowed(actual);
    let [own, wanted] = [actual, forecast].map(|it| text(it, "/metadata/name"));
    if own != wanted && is_generated(own, text(forecast, "/metadata/generateName")) {
        json_patch::merge(renamed.to_mut(), &json!({"metadata": {"name": wanted}}));
    }
    if let Some((own, wanted)) = token_volume(actual).zip(token_volume(forecast))
        && own != wanted
        && let Some(spec) = renamed.to_mut().get_mut("spec")
    {
        rename(spec, own, wanted);
    }
    renamed
}

fn rename(value: &mut Value, from: &str, to: &str) {
    match value {
        Value::String(text) if text == from => to.clone_into(text),
        Value::Array(items) => items.iter_mut().for_each(|it| rename(it, from, to)),
        Value::Object(fields) => fields.values_mut().for_each(|it| rename(it, from, to)),
        _ => {}
    }
}

/// Removes the generated values from a preview, so that no rule can copy one into the body.
pub(crate) fn scrub(preview: &mut Value, sent: &Value, stored: Option<&Value>) {
    match (text(preview, "/apiVersion"), text(preview, "/kind")) {
        ("v1", "Service") => scrub_service(preview, sent, stored),
        ("batch/v1", "Job") if stored.is_none() => scrub_job(preview, sent),
        _ => {}
    }
    if stored.is_some() {
        return;
    }
    for key in FIXED_METADATA.into_iter().chain(["generation"]) {
        pointer::remove(preview, &format!("/metadata/{key}"));
    }
    if !text(preview, "/metadata/generateName").is_empty() && is_unset(sent, "/metadata/name") {
        pointer::remove(preview, "/metadata/name");
        pointer::remove(preview, "/metadata/labels/kubernetes.io~1metadata.name");
    }
}

fn is_unset(object: &Value, pointer: &str) -> bool {
    let value = object.pointer(pointer);
    value.is_none_or(|value| value.is_null() || value == "" || value == 0)
}

fn scrub_service(preview: &mut Value, sent: &Value, stored: Option<&Value>) {
    let is_allocated = |preview: &Value, at: &str| {
        is_unset(sent, at) && stored.and_then(|it| it.pointer(at)) != preview.pointer(at)
    };
    if is_allocated(preview, "/spec/clusterIP") && is_unset(sent, "/spec/clusterIPs/0") {
        pointer::remove(preview, "/spec/clusterIP");
        pointer::remove(preview, "/spec/clusterIPs");
    }
    if is_allocated(preview, "/spec/healthCheckNodePort") {
        pointer::remove(preview, "/spec/healthCheckNodePort");
    }
    let services = stored.into_iter().chain([sent]);
    let known = Vec::from_iter(services.flat_map(|it| items(it, "/spec/ports")));
    let Some(Value::Array(ports)) = preview.pointer_mut("/spec/ports") else {
        return;
    };
    for port in ports {
        let node_port = port.get("nodePort");
        if !known.iter().any(|other| other.get("nodePort") == node_port) {
            pointer::remove(port, "/nodePort");
        }
    }
}

fn scrub_job(preview: &mut Value, sent: &Value) {
    if preview.pointer("/spec/manualSelector") == Some(&json!(true)) {
        return;
    }
    let labels = ["/metadata/labels", "/spec/template/metadata/labels"]
        .into_iter()
        .flat_map(|labels| JOB_LABELS.map(|key| format!("{labels}/{}", pointer::escape(key))));
    for at in labels.chain(["/spec/selector".to_owned()]) {
        if is_unset(sent, &at) {
            pointer::remove(preview, &at);
        }
    }
}

/// Adds to the body of a create what the server would no longer add by itself.
pub(crate) fn complete(body: &mut Value, mutated: &Value, stored: Option<&Value>) {
    if stored.is_some() {
        return;
    }
    match (text(mutated, "/apiVersion"), text(mutated, "/kind")) {
        // If a rule copied or changed the token's mount, the body needs the volume that it names.
        ("v1", "Pod") => {
            let containers = ["/spec/containers", "/spec/initContainers"]
                .into_iter()
                .flat_map(|list| items(body, list));
            let mounted: Vec<&str> = containers
                .flat_map(|c| items(c, "/volumeMounts"))
                .map(|m| text(m, "/name"))
                .collect();
            let mut volumes = items(body, "/spec/volumes").to_vec();
            let missing = items(mutated, "/spec/volumes").iter().find(|volume| {
                let name = text(volume, "/name");
                name.starts_with(TOKEN_VOLUME)
                    && mounted.contains(&name)
                    && !volumes.iter().any(|v| text(v, "/name") == name)
            });
            if let Some(volume) = missing {
                volumes.push(volume.clone());
                json_patch::merge(body, &json!({"spec": {"volumes": volumes}}));
            }
        }
        // These take their template's labels only while they have none of their own.
        ("batch/v1", "Job") | ("v1", "ReplicationController") => {
            if let Some(labels) = body.pointer_mut("/metadata/labels") {
                *labels = mutated
                    .pointer("/metadata/labels")
                    .cloned()
                    .unwrap_or_default();
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(metadata: Value, spec: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    }

    #[test]
    fn a_new_service_keeps_only_the_addresses_that_were_asked_for() {
        let sent = service(
            json!({"generateName": "s-"}),
            json!({"ports": [{"port": 1, "nodePort": 30001}, {"port": 2}]}),
        );
        let mut preview = service(
            json!({"generateName": "s-", "name": "s-x", "uid": "u", "creationTimestamp": "t"}),
            json!({
                "clusterIP": "10.0.0.0",
                "clusterIPs": ["10.0.0.0"],
                "ports": [{"port": 1, "nodePort": 30001}, {"port": 2, "nodePort": 30000}],
            }),
        );
        scrub(&mut preview, &sent, None);
        assert_eq!(preview, sent);
    }

    #[test]
    fn stored_addresses_are_real() {
        let stored = service(
            json!({"uid": "u"}),
            json!({"clusterIP": "10.0.0.7", "ports": [{"nodePort": 30001}]}),
        );
        let mut preview = stored.clone();
        scrub(&mut preview, &json!({}), Some(&stored));
        assert_eq!(preview, stored);
    }
}

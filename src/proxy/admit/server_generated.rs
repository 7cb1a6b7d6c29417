//! Values that a dry run invents. A mutating webhook never sees them, and they must not be stored.

use serde_json::{Value, json};

use crate::admission::judge::TOKEN_VOLUME;
use crate::k8s::forecast::JOB_LABELS;
use crate::k8s::pointer::{items, text};

/// Removes them from a preview, so that no rule can copy one into the body.
pub(crate) fn scrub(preview: &mut Value, sent: &Value, stored: Option<&Value>) {
    let unsent = |pointer: &str| {
        sent.pointer(pointer)
            .is_none_or(|value| value.is_null() || value == "" || value == 0)
    };
    let mut invented: Vec<String> = Vec::new();
    if stored.is_none() {
        invented.extend(
            ["uid", "creationTimestamp", "generation", "resourceVersion"]
                .map(|key| format!("/metadata/{key}")),
        );
        if !text(preview, "/metadata/generateName").is_empty() && unsent("/metadata/name") {
            invented.extend(
                [
                    "/metadata/name",
                    "/metadata/labels/kubernetes.io~1metadata.name",
                ]
                .map(str::to_owned),
            );
        }
    }
    match (text(preview, "/apiVersion"), text(preview, "/kind")) {
        ("v1", "Service") => {
            let is_new = |pointer: &str| {
                unsent(pointer)
                    && stored.and_then(|s| s.pointer(pointer)) != preview.pointer(pointer)
            };
            if is_new("/spec/clusterIP") && unsent("/spec/clusterIPs/0") {
                invented.extend(["/spec/clusterIP", "/spec/clusterIPs"].map(str::to_owned));
            }
            invented.extend(
                Some("/spec/healthCheckNodePort")
                    .filter(|pointer| is_new(pointer))
                    .map(str::to_owned),
            );
            let known: Vec<&Value> = stored
                .into_iter()
                .chain([sent])
                .flat_map(|s| items(s, "/spec/ports"))
                .collect();
            for (index, port) in items(preview, "/spec/ports").iter().enumerate() {
                if !known
                    .iter()
                    .any(|other| other.get("nodePort") == port.get("nodePort"))
                {
                    invented.push(format!("/spec/ports/{index}/nodePort"));
                }
            }
        }
        ("batch/v1", "Job")
            if stored.is_none()
                && preview.pointer("/spec/manualSelector") != Some(&json!(true)) =>
        {
            let labels = ["/metadata/labels", "/spec/template/metadata/labels"]
                .into_iter()
                .flat_map(|labels| {
                    JOB_LABELS.map(|key| format!("{labels}/{}", key.replace('/', "~1")))
                });
            invented.extend(
                labels
                    .chain(["/spec/selector".to_owned()])
                    .filter(|pointer| unsent(pointer)),
            );
        }
        _ => {}
    }
    for pointer in invented {
        if let Some((parent, key)) = pointer.rsplit_once('/')
            && let Some(Value::Object(fields)) = preview.pointer_mut(parent)
        {
            fields.remove(&key.replace("~1", "/"));
        }
    }
}

/// Adds to the body of a create what the server would no longer add by itself.
pub(super) fn complete(body: &mut Value, mutated: &Value, stored: Option<&Value>) {
    if stored.is_some() {
        return;
    }
    match (text(mutated, "/apiVersion"), text(mutated, "/kind")) {
        // A rule that copies or changes the token's mount leaves the body naming its volume.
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

//! Defaults that depend on other fields, and what admission and storage add to each kind.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::uncertain_fields::FieldMarker;
use super::{CannotForecast, Release, pod, scalars};
use crate::k8s::admission::NAMESPACE_NAME;
use crate::k8s::image::Image;
use crate::k8s::pointer::text;
use crate::k8s::server_generated::JOB_LABELS;

pub(super) const MODELLED: [&str; 21] = [
    "v1.ConfigMap",
    "v1.Namespace",
    "v1.PersistentVolumeClaim",
    "v1.Pod",
    "v1.Secret",
    "v1.Service",
    "v1.ServiceAccount",
    "apps/v1.DaemonSet",
    "apps/v1.Deployment",
    "apps/v1.ReplicaSet",
    "apps/v1.StatefulSet",
    "autoscaling/v2.HorizontalPodAutoscaler",
    "batch/v1.CronJob",
    "batch/v1.Job",
    "networking.k8s.io/v1.Ingress",
    "networking.k8s.io/v1.NetworkPolicy",
    "policy/v1.PodDisruptionBudget",
    "rbac.authorization.k8s.io/v1.ClusterRole",
    "rbac.authorization.k8s.io/v1.ClusterRoleBinding",
    "rbac.authorization.k8s.io/v1.Role",
    "rbac.authorization.k8s.io/v1.RoleBinding",
];

/// The prefixes of annotations that the server drops, or turns into fields.
const LEGACY_ANNOTATIONS: [&str; 4] = [
    "autoscaling.alpha.kubernetes.io/",
    "deprecated.deployment.",
    "pod.alpha.kubernetes.io/",
    "pod.beta.kubernetes.io/",
];

/// Runs before the fields of one message are walked, and so sees them as they were sent.
pub(super) fn prepare(
    message: &str,
    object: &mut Map<String, Value>,
    marker: &mut FieldMarker,
) -> Result<(), CannotForecast> {
    match message {
        "meta.k8s.io/v1.ObjectMeta"
            if has_annotation(object.get("annotations"), &LEGACY_ANNOTATIONS) =>
        {
            return Err(CannotForecast);
        }
        "v1.PodSpec" => pod::prepare_spec(object, marker),
        "v1.Container" if is_blank(object, "imagePullPolicy") => {
            match scalars::pull_policy(string_field(object, "image")) {
                Some(policy) => set(object, "imagePullPolicy", policy),
                None => marker.mark_field("imagePullPolicy"),
            }
        }
        "v1.Volume"
            if object
                .iter()
                .all(|(name, source)| name == "name" || source.is_null()) =>
        {
            set(object, "emptyDir", Map::new());
        }
        "v1.ServicePort"
            if is_blank(object, "targetPort") || object.get("targetPort") == Some(&json!(0)) =>
        {
            let port = object.get("port").cloned();
            set(object, "targetPort", port);
        }
        "v1.Secret" => merge_string_data(object)?,
        "apps/v1.DeploymentStrategy" | "apps/v1.DaemonSetUpdateStrategy" => {
            let rolls = matches!(string_field(object, "type"), "" | "RollingUpdate");
            let is_unset = object.get("rollingUpdate").is_none_or(Value::is_null);
            match (rolls, is_unset) {
                (true, true) => set(object, "rollingUpdate", Map::new()),
                (false, false) => marker.mark_field("rollingUpdate"),
                _ => {}
            }
        }
        "rbac.authorization.k8s.io/v1.Subject"
            if is_blank(object, "apiGroup")
                && matches!(string_field(object, "kind"), "User" | "Group") =>
        {
            set(object, "apiGroup", "rbac.authorization.k8s.io");
        }
        _ => {}
    }
    Ok(())
}

/// For offline commands: gives what `prepare` left uncertain its most likely value.
pub(super) fn guess(message: &str, object: &mut Map<String, Value>) {
    if message == "v1.Container" && is_blank(object, "imagePullPolicy") {
        // The image has no tag or `latest`. That means `Always` only if the server can parse it.
        let policy = match Image::parse(string_field(object, "image")) {
            Ok(_) => "Always",
            Err(_) => "IfNotPresent",
        };
        set(object, "imagePullPolicy", policy);
    }
}

/// On failure the Secret is left as it was.
fn merge_string_data(secret: &mut Map<String, Value>) -> Result<(), CannotForecast> {
    let encode = |(key, value): (&String, &Value)| {
        let text = value.as_str().ok_or(CannotForecast)?;
        Ok((key.clone(), BASE64_STANDARD.encode(text).into()))
    };
    let encoded: Map<String, Value> = match secret.get("stringData") {
        None => return Ok(()),
        Some(Value::Null) => Map::new(),
        Some(Value::Object(plain)) => plain.iter().map(encode).collect::<Result<_, _>>()?,
        Some(_) => return Err(CannotForecast),
    };
    match secret.entry("data").or_insert(Value::Null) {
        Value::Object(data) => data.extend(encoded),
        data @ Value::Null => *data = encoded.into(),
        _ => return Err(CannotForecast),
    }
    secret.remove("stringData");
    Ok(())
}

/// Runs on the whole object, once it has its defaults.
pub(super) fn finish(
    kind: &str,
    object: &mut Value,
    of_pod: (pod::Admission<'_>, Release),
    marker: &mut FieldMarker,
) -> Result<(), CannotForecast> {
    let part = |name: &str| object.get(name).ok_or(CannotForecast);
    match kind {
        "v1.Pod" => pod::admit(object, of_pod, marker)?,
        "batch/v1.Job" => job(part("metadata")?, part("spec")?, marker),
        "v1.PersistentVolumeClaim" => {
            marker.beneath("metadata", |marker| marker.mark_field("finalizers"))
        }
        "apps/v1.DaemonSet" => {
            let metadata = part("metadata")?;
            let generation = ["deprecated.daemonset.template.generation"];
            marker.beneath("metadata", |marker| {
                marker.mark_keys(metadata, "annotations", &generation)
            });
        }
        "v1.Namespace" => {
            let name = object.pointer("/metadata/name").ok_or(CannotForecast)?;
            let label = json!({"metadata": {"labels": {NAMESPACE_NAME: name}}});
            json_patch::merge(object, &label);
        }
        _ => {}
    }
    Ok(())
}

fn job(metadata: &Value, spec: &Value, marker: &mut FieldMarker) {
    marker.beneath("metadata", |marker| {
        marker.mark_absent(metadata, &["labels"])
    });
    marker.beneath("spec", |marker| {
        let filled = [
            "backoffLimit",
            "completionMode",
            "completions",
            "manualSelector",
            "parallelism",
            "suspend",
        ];
        marker.mark_absent(spec, &filled);
        marker.mark_field("podReplacementPolicy");
        marker.mark_field("selector");
        let template = spec.pointer("/template/metadata").unwrap_or(&Value::Null);
        marker.beneath("template", |marker| {
            marker.beneath("metadata", |marker| {
                marker.mark_keys(template, "labels", &JOB_LABELS)
            });
        });
    });
}

pub(super) fn has_annotation(annotations: Option<&Value>, prefixes: &[&str]) -> bool {
    let mut keys = annotations
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(Map::keys);
    keys.any(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)))
}

pub(super) fn string_field<'a>(object: &'a Map<String, Value>, name: &str) -> &'a str {
    object.get(name).map_or("", |value| text(value, ""))
}

fn is_blank(object: &Map<String, Value>, name: &str) -> bool {
    object
        .get(name)
        .is_none_or(|value| value.is_null() || value == "")
}

pub(super) fn set(object: &mut Map<String, Value>, name: &str, value: impl Into<Value>) {
    object.insert(name.to_owned(), value.into());
}

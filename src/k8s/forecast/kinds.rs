//! Defaults that depend on other fields, and what admission and storage add to each kind.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::uncertain_fields::Notes;
use super::{Unforeseen, leaves};
use crate::k8s::image::Image;
use crate::k8s::pointer::{items, text};

pub(super) const MODELLED: [&str; 20] = [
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

/// The labels by which a Job finds its Pods.
pub(crate) const JOB_LABELS: [&str; 4] = [
    "controller-uid",
    "job-name",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-name",
];

/// Annotations that the server drops, or turns into fields.
const FIELDS_IN_DISGUISE: [&str; 3] = [
    "deprecated.deployment.",
    "pod.alpha.kubernetes.io/",
    "pod.beta.kubernetes.io/",
];

/// Runs before the fields of one message are walked, and so sees them as they were sent.
pub(super) fn prepare(
    message: &str,
    object: &mut Map<String, Value>,
    notes: &mut Notes,
) -> Result<(), Unforeseen> {
    match message {
        "meta.k8s.io/v1.ObjectMeta"
            if has_annotation(object.get("annotations"), &FIELDS_IN_DISGUISE) =>
        {
            return Err(Unforeseen);
        }
        "v1.PodSpec" => pod_spec(object, notes),
        "v1.Container" if is_blank(object, "imagePullPolicy") => {
            match leaves::pull_policy(word(object, "image")) {
                Some(policy) => set(object, "imagePullPolicy", policy),
                None => notes.mark_field("imagePullPolicy"),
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
            let rolls = matches!(word(object, "type"), "" | "RollingUpdate");
            match (
                rolls,
                object.get("rollingUpdate").is_none_or(Value::is_null),
            ) {
                (true, true) => set(object, "rollingUpdate", Map::new()),
                (false, false) => notes.mark_field("rollingUpdate"),
                _ => {}
            }
        }
        "rbac.authorization.k8s.io/v1.Subject"
            if is_blank(object, "apiGroup") && matches!(word(object, "kind"), "User" | "Group") =>
        {
            set(object, "apiGroup", "rbac.authorization.k8s.io");
        }
        _ => {}
    }
    Ok(())
}

/// Fills in what `prepare` is not sure of with what is most likely.
pub(super) fn guess(message: &str, object: &mut Map<String, Value>) {
    if message == "v1.Container" && is_blank(object, "imagePullPolicy") {
        // What is left has no tag or `latest`, which count only in a reference that can be read.
        let policy = match Image::parse(word(object, "image")) {
            Ok(_) => "Always",
            Err(_) => "IfNotPresent",
        };
        set(object, "imagePullPolicy", policy);
    }
}

fn pod_spec(spec: &mut Map<String, Value>, notes: &mut Notes) {
    // Two names for one field, of which the newer wins.
    let names = ["serviceAccountName", "serviceAccount"];
    if let Some(account) = names
        .into_iter()
        .map(|name| word(spec, name))
        .find(|name| !name.is_empty())
    {
        let account = account.to_owned();
        names
            .into_iter()
            .for_each(|name| set(spec, name, account.clone()));
    }
    let grace = spec
        .get("terminationGracePeriodSeconds")
        .and_then(Value::as_i64);
    if grace.is_some_and(i64::is_negative) {
        notes.mark_field("terminationGracePeriodSeconds");
    }
    if spec.get("hostNetwork") == Some(&Value::Bool(true)) {
        each_container(
            |list| spec.get(list),
            notes,
            |container, notes| {
                if container.get("ports").is_some() {
                    notes.mark_field("ports");
                }
            },
        );
    }
}

/// On failure the Secret is left as it was.
fn merge_string_data(secret: &mut Map<String, Value>) -> Result<(), Unforeseen> {
    let encode = |(key, value): (&String, &Value)| {
        let text = value.as_str().ok_or(Unforeseen)?;
        Ok((key.clone(), BASE64_STANDARD.encode(text).into()))
    };
    let encoded: Map<String, Value> = match secret.get("stringData") {
        None => return Ok(()),
        Some(Value::Null) => Map::new(),
        Some(Value::Object(plain)) => plain.iter().map(encode).collect::<Result<_, _>>()?,
        Some(_) => return Err(Unforeseen),
    };
    match secret.entry("data").or_insert(Value::Null) {
        Value::Object(data) => data.extend(encoded),
        data @ Value::Null => *data = encoded.into(),
        _ => return Err(Unforeseen),
    }
    secret.remove("stringData");
    Ok(())
}

/// Runs on the whole object, once it has its defaults.
pub(super) fn finish(kind: &str, object: &mut Value, notes: &mut Notes) -> Result<(), Unforeseen> {
    let part = |name: &str| object.get(name).ok_or(Unforeseen);
    match kind {
        "v1.Pod" => pod(part("metadata")?, part("spec")?, notes)?,
        "batch/v1.Job" => job(part("metadata")?, part("spec")?, notes),
        "v1.PersistentVolumeClaim" => {
            notes.beneath("metadata", |notes| notes.mark_field("finalizers"))
        }
        "apps/v1.DaemonSet" => {
            let (metadata, generation) = (
                part("metadata")?,
                ["deprecated.daemonset.template.generation"],
            );
            notes.beneath("metadata", |notes| {
                notes.mark_keys(metadata, "annotations", &generation)
            });
        }
        "v1.Namespace" => {
            let name = object.pointer("/metadata/name").ok_or(Unforeseen)?;
            let label = json!({"metadata": {"labels": {"kubernetes.io/metadata.name": name}}});
            json_patch::merge(object, &label);
        }
        _ => {}
    }
    Ok(())
}

/// Covers every admission plugin in the server's tree, enabled by default or not.
fn pod(metadata: &Value, spec: &Value, notes: &mut Notes) -> Result<(), Unforeseen> {
    // The server keeps these annotations and the fields in step, both ways.
    if has_annotation(metadata.get("annotations"), &["container.apparmor."]) {
        return Err(Unforeseen);
    }
    notes.beneath("metadata", |notes| {
        // A Pod that is born on a node gets that node's topology labels.
        if spec.get("nodeName").is_some() {
            notes.mark_field("labels");
        }
        notes.mark_additions(metadata, "annotations");
        notes.mark_keys(metadata, "annotations", &["kubernetes.io/limit-ranger"]);
    });
    notes.beneath("spec", |notes| {
        for name in [
            "overhead",
            "preemptionPolicy",
            "priority",
            "tolerations",
            "volumes",
        ] {
            notes.mark_field(name);
        }
        let filled = [
            "enableServiceLinks",
            "imagePullSecrets",
            "priorityClassName",
            "serviceAccount",
            "serviceAccountName",
        ];
        mark_absent(spec, &filled, notes);
        notes.mark_additions(spec, "nodeSelector");
        each_container(
            |list| spec.get(list),
            notes,
            |container, notes| {
                for name in ["imagePullPolicy", "resizePolicy", "volumeMounts"] {
                    notes.mark_field(name);
                }
                let resources = container.get("resources").unwrap_or(&Value::Null);
                notes.beneath("resources", |notes| {
                    notes.mark_additions(resources, "limits");
                    notes.mark_additions(resources, "requests");
                });
            },
        );
    });
    Ok(())
}

fn job(metadata: &Value, spec: &Value, notes: &mut Notes) {
    notes.beneath("metadata", |notes| {
        mark_absent(metadata, &["labels"], notes)
    });
    notes.beneath("spec", |notes| {
        let filled = [
            "backoffLimit",
            "completionMode",
            "completions",
            "manualSelector",
            "parallelism",
            "suspend",
        ];
        mark_absent(spec, &filled, notes);
        notes.mark_field("podReplacementPolicy");
        notes.mark_field("selector");
        let template = spec.pointer("/template/metadata").unwrap_or(&Value::Null);
        notes.beneath("template", |notes| {
            notes.beneath("metadata", |notes| {
                notes.mark_keys(template, "labels", &JOB_LABELS)
            });
        });
    });
}

fn mark_absent(parent: &Value, names: &[&'static str], notes: &mut Notes) {
    for name in names.iter().filter(|name| parent.get(name).is_none()) {
        notes.mark_field(name);
    }
}

fn each_container<'a>(
    field: impl Fn(&str) -> Option<&'a Value>,
    notes: &mut Notes,
    visit: impl Fn(&Value, &mut Notes),
) {
    for list in ["containers", "initContainers"] {
        let containers = field(list).map_or(&[][..], |list| items(list, ""));
        for (index, container) in containers.iter().enumerate() {
            notes.beneath(list, |notes| {
                notes.beneath(index, |notes| visit(container, notes))
            });
        }
    }
}

fn has_annotation(annotations: Option<&Value>, prefixes: &[&str]) -> bool {
    let mut keys = annotations
        .and_then(Value::as_object)
        .into_iter()
        .flat_map(Map::keys);
    keys.any(|key| prefixes.iter().any(|prefix| key.starts_with(prefix)))
}

fn word<'a>(object: &'a Map<String, Value>, name: &str) -> &'a str {
    object.get(name).map_or("", |value| text(value, ""))
}

fn is_blank(object: &Map<String, Value>, name: &str) -> bool {
    object
        .get(name)
        .is_none_or(|value| value.is_null() || value == "")
}

fn set(object: &mut Map<String, Value>, name: &str, value: impl Into<Value>) {
    object.insert(name.to_owned(), value.into());
}

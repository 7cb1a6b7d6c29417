//! A HorizontalPodAutoscaler between `autoscaling/v1` and `autoscaling/v2`.
//!
//! v1 has a field for CPU utilization only. The server keeps the rest of v2 in annotations, as JSON.

use serde_json::{Map, Value, json};

use crate::k8s::pointer::{items, remove, text, unescape};

const METRICS: &str = "/metadata/annotations/autoscaling.alpha.kubernetes.io~1metrics";
const CURRENT_METRICS: &str =
    "/metadata/annotations/autoscaling.alpha.kubernetes.io~1current-metrics";
const CONDITIONS: &str = "/metadata/annotations/autoscaling.alpha.kubernetes.io~1conditions";
const BEHAVIOR: &str = "/metadata/annotations/autoscaling.alpha.kubernetes.io~1behavior";
const TARGET_CPU: &str = "/spec/targetCPUUtilizationPercentage";
const CURRENT_CPU: &str = "/status/currentCPUUtilizationPercentage";

/// For each source of a metric, its fields in v1 and in v2. `*` is `target` in a spec, and
/// `current` in a status.
#[rustfmt::skip]
const FIELDS: [(&str, &[(&str, &str)]); 5] = [
    ("object", &[("target", "describedObject"), NAME, SELECTOR, VALUE, ("averageValue", "*/averageValue")]),
    ("pods", &[NAME, SELECTOR, AVERAGE]),
    ("resource", &[UTILIZATION, AVERAGE]),
    ("containerResource", &[UTILIZATION, AVERAGE]),
    ("external", &[NAME, ("metricSelector", "metric/selector"), VALUE, AVERAGE]),
];
const NAME: (&str, &str) = ("metricName", "metric/name");
const SELECTOR: (&str, &str) = ("selector", "metric/selector");
const VALUE: (&str, &str) = ("*Value", "*/value");
const AVERAGE: (&str, &str) = ("*AverageValue", "*/averageValue");
const UTILIZATION: (&str, &str) = ("*AverageUtilization", "*/averageUtilization");

pub(crate) fn to_v2(mut scaler: Value) -> Value {
    let mut annotated = |pointer| -> Option<Value> {
        serde_json::from_str(remove(&mut scaler, pointer)?.as_str()?).ok()
    };
    let [others, current, conditions, behavior] =
        [METRICS, CURRENT_METRICS, CONDITIONS, BEHAVIOR].map(&mut annotated);
    let cpu = remove(&mut scaler, TARGET_CPU).map(|percentage| {
        json!({"type": "Resource", "resource": {"name": "cpu", "targetAverageUtilization": percentage}})
    });
    let others = items(others.as_ref().unwrap_or_default(), "")
        .iter()
        .cloned();
    let metrics = Vec::from_iter(
        others
            .chain(cpu)
            .map(|it| with_target_type(metric_to_v2(it, "target"))),
    );
    insert(&mut scaler, "/spec/metrics", non_empty(metrics));
    let behavior = behavior.map(|it| change_key_case(it, char::to_ascii_lowercase));
    insert(&mut scaler, "/spec/behavior", behavior);

    let cpu = remove(&mut scaler, CURRENT_CPU).map(|percentage| {
        json!([{"type": "Resource", "resource": {"name": "cpu", "currentAverageUtilization": percentage}}])
    });
    let current = current.or(cpu).unwrap_or_default();
    let current = (items(&current, "").iter()).map(|it| metric_to_v2(it.clone(), "current"));
    let current = non_empty(current.collect()).unwrap_or_default();
    insert(&mut scaler, "/status/currentMetrics", Some(current));
    insert(&mut scaler, "/status/conditions", conditions);
    // v1 always shows this count, and v2 leaves out a zero.
    let replicas = remove(&mut scaler, "/status/currentReplicas").filter(|count| count != 0);
    insert(&mut scaler, "/status/currentReplicas", replicas);
    let annotations =
        remove(&mut scaler, "/metadata/annotations").filter(|left| *left != json!({}));
    insert(&mut scaler, "/metadata/annotations", annotations);
    scaler
}

pub(crate) fn to_v1(mut scaler: Value) -> Value {
    let mut in_v1 = |pointer, role| {
        let metrics = remove(&mut scaler, pointer).unwrap_or_default();
        Vec::from_iter((items(&metrics, "").iter()).map(|it| metric_to_v1(it.clone(), role)))
    };
    let mut metrics = in_v1("/spec/metrics", "target");
    let current = in_v1("/status/currentMetrics", "current");
    let cpu = |metric: &Value, role: &str| {
        let percentage = metric.pointer(&format!("/resource/{role}AverageUtilization"));
        percentage
            .filter(|_| text(metric, "/resource/name") == "cpu")
            .cloned()
    };
    insert(
        &mut scaler,
        TARGET_CPU,
        metrics.iter().find_map(|it| cpu(it, "target")),
    );
    insert(
        &mut scaler,
        CURRENT_CPU,
        current.iter().rev().find_map(|it| cpu(it, "current")),
    );
    metrics.retain(|metric| cpu(metric, "target").is_none());
    let behavior = remove(&mut scaler, "/spec/behavior").map(with_default_behavior);
    for (pointer, value) in [
        (METRICS, non_empty(metrics)),
        (CURRENT_METRICS, non_empty(current)),
        (CONDITIONS, remove(&mut scaler, "/status/conditions")),
        (
            BEHAVIOR,
            behavior.map(|it| change_key_case(it, char::to_ascii_uppercase)),
        ),
    ] {
        insert(&mut scaler, pointer, value.map(|it| it.to_string().into()));
    }
    let replicas = remove(&mut scaler, "/status/currentReplicas");
    insert(
        &mut scaler,
        "/status/currentReplicas",
        replicas.or(Some(0.into())),
    );
    scaler
}

/// Each field's pointer in v1 and in v2.
fn pointers(role: &str) -> impl Iterator<Item = [String; 2]> {
    FIELDS.iter().flat_map(move |(source, fields)| {
        let pointer = move |field: &str| format!("/{source}/{}", field.replace('*', role));
        fields
            .iter()
            .map(move |(v1, v2)| [pointer(v1), pointer(v2)])
    })
}

fn metric_to_v2(mut metric: Value, role: &str) -> Value {
    for [v1, v2] in pointers(role) {
        let value = remove(&mut metric, &v1);
        insert(&mut metric, &v2, value);
    }
    metric
}

fn metric_to_v1(mut metric: Value, role: &str) -> Value {
    // All are taken first, since an object metric's `target` means something else in v1.
    let values = Vec::from_iter(pointers(role).map(|[v1, v2]| (v1, remove(&mut metric, &v2))));
    for (source, _) in FIELDS {
        remove(&mut metric, &format!("/{source}/metric"));
        remove(&mut metric, &format!("/{source}/{role}"));
    }
    for (pointer, value) in values {
        insert(&mut metric, &pointer, value);
    }
    metric
}

/// v2 names the sort of target that v1 implies.
fn with_target_type(mut metric: Value) -> Value {
    for (source, _) in FIELDS {
        if let Some(Value::Object(target)) = metric.pointer_mut(&format!("/{source}/target")) {
            let has = |field| target.contains_key(field);
            let sort = match source {
                _ if has("averageUtilization") => "Utilization",
                "object" if !has("averageValue") => "Value",
                "external" if has("value") => "Value",
                _ => "AverageValue",
            };
            target.insert("type".to_owned(), sort.into());
        }
    }
    metric
}

/// The server completes a `behavior` only in v2, and a rule may have set a part of one.
fn with_default_behavior(behavior: Value) -> Value {
    let policy = |sort, value| json!({"type": sort, "value": value, "periodSeconds": 15});
    let mut whole = json!({
        "scaleUp": {"stabilizationWindowSeconds": 0, "selectPolicy": "Max", "policies": [policy("Pods", 4), policy("Percent", 100)]},
        "scaleDown": {"selectPolicy": "Max", "policies": [policy("Percent", 100)]},
    });
    json_patch::merge(&mut whole, &behavior);
    whole
}

/// The annotation of `behavior` spells its keys as Go does, and has nulls for what is unset.
fn change_key_case(value: Value, first_letter: fn(&char) -> char) -> Value {
    match value {
        Value::Array(items) => items
            .into_iter()
            .map(|it| change_key_case(it, first_letter))
            .collect(),
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, field)| !field.is_null());
            let renamed = set.map(|(name, field)| {
                let mut letters = name.chars();
                let first = letters.next().as_ref().map(first_letter);
                let name = String::from_iter(first.into_iter().chain(letters));
                (name, change_key_case(field, first_letter))
            });
            renamed.collect()
        }
        scalar => scalar,
    }
}

fn non_empty(items: Vec<Value>) -> Option<Value> {
    (!items.is_empty()).then(|| items.into())
}

/// Makes the maps on the way.
fn insert(object: &mut Value, pointer: &str, value: Option<Value>) {
    let Some(value) = value else { return };
    let place = pointer.split('/').skip(1).try_fold(object, |parent, name| {
        let entry = parent.as_object_mut()?.entry(unescape(name));
        Some(entry.or_insert_with(|| Map::new().into()))
    });
    if let Some(place) = place {
        *place = value;
    }
}

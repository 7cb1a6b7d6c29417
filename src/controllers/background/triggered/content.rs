//! Tells a real difference between objects from what the server or a bystander adds.

use serde_json::Value;

use super::super::writer::MANAGERS;
use crate::k8s::managed_fields::writers;
use crate::k8s::pointer::{remove, text};
use crate::k8s::quantity::Quantity;
use crate::k8s::support::digest;

/// What changes without anybody writing the object itself.
const BOOKKEEPING: [&str; 4] = [
    "/status",
    "/metadata/managedFields",
    "/metadata/resourceVersion",
    "/metadata/generation",
];
/// Taking these from their controllers would skip a clean-up.
const KEPT: [&str; 2] = ["finalizers", "ownerReferences"];

pub(super) fn without_bookkeeping(object: &Value) -> Value {
    let mut object = object.clone();
    for pointer in BOOKKEEPING {
        remove(&mut object, pointer);
    }
    object
}

/// Equal for versions of an object that differ only in their status.
pub(super) fn content_digest(object: &Value) -> u64 {
    digest(without_bookkeeping(object))
}

/// Whether `live` has all that `wanted` has, allowing for the server's defaults and spellings.
pub(super) fn has_all_of(live: &Value, wanted: &Value) -> bool {
    use base64::Engine;
    let mut wanted = without_bookkeeping(wanted);
    if text(&wanted, "/kind") == "Secret"
        && let Some(Value::Object(texts)) = remove(&mut wanted, "/stringData")
    {
        let encode = |value: Value| {
            base64::engine::general_purpose::STANDARD.encode(value.as_str().unwrap_or_default())
        };
        let data = Value::from_iter(texts.into_iter().map(|(key, it)| (key, encode(it))));
        json_patch::merge(&mut wanted, &Value::from_iter([("data", data)]));
    }
    for key in KEPT {
        remove(&mut wanted, &format!("/metadata/{key}"));
    }
    contains(live, &wanted, false)
}

fn contains(live: &Value, wanted: &Value, is_quantity: bool) -> bool {
    const QUANTITIES: [&str; 7] = [
        "hard",
        "limits",
        "requests",
        "default",
        "defaultRequest",
        "min",
        "max",
    ];
    let quantity = |value: &Value| match value {
        Value::String(text) => Quantity::parse(text),
        other => Quantity::from_f64(other.as_f64()?),
    };
    match (live, wanted) {
        (_, Value::Null) => true,
        (Value::Object(_) | Value::Null, Value::Object(fields)) => {
            fields.iter().all(|(key, it)| {
                let is_quantity = is_quantity || QUANTITIES.contains(&key.as_str());
                contains(live.get(key).unwrap_or(&Value::Null), it, is_quantity)
            })
        }
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len()
                && (live.iter().zip(wanted)).all(|(live, it)| contains(live, it, is_quantity))
        }
        // The server leaves an empty list out.
        (Value::Null, Value::Array(wanted)) => wanted.is_empty(),
        _ => {
            live == wanted
                || is_quantity && quantity(live).is_some_and(|it| Some(it) == quantity(wanted))
        }
    }
}

/// Whether somebody else has set a label, or a field outside the metadata. Annotations do not
/// count, since controllers and GitOps tools keep their notes there, and would put them back.
pub(super) fn has_foreign_fields(live: &Value) -> bool {
    let is_content = |(key, fields): (&String, &Value)| match key.as_str() {
        "f:metadata" => fields.get("f:labels").is_some(),
        other => other != "f:status",
    };
    // What was there at our last write is what we wanted.
    let is_ours = |entry: &&Value| MANAGERS.contains(&text(entry, "/manager"));
    let ours = writers(live)
        .filter(is_ours)
        .map(|it| text(it, "/time"))
        .max();
    (writers(live).filter(|entry| !is_ours(entry) && Some(text(entry, "/time")) >= ours))
        .filter_map(|entry| entry.get("fieldsV1")?.as_object())
        .any(|fields| fields.iter().any(is_content))
}

/// `wanted`, as a write that succeeds only on this version of `live`.
pub(super) fn pinned(mut wanted: Value, live: &Value, replaces: bool) -> Value {
    let Some(Value::Object(metadata)) = wanted.get_mut("metadata") else {
        return wanted;
    };
    let field = |key: &str| live.get("metadata")?.get(key).cloned();
    for key in ["uid", "resourceVersion"] {
        metadata.extend(field(key).map(|value| (key.to_owned(), value)));
    }
    for key in KEPT.into_iter().filter(|_| replaces) {
        let Some(Value::Array(mut all)) = field(key) else {
            continue;
        };
        let own = metadata.get(key).and_then(Value::as_array);
        let is_same = |a: &Value, b: &Value| a.get("uid").unwrap_or(a) == b.get("uid").unwrap_or(b);
        for item in own.into_iter().flatten() {
            all.retain(|other| !is_same(other, item));
            all.push(item.clone());
        }
        metadata.insert(key.to_owned(), all.into());
    }
    wanted
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_and_spellings_are_no_difference() {
        let live = json!({"kind": "Secret", "type": "Opaque", "data": {"a": "Yg==", "n": "1"},
            "spec": {"hard": {"cpu": "1"}, "ports": [{"port": 1, "protocol": "TCP"}]}});
        for (wanted, holds) in [
            (json!({"kind": "Secret", "stringData": {"a": "b"}}), true),
            (json!({"kind": "Secret", "stringData": {"a": "c"}}), false),
            (
                json!({"spec": {"hard": {"cpu": "1000m"}, "ingress": []}}),
                true,
            ),
            (
                json!({"spec": {"hard": {"cpu": 1}, "ports": [{"port": 1}]}}),
                true,
            ),
            (json!({"spec": {"hard": {"cpu": 2}}}), false),
            (json!({"spec": {"ports": []}}), false),
            (json!({"data": {"n": "1000m"}}), false),
            (json!({"data": {"gone": ""}}), false),
        ] {
            assert_eq!(has_all_of(&live, &wanted), holds, "{wanted}");
        }
    }

    #[test]
    fn a_replacement_keeps_the_finalizers_of_others() {
        let live =
            json!({"metadata": {"uid": "u", "resourceVersion": "7", "finalizers": ["a", "b"]}});
        let wanted = json!({"metadata": {"finalizers": ["b", "c"]}});
        let expected = json!({"uid": "u", "resourceVersion": "7", "finalizers": ["a", "b", "c"]});
        assert_eq!(pinned(wanted, &live, true)["metadata"], expected);
    }
}

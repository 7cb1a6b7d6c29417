//! The server-side applies whose outcome does not depend on who owns which field.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::k8s::openapi::Shape;
use crate::k8s::patch::carry::identity;
use crate::k8s::pointer::{items, text};

const LAST_APPLIED: &str =
    "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration";

/// Whether the server applies the configuration literally, with no special case.
pub(super) fn is_plain(configuration: &Value, manager: &str) -> bool {
    !is_migrated(configuration, manager) && has_plain_values(configuration)
}

/// For kubectl the server rewrites this annotation, and takes over the fields that it names.
fn is_migrated(object: &Value, manager: &str) -> bool {
    manager == "kubectl" && object.pointer(LAST_APPLIED).is_some()
}

/// A null claims a field and clears it, in ways that depend on its owners.
fn has_plain_values(value: &Value) -> bool {
    let is_member_plain = |(key, value): (&String, &Value)| match key.as_str() {
        // Go clients write these, and the server ignores them.
        "creationTimestamp" if value.is_null() => true,
        // YAML's merge key.
        "<<" => false,
        _ => has_plain_values(value),
    };
    match value {
        Value::Object(fields) => fields.iter().all(is_member_plain),
        Value::Array(items) => items.iter().all(has_plain_values),
        scalar => !scalar.is_null(),
    }
}

/// Whether the apply removes nothing and reorders nothing, by each of `shapes` alike.
pub(super) fn only_overlays(
    stored: &Value,
    configuration: &Value,
    manager: &str,
    shapes: [Shape<'_>; 2],
) -> bool {
    let own = items(stored, "/metadata/managedFields")
        .iter()
        .filter(|entry| {
            (
                text(entry, "/manager"),
                text(entry, "/operation"),
                text(entry, "/subresource"),
            ) == (manager, "Apply", "")
        });
    let keeps_all = |entry: &Value| {
        entry.get("apiVersion") == stored.get("apiVersion")
            && entry
                .get("fieldsV1")
                .is_some_and(|owned| names_all(owned, configuration, shapes[0]))
    };
    !is_migrated(stored, manager)
        && is_plain(configuration, manager)
        && lines_up(stored, configuration, shapes)
        && own.into_iter().all(keeps_all)
}

/// Whether `configuration` still names each field of the set `owned`.
fn names_all(owned: &Value, configuration: &Value, shape: Shape<'_>) -> bool {
    let Some(members) = owned.as_object() else {
        return false;
    };
    // A map that was owned empty, and now has members, is removed and put together again.
    if members.is_empty() {
        let has_members = configuration
            .as_object()
            .is_some_and(|fields| !fields.is_empty());
        return !has_members || shape.is_atomic();
    }
    let keyed = |keys| {
        items(configuration, "")
            .iter()
            .map(move |item| (identity(item, keys, shape), item))
    };
    let listed: HashMap<Value, &Value> = shape.list_keys().into_iter().flat_map(keyed).collect();
    members
        .iter()
        .all(|(member, owned)| match member.split_once(':') {
            None => member == ".",
            Some(("f", name)) => configuration
                .get(name)
                .is_some_and(|value| names_all(owned, value, shape.field(name))),
            Some(("k" | "v", json)) => {
                let found = serde_json::from_str(json)
                    .ok()
                    .and_then(|wanted: Value| listed.get(&wanted));
                found.is_some_and(|item| names_all(owned, item, shape.item()))
            }
            Some(_) => false,
        })
}

/// Whether each merged list is applied with the very items that it has, in their order.
fn lines_up(
    stored: &Value,
    configuration: &Value,
    shapes @ [shape, other]: [Shape<'_>; 2],
) -> bool {
    const MAX_ITEMS: usize = 500;
    match (stored, configuration) {
        (Value::Object(stored), Value::Object(applied)) => {
            shape.is_atomic() == other.is_atomic()
                && (shape.is_atomic()
                    || applied.iter().all(|(name, value)| {
                        let beneath = shapes.map(|shape| shape.field(name));
                        stored
                            .get(name)
                            .is_none_or(|stored| lines_up(stored, value, beneath))
                    }))
        }
        (Value::Array(stored), Value::Array(applied)) => {
            shape.list_keys() == other.list_keys()
                && shape.list_keys().is_none_or(|keys| {
                    let ids = |items: &[Value]| {
                        items
                            .iter()
                            .map(|item| identity(item, keys, shape))
                            .collect::<Vec<_>>()
                    };
                    let old = ids(stored);
                    old.len() <= MAX_ITEMS
                        && old == ids(applied)
                        && old.iter().collect::<HashSet<_>>().len() == old.len()
                        && stored
                            .iter()
                            .zip(applied)
                            .all(|(a, b)| lines_up(a, b, shapes.map(Shape::item)))
                })
        }
        (Value::Object(_) | Value::Array(_), _) | (_, Value::Object(_) | Value::Array(_)) => false,
        _ => true,
    }
}

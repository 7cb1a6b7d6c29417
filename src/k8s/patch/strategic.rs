//! Applies a caller's strategic merge patch as kube-apiserver does, list order included.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;

use serde_json::{Map, Value};

use super::PatchError;
use super::carry::identity;
use crate::k8s::openapi::Shape;

pub(crate) const DIRECTIVE: &str = "$patch";
pub(crate) const RETAIN_KEYS: &str = "$retainKeys";
pub(crate) const SET_ORDER: &str = "$setElementOrder/";
const DELETE_MEMBERS: &str = "$deleteFromPrimitiveList/";

pub(crate) fn apply(original: Value, patch: &Value, shape: Shape<'_>) -> Result<Value, PatchError> {
    match (original, patch) {
        (original, Value::Object(patch)) => {
            let original = match original {
                Value::Object(fields) if !shape.is_replaced() => fields,
                _ => Map::new(),
            };
            merge_map(original, patch, shape).map(Value::Object)
        }
        (original, Value::Array(patch)) => {
            merge_list(original, patch, None, shape).map(Value::Array)
        }
        _ => Ok(patch.clone()),
    }
}

fn directive(value: &Value) -> Option<&str> {
    value.get(DIRECTIVE)?.as_str()
}

fn merge_map(
    mut fields: Map<String, Value>,
    patch: &Map<String, Value>,
    shape: Shape<'_>,
) -> Result<Map<String, Value>, PatchError> {
    match patch.get(DIRECTIVE).map(Value::as_str) {
        None => {}
        Some(Some("replace")) => fields.clear(),
        Some(Some("delete")) => return Ok(Map::new()),
        Some(_) => {
            return Err(PatchError::Malformed(format!(
                "{DIRECTIVE} in a map is replace or delete"
            )));
        }
    }
    if let Some(Value::Array(kept)) = patch.get(RETAIN_KEYS) {
        let kept: HashSet<&str> = kept.iter().filter_map(Value::as_str).collect();
        fields.retain(|key, _| kept.contains(key.as_str()));
    }
    for (key, value) in patch {
        let listed = value.as_array().map(Vec::as_slice).unwrap_or_default();
        if let Some(name) = key.strip_prefix(SET_ORDER) {
            let changes = patch.get(name).and_then(Value::as_array);
            let original = fields.remove(name);
            if original.is_some() || changes.is_some() {
                let (original, changes) = (
                    original.unwrap_or_default(),
                    changes.map_or(&[][..], Vec::as_slice),
                );
                let merged = merge_list(original, changes, Some(listed), shape.field(name))?;
                fields.insert(name.to_owned(), Value::Array(merged));
            }
        } else if let Some(name) = key.strip_prefix(DELETE_MEMBERS) {
            if let Some(Value::Array(members)) = fields.get_mut(name) {
                members.retain(|member| !listed.contains(member));
            }
        } else if value.is_null() {
            fields.remove(key);
        } else if key != DIRECTIVE
            && key != RETAIN_KEYS
            && !patch.contains_key(&format!("{SET_ORDER}{key}"))
        {
            let merged = match fields.remove(key) {
                Some(original) if discriminant(&original) == discriminant(value) => {
                    Some(apply(original, value, shape.field(key))?)
                }
                _ => inserted(value),
            };
            fields.extend(merged.map(|merged| (key.clone(), merged)));
        }
    }
    Ok(fields)
}

/// A new value, less its nulls and each map that has a directive, as the server inserts it.
/// List items that share a key stay apart, as a TCP and a UDP port must.
fn inserted(value: &Value) -> Option<Value> {
    match value {
        Value::Object(fields) if fields.contains_key(DIRECTIVE) => None,
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            let kept = set.filter_map(|(key, value)| Some((key.clone(), inserted(value)?)));
            Some(Value::Object(kept.collect()))
        }
        Value::Array(items) => Some(items.iter().filter_map(inserted).collect()),
        scalar => Some(scalar.clone()),
    }
}

/// The index of the first item with each identity.
pub(super) fn positions<'a>(
    items: impl IntoIterator<Item = &'a Value>,
    identify: impl Fn(&Value) -> String,
) -> HashMap<String, usize> {
    let mut found = HashMap::new();
    for (position, item) in items.into_iter().enumerate() {
        found.entry(identify(item)).or_insert(position);
    }
    found
}

fn merge_list(
    original: Value,
    patch: &[Value],
    order: Option<&[Value]>,
    shape: Shape<'_>,
) -> Result<Vec<Value>, PatchError> {
    // A new list is only put in order.
    let (mut items, is_new) = match original {
        Value::Array(items) => (items, false),
        _ => (Vec::new(), true),
    };
    let (special, changes): (Vec<&Value>, Vec<&Value>) =
        patch.iter().partition(|item| directive(item).is_some());
    let replaces = special
        .iter()
        .any(|item| directive(item) == Some("replace"));
    let Some(keys) = shape.strategic_keys().filter(|_| !replaces) else {
        let only_orders = patch.is_empty() && order.is_some();
        return Ok(if only_orders {
            items
        } else {
            changes.into_iter().cloned().collect()
        });
    };
    let identify = |item: &Value| identity(item, keys, shape).to_string();
    let deleted = positions(special, identify);
    items.retain(|item| !deleted.contains_key(&identify(item)));
    let stored_order = positions(&items, identify);
    let mut places = stored_order.clone();
    for change in &changes {
        if let Some(key) = keys.iter().find(|key| change.get(key).is_none()) {
            return Err(PatchError::Malformed(format!(
                "a list item lacks its merge key {key:?}"
            )));
        }
        let place = *places.entry(identify(change)).or_insert(items.len());
        match items.get_mut(place).filter(|_| !is_new) {
            Some(item) => *item = apply(item.take(), change, shape.item())?,
            None => items.push(Value::clone(change)),
        }
    }
    let patch_order = order.map_or_else(
        || positions(changes, identify),
        |order| positions(order, identify),
    );
    let (mut named, mut unnamed): (Vec<Value>, Vec<Value>) = items
        .into_iter()
        .partition(|item| patch_order.contains_key(&identify(item)));
    named.sort_by_cached_key(|item| patch_order.get(&identify(item)).copied());
    // An item that the patch does not name goes ahead of a named one only if it stood ahead of it.
    let stood_at = |item: &Value| stored_order.get(&identify(item)).copied();
    unnamed.sort_by_cached_key(stood_at);
    let mut unnamed = unnamed.into_iter().peekable();
    let mut merged = Vec::new();
    for item in named {
        let place = stood_at(&item);
        merged.extend(std::iter::from_fn(|| {
            unnamed.next_if(|other| stood_at(other).is_some() && stood_at(other) < place)
        }));
        merged.push(item);
    }
    merged.extend(unnamed);
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::carry::tests::schema;
    use super::*;

    fn containers(names: &str) -> Value {
        names
            .chars()
            .map(|name| json!({"name": name.to_string()}))
            .collect()
    }

    #[test]
    fn lists_merge_in_the_servers_order() {
        for (patch, expected) in [
            (json!({"containers": containers("x")}), "xabc"),
            (json!({"containers": containers("bx")}), "abxc"),
            (json!({"containers": containers("ca")}), "bca"),
            (
                json!({"containers": containers("x"), "$setElementOrder/containers": containers("abcx")}),
                "abcx",
            ),
            (
                json!({"$setElementOrder/containers": containers("cba")}),
                "cba",
            ),
            (
                json!({"containers": [{"name": "b", "$patch": "delete"}]}),
                "ac",
            ),
            (
                json!({"containers": [{"$patch": "replace"}, {"name": "x"}]}),
                "x",
            ),
        ] {
            let patched = apply(
                json!({"containers": containers("abc")}),
                &patch,
                schema().root(),
            );
            assert_eq!(
                patched.unwrap(),
                json!({"containers": containers(expected)}),
                "{patch}"
            );
        }
    }

    #[test]
    fn items_that_share_a_key_merge_only_in_a_list_that_exists() {
        let patch = json!({"containers": containers("xyx")});
        for (original, expected) in [
            (json!({}), "xyx"),
            (json!({"containers": containers("a")}), "xya"),
        ] {
            assert_eq!(
                apply(original, &patch, schema().root()).unwrap(),
                json!({"containers": containers(expected)})
            );
        }
    }

    #[test]
    fn map_and_set_directives_are_honoured() {
        let original = json!({
            "finalizers": ["a", "b"], "args": [1], "gone": 1,
            "strategy": {"type": "Rolling", "rolling": {}}, "data": {"old": 1},
        });
        let patch = json!({
            "$deleteFromPrimitiveList/finalizers": ["a"], "finalizers": ["c"], "args": [2], "gone": null,
            "strategy": {"$retainKeys": ["type"], "type": "Recreate"}, "data": {"$patch": "replace", "new": 1},
        });
        assert_eq!(
            apply(original, &patch, schema().root()).unwrap(),
            json!({"finalizers": ["c", "b"], "args": [2], "strategy": {"type": "Recreate"}, "data": {"new": 1}})
        );
    }
}

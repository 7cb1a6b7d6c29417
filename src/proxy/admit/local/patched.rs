//! Recognises the patches that we are sure to apply exactly as the server does. Others are previewed.

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::k8s::openapi::Shape;
use crate::k8s::patch::strategic::{DIRECTIVE, RETAIN_KEYS, SET_ORDER};
use crate::k8s::pointer::text;

pub(super) fn is_plain_operation(operation: &Value) -> bool {
    let path = text(operation, "/path");
    let counts_back = path
        .split('/')
        .any(|segment| segment.len() > 1 && segment.starts_with('-'));
    matches!(
        text(operation, "/op"),
        "add" | "remove" | "replace" | "test"
    ) && path.starts_with('/')
        && !counts_back
}

pub(super) fn is_plain_strategic(stored: &Value, patch: &Value, shape: Shape<'_>) -> bool {
    match (stored, patch) {
        (Value::Object(stored), Value::Object(patch)) if !shape.is_replaced() => {
            is_plain_map(stored, patch, shape)
        }
        (Value::Array(stored), Value::Array(patch)) if shape.strategic_keys().is_some() => {
            is_plain_list(stored, patch, None, shape)
        }
        (_, Value::Null) => true,
        _ => is_literal(patch, shape),
    }
}

fn is_plain_map(stored: &Map<String, Value>, patch: &Map<String, Value>, shape: Shape<'_>) -> bool {
    let list = |fields: &'_ Map<String, Value>, name: &str| fields.get(name).map(Value::is_array);
    patch
        .iter()
        .all(|(key, value)| match key.strip_prefix(SET_ORDER) {
            Some(name) => match (stored.get(name), value, list(patch, name)) {
                (Some(Value::Array(items)), Value::Array(order), None | Some(true)) => {
                    let changes = patch.get(name).and_then(Value::as_array);
                    is_plain_list(
                        items,
                        changes.map_or(&[], Vec::as_slice),
                        Some(order),
                        shape.field(name),
                    )
                }
                _ => false,
            },
            None if key == RETAIN_KEYS => value.is_array(),
            None if key.starts_with('$') => false,
            None if patch.contains_key(&format!("{SET_ORDER}{key}")) => true,
            None => is_plain_strategic(
                stored.get(key).unwrap_or(&Value::Null),
                value,
                shape.field(key),
            ),
        })
}

fn is_plain_list(
    stored: &[Value],
    patch: &[Value],
    order: Option<&[Value]>,
    shape: Shape<'_>,
) -> bool {
    let (Some(old), Some(named)) = (identities(stored, shape), identities(patch, shape)) else {
        return false;
    };
    let (mut adds, mut deleted) = (false, HashSet::new());
    for (item, identity) in patch.iter().zip(&named) {
        let original = old
            .iter()
            .position(|other| other == identity)
            .and_then(|index| stored.get(index));
        match (item.get(DIRECTIVE), original) {
            (Some(directive), Some(_)) if directive == "delete" => drop(deleted.insert(*identity)),
            (None, Some(original)) if is_plain_strategic(original, item, shape.item()) => {}
            (None, None) if is_literal(item, shape.item()) => adds = true,
            _ => return false,
        }
    }
    // After a deletion the server orders by a list that it has already changed in place.
    match order.map(|order| identities(order, shape)) {
        None => deleted.is_empty() || !adds,
        Some(None) => false,
        Some(Some(order)) => {
            let is_ordered =
                |identity: &&Value| order.contains(identity) != deleted.contains(identity);
            named.iter().all(is_ordered) && (deleted.is_empty() || old.iter().all(is_ordered))
        }
    }
}

/// Each item's merge key, unless one is missing or repeated, or the list is too long to search.
fn identities<'a>(items: &'a [Value], shape: Shape<'_>) -> Option<Vec<&'a Value>> {
    const MAX_ITEMS: usize = 500;
    let [key] = shape.strategic_keys()? else {
        return None;
    };
    let keys = items
        .iter()
        .map(|item| item.get(key).filter(|key| key.is_string() || key.is_i64()));
    let keys: Vec<&Value> = keys.collect::<Option<_>>()?;
    (keys.len() <= MAX_ITEMS && keys.iter().collect::<HashSet<_>>().len() == keys.len())
        .then_some(keys)
}

/// A new value with no directive, no null and no two list items with one key. What becomes of
/// those depends on where the server meets them.
fn is_literal(value: &Value, shape: Shape<'_>) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => {
            (shape.strategic_keys().is_none() || identities(items, shape).is_some())
                && items.iter().all(|item| is_literal(item, shape.item()))
        }
        Value::Object(fields) => fields
            .iter()
            .all(|(key, value)| !key.starts_with('$') && is_literal(value, shape.field(key))),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::patch::carry::tests::schema;

    #[test]
    fn a_repeated_key_is_uncertain_even_deep_in_a_new_value() {
        let merged = |key| json!({"x-kubernetes-patch-strategy": "merge", "x-kubernetes-patch-merge-key": key});
        let mut containers = merged("name");
        containers["items"] = json!({"properties": {"ports": merged("port")}});
        let nested =
            crate::k8s::openapi::Schema::inline(&json!({"properties": {"containers": containers}}))
                .unwrap();
        for stored in [json!({}), json!({"containers": [{"name": "old"}]})] {
            for (second, expected) in [(80, false), (81, true)] {
                let patch = json!({"containers": [{"name": "new", "ports": [{"port": 80}, {"port": second}]}]});
                assert_eq!(
                    is_plain_strategic(&stored, &patch, nested.root()),
                    expected,
                    "{patch}"
                );
            }
        }
        assert!(!is_plain_strategic(
            &json!({}),
            &json!({"finalizers": ["a", "a"]}),
            schema().root()
        ));
    }
}

//! Keeps, across server-side applies, what a CREATE-only rule once added.

use serde_json::{Map, Value};

use super::carry::identity;
use crate::k8s::openapi::Shape;

/// Puts into `result` what `replayed` adds to `previewed` and `stored` still has.
pub(crate) fn additions(
    previewed: &Value,
    replayed: &Value,
    stored: &Value,
    result: &mut Value,
    shape: Shape<'_>,
) {
    keep(Some(previewed), replayed, stored, result, shape, false);
}

/// `is_label` holds within labels and annotations. They often record who created the object and
/// when, so there the stored value is kept even if the rule would now give another.
fn keep<'a>(
    previewed: Option<&'a Value>,
    replayed: &Value,
    stored: &'a Value,
    result: &mut Value,
    shape: Shape<'_>,
    is_label: bool,
) {
    if previewed == Some(replayed) {
        return;
    }
    match (replayed, result) {
        (Value::Object(replayed), Value::Object(result)) => {
            for (key, added) in replayed {
                let Some(held) = stored.get(key) else {
                    continue;
                };
                let previewed = previewed.and_then(|previewed| previewed.get(key));
                let shape = shape.field(key);
                let holds_labels = matches!(key.as_str(), "labels" | "annotations");
                if let Some(target) = result.get_mut(key) {
                    keep(previewed, added, held, target, shape, holds_labels);
                } else if previewed.is_none() {
                    result.extend(
                        restored(added, held, shape, is_label, holds_labels)
                            .map(|value| (key.clone(), value)),
                    );
                }
            }
        }
        (Value::Array(replayed), Value::Array(result)) => {
            let Some(keys) = shape.list_keys() else {
                return;
            };
            for (position, added) in replayed.iter().enumerate() {
                let wanted = identity(added, keys, shape);
                let is_same = |item: &Value| identity(item, keys, shape) == wanted;
                let among = |list: &'a Value| list.as_array()?.iter().find(|item| is_same(item));
                let Some(held) = among(stored) else { continue };
                let previewed = previewed.and_then(among);
                match result.iter_mut().find(|item| is_same(item)) {
                    Some(target) => keep(previewed, added, held, target, shape.item(), false),
                    None if previewed.is_none() => {
                        result.insert(position.min(result.len()), added.clone())
                    }
                    None => {}
                }
            }
        }
        _ => {}
    }
}

/// The part of an addition that is stored.
fn restored(
    added: &Value,
    held: &Value,
    shape: Shape<'_>,
    is_label: bool,
    holds_labels: bool,
) -> Option<Value> {
    let empty = match added {
        _ if is_label => return Some(held.clone()),
        _ if added == held => return Some(added.clone()),
        Value::Object(_) => Value::Object(Map::new()),
        Value::Array(_) => Value::Array(Vec::new()),
        _ => return None,
    };
    let mut part = empty.clone();
    keep(None, added, held, &mut part, shape, holds_labels);
    (part != empty).then_some(part)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::carry::tests::schema;
    use super::*;

    #[test]
    fn only_stored_additions_are_kept() {
        let previewed = json!({"containers": [{"name": "app"}], "replicas": 1});
        let replayed = json!({
            "labels": {"created-by": "bob", "newer-rule": "x"},
            "containers": [{"name": "sidecar"}, {"name": "app", "tty": true}],
            "replicas": 2,
            "runAsNonRoot": true,
        });
        let stored = json!({
            "labels": {"created-by": "alice", "dropped-by-caller": "x"},
            "containers": [{"name": "sidecar", "defaulted": 1}, {"name": "app", "tty": true}],
            "replicas": 2,
            "runAsNonRoot": false,
        });
        let mut result = previewed.clone();
        additions(&previewed, &replayed, &stored, &mut result, schema().root());
        assert_eq!(
            result,
            json!({
                "labels": {"created-by": "alice"},
                "containers": [{"name": "sidecar"}, {"name": "app", "tty": true}],
                "replicas": 1,
            })
        );
    }
}

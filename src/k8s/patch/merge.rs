//! Makes JSON merge patches (RFC 7386); the json-patch crate only applies them.

use serde_json::{Map, Value};

/// The patch that turns `before` into `after`.
pub(crate) fn between(before: &Value, after: &Value) -> Value {
    let (Value::Object(before), Value::Object(after)) = (before, after) else {
        return after.clone();
    };
    let removed = before.keys().filter(|key| !after.contains_key(*key));
    let mut patch: Map<String, Value> = removed.map(|key| (key.clone(), Value::Null)).collect();
    for (key, new) in after {
        match before.get(key) {
            Some(old) if old == new => {}
            old => drop(patch.insert(key.clone(), between(old.unwrap_or(&Value::Null), new))),
        }
    }
    Value::Object(patch)
}

/// Applies `top` like a merge patch, except that a null is stored instead of removing its field.
pub(crate) fn deep_merge(base: &mut Value, top: &Value) {
    match (base, top) {
        (Value::Object(base), Value::Object(top)) => {
            for (key, value) in top {
                deep_merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, top) => *base = top.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_deep_merge_keeps_nulls_and_replaces_lists() {
        let mut base = json!({"a": {"kept": 1, "null": 2, "list": [1]}, "b": 1});
        deep_merge(
            &mut base,
            &json!({"a": {"null": null, "list": [2]}, "b": {"c": null}}),
        );
        assert_eq!(
            base,
            json!({"a": {"kept": 1, "null": null, "list": [2]}, "b": {"c": null}})
        );
    }

    #[test]
    fn the_patch_holds_only_what_changed() {
        let mut before = json!({"a": {"same": 1, "gone": 2, "list": [1]}, "b": 1, "c": {"x": 1}});
        let after = json!({"a": {"same": 1, "list": [1, 2]}, "b": {"new": {}}, "c": {"x": 1}});
        let patch = between(&before, &after);
        assert_eq!(
            patch,
            json!({"a": {"gone": null, "list": [1, 2]}, "b": {"new": {}}})
        );
        json_patch::merge(&mut before, &patch);
        assert_eq!(before, after);
    }
}

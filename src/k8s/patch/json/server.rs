//! Applies a caller's JSON patch as kube-apiserver does: a negative index counts from the end,
//! `replace` can add a key to a map, and `test` takes a missing value for null.

use serde_json::{Value, json};

use crate::k8s::patch::MAX_DEPTH;
use crate::k8s::pointer::text;

/// The server's own limit.
const MAX_OPERATIONS: usize = 10_000;
/// How much JSON one patch may add or copy: twice the server's limit on a request.
const MAX_COPIED_BYTES: usize = 6 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum JsonPatchError {
    #[error("a JSON patch has at most {MAX_OPERATIONS} operations")]
    TooManyOperations,
    #[error("the JSON patch makes the object too large or too deep")]
    TooLarge,
    #[error(transparent)]
    Malformed(#[from] serde_json::Error),
    #[error(transparent)]
    Failed(#[from] json_patch::PatchError),
}

pub(crate) fn apply(mut object: Value, operations: &[Value]) -> Result<Value, JsonPatchError> {
    if operations.len() > MAX_OPERATIONS {
        return Err(JsonPatchError::TooManyOperations);
    }
    let mut copied = 0;
    for operation in operations {
        let mut operation = operation.clone();
        let path = from_the_end(&object, &operation, "/path");
        let from = from_the_end(&object, &operation, "/from");
        let source = if operation.get("from").is_some() {
            object.pointer(&from)
        } else {
            operation.get("value")
        };
        // Each copy can double the object, and each move can nest it deeper.
        copied += source.map_or(0, |value| value.to_string().len());
        if copied > MAX_COPIED_BYTES
            || path.matches('/').count() + source.map_or(0, depth) > MAX_DEPTH
        {
            return Err(JsonPatchError::TooLarge);
        }
        let has_parent_map = || {
            object
                .pointer(path.rsplit_once('/').unwrap_or_default().0)
                .is_some_and(Value::is_object)
        };
        let kind = match text(&operation, "/op") {
            "replace" if has_parent_map() => "add",
            "test"
                if operation.get("value") == Some(&Value::Null)
                    && object.pointer(&path).is_none() =>
            {
                continue;
            }
            other => other,
        };
        let resolved = json!({"op": kind, "path": path, "from": from});
        json_patch::merge(&mut operation, &resolved);
        let operation = serde_json::from_value(operation)?;
        json_patch::patch_unsafe(&mut object, &[operation])?;
    }
    Ok(object)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Resolves the negative list indexes that the server accepts in an operation's pointer.
fn from_the_end(object: &Value, operation: &Value, field: &str) -> String {
    let segments: Vec<&str> = text(operation, field)
        .split('/')
        .skip(1)
        .take(MAX_DEPTH + 1)
        .collect();
    let inserts = field == "/path" && matches!(text(operation, "/op"), "add" | "copy" | "move");
    let mut pointer = String::new();
    for (position, segment) in segments.iter().enumerate() {
        let back = segment
            .strip_prefix('-')
            .and_then(|digits| digits.parse::<usize>().ok());
        let index = back.and_then(|back| {
            let length = object.pointer(&pointer)?.as_array()?.len();
            (length + usize::from(inserts && position + 1 == segments.len())).checked_sub(back)
        });
        pointer = format!(
            "{pointer}/{}",
            index.map_or_else(|| (*segment).to_owned(), |index| index.to_string())
        );
    }
    pointer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_json_patch_has_the_servers_leniencies() {
        let operations = json!([
            {"op": "test", "path": "/absent", "value": null},
            {"op": "replace", "path": "/new", "value": null},
            {"op": "add", "path": "/list/-1", "value": 3},
            {"op": "remove", "path": "/list/-3"},
        ]);
        let patched = apply(json!({"list": [1, 2]}), operations.as_array().unwrap());
        assert_eq!(patched.unwrap(), json!({"list": [2, 3], "new": null}));
    }

    #[test]
    fn a_json_patch_cannot_grow_without_bound() {
        let doubling: Vec<Value> = (0..64)
            .map(|n| json!({"op": "copy", "from": "", "path": format!("/{n}")}))
            .collect();
        assert!(apply(json!({}), &doubling).is_err());
    }
}

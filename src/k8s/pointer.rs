//! Reads an untyped object by JSON pointer.

use serde_json::Value;

use super::member::member;

/// `Value::pointer`, which allocates for each step, is left the pointers that need it.
fn at<'a>(value: &'a Value, pointer: &str) -> Option<&'a Value> {
    match pointer.strip_prefix('/') {
        Some(steps) if !steps.contains(|c: char| c == '~' || c.is_ascii_digit()) => steps
            .split('/')
            .try_fold(value, |value, name| member(value.as_object()?, name)),
        _ => value.pointer(pointer),
    }
}

/// The string at a JSON pointer, or the empty one.
pub(crate) fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    at(value, pointer)
        .and_then(Value::as_str)
        .unwrap_or_default()
}

/// The list at a JSON pointer, or the empty one.
pub(crate) fn items<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    at(value, pointer)
        .and_then(Value::as_array)
        .map_or(&[], Vec::as_slice)
}

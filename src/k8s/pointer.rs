//! Reads an untyped object by JSON pointer.

use serde_json::Value;

use super::member::member;

/// `Value::pointer` allocates for each step, so it is used only for escapes and list indexes.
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

/// Removes the member of a map that a JSON pointer names.
pub(crate) fn remove(value: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, key) = pointer.rsplit_once('/')?;
    let members = value.pointer_mut(parent)?.as_object_mut()?;
    members.remove(&unescape(key))
}

/// A key as a segment of a JSON pointer.
pub(crate) fn escape(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

pub(crate) fn unescape(segment: &str) -> String {
    segment.replace("~1", "/").replace("~0", "~")
}

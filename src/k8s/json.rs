//! Small helpers for untyped JSON. To read a field whose path is a literal, see `pointer`.

use serde_json::{Map, Value};

/// The value that a sequence of map keys leads to.
pub(crate) fn at_path(root: &Value, path: impl IntoIterator<Item: AsRef<str>>) -> Option<&Value> {
    path.into_iter()
        .try_fold(root, |value, key| value.get(key.as_ref()))
}

/// A map that holds only `value`, at `path`.
pub(crate) fn nested(value: Value, path: &[impl AsRef<str>]) -> Value {
    let wrap = |inner, key: &str| Map::from_iter([(key.to_owned(), inner)]).into();
    path.iter().rev().map(AsRef::as_ref).fold(value, wrap)
}

/// A string without its quotes, and any other value as JSON.
pub(crate) fn unquoted(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

pub(crate) fn is_scalar(value: &Value) -> bool {
    !value.is_array() && !value.is_object()
}

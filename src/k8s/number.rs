//! Numbers as they come out of Go's JSON, where `2.0` and `2` are the same value.

use serde_json::Number;

/// `value` as an integer, if it is exactly one.
pub(crate) fn as_integer(value: f64) -> Option<i64> {
    const LIMIT: f64 = i64::MAX as f64;
    (value.fract() == 0.0 && (-LIMIT..LIMIT).contains(&value)).then_some(value as i64)
}

/// A JSON number that is an integer when `value` is whole. JSON has no NaN or infinity.
pub(crate) fn from_f64(value: f64) -> Option<Number> {
    as_integer(value)
        .map(Number::from)
        .or_else(|| Number::from_f64(value))
}

/// Equality by value, exact for integers.
pub(crate) fn equal(left: &Number, right: &Number) -> bool {
    left == right || ((left.is_f64() || right.is_f64()) && left.as_f64() == right.as_f64())
}

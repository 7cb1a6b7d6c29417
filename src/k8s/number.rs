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

/// Go's exponent form, such as `1.5E+00`.
pub(crate) fn scientific(number: f64, mark: char) -> String {
    let text = format!("{number:e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!(
        "{mantissa}{mark}{:+03}",
        exponent.parse::<i32>().unwrap_or_default()
    )
}

/// Go's `%g`, which turns to an exponent at a million.
pub(crate) fn shortest(number: f64) -> String {
    match number {
        f64::INFINITY => "+Inf".to_owned(),
        f64::NEG_INFINITY => "-Inf".to_owned(),
        _ if number == 0.0 || number.is_nan() || (1e-4..1e6).contains(&number.abs()) => {
            number.to_string()
        }
        _ => scientific(number, 'e'),
    }
}

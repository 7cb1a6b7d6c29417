//! The type of an unquoted scalar.

use serde_json::{Number, Value};

use crate::k8s::number;

/// What a plain scalar stands for.
#[derive(Debug, PartialEq)]
pub(super) enum Plain {
    Text,
    Other(Value),
    /// Infinity or NaN, which JSON cannot hold.
    NotFinite,
}

pub(super) fn resolve(text: &str) -> Plain {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Plain::Other(Value::Null),
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Plain::Other(true.into())
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Plain::Other(false.into())
        }
        ".nan" | ".NaN" | ".NAN" => Plain::NotFinite,
        _ if matches!(unsigned(text), ".inf" | ".Inf" | ".INF") => Plain::NotFinite,
        _ if text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) => {
            let digits = text.replace('_', if text.starts_with("._") { "_" } else { "" });
            let number = integer(&digits).or_else(|| number::from_f64(digits.parse().ok()?));
            number.map_or(Plain::Text, |number| Plain::Other(number.into()))
        }
        _ => Plain::Text,
    }
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['+', '-']).unwrap_or(text)
}

/// Decimal, `0x`, `0b`, `0o`, or octal with only a leading zero.
fn integer(text: &str) -> Option<Number> {
    let body = unsigned(text);
    let (radix, digits) = match body.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        _ if body.starts_with('0') => (8, body),
        _ => (10, body),
    };
    if digits.starts_with('+') {
        return None;
    }
    let size = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Number::from_i128(if text.starts_with('-') { -size } else { size })
}

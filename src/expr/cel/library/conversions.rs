//! `int`, `string`, `type` and the other conversions.

use super::{Arguments, Function, Opaque, global, overflow, time};
use crate::expr::EvalError;
use crate::expr::cel::compare;
use crate::expr::cel::types::{Type as T, no_overload};
use crate::expr::cel::value::{Val, ValResult, error};
use crate::k8s::duration;
use crate::k8s::number::shortest;

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("dyn", &[T::Dyn], T::Dyn, |a| Ok(a.value(0).clone())).costing(0),
    global("type", &[T::Dyn], T::Kind, |a| Ok(Val::Type(a.value(0).kind()))).costing(0),
    global("bool", &[T::Dyn], T::Bool, to_bool),
    global("int", &[T::Dyn], T::Int, to_int),
    global("uint", &[T::Dyn], T::Uint, to_uint),
    global("double", &[T::Dyn], T::Double, to_double).costing(4),
    global("string", &[T::String], T::String, |a| Ok(a.value(0).clone())).costing(0),
    global("string", &[T::Dyn], T::String, |a| to_text(a.value(0)).map(Val::text)).costing(24),
    global("bytes", &[T::Bytes], T::Bytes, |a| Ok(a.value(0).clone())),
    global("bytes", &[T::String], T::Bytes, |a| Ok(Val::Bytes(a.text(0)?.as_bytes().into()))),
    global("duration", &[T::Dyn], T::Duration, to_duration).costing(12),
    global("timestamp", &[T::Dyn], T::Timestamp, to_timestamp).costing(12),
];

/// Names the types only: the text may come from a Secret.
fn unconvertible(value: &Val<'_>, target: &str) -> EvalError {
    match value {
        Val::String(_) => error(format!("type conversion error from 'string' to '{target}'")),
        other => error(no_overload(target, [other.kind()])),
    }
}

fn to_bool<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    match (a.value(0), a.text(0).unwrap_or_default()) {
        (Val::Bool(value), _) => Ok(Val::Bool(*value)),
        (_, "1" | "t" | "T" | "true" | "True" | "TRUE") => Ok(Val::Bool(true)),
        (_, "0" | "f" | "F" | "false" | "False" | "FALSE") => Ok(Val::Bool(false)),
        (other, _) => Err(unconvertible(other, "bool")),
    }
}

fn to_int<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let value = a.value(0);
    Ok(Val::Int(match value {
        Val::Int(number) | Val::Duration(number) => *number,
        Val::Uint(number) => i64::try_from(*number).map_err(|_| overflow())?,
        Val::Double(number) if number.abs() < i64::MAX as f64 => *number as i64,
        Val::Double(_) => return Err(overflow()),
        Val::Timestamp(instant, _) => {
            instant.as_second() - i64::from(instant.subsec_nanosecond() < 0)
        }
        Val::String(text) => text.parse().map_err(|_| unconvertible(value, "int"))?,
        _ => return Err(unconvertible(value, "int")),
    }))
}

fn to_uint<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let value = a.value(0);
    Ok(Val::Uint(match value {
        Val::Uint(number) => *number,
        Val::Int(number) if *number >= 0 => number.unsigned_abs(),
        Val::Double(number) if (0.0..u64::MAX as f64).contains(number) => *number as u64,
        Val::Int(_) | Val::Double(_) => return Err(error("unsigned integer overflow")),
        Val::String(text) if !text.starts_with('+') => {
            text.parse().map_err(|_| unconvertible(value, "uint"))?
        }
        _ => return Err(unconvertible(value, "uint")),
    }))
}

fn to_double<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let number = match a.value(0) {
        // Digits that round to infinity are out of range, whereas "Inf" is allowed.
        Val::String(text) => (text.parse::<f64>().ok())
            .filter(|number| number.is_finite() || !text.contains(|c: char| c.is_ascii_digit())),
        other => compare::double(other),
    };
    number
        .map(Val::Double)
        .ok_or_else(|| unconvertible(a.value(0), "double"))
}

fn to_duration<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let length = match a.value(0) {
        Val::Duration(length) => Some(*length),
        Val::String(text) => duration::parse(text),
        _ => None,
    };
    length
        .map(Val::Duration)
        .ok_or_else(|| unconvertible(a.value(0), "duration"))
}

fn to_timestamp<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    match a.value(0) {
        same @ Val::Timestamp(..) => Ok(same.clone()),
        Val::Int(seconds) => time::from_epoch(*seconds),
        Val::String(text) => {
            time::parse(text).ok_or_else(|| unconvertible(a.value(0), "timestamp"))
        }
        other => Err(unconvertible(other, "timestamp")),
    }
}

/// What `string(value)` gives.
pub(in crate::expr::cel) fn to_text(value: &Val<'_>) -> Result<String, EvalError> {
    Ok(match value {
        Val::String(text) => (**text).to_owned(),
        Val::Bool(value) => value.to_string(),
        Val::Int(number) => number.to_string(),
        Val::Uint(number) => number.to_string(),
        Val::Double(number) => shortest(*number),
        Val::Bytes(bytes) => str::from_utf8(bytes)
            .map_err(|_| error("invalid UTF-8 in bytes, cannot convert to string"))?
            .to_owned(),
        Val::Timestamp(instant, offset) if offset.seconds() == 0 => instant.to_string(),
        Val::Timestamp(instant, offset) => instant.display_with_offset(*offset).to_string(),
        Val::Duration(length) => format!("{}s", *length as f64 / 1e9),
        Val::Opaque(opaque) => match &**opaque {
            Opaque::Ip(address) => address.to_string(),
            Opaque::Cidr(range) => range.to_string(),
            _ => return Err(unconvertible(value, "string")),
        },
        _ => return Err(unconvertible(value, "string")),
    })
}

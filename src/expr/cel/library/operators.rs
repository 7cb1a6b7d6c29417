//! Operators, `size`, and optional values.

use std::cmp::Ordering;

use cel::common::ast::operators::*;

use super::{Arguments, Function, global, method, overflow, time};
use crate::expr::EvalError;
use crate::expr::cel::compare;
use crate::expr::cel::types::{Type as T, no_overload};
use crate::expr::cel::value::{Val, ValResult, error};

const INTS: &[T] = &[T::Int, T::Int];
const UINTS: &[T] = &[T::Uint, T::Uint];
const DOUBLES: &[T] = &[T::Double, T::Double];
const DURATIONS: &[T] = &[T::Duration, T::Duration];
const ANY_TWO: &[T] = &[T::Dyn, T::Dyn];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global(LOGICAL_NOT, &[T::Bool], T::Bool, |a| Ok(Val::Bool(!a.value(0).as_bool()?))).costing(0),
    global(EQUALS, ANY_TWO, T::Bool, |a| equal(a).map(Val::Bool)).costing(0),
    global(NOT_EQUALS, ANY_TWO, T::Bool, |a| Ok(Val::Bool(!equal(a)?))).costing(0),
    global(LESS, ANY_TWO, T::Bool, |a| ordered(a, Ordering::is_lt)).costing(0),
    global(LESS_EQUALS, ANY_TWO, T::Bool, |a| ordered(a, Ordering::is_le)).costing(0),
    global(GREATER, ANY_TWO, T::Bool, |a| ordered(a, Ordering::is_gt)).costing(0),
    global(GREATER_EQUALS, ANY_TWO, T::Bool, |a| ordered(a, Ordering::is_ge)).costing(0),
    global(IN, &[T::Dyn, T::List], T::Bool, |a| compare::contains(a.list(1)?, a.value(0), a.budget).map(Val::Bool)),
    global(IN, &[T::Dyn, T::Map], T::Bool, |a| Ok(Val::Bool(a.map(1)?.get(a.value(0), a.budget)?.is_some()))),

    global(ADD, &[T::String, T::String], T::String, |a| Ok(Val::text([a.text(0)?, a.text(1)?].concat()))).costing(4),
    global(ADD, &[T::List, T::List], T::List, |a| Val::collect(a.list(0)?.iter().chain(a.list(1)?.iter()).map(Ok), a.budget)),
    global(ADD, INTS, T::Int, |a| ints(a, i64::checked_add)),
    global(ADD, UINTS, T::Uint, |a| uints(a, u64::checked_add)),
    global(ADD, DOUBLES, T::Double, |a| Ok(Val::Double(a.double(0)? + a.double(1)?))),
    global(ADD, &[T::Bytes, T::Bytes], T::Bytes, |a| Ok(Val::Bytes([a.bytes(0)?, a.bytes(1)?].concat().into()))).costing(4),
    global(ADD, DURATIONS, T::Duration, |a| durations(a, i64::checked_add)),
    global(ADD, &[T::Timestamp, T::Duration], T::Timestamp, |a| time::shifted(a.value(0), a.duration(1)?.into())),
    global(ADD, &[T::Duration, T::Timestamp], T::Timestamp, |a| time::shifted(a.value(1), a.duration(0)?.into())),
    global(SUBSTRACT, INTS, T::Int, |a| ints(a, i64::checked_sub)),
    global(SUBSTRACT, UINTS, T::Uint, |a| uints(a, u64::checked_sub)),
    global(SUBSTRACT, DOUBLES, T::Double, |a| Ok(Val::Double(a.double(0)? - a.double(1)?))),
    global(SUBSTRACT, DURATIONS, T::Duration, |a| durations(a, i64::checked_sub)),
    global(SUBSTRACT, &[T::Timestamp, T::Duration], T::Timestamp, |a| time::shifted(a.value(0), -i128::from(a.duration(1)?))),
    global(SUBSTRACT, &[T::Timestamp, T::Timestamp], T::Duration, time::between),
    global(MULTIPLY, INTS, T::Int, |a| ints(a, i64::checked_mul)),
    global(MULTIPLY, UINTS, T::Uint, |a| uints(a, u64::checked_mul)),
    global(MULTIPLY, DOUBLES, T::Double, |a| Ok(Val::Double(a.double(0)? * a.double(1)?))),
    global(DIVIDE, INTS, T::Int, |a| divisor(a, "division").and_then(|()| ints(a, i64::checked_div))),
    global(DIVIDE, UINTS, T::Uint, |a| divisor(a, "division").and_then(|()| uints(a, u64::checked_div))),
    global(DIVIDE, DOUBLES, T::Double, |a| Ok(Val::Double(a.double(0)? / a.double(1)?))),
    global(MODULO, INTS, T::Int, |a| divisor(a, "modulus").and_then(|()| ints(a, i64::checked_rem))),
    global(MODULO, UINTS, T::Uint, |a| divisor(a, "modulus").and_then(|()| uints(a, u64::checked_rem))),
    global(NEGATE, &[T::Int], T::Int, |a| a.int(0)?.checked_neg().map(Val::Int).ok_or_else(overflow)),
    global(NEGATE, &[T::Double], T::Double, |a| Ok(Val::Double(-a.double(0)?))),

    global("size", &[T::Dyn], T::Int, size),
    method("size", &[T::Dyn], T::Int, size),

    global("optional.of", &[T::Dyn], T::Optional, |a| Val::optional(Some(a.value(0).clone()))),
    global("optional.ofNonZeroValue", &[T::Dyn], T::Optional, |a| Val::optional(Some(a.value(0)).filter(|value| !is_zero(value)).cloned())),
    global("optional.none", &[], T::Optional, |_| Ok(Val::NONE)),
    global("optional.unwrap", &[T::List], T::List, present_values),
    method("unwrapOpt", &[T::List], T::List, present_values),
    method("hasValue", &[T::Optional], T::Bool, |a| Ok(Val::Bool(a.value(0).as_optional()?.is_some()))),
    method("value", &[T::Optional], T::Dyn, |a| a.value(0).as_optional()?.cloned().ok_or_else(|| error("optional.none() dereference"))),
];

fn equal(a: &Arguments<'_, '_>) -> Result<bool, EvalError> {
    compare::equal(a.value(0), a.value(1), a.budget)
}

fn ordered<'a>(a: &Arguments<'_, 'a>, holds: fn(Ordering) -> bool) -> ValResult<'a> {
    compare::order(a.value(0), a.value(1), a.budget).map(|order| Val::Bool(holds(order)))
}

fn ints<'a>(a: &Arguments<'_, 'a>, operation: fn(i64, i64) -> Option<i64>) -> ValResult<'a> {
    operation(a.int(0)?, a.int(1)?)
        .map(Val::Int)
        .ok_or_else(overflow)
}

fn uints<'a>(a: &Arguments<'_, 'a>, operation: fn(u64, u64) -> Option<u64>) -> ValResult<'a> {
    let result = operation(a.uint(0)?, a.uint(1)?);
    result
        .map(Val::Uint)
        .ok_or_else(|| error("unsigned integer overflow"))
}

fn durations<'a>(a: &Arguments<'_, 'a>, operation: fn(i64, i64) -> Option<i64>) -> ValResult<'a> {
    operation(a.duration(0)?, a.duration(1)?)
        .map(Val::Duration)
        .ok_or_else(overflow)
}

fn divisor(a: &Arguments<'_, '_>, operation: &str) -> Result<(), EvalError> {
    match a.value(1).whole() {
        Some(0) => Err(error(format!("{operation} by zero"))),
        _ => Ok(()),
    }
}

fn size<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    Ok(Val::from(match a.value(0) {
        Val::String(text) => text.chars().count(),
        Val::Bytes(bytes) => bytes.len(),
        Val::List(items) => items.len(),
        Val::Map(entries) => entries.len(),
        other => return Err(error(no_overload("size", [other.kind()]))),
    }))
}

fn is_zero(value: &Val<'_>) -> bool {
    match value {
        Val::Null | Val::Bool(false) | Val::Duration(0) => true,
        Val::String(_) | Val::Bytes(_) => value.byte_length() == 0,
        Val::List(items) => items.len() == 0,
        Val::Map(entries) => entries.len() == 0,
        _ => value.whole() == Some(0),
    }
}

fn present_values<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let items = a.list(0)?;
    a.budget.spend_items(items.len())?;
    let values =
        (items.iter()).filter_map(|item| item.as_optional().map(Option::<&_>::cloned).transpose());
    Val::collect(values, a.budget)
}

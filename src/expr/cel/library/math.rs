//! The `math` namespace.

use std::cmp::Ordering;

use super::{Arguments, Function, global, lists, overflow};
use crate::expr::EvalError;
use crate::expr::cel::compare;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};

const DOUBLE: &[T] = &[T::Double];
const INTS: &[T] = &[T::Int, T::Int];
const UINTS: &[T] = &[T::Uint, T::Uint];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("math.greatest", &[T::Dyn], T::Dyn, |a| extreme(a, Ordering::Greater)),
    global("math.least", &[T::Dyn], T::Dyn, |a| extreme(a, Ordering::Less)),
    global("math.ceil", DOUBLE, T::Double, |a| Ok(Val::Double(a.double(0)?.ceil()))),
    global("math.floor", DOUBLE, T::Double, |a| Ok(Val::Double(a.double(0)?.floor()))),
    global("math.round", DOUBLE, T::Double, |a| Ok(Val::Double(a.double(0)?.round()))),
    global("math.trunc", DOUBLE, T::Double, |a| Ok(Val::Double(a.double(0)?.trunc()))),
    global("math.sqrt", &[T::Dyn], T::Double, |a| Ok(Val::Double(number(a.value(0))?.sqrt()))),
    global("math.isInf", DOUBLE, T::Bool, |a| Ok(Val::Bool(a.double(0)?.is_infinite()))),
    global("math.isNaN", DOUBLE, T::Bool, |a| Ok(Val::Bool(a.double(0)?.is_nan()))),
    global("math.isFinite", DOUBLE, T::Bool, |a| Ok(Val::Bool(a.double(0)?.is_finite()))),
    global("math.abs", &[T::Int], T::Int, |a| a.int(0)?.checked_abs().map(Val::Int).ok_or_else(overflow)),
    global("math.abs", &[T::Uint], T::Uint, |a| a.uint(0).map(Val::Uint)),
    global("math.abs", DOUBLE, T::Double, |a| Ok(Val::Double(a.double(0)?.abs()))),
    global("math.sign", &[T::Int], T::Int, |a| Ok(Val::Int(a.int(0)?.signum()))),
    global("math.sign", &[T::Uint], T::Uint, |a| Ok(Val::Uint(a.uint(0)?.min(1)))),
    global("math.sign", DOUBLE, T::Double, |a| a.double(0).map(|x| Val::Double(if x == 0.0 { 0.0 } else { x.signum() }))),
    global("math.bitAnd", INTS, T::Int, |a| Ok(Val::Int(a.int(0)? & a.int(1)?))),
    global("math.bitAnd", UINTS, T::Uint, |a| Ok(Val::Uint(a.uint(0)? & a.uint(1)?))),
    global("math.bitOr", INTS, T::Int, |a| Ok(Val::Int(a.int(0)? | a.int(1)?))),
    global("math.bitOr", UINTS, T::Uint, |a| Ok(Val::Uint(a.uint(0)? | a.uint(1)?))),
    global("math.bitXor", INTS, T::Int, |a| Ok(Val::Int(a.int(0)? ^ a.int(1)?))),
    global("math.bitXor", UINTS, T::Uint, |a| Ok(Val::Uint(a.uint(0)? ^ a.uint(1)?))),
    global("math.bitNot", &[T::Int], T::Int, |a| Ok(Val::Int(!a.int(0)?))),
    global("math.bitNot", &[T::Uint], T::Uint, |a| Ok(Val::Uint(!a.uint(0)?))),
    global("math.bitShiftLeft", INTS, T::Int, |a| shift(a, u64::unbounded_shl)),
    global("math.bitShiftLeft", &[T::Uint, T::Int], T::Uint, |a| shift(a, u64::unbounded_shl)),
    global("math.bitShiftRight", INTS, T::Int, |a| shift(a, u64::unbounded_shr)),
    global("math.bitShiftRight", &[T::Uint, T::Int], T::Uint, |a| shift(a, u64::unbounded_shr)),
];

#[rustfmt::skip]
pub(super) const KYVERNO: &[Function] = &[
    global("math.round", &[T::Dyn, T::Int], T::Double, round_to_places),
];

fn number(value: &Val<'_>) -> Result<f64, EvalError> {
    compare::double(value).ok_or_else(|| value.is_not(T::Double))
}

/// The greatest or least of a list of numbers, or a lone number. Several arguments arrive as a list.
fn extreme<'a>(a: &Arguments<'_, 'a>, beyond: Ordering) -> ValResult<'a> {
    let found = match a.value(0) {
        Val::List(_) => lists::extreme(a, beyond)?,
        single => single.clone(),
    };
    number(&found).map(|_| found)
}

/// Bits that are shifted out are lost, and an int's sign is not extended.
fn shift<'a>(a: &Arguments<'_, 'a>, operation: fn(u64, u32) -> u64) -> ValResult<'a> {
    let places = u32::try_from(a.int(1)?.min(64)).map_err(|_| error("negative offset"))?;
    Ok(match a.value(0) {
        Val::Int(bits) => Val::Int(operation(bits.cast_unsigned(), places).cast_signed()),
        _ => Val::Uint(operation(a.uint(0)?, places)),
    })
}

fn round_to_places<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (value, places) = (number(a.value(0))?, a.int(1)?);
    // A negative power of ten is inexact, so those places divide by the positive one.
    let unit = 10_f64.powi(places.unsigned_abs().min(308) as i32);
    let rounded = if places < 0 {
        (value / unit).round() * unit
    } else {
        (value * unit).round() / unit
    };
    Ok(Val::Double(if rounded.is_finite() {
        rounded
    } else {
        value
    }))
}

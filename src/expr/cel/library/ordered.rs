//! Kubernetes' quantities and semantic versions, which share their comparisons.

use std::cmp::Ordering;

use semver::{BuildMetadata, Version};

use super::{Arguments, Function, Opaque, global, method, overflow};
use crate::expr::EvalError;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::k8s::quantity::Quantity;

const TEXT: &[T] = &[T::String];
const QUANTITY: &[T] = &[T::Quantity];
const QUANTITIES: &[T] = &[T::Quantity, T::Quantity];
const VERSIONS: &[T] = &[T::Semver, T::Semver];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("quantity", TEXT, T::Quantity, parse_quantity).costing(16),
    global("isQuantity", TEXT, T::Bool, |a| Ok(Val::Bool(Quantity::parse(a.text(0)?).is_some()))).costing(16),
    global("sign", QUANTITY, T::Int, sign),
    method("sign", QUANTITY, T::Int, sign),
    method("isInteger", QUANTITY, T::Bool, |a| Ok(Val::Bool(a.quantity(0)?.as_i64().is_some()))),
    method("asInteger", QUANTITY, T::Int, |a| a.quantity(0)?.as_i64().map(Val::Int).ok_or_else(|| error("cannot convert value to integer"))),
    method("asApproximateFloat", QUANTITY, T::Double, |a| Ok(Val::Double(a.quantity(0)?.as_f64()))),
    method("add", QUANTITIES, T::Quantity, |a| arithmetic(a, Quantity::checked_add)).costing(8),
    method("add", &[T::Quantity, T::Int], T::Quantity, |a| arithmetic(a, Quantity::checked_add)).costing(8),
    method("sub", QUANTITIES, T::Quantity, |a| arithmetic(a, Quantity::checked_sub)).costing(8),
    method("sub", &[T::Quantity, T::Int], T::Quantity, |a| arithmetic(a, Quantity::checked_sub)).costing(8),

    global("semver", TEXT, T::Semver, parse_version).costing(16),
    global("semver", &[T::String, T::Bool], T::Semver, parse_version).costing(24),
    global("isSemver", TEXT, T::Bool, |a| Ok(Val::Bool(parse_version(a).is_ok()))).costing(16),
    global("isSemver", &[T::String, T::Bool], T::Bool, |a| Ok(Val::Bool(parse_version(a).is_ok()))).costing(24),
    method("major", &[T::Semver], T::Int, |a| Ok(Val::Int(a.semver(0)?.major.cast_signed()))),
    method("minor", &[T::Semver], T::Int, |a| Ok(Val::Int(a.semver(0)?.minor.cast_signed()))),
    method("patch", &[T::Semver], T::Int, |a| Ok(Val::Int(a.semver(0)?.patch.cast_signed()))),

    method("isLessThan", QUANTITIES, T::Bool, |a| Ok(Val::Bool(order(a)?.is_lt()))),
    method("isLessThan", VERSIONS, T::Bool, |a| Ok(Val::Bool(order(a)?.is_lt()))).costing(8),
    method("isGreaterThan", QUANTITIES, T::Bool, |a| Ok(Val::Bool(order(a)?.is_gt()))),
    method("isGreaterThan", VERSIONS, T::Bool, |a| Ok(Val::Bool(order(a)?.is_gt()))).costing(8),
    method("compareTo", QUANTITIES, T::Int, |a| Ok(Val::Int(order(a)? as i64))),
    method("compareTo", VERSIONS, T::Int, |a| Ok(Val::Int(order(a)? as i64))).costing(8),
];

fn order(a: &Arguments<'_, '_>) -> Result<Ordering, EvalError> {
    match a.opaque(0)? {
        Opaque::Quantity(left) => Ok(left.cmp(a.quantity(1)?)),
        _ => Ok(a.semver(0)?.cmp(a.semver(1)?)),
    }
}

fn parse_quantity<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let quantity =
        Quantity::parse(a.text(0)?).ok_or_else(|| error("the text is not a quantity"))?;
    Ok(Val::opaque(Opaque::Quantity(quantity)))
}

fn sign<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    Ok(Val::Int(a.quantity(0)?.cmp(&Quantity::from(0)) as i64))
}

fn arithmetic<'a>(
    a: &Arguments<'_, 'a>,
    operation: fn(Quantity, Quantity) -> Option<Quantity>,
) -> ValResult<'a> {
    let right = match a.value(1) {
        Val::Int(number) => Quantity::from(*number),
        _ => *a.quantity(1)?,
    };
    let result = operation(*a.quantity(0)?, right).ok_or_else(overflow)?;
    Ok(Val::opaque(Opaque::Quantity(result)))
}

fn parse_version<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let text = a.text(0)?;
    let parsed = match a.value(1) {
        Val::Bool(true) => Version::parse(&normalized(text)),
        _ => Version::parse(text),
    };
    let mut version = parsed.map_err(|_| error("the text is not a semantic version"))?;
    // Build metadata plays no part in order or equality.
    version.build = BuildMetadata::EMPTY;
    Ok(Val::opaque(Opaque::Semver(version)))
}

/// Without a `v` or leading zeros, and with a minor and a patch number.
fn normalized(text: &str) -> String {
    let unpadded = |part: &str| match part.trim_start_matches('0') {
        rest if rest == part || rest.starts_with(|c: char| c.is_ascii_digit()) => rest.to_owned(),
        rest => format!("0{rest}"),
    };
    let mut parts: Vec<String> = (text.strip_prefix('v').unwrap_or(text).splitn(3, '.'))
        .map(unpadded)
        .collect();
    parts.resize(3, "0".to_owned());
    parts.join(".")
}

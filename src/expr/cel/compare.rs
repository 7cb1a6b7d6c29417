//! Equality and order. Each pays for what it visits, since a value that shares its parts can be far
//! larger than its memory.

use std::cmp::Ordering;

use super::types::no_overload;
use super::value::{List, Val, error};
use crate::expr::{Budget, EvalError};

/// Values of different types are unequal, except numbers.
pub(super) fn equal(left: &Val<'_>, right: &Val<'_>, budget: &Budget) -> Result<bool, EvalError> {
    budget.spend_bytes(32 + left.byte_length().min(right.byte_length()))?;
    Ok(match (left, right) {
        (Val::String(left), Val::String(right)) => **left == **right,
        (Val::Null, Val::Null) | (Val::Optional(None), Val::Optional(None)) => true,
        (Val::Optional(Some(left)), Val::Optional(Some(right))) => {
            equal(&left.contents, &right.contents, budget)?
        }
        (Val::Type(left), Val::Type(right)) => left == right,
        (Val::Opaque(left), Val::Opaque(right)) => left == right,
        (Val::List(left), Val::List(right)) if left.len() == right.len() => {
            for (left, right) in left.iter().zip(right.iter()) {
                if !equal(&left, &right, budget)? {
                    return Ok(false);
                }
            }
            true
        }
        (Val::Map(left), Val::Map(right)) if left.len() == right.len() => {
            for (key, left) in left.iter() {
                match right.get(&key, budget)? {
                    Some(right) if equal(&left, &right, budget)? => {}
                    _ => return Ok(false),
                }
            }
            true
        }
        _ => partial_order(left, right) == Some(Ordering::Equal),
    })
}

pub(super) fn order(
    left: &Val<'_>,
    right: &Val<'_>,
    budget: &Budget,
) -> Result<Ordering, EvalError> {
    budget.spend_bytes(16 + left.byte_length().min(right.byte_length()))?;
    partial_order(left, right).ok_or_else(|| match (left, right) {
        (Val::Double(number), _) | (_, Val::Double(number)) if number.is_nan() => {
            error("NaN values cannot be ordered")
        }
        _ => error(no_overload("comparison", [left.kind(), right.kind()])),
    })
}

pub(super) fn partial_order(left: &Val<'_>, right: &Val<'_>) -> Option<Ordering> {
    match (left, right) {
        (Val::Bool(left), Val::Bool(right)) => Some(left.cmp(right)),
        (Val::String(left), Val::String(right)) => Some(str::cmp(left, right)),
        (Val::Bytes(left), Val::Bytes(right)) => Some(left.cmp(right)),
        (Val::Timestamp(left, _), Val::Timestamp(right, _)) => Some(left.cmp(right)),
        (Val::Duration(left), Val::Duration(right)) => Some(left.cmp(right)),
        (Val::Double(_), _) | (_, Val::Double(_)) => double(left)?.partial_cmp(&double(right)?),
        _ => Some(left.whole()?.cmp(&right.whole()?)),
    }
}

/// A number of any type.
pub(super) fn double(value: &Val<'_>) -> Option<f64> {
    match *value {
        Val::Int(number) => Some(number as f64),
        Val::Uint(number) => Some(number as f64),
        Val::Double(number) => Some(number),
        _ => None,
    }
}

/// The position of the first of `items` that equals `wanted`.
pub(super) fn find<'a>(
    items: impl Iterator<Item = (usize, Val<'a>)>,
    wanted: &Val<'_>,
    budget: &Budget,
) -> Result<Option<usize>, EvalError> {
    for (position, item) in items {
        if equal(&item, wanted, budget)? {
            return Ok(Some(position));
        }
    }
    Ok(None)
}

pub(super) fn contains(
    list: &List<'_>,
    wanted: &Val<'_>,
    budget: &Budget,
) -> Result<bool, EvalError> {
    Ok(find(list.iter().enumerate(), wanted, budget)?.is_some())
}

/// The values of `keyed`, in the order of their keys, which must be of one ordered type.
pub(super) fn sort<'a>(
    mut keyed: Vec<(Val<'a>, Val<'a>)>,
    budget: &Budget,
) -> Result<Val<'a>, EvalError> {
    let rounds = keyed.len().checked_ilog2().unwrap_or(0) as usize + 1;
    if let Some((first, _)) = keyed.first() {
        for (key, _) in &keyed {
            if key.kind() != first.kind() {
                return Err(error("list elements must have the same type"));
            }
            order(first, key, budget)?;
            budget.spend_bytes(rounds.saturating_mul(32 + key.byte_length()))?;
        }
    }
    keyed.sort_by(|(left, _), (right, _)| partial_order(left, right).unwrap_or(Ordering::Equal));
    Val::collect(keyed.into_iter().map(|(_, value)| Ok(value)), budget)
}

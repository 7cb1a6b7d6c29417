//! Functions on lists, and on lists as sets.

use std::{cmp::Ordering, collections::BTreeMap};

use super::{Arguments, Function, global, method, overflow};
use crate::expr::cel::compare;
use crate::expr::cel::types::{Type as T, no_overload};
use crate::expr::cel::value::{ELEMENT_STEPS, List, MapKey, Val, ValResult, error, no_such_key};
use crate::expr::{Budget, EvalError};

const ONE: &[T] = &[T::List];
const TWO: &[T] = &[T::List, T::List];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    method("indexOf", &[T::List, T::Dyn], T::Int, |a| position(a, a.list(0)?.iter().enumerate())),
    method("lastIndexOf", &[T::List, T::Dyn], T::Int, |a| position(a, a.list(0)?.iter().enumerate().rev())),
    method("isSorted", ONE, T::Bool, is_sorted),
    method("min", ONE, T::Dyn, |a| extreme(a, Ordering::Less)),
    method("max", ONE, T::Dyn, |a| extreme(a, Ordering::Greater)),
    method("sum", ONE, T::Dyn, sum),
    method("first", ONE, T::Optional, |a| Val::optional(a.list(0)?.get(0))),
    method("last", ONE, T::Optional, |a| Val::optional(a.list(0)?.iter().next_back())),
    method("slice", &[T::List, T::Int, T::Int], T::List, slice),
    method("flatten", ONE, T::List, flatten),
    method("flatten", &[T::List, T::Int], T::List, flatten),
    method("distinct", ONE, T::List, distinct),
    method("reverse", ONE, T::List, |a| Val::collect(a.list(0)?.iter().rev().map(Ok), a.budget)),
    method("sort", ONE, T::List, sort),
    global("lists.range", &[T::Int], T::List, |a| Val::collect((0..a.int(0)?).map(Val::Int).map(Ok), a.budget)),
    global("sets.contains", TWO, T::Bool, |a| includes(a, 0, 1).map(Val::Bool)),
    global("sets.equivalent", TWO, T::Bool, |a| Ok(Val::Bool(includes(a, 0, 1)? && includes(a, 1, 0)?))),
    global("sets.intersects", TWO, T::Bool, |a| any_membership_is(true, a, 0, 1).map(Val::Bool)),
];

#[rustfmt::skip]
pub(super) const KYVERNO: &[Function] = &[
    global("listObjToMap", &[T::List, T::List, T::String, T::String], T::Map, zip_fields),
];

fn position<'a>(
    a: &Arguments<'_, 'a>,
    items: impl Iterator<Item = (usize, Val<'a>)>,
) -> ValResult<'a> {
    Ok(compare::find(items, a.value(1), a.budget)?.map_or(Val::Int(-1), Val::from))
}

fn is_sorted<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let items = a.list(0)?;
    for (left, right) in items.iter().zip(items.iter().skip(1)) {
        if compare::order(&left, &right, a.budget)?.is_gt() {
            return Ok(Val::Bool(false));
        }
    }
    Ok(Val::Bool(true))
}

/// The minimum for `Less` and the maximum for `Greater`. Of equal elements the first wins.
pub(super) fn extreme<'a>(a: &Arguments<'_, 'a>, beyond: Ordering) -> ValResult<'a> {
    let mut items = a.list(0)?.iter();
    let first = items
        .next()
        .ok_or_else(|| error("an empty list has no minimum or maximum"))?;
    items.try_fold(first, |best, item| {
        Ok(if compare::order(&item, &best, a.budget)? == beyond {
            item
        } else {
            best
        })
    })
}

fn sum<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let mut items = a.list(0)?.iter();
    a.budget.spend_items(2 * items.len())?;
    let first = items.next().unwrap_or(Val::Int(0));
    if !matches!(first.kind(), T::Int | T::Uint | T::Double | T::Duration) {
        return Err(error(no_overload("sum", [first.kind()])));
    }
    items.try_fold(first, |total, item| {
        let total = match (&total, &item) {
            (Val::Int(left), Val::Int(right)) => left.checked_add(*right).map(Val::Int),
            (Val::Uint(left), Val::Uint(right)) => left.checked_add(*right).map(Val::Uint),
            (Val::Double(left), Val::Double(right)) => Some(Val::Double(left + right)),
            (Val::Duration(left), Val::Duration(right)) => {
                left.checked_add(*right).map(Val::Duration)
            }
            _ => return Err(error(no_overload("sum", [total.kind(), item.kind()]))),
        };
        total.ok_or_else(overflow)
    })
}

fn slice<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (items, start, end) = (a.list(0)?, a.int(1)?, a.int(2)?);
    match (usize::try_from(start), usize::try_from(end)) {
        (Ok(start), Ok(end)) if start <= end && end <= items.len() => Val::collect(
            (start..end).filter_map(|at| items.get(at)).map(Ok),
            a.budget,
        ),
        _ => Err(error(format!(
            "cannot slice({start}, {end}) a list of {}",
            items.len()
        ))),
    }
}

fn flatten<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let levels = u64::try_from(a.optional_int(1).unwrap_or(1))
        .map_err(|_| error("level must be non-negative"))?;
    let mut flat = Vec::new();
    flatten_into(&mut flat, a.list(0)?, levels, a.budget)?;
    Val::list(flat)
}

fn flatten_into<'a>(
    flat: &mut Vec<Val<'a>>,
    items: &List<'a>,
    levels: u64,
    budget: &Budget,
) -> Result<(), EvalError> {
    budget.spend_items(items.len() * ELEMENT_STEPS)?;
    for item in items.iter() {
        match item {
            Val::List(inner) if levels > 0 => flatten_into(flat, &inner, levels - 1, budget)?,
            other => flat.push(other),
        }
    }
    Ok(())
}

fn distinct<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let mut kept = Vec::new();
    for item in a.list(0)?.iter() {
        if compare::find(kept.iter().cloned().enumerate(), &item, a.budget)?.is_none() {
            kept.push(item);
        }
    }
    Val::list(kept)
}

fn sort<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let items = a.list(0)?;
    a.budget.spend_items(items.len() * 2 * ELEMENT_STEPS)?;
    compare::sort(
        items.iter().map(|item| (item.clone(), item)).collect(),
        a.budget,
    )
}

/// Whether some element of the argument at `members` is in the argument at `set` or, if `wanted` is
/// false, is not in it.
fn any_membership_is(
    wanted: bool,
    a: &Arguments<'_, '_>,
    set: usize,
    members: usize,
) -> Result<bool, EvalError> {
    for member in a.list(members)?.iter() {
        a.budget.spend(2)?;
        if compare::contains(a.list(set)?, &member, a.budget)? == wanted {
            return Ok(true);
        }
    }
    Ok(false)
}

fn includes(a: &Arguments<'_, '_>, set: usize, members: usize) -> Result<bool, EvalError> {
    Ok(!any_membership_is(false, a, set, members)?)
}

fn zip_fields<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let field = |item: &Val<'a>, name| match item {
        Val::Map(entries) => (entries.get(name, a.budget)?).ok_or_else(|| no_such_key(name)),
        other => Err(other.is_not(T::Map)),
    };
    let mut entries = BTreeMap::new();
    for (key, value) in a.list(0)?.iter().zip(a.list(1)?.iter()) {
        let key = MapKey::new(field(&key, a.value(2))?, a.budget)?;
        entries.insert(key, field(&value, a.value(3))?);
    }
    Val::map(entries, a.budget)
}

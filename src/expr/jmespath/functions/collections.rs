//! Functions of lists and maps, and those that take any value.

use std::{borrow::Cow, cmp::Ordering};

use super::{Arguments, CallResult, Function, Takes, refusal};
use crate::expr::EvalError;
use crate::expr::jmespath::data::{Data, DataRef, Entries};

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new("contains", 2, contains),
    Function::new("items", 3, items),
    Function::new("keys", 1, |call| {
        call.map(0)?
            .entries(call.budget)
            .map(|entry| Ok(Data::from(entry?.0)))
            .collect()
    }),
    Function::new("label_match", 2, |call| {
        Ok(call.map(0)?.is_subset(call.map(1)?, call.budget)?.into())
    }),
    Function::new("length", 1, length),
    Function::new("lookup", 2, lookup),
    Function::new("map", 2, |call| {
        call.list(1)?
            .iter()
            .map(|item| (call.expression)(&item))
            .collect()
    })
    .taking(Takes::ExpressionAt(0)),
    Function::new("max", 1, |call| extreme(call, Ordering::Greater)),
    Function::new("max_by", 2, |call| extreme(call, Ordering::Greater))
        .taking(Takes::ExpressionAt(1)),
    Function::variadic("merge", merge),
    Function::new("min", 1, |call| extreme(call, Ordering::Less)),
    Function::new("min_by", 2, |call| extreme(call, Ordering::Less)).taking(Takes::ExpressionAt(1)),
    Function::variadic("not_null", |call| {
        let first = call.values.iter().find(|value| !value.is_null());
        Ok(first.cloned().unwrap_or(Data::NULL))
    }),
    Function::new("object_from_lists", 2, object_from_lists),
    Function::new("reverse", 1, reverse),
    Function::new("sort", 1, sort),
    Function::new("sort_by", 2, sort).taking(Takes::ExpressionAt(1)),
    Function::new("to_array", 1, to_array),
    Function::new("type", 1, |call| Ok(Data::Str(call.any(0).type_name()))),
    Function::new("values", 1, |call| Ok(call.map(0)?.values().collect())),
];

fn contains<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let wanted = call.any(1);
    match call.any(0).by_type() {
        DataRef::Text(_) => {
            let text = call.string(0)?;
            Ok(wanted
                .as_str()
                .is_some_and(|part| text.contains(part))
                .into())
        }
        DataRef::List(list) => {
            for item in list.iter() {
                if item.equals(wanted, call.budget)? {
                    return Ok(true.into());
                }
            }
            Ok(false.into())
        }
        _ => Err(call.mismatch(0, "an array or a string")),
    }
}

fn length<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    match call.any(0).by_type() {
        DataRef::Text(_) => Ok(call.string(0)?.chars().count().into()),
        DataRef::List(list) => Ok(list.len().into()),
        DataRef::Map(map) => Ok(map.len().into()),
        _ => Err(call.mismatch(0, "a string, an array or an object")),
    }
}

fn lookup<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let found = match call.any(0).by_type() {
        DataRef::Map(map) => map.get(call.string(1)?),
        DataRef::List(list) => call
            .integer(1)?
            .try_into()
            .ok()
            .and_then(|index| list.get(index)),
        _ => return Err(call.mismatch(0, "an object or an array")),
    };
    Ok(found.unwrap_or(Data::NULL))
}

fn items<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    call.string(1).and(call.string(2))?;
    let pair = |key: Data<'a>, value: Data<'a>| -> CallResult<'a> {
        call.budget.spend_map(0)?;
        let name = |index| call.any(index).to_text(call.budget);
        Ok(Entries::from([(name(1)?, key), (name(2)?, value)]).into())
    };
    match call.any(0).by_type() {
        DataRef::Map(map) => map
            .entries(call.budget)
            .map(|entry| entry.and_then(|(key, value)| pair(key.into(), value)))
            .collect(),
        DataRef::List(list) => list
            .iter()
            .enumerate()
            .map(|(index, value)| pair(index.into(), value))
            .collect(),
        _ => Err(call.mismatch(0, "an object or an array")),
    }
}

fn merge<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    call.budget.spend_map(0)?;
    let mut merged = Entries::new();
    for index in 0..call.values.len() {
        for entry in call.map(index)?.entries(call.budget) {
            merged.extend([entry?]);
        }
    }
    Ok(merged.into())
}

fn object_from_lists<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    call.budget.spend_map(0)?;
    let values = call.list(1)?;
    let mut entries = Entries::new();
    for (index, key) in call.list(0)?.iter().enumerate() {
        let key: Cow<'a, str> = match key.by_type() {
            DataRef::Text(_) | DataRef::Bool(_) | DataRef::Number(_) => key.to_text(call.budget)?,
            _ => return Err(refusal("keys must be strings, numbers or booleans")),
        };
        call.budget.spend_bytes(key.len())?;
        entries.insert(key, values.get(index).unwrap_or(Data::NULL));
    }
    Ok(entries.into())
}

fn reverse<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    match call.any(0).by_type() {
        DataRef::Text(_) => call.output(call.string(0)?.chars().rev().collect::<String>()),
        DataRef::List(_) => Ok(call.list(0)?.iter().rev().collect()),
        _ => Err(call.mismatch(0, "an array or a string")),
    }
}

fn to_array<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    Ok(match call.any(0) {
        list if list.as_list().is_some() => list.clone(),
        other => [other.clone()].into_iter().collect(),
    })
}

/// An element and what it is ordered by.
struct Keyed<'a> {
    key: Data<'a>,
    item: Data<'a>,
}

/// The first argument's elements, with keys that are all numbers or all strings.
fn keyed<'a>(call: &Arguments<'_, 'a>) -> Result<Vec<Keyed<'a>>, EvalError> {
    let mut all: Vec<Keyed<'a>> = Vec::new();
    for item in call.list(0)?.iter() {
        let key = (call.expression)(&item)?;
        let kind = all.first().map_or(&key, |first| &first.key).type_name();
        if key.type_name() != kind || !matches!(kind, "number" | "string") {
            return Err(refusal("it orders either numbers or strings"));
        }
        // Sorting compares each key several times.
        call.budget
            .spend_bytes(4 * (size_of::<Keyed<'_>>() + key.as_str().map_or(0, str::len)))?;
        all.push(Keyed { key, item });
    }
    Ok(all)
}

fn order(left: &Keyed<'_>, right: &Keyed<'_>) -> Ordering {
    let numeric = left.key.as_f64().partial_cmp(&right.key.as_f64());
    numeric
        .unwrap_or(Ordering::Equal)
        .then_with(|| left.key.as_str().cmp(&right.key.as_str()))
}

fn sort<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let mut all = keyed(call)?;
    all.sort_by(order);
    Ok(all.into_iter().map(|keyed| keyed.item).collect())
}

/// The minimum for `Less` and the maximum for `Greater`. Of equal elements the first wins.
fn extreme<'a>(call: &Arguments<'_, 'a>, direction: Ordering) -> CallResult<'a> {
    let better = |best, next| match order(&next, &best) == direction {
        true => next,
        false => best,
    };
    let best = keyed(call)?.into_iter().reduce(better);
    Ok(best.map_or(Data::NULL, |best| best.item))
}

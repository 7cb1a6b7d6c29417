//! Compares objects. List items that have names are matched by name and not by index, since the
//! server adds items of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use crate::k8s::quantity::Quantity;
use crate::k8s::server_generated::{CHANGING_METADATA, FIXED_METADATA};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Child<'a> {
    Key(&'a str),
    Named(&'a str),
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place<'a>(Vec<Child<'a>>);

impl<'a> Place<'a> {
    /// Null where there is nothing.
    pub(crate) fn within<'v>(&self, object: &'v Value) -> &'v Value {
        let found = self.0.iter().try_fold(object, |value, step| match step {
            Child::Key(key) => value.get(key),
            Child::Named(name) => value
                .as_array()?
                .iter()
                .find(|item| name_of(item) == Some(name)),
        });
        found.unwrap_or(&Value::Null)
    }

    /// The deepest places at which two objects differ.
    pub(crate) fn differing(left: &'a Value, right: &'a Value) -> BTreeSet<Self> {
        let mut found = BTreeSet::new();
        let mut pending = vec![(Self::default(), left, right)];
        while let Some((place, left, right)) = pending.pop() {
            if left == right {
                continue;
            }
            let Some((left, right)) = parts(left).zip(parts(right)) else {
                found.insert(place);
                continue;
            };
            for step in left.keys().chain(right.keys()).collect::<BTreeSet<_>>() {
                let side = |parts: &BTreeMap<Child<'a>, &'a Value>| {
                    parts.get(step).copied().unwrap_or(&Value::Null)
                };
                pending.push((
                    Self([&place.0[..], &[*step]].concat()),
                    side(&left),
                    side(&right),
                ));
            }
        }
        found
    }
}

/// As in `spec.containers[app].image`.
impl fmt::Display for Place<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .enumerate()
            .try_for_each(|(index, step)| match step {
                Child::Key(key) if index == 0 => write!(out, "{key}"),
                Child::Key(key) => write!(out, ".{key}"),
                Child::Named(name) => write!(out, "[{name}]"),
            })
    }
}

fn name_of(item: &Value) -> Option<&str> {
    item.get("name")?.as_str()
}

/// The children of a map or a list of named items. `None` for a value that is compared whole.
fn parts(value: &Value) -> Option<BTreeMap<Child<'_>, &Value>> {
    match value {
        Value::Null => Some(BTreeMap::new()),
        Value::Object(fields) => Some(
            fields
                .iter()
                .map(|(key, value)| (Child::Key(key), value))
                .collect(),
        ),
        Value::Array(items) => {
            let named = items
                .iter()
                .map(|item| Some((Child::Named(name_of(item)?), item)));
            named
                .collect::<Option<BTreeMap<_, _>>>()
                .filter(|named| named.len() == items.len())
        }
        _ => None,
    }
}

/// Whether this is a list in which each item has a name of its own.
pub(crate) fn is_named_list(value: &Value) -> bool {
    value.is_array() && parts(value).is_some()
}

/// Removes the metadata that the server sets by itself.
pub(crate) fn drop_bookkeeping(object: &mut Value) {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        for key in FIXED_METADATA.into_iter().chain(CHANGING_METADATA) {
            metadata.remove(key);
        }
    }
}

pub(crate) fn is_zero(value: &Value) -> bool {
    value.is_null() || *value == false || *value == 0 || *value == ""
}

/// Whether `found` is `wanted` with defaults added and quantities in canonical form.
pub(crate) fn includes(found: &Value, wanted: &Value) -> bool {
    let quantity = |value: &Value| match value {
        Value::String(text) => Quantity::parse(text),
        Value::Number(number) => Quantity::parse(&number.to_string()),
        _ => None,
    };
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => wanted.iter().all(|(key, wanted)| {
            found
                .get(key)
                .map_or(is_zero(wanted), |found| includes(found, wanted))
        }),
        (Value::Array(found), Value::Array(wanted)) => wanted
            .iter()
            .all(|wanted| found.iter().any(|found| includes(found, wanted))),
        _ => {
            found == wanted
                || quantity(found)
                    .zip(quantity(wanted))
                    .is_some_and(|(a, b)| a == b)
        }
    }
}

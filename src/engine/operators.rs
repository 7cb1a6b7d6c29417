//! The operators of a condition. Operands of the wrong types give false, never an error.

use std::borrow::Cow;
use std::cmp::Ordering;

use serde_json::Value;

use super::scalar::satisfies;
use crate::expr::{Budget, glob};
use crate::k8s::number::shortest;
use crate::k8s::quantity::Quantity;
use crate::k8s::{duration, number};
use crate::policy::{Operator, ScalarTerm};

const NANOSECONDS: f64 = 1e9;

#[derive(Clone, Copy)]
pub(super) enum Side {
    Key,
    Value,
}

pub(super) struct OperatorEvaluator<'a> {
    /// Whether the wildcards in a member of one side count as such.
    pub(super) is_glob: &'a dyn Fn(Side, &str) -> bool,
    pub(super) budget: &'a Budget,
}

/// The value of a set operator, read as a set.
enum ValueSet<'v> {
    /// A list that holds only strings.
    Strings(&'v [Value]),
    /// As text, which is made once rather than for each comparison.
    Members(Vec<Cow<'v, str>>),
    /// Parsed from a string that holds a JSON array.
    Parsed(Vec<String>),
    Single(Cow<'v, str>),
    Range(Box<ScalarTerm>),
}

impl OperatorEvaluator<'_> {
    pub(super) fn evaluate(&self, key: &Value, operator: Operator, value: &Value) -> bool {
        !key.is_null()
            && match operator {
                Operator::Equals => self.equals(key, value),
                Operator::NotEquals => !self.equals(key, value),
                Operator::Order(relation) => {
                    order(key, value).is_some_and(|found| relation.holds(found))
                }
                Operator::DurationOrder(relation) => {
                    let found = seconds(key)
                        .zip(seconds(value))
                        .and_then(|(a, b)| a.partial_cmp(&b));
                    found.is_some_and(|found| relation.holds(found))
                }
                _ => match key {
                    Value::Array(members) => self.list_in(members, operator, value),
                    Value::Object(_) => None,
                    _ => self
                        .scalar_in(&as_member(key), operator, value)
                        .map(|is_in| is_in != operator.is_negative()),
                }
                .unwrap_or(false),
            }
    }

    /// Whether the budget covers comparing the two.
    fn pay(&self, left: &str, right: &str) -> bool {
        let weight = |text: &str| 1 + text.len() / 64;
        self.budget
            .spend_items(weight(left).saturating_mul(weight(right)))
            .is_ok()
    }

    fn globs(&self, side: Side, pattern: &str, text: &str) -> bool {
        glob::has_wildcard(pattern) && glob::matches(pattern, text) && (self.is_glob)(side, pattern)
    }

    fn value_covers(&self, key: &str, value: &str) -> bool {
        self.pay(key, value) && (key == value || self.globs(Side::Value, value, key))
    }

    fn equals(&self, key: &Value, value: &Value) -> bool {
        match (key, value) {
            (Value::Number(key), Value::Number(value)) => number::equal(key, value),
            (Value::Number(key), Value::String(value)) => value.parse().ok() == key.as_f64(),
            (Value::String(text), _) => match (durations(key, value), value) {
                (Some(ordering), _) => ordering.is_eq(),
                (None, Value::String(value)) => match Quantity::parse(text) {
                    Some(key) => {
                        Quantity::parse(value).is_some_and(|value| key.cmp(&value).is_eq())
                    }
                    None => self.value_covers(text, value),
                },
                (None, _) => false,
            },
            _ => self.deep_equals(key, value),
        }
    }

    fn deep_equals(&self, left: &Value, right: &Value) -> bool {
        self.budget.spend(1).is_ok()
            && match (left, right) {
                (Value::Number(a), Value::Number(b)) => number::equal(a, b),
                (Value::Array(a), Value::Array(b)) => {
                    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| self.deep_equals(a, b))
                }
                (Value::Object(a), Value::Object(b)) => {
                    let is_shared =
                        |(key, a)| b.get::<String>(key).is_some_and(|b| self.deep_equals(a, b));
                    a.len() == b.len() && a.iter().all(is_shared)
                }
                _ => left == right,
            }
    }

    /// `None` if the value is no set, which makes the negative operators false too.
    fn scalar_in(&self, key: &str, operator: Operator, value: &Value) -> Option<bool> {
        let set = match value {
            Value::Array(members) => self.members(members)?,
            Value::String(text) if self.value_covers(key, text) => return Some(true),
            Value::String(text) => self.parse_set(text, operator)?,
            _ => return None,
        };
        Some(match &set {
            ValueSet::Strings(_) | ValueSet::Members(_) | ValueSet::Range(_) => {
                self.contains(&set, key, false)
            }
            ValueSet::Parsed(_) | ValueSet::Single(_) => self.contains(&set, key, true),
        })
    }

    fn list_in(&self, keys: &[Value], operator: Operator, value: &Value) -> Option<bool> {
        let set = match value {
            Value::Array(members) => self.members(members)?,
            Value::String(text) if matches!(keys, [only] if as_member(only) == *text) => {
                return Some(!operator.is_negative());
            }
            Value::String(text) => self.parse_set(text, operator)?,
            Value::Number(_) | Value::Bool(_)
                if matches!(operator, Operator::AnyIn | Operator::AnyNotIn) =>
            {
                ValueSet::Single(as_member(value))
            }
            _ => return None,
        };
        let mut found = keys
            .iter()
            .map(|key| self.contains(&set, &as_member(key), operator.is_deprecated()));
        Some(match operator {
            Operator::AnyIn => found.any(|is_in| is_in),
            Operator::AnyNotIn | Operator::NotIn => found.any(|is_in| !is_in),
            Operator::AllNotIn => found.all(|is_in| !is_in),
            _ => found.all(|is_in| is_in),
        })
    }

    fn members<'v>(&self, members: &'v [Value]) -> Option<ValueSet<'v>> {
        self.budget.spend_items(members.len()).ok()?;
        if members.iter().all(Value::is_string) {
            return Some(ValueSet::Strings(members));
        }
        Some(ValueSet::Members(members.iter().map(as_member).collect()))
    }

    fn parse_set<'v>(&self, text: &'v str, operator: Operator) -> Option<ValueSet<'v>> {
        self.budget.spend_bytes(text.len()).ok()?;
        if operator.is_deprecated() {
            return serde_json::from_str(text).ok().map(ValueSet::Parsed);
        }
        if let Some(range) = ScalarTerm::range(text) {
            return Some(ValueSet::Range(Box::new(range)));
        }
        let may_be_json = text
            .trim_start()
            .starts_with(|c: char| "[{\"-tfn".contains(c) || c.is_ascii_digit());
        if may_be_json && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() {
            return serde_json::from_str(text).ok().map(ValueSet::Parsed);
        }
        Some(ValueSet::Single(text.into()))
    }

    fn contains(&self, set: &ValueSet, key: &str, is_exact: bool) -> bool {
        // Once the budget is spent the search ends at once, and its answer is discarded.
        let key_is_glob = !is_exact && glob::has_wildcard(key);
        let is_same = |member: &str| {
            !self.pay(key, member)
                || if is_exact {
                    key == member
                } else {
                    self.value_covers(key, member)
                        || key_is_glob && self.globs(Side::Key, key, member)
                }
        };
        match set {
            ValueSet::Strings(members) => members.iter().filter_map(Value::as_str).any(is_same),
            ValueSet::Members(members) => members.iter().any(|member| is_same(member)),
            ValueSet::Parsed(members) => members.iter().any(|member| is_same(member)),
            ValueSet::Single(member) => is_same(member),
            ValueSet::Range(range) => satisfies(range, &key.into()),
        }
    }
}

/// A member of a set as text, with numbers as Go prints them.
fn as_member(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Null => "<nil>".into(),
        Value::Bool(true) => "true".into(),
        Value::Bool(false) => "false".into(),
        _ => match value.as_f64().filter(|_| value.is_f64()) {
            Some(float) => shortest(float).into(),
            None => value.to_string().into(),
        },
    }
}

/// Compares as durations if one side is written as one and the other is too, or is a number.
fn durations(key: &Value, value: &Value) -> Option<Ordering> {
    let written = |side: &Value| {
        side.as_str()
            .filter(|text| *text != "0")
            .and_then(duration::parse)
    };
    let whole_seconds = |side: &Value| Some((side.as_f64()?.trunc() * NANOSECONDS) as i64);
    match (written(key), written(value)) {
        (Some(key), Some(value)) => Some(key.cmp(&value)),
        (Some(key), None) => Some(key.cmp(&whole_seconds(value)?)),
        (None, Some(value)) => Some(whole_seconds(key)?.cmp(&value)),
        (None, None) => None,
    }
}

fn order(key: &Value, value: &Value) -> Option<Ordering> {
    let texts = key.as_str().zip(value.as_str());
    let quantities =
        || texts.and_then(|(a, b)| Some(Quantity::parse(a)?.cmp(&Quantity::parse(b)?)));
    let float = |side: &Value| side.as_f64().or_else(|| side.as_str()?.parse().ok());
    let versions = || {
        let (key, value) = texts?;
        let [key, value] = [key, value].map(|text| semver::Version::parse(text).ok());
        Some(key?.cmp_precedence(&value?))
    };
    durations(key, value)
        .or_else(quantities)
        .or_else(|| float(key)?.partial_cmp(&float(value)?))
        .or_else(versions)
}

fn seconds(side: &Value) -> Option<f64> {
    match side {
        Value::String(text) => Some(duration::parse(text)? as f64 / NANOSECONDS),
        other => other.as_f64().map(f64::trunc),
    }
}

//! Tests one value against the leaf of a pattern.

use std::borrow::Cow;

use serde_json::Value;

use crate::k8s::number::scientific;
use crate::k8s::quantity::Quantity;
use crate::k8s::{duration, number};
use crate::policy::{Operand, Relation, Scalar, ScalarTerm};

/// A missing value is passed as null.
pub(crate) fn matches(pattern: &Scalar, value: &Value) -> bool {
    match (pattern, value) {
        (Scalar::Null, Value::Null | Value::Bool(false)) => true,
        (Scalar::Null, Value::String(text)) => text.is_empty(),
        (Scalar::Null, Value::Number(found)) => found.as_f64() == Some(0.0),
        (Scalar::Bool(wanted), Value::Bool(found)) => wanted == found,
        (Scalar::Number(wanted), Value::Number(found)) => number::equal(wanted, found),
        (Scalar::Number(wanted), Value::String(text)) => text.parse().ok() == wanted.as_f64(),
        (
            Scalar::Text {
                source,
                alternatives,
            },
            _,
        ) => {
            value == source
                || alternatives
                    .iter()
                    .any(|terms| terms.iter().all(|term| satisfies(term, value)))
        }
        _ => false,
    }
}

pub(super) fn satisfies(term: &ScalarTerm, value: &Value) -> bool {
    match term {
        ScalarTerm::Compare(relation, operand) => compare(value, *relation, operand),
        ScalarTerm::Within(low, high) => {
            compare(value, Relation::GreaterOrEqual, low)
                && compare(value, Relation::LessOrEqual, high)
        }
        ScalarTerm::Outside(low, high) => {
            compare(value, Relation::Less, low) || compare(value, Relation::Greater, high)
        }
    }
}

/// Compares as durations, quantities or text: the first that both sides can be read as.
fn compare(value: &Value, relation: Relation, operand: &Operand) -> bool {
    let durations = || {
        let wanted = operand.nanoseconds?;
        Some(as_duration(value)?.cmp(&wanted))
    };
    let quantities = || {
        let wanted = operand.quantity?;
        Some(as_quantity(value)?.cmp(&wanted))
    };
    if let Some(ordering) = durations().or_else(quantities) {
        return relation.holds(ordering);
    }
    let is_match = || as_text(value).map(|text| operand.glob.matches(&text));
    match relation {
        Relation::Equal => is_match() == Some(true),
        Relation::NotEqual => is_match() == Some(false),
        _ => false,
    }
}

fn as_duration(value: &Value) -> Option<i64> {
    match value {
        Value::Null => Some(0),
        Value::String(text) => duration::parse(text),
        Value::Number(number) => number.as_i64().filter(|number| *number == 0),
        _ => None,
    }
}

fn as_quantity(value: &Value) -> Option<Quantity> {
    match value {
        Value::Null => Quantity::parse("0"),
        Value::String(text) => Quantity::parse(text),
        Value::Number(number) if number.is_f64() => Quantity::from_f64(number.as_f64()?),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => Some(integer.into()),
            None => Quantity::parse(&number.to_string()),
        },
        _ => None,
    }
}

fn as_text(value: &Value) -> Option<Cow<'_, str>> {
    Some(match value {
        Value::String(text) => text.into(),
        Value::Bool(true) => "true".into(),
        Value::Bool(false) => "false".into(),
        Value::Number(number) if number.is_f64() => scientific(number.as_f64()?, 'E').into(),
        Value::Number(number) => number.to_string().into(),
        _ => return None,
    })
}

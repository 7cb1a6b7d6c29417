//! Copies a CEL value to JSON.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::library::to_text;
use super::value::{Val, error};
use crate::expr::{Budget, EvalError};
use crate::k8s::number;

/// What serde_json will read back.
const MAX_DEPTH: usize = 127;

pub(super) fn to_json(value: &Val<'_>, budget: &Budget) -> Result<Value, EvalError> {
    to_json_at(value, 0, budget)
}

fn to_json_at(value: &Val<'_>, depth: usize, budget: &Budget) -> Result<Value, EvalError> {
    if depth > MAX_DEPTH {
        return Err(EvalError::Limit(format!(
            "the result is nested deeper than the limit of {MAX_DEPTH} levels"
        )));
    }
    budget.spend_bytes(64 + value.byte_length())?;
    let inner = |value: &Val<'_>| to_json_at(value, depth + 1, budget);
    Ok(match value {
        Val::Null | Val::Optional(None) => Value::Null,
        Val::Optional(Some(built)) => inner(&built.contents)?,
        Val::Bool(value) => Value::from(*value),
        Val::Int(number) => Value::from(*number),
        Val::Uint(number) => Value::from(*number),
        Val::Double(value) => number::from_f64(*value)
            .ok_or_else(|| error("NaN and infinity have no JSON form"))?
            .into(),
        Val::String(text) => Value::from(&**text),
        Val::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
        Val::Timestamp(..) | Val::Duration(_) => to_text(value)?.into(),
        Val::List(items) => (items.iter().map(|item| inner(&item))).collect::<Result<_, _>>()?,
        Val::Map(entries) => {
            budget.spend(40)?;
            let entries = entries.iter().map(|(key, item)| {
                budget.spend_bytes(64 + key.byte_length())?;
                Ok((key.as_str()?.to_owned(), inner(&item)?))
            });
            Value::Object(entries.collect::<Result<_, EvalError>>()?)
        }
        Val::Type(_) | Val::Opaque(_) => {
            return Err(error(format!("a {} has no JSON form", value.kind())));
        }
    })
}

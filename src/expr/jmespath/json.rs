//! Compact JSON as Go writes it, so that policies which compare or store it see the same text.

use std::fmt::Write;

use serde_json::Number;

use super::data::{Data, DataRef};
use crate::expr::{Budget, EvalError};

pub(super) fn to_string(data: &Data<'_>, budget: &Budget) -> Result<String, EvalError> {
    let mut out = String::new();
    write(data, &mut out, budget)?;
    Ok(out)
}

fn write(data: &Data<'_>, out: &mut String, budget: &Budget) -> Result<(), EvalError> {
    match data.by_type() {
        DataRef::Null => budget.append(out, "null"),
        DataRef::Bool(flag) => budget.append(out, if flag { "true" } else { "false" }),
        DataRef::Number(value) => budget.append(out, &number(value)),
        DataRef::Text(text) => budget.append(out, &quoted(text)),
        DataRef::List(list) => {
            out.push('[');
            for (index, item) in list.iter().enumerate() {
                out.extend((index > 0).then_some(','));
                write(&item, out, budget)?;
            }
            budget.append(out, "]")
        }
        DataRef::Map(map) => {
            out.push('{');
            for (index, entry) in map.entries(budget).enumerate() {
                let (key, item) = entry?;
                out.extend((index > 0).then_some(','));
                budget.append(out, &quoted(&key))?;
                out.push(':');
                write(&item, out, budget)?;
            }
            budget.append(out, "}")
        }
    }
}

fn number(number: &Number) -> String {
    match number.as_f64().filter(|_| number.is_f64()) {
        None => number.to_string(),
        Some(float) if float.abs() >= 1e21 => format!("{float:e}").replace('e', "e+"),
        Some(float) if float != 0.0 && float.abs() < 1e-6 => format!("{float:e}"),
        Some(float) => float.to_string(),
    }
}

pub(super) fn quoted(text: &str) -> String {
    let mut out = String::with_capacity(text.len() + 2);
    out.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => out.extend(['\\', character]),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            '\0'..' ' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                let _ = write!(out, "\\u{:04x}", u32::from(character));
            }
            _ => out.push(character),
        }
    }
    out.push('"');
    out
}

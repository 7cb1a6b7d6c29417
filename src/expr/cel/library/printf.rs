//! `'%s'.format([...])`.

use super::{Arguments, strings::quote, to_text};
use crate::expr::cel::types::Type;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::expr::{Budget, EvalError};

const DEFAULT_PRECISION: usize = 6;
/// What formatting one value costs.
const VALUE_STEPS: u64 = 40;

pub(super) fn format<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (mut rest, mut values) = (a.text(0)?, a.list(1)?.iter());
    let mut out = Formatter {
        text: String::new(),
        budget: a.budget,
    };
    while let Some((plain, clause)) = rest.split_once('%') {
        out.push(plain)?;
        let (precision, clause) = precision(clause)?;
        let mut characters = clause.chars();
        match characters.next() {
            Some('%') => out.push("%")?,
            Some(verb) => {
                let value = values
                    .next()
                    .ok_or_else(|| error("format: too few arguments"))?;
                out.clause(verb, precision, &value)?;
            }
            None => return Err(error("format: the text ends inside a clause")),
        }
        rest = characters.as_str();
    }
    out.push(rest)?;
    Ok(Val::text(out.text))
}

fn precision(clause: &str) -> Result<(usize, &str), EvalError> {
    let Some(clause) = clause.strip_prefix('.') else {
        return Ok((DEFAULT_PRECISION, clause));
    };
    let rest = clause.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = clause
        .strip_suffix(rest)
        .and_then(|digits| digits.parse::<u8>().ok());
    let digits = digits.ok_or_else(|| error("format: a precision must be from 0 to 255"))?;
    Ok((digits.into(), rest))
}

struct Formatter<'b> {
    text: String,
    budget: &'b Budget,
}

impl Formatter<'_> {
    fn push(&mut self, piece: &str) -> Result<(), EvalError> {
        self.budget.append(&mut self.text, piece)
    }

    fn clause(&mut self, verb: char, precision: usize, value: &Val<'_>) -> Result<(), EvalError> {
        self.budget.spend(VALUE_STEPS)?;
        let whole = value.whole().filter(|_| value.kind() != Type::Double);
        let sign = if whole < Some(0) { "-" } else { "" };
        let text = match (verb, value, whole.map(i128::unsigned_abs)) {
            ('s', ..) => return self.value(value, false),
            ('d', _, Some(size)) => format!("{sign}{size}"),
            ('b', _, Some(size)) => format!("{sign}{size:b}"),
            ('o', _, Some(size)) => format!("{sign}{size:o}"),
            ('x' | 'X', _, Some(size)) => format!("{sign}{size:x}"),
            ('b', Val::Bool(value), _) => u8::from(*value).to_string(),
            ('x' | 'X', Val::String(text), _) => hex::encode(&**text),
            ('x' | 'X', Val::Bytes(bytes), _) => hex::encode(bytes),
            ('f', Val::Double(number), _) => {
                self.fixed(*number, precision).map(|text| grouped(&text))?
            }
            ('e', Val::Double(number), _) => format!("{number:.precision$e}"),
            _ => {
                return Err(error(format!(
                    "format: %{verb} does not apply to {}",
                    value.kind()
                )));
            }
        };
        self.push(&if verb == 'X' {
            text.to_ascii_uppercase()
        } else {
            text
        })
    }

    /// Exact decimal expansion is slow, the more so the more digits it makes.
    fn fixed(&self, number: f64, precision: usize) -> Result<String, EvalError> {
        let text = format!("{number:.precision$}");
        self.budget.spend_items(text.len() * 16)?;
        Ok(text)
    }

    /// Inside a list or map, values are written as CEL literals.
    fn value(&mut self, value: &Val<'_>, nested: bool) -> Result<(), EvalError> {
        self.budget.spend(VALUE_STEPS)?;
        self.budget
            .spend_bytes(value.byte_length().saturating_mul(8))?;
        let text = match value {
            Val::List(items) => {
                self.push("[")?;
                for (position, item) in items.iter().enumerate() {
                    self.push(if position == 0 { "" } else { ", " })?;
                    self.value(&item, true)?;
                }
                "]".to_owned()
            }
            Val::Map(entries) => {
                self.push("{")?;
                for (position, (key, item)) in entries.iter().enumerate() {
                    self.push(if position == 0 { "" } else { ", " })?;
                    self.value(&key, true)?;
                    self.push(":")?;
                    self.value(&item, true)?;
                }
                "}".to_owned()
            }
            Val::Null => "null".to_owned(),
            Val::Type(kind) => kind.to_string(),
            Val::String(text) if nested => quote(text),
            Val::Bytes(_) if nested => format!("b{}", quote(&to_text(value)?)),
            Val::Double(number) if nested => self.fixed(*number, DEFAULT_PRECISION)?,
            Val::Timestamp(..) if nested => format!("timestamp(\"{}\")", to_text(value)?),
            Val::Duration(_) if nested => format!("duration(\"{}\")", to_text(value)?),
            _ => to_text(value)?,
        };
        self.push(&text)
    }
}

/// Kubernetes formats `%f` for en-US, with commas between thousands.
fn grouped(number: &str) -> String {
    let whole = number.find('.').unwrap_or(number.len());
    let first = usize::from(number.starts_with('-'));
    let mut text = String::new();
    for (at, character) in number.char_indices() {
        if at > first && at < whole && (whole - at).is_multiple_of(3) {
            text.push(',');
        }
        text.push(character);
    }
    text
}

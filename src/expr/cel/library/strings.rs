//! String functions. Positions count characters, not bytes.

use std::collections::BTreeMap;

use super::{Arguments, Function, global, method, printf};
use crate::expr::EvalError;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{MapKey, Text, Val, ValResult, error};
use crate::k8s::attributes::service_account;
use crate::k8s::pointer;

const ONE: &[T] = &[T::String];
const TWO: &[T] = &[T::String, T::String];
const TWO_AND_INT: &[T] = &[T::String, T::String, T::Int];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    method("contains", TWO, T::Bool, |a| Ok(Val::Bool(a.text(0)?.contains(a.text(1)?)))).costing(3),
    method("startsWith", TWO, T::Bool, |a| Ok(Val::Bool(a.text(0)?.starts_with(a.text(1)?)))).costing(1),
    method("endsWith", TWO, T::Bool, |a| Ok(Val::Bool(a.text(0)?.ends_with(a.text(1)?)))).costing(1),
    method("charAt", &[T::String, T::Int], T::String, char_at).costing(4),
    method("indexOf", TWO, T::Int, index_of).costing(4),
    method("indexOf", TWO_AND_INT, T::Int, index_of).costing(4),
    method("lastIndexOf", TWO, T::Int, last_index_of).costing(4),
    method("lastIndexOf", TWO_AND_INT, T::Int, last_index_of).costing(4),
    method("lowerAscii", ONE, T::String, |a| Ok(Val::text(a.text(0)?.to_ascii_lowercase()))).costing(4),
    method("upperAscii", ONE, T::String, |a| Ok(Val::text(a.text(0)?.to_ascii_uppercase()))).costing(4),
    method("trim", ONE, T::String, |a| Ok(Val::text(a.text(0)?.trim()))),
    method("reverse", ONE, T::String, |a| Ok(Val::text(a.text(0)?.chars().rev().collect::<String>()))).costing(6),
    method("replace", &[T::String, T::String, T::String], T::String, replace).costing(4),
    method("replace", &[T::String, T::String, T::String, T::Int], T::String, replace).costing(4),
    method("split", TWO, T::List, split).costing(4),
    method("split", TWO_AND_INT, T::List, split).costing(4),
    method("substring", &[T::String, T::Int], T::String, substring).costing(4),
    method("substring", &[T::String, T::Int, T::Int], T::String, substring).costing(4),
    method("join", &[T::List], T::String, join).costing(4),
    method("join", &[T::List, T::String], T::String, join).costing(4),
    method("format", &[T::String, T::List], T::String, printf::format).costing(12),
    global("strings.quote", ONE, T::String, |a| Ok(Val::text(quote(a.text(0)?)))).costing(8),
    global("jsonpatch.escapeKey", ONE, T::String, |a| Ok(Val::text(pointer::escape(a.text(0)?)))).costing(24),
];

#[rustfmt::skip]
pub(super) const KYVERNO: &[Function] = &[
    global("parseServiceAccount", ONE, T::Map, parse_service_account),
];

/// `text` cut before the character at `position`, which may be its length.
fn cut(text: &str, position: i64) -> Result<(&str, &str), EvalError> {
    let mut starts = text.char_indices().map(|(at, _)| at).chain([text.len()]);
    (usize::try_from(position).ok())
        .and_then(|position| text.split_at_checked(starts.nth(position)?))
        .ok_or_else(|| error(format!("index out of range: {position}")))
}

fn char_at<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (_, rest) = cut(a.text(0)?, a.int(1)?)?;
    Ok(Val::text(rest.chars().take(1).collect::<String>()))
}

fn substring<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let text = a.text(0)?;
    let head = a
        .optional_int(2)
        .map_or(Ok((text, "")), |end| cut(text, end))?
        .0;
    Ok(Val::text(cut(head, a.int(1)?)?.1))
}

/// The character position of a byte offset, or -1.
fn position<'a>(text: &str, offset: Option<usize>) -> Val<'a> {
    let before = offset.and_then(|offset| text.get(..offset));
    before.map_or(Val::Int(-1), |before| Val::from(before.chars().count()))
}

/// Where a search starts, in bytes. `None` is at or past the end, where nothing is found.
fn search_start(text: &str, from: i64, wanted: &str) -> Result<Option<usize>, EvalError> {
    match cut(text, from) {
        Ok((before, _)) => Ok(Some(before.len())),
        Err(cause) if from < 0 => Err(cause),
        Err(_) => Ok(wanted.is_empty().then_some(text.len())),
    }
}

fn index_of<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (text, wanted) = (a.text(0)?, a.text(1)?);
    let start = search_start(text, a.optional_int(2).unwrap_or(0), wanted)?;
    Ok(position(
        text,
        start.and_then(|start| Some(start + text.get(start..)?.find(wanted)?)),
    ))
}

fn last_index_of<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (text, wanted) = (a.text(0)?, a.text(1)?);
    let start = (a.optional_int(2)).map_or(Ok(Some(text.len())), |from| {
        search_start(text, from, wanted)
    })?;
    let head = start.and_then(|start| text.get(..text.floor_char_boundary(start + wanted.len())));
    Ok(position(text, head.and_then(|head| head.rfind(wanted))))
}

/// A count where a negative or absent one means no limit.
pub(super) fn limit(a: &Arguments<'_, '_>, position: usize) -> usize {
    let count = a
        .optional_int(position)
        .and_then(|count| count.try_into().ok());
    count.unwrap_or(usize::MAX)
}

fn replace<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (text, new) = (a.text(0)?, a.text(2)?);
    let (mut result, mut done) = (String::new(), 0);
    for (at, old) in text.match_indices(a.text(1)?).take(limit(a, 3)) {
        a.budget
            .append(&mut result, text.get(done..at).unwrap_or_default())?;
        a.budget.append(&mut result, new)?;
        done = at + old.len();
    }
    a.budget
        .append(&mut result, text.get(done..).unwrap_or_default())?;
    Ok(Val::text(result))
}

fn split<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (text, separator, count) = (a.text(0)?, a.text(1)?, limit(a, 2));
    if separator.is_empty() && count > 0 {
        // Rust also finds the empty separator at both ends; Go does not.
        let pieces = text.splitn(count.saturating_add(1), "");
        return a.texts(pieces.filter(|piece| !piece.is_empty()));
    }
    a.texts(text.splitn(count, separator))
}

fn join<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let separator = a.values.get(1).map_or(Ok(""), Val::as_str)?;
    let mut result = String::new();
    for (position, item) in a.list(0)?.iter().enumerate() {
        a.budget
            .append(&mut result, if position == 0 { "" } else { separator })?;
        a.budget.append(&mut result, item.as_str()?)?;
    }
    Ok(Val::text(result))
}

pub(super) fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '\x07' => quoted.push_str("\\a"),
            '\x08' => quoted.push_str("\\b"),
            '\x0b' => quoted.push_str("\\v"),
            '\x0c' => quoted.push_str("\\f"),
            '\n' | '\r' | '\t' | '\\' | '"' => quoted.extend(character.escape_default()),
            _ => quoted.push(character),
        }
    }
    quoted + "\""
}

/// Both fields are empty for a user that is not a service account.
fn parse_service_account<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (namespace, name) = service_account(a.text(0)?).unwrap_or_default();
    let fields = [("Name", name), ("Namespace", namespace)]
        .map(|(field, text)| (MapKey::String(Text::Borrowed(field)), Val::text(text)));
    Val::map(BTreeMap::from(fields), a.budget)
}

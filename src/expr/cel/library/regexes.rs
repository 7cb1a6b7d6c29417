//! Regular expressions, in RE2's syntax.

use std::{borrow::Cow, sync::Arc};

use regex::{Captures, Regex};

use super::{Arguments, Function, encodings::call_jmespath, global, method, strings::limit};
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult, error};
use crate::expr::{EvalError, re2};

const TWO: &[T] = &[T::String, T::String];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    method("matches", TWO, T::Bool, matches).with_pattern_at(1),
    global("matches", TWO, T::Bool, matches).with_pattern_at(1),
    method("find", TWO, T::String, find).with_pattern_at(1),
    method("findAll", TWO, T::List, find_all).with_pattern_at(1),
    method("findAll", &[T::String, T::String, T::Int], T::List, find_all).with_pattern_at(1),
    global("regex.extract", TWO, T::Optional, extract).with_pattern_at(1),
    global("regex.extractAll", TWO, T::List, extract_all).with_pattern_at(1),
    global("regex.replace", &[T::String, T::String, T::String], T::String, replace).with_pattern_at(1),
    global("regex.replace", &[T::String, T::String, T::String, T::Int], T::String, replace).with_pattern_at(1),
];

#[rustfmt::skip]
pub(super) const KYVERNO: &[Function] = &[
    global("random", &[], T::String, |a| call_jmespath(a, "random(@)", "[0-9a-z]{8}")),
    global("random", &[T::String], T::String, |a| call_jmespath(a, "random(@)", a.text(0)?)),
];

#[derive(Clone, Debug)]
pub(in crate::expr::cel) struct CompiledRegex {
    regex: Arc<Regex>,
    /// About how many states it has. At worst, a search visits each for every byte.
    states: usize,
}

impl CompiledRegex {
    pub(in crate::expr::cel) fn new(
        source: &str,
        budget: &re2::RegexBudget,
    ) -> Result<Self, String> {
        Ok(Self::of(budget.compile(source)?.into(), source))
    }

    fn of(regex: Arc<Regex>, source: &str) -> Self {
        let mut states = source.len();
        for (at, _) in source.match_indices('{') {
            let (before, after) = source.split_at(at);
            let counts = after.split(['{', ',', '}']).skip(1).take(2);
            let count = counts
                .map_while(|count| count.parse().ok())
                .max()
                .unwrap_or(1);
            states = if before.ends_with(')') {
                states.saturating_mul(count).max(states)
            } else {
                states.saturating_add(count)
            };
        }
        let states = states.min(50_000);
        Self { regex, states }
    }
}

/// The regex in the second argument, paid for one search of the first.
fn pattern<'c>(a: &Arguments<'c, '_>) -> Result<Cow<'c, CompiledRegex>, EvalError> {
    let source = a.text(1)?;
    let pattern = match a.pattern {
        Some(compiled) => Cow::Borrowed(compiled),
        None => Cow::Owned(CompiledRegex::of(
            re2::compile_within(source, a.budget)?,
            source,
        )),
    };
    a.budget
        .spend_items(4 + a.text(0)?.len().saturating_mul(pattern.states) / 4)?;
    Ok(pattern)
}

/// Calls `each` for the first `count` matches. Finding one may scan all the rest of the text.
fn each_match<'c>(
    a: &Arguments<'c, '_>,
    count: usize,
    mut each: impl FnMut(&Captures<'c>) -> Result<(), EvalError>,
) -> Result<(), EvalError> {
    let text = a.text(0)?;
    for captures in pattern(a)?.regex.captures_iter(text).take(count) {
        let rest = text.len() - captures.get_match().start();
        a.budget.spend_items(24 + captures.len() + rest / 16)?;
        each(&captures)?;
    }
    Ok(())
}

fn matches<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    Ok(Val::Bool(pattern(a)?.regex.is_match(a.text(0)?)))
}

fn find<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let found = pattern(a)?.regex.find(a.text(0)?);
    Ok(Val::text(found.map_or("", |found| found.as_str())))
}

fn find_all<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let mut found = Vec::new();
    each_match(a, limit(a, 2), |captures| {
        found.push(captures.get_match().as_str());
        Ok(())
    })?;
    a.texts(found)
}

/// What the one group caught in the first `count` matches, or each whole match if there is none.
fn extracted<'c>(a: &Arguments<'c, '_>, count: usize) -> Result<Vec<&'c str>, EvalError> {
    let mut found = Vec::new();
    each_match(a, count, |captures| {
        match captures.len() {
            1 => found.push(captures.get_match().as_str()),
            2 => found.extend(
                captures
                    .get(1)
                    .filter(|group| !group.is_empty())
                    .map(|group| group.as_str()),
            ),
            _ => {
                return Err(error(
                    "the regular expression has more than one capturing group",
                ));
            }
        }
        Ok(())
    })?;
    Ok(found)
}

fn extract<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    Val::optional(extracted(a, 1)?.pop().map(Val::text))
}

fn extract_all<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    a.texts(extracted(a, usize::MAX)?)
}

/// In the replacement, `\1` is a group and `\\` a backslash.
fn replace<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let (text, replacement) = (a.text(0)?, a.text(2)?);
    let (mut result, mut done) = (String::new(), 0);
    each_match(a, limit(a, 3), |captures| {
        let whole = captures.get_match();
        a.budget.append(
            &mut result,
            text.get(done..whole.start()).unwrap_or_default(),
        )?;
        done = whole.end();
        let mut rest = replacement;
        while let Some((plain, escape)) = rest.split_once('\\') {
            let (name, after) = escape.split_at_checked(1).unwrap_or_default();
            let piece = match name.parse::<usize>() {
                Ok(group) if group < captures.len() => {
                    captures.get(group).map_or("", |group| group.as_str())
                }
                _ if name == "\\" => name,
                _ => {
                    return Err(error(
                        "in a replacement, \\ must come before a group's number or \\",
                    ));
                }
            };
            a.budget.append(&mut result, plain)?;
            a.budget.append(&mut result, piece)?;
            rest = after;
        }
        a.budget.append(&mut result, rest)
    })?;
    a.budget
        .append(&mut result, text.get(done..).unwrap_or_default())?;
    Ok(Val::text(result))
}

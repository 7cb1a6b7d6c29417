//! Strings with `{{ }}` variables.
//!
//! A template is parsed once, from the policy. What a variable yields is never scanned again, so
//! braces in a request stay text, and the shallow form `{{- }}` means the same as the plain one.

mod braces;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;

use serde_json::Value;

pub(crate) use braces::variables;
pub(crate) use value::{ValueEntry, ValueNode, ValueTemplate};

use super::jmespath::{self, Expression};
use super::{Budget, EvalError, ParseError, Scope};
use braces::Mark;

/// How many variables may lie one inside another.
pub(super) const MAX_NESTING: usize = 8;

/// A string whose variables are compiled.
#[derive(Clone, Debug)]
pub(crate) struct Template(Form);

#[derive(Clone, Debug)]
pub(crate) enum Form {
    /// Always a string.
    Literal(Value),
    Whole(Expression),
    Joined(Vec<Part>),
}

#[derive(Clone, Debug)]
pub(crate) enum Part {
    Text(String),
    Variable(Expression),
}

impl Template {
    pub(crate) fn parse(source: &str) -> Result<Self, ParseError> {
        Ok(Self(match <[Part; 1]>::try_from(parts(source, 0)?) {
            Ok([Part::Text(text)]) => Form::Literal(text.into()),
            Ok([Part::Variable(expression)]) => Form::Whole(expression),
            Err(parts) if parts.is_empty() => Form::Literal("".into()),
            Err(parts) => Form::Joined(parts),
        }))
    }

    pub(crate) fn form(&self) -> &Form {
        &self.0
    }

    /// The text, with escapes resolved, if it has no variable.
    pub(crate) fn as_literal(&self) -> Option<&str> {
        match &self.0 {
            Form::Literal(text) => text.as_str(),
            _ => None,
        }
    }

    /// See [`Expression::root_paths`].
    pub(crate) fn root_paths(&self) -> Vec<Vec<String>> {
        match &self.0 {
            Form::Literal(_) => Vec::new(),
            Form::Whole(expression) => expression.root_paths(),
            Form::Joined(parts) => parts.iter().flat_map(Part::root_paths).collect(),
        }
    }

    /// A template that is exactly one variable takes that variable's type.
    pub(crate) fn evaluate<'a>(
        &'a self,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Cow<'a, Value>, EvalError> {
        match &self.0 {
            Form::Literal(text) => Ok(Cow::Borrowed(text)),
            Form::Whole(expression) => Ok(expression.evaluate(scope, budget)?.into_cow()),
            Form::Joined(parts) => Ok(Cow::Owned(join(parts, scope, budget)?.into())),
        }
    }

    /// Strings are inserted as they are, and other values as compact JSON.
    pub(crate) fn render<'a>(
        &'a self,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Cow<'a, str>, EvalError> {
        match &self.0 {
            Form::Literal(text) => Ok(text.as_str().unwrap_or_default().into()),
            Form::Whole(expression) => expression.evaluate(scope, budget)?.to_text(budget),
            Form::Joined(parts) => join(parts, scope, budget).map(Cow::Owned),
        }
    }
}

impl Part {
    pub(super) fn root_paths(&self) -> Vec<Vec<String>> {
        match self {
            Self::Text(_) => Vec::new(),
            Self::Variable(expression) => expression.root_paths(),
        }
    }
}

/// Splits `source`, which lies inside `nesting` variables, into text and compiled variables.
pub(super) fn parts(source: &str, nesting: usize) -> Result<Vec<Part>, ParseError> {
    let mut parts = Vec::new();
    let mut text = String::new();
    let mut done = 0;
    for mark in braces::marks(source) {
        match mark {
            Mark::Escape(at) => {
                text.extend(source.get(done..at));
                done = at + 1;
            }
            Mark::Variable(range) => {
                text.extend(source.get(done..range.start));
                if !text.is_empty() {
                    parts.push(Part::Text(std::mem::take(&mut text)));
                }
                let inner = source
                    .get(range.start + 2..range.end - 2)
                    .unwrap_or_default();
                let inner = inner.strip_prefix('-').unwrap_or(inner).trim();
                parts.push(Part::Variable(Expression::parse_nested(
                    inner,
                    nesting + 1,
                )?));
                done = range.end;
            }
        }
    }
    text.extend(source.get(done..));
    if !text.is_empty() {
        parts.push(Part::Text(text));
    }
    Ok(parts)
}

pub(super) fn join(
    parts: &[Part],
    scope: &dyn Scope,
    budget: &Budget,
) -> Result<String, EvalError> {
    let mut out = String::new();
    for part in parts {
        let text = match part {
            Part::Text(text) => text.into(),
            Part::Variable(expression) => expression.evaluate(scope, budget)?.to_text(budget)?,
        };
        budget.append(&mut out, &text)?;
    }
    Ok(out)
}

/// Applies [`jmespath::rewrite_root`] inside each variable, and leaves the text around them alone.
pub(crate) fn rewrite_root(source: &str, from: &[&str], to: &[&str]) -> String {
    rewrite_variables(source, &|expression| {
        jmespath::rewrite_root(expression, from, to)
    })
}

pub(super) fn rewrite_variables(source: &str, rewrite: &dyn Fn(&str) -> String) -> String {
    let mut out = String::new();
    let mut done = 0;
    for range in variables(source) {
        let inner = range.start + 2..range.end - 2;
        out.extend(source.get(done..inner.start));
        done = inner.end;
        out.extend(source.get(inner).map(rewrite));
    }
    out.extend(source.get(done..));
    out
}

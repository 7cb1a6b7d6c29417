//! The function library: JMESPath's own functions and Kyverno's.
//!
//! Errors never quote an argument, which may be a Secret's data.

mod arguments;
mod arithmetic;
mod collections;
mod encoding;
mod network;
mod semver;
#[cfg(test)]
mod tests;
mod text;
mod time;
mod x509;

use std::ops::RangeInclusive;

pub(super) use arguments::Arguments;

use super::Data;
use crate::expr::EvalError;
use crate::k8s::support::nearest;

type CallResult<'a> = Result<Data<'a>, EvalError>;
type Implementation = for<'a> fn(&Arguments<'_, 'a>) -> CallResult<'a>;

#[derive(Debug)]
pub(crate) struct Function {
    pub(crate) name: &'static str,
    arity: RangeInclusive<usize>,
    pub(super) takes: Takes,
    pub(super) run: Implementation,
}

/// Which arguments are compiled at load.
#[derive(Debug, PartialEq)]
pub(super) enum Takes {
    Values,
    /// A regex comes first.
    Regex,
    ExpressionAt(usize),
}

impl Function {
    const fn new(name: &'static str, arity: usize, run: Implementation) -> Self {
        Self {
            name,
            arity: arity..=arity,
            takes: Takes::Values,
            run,
        }
    }

    const fn variadic(name: &'static str, run: Implementation) -> Self {
        Self {
            arity: 1..=usize::MAX,
            ..Self::new(name, 1, run)
        }
    }

    const fn taking(self, takes: Takes) -> Self {
        Self { takes, ..self }
    }
}

fn all() -> impl Iterator<Item = &'static Function> {
    [
        arithmetic::FUNCTIONS,
        collections::FUNCTIONS,
        encoding::FUNCTIONS,
        network::FUNCTIONS,
        semver::FUNCTIONS,
        text::FUNCTIONS,
        time::FUNCTIONS,
        x509::FUNCTIONS,
    ]
    .into_iter()
    .flatten()
}

/// The function that a call with `count` arguments means.
pub(super) fn find(name: &str, count: usize) -> Result<&'static Function, String> {
    let Some(function) = all().find(|function| function.name == name) else {
        return Err(match nearest(name, all().map(|known| known.name), 2) {
            Some(known) => format!("unknown function {name}; did you mean {known}?"),
            None => format!("unknown function {name}"),
        });
    };
    if !function.arity.contains(&count) {
        let (least, most) = (*function.arity.start(), *function.arity.end());
        let bound = if least == most { "" } else { "at least " };
        let plural = if least == 1 { "" } else { "s" };
        return Err(format!(
            "{name} takes {bound}{least} argument{plural}, not {count}"
        ));
    }
    Ok(function)
}

fn refusal(cause: impl Into<String>) -> EvalError {
    EvalError::Other(cause.into())
}

fn number(value: f64) -> CallResult<'static> {
    crate::k8s::number::from_f64(value)
        .map(Data::Number)
        .ok_or_else(|| refusal("the result is not a finite number"))
}

//! Finds the first part of an assertion tree that a value does not satisfy.

use std::borrow::Cow;
use std::fmt;

use serde_json::Value;

use super::{Branch, Projection, Tree};
use crate::expr::jmespath::Expression;
use crate::expr::{Budget, EvalError, Scope};
use crate::k8s::number;

pub(crate) struct Mismatch<'t> {
    /// Such as `.object.spec.containers[0].image`.
    pub(crate) path: String,
    pub(crate) expected: Expected<'t>,
    pub(crate) actual: Value,
}

pub(crate) enum Expected<'t> {
    /// A value of any sort.
    Presence,
    Collection,
    Length(usize),
    Scalar(&'t Value),
    Computed(&'t Expression, Value),
}

/// Shows an expression and not its value, which may come from a Secret.
impl fmt::Display for Expected<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Presence => out.write_str("a value"),
            Self::Collection => out.write_str("a list or a map"),
            Self::Length(length) => write!(out, "a list of {length}"),
            Self::Scalar(value) => write!(out, "{value}"),
            Self::Computed(expression, _) => write!(out, "({})", expression.as_str()),
        }
    }
}

type FirstMismatch<'t> = Result<Option<Mismatch<'t>>, EvalError>;

fn differs<'t>(expected: Expected<'t>, actual: &Value) -> Mismatch<'t> {
    Mismatch {
        path: String::new(),
        expected,
        actual: actual.clone(),
    }
}

fn within(found: FirstMismatch<'_>, step: impl fmt::Display) -> FirstMismatch<'_> {
    Ok(found?.map(|mismatch| Mismatch {
        path: format!("{step}{}", mismatch.path),
        ..mismatch
    }))
}

fn first<'t>(mut parts: impl Iterator<Item = FirstMismatch<'t>>) -> FirstMismatch<'t> {
    parts.find_map(Result::transpose).transpose()
}

/// `outer` with one more name, if there is one.
struct BoundScope<'b> {
    name: Option<&'b str>,
    value: &'b Value,
    outer: &'b dyn Scope,
}

impl Scope for BoundScope<'_> {
    fn variable(&self, name: &str) -> Result<Option<&Value>, EvalError> {
        match self.name == Some(name) {
            true => Ok(Some(self.value)),
            false => self.outer.variable(name),
        }
    }

    fn names(&self) -> Vec<String> {
        let own = self.name.map(str::to_owned);
        self.outer.names().into_iter().chain(own).collect()
    }
}

impl Tree {
    /// `$name` reads `bound`, unless the tree binds that name itself.
    pub(crate) fn mismatch(
        &self,
        subject: &Value,
        bound: &dyn Scope,
        budget: &Budget,
    ) -> FirstMismatch<'_> {
        budget.spend(1)?;
        let unmet = match (self, subject) {
            (Self::Map(branches), Value::Null) if branches.is_empty() => Some(Expected::Presence),
            (Self::Map(branches), _) => {
                return first((branches.iter()).map(|it| it.mismatch(subject, bound, budget)));
            }
            (Self::List(trees), Value::Array(items)) if trees.len() == items.len() => {
                let pairs = trees.iter().zip(items).enumerate();
                return first(pairs.map(|(index, (tree, item))| {
                    within(
                        tree.mismatch(item, bound, budget),
                        format_args!("[{index}]"),
                    )
                }));
            }
            (Self::List(trees), _) => Some(Expected::Length(trees.len())),
            (Self::Computed(expression), _) => {
                let wanted = search(expression, subject, bound, budget)?;
                budget.spend_copy(&wanted)?;
                (!includes(subject, &wanted))
                    .then(|| Expected::Computed(expression, wanted.into_owned()))
            }
            (Self::Scalar(wanted), _) => {
                (!includes(subject, wanted)).then_some(Expected::Scalar(wanted))
            }
        };
        Ok(unmet.map(|expected| differs(expected, subject)))
    }
}

impl Branch {
    pub(crate) fn mismatch(
        &self,
        subject: &Value,
        bound: &dyn Scope,
        budget: &Budget,
    ) -> FirstMismatch<'_> {
        match &self.projection {
            Projection::Field(name) => {
                let found = match subject.get(name) {
                    Some(value) => self.beneath(value, bound, budget),
                    None => Ok(Some(differs(Expected::Presence, &Value::Null))),
                };
                within(found, format_args!(".{name}"))
            }
            Projection::Expression(expression) => {
                let value = search(expression, subject, bound, budget)?;
                let found = self.beneath(&value, bound, budget);
                within(found, format_args!(".({})", expression.as_str()))
            }
        }
    }

    fn beneath(&self, value: &Value, outer: &dyn Scope, budget: &Budget) -> FirstMismatch<'_> {
        let name = self.binding.as_deref();
        let outer = &BoundScope { name, value, outer };
        let Some(index_name) = &self.each else {
            return self.tree.mismatch(value, outer, budget);
        };
        let element = |index: Value, element| {
            let (name, value) = (Some(index_name.as_str()), &index);
            let found = self
                .tree
                .mismatch(element, &BoundScope { name, value, outer }, budget);
            within(found, format_args!("[{index}]"))
        };
        match value {
            Value::Array(items) => {
                first((items.iter().enumerate()).map(|(index, item)| element(index.into(), item)))
            }
            Value::Object(entries) => first(entries.iter().map(|(key, entry)| {
                budget.spend_bytes(key.len())?;
                element(key.as_str().into(), entry)
            })),
            other => Ok(Some(differs(Expected::Collection, other))),
        }
    }
}

/// Assertion trees use plain JMESPath, in which a missing key is null.
fn search<'a>(
    expression: &'a Expression,
    subject: &'a Value,
    bound: &'a dyn Scope,
    budget: &Budget,
) -> Result<Cow<'a, Value>, EvalError> {
    match expression.search_in(subject, bound, budget) {
        Err(EvalError::MissingKey(_)) => Ok(Cow::Owned(Value::Null)),
        found => Ok(found?.into_cow()),
    }
}

/// A computed map, like a written one, says nothing of the keys that it leaves out.
fn includes(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => (wanted.iter())
            .all(|(key, wanted)| found.get(key).is_some_and(|found| includes(found, wanted))),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| includes(a, b))
        }
        (Value::Number(found), Value::Number(wanted)) => number::equal(found, wanted),
        _ => found == wanted,
    }
}

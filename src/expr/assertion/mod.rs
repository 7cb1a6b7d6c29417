//! Kyverno's assertion trees, for `validate.assert` and a test's `checks`.
//!
//! Each key projects the current value, by a field or a `(JMESPath)` expression, and hands the
//! result to the tree beneath it. All comparisons happen in the leaves.

mod evaluate;
mod key;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub(crate) use self::evaluate::{Expected, Mismatch};
pub(crate) use self::key::{Key, Term};
use super::jmespath::{Expression, Slot};

pub(crate) enum Tree {
    Map(Vec<Branch>),
    /// Compared by position, with a list of the same length.
    List(Vec<Tree>),
    /// `(expression)`, whose value the current one must match.
    Computed(Expression),
    Scalar(Value),
}

pub(crate) struct Branch {
    pub(crate) projection: Projection,
    /// With `~`, the tree applies to each element. The name, if not empty, is bound to its index.
    pub(crate) each: Option<String>,
    /// `->name`, which is bound to the whole projection.
    pub(crate) binding: Option<String>,
    pub(crate) tree: Tree,
}

pub(crate) enum Projection {
    Field(String),
    Expression(Expression),
}

/// A part of a tree that cannot be run.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub(crate) struct TreeError {
    /// Such as `.object.spec[0]`.
    pub(crate) place: String,
    pub(crate) cause: String,
}

impl TreeError {
    fn new(cause: impl ToString) -> Self {
        Self {
            place: String::new(),
            cause: cause.to_string(),
        }
    }

    fn within(mut self, step: &str) -> Self {
        self.place.insert_str(0, step);
        self
    }
}

impl Tree {
    /// `bound` are the names that `$name` can read before the tree binds any.
    pub(crate) fn parse(value: &Value, bound: &[&str]) -> Result<Self, TreeError> {
        Ok(match value {
            Value::Object(entries) => {
                let branch = |(key, value): (&String, &Value)| {
                    Branch::parse(key, value, bound).map_err(|it| it.within(&format!(".{key}")))
                };
                Self::Map(entries.iter().map(branch).collect::<Result<_, _>>()?)
            }
            Value::Array(items) => {
                let item = |(index, item)| {
                    Self::parse(item, bound).map_err(|it| it.within(&format!("[{index}]")))
                };
                let items = items.iter().enumerate().map(item);
                Self::List(items.collect::<Result<_, _>>()?)
            }
            Value::String(text) => match Term::parse(text) {
                Term::Expression(source) => Self::Computed(expression(source, bound)?),
                Term::Text(text) => Self::Scalar(text.into()),
            },
            scalar => Self::Scalar(scalar.clone()),
        })
    }

    /// Whether the path of a mismatch can hold a key that comes from the subject.
    pub(crate) fn iterates(&self) -> bool {
        match self {
            Self::Map(branches) => {
                (branches.iter()).any(|it| it.each.is_some() || it.tree.iterates())
            }
            Self::List(trees) => trees.iter().any(Self::iterates),
            Self::Computed(_) | Self::Scalar(_) => false,
        }
    }
}

impl Branch {
    fn parse(written: &str, value: &Value, bound: &[&str]) -> Result<Self, TreeError> {
        let key = Key::parse(written);
        let projection = match key.term {
            Term::Expression(source) => Projection::Expression(expression(source, bound)?),
            Term::Text(name) => Projection::Field(name.to_owned()),
        };
        let own = key.binding.into_iter().chain(key.each);
        let bound: Vec<&str> = bound.iter().copied().chain(own).collect();
        Ok(Self {
            projection,
            each: key.each.map(str::to_owned),
            binding: key.binding.map(str::to_owned),
            tree: Tree::parse(value, &bound)?,
        })
    }
}

fn expression(source: &str, bound: &[&str]) -> Result<Expression, TreeError> {
    if source.starts_with("cel;") {
        let cause = "kubegate cannot run CEL in an assertion tree; use JMESPath, or `validate.cel`";
        return Err(TreeError::new(cause));
    }
    let source = source.strip_prefix("jp;").unwrap_or(source);
    let expression = Expression::parse_assertion(source).map_err(TreeError::new)?;
    for slot in expression.slots() {
        if let Slot::Binding(name) = slot
            && !bound.contains(&name.as_str())
        {
            return Err(TreeError::new(format!(
                "nothing binds `${name}`; name a context entry so, or end an enclosing key with `->{name}`"
            )));
        }
    }
    Ok(expression)
}

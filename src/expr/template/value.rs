//! JSON trees with variables in their strings and keys.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::Template;
use crate::expr::{Budget, EvalError, ParseError, Scope};

/// A value whose strings and keys are templates.
#[derive(Clone, Debug)]
pub(crate) struct ValueTemplate(ValueNode);

#[derive(Clone, Debug)]
pub(crate) enum ValueNode {
    Literal(Value),
    Text(Template),
    List(Vec<ValueNode>),
    Map(Vec<ValueEntry>),
}

#[derive(Clone, Debug)]
pub(crate) struct ValueEntry {
    written_key: String,
    pub(crate) key: Template,
    pub(crate) value: ValueNode,
}

/// Each with the path of its field, such as `spec.ports[0].name`; the root's is empty.
type Problems = Vec<(String, ParseError)>;

impl ValueTemplate {
    pub(crate) fn parse(value: &Value) -> Result<Self, Problems> {
        let mut problems = Vec::new();
        let node = ValueNode::parse(value, "", &mut problems);
        node.filter(|_| problems.is_empty())
            .map(Self)
            .ok_or(problems)
    }

    pub(crate) fn root(&self) -> &ValueNode {
        &self.0
    }

    /// The value, with escapes resolved, if it has no variable.
    pub(crate) fn as_literal(&self) -> Option<&Value> {
        self.0.as_literal()
    }

    /// See [`Template::root_paths`].
    pub(crate) fn root_paths(&self) -> Vec<Vec<String>> {
        self.0.root_paths()
    }

    #[inline]
    pub(crate) fn evaluate<'a>(
        &'a self,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Cow<'a, Value>, EvalError> {
        match &self.0 {
            ValueNode::Literal(value) => Ok(Cow::Borrowed(value)),
            ValueNode::Text(template) => template.evaluate(scope, budget),
            node => node.build(scope, budget, 0).map(Cow::Owned),
        }
    }
}

fn template(source: &str, path: &str, problems: &mut Problems) -> Option<Template> {
    Template::parse(source)
        .map_err(|error| problems.push((path.to_owned(), error)))
        .ok()
}

impl ValueNode {
    /// Leaves out what has a problem, and goes on to find the others.
    fn parse(value: &Value, path: &str, problems: &mut Problems) -> Option<Self> {
        Some(match value {
            Value::String(source) => {
                let template = template(source, path, problems)?;
                match template.as_literal() {
                    Some(text) => Self::Literal(text.into()),
                    None => Self::Text(template),
                }
            }
            Value::Array(items) => {
                let parse =
                    |(index, item)| Self::parse(item, &format!("{path}[{index}]"), problems);
                let items: Vec<Self> = items.iter().enumerate().filter_map(parse).collect();
                let literal = items.iter().map(|item| item.as_literal().cloned());
                literal
                    .collect::<Option<Value>>()
                    .map_or(Self::List(items), Self::Literal)
            }
            Value::Object(entries) => {
                let parse =
                    |(key, value): (&String, _)| ValueEntry::parse(key, value, path, problems);
                let mut entries: Vec<ValueEntry> = entries.iter().filter_map(parse).collect();
                // Written keys go in last, so that a key from a request cannot displace one.
                entries.sort_by_key(|entry| entry.key.as_literal().is_some());
                let literal = entries.iter().map(|entry| {
                    Some((entry.key.as_literal()?, entry.value.as_literal()?.clone()))
                });
                literal
                    .collect::<Option<Value>>()
                    .map_or(Self::Map(entries), Self::Literal)
            }
            scalar => Self::Literal(scalar.clone()),
        })
    }

    fn as_literal(&self) -> Option<&Value> {
        match self {
            Self::Literal(value) => Some(value),
            _ => None,
        }
    }

    fn root_paths(&self) -> Vec<Vec<String>> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Text(template) => template.root_paths(),
            Self::List(items) => items.iter().flat_map(Self::root_paths).collect(),
            Self::Map(entries) => entries
                .iter()
                .flat_map(|entry| [entry.key.root_paths(), entry.value.root_paths()].concat())
                .collect(),
        }
    }

    fn build(&self, scope: &dyn Scope, budget: &Budget, depth: usize) -> Result<Value, EvalError> {
        let value = match self {
            Self::Literal(value) => Cow::Borrowed(value),
            Self::Text(template) => template.evaluate(scope, budget)?,
            Self::List(items) => {
                budget.spend_list(depth)?;
                return items
                    .iter()
                    .map(|item| item.build(scope, budget, depth + 1))
                    .collect();
            }
            Self::Map(entries) => {
                budget.spend_map(depth)?;
                let mut map = Map::new();
                for entry in entries {
                    map.insert(
                        entry.key(scope, budget)?,
                        entry.value.build(scope, budget, depth + 1)?,
                    );
                }
                return Ok(map.into());
            }
        };
        budget.spend_copy_at(&value, depth)?;
        Ok(value.into_owned())
    }
}

impl ValueEntry {
    fn parse(key: &str, value: &Value, parent: &str, problems: &mut Problems) -> Option<Self> {
        let path = if parent.is_empty() {
            key.to_owned()
        } else {
            format!("{parent}.{key}")
        };
        let template = template(key, &path, problems);
        let value = ValueNode::parse(value, &path, problems)?;
        Some(Self {
            written_key: key.to_owned(),
            key: template?,
            value,
        })
    }

    /// A key that resolves to null stays as it was written.
    fn key(&self, scope: &dyn Scope, budget: &Budget) -> Result<String, EvalError> {
        match self.key.evaluate(scope, budget)?.as_ref() {
            Value::String(key) => budget.spend_bytes(key.len()).map(|()| key.clone()),
            Value::Null => Ok(self.written_key.clone()),
            _ => Err(EvalError::Other(format!(
                "the key {} must resolve to a string",
                self.written_key
            ))),
        }
    }
}

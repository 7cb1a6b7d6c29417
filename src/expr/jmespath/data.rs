//! Values during evaluation: parts of a document, or new values that hold such parts.

use std::{borrow::Cow, collections::BTreeMap, rc::Rc};

use serde_json::{Number, Value};

use super::json;
use crate::expr::{Budget, EvalError};
use crate::k8s::member::member;
use crate::k8s::number;

pub(super) type Entries<'a> = BTreeMap<Cow<'a, str>, Data<'a>>;

/// The value of an expression. Cloning never copies a string or a collection.
#[derive(Clone, Debug)]
pub(crate) enum Data<'a> {
    /// Part of the input or of the expression; also every null and boolean.
    Borrowed(&'a Value),
    Number(Number),
    Str(&'a str),
    String(Rc<String>),
    List(Rc<Vec<Data<'a>>>),
    Map(Rc<Entries<'a>>),
}

/// A [`Data`] by its JSON type, however it is held.
pub(super) enum DataRef<'d, 'a> {
    Null,
    Bool(bool),
    Number(&'d Number),
    Text(&'d str),
    List(List<'d, 'a>),
    Map(Map<'d, 'a>),
}

#[derive(Clone, Copy)]
pub(super) enum List<'d, 'a> {
    Borrowed(&'a [Value]),
    Built(&'d [Data<'a>]),
}

#[derive(Clone, Copy)]
pub(super) enum Map<'d, 'a> {
    Borrowed(&'a serde_json::Map<String, Value>),
    Built(&'d Entries<'a>),
}

impl<'a> Data<'a> {
    pub(super) const NULL: Self = Self::Borrowed(&Value::Null);

    pub(crate) fn into_value(self) -> Value {
        match self {
            Self::Borrowed(value) => value.clone(),
            Self::Number(number) => number.into(),
            Self::Str(text) => text.into(),
            Self::String(text) => Rc::unwrap_or_clone(text).into(),
            Self::List(items) => Rc::unwrap_or_clone(items)
                .into_iter()
                .map(Self::into_value)
                .collect(),
            Self::Map(entries) => Rc::unwrap_or_clone(entries)
                .into_iter()
                .map(|(key, item)| (key, item.into_value()))
                .collect(),
        }
    }

    pub(crate) fn into_cow(self) -> Cow<'a, Value> {
        match self {
            Self::Borrowed(value) => Cow::Borrowed(value),
            built => Cow::Owned(built.into_value()),
        }
    }

    /// A string as it is, and any other value as compact JSON.
    pub(crate) fn to_text(&self, budget: &Budget) -> Result<Cow<'a, str>, EvalError> {
        match self {
            Self::Borrowed(Value::String(text)) => Ok(text.into()),
            Self::Str(text) => Ok((*text).into()),
            Self::String(text) => budget
                .spend_bytes(text.len())
                .map(|()| String::clone(text).into()),
            other => json::to_string(other, budget).map(Cow::Owned),
        }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Borrowed(Value::Null))
    }

    /// The elements of a list, each still borrowed where it can be.
    pub(crate) fn elements(&self) -> Option<impl Iterator<Item = Data<'a>>> {
        self.as_list().map(List::iter)
    }

    pub(super) fn by_type(&self) -> DataRef<'_, 'a> {
        match self {
            Self::Borrowed(Value::Null) => DataRef::Null,
            Self::Borrowed(Value::Bool(flag)) => DataRef::Bool(*flag),
            Self::Borrowed(Value::Number(number)) => DataRef::Number(number),
            Self::Borrowed(Value::String(text)) => DataRef::Text(text),
            Self::Borrowed(Value::Array(items)) => DataRef::List(List::Borrowed(items)),
            Self::Borrowed(Value::Object(entries)) => DataRef::Map(Map::Borrowed(entries)),
            Self::Number(number) => DataRef::Number(number),
            Self::Str(text) => DataRef::Text(text),
            Self::String(text) => DataRef::Text(text),
            Self::List(items) => DataRef::List(List::Built(items)),
            Self::Map(entries) => DataRef::Map(Map::Built(entries)),
        }
    }

    pub(super) fn as_str(&self) -> Option<&str> {
        match self.by_type() {
            DataRef::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn as_f64(&self) -> Option<f64> {
        match self.by_type() {
            DataRef::Number(number) => number.as_f64(),
            _ => None,
        }
    }

    pub(super) fn as_list(&self) -> Option<List<'_, 'a>> {
        match self {
            Self::Borrowed(Value::Array(items)) => Some(List::Borrowed(items)),
            Self::List(items) => Some(List::Built(items)),
            _ => None,
        }
    }

    pub(super) fn as_map(&self) -> Option<Map<'_, 'a>> {
        match self {
            Self::Borrowed(Value::Object(entries)) => Some(Map::Borrowed(entries)),
            Self::Map(entries) => Some(Map::Built(entries)),
            _ => None,
        }
    }

    pub(super) fn type_name(&self) -> &'static str {
        match self.by_type() {
            DataRef::Null => "null",
            DataRef::Bool(_) => "boolean",
            DataRef::Number(_) => "number",
            DataRef::Text(_) => "string",
            DataRef::List(_) => "array",
            DataRef::Map(_) => "object",
        }
    }

    /// False, null and empty values are false. Zero is true.
    pub(super) fn is_true(&self) -> bool {
        match self.by_type() {
            DataRef::Null => false,
            DataRef::Bool(flag) => flag,
            DataRef::Number(_) => true,
            DataRef::Text(text) => !text.is_empty(),
            DataRef::List(list) => list.len() > 0,
            DataRef::Map(map) => map.len() > 0,
        }
    }

    pub(super) fn equals(&self, other: &Self, budget: &Budget) -> Result<bool, EvalError> {
        budget.spend(1)?;
        Ok(match (self.by_type(), other.by_type()) {
            (DataRef::Null, DataRef::Null) => true,
            (DataRef::Bool(left), DataRef::Bool(right)) => left == right,
            (DataRef::Number(left), DataRef::Number(right)) => number::equal(left, right),
            (DataRef::Text(left), DataRef::Text(right)) if left.len() == right.len() => {
                budget.spend_bytes(left.len())?;
                left == right
            }
            (DataRef::List(left), DataRef::List(right)) if left.len() == right.len() => {
                for (left, right) in left.iter().zip(right.iter()) {
                    if !left.equals(&right, budget)? {
                        return Ok(false);
                    }
                }
                true
            }
            (DataRef::Map(left), DataRef::Map(right)) if left.len() == right.len() => {
                left.is_subset(right, budget)?
            }
            _ => false,
        })
    }

    /// Pays for [`Self::into_value`], which can be far larger than a value that shares its parts.
    pub(super) fn spend_copy(&self, budget: &Budget, depth: usize) -> Result<(), EvalError> {
        match self {
            Self::Borrowed(value) => budget.spend_copy_at(value, depth),
            Self::List(items) => {
                budget.spend_list(depth)?;
                items
                    .iter()
                    .try_for_each(|item| item.spend_copy(budget, depth + 1))
            }
            Self::Map(entries) => {
                budget.spend_map(depth)?;
                entries.iter().try_for_each(|(key, item)| {
                    budget.spend_bytes(key.len())?;
                    item.spend_copy(budget, depth + 1)
                })
            }
            scalar => budget.spend_bytes(size_of::<Value>() + scalar.as_str().map_or(0, str::len)),
        }
    }
}

impl<'a> List<'_, 'a> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::Borrowed(items) => items.len(),
            Self::Built(items) => items.len(),
        }
    }

    pub(super) fn get(self, index: usize) -> Option<Data<'a>> {
        match self {
            Self::Borrowed(items) => items.get(index).map(Data::Borrowed),
            Self::Built(items) => items.get(index).cloned(),
        }
    }

    pub(super) fn iter(self) -> impl DoubleEndedIterator<Item = Data<'a>> {
        (0..self.len()).filter_map(move |index| self.get(index))
    }
}

impl<'a> Map<'_, 'a> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::Borrowed(entries) => entries.len(),
            Self::Built(entries) => entries.len(),
        }
    }

    pub(super) fn get(self, key: &str) -> Option<Data<'a>> {
        match self {
            Self::Borrowed(entries) => member(entries, key).map(Data::Borrowed),
            Self::Built(entries) => entries.get(key).cloned(),
        }
    }

    /// In key order.
    pub(super) fn values(self) -> impl Iterator<Item = Data<'a>> {
        let (borrowed, built) = self.sides();
        let borrowed = borrowed
            .into_iter()
            .flat_map(serde_json::Map::values)
            .map(Data::Borrowed);
        borrowed.chain(built.into_iter().flat_map(Entries::values).cloned())
    }

    /// In key order, paying for each entry.
    pub(super) fn entries(
        self,
        budget: &Budget,
    ) -> impl Iterator<Item = Result<(Cow<'a, str>, Data<'a>), EvalError>> {
        let (borrowed, built) = self.sides();
        let borrowed = borrowed
            .into_iter()
            .flat_map(serde_json::Map::keys)
            .map(Cow::from);
        let keys = borrowed.chain(built.into_iter().flat_map(Entries::keys).cloned());
        keys.zip(self.values())
            .map(|entry| budget.spend_bytes(entry.0.len()).map(|()| entry))
    }

    pub(super) fn is_subset(self, other: Self, budget: &Budget) -> Result<bool, EvalError> {
        for entry in self.entries(budget) {
            let (key, item) = entry?;
            match other.get(&key) {
                Some(found) if item.equals(&found, budget)? => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

impl<'d, 'a> Map<'d, 'a> {
    fn sides(
        self,
    ) -> (
        Option<&'a serde_json::Map<String, Value>>,
        Option<&'d Entries<'a>>,
    ) {
        match self {
            Self::Borrowed(entries) => (Some(entries), None),
            Self::Built(entries) => (None, Some(entries)),
        }
    }
}

impl<'a> From<&'a Value> for Data<'a> {
    fn from(value: &'a Value) -> Self {
        Self::Borrowed(value)
    }
}

impl From<Value> for Data<'_> {
    fn from(value: Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(flag) => flag.into(),
            Value::Number(number) => Self::Number(number),
            Value::String(text) => text.into(),
            Value::Array(items) => items.into_iter().map(Self::from).collect(),
            Value::Object(entries) => {
                let entries = entries
                    .into_iter()
                    .map(|(key, item)| (key.into(), item.into()));
                Self::Map(Rc::new(entries.collect()))
            }
        }
    }
}

impl From<bool> for Data<'_> {
    fn from(flag: bool) -> Self {
        Self::Borrowed(if flag {
            &Value::Bool(true)
        } else {
            &Value::Bool(false)
        })
    }
}

impl From<usize> for Data<'_> {
    fn from(count: usize) -> Self {
        Self::Number(count.into())
    }
}

impl From<String> for Data<'_> {
    fn from(text: String) -> Self {
        Self::String(Rc::new(text))
    }
}

impl<'a> From<Cow<'a, str>> for Data<'a> {
    fn from(text: Cow<'a, str>) -> Self {
        match text {
            Cow::Borrowed(text) => Self::Str(text),
            Cow::Owned(text) => text.into(),
        }
    }
}

impl<'a> From<Entries<'a>> for Data<'a> {
    fn from(entries: Entries<'a>) -> Self {
        Self::Map(Rc::new(entries))
    }
}

impl<'a> FromIterator<Data<'a>> for Data<'a> {
    fn from_iter<I: IntoIterator<Item = Data<'a>>>(items: I) -> Self {
        Self::List(Rc::new(items.into_iter().collect()))
    }
}

//! Values during evaluation. Cloning one never copies its contents.

use std::{cmp::Ordering, collections::BTreeMap, ops::Deref, rc::Rc};

use jiff::{Timestamp, tz::Offset};
use serde_json::Value;

use super::{library::Opaque, types::Type};
use crate::expr::{Budget, EvalError};
use crate::k8s::number;
use crate::k8s::support::excerpt;

/// How deep built lists and maps may nest, so that walking or dropping one fits the stack.
const MAX_DEPTH: usize = 100;
/// What one element of a built list or map costs, for its memory and the time to copy it.
pub(super) const ELEMENT_STEPS: usize = 7;

pub(super) type ValResult<'a> = Result<Val<'a>, EvalError>;

pub(super) fn error(message: impl Into<String>) -> EvalError {
    EvalError::Other(message.into())
}

#[derive(Clone, Debug)]
pub(super) enum Val<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    String(Text<'a>),
    Bytes(Rc<[u8]>),
    List(List<'a>),
    Map(Map<'a>),
    Optional(Option<Rc<Built<Val<'a>>>>),
    /// The offset only shows when it is printed.
    Timestamp(Timestamp, Offset),
    /// Nanoseconds.
    Duration(i64),
    Type(Type),
    Opaque(Rc<Opaque>),
}

/// Contents that an expression built, with the depth of their nesting.
#[derive(Debug)]
pub(super) struct Built<T> {
    pub(super) contents: T,
    depth: usize,
}

impl<T> Built<T> {
    fn new(contents: T, deepest: Option<usize>) -> Result<Rc<Self>, EvalError> {
        let depth = deepest.unwrap_or(0) + 1;
        if depth > MAX_DEPTH {
            return Err(EvalError::Limit(format!(
                "a value is nested deeper than the limit of {MAX_DEPTH} levels"
            )));
        }
        Ok(Rc::new(Self { contents, depth }))
    }
}

impl<'a> Val<'a> {
    pub(super) const NONE: Self = Self::Optional(None);

    pub(super) fn text(text: impl Into<Rc<str>>) -> Self {
        Self::String(Text::Shared(text.into()))
    }

    pub(super) fn list(items: Vec<Self>) -> ValResult<'a> {
        let deepest = items.iter().map(Self::depth).max();
        Ok(Self::List(List::Built(Built::new(items, deepest)?)))
    }

    /// A list of `items`, each paid for before it is kept.
    pub(super) fn collect(
        items: impl IntoIterator<Item = ValResult<'a>>,
        budget: &Budget,
    ) -> ValResult<'a> {
        let paid = items
            .into_iter()
            .map(|item| budget.spend_items(ELEMENT_STEPS).and(item));
        Self::list(paid.collect::<Result<_, _>>()?)
    }

    pub(super) fn map(entries: BTreeMap<MapKey<'a>, Self>, budget: &Budget) -> ValResult<'a> {
        // The first entry allocates a whole tree node.
        budget.spend_items(40 + entries.len() * ELEMENT_STEPS)?;
        let deepest = entries.values().map(Self::depth).max();
        Ok(Self::Map(Map::Built(Built::new(entries, deepest)?)))
    }

    pub(super) fn optional(value: Option<Self>) -> ValResult<'a> {
        let deepest = value.as_ref().map(Self::depth);
        let built = value.map(|value| Built::new(value, deepest));
        Ok(Self::Optional(built.transpose()?))
    }

    pub(super) fn opaque(value: Opaque) -> Self {
        Self::Opaque(Rc::new(value))
    }

    fn depth(&self) -> usize {
        match self {
            Self::List(List::Built(built)) => built.depth,
            Self::Map(Map::Built(built)) => built.depth,
            Self::Optional(Some(built)) => built.depth,
            _ => 0,
        }
    }

    pub(super) fn kind(&self) -> Type {
        match self {
            Self::Null => Type::Null,
            Self::Bool(_) => Type::Bool,
            Self::Int(_) => Type::Int,
            Self::Uint(_) => Type::Uint,
            Self::Double(_) => Type::Double,
            Self::String(_) => Type::String,
            Self::Bytes(_) => Type::Bytes,
            Self::List(_) => Type::List,
            Self::Map(_) => Type::Map,
            Self::Optional(_) => Type::Optional,
            Self::Timestamp(..) => Type::Timestamp,
            Self::Duration(_) => Type::Duration,
            Self::Type(_) => Type::Kind,
            Self::Opaque(opaque) => opaque.kind(),
        }
    }

    /// The bytes that reading this value touches, not counting elements.
    pub(super) fn byte_length(&self) -> usize {
        match self {
            Self::String(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Opaque(opaque) => opaque.byte_length(),
            _ => 0,
        }
    }

    /// A number of any type, if it is whole.
    pub(super) fn whole(&self) -> Option<i128> {
        match *self {
            Self::Int(number) => Some(number.into()),
            Self::Uint(number) => Some(number.into()),
            Self::Double(number) => number::as_integer(number).map(i128::from),
            _ => None,
        }
    }

    pub(super) fn as_bool(&self) -> Result<bool, EvalError> {
        match self {
            Self::Bool(value) => Ok(*value),
            other => Err(other.is_not(Type::Bool)),
        }
    }

    pub(super) fn as_str(&self) -> Result<&str, EvalError> {
        match self {
            Self::String(text) => Ok(text),
            other => Err(other.is_not(Type::String)),
        }
    }

    pub(super) fn as_optional(&self) -> Result<Option<&Self>, EvalError> {
        match self {
            Self::Optional(value) => Ok(value.as_ref().map(|built| &built.contents)),
            other => Err(other.is_not(Type::Optional)),
        }
    }

    #[cold]
    pub(super) fn is_not(&self, wanted: Type) -> EvalError {
        error(format!(
            "no such overload: expected {wanted}, found {}",
            self.kind()
        ))
    }
}

impl<'a> From<&'a Value> for Val<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(*value),
            Value::Number(number) => Self::from(number),
            Value::String(text) => Self::String(Text::Borrowed(text)),
            Value::Array(items) => Self::List(List::Json(items)),
            Value::Object(entries) => Self::Map(Map::Json(entries)),
        }
    }
}

/// As in Kubernetes, a JSON integer is an `int` if it fits and never a `uint`.
impl From<&serde_json::Number> for Val<'_> {
    fn from(number: &serde_json::Number) -> Self {
        number.as_i64().map_or_else(
            || Self::Double(number.as_f64().unwrap_or(f64::NAN)),
            Self::Int,
        )
    }
}

/// A length or position.
impl From<usize> for Val<'_> {
    fn from(count: usize) -> Self {
        Self::Int(count.try_into().unwrap_or(i64::MAX))
    }
}

#[derive(Clone, Debug)]
pub(super) enum Text<'a> {
    Borrowed(&'a str),
    Shared(Rc<str>),
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Borrowed(text) => text,
            Self::Shared(text) => text,
        }
    }
}

impl Ord for Text<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        str::cmp(self, other)
    }
}

impl PartialOrd for Text<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Text<'_> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Text<'_> {}

#[derive(Clone, Debug)]
pub(super) enum List<'a> {
    Json(&'a [Value]),
    Built(Rc<Built<Vec<Val<'a>>>>),
}

impl<'a> List<'a> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Json(items) => items.len(),
            Self::Built(built) => built.contents.len(),
        }
    }

    pub(super) fn get(&self, position: usize) -> Option<Val<'a>> {
        match self {
            Self::Json(items) => items.get(position).map(Val::from),
            Self::Built(built) => built.contents.get(position).cloned(),
        }
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = Val<'a>> + ExactSizeIterator {
        (0..self.len()).map(|position| self.get(position).unwrap_or(Val::Null))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MapKey<'a> {
    Bool(bool),
    Int(i64),
    Uint(u64),
    String(Text<'a>),
}

impl<'a> MapKey<'a> {
    /// Pays for comparing the key on its way into a map.
    pub(super) fn new(value: Val<'a>, budget: &Budget) -> Result<Self, EvalError> {
        budget.spend_bytes(512 + 4 * value.byte_length())?;
        match value {
            Val::Bool(value) => Ok(Self::Bool(value)),
            Val::Int(number) => Ok(Self::Int(number)),
            Val::Uint(number) => Ok(Self::Uint(number)),
            Val::String(text) => Ok(Self::String(text)),
            other => Err(error(format!("unsupported key type: {}", other.kind()))),
        }
    }

    fn value(&self) -> Val<'a> {
        match self {
            Self::Bool(value) => Val::Bool(*value),
            Self::Int(number) => Val::Int(*number),
            Self::Uint(number) => Val::Uint(*number),
            Self::String(text) => Val::String(text.clone()),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Map<'a> {
    Json(&'a serde_json::Map<String, Value>),
    Built(Rc<Built<BTreeMap<MapKey<'a>, Val<'a>>>>),
}

impl<'a> Map<'a> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Json(entries) => entries.len(),
            Self::Built(built) => built.contents.len(),
        }
    }

    fn field(&self, name: &str) -> Option<Val<'a>> {
        match self {
            Self::Json(entries) => entries.get(name).map(Val::from),
            Self::Built(built) => lookup(&built.contents, &MapKey::String(Text::Borrowed(name))),
        }
    }

    /// Pays for comparing `key` with a few others on each level of the tree.
    pub(super) fn get(&self, key: &Val<'_>, budget: &Budget) -> Result<Option<Val<'a>>, EvalError> {
        let levels = self.len().checked_ilog2().unwrap_or(0) as usize;
        budget.spend_bytes((levels + 1) * (24 + key.byte_length() / 4))?;
        Ok(self.find(key))
    }

    /// Numbers of different types are the same key when they are equal.
    fn find(&self, key: &Val<'_>) -> Option<Val<'a>> {
        match (self, key) {
            (_, Val::String(name)) => self.field(name),
            (Self::Json(_), _) => None,
            (Self::Built(built), Val::Bool(key)) => lookup(&built.contents, &MapKey::Bool(*key)),
            (Self::Built(built), _) => {
                let number = key.whole()?;
                [
                    number.try_into().map(MapKey::Int),
                    number.try_into().map(MapKey::Uint),
                ]
                .iter()
                .flatten()
                .find_map(|key| lookup(&built.contents, key))
            }
        }
    }

    /// Keys and values, in key order.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Val<'a>, Val<'a>)> {
        let (json, built) = match self {
            Self::Json(entries) => (Some(*entries), None),
            Self::Built(built) => (None, Some(&built.contents)),
        };
        let json = (json.into_iter().flatten())
            .map(|(key, value)| (Val::String(Text::Borrowed(key)), Val::from(value)));
        let built = (built.into_iter().flatten()).map(|(key, value)| (key.value(), value.clone()));
        json.chain(built)
    }
}

/// A function of its own, so that the key can have a shorter lifetime than the values.
fn lookup<'a, 'k>(entries: &BTreeMap<MapKey<'k>, Val<'a>>, key: &MapKey<'k>) -> Option<Val<'a>> {
    entries.get(key).cloned()
}

#[cold]
pub(super) fn no_such_key(key: &Val<'_>) -> EvalError {
    let key = match (key, key.whole()) {
        (Val::String(name), _) => {
            let start = name.get(..name.floor_char_boundary(1024));
            excerpt(start.unwrap_or_default(), 320)
        }
        (_, Some(number)) => number.to_string(),
        (Val::Bool(value), _) => value.to_string(),
        (other, _) => format!("a {}", other.kind()),
    };
    error(format!("no such key: {key}"))
}

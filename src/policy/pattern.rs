//! Validation patterns as a typed tree, with anchors parsed and keys in evaluation order.

use serde_json::{Map, Value};

use super::reader::{Node, PolicyReader};
use super::scalar::Scalar;
use super::variables::{Text, has_variable};
use crate::expr::glob::{Glob, has_wildcard};

/// The markup around a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Anchor {
    Conditional,
    Global,
    Equality,
    Negation,
    Existence,
    /// Only a merge patch honours it.
    AddIfAbsent,
}

/// What stands before `(key)`.
const MARKS: [(&str, Anchor); 6] = [
    ("", Anchor::Conditional),
    ("<", Anchor::Global),
    ("=", Anchor::Equality),
    ("X", Anchor::Negation),
    ("^", Anchor::Existence),
    ("+", Anchor::AddIfAbsent),
];

impl Anchor {
    /// The anchor on `key` and the name inside it.
    pub(crate) fn parse(key: &str) -> Option<(Self, &str)> {
        let (mark, name) = key.trim().strip_suffix(')')?.split_once('(')?;
        let (_, anchor) = MARKS.into_iter().find(|(known, _)| *known == mark)?;
        (!name.is_empty()).then_some((anchor, name))
    }

    /// The key `name` with this anchor on it.
    pub(crate) fn around(self, name: &str) -> String {
        let found = MARKS.into_iter().find(|(_, known)| *known == self);
        format!("{}({name})", found.map_or("", |(mark, _)| mark))
    }

    pub(super) fn bare_name(key: &str) -> &str {
        Self::parse(key).map_or(key, |(_, name)| name)
    }
}

/// A whole `pattern`, or one entry of `anyPattern`.
pub(crate) struct Pattern {
    pub(crate) root: PatternShape,
    /// The strings with variables, which [`PatternShape::Variable`] and [`FieldName::Variable`] index.
    /// All are expanded before matching starts, so a bad one is an error even if never reached.
    pub(crate) variables: Vec<Text>,
}

pub(crate) enum PatternShape {
    Map(Vec<PatternField>),
    /// A list whose every element must match.
    Each(Box<PatternShape>),
    /// A list of lists, compared by position.
    Positions(Vec<PatternShape>),
    /// The value of `^(key)`: each shape must match some element.
    Exists(Vec<PatternShape>),
    /// An empty list, which nothing matches.
    Nothing,
    Scalar(Scalar),
    Variable(usize),
}

pub(crate) struct PatternField {
    pub(crate) anchor: Option<Anchor>,
    pub(crate) name: FieldName,
    pub(crate) shape: PatternShape,
}

pub(crate) enum FieldName {
    Literal(String),
    /// A label or annotation key with wildcards.
    Glob(Glob),
    Variable {
        index: usize,
        may_be_glob: bool,
    },
}

impl PatternField {
    /// Whether this is one of the anchors that are evaluated first, as a group.
    pub(crate) fn is_leading(&self) -> bool {
        self.anchor.is_some_and(|anchor| anchor != Anchor::Global)
    }

    fn has_anchor(&self) -> bool {
        self.anchor.is_some() || self.shape.has_anchor()
    }
}

impl PatternShape {
    /// Compiles a value in which braces are plain text.
    pub(crate) fn of(value: &Value, keys: Keys) -> Self {
        let mut builder = ShapeBuilder {
            keys,
            reader: None,
            variables: Vec::new(),
        };
        builder.shape(&Node::root(value), KeyContext::Other)
    }

    fn has_anchor(&self) -> bool {
        match self {
            Self::Map(fields) => fields.iter().any(PatternField::has_anchor),
            Self::Each(shape) => shape.has_anchor(),
            Self::Positions(shapes) | Self::Exists(shapes) => shapes.iter().any(Self::has_anchor),
            Self::Nothing | Self::Scalar(_) | Self::Variable(_) => false,
        }
    }
}

/// Whether map keys may carry anchors and wildcards. Those from a request may not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keys {
    Markup,
    Literal,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyContext {
    Metadata,
    /// `labels` or `annotations` under `metadata`.
    Tags,
    Other,
}

impl PolicyReader {
    pub(super) fn as_pattern(&mut self, node: &Node) -> Pattern {
        let resolved = self.resolve_references(node);
        let mut builder = ShapeBuilder {
            keys: Keys::Markup,
            reader: Some(self),
            variables: Vec::new(),
        };
        let root = builder.shape(&node.with(&resolved), KeyContext::Other);
        let variables = builder.variables;
        Pattern { root, variables }
    }
}

struct ShapeBuilder<'r> {
    keys: Keys,
    /// Present while a policy is compiled; without it there are no variables.
    reader: Option<&'r mut PolicyReader>,
    variables: Vec<Text>,
}

/// A string of a pattern.
enum Word {
    Fixed(String),
    Variable(usize),
}

impl ShapeBuilder<'_> {
    fn shape(&mut self, node: &Node, place: KeyContext) -> PatternShape {
        match node.value {
            Value::Null => PatternShape::Scalar(Scalar::Null),
            Value::Bool(flag) => PatternShape::Scalar(Scalar::Bool(*flag)),
            Value::Number(number) => PatternShape::Scalar(Scalar::Number(number.clone())),
            Value::String(text) => match self.word(node, text) {
                Word::Fixed(text) => PatternShape::Scalar(Scalar::text(&text)),
                Word::Variable(index) => PatternShape::Variable(index),
            },
            Value::Object(fields) => self.map(node, fields, place),
            Value::Array(items) => match items.first() {
                None => PatternShape::Nothing,
                Some(Value::Array(_)) => PatternShape::Positions(self.items(node, items)),
                Some(first) => {
                    if items.len() > 1 {
                        self.warn(
                            node,
                            "only the first entry of a list in a pattern is checked",
                        );
                    }
                    PatternShape::Each(Box::new(
                        self.shape(&node.item(0, first), KeyContext::Other),
                    ))
                }
            },
        }
    }

    fn items(&mut self, node: &Node, items: &[Value]) -> Vec<PatternShape> {
        (items.iter().enumerate())
            .map(|(index, item)| self.shape(&node.item(index, item), KeyContext::Other))
            .collect()
    }

    fn map(&mut self, node: &Node, source: &Map<String, Value>, place: KeyContext) -> PatternShape {
        let mut source: Vec<_> = source.iter().collect();
        source.sort_by_key(|(key, _)| *key);
        let (mut leading, mut anchored, mut plain) = (Vec::new(), Vec::new(), Vec::new());
        for (key, value) in source {
            let child = node.child(key, value);
            if place == KeyContext::Tags && !value.is_string() {
                let fix = "Kyverno ignores a label or annotation pattern that is not a string";
                self.warn(
                    &child,
                    &format!("this entry checks nothing: {fix}; put it in quotes"),
                );
                continue;
            }
            let field = self.field(key, &child, place);
            match (field.is_leading(), field.has_anchor()) {
                (true, _) => leading.push(field),
                (false, true) => anchored.push(field),
                (false, false) => plain.push(field),
            }
        }
        leading.extend(anchored.into_iter().rev().chain(plain));
        leading.shrink_to_fit();
        PatternShape::Map(leading)
    }

    fn field(&mut self, key: &str, node: &Node, place: KeyContext) -> PatternField {
        let has_markup = self.keys == Keys::Markup;
        let (anchor, name) = match Anchor::parse(key).filter(|_| has_markup) {
            None | Some((Anchor::AddIfAbsent, _)) => (None, key),
            Some((anchor, name)) => (Some(anchor), name),
        };
        let inner = match (place, name) {
            (KeyContext::Metadata, "labels" | "annotations") => KeyContext::Tags,
            (_, "metadata") => KeyContext::Metadata,
            _ => KeyContext::Other,
        };
        let shape = match (anchor, node.value) {
            (Some(Anchor::Existence), Value::Array(items)) => {
                PatternShape::Exists(self.items(node, items))
            }
            (Some(Anchor::Existence), _) => {
                if let Some(reader) = &mut self.reader {
                    reader.mistyped(node, "a list");
                }
                PatternShape::Nothing
            }
            _ => self.shape(node, inner),
        };
        let may_be_glob = has_markup && place == KeyContext::Tags;
        let name = match self.word(node, name) {
            Word::Variable(index) => FieldName::Variable { index, may_be_glob },
            Word::Fixed(name) if may_be_glob && has_wildcard(&name) => {
                FieldName::Glob(Glob::new(&name))
            }
            Word::Fixed(name) => FieldName::Literal(name),
        };
        PatternField {
            anchor,
            name,
            shape,
        }
    }

    fn word(&mut self, node: &Node, source: &str) -> Word {
        let reader =
            (self.reader.as_mut()).filter(|_| has_variable(source) || source.contains("\\{{"));
        let Some(text) = reader.and_then(|reader| reader.template(&node.path, source)) else {
            return Word::Fixed(source.to_owned());
        };
        if let Some(literal) = text.template.as_literal() {
            return Word::Fixed(literal.to_owned());
        }
        let index = self.variables.len();
        self.variables.push(text);
        Word::Variable(index)
    }

    fn warn(&mut self, node: &Node, message: &str) {
        if let Some(reader) = &mut self.reader {
            reader.warn(&node.path, message);
        }
    }
}

//! Which fields a mutation may write. If a MutatingAdmissionPolicy adds an unknown field to a
//! built-in kind, the API server fails the write, whatever the `failurePolicy`.

use std::fmt;

use super::writes::WriteStep;
use crate::k8s::built_in::{self, Item, Message, MessageRole, Wrapper};
use crate::k8s::collection::api_version;
use crate::k8s::kinds::{self, plural};
use crate::policy::{KindSelector, Rule};

const VERSIONS: [&str; 2] = ["v1", "v2"];

/// What may stand at one place in an object.
#[derive(Clone, Copy)]
pub(super) enum FieldType {
    /// A custom resource, or a value with no fields to check.
    Any,
    /// An object of some kind, of which only the metadata is known.
    Object,
    Struct(&'static Message),
    /// A list or a map.
    Collection(Item),
}

/// The name of a kind, if it is built in, and its fields.
pub(super) type Kind = (Option<&'static str>, FieldType);

/// Each kind that a rule may mutate.
pub(super) fn kinds(rule: &Rule) -> Vec<Kind> {
    rule.matches.kinds().flat_map(selected).collect()
}

fn selected(selector: &KindSelector) -> Vec<Kind> {
    let name = selector.resource.as_ref().unwrap_or(&selector.kind);
    if !name.is_literal() || !selector.subresource.as_str().is_empty() {
        return vec![(None, FieldType::Object)];
    }
    let is_named = |(group, kind): &(&str, &str)| {
        selector.group.matches(group) && [*kind, &plural(kind)].contains(&name.as_str())
    };
    let of_kind = |(group, kind): (&str, &'static str)| {
        let mut versions = VERSIONS.iter().filter(|it| selector.version.matches(it));
        let found = versions.find_map(|version| built_in::kind(&api_version(group, version), kind));
        (
            Some(kind),
            found.map_or(FieldType::Object, FieldType::Struct),
        )
    };
    let mut found = Vec::from_iter(kinds::built_in().filter(is_named).map(of_kind));
    if found.is_empty() || !selector.group.is_literal() {
        found.push((None, FieldType::Any));
    }
    found
}

impl FieldType {
    fn of(item: Item) -> Self {
        match item {
            Item::Message(message) if message.role != MessageRole::Union => Self::Struct(message),
            _ => Self::Any,
        }
    }

    /// `None` for a field that it does not have, or may not.
    pub(super) fn at(self, path: &[WriteStep]) -> Option<Self> {
        path.iter().try_fold(self, Self::child)
    }

    pub(super) fn element(self) -> Self {
        match self {
            Self::Collection(item) => Self::of(item),
            other => other,
        }
    }

    pub(super) fn child(self, step: &WriteStep) -> Option<Self> {
        match (self, step) {
            (Self::Any, _) => Some(Self::Any),
            (Self::Collection(item), _) => Some(Self::of(item)),
            (Self::Object, WriteStep::Key(key)) if key == "metadata" => {
                Self::Struct(built_in::kind("v1", "ConfigMap")?).child(step)
            }
            (Self::Struct(message), WriteStep::Key(key)) => {
                (message.fields()?.iter()).find_map(|field| match (field.name, field.wrapper) {
                    (None, _) => Self::of(field.item).child(step),
                    (Some(name), _) if name != key => None,
                    (_, Wrapper::List | Wrapper::Map) => Some(Self::Collection(field.item)),
                    _ => Some(Self::of(field.item)),
                })
            }
            _ => None,
        }
    }
}

impl fmt::Debug for FieldType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Any => "any",
            Self::Object => "object",
            Self::Struct(message) => message.name,
            Self::Collection(_) => "collection",
        })
    }
}

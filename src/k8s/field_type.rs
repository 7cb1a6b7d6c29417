//! Which fields an object may have, from the built-in table or from a published schema.

use super::built_in::{self, Item, Message, MessageRole, Wrapper};
use super::openapi::{Schema, Shape};

const TYPE_META: [&str; 2] = ["apiVersion", "kind"];

/// What is known of one place in an object.
#[derive(Clone, Copy)]
pub(crate) enum FieldType<'a> {
    /// Anything may be there.
    Open,
    BuiltIn(Wrapper, Item),
    Published(Shape<'a>),
    /// A whole object, whose `metadata` a definition's schema leaves out.
    PublishedRoot(Shape<'a>),
}

impl<'a> FieldType<'a> {
    /// `schema` outranks the table, where it is known.
    pub(crate) fn of_kind(api_version: &str, kind: &str, schema: &'a Schema) -> Self {
        match schema.is_known() {
            true => Self::PublishedRoot(schema.root()),
            false => Self::of_message(built_in::kind(api_version, kind)),
        }
    }

    fn of_message(message: Option<&'static Message>) -> Self {
        message.map_or(Self::Open, |it| {
            Self::BuiltIn(Wrapper::Plain, Item::Message(it))
        })
    }

    /// `None` if there certainly is no such field.
    pub(crate) fn field(self, name: &str) -> Option<Self> {
        let fields = self.fields();
        let is_closed = match self {
            Self::BuiltIn(Wrapper::Map, item) => return Some(Self::BuiltIn(Wrapper::Plain, item)),
            Self::Open => false,
            Self::BuiltIn(..) => !fields.is_empty(),
            Self::Published(shape) | Self::PublishedRoot(shape) => {
                shape.properties().next().is_some() && !shape.keeps_unknown() && !shape.is_special()
            }
        };
        match (fields.into_iter().find(|(own, _)| *own == name), self) {
            (Some((_, field)), _) => Some(field),
            (None, Self::Published(shape)) if shape.field(name).is_declared() => {
                Some(Self::Published(shape.field(name)))
            }
            (None, _) => (!is_closed).then_some(Self::Open),
        }
    }

    /// The fields that have names. The first of a name counts.
    pub(crate) fn fields(self) -> Vec<(&'a str, Self)> {
        let type_meta = TYPE_META.map(|name| (name, Self::Open));
        let mut all = Vec::new();
        match self {
            Self::BuiltIn(Wrapper::Plain | Wrapper::Pointer, Item::Message(message))
                if message.role != MessageRole::Union =>
            {
                for field in message.fields().unwrap_or_default() {
                    let own = Self::BuiltIn(field.wrapper, field.item);
                    match field.name {
                        Some(name) => all.push((name, own)),
                        None => all.extend(own.fields()),
                    }
                }
                if message.role == MessageRole::Kind {
                    all.extend(type_meta);
                }
            }
            Self::Published(shape) => {
                all.extend((shape.properties()).map(|(name, it)| (name, Self::Published(it))));
            }
            Self::PublishedRoot(shape) => {
                let metadata = built_in::message("meta.k8s.io/v1", "ObjectMeta");
                all.push(("metadata", Self::of_message(metadata)));
                all.extend(type_meta);
                all.extend(Self::Published(shape).fields());
            }
            Self::Open | Self::BuiltIn(..) => {}
        }
        all
    }

    /// `None` unless this is known to be a list.
    pub(crate) fn item(self) -> Option<Self> {
        match self {
            Self::BuiltIn(Wrapper::List, item) => Some(Self::BuiltIn(Wrapper::Plain, item)),
            Self::Published(shape) if shape.item().is_declared() => {
                Some(Self::Published(shape.item()))
            }
            _ => None,
        }
    }
}

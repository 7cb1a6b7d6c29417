//! What a built-in kind's schema says of a value, so that its CEL need not test for each type.
//!
//! That matters: the API server's time to compile an expression grows with the square of the number
//! of its generic operators, such as `==`, `type()` and `orValue()`. `has()` is not one of them.

use std::rc::Rc;

use super::value::{BOOL, INT, LIST, MAP, NULL, STRING, Types};
use crate::k8s::attributes::Target;
use crate::k8s::built_in::{self, Field, Item, Leaf, Message, MessageRole, Wrapper};
use crate::k8s::collection::api_version;

/// Structs that no version of Kubernetes leaves out. Others may gain or lose `omitempty`.
const ALWAYS_THERE: [&str; 3] = ["spec", "template", "jobTemplate"];

#[derive(Clone, PartialEq)]
pub(super) struct Schema {
    pub(super) types: Types,
    content: Content,
}

#[derive(Clone, PartialEq)]
enum Content {
    Nothing,
    /// Those of one of these.
    Fields(Vec<&'static Message>),
    Entries(Rc<Schema>),
    Elements(Rc<Schema>),
}

/// A field of a struct, or an entry of a map.
#[derive(Clone, PartialEq)]
pub(super) struct Property {
    pub(super) schema: Schema,
    pub(super) is_always_there: bool,
}

/// Whether the object of a request for this subresource has the kind of the resource.
pub(super) fn carries_own_kind(subresource: &str) -> bool {
    matches!(subresource, "" | "status" | "ephemeralcontainers")
}

impl Schema {
    /// That of the object of each of `requests`, if all are for built-in kinds.
    pub(super) fn of_requests(requests: &[Target]) -> Option<Self> {
        let of = |it: &Target| {
            built_in::kind(&api_version(&it.group, &it.version), &it.kind)
                .filter(|_| carries_own_kind(&it.subresource))
                .map(Self::of_message)
        };
        Self::common(requests.iter().map(of))
    }

    fn scalar(types: Types) -> Self {
        let content = Content::Nothing;
        Self { types, content }
    }

    fn of_message(message: &'static Message) -> Self {
        let (types, content) = (MAP, Content::Fields(vec![message]));
        Self { types, content }
    }

    pub(super) fn list_of(element: Self) -> Self {
        let (types, content) = (LIST, Content::Elements(Rc::new(element)));
        Self { types, content }
    }

    /// One that covers each of `all`.
    pub(super) fn common(all: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        all.into_iter().reduce(|a, b| a?.or(&b?))?
    }

    fn or(self, other: &Self) -> Option<Self> {
        let inner = |a: Rc<Self>, b| Rc::unwrap_or_clone(a).or(b).map(Rc::new);
        let content = match (self.content, &other.content) {
            (Content::Nothing, Content::Nothing) => Content::Nothing,
            (Content::Fields(mut own), Content::Fields(others)) => {
                own.extend(others);
                own.sort_by_key(|message| message.name);
                own.dedup();
                Content::Fields(own)
            }
            (Content::Entries(a), Content::Entries(b)) => Content::Entries(inner(a, b)?),
            (Content::Elements(a), Content::Elements(b)) => Content::Elements(inner(a, b)?),
            _ => return None,
        };
        let types = self.types | other.types;
        Some(Self { types, content })
    }

    pub(super) fn with_types(self, types: Types) -> Self {
        Self { types, ..self }
    }

    pub(super) fn element(&self) -> Option<&Self> {
        match &self.content {
            Content::Elements(element) => Some(element),
            _ => None,
        }
    }

    pub(super) fn entry(&self) -> Option<&Self> {
        match &self.content {
            Content::Entries(entry) => Some(entry),
            _ => None,
        }
    }

    /// `None` for a field that the table lacks, which a newer server may have.
    pub(super) fn property(&self, name: &str) -> Option<Property> {
        let Content::Fields(messages) = &self.content else {
            return self.entry().cloned().map(|schema| Property {
                schema,
                is_always_there: false,
            });
        };
        let is_root = messages.iter().all(|it| it.role == MessageRole::Kind);
        if is_root && matches!(name, "apiVersion" | "kind") {
            let (schema, is_always_there) = (Self::scalar(STRING), false);
            return Some(Property {
                schema,
                is_always_there,
            });
        }
        let fields: Vec<&Field> = messages
            .iter()
            .map(|it| find(it, name))
            .collect::<Option<_>>()?;
        let is_struct = |it: &&Field| it.wrapper == Wrapper::Plain && !it.omit_zero;
        Some(Property {
            schema: Self::common(fields.iter().map(|it| Self::of_field(it)))?,
            is_always_there: (ALWAYS_THERE.contains(&name) || is_root && name == "metadata")
                && fields.iter().all(is_struct),
        })
    }

    fn of_field(field: &Field) -> Option<Self> {
        let item = match field.item {
            Item::Message(message) if message.role != MessageRole::Union => {
                Self::of_message(message)
            }
            Item::Leaf(Leaf::Bool) => Self::scalar(BOOL),
            Item::Leaf(Leaf::Int32 | Leaf::Int64) => Self::scalar(INT),
            Item::Leaf(Leaf::String | Leaf::Quantity) => Self::scalar(STRING),
            Item::Leaf(Leaf::IntOrString) => Self::scalar(INT | STRING),
            _ => return None,
        };
        let whole = match field.wrapper {
            Wrapper::Plain => return Some(item),
            Wrapper::Pointer => item,
            Wrapper::List => Self::list_of(item),
            Wrapper::Map => Self {
                types: MAP,
                content: Content::Entries(Rc::new(item)),
            },
        };
        let types = whole.types;
        Some(whole.with_types(if field.omit_zero { types } else { types | NULL }))
    }
}

fn find(message: &'static Message, name: &str) -> Option<&'static Field> {
    (message.fields()?.iter()).find_map(|field| match (field.name, field.item) {
        (None, Item::Message(inline)) => find(inline, name),
        (own, _) => (own == Some(name)).then_some(field),
    })
}

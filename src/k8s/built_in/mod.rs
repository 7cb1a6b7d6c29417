//! The fields of the built-in kinds, as the server holds them. The table is indexed on first use,
//! and a message's fields are parsed when one is met.
//!
//! `fields.txt` has a paragraph for each message: the line `ROLE APIVERSION.NAME`, then a line
//! `NUMBER NAME TYPE` for each field, by rising number. The name `-` marks an inline struct, and a
//! `?` after a name means that JSON leaves out the zero value. A type may start with `*` (a
//! pointer), `[]` (a list) or `{}` (a map), and names a leaf or a message; a message of the same
//! apiVersion goes by its bare name.

use std::collections::HashMap;
use std::sync::{LazyLock, OnceLock};

static INDEX: LazyLock<HashMap<&str, Message>> = LazyLock::new(|| {
    let paragraphs = include_str!("fields.txt").split("\n\n");
    let messages = paragraphs.filter_map(Message::parse);
    messages.map(|message| (message.name, message)).collect()
});

pub(crate) struct Message {
    pub(crate) name: &'static str,
    pub(crate) role: MessageRole,
    lines: &'static str,
    fields: OnceLock<Option<Vec<Field>>>,
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MessageRole {
    /// May be a whole request body.
    Kind,
    Part,
    /// JSON shows just one of its fields, in place of the message.
    Union,
}

pub(crate) struct Field {
    pub(crate) number: u32,
    /// `None` for an inline struct, whose fields JSON shows in the parent.
    pub(crate) name: Option<&'static str>,
    pub(crate) omit_zero: bool,
    pub(crate) wrapper: Wrapper,
    pub(crate) item: Item,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wrapper {
    Plain,
    Pointer,
    List,
    Map,
}

#[derive(Clone, Copy)]
pub(crate) enum Item {
    Leaf(Leaf),
    Message(&'static Message),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leaf {
    Bool,
    Int32,
    Int64,
    Double,
    String,
    Bytes,
    Time,
    MicroTime,
    Duration,
    Quantity,
    IntOrString,
    /// RawExtension, FieldsV1 and the free-form values of a schema.
    Json,
    /// A list of strings, wrapped so that it can be the value of a map.
    Strings,
}

impl Leaf {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "bool" => Self::Bool,
            "int32" => Self::Int32,
            "int64" => Self::Int64,
            "double" => Self::Double,
            "string" => Self::String,
            "bytes" => Self::Bytes,
            "time" => Self::Time,
            "microtime" => Self::MicroTime,
            "duration" => Self::Duration,
            "quantity" => Self::Quantity,
            "intorstring" => Self::IntOrString,
            "json" => Self::Json,
            "strings" => Self::Strings,
            _ => return None,
        })
    }
}

pub(crate) fn message(api_version: &str, name: &str) -> Option<&'static Message> {
    let found = INDEX.get(format!("{api_version}.{name}").as_str());
    found.filter(|_| !name.contains('.'))
}

pub(crate) fn kind(api_version: &str, kind: &str) -> Option<&'static Message> {
    message(api_version, kind).filter(|message| message.role == MessageRole::Kind)
}

/// The `apiVersion` and name of every kind, in no order.
pub(crate) fn kinds() -> impl Iterator<Item = (&'static str, &'static str)> {
    let kinds = INDEX.values().filter(|it| it.role == MessageRole::Kind);
    kinds.filter_map(|it| it.name.rsplit_once('.'))
}

/// Whether two versions of a kind look the same in JSON, as a beta and its successor mostly do.
pub(crate) fn have_same_fields(api_versions: [&str; 2], name: &str) -> bool {
    // Only a schema contains itself, and that has one version.
    fn are_alike(a: &Message, b: &Message, depth: u8) -> bool {
        let is_alike = |(a, b): (&Field, &Field)| {
            (a.name, a.omit_zero, a.wrapper) == (b.name, b.omit_zero, b.wrapper)
                && match (a.item, b.item) {
                    (Item::Leaf(a), Item::Leaf(b)) => a == b,
                    (Item::Message(a), Item::Message(b)) => depth > 0 && are_alike(a, b, depth - 1),
                    _ => false,
                }
        };
        let fields = a.fields().zip(b.fields());
        a.name == b.name
            || fields.is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(is_alike))
    }
    let [a, b] = api_versions.map(|api_version| kind(api_version, name));
    a.zip(b).is_some_and(|(a, b)| are_alike(a, b, 16))
}

impl Message {
    fn parse(paragraph: &'static str) -> Option<Self> {
        let (head, lines) = paragraph.split_once('\n').unwrap_or((paragraph, ""));
        let (role, name) = match head.split_once(' ')? {
            ("kind", name) => (MessageRole::Kind, name),
            ("message", name) => (MessageRole::Part, name),
            ("union", name) => (MessageRole::Union, name),
            _ => return None,
        };
        Some(Self {
            name,
            role,
            lines,
            fields: OnceLock::new(),
        })
    }

    /// `None` if the table is broken.
    pub(crate) fn fields(&self) -> Option<&[Field]> {
        let parse = || self.lines.lines().map(|line| self.field(line)).collect();
        self.fields.get_or_init(parse).as_deref()
    }

    fn field(&self, line: &'static str) -> Option<Field> {
        let mut words = line.split(' ');
        let (number, name, written) = (words.next()?, words.next()?, words.next()?);
        let (wrapper, item) = [
            ("*", Wrapper::Pointer),
            ("[]", Wrapper::List),
            ("{}", Wrapper::Map),
        ]
        .into_iter()
        .find_map(|(prefix, wrapper)| Some((wrapper, written.strip_prefix(prefix)?)))
        .unwrap_or((Wrapper::Plain, written));
        let item = match Leaf::named(item) {
            Some(leaf) => Item::Leaf(leaf),
            None => {
                let (api_version, _) = self.name.rsplit_once('.')?;
                let (api_version, name) = item.rsplit_once('.').unwrap_or((api_version, item));
                Item::Message(message(api_version, name)?)
            }
        };
        Some(Field {
            number: number.parse().ok()?,
            name: Some(name.trim_end_matches('?')).filter(|name| *name != "-"),
            omit_zero: name.ends_with('?'),
            wrapper,
            item,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_parses_and_resolves() {
        let paragraphs = include_str!("fields.txt").split("\n\n").skip(1);
        assert_eq!(INDEX.len(), paragraphs.count());
        for message in INDEX.values() {
            let fields = message.fields().unwrap();
            assert!(
                fields.is_sorted_by(|a, b| a.number < b.number),
                "{}",
                message.name
            );
            for inline in fields.iter().filter(|field| field.name.is_none()) {
                let is_struct = matches!(inline.item, Item::Message(_));
                assert!(
                    is_struct && inline.wrapper == Wrapper::Plain,
                    "{}",
                    message.name
                );
            }
        }
    }
}

//! Walks a message along the field table.

use serde_json::{Map, Value};

use super::error::{DecodeError, ProtobufError};
use super::wire::{self, Records, WireValue};
use crate::k8s::built_in::{Field, Item, Leaf, Message, MessageRole, Wrapper};

/// Only the schema of a CustomResourceDefinition can nest without end.
const MAX_DEPTH: usize = 100;
/// Two bytes on the wire can stand for a struct with a dozen zero values, so the size of the body
/// is too loose a bound on memory.
const MAX_VALUES: usize = 500_000;

pub(super) fn decode(message: &Message, bytes: &[u8]) -> Result<Map<String, Value>, ProtobufError> {
    Decoder::default().object(message, &[bytes])
}

#[derive(Default)]
struct Decoder {
    depth: usize,
    values: usize,
}

impl Decoder {
    fn object(
        &mut self,
        message: &Message,
        parts: &[&[u8]],
    ) -> Result<Map<String, Value>, ProtobufError> {
        if self.depth == MAX_DEPTH {
            return Err(DecodeError::TooDeep(MAX_DEPTH).into());
        }
        let fields = message
            .fields()
            .ok_or(DecodeError::BrokenTable(message.name))?;
        let mut sent = vec![Records::default(); fields.len()];
        Records::sort(message.name, parts, &mut sent, |number| {
            let position = fields.binary_search_by_key(&number, |field| field.number);
            position.ok()
        })?;

        self.depth += 1;
        let mut object = Map::new();
        for (field, records) in fields.iter().zip(&sent) {
            let value = self.field(field, records);
            match (field.name, value.map_err(|error| error.within(field.name))?) {
                (Some(name), Some(value)) => drop(object.insert(name.into(), value)),
                (None, Some(Value::Object(inline))) => object.extend(inline),
                _ => {}
            }
        }
        self.depth -= 1;
        Ok(object)
    }

    /// `None` if JSON leaves the field out.
    fn field(&mut self, field: &Field, records: &Records) -> Result<Option<Value>, ProtobufError> {
        if records.0.is_empty() {
            if field.omit_zero {
                return Ok(None);
            }
            if field.wrapper != Wrapper::Plain || matches!(field.item, Item::Leaf(Leaf::Bytes)) {
                self.count()?;
                return Ok(Some(Value::Null));
            }
        }
        let value = match field.wrapper {
            Wrapper::Plain | Wrapper::Pointer => self.item(field.item, records)?,
            Wrapper::List => self.list(field.item, records)?,
            Wrapper::Map => self.map(field.item, records)?,
        };
        let omitted = field.omit_zero
            && match field.wrapper {
                Wrapper::Plain => value == self.zero(field.item)?,
                Wrapper::List => value.as_array().is_some_and(Vec::is_empty),
                // A pointer to zero is not the same as no pointer, and a sent map has an entry.
                Wrapper::Pointer | Wrapper::Map => false,
            };
        Ok((!omitted).then_some(value))
    }

    fn zero(&mut self, item: Item) -> Result<Value, ProtobufError> {
        match item {
            Item::Leaf(leaf) => Ok(leaf.decode(&Records::default())?),
            Item::Message(_) => self.item(item, &Records::default()),
        }
    }

    fn item(&mut self, item: Item, records: &Records) -> Result<Value, ProtobufError> {
        self.count()?;
        match item {
            Item::Leaf(leaf) => Ok(leaf.decode(records)?),
            Item::Message(message) => {
                let object = self.object(message, &records.parts()?)?;
                Ok(match message.role {
                    MessageRole::Union => chosen(object),
                    MessageRole::Kind | MessageRole::Part => object.into(),
                })
            }
        }
    }

    fn list(&mut self, item: Item, records: &Records) -> Result<Value, ProtobufError> {
        let mut list = Vec::new();
        for &payload in &records.0 {
            match (item, payload) {
                (Item::Leaf(leaf), WireValue::Bytes(packed)) if leaf.may_be_packed() => {
                    for payload in wire::unpack(packed) {
                        list.push(self.item(item, &Records(vec![payload?]))?);
                    }
                }
                _ => list.push(self.item(item, &Records(vec![payload]))?),
            }
        }
        Ok(list.into())
    }

    fn map(&mut self, item: Item, records: &Records) -> Result<Value, ProtobufError> {
        let mut map = Map::new();
        for entry in records.parts()? {
            let [key, mut value] = Records::split("a map entry", &[entry])?;
            // Within one entry the server takes the last value, even of a message.
            value.0.drain(..value.0.len().saturating_sub(1));
            map.insert(key.last_text()?.into(), self.item(item, &value)?);
        }
        Ok(map.into())
    }

    fn count(&mut self) -> Result<(), DecodeError> {
        self.values += 1;
        match self.values > MAX_VALUES {
            true => Err(DecodeError::TooLarge(MAX_VALUES)),
            false => Ok(()),
        }
    }
}

/// Of a union's fields, JSON shows the list if there is one, else the schema, else the flag.
fn chosen(union: Map<String, Value>) -> Value {
    let rank = |value: &Value| (value.is_array(), value.is_object(), value.is_boolean());
    union.into_values().max_by_key(rank).unwrap_or_default()
}

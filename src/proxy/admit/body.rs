//! Decodes a request body that we must rewrite or judge ourselves.

use http::{HeaderMap, header};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value};

use crate::k8s::{protobuf, yaml};
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::Reply;

pub(super) const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

/// In lower case and without parameters. No `Content-Type` means JSON.
pub(super) fn media_type(headers: &HeaderMap) -> String {
    let value = headers
        .get(header::CONTENT_TYPE)
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    match value
        .as_deref()
        .and_then(|value| value.split(';').next())
        .map(str::trim)
    {
        None | Some("") => "application/json".to_owned(),
        Some(media_type) => media_type.to_ascii_lowercase(),
    }
}

pub(super) fn object(media_type: &str, bytes: &[u8]) -> Result<Value, Refusal> {
    let value = match media_type {
        "application/json" => json(bytes),
        "application/yaml" => yaml(bytes),
        PROTOBUF => protobuf::decode(bytes).map_err(unreadable),
        other => Err(Refusal::MediaType(other.to_owned())),
    }?;
    require_object(value)
}

/// The object in one of the server's replies.
pub(super) fn of_reply(reply: &Reply) -> Option<Value> {
    object(&media_type(&reply.headers), &reply.body).ok()
}

pub(super) fn require_object(value: Value) -> Result<Value, Refusal> {
    if value.is_object() {
        Ok(value)
    } else {
        Err(unreadable("it is not an object"))
    }
}

/// Refuses a repeated key: the server would merge the two, and a rewrite would drop one.
pub(super) fn json(bytes: &[u8]) -> Result<Value, Refusal> {
    let UniqueKeys(value) = serde_json::from_slice(bytes).map_err(unreadable)?;
    Ok(value)
}

pub(super) fn yaml(bytes: &[u8]) -> Result<Value, Refusal> {
    // Most clients send JSON under this name.
    json(bytes)
        .or_else(|_| yaml::parse(str::from_utf8(bytes).map_err(unreadable)?).map_err(unreadable))
}

pub(super) fn unreadable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::Malformed(format!("kubegate cannot read the request body: {cause}"))
}

struct UniqueKeys(Value);

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

macro_rules! accept_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, scalar: $type) -> Result<Value, E> {
            Ok(scalar.into())
        })*
    };
}

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("JSON")
    }

    accept_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(UniqueKeys(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            match map.entry(key) {
                Entry::Vacant(place) => {
                    place.insert(fields.next_value::<UniqueKeys>()?.0);
                }
                Entry::Occupied(taken) => {
                    return Err(de::Error::custom(format!(
                        "duplicate field {:?}",
                        taken.key()
                    )));
                }
            }
        }
        Ok(map.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_is_named_with_its_place() {
        let refusal = json(br#"{"a": [{"b": 1, "\u0062": null}]}"#).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "kubegate cannot read the request body: duplicate field \"b\" at line 1 column 24"
        );
    }

    #[test]
    fn only_objects_of_bounded_depth_are_read() {
        for body in [
            "null",
            "[]",
            "{",
            &"[".repeat(200_000),
            &"{\"a\":".repeat(200_000),
        ] {
            assert!(object("application/json", body.as_bytes()).is_err());
            assert!(object("application/yaml", body.as_bytes()).is_err());
        }
    }
}

//! The body of a create, update or patch, in a form that can be pinned and amended.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};

use super::body;
use super::sender::UpstreamMessage;
use crate::k8s::openapi::Shape;
use crate::k8s::patch::{apply, json, merge, strategic};
use crate::k8s::pointer::text;
use crate::k8s::{protobuf, yaml};
use crate::proxy::classify::Action;
use crate::proxy::headers::JSON;
use crate::proxy::query::Query;
use crate::proxy::refusal::Refusal;

const MERGE_PATCH: &str = "application/merge-patch+json";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";
const JSON_PATCH: &str = "application/json-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

/// The stored version that a write was judged against.
pub(super) struct Pin {
    resource_version: String,
    /// An apply or a PUT would otherwise create the object anew once it is deleted.
    uid: Option<String>,
}

impl Pin {
    pub(super) fn to(stored: Option<&Value>) -> Self {
        let field = |pointer| {
            stored
                .map(|stored| text(stored, pointer).to_owned())
                .filter(|text| !text.is_empty())
        };
        Self {
            // No stored object has version 1, so this creates or conflicts.
            resource_version: field("/metadata/resourceVersion").unwrap_or_else(|| "1".to_owned()),
            uid: field("/metadata/uid"),
        }
    }
}

#[derive(Clone)]
pub(super) enum Payload {
    /// Bytes that go to the server as they came.
    Verbatim {
        media_type: String,
        bytes: Bytes,
    },
    Object(Value),
    MergePatch(Value),
    StrategicPatch(Value),
    JsonPatch(Vec<Value>),
    Apply {
        configuration: Value,
        force: bool,
    },
}

/// Errs towards yes: the answer only widens the rules that are considered.
pub(super) fn is_apply(headers: &HeaderMap) -> bool {
    body::media_type(headers).contains("apply-patch")
}

impl Payload {
    /// Whatever needs a pin is parsed first and previewed as parsed, so that the server never
    /// reads one text for the preview and another for the commit.
    pub(super) fn read(action: Action, media_type: String, bytes: Bytes) -> Result<Self, Refusal> {
        let object = |value: Result<Value, Refusal>| value.and_then(body::require_object);
        Ok(match (action, media_type.as_str()) {
            (Action::Patch, MERGE_PATCH) => Self::MergePatch(object(body::json(&bytes))?),
            (Action::Patch, STRATEGIC_PATCH) => Self::StrategicPatch(object(body::json(&bytes))?),
            (Action::Patch, APPLY) => Self::Apply {
                configuration: object(body::yaml(&bytes))?,
                force: false,
            },
            (Action::Patch, JSON_PATCH) => match body::json(&bytes)? {
                Value::Array(operations) => Self::JsonPatch(operations),
                Value::Null => Self::JsonPatch(Vec::new()),
                _ => return Err(body::unreadable("a JSON patch is a list of operations")),
            },
            (Action::Patch, _) => return Err(Refusal::MediaType(media_type)),
            (Action::Create, _) | (_, body::PROTOBUF) => Self::Verbatim { media_type, bytes },
            _ if bytes.is_empty() => Self::Verbatim { media_type, bytes },
            _ => Self::Object(body::object(&media_type, &bytes)?),
        })
    }

    pub(super) fn is_apply(&self) -> bool {
        matches!(self, Self::Apply { .. })
    }

    pub(super) fn message(
        &self,
        mut query: Query,
        pin: Option<&Pin>,
    ) -> Result<UpstreamMessage, Refusal> {
        let (media_type, body) = match self {
            Self::Verbatim { media_type, bytes } => {
                let body = match pin.filter(|_| !bytes.is_empty()) {
                    Some(pin) => protobuf::pin(bytes, &pin.resource_version, pin.uid.as_deref())
                        .map_err(body::unreadable)?
                        .into(),
                    None => bytes.clone(),
                };
                let content_type = HeaderValue::try_from(media_type)
                    .map_err(|_| Refusal::MediaType(media_type.clone()))?;
                return Ok(UpstreamMessage {
                    query,
                    content_type,
                    body,
                });
            }
            Self::Object(object) => (None, pinned(object, pin)),
            Self::MergePatch(patch) => (Some(MERGE_PATCH), pinned(patch, pin)),
            Self::StrategicPatch(patch) => (Some(STRATEGIC_PATCH), pinned(patch, pin)),
            Self::Apply {
                configuration,
                force,
            } => {
                if *force {
                    query = query.with("force", &["true"]);
                }
                (Some(APPLY), pinned(configuration, pin))
            }
            Self::JsonPatch(operations) => {
                let pin = pin.map(|pin| json!({"op": "add", "path": "/metadata/resourceVersion", "value": pin.resource_version}));
                (
                    Some(JSON_PATCH),
                    operations.iter().cloned().chain(pin).collect(),
                )
            }
        };
        let content_type = media_type.map_or(JSON, HeaderValue::from_static);
        let text = match self {
            Self::Apply { .. } => yaml::as_json(&body),
            _ => body.to_string(),
        };
        Ok(UpstreamMessage {
            query,
            content_type,
            body: text.into(),
        })
    }

    /// The object that this payload describes, worked out here: with no defaults, and for an
    /// apply with no knowledge of who owns which field.
    pub(super) fn project(
        &self,
        stored: Option<&Value>,
        shape: Shape<'_>,
    ) -> Result<Value, Refusal> {
        let base = || stored.cloned().ok_or(Refusal::NotServed);
        let object = match self {
            Self::Verbatim { bytes, .. } if bytes.is_empty() => json!({}),
            Self::Verbatim { media_type, bytes } => body::object(media_type, bytes)?,
            Self::Object(object) => object.clone(),
            Self::MergePatch(patch) => {
                let mut object = base()?;
                json_patch::merge(&mut object, patch);
                object
            }
            Self::StrategicPatch(patch) => {
                strategic::apply(base()?, patch, shape).map_err(body::unreadable)?
            }
            Self::Apply { configuration, .. } => match stored {
                Some(stored) => apply::overlay(stored.clone(), configuration, shape),
                None => configuration.clone(),
            },
            Self::JsonPatch(operations) => {
                json::server::apply(base()?, operations).map_err(body::unreadable)?
            }
        };
        body::require_object(object)
    }

    /// The same verb, now describing `object`. An apply is amended by its configuration instead.
    pub(super) fn describing(&self, object: Value, stored: Option<&Value>) -> Self {
        match (self, stored) {
            (Self::Verbatim { .. } | Self::Object(_), _) | (_, None) => Self::Object(object),
            // A merge patch cannot write a null, which a JSON patch may have meant.
            (Self::JsonPatch(_), Some(stored)) => {
                let version = json!({"op": "add", "path": "/metadata/resourceVersion", "value": text(stored, "/metadata/resourceVersion")});
                let changes = json_patch::diff(stored, &object)
                    .0
                    .into_iter()
                    .map(|operation| json!(operation));
                Self::JsonPatch(changes.chain([version]).collect())
            }
            (_, Some(stored)) => Self::MergePatch(pinned(
                &merge::between(stored, &object),
                Some(&Pin::to(Some(stored))),
            )),
        }
    }
}

fn pinned(object: &Value, pin: Option<&Pin>) -> Value {
    let mut object = object.clone();
    if let Some(pin) = pin {
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"resourceVersion": pin.resource_version}}),
        );
        if let Some(uid) = &pin.uid {
            json_patch::merge(&mut object, &json!({"metadata": {"uid": uid}}));
        }
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(media_type: &str, body: &'static str) -> Value {
        let payload =
            Payload::read(Action::Patch, media_type.to_owned(), Bytes::from(body)).unwrap();
        let pin = Pin::to(Some(
            &json!({"metadata": {"resourceVersion": "7", "uid": "u"}}),
        ));
        serde_json::from_slice(&payload.message(Query::default(), Some(&pin)).unwrap().body)
            .unwrap()
    }

    #[test]
    fn no_spelling_of_metadata_escapes_the_pin() {
        for body in [
            "{}",
            r#"{"metadata": null}"#,
            r#"{"metadata": {"resourceVersion": "00", "uid": null}}"#,
        ] {
            for media_type in [MERGE_PATCH, STRATEGIC_PATCH, APPLY] {
                assert_eq!(
                    sent(media_type, body),
                    json!({"metadata": {"resourceVersion": "7", "uid": "u"}})
                );
            }
        }
        assert_eq!(
            sent(
                JSON_PATCH,
                r#"[{"op": "remove", "path": "/metadata/resourceVersion"}]"#
            )[1],
            json!({"op": "add", "path": "/metadata/resourceVersion", "value": "7"})
        );
    }
}

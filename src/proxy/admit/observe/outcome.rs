//! What the server really did with an observed request.

use std::io::Read;

use flate2::read::GzDecoder;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{Response, StatusCode};
use serde_json::Value;

use super::replayable::ReplayableBody;
use crate::k8s::pointer::text;
use crate::k8s::protobuf;
use crate::k8s::refusal::denier;
use crate::k8s::support::one_line;
use crate::net::server::{Body, read_body};
use crate::proxy::classify::{Action, Route};
use crate::proxy::refusal::MAX_BODY;

const MAX_NAME: usize = 253;

#[derive(Debug, PartialEq)]
pub(super) enum ServerOutcome {
    /// With the reply, or null where that was not read.
    Allowed(Value),
    /// By the admission webhook or policy of this name.
    Denied(String),
    /// Possibly for the caller's rights.
    Forbidden,
    /// For a reason that says nothing of policies.
    Failed,
}

impl ServerOutcome {
    /// Gives the response back as it came.
    pub(super) async fn read(
        response: Response<Body>,
        route: &Route,
        wants_object: bool,
    ) -> (Self, Response<Body>) {
        let (head, body) = response.into_parts();
        let replayable = ReplayableBody::new(body);
        let is_allowed = head.status.is_success() || head.status.is_informational();
        // Whatever is behind a connection may answer with a stream.
        let ends = route.action != Action::Connect || head.headers.contains_key(CONTENT_LENGTH);
        let mut bytes = Vec::new();
        if ends && (wants_object || !is_allowed) {
            let read = read_body(replayable.reader(), MAX_BODY).await;
            bytes = read.unwrap_or_default().into();
        }
        if head.headers.contains_key(CONTENT_ENCODING) {
            bytes = unzipped(&bytes).unwrap_or_default();
        }
        let outcome = match is_allowed {
            true => Self::Allowed(object(&bytes).unwrap_or_default()),
            false => Self::of_failure(head.status, &bytes),
        };
        (outcome, Response::from_parts(head, replayable.replay()))
    }

    fn of_failure(code: StatusCode, body: &[u8]) -> Self {
        // Protobuf holds the message as plain text.
        let message = match serde_json::from_slice::<Value>(body) {
            Ok(status) => text(&status, "/message").to_owned(),
            Err(_) => String::from_utf8_lossy(body).into_owned(),
        };
        match (denier(&message), code) {
            (Some(name), _) => Self::Denied(one_line(name, MAX_NAME)),
            (None, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Self::Forbidden,
            (None, _) => Self::Failed,
        }
    }

    pub(super) fn as_str(&self) -> &'static str {
        match self {
            Self::Allowed(_) => "allowed",
            Self::Denied(_) => "denied",
            Self::Forbidden | Self::Failed => "failed",
        }
    }
}

fn unzipped(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    let mut reader = GzDecoder::new(bytes).take(MAX_BODY.try_into().ok()?);
    reader.read_to_end(&mut plain).ok()?;
    Some(plain)
}

fn object(bytes: &[u8]) -> Option<Value> {
    (serde_json::from_slice(bytes).ok()).or_else(|| protobuf::decode(bytes).ok())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_admission_counts_as_a_denial() {
        let read = |code, message: &str| {
            let status = json!({"message": message}).to_string();
            ServerOutcome::of_failure(StatusCode::from_u16(code).unwrap(), status.as_bytes())
        };
        let native = "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: no";
        assert_eq!(
            read(422, &format!("pods \"a\" is forbidden: {native}")),
            ServerOutcome::Denied("p".to_owned())
        );
        assert_eq!(
            read(
                403,
                &format!("roles {native:?} is forbidden: User \"u\" cannot patch")
            ),
            ServerOutcome::Forbidden
        );
        assert_eq!(
            read(500, "failed calling webhook \"w\""),
            ServerOutcome::Failed
        );
        let binary = b"k8s\0\x1a\x90\x01admission webhook \"w\" denied the request: no";
        assert_eq!(
            ServerOutcome::of_failure(StatusCode::BAD_REQUEST, binary),
            ServerOutcome::Denied("w".to_owned())
        );
    }
}

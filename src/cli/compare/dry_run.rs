//! The only write that a comparison sends.

use std::time::{Duration, Instant};

use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tower::BoxError;

use super::{Answer, Verdict};
use crate::cluster::api::{Api, ApiError, root_cause};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::proxy::scrub_server_generated;

/// Beyond the server's own minute, so that a webhook that never answers is the server's to report.
const DEADLINE: Duration = Duration::from_secs(75);
const MAX_REPLY: usize = 32 << 20;
const QUERY: &str = "dryRun=All&fieldManager=kubegate-compare";

pub(super) struct DryRun<'a> {
    pub(super) collection: Collection<'a>,
    pub(super) stored: Option<&'a Value>,
}

impl DryRun<'_> {
    /// A creation, or for a stored object a server-side apply.
    pub(super) async fn send(&self, api: &Api, manifest: &Value) -> Result<Answer, ApiError> {
        let started = Instant::now();
        let (code, mut reply) = tokio::time::timeout(DEADLINE, self.exchange(api, manifest))
            .await
            .map_err(|_| ApiError::Unreachable(format!("no answer within {DEADLINE:?}")))?
            .map_err(|error| ApiError::Unreachable(root_cause(&*error)))?;
        let took = started.elapsed();
        if code.is_success() {
            scrub_server_generated(&mut reply, manifest, self.stored);
            return Ok(Answer::new(Verdict::Allowed, String::new(), reply, took));
        }
        let message = match text(&reply, "/message") {
            "" => code.to_string(),
            message => message.to_owned(),
        };
        match code {
            StatusCode::UNAUTHORIZED => Err(ApiError::Refused { code: 401, message }),
            _ => Ok(Answer::new(
                verdict(code, &reply),
                message,
                Value::Null,
                took,
            )),
        }
    }

    async fn exchange(&self, api: &Api, manifest: &Value) -> Result<(StatusCode, Value), BoxError> {
        let (method, target, content_type) = match self.stored {
            None => (
                Method::POST,
                format!("{}?{QUERY}", self.collection.path()),
                "application/json",
            ),
            Some(stored) => {
                let path = self.collection.item(text(stored, "/metadata/name"));
                (
                    Method::PATCH,
                    format!("{path}?{QUERY}&force=true"),
                    "application/apply-patch+yaml",
                )
            }
        };
        let request = Request::builder()
            .method(method)
            .uri(target)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, content_type)
            .body(manifest.to_string().into_bytes().into())?;
        let (head, body) = api.client().send(request).await?.into_parts();
        let bytes = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
        let reply = serde_json::from_slice(&bytes);
        // A gateway's error page is not JSON.
        Ok((
            head.status,
            if head.status.is_success() {
                reply?
            } else {
                reply.unwrap_or_default()
            },
        ))
    }
}

fn verdict(code: StatusCode, status: &Value) -> Verdict {
    let message = text(status, "/message");
    let says = |first: &str, second: &str| message.contains(first) && message.contains(second);
    // The server's own 403 has details. The proxy's has none, and it words one for RBAC as the server does.
    let is_the_proxys = code == StatusCode::FORBIDDEN
        && status.get("details").is_none()
        && !says(" is forbidden: User ", " cannot ");
    if is_the_proxys
        || says("admission webhook ", " denied the request")
        || says("ValidatingAdmissionPolicy ", " denied request")
    {
        Verdict::Denied
    } else if code.is_client_error() && code != StatusCode::TOO_MANY_REQUESTS {
        Verdict::Refused
    } else {
        Verdict::Error
    }
}

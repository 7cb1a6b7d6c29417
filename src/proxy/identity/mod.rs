//! Who a caller is, and what the server lets them do.

pub(super) mod access;
pub(super) mod impersonation;
pub(super) mod token;
pub(super) mod whoami;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use serde_json::Value;

use super::authenticate::Caller;
use super::headers::JSON;
use super::refusal::Refusal;
use super::upstream::{Reply, Upstream};
use crate::cluster::api::USER_AGENT;

/// Posts a review as the caller whose request had `headers`.
async fn review(
    upstream: &Upstream,
    caller: &Caller,
    headers: &HeaderMap,
    path: &'static str,
    body: &Value,
) -> Result<Reply, Refusal> {
    let mut request = Request::new(body.to_string().into());
    *request.method_mut() = Method::POST;
    *request.uri_mut() = Uri::from_static(path);
    *request.headers_mut() = credentials(headers);
    request.headers_mut().insert(header::CONTENT_TYPE, JSON);
    upstream.ask(request, caller).await
}

/// Reads JSON as the caller whose request had `headers`.
pub(super) async fn read(
    upstream: &Upstream,
    caller: &Caller,
    headers: &HeaderMap,
    path: &str,
) -> Result<Reply, Refusal> {
    let mut request = Request::new(Bytes::new());
    *request.uri_mut() = Uri::try_from(path)
        .map_err(|error| Refusal::Malformed(format!("the request path cannot be read: {error}")))?;
    *request.headers_mut() = credentials(headers);
    request.headers_mut().extend([
        (header::ACCEPT, JSON),
        (header::USER_AGENT, HeaderValue::from_static(USER_AGENT)),
    ]);
    upstream.ask(request, caller).await
}

/// The headers that decide who the caller is.
fn credentials(headers: &HeaderMap) -> HeaderMap {
    let impersonating = headers
        .iter()
        .filter(|(name, _)| impersonation::is_header(name));
    let mut found: HeaderMap = impersonating
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    let authorization = token::bearer(headers).map(|token| [b"Bearer ", token.as_slice()].concat());
    if let Some(Ok(mut value)) = authorization.as_deref().map(HeaderValue::from_bytes) {
        value.set_sensitive(true);
        found.insert(header::AUTHORIZATION, value);
    }
    found
}

/// Whether a 403 is about `--as`, and not about the review that carried it.
fn refuses_impersonation(reply: &Reply) -> bool {
    let status = reply.json().unwrap_or_default();
    !crate::k8s::pointer::text(&status, "/details/kind").starts_with("selfsubject")
}

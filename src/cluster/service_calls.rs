//! `apiCall.service`: requests to URLs that the operator allowed. They carry none of our
//! credentials and follow no redirect.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Request, header};
use http_body_util::{BodyExt, Limited};
use percent_encoding::percent_decode_str;
use quick_cache::sync::Cache;
use serde_json::Value;
use tower::BoxError;
use url::{Origin, Position, Url};

use crate::engine::ServiceCall;
use crate::net::pool::Pool;
use crate::net::root_cause;
use crate::net::server::full;
use crate::net::tls::outbound::Trust;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 2_000_000;

/// A scheme, host and port, and a path that covers everything beneath it.
#[derive(Clone, Debug)]
pub(crate) struct AllowedUrl(Url);

impl FromStr for AllowedUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") && url.query().is_none() => {
                Ok(Self(url))
            }
            _ => Err(
                "expected a URL with no query, such as https://scanner.security.svc/v1".to_owned(),
            ),
        }
    }
}

impl std::fmt::Display for AllowedUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl AllowedUrl {
    pub(crate) fn covers(&self, url: &Url) -> bool {
        let beneath = url.path().strip_prefix(self.0.path().trim_end_matches('/'));
        // Parsing resolved plain dot segments, but a server may find more once it decodes slashes.
        let decoded = percent_decode_str(url.path()).decode_utf8_lossy();
        self.0.origin() == url.origin()
            && beneath.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            && !decoded
                .split(['/', '\\', ';'])
                .any(|segment| segment == "..")
    }
}

pub(super) struct Services {
    allowed: Vec<AllowedUrl>,
    /// By server and CA bundle; `None` trusts the system's authorities.
    pools: Cache<(Origin, Option<String>), Arc<Pool>>,
}

impl Services {
    pub(super) fn new(allowed: Vec<AllowedUrl>) -> Self {
        Self {
            allowed,
            pools: Cache::new(64),
        }
    }

    pub(super) async fn call(&self, call: &ServiceCall) -> Result<Value, String> {
        let url = Url::parse(&call.url)
            .map_err(|error| format!("the service URL is invalid: {error}"))?;
        // The query and user info may hold credentials.
        let shown = format!("{}{}", url.origin().ascii_serialization(), url.path());
        if !self.allowed.iter().any(|allowed| allowed.covers(&url)) {
            return Err(format!(
                "{shown} is not on the allow list: add it with --allow-service-url"
            ));
        }
        match tokio::time::timeout(DEADLINE, self.exchange(&url, call)).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(error)) => Err(format!("{shown}: {}", root_cause(&*error))),
            Err(_) => Err(format!("{shown}: no answer within {DEADLINE:?}")),
        }
    }

    async fn exchange(&self, url: &Url, call: &ServiceCall) -> Result<Value, BoxError> {
        let body = call.body.as_ref().map(Value::to_string);
        let mut request = Request::builder()
            .method(if body.is_some() {
                Method::POST
            } else {
                Method::GET
            })
            .uri(&url[Position::BeforePath..Position::AfterQuery])
            .header(header::CONTENT_TYPE, "application/json")
            .body(full(body.unwrap_or_default()))?;
        for (name, value) in &call.headers {
            request
                .headers_mut()
                .insert(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
        }
        let bundle = call
            .ca_bundle
            .as_deref()
            .filter(|bundle| !bundle.trim().is_empty());
        let key = (url.origin(), bundle.map(str::to_owned));
        let pool = self.pools.get_or_insert_with(&key, || pool(url, bundle))?;
        let (head, body) = pool.send(request).await?.into_parts();
        if !head.status.is_success() {
            return Err(format!("HTTP {}", head.status).into());
        }
        let bytes = Limited::new(body, MAX_REPLY)
            .collect()
            .await
            .map_err(|error| format!("reading a reply of at most {MAX_REPLY} bytes: {error}"))?;
        serde_json::from_slice(&bytes.to_bytes())
            .map_err(|error| format!("the reply is not JSON: {error}").into())
    }
}

fn pool(url: &Url, bundle: Option<&str>) -> Result<Arc<Pool>, String> {
    let trust = match bundle {
        Some(bundle) => Trust::bundle(bundle.as_bytes()).map_err(|e| format!("caBundle: {e}"))?,
        None => Trust::system(),
    };
    Pool::to(url, &trust).map(Arc::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allowed_url_covers_only_its_origin_and_subtree() {
        let allowed: AllowedUrl = "https://scan.example/v1/".parse().unwrap();
        for (url, covered) in [
            ("https://scan.example/v1", true),
            ("https://SCAN.example:443/v1/images?name=x", true),
            ("https://scan.example/v10", false),
            ("http://scan.example/v1", false),
            ("https://scan.example:8443/v1", false),
            ("https://scan.example.other.example/v1", false),
            ("https://scan.example@other.example/v1", false),
            ("https://scan.example/v1/../admin", false),
            ("https://scan.example/v1/..%2Fadmin", false),
        ] {
            assert_eq!(allowed.covers(&Url::parse(url).unwrap()), covered, "{url}");
        }
    }

    #[test]
    fn only_web_urls_can_be_allowed() {
        for text in [
            "scan.example",
            "scan.example:80",
            "file:///etc",
            "https://a.example/?x=1",
        ] {
            assert!(text.parse::<AllowedUrl>().is_err(), "{text}");
        }
    }
}

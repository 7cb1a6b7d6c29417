//! Learns from the server who a token's holder is, and remembers it briefly.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{impersonation, token};
use crate::admission::expiring_cache::ExpiringCache;
use crate::cluster::access::SELF_REVIEW;
use crate::cluster::api::{Api, ApiError};
use crate::k8s::attributes::{ANONYMOUS, UNAUTHENTICATED, UserInfo};
use crate::proxy::authenticate::Caller;
use crate::proxy::headers::remove_where;
use crate::proxy::refusal::Refusal;
use crate::proxy::upstream::{Reply, Upstream};

const TOKEN_REVIEW: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
/// As long as the server itself remembers a good token.
const USER_LIFETIME: Duration = Duration::from_secs(10);
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

type Identity = Result<Arc<UserInfo>, Reply>;

pub(in crate::proxy) struct UserCache {
    api: Api,
    upstream: Upstream,
    /// By a hash of the credentials, so that no token is kept.
    known: ExpiringCache<[u8; 32], Identity>,
}

impl UserCache {
    pub(in crate::proxy) fn new(api: Api, upstream: Upstream) -> Self {
        Self {
            api,
            upstream,
            known: ExpiringCache::new(4096),
        }
    }

    pub(in crate::proxy) async fn of(
        &self,
        caller: &Caller,
        headers: &HeaderMap,
    ) -> Result<Arc<UserInfo>, Refusal> {
        match caller {
            Caller::Impersonated(user) => return Ok(Arc::clone(user)),
            Caller::Background(writer) => return Ok(Arc::clone(&writer.user)),
            Caller::Forwarded | Caller::Owner(_) => {}
        }
        let credentials = super::credentials(headers);
        let is_forwarded = matches!(caller, Caller::Forwarded);
        if is_forwarded && credentials.is_empty() && token::bearer(headers).is_none() {
            return Ok(Arc::new(anonymous()));
        }
        let mut hash = Sha256::new();
        for (name, value) in &credentials {
            hash.update([name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"].concat());
        }
        let key: [u8; 32] = hash.finalize().into();
        if let Some(identity) = self.known.get(&key) {
            return Ok(identity?);
        }
        let identity = self.review(caller, headers).await?;
        let lifetime = if identity.is_ok() {
            USER_LIFETIME
        } else {
            FAILURE_LIFETIME
        };
        self.known.insert(key, identity.clone(), lifetime);
        Ok(identity?)
    }

    async fn review(&self, caller: &Caller, headers: &HeaderMap) -> Result<Identity, Refusal> {
        let reply = super::review(&self.upstream, caller, headers, SELF_REVIEW, &json!({})).await?;
        let user = match reply.code {
            StatusCode::FORBIDDEN
                if matches!(caller, Caller::Forwarded) && !super::refuses_impersonation(&reply) =>
            {
                self.without_review(headers).await?
            }
            StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => return Ok(Err(reply)),
            _ => user_at(&reply.success()?.json()?, "/status/userInfo")?,
        };
        Ok(Ok(Arc::new(user)))
    }

    /// For a caller whom the server authenticates, but does not allow a SelfSubjectReview.
    async fn without_review(&self, headers: &HeaderMap) -> Result<UserInfo, Refusal> {
        if let Some(user) = impersonation::requested(headers)? {
            return Ok(impersonation::completed(user));
        }
        let Some(token) = token::bearer(headers) else {
            return Ok(anonymous());
        };
        let review = json!({"spec": {"token": String::from_utf8_lossy(&token)}});
        let reply = self.api.post(TOKEN_REVIEW, &review).await;
        let reply = reply.map_err(Refusal::own("review the caller's token"))?;
        match reply.pointer("/status/authenticated") {
            Some(Value::Bool(true)) => user_at(&reply, "/status/user"),
            _ => Err(Refusal::Token),
        }
    }
}

/// Who is behind a request that impersonates.
pub(in crate::proxy) async fn token_holder(
    upstream: &Upstream,
    mut headers: HeaderMap,
) -> Result<UserInfo, Refusal> {
    remove_where(&mut headers, impersonation::is_header);
    let (caller, body) = (Caller::Forwarded, json!({}));
    let reply = super::review(upstream, &caller, &headers, SELF_REVIEW, &body).await?;
    user_at(&reply.success()?.json()?, "/status/userInfo")
}

fn anonymous() -> UserInfo {
    UserInfo {
        username: ANONYMOUS.to_owned(),
        groups: vec![UNAUTHENTICATED.to_owned()],
        ..UserInfo::default()
    }
}

fn user_at(review: &Value, pointer: &str) -> Result<UserInfo, Refusal> {
    let found = review.pointer(pointer).cloned().unwrap_or_default();
    serde_json::from_value(found).map_err(|error| Refusal::OwnRequest {
        task: "identify the caller",
        error: ApiError::Unreadable {
            path: pointer.to_owned(),
            cause: error.to_string(),
        },
    })
}

//! The one way to the API server, for our own requests and for callers'.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::header::{AUTHORIZATION, RETRY_AFTER, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::{Notify, watch};

use super::api;
use crate::k8s::attributes::UserInfo;
use crate::net::pool::{self, Pool, PooledBody, SendError};
use crate::net::root_cause;
use crate::net::server::{Body, full};

const MAX_RETRIES: u32 = 4;
/// No retry starts later than this. Somebody is waiting, and a webhook call has ten seconds.
const RETRY_WINDOW: Duration = Duration::from_secs(5);

/// Whose credential a request carries.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Credential {
    /// Only what is in its own headers.
    Callers,
    /// Ours, beside whatever impersonation its headers ask for.
    Lent,
    /// Ours, as whoever our kubeconfig says to impersonate. Never for a caller.
    Own,
}

/// The connections and headers for one version of our credentials.
pub(crate) struct Session {
    /// The path of the server's URL, if it has one.
    pub(crate) prefix: String,
    /// Connections with no client certificate.
    pub(crate) anonymous: Pool,
    pub(crate) authenticated: Pool,
    pub(crate) authorization: Option<HeaderValue>,
    /// Whom the kubeconfig says to impersonate, and the headers that do so.
    pub(crate) acts_as: Option<(UserInfo, HeaderMap)>,
    /// Whether a credential plugin may have a better credential after a 401.
    pub(crate) is_renewable: bool,
}

impl Session {
    fn prepare(
        &self,
        request: &mut Request<Body>,
        credential: Credential,
    ) -> Result<&Pool, SendError> {
        *request.uri_mut() = target(&self.prefix, request.uri())?;
        if credential == Credential::Callers {
            return Ok(&self.anonymous);
        }
        let headers = request.headers_mut();
        if let Some(value) = &self.authorization {
            headers.insert(AUTHORIZATION, value.clone());
        }
        if credential == Credential::Own {
            headers.insert(USER_AGENT, HeaderValue::from_static(api::USER_AGENT));
            if let Some((_, impersonation)) = &self.acts_as {
                headers.extend(impersonation.clone());
            }
        }
        Ok(&self.authenticated)
    }
}

/// The request's path under the server's prefix, without any scheme or host that the caller gave.
fn target(prefix: &str, uri: &Uri) -> Result<Uri, SendError> {
    match uri.path_and_query() {
        Some(target) if prefix.is_empty() && uri.path() != "/" => Ok(target.clone().into()),
        target => {
            let target = target.map_or_else(|| "/".to_owned(), PathAndQuery::to_string);
            Uri::try_from(format!("{prefix}{target}")).map_err(SendError::Target)
        }
    }
}

/// The session in force, which is replaced when the credentials change.
#[derive(Clone)]
pub(crate) struct Sessions(Arc<SessionState>);

struct SessionState {
    current: ArcSwap<Session>,
    /// Notified after a 401, to ask for a new credential.
    rejected: Notify,
    /// Changes whenever an attempt at renewal ends, successful or not.
    attempts: watch::Sender<()>,
}

impl Sessions {
    pub(super) fn new(first: Session) -> Self {
        Self(Arc::new(SessionState {
            current: ArcSwap::from_pointee(first),
            rejected: Notify::new(),
            attempts: watch::Sender::default(),
        }))
    }

    pub(crate) fn acts_as(&self) -> Option<UserInfo> {
        Some(self.0.current.load().acts_as.as_ref()?.0.clone())
    }

    pub(super) fn close_idle(&self) {
        let session = self.0.current.load();
        session.anonymous.close_idle();
        session.authenticated.close_idle();
    }

    pub(super) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Returns when a request waits for a new credential, because the server refused this one.
    pub(super) async fn rejection(&self) {
        // Ignores a notification that is left over from a request that no longer waits.
        while {
            self.0.rejected.notified().await;
            self.0.attempts.receiver_count() == 0
        } {}
    }

    /// Ends an attempt to load the credentials again. `None` keeps those in force.
    pub(super) fn finish_renewal(&self, renewed: Option<Session>) {
        if let Some(session) = renewed {
            self.0.current.store(Arc::new(session));
        }
        self.0.attempts.send_replace(());
    }

    /// Waits for a session to replace one that the server refused. `None` if renewal fails.
    async fn renewed(&self, refused: &Arc<Session>) -> Option<Arc<Session>> {
        let newer = || Some(self.0.current.load_full()).filter(|it| !Arc::ptr_eq(it, refused));
        let mut attempts = self.0.attempts.subscribe();
        if newer().is_none() {
            self.0.rejected.notify_one();
            attempts.changed().await.ok()?;
        }
        newer()
    }

    /// Sends a request whose body, and whose response's, may be a stream.
    pub(crate) async fn stream(
        &self,
        request: Request<Body>,
        credential: Credential,
    ) -> Result<Response<PooledBody>, SendError> {
        let body = pool::is_read(&request).then(Bytes::new);
        self.send(request, body, credential).await
    }

    /// `body` is a copy of the request's, with which it can be sent again after a 401.
    async fn send(
        &self,
        mut request: Request<Body>,
        body: Option<Bytes>,
        credential: Credential,
    ) -> Result<Response<PooledBody>, SendError> {
        let session = self.0.current.load_full();
        if session.is_renewable && credential != Credential::Callers {
            return Box::pin(self.send_renewing(session, request, body, credential)).await;
        }
        let pool = session.prepare(&mut request, credential)?;
        pool.send(request).await
    }

    async fn send_renewing(
        &self,
        session: Arc<Session>,
        mut request: Request<Body>,
        body: Option<Bytes>,
        credential: Credential,
    ) -> Result<Response<PooledBody>, SendError> {
        let spare = body.map(|body| pool::copy(&request, body));
        let pool = session.prepare(&mut request, credential)?;
        let response = pool.send(request).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        // Wait even if this request cannot be repeated, so that the caller's next one succeeds.
        let Some((session, mut spare)) = self.renewed(&session).await.zip(spare) else {
            return Ok(response);
        };
        let pool = session.prepare(&mut spare, credential)?;
        pool.send(spare).await
    }

    /// Sends a request that may store something, and reads at most `limit` bytes of reply.
    pub(crate) async fn write(
        &self,
        request: Request<Bytes>,
        credential: Credential,
        limit: usize,
    ) -> Result<Response<Bytes>, SendError> {
        let body = Some(request.body().clone());
        let response = self.send(request.map(full), body, credential).await?;
        let (head, body) = response.into_parts();
        match Limited::new(body, limit).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => Err(SendError::OverLimit(limit)),
            Err(error) => Err(SendError::BrokenOff(root_cause(&*error))),
        }
    }

    /// Like `write`, for a request that stores nothing. It is therefore sent again if the
    /// exchange breaks off, or if the server asks for it in a moment.
    pub(crate) async fn read(
        &self,
        request: Request<Bytes>,
        credential: Credential,
        limit: usize,
    ) -> Result<Response<Bytes>, SendError> {
        let started = Instant::now();
        for retry in 0..MAX_RETRIES {
            let outcome = self.write(request.clone(), credential, limit).await;
            let pause = match &outcome {
                Ok(response) => retry_after(response.status(), response.headers()),
                Err(SendError::BrokenOff(_)) if retry == 0 => Some(0),
                Err(_) => None,
            };
            match pause.map(|seconds| Duration::from_secs(seconds.into())) {
                Some(pause) if started.elapsed() + pause <= RETRY_WINDOW => {
                    tokio::time::sleep(pause).await;
                }
                _ => return outcome,
            }
        }
        self.write(request, credential, limit).await
    }
}

/// In how many seconds the server wants a request again. Like client-go, it heeds only a 429 or a
/// 5xx. A gateway's 429 may name no time.
pub(crate) fn retry_after(code: StatusCode, headers: &HeaderMap) -> Option<u32> {
    let named = || headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok();
    match code {
        StatusCode::TOO_MANY_REQUESTS => named().or(Some(1)),
        _ if code.is_server_error() => named(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_keeps_the_servers_path_and_loses_the_callers_host() {
        for (prefix, asked, expected) in [
            ("", "/api/v1/pods?limit=1", "/api/v1/pods?limit=1"),
            ("", "https://other.example/api", "/api"),
            ("", "https://other.example#top", "/"),
            ("", "https://other.example?a=1", "/?a=1"),
            ("/k8s/c-1", "/api?timeout=1s", "/k8s/c-1/api?timeout=1s"),
        ] {
            let target = target(prefix, &asked.parse().unwrap());
            assert_eq!(target.unwrap().to_string(), expected);
        }
    }
}

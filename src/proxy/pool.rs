//! Kept-alive HTTP/1.1 connections to one server.
//!
//! hyper-util's pool serves any number of hosts from any runtime, at a sixth of our cost of a read.
//! Here a connection runs on the shard that opened it, and only that shard reuses it.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{HOST, UPGRADE};
use http::{HeaderValue, Request, Response, Uri, Version};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use tower::{BoxError, ServiceExt};

use crate::server::Body;
use crate::shards::{self, MAX_SHARDS};
use crate::support::locked;

/// Shorter than the server's 90 s, so that we never reuse a connection as it is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_IDLE: usize = 64;
/// A load balancer may accept a connection and never answer the handshake.
const OPENING_TIMEOUT: Duration = Duration::from_secs(20);

/// A request may have reached the server, and so must not be sent again.
#[derive(Debug, thiserror::Error)]
#[error("the exchange broke off")]
pub(super) struct BrokenOffError(#[source] hyper::Error);

pub(super) struct Pool {
    connector: HttpsConnector<HttpConnector>,
    server: Uri,
    host: HeaderValue,
    opening_timeout: Duration,
    by_shard: [Arc<Idle>; MAX_SHARDS],
    outside_shards: Arc<Idle>,
}

impl Pool {
    pub(super) fn new(
        connector: HttpsConnector<HttpConnector>,
        server: Uri,
    ) -> Result<Self, http::Error> {
        Ok(Self {
            connector,
            host: host(&server).try_into()?,
            server,
            opening_timeout: OPENING_TIMEOUT,
            by_shard: Default::default(),
            outside_shards: Arc::default(),
        })
    }

    /// Opens another connection rather than wait. The request's URI is a path and query.
    pub(super) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Lent>, BoxError> {
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(HOST, self.host.clone());
        let own = shards::current().and_then(|index| self.by_shard.get(index));
        // The server hijacks a connection even to refuse an upgrade, so it must not be reused.
        let idle = Some(own.unwrap_or(&self.outside_shards))
            .filter(|_| !request.headers().contains_key(UPGRADE));
        loop {
            let (mut connection, is_reused) = match idle.and_then(|idle| idle.take(Instant::now()))
            {
                Some(connection) => (connection, true),
                None => (Box::pin(self.connect()).await?, false),
            };
            let mut failure = match connection.try_send_request(request).await {
                Ok(response) => {
                    let owed = idle.map(|idle| (Arc::downgrade(idle), connection));
                    return Ok(response.map(|body| Lent { body, owed }));
                }
                Err(failure) => failure,
            };
            // hyper hands a request back only if none of it was written.
            request = match failure.take_message() {
                Some(unsent) if is_reused => unsent,
                Some(_) => return Err(failure.into_error().into()),
                None => return Err(BrokenOffError(failure.into_error()).into()),
            };
        }
    }

    async fn connect(&self) -> Result<SendRequest<Body>, BoxError> {
        let opening = self.connector.clone().oneshot(self.server.clone());
        let opened = tokio::time::timeout(self.opening_timeout, opening).await;
        let stream =
            opened.map_err(|_| format!("no connection within {:?}", self.opening_timeout))??;
        let (connection, driver) = http1::handshake(stream).await?;
        // Its failure also reaches the request or the body that it was serving.
        tokio::spawn(driver.with_upgrades());
        Ok(connection)
    }
}

/// The `Host` header, which leaves out a scheme's usual port.
fn host(server: &Uri) -> String {
    let name = server.host().unwrap_or_default();
    match (server.scheme_str(), server.port_u16()) {
        (_, None) | (Some("https"), Some(443)) | (Some("http"), Some(80)) => name.to_owned(),
        (_, Some(port)) => format!("{name}:{port}"),
    }
}

/// Connections in the order in which they fell idle. While nobody asks, the server closes them.
#[derive(Default)]
struct Idle(Mutex<VecDeque<(Instant, SendRequest<Body>)>>);

impl Idle {
    /// The newest, so that a surplus grows old and is closed.
    fn take(&self, now: Instant) -> Option<SendRequest<Body>> {
        let mut idle = locked(&self.0);
        while idle
            .front()
            .is_some_and(|(since, _)| now - *since >= IDLE_TIMEOUT)
        {
            idle.pop_front();
        }
        std::iter::from_fn(|| idle.pop_back())
            .map(|(_, connection)| connection)
            .find(SendRequest::is_ready)
    }

    fn put(&self, connection: SendRequest<Body>) {
        let mut idle = locked(&self.0);
        if idle.len() >= MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back((Instant::now(), connection));
    }
}

/// A response's body. Once it has been read to its end, dropping it frees the connection.
pub(super) struct Lent {
    body: Incoming,
    owed: Option<(Weak<Idle>, SendRequest<Body>)>,
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some((idle, connection)) = self.owed.take()
            && (connection.is_ready() || http_body::Body::is_end_stream(&self.body))
            && let Some(idle) = idle.upgrade()
        {
            idle.put(connection);
        }
    }
}

impl http_body::Body for Lent {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.body)
            .poll_frame(context)
            .map_err(BoxError::from)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests;

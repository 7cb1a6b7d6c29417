//! Kept-alive HTTP/1.1 connections to one server.
//!
//! hyper-util's pool serves any host from any runtime, which made up a sixth of the cost of a read.
//! Here a connection runs on the shard that opened it, and only that shard reuses it.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::UPGRADE;
use http::{Method, Request, Response, Version};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use tower::BoxError;
use url::Url;

use super::connector::{ClientTls, Connector};
use super::proxy_url::ProxyUrl;
use super::{root_cause, shards};
use crate::k8s::support::locked;
use crate::net::server::{Body, MAX_HEADER_BYTES, full};
use crate::net::shards::MAX_SHARDS;
use crate::net::tls::outbound::Trust;

/// Shorter than the server's 90 s, so that we never reuse a connection as it is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_IDLE: usize = 64;
/// A load balancer may accept a connection and never answer the handshake.
const OPENING_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    #[error("the path cannot be sent: {0}")]
    Target(http::uri::InvalidUri),
    /// The server has heard nothing of the request.
    #[error("{0}")]
    Unsent(String),
    /// The server may have acted on the request.
    #[error("{0}")]
    BrokenOff(String),
    #[error("the reply is over {} MiB", .0 >> 20)]
    OverLimit(usize),
}

pub(crate) struct Pool {
    connector: Connector,
    opening_timeout: Duration,
    by_shard: [Arc<IdleConnections>; MAX_SHARDS],
    outside_shards: Arc<IdleConnections>,
}

impl Pool {
    pub(crate) fn new(connector: Connector) -> Self {
        Self {
            connector,
            opening_timeout: OPENING_TIMEOUT,
            by_shard: Default::default(),
            outside_shards: Arc::default(),
        }
    }

    /// For a server that needs no client certificate, through the environment's proxy.
    pub(crate) fn to(server: &Url, trust: &Arc<Trust>) -> Result<Self, String> {
        let tls = ClientTls {
            config: trust.config(None)?,
            server_name: None,
        };
        let proxy = ProxyUrl::from_environment(server)?;
        Connector::new(server, tls, proxy).map(Self::new)
    }

    /// Opens another connection rather than wait. The request's URI is a path and query.
    ///
    /// A load balancer may have forgotten an idle connection, and resets it only once it is used.
    /// A read then goes again on a new one. Nothing else is ever sent twice.
    pub(crate) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<PooledBody>, SendError> {
        *request.version_mut() = Version::HTTP_11;
        self.connector.address(&mut request);
        let own = shards::current().and_then(|index| self.by_shard.get(index));
        // The server hijacks a connection even to refuse an upgrade, so it must not be reused.
        let idle = Some(own.unwrap_or(&self.outside_shards))
            .filter(|_| !request.headers().contains_key(UPGRADE));
        let mut reusable = idle;
        loop {
            let (mut connection, is_reused) =
                match reusable.and_then(|idle| idle.take(Instant::now())) {
                    Some(connection) => (connection, true),
                    None => (Box::pin(self.connect()).await?, false),
                };
            let spare = (is_reused && is_read(&request)).then(|| copy(&request, Bytes::new()));
            let mut failure = match connection.try_send_request(request).await {
                Ok(response) => {
                    let borrowed = idle.map(|idle| (Arc::downgrade(idle), connection));
                    return Ok(response.map(|body| PooledBody { body, borrowed }));
                }
                Err(failure) => failure,
            };
            // hyper hands a request back only if none of it was written.
            request = match (failure.take_message(), failure.into_error()) {
                (Some(unsent), _) if is_reused => unsent,
                (Some(_), error) => return Err(SendError::Unsent(root_cause(&error))),
                (None, error) => {
                    // An error in the caller's request body says nothing about the other connections.
                    if is_reused && !error.is_user() {
                        self.close_idle();
                    }
                    reusable = None;
                    spare.ok_or_else(|| SendError::BrokenOff(root_cause(&error)))?
                }
            };
        }
    }

    /// Called when one connection is found dead. The others likely are too, and a write that failed
    /// on one could not be retried.
    pub(crate) fn close_idle(&self) {
        for idle in self.by_shard.iter().chain([&self.outside_shards]) {
            locked(&idle.0).clear();
        }
    }

    async fn connect(&self) -> Result<SendRequest<Body>, SendError> {
        let opening = async {
            let stream = self.connector.connect().await?;
            // A connection keeps the buffer that its largest reply needed.
            let opened =
                (http1::Builder::new().max_buf_size(MAX_HEADER_BYTES as usize)).handshake(stream);
            let (connection, driver) = opened.await?;
            // The error can be dropped here: the request or body being served gets it too.
            tokio::spawn(driver.with_upgrades());
            Ok::<_, BoxError>(connection)
        };
        let opened = match tokio::time::timeout(self.opening_timeout, opening).await {
            Ok(opened) => opened.map_err(|error| root_cause(&*error)),
            Err(_) => Err(format!("no connection within {:?}", self.opening_timeout)),
        };
        opened.map_err(SendError::Unsent)
    }
}

/// Whether it does no harm to send `request` twice. An upgrade may start a command.
pub(crate) fn is_read(request: &Request<Body>) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
        && http_body::Body::is_end_stream(request.body())
        && !request.headers().contains_key(UPGRADE)
}

/// The head of `request`, with `body`.
pub(crate) fn copy(request: &Request<Body>, body: Bytes) -> Request<Body> {
    let mut copy = Request::new(full(body));
    copy.method_mut().clone_from(request.method());
    copy.uri_mut().clone_from(request.uri());
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// Oldest first. There is no timer: the server closes those that are never taken.
#[derive(Default)]
struct IdleConnections(Mutex<VecDeque<(Instant, SendRequest<Body>)>>);

impl IdleConnections {
    /// Takes the newest, so that surplus connections age and are closed.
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

/// A response body. Dropped after its end, it returns its connection to the pool.
pub(crate) struct PooledBody {
    body: Incoming,
    borrowed: Option<(Weak<IdleConnections>, SendRequest<Body>)>,
}

impl Drop for PooledBody {
    fn drop(&mut self) {
        if let Some((idle, connection)) = self.borrowed.take()
            && (connection.is_ready() || http_body::Body::is_end_stream(&self.body))
            && let Some(idle) = idle.upgrade()
        {
            idle.put(connection);
        }
    }
}

impl http_body::Body for PooledBody {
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

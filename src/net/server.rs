//! Accepts connections and drains them: shared by the proxy, the webhook and the admin port.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::TryFutureExt;
use futures::future::BoxFuture;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::{BoxError, Service, ServiceExt};
use tracing::{debug, warn};

use crate::net::limits::connections::{ActiveRequest, Connection, Connections};
use crate::net::tls::clients::{Authority, ClientCertificate};

/// For the handshake, and again for the first request.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also ends idle HTTP/1.1 connections, so it outlasts the 90 s that Go clients keep them.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const PING_INTERVAL: Duration = Duration::from_secs(30);
const MAX_STREAMS: u32 = 1000;
pub(super) const MAX_HEADER_BYTES: u32 = 128 << 10;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(BoxError::from)
        .boxed_unsync()
}

pub(crate) fn respond(
    code: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response<Body> {
    let mut response = Response::new(full(body));
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A failure in the form that Kubernetes clients read.
pub(crate) fn status(code: StatusCode, reason: &str, message: &str) -> Response<Body> {
    let retry_after = (code == StatusCode::TOO_MANY_REQUESTS).then_some(1);
    status_with_retry(code, reason, message, retry_after)
}

/// Like `status`. `retry_after` asks for the request again in so many seconds.
pub(crate) fn status_with_retry(
    code: StatusCode,
    reason: &str,
    message: &str,
    retry_after: Option<u32>,
) -> Response<Body> {
    let mut status = serde_json::json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": reason.replace(' ', ""),
        "code": code.as_u16(),
    });
    let details = retry_after.map(|seconds| serde_json::json!({"retryAfterSeconds": seconds}));
    json_patch::merge(&mut status, &serde_json::json!({"details": details}));
    let mut response = respond(code, "application/json", status.to_string());
    let header = retry_after.map(|seconds| (header::RETRY_AFTER, HeaderValue::from(seconds)));
    response.headers_mut().extend(header);
    response
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error("Request entity too large: limit is {0}")]
    OverLimit(usize),
    #[error("the request body did not arrive within {BODY_TIMEOUT:?}")]
    TooSlow,
    #[error("the request body broke off: {0}")]
    Broken(BoxError),
}

pub(crate) async fn read_body(mut body: Body, limit: usize) -> Result<Bytes, BodyError> {
    let collect = async {
        let (mut bytes, mut received) = (BytesMut::new(), 0);
        // Reads on for a while past the limit: a client that is cut off mid-send misses our 413.
        while received < 4 * limit
            && let Some(frame) = body.frame().await
        {
            let frame = frame.map_err(BodyError::Broken)?;
            let data = frame.into_data().unwrap_or_default();
            received += data.len();
            if received <= limit {
                bytes.extend_from_slice(&data);
            }
        }
        if received > limit {
            Err(BodyError::OverLimit(limit))
        } else {
            Ok(bytes.freeze())
        }
    };
    tokio::time::timeout(BODY_TIMEOUT, collect)
        .await
        .map_err(|_| BodyError::TooSlow)?
}

/// The other end of a connection.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) certificate: ClientCertificate,
}

pub(crate) struct Received {
    pub(crate) request: Request<Incoming>,
    pub(crate) peer: Peer,
}

/// Tracks the tasks in flight, and signals them to finish at shutdown.
#[derive(Clone, Default)]
pub(crate) struct Drain {
    pub(crate) signal: CancellationToken,
    pub(crate) tasks: TaskTracker,
}

impl Drain {
    /// Whether everything ended within `grace`.
    pub(crate) async fn finish(&self, grace: Duration) -> bool {
        self.signal.cancel();
        self.tasks.close();
        tokio::time::timeout(grace, self.tasks.wait()).await.is_ok()
    }
}

#[derive(Clone)]
pub(crate) struct Tls {
    pub(crate) config: Arc<ServerConfig>,
    pub(crate) clients: Arc<Authority>,
}

pub(crate) trait Handler:
    Service<Received, Response = Response<Body>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> Handler for S where
    S: Service<Received, Response = Response<Body>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

/// Serves until the drain begins.
pub(crate) async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    handler: impl Handler,
    drain: Drain,
) {
    serve_on(vec![Handle::current()], listener, tls, handler, drain).await;
}

/// Like `serve`, with the connections spread over `runtimes` in turn.
pub(crate) async fn serve_on(
    runtimes: Vec<Handle>,
    listener: TcpListener,
    tls: Option<Tls>,
    handler: impl Handler,
    drain: Drain,
) {
    let connections = Connections::new();
    let mut turns = runtimes.iter().cycle();
    while let Some(accepted) = drain.signal.run_until_cancelled(listener.accept()).await
        && let Some(runtime) = turns.next()
    {
        match accepted.and_then(|(stream, address)| Ok((stream.into_std()?, address))) {
            Ok((stream, address)) => {
                let Some(slot) = connections.admit() else {
                    debug!(%address, "closed a connection: all that are allowed are busy");
                    continue;
                };
                let evicted = slot.evicted.clone();
                let accepted = Accepted {
                    address,
                    slot,
                    closing: drain.signal.clone(),
                };
                // Boxed, or the task would hold two copies of it for as long as a watch lasts.
                let connection =
                    Box::pin(connection(stream, accepted, tls.clone(), handler.clone()));
                runtime.spawn(drain.tasks.track_future(async move {
                    if let Some(Err(error)) = evicted.run_until_cancelled(connection).await {
                        debug!(%address, %error, "connection ended");
                    }
                }));
            }
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

struct Accepted {
    address: SocketAddr,
    slot: Arc<Connection>,
    closing: CancellationToken,
}

async fn connection(
    stream: std::net::TcpStream,
    accepted: Accepted,
    tls: Option<Tls>,
    handler: impl Handler,
) -> Result<(), BoxError> {
    let stream = TcpStream::from_std(stream)?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else {
        return serve_http(stream, ClientCertificate::default(), accepted, handler).await;
    };
    // Both are boxed, or each future that they pass through would keep room for them.
    let accept = TlsAcceptor::from(tls.config).accept(stream);
    let handshake = Box::pin(accept.map_ok(Box::new));
    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake);
    let Some(stream) = accepted.closing.run_until_cancelled(handshake).await else {
        return Ok(());
    };
    let stream = stream??;
    let certificate = tls
        .clients
        .presented(stream.get_ref().1.peer_certificates());
    serve_http(stream, certificate, accepted, handler).await
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    certificate: ClientCertificate,
    accepted: Accepted,
    handler: impl Handler,
) -> Result<(), BoxError> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEADER_BYTES);
    let first_request = CancellationToken::new();
    let service = hyper::service::service_fn(|request| {
        first_request.cancel();
        let busy = accepted.slot.begin_request();
        let peer = Peer {
            address: accepted.address,
            certificate: certificate.clone(),
        };
        let answer = handler.clone().oneshot(Received { request, peer });
        let held: BoxFuture<'static, Result<_, Infallible>> =
            Box::pin(async move { Ok(answer.await?.map(|body| keep_active(body, busy))) });
        held
    });
    let mut connection =
        std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        outcome = connection.as_mut() => return outcome,
        Err(_) = tokio::time::timeout(HANDSHAKE_TIMEOUT, first_request.cancelled()) => return Err("no request came".into()),
        () = accepted.closing.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    connection.await
}

/// Keeps `busy` alive until the body is dropped. `map_err` is the adapter that keeps its length.
fn keep_active(body: Body, busy: ActiveRequest) -> Body {
    body.map_err(move |error| {
        let _held = &busy;
        error
    })
    .boxed_unsync()
}

//! Sends callers' requests to the API server, once each and never with rights that are not theirs.
//!
//! It speaks pooled HTTP/1.1: a watch then holds a connection of its own, and no stream limit
//! can queue a write behind it.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, TryFutureExt};
use http::header::{ACCEPT, ACCEPT_ENCODING, UPGRADE, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::Config;
use kube::client::ConfigExt;
use serde_json::Value;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};
use tracing::warn;

use super::admit::Admitted;
use super::authenticate::Caller;
use super::identity::impersonation;
use super::pool::{BrokenOffError, Lent, Pool};
use super::query::Query;
use super::refusal::Refusal;
use super::{Answer, headers, tunnel};
use crate::cluster::api::{self, root_cause};
use crate::cluster::connection::{CONNECT_TIMEOUT, Sessions};
use crate::server::{Body, Drain, full};

const KEEPALIVE: Duration = Duration::from_secs(30);
/// Longer than the server's own 60 s, so that its timeout is the one that callers see.
const REPLY_TIMEOUT: Duration = Duration::from_secs(70);
const MAX_REPLY: usize = 128 << 20;

type Credentialed = BoxCloneSyncService<Request<Body>, Response<Lent>, BoxError>;

/// A whole response.
#[derive(Clone, Debug)]
pub(crate) struct Reply {
    pub(super) code: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

impl Reply {
    async fn gather(
        response: impl Future<Output = Result<Response<Lent>, Refusal>>,
        patience: Duration,
    ) -> Result<Self, Refusal> {
        let whole = async {
            let (head, body) = response.await?.into_parts();
            let body = Limited::new(body, MAX_REPLY).collect().await;
            let body = body.map_err(|error| Refusal::Interrupted(root_cause(&*error)))?;
            Ok(Self {
                code: head.status,
                headers: head.headers,
                body: body.to_bytes(),
            })
        };
        let late = |_| Refusal::Interrupted(format!("no answer within {patience:?}"));
        tokio::time::timeout(patience, whole).await.map_err(late)?
    }

    pub(super) fn success(self) -> Result<Self, Refusal> {
        if self.code.is_success() {
            Ok(self)
        } else {
            Err(self.into())
        }
    }

    pub(super) fn json(&self) -> Result<Value, Refusal> {
        serde_json::from_slice(&self.body).map_err(|error| {
            Refusal::Malformed(format!(
                "kubegate cannot read the object to judge it: {error}"
            ))
        })
    }

    pub(super) fn into_response(self) -> Response<Body> {
        let mut response = Response::new(full(self.body));
        *response.status_mut() = self.code;
        *response.headers_mut() = self.headers;
        response.headers_mut().remove(http::header::CONTENT_LENGTH);
        response
    }
}

/// Connections with our credential, and with none.
struct Pools {
    /// The path of the server's URL, if it has one.
    prefix: String,
    bare: Pool,
    ours: Credentialed,
    /// The same connections, as whoever our kubeconfig says to impersonate. Never for a caller.
    as_ourselves: Credentialed,
}

impl Pools {
    fn new(config: &Config) -> Result<Self, kube::Error> {
        let mut bare = config.clone();
        bare.auth_info = kube::config::AuthInfo::default();
        let ours = Arc::new(pool(config)?);
        let ours = ServiceBuilder::new()
            .option_layer(config.auth_layer()?)
            .service_fn(move |request| {
                let pool = Arc::clone(&ours);
                async move { pool.send(request).await }
            });
        Ok(Self {
            prefix: config.cluster_url.path().trim_end_matches('/').to_owned(),
            bare: pool(&bare)?,
            as_ourselves: Credentialed::new(config.extra_headers_layer()?.layer(ours.clone())),
            ours: Credentialed::new(ours),
        })
    }

    /// Leaves out the scheme and host that a caller may have named.
    fn target(&self, uri: &Uri) -> Result<Uri, Refusal> {
        match uri.path_and_query() {
            Some(target) if self.prefix.is_empty() && uri.path() != "/" => {
                Ok(target.clone().into())
            }
            target => {
                let target = target.map_or_else(|| "/".to_owned(), PathAndQuery::to_string);
                Uri::try_from(format!("{}{target}", self.prefix)).map_err(unforwardable)
            }
        }
    }
}

fn pool(config: &Config) -> Result<Pool, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector = config.rustls_https_connector_with_connector(tcp)?;
    Pool::new(connector, config.cluster_url.clone()).map_err(kube::Error::HttpError)
}

#[derive(Clone)]
pub(crate) struct Upstream {
    pools: Arc<ArcSwap<Pools>>,
    pub(super) drain: Drain,
}

impl Upstream {
    pub(crate) fn new(mut sessions: Sessions, drain: Drain) -> Result<Self, kube::Error> {
        let pools = Arc::new(ArcSwap::from_pointee(Pools::new(
            &sessions.borrow_and_update().config,
        )?));
        let current = Arc::clone(&pools);
        tokio::spawn(async move {
            while sessions.changed().await.is_ok() {
                match Pools::new(&sessions.borrow_and_update().config) {
                    Ok(rotated) => current.store(Arc::new(rotated)),
                    Err(error) => {
                        warn!(%error, "keeping our previous credentials for callers' requests")
                    }
                }
            }
        });
        Ok(Self { pools, drain })
    }

    /// For a request that stores nothing.
    pub(super) async fn ask(
        &self,
        request: Request<Body>,
        caller: &Caller,
    ) -> Result<Reply, Refusal> {
        self.exchange(request, caller)
            .await
            .map_err(|refusal| match refusal {
                Refusal::Interrupted(cause) => Refusal::Unreachable(cause),
                other => other,
            })
    }

    pub(super) async fn commit(&self, admitted: Admitted) -> Result<Reply, Refusal> {
        let (request, caller) = admitted.into_parts();
        self.exchange(request, &caller).await
    }

    async fn exchange(
        &self,
        mut request: Request<Body>,
        caller: &Caller,
    ) -> Result<Reply, Refusal> {
        request.headers_mut().remove(ACCEPT_ENCODING);
        Reply::gather(self.send(request, caller), REPLY_TIMEOUT).await
    }

    /// Reads JSON under our own identity. `Api` would hand the request to another thread and back.
    pub(super) async fn read_as_ourselves(&self, path: &str) -> Result<Reply, Refusal> {
        let pools = self.pools.load_full();
        let mut request = Request::get(path)
            .header(ACCEPT, "application/json")
            .header(USER_AGENT, api::USER_AGENT)
            .body(full(""))
            .map_err(unforwardable)?;
        *request.uri_mut() = pools.target(request.uri())?;
        let sent: BoxFuture<_> = Box::pin(pools.as_ourselves.clone().oneshot(request));
        Reply::gather(sent.map_err(failure), api::DEADLINE).await
    }

    async fn send(
        &self,
        mut request: Request<Body>,
        caller: &Caller,
    ) -> Result<Response<Lent>, Refusal> {
        let pools = self.pools.load_full();
        *request.uri_mut() = pools.target(request.uri())?;
        let sent = match caller {
            Caller::Forwarded => pools.bare.send(request).await,
            Caller::Impersonated(_) if !impersonates(request.headers()) => {
                return Err(Refusal::Token);
            }
            Caller::Impersonated(_) | Caller::Owner(_) => {
                let sent: BoxFuture<_> = Box::pin(pools.ours.clone().oneshot(request));
                sent.await
            }
        };
        let mut response = sent.map_err(failure)?;
        headers::drop_hop_by_hop(response.headers_mut());
        Ok(response)
    }

    /// No deadline applies: the response may be a watch, a log or a tunnel.
    async fn stream(self, admitted: Admitted) -> Result<Response<Body>, Refusal> {
        let (mut request, caller) = admitted.into_parts();
        let client = request
            .headers()
            .contains_key(UPGRADE)
            .then(|| hyper::upgrade::on(&mut request));
        let watches = is_watch(&request);
        let mut response = self.send(request, &caller).await?;
        if let Some(client) =
            client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            self.drain
                .tasks
                .spawn(tunnel::join(client, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(|body| {
            if !watches {
                return body.boxed_unsync();
            }
            // A watch would outlast any grace period, and its client resumes it elsewhere.
            let frames = BodyStream::new(body).take_until(self.drain.signal.cancelled_owned());
            StreamBody::new(frames).boxed_unsync()
        }))
    }
}

fn unforwardable(error: impl std::fmt::Display) -> Refusal {
    Refusal::Malformed(format!("the request path cannot be forwarded: {error}"))
}

fn failure(error: BoxError) -> Refusal {
    match error.is::<BrokenOffError>() {
        true => Refusal::Interrupted(root_cause(&*error)),
        false => Refusal::Unreachable(root_cause(&*error)),
    }
}

fn impersonates(headers: &HeaderMap) -> bool {
    headers
        .get(impersonation::USER)
        .is_some_and(|user| !user.is_empty())
}

fn is_watch(request: &Request<Body>) -> bool {
    let query = request
        .uri()
        .query()
        .filter(|raw| request.method() == Method::GET && raw.contains("watch"));
    query.and_then(|raw| Query::parse(raw).ok()?.flag("watch")) == Some(true)
}

impl Service<Admitted> for Upstream {
    type Response = Response<Body>;
    type Error = Refusal;
    type Future = Answer;

    /// The pool opens another connection rather than make a request wait.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, admitted: Admitted) -> Answer {
        Box::pin(self.clone().stream(admitted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_keeps_the_servers_path_and_loses_the_callers_host() {
        for (server, asked, expected) in [
            ("", "/api/v1/pods?limit=1", "/api/v1/pods?limit=1"),
            ("/", "https://other.example/api", "/api"),
            ("", "https://other.example#top", "/"),
            ("", "https://other.example?a=1", "/?a=1"),
            ("/k8s/c-1/", "/api?timeout=1s", "/k8s/c-1/api?timeout=1s"),
        ] {
            let mut config = Config::new(format!("https://api.example{server}").parse().unwrap());
            config.root_cert = Some(Vec::new());
            let target = Pools::new(&config).unwrap().target(&asked.parse().unwrap());
            assert_eq!(target.unwrap().to_string(), expected);
        }
    }
}

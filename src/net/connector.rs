//! Opens connections to one server: TCP, then a forward proxy if there is one, then TLS.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::BoxFuture;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderMap, HeaderValue, Request, Uri};
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream,
    ResolveServerName,
};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};
use url::{Position, Url};

use super::proxy_url::ProxyUrl;
use super::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps a load balancer from forgetting an idle connection, and shows when it has.
const KEEPALIVE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEPALIVE_RETRIES: u32 = 4;

/// The stream under the server's TLS. It has TLS of its own if the forward proxy is `https`.
type Transport = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Judges each address that the server's name resolves to. It sees neither a host that is written
/// as an address, nor a name that a forward proxy resolves.
pub(crate) type Guard = Arc<dyn Fn(IpAddr) -> Result<(), String> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct ClientTls {
    pub(crate) config: Arc<ClientConfig>,
    /// The name to expect in the certificate, if it is not the URL's.
    pub(crate) server_name: Option<ServerName<'static>>,
}

impl ClientTls {
    fn over<T>(&self, inner: T) -> HttpsConnector<T> {
        let names: Arc<dyn ResolveServerName + Send + Sync> = match &self.server_name {
            Some(name) => Arc::new(FixedServerNameResolver::new(name.clone())),
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        HttpsConnector::new(inner, Arc::clone(&self.config), false, names)
    }
}

#[derive(Clone)]
pub(crate) struct Connector {
    server: Uri,
    /// The `Host` header, without the scheme's default port.
    host: HeaderValue,
    tls: ClientTls,
    proxy: Option<Arc<ForwardProxy>>,
    guard: Option<Guard>,
}

impl Connector {
    /// Only the scheme, host and port of `server` count. As in Go, `tls` serves for the proxy too.
    pub(crate) fn new(
        server: &Url,
        tls: ClientTls,
        proxy: Option<ProxyUrl>,
    ) -> Result<Self, String> {
        let invalid = |error: &dyn std::error::Error| format!("the host is invalid: {error}");
        let origin = Uri::try_from(server.origin().ascii_serialization());
        let host = HeaderValue::from_str(&server[Position::BeforeHost..Position::AfterPort]);
        let proxy = proxy.map(|url| ForwardProxy {
            headers: authorization(&url),
            takes_requests: server.scheme() == "http" && !url.is_socks(),
            connector: tls.over(tcp()),
            url,
        });
        Ok(Self {
            server: origin.map_err(|error| invalid(&error))?,
            host: host.map_err(|error| invalid(&error))?,
            tls,
            proxy: proxy.map(Arc::new),
            guard: None,
        })
    }

    pub(crate) fn guarded(mut self, guard: Guard) -> Self {
        self.guard = Some(guard);
        self
    }

    /// A copy that uses `config` for the server. The TLS settings for the forward proxy stay.
    pub(crate) fn with_config(&self, config: Arc<ClientConfig>) -> Self {
        let mut other = self.clone();
        other.tls.config = config;
        other
    }

    pub(super) fn connect(
        &self,
    ) -> BoxFuture<'static, Result<MaybeHttpsStream<Transport>, BoxError>> {
        let (proxy, guard) = (self.proxy.clone(), self.guard.clone());
        let transport = BoxCloneSyncService::new(service_fn(move |server: Uri| {
            let (proxy, guard) = (proxy.clone(), guard.clone());
            async move {
                match proxy {
                    Some(proxy) => proxy.reach(server).await,
                    None => Ok(Transport::Http(direct(server, guard).await?)),
                }
            }
        }));
        Box::pin(self.tls.over(transport).oneshot(self.server.clone()))
    }

    /// Sets `Host`. A forward proxy that takes plain HTTP also needs an absolute URI, and its login.
    pub(super) fn address<B>(&self, request: &mut Request<B>) {
        request.headers_mut().insert(HOST, self.host.clone());
        let Some(proxy) = self.proxy.as_ref().filter(|proxy| proxy.takes_requests) else {
            return;
        };
        let mut parts = self.server.clone().into_parts();
        parts.path_and_query = request.uri().path_and_query().cloned();
        if let Ok(absolute) = Uri::from_parts(parts) {
            *request.uri_mut() = absolute;
        }
        request.headers_mut().extend(proxy.headers.clone());
    }
}

/// The addresses that are judged are the ones connected to, so a name cannot change in between.
fn direct(
    server: Uri,
    guard: Option<Guard>,
) -> BoxFuture<'static, Result<TokioIo<TcpStream>, BoxError>> {
    let resolver = GaiResolver::new().map_result(move |found| {
        let addresses = Vec::from_iter(found?);
        if let Some(guard) = &guard {
            addresses.iter().try_for_each(|found| guard(found.ip()))?;
        }
        Ok::<_, BoxError>(addresses.into_iter())
    });
    Box::pin(tcp_with(resolver).map_err(BoxError::from).oneshot(server))
}

fn tcp() -> HttpConnector {
    tcp_with(GaiResolver::new())
}

fn tcp_with<R>(resolver: R) -> HttpConnector<R> {
    let mut tcp = HttpConnector::new_with_resolver(resolver);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_RETRIES));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp
}

struct ForwardProxy {
    url: ProxyUrl,
    connector: HttpsConnector<HttpConnector>,
    headers: HeaderMap,
    /// Plain HTTP is sent to an HTTP proxy as it is, since most allow a tunnel only for TLS.
    takes_requests: bool,
}

impl ForwardProxy {
    async fn reach(&self, server: Uri) -> Result<Transport, BoxError> {
        let (connector, address) = (self.connector.clone(), self.url.address.clone());
        let opened = if self.url.is_socks() {
            self.socks(server).await.map(Transport::Http)
        } else if self.takes_requests {
            connector.oneshot(address).await
        } else {
            let tunnel = Tunnel::new(address, connector).with_headers(self.headers.clone());
            tunnel.oneshot(server).await.map_err(BoxError::from)
        };
        opened.map_err(|error| format!("the proxy {}: {}", self.url, root_cause(&*error)).into())
    }

    async fn socks(&self, server: Uri) -> Result<TokioIo<TcpStream>, BoxError> {
        let anonymous = SocksV5::new(self.url.address.clone(), tcp());
        let Some((user, password)) = self.url.credentials.clone() else {
            return Ok(anonymous.oneshot(server).await?);
        };
        let named = anonymous.clone().with_auth(user, password);
        match named.oneshot(server.clone()).await {
            Ok(stream) => Ok(stream),
            // Go offers both methods at once, so it gets through a proxy that wants no password.
            Err(error) => anonymous.oneshot(server).await.map_err(|_| error.into()),
        }
    }
}

fn authorization(url: &ProxyUrl) -> HeaderMap {
    let value = url.credentials.as_ref();
    let value = value.and_then(|(user, password)| basic_authorization(user, password));
    HeaderMap::from_iter(value.map(|value| (PROXY_AUTHORIZATION, value)))
}

/// The value of an `Authorization` header for a user name and password.
pub(crate) fn basic_authorization(user: &str, password: &str) -> Option<HeaderValue> {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

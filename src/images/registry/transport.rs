//! One exchange with a host that may be hostile: where it may lead, and how much it may send.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use quick_cache::sync::Cache;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;
use url::{Origin, Position, Url};

use super::addresses::{InsecureRegistry, REFUSED, Scope, host_and_port};
use super::budget::{Budget, SMALL_REPLY};
use crate::k8s::image::registries::RegistryError::{self, Failed, Unavailable};
use crate::k8s::support::{clipped, locked};
use crate::net::connector::{ClientTls, Connector};
use crate::net::pool::{Pool, PooledBody, SendError};
use crate::net::proxy_url::ProxyUrl;
use crate::net::server::full;
use crate::net::tls::outbound::Trust;
use crate::net::{self, root_cause};

const MAX_HOSTS: usize = 256;
const CONNECTIONS_TO_A_HOST: usize = 16;
/// For requests that have waited too long, so that a stuck repository does not block its host.
const SPARE_CONNECTIONS: usize = 128;
const WAIT_FOR_A_CONNECTION: Duration = Duration::from_millis(500);
const MAX_REDIRECTS: usize = 5;
/// The body of a refusal is read only to keep the connection.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Transport {
    insecure: Vec<InsecureRegistry>,
    authorities: Vec<CertificateDer<'static>>,
    tls: OnceLock<Result<Arc<ClientConfig>, String>>,
    hosts: Cache<(Origin, Scope), Arc<Host>>,
    bytes_held: Arc<AtomicUsize>,
}

struct Host {
    pool: Pool,
    turns: Semaphore,
    spare_turns: Semaphore,
    /// The outermost scope that its name has resolved to.
    scope: Arc<Mutex<Option<Scope>>>,
}

#[derive(Clone)]
pub(super) struct Call {
    pub(super) url: Url,
    pub(super) accept: &'static str,
    pub(super) authorization: Option<HeaderValue>,
    /// Makes it a POST, which follows no redirect.
    pub(super) form: Option<String>,
    pub(super) limit: usize,
    /// What `url` may resolve to, and what a redirect to another host may.
    pub(super) scope: Scope,
    pub(super) redirect_scope: Option<Scope>,
    /// For what is signed, and needs no login.
    pub(super) may_be_plain: bool,
}

impl Call {
    /// To a registry, whose redirects may lead as far inside as it is itself.
    pub(super) fn new(url: Url, accept: &'static str, limit: usize) -> Self {
        Self {
            url,
            accept,
            authorization: None,
            form: None,
            limit,
            scope: Scope::Loopback,
            redirect_scope: None,
            may_be_plain: false,
        }
    }
}

pub(super) struct Reply {
    /// Who answered, after redirects.
    pub(super) url: Url,
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    /// Empty unless the status is 200.
    pub(super) body: Bytes,
}

impl Reply {
    /// The error for a status that the caller has no use for.
    pub(super) fn unexpected(&self) -> RegistryError {
        let mut text = format!("{} answered HTTP {}", shown(&self.url), self.status);
        match self.status.as_u16() {
            408 | 429 | 500.. => return Unavailable(text),
            400 => text.push_str(tls_hint(&self.url)),
            _ => {}
        }
        Failed(text)
    }
}

/// The path and query may hold a signed URL's secret.
pub(super) fn shown(url: &Url) -> String {
    clipped(&url[Position::BeforeHost..Position::AfterPort], 100)
}

fn tls_hint(url: &Url) -> &'static str {
    match url.scheme() {
        "http" => {
            " (it was asked in plain HTTP: if it speaks only TLS, take it out of --insecure-registry)"
        }
        _ => "",
    }
}

impl Transport {
    pub(super) fn new(
        insecure: Vec<InsecureRegistry>,
        authorities: Vec<CertificateDer<'static>>,
    ) -> Self {
        Self {
            insecure,
            authorities,
            tls: OnceLock::new(),
            hosts: Cache::new(MAX_HOSTS),
            bytes_held: Arc::default(),
        }
    }

    pub(super) fn budget(&self) -> Budget {
        Budget::new(&self.bytes_held)
    }

    pub(super) fn is_insecure(&self, url: &Url) -> bool {
        self.insecure.iter().any(|named| named.names(url))
    }

    /// Where a registry that has been called lies. Behind a forward proxy, a name counts as public.
    pub(super) fn scope_of(&self, registry: &Url) -> Scope {
        let host = self.hosts.get(&(registry.origin(), Scope::Loopback));
        (host.and_then(|host| *locked(&host.scope))).unwrap_or(Scope::Public)
    }

    pub(super) async fn send(
        &self,
        mut call: Call,
        budget: &Budget,
    ) -> Result<Reply, RegistryError> {
        let first = call.url.clone();
        let via = |error, url: &Url| match error {
            Failed(cause) if url.origin() != first.origin() => {
                Failed(format!("{} redirected to {cause}", shown(&first)))
            }
            other => other,
        };
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.exchange(&call, budget).await;
            let reply = reply.map_err(|error| via(error, &call.url))?;
            let location = reply.headers.get(LOCATION).and_then(|it| it.to_str().ok());
            let next = location.and_then(|location| call.url.join(location).ok());
            let (Some(next), 301..=303 | 307 | 308, None) =
                (next, reply.status.as_u16(), &call.form)
            else {
                return Ok(reply);
            };
            if next.origin() != call.url.origin() {
                call.authorization = None;
                call.scope = call.redirect_scope.unwrap_or_else(|| self.scope_of(&first));
            }
            call.url = next;
        }
        let host = shown(&first);
        Err(Failed(format!(
            "{host} redirected more than {MAX_REDIRECTS} times"
        )))
    }

    async fn exchange(&self, call: &Call, budget: &Budget) -> Result<Reply, RegistryError> {
        let url = &call.url;
        let failed = |cause: String| Failed(format!("{}: {cause}", shown(url)));
        let host = self.host(call).map_err(failed)?;
        let mut request = Request::builder()
            .uri(&url[Position::BeforePath..Position::AfterQuery])
            .header(ACCEPT, call.accept)
            .header(USER_AGENT, concat!("kubegate/", env!("CARGO_PKG_VERSION")));
        if let Some(authorization) = &call.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if call.form.is_some() {
            request = (request.method(Method::POST))
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        }
        let request = request.body(full(call.form.clone().unwrap_or_default()));
        let request = request.map_err(|error| failed(error.to_string()))?;
        let _own_turn = budget.request().await.map_err(failed)?;
        let spare = tokio::time::sleep(WAIT_FOR_A_CONNECTION).then(|()| host.spare_turns.acquire());
        let _turn = tokio::select! {
            turn = host.turns.acquire() => turn,
            turn = spare => turn,
        };
        let response = host.pool.send(request).await;
        let (head, body) = response.map_err(|error| unsent(url, error))?.into_parts();
        let body = if head.status == StatusCode::OK {
            read(body, call, budget).await?
        } else {
            let drained = Limited::new(body, SMALL_REPLY).collect();
            let _ = tokio::time::timeout(DRAIN_TIMEOUT, drained).await;
            Bytes::new()
        };
        Ok(Reply {
            url: url.clone(),
            status: head.status,
            headers: head.headers,
            body,
        })
    }

    /// Each scope has its own connections, since an address is judged only as one is opened.
    fn host(&self, call: &Call) -> Result<Arc<Host>, String> {
        let (url, is_named) = (&call.url, self.is_insecure(&call.url));
        let scope = if is_named {
            Scope::Loopback
        } else {
            call.scope
        };
        let name = clipped(&host_and_port(url), 100);
        let written = net::address(url).map(|address| scope.admit(address, &name));
        let seen = written.transpose()?;
        match url.scheme() {
            "https" => {}
            "http" if is_named || call.may_be_plain => {}
            "http" => {
                return Err(format!(
                    "{REFUSED} it in plain HTTP without --insecure-registry {name}"
                ));
            }
            _ => return Err(format!("{REFUSED} a URL that is not HTTPS")),
        }
        self.hosts.get_or_insert_with(&(url.origin(), scope), || {
            let proxy = ProxyUrl::from_environment(url)?;
            let config = match url.scheme() == "http" && proxy.is_none() {
                // It is never used, so the system's authorities need not be loaded for it.
                true => Arc::new(Trust::Authorities(
                    Vec::new(),
                    rustls::RootCertStore::empty(),
                ))
                .config(None),
                false => (self.tls)
                    .get_or_init(|| Trust::system_and(&self.authorities).config(None))
                    .clone(),
            };
            let tls = ClientTls {
                config: config?,
                server_name: None,
            };
            let seen = Arc::new(Mutex::new(seen));
            let outermost = Arc::clone(&seen);
            let guard = move |address| {
                let found = scope.admit(address, &name)?;
                let mut outermost = locked(&outermost);
                *outermost = Some(outermost.map_or(found, |before: Scope| before.min(found)));
                Ok(())
            };
            Ok(Arc::new(Host {
                pool: Pool::new(Connector::new(url, tls, proxy)?.guarded(Arc::new(guard))),
                turns: Semaphore::new(CONNECTIONS_TO_A_HOST),
                spare_turns: Semaphore::new(SPARE_CONNECTIONS),
                scope: seen,
            }))
        })
    }
}

fn unsent(url: &Url, error: SendError) -> RegistryError {
    let (host, cause) = (shown(url), clipped(&error.to_string(), 300));
    let hint = match error {
        SendError::Unsent(_) if cause.starts_with(REFUSED) => {
            return Failed(format!("{host}: {cause}"));
        }
        SendError::Unsent(_)
            if cause.contains("corrupt message") || cause.contains("handshake eof") =>
        {
            format!(
                " (if it speaks plain HTTP, it needs --insecure-registry {})",
                host_and_port(url)
            )
        }
        SendError::Unsent(_) if cause.contains("UnknownIssuer") => {
            " (give its CA to --registry-ca)".to_owned()
        }
        SendError::BrokenOff(_) if cause.contains("parsed") => tls_hint(url).to_owned(),
        _ => String::new(),
    };
    Unavailable(format!("cannot reach {host}: {cause}{hint}"))
}

async fn read(mut body: PooledBody, call: &Call, budget: &Budget) -> Result<Bytes, RegistryError> {
    let host = || shown(&call.url);
    let mut bytes = Vec::new();
    while (bytes.len() as u64).saturating_add(body.size_hint().lower()) <= call.limit as u64 {
        let Some(frame) = body.frame().await else {
            bytes.shrink_to_fit();
            return Ok(bytes.into());
        };
        let frame = frame.map_err(|error| {
            Unavailable(format!("{} broke off: {}", host(), root_cause(&*error)))
        })?;
        if let Some(data) = frame.data_ref() {
            budget.charge(data.len(), bytes.len() + data.len())?;
            bytes.extend_from_slice(data);
        }
    }
    let over = SendError::OverLimit(call.limit);
    Err(Failed(format!("{}: {over}", host())))
}

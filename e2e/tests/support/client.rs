//! A blocking HTTP client that holds one connection and never retries.

use std::error::Error;
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;

use super::endpoint::Endpoint;
use super::{PATIENCE, User, assert_mentions, objects};

pub(crate) const JSON: &str = "application/json";
pub(crate) const MERGE: &str = "application/merge-patch+json";
pub(crate) const STRATEGIC: &str = "application/strategic-merge-patch+json";
pub(crate) const APPLY: &str = "application/apply-patch+yaml";

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap()
});

fn block_on<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, work).await? })
}

enum Connection {
    One(http1::SendRequest<Full<Bytes>>),
    Two(http2::SendRequest<Full<Bytes>>),
}

/// In a path, `{ns}` stands for the test's namespace. Clones share the connection.
#[derive(Clone)]
pub(crate) struct Client {
    endpoint: Endpoint,
    user: User,
    http1: bool,
    headers: Vec<(String, String)>,
    connection: Arc<Mutex<Option<Connection>>>,
}

impl Client {
    pub(super) fn new(endpoint: &Endpoint, user: &User) -> Self {
        let bearer = user
            .token
            .iter()
            .map(|token| ("Authorization".to_owned(), format!("Bearer {token}")));
        Self {
            endpoint: endpoint.clone(),
            user: user.clone(),
            http1: false,
            headers: bearer.collect(),
            connection: Arc::default(),
        }
    }

    pub(crate) fn http1(&self) -> Self {
        Self {
            http1: true,
            connection: Arc::default(),
            ..self.clone()
        }
    }

    pub(crate) fn header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name.to_owned(), value.to_owned()));
        client
    }

    pub(crate) fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "", "")
    }

    pub(crate) fn exists(&self, path: &str) -> bool {
        let reply = self.get(path);
        assert!([200, 404].contains(&reply.code), "{reply}");
        reply.code == 200
    }

    pub(crate) fn create(&self, object: &Value) -> Reply {
        self.post(&objects::collection(object), object)
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, JSON, body.to_string())
    }

    pub(crate) fn put(&self, object: &Value) -> Reply {
        self.send("PUT", &objects::path(object), JSON, object.to_string())
    }

    pub(crate) fn merge(&self, path: &str, patch: &Value) -> Reply {
        self.send("PATCH", path, MERGE, patch.to_string())
    }

    /// A server-side apply, as the field manager `test`.
    pub(crate) fn apply(&self, object: &Value) -> Reply {
        self.send(
            "PATCH",
            &format!("{}?fieldManager=test", objects::path(object)),
            APPLY,
            object.to_string(),
        )
    }

    pub(crate) fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, "", "")
    }

    /// An empty `content_type` sends none.
    pub(crate) fn send(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: impl Into<Bytes>,
    ) -> Reply {
        self.try_send(method, path, content_type, body)
            .unwrap_or_else(|error| panic!("{method} {path}: {error:?}"))
    }

    pub(crate) fn try_send(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: impl Into<Bytes>,
    ) -> Outcome<Reply> {
        let (head, body) = self
            .request(method, path, content_type, body.into())?
            .into_parts();
        let bytes = block_on(async { Ok(body.collect().await?.to_bytes()) })?;
        Ok(Reply {
            code: head.status.as_u16(),
            version: head.version,
            headers: head.headers,
            body: serde_json::from_slice(&bytes).unwrap_or_default(),
            bytes,
            is_proxied: self.endpoint.is_proxy,
        })
    }

    /// Opens a watch or a followed log.
    pub(crate) fn follow(&self, path: &str) -> Lines {
        let response = self.request("GET", path, "", Bytes::new()).unwrap();
        assert_eq!(response.status(), 200, "GET {path}");
        Lines {
            body: response.into_body(),
            unread: Vec::new(),
        }
    }

    fn request(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: Bytes,
    ) -> Outcome<Response<Incoming>> {
        let (path, host) = (
            self.endpoint.fill(path),
            format!("127.0.0.1:{}", self.endpoint.port),
        );
        let mut request = if self.http1 {
            Request::builder().uri(path).header("Host", host)
        } else {
            Request::builder().uri(format!("https://{host}{path}"))
        };
        if !content_type.is_empty() {
            request = request.header("Content-Type", content_type);
        }
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let request = request.method(method).body(Full::new(body))?;
        let mut connection = self
            .connection
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        block_on(async {
            let open = match &mut *connection {
                Some(Connection::One(sender)) => sender.ready().await.is_ok(),
                Some(Connection::Two(sender)) => !sender.is_closed(),
                None => false,
            };
            if !open {
                *connection = Some(self.connect().await?);
            }
            Ok(match connection.as_mut().unwrap() {
                Connection::One(sender) => sender.send_request(request).await?,
                Connection::Two(sender) => sender.send_request(request).await?,
            })
        })
    }

    async fn connect(&self) -> Outcome<Connection> {
        let config = self.user.client_config(
            &self.endpoint.authority,
            if self.http1 { "http/1.1" } else { "h2" },
        );
        let tcp = TcpStream::connect(("127.0.0.1", self.endpoint.port)).await?;
        tcp.set_nodelay(true)?;
        let stream = TokioIo::new(
            TlsConnector::from(config)
                .connect("127.0.0.1".try_into()?, tcp)
                .await?,
        );
        Ok(if self.http1 {
            let (sender, driver) = http1::handshake(stream).await?;
            tokio::spawn(driver);
            Connection::One(sender)
        } else {
            let (sender, driver) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(driver);
            Connection::Two(sender)
        })
    }
}

pub(crate) struct Reply {
    pub(crate) code: u16,
    pub(crate) version: Version,
    pub(crate) headers: HeaderMap,
    pub(crate) bytes: Bytes,
    /// Null unless the reply is JSON.
    pub(crate) body: Value,
    is_proxied: bool,
}

impl Reply {
    pub(crate) fn succeeded(&self) -> bool {
        (200..300).contains(&self.code)
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Value {
        assert!(self.succeeded(), "expected success, got {self}");
        self.body
    }

    /// Asserts a failure `Status` with this code, and gives its message.
    #[track_caller]
    pub(crate) fn failed(&self, code: u16) -> &str {
        let shape = self.body["kind"] == "Status"
            && self.body["status"] == "Failure"
            && self.body["code"] == code;
        assert!(
            self.code == code && shape,
            "expected a Status with code {code}, got {self}"
        );
        self.body["message"].as_str().unwrap()
    }

    /// A proxy must deny by itself, or the webhook behind it would hide its faults.
    #[track_caller]
    pub(crate) fn denied_by(&self, rule: &str) {
        if self.is_proxied {
            assert_mentions(self.failed(403), &["kubegate denied the request"]);
        }
        assert_mentions(
            self.failed(403),
            &["blocked due to the following policies", rule],
        );
    }

    pub(crate) fn warnings(&self) -> String {
        let warnings = self.headers.get_all("Warning").iter();
        warnings
            .map(|warning| String::from_utf8_lossy(warning.as_bytes()))
            .collect()
    }
}

impl std::fmt::Display for Reply {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "{} {:.2000}",
            self.code,
            String::from_utf8_lossy(&self.bytes)
        )
    }
}

/// The lines of a streamed reply, until it ends or breaks.
pub(crate) struct Lines {
    body: Incoming,
    unread: Vec<u8>,
}

impl Iterator for Lines {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line = String::from_utf8(self.unread.drain(..=end).collect()).unwrap();
                return Some(line.trim_end().to_owned());
            }
            let frame =
                block_on(async { Ok(self.body.frame().await) }).expect("the stream stalled");
            self.unread.extend(frame?.ok()?.into_data().ok()?);
        }
    }
}

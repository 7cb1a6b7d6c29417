//! Replies that no real registry would give, from a stub on loopback.

mod client;
mod notary;
mod signatures;

use std::convert::Infallible;

use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::RwLock;

use super::*;
use crate::net::server::{Body, full};

/// In every body that must not be quoted.
const SECRET: &str = "hush";

type Handler = Arc<dyn Fn(&Request<Bytes>) -> Option<Response<Body>> + Send + Sync>;

#[derive(Default)]
struct Stub {
    host: String,
    /// By path. Anything else is a 404.
    files: Mutex<HashMap<String, Bytes>>,
    /// Has the first word.
    handler: Mutex<Option<Handler>>,
    seen: Mutex<Vec<Request<Bytes>>>,
    /// Nothing is answered while it is held for writing.
    pause: RwLock<()>,
}

impl Stub {
    async fn start() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let stub = Arc::new(Self {
            host,
            ..Self::default()
        });
        let served = stub.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let stub = served.clone();
                let service = service_fn(move |request| stub.clone().answer(request));
                let builder = hyper::server::conn::http1::Builder::new();
                tokio::spawn(builder.serve_connection(TokioIo::new(stream), service));
            }
        });
        stub
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<hyper::body::Incoming>,
    ) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await.unwrap().to_bytes());
        locked(&self.seen).push(request.clone());
        drop(self.pause.read().await);
        let handled = locked(&self.handler).as_ref().and_then(|it| it(&request));
        let file = locked(&self.files).get(request.uri().path()).cloned();
        let file = file.map(|bytes| Response::new(full(bytes)));
        Ok(handled.or(file).unwrap_or_else(|| status(404)))
    }

    fn handle(
        &self,
        with: impl Fn(&Request<Bytes>) -> Option<Response<Body>> + Send + Sync + 'static,
    ) {
        *locked(&self.handler) = Some(Arc::new(with));
    }

    /// Stores it in the repository `app`.
    fn put(&self, path: &str, content: impl ToString) {
        locked(&self.files).insert(format!("/v2/app/{path}"), content.to_string().into());
    }

    /// Stores it under its digest, and gives its descriptor.
    fn store(&self, kind: &str, content: impl ToString) -> Value {
        let digest = digest(&content.to_string());
        self.put(&format!("{kind}/{digest}"), content);
        json!({"digest": digest})
    }

    fn take(&self) -> Vec<Request<Bytes>> {
        std::mem::take(&mut locked(&self.seen))
    }

    fn image(&self, identifier: &str) -> Image {
        Image::parse(&format!("{}/app{identifier}", self.host)).unwrap()
    }

    fn login(&self, entry: &Value) -> Logins {
        let config = json!({"auths": {&self.host: entry}}).to_string();
        Logins(vec![config.into_bytes().into()])
    }
}

fn digest(content: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

fn manifest(mut fields: Value) -> Value {
    fields["schemaVersion"] = 2.into();
    fields
}

fn status(code: u16) -> Response<Body> {
    Response::builder().status(code).body(full(SECRET)).unwrap()
}

fn with_header(mut response: Response<Body>, name: &'static str, value: &str) -> Response<Body> {
    response.headers_mut().insert(name, value.parse().unwrap());
    response
}

fn json_reply(value: &Value) -> Response<Body> {
    Response::new(full(value.to_string()))
}

fn endless() -> Response<Body> {
    let frames =
        futures::stream::repeat_with(|| Ok(http_body::Frame::data(vec![0; 1 << 16].into())));
    Response::new(StreamBody::new(frames).boxed_unsync())
}

fn passes(findings: &Findings) -> Vec<bool> {
    Vec::from_iter(findings.signatures.iter().map(|it| it.outcome.is_ok()))
}

fn verifier(insecure: &[&Stub]) -> Verifier {
    let insecure = insecure.iter().map(|it| it.host.parse().unwrap()).collect();
    Verifier::new(Settings {
        insecure,
        ..Settings::default()
    })
    .unwrap()
}

/// `expected` is the variant, and a part of its text.
#[track_caller]
fn assert_error<T: std::fmt::Debug>(outcome: Result<T, RegistryError>, expected: (&str, &str)) {
    let error = format!("{:?}", outcome.unwrap_err());
    assert!(
        error.starts_with(expected.0) && error.contains(expected.1),
        "{error}"
    );
    assert!(!error.contains(SECRET), "{error}");
}

//! A load balancer that ends TLS in front of the real API server, and can mistreat requests.

use std::error::Error;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::client::RUNTIME;
use super::{Lab, Pair, User};

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// A 429 with this `Retry-After`.
    Throttle(u32),
    /// Passes the request on, and closes the connection in place of the reply.
    HangUp,
}

pub(crate) struct Gateway {
    pub(crate) port: u16,
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    server: (u16, Arc<ClientConfig>),
    /// The text by which to know a request, and what befalls the next such ones.
    planned: Mutex<(String, Vec<Fault>)>,
}

impl Gateway {
    /// Only tokens get through it.
    pub(crate) fn start(lab: &Lab<'_>, serving: &Pair) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let tls = TlsAcceptor::from(serving.server_config());
        let onward = User::default().client_config(&lab.server.authority, "http/1.1");
        let state = Arc::new(State {
            server: (lab.server.port, onward),
            planned: Mutex::default(),
        });
        let shared = state.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((tcp, _)) = listener.accept().await {
                let (state, accepted) = (shared.clone(), tls.accept(tcp));
                connections.spawn(async move {
                    let stream = TokioIo::new(accepted.await.ok()?);
                    let service = service_fn(|request| state.clone().answer(request));
                    let builder = server::conn::http1::Builder::new();
                    builder.serve_connection(stream, service).await.ok()
                });
            }
        });
        Self { port, state, task }
    }

    /// For the next requests whose line `METHOD PATH?QUERY\n` holds `text`, one fault each.
    pub(crate) fn plan(&self, text: &str, faults: &[Fault]) {
        *self.state.planned.lock().unwrap() = (text.to_owned(), faults.to_vec());
    }

    /// How many of the planned faults have not happened.
    pub(crate) fn left(&self) -> usize {
        self.state.planned.lock().unwrap().1.len()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl State {
    fn fault(&self, line: &str) -> Option<Fault> {
        let (text, faults) = &mut *self.planned.lock().unwrap();
        (line.contains(&*text) && !faults.is_empty()).then(|| faults.remove(0))
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Either<Incoming, Full<Bytes>>>, Box<dyn Error + Send + Sync>> {
        let fault = self.fault(&format!("{} {}\n", request.method(), request.uri()));
        if let Some(Fault::Throttle(seconds)) = fault {
            let head = Response::builder().status(429);
            let text = Either::Right("Too many requests, please try again later.\n".into());
            return Ok(head.header("Retry-After", seconds).body(text)?);
        }
        let (port, config) = self.server.clone();
        let tcp = TcpStream::connect(("127.0.0.1", port)).await?;
        let stream = TlsConnector::from(config).connect("127.0.0.1".try_into()?, tcp);
        let (mut sender, driver) =
            client::conn::http1::handshake(TokioIo::new(stream.await?)).await?;
        tokio::spawn(driver);
        let response = sender.send_request(request).await?;
        match fault {
            Some(_) => Err("hung up".into()),
            None => Ok(response.map(Either::Left)),
        }
    }
}

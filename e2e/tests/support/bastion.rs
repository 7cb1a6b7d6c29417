//! A forward proxy. Whatever host is asked for, it connects to that port on loopback.

use std::io;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use super::Authority;
use super::client::RUNTIME;

pub(crate) struct Bastion {
    /// Without credentials.
    pub(crate) url: String,
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    is_socks: bool,
    /// The `USER:PASSWORD` that it demands.
    login: Option<&'static str>,
    asked: Mutex<Vec<String>>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

impl Bastion {
    /// `scheme` is `http`, `https` or `socks5`.
    pub(crate) fn start(scheme: &str, login: Option<&'static str>, authority: &Authority) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let tls = (scheme == "https").then(|| authority.serving().server_config());
        let state = Arc::new(State {
            is_socks: scheme == "socks5",
            login,
            asked: Mutex::default(),
        });
        let shared = state.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((tcp, _)) = listener.accept().await {
                let (state, tls) = (shared.clone(), tls.clone());
                connections.spawn(async move {
                    match tls {
                        Some(tls) => state.serve(TlsAcceptor::from(tls).accept(tcp).await?).await,
                        None => state.serve(tcp).await,
                    }
                });
            }
        });
        Self { url, state, task }
    }

    /// `login` as a URL spells it.
    pub(crate) fn url_with(&self, login: &str) -> String {
        self.url.replace("://", &format!("://{login}@"))
    }

    /// Since the last call: the `HOST:PORT` of each tunnel, and the URL of each plain request.
    pub(crate) fn take_asked(&self) -> Vec<String> {
        std::mem::take(&mut self.state.asked.lock().unwrap())
    }
}

impl Drop for Bastion {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl State {
    async fn serve(&self, mut near: impl Stream) -> io::Result<()> {
        let (target, first) = match self.is_socks {
            true => (self.socks(&mut near).await?, String::new()),
            false => self.http(&mut near).await?,
        };
        let authority = target.trim_start_matches("http://").split('/').next();
        let port = authority.unwrap().rsplit(':').next().unwrap();
        let port: u16 = port.parse().unwrap();
        self.asked.lock().unwrap().push(target);
        let mut far = TcpStream::connect(("127.0.0.1", port)).await?;
        far.write_all(first.as_bytes()).await?;
        let copied = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        copied.map(drop)
    }

    /// The target, and what to send it first.
    async fn http(&self, near: &mut impl Stream) -> io::Result<(String, String)> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(near.read_u8().await?.into());
        }
        let is_shown =
            |login| head.contains(&format!(": Basic {}\r", BASE64_STANDARD.encode(login)));
        if !self.login.is_none_or(is_shown) {
            near.write_all(b"HTTP/1.1 407 No\r\n\r\n").await?;
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let target = head.split(' ').nth(1).unwrap().to_owned();
        if !head.starts_with("CONNECT ") {
            return Ok((target, head));
        }
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        Ok((target, String::new()))
    }

    async fn socks(&self, near: &mut impl Stream) -> io::Result<String> {
        near.read_u8().await?;
        let method = if self.login.is_some() { 2 } else { 0 };
        if !counted(near).await?.contains(&method) {
            near.write_all(&[5, 0xff]).await?;
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        near.write_all(&[5, method]).await?;
        if let Some(login) = self.login {
            near.read_u8().await?;
            let shown = [counted(near).await?, counted(near).await?].join(&b':');
            near.write_all(&[1, u8::from(shown != login.as_bytes())])
                .await?;
            if shown != login.as_bytes() {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        }
        let host = match near.read_u32().await?.to_be_bytes() {
            [5, 1, 0, 1] => std::net::Ipv4Addr::from(near.read_u32().await?).to_string(),
            [5, 1, 0, 3] => String::from_utf8(counted(near).await?).unwrap(),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        let port = near.read_u16().await?;
        near.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
        Ok(format!("{host}:{port}"))
    }
}

/// A length, and that many bytes.
async fn counted(stream: &mut impl Stream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

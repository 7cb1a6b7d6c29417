//! Something that speaks the Kubernetes API, either the server or a proxy, and the ways to call it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use super::{Client, PATIENCE, Scratch, User, assert_mentions, stub};

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) port: u16,
    pub(super) authority: String,
    pub(super) namespace: String,
    pub(super) files: Arc<Scratch>,
    pub(super) is_proxy: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Upgrade {
    Spdy,
    WebSocket,
}

impl Endpoint {
    pub(crate) fn client(&self, user: &User) -> Client {
        Client::new(self, user)
    }

    /// The same endpoint, reached through another port.
    pub(crate) fn at(&self, port: u16) -> Self {
        Self {
            port,
            ..self.clone()
        }
    }

    /// The same endpoint, for clients that trust another authority.
    pub(crate) fn trusting(&self, authority: &str) -> Self {
        Self {
            authority: authority.to_owned(),
            ..self.clone()
        }
    }

    pub(crate) fn fill(&self, text: &str) -> String {
        text.replace("{ns}", &self.namespace)
    }

    pub(crate) fn kubeconfig(&self, user: &User) -> Value {
        let encode = |pem: &String| BASE64_STANDARD.encode(pem);
        let credentials = match &user.pair {
            Some(pair) => {
                json!({"client-certificate-data": encode(&pair.certificate), "client-key-data": encode(&pair.key)})
            }
            None => json!({"token": user.token}),
        };
        let cluster = json!({"server": format!("https://127.0.0.1:{}", self.port), "certificate-authority-data": encode(&self.authority)});
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": credentials}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": self.namespace}}],
        })
    }

    /// `arguments` are split at spaces.
    pub(crate) fn kubectl(&self, user: &User, arguments: &str) -> Output {
        self.run("kubectl", user, arguments)
    }

    pub(crate) fn helm(&self, user: &User, arguments: &str) -> Output {
        self.run("helm", user, arguments)
    }

    fn run(&self, program: &str, user: &User, arguments: &str) -> Output {
        // KUBECONFIG is split at colons, which a service account's name has.
        let kubeconfig = self.files.write(
            &format!("{}-{}.kubeconfig", self.port, user.name.replace(':', "-")),
            self.kubeconfig(user).to_string(),
        );
        Output::of(
            Command::new(program)
                .args(self.fill(arguments).split(' '))
                .current_dir(self.files.path(""))
                .env_clear()
                .env("PATH", std::env::var_os("PATH").unwrap())
                .env("HOME", self.files.path("home"))
                .env("KUBECONFIG", kubeconfig),
        )
    }

    /// Asks for a tunnel as `kubectl exec` does, and gives the status code and the connection.
    /// A WebSocket offers `protocols` ahead of the channel protocol.
    pub(crate) fn upgrade(
        &self,
        user: &User,
        upgrade: Upgrade,
        path: &str,
        protocols: &[&str],
    ) -> (u16, impl Read + Write + use<>) {
        let protocols = [protocols, &["v4.channel.k8s.io"]].concat().join(", ");
        let (method, headers) = match upgrade {
            Upgrade::Spdy => (
                "POST",
                format!("Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {protocols}"),
            ),
            Upgrade::WebSocket => (
                "GET",
                format!(
                    "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a3ViZWdhdGUgdHVubmVsIQ==\r\nSec-WebSocket-Protocol: {protocols}"
                ),
            ),
        };
        let mut stream = self.send_head(
            user,
            method,
            path,
            &format!("Connection: Upgrade\r\n{headers}"),
        );
        let head = stub::read_head(&mut stream).unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), stream)
    }

    /// Announces a body of `length` bytes, and leaves sending it to the caller.
    pub(crate) fn begin_post(
        &self,
        user: &User,
        path: &str,
        length: usize,
    ) -> StreamOwned<ClientConnection, TcpStream> {
        self.send_head(user, "POST", path, &format!("Content-Length: {length}"))
    }

    fn send_head(
        &self,
        user: &User,
        method: &str,
        path: &str,
        headers: &str,
    ) -> StreamOwned<ClientConnection, TcpStream> {
        let bearer = user
            .token
            .as_ref()
            .map(|token| format!("Authorization: Bearer {token}\r\n"));
        let (path, bearer) = (self.fill(path), bearer.unwrap_or_default());
        let tcp = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        tcp.set_read_timeout(Some(PATIENCE)).unwrap();
        let tls = ClientConnection::new(
            user.client_config(&self.authority, "http/1.1"),
            "127.0.0.1".try_into().unwrap(),
        );
        let mut stream = StreamOwned::new(tls.unwrap(), tcp);
        let request =
            format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\n{bearer}{headers}\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }
}

/// How a command ended.
pub(crate) struct Output {
    success: bool,
    /// Standard output, then standard error.
    text: String,
    output_length: usize,
}

impl Output {
    pub(crate) fn of(command: &mut Command) -> Self {
        let ended = command.stdin(Stdio::null()).output();
        let ended =
            ended.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let [output, errors] = [&ended.stdout, &ended.stderr].map(|it| String::from_utf8_lossy(it));
        Self {
            success: ended.status.success(),
            text: format!("{output}{errors}"),
            output_length: output.len(),
        }
    }

    pub(crate) fn succeeded(&self) -> bool {
        self.success
    }

    #[track_caller]
    pub(crate) fn text(self) -> String {
        self.text
    }

    pub(crate) fn standard_output(self) -> String {
        let length = self.output_length;
        let mut text = self.ok();
        text.truncate(length);
        text
    }

    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert!(self.success, "the command failed: {}", self.text);
        self.text
    }

    #[track_caller]
    pub(crate) fn fails_with(self, cause: &str) {
        assert!(!self.success, "the command succeeded: {}", self.text);
        assert_mentions(&self.text, &[cause]);
    }
}

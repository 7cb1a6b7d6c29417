use std::sync::atomic::{AtomicUsize, Ordering};

use http_body_util::BodyExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// A server whose replies are chosen by path, and name the connection that they came on.
struct TestServer {
    pool: Pool,
    heard: Arc<AtomicUsize>,
}

impl TestServer {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (pool, heard) = (pool_for("http", &listener), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&heard);
        tokio::spawn(async move {
            for number in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                tokio::spawn(answer(stream, number, Arc::clone(&counted)));
            }
        });
        Self { pool, heard }
    }

    async fn open(&self, path: &str) -> Result<Response<PooledBody>, SendError> {
        self.pool
            .send(Request::get(path).body(full("")).unwrap())
            .await
    }

    async fn connection_of(&self, path: &str) -> usize {
        finish(self.open(path).await.unwrap()).await
    }
}

fn pool_for(scheme: &str, listener: &TcpListener) -> Pool {
    let server = format!("{scheme}://{}", listener.local_addr().unwrap());
    Pool::to(&server.parse().unwrap(), &Arc::new(Trust::Anybody)).unwrap()
}

async fn answer(stream: TcpStream, number: usize, heard: Arc<AtomicUsize>) {
    let mut lines = BufReader::new(stream).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        while !lines.next_line().await.unwrap().unwrap().is_empty() {}
        heard.fetch_add(1, Ordering::SeqCst);
        let path = line.split(' ').nth(1).unwrap();
        let rest = match path {
            "/sized" | "/last" => "content-length: 2\r\n\r\nok",
            "/fresh-only" if number > 1 => "content-length: 0\r\n\r\n",
            "/empty" => "content-length: 0\r\n\r\n",
            "/chunked" => "transfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
            "/endless" => "transfer-encoding: chunked\r\n\r\n2\r\nok\r\n",
            _ => return,
        };
        let reply = format!("HTTP/1.1 200 OK\r\nnumber: {number}\r\n{rest}");
        lines.get_mut().write_all(reply.as_bytes()).await.unwrap();
        if path == "/last" {
            return;
        }
    }
}

async fn finish(response: Response<PooledBody>) -> usize {
    let (head, body) = response.into_parts();
    body.collect().await.unwrap();
    head.headers["number"].to_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_connection_is_reused_after_each_form_of_body() {
    let peer = TestServer::start().await;
    for path in ["/sized", "/chunked", "/empty", "/sized"] {
        assert_eq!(peer.connection_of(path).await, 0, "{path}");
    }
}

#[tokio::test]
async fn a_stream_holds_up_nobody_and_its_connection_ends_with_it() {
    let peer = TestServer::start().await;
    let stream = peer.open("/endless").await.unwrap();
    assert_eq!(peer.connection_of("/sized").await, 1);
    drop(stream);
    assert_eq!(locked(&peer.pool.outside_shards.0).len(), 1);
    assert_eq!(peer.connection_of("/sized").await, 1);
}

#[tokio::test]
async fn an_upgrade_has_a_connection_to_itself() {
    let peer = TestServer::start().await;
    assert_eq!(peer.connection_of("/sized").await, 0);
    let upgrade = Request::get("/chunked")
        .header(UPGRADE, "SPDY/3.1")
        .body(full(""));
    assert_eq!(
        finish(peer.pool.send(upgrade.unwrap()).await.unwrap()).await,
        1
    );
    assert_eq!(peer.connection_of("/sized").await, 0);
}

#[tokio::test]
async fn a_connection_that_the_server_closed_is_replaced() {
    let peer = TestServer::start().await;
    assert_eq!(peer.connection_of("/last").await, 0);
    while locked(&peer.pool.outside_shards.0)
        .iter()
        .any(|(_, it)| !it.is_closed())
    {
        tokio::task::yield_now().await;
    }
    assert_eq!(peer.connection_of("/sized").await, 1);
}

#[tokio::test]
async fn a_write_that_the_server_heard_is_never_sent_again() {
    for method in [Method::POST, Method::PUT, Method::PATCH, Method::DELETE] {
        let peer = TestServer::start().await;
        peer.connection_of("/sized").await;
        let write = Request::builder().method(method).uri("/hang-up");
        let sent = peer.pool.send(write.body(full("")).unwrap()).await;
        assert!(matches!(sent, Err(SendError::BrokenOff(_))));
        assert_eq!(peer.heard.load(Ordering::SeqCst), 2);
    }
}

#[tokio::test]
async fn a_read_that_breaks_off_goes_once_more_on_a_new_connection() {
    let peer = TestServer::start().await;
    tokio::join!(peer.connection_of("/sized"), peer.connection_of("/sized"));
    assert_eq!(peer.connection_of("/fresh-only").await, 2);
    assert_eq!(locked(&peer.pool.outside_shards.0).len(), 1);
    let sent = peer.open("/hang-up").await;
    assert!(matches!(sent, Err(SendError::BrokenOff(_))));
    assert_eq!(peer.heard.load(Ordering::SeqCst), 6);
}

#[tokio::test]
async fn idle_connections_are_bounded_in_number_and_age() {
    let peer = TestServer::start().await;
    let burst = (0..MAX_IDLE + 3).map(|_| peer.connection_of("/sized"));
    futures::future::join_all(burst).await;
    let idle = &peer.pool.outside_shards;
    assert_eq!(locked(&idle.0).len(), MAX_IDLE);
    assert!(idle.take(Instant::now()).is_some());
    assert!(idle.take(Instant::now() + IDLE_TIMEOUT).is_none());
}

#[tokio::test]
async fn a_handshake_that_is_never_answered_fails_with_nothing_sent() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pool = Pool {
        opening_timeout: Duration::from_millis(20),
        ..pool_for("https", &silent)
    };
    let sent = pool.send(Request::new(full(""))).await;
    assert_eq!(sent.err().unwrap().to_string(), "no connection within 20ms");
}

#[test]
fn the_host_header_leaves_out_only_the_usual_port() {
    for (server, expected) in [
        ("https://api.example:443/k8s", "api.example"),
        ("https://api.example", "api.example"),
        ("https://api.example:80", "api.example:80"),
        ("https://me@[fd00::1]:6443", "[fd00::1]:6443"),
    ] {
        let pool = Pool::to(&server.parse().unwrap(), &Arc::new(Trust::Anybody)).unwrap();
        let mut request = Request::new(());
        pool.connector.address(&mut request);
        assert_eq!(request.headers()["host"], expected);
    }
}

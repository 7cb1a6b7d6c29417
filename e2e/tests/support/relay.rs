//! A TCP relay that can be cut, to stand for a network or a server that goes away.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, JoinSet};

use super::client::RUNTIME;

pub(crate) struct Relay {
    pub(crate) port: u16,
    target: u16,
    task: Option<JoinHandle<()>>,
    forgetting: Arc<Notify>,
    stalling: Arc<Notify>,
    ignores_new: Arc<AtomicBool>,
}

impl Relay {
    pub(crate) fn to(target: u16) -> Self {
        let mut relay = Self {
            port: super::free_port(),
            target,
            task: None,
            forgetting: Arc::default(),
            stalling: Arc::default(),
            ignores_new: Arc::default(),
        };
        relay.restore();
        relay
    }

    /// Closes every connection, and refuses new ones.
    pub(crate) fn cut(&mut self) {
        if let Some(task) = self.task.take() {
            task.abort();
            let _ = RUNTIME.block_on(task);
        }
    }

    /// Closes every connection, and never answers a new one, as a firewall that drops packets.
    pub(crate) fn swallow(&mut self) {
        self.listen(false);
    }

    /// As a NAT that loses its table: an open connection goes silent, until it sends and is reset.
    pub(crate) fn forget(&self) {
        self.forgetting.notify_waiters();
    }

    /// Like `forget`, but what is sent on an open connection is dropped without a reset.
    pub(crate) fn stall(&self) {
        self.stalling.notify_waiters();
    }

    /// Leaves the open connections as they are.
    pub(crate) fn answer_new(&self, answers: bool) {
        self.ignores_new.store(!answers, Ordering::Relaxed);
    }

    pub(crate) fn restore(&mut self) {
        self.listen(true);
    }

    fn listen(&mut self, passes: bool) {
        self.cut();
        let listener = RUNTIME
            .block_on(TcpListener::bind(("127.0.0.1", self.port)))
            .unwrap();
        let (target, forgetting) = (("127.0.0.1", self.target), self.forgetting.clone());
        let (stalling, ignores_new) = (self.stalling.clone(), self.ignores_new.clone());
        self.task = Some(RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let (forgetting, stalling) = (forgetting.clone(), stalling.clone());
                let passes = passes && !ignores_new.load(Ordering::Relaxed);
                connections.spawn(async move {
                    if !passes {
                        std::future::pending::<()>().await;
                    }
                    let mut far = TcpStream::connect(target).await?;
                    tokio::select! {
                        copied = tokio::io::copy_bidirectional(&mut near, &mut far) => copied.map(drop),
                        () = forgetting.notified() => near.read_u8().await.map(drop),
                        () = stalling.notified() => std::future::pending().await,
                    }
                });
            }
        }));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
    }
}

//! Break-glass: one ConfigMap suspends enforcement on every path and every replica, for a while.

pub(crate) mod stored;

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;

use crate::cluster::notes::CONFIG_MAPS;
use crate::k8s::collection::Collection;
pub(crate) use stored::{LONGEST, NAME, Pause, State};

/// The time that the other replicas and the API server take to enforce again.
const RESUME_LAG: Duration = Duration::from_secs(2);

/// Whether this replica is paused. By default it never is.
#[derive(Default)]
pub(crate) struct Switch {
    namespace: Option<String>,
    pub(crate) pause: watch::Sender<Option<Pause>>,
}

impl Switch {
    pub(crate) fn new(namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..Self::default()
        }
    }

    /// Asks the clock, so that a pause ends on time whatever else is stuck.
    pub(crate) fn current(&self) -> Option<Pause> {
        let pause = self.pause.borrow();
        (pause
            .as_ref()
            .filter(|pause| Timestamp::now() < pause.until))
        .cloned()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Option<Pause>> {
        self.pause.subscribe()
    }

    /// Whether this is the ConfigMap itself, which must be writable through a broken proxy too.
    pub(crate) fn is_kept_in(&self, collection: Collection<'_>, name: &str) -> bool {
        name == NAME
            && (collection.group, collection.resource) == (CONFIG_MAPS.group, CONFIG_MAPS.resource)
            && self.namespace.as_deref() == Some(collection.namespace)
    }

    /// Runs `work` whenever whether there is a pause equals `paused`, and drops it otherwise.
    pub(crate) async fn during(&self, paused: bool, work: impl AsyncFn()) {
        let mut changes = self.changes();
        while changes.wait_for(|it| it.is_some() == paused).await.is_ok() {
            let work = async {
                work().await;
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = work => {}
                _ = changes.wait_for(|it| it.is_some() != paused) => {}
            }
        }
    }
}

/// Returns once a pause has ended since `changes` was last read, and lets nothing in any more.
/// If it is dropped before that, the next call takes over.
pub(crate) async fn resumed(changes: &mut watch::Receiver<Option<Pause>>) {
    let mut ahead = changes.clone();
    while ahead.changed().await.is_ok() {
        tokio::time::sleep(RESUME_LAG).await;
        if ahead.borrow().is_none() && ahead.has_changed().is_ok_and(|again| !again) {
            *changes = ahead;
            return;
        }
    }
    std::future::pending().await
}

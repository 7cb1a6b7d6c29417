//! Finds the labelled objects of one kind, and queues those that end soon. It keeps none of them.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::{Labelled, TtlState, labelled_pages, labelled_path};
use crate::cluster::api::ApiError;
use crate::cluster::watch::{Watch, WatchError, WatchEvent};
use crate::controllers::runtime::{FailureLog, ReconcileError};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::reference::is_terminating;
use crate::policy::ttl;

/// For a kind that is not watched, or whose objects did not all fit in the queue.
const POLL: Duration = Duration::from_secs(60);
/// A watched kind is listed again too, so only what ends within `HORIZON` need be remembered.
const RELIST: Duration = Duration::from_secs(600);
pub(super) const HORIZON: Duration = Duration::from_secs(900);
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Each takes a connection.
static WATCHES: Semaphore = Semaphore::const_new(64);
static LISTS: Semaphore = Semaphore::const_new(1);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TtlKind {
    pub(super) group: String,
    pub(super) version: String,
    pub(super) resource: String,
    pub(super) kind: String,
    pub(super) is_always_watched: bool,
}

impl TtlKind {
    pub(super) fn collection(&self) -> Collection<'_> {
        Collection::new(&self.group, &self.version, &self.resource)
    }
}

pub(super) struct Follower {
    pub(super) state: Arc<TtlState>,
    pub(super) kind: Arc<TtlKind>,
}

impl Follower {
    /// Never returns.
    pub(super) async fn run(self) {
        let (log, mut retry) = (FailureLog::default(), FIRST_RETRY);
        loop {
            let began = Instant::now();
            // Boxed, since most of these only sleep.
            match Box::pin(self.follow()).await {
                Ok(wait) => {
                    retry = FIRST_RETRY;
                    sleep(wait).await;
                }
                Err(error) => {
                    // Every kind meets an outage at once, and others tell of that.
                    if !error.is_transient() && error.code() != Some(404) {
                        let error = ReconcileError::Other(format!("{}: {error}", self.kind.kind));
                        log.failed("follow the TTL label", &error);
                    }
                    debug!(kind = self.kind.kind, %error, "TTL watch broke");
                    retry = if began.elapsed() > POLL {
                        FIRST_RETRY
                    } else {
                        POLL.min(retry * 2)
                    };
                    sleep(retry).await;
                }
            }
        }
    }

    /// Returns the wait before the next list.
    async fn follow(&self) -> Result<Duration, ApiError> {
        let (api, collection) = (&self.state.cleaner.cluster.api, self.kind.collection());
        let (mut pages, mut has_any, mut all_fit) = (labelled_pages(api, collection), false, true);
        let turn = LISTS.acquire().await;
        while let Some(page) = pages.next().await? {
            has_any |= !page.is_empty();
            for object in &page {
                all_fit &= self.offer(object);
            }
        }
        drop(turn);
        let is_wanted = all_fit && (has_any || self.kind.is_always_watched);
        let Some(_turn) = WATCHES.try_acquire().ok().filter(|_| is_wanted) else {
            return Ok(POLL);
        };
        let watch = Watch::of_metadata(api, &labelled_path(collection), &pages.resource_version);
        Ok((timeout(RELIST, self.watch(watch)).await).unwrap_or(Ok(Duration::ZERO))?)
    }

    async fn watch(&self, mut watch: Watch) -> Result<Duration, WatchError> {
        loop {
            if matches!(watch.next().await?, WatchEvent::Applied(object) if !self.offer(&object)) {
                return Ok(POLL);
            }
        }
    }

    /// False if the queue has no room for it.
    fn offer(&self, object: &Value) -> bool {
        let left = time_left(object).filter(|left| *left <= HORIZON);
        left.is_none_or(|left| {
            let labelled = Labelled {
                kind: Arc::clone(&self.kind),
                namespace: text(object, "/metadata/namespace").to_owned(),
                name: text(object, "/metadata/name").to_owned(),
            };
            (self.state.queue).push(labelled, None, Instant::now() + left)
        })
    }
}

/// `None` if the label gives nothing to do.
pub(super) fn time_left(object: &Value) -> Option<Duration> {
    let end = ttl::end(object).ok()?.filter(|_| !is_terminating(object))?;
    Some(Duration::try_from(Timestamp::now().duration_until(end)).unwrap_or_default())
}

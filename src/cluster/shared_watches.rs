//! Says when objects of a resource change, without keeping any of them.
//!
//! All who subscribe to one collection share one watch, which ends with the last subscription. A
//! broken watch is reported and started again.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde_json::Value;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::api::{Api, ApiError};
use super::watch::{Watch, WatchError, WatchEvent};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::locked;

const RETRY: Duration = Duration::from_secs(1);
/// A missing right is seldom granted soon.
const RETRY_FORBIDDEN: Duration = Duration::from_secs(16);
pub(crate) const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// Every change from now on will be reported.
    Following,
    Object {
        namespace: &'a str,
        name: &'a str,
        /// Whether its latest write was one of its status.
        is_status: bool,
    },
    /// Changes may be missed until the next `Following`.
    Lost,
}

/// By the collection's path.
#[derive(Default)]
pub(super) struct SharedWatches(Mutex<HashMap<String, Weak<SharedWatch>>>);

struct SharedWatch {
    subscribers: Arc<Mutex<Subscribers>>,
    _task: AbortOnDropHandle<()>,
}

type Callback = Box<dyn Fn(Change<'_>) + Send>;

#[derive(Default)]
struct Subscribers {
    callbacks: BTreeMap<u64, Callback>,
    last_id: u64,
    is_following: bool,
}

/// Dropping it unsubscribes.
pub(crate) struct Subscription {
    watch: Arc<SharedWatch>,
    id: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        locked(&self.watch.subscribers).callbacks.remove(&self.id);
    }
}

impl Api {
    /// `callback` holds up the other subscribers, so it must be quick and must not subscribe.
    pub(crate) fn subscribe(
        &self,
        collection: Collection<'_>,
        callback: impl Fn(Change<'_>) + Send + 'static,
    ) -> Subscription {
        let (path, mut watches) = (collection.path(), locked(&self.watches.0));
        let watch = (watches.get(&path).and_then(Weak::upgrade)).unwrap_or_else(|| {
            let subscribers = Arc::default();
            let task = tokio::spawn(follow(self.clone(), path.clone(), Arc::clone(&subscribers)));
            let _task = AbortOnDropHandle::new(task);
            let watch = Arc::new(SharedWatch { subscribers, _task });
            watches.retain(|_, watch| watch.strong_count() > 0);
            watches.insert(path, Arc::downgrade(&watch));
            watch
        });
        let mut subscribers = locked(&watch.subscribers);
        if subscribers.is_following {
            callback(Change::Following);
        }
        subscribers.last_id += 1;
        let id = subscribers.last_id;
        subscribers.callbacks.insert(id, Box::new(callback));
        drop(subscribers);
        Subscription { watch, id }
    }
}

impl Subscribers {
    fn report(&mut self, change: Change<'_>) {
        match change {
            Change::Following if self.is_following => return,
            Change::Following => self.is_following = true,
            Change::Lost => self.is_following = false,
            Change::Object { .. } => {}
        }
        self.callbacks.values().for_each(|call| call(change));
    }
}

async fn follow(api: Api, path: String, subscribers: Arc<Mutex<Subscribers>>) {
    let report = |change: Change<'_>| locked(&subscribers).report(change);
    let mut wait = RETRY;
    loop {
        let Err(error) = follow_until_failed(&api, &path, &report).await;
        debug!(path, %error, "watch broke");
        report(Change::Lost);
        sleep(wait).await;
        wait = if error.code() == Some(403) {
            (wait * 2).min(RETRY_FORBIDDEN)
        } else {
            RETRY
        };
    }
}

/// Times count in seconds, so another write in the same second outweighs it.
fn was_status_written(object: &Value) -> bool {
    let writes = items(object, "/metadata/managedFields").iter();
    let latest = writes
        .map(|it| (text(it, "/time"), text(it, "/subresource") != "status"))
        .max();
    latest.is_some_and(|(_, is_other)| !is_other)
}

async fn follow_until_failed(
    api: &Api,
    path: &str,
    report: &impl Fn(Change<'_>),
) -> Result<Infallible, ApiError> {
    let list = (api.get_as(&format!("{path}?limit=1"), METADATA_LIST)).await?;
    let mut watch = Watch::of_metadata(api, path, text(&list, "/metadata/resourceVersion"));
    loop {
        match watch.next().await {
            Ok(WatchEvent::Alive) => report(Change::Following),
            Ok(WatchEvent::Applied(object) | WatchEvent::Deleted(object)) => {
                report(Change::Object {
                    namespace: text(&object, "/metadata/namespace"),
                    name: text(&object, "/metadata/name"),
                    is_status: was_status_written(&object),
                });
            }
            // Going on from the same version brings what happened in the meantime.
            Err(WatchError::Interrupted(cause)) => {
                debug!(path, cause, "watch interrupted");
                report(Change::Lost);
                sleep(RETRY).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}

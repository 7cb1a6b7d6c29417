//! A list and then a watch of one resource. It reads no faster than its items are taken, so a burst
//! waits at the API server, and none of it is dropped.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::ownership::POLICY_LABEL;
use super::rules::Resource;
use crate::admission::policies::resource_version;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::watch::{Watch, WatchError, WatchEvent};
use crate::k8s::collection::escape;

const BUFFER: usize = 32;
const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));
/// The server sends past events at once, so this much silence is their end.
const END_OF_REPLAY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Purpose {
    Downstreams,
    Triggers,
    /// One list of the triggers, and no watch.
    Pass,
}

pub(super) enum Item {
    Listing,
    Listed(Value),
    /// `is_current` unless the list is of the past that was asked for.
    ListEnded {
        resource_version: u64,
        is_current: bool,
    },
    /// The watch is alive, and has shown everything up to this version.
    Bookmark(u64),
    Applied(Value),
    Deleted(Value),
    /// The server no longer knows what was deleted while nobody watched.
    LostDeletions,
    Failed(String),
}

pub(super) struct Source {
    pub(super) api: Api,
    pub(super) purpose: Purpose,
    pub(super) resource: Resource,
    /// The version from which every change is wanted, if the server still has them. 0 for none.
    pub(super) since: u64,
    pub(super) needs_deletions: bool,
}

pub(super) struct Feed {
    pub(super) items: mpsc::Receiver<Item>,
    _task: AbortOnDropHandle<()>,
}

struct Sender<F>(mpsc::Sender<Item>, F);

impl<F: Fn()> Sender<F> {
    async fn send(&self, item: Item) {
        if self.0.send(item).await.is_ok() {
            self.1();
        }
    }
}

impl Source {
    /// `wake` is called after each item.
    pub(super) fn start(mut self, wake: impl Fn() + Send + Sync + 'static) -> Feed {
        let (sender, items) = mpsc::channel(BUFFER);
        let task = tokio::spawn(async move {
            let (sender, mut wait) = (Sender(sender, wake), BACK_OFF.0);
            let mut is_first = self.since > 0;
            loop {
                let past = std::mem::take(&mut is_first).then_some(self.since);
                let began = tokio::time::Instant::now();
                let error = match self.list(past, &sender).await {
                    Ok(_) if self.purpose == Purpose::Pass => return,
                    Ok(version) => {
                        self.since = version;
                        self.watch(&sender).await
                    }
                    Err(_) if past.is_some() => continue,
                    Err(error) => error,
                };
                if began.elapsed() > BACK_OFF.1 * 4 {
                    wait = BACK_OFF.0;
                }
                // Without the right to watch, this comes to a list every few seconds.
                if error.code() == Some(403) || wait == BACK_OFF.1 {
                    sender.send(Item::Failed(error.to_string())).await;
                }
                sleep(wait).await;
                wait = (wait * 2).min(BACK_OFF.1);
            }
        });
        Feed {
            items,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub(super) fn path(&self) -> String {
        let path = self.resource.within("").path();
        match self.purpose {
            Purpose::Downstreams => format!("{path}?labelSelector={}", escape(POLICY_LABEL)),
            Purpose::Triggers | Purpose::Pass => path,
        }
    }

    /// The items of a list have no kind.
    pub(super) fn typed(&self, mut object: Value) -> Value {
        if let Some(fields) = object.as_object_mut() {
            fields.insert("apiVersion".to_owned(), self.resource.api_version().into());
            fields.insert("kind".to_owned(), self.resource.kind.as_str().into());
        }
        object
    }

    async fn list(&self, past: Option<u64>, sender: &Sender<impl Fn()>) -> Result<u64, ApiError> {
        let mut pages = self.api.pages(self.path());
        pages.exact_version = past;
        let mut page = pages.next().await?;
        let resource_version = pages.resource_version.parse().unwrap_or(0);
        sender.send(Item::Listing).await;
        if self.needs_deletions && (1..resource_version).contains(&self.since) {
            self.replay_deletions(resource_version, sender).await;
        }
        while let Some(objects) = page {
            for object in objects {
                sender.send(Item::Listed(self.typed(object))).await;
            }
            page = pages.next().await?;
        }
        let is_current = past.is_none();
        sender
            .send(Item::ListEnded {
                resource_version,
                is_current,
            })
            .await;
        Ok(resource_version)
    }

    /// The server's watch cache often reaches further back than etcd does.
    async fn replay_deletions(&self, until: u64, sender: &Sender<impl Fn()>) {
        let mut watch = Watch::of_objects(&self.api, &self.path(), &self.since.to_string());
        let mut event = watch.next().await;
        loop {
            match event {
                Ok(WatchEvent::Applied(it) | WatchEvent::Deleted(it))
                    if resource_version(&it) > until =>
                {
                    return;
                }
                Ok(WatchEvent::Deleted(object)) => sender.send(Item::Deleted(object)).await,
                Ok(_) => {}
                Err(_) => return sender.send(Item::LostDeletions).await,
            }
            let Ok(next) = timeout(END_OF_REPLAY, watch.next()).await else {
                return;
            };
            event = next;
        }
    }

    /// Returns why it has to list again.
    async fn watch(&mut self, sender: &Sender<impl Fn()>) -> ApiError {
        let mut watch = Watch::of_objects(&self.api, &self.path(), &self.since.to_string());
        loop {
            match watch.next().await {
                Ok(WatchEvent::Alive) => {
                    sender
                        .send(Item::Bookmark(
                            watch.resource_version().parse().unwrap_or(0),
                        ))
                        .await
                }
                Ok(WatchEvent::Applied(object)) => sender.send(Item::Applied(object)).await,
                Ok(WatchEvent::Deleted(object)) => sender.send(Item::Deleted(object)).await,
                Err(WatchError::Interrupted(_)) => sleep(BACK_OFF.0).await,
                Err(WatchError::Failed(error)) => return error,
            }
            self.since = watch.resource_version().parse().unwrap_or(self.since);
        }
    }
}

//! Loads an entry's data, and keeps it current by a watch or by polling.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::Entry;
use crate::cluster::api::Api;
use crate::cluster::lookup_scope::size;
use crate::cluster::lookups::ClusterLookups;
use crate::cluster::service_calls::Services;
use crate::cluster::watch::{Watch, WatchEvent};
use crate::k8s::credential::WITHHELD;
use crate::k8s::pointer::{remove, text};
use crate::k8s::support::back_off;
use crate::policy::{GlobalEntry, GlobalSource};

/// For the data of one entry.
const MAX_BYTES: usize = 32 << 20;
/// For that of all entries together.
const MAX_TOTAL_BYTES: usize = 128 << 20;
/// The wait after a failure doubles from the first to the second.
const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

struct Refresher {
    api: Api,
    services: Arc<Services>,
    entry: Arc<Entry>,
    share: Share,
}

/// One entry's part of the memory for all.
struct Share {
    total: Arc<AtomicUsize>,
    own: AtomicUsize,
}

impl Share {
    fn resize(&self, bytes: usize) -> Result<(), String> {
        within_limit(bytes)?;
        let own = self.own.load(Ordering::SeqCst);
        let resized = |total: usize| Some(total - own + bytes).filter(|it| *it <= MAX_TOTAL_BYTES);
        if (self
            .total
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, resized))
        .is_err()
        {
            let limit = MAX_TOTAL_BYTES >> 20;
            return Err(format!(
                "its data would take all entries together over the limit of {limit} MiB; ask for less, or delete an entry"
            ));
        }
        self.own.store(bytes, Ordering::SeqCst);
        Ok(())
    }

    fn release(&self) {
        (self.total).fetch_sub(self.own.swap(0, Ordering::SeqCst), Ordering::SeqCst);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.release();
    }
}

/// Without `keeps_on` it loads the data once.
pub(super) fn task(
    lookups: &ClusterLookups,
    entry: Arc<Entry>,
    keeps_on: bool,
) -> impl Future<Output = ()> + use<> {
    let mut source = entry.spec.as_ref().ok().map(|spec| spec.source.clone());
    if let Some(GlobalSource::ApiServer { path, body }) = &mut source {
        match lookups.allowed_path(path, body.as_ref()) {
            Ok(allowed) => *path = allowed,
            Err(barred) => {
                entry.fail(barred.to_string());
                source = None;
            }
        }
    }
    let (api, services) = (lookups.api.clone(), Arc::clone(&lookups.services));
    let this = Refresher {
        api,
        services,
        entry,
        share: Share {
            total: Arc::clone(&lookups.global.bytes),
            own: AtomicUsize::new(0),
        },
    };
    async move {
        match (&source, &this.entry.spec) {
            (Some(GlobalSource::Resource(path)), _) if keeps_on => this.watch(path).await,
            (Some(source), Ok(spec)) => this.poll(source, spec, keeps_on).await,
            _ => {}
        }
    }
}

fn within_limit(bytes: usize) -> Result<(), String> {
    let limit = MAX_BYTES >> 20;
    let error = || format!("its data is over the limit of {limit} MiB; ask for less");
    (bytes <= MAX_BYTES).then_some(()).ok_or_else(error)
}

/// Ours, or that of a reply from the API server or from a service.
fn is_over_limit(cause: &str) -> bool {
    let signs = [
        "over the limit of",
        "the reply is over",
        "length limit exceeded",
    ];
    signs.iter().any(|sign| cause.contains(sign))
}

fn place(object: &Value) -> [&str; 2] {
    ["/metadata/namespace", "/metadata/name"].map(|part| text(object, part))
}

/// It is often half of an object.
fn without_managed_fields(mut object: Value) -> Value {
    remove(&mut object, "/metadata/managedFields");
    object
}

impl Refresher {
    fn fail(&self, cause: String) {
        self.entry.fail(cause);
        self.share.release();
    }

    /// The last answer stands until all the attempts of one poll have failed.
    async fn poll(&self, source: &GlobalSource, spec: &GlobalEntry, keeps_on: bool) {
        let mut failures = 0;
        loop {
            let wait = match self.fetch(source, spec).await {
                Ok(data) => {
                    self.entry.set(data);
                    failures = 0;
                    spec.refresh_interval
                }
                // It would be as large in a moment.
                Err(cause) if is_over_limit(&cause) => {
                    self.fail(cause);
                    spec.refresh_interval
                }
                Err(cause) => {
                    failures += 1;
                    if failures >= spec.attempts || self.entry.refreshed().is_none() {
                        self.fail(cause);
                    }
                    back_off(BACK_OFF, failures - 1).min(spec.refresh_interval)
                }
            };
            if !keeps_on {
                return;
            }
            sleep(wait).await;
        }
    }

    async fn fetch(&self, source: &GlobalSource, spec: &GlobalEntry) -> Result<Value, String> {
        let data = match source.clone() {
            GlobalSource::Resource(path) => self.list(&path).await?.0.into(),
            GlobalSource::ApiServer { path, body: None } => {
                self.api.get(&path).await.map_err(|it| it.to_string())?
            }
            GlobalSource::ApiServer {
                path,
                body: Some(body),
            } => (self.api.post(&path, &body).await).map_err(|error| {
                match spec.reads_credentials() {
                    true => format!("the call failed; {WITHHELD}"),
                    false => error.to_string(),
                }
            })?,
            GlobalSource::Service(call) => self.services.call(&call).await?,
        };
        self.share.resize(size(&data)).map(|()| data)
    }

    /// The objects in order, their size, and the version from which a watch goes on.
    async fn list(&self, path: &str) -> Result<(Vec<Value>, usize, String), String> {
        let (mut pages, mut items, mut bytes) = (self.api.pages(path.to_owned()), Vec::new(), 0);
        while let Some(page) = pages.next().await.map_err(|it| it.to_string())? {
            for mut item in page.into_iter().map(without_managed_fields) {
                // A list leaves these out of built-in objects, and a watch does not.
                json_patch::merge(&mut item, &pages.type_meta);
                bytes += size(&item);
                items.push(item);
            }
            within_limit(bytes)?;
        }
        items.sort_by(|a, b| place(a).cmp(&place(b)));
        Ok((items, bytes, pages.resource_version))
    }

    async fn watch(&self, path: &str) {
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let Err((cause, was_following)) = self.list_and_watch(path).await;
            if was_following && began.elapsed() > BACK_OFF.1 {
                failures = 0;
            }
            // Watches break in the ordinary course, so the data outlasts one prompt relist.
            if failures > 0 || !was_following {
                self.fail(cause);
                sleep(back_off(BACK_OFF, failures)).await;
            }
            failures += 1;
        }
    }

    /// Gives the cause, and whether the watch had begun.
    async fn list_and_watch(&self, path: &str) -> Result<Infallible, (String, bool)> {
        let (items, mut bytes, version) = self.list(path).await.map_err(|it| (it, false))?;
        let mut watch = Watch::of_objects(&self.api, path, &version);
        watch.open().await.map_err(|it| (it.to_string(), false))?;
        self.share.resize(bytes).map_err(|it| (it, false))?;
        self.entry.set(items.into());
        loop {
            let (object, exists) = match watch.next().await.map_err(|it| (it.to_string(), true))? {
                WatchEvent::Alive => {
                    self.entry.confirm();
                    continue;
                }
                WatchEvent::Applied(object) => (without_managed_fields(object), true),
                WatchEvent::Deleted(object) => (object, false),
            };
            self.entry.edit(|items| {
                let found = items.binary_search_by(|it| place(it).cmp(&place(&object)));
                let (Ok(index) | Err(index)) = found;
                if found.is_ok() {
                    bytes = bytes.saturating_sub(size(&items.remove(index)));
                }
                if exists {
                    bytes += size(&object);
                    items.insert(index, object);
                }
            });
            self.share.resize(bytes).map_err(|it| (it, false))?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_share_a_limit_and_one_that_goes_makes_room() {
        let total = Arc::default();
        let share = || Share {
            total: Arc::clone(&total),
            own: AtomicUsize::new(0),
        };
        let (full, late) = ([(); 4].map(|()| share()), share());
        assert!(is_over_limit(&late.resize(MAX_BYTES + 1).unwrap_err()));
        for it in full.iter().chain(&full) {
            it.resize(MAX_BYTES).unwrap();
        }
        assert!(is_over_limit(&late.resize(1).unwrap_err()));
        assert!(is_over_limit(
            &crate::net::pool::SendError::OverLimit(1).to_string()
        ));
        drop(full);
        assert_eq!((late.resize(1), total.load(Ordering::SeqCst)), (Ok(()), 1));
    }
}

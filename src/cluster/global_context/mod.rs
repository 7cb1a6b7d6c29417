//! The data of the GlobalContextEntries, kept in memory and shared among requests.
//!
//! Each entry has a task of its own, so one that fails or hangs holds up no other. Until a
//! controller follows the entries, as with a person's credentials, each is read when a rule asks.

mod entry;
mod refresh;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::lookups::ClusterLookups;
use crate::engine::{GlobalValue, LookupError};
use crate::k8s::collection::Collection;
use crate::k8s::names::is_dns_subdomain;
use crate::k8s::pointer::text;
use crate::k8s::support::locked;
use crate::policy::GlobalEntry;
pub(crate) use entry::Entry;

/// How long the data of an entry that nobody follows is used.
const UNFOLLOWED_LIFETIME: Duration = Duration::from_secs(10);
/// Kyverno's older definitions lack the newer versions.
const VERSIONS: [&str; 3] = ["v2", "v2beta1", "v2alpha1"];

#[derive(Default)]
pub(crate) struct GlobalContext {
    slots: Mutex<BTreeMap<String, Slot>>,
    is_followed: AtomicBool,
    /// Of the data of all entries.
    bytes: Arc<AtomicUsize>,
    /// Counts the writes of entries through the proxy, which a watch may not have shown yet.
    writes: AtomicU64,
    /// Ticks when an entry comes, goes, fails or is loaded.
    changed: watch::Sender<()>,
}

struct Slot {
    entry: Arc<Entry>,
    /// What `writes` was before its document was last read.
    writes_seen: u64,
    expires: Option<Instant>,
    _task: AbortOnDropHandle<()>,
}

impl Slot {
    fn is_live(&self) -> bool {
        self.expires.is_none_or(|end| Instant::now() < end)
    }
}

impl GlobalContext {
    pub(crate) fn entries(&self) -> Vec<Arc<Entry>> {
        let slots = locked(&self.slots);
        Vec::from_iter(slots.values().map(|slot| Arc::clone(&slot.entry)))
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub(super) fn forget(&self, written: Collection<'_>) {
        if GlobalEntry::is_served_as(written.group, written.resource) {
            self.writes.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn remove(&self, is_gone: impl Fn(&str) -> bool) {
        let mut slots = locked(&self.slots);
        if slots.extract_if(.., |name, _| is_gone(name)).count() > 0 {
            self.changed.send_replace(());
        }
    }
}

impl ClusterLookups {
    /// Keeps the data of exactly these entries fresh from now on.
    pub(crate) fn follow_entries(&self, documents: &[Value]) {
        self.global.is_followed.store(true, Ordering::SeqCst);
        let names = Vec::from_iter(documents.iter().map(|it| text(it, "/metadata/name")));
        self.global.remove(|name| !names.contains(&name));
        for document in documents {
            self.keep_entry(document, 0);
        }
    }

    /// `None` if the cluster has no such entry.
    pub(super) async fn global_context(
        &self,
        name: &str,
        projection: &str,
    ) -> Result<Option<GlobalValue>, LookupError> {
        let writes = self.global.writes.load(Ordering::SeqCst);
        let known = (locked(&self.global.slots).get(name))
            .filter(|slot| slot.is_live() && slot.writes_seen >= writes)
            .map(|slot| Arc::clone(&slot.entry));
        let entry = match known {
            Some(entry) => entry,
            // Only the server can say that there is none: it may be a moment old.
            None => match Box::pin(self.find_entry(name)).await? {
                Some(document) => self.keep_entry(&document, writes),
                None => {
                    self.global.remove(|kept| kept == name);
                    return Ok(None);
                }
            },
        };
        let failed = |cause| LookupError::Failed(format!("{} {name} {cause}", GlobalEntry::KIND));
        entry.read(projection).await.map(Some).map_err(failed)
    }

    async fn find_entry(&self, name: &str) -> Result<Option<Value>, LookupError> {
        for version in VERSIONS.into_iter().filter(|_| is_dns_subdomain(name)) {
            let all = Collection {
                version,
                ..GlobalEntry::ALL
            };
            match self.api.get(&all.item(name)).await {
                Ok(document) => return Ok(Some(document)),
                Err(error) if error.code() != Some(404) => return Err(error.into()),
                // The version is served, so the others would say the same.
                Err(error) if error.to_string().starts_with(all.resource) => break,
                Err(_) => {}
            }
        }
        Ok(None)
    }

    /// Starts to load the entry, unless this version of it or a later one is loaded already.
    fn keep_entry(&self, document: &Value, writes_seen: u64) -> Arc<Entry> {
        let is_followed = self.global.is_followed.load(Ordering::SeqCst);
        let name = text(document, "/metadata/name");
        let mut slots = locked(&self.global.slots);
        if let Some(slot) = slots.get_mut(name)
            && slot.entry.is_as_new_as(document)
            && slot.is_live()
            && slot.expires.is_none() == is_followed
        {
            slot.writes_seen = slot.writes_seen.max(writes_seen);
            return Arc::clone(&slot.entry);
        }
        let entry = Arc::new(Entry::new(document, self.global.changed.clone()));
        let task = tokio::spawn(refresh::task(self, Arc::clone(&entry), is_followed));
        let slot = Slot {
            entry: Arc::clone(&entry),
            writes_seen,
            expires: (!is_followed).then(|| Instant::now() + UNFOLLOWED_LIFETIME),
            _task: AbortOnDropHandle::new(task),
        };
        slots.insert(name.to_owned(), slot);
        self.global.changed.send_replace(());
        entry
    }
}

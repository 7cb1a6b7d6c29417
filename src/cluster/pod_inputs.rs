//! Reads what the server's own admission consults for a new Pod.

use std::sync::Arc;

use serde_json::{Value, json};

use super::api::{Api, ApiError};
use super::cache::{Stale, WatchedCache, object_key};
use crate::k8s::collection::Collection;
use crate::k8s::forecast::PodInputs;
use crate::k8s::names::is_dns_subdomain;

pub(crate) const SERVICE_ACCOUNTS: Collection<'static> =
    Collection::new("", "v1", "serviceaccounts");
pub(crate) const LIMIT_RANGES: Collection<'static> = Collection::new("", "v1", "limitranges");
const CAPACITY: usize = 16_384;
/// As JSON text, with the same room for namespaces that have none.
const RANGE_BYTES: usize = CAPACITY * ENTRY_BYTES;
const ENTRY_BYTES: usize = 32;

pub(crate) struct PodInputCache {
    api: Api,
    automounts: WatchedCache<bool>,
    limit_ranges: WatchedCache<Arc<[Value]>>,
}

pub(crate) struct FoundPodInputs(bool, Arc<[Value]>);

impl FoundPodInputs {
    pub(crate) fn as_inputs(&self) -> PodInputs<'_> {
        PodInputs {
            automounts_token: self.0,
            limit_ranges: &self.1,
        }
    }
}

impl PodInputCache {
    pub(super) fn new(api: &Api) -> Self {
        Self {
            automounts: WatchedCache::new(
                api.clone(),
                &[SERVICE_ACCOUNTS],
                Stale::ItsEntry,
                CAPACITY,
            ),
            limit_ranges: WatchedCache::weighted(
                api.clone(),
                &[LIMIT_RANGES],
                Stale::ItsNamespace,
                RANGE_BYTES,
                |all: &Arc<[Value]>| ENTRY_BYTES + Value::from(&**all).to_string().len(),
            ),
            api: api.clone(),
        }
    }

    pub(super) fn forget(&self, written: Collection<'_>, name: Option<&str>) {
        self.automounts.forget(written, name);
        self.limit_ranges.forget(written, name);
    }

    /// `None` if there is no such account, or while a change could be missed.
    pub(crate) async fn of(&self, namespace: &str, account: &str) -> Option<FoundPodInputs> {
        let are_watched = self.automounts.is_watched() & self.limit_ranges.is_watched();
        // The name is the caller's text, and goes into a path.
        if !are_watched || !is_dns_subdomain(account) {
            return None;
        }
        let automounts = async {
            let path = SERVICE_ACCOUNTS.within(namespace).item(account);
            let found: Value = Box::pin(self.api.get(&path)).await?;
            Ok::<_, ApiError>(found.get("automountServiceAccountToken") != Some(&json!(false)))
        };
        let ranges = async {
            let path = LIMIT_RANGES.within(namespace).path();
            let listed = self.api.list(path, |it| json!({"spec": it.get("spec")}));
            Box::pin(listed).await.map(Arc::from)
        };
        let keys = [account, ""].map(|name| object_key(namespace, name));
        let [of_account, of_namespace] = &keys;
        let (automounts, ranges) = tokio::join!(
            self.automounts.get(of_account, automounts),
            self.limit_ranges.get(of_namespace, ranges)
        );
        Some(FoundPodInputs(automounts.ok()?, ranges.ok()?))
    }
}

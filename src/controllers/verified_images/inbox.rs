//! The leader's end of the replicas' requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value, json};

use super::Parts;
use crate::admission::backstop::images::requests::{NAME, Refused, VerificationRequest};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::{CONFIG_MAPS, merge_data};
use crate::cluster::shared_watches::{Change, Subscription};

/// How long an answer is left, and a request for a rule that this replica may have yet to load.
const KEPT_SECONDS: i64 = 10;

pub(super) struct Inbox {
    api: Api,
    namespace: String,
    /// By key.
    pub(super) requests: BTreeMap<String, VerificationRequest>,
    /// A merge patch of the ConfigMap's data.
    unwritten: Map<String, Value>,
    is_stale: Arc<AtomicBool>,
    _subscription: Subscription,
}

impl Inbox {
    pub(super) fn new(parts: &Parts) -> Self {
        let (api, namespace) = (parts.cluster.api.clone(), parts.backstop.namespace.clone());
        let is_stale = Arc::new(AtomicBool::new(true));
        let (flag, wake) = (Arc::clone(&is_stale), parts.finished.clone());
        let _subscription = api.subscribe(CONFIG_MAPS.within(&namespace), move |change| {
            if !matches!(change, Change::Object { name, .. } if name != NAME) {
                flag.store(true, Ordering::SeqCst);
                wake.send_replace(());
            }
        });
        Self {
            api,
            namespace,
            requests: BTreeMap::new(),
            unwritten: Map::new(),
            is_stale,
            _subscription,
        }
    }

    pub(super) async fn read(&mut self) -> Result<(), ApiError> {
        if !self.is_stale.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let path = CONFIG_MAPS.within(&self.namespace).item(NAME);
        let stored = self.api.find::<Value>(&path).await;
        self.is_stale.fetch_or(stored.is_err(), Ordering::SeqCst);
        let stored = stored?.unwrap_or_default();
        self.requests.clear();
        for (key, text) in (stored.get("data").and_then(Value::as_object).into_iter()).flatten() {
            let request =
                serde_json::from_str::<VerificationRequest>(text.as_str().unwrap_or_default());
            match request.ok().filter(|it| it.by.is_valid()) {
                Some(request) => drop(self.requests.insert(key.clone(), request)),
                None => self.remove(key),
            }
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.requests.remove(key);
        self.unwritten.insert(key.to_owned(), Value::Null);
    }

    pub(super) fn refuse(&mut self, key: &str, why: Refused, now: i64) {
        if let Some(request) = self.requests.get_mut(key) {
            (request.refused, request.time) = (Some(why), now);
            let text = json!(request).to_string();
            self.unwritten.insert(key.to_owned(), text.into());
        }
    }

    /// Removes a request that needs no more work, once its sender has had time.
    pub(super) fn expire(&mut self, key: &str, now: i64) {
        let is_old = |it: &VerificationRequest| now.abs_diff(it.time) > KEPT_SECONDS.unsigned_abs();
        if self.requests.get(key).is_some_and(is_old) {
            self.remove(key);
        }
    }

    pub(super) async fn write(&mut self) -> Result<(), ApiError> {
        if !self.unwritten.is_empty() {
            let data = Value::from(self.unwritten.clone());
            merge_data(&self.api, &self.namespace, NAME, &data).await?;
            self.unwritten.clear();
        }
        Ok(())
    }
}

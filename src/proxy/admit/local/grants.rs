//! Remembers who was recently allowed to write a resource.
//!
//! How a local decision goes depends on the policies and on the stored object, and shows in the
//! time that it takes. So only such callers get one. The server still authorizes each write.

use std::sync::Arc;
use std::time::Duration;

use crate::admission::expiring_cache::ExpiringCache;
use crate::k8s::attributes::UserInfo;
use crate::proxy::admit::exchange::Exchange;

const GRANT_LIFETIME: Duration = Duration::from_secs(60);
const REFUSAL_LIFETIME: Duration = Duration::from_secs(5);
/// A longer path cannot name a real namespace, and must not fill the cache.
const MAX_PATH: usize = 512;

/// By caller, verb and the collection's path.
pub(super) struct Grants(ExpiringCache<(Arc<UserInfo>, &'static str, String), bool>);

impl Default for Grants {
    fn default() -> Self {
        Self(ExpiringCache::new(2048))
    }
}

impl Grants {
    /// Whether the caller may use this request's verb on every object of its collection.
    pub(super) async fn cover(&self, exchange: &Exchange<'_>) -> bool {
        let (sender, path) = (&exchange.sender, exchange.route.collection().path());
        if path.len() > MAX_PATH {
            return false;
        }
        let key = (Arc::clone(&sender.authenticated), sender.verb(), path);
        if let Some(is_granted) = self.0.get(&key) {
            return is_granted;
        }
        let is_granted = Box::pin(sender.require_on(sender.verb(), "")).await.is_ok();
        let lifetime = if is_granted {
            GRANT_LIFETIME
        } else {
            REFUSAL_LIFETIME
        };
        self.0.insert(key, is_granted, lifetime);
        is_granted
    }
}

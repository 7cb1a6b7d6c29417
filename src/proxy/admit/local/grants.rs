//! Who has lately been allowed to write a resource.
//!
//! How a local decision goes depends on the policies and on the stored object, and shows in the
//! time that it takes. So only such callers get one. The server still authorizes each write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use crate::k8s::attributes::UserInfo;
use crate::proxy::admit::exchange::Exchange;

const GRANT_LIFETIME: Duration = Duration::from_secs(60);
const REFUSAL_LIFETIME: Duration = Duration::from_secs(5);
/// Anything longer is no namespace, and is not worth the room.
const MAX_PATH: usize = 512;

/// By caller, verb and the collection's path.
pub(super) struct Grants(Cache<(Arc<UserInfo>, &'static str, String), (Instant, bool)>);

impl Default for Grants {
    fn default() -> Self {
        Self(Cache::new(2048))
    }
}

impl Grants {
    /// Whether the caller may use this request's verb on every object of its collection.
    pub(super) async fn cover(&self, exchange: &Exchange<'_>) -> bool {
        let (sender, path) = (&exchange.sender, exchange.route.collection().path());
        if path.len() > MAX_PATH {
            return false;
        }
        let key = (Arc::clone(&sender.user), sender.verb(), path);
        if let Some((_, is_granted)) = self.0.get(&key).filter(|(ends, _)| Instant::now() < *ends) {
            return is_granted;
        }
        let is_granted = Box::pin(sender.require_on(sender.verb(), "")).await.is_ok();
        let lifetime = if is_granted {
            GRANT_LIFETIME
        } else {
            REFUSAL_LIFETIME
        };
        self.0.insert(key, (Instant::now() + lifetime, is_granted));
        is_granted
    }
}

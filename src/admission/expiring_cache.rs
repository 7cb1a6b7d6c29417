//! A bounded cache whose entries each have a lifetime.

use std::hash::Hash;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

pub(crate) struct ExpiringCache<K, V>(Cache<K, (Instant, V)>);

impl<K: Eq + Hash, V: Clone> ExpiringCache<K, V> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self(Cache::new(capacity))
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let (expires, value) = self.0.get(key)?;
        (Instant::now() < expires).then_some(value)
    }

    pub(crate) fn insert(&self, key: K, value: V, lifetime: Duration) {
        self.0.insert(key, (Instant::now() + lifetime, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_lasts_for_its_own_lifetime() {
        let cache = ExpiringCache::new(64);
        cache.insert("brief", 1, Duration::ZERO);
        cache.insert("lasting", 2, Duration::from_secs(600));
        assert_eq!(
            (cache.get(&"brief"), cache.get(&"lasting")),
            (None, Some(2))
        );
    }
}

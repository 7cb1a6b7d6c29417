//! Answers that are kept for a while, and fetches that concurrent callers share.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::Shared;
use quick_cache::{Weighter, unsync};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::k8s::image::registries::{Answer, RegistryError};
use crate::k8s::support::locked;

/// Beyond these, callers who need a newer answer to one question wait, and share the next fetch.
const FETCHES_OF_ONE_KEY: usize = 4;
const MAX_ENTRIES: usize = 16_384;

/// A question, hashed so that neither its size nor its credentials are kept.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub(super) fn of(question: impl Hash) -> Self {
        struct Strong(Sha256);
        impl Hasher for Strong {
            fn write(&mut self, bytes: &[u8]) {
                self.0.update(bytes);
            }
            fn finish(&self) -> u64 {
                0
            }
        }
        let mut hasher = Strong(Sha256::new());
        question.hash(&mut hasher);
        Self(hasher.0.finalize().into())
    }
}

#[derive(Clone)]
pub(super) struct Fetched<V> {
    pub(super) value: V,
    /// No later than the first request for it.
    pub(super) read_at: Instant,
    pub(super) lifetime: Duration,
    /// In bytes.
    pub(super) weight: usize,
}

/// The least that an entry weighs, which bounds their number.
#[derive(Clone)]
struct AtLeast(usize);

impl<V> Weighter<Key, Fetched<V>> for AtLeast {
    fn weight(&self, _: &Key, fetched: &Fetched<V>) -> u64 {
        fetched.weight.max(self.0) as u64
    }
}

struct Fetch<V> {
    /// `None` until it has its turn.
    read_at: Arc<Mutex<Option<Instant>>>,
    turns: Arc<Semaphore>,
    answer: Shared<Answer<'static, Fetched<V>>>,
}

struct State<V> {
    kept: unsync::Cache<Key, Fetched<V>, AtLeast>,
    /// The newest of each key.
    fetches: HashMap<Key, Fetch<V>>,
}

pub(super) struct Cache<V>(Arc<Mutex<State<V>>>);

impl<V: Clone> State<V> {
    fn kept(&self, key: Key, since: Option<Instant>) -> Option<Fetched<V>> {
        let kept = self.kept.get(&key)?;
        (Some(kept.read_at) >= since && kept.read_at.elapsed() < kept.lifetime)
            .then(|| kept.clone())
    }
}

impl<V: Clone + Send + Sync + 'static> Cache<V> {
    pub(super) fn new(bytes: usize) -> Self {
        let least = AtLeast((bytes / MAX_ENTRIES).max(256));
        Self(Arc::new(Mutex::new(State {
            kept: unsync::Cache::with_weighter(bytes as u64, least),
            fetches: HashMap::new(),
        })))
    }

    pub(super) fn kept(&self, key: Key, since: Option<Instant>) -> Option<V> {
        Some(locked(&self.0).kept(key, since)?.value)
    }

    /// An answer that was read no earlier than `since`. An error is shared, but never kept.
    ///
    /// `fetch` must end in bounded time. It is given its `read_at`, which is the moment that it
    /// starts unless it works on something read before. It runs as a task, so a caller may give up.
    pub(super) async fn get<F>(
        &self,
        key: Key,
        since: Option<Instant>,
        read_at: Option<Instant>,
        fetch: impl FnOnce(Instant) -> F + Send + 'static,
    ) -> Result<Fetched<V>, RegistryError>
    where
        F: Future<Output = Result<Fetched<V>, RegistryError>> + Send + 'static,
    {
        let answer = {
            let mut state = locked(&self.0);
            if let Some(kept) = state.kept(key, since) {
                return Ok(kept);
            }
            match state.fetches.get(&key) {
                Some(running) if locked(&running.read_at).is_none_or(|at| Some(at) >= since) => {
                    running.answer.clone()
                }
                earlier => {
                    let turns = earlier.map(|earlier| Arc::clone(&earlier.turns));
                    let started = self.start(key, read_at, turns, fetch);
                    let answer = started.answer.clone();
                    state.fetches.insert(key, started);
                    answer
                }
            }
        };
        answer.await
    }

    fn start<F>(
        &self,
        key: Key,
        read_at: Option<Instant>,
        turns: Option<Arc<Semaphore>>,
        fetch: impl FnOnce(Instant) -> F + Send + 'static,
    ) -> Fetch<V>
    where
        F: Future<Output = Result<Fetched<V>, RegistryError>> + Send + 'static,
    {
        let read_at = Arc::new(Mutex::new(read_at));
        let turns = turns.unwrap_or_else(|| Arc::new(Semaphore::new(FETCHES_OF_ONE_KEY)));
        let (state, own, queue) = (self.0.clone(), read_at.clone(), turns.clone());
        let task = async move {
            let _turn = queue.acquire().await;
            let read_at = *locked(&own).get_or_insert_with(Instant::now);
            let _listed = scopeguard::guard((), |()| {
                let fetches = &mut locked(&state).fetches;
                if (fetches.get(&key)).is_some_and(|it| Arc::ptr_eq(&it.read_at, &own)) {
                    fetches.remove(&key);
                }
            });
            let fetched = fetch(read_at).await?;
            let mut state = locked(&state);
            if !fetched.lifetime.is_zero() && state.kept(key, Some(read_at)).is_none() {
                // The old answer must go even if the new one is too heavy to keep.
                state.kept.remove(&key);
                state.kept.insert(key, fetched.clone());
            }
            Ok(fetched)
        };
        let answer = tokio::spawn(task).map(|ended| ended.unwrap_or_else(|_| Err(interrupted())));
        Fetch {
            read_at,
            turns,
            answer: answer.boxed().shared(),
        }
    }
}

pub(super) fn interrupted() -> RegistryError {
    RegistryError::Failed("the verification was interrupted".to_owned())
}

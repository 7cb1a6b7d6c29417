//! Single-threaded runtimes, over which the proxy's connections are spread.
//!
//! A request passes between the caller's connection and the server's several times. On a shared
//! runtime each pass wakes another thread, which costs more than judging the request.

use std::cell::Cell;
use std::io;
use std::num::NonZeroUsize;

use tokio::runtime::{Builder, Handle, Runtime};

pub(crate) const MAX_SHARDS: usize = 8;
/// Evaluation recurses as deep as a policy and an object nest, beneath a deep async stack.
const THREAD_STACK: usize = 8 << 20;

thread_local! {
    static INDEX: Cell<Option<usize>> = const { Cell::new(None) };
}

/// The shard that this thread works for.
pub(crate) fn current() -> Option<usize> {
    INDEX.get()
}

/// A runtime for the engine. It is multi-threaded so that a lookup can block in place.
pub(crate) fn runtime(workers: usize) -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder
        .enable_all()
        .worker_threads(workers)
        .thread_stack_size(THREAD_STACK);
    builder
}

/// One for each core, up to a limit: the API server is the bottleneck long before that.
pub(crate) fn count() -> usize {
    std::thread::available_parallelism()
        .map_or(1, NonZeroUsize::get)
        .min(MAX_SHARDS)
}

pub(crate) struct Shards(Vec<Runtime>);

impl Shards {
    pub(crate) fn start() -> io::Result<Self> {
        let shard = |index| {
            runtime(1)
                .on_thread_start(move || INDEX.set(Some(index)))
                .build()
        };
        (0..count()).map(shard).collect::<io::Result<_>>().map(Self)
    }

    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.0.iter().map(|shard| shard.handle().clone()).collect()
    }
}

/// Does not wait for tasks: the grace period is over by now.
impl Drop for Shards {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}

//! Runtimes of one thread each, among which the proxy's connections are dealt.
//!
//! A request passes between the caller's connection and one to the server several times. Threads
//! that share a runtime wake each other at each pass, which costs more than judging the request.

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

/// A runtime on which the engine can run. A lookup parks its thread, and another takes over.
pub(crate) fn runtime(workers: usize) -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder
        .enable_all()
        .worker_threads(workers)
        .thread_stack_size(THREAD_STACK);
    builder
}

/// One for each core, within reason: the API server is the narrower gate by far.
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

/// Whatever is left has had its grace.
impl Drop for Shards {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}

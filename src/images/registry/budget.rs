//! Bounds on the requests and bytes of one operation, and on the bytes of all together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::k8s::image::registries::RegistryError::{self, Failed, Unavailable};

const REQUESTS_AT_ONCE: usize = 8;
const MAX_REQUESTS: usize = 1000;
const MAX_BYTES: usize = 48 << 20;
const MAX_BYTES_OF_ALL: usize = 96 << 20;
/// Large replies cannot crowd out a reply or an operation that is as small as a signature's.
pub(super) const SMALL_REPLY: usize = 32 << 10;
const SMALL_OPERATION: usize = 256 << 10;

/// What one operation has used. Its bytes count against all others until it is dropped.
pub(in crate::images) struct Budget {
    turns: Semaphore,
    requests: AtomicUsize,
    bytes: AtomicUsize,
    bytes_of_all: Arc<AtomicUsize>,
}

impl Budget {
    pub(super) fn new(bytes_of_all: &Arc<AtomicUsize>) -> Self {
        Self {
            turns: Semaphore::new(REQUESTS_AT_ONCE),
            requests: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            bytes_of_all: Arc::clone(bytes_of_all),
        }
    }

    /// Waits for the operation's turn to send one more.
    pub(super) async fn request(&self) -> Result<Option<SemaphorePermit<'_>>, String> {
        if self.requests.fetch_add(1, Relaxed) >= MAX_REQUESTS {
            return Err(format!("one image took over {MAX_REQUESTS} requests"));
        }
        Ok(self.turns.acquire().await.ok())
    }

    pub(in crate::images) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(in crate::images) fn is_small(&self) -> bool {
        self.bytes() <= SMALL_OPERATION
    }

    /// For a manifest or a configuration, before it is parsed. A usual one costs nothing more.
    pub(in crate::images) fn charge_parsing(&self, json: &[u8]) -> Result<(), RegistryError> {
        match parsed_size(json) {
            ..=SMALL_REPLY => Ok(()),
            size => self.charge(size, size),
        }
    }

    pub(super) fn charge(&self, bytes: usize, reply_so_far: usize) -> Result<(), RegistryError> {
        let own = self.bytes.fetch_add(bytes, Relaxed) + bytes;
        let all = self.bytes_of_all.fetch_add(bytes, Relaxed) + bytes;
        if own > MAX_BYTES && reply_so_far > SMALL_REPLY {
            let limit = MAX_BYTES >> 20;
            Err(Failed(format!(
                "over {limit} MiB are needed to read one image"
            )))
        } else if all > MAX_BYTES_OF_ALL && !self.is_small() {
            let cause = "kubegate is reading too many large replies from registries; try again";
            Err(Unavailable(cause.to_owned()))
        } else {
            Ok(())
        }
    }
}

/// At least the memory that `json` takes once parsed, beyond its text. A map costs the most.
pub(in crate::images) fn parsed_size(json: &[u8]) -> usize {
    let cost = |byte: &u8| match byte {
        b'{' => 640,
        b'[' | b',' => 64,
        _ => 0,
    };
    json.iter().map(cost).sum()
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.bytes_of_all.fetch_sub(self.bytes(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_replies_are_bounded_and_leave_room_for_small_ones() {
        let all = Arc::default();
        let [first, second, third] = [(); 3].map(|()| Budget::new(&all));
        first.charge(MAX_BYTES, MAX_BYTES).unwrap();
        first.charge(1, SMALL_REPLY).unwrap();
        assert!(matches!(first.charge(1, MAX_BYTES), Err(Failed(_))));
        assert!(matches!(
            second.charge(MAX_BYTES, MAX_BYTES),
            Err(Unavailable(_))
        ));
        third.charge(SMALL_OPERATION, SMALL_OPERATION).unwrap();
        drop((first, second));
        assert_eq!(all.load(Relaxed), SMALL_OPERATION);
        let dense = third.charge_parsing("{},".repeat(100_000).as_bytes());
        assert!(matches!(dense, Err(Failed(_))));
    }
}

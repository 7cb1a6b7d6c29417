//! A fair semaphore for each key, kept only while it is in use.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Semaphore;

use crate::k8s::support::locked;

pub(crate) struct Queues {
    permits: usize,
    queues: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Queues {
    pub(crate) fn new(permits: usize) -> Self {
        Self {
            permits,
            queues: Mutex::default(),
        }
    }

    pub(crate) fn of(&self, key: &str) -> Arc<Semaphore> {
        let mut queues = locked(&self.queues);
        if let Some(queue) = queues.get(key).and_then(Weak::upgrade) {
            return queue;
        }
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = Arc::new(Semaphore::new(self.permits));
        queues.insert(key.to_owned(), Arc::downgrade(&queue));
        queue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_lasts_only_while_it_is_held() {
        let queues = Queues::new(1);
        let held = queues.of("held");
        for number in 0..1000 {
            queues.of(&number.to_string());
        }
        assert!(Arc::ptr_eq(&held, &queues.of("held")));
        assert!(locked(&queues.queues).len() < 20);
    }
}

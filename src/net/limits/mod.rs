//! Limits on the memory and work that clients can take, so that one cannot starve the rest.

pub(crate) mod connections;
pub(crate) mod queues;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http_body::Body as _;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::shards;
use crate::net::server::Body;
use queues::Queues;

/// Nearly every object is smaller. Small bodies have their own quota, and never wait for large ones.
const SMALL_BODY: usize = 128 << 10;
const SMALL_BODIES: usize = 16 << 20;
const LARGE_BODIES: usize = 24 << 20;
/// What a request costs us besides its body.
const LEAST_CHARGE: usize = 4 << 10;
const JUDGED_AT_ONCE: usize = 128;
const QUEUE_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("kubegate is holding too many {0}; try again in a moment")]
pub(crate) struct BusyError(pub(crate) &'static str);

/// A part of a quota, released on drop.
pub(crate) struct Held {
    _permits: [OwnedSemaphorePermit; 2],
}

/// A limited amount, of which one client may take half.
struct Quota {
    contents: &'static str,
    total: Arc<Semaphore>,
    shares: Queues,
}

impl Quota {
    fn new(contents: &'static str, size: usize) -> Self {
        Self {
            contents,
            total: Arc::new(Semaphore::new(size)),
            shares: Queues::new(size / 2),
        }
    }

    async fn take(&self, client: &str, amount: usize) -> Result<Held, BusyError> {
        let both = async {
            let amount = u32::try_from(amount).ok()?;
            let share = self.shares.of(client).acquire_many_owned(amount).await;
            let total = Arc::clone(&self.total).acquire_many_owned(amount).await;
            let _permits = [share.ok()?, total.ok()?];
            Some(Held { _permits })
        };
        let held = tokio::time::timeout(QUEUE_TIME, both).await;
        held.ok().flatten().ok_or(BusyError(self.contents))
    }
}

/// Allows one long evaluation for each core, across all listeners: more would only slow each other.
pub(crate) async fn turn_for_long_evaluation(user: &str) -> Result<Held, BusyError> {
    static TURNS: LazyLock<Quota> =
        LazyLock::new(|| Quota::new("writes that are costly to judge", shards::count().max(2)));
    TURNS.take(user, 1).await
}

/// What one listener may hold of the requests that it judges.
pub(crate) struct Capacity {
    small: Quota,
    large: Quota,
    judging: Quota,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            small: Quota::new("request bodies", SMALL_BODIES),
            large: Quota::new("large request bodies", LARGE_BODIES),
            judging: Quota::new("requests that wait for a verdict", JUDGED_AT_ONCE),
        }
    }
}

impl Capacity {
    /// Room for a body before it is read. One of unknown length is charged the `limit`.
    pub(crate) fn room_for<'a>(
        &'a self,
        client: &'a str,
        body: &Body,
        limit: usize,
    ) -> impl Future<Output = Result<Held, BusyError>> + use<'a> {
        let declared = body.size_hint().exact();
        let declared = declared.and_then(|length| usize::try_from(length).ok());
        match declared.unwrap_or(limit).clamp(LEAST_CHARGE, limit) {
            charge @ ..=SMALL_BODY => self.small.take(client, charge),
            charge => self.large.take(client, charge),
        }
    }

    /// Taken after the body has arrived, so that a slow sender does not hold a turn.
    pub(crate) async fn turn_to_judge(&self, client: &str) -> Result<Held, BusyError> {
        self.judging.take(client, 1).await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::net::server::full;

    #[tokio::test]
    async fn a_client_with_large_bodies_leaves_room_for_others_and_for_small_ones() {
        const LIMIT: usize = 3 << 20;
        let (capacity, large) = (Capacity::default(), full(vec![0; LIMIT]));
        let mut held = Vec::new();
        while let Some(room) = capacity.room_for("greedy", &large, LIMIT).now_or_never() {
            held.push(room);
        }
        assert_eq!(held.len(), 4);
        assert!(capacity.room_for("other", &large, LIMIT).await.is_ok());
        assert!(
            capacity
                .room_for("greedy", &full("{}"), LIMIT)
                .await
                .is_ok()
        );
        held.pop();
        assert!(capacity.room_for("greedy", &large, LIMIT).await.is_ok());
    }
}

//! Watches for the `FailedCreate` Events in which controllers quote a native denial.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::Relay;
use super::quote::Quote;
use crate::admission::report::events::{QuotedDenial, Relayed};
use crate::cluster::api::ApiError;
use crate::cluster::watch::{Watch, WatchError, WatchEvent};
use crate::controllers::runtime::{Controller, FailureLog, ReconcileError, Reconciled, Work};
use crate::k8s::pointer::text;
use crate::k8s::support::digest;

const EVENTS: &str = "/api/v1/events";
const FAILED_CREATES: &str = "/api/v1/events?fieldSelector=type%3DWarning,reason%3DFailedCreate";
/// Covers a change of leader. A controller that was denied before that will try again.
const CATCH_UP: SignedDuration = SignedDuration::from_mins(2);
const MAX_EVENTS: usize = 16_384;
/// The most denials that one change of an Event is believed to stand for.
const MAX_INCREASE: u64 = 100;

#[derive(Clone)]
pub(super) struct FailedCreateWatcher {
    relay: Arc<Relay>,
    /// The resourceVersion up to which every Event has been seen.
    position: Option<String>,
    counts: Counts,
    failures: Arc<FailureLog>,
}

impl Controller for FailedCreateWatcher {
    const NAME: &str = "failed-creates";
    const JOB: &str = "watch Events for the backstop's denials";
    const MIN_INTERVAL: Duration = Duration::from_secs(1);
    const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

    /// Lasts for one watch request.
    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let api = &self.relay.cluster.api;
        let list: Value = api.get(&format!("{EVENTS}?limit=1")).await?;
        let newest = text(&list, "/metadata/resourceVersion");
        // The server reads every Event for that list, and may be too slow. The watch works without.
        if self.position.is_none()
            && let Err(error) = self.catch_up().await
        {
            (self.failures).failed("list the backstop's recent denials", &error.into());
        }
        let outcome = self.follow(newest).await;
        if let Err(WatchError::Failed(_)) = outcome {
            self.position = None;
        }
        outcome.map_err(|error| ReconcileError::Other(error.to_string()))?;
        Ok(Some(Duration::ZERO))
    }
}

impl FailedCreateWatcher {
    pub(super) fn new(relay: Arc<Relay>) -> Self {
        Self {
            relay,
            position: None,
            counts: Counts::default(),
            failures: Arc::default(),
        }
    }

    /// These stay out of the metric, since another leader may have counted them.
    async fn catch_up(&mut self) -> Result<(), ApiError> {
        let relay = Arc::clone(&self.relay);
        let mut pages = relay.cluster.api.pages(FAILED_CREATES.to_owned());
        while let Some(page) = pages.next().await? {
            for event in page {
                if let Some((denial, _)) = self.new_denial(&event).await
                    && is_recent(&event, Timestamp::now())
                {
                    self.offer(denial);
                }
            }
        }
        Ok(())
    }

    async fn follow(&mut self, newest: &str) -> Result<(), WatchError> {
        let since = self.position.get_or_insert_with(|| newest.to_owned());
        let mut watch = Watch::of_objects(&self.relay.cluster.api, FAILED_CREATES, since);
        watch.open().await?;
        let mut was_quiet = true;
        while let Some(change) = watch.next_in_request().await? {
            match change {
                WatchEvent::Applied(event) => {
                    if let Some((denial, times)) = self.new_denial(&event).await {
                        self.relay.metrics.denied_natively(&denial.result, times);
                        self.offer(denial);
                    }
                }
                WatchEvent::Deleted(event) => self.counts.forget(&event),
                WatchEvent::Alive => {}
            }
            self.position = Some(watch.resource_version().to_owned());
            was_quiet = false;
        }
        // The server keeps no cache of Events, and so sends no bookmarks. From an old position it
        // would go through all the other Events again for each request, until that had expired.
        if was_quiet {
            self.position = Some(newest.to_owned());
        }
        Ok(())
    }

    /// With how often it has happened since the Event was last seen.
    async fn new_denial(&mut self, event: &Value) -> Option<(QuotedDenial, u64)> {
        let quote = Quote::in_event(event)?;
        let snapshot = self.relay.policies.current()?;
        let plan = self.relay.backstop.plan(Arc::clone(&snapshot)).await?;
        let denial = quote.denial(&snapshot.set, &self.relay.exclusions, &plan)?;
        let times = self.counts.increase(event);
        (times > 0).then_some((denial, times))
    }

    fn offer(&self, denial: QuotedDenial) {
        (self.relay.recorder.events).relay(&self.relay.metrics, Relayed::Quoted(Box::new(denial)));
    }
}

/// The count that each Event last had, by a digest of its uid.
#[derive(Clone, Default)]
pub(super) struct Counts(HashMap<u64, u64>);

impl Counts {
    /// 1 for an Event that is not known.
    pub(super) fn increase(&mut self, event: &Value) -> u64 {
        // Deletions that were missed would pile up.
        if self.0.len() >= MAX_EVENTS {
            self.0.clear();
        }
        let fields = ["/series/count", "/count"].into_iter();
        let count = fields.filter_map(|field| event.pointer(field)?.as_u64());
        let count = count.max().unwrap_or(1);
        match self.0.insert(Self::key(event), count) {
            Some(last) => count.saturating_sub(last).min(MAX_INCREASE),
            None => 1,
        }
    }

    fn forget(&mut self, event: &Value) {
        self.0.remove(&Self::key(event));
    }

    fn key(event: &Value) -> u64 {
        digest(text(event, "/metadata/uid"))
    }
}

/// A time far ahead does not count, or that Event would be relayed at every start.
pub(super) fn is_recent(event: &Value, now: Timestamp) -> bool {
    ["/series/lastObservedTime", "/lastTimestamp", "/eventTime"]
        .into_iter()
        .find_map(|field| text(event, field).parse().ok())
        .is_some_and(|last| now.duration_since(last).abs() < CATCH_UP)
}

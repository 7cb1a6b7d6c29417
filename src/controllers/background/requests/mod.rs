//! Runs the rules that need the request, on the replica that saw it.

mod confirm;
mod status;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use self::confirm::Evidence;
pub(crate) use self::status::RequestStatus;
use super::Reconciler;
use crate::admission::expiring_cache::ExpiringCache;
use crate::admission::pause::PauseSwitch;
use crate::admission::policies::Policies;
use crate::admission::rights::needs::with_advice;
use crate::admission::triggers::{TriggerRequest, Triggers};
use crate::cluster::api::Api;
use crate::controllers::runtime::{Controller, ReconcileError, Reconciled, Work};

/// How long after its review a write may take to be stored.
const STORED_WITHIN: Duration = Duration::from_secs(5);
const FIRST_WAIT: Duration = Duration::from_millis(20);
/// About a minute, with the back-off.
const MAX_ATTEMPTS: u32 = 8;

pub(crate) struct Requests {
    api: Api,
    policies: Arc<Policies>,
    pause: Arc<PauseSwitch>,
    triggers: Arc<Triggers>,
    reconciler: Arc<Reconciler>,
    /// The server reviews a write again when it loses a race, and clients repeat a refused one.
    confirmed: ExpiringCache<u64, ()>,
}

impl Requests {
    pub(crate) fn new(
        api: Api,
        policies: Arc<Policies>,
        pause: Arc<PauseSwitch>,
        triggers: Arc<Triggers>,
        reconciler: Arc<Reconciler>,
    ) -> Self {
        let confirmed = ExpiringCache::new(1024);
        Self {
            api,
            policies,
            pause,
            triggers,
            reconciler,
            confirmed,
        }
    }

    async fn perform(&self, item: &mut TriggerRequest) -> Reconciled {
        let Some(snapshot) = self
            .policies
            .current()
            .filter(|_| self.pause.current().is_none())
        else {
            return Ok(None);
        };
        if let Some(path) = &item.unconfirmed {
            let age = Timestamp::now().duration_since(item.seen).unsigned_abs();
            let live = self.api.find(path).await;
            let live = live.map_err(|error| with_advice(error, item.policies.first()))?;
            match confirm::evidence(&item.request, item.seen, live.as_ref()) {
                Evidence::Stored(write) if self.confirmed.get(&write).is_some() => return Ok(None),
                Evidence::Stored(write) => self.confirmed.insert(write, (), STORED_WITHIN * 2),
                Evidence::NotYet if age < STORED_WITHIN => {
                    return Ok(Some(age.max(FIRST_WAIT).min(STORED_WITHIN - age)));
                }
                Evidence::NotYet | Evidence::Never => {
                    self.triggers.metrics.trigger_request("not_stored");
                    return Ok(None);
                }
            }
            item.unconfirmed = None;
        }
        let is_held = self.reconciler.perform_request(item, &snapshot).await?;
        let outcome = if is_held { "held" } else { "performed" };
        self.triggers.metrics.trigger_request(outcome);
        Ok(None)
    }
}

impl Controller<u64, TriggerRequest> for Requests {
    const NAME: &str = "requests";
    const JOB: &str = "run the rules that a request fires";
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

    async fn reconcile(&mut self, work: &mut Work<u64, TriggerRequest>) -> Reconciled {
        let Some(item) = work.items.front_mut() else {
            return Ok(None);
        };
        match self.perform(item).await {
            Err(error) if work.failures + 1 >= MAX_ATTEMPTS => {
                self.triggers.give_up(item, &error.to_string());
                work.items.clear();
                Err(error)
            }
            outcome => outcome,
        }
    }

    fn retries(&self, work: &Work<u64, TriggerRequest>, _: &ReconcileError) -> bool {
        !work.items.is_empty()
    }
}

//! Ends exceptions and partial pauses on time. The API server's admission has no clock, so the
//! native policies and the webhook's match conditions follow only when the set is replaced.

use std::sync::Arc;
use std::time::Duration;

use crate::admission::policies::Policies;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};

/// In case the clock is set meanwhile.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(crate) struct Expiry(pub(crate) Arc<Policies>);

impl Controller for Expiry {
    const NAME: &str = "expiry";
    const JOB: &str = "end exceptions and pauses on time";

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::policy_set(&self.0)]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        Ok(self.0.lapse().map(|left| left.min(LONGEST_WAIT)))
    }
}

//! Decides whether the validating native policies deny, or stand by for the webhook.

use std::time::Duration;

use tokio::time::Instant;

use crate::admission::backstop::duty::{SharedDuty, WebhookDuty};

/// How long a webhook that has failed must work before it takes over again.
const HOLD_DOWN: Duration = Duration::from_secs(15);
/// How long a new leader waits for the first canary before the native policies deny.
const FIRST_CANARY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum WebhookHealth {
    Live,
    /// The canary has yet to tell.
    Unknown,
    /// Also where there is no webhook.
    Failed,
}

#[derive(Clone)]
pub(super) struct Standby {
    pub(super) stands_by: bool,
    began: Instant,
    /// Since when it has been live, if it has failed before.
    recovered: Option<Instant>,
    has_failed: bool,
}

impl Standby {
    /// `stands_by` is how the last leader left it.
    pub(super) fn new(stands_by: bool) -> Self {
        Self {
            stands_by,
            began: Instant::now(),
            recovered: None,
            has_failed: false,
        }
    }

    /// Returns whether time alone may change the answer.
    pub(super) fn decide(&mut self, health: WebhookHealth, duty: &SharedDuty) -> bool {
        self.has_failed |= health == WebhookHealth::Failed;
        self.recovered.take_if(|_| health != WebhookHealth::Live);
        self.stands_by = match health {
            WebhookHealth::Failed => false,
            WebhookHealth::Unknown => self.stands_by && self.began.elapsed() < FIRST_CANARY,
            WebhookHealth::Live if self.stands_by => {
                duty.get().webhook != WebhookDuty::Partial || self.began.elapsed() < FIRST_CANARY
            }
            WebhookHealth::Live => {
                let since = self.recovered.get_or_insert_with(Instant::now);
                (!self.has_failed || since.elapsed() >= HOLD_DOWN) && duty.relieve_natives()
            }
        };
        match health {
            WebhookHealth::Failed => false,
            _ if self.stands_by => self.began.elapsed() < FIRST_CANARY,
            _ => health == WebhookHealth::Live,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::WebhookHealth::{Failed, Live, Unknown};
    use super::*;

    async fn after(
        seconds: u64,
        standby: &mut Standby,
        health: WebhookHealth,
        duty: &SharedDuty,
    ) -> bool {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        standby.decide(health, duty);
        standby.stands_by
    }

    #[tokio::test(start_paused = true)]
    async fn a_webhook_that_keeps_failing_never_takes_over() {
        let (mut standby, duty) = (Standby::new(true), SharedDuty::default());
        duty.registered(true);
        assert!(after(5, &mut standby, Live, &duty).await);
        for _ in 0..5 {
            assert!(!after(1, &mut standby, Failed, &duty).await);
            assert!(!after(1, &mut standby, Live, &duty).await);
            assert!(!after(10, &mut standby, Live, &duty).await);
        }
        assert!(after(5, &mut standby, Live, &duty).await);
        duty.registered(false);
        assert!(!after(0, &mut standby, Live, &duty).await);
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_leader_waits_only_briefly_for_the_canary() {
        let (mut standby, duty) = (Standby::new(true), SharedDuty::default());
        assert!(after(1, &mut standby, Unknown, &duty).await);
        assert!(!after(1, &mut standby, Unknown, &duty).await);
        assert!(!after(0, &mut Standby::new(false), Live, &duty).await);
    }
}

//! How a replica learns what the leader has registered.

use std::sync::Arc;
use std::time::Duration;

use crate::admission::webhook::Webhook;
use crate::admission::webhook::callers::Callers;
use crate::cluster::api::Api;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};

/// For a follower, whose proxy must know as well as the leader's if the webhook is live.
#[derive(Clone)]
pub(crate) struct FailureReader(pub(crate) Api, pub(crate) Arc<Webhook>);

impl Controller for FailureReader {
    const NAME: &str = "registration-follower";
    const JOB: &str = "read the ConfigMap kubegate-webhook";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Self(api, webhook) = self;
        let found = super::failure(webhook).read(api).await;
        // When in doubt it counts as live: that can delay a write, but not mutate it twice.
        webhook.change(|state| state.registration_error = found.as_ref().ok().cloned().flatten());
        found?;
        Ok(Some(Duration::from_secs(2)))
    }
}

/// Reads the secret paths when an unknown one is called, and now and then.
pub(crate) struct PathReader(pub(crate) Arc<Callers>);

impl Controller for PathReader {
    const NAME: &str = "webhook-paths";
    const JOB: &str =
        "read the webhook's registration, so only the paths already known are answered";
    /// However many strangers call.
    const MIN_INTERVAL: Duration = Duration::from_millis(250);

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.0.refreshes_wanted())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        self.0.refresh().await?;
        Ok(Some(Duration::from_secs(10)))
    }
}

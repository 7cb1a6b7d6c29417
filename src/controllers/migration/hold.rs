//! Holds a first start back while it would deny writes for want of running a rule.
//!
//! A held replica has no policies in force. So it is not ready, does not stand for leader, and
//! registers nothing.

use std::sync::Arc;
use std::time::Duration;

use tracing::{error, info};

use super::{Migration, REMIND, compatibility};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned;
use crate::controllers::coverage::Coverage;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::admission::VALIDATING;
use crate::k8s::support::Reminder;

const RECHECK: Duration = Duration::from_secs(2);

pub(crate) const WAYS_ON: &str = "To go on, leave those policies out (--policy-selector, Helm value \
    policySelector), only observe (--observe, observe=true), change the policies, or accept the \
    denials (--accept-unrunnable, acceptUnrunnable=true)";

pub(super) struct FirstStartHold {
    migration: Arc<Migration>,
    is_released: bool,
    told: Reminder<Vec<String>>,
}

impl FirstStartHold {
    pub(super) fn new(migration: Arc<Migration>) -> Self {
        migration.policies.hold();
        Self {
            migration,
            is_released: false,
            told: Reminder::new(REMIND),
        }
    }
}

impl Controller for FirstStartHold {
    const NAME: &str = "first-start";
    const JOB: &str = "tell whether this is a first start";

    /// Once every kind has been listed, the timer takes over.
    fn triggers(&self) -> Vec<Trigger> {
        let policies = Arc::clone(&self.migration.policies);
        let changes = triggers::changes(policies.changes());
        vec![triggers::distinct(changes, move || policies.are_listed())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let migration = &*self.migration;
        let Some(policies) = migration.policies.listed().filter(|_| !self.is_released) else {
            return Ok(None);
        };
        let denials = compatibility::denials(&policies, &migration.settings.allowed_services);
        if !denials.is_empty()
            && !has_enforced(&migration.cluster.api, &migration.namespace).await?
        {
            if self.told.is_due(denials.clone()) {
                tell(migration, &denials);
            }
            return Ok(Some(RECHECK));
        }
        if !migration.policies.reasons_for_hold().is_empty() {
            info!("nothing holds the first start back any more");
        }
        migration.policies.release();
        migration.metrics.first_start_held(false);
        self.is_released = true;
        Ok(None)
    }
}

fn tell(migration: &Migration, denials: &[String]) {
    migration.policies.held_by(denials);
    migration.metrics.first_start_held(true);
    for denial in denials {
        error!("{denial}");
    }
    let summary = format!(
        "kubegate holds its first start back and enforces nothing, because rules that it cannot run \
         would deny writes. {WAYS_ON}. `kubegate doctor` lists them"
    );
    error!("{summary}");
    let note = format!("{summary}: {}", denials.join("; "));
    migration.warning_event("FirstStartHeld", &note);
}

/// Either sign is enough: a recovery deletes the registration, and anybody may delete the record.
async fn has_enforced(api: &Api, namespace: &str) -> Result<bool, ApiError> {
    let is_registered = match owned::list(api, VALIDATING, namespace).await {
        Ok(found) => !found.is_empty(),
        // Then it could not have registered either.
        Err(error) if error.code() == Some(403) => false,
        Err(error) => return Err(error),
    };
    Ok(is_registered || Coverage::shows_enforcement(api, namespace).await?)
}

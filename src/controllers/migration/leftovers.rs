//! Says so when the API server enforces something of ours that the leader does not keep in step.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::{debug, error};

use super::{Migration, REMIND};
use crate::cluster::owned;
use crate::controllers::pause::registrations::Registration;
use crate::controllers::runtime::{Controller, Reconciled, Work};
use crate::k8s::pointer::text;

/// For a leader whose flags leave that registration off.
#[derive(Clone)]
pub(crate) struct Leftovers(pub(crate) Arc<Migration>, pub(crate) Registration);

impl Controller for Leftovers {
    const NAME: &str = "leftovers";
    const JOB: &str = "look for what another run registered";

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Self(migration, registration) = self;
        let (what, advice) = match registration {
            Registration::Webhook => (
                "webhook configurations",
                "--webhook-service or --webhook-url, or run `kubegate unregister`",
            ),
            Registration::Backstop => (
                "native policies",
                "--backstop to keep them in step, or with --remove-backstop",
            ),
        };
        let mut names = BTreeSet::new();
        for &collection in registration.collections() {
            match owned::list(&migration.cluster.api, collection, &migration.namespace).await {
                Ok(found) => {
                    names.extend(found.iter().map(|it| text(it, "/metadata/name").to_owned()))
                }
                // An installation that never had them need not have the right to look.
                Err(error) => debug!(%error, "cannot look for {what} from another run"),
            }
        }
        if !names.is_empty() {
            let note = format!(
                "{what} from another run are still in force, and no longer follow the policies. \
                 Start kubegate with {advice}. They are: {}",
                Vec::from_iter(names).join(", ")
            );
            error!("{note}");
            migration.warning_event("StaleEnforcement", &note);
        }
        Ok(Some(REMIND))
    }
}

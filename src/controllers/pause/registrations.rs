//! Suspends what the API server enforces on our behalf: the webhook and the backstop.
//!
//! They are edited in place and only ever loosened, so this needs no leader and no policies, and
//! replicas cannot fight over it. The leader writes them anew when the pause is over.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use crate::admission::webhook::{Webhook, canary};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned;
use crate::controllers::runtime::{Controller, Reconciled, Work};
use crate::k8s::admission::{
    BINDINGS, MUTATING, MUTATIONS, VALIDATING, is_optional, matching_nothing,
};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};

const MARK: &str = "kubegate.io/paused";
/// All that a write can lose to a webhook that is kept for its warning.
const TIMEOUT_SECONDS: u8 = 2;
const INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Registration {
    Webhook,
    Backstop,
}

/// How many of a registration's objects are in each state.
#[derive(Clone, Copy, Default)]
pub(crate) struct Count {
    pub(crate) enforcing: usize,
    pub(crate) suspended: usize,
}

impl Registration {
    pub(crate) const ALL: [Self; 2] = [Self::Webhook, Self::Backstop];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Webhook => "webhook",
            Self::Backstop => "backstop",
        }
    }

    /// Validation comes first, or it would deny what a mutation no longer repairs.
    pub(crate) fn collections(self) -> &'static [Collection<'static>] {
        match self {
            Self::Webhook => &[VALIDATING, MUTATING],
            Self::Backstop => const { &[BINDINGS, MUTATIONS[0][1], MUTATIONS[1][1]] },
        }
    }

    async fn objects(
        self,
        api: &Api,
        namespace: &str,
    ) -> Result<Vec<(Collection<'static>, Value)>, ApiError> {
        let mut found = Vec::new();
        for &collection in self.collections() {
            let objects = owned::list(api, collection, namespace).await?;
            found.extend(objects.into_iter().map(|object| (collection, object)));
        }
        let canary = canary::configuration_name(namespace);
        found.retain(|(_, object)| text(object, "/metadata/name") != canary);
        Ok(found)
    }

    pub(crate) async fn count(self, api: &Api, namespace: &str) -> Result<Count, ApiError> {
        let objects = self.objects(api, namespace).await?;
        let is_marked = |object: &Value| {
            (object.pointer("/metadata/annotations")).is_some_and(|all| all.get(MARK).is_some())
        };
        let suspended = objects.iter().filter(|(_, it)| is_marked(it)).count();
        Ok(Count {
            enforcing: objects.len() - suspended,
            suspended,
        })
    }

    /// With `warns`, the validating webhook is still called. An object that another writer has just
    /// changed is left for the next call.
    pub(crate) async fn suspend(
        self,
        api: &Api,
        namespace: &str,
        warns: bool,
    ) -> Result<(), ApiError> {
        let mut outcome = Ok(());
        for (collection, found) in self.objects(api, namespace).await? {
            let mut object = found.clone();
            match self {
                Self::Webhook => loosen(
                    &mut object,
                    warns && collection.resource == VALIDATING.resource,
                ),
                // A mutating policy has no way to warn.
                Self::Backstop if is_optional(collection) => {
                    json_patch::merge(&mut object, &json!({"spec": matching_nothing()}));
                }
                Self::Backstop => {
                    json_patch::merge(
                        &mut object,
                        &json!({"spec": {"validationActions": ["Warn"]}}),
                    );
                }
            }
            json_patch::merge(
                &mut object,
                &json!({"metadata": {"annotations": {MARK: "true"}}}),
            );
            let path = collection.item(text(&found, "/metadata/name"));
            if object != found
                && let Err(error) = api.send::<Value>(Method::PUT, &path, Some(&object)).await
                && !matches!(error.code(), Some(404 | 409))
            {
                outcome = Err(error);
            }
        }
        outcome
    }
}

/// The rules stay, since what is registered is all that returns while the canary fails.
fn loosen(configuration: &mut Value, is_called: bool) {
    let never = json!({"name": "not-paused", "expression": "false"});
    let hooks = configuration
        .get_mut("webhooks")
        .and_then(Value::as_array_mut);
    for hook in hooks.into_iter().flatten() {
        let mut conditions = items(hook, "/matchConditions").to_vec();
        if !is_called && !conditions.contains(&never) {
            conditions.push(never.clone());
        }
        let conditions = Some(conditions).filter(|all| !all.is_empty());
        let loose = json!({"failurePolicy": "Ignore", "timeoutSeconds": TIMEOUT_SECONDS, "matchConditions": conditions});
        json_patch::merge(hook, &loose);
    }
}

/// What every replica runs during a pause, for each registration that it has.
#[derive(Clone)]
pub(crate) struct Suspender {
    pub(crate) api: Api,
    pub(crate) namespace: String,
    pub(crate) registration: Registration,
    pub(crate) webhook: Option<Arc<Webhook>>,
}

impl Controller for Suspender {
    const NAME: &str = "suspension";
    const JOB: &str = "suspend what the API server enforces for us";
    const BACK_OFF: (Duration, Duration) = (INTERVAL, INTERVAL);

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let warns = !self.webhook.as_deref().is_some_and(Webhook::is_cut_off);
        (self.registration.suspend(&self.api, &self.namespace, warns)).await?;
        Ok(Some(INTERVAL))
    }
}

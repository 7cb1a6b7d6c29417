//! Keeps the webhook registered for what the policies match, and says on each policy if it works.
//!
//! Nothing is added while the canary fails, since every matching write would wait out a timeout.
//! What is already registered stays: then each policy's `failurePolicy` decides.

use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::{debug, warn};

use super::canary::Reach;
use super::{State, Webhook, configuration, interest};
use crate::cluster::admission::{MUTATING, VALIDATING};
use crate::cluster::api::{ApiError, text};
use crate::cluster::catalog::Followed;
use crate::cluster::notes::Note;
use crate::cluster::owned::Owned;
use crate::cluster::policies::Snapshot;
use crate::cluster::policies::status::Condition;
use crate::gate::Gate;
use crate::policy::Phase;

const PATH: &str = "webhook";
/// The time that the server usually takes to act on a changed registration.
const SERVER_LAG: Duration = Duration::from_millis(300);
/// Gathers a burst of changes, and slows a fight with another controller.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
const RESYNC: Duration = Duration::from_secs(30);
const OBSERVE: Duration = Duration::from_secs(2);

struct Registrar<'a> {
    gate: &'a Gate,
    webhook: &'a Webhook,
    validating: Owned,
    mutating: Owned,
    catalog: Followed,
}

/// Where the leader tells the other replicas why it cannot register.
fn failure(webhook: &Webhook) -> Note<'_> {
    Note {
        namespace: &webhook.namespace,
        name: "kubegate-webhook",
        key: "registrationError",
    }
}

/// Stands in for `maintain` on a follower, whose proxy must know as well if the webhook is live.
pub(crate) async fn observe(gate: &Gate, webhook: &Webhook) {
    loop {
        // When in doubt it counts as live: that can delay a write, but not mutate it twice.
        let error = failure(webhook)
            .read(&gate.cluster.api)
            .await
            .unwrap_or_default();
        webhook.change(|state| state.registration_error = error);
        tokio::time::sleep(OBSERVE).await;
    }
}

pub(crate) async fn maintain(gate: &Gate, webhook: &Webhook) {
    let owned = |collection| Owned::new(gate.cluster.api.clone(), collection, &webhook.namespace);
    let mut registrar = Registrar {
        gate,
        webhook,
        validating: owned(VALIDATING),
        mutating: owned(MUTATING),
        catalog: Followed::new(&gate.cluster),
    };
    let mut states = webhook.state.subscribe();
    let mut certificates = webhook.serving.changes();
    gate.policies.expect_path(PATH);
    loop {
        let (as_of, snapshot) = (Instant::now(), gate.policies.current());
        let mut error = None;
        if let Some(snapshot) = &snapshot {
            let reach = states.borrow_and_update().reach.clone();
            error = registrar
                .sync(snapshot, &reach)
                .await
                .err()
                .map(|e| e.to_string());
            if webhook.change(|state| state.registration_error.clone_from(&error))
                && let Some(error) = &error
            {
                warn!(error, "cannot register the webhook");
            }
            registrar.tell_policies(snapshot);
            if reach != Reach::Unasked {
                gate.policies.installed(PATH, as_of, SERVER_LAG);
            }
            // The heartbeat warns of the same causes.
            if let Err(error) = failure(webhook)
                .keep(&gate.cluster.api, error.as_deref())
                .await
            {
                debug!(%error, "cannot tell the other replicas about the registration");
            }
        }
        tokio::time::sleep(PAUSE).await;
        tokio::select! {
            () = gate.policies.replaced(snapshot.as_ref()) => {}
            _ = states.changed() => {}
            () = registrar.catalog.changed() => {}
            _ = certificates.changed() => {}
            () = registrar.validating.disturbed() => {}
            () = registrar.mutating.disturbed() => {}
            () = tokio::time::sleep(if error.is_some() { RETRY } else { RESYNC }) => {}
        }
    }
}

impl Registrar<'_> {
    async fn sync(&mut self, snapshot: &Snapshot, reach: &Reach) -> Result<(), ApiError> {
        let (gate, webhook) = (self.gate, self.webhook);
        let catalog = self.catalog.get().await?;
        let is_reachable = *reach == Reach::Reachable;
        let mut failures = Vec::new();
        // Mutation first, or validation would for a moment deny what a mutation would have repaired.
        for (phase, owned) in [
            (Phase::Mutate, &mut self.mutating),
            (Phase::Validate, &mut self.validating),
        ] {
            let found = owned.list().await?;
            let registered: Option<&Value> = found
                .iter()
                .find(|object| text(object, "/metadata/name") == webhook.name());
            let mut wanted =
                Vec::from_iter((phase == Phase::Validate).then(|| webhook.canary_configuration()));
            if is_reachable || registered.is_some() {
                let mut interests = interest::of(&snapshot.set, &gate.exclusions, catalog, phase);
                interests.retain(|i| {
                    is_reachable
                        || registered.is_some_and(|stored| configuration::covers(stored, i))
                });
                let is_served = |source: &(&str, &str)| {
                    (catalog.iter()).any(|served| (&*served.group, &*served.resource) == *source)
                };
                let sources = gate.recorder.links.sources().filter(is_served);
                let sources = Vec::from_iter(sources.filter(|_| is_reachable));
                wanted.push(webhook.configuration(phase, &interests, &gate.exclusions, &sources));
            }
            failures.extend(owned.sync(&found, wanted).await);
        }
        failures.pop().map_or(Ok(()), |(_, error)| Err(error))
    }

    fn tell_policies(&self, snapshot: &Snapshot) {
        let State {
            reach,
            registration_error,
        } = self.webhook.state.borrow().clone();
        let (holds, reason, message) =
            match (registration_error, reach.problem(self.webhook.port())) {
                (Some(error), _) => (
                    false,
                    "NotRegistered",
                    format!("kubegate cannot register the webhook: {error}"),
                ),
                (None, Some(_)) if reach == Reach::Unasked => (
                    false,
                    "NotProven",
                    "the canary has not arrived yet".to_owned(),
                ),
                (None, Some(problem)) => (false, "Unreachable", problem),
                (None, None) => (
                    true,
                    "Reachable",
                    "the webhook judges writes that go around the proxy".to_owned(),
                ),
            };
        let condition = Condition {
            kind: "WebhookReachable",
            holds,
            reason,
            message,
        };
        let affected = snapshot
            .set
            .policies()
            .iter()
            .filter(|policy| policy.admission());
        self.gate.policies.set_conditions(
            PATH,
            affected
                .map(|policy| (policy.key().clone(), condition.clone()))
                .collect(),
        );
    }
}

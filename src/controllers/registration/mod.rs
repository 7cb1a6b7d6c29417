//! Keeps the webhook registered for what the policies match, and says on each policy if it works.
//!
//! Nothing is added while the canary fails, since every matching write would wait out a timeout.
//! What is already registered stays: then each policy's `failurePolicy` decides. For the same
//! reason, it moves to another address only once the canary has arrived there.

pub(crate) mod canary_loop;
mod configuration;
mod interest;

use std::time::{Duration, Instant};

use serde_json::Value;
use tracing::{debug, warn};

use crate::admission::policies::{Condition, Policies, Snapshot};
use crate::admission::report::Links;
use crate::admission::webhook::canary::{self, Reach};
use crate::admission::webhook::route::Seed;
use crate::admission::webhook::{State, Webhook};
use crate::cluster::Cluster;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::Followed;
use crate::cluster::notes::Note;
use crate::cluster::owned::Owned;
use crate::engine::Exclusions;
use crate::k8s::admission::{MUTATING, VALIDATING};
use crate::k8s::pointer::{items, text};
use crate::policy::Phase;

const PATH: &str = "webhook";
/// The time that the server usually takes to act on a changed registration.
const SERVER_LAG: Duration = Duration::from_millis(300);
/// Gathers a burst of changes, and slows a fight with another controller.
const PAUSE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
const RESYNC: Duration = Duration::from_secs(30);
const OBSERVE: Duration = Duration::from_secs(2);
/// Bounds the use of a secret that the server quoted when a single call failed.
const SECRET_LIFETIME: Duration = Duration::from_secs(300);

/// What the registration is made from.
#[derive(Clone, Copy)]
pub(crate) struct Sources<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) policies: &'a Policies,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) links: &'a Links,
}

struct Registrar<'a> {
    from: Sources<'a>,
    webhook: &'a Webhook,
    validating: Owned,
    mutating: Owned,
    catalog: Followed,
    /// With the time that it was made.
    seed: (Seed, Instant),
    last_reach: Reach,
    /// When we first registered the canary.
    canary_since: Option<Instant>,
    /// Whether the registration still has another address than ours.
    is_elsewhere: bool,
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
pub(crate) async fn observe(api: &Api, webhook: &Webhook) {
    loop {
        // When in doubt it counts as live: that can delay a write, but not mutate it twice.
        let error = failure(webhook).read(api).await.unwrap_or_default();
        webhook.change(|state| state.registration_error = error);
        tokio::time::sleep(OBSERVE).await;
    }
}

pub(crate) async fn maintain(from: Sources<'_>, webhook: &Webhook) {
    let owned = |collection| Owned::new(from.cluster.api.clone(), collection, &webhook.namespace);
    let mut registrar = Registrar {
        from,
        webhook,
        validating: owned(VALIDATING),
        mutating: owned(MUTATING),
        catalog: Followed::new(from.cluster),
        seed: (Seed::random(), Instant::now()),
        last_reach: Reach::Unasked,
        canary_since: None,
        is_elsewhere: false,
    };
    let mut states = webhook.state.subscribe();
    let mut certificates = webhook.serving.changes();
    from.policies.expect_path(PATH);
    loop {
        let (as_of, snapshot) = (Instant::now(), from.policies.current());
        let mut error = None;
        if let Some(snapshot) = &snapshot {
            let reach = states.borrow_and_update().reach.clone();
            error = registrar
                .sync(snapshot, &reach)
                .await
                .err()
                .map(|error| error.to_string());
            if webhook.change(|state| state.registration_error.clone_from(&error))
                && let Some(error) = &error
            {
                warn!(error, "cannot register the webhook");
            }
            registrar.tell_policies(snapshot);
            if reach != Reach::Unasked {
                from.policies.installed(PATH, as_of, SERVER_LAG);
            }
            // The heartbeat warns of the same causes.
            if let Err(error) = failure(webhook)
                .keep(&from.cluster.api, error.as_deref())
                .await
            {
                debug!(%error, "cannot tell the other replicas about the registration");
            }
        }
        tokio::time::sleep(PAUSE).await;
        let is_unsettled = error.is_some() || registrar.is_elsewhere;
        tokio::select! {
            () = from.policies.replaced(snapshot.as_ref()) => {}
            _ = states.changed() => {}
            () = registrar.catalog.changed() => {}
            _ = certificates.changed() => {}
            () = registrar.validating.disturbed() => {}
            () = registrar.mutating.disturbed() => {}
            () = tokio::time::sleep(if is_unsettled { RETRY } else { RESYNC }) => {}
        }
    }
}

impl Registrar<'_> {
    /// While calls failed, the server quoted the secrets to writers, and controllers put them in Events.
    fn renew_secrets(&mut self, reach: &Reach) {
        let has_recovered = *reach == Reach::Reachable
            && matches!(self.last_reach, Reach::Unreachable(_) | Reach::Untested(_));
        if has_recovered || self.seed.1.elapsed() > SECRET_LIFETIME {
            self.seed = (Seed::random(), Instant::now());
        }
        self.last_reach = reach.clone();
    }

    /// The known reach may be that of the last leader's address, so the canary is sent anew.
    async fn is_own_address_proven(&self) -> bool {
        self.canary_since
            .is_some_and(|since| since.elapsed() >= RETRY)
            && canary::send(&self.from.cluster.api, &self.webhook.namespace).await
                == Reach::Reachable
    }

    async fn sync(&mut self, snapshot: &Snapshot, reach: &Reach) -> Result<(), ApiError> {
        let (from, webhook) = (self.from, self.webhook);
        self.renew_secrets(reach);
        let (mutating, validating) = (self.mutating.list().await?, self.validating.list().await?);
        let is_main = |object: &&Value| text(object, "/metadata/name") == webhook.name();
        let would_move = (mutating.iter().chain(&validating).filter(is_main))
            .flat_map(|stored| items(stored, "/webhooks"))
            .any(|hook| !webhook.is_called_by(hook));
        self.is_elsewhere =
            would_move && !(*reach == Reach::Reachable && self.is_own_address_proven().await);
        let is_reachable = *reach == Reach::Reachable && !self.is_elsewhere;
        let (catalog, seed) = (self.catalog.get().await?, &self.seed.0);
        let mut failures = Vec::new();
        // Mutation first, or validation would for a moment deny what a mutation would have repaired.
        for (phase, owned, found) in [
            (Phase::Mutate, &mut self.mutating, mutating),
            (Phase::Validate, &mut self.validating, validating),
        ] {
            let registered = found.iter().find(is_main);
            let mut wanted = Vec::from_iter(
                (phase == Phase::Validate).then(|| webhook.canary_configuration(seed)),
            );
            if is_reachable || registered.is_some() {
                let mut interests = interest::of(&snapshot.set, from.exclusions, catalog, phase);
                interests.retain(|i| {
                    is_reachable
                        || registered.is_some_and(|stored| configuration::covers(stored, i))
                });
                let is_served = |source: &(&str, &str)| {
                    (catalog.iter()).any(|served| (&*served.group, &*served.resource) == *source)
                };
                let sources = from.links.sources().filter(is_served);
                let sources = Vec::from_iter(sources.filter(|_| is_reachable));
                let mut main =
                    webhook.configuration(seed, phase, &interests, from.exclusions, &sources);
                if let Some(stored) = registered.filter(|_| self.is_elsewhere) {
                    configuration::keep_address(&mut main, stored);
                }
                wanted.push(main);
            }
            failures.extend(owned.sync(&found, wanted).await);
        }
        let canary = canary::configuration_name(&webhook.namespace);
        if failures.iter().all(|(name, _)| *name != canary) {
            self.canary_since.get_or_insert_with(Instant::now);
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
        self.from.policies.set_conditions(
            PATH,
            affected
                .map(|policy| (policy.key().clone(), condition.clone()))
                .collect(),
        );
    }
}

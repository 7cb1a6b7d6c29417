//! How a request that passes both the proxy and the webhook is taken once.
//!
//! A token's request cannot be marked, and the two may be different replicas. So the proxy leaves
//! it to the webhook, once it has seen the webhook registered for the rules in force.

use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep, sleep_until};

use super::Triggers;
use crate::admission::policies::Policies;
use crate::admission::webhook::{self, Webhook};
use crate::cluster::api::Api;
use crate::k8s::admission::VALIDATING;
use crate::k8s::attributes::Target;
use crate::k8s::pointer::{items, text};
use crate::k8s::support::locked;
use crate::policy::PolicySet;

pub(crate) const HOOK: &str = "triggers.kubegate.io";
/// On the registration: the [`digest`] of the rules that it serves.
pub(crate) const DIGEST: &str = "kubegate.io/triggers";
/// The time that the server usually takes to act on a changed registration.
const SERVER_LAG: Duration = Duration::from_millis(300);
/// The registration trails a policy by about a second.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);
const LIFETIME: Duration = Duration::from_secs(10);

pub(crate) fn digest(set: &PolicySet) -> String {
    let mut hash = Sha256::new();
    for it in set.background_rules().filter(|it| it.rule.takes_requests()) {
        hash.update(format!(
            "{} {}\n",
            it.policy.key(),
            it.rule.background.digest
        ));
    }
    hex::encode(hash.finalize())
}

#[derive(Default)]
pub(super) struct Registration(Mutex<Option<Seen>>);

#[derive(Clone)]
struct Seen {
    /// Of the rules that were in force.
    digest: String,
    /// The webhook's rules. Null if it was not registered in time.
    rules: Value,
    since: Instant,
    read: Instant,
}

impl Triggers {
    /// Whether the API server will tell the webhook of an unmarked request. Just after a change of
    /// the rules, this waits for the registration to follow.
    pub(crate) async fn is_left_to(
        &self,
        webhook: &Webhook,
        (api, policies): (&Api, &Policies),
        target: &Target,
    ) -> bool {
        if !webhook::is_called_for(&target.group) {
            return false;
        }
        let deadline = Instant::now() + PATIENCE;
        let seen = loop {
            let Some(snapshot) = policies.current().filter(|_| webhook.is_live()) else {
                return false;
            };
            let digest = digest(&snapshot.set);
            let last = locked(&self.registration.0)
                .clone()
                .filter(|it| it.digest == digest);
            if let Some(last) = last.clone().filter(|it| it.read.elapsed() < LIFETIME) {
                break last;
            }
            let rules = registered_rules(api, webhook, &digest).await;
            let read = Instant::now();
            if !rules.is_null() || read >= deadline {
                let since = last
                    .filter(|it| it.rules == rules)
                    .map_or(read, |it| it.since);
                let seen = Seen {
                    digest,
                    rules,
                    since,
                    read,
                };
                break locked(&self.registration.0).insert(seen).clone();
            }
            sleep(POLL).await;
        };
        sleep_until(seen.since + SERVER_LAG).await;
        let resource = format!("{}/{}", target.resource, target.subresource);
        items(&seen.rules, "").iter().any(|rule| {
            let lists = |list, wanted: &str| items(rule, list).iter().any(|it| it == wanted);
            lists("/apiGroups", &target.group)
                && lists("/resources", resource.trim_end_matches('/'))
                && lists("/operations", target.operation.as_str())
        })
    }
}

/// Null unless the registration is for the rules with this digest.
async fn registered_rules(api: &Api, webhook: &Webhook, digest: &str) -> Value {
    let stored: Value = api
        .get(&VALIDATING.item(&webhook.name()))
        .await
        .unwrap_or_default();
    let annotation = format!("/metadata/annotations/{}", DIGEST.replace('/', "~1"));
    let hook = (items(&stored, "/webhooks").iter()).find(|it| text(it, "/name") == HOOK);
    let rules = hook
        .filter(|_| text(&stored, &annotation) == digest)
        .and_then(|it| it.get("rules"));
    rules.cloned().unwrap_or_default()
}

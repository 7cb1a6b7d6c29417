//! How a request that passes both the proxy and the webhook is taken once.
//!
//! A token's request cannot be marked, and the two may be different replicas. So the proxy leaves
//! it to the webhook, once it has seen the webhook registered for the rules in force.

use std::time::Duration;

use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::Triggers;
use crate::admission::policies::Policies;
use crate::admission::webhook::{self, REGISTRATION_LAG, Webhook};
use crate::cluster::api::Api;
use crate::k8s::admission::VALIDATING;
use crate::k8s::attributes::Target;
use crate::k8s::pointer::{items, text};
use crate::policy::PolicySet;

pub(crate) const HOOK: &str = "triggers.kubegate.io";
/// On the registration: the [`digest`] of the rules that it serves.
pub(crate) const DIGEST: &str = "kubegate.io/triggers";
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

impl Registration {
    /// One caller at a time reads the registration, and the others take what it found.
    async fn follow<F: Future<Output = Value>>(
        &self,
        in_force: impl Fn() -> Option<String>,
        registered: impl Fn(String) -> F,
    ) -> Option<Seen> {
        let deadline = Instant::now() + PATIENCE;
        let mut known = self.0.lock().await;
        loop {
            let digest = in_force()?;
            let last = known.clone().filter(|it| it.digest == digest);
            if last.as_ref().is_some_and(|it| it.read.elapsed() < LIFETIME) {
                return last;
            }
            let rules = registered(digest.clone()).await;
            let read = Instant::now();
            // Also if it is still missing, since that has been waited for once.
            let same = last.filter(|it| it.rules == rules);
            if same.is_some() || !rules.is_null() || read >= deadline {
                let since = same.map_or(read, |it| it.since);
                return Some(
                    known
                        .insert(Seen {
                            digest,
                            rules,
                            since,
                            read,
                        })
                        .clone(),
                );
            }
            sleep(POLL).await;
        }
    }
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
        let in_force = || {
            Some(digest(
                &policies.current().filter(|_| webhook.is_live())?.set,
            ))
        };
        let read = |digest: String| async move { registered_rules(api, webhook, &digest).await };
        let Some(seen) = self.registration.follow(in_force, read).await else {
            return false;
        };
        sleep_until(seen.since + REGISTRATION_LAG).await;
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn writes_share_one_wait_for_a_registration_that_never_comes() {
        let (registration, reads) = (Registration::default(), Cell::new(0));
        let read = |_| async {
            reads.update(|it| it + 1);
            Value::Null
        };
        let follow = || registration.follow(|| Some(String::new()), read);
        tokio::join!(follow(), follow(), follow());
        assert_eq!(reads.take(), 31);
        sleep(LIFETIME).await;
        let began = Instant::now();
        assert!(follow().await.unwrap().rules.is_null());
        assert_eq!((reads.get(), began.elapsed()), (1, Duration::ZERO));
    }
}

//! Keeps a process that was started by hand from leading in place of a better one.
//!
//! The leader's flags decide what the API server enforces. A trial on a laptop that won the Lease
//! would rewrite that, or leave it to go stale.

use std::time::Duration;

use serde_json::{Value, json};

use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::{self, Instance};
use crate::cluster::{access, owned};

/// On a Lease that the installation's Pods have held. It outlasts them, as in an outage.
const MARK: &str = "kubegate.io/service-account";
/// Two missed heartbeats.
const GONE_AFTER: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub(super) struct Precedence {
    api: Api,
    namespace: String,
    own: Instance,
}

impl Precedence {
    pub(super) fn new(api: Api, namespace: &str, own: Instance) -> Self {
        let namespace = namespace.to_owned();
        Self {
            api,
            namespace,
            own,
        }
    }

    /// Why this process must leave `lease` to another. If it need not, `lease` is made ready to store.
    pub(super) async fn objection(
        &mut self,
        lease: &mut Value,
    ) -> Result<Option<String>, ApiError> {
        if self.own.user.username.is_empty() {
            self.own.user.username = access::own_user(&self.api).await?.username;
        }
        if is_installed(&self.own, &self.namespace) {
            let mark = json!({"metadata": {"annotations": {MARK: self.own.user.username}}});
            json_patch::merge(lease, &mark);
            return Ok(None);
        }
        let mark = (lease.pointer("/metadata/annotations")).and_then(|all| all.get(MARK)?.as_str());
        if let Some(account) = mark
            && owned::may_have_owner(&self.api, &self.namespace).await?
        {
            return Ok(Some(format!(
                "the Lease is kept for the installation that runs as {account}"
            )));
        }
        let others = match heartbeat::read(&self.api, &self.namespace).await {
            Err(error) if error.code() == Some(403) => return Ok(None),
            found => found?,
        };
        Ok((others.values()).find_map(|other| outranks(other, &self.own, &self.namespace)))
    }
}

/// Whether it runs as a service account of our own namespace, as the Deployment's Pods do.
fn is_installed(instance: &Instance, namespace: &str) -> bool {
    (instance.user.username).starts_with(&format!("system:serviceaccount:{namespace}:"))
}

/// Why `other` is to lead rather than `own`, which was started by hand.
fn outranks(other: &Instance, own: &Instance, namespace: &str) -> Option<String> {
    let is_candidate = other.key() != own.key()
        && other.silent_for() < GONE_AFTER.as_secs().cast_signed()
        && other.is_ready
        && !other.observes
        && other.cannot_lead.is_none();
    let paths = |it: &Instance| [it.has_backstop, it.webhook_port.is_some()];
    let keeps_more = paths(other) != paths(own)
        && std::iter::zip(paths(other), paths(own)).all(|(theirs, ours)| theirs || !ours);
    let who = format!("kubegate on {}", other.host);
    if is_candidate && is_installed(other, namespace) {
        Some(format!("{who} runs as {}", other.user.username))
    } else if is_candidate && keeps_more {
        Some(format!(
            "{who} runs a webhook or a backstop that this process does not"
        ))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instance(host: &str, has_backstop: bool, has_webhook: bool) -> Instance {
        Instance {
            host: host.to_owned(),
            has_backstop,
            webhook_port: has_webhook.then_some(10250),
            is_ready: true,
            seen: jiff::Timestamp::now().as_second(),
            ..Instance::default()
        }
    }

    #[test]
    fn only_a_live_candidate_that_is_installed_or_keeps_more_comes_first() {
        let own = instance("own", true, false);
        let is_first = |other: &Instance| outranks(other, &own, "gate").is_some();
        let more = instance("other", true, true);
        assert!(is_first(&more));
        for (has_backstop, has_webhook) in [(true, false), (false, true), (false, false)] {
            assert!(!is_first(&instance("other", has_backstop, has_webhook)));
        }
        let mut pod = instance("other", false, false);
        pod.user.username = "system:serviceaccount:gate:kubegate".to_owned();
        assert!(is_first(&pod));
        pod.user.username = "system:serviceaccount:gate-2:kubegate".to_owned();
        assert!(!is_first(&pod));
        let spoilers: [fn(&mut Instance); 5] = [
            |it| it.host = "own".to_owned(),
            |it| it.seen -= 60,
            |it| it.is_ready = false,
            |it| it.observes = true,
            |it| it.cannot_lead = Some("forbidden".to_owned()),
        ];
        for spoil in spoilers {
            let mut other = more.clone();
            spoil(&mut other);
            assert!(!is_first(&other));
        }
    }
}

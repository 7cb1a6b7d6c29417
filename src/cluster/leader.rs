//! Elects the one replica that does the background work which writes to the cluster.
//!
//! A Lease runs out when it has not changed for its duration on our own clock, so clocks need not
//! agree.

mod precedence;

use std::time::Duration;

use futures::FutureExt;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info, warn};

use super::api::{Api, ApiError};
use super::owned::MANAGED_BY;
use crate::cluster::heartbeat::Instance;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;
use crate::k8s::support::Reminder;
use precedence::Precedence;

pub(crate) const LEASES: Collection<'static> =
    Collection::new("coordination.k8s.io", "v1", "leases");
pub(crate) const NAME: &str = "kubegate-leader";
const DURATION: Duration = Duration::from_secs(15);
/// Shorter than `DURATION`, so that a leader which is cut off stops before another starts.
const RENEW_WITHIN: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(2);
const RELEASE_WITHIN: Duration = Duration::from_secs(2);
const REMIND: Duration = Duration::from_secs(600);
const HOLDER: &str = "/spec/holderIdentity";

#[derive(Clone, PartialEq)]
enum ElectionState {
    Leader,
    /// It may not use the Lease, for the server's reason.
    Forbidden(String),
    /// It leaves the Lease to another process, for this reason.
    Yielding(String),
    /// With the leader's identity.
    Follower(String),
    /// With the reason that the Lease is out of reach.
    Unknown(String),
}

impl ElectionState {
    fn obstacle(&self) -> Option<String> {
        match self {
            Self::Forbidden(error) => Some(format!("it may not use the Lease {NAME} ({error})")),
            Self::Yielding(reason) => Some(reason.clone()),
            Self::Leader | Self::Follower(_) | Self::Unknown(_) => None,
        }
    }
}

/// Whether this process may do the leader's work.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leadership {
    No,
    /// It holds the Lease, and may count on that until then.
    Until(Instant),
    /// There is no election.
    Unopposed,
}

impl Leadership {
    pub(crate) fn holds(self) -> bool {
        match self {
            Self::No => false,
            Self::Until(end) => Instant::now() < end,
            Self::Unopposed => true,
        }
    }
}

pub(crate) struct Election {
    candidate: Candidate,
    /// Why this process does not take the Lease even when that is free.
    pub(crate) obstacle: watch::Receiver<Option<String>>,
    /// A task of its own, so that busy work cannot delay a renewal.
    campaign: AbortOnDropHandle<()>,
}

impl Election {
    /// It stands only once `ready`, or it could keep the Lease from a replica that is.
    pub(crate) fn join(
        api: Api,
        namespace: &str,
        instance: &Instance,
        leadership: watch::Sender<Leadership>,
        ready: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let candidate = Candidate {
            precedence: Precedence::new(api.clone(), namespace, instance.clone()),
            api,
            namespace: namespace.to_owned(),
            // The first part is the same for a process that restarts in the same place.
            identity: format!("{}_{:08x}", instance.key(), fastrand::u32(..)),
            seen: None,
        };
        let (obstacles, obstacle) = watch::channel(None);
        let campaign = candidate.clone().campaign(leadership, obstacles);
        let campaign = AbortOnDropHandle::new(tokio::spawn(ready.then(|()| campaign)));
        Self {
            candidate,
            obstacle,
            campaign,
        }
    }

    /// Frees the Lease, so that another replica need not wait for it to run out.
    pub(crate) async fn leave(self) {
        self.campaign.abort();
        // Its only outcome is that it was aborted.
        let _ = self.campaign.await;
        let release = async {
            // A renewal that was on its way may land between the read and the write.
            while (self.candidate.release().await).is_err_and(|error| error.code() == Some(409)) {}
        };
        // At worst the Lease runs out by itself.
        let _ = timeout(RELEASE_WITHIN, release).await;
    }
}

#[derive(Clone)]
struct Candidate {
    api: Api,
    namespace: String,
    identity: String,
    precedence: Precedence,
    /// The Lease's `spec`, and since when it has been so.
    seen: Option<(Value, Instant)>,
}

impl Candidate {
    async fn campaign(
        mut self,
        leadership: watch::Sender<Leadership>,
        obstacle: watch::Sender<Option<String>>,
    ) {
        let mut log = Reminder::new(REMIND);
        loop {
            let new_term = Instant::now() + RENEW_WITHIN;
            let (leads, deadline) = match *leadership.borrow() {
                Leadership::Until(end) => (true, end),
                _ => (false, new_term),
            };
            let state = match timeout_at(deadline, self.stand()).await {
                Ok(Ok(state)) => Some(state),
                // Another replica wrote first, and the next look says which.
                Ok(Err(error)) if error.code() == Some(409) => None,
                Ok(Err(error)) if matches!(error.code(), Some(403 | 404)) => {
                    Some(ElectionState::Forbidden(error.to_string()))
                }
                Ok(Err(_)) if leads && Instant::now() + INTERVAL < deadline => None,
                Ok(Err(error)) => Some(ElectionState::Unknown(error.to_string())),
                Err(_) => Some(ElectionState::Unknown(
                    "it did not answer in time".to_owned(),
                )),
            };
            if let Some(state) = state {
                leadership.send_replace(match state {
                    ElectionState::Leader => Leadership::Until(new_term),
                    _ => Leadership::No,
                });
                let reason = state.obstacle();
                let is_news = match reason {
                    Some(_) => log.is_due(state.clone()),
                    None => log.is_new(state.clone()),
                };
                obstacle.send_if_modified(|known| std::mem::replace(known, reason) != *known);
                if leads && matches!(state, ElectionState::Yielding(_)) {
                    // At worst the Lease runs out by itself.
                    let _ = timeout(RELEASE_WITHIN, self.release()).await;
                }
                if is_news {
                    announce(&state);
                }
            }
            sleep(INTERVAL).await;
        }
    }

    /// Takes or renews the Lease, unless another replica holds it.
    async fn stand(&mut self) -> Result<ElectionState, ApiError> {
        let leases = LEASES.within(&self.namespace);
        let Some(mut lease) = self.api.find::<Value>(&leases.item(NAME)).await? else {
            let mut lease = json!({"metadata": {"name": NAME, "labels": {MANAGED_BY: "kubegate"}}});
            if let Some(reason) = self.precedence.objection(&mut lease).await? {
                return Ok(ElectionState::Yielding(reason));
            }
            claim(&mut lease, &self.identity);
            self.seen = Some((Value::Null, Instant::now()));
            self.api.post(&leases.path(), &lease).await?;
            return Ok(ElectionState::Leader);
        };
        let spec = lease.get("spec").cloned().unwrap_or_default();
        let is_free = match &self.seen {
            None => is_abandoned(&lease, &self.identity, jiff::Timestamp::now()),
            Some((seen, since)) => *seen == spec && since.elapsed() > DURATION,
        };
        if self.seen.as_ref().is_none_or(|(seen, _)| *seen != spec) {
            self.seen = Some((spec, Instant::now()));
        }
        let holder = text(&lease, HOLDER);
        if !(is_free || holder.is_empty() || holder == self.identity) {
            return Ok(ElectionState::Follower(holder.to_owned()));
        }
        if let Some(reason) = self.precedence.objection(&mut lease).await? {
            return Ok(ElectionState::Yielding(reason));
        }
        claim(&mut lease, &self.identity);
        self.replace(&lease).await?;
        Ok(ElectionState::Leader)
    }

    async fn release(&self) -> Result<(), ApiError> {
        let mut lease: Value = self.api.get(&self.path()).await?;
        if text(&lease, HOLDER) != self.identity {
            return Ok(());
        }
        json_patch::merge(&mut lease, &json!({"spec": {"holderIdentity": null}}));
        self.replace(&lease).await
    }

    /// The `resourceVersion` that it was read with makes this a compare-and-swap.
    async fn replace(&self, lease: &Value) -> Result<(), ApiError> {
        let stored: Result<Value, _> = self.api.send(Method::PUT, &self.path(), Some(lease)).await;
        stored.map(drop)
    }

    fn path(&self) -> String {
        LEASES.within(&self.namespace).item(NAME)
    }
}

fn claim(lease: &mut Value, identity: &str) {
    let now = format!("{:.6}", jiff::Timestamp::now());
    if text(lease, HOLDER) != identity {
        let before = lease
            .pointer("/spec/leaseTransitions")
            .and_then(Value::as_i64);
        let transitions = before.map_or(0, |count| count.saturating_add(1).min(i32::MAX.into()));
        let spec = json!({"holderIdentity": identity, "acquireTime": now, "leaseTransitions": transitions});
        json_patch::merge(lease, &json!({"spec": spec}));
    }
    let spec = json!({"renewTime": now, "leaseDurationSeconds": DURATION.as_secs()});
    json_patch::merge(lease, &json!({"spec": spec}));
}

/// Spares a starting process the wait for its own predecessor, or for a leader that is long gone.
/// A wrong clock costs one change of leader, since only the first look asks this.
fn is_abandoned(lease: &Value, identity: &str, now: jiff::Timestamp) -> bool {
    fn instance(identity: &str) -> Option<&str> {
        identity.rsplit_once('_').map(|(instance, _)| instance)
    }
    let renewed = text(lease, "/spec/renewTime").parse::<jiff::Timestamp>();
    let age = renewed.map(|renewed| Duration::try_from(now.duration_since(renewed)));
    instance(text(lease, HOLDER)) == instance(identity)
        || matches!(age, Ok(Ok(age)) if age > DURATION)
}

fn announce(state: &ElectionState) {
    match state {
        ElectionState::Leader => info!(lease = NAME, "this replica leads"),
        ElectionState::Follower(leader) => info!(lease = NAME, leader, "another replica leads"),
        ElectionState::Forbidden(error) => error!(
            lease = NAME,
            error,
            "may not use the Lease, so this replica cannot lead: it writes no status, registers no \
             webhook, installs no backstop and runs no scan. Create its namespace and grant the \
             right, or give --leader-elect=false to a process that is alone"
        ),
        ElectionState::Yielding(reason) => warn!(
            lease = NAME,
            reason,
            "this process serves its own clients, and leaves leading to another; give it a --namespace of its own to lead there"
        ),
        ElectionState::Unknown(error) => warn!(
            lease = NAME,
            error, "cannot reach the Lease; status, registration and scans wait for a leader"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_starting_process_waits_only_for_a_recent_holder_elsewhere() {
        let now = "2026-01-01T12:00:00Z".parse().unwrap();
        let is_free = |holder: &str, renewed: &str| {
            let renewed = format!("2026-01-01T{renewed}.000000Z");
            let lease = json!({"spec": {"holderIdentity": holder, "renewTime": renewed}});
            is_abandoned(&lease, "a_8443_01", now)
        };
        assert!(is_free("a_8443_02", "12:00:00"));
        assert!(is_free("b_8443_02", "11:59:44"));
        assert!(!is_free("b_8443_02", "11:59:46"));
        assert!(!is_free("a_9443_02", "12:00:00"));
        assert!(!is_free("b_8443_02", "13:00:00"));
    }
}

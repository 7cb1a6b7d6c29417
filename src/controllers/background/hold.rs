//! Whether background work has to wait: for the operator's word, or for Kyverno to stop doing it.

mod announcer;
mod kyverno;
pub(crate) mod upgrade;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;

use self::announcer::Announcer;
use self::kyverno::{KyvernoWatcher, Presence};
use self::upgrade::{Upgrade, UpgradeKeeper};
use crate::admission::policies::Policies;
use crate::controllers::migration::Migration;
use crate::controllers::runtime::Runtime;
use crate::k8s::reference::created;
use crate::k8s::support::locked;
use crate::policy::{Key, Paused};

#[derive(Clone, Copy)]
pub(crate) enum Job<'a> {
    /// The generate and mutate-existing rules of one policy.
    Triggered(&'a Key),
    /// A cleanup or deleting policy.
    Cleanup(&'a Key),
    /// Every deletion by the TTL label.
    Ttl,
    /// The deletion of this object, whose TTL is over.
    Expired(&'a Value),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Hold {
    Approval,
    /// By a pause that names its policy.
    Paused,
    /// With the object that shows it to be alive.
    Kyverno(String),
    /// With what could not be read. It is empty until the first attempt has ended.
    Unknown(String),
}

pub(crate) struct Holds {
    policies: Arc<Policies>,
    state: Mutex<State>,
    changed: watch::Sender<()>,
    /// Whether the upgrade has kept an expired object.
    has_kept_expired: watch::Sender<bool>,
    /// What is held and why, for `doctor`.
    pub(crate) summary: watch::Sender<Vec<String>>,
}

#[derive(Clone, PartialEq)]
struct State {
    upgrade: Result<Upgrade, String>,
    background_controller: Presence,
    cleanup_controller: Presence,
    /// Policies seen to wait for approval. A controller may still have the rules of one that has
    /// just been deleted, and must not run them.
    dormant: HashSet<Key>,
}

/// Where the policy under a key came from.
#[derive(Clone, Copy)]
pub(crate) enum PolicyOrigin {
    File,
    Cluster(Option<Timestamp>),
    Gone,
}

impl Holds {
    /// Everything is held until the cluster has been read.
    fn new(policies: Arc<Policies>) -> Self {
        let unknown = Some(Hold::Unknown(String::new()));
        Self {
            policies,
            state: Mutex::new(State {
                upgrade: Err(String::new()),
                background_controller: unknown.clone(),
                cleanup_controller: unknown,
                dormant: HashSet::new(),
            }),
            changed: watch::Sender::new(()),
            has_kept_expired: watch::Sender::new(false),
            summary: watch::Sender::new(Vec::new()),
        }
    }

    /// Comes before this process writes its ConfigMaps, which would hide that it is the first.
    pub(crate) async fn start(runtime: &mut Runtime, migration: &Arc<Migration>) -> Arc<Self> {
        let holds = Arc::new(Self::new(Arc::clone(&migration.policies)));
        let keeper = UpgradeKeeper::start(Arc::clone(&holds), Arc::clone(migration)).await;
        if !migration.observes {
            let api = migration.cluster.api.clone();
            runtime.spawn(keeper);
            runtime.spawn(KyvernoWatcher::new(Arc::clone(&holds), api));
            runtime.spawn(Announcer::new(Arc::clone(&holds), Arc::clone(migration)));
        }
        holds
    }

    /// While this is true, nothing is written for the job. The hold itself tells people why.
    pub(crate) fn is_held(&self, job: Job<'_>) -> bool {
        let hold = self.hold(job);
        if matches!((job, &hold), (Job::Expired(_), Some(Hold::Approval))) {
            (self.has_kept_expired).send_if_modified(|it| !std::mem::replace(it, true));
        }
        hold.is_some()
    }

    pub(super) fn is_left_to_kyverno(&self, job: Job<'_>) -> bool {
        matches!(self.hold(job), Some(Hold::Kyverno(_)))
    }

    /// Whether `Job::Expired` is held for objects from before the upgrade.
    pub(crate) fn keeps_older_objects(&self) -> bool {
        (locked(&self.state).upgrade.as_ref()).is_ok_and(|it| it.holds_ttl(None))
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub(super) fn hold(&self, job: Job<'_>) -> Option<Hold> {
        let origin = match job {
            Job::Triggered(key) | Job::Cleanup(key) => self.origin(key),
            Job::Ttl | Job::Expired(_) => PolicyOrigin::Gone,
        };
        let hold = locked(&self.state).hold(job, origin);
        hold.or_else(|| {
            let (Job::Triggered(key) | Job::Cleanup(key)) = job else {
                return None;
            };
            let paused = self.policies.current()?.pause.as_ref()?.scope.of(key);
            (paused == Paused::Everywhere).then_some(Hold::Paused)
        })
    }

    fn origin(&self, key: &Key) -> PolicyOrigin {
        let store = locked(&self.policies.state);
        match store.cluster.get(key) {
            _ if store.files.contains_key(key) => PolicyOrigin::File,
            Some(stored) => PolicyOrigin::Cluster(stored.created),
            None => PolicyOrigin::Gone,
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = locked(&self.state);
        let before = state.clone();
        change(&mut state);
        if *state != before {
            self.changed.send_replace(());
        }
    }
}

impl State {
    fn hold(&mut self, job: Job<'_>, origin: PolicyOrigin) -> Option<Hold> {
        let upgrade = match &self.upgrade {
            Ok(upgrade) => upgrade,
            Err(cause) => return Some(Hold::Unknown(cause.clone())),
        };
        let waits = match job {
            // What goes with a deleted policy is only what we made while its rule was free to run.
            Job::Triggered(key) if matches!(origin, PolicyOrigin::Gone) => {
                self.dormant.contains(key) && upgrade.holds(key, origin)
            }
            Job::Triggered(key) | Job::Cleanup(key) => {
                let waits = upgrade.holds(key, origin);
                match waits {
                    true => self.dormant.insert(key.clone()),
                    false => self.dormant.remove(key),
                };
                waits
            }
            Job::Ttl => false,
            Job::Expired(object) => upgrade.holds_ttl(created(object)),
        };
        match job {
            _ if waits => Some(Hold::Approval),
            Job::Triggered(_) => self.background_controller.clone(),
            _ => self.cleanup_controller.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admission::metrics::Metrics;
    use crate::policy::PolicyKind;

    #[test]
    fn only_what_came_after_the_upgrade_runs_and_nothing_before_that_is_known() {
        let policies = Policies::fixed(Default::default(), Vec::new(), Arc::new(Metrics::new()));
        let holds = Holds::new(Arc::new(policies));
        assert!(holds.is_held(Job::Ttl));
        let at = |second| Timestamp::from_second(second).ok();
        holds.update(|state| {
            (state.background_controller, state.cleanup_controller) = (None, None);
            state.upgrade = Ok(Upgrade {
                at: at(100),
                files: ["ClusterPolicy/old-file".to_owned()].into(),
                approved: ["approved".to_owned()].into(),
            });
        });
        for (name, origin, is_held) in [
            ("old", PolicyOrigin::Cluster(at(100)), true),
            ("old", PolicyOrigin::Gone, true),
            ("undated", PolicyOrigin::Cluster(None), true),
            ("approved", PolicyOrigin::Cluster(at(1)), false),
            ("new", PolicyOrigin::Cluster(at(101)), false),
            ("new", PolicyOrigin::Gone, false),
            ("deleted-while-down", PolicyOrigin::Gone, false),
            ("old-file", PolicyOrigin::File, true),
            ("new-file", PolicyOrigin::File, false),
        ] {
            let key = Key {
                kind: PolicyKind::ClusterPolicy,
                namespace: None,
                name: name.to_owned(),
            };
            let hold = locked(&holds.state).hold(Job::Triggered(&key), origin);
            assert_eq!(hold, is_held.then_some(Hold::Approval), "{name}");
        }
        let deleting = Key {
            kind: PolicyKind::ClusterCleanupPolicy,
            namespace: None,
            name: "approved".to_owned(),
        };
        let hold = locked(&holds.state).hold(Job::Cleanup(&deleting), PolicyOrigin::Cluster(at(1)));
        assert_eq!(hold, Some(Hold::Approval));
        let is_kept = |second| {
            let object =
                json!({"metadata": {"creationTimestamp": at(second).unwrap().to_string()}});
            holds.is_held(Job::Expired(&object))
        };
        assert!(!holds.is_held(Job::Ttl) && !is_kept(101) && !*holds.has_kept_expired.borrow());
        assert!(is_kept(100) && *holds.has_kept_expired.borrow());
    }
}

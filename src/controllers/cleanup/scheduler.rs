//! Starts each policy's run when it is due, and tells how that went.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::FutureExt;
use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::Cleaner;
use super::run::{CleanupRun, Observer, RunSummary};
use super::timetable::Timetable;
use crate::admission::policies::{Snapshot, StatusCondition, StoredPolicy, resource_version};
use crate::admission::report::events::Topic;
use crate::cluster::events::Event;
use crate::controllers::background::hold::Job;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::collection::Collection;
use crate::k8s::kinds::group_version;
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::locked;
use crate::policy::{Key, Policy, PolicyKind, Selected};

const EXECUTED: &str = "Executed";
/// A timer does not follow the wall clock when that is set.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// For one run.
const MAX_ERROR_EVENTS: usize = 10;

pub(super) struct Scheduler {
    cleaner: Arc<Cleaner>,
    policies: BTreeMap<Key, Scheduled>,
    finished: watch::Sender<()>,
}

/// One version of one policy. Dropping it stops its run.
struct Scheduled {
    policy: Arc<Policy>,
    timetable: Timetable,
    running: Option<(oneshot::Receiver<Ending>, AbortOnDropHandle<()>)>,
    condition: Option<StatusCondition>,
}

struct Ending {
    condition: Option<StatusCondition>,
    /// When it started, and the resourceVersion that says so. `None` if it is to be tried again.
    ran: Option<(Timestamp, Option<u64>)>,
}

impl Scheduler {
    pub(super) fn new(cleaner: &Arc<Cleaner>) -> Self {
        Self {
            cleaner: Arc::clone(cleaner),
            policies: BTreeMap::new(),
            finished: watch::Sender::default(),
        }
    }
}

/// A new leader goes by the policies' status.
impl Clone for Scheduler {
    fn clone(&self) -> Self {
        Self::new(&self.cleaner)
    }
}

impl Controller for Scheduler {
    const NAME: &str = "cleanup";
    const JOB: &str = "schedule cleanup";
    const MIN_INTERVAL: Duration = Duration::from_millis(100);

    fn triggers(&self) -> Vec<Trigger> {
        vec![
            triggers::changes(self.cleaner.policies.changes()),
            triggers::changes(self.cleaner.holds.changes()),
            triggers::changes(self.finished.subscribe()),
        ]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let (cleaner, now) = (&self.cleaner, Timestamp::now());
        let Some(snapshot) = cleaner.policies.current() else {
            return Ok(None);
        };
        let (mut before, mut waits) = (std::mem::take(&mut self.policies), Vec::new());
        for Selected { policy, rule, .. } in snapshot.set.background_rules() {
            let (key, Some(cleanup)) = (policy.key(), rule.body.cleanup()) else {
                continue;
            };
            let stored = cleaner.stored(key);
            let known = (before.remove(key)).filter(|it| Arc::ptr_eq(&it.policy, policy));
            let mut scheduled = known.unwrap_or_else(|| Scheduled {
                policy: Arc::clone(policy),
                timetable: Timetable::new(now),
                running: None,
                condition: stored.as_ref().and_then(stored_condition),
            });
            scheduled.collect(now);
            let since = (stored.as_ref()).and_then(|it| Some((it.since?, it.resource_version)));
            let is_free = scheduled.running.is_none() && !cleaner.holds.is_held(Job::Cleanup(key));
            match (scheduled.timetable.due(&cleanup.schedule, since)).filter(|_| is_free) {
                Some(due) if due <= now => {
                    let execution = Execution {
                        cleaner: Arc::clone(cleaner),
                        snapshot: Arc::clone(&snapshot),
                        policy: Arc::clone(policy),
                        stored,
                        errors: AtomicUsize::new(0),
                        told: (scheduled.condition.clone())
                            .map(|it| it.message)
                            .unwrap_or_default(),
                    };
                    scheduled.start(execution, self.finished.clone());
                }
                due => {
                    waits.push(due.map_or(LONGEST_WAIT, |it| now.duration_until(it).unsigned_abs()))
                }
            }
            self.policies.insert(key.clone(), scheduled);
        }
        let all = self.policies.iter();
        let conditions = all.filter_map(|(key, it)| Some((key.clone(), it.condition.clone()?)));
        (cleaner.policies).set_faults(Self::NAME, conditions.collect());
        Ok(waits.into_iter().min().map(|wait| wait.min(LONGEST_WAIT)))
    }
}

impl Scheduled {
    fn start(&mut self, execution: Execution, finished: watch::Sender<()>) {
        let (may_retry, (sender, receiver)) = (self.timetable.has_retries(), oneshot::channel());
        let task = tokio::spawn(async move {
            let _wake = scopeguard::guard((), |()| finished.send_modify(|()| {}));
            let _ = sender.send(execution.run(may_retry).boxed().await);
        });
        self.running = Some((receiver, AbortOnDropHandle::new(task)));
    }

    /// Takes note of a run that has ended.
    fn collect(&mut self, now: Timestamp) {
        let ending = match self.running.as_mut().map(|(ending, _)| ending.try_recv()) {
            None | Some(Err(oneshot::error::TryRecvError::Empty)) => return,
            Some(ending) => ending.ok(),
        };
        self.running = None;
        match ending.as_ref().and_then(|it| it.ran) {
            Some((started, recorded_in)) => self.timetable.ran(started, recorded_in),
            None => self.timetable.retry(now),
        }
        self.condition = (ending.and_then(|it| it.condition)).or(self.condition.take());
    }
}

fn condition(holds: bool, message: String) -> StatusCondition {
    StatusCondition {
        kind: EXECUTED,
        holds,
        reason: if holds { "Succeeded" } else { "Failed" },
        message,
    }
}

/// What the last leader said of this version of the policy.
fn stored_condition(stored: &StoredPolicy) -> Option<StatusCondition> {
    let status: Value = serde_json::from_str(&stored.status).ok()?;
    let all = items(
        status.get("conditionStatus").unwrap_or(&status),
        "/conditions",
    );
    let found = all.iter().find(|it| text(it, "/type") == EXECUTED)?;
    (*found.get("observedGeneration")? == stored.generation).then(|| {
        condition(
            text(found, "/status") == "True",
            text(found, "/message").to_owned(),
        )
    })
}

impl Cleaner {
    /// `None` for a policy from a file.
    fn stored(&self, key: &Key) -> Option<StoredPolicy> {
        let state = locked(&self.policies.state);
        let stored = state.cluster.get(key).cloned();
        stored.filter(|_| !state.files.contains_key(key))
    }
}

struct Execution {
    cleaner: Arc<Cleaner>,
    snapshot: Arc<Snapshot>,
    policy: Arc<Policy>,
    stored: Option<StoredPolicy>,
    errors: AtomicUsize,
    /// What the last run said. An error that lasts gets one Event, and stays in the status.
    told: String,
}

impl Execution {
    async fn run(&self, may_retry: bool) -> Ending {
        let (cleaner, key, started) = (&*self.cleaner, self.policy.key(), Timestamp::now());
        let run = CleanupRun {
            cluster: &cleaner.cluster,
            set: &self.snapshot.set,
            policy: &self.policy,
            exclusions: &cleaner.exclusions,
            writer: &cleaner.writer,
            observer: self,
        };
        let summary = run.run().await;
        let message = describe(&summary);
        if summary.failures > 0 {
            warn!(policy = %key, "cleanup {message}");
        }
        let is_over = !(summary.was_stopped || summary.is_transient && may_retry);
        let ran = match is_over {
            true => Some((started, self.record(started).await)),
            false => None,
        };
        let condition = Some(condition(summary.failures == 0 && is_over, message));
        Ending { condition, ran }
    }

    /// The resourceVersion that has the time.
    async fn record(&self, started: Timestamp) -> Option<u64> {
        let (key, stored) = (self.policy.key(), self.stored.as_ref()?);
        let (group, version) = group_version(&stored.api_version);
        let collection = Collection::new(group, version, key.kind.plural())
            .within(key.namespace.as_deref().unwrap_or_default());
        let patch = json!({
            "metadata": {"uid": stored.uid},
            "status": {"lastExecutionTime": started.strftime("%FT%TZ").to_string()},
        });
        let path = format!("{}/status", collection.item(&key.name));
        let reply = (self.cleaner.cluster.api).send(Method::PATCH, &path, Some(&patch));
        let reply = reply.await.inspect_err(|error| {
            warn!(policy = %key, %error, "cannot record the time of a cleanup");
        });
        reply.ok().as_ref().map(resource_version)
    }

    async fn announce(&self, object: &ObjectReference, failure: Option<&str>) {
        let (cleaner, key) = (&*self.cleaner, self.policy.key());
        let topic = failure.map_or(Topic::Successes, |_| Topic::Violations);
        let Some(stored) = (self.stored.as_ref()).filter(|_| cleaner.topics.contains(&topic))
        else {
            return;
        };
        let (done, verb) = match key.kind.is_cel() {
            true => ("deleted", "delete"),
            false => ("cleaned up", "clean up"),
        };
        let target = format!(
            "the target resource {}/{}/{}",
            object.kind, object.namespace, object.name
        );
        let (reason, action, note) = match failure {
            None => (
                "PolicyApplied",
                "Resource Cleaned Up",
                format!("successfully {done} {target}"),
            ),
            Some(cause) => (
                "PolicyError",
                "None",
                format!("failed to {verb} {target}: {cause}"),
            ),
        };
        let namespace = key.namespace.as_deref().unwrap_or_default();
        let policy =
            ObjectReference::new(&stored.api_version, key.kind.kind(), namespace, &key.name);
        let event = Event {
            controller: "kubegate-cleanup",
            is_warning: failure.is_some(),
            related: Some(object.clone()),
            ..Event::warning(policy.with_uid(&stored.uid), reason, action, &note)
        };
        let metadata = json!({"name": event.random_name()});
        if event.create(&cleaner.cluster.api, metadata).await.is_err() {
            cleaner.metrics.unreported("event", "error");
        }
    }
}

impl Observer for Execution {
    /// Only while the policy and its exceptions are known to be the ones that the run began with.
    fn may_go_on(&self) -> bool {
        let (
            Cleaner {
                policies, holds, ..
            },
            key,
        ) = (&*self.cleaner, self.policy.key());
        let exceptions = |snapshot: &Snapshot| {
            let mut rules = snapshot.set.background_rules();
            let own = rules.find(|it| Arc::ptr_eq(it.policy, &self.policy))?;
            Some(Vec::from_iter(own.exceptions.iter().map(Arc::as_ptr)))
        };
        let is_current = |now: Arc<Snapshot>| {
            Arc::ptr_eq(&now, &self.snapshot) || exceptions(&now) == exceptions(&self.snapshot)
        };
        !holds.is_held(Job::Cleanup(key))
            && policies.current().is_some_and(is_current)
            && (self.stored.is_none() || policies.is_in_step(key.kind))
            && (!key.kind.is_cel() || policies.is_in_step(PolicyKind::CelException))
    }

    async fn deleted(&self, object: &ObjectReference) {
        let key = self.policy.key();
        info!(policy = %key, kind = object.kind, object = object.path(), "deleted");
        self.cleaner.metrics.cleaned_up(key.kind.kind(), true);
        self.announce(object, None).await;
    }

    async fn failed(&self, object: &ObjectReference, cause: &str) {
        (self.cleaner.metrics).cleaned_up(self.policy.key().kind.kind(), false);
        match self.errors.fetch_add(1, Ordering::Relaxed) < MAX_ERROR_EVENTS {
            true if self.told.contains(&format!(" {}: {cause}", object.path())) => {}
            true => self.announce(object, Some(cause)).await,
            false => self.cleaner.metrics.unreported("event", "rate_limit"),
        }
    }
}

fn describe(summary: &RunSummary) -> String {
    let mut message = format!("deleted {}", summary.deleted);
    if summary.was_stopped {
        message +=
            ", and waits to go on: it is held, or the policy or its exceptions may have changed";
    }
    if summary.failures > 0 {
        message += &format!(
            ", failed {}: {}",
            summary.failures,
            summary.errors.join("; ")
        );
    }
    message
}

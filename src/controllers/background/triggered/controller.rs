//! The leader's loop. One task owns all the state, and takes turns among the feeds and the retries.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::Instant;

use super::feed::{Feed, Purpose};
use super::index::Index;
use super::progress::Progress;
use super::reconciler::Reconciler;
use super::retries::{Dependents, Failures, Pair, SourceKey};
use super::rules::{Resource, RuleId, Rules};
use super::triggers::KnownTrigger;
use crate::admission::policies::{Policies, Snapshot};
use crate::cluster::catalog::Catalog;
use crate::cluster::queue::Queue;
use crate::cluster::shared_watches::Subscription;
use crate::controllers::runtime::{
    Controller, FailureLog, Reconciled, Runtime, Trigger, When, Work, triggers,
};
use crate::k8s::support::locked;

/// A pair waits at most once, so this is reached only by as many failing or outdated triggers.
const CAPACITY: usize = 200_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Task {
    /// Brings the feeds, the stored progress and the policies' status up to date.
    Supervise,
    Read(FeedKey),
    Source(SourceKey),
    Revisit(Box<Pair>),
    Remove(RuleId),
}

pub(super) type FeedKey = (Purpose, Arc<Resource>);

pub(crate) fn start(runtime: &mut Runtime, reconciler: Arc<Reconciler>, policies: Arc<Policies>) {
    let latest = Arc::new(Mutex::new(Arc::new(Queue::new(0))));
    let controller = Triggered {
        reconciler,
        policies,
        started: jiff::Timestamp::now().as_second(),
        queue: Arc::clone(&latest),
        session: None,
    };
    let new_queue = move || {
        let queue = Arc::new(Queue::new(CAPACITY));
        queue.add(Task::Supervise);
        *locked(&latest) = Arc::clone(&queue);
        queue
    };
    runtime.consume_while(When::Enforcing, new_queue, controller);
}

struct Triggered {
    reconciler: Arc<Reconciler>,
    policies: Arc<Policies>,
    started: i64,
    /// That of the current stretch of leading.
    queue: Arc<Mutex<Arc<Queue<Task>>>>,
    session: Option<Session>,
}

/// Each stretch of leading starts from what the cluster holds.
impl Clone for Triggered {
    fn clone(&self) -> Self {
        Self {
            reconciler: Arc::clone(&self.reconciler),
            policies: Arc::clone(&self.policies),
            started: self.started,
            queue: Arc::clone(&self.queue),
            session: None,
        }
    }
}

/// The policies and the API as the feeds were last set up for them.
pub(super) struct View {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) rules: Rules,
    /// The rules that nothing holds back, each with the resources of its triggers.
    pub(super) active: BTreeMap<RuleId, Vec<Resource>>,
}

/// A feed, and what its items have shown so far.
pub(super) struct Followed {
    pub(super) feed: Feed,
    /// In the order in which they run.
    pub(super) rules: Vec<RuleId>,
    pub(super) resource_version: u64,
    /// Whether the first list has ended, or failed.
    pub(super) has_started: bool,
    pub(super) error: Option<String>,
    /// The uids that the list under way has had.
    pub(super) listed: Option<std::collections::HashSet<String>>,
    /// By uid.
    pub(super) known: HashMap<String, KnownTrigger>,
    /// The latest time that an object was written at.
    pub(super) time: i64,
    pub(super) saved: Instant,
}

pub(super) struct Session {
    pub(super) reconciler: Arc<Reconciler>,
    pub(super) policies: Arc<Policies>,
    pub(super) queue: Arc<Queue<Task>>,
    pub(super) view: Arc<View>,
    pub(super) holds: tokio::sync::watch::Receiver<()>,
    pub(super) feeds: BTreeMap<FeedKey, Followed>,
    pub(super) sources: BTreeMap<String, Subscription>,
    pub(super) index: Index,
    pub(super) dependents: Dependents,
    pub(super) failures: Failures,
    pub(super) progress: Progress,
    /// The rules whose progress is still to be stored.
    pub(super) unsaved: BTreeSet<RuleId>,
    /// The resources for which a rule has done something since its progress last moved on.
    pub(super) is_ahead: BTreeSet<Arc<Resource>>,
    /// The rules that have yet to make a whole pass since they came into force here.
    pub(super) restoring: BTreeSet<(RuleId, Arc<Resource>)>,
    pub(super) left_to_kyverno: BTreeSet<RuleId>,
    /// What went wrong for a rule, apart from any one trigger.
    pub(super) alarms: BTreeMap<RuleId, String>,
    pub(super) next_pass: Instant,
    pub(super) has_conditions: bool,
    pub(super) log: FailureLog,
}

impl Controller<Task> for Triggered {
    const NAME: &str = "background";
    const JOB: &str = "run generate and mutate-existing rules";
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

    fn triggers(&self) -> Vec<Trigger<Task>> {
        let ticks = [
            triggers::policy_set(&self.policies),
            triggers::changes(self.reconciler.cluster.catalog.changes()),
            triggers::changes(self.reconciler.holds.changes()),
        ];
        ticks.map(|it| it.map(|()| Task::Supervise).boxed()).into()
    }

    async fn reconcile(&mut self, work: &mut Work<Task>) -> Reconciled {
        let Some(snapshot) = self.policies.current() else {
            return Ok(None);
        };
        let Reconciler {
            cluster, namespace, ..
        } = &*self.reconciler;
        let catalog = cluster.catalog.get().await?;
        let session = match &mut self.session {
            Some(session) => session,
            none => {
                let mut holds = self.reconciler.holds.changes();
                holds.mark_changed();
                let progress = Progress::load(&cluster.api, namespace, self.started).await?;
                let (snapshot, catalog) = (Arc::clone(&snapshot), Arc::clone(&catalog));
                none.insert(Session {
                    reconciler: Arc::clone(&self.reconciler),
                    policies: Arc::clone(&self.policies),
                    queue: Arc::clone(&locked(&self.queue)),
                    view: Arc::new(View {
                        snapshot,
                        catalog,
                        rules: Rules::new(),
                        active: BTreeMap::new(),
                    }),
                    holds,
                    feeds: BTreeMap::new(),
                    sources: BTreeMap::new(),
                    index: Index::default(),
                    dependents: Dependents::default(),
                    failures: Failures::default(),
                    progress,
                    unsaved: BTreeSet::new(),
                    is_ahead: BTreeSet::new(),
                    restoring: BTreeSet::new(),
                    left_to_kyverno: BTreeSet::new(),
                    alarms: BTreeMap::new(),
                    next_pass: Instant::now() + super::supervision::PASS_INTERVAL,
                    has_conditions: true,
                    log: FailureLog::default(),
                })
            }
        };
        // Before every task, so that none runs a rule that has been changed or held.
        session.follow(snapshot, catalog).await?;
        match &work.key {
            Task::Supervise => session.supervise().await,
            Task::Read(key) => session.read(key).await,
            Task::Source(changed) => {
                session
                    .dependents
                    .of(changed)
                    .into_iter()
                    .for_each(|pair| session.revisit_soon(pair));
                Ok(None)
            }
            Task::Revisit(pair) => session.revisit(pair).await,
            Task::Remove(rule) => session.remove(rule).await,
        }
    }
}

//! Runs every controller in the same way: a task of its own, a work queue, back-off, leadership
//! and metrics.
//!
//! kube's runtime does not fit: its queue has no bound, and its controllers reconcile the objects
//! of one watched kind, where most of ours reconcile what the policies in force call for.

mod failure_log;
#[cfg(test)]
mod tests;
pub(crate) mod triggers;

use std::collections::HashMap;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::select_all;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};

use crate::admission::metrics::{ControllerMetrics, Metrics};
use crate::admission::pause::Pause;
use crate::cluster::api::ApiError;
use crate::cluster::leader::Leadership;
pub(crate) use crate::cluster::queue::Work;
use crate::cluster::queue::{Queue, QueueKey};
use crate::k8s::support::back_off;
pub(crate) use failure_log::FailureLog;
pub(crate) use triggers::Trigger;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReconcileError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("{0}")]
    Other(String),
}

/// With the time after which the same work is due again. `None` leaves that to a trigger.
pub(crate) type Reconciled = Result<Option<Duration>, ReconcileError>;

/// Most controllers look at everything each time, and so have the one key `()`.
///
/// Tasks share threads, so long computations belong in `block_in_place` or `spawn_blocking`.
pub(crate) trait Controller<K = (), V = ()>: Send + 'static {
    /// Its label in the metrics.
    const NAME: &str;
    /// Completes "cannot ..." in the log.
    const JOB: &str;
    /// The least time between the starts of two reconciliations. It gathers a burst of changes, and
    /// slows a fight with another writer.
    const MIN_INTERVAL: Duration = Duration::ZERO;
    /// The wait after a failure doubles from the first to the second.
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));

    /// Called once, before the first reconciliation.
    fn triggers(&self) -> Vec<Trigger<K>> {
        Vec::new()
    }

    /// It may be dropped at any `await`. Items left in `work` come again if it is requeued.
    fn reconcile(&mut self, work: &mut Work<K, V>) -> impl Future<Output = Reconciled> + Send;

    /// Whether work that has just failed is tried again.
    fn retries(&self, _: &Work<K, V>, _: &ReconcileError) -> bool {
        true
    }
}

/// When a controller runs. All of these end at SIGTERM.
#[derive(Clone, Copy)]
pub(crate) enum When {
    Serving,
    Leading,
    /// Leading, and not paused.
    Enforcing,
    Following,
    Paused,
}

#[derive(Clone)]
struct Role {
    leadership: watch::Receiver<Leadership>,
    pause: watch::Receiver<Option<Pause>>,
}

impl Role {
    fn allows(&self, when: When) -> bool {
        let leads = || self.leadership.borrow().holds();
        let is_paused = || self.pause.borrow().is_some();
        match when {
            When::Serving => true,
            When::Leading => leads(),
            When::Enforcing => leads() && !is_paused(),
            When::Following => !leads(),
            When::Paused => is_paused(),
        }
    }

    async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.leadership.changed() => {}
            Ok(()) = self.pause.changed() => {}
            else => pending().await,
        }
    }

    async fn until(&mut self, when: When, is_allowed: bool) {
        while self.allows(when) != is_allowed {
            self.changed().await;
        }
    }
}

/// Dropping it stops every controller.
pub(crate) struct Runtime {
    metrics: Arc<Metrics>,
    role: Role,
    /// By name, so that the copies of a controller tell of one outage once.
    logs: HashMap<&'static str, Arc<FailureLog>>,
    until_exit: JoinSet<()>,
    until_sigterm: JoinSet<()>,
}

impl Runtime {
    pub(crate) fn new(
        metrics: Arc<Metrics>,
        leadership: watch::Receiver<Leadership>,
        pause: watch::Receiver<Option<Pause>>,
    ) -> Self {
        Self {
            metrics,
            role: Role { leadership, pause },
            logs: HashMap::new(),
            until_exit: JoinSet::new(),
            until_sigterm: JoinSet::new(),
        }
    }

    /// Runs `controller` on every replica, and through the drain, since requests depend on it.
    pub(crate) fn spawn(&mut self, controller: impl Controller) {
        self.consume(due_now(), controller);
    }

    /// The same for a controller whose work others queue.
    pub(crate) fn consume<K: QueueKey, V: Send + 'static, C: Controller<K, V>>(
        &mut self,
        queue: Arc<Queue<K, V>>,
        controller: C,
    ) {
        let metrics = self.metrics.controller(C::NAME);
        let log = Arc::clone(self.logs.entry(C::NAME).or_default());
        self.until_exit.spawn(run(controller, queue, metrics, log));
    }

    /// Runs a fresh copy of `controller` for each stretch of time in which `when` holds.
    pub(crate) fn spawn_while(&mut self, when: When, controller: impl Controller + Clone) {
        self.consume_while(when, due_now, controller);
    }

    /// The same for a controller whose work others queue.
    pub(crate) fn consume_while<K: QueueKey, V: Send + 'static, C: Controller<K, V> + Clone>(
        &mut self,
        when: When,
        queue: impl Fn() -> Arc<Queue<K, V>> + Send + 'static,
        controller: C,
    ) {
        let (mut role, metrics) = (self.role.clone(), self.metrics.controller(C::NAME));
        self.until_sigterm.spawn(async move {
            loop {
                role.until(when, true).await;
                let mut running = pin!(run(
                    controller.clone(),
                    queue(),
                    metrics.clone(),
                    Arc::default()
                ));
                // Asked before every step, since a Lease can run out while the process is frozen.
                let current = role.clone();
                let guarded = poll_fn(|context| match current.allows(when) {
                    true => running.as_mut().poll(context),
                    false => Poll::Ready(()),
                });
                tokio::select! {
                    () = guarded => {}
                    () = role.until(when, false) => {}
                }
            }
        });
    }

    /// Returns only if a controller has panicked.
    pub(crate) async fn crashed(&mut self) -> JoinError {
        tokio::select! {
            Some(Err(error)) = self.until_exit.join_next() => error,
            Some(Err(error)) = self.until_sigterm.join_next() => error,
            else => pending().await,
        }
    }

    /// Stops all that depend on a `When`, without waiting for a reconciliation to end.
    pub(crate) async fn stop(&mut self) {
        self.until_sigterm.shutdown().await;
    }
}

fn due_now() -> Arc<Queue> {
    let queue = Queue::new(1);
    queue.add(());
    Arc::new(queue)
}

/// Never returns.
async fn run<K: QueueKey, V, C: Controller<K, V>>(
    mut controller: C,
    queue: Arc<Queue<K, V>>,
    metrics: ControllerMetrics,
    log: Arc<FailureLog>,
) {
    let _running = metrics.running();
    queue.report_depth(metrics.queue_depth.clone());
    let triggers = select_all(controller.triggers()).for_each(|key| {
        queue.add(key);
        std::future::ready(())
    });
    let reconcile = async {
        loop {
            let mut work = queue.next().await;
            let began = Instant::now();
            // Boxed, or an idle controller would keep room for it.
            let outcome = Box::pin(controller.reconcile(&mut work)).await;
            metrics.reconciled(outcome.is_ok(), began.elapsed());
            let wait = match outcome {
                Ok(wait) => {
                    if std::mem::take(&mut work.failures) > 0 {
                        log.recovered(C::NAME);
                    }
                    wait
                }
                Err(error) => {
                    log.failed(C::JOB, &error);
                    let wait = back_off(C::BACK_OFF, work.failures);
                    work.failures = work.failures.saturating_add(1);
                    (controller.retries(&work, &error)).then_some(wait)
                }
            };
            if let Some(due) = wait.and_then(|wait| Instant::now().checked_add(wait)) {
                queue.requeue(work, due);
            }
            sleep_until(began + C::MIN_INTERVAL).await;
        }
    };
    tokio::join!(triggers, reconcile);
}

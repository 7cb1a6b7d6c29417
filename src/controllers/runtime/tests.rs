//! The clock is paused, so every time here is exact.

use std::collections::VecDeque;
use std::sync::Mutex;

use tokio::time::sleep;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

enum Step {
    Succeed(Option<Duration>),
    Fail,
    Hang,
    Panic,
}

/// Follows a script, and then ticks each second. Notes when each reconciliation began.
#[derive(Clone)]
struct Scripted {
    script: Arc<Mutex<VecDeque<Step>>>,
    start: Instant,
    seen: Arc<Mutex<Vec<u64>>>,
    changes: watch::Sender<()>,
}

impl Scripted {
    fn new(script: impl IntoIterator<Item = Step>) -> Self {
        Self {
            script: Arc::new(Mutex::new(script.into_iter().collect())),
            start: Instant::now(),
            seen: Arc::default(),
            changes: watch::Sender::new(()),
        }
    }

    /// In milliseconds.
    fn times(&self) -> Vec<u64> {
        self.seen.lock().unwrap().clone()
    }
}

impl Controller for Scripted {
    const NAME: &str = "scripted";
    const JOB: &str = "follow the script";
    const MIN_INTERVAL: Duration = Duration::from_millis(100);

    fn triggers(&self) -> Vec<Trigger> {
        vec![triggers::changes(self.changes.subscribe())]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let now = self.start.elapsed().as_millis() as u64;
        self.seen.lock().unwrap().push(now);
        let step = self.script.lock().unwrap().pop_front();
        match step.unwrap_or(Step::Succeed(Some(SECOND))) {
            Step::Succeed(wait) => Ok(wait),
            Step::Fail => Err(ReconcileError::Other("no".to_owned())),
            Step::Hang => pending().await,
            Step::Panic => panic!("a bug"),
        }
    }
}

struct Rig {
    runtime: Runtime,
    metrics: Arc<Metrics>,
    leadership: watch::Sender<Leadership>,
    pause: watch::Sender<Option<Pause>>,
}

fn rig() -> Rig {
    let metrics = Arc::new(Metrics::new());
    let (leadership, pause) = (watch::Sender::new(Leadership::No), watch::Sender::new(None));
    Rig {
        runtime: Runtime::new(metrics.clone(), leadership.subscribe(), pause.subscribe()),
        metrics,
        leadership,
        pause,
    }
}

async fn millis(count: u64) {
    sleep(Duration::from_millis(count)).await;
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_up_to_a_limit_until_a_success() {
    use Step::{Fail, Succeed};
    let mut rig = rig();
    let failures = [Fail, Fail, Fail, Fail, Fail, Fail];
    let rest = [Succeed(Some(SECOND)), Fail, Succeed(None)];
    let controller = Scripted::new(failures.into_iter().chain(rest));
    rig.runtime.spawn(controller.clone());
    millis(100_000).await;
    assert_eq!(
        controller.times(),
        [0, 500, 1500, 3500, 7500, 12_500, 17_500, 18_500, 19_000]
    );
    let page = rig.metrics.render().unwrap();
    for line in [
        r#"kubegate_controller_reconciles_total{controller="scripted",result="error"} 7"#,
        r#"kubegate_controller_reconciles_total{controller="scripted",result="success"} 2"#,
        r#"kubegate_controller_reconcile_duration_seconds_count{controller="scripted"} 9"#,
        r#"kubegate_controller_queue_depth{controller="scripted"} 0"#,
        r#"kubegate_controller_running{controller="scripted"} 1"#,
    ] {
        assert!(page.lines().any(|it| it == line), "{line}\n{page}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_triggers_is_gathered_and_replaces_the_timer() {
    let mut rig = rig();
    let waits = [Some(SECOND * 60), Some(SECOND * 60), None];
    let controller = Scripted::new(waits.map(Step::Succeed));
    rig.runtime.spawn(controller.clone());
    millis(1000).await;
    for _ in 0..9 {
        controller.changes.send_replace(());
        millis(10).await;
    }
    millis(100_000).await;
    assert_eq!(controller.times(), [0, 1000, 1100]);
}

#[tokio::test(start_paused = true)]
async fn each_controller_runs_only_in_its_role() {
    let mut rig = rig();
    let roles = [
        When::Leading,
        When::Enforcing,
        When::Following,
        When::Paused,
    ];
    let controllers = roles.map(|when| {
        let controller = Scripted::new([]);
        rig.runtime.spawn_while(when, controller.clone());
        controller
    });
    let pause = Pause {
        until: jiff::Timestamp::MAX,
        reason: String::new(),
        by: String::new(),
        scope: Default::default(),
    };
    millis(1500).await;
    rig.leadership.send_replace(Leadership::Unopposed);
    millis(1200).await;
    rig.pause.send_replace(Some(pause));
    millis(1200).await;
    rig.pause.send_replace(None);
    millis(200).await;
    rig.leadership.send_replace(Leadership::No);
    millis(500).await;
    let [leading, enforcing, following, paused] = controllers.map(|it| it.times());
    assert_eq!(leading, [1500, 2500, 3500]);
    assert_eq!(enforcing, [1500, 2500, 3900]);
    assert_eq!(following, [0, 1000, 4100]);
    assert_eq!(paused, [2700, 3700]);
}

#[tokio::test(start_paused = true)]
async fn a_leader_stops_when_its_lease_runs_out_though_nobody_says_so() {
    let mut rig = rig();
    let controller = Scripted::new([]);
    rig.runtime.spawn_while(When::Leading, controller.clone());
    let end = Instant::now() + Duration::from_millis(2500);
    rig.leadership.send_replace(Leadership::Until(end));
    millis(10_000).await;
    assert_eq!(controller.times(), [0, 1000, 2000]);
    let stopped = r#"kubegate_controller_running{controller="scripted"} 0"#;
    assert!(rig.metrics.render().unwrap().contains(stopped));
}

#[tokio::test(start_paused = true)]
async fn a_stuck_controller_delays_neither_the_others_nor_the_stop() {
    let mut rig = rig();
    let [stuck, canary, needed] = [vec![Step::Hang], vec![], vec![]].map(Scripted::new);
    rig.runtime.spawn_while(When::Serving, stuck.clone());
    rig.runtime.spawn_while(When::Serving, canary.clone());
    rig.runtime.spawn(needed.clone());
    millis(2500).await;
    rig.runtime.stop().await;
    assert_eq!(stuck.start.elapsed().as_millis(), 2500);
    millis(2000).await;
    assert_eq!(stuck.times(), [0]);
    assert_eq!(canary.times(), [0, 1000, 2000]);
    assert_eq!(needed.times(), [0, 1000, 2000, 3000, 4000]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_not_lost() {
    let mut rig = rig();
    rig.runtime.spawn(Scripted::new([]));
    let script = [Step::Succeed(Some(SECOND)), Step::Panic];
    rig.runtime
        .spawn_while(When::Serving, Scripted::new(script));
    assert!(rig.runtime.crashed().await.is_panic());
}

/// Fails on the key "bad", and gives it up at the third failure.
struct Picky(Instant, Arc<Mutex<Vec<Attempt>>>);

type Attempt = (&'static str, Vec<u8>, u128);

impl Controller<&'static str, u8> for Picky {
    const NAME: &str = "picky";
    const JOB: &str = "take it";

    async fn reconcile(&mut self, work: &mut Work<&'static str, u8>) -> Reconciled {
        let items = work.items.iter().copied().collect();
        let seen = (work.key, items, self.0.elapsed().as_millis());
        self.1.lock().unwrap().push(seen);
        match work.key {
            "bad" => Err(ReconcileError::Other("no".to_owned())),
            _ => Ok(None),
        }
    }

    fn retries(&self, work: &Work<&'static str, u8>, _: &ReconcileError) -> bool {
        work.failures < 3
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_keeps_its_items_and_holds_up_no_other() {
    let (mut rig, queue, seen) = (rig(), Arc::new(Queue::new(10)), Arc::default());
    let controller = Picky(Instant::now(), Arc::clone(&seen));
    rig.runtime.consume(queue.clone(), controller);
    queue.push("bad", Some(1), Instant::now());
    millis(100).await;
    queue.push("good", Some(2), Instant::now());
    queue.push("bad", Some(3), Instant::now() + SECOND);
    millis(60_000).await;
    assert_eq!(
        *seen.lock().unwrap(),
        [
            ("bad", vec![1], 0),
            ("good", vec![2], 100),
            ("bad", vec![1, 3], 500),
            ("bad", vec![1, 3], 1500)
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_debounced_trigger_waits_for_quiet_but_not_for_ever() {
    let (sender, start) = (watch::Sender::new(()), Instant::now());
    let ticks = triggers::debounced(triggers::changes(sender.subscribe()), SECOND, SECOND * 4);
    tokio::spawn(async move {
        for _ in 0..8 {
            sender.send_replace(());
            millis(700).await;
        }
        millis(60_000).await;
    });
    let times: Vec<u128> = ticks.map(|()| start.elapsed().as_millis()).collect().await;
    assert_eq!(times, [4000, 5900]);
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_logged_once_an_hour_for_each_cause() {
    let log = FailureLog::default();
    let is_new = |code, message: &str| {
        let message = message.to_owned();
        log.is_new("write", &ApiError::Refused { code, message }.into())
    };
    assert!(is_new(403, "a") && is_new(500, "a"));
    assert!(!is_new(403, "b"));
    sleep(SECOND * 3601).await;
    assert!(is_new(403, "b"));
    log.recovered("write");
    assert!(is_new(403, "b"));
}

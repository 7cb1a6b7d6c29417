//! Policy reports: one for each object, kept true by admission and by scans.

mod access;
mod api;
mod background;
mod carry_over;
mod entry;
mod rules;
mod scan;
mod store;
#[cfg(test)]
mod tests;
mod violations;
mod watch;
pub(crate) mod workloads;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use crate::admission::metrics::Metrics;
use crate::admission::pause::PauseSwitch;
use crate::admission::policies::Policies;
use crate::admission::report::backlog::Backlog;
use crate::admission::report::events::Events;
use crate::cluster::Cluster;
use crate::controllers::runtime::{FailureLog, Runtime, When};
use crate::engine::Exclusions;
use access::ReportAccess;
pub(crate) use api::ReportApi;
pub(crate) use entry::{SEVERITIES, VERDICTS};
pub(crate) use rules::judge as judge_stored;

pub(crate) struct ReportSettings {
    /// Whether stored objects are judged. Stale reports are removed either way.
    pub(crate) scans: bool,
    pub(crate) interval: Duration,
    /// The value of the label `app.kubernetes.io/managed-by`.
    pub(crate) manager: String,
    /// Whether reports go to openreports.io where the cluster serves that.
    pub(crate) openreports: bool,
}

/// What the controllers that write reports share.
pub(crate) struct Reports {
    pub(crate) settings: ReportSettings,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    /// Takes the violations that a scan finds.
    pub(crate) events: Arc<Events>,
    pub(crate) metrics: Arc<Metrics>,
    /// With it, a direct write that passes calls no webhook.
    pub(crate) has_backstop: bool,
    pub(crate) state: ReportsState,
}

#[derive(Default)]
pub(crate) struct ReportsState {
    access: ReportAccess,
    failures: FailureLog,
    /// Keeps a refresh that read an older object from writing after one that read a newer.
    turn: tokio::sync::Mutex<()>,
}

impl Reports {
    pub(crate) fn start(
        self,
        runtime: &mut Runtime,
        backlog: Arc<Backlog>,
        pause: Arc<PauseSwitch>,
    ) {
        let reports = Arc::new(self);
        let reporter = background::BackgroundReporter(Arc::clone(&reports));
        runtime.consume(Arc::clone(&backlog.background), reporter);
        let queue = Arc::clone(&backlog.queue);
        runtime.consume(queue, writes::WriteReporter(Arc::clone(&reports), backlog));
        let scanner = scan::Scanner {
            reports: Arc::clone(&reports),
            pause,
            retry: scan::FIRST_RETRY,
            last_api: ReportApi::default(),
            settled_at: tokio::time::Instant::now(),
        };
        runtime.spawn_while(When::Leading, scanner);
        let counter = violations::ViolationCounter(Arc::clone(&reports));
        runtime.spawn_while(When::Leading, counter);
        watch::start(runtime, reports);
    }
}

//! Makes the backstop's denials reach a person. The API server tells only the writer of one, and
//! a writer that is a controller tells nobody who would look.

mod failed_creates;
mod quote;
mod sources;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::admission::backstop::Backstop;
use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::admission::report::{Recorder, Topic};
use crate::admission::webhook::Webhook;
use crate::cluster::Cluster;
use crate::controllers::runtime::{Runtime, When};
use crate::engine::Exclusions;
use failed_creates::FailedCreateWatcher;

/// What the controllers that relay share.
pub(crate) struct Relay {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) backstop: Arc<Backstop>,
    pub(crate) webhook: Option<Arc<Webhook>>,
    /// For its links and its queue of Events.
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) metrics: Arc<Metrics>,
}

impl Relay {
    pub(crate) fn start(self, runtime: &mut Runtime) {
        let relay = Arc::new(self);
        // It counts denials even where Events are off.
        let watcher = FailedCreateWatcher::new(Arc::clone(&relay));
        runtime.spawn_while(When::Enforcing, watcher);
        if relay.recorder.events.topics.contains(&Topic::Violations) {
            sources::start(runtime, relay);
        }
    }
}

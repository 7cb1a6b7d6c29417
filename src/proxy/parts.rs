//! What the proxy works with.

use std::sync::Arc;

use crate::admission::backstop::Backstop;
use crate::admission::metrics::Metrics;
use crate::admission::pause::PauseSwitch;
use crate::admission::policies::{Policies, Snapshot};
use crate::admission::probe::Probe;
use crate::admission::report::Recorder;
use crate::admission::rights::Rights;
use crate::admission::triggers::Triggers;
use crate::admission::webhook::Webhook;
use crate::cluster::Cluster;
use crate::engine::Exclusions;

pub(crate) struct Parts {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) pause: Arc<PauseSwitch>,
    /// The reply to a policy's write waits until the backstop has followed the change.
    pub(crate) backstop: Option<Arc<Backstop>>,
    /// While it is live, it and not the proxy mutates the writes of callers with a token.
    pub(crate) webhook: Option<Arc<Webhook>>,
    /// `None` where no background rule runs: in an observer, and in a command's temporary proxy.
    pub(crate) rights: Option<Arc<Rights>>,
    /// The same.
    pub(crate) triggers: Option<Arc<Triggers>>,
    /// Only a command's temporary proxy has one.
    pub(crate) probe: Option<Arc<Probe>>,
    /// Judge everything, and change nothing.
    pub(crate) observes: bool,
}

impl Parts {
    /// After a policy was written: whether the backstop has stopped enforcing what only `before` did.
    pub(super) async fn settle_backstop(&self, before: Arc<Snapshot>) -> bool {
        match (&self.backstop, self.policies.current()) {
            (Some(backstop), Some(after)) if !Arc::ptr_eq(&before, &after) => {
                backstop.settle(&self.cluster.api, before, after).await
            }
            _ => true,
        }
    }
}

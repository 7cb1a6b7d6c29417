//! What the proxy works with.

use std::sync::Arc;

use crate::admission::backstop::Backstop;
use crate::admission::metrics::Metrics;
use crate::admission::pause::Switch;
use crate::admission::policies::{Policies, Snapshot};
use crate::admission::probe::Probe;
use crate::admission::report::Recorder;
use crate::admission::webhook::Webhook;
use crate::cluster::Cluster;
use crate::engine::Exclusions;

pub(crate) struct Parts {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    pub(crate) exclusions: Arc<Exclusions>,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) pause: Arc<Switch>,
    /// A changed policy's reply waits for it.
    pub(crate) backstop: Option<Arc<Backstop>>,
    /// While it is live, it mutates a token's write in our stead.
    pub(crate) webhook: Option<Arc<Webhook>>,
    /// Only a command's temporary proxy has one.
    pub(crate) probe: Option<Arc<Probe>>,
    /// Judge everything, and change nothing.
    pub(crate) observes: bool,
}

impl Parts {
    /// After a policy was written: whether the backstop has let go of what only `before` enforced.
    pub(super) async fn settle_backstop(&self, before: Arc<Snapshot>) -> bool {
        match (&self.backstop, self.policies.current()) {
            (Some(backstop), Some(after)) if !Arc::ptr_eq(&before, &after) => {
                backstop.settle(&self.cluster.api, before, after).await
            }
            _ => true,
        }
    }
}

//! Whether background work has to wait: for the operator's word, or for Kyverno to stop doing it.

use tokio::sync::watch;

use crate::policy::Key;

#[derive(Clone, Copy)]
pub(crate) enum Job<'a> {
    /// The generate and mutate-existing rules of one policy.
    Triggered(&'a Key),
    /// A cleanup or deleting policy.
    Cleanup(&'a Key),
    Ttl,
}

#[derive(Default)]
pub(crate) struct Holds {
    changed: watch::Sender<()>,
}

impl Holds {
    /// While this is true, nothing is written for the job. The hold itself tells people why.
    pub(crate) fn is_held(&self, _job: Job<'_>) -> bool {
        false
    }

    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}

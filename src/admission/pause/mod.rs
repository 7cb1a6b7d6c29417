//! Break-glass: one ConfigMap suspends enforcement on every path and every replica, for a while.
//!
//! A pause of everything throws the switch here. A partial one is part of the set of policies in force.

pub(crate) mod stored;

use jiff::Timestamp;
use tokio::sync::watch;

use crate::cluster::config_maps::CONFIG_MAPS;
use crate::k8s::collection::Collection;
pub(crate) use stored::{LONGEST, NAME, Pause, PauseState};

/// Whether this replica is paused altogether. By default it never is.
#[derive(Default)]
pub(crate) struct PauseSwitch {
    namespace: Option<String>,
    pub(crate) pause: watch::Sender<Option<Pause>>,
}

impl PauseSwitch {
    pub(crate) fn new(namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..Self::default()
        }
    }

    /// Asks the clock, so that a pause ends on time whatever else is stuck.
    pub(crate) fn current(&self) -> Option<Pause> {
        let pause = self.pause.borrow();
        (pause
            .as_ref()
            .filter(|pause| Timestamp::now() < pause.until))
        .cloned()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Option<Pause>> {
        self.pause.subscribe()
    }

    /// Whether this is the ConfigMap itself, which must be writable through a broken proxy too.
    pub(crate) fn is_kept_in(&self, collection: Collection<'_>, name: &str) -> bool {
        name == NAME
            && (collection.group, collection.resource) == (CONFIG_MAPS.group, CONFIG_MAPS.resource)
            && self.namespace.as_deref() == Some(collection.namespace)
    }
}

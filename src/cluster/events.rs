//! Kubernetes Events, as all of ours are written.

use std::sync::LazyLock;
use std::time::Duration;

use serde_json::{Value, json};

use super::api::{Api, ApiError};
use crate::k8s::collection::Collection;
use crate::k8s::names::is_dns_word;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::clipped;

const EVENTS: Collection<'static> = Collection::new("events.k8s.io", "v1", "events");
pub(crate) const MAX_NOTE: usize = 1024;
const MAX_NAME_STEM: usize = 200;
const MAX_INSTANCE: usize = 128;
const RETRY_WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];

static INSTANCE: LazyLock<String> = LazyLock::new(|| {
    let host = gethostname::gethostname();
    clipped(&format!("kubegate-{}", host.display()), MAX_INSTANCE)
});

#[derive(Debug, Hash)]
pub(crate) struct Event {
    /// The `reportingController`.
    pub(crate) controller: &'static str,
    pub(crate) is_warning: bool,
    pub(crate) reason: &'static str,
    pub(crate) action: &'static str,
    pub(crate) note: String,
    pub(crate) regarding: ObjectReference,
    pub(crate) related: Option<ObjectReference>,
}

impl Event {
    pub(crate) fn warning(
        regarding: ObjectReference,
        reason: &'static str,
        action: &'static str,
        note: &str,
    ) -> Self {
        Self {
            controller: "kubegate",
            is_warning: true,
            reason,
            action,
            note: note.to_owned(),
            regarding,
            related: None,
        }
    }

    /// Events about objects outside any namespace go to `default`, as the server demands.
    pub(crate) fn collection(&self) -> Collection<'_> {
        EVENTS.within(match self.regarding.namespace.as_str() {
            "" => "default",
            namespace => namespace,
        })
    }

    pub(crate) fn random_name(&self) -> String {
        let name = self.regarding.name.as_str();
        let fits = name.len() <= MAX_NAME_STEM && name.split('.').all(is_dns_word);
        let stem = if fits { name } else { "kubegate" };
        format!("{stem}.{:016x}", fastrand::u64(..))
    }

    pub(crate) fn object(&self, metadata: Value) -> Value {
        json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": metadata,
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "reportingController": self.controller,
            "reportingInstance": *INSTANCE,
            "type": if self.is_warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "action": self.action,
            "note": clipped(&self.note, MAX_NOTE),
            "regarding": self.regarding,
            "related": self.related,
        })
    }

    /// `metadata` has its name. If that is taken, an earlier attempt or another replica got through.
    pub(crate) async fn create(&self, api: &Api, metadata: Value) -> Result<(), ApiError> {
        let (path, object) = (self.collection().path(), self.object(metadata));
        let mut waits = RETRY_WAITS.into_iter();
        loop {
            match api.post(&path, &object).await {
                Err(error) if error.code() != Some(409) => {
                    let wait = waits.next().filter(|_| error.is_transient());
                    tokio::time::sleep(wait.ok_or(error)?).await;
                }
                _ => return Ok(()),
            }
        }
    }
}

//! Warning Events about kubegate itself, in its own namespace.

use serde_json::json;

use super::draft::MAX_NOTE;
use super::{EVENTS, EventWriter};
use crate::admission::report::redact::clipped;

impl EventWriter {
    pub(crate) async fn alarm(&self, namespace: &str, reason: &str, note: &str) {
        let event = json!({
            "metadata": {"name": format!("kubegate.{:016x}", fastrand::u64(..))},
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "reportingController": "kubegate",
            "reportingInstance": self.instance,
            "type": "Warning",
            "reason": reason,
            "action": "Load Policies",
            "note": clipped(note, MAX_NOTE),
            // The one object that every installation has.
            "regarding": {"apiVersion": "v1", "kind": "Namespace", "name": namespace, "namespace": namespace},
        });
        if let Err(error) = self.create(EVENTS.within(namespace), &event).await {
            self.metrics.unreported("event", "error");
            self.trouble.log("write Events", &error);
        }
    }
}

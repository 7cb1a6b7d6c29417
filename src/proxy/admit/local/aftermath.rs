//! What follows a local decision's commit, and need not hold up its reply.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tracing::{Level, debug, enabled, warn};

use super::Disproved;
use crate::forecast::{Doubts, first_difference};
use crate::gate::Gate;
use crate::judge::Judged;
use crate::policy::Footprint;
use crate::proxy::admit::body;
use crate::proxy::upstream::Reply;
use crate::report::{Created, Decision, Outcome, Path};
use crate::server::Drain;
use crate::support::locked;

/// A caller on the same machine is woken on our core, and would wait for this work to end.
const DELAY: Duration = Duration::from_millis(2);

pub(super) struct Aftermath {
    pub(super) gate: Arc<Gate>,
    pub(super) disproved: Disproved,
    pub(super) judged: Judged,
    pub(super) footprints: Vec<Arc<Footprint>>,
    pub(super) doubts: Doubts,
    pub(super) reply: Reply,
    pub(super) elapsed: Duration,
}

impl Aftermath {
    pub(super) fn begin(self, drain: &Drain) {
        self.gate.metrics.decided(&self.decision());
        drain.tasks.spawn(async move {
            tokio::time::sleep(DELAY).await;
            let stored = body::of_reply(&self.reply).filter(|_| self.reply.code.is_success());
            let created = || Created::deserialize(stored.as_ref()?.get("metadata")?).ok();
            self.gate.recorder.publish(&self.decision(), created);
            if let Some(stored) = stored {
                self.audit(stored);
            }
        });
    }

    fn decision(&self) -> Decision<'_> {
        Decision {
            path: Path::Proxy,
            request: &self.judged.request,
            results: &self.judged.results,
            outcome: Outcome::of_commit(self.reply.code),
            elapsed: self.elapsed,
        }
    }

    /// Compares what was stored with what was judged, which catches a server that is not as modelled.
    fn audit(&self, mut stored: Value) {
        let (request, target) = (&self.judged.request, self.judged.request.target());
        let (judged, resource, name) = (request.object(), &target.resource, request.name());
        // Admission sees the version that a write replaces.
        let version = judged.pointer("/metadata/resourceVersion");
        json_patch::merge(
            &mut stored,
            &json!({"metadata": {"resourceVersion": version}}),
        );
        let differs =
            |footprint: &Arc<Footprint>| first_difference(judged, &stored, &footprint.object);
        if let Some(field) = self.footprints.iter().find_map(differs) {
            locked(&self.disproved).insert((target.group.clone(), resource.clone()));
            self.gate.metrics.forecast_missed();
            warn!(
                namespace = target.namespace,
                name,
                "the API server changed {field}, which a rule reads, after kubegate had judged this write; \
                 kubegate previews all {resource} from now on"
            );
        }
        if enabled!(Level::DEBUG)
            && let Some(field) = self.doubts.first_surprise(judged, &stored)
        {
            debug!(resource, name, field, "the forecast was wrong");
        }
    }
}

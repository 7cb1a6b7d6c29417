//! The switches under `evaluation` that concern generating, and mutating what exists.

use sha2::{Digest, Sha256};

use crate::policy::background::Background;
use crate::policy::reader::{Node, PolicyReader};

impl PolicyReader {
    /// `evaluation.<name>.enabled`.
    pub(super) fn switch(&mut self, spec: &Node, name: &str) -> Option<bool> {
        let node = self.section(&spec.get("evaluation")?, name, &["enabled"])?;
        self.flag(&node, "enabled")
    }

    pub(super) fn skips_background_requests(&mut self, spec: &Node) -> bool {
        let evaluation = spec.get("evaluation");
        evaluation.and_then(|node| self.flag(&node, "skipBackgroundRequests")) != Some(false)
    }

    /// Completes what a rule's expressions were found to need.
    pub(super) fn cel_background(&mut self, spec: &Node, needs: Background) -> Background {
        Background {
            skips_background_requests: self.skips_background_requests(spec),
            varies: crate::policy::background::may_vary(&spec.value.to_string()),
            digest: hex::encode(Sha256::digest(spec.value.to_string())),
            ..needs
        }
    }

    /// Whether a MutatingPolicy acts on stored objects.
    pub(super) fn mutates_existing(&mut self, spec: &Node, admission: bool, scans: bool) -> bool {
        let existing = self.switch(spec, "mutateExisting");
        if existing == Some(true) {
            return true;
        }
        // One that leaves the switch out may be there for what scans report.
        if !admission && (existing.is_some() || !scans) {
            let message = "admission and mutateExisting are both off, so nothing is ever mutated";
            self.refuse_in_cluster(&spec.path_to("evaluation"), message);
        }
        for key in ["targetMatchConstraints", "targetMatchConditions"] {
            if let Some(found) = spec.filled(key) {
                let message = "no target is mutated; set evaluation.mutateExisting.enabled";
                self.warn(&found.path, message);
            }
        }
        false
    }
}

//! How often the API server has agreed with our forecasts, and where it has not.
//!
//! No API lists the admission plugins that a vendor compiles in, so only the server's answers can
//! show one. A resource's writes are previewed until enough previews have agreed with the forecast,
//! and a sample of them from then on.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use super::PreviewReason;
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::forecast::UncertainFields;
use crate::k8s::support::locked;
use crate::policy::Footprint;

const AGREEMENTS_NEEDED: u32 = 8;
const SAMPLE_EVERY: u32 = 64;
/// A quiet resource would otherwise go unchecked across an upgrade of the server.
const SAMPLE_WITHIN: Duration = Duration::from_secs(600);
/// A plugin that changes more places than this is not worth tracking place by place.
const MAX_SURPRISES: usize = 64;

pub(super) struct ForecastHistory {
    /// By group and resource.
    resources: Mutex<HashMap<(String, String), ResourceHistory>>,
    /// Where a preview has agreed, since a plugin may act in some namespaces only.
    namespaces: Cache<(String, String, Operation, String), ()>,
}

#[derive(Default)]
struct ResourceHistory {
    is_disproved: bool,
    /// Fields that the server changed unexpectedly, and that no rule read at the time.
    surprises: UncertainFields,
    /// A plugin may act on one operation only.
    operations: HashMap<Operation, Previews>,
}

struct Previews {
    agreed: u32,
    latest: Instant,
    writes_since: u32,
}

impl Default for ForecastHistory {
    fn default() -> Self {
        Self {
            resources: Mutex::default(),
            namespaces: Cache::new(8192),
        }
    }
}

impl ForecastHistory {
    /// Why this write's forecast must be compared with a preview, if it must. An error means that
    /// the forecast is of no use at all.
    pub(super) fn preview_due(
        &self,
        target: &Target,
        footprints: &[Arc<Footprint>],
        now: Instant,
    ) -> Result<Option<PreviewReason>, PreviewReason> {
        let mut resources = locked(&self.resources);
        let Some(record) = resources.get_mut(&resource(target)) else {
            return Ok(Some(PreviewReason::Unproven));
        };
        let is_read = |it: &Arc<Footprint>| record.surprises.first_in(&it.object).is_some();
        if record.is_disproved || footprints.iter().any(is_read) {
            return Err(PreviewReason::Disproved);
        }
        let proven = (record.operations.get_mut(&target.operation))
            .filter(|previews| previews.agreed >= AGREEMENTS_NEEDED)
            .filter(|_| self.namespaces.get(&namespace(target)).is_some());
        let Some(previews) = proven else {
            return Ok(Some(PreviewReason::Unproven));
        };
        previews.writes_since = previews.writes_since.saturating_add(1);
        let is_due =
            previews.writes_since >= SAMPLE_EVERY || now - previews.latest >= SAMPLE_WITHIN;
        Ok(is_due.then_some(PreviewReason::Sampled))
    }

    /// A preview was as forecast wherever a rule reads. `surprises` are where else it was not.
    pub(super) fn agreed(&self, target: &Target, surprises: UncertainFields, now: Instant) {
        let mut resources = locked(&self.resources);
        let record = resources.entry(resource(target)).or_default();
        record.is_disproved |= !record.surprises.absorb(surprises, MAX_SURPRISES);
        let before = record.operations.get(&target.operation);
        let previews = Previews {
            agreed: before.map_or(0, |it| it.agreed).saturating_add(1),
            latest: now,
            writes_since: 0,
        };
        record.operations.insert(target.operation, previews);
        self.namespaces.insert(namespace(target), ());
    }

    /// The server changed a place that a rule reads.
    pub(super) fn disprove(&self, target: &Target) {
        let mut resources = locked(&self.resources);
        resources.entry(resource(target)).or_default().is_disproved = true;
    }
}

fn resource(target: &Target) -> (String, String) {
    (target.group.clone(), target.resource.clone())
}

fn namespace(target: &Target) -> (String, String, Operation, String) {
    let (group, resource) = resource(target);
    let namespace = target.object_namespace().to_owned();
    (group, resource, target.operation, namespace)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::reads::Reads;

    fn target(namespace: &str, operation: Operation) -> Target {
        Target {
            operation,
            ..Target::pod(namespace)
        }
    }

    /// Which of `count` writes are previewed, if each preview agrees.
    fn previewed(history: &ForecastHistory, target: &Target, count: u32, now: Instant) -> Vec<u32> {
        let is_previewed = |_: &u32| {
            let reason = history.preview_due(target, &[], now).ok().unwrap();
            reason.inspect(|_| history.agreed(target, UncertainFields::default(), now));
            reason.is_some()
        };
        (1..=count).filter(is_previewed).collect()
    }

    #[test]
    fn trust_is_earned_for_each_operation_and_namespace_and_then_sampled() {
        let (history, now) = (ForecastHistory::default(), Instant::now());
        let create = target("a", Operation::Create);
        assert_eq!(
            previewed(&history, &create, 140, now),
            [1, 2, 3, 4, 5, 6, 7, 8, 72, 136]
        );
        let elsewhere = target("b", Operation::Create);
        assert_eq!(previewed(&history, &elsewhere, 5, now), [1]);
        let update = target("a", Operation::Update);
        assert_eq!(previewed(&history, &update, 10, now).len(), 8);
        assert_eq!(previewed(&history, &create, 5, now + SAMPLE_WITHIN), [1]);
    }

    #[test]
    fn a_surprise_counts_once_a_rule_reads_its_place() {
        let (history, now) = (ForecastHistory::default(), Instant::now());
        let create = target("a", Operation::Create);
        let forecast = json!({"spec": {"containers": [{"name": "a"}, {"name": "b"}]}});
        let actual = json!({"spec": {"containers": [{"name": "a"}, {"name": "b", "tty": true}]}});
        let surprises = UncertainFields::default().surprises(&forecast, &actual);
        history.agreed(&create, surprises, now);
        let is_usable = |path: &str| {
            let mut footprint = Footprint::default();
            footprint.object = Reads::along(path);
            (history.preview_due(&create, &[Arc::new(footprint)], now)).is_ok()
        };
        assert!(is_usable("spec.containers.*.name"));
        assert!(!is_usable("spec.containers.*.tty"));
        assert!(!is_usable("spec.**"));
        history.disprove(&create);
        assert!(!is_usable("spec.containers.*.name"));
    }
}

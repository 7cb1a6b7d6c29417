//! What a partial pause changes in the registration, beyond the rules that it takes out of the set.

use std::sync::Arc;

use serde_json::{Value, json};

use super::configuration::{REPORT_TIMEOUT_SECONDS, not_excluded, not_judged, rules};
use super::interest::{self, Interest};
use crate::admission::policies::Snapshot;
use crate::admission::webhook::Webhook;
use crate::admission::webhook::route::{self, Seed};
use crate::cluster::catalog::ApiResource;
use crate::engine::Exclusions;
use crate::k8s::admission::NAMESPACE_NAME;
use crate::k8s::pointer::text;
use crate::policy::{Compiled, PauseScope, Paused, Phase, PolicySet};

pub(super) const HOOK: &str = "paused.kubegate.io";

/// The requests that the paused rules would have met.
pub(super) fn interests(
    snapshot: &Snapshot,
    exclusions: &Exclusions,
    catalog: &[ApiResource],
) -> Vec<Interest> {
    let Some(pause) = &snapshot.pause else {
        return Vec::new();
    };
    let policies = snapshot.set.policies().iter();
    let paused = policies.filter(|it| pause.scope.of(it.key()) != Paused::Nowhere);
    let set = PolicySet::new(paused.map(|it| Compiled::Policy(Arc::clone(it))));
    let mut found: Vec<Interest> = Vec::new();
    for phase in [Phase::Validate, Phase::Mutate] {
        for (new, _) in interest::of(&set, exclusions, catalog, phase, |_| true) {
            if !found.iter().any(|it| it.requests == new.requests) {
                found.push(new);
            }
        }
    }
    found
}

impl Webhook {
    /// Keeps writes to a paused namespace from depending on us, and adds a webhook that warns those
    /// who write `warned`. That one decides nothing, so it fails open.
    pub(super) fn note_pause(
        &self,
        configuration: &mut Value,
        (seed, scope): (&Seed, &PauseScope),
        warned: &[Interest],
        exclusions: &Exclusions,
    ) {
        let Some(Value::Array(hooks)) = configuration.get_mut("webhooks") else {
            return;
        };
        let paused = |operator| json!({"key": NAMESPACE_NAME, "operator": operator, "values": scope.namespaces});
        for hook in hooks.iter_mut().filter(|_| scope.policies.is_empty()) {
            let name = text(hook, "/name");
            if (name.contains("validate-") || name.contains("mutate-"))
                && let Some(Value::Array(all)) =
                    hook.pointer_mut("/namespaceSelector/matchExpressions")
            {
                all.push(paused("NotIn"));
            }
        }
        if warned.is_empty() {
            return;
        }
        let conditions = not_judged(Phase::Validate).into_iter();
        let conditions = conditions.chain(not_excluded(exclusions)).collect();
        let (path, rules) = (seed.path(route::LINKS), rules(&Vec::from_iter(warned)));
        let mut hook = self.hook(HOOK, &path, "Ignore", rules, conditions);
        let selector = match scope.namespaces.is_empty() {
            true => {
                json!({"key": NAMESPACE_NAME, "operator": "NotIn", "values": exclusions.whole_namespaces()})
            }
            false => paused("In"),
        };
        let narrowing = json!({"timeoutSeconds": REPORT_TIMEOUT_SECONDS, "namespaceSelector": {"matchExpressions": [selector]}});
        json_patch::merge(&mut hook, &narrowing);
        hooks.push(hook);
    }
}

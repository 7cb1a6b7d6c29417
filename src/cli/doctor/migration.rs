//! The checks of an installation that shares its cluster with Kyverno, or did.

use std::collections::BTreeSet;

use super::kyverno::{Deployment, REMOVE_WEBHOOKS, Webhooks};
use super::paths::Tristate;
use super::{CheckResults, Health};
use crate::admission::policies::PolicySelector;
use crate::cluster::api::Api;
use crate::cluster::heartbeat::Instance;
use crate::controllers::coverage::Coverage;
use crate::controllers::migration::WAYS_ON;

/// The selector that the replicas run with. Where they differ, that of one which enforces.
pub(super) fn selector(replicas: &[Instance], results: &mut CheckResults) -> PolicySelector {
    let all = BTreeSet::from_iter(replicas.iter().map(|each| each.policy_selector.as_str()));
    if all.len() > 1 {
        let message = format!("the replicas differ in --policy-selector: {all:?}");
        results.add("policies", Health::Warning, message);
    }
    let latest = replicas
        .iter()
        .max_by_key(|each| (each.is_ready && !each.observes, each.seen));
    (latest.and_then(|replica| replica.policy_selector.parse().ok())).unwrap_or_default()
}

/// Whether `--hold-first-start` keeps every replica unready.
pub(super) fn is_first_start_held(replicas: &[Instance], results: &mut CheckResults) -> bool {
    let denials = BTreeSet::from_iter(replicas.iter().flat_map(|replica| &replica.held_by));
    if !denials.is_empty() {
        let message = format!(
            "held back, because rules that kubegate cannot run would deny writes. {WAYS_ON}"
        );
        results.add("first start", Health::Broken, message);
    }
    for denial in &denials {
        results.add("first start", Health::Broken, *denial);
    }
    !denials.is_empty() && !replicas.iter().any(|replica| replica.is_ready)
}

pub(super) fn check_background(replicas: &[Instance], results: &mut CheckResults) {
    for hold in BTreeSet::from_iter(replicas.iter().flat_map(|it| &it.background_holds)) {
        results.add("background", Health::Warning, hold);
    }
}

/// Checks for Kyverno beside us. `mutates` is whether kubegate mutates on any path.
pub(super) async fn check_kyverno(
    api: &Api,
    selector: &PolicySelector,
    coverage: &Coverage,
    mutates: Tristate,
    results: &mut CheckResults,
) {
    let webhooks = match Webhooks::find(api).await {
        Ok(webhooks) => webhooks,
        Err(error) => return results.cannot_see("kyverno", "whether it is live", &error),
    };
    let names = webhooks.names().join(", ");
    if names.is_empty() {
        if !selector.takes_all() {
            let message =
                "not live, so nothing runs the policies that --policy-selector leaves out";
            results.add("kyverno", Health::Warning, message);
        }
        return;
    }
    let is_gone = match Deployment::find(api).await {
        Ok(found) => !found.iter().any(Deployment::is_admitting),
        Err(error) => {
            let what = "whether it still runs behind its webhooks";
            return results.cannot_see("kyverno", what, &error);
        }
    };
    let mutating =
        (coverage.rules.iter()).filter(|rule| rule.at_admission && rule.action == "Mutate");
    let twice = Vec::from_iter(BTreeSet::from_iter(mutating.map(|rule| &*rule.policy)));
    let (health, message) = if is_gone {
        let message = format!(
            "no Deployment of it runs, yet these can still block writes: {names}; run `{REMOVE_WEBHOOKS}`"
        );
        (Health::Warning, message)
    } else if mutates == Tristate::Unknown && !webhooks.mutating.is_empty() {
        let message = "live; cannot see whether a policy mutates twice";
        (Health::Unknown, message.to_owned())
    } else if twice.is_empty() || webhooks.mutating.is_empty() || mutates == Tristate::No {
        (Health::Ok, "live beside kubegate".to_owned())
    } else {
        let message = format!("live, so these policies mutate twice: {}", twice.join(", "));
        (Health::Warning, message)
    };
    results.add("kyverno", health, message);
}

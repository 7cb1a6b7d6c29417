//! The checks of an installation that shares its cluster with Kyverno, or did.

use std::collections::BTreeSet;

use super::kyverno::{Deployment, REMOVE_WEBHOOKS, Webhooks};
use super::paths::Answer;
use super::{Findings, Health};
use crate::admission::policies::PolicySelector;
use crate::cluster::api::Api;
use crate::cluster::heartbeat::Instance;
use crate::controllers::coverage::Coverage;
use crate::controllers::migration::WAYS_ON;

/// The selector that the replicas run with. Where they differ, that of one which enforces.
pub(super) fn selector(instances: &[Instance], findings: &mut Findings) -> PolicySelector {
    let all = BTreeSet::from_iter(instances.iter().map(|each| each.policy_selector.as_str()));
    if all.len() > 1 {
        let message = format!("the replicas differ in --policy-selector: {all:?}");
        findings.add("policies", Health::Warning, message);
    }
    let latest = instances
        .iter()
        .max_by_key(|each| (each.is_ready && !each.observes, each.seen));
    (latest.and_then(|instance| instance.policy_selector.parse().ok())).unwrap_or_default()
}

/// Whether it is held back, and no replica serves meanwhile.
pub(super) fn first_start(instances: &[Instance], findings: &mut Findings) -> bool {
    let denials = BTreeSet::from_iter(instances.iter().flat_map(|instance| &instance.held_by));
    if !denials.is_empty() {
        let message = format!(
            "held back, because rules that kubegate cannot run would deny writes. {WAYS_ON}"
        );
        findings.add("first start", Health::Broken, message);
    }
    for denial in &denials {
        findings.add("first start", Health::Broken, *denial);
    }
    !denials.is_empty() && !instances.iter().any(|instance| instance.is_ready)
}

/// Says nothing of a cluster without Kyverno. `mutates` is whether kubegate does, by any path.
pub(super) async fn kyverno(
    api: &Api,
    selector: &PolicySelector,
    coverage: &Coverage,
    mutates: Answer,
    findings: &mut Findings,
) {
    let webhooks = match Webhooks::find(api).await {
        Ok(webhooks) => webhooks,
        Err(error) => return findings.cannot_see("kyverno", "whether it is live", &error),
    };
    let names = webhooks.names().join(", ");
    if names.is_empty() {
        if !selector.takes_all() {
            let message =
                "not live, so nothing runs the policies that --policy-selector leaves out";
            findings.add("kyverno", Health::Warning, message);
        }
        return;
    }
    let is_gone = match Deployment::find(api).await {
        Ok(found) => !found.iter().any(Deployment::is_admitting),
        Err(error) => {
            let what = "whether it still runs behind its webhooks";
            return findings.cannot_see("kyverno", what, &error);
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
    } else if mutates == Answer::CannotSee && !webhooks.mutating.is_empty() {
        let message = "live; cannot see whether a policy mutates twice";
        (Health::Unknown, message.to_owned())
    } else if twice.is_empty() || webhooks.mutating.is_empty() || mutates == Answer::No {
        (Health::Ok, "live beside kubegate".to_owned())
    } else {
        let message = format!("live, so these policies mutate twice: {}", twice.join(", "));
        (Health::Warning, message)
    };
    findings.add("kyverno", health, message);
}

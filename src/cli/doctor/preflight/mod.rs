//! `kubegate doctor --preflight`: what an install would do here. It only reads.

mod filters;
mod policies;
pub(super) mod render;
mod settings;

use serde::Serialize;

use super::kyverno::{self, Deployment, Webhooks};
use crate::admission::policies::PolicySelector;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::service_calls::AllowedUrl;
use crate::k8s::allowed_calls::CalledResource;
use policies::RuleSupport;
use settings::EquivalentSettings;

/// The flags of the planned install that cannot be derived from Kyverno's settings.
pub(super) struct InstallFlags {
    pub(super) selector: PolicySelector,
    pub(super) allowed_services: Vec<AllowedUrl>,
    pub(super) allowed_calls: Vec<CalledResource>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Kyverno {
    /// `None` if that could not be read.
    live: Option<bool>,
    webhooks: Webhooks,
    deployments: Vec<Deployment>,
}

#[derive(Default, Serialize)]
pub(super) struct Preflight {
    /// Whether everything was read, and holds no risk.
    pub(super) safe: bool,
    /// How an install would start denying, or mutate twice.
    pub(super) risks: Vec<String>,
    pub(super) unread: Vec<String>,
    rules: Vec<RuleSupport>,
    kyverno: Kyverno,
    settings: EquivalentSettings,
}

pub(super) async fn examine(api: &Api, flags: &InstallFlags) -> Preflight {
    let mut unread = Vec::new();
    let webhooks = Webhooks::find(api).await;
    let webhooks = or_unread(webhooks, "the webhook configurations", &mut unread);
    let deployments = Deployment::find(api).await;
    let deployments = or_unread(deployments, "the Deployments", &mut unread);
    let is_known = unread.is_empty();
    let is_live = !webhooks.names().is_empty() || deployments.iter().any(Deployment::is_admitting);
    let configuration = kyverno::configuration(api, &webhooks, &deployments).await;
    let configuration = or_unread(configuration, "Kyverno's ConfigMap", &mut unread);
    let settings = EquivalentSettings::of(configuration.as_ref(), &deployments, flags);
    let rules = policies::survey(api, flags, &settings.exceptions, &mut unread).await;
    let kyverno = Kyverno {
        live: (is_live || is_known).then_some(is_live),
        webhooks,
        deployments,
    };
    let risks = risks(&rules, &kyverno, &settings);
    Preflight {
        safe: risks.is_empty() && unread.is_empty(),
        risks,
        unread,
        rules,
        kyverno,
        settings,
    }
}

/// Notes a failure in `unread`, and carries on with an empty value.
fn or_unread<T: Default>(outcome: Result<T, ApiError>, what: &str, unread: &mut Vec<String>) -> T {
    outcome.unwrap_or_else(|error| {
        unread.push(format!("{what}: {error}"));
        T::default()
    })
}

fn risks(rules: &[RuleSupport], kyverno: &Kyverno, settings: &EquivalentSettings) -> Vec<String> {
    let mut risks = Vec::new();
    for rule in rules {
        if let Some(writes) = &rule.denies {
            let title = rule.title();
            risks.push(format!("{title} cannot run, and would deny {writes}"));
        }
    }
    if !kyverno.webhooks.mutating.is_empty()
        || kyverno.deployments.iter().any(Deployment::is_admitting)
    {
        let titles = rules
            .iter()
            .filter(|rule| rule.mutates)
            .map(RuleSupport::title);
        risks.extend(
            titles.map(|it| format!("{it} would mutate twice, in Kyverno and in kubegate")),
        );
    }
    if rules.iter().any(|rule| rule.intervenes) {
        for gap in settings.no_equivalent.iter().filter(|gap| gap.may_deny) {
            let setting = &gap.setting;
            risks.push(format!(
                "without {setting}, kubegate may deny or mutate what Kyverno lets through"
            ));
        }
    }
    risks
}

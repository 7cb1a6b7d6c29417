//! `kubegate doctor --preflight`: what an install would do here. It only reads.

mod filters;
mod policies;
pub(crate) mod render;
mod settings;

use serde::Serialize;

use super::kyverno::{self, Deployment, Webhooks};
use super::{Findings, checks};
use crate::admission::policies::PolicySelector;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::service_calls::AllowedUrl;
use crate::k8s::allowed_calls::ApiResource;
use policies::Row;
use settings::Settings;

/// The flags of the install in question that cannot be learnt from Kyverno's.
pub(crate) struct Intent {
    pub(crate) selector: PolicySelector,
    pub(crate) allowed_services: Vec<AllowedUrl>,
    pub(crate) allowed_calls: Vec<ApiResource>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Kyverno {
    /// `None` if what would tell could not be read.
    live: Option<bool>,
    webhooks: Webhooks,
    deployments: Vec<Deployment>,
}

#[derive(Default, Serialize)]
pub(crate) struct Preflight {
    /// Whether everything was read, and holds no risk.
    pub(crate) safe: bool,
    /// How an install would start denying, or mutate twice.
    pub(crate) risks: Vec<String>,
    pub(crate) unread: Vec<String>,
    rules: Vec<Row>,
    kyverno: Kyverno,
    settings: Settings,
}

/// Fails with the reason if the server is out of reach or too old.
pub(crate) async fn examine(api: &Api, intent: &Intent) -> Result<Preflight, String> {
    let mut server = Findings::default();
    if !checks::server(api, &mut server).await {
        return Err(server.0.into_iter().map(|each| each.message).collect());
    }
    let mut unread = Vec::new();
    let webhooks = noted(
        Webhooks::find(api).await,
        "the webhook configurations",
        &mut unread,
    );
    let deployments = noted(Deployment::find(api).await, "the Deployments", &mut unread);
    let is_known = unread.is_empty();
    let is_live = !webhooks.names().is_empty() || deployments.iter().any(Deployment::is_admitting);
    let configuration = noted(
        kyverno::configuration(api, &webhooks, &deployments).await,
        "Kyverno's ConfigMap",
        &mut unread,
    );
    let settings = Settings::of(configuration.as_ref(), &deployments, intent);
    let rules = policies::survey(api, intent, &settings.exceptions, &mut unread).await;
    let kyverno = Kyverno {
        live: (is_live || is_known).then_some(is_live),
        webhooks,
        deployments,
    };
    let risks = risks(&rules, &kyverno, &settings);
    Ok(Preflight {
        safe: risks.is_empty() && unread.is_empty(),
        risks,
        unread,
        rules,
        kyverno,
        settings,
    })
}

fn noted<T: Default>(outcome: Result<T, ApiError>, what: &str, unread: &mut Vec<String>) -> T {
    outcome.unwrap_or_else(|error| {
        unread.push(format!("{what}: {error}"));
        T::default()
    })
}

fn risks(rules: &[Row], kyverno: &Kyverno, settings: &Settings) -> Vec<String> {
    let denial = |row: &Row| {
        let writes = row.denies.as_ref()?;
        Some(format!(
            "{} cannot run, and would deny {writes}",
            row.title()
        ))
    };
    let mut risks: Vec<String> = rules.iter().filter_map(denial).collect();
    let kyverno_mutates = !kyverno.webhooks.mutating.is_empty()
        || kyverno.deployments.iter().any(Deployment::is_admitting);
    let twice = rules.iter().filter(|row| row.mutates && kyverno_mutates);
    risks.extend(twice.map(|row| {
        format!(
            "{} would mutate twice, in Kyverno and in kubegate",
            row.title()
        )
    }));
    if rules.iter().any(|row| row.intervenes) {
        let wider = settings.no_equivalent.iter().filter(|gap| gap.may_deny);
        risks.extend(wider.map(|gap| {
            format!(
                "without {}, kubegate may deny or mutate what Kyverno lets through",
                gap.setting
            )
        }));
    }
    risks
}

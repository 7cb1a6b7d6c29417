//! Where reports can be written, if at all. While they cannot, one log line says why.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::json;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{ReportApi, Reports};
use crate::cluster::access::allows_us;
use crate::cluster::api::{Api, ApiError};

const VERBS: [&str; 5] = ["list", "get", "create", "update", "delete"];
/// How long the server's answer on our rights is trusted: a refusal, and a grant.
pub(super) const RECHECK: (Duration, Duration) =
    (Duration::from_secs(20), Duration::from_secs(600));

#[derive(Default)]
pub(super) struct ReportAccess {
    known: Mutex<KnownAccess>,
    /// The one that reports are written to.
    pub(super) api: watch::Sender<ReportApi>,
}

#[derive(Default)]
struct KnownAccess {
    /// The right that we lack, if any, and when to ask again.
    rights: HashMap<ReportApi, (Option<String>, Instant)>,
    obstacle: Option<String>,
}

impl KnownAccess {
    async fn missing(&mut self, client: &Api, api: ReportApi) -> Result<Option<String>, ApiError> {
        let known = self.rights.get(&api).cloned();
        if let Some((missing, expires)) = &known
            && Instant::now() < *expires
        {
            return Ok(missing.clone());
        }
        let missing = missing_right(client, api).await?;
        if let Some(reason) = &missing
            && api == ReportApi::OpenReports
            && known.is_none_or(|(before, _)| before != missing)
        {
            warn!("policy reports do not go to openreports.io: {reason}");
        }
        let lifetime = if missing.is_some() {
            RECHECK.0
        } else {
            RECHECK.1
        };
        (self.rights).insert(api, (missing.clone(), Instant::now() + lifetime));
        Ok(missing)
    }
}

impl Reports {
    /// As `is_granted` last chose.
    pub(super) fn api(&self) -> ReportApi {
        *self.state.access.api.borrow()
    }

    pub(super) async fn is_granted(&self) -> Result<bool, ApiError> {
        let mut state = self.state.access.known.lock().await;
        let catalog = self.cluster.catalog.get().await?;
        let mut obstacle = Some("the CRDs of wgpolicyk8s.io/v1alpha2 are not installed".to_owned());
        for api in ReportApi::ALL {
            let is_wanted = api == ReportApi::WgPolicy || self.settings.openreports;
            if obstacle.is_some() && is_wanted && api.is_served(&catalog.served) {
                obstacle = state.missing(&self.cluster.api, api).await?;
                if obstacle.is_none() && api != self.api() {
                    info!("policy reports go to {}", api.api_version());
                    self.state.access.api.send_replace(api);
                }
            }
        }
        match &obstacle {
            _ if obstacle == state.obstacle => {}
            Some(reason) => warn!("policy reports are off: {reason}"),
            None => info!("policy reports are on"),
        }
        state.obstacle = obstacle;
        Ok(state.obstacle.is_none())
    }
}

async fn missing_right(client: &Api, api: ReportApi) -> Result<Option<String>, ApiError> {
    for reports in api.collections() {
        for verb in VERBS {
            let (group, resource) = (reports.group, reports.resource);
            let attributes = json!({"verb": verb, "group": group, "resource": resource});
            if !allows_us(client, &attributes).await? {
                return Ok(Some(format!("kubegate may not {verb} {resource}.{group}")));
            }
        }
    }
    Ok(None)
}

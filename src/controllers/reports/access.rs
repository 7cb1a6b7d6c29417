//! Whether reports can be written at all. While they cannot, one log line says why.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use super::Reports;
use super::entry::{CLUSTER_WIDE, NAMESPACED};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::Catalog;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const VERBS: [&str; 5] = ["list", "get", "create", "update", "delete"];
/// How long the server's answer on our rights is trusted: a refusal, and a grant.
pub(super) const RECHECK: (Duration, Duration) =
    (Duration::from_secs(20), Duration::from_secs(600));

#[derive(Default)]
pub(super) struct ReportAccess(Mutex<KnownAccess>);

#[derive(Default)]
struct KnownAccess {
    /// The right that we lack, if any, and when to ask again.
    rights: Option<(Option<String>, Instant)>,
    obstacle: Option<String>,
}

impl Reports {
    pub(super) async fn is_granted(&self) -> Result<bool, ApiError> {
        let mut state = self.state.access.0.lock().await;
        let is_defined = are_defined(&*self.cluster.catalog.get().await?);
        let obstacle = match &state.rights {
            _ if !is_defined => {
                Some("the CRDs of wgpolicyk8s.io/v1alpha2 are not installed".to_owned())
            }
            Some((missing, expires)) if Instant::now() < *expires => missing.clone(),
            _ => {
                let missing = missing_right(&self.cluster.api).await?;
                let lifetime = if missing.is_some() {
                    RECHECK.0
                } else {
                    RECHECK.1
                };
                state.rights = Some((missing.clone(), Instant::now() + lifetime));
                missing
            }
        };
        match &obstacle {
            _ if obstacle == state.obstacle => {}
            Some(reason) => warn!("policy reports are off: {reason}"),
            None => info!("policy reports are on"),
        }
        state.obstacle = obstacle;
        Ok(state.obstacle.is_none())
    }
}

pub(super) fn are_defined(catalog: &Catalog) -> bool {
    [NAMESPACED, CLUSTER_WIDE].iter().all(|reports| {
        let served = catalog.named(reports.group, reports.resource);
        served.is_some_and(|served| served.versions.iter().any(|v| v == reports.version))
    })
}

async fn missing_right(api: &Api) -> Result<Option<String>, ApiError> {
    for reports in [NAMESPACED, CLUSTER_WIDE] {
        for verb in VERBS {
            let (group, resource) = (reports.group, reports.resource);
            let attributes = json!({"verb": verb, "group": group, "resource": resource});
            let review = json!({"spec": {"resourceAttributes": attributes}});
            let answer = api.post(REVIEWS, &review).await?;
            if answer.pointer("/status/allowed") != Some(&Value::Bool(true)) {
                return Ok(Some(format!("kubegate may not {verb} {resource}.{group}")));
            }
        }
    }
    Ok(None)
}

//! Each running kubegate says what it is, under a key of its own in one ConfigMap.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::k8s::attributes::UserInfo;

pub(crate) const NAME: &str = "kubegate-instances";
/// Leaves room for clocks that differ.
const SILENT_AFTER_SECONDS: i64 = 45;

/// Other releases read this, so a field may be added but never changed.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Instance {
    pub(crate) version: String,
    pub(crate) host: String,
    pub(crate) listen: String,
    /// Whether it accepts client certificates.
    pub(crate) impersonates: bool,
    pub(crate) webhook_port: Option<u16>,
    pub(crate) has_backstop: bool,
    /// The group and resource of each link's source.
    pub(crate) link_sources: Vec<(String, String)>,
    pub(crate) observes: bool,
    /// The end of the pause of everything that it follows, in Unix seconds.
    pub(crate) paused_until: Option<i64>,
    /// The partial pause that it follows, in words.
    pub(crate) partial_pause: Option<String>,
    /// The names in that which mean no policy.
    pub(crate) pause_problems: Vec<String>,
    /// Whether it has brought the webhook and the backstop in step with that, or with its end.
    pub(crate) has_installed_pause: bool,
    /// Its `--exception-namespace`, or empty without one.
    pub(crate) exception_namespace: Option<String>,
    pub(crate) reports: bool,
    pub(crate) scans: bool,
    pub(crate) generates_certificate: bool,
    /// When each certificate expires, in Unix seconds.
    pub(crate) certificates: BTreeMap<String, i64>,
    pub(crate) user: UserInfo,
    pub(crate) is_ready: bool,
    pub(crate) has_broken_files: bool,
    pub(crate) policy_selector: String,
    /// The rules that hold its first start back.
    pub(crate) held_by: Vec<String>,
    /// The background work that waits, and why.
    pub(crate) background_holds: Vec<String>,
    /// Whether it leads with no election.
    pub(crate) is_alone: bool,
    /// Why it does not take the Lease even when that is free.
    pub(crate) cannot_lead: Option<String>,
    pub(crate) seen: i64,
}

impl Instance {
    pub(crate) fn silent_for(&self) -> i64 {
        jiff::Timestamp::now().as_second().saturating_sub(self.seen)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.silent_for() < SILENT_AFTER_SECONDS
    }

    pub(crate) fn is_enforcer(&self) -> bool {
        self.is_running() && !self.observes
    }

    pub(crate) fn is_scanning(&self) -> bool {
        self.is_ready && self.scans
    }

    /// Tells it from the other replicas, and survives its restart.
    pub(crate) fn key(&self) -> String {
        format!("{}_{}", self.host, self.listen)
            .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
    }
}

pub(crate) async fn read(
    api: &Api,
    namespace: &str,
) -> Result<BTreeMap<String, Instance>, ApiError> {
    let stored: Value = api
        .find(&CONFIG_MAPS.within(namespace).item(NAME))
        .await?
        .unwrap_or_default();
    let entries = stored
        .get("data")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let parse = |text: &Value| serde_json::from_str(text.as_str()?).ok();
    Ok(entries
        .map(|(key, text)| (key.clone(), parse(text).unwrap_or_default()))
        .collect())
}

//! Refuses an API server that is too old.

use std::time::Duration;

use serde_json::Value;
use tracing::warn;

use super::api::Api;
use crate::k8s::pointer::text;
use crate::k8s::support::Reminder;

const OLDEST: (u32, u32) = (1, 30);
const RETRY: Duration = Duration::from_secs(1);
const REMIND: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the API server is {0}; kubegate needs Kubernetes {major}.{minor} or later", major = OLDEST.0, minor = OLDEST.1)]
pub(crate) struct TooOldError(String);

/// Waits for as long as the server is unreachable.
pub(crate) async fn await_supported(api: &Api) -> Result<(), TooOldError> {
    let mut log = Reminder::new(REMIND);
    loop {
        match api.get::<Value>("/version").await {
            Ok(reply) => return check(text(&reply, "/gitVersion")),
            Err(error) if log.is_due(()) => {
                warn!(%error, "waiting for the API server; writes get 503 until it answers");
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY).await;
    }
}

pub(crate) fn check(version: &str) -> Result<(), TooOldError> {
    match parse(version) {
        Some(release) if release < OLDEST => Err(TooOldError(version.to_owned())),
        _ => Ok(()),
    }
}

/// The major and minor number.
pub(super) fn parse(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version
        .trim_start_matches('v')
        .split('.')
        .map(str::parse::<u32>);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_older_servers_are_refused() {
        assert_eq!(
            check("v1.29.8-eks-a737599").unwrap_err().to_string(),
            "the API server is v1.29.8-eks-a737599; kubegate needs Kubernetes 1.30 or later"
        );
        for version in ["v1.30.0", "v1.34.3-gke.100", "v1.100.0", "v2.0.0"] {
            assert!(check(version).is_ok(), "{version}");
        }
    }
}

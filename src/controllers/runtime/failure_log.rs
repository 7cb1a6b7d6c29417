//! Logs a lasting failure once, not once for each object or attempt.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::ReconcileError;
use crate::k8s::support::locked;

const REMINDER: Duration = Duration::from_secs(3600);

/// When each job and cause was last logged.
#[derive(Default)]
pub(crate) struct FailureLog(Mutex<HashMap<(String, String), Instant>>);

impl FailureLog {
    /// `job` must come from a small set: it may name a kind, but not an object.
    pub(crate) fn failed(&self, job: &str, error: &ReconcileError) {
        if self.is_new(job, error) {
            warn!(%error, "cannot {job}");
        } else {
            debug!(%error, "cannot {job}");
        }
    }

    pub(super) fn is_new(&self, job: &str, error: &ReconcileError) -> bool {
        let cause = match error {
            // The server's message names the object.
            ReconcileError::Api(error) => format!("{:?}", error.code()),
            ReconcileError::Other(message) => message.clone(),
        };
        let (key, mut logged) = ((job.to_owned(), cause), locked(&self.0));
        logged.retain(|_, when| when.elapsed() < REMINDER);
        !logged.contains_key(&key) && logged.insert(key, Instant::now()).is_none()
    }

    /// The next failure is logged again.
    pub(super) fn recovered(&self, controller: &str) {
        let mut logged = locked(&self.0);
        if !logged.is_empty() {
            logged.clear();
            info!(controller, "works again");
        }
    }
}

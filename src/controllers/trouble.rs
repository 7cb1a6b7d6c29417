//! Logs a lasting failure once, not once for each object.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tracing::{debug, warn};

use crate::cluster::api::ApiError;
use crate::k8s::support::locked;

const REMINDER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Trouble(Mutex<HashMap<(String, Option<u16>), Instant>>);

impl Trouble {
    /// `doing` must come from a small set: it may name a kind, but not an object.
    pub(super) fn log(&self, doing: &str, error: &ApiError) {
        let mut logged = locked(&self.0);
        logged.retain(|_, when| when.elapsed() < REMINDER);
        let mut is_new = false;
        logged
            .entry((doing.to_owned(), error.code()))
            .or_insert_with(|| {
                is_new = true;
                Instant::now()
            });
        if is_new {
            warn!(%error, "cannot {doing}");
        } else {
            debug!(%error, "cannot {doing}");
        }
    }
}

/// Whether a create failed only because its namespace is gone or going.
pub(super) fn is_namespace_gone(error: &ApiError) -> bool {
    let message = error.to_string();
    match error.code() {
        Some(403) => message.ends_with("because it is being terminated"),
        Some(404) => message.starts_with("namespaces "),
        _ => false,
    }
}

/// Whether the same request may succeed in a moment.
pub(super) fn is_passing(error: &ApiError) -> bool {
    match error {
        ApiError::Refused { code, .. } => matches!(code, 409 | 410 | 429 | 500..),
        ApiError::Busy { .. } | ApiError::Unreachable(_) => true,
        ApiError::Unreadable { .. } => false,
    }
}

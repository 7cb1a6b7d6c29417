//! The id that leads from a denial to its log line.

use std::fmt;

use crate::admission::judge::Judged;
use crate::engine::{RuleResult, failed_conditions};

#[derive(Clone, Copy)]
pub(crate) struct DenialId(u64);

impl DenialId {
    /// `None` where no line is logged for it to find.
    pub(crate) fn new() -> Option<Self> {
        tracing::enabled!(tracing::Level::INFO).then(|| Self(fastrand::u64(..1 << 48)))
    }

    /// Puts it last, so that whatever searches the message for Kyverno's words still finds them.
    pub(crate) fn append(id: Option<Self>, message: String) -> String {
        match id {
            Some(id) if message.ends_with('\n') => format!("{message}(id {id})"),
            Some(id) => format!("{message} (id {id})"),
            None => message,
        }
    }
}

/// A denial's message and warnings. There are warnings only for an error in a match condition: its
/// message stays in the API server's exact words, which name no policy.
pub(crate) fn worded_denial(
    judged: &Judged,
    message: String,
    id: Option<DenialId>,
) -> (String, Vec<String>) {
    let warning = |result: &RuleResult| {
        let policy = result.policy.key();
        DenialId::append(
            id,
            format!("policy {policy}: a match condition could not be evaluated"),
        )
    };
    match Vec::from_iter(failed_conditions(&judged.results).into_iter().map(warning)) {
        warnings if warnings.is_empty() => (DenialId::append(id, message), warnings),
        warnings => (message, warnings),
    }
}

impl fmt::Display for DenialId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:012x}", self.0)
    }
}

//! How the proxy and the webhook agree that a write is mutated exactly once.
//!
//! An impersonated write carries an extra for which the API server skips the webhook. A token's
//! write cannot, so the proxy leaves its mutation to the webhook once a preview proves that the
//! webhook ran the current policies.

use serde_json::Value;

/// The user extra on writes that the proxy has dealt with.
pub(crate) const JUDGED: &str = "kubegate.io/judged";

/// The `dryRun` of the proxy's previews. The server accepts the repetition and shows it to
/// admission. Anybody may send it, and gains nothing: a dry run stores nothing.
pub(crate) const PREVIEW_DRY_RUN: [&str; 2] = ["All", "All"];

/// CEL that is false for the proxy's previews.
pub(crate) const NOT_A_PREVIEW: &str = "!(request.?dryRun.orValue(false) && dyn(request).?options.?dryRun.orValue([]) == ['All', 'All'])";

const PROOF: &str = "kubegate-mutation: ";
const DECLINED: &str = "declined";

/// CEL that is false for a write that the proxy has dealt with.
pub(crate) fn not_marked() -> String {
    format!("!(has(request.userInfo.extra) && '{JUDGED}' in request.userInfo.extra)")
}

pub(super) fn is_preview(options: &Value) -> bool {
    options
        .get("dryRun")
        .and_then(Value::as_array)
        .is_some_and(|modes| modes.len() > 1)
}

/// What the webhook says in a warning on a preview.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    /// It mutated with the policy set that has this digest.
    Ran(String),
    /// A rule blocks the write, which the proxy is left to find and report.
    Declined,
}

impl Proof {
    pub(super) fn warning(&self) -> String {
        match self {
            Self::Ran(digest) => format!("{PROOF}{digest}"),
            Self::Declined => format!("{PROOF}{DECLINED}"),
        }
    }

    /// Reads the value of a `Warning` header.
    pub(crate) fn read(header: &[u8]) -> Option<Self> {
        let text = str::from_utf8(header)
            .ok()?
            .strip_prefix("299 - \"")?
            .strip_suffix('"')?;
        match text.strip_prefix(PROOF)? {
            DECLINED => Some(Self::Declined),
            digest => Some(Self::Ran(digest.to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_warning_is_a_proof() {
        let header = |text: &str| format!("299 - \"{text}\"").into_bytes();
        for proof in [Proof::Ran("ab12".to_owned()), Proof::Declined] {
            assert_eq!(Proof::read(&header(&proof.warning())), Some(proof));
        }
        assert_eq!(
            Proof::read(&header("unknown field \\\"kubegate-mutation: ab12\\\"")),
            None
        );
    }
}

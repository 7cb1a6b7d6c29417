//! What a policy's status says of its native policy.

use crate::admission::policies::Condition;
use crate::engine::native::coverage::RuleCover;

const CONDITION: &str = "Backstop";

/// What a policy's status says of its `rules`.
pub(super) fn condition(rules: &[RuleCover]) -> Condition {
    let lacking = rules.iter().filter(|rule| !rule.is_complete());
    let lacking: Vec<String> = lacking.map(ToString::to_string).collect();
    let (reason, message) = match rules.iter().any(RuleCover::is_enforced) {
        _ if lacking.is_empty() => (
            "Enforced",
            "The API server enforces every enforcing rule by itself".to_owned(),
        ),
        true => ("PartlyEnforced", lacking.join("; ")),
        false => ("NotTranslated", lacking.join("; ")),
    };
    Condition {
        kind: CONDITION,
        holds: lacking.is_empty(),
        reason,
        message,
    }
}

pub(super) fn failure(cause: &str) -> Condition {
    Condition {
        kind: CONDITION,
        holds: false,
        reason: "NotInstalled",
        message: format!("the native policy cannot be written: {cause}"),
    }
}

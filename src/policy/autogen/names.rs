//! Relates a copy to its rule by name alone, for callers that do not have the policy.

use super::PREFIX;
use crate::policy::checks::MAX_NAME;

const CRON_JOB_PREFIX: &str = "autogen-cronjob-";

/// The name of the rule that `rule` is a copy of, or else its own. A long one has lost its end.
pub(crate) fn written_name(rule: &str) -> &str {
    match rule {
        // A CEL policy's rule has no name.
        "autogen" | "autogen-cronjob" => "",
        _ => (rule
            .strip_prefix(CRON_JOB_PREFIX)
            .or(rule.strip_prefix(PREFIX)))
        .unwrap_or(rule),
    }
}

/// Whether `rule` is `written` or a copy of it.
pub(crate) fn names_rule(written: &str, rule: &str) -> bool {
    let is_copy =
        |stem: &str| stem == written || rule.len() == MAX_NAME && written.starts_with(stem);
    let has_prefix = |prefix| rule.strip_prefix(prefix).is_some_and(is_copy);
    rule == written || has_prefix(PREFIX) || has_prefix(CRON_JOB_PREFIX)
}

/// Whether each is one rule or a copy of it.
pub(crate) fn is_same_rule(one: &str, other: &str) -> bool {
    written_name(one) == written_name(other) || names_rule(one, other) || names_rule(other, one)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_known_by_its_whole_prefix_and_despite_its_cut() {
        let long = "a".repeat(60);
        let cut = format!("autogen-{}", "a".repeat(55));
        for (one, other, expected) in [
            ("x", "autogen-x", true),
            ("autogen-cronjob-x", "autogen-x", true),
            ("", "autogen-cronjob", true),
            (&long, &cut, true),
            ("erate-x", "autogenerate-x", false),
            ("xy", "autogen-x", false),
        ] {
            assert_eq!(is_same_rule(one, other), expected, "{one} {other}");
            assert_eq!(is_same_rule(other, one), expected, "{other} {one}");
        }
    }
}

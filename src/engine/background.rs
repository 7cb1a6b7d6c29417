//! Runs the rules that act once a trigger is stored.

use super::lookups::{Facts, Lookups};
use super::request::Request;
use super::result::{RuleResult, Status};
use super::rule::{Invocation, by_policy};
use crate::policy::{Phase, Selection};

/// A rule that does not match has no result. One with targets has a result for each of them.
///
/// Only a pass means that the effects are all that the rule wants. An error may carry some too,
/// since an element that fails stops no other.
pub(crate) fn background(
    selection: &Selection,
    request: &Request,
    lookups: &dyn Lookups,
) -> Vec<RuleResult> {
    let facts = Facts::new(lookups);
    let mut results = Vec::new();
    for rules in by_policy(selection, Phase::Background) {
        for selected in rules {
            let (invocation, first) = (
                Invocation::new(selection, selected, request, &facts),
                results.len(),
            );
            let last = invocation.run_on_targets(&mut results);
            results.extend(last);
            let mut own = results.iter().skip(first);
            if selected.policy.stops_at_first_rule() && own.any(|it| it.status == Status::Pass) {
                break;
            }
        }
    }
    results
}

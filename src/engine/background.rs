//! Runs the rules that act once a trigger is stored.

use super::lookups::{Facts, Lookups};
use super::request::Request;
use super::result::RuleResult;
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
    (by_policy(selection, Phase::Background).flatten())
        .filter_map(|selected| Invocation::new(selection, selected, request, &facts).run())
        .collect()
}

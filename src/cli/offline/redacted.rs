//! A request's results and explanations, without anything that could quote a Secret.

use serde_json::Value;

use crate::admission::report::publishable;
use crate::engine::{Explainer, Explanation, RuleResult};
use crate::k8s::attributes::Target;
use crate::policy::Selected;

#[derive(Default)]
pub(crate) struct RedactedResults {
    pub(crate) results: Vec<RuleResult>,
    pub(crate) explanations: Vec<Explanation>,
    /// The object before and after its mutations.
    pub(crate) mutation: Option<[Value; 2]>,
    /// Whether a mutation may have copied a Secret's data into the object.
    pub(crate) is_tainted: bool,
}

impl RedactedResults {
    pub(crate) fn new(
        explainer: Option<&Explainer>,
        target: &Target,
        results: &[RuleResult],
    ) -> Self {
        let is_tainted = explainer.is_some_and(Explainer::is_tainted)
            || results.iter().any(RuleResult::may_have_copied_credential);
        let redacted = |result| redact(result, is_tainted, target);
        Self {
            results: results.iter().map(redacted).collect(),
            explanations: Vec::new(),
            mutation: explainer.and_then(|it| it.mutation(target.operation)),
            is_tainted,
        }
    }

    /// `not_run` gives the caller's own reason, if it has one, for not running a rule.
    pub(crate) fn explain<'s>(
        &mut self,
        explainer: &Explainer,
        rules: impl Iterator<Item = Selected<'s>>,
        target: &Target,
        not_run: impl Fn(&Selected) -> Option<&'static str>,
    ) {
        let explanations = explainer.explain(rules, target, &self.results, not_run);
        self.explanations.extend(explanations);
    }
}

/// `is_tainted` says that the object itself may hold a credential, which any result could quote.
pub(super) fn redact(result: &RuleResult, is_tainted: bool, target: &Target) -> RuleResult {
    let mut result = result.clone();
    result.saw_credential |= is_tainted;
    publishable(&result, target)
}

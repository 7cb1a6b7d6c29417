//! A request's results with the reasons for them, fit to be printed whatever Secret was near.

use serde_json::Value;

use crate::admission::report::publishable;
use crate::engine::{Explainer, Explanation, RuleResult};
use crate::k8s::attributes::Target;
use crate::policy::Selected;

#[derive(Default)]
pub(crate) struct Account {
    pub(crate) results: Vec<RuleResult>,
    pub(crate) explanations: Vec<Explanation>,
    /// The object before and after its mutations.
    pub(crate) mutation: Option<[Value; 2]>,
    /// Whether a mutation may have copied a Secret's data into the object.
    pub(crate) is_tainted: bool,
}

impl Account {
    pub(crate) fn new(
        explainer: Option<&Explainer>,
        target: &Target,
        results: &[RuleResult],
    ) -> Self {
        let is_tainted = explainer.is_some_and(Explainer::is_tainted)
            || results.iter().any(RuleResult::may_have_copied_credential);
        let censored = |result: &RuleResult| {
            let mut result = result.clone();
            result.saw_credential |= is_tainted;
            publishable(&result, target)
        };
        Self {
            results: results.iter().map(censored).collect(),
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

//! Judges a product before its controller has tried to make it.

use crate::admission::report::{policy_and_rule, publishable};
use crate::engine::{self, Exclusions, Lookups, Request, RuleResult};
use crate::k8s::credential;
use crate::policy::PolicySet;

/// A product that the policies would deny.
pub(crate) struct Prediction {
    pub(crate) product: Request,
    blocking: Vec<RuleResult>,
}

impl Prediction {
    pub(crate) fn of(
        mut product: Request,
        set: &PolicySet,
        exclusions: &Exclusions,
        lookups: &dyn Lookups,
    ) -> Option<Self> {
        let is_excluded = exclusions.covers(product.target(), Some(product.name()))
            || (product.user()).is_some_and(|user| exclusions.covers_user(user));
        if is_excluded {
            return None;
        }
        let selection = set.select(product.target());
        let mut blocking = engine::mutate(&selection, &mut product, lookups);
        blocking.extend(engine::validate(&selection, &product, lookups));
        blocking.retain(|result| result.blocks);
        (!blocking.is_empty()).then_some(Self { product, blocking })
    }

    /// For the source's creator.
    pub(super) fn warnings(&self, source_kind: &str) -> Vec<String> {
        let warning = |result| self.sentence(source_kind, result);
        self.blocking.iter().map(warning).collect()
    }

    /// For Events. The product is made of the source, so a message can quote either.
    pub(crate) fn publishable_notes(
        &self,
        source_kind: &str,
        source_resource: &str,
    ) -> Vec<String> {
        let note = |result: &RuleResult| {
            let mut result = result.clone();
            result.saw_credential |= credential::in_resource(source_resource, "");
            self.sentence(source_kind, &publishable(&result, self.product.target()))
        };
        self.blocking.iter().map(note).collect()
    }

    fn sentence(&self, source_kind: &str, result: &RuleResult) -> String {
        format!(
            "the {} {} that this {source_kind} asks for would be denied by policy {}: {}",
            self.product.target().kind,
            self.product.name(),
            policy_and_rule(result),
            result.message
        )
    }
}

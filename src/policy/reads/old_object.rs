//! Which parts of a rule can run when only the stored object's name is known.
//!
//! The answer is not cached, since few callers may write an object that they cannot read.

use super::tracer::Tracer;
use super::variables::Analysis;
use super::{KindFamily, cel};
use crate::k8s::attributes::{Operation, Target};
use crate::policy::{Condition, ConditionUse, Exception, Selected};

#[derive(Clone, Copy)]
pub(crate) enum RulePart<'a> {
    /// `match` and `exclude`.
    Filters,
    MatchConditions,
    Precondition(&'a Condition),
    Exception(&'a Exception),
    /// Everything that runs once the rule matches, but its exceptions.
    Rest,
}

impl Selected<'_> {
    pub(crate) fn needs_stored_object(self, part: RulePart<'_>, target: &Target) -> bool {
        let mut tracer = Tracer::new(KindFamily::of(target));
        tracer.may_lack_name = false;
        let mut analysis = Analysis::new(self.rule, tracer);
        match (part, self.policy.match_conditions()) {
            (RulePart::Filters, _) => analysis.filters(),
            (RulePart::MatchConditions, Some(program)) => {
                cel::program(&mut analysis.tracer, program, [])
            }
            (RulePart::MatchConditions, None) => {}
            (RulePart::Precondition(condition), _) => {
                analysis.context(&self.rule.context);
                // This use reads the most, so it stands for any.
                analysis.condition(condition, ConditionUse::Mutate);
            }
            (RulePart::Exception(exception), _) => {
                if !exception.conditions.is_empty() {
                    analysis.context(&self.rule.context);
                }
                analysis.exception(exception);
            }
            (RulePart::Rest, _) => analysis.rule(),
        }
        let footprint = analysis.tracer.finish();
        // In a deletion, the old object stands in for the new one too.
        footprint.old_object.goes_beyond_name()
            || target.operation == Operation::Delete && footprint.object.goes_beyond_name()
    }
}

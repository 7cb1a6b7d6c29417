//! Which parts of a rule can run when only the stored object's name is known.
//!
//! It is worked out for each request, as few callers may write what they cannot read.

use super::tracer::Tracer;
use super::variables::{Analysis, Honouring};
use super::{Family, cel};
use crate::k8s::attributes::{Operation, Target};
use crate::policy::{Condition, Exception, Selected};

#[derive(Clone, Copy)]
pub(crate) enum Part<'a> {
    /// `match` and `exclude`.
    Filters,
    MatchConditions,
    Precondition(&'a Condition),
    Exception(&'a Exception),
    /// Everything that runs once the rule matches, but its exceptions.
    Rest,
}

impl Selected<'_> {
    pub(crate) fn needs_stored_object(self, part: Part<'_>, target: &Target) -> bool {
        let mut tracer = Tracer::new(Family::of(target));
        tracer.may_lack_name = false;
        let mut analysis = Analysis::new(self.rule, tracer);
        match (part, self.policy.gate()) {
            (Part::Filters, _) => analysis.filters(),
            (Part::MatchConditions, Some(gate)) => cel::program(&mut analysis.tracer, gate, []),
            (Part::MatchConditions, None) => {}
            (Part::Precondition(condition), _) => {
                analysis.context(&self.rule.context);
                analysis.condition(condition, Honouring::Neither);
            }
            (Part::Exception(exception), _) => {
                if !exception.conditions.is_empty() {
                    analysis.context(&self.rule.context);
                }
                analysis.exception(exception);
            }
            (Part::Rest, _) => analysis.rule(),
        }
        let footprint = analysis.tracer.finish();
        // In a deletion, the old object stands in for the new one too.
        footprint.old_object.goes_beyond_name()
            || target.operation == Operation::Delete && footprint.object.goes_beyond_name()
    }
}

//! Runs a rule as far as it can run when only the stored object's name is known.

use super::condition::Effect;
use super::result::Status;
use super::rule::{Finding, Trial};
use super::scope::Frame;
use crate::policy::{Body, Condition, Part, Phase};

/// It blocks under any `failurePolicy`, or giving up the right to read would be a way past the rule.
pub(super) fn finding() -> Finding {
    let message = "the rule needs the stored object, which neither you nor kubegate may read: \
                   either needs the right to get it";
    Finding {
        ignores_failure_policy: true,
        ..Finding::new(Status::Error, message)
    }
}

impl Trial<'_> {
    pub(super) fn is_blind_to(&self, part: Part<'_>) -> bool {
        self.request.hides_old_object()
            && (self.selected).needs_stored_object(part, self.request.target())
    }

    /// Such a check is selected for a deletion only so that an error in its preconditions is heard.
    pub(super) fn passes_whatever_is_stored(&self) -> bool {
        self.request.hides_old_object()
            && self.request.is_deletion()
            && matches!(&self.selected.rule.body, Body::Validate(it) if it.check.ignores_deletion())
    }

    /// Whether the preconditions that can be evaluated settle that the rule does not apply.
    pub(super) fn unmet_whatever_is_stored(&self, frame: &Frame) -> bool {
        let rule = self.selected.rule;
        let effect = match rule.phase {
            Phase::Validate => Effect::Restricts,
            Phase::Mutate => Effect::Mutates,
        };
        let is_false = |condition: &Condition| {
            !self.is_blind_to(Part::Precondition(condition))
                && frame.all().holds(condition, effect) == Ok(false)
        };
        let (any, all) = (&rule.preconditions.any, &rule.preconditions.all);
        !matches!(rule.body, Body::Unrunnable { .. })
            && (all.iter().any(is_false) || !any.is_empty() && any.iter().all(is_false))
    }

    /// A rule that only may match is run, and that does no harm unless it would deny or mutate.
    pub(super) fn unless_guessed(&self, found: Finding) -> Finding {
        let (rule, object) = (self.selected.rule, self.request.object());
        let acts = match rule.phase {
            Phase::Validate => found.status == Status::Fail,
            Phase::Mutate => found.status == Status::Pass,
        };
        let selects_new_object = || {
            let mut selectors = rule.matches.filters.iter().flat_map(|it| &it.selector);
            !object.is_null() && selectors.all(|selector| selector.matches(object))
        };
        match acts && self.is_blind_to(Part::Filters) && !selects_new_object() {
            true => finding(),
            false => found,
        }
    }
}

//! Runs as much of a rule as is possible when neither the caller nor kubegate may read the stored
//! object, so that the old object holds only a name.

use super::result::Status;
use super::rule::{Invocation, Response};
use super::scope::Frame;
use crate::policy::{Condition, Phase, RulePart};

/// It blocks under any `failurePolicy`, or giving up the right to read would be a way past the rule.
pub(super) fn error() -> Response {
    let message = "the rule needs the stored object, which neither you nor kubegate may read: \
                   either needs the right to get it";
    Response {
        ignores_failure_policy: true,
        ..Response::new(Status::Error, message)
    }
}

impl Invocation<'_> {
    pub(super) fn lacks_old_object_for(&self, part: RulePart<'_>) -> bool {
        self.request.hides_old_object()
            && (self.selected).needs_stored_object(part, self.request.target())
    }

    /// A check that ignores deletions is selected for one only to report errors in its preconditions.
    pub(super) fn ignores_hidden_deletion(&self) -> bool {
        self.request.hides_old_object()
            && self.request.is_deletion()
            && self
                .selected
                .rule
                .body
                .validation()
                .is_some_and(|it| it.check.ignores_deletion())
    }

    /// Whether the preconditions that can be evaluated settle that the rule does not apply.
    pub(super) fn is_unmet_without_old_object(&self, frame: &Frame) -> bool {
        let rule = self.selected.rule;
        let Some(usage) = rule.body.precondition_use() else {
            return false;
        };
        let is_false = |condition: &Condition| {
            !self.lacks_old_object_for(RulePart::Precondition(condition))
                && frame.all().holds(condition, usage) == Ok(false)
        };
        let (any, all) = (&rule.preconditions.any, &rule.preconditions.all);
        all.iter().any(is_false) || !any.is_empty() && any.iter().all(is_false)
    }

    /// A rule whose `match` needs the stored object is run as if it matched. If it would then deny
    /// or mutate, that result rests on a guess and becomes an error.
    pub(super) fn unless_match_assumed(&self, found: Response) -> Response {
        let (rule, object) = (self.selected.rule, self.request.object());
        let acts = match rule.phase {
            Phase::Validate | Phase::Background => found.status == Status::Fail,
            Phase::Mutate => found.status == Status::Pass,
        };
        let selects_new_object = || {
            let mut selectors = rule.matches.filters.iter().flat_map(|it| &it.selector);
            !object.is_null() && selectors.all(|selector| selector.matches(object))
        };
        match acts && self.lacks_old_object_for(RulePart::Filters) && !selects_new_object() {
            true => error(),
            false => found,
        }
    }
}

//! Tells what a generate or mutate-existing rule did, in Events, reports and metrics.

use crate::engine::{Request, RuleResult};
use crate::k8s::reference::ObjectReference;

/// One result, once its effects have been performed.
pub(crate) struct Outcome<'a> {
    /// The trigger's.
    pub(crate) request: &'a Request,
    /// It has been turned into an error if a write failed.
    pub(crate) result: &'a RuleResult,
    /// The downstreams or the target, as the server has them now.
    pub(crate) objects: Vec<(ObjectReference, Change)>,
    /// Whether a pass or a repair ran the rule, and no write of the trigger.
    pub(crate) is_pass: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Created,
    Updated,
    Unchanged,
}

#[derive(Default)]
pub(crate) struct Outcomes {}

impl Outcomes {
    /// It never waits.
    pub(crate) fn record(&self, _outcome: &Outcome<'_>) {}
}

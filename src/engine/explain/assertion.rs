//! The place at which an assertion tree failed, with what it wanted and what it found there.

use super::{StepWriter, TraceStep};
use crate::expr::assertion::{Expected, Mismatch, Tree};

impl StepWriter<'_> {
    pub(in crate::engine) fn assertion(self, tree: &Tree, mismatch: Option<&Mismatch>) {
        let Some(mismatch) = mismatch else {
            return self.write(TraceStep::new("assert", "", "").holding(Some(true)));
        };
        let sees_no_secret = self.sees_no_secret();
        let at = match sees_no_secret || !tree.iterates() {
            true => mismatch.path.trim_start_matches('.'),
            false => "",
        };
        let step = match &mismatch.expected {
            Expected::Computed(_, value) => {
                TraceStep::new("assert", at, "").with("expected", value, sees_no_secret)
            }
            Expected::Scalar(value) => {
                TraceStep::new("assert", at, "").with("expected", value, true)
            }
            other => TraceStep::new("assert", at, &format!("expected {other}")),
        };
        self.write((step.holding(Some(false))).with("actual", &mismatch.actual, sees_no_secret));
    }
}

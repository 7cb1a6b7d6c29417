//! The place at which an assertion tree failed, with what it wanted and what it found there.

use super::{Scribe, Step};
use crate::expr::assertion::{Expected, Mismatch, Tree};

impl Scribe<'_> {
    pub(in crate::engine) fn assertion(self, tree: &Tree, mismatch: Option<&Mismatch>) {
        let Some(mismatch) = mismatch else {
            return self.write(Step::new("assert", "", "").holding(Some(true)));
        };
        let is_clear = self.is_clear();
        let at = match is_clear || !tree.iterates() {
            true => mismatch.path.trim_start_matches('.'),
            false => "",
        };
        let step = match &mismatch.expected {
            Expected::Computed(_, value) => {
                Step::new("assert", at, "").with("expected", value, is_clear)
            }
            Expected::Scalar(value) => Step::new("assert", at, "").with("expected", value, true),
            other => Step::new("assert", at, &format!("expected {other}")),
        };
        self.write((step.holding(Some(false))).with("actual", &mismatch.actual, is_clear));
    }
}

//! The steps of verifying an image.

use super::{StepWriter, TraceStep};

impl StepWriter<'_> {
    pub(in crate::engine) fn image(self, written: &str, digest: &str) {
        if self.sees_no_secret() {
            let (name, _) = written.split_once('@').unwrap_or((written, ""));
            self.write(TraceStep::new("image", name, "").with("digest", &digest.into(), true));
        }
    }

    pub(in crate::engine) fn signature(
        self,
        attestor: &str,
        name: &str,
        outcome: &Result<(), String>,
    ) {
        let text = match outcome {
            Ok(()) => format!("counts for {attestor}"),
            Err(cause) => format!("does not count for {attestor}: {cause}"),
        };
        let step = TraceStep::new("signature", name, &text);
        self.write(step.holding(Some(outcome.is_ok())).nested());
    }
}

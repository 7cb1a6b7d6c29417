//! Policies that delete on a schedule.

pub(crate) struct Cleanup {}

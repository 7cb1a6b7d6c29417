//! What the proxy and the webhook share: the policies in force, judging, and recording a decision.

pub(crate) mod backstop;
pub(crate) mod expiring_cache;
pub(crate) mod judge;
pub(crate) mod metrics;
pub(crate) mod pause;
pub(crate) mod policies;
pub(crate) mod probe;
pub(crate) mod report;
pub(crate) mod rights;
pub(crate) mod triggers;
pub(crate) mod webhook;

//! Follows the policies in the cluster, and writes their status.

pub(crate) mod expiry;
pub(crate) mod files;
pub(crate) mod status;
pub(crate) mod watch;

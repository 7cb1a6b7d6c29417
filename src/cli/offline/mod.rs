//! Judges manifests with no cluster, for `kubegate apply` and `kubegate test`.
//!
//! Policies run through the same engine as in the proxy. Files stand in for the rest: `values` for
//! variables and the user, `cluster` for lookups.

mod account;
mod checks;
mod cluster;
mod defaults;
mod diff;
mod expectation;
mod fields;
mod global_context;
mod judge;
mod manifest;
mod report;
mod resource;
mod suite;
mod values;

pub(crate) use account::Account;
pub(crate) use cluster::Cluster;
pub(crate) use defaults::Defaults;
pub(crate) use diff::diff;
pub(crate) use expectation::Selector;
pub(crate) use judge::{Judge, Outcome, Policies, Verdict};
pub(crate) use report::{Format, Report, Row, Section};
pub(crate) use resource::Resource;
pub(crate) use suite::Suite;
pub(crate) use values::{Assignment, User, Values};

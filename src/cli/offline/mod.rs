//! Judges manifests with no cluster, for `kubegate apply` and `kubegate test`.
//!
//! Policies run through the same engine as in the proxy. Files stand in for the rest: `values` for
//! variables and the user, `cluster` for lookups.

mod checks;
mod cluster;
mod comparison;
mod defaults;
mod diff;
mod expectation;
mod fields;
mod global_context;
mod judge;
mod manifest;
mod redacted;
mod report;
mod resource;
mod suite;
mod values;

pub(crate) use cluster::FileCluster;
pub(crate) use defaults::Defaults;
pub(crate) use diff::diff;
pub(crate) use expectation::TestCaseSelector;
pub(crate) use judge::{OfflineJudge, OfflineVerdict, PolicyList, RuleOutcome};
pub(crate) use redacted::{RedactedResults, with_reason};
pub(crate) use report::{Report, ReportFormat, ReportRow, ReportSection};
pub(crate) use resource::FileResource;
pub(crate) use suite::Suite;
pub(crate) use values::{Assignment, User, Values};

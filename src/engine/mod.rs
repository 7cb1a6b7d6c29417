//! Judges one admission request against compiled policies.
//!
//! Validation borrows the request's object, and allocates only for what fails.

mod action;
mod background;
mod cel;
mod cleanup;
mod condition;
mod context;
mod effect;
mod exclusions;
mod explain;
mod filter;
mod generate;
mod hidden_old_object;
mod images;
mod lookups;
mod mutate;
mod mutate_existing;
pub(crate) mod native;
mod offenders;
mod operators;
mod patch_template;
mod pattern;
pub(crate) mod pod_security;
mod provenance;
mod request;
mod result;
mod rule;
mod run;
mod scalar;
mod scope;
mod strategic_merge;
#[cfg(test)]
mod tests;
mod validate;

pub(crate) use self::background::background;
pub(crate) use self::cel::rules_out;
pub(crate) use self::effect::{Downstream, Effect};
pub(crate) use self::exclusions::{Exclusions, ResourceFilter};
pub(crate) use self::explain::{Explainer, Explanation, TraceStep};
pub(crate) use self::images::{ImageRule, ResolvedTrust};
#[cfg(feature = "bench")]
pub(crate) use self::lookups::NoLookups;
pub(crate) use self::lookups::{
    GlobalValue, ImageLookups, LookupError, Lookups, RegistryDefaults, Roles, ServedKind,
    ServiceCall,
};
pub(crate) use self::mutate::mutate;
pub(crate) use self::offenders::find_offenders;
pub(crate) use self::request::{Request, RequestParts};
pub(crate) use self::result::{
    OFFENDERS_HEADING, RuleResult, Status, denial, failed_conditions, warnings,
};
pub(crate) use self::rule::matching;
pub(crate) use self::scalar::matches as scalar_matches;
pub(crate) use self::validate::{ANCHORS_UNMET, PRE_EXISTING, validate};
pub(crate) use crate::policy::Phase;

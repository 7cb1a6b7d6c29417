//! Which paths enforce each rule right now.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::controllers::coverage::CoveredRule;

/// Ordered so that `min` is "and" and `max` is "or".
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tristate {
    #[default]
    No,
    Unknown,
    Yes,
}

impl From<bool> for Tristate {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl From<Option<bool>> for Tristate {
    fn from(holds: Option<bool>) -> Self {
        holds.map_or(Self::Unknown, Self::from)
    }
}

/// What is known of the backstop's native policies.
#[derive(Default)]
pub(super) enum NativeState {
    #[default]
    None,
    /// The names of those that are bound and deny.
    InForce(BTreeSet<String>),
    /// Not confirmed, but the replicas say which ones they mean to install.
    AsPlanned,
    /// Not confirmed, and it is not known which rules they are for.
    Unplanned,
}

#[derive(Default)]
pub(super) struct EnforcementPaths {
    pub(super) proxy: Tristate,
    pub(super) webhook: Tristate,
    pub(super) backstop: NativeState,
    pub(super) scan: Tristate,
}

/// A rule, and the paths that enforce it right now.
#[derive(Serialize)]
pub(super) struct RuleCoverage {
    pub(super) policy: String,
    pub(super) rule: String,
    pub(super) action: String,
    pub(super) paths: Vec<&'static str>,
    /// The paths that may enforce it, but could not be checked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) unknown: Vec<&'static str>,
    /// For a rule that enforces: who judges a write around the proxy now, as the leader says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) direct: Option<String>,
    /// What becomes of it with every replica down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) outage: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) notes: Vec<String>,
}

impl EnforcementPaths {
    /// `is_known` is false if the replicas' own list of rules could not be read.
    pub(super) fn cover(&self, rule: CoveredRule, is_known: bool) -> RuleCoverage {
        let meets = |meets: bool| Tristate::from(is_known.then_some(meets));
        let backstop = match (&self.backstop, &rule.native) {
            (NativeState::InForce(names), Some(name)) => names.contains(name).into(),
            (NativeState::AsPlanned, Some(_)) => Tristate::Unknown,
            (NativeState::Unplanned, _) if rule.action.contains("Enforce") => Tristate::Unknown,
            _ => Tristate::No,
        };
        let answers = [
            ("proxy", self.proxy.min(meets(rule.at_admission))),
            ("webhook", self.webhook.min(meets(rule.at_admission))),
            ("backstop", backstop),
            ("scan", self.scan.min(meets(rule.in_scans))),
            // Like the proxy, it needs a replica that neither observes nor is paused.
            (
                "background",
                self.proxy.min(Some(rule.in_background).into()),
            ),
        ];
        let with = |wanted| {
            let paths = answers.iter().filter(move |(_, answer)| *answer == wanted);
            paths.map(|(path, _)| *path).collect()
        };
        RuleCoverage {
            paths: with(Tristate::Yes),
            unknown: with(Tristate::Unknown),
            policy: rule.policy,
            rule: rule.rule,
            action: rule.action,
            direct: rule.direct,
            outage: rule.outage,
            notes: rule.notes,
        }
    }
}

//! Which paths enforce each rule right now.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::controllers::coverage::Rule;

/// Ordered so that the lesser of two is whether both hold.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Answer {
    #[default]
    No,
    CannotSee,
    Yes,
}

impl From<bool> for Answer {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl From<Option<bool>> for Answer {
    fn from(holds: Option<bool>) -> Self {
        holds.map_or(Self::CannotSee, Self::from)
    }
}

/// The backstop's native policies.
#[derive(Default)]
pub(super) enum Natives {
    #[default]
    None,
    /// The names of those that are bound and deny.
    InForce(BTreeSet<String>),
    /// Those that the replicas plan may be in force.
    AsPlanned,
    /// Some may be in force, and nothing says for which rules.
    Unplanned,
}

#[derive(Default)]
pub(super) struct Paths {
    pub(super) proxy: Answer,
    pub(super) webhook: Answer,
    pub(super) backstop: Natives,
    pub(super) scan: Answer,
}

/// A rule, and the paths that enforce it right now.
#[derive(Serialize)]
pub(crate) struct Covered {
    pub(super) policy: String,
    pub(super) rule: String,
    pub(super) action: String,
    pub(super) paths: Vec<&'static str>,
    /// Those that may enforce it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) unknown: Vec<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) notes: Vec<String>,
}

impl Paths {
    /// `is_known` is false where what the replicas make of the rule could not be read.
    pub(super) fn cover(&self, rule: Rule, is_known: bool) -> Covered {
        let meets = |meets: bool| Answer::from(is_known.then_some(meets));
        let backstop = match (&self.backstop, &rule.native) {
            (Natives::InForce(names), Some(name)) => names.contains(name).into(),
            (Natives::AsPlanned, Some(_)) => Answer::CannotSee,
            (Natives::Unplanned, _) if rule.action.contains("Enforce") => Answer::CannotSee,
            _ => Answer::No,
        };
        let answers = [
            ("proxy", self.proxy.min(meets(rule.at_admission))),
            ("webhook", self.webhook.min(meets(rule.at_admission))),
            ("backstop", backstop),
            ("scan", self.scan.min(meets(rule.in_scans))),
        ];
        let with = |wanted| {
            let paths = answers.iter().filter(move |(_, answer)| *answer == wanted);
            paths.map(|(path, _)| *path).collect()
        };
        Covered {
            paths: with(Answer::Yes),
            unknown: with(Answer::CannotSee),
            policy: rule.policy,
            rule: rule.rule,
            action: rule.action,
            notes: rule.notes,
        }
    }
}

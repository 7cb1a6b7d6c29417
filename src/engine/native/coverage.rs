//! Which rules the backstop enforces, and why not the others.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cover {
    /// Each gap completes "it is not enforced".
    Enforced { gaps: Vec<String> },
    /// The reason completes "because".
    LeftOut { reason: String },
}

/// What became of one enforcing validate rule.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RuleCover {
    /// Empty for the one rule of a CEL policy.
    pub(crate) rule: String,
    pub(crate) cover: Cover,
}

impl RuleCover {
    pub(crate) fn is_enforced(&self) -> bool {
        matches!(self.cover, Cover::Enforced { .. })
    }

    pub(crate) fn is_complete(&self) -> bool {
        matches!(&self.cover, Cover::Enforced { gaps } if gaps.is_empty())
    }

    /// A rule that is left out already keeps its reason.
    pub(super) fn leave_out(&mut self, reason: &str) {
        if self.is_enforced() {
            self.cover = Cover::LeftOut {
                reason: reason.to_owned(),
            };
        }
    }
}

impl fmt::Display for RuleCover {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rule.as_str() {
            "" => out.write_str("the policy ")?,
            name => write!(out, "rule {name} ")?,
        }
        write!(out, "is {}", self.cover)
    }
}

impl fmt::Display for Cover {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Enforced { gaps } if gaps.is_empty() => out.write_str("enforced"),
            Self::Enforced { gaps } => write!(out, "not enforced {}", gaps.join(", nor ")),
            Self::LeftOut { reason } => write!(out, "left out because {reason}"),
        }
    }
}

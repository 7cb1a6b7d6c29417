//! The kinds of rule, and the questions that other code asks about a kind.
//!
//! Every match here names every kind, so a new one does not compile until each question has an
//! answer. Two more do the same: `reads/rule.rs` says what a kind reads, and `engine/rule.rs` runs
//! it. Other code may build a variant, but asks about one only through these methods.
#![deny(
    clippy::wildcard_enum_match_arm,
    clippy::match_wildcard_for_single_variants
)]

use super::cleanup::Cleanup;
use super::condition::ConditionUse;
use super::foreach::ForEach;
use super::generate::Generation;
use super::images::ImageVerification;
use super::mutate_existing::ExistingMutation;
use super::mutation::Mutation;
use super::validation::Validation;
use super::variables::Tree;

/// What a rule does once it applies. A CEL policy compiles to the same kinds as a ClusterPolicy.
pub(crate) enum RuleBody {
    Validate(Validation),
    Mutate {
        mutation: Mutation,
        /// Kyverno expands a rule without `foreach` as a whole, so a variable in its context or
        /// preconditions must resolve even where nothing uses it.
        expanded_first: Option<Tree>,
    },
    VerifyImages(ImageVerification),
    /// The `mutateDigest` of the rule with the same name. It runs after every other mutation.
    PinImages(ImageVerification),
    Generate(Generation),
    MutateExisting(ExistingMutation),
    Cleanup(Cleanup),
    /// A rule that is broken or unsupported. It gives an error for every request that it matches.
    /// The other fields describe the rule as it was meant.
    Unrunnable {
        reason: String,
        phase: Phase,
        /// False for a rule that would never have refused a request, such as `generate`, and
        /// for one that names no readable kind and so is reported on every write.
        may_block: bool,
        ignores_deletion: bool,
    },
}

/// The stage of admission in which a rule runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Mutate,
    Validate,
    /// After the write is stored, or on a schedule.
    Background,
}

/// When a rule may change or refuse a request, rather than only report on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforcement {
    Always,
    /// In the namespaces where its failure action is Enforce.
    ByAction,
    Never,
}

impl RuleBody {
    pub(super) fn phase(&self) -> Phase {
        match self {
            Self::Validate(_) | Self::VerifyImages(_) => Phase::Validate,
            Self::Mutate { .. } | Self::PinImages(_) => Phase::Mutate,
            Self::Generate(_) | Self::MutateExisting(_) | Self::Cleanup(_) => Phase::Background,
            Self::Unrunnable { phase, .. } => *phase,
        }
    }

    pub(crate) fn enforcement(&self) -> Enforcement {
        match self {
            Self::Validate(_) | Self::VerifyImages(_) => Enforcement::ByAction,
            Self::Mutate { .. } | Self::PinImages(_) => Enforcement::Always,
            Self::Generate(_) | Self::MutateExisting(_) | Self::Cleanup(_) => Enforcement::Never,
            Self::Unrunnable {
                may_block, phase, ..
            } => match (may_block, phase) {
                (false, _) | (true, Phase::Background) => Enforcement::Never,
                (true, Phase::Validate) => Enforcement::ByAction,
                (true, Phase::Mutate) => Enforcement::Always,
            },
        }
    }

    /// Whether it looks only at the new object, which a DELETE lacks.
    pub(crate) fn ignores_deletion(&self) -> bool {
        match self {
            Self::Validate(validation) => validation.check.ignores_deletion(),
            Self::Mutate { .. } | Self::VerifyImages(_) | Self::PinImages(_) => true,
            Self::Generate(_) | Self::MutateExisting(_) | Self::Cleanup(_) => false,
            Self::Unrunnable {
                ignores_deletion, ..
            } => *ignores_deletion,
        }
    }

    /// What the rule's preconditions decide. `None` if they must not be evaluated.
    pub(crate) fn precondition_use(&self) -> Option<ConditionUse> {
        match self {
            Self::Validate(_) | Self::VerifyImages(_) | Self::PinImages(_) => {
                Some(ConditionUse::Restrict)
            }
            Self::Mutate { .. }
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::Cleanup(_) => Some(ConditionUse::Mutate),
            // A condition may be the very part that could not be read.
            Self::Unrunnable { .. } => None,
        }
    }

    pub(crate) fn unrunnable_reason(&self) -> Option<&str> {
        match self {
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Cleanup(_) => None,
            Self::Unrunnable { reason, .. } => Some(reason),
        }
    }

    /// What it checks in the admitted object. Only such a rule is translated to a native policy.
    pub(crate) fn validation(&self) -> Option<&Validation> {
        match self {
            Self::Validate(validation) => Some(validation),
            Self::Mutate { .. }
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::Cleanup(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    /// How it changes the admitted object, which a native policy must allow for.
    pub(crate) fn mutation(&self) -> Option<&Mutation> {
        match self {
            Self::Mutate { mutation, .. } => Some(mutation),
            Self::Validate(_)
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::Cleanup(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    pub(crate) fn image_verification(&self) -> Option<&ImageVerification> {
        match self {
            Self::VerifyImages(verification) => Some(verification),
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::PinImages(_)
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::Cleanup(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    pub(crate) fn image_pinning(&self) -> Option<&ImageVerification> {
        match self {
            Self::PinImages(verification) => Some(verification),
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::VerifyImages(_)
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::Cleanup(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    /// What pins the images that this verifies.
    pub(super) fn into_pinning(self) -> Option<Self> {
        match self {
            Self::VerifyImages(verification) => Some(Self::PinImages(verification)),
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::PinImages(_)
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::Cleanup(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    pub(crate) fn generation(&self) -> Option<&Generation> {
        match self {
            Self::Generate(generation) => Some(generation),
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::MutateExisting(_)
            | Self::Cleanup(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    pub(crate) fn existing_mutation(&self) -> Option<&ExistingMutation> {
        match self {
            Self::MutateExisting(existing) => Some(existing),
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::Generate(_)
            | Self::Cleanup(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    pub(crate) fn cleanup(&self) -> Option<&Cleanup> {
        match self {
            Self::Cleanup(cleanup) => Some(cleanup),
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::Generate(_)
            | Self::MutateExisting(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Unrunnable { .. } => None,
        }
    }

    /// Whether triggers fire it, rather than a request under admission or a schedule.
    pub(crate) fn has_triggers(&self) -> bool {
        match self {
            Self::Generate(_) | Self::MutateExisting(_) => true,
            Self::Validate(_)
            | Self::Mutate { .. }
            | Self::Cleanup(_)
            | Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Unrunnable { .. } => false,
        }
    }

    /// Every `foreach` entry, each with the number of entries that enclose it.
    pub(crate) fn loops(&self) -> Vec<(&ForEach, usize)> {
        match self {
            Self::Validate(validation) => validation.check.loops(0),
            Self::Mutate { mutation, .. } => mutation.loops(0),
            Self::Generate(generation) => generation.loops(),
            Self::MutateExisting(existing) => existing.loops(),
            Self::VerifyImages(_)
            | Self::PinImages(_)
            | Self::Cleanup(_)
            | Self::Unrunnable { .. } => Vec::new(),
        }
    }
}

//! Evaluates a block of conditions.

use std::cell::OnceCell;
use std::slice::from_ref;

use super::operators::{Comparison, Side};
use super::scope::View;
use crate::expr::EvalError;
use crate::policy::{Condition, Conditions, Message, Operator};

/// What follows when conditions hold, which decides when a request's wildcards may count.
///
/// In Kyverno a `*` sent with a request is "in" every list. That lets it through an allow list,
/// but also lets a deny list of RBAC resources catch `*`. So it counts only against the sender.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    Restricts,
    Mutates,
    Exempts,
}

impl Effect {
    fn honours_request_wildcards(self, operator: Operator) -> bool {
        match self {
            Self::Restricts => !operator.is_negative(),
            Self::Mutates => false,
            Self::Exempts => operator.is_negative(),
        }
    }
}

pub(super) struct Decision<'c> {
    pub(super) holds: bool,
    /// Those of the conditions that decided the outcome.
    pub(super) messages: Vec<&'c Message>,
}

impl View<'_> {
    pub(super) fn decide<'c>(
        &self,
        conditions: &'c Conditions,
        effect: Effect,
    ) -> Result<Decision<'c>, EvalError> {
        let Conditions { any, all } = conditions;
        let first_that = |list: &'c [Condition], wanted| {
            for condition in list {
                if self.holds(condition, effect)? == wanted {
                    return Ok(Some(condition));
                }
            }
            Ok::<_, EvalError>(None)
        };
        let witness = first_that(any, true)?;
        // Both sides are evaluated, so an error under `all` is heard even if `any` is false.
        let spoiler = first_that(all, false)?;
        let unmet = if witness.is_none() {
            any.as_slice()
        } else {
            &[]
        };
        let holds = unmet.is_empty() && spoiler.is_none();
        let deciders = if holds {
            [witness.map_or(&[][..], from_ref), all]
        } else {
            [unmet, spoiler.map_or(&[][..], from_ref)]
        };
        let mut messages = Vec::new();
        for condition in deciders.into_iter().flatten() {
            messages.extend(&condition.message);
        }
        Ok(Decision { holds, messages })
    }

    pub(super) fn holds(&self, condition: &Condition, effect: Effect) -> Result<bool, EvalError> {
        let Condition {
            key,
            operator,
            value,
            ..
        } = condition;
        let expanded = (self.tree(key)?, self.tree(value)?);
        let vouched = (OnceCell::new(), OnceCell::new());
        let is_glob = |side, member: &str| {
            let (reads, vouched) = match side {
                Side::Key => (&key.reads, &vouched.0),
                Side::Value => (&value.reads, &vouched.1),
            };
            effect.honours_request_wildcards(*operator)
                || reads.paths.is_empty()
                || reads.wildcards.iter().any(|written| written == member)
                || *vouched.get_or_init(|| self.origins(reads).vouches_for_wildcards())
        };
        let budget = &self.run().budget;
        let holds = Comparison {
            is_glob: &is_glob,
            budget,
        }
        .evaluate(&expanded.0, *operator, &expanded.1);
        // A comparison that ran out of steps proves nothing, whatever it returned.
        budget.spend(1)?;
        let operands = [&*expanded.0, &*expanded.1];
        (self.run()).explain(|scribe| scribe.condition(self, condition, operands, holds));
        Ok(holds)
    }
}

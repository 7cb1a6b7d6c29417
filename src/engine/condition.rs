//! Evaluates a block of conditions.

use std::cell::OnceCell;
use std::slice::from_ref;

use super::operators::{OperatorEvaluator, Side};
use super::scope::View;
use crate::expr::EvalError;
use crate::policy::{Condition, ConditionUse, Conditions, RuleMessage};

pub(super) struct ConditionsResult<'c> {
    pub(super) holds: bool,
    /// Those of the conditions that decided the outcome.
    pub(super) messages: Vec<&'c RuleMessage>,
}

impl View<'_> {
    pub(super) fn decide<'c>(
        &self,
        conditions: &'c Conditions,
        usage: ConditionUse,
    ) -> Result<ConditionsResult<'c>, EvalError> {
        let Conditions { any, all } = conditions;
        let first_that = |list: &'c [Condition], wanted| {
            for condition in list {
                if self.holds(condition, usage)? == wanted {
                    return Ok(Some(condition));
                }
            }
            Ok::<_, EvalError>(None)
        };
        let first_true = first_that(any, true)?;
        // Both sides are evaluated, so an error under `all` is reported even if `any` is false.
        let first_false = first_that(all, false)?;
        let unmet = first_true.map_or(any.as_slice(), |_| &[]);
        let holds = unmet.is_empty() && first_false.is_none();
        let deciders = match holds {
            true => [first_true.map_or(&[][..], from_ref), all],
            false => [unmet, first_false.map_or(&[][..], from_ref)],
        };
        let deciders = deciders.into_iter().flatten();
        let messages = deciders.flat_map(|it| &it.message).collect();
        Ok(ConditionsResult { holds, messages })
    }

    pub(super) fn holds(
        &self,
        condition: &Condition,
        usage: ConditionUse,
    ) -> Result<bool, EvalError> {
        let (key, operator, value) = (&condition.key, condition.operator, &condition.value);
        let expanded = (self.tree(key)?, self.tree(value)?);
        let authored = (OnceCell::new(), OnceCell::new());
        let is_glob = |side, member: &str| {
            let (reads, authored) = match side {
                Side::Key => (&key.reads, &authored.0),
                Side::Value => (&value.reads, &authored.1),
            };
            usage.honours_request_wildcards(operator)
                || reads.paths.is_empty()
                || reads.wildcards.iter().any(|written| written == member)
                || *authored.get_or_init(|| self.provenance(reads).has_only_authored_wildcards())
        };
        let budget = &self.run().budget;
        let is_glob = &is_glob;
        let holds =
            OperatorEvaluator { is_glob, budget }.evaluate(&expanded.0, operator, &expanded.1);
        // A comparison that ran out of steps proves nothing, whatever it returned.
        budget.spend(1)?;
        let operands = [&*expanded.0, &*expanded.1];
        self.run()
            .explain(|steps| steps.condition(self, condition, operands, holds));
        Ok(holds)
    }
}

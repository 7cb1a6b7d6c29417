//! The comprehensions.

use std::collections::BTreeMap;

use super::{Evaluator, Local, Locals};
use crate::expr::EvalError;
use crate::expr::cel::compare;
use crate::expr::cel::tree::{Fold, Loop};
use crate::expr::cel::types::Type;
use crate::expr::cel::value::{Key, Val, ValResult, error};

/// What binding the variables costs, beside the nodes of the step.
const ITERATION_STEPS: u64 = 8;

/// One iteration that the loop's filter let through.
struct Iteration<'a> {
    /// The first variable.
    first: Val<'a>,
    step: Val<'a>,
}

impl<'a> Evaluator<'a> {
    pub(super) fn run_loop(&self, repeat: &'a Loop, locals: Locals<'_, 'a>) -> ValResult<'a> {
        let turn = |(first, second)| self.turn(repeat, first, second, locals).transpose();
        match self.evaluate(&repeat.range, locals)? {
            Val::Map(entries) => self.fold(repeat.fold, &mut entries.iter().filter_map(turn)),
            Val::List(items) => {
                let bound = items.iter().enumerate().map(|(position, item)| {
                    if repeat.pairs {
                        (Val::from(position), item)
                    } else {
                        (item, Val::Null)
                    }
                });
                self.fold(repeat.fold, &mut bound.filter_map(turn))
            }
            other => Err(error(format!(
                "no such overload: cannot loop over {}",
                other.kind()
            ))),
        }
    }

    fn turn(
        &self,
        repeat: &'a Loop,
        first: Val<'a>,
        second: Val<'a>,
        locals: Locals<'_, 'a>,
    ) -> Result<Option<Iteration<'a>>, EvalError> {
        self.budget.spend(ITERATION_STEPS)?;
        let outer = Local::ready(&first, locals);
        let inner = Local::ready(&second, Some(&outer));
        let locals = Some(if repeat.pairs { &inner } else { &outer });
        if let Some(filter) = &repeat.filter
            && !self.test(filter, locals)?
        {
            return Ok(None);
        }
        let step = self.evaluate(&repeat.step, locals)?;
        Ok(Some(Iteration { first, step }))
    }

    fn fold(
        &self,
        fold: Fold,
        turns: &mut dyn Iterator<Item = Result<Iteration<'a>, EvalError>>,
    ) -> ValResult<'a> {
        match fold {
            Fold::All | Fold::Exists => {
                self.any_is(fold == Fold::Exists, turns.map(|turn| turn?.step.as_bool()))
            }
            Fold::ExistsOne => {
                let matches = turns.map(|turn| turn?.step.as_bool().map(usize::from));
                Ok(Val::Bool(matches.sum::<Result<usize, _>>()? == 1))
            }
            Fold::Filter => {
                let kept = turns.map(|turn| {
                    let turn = turn?;
                    Ok(turn.step.as_bool()?.then_some(turn.first))
                });
                Val::collect(kept.filter_map(Result::transpose), self.budget)
            }
            Fold::List => Val::collect(turns.map(|turn| Ok(turn?.step)), self.budget),
            Fold::SortBy => {
                let keyed = turns.map(|turn| turn.map(|turn| (turn.step, turn.first)));
                compare::sort(keyed.collect::<Result<_, _>>()?, self.budget)
            }
            Fold::Map | Fold::Entries => self.fold_map(fold, turns),
        }
    }

    fn fold_map(
        &self,
        fold: Fold,
        turns: &mut dyn Iterator<Item = Result<Iteration<'a>, EvalError>>,
    ) -> ValResult<'a> {
        let mut entries = BTreeMap::new();
        let mut insert = |(key, value)| match entries.insert(Key::new(key, self.budget)?, value) {
            None => Ok(()),
            Some(_) => Err(error("insert failed: the key already exists")),
        };
        for turn in turns {
            let turn = turn?;
            match (fold, turn.step) {
                (Fold::Map, value) => insert((turn.first, value))?,
                (_, Val::Map(added)) => added.iter().try_for_each(&mut insert)?,
                (_, other) => return Err(other.is_not(Type::Map)),
            }
        }
        Val::map(entries, self.budget)
    }
}

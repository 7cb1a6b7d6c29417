//! The comprehensions.

use std::collections::BTreeMap;

use super::{Evaluator, Local, Locals};
use crate::expr::EvalError;
use crate::expr::cel::compare;
use crate::expr::cel::tree::{Fold, Loop};
use crate::expr::cel::types::Type;
use crate::expr::cel::value::{MapKey, Val, ValResult, error};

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
        let iterate = |(first, second)| self.iterate(repeat, first, second, locals).transpose();
        match self.evaluate(&repeat.range, locals)? {
            Val::Map(entries) => self.fold(repeat.fold, &mut entries.iter().filter_map(iterate)),
            Val::List(items) => {
                let bound = items.iter().enumerate().map(|(position, item)| {
                    if repeat.pairs {
                        (Val::from(position), item)
                    } else {
                        (item, Val::Null)
                    }
                });
                self.fold(repeat.fold, &mut bound.filter_map(iterate))
            }
            other => Err(error(format!(
                "no such overload: cannot loop over {}",
                other.kind()
            ))),
        }
    }

    fn iterate(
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
        iterations: &mut dyn Iterator<Item = Result<Iteration<'a>, EvalError>>,
    ) -> ValResult<'a> {
        match fold {
            Fold::All | Fold::Exists => self.any_is(
                fold == Fold::Exists,
                iterations.map(|each| each?.step.as_bool()),
            ),
            Fold::ExistsOne => {
                let matches = iterations.map(|each| each?.step.as_bool().map(usize::from));
                Ok(Val::Bool(matches.sum::<Result<usize, _>>()? == 1))
            }
            Fold::Filter => {
                let kept = iterations.map(|each| {
                    let each = each?;
                    Ok(each.step.as_bool()?.then_some(each.first))
                });
                Val::collect(kept.filter_map(Result::transpose), self.budget)
            }
            Fold::List => Val::collect(iterations.map(|each| Ok(each?.step)), self.budget),
            Fold::SortBy => {
                let keyed = iterations.map(|each| each.map(|each| (each.step, each.first)));
                compare::sort(keyed.collect::<Result<_, _>>()?, self.budget)
            }
            Fold::Map | Fold::Entries => self.fold_map(fold, iterations),
        }
    }

    fn fold_map(
        &self,
        fold: Fold,
        iterations: &mut dyn Iterator<Item = Result<Iteration<'a>, EvalError>>,
    ) -> ValResult<'a> {
        let mut entries = BTreeMap::new();
        let mut insert = |(key, value)| match entries.insert(MapKey::new(key, self.budget)?, value)
        {
            None => Ok(()),
            Some(_) => Err(error("insert failed: the key already exists")),
        };
        for each in iterations {
            let each = each?;
            match (fold, each.step) {
                (Fold::Map, value) => insert((each.first, value))?,
                (_, Val::Map(added)) => added.iter().try_for_each(&mut insert)?,
                (_, other) => return Err(other.is_not(Type::Map)),
            }
        }
        Val::map(entries, self.budget)
    }
}

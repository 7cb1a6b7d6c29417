//! Finds the parts of an expression that made it false, and the values that those read.
//!
//! This evaluates parts again, with a budget of its own and with no lookups, so it changes nothing
//! of the real evaluation. A part that cannot be evaluated so is left whole.

use serde_json::Value;

use super::{Evaluator, Local, Locals};
use crate::expr::cel::json::to_json;
use crate::expr::cel::text::{Printer, ValuePath};
use crate::expr::cel::tree::{Access, Fold, Loop, Node};
use crate::expr::cel::value::{Val, error};
use crate::expr::cel::{Expression, Global, Host, HttpCall, ResourceCall};
use crate::expr::{Budget, EvalError};

const MAX_REASONS: usize = 12;

/// A part of an expression, with each macro's variable written as the place that it stood for.
pub(crate) struct Reason {
    pub(crate) text: String,
    pub(crate) holds: Option<bool>,
    pub(crate) readings: Vec<Reading>,
}

pub(crate) struct Reading {
    pub(crate) path: String,
    /// The variable and the fields that lead to the value. Empty if the value is computed.
    pub(crate) keys: Vec<String>,
    pub(crate) value: Option<Value>,
}

struct NoLookups<'a>(&'a dyn Host);

impl Host for NoLookups<'_> {
    fn global(&self, name: Global) -> Result<&Value, EvalError> {
        self.0.global(name)
    }

    fn keep(&self, value: Value) -> &Value {
        self.0.keep(value)
    }

    fn resource(&self, _: &ResourceCall<'_>) -> Result<Value, EvalError> {
        Err(error("no lookups"))
    }

    fn http(&self, _: HttpCall) -> Result<Value, EvalError> {
        Err(error("no lookups"))
    }

    fn global_context(&self, _: &str, _: &str) -> Result<&Value, EvalError> {
        Err(error("no lookups"))
    }

    fn authorize(&self, _: &Value) -> Result<Value, EvalError> {
        Err(error("no lookups"))
    }
}

impl<'a> Evaluator<'a> {
    /// The variables that have been evaluated.
    pub(crate) fn known_variables(&self) -> Vec<(&str, Result<Value, EvalError>)> {
        let declared = self.environment.variables.iter().zip(&self.variables);
        let known = declared.filter_map(|((name, _), cell)| {
            let value = cell.get()?.clone();
            let json = value.and_then(|value| to_json(&value, &Budget::default()));
            Some((name.as_str(), json))
        });
        known.collect()
    }

    pub(crate) fn reasons(&self, expression: &'a Expression) -> Vec<Reason> {
        let (host, budget) = (NoLookups(self.host), Budget::default());
        let again = Evaluator::new(self.environment, &host, &budget);
        again.object.set(self.object.get());
        for (cell, known) in again.variables.iter().zip(&self.variables) {
            if let Some(known) = known.get() {
                cell.get_or_init(|| known.clone());
            }
        }
        let mut reasons = Vec::new();
        // An expression that reads the clock may be true this time.
        if again.test(&expression.root, None) != Ok(true) {
            again.explain(&expression.root, None, &[], &mut reasons);
        }
        reasons
    }

    /// Goes down to the parts that gave `node` its truth value. `places` are those of `locals`.
    fn explain(
        &self,
        node: &'a Node,
        locals: Locals<'_, 'a>,
        places: &[ValuePath],
        out: &mut Vec<Reason>,
    ) {
        if out.len() >= MAX_REASONS {
            return;
        }
        let holds = self.test(node, locals).ok();
        match (node, holds) {
            (Node::Logic { decisive, operands }, Some(holds)) => {
                let agrees = |operand: &&'a Node| self.test(operand, locals) == Ok(holds);
                let count = if holds == *decisive { 1 } else { 2 };
                for operand in operands.iter().filter(agrees).take(count) {
                    self.explain(operand, locals, places, out);
                }
                return;
            }
            (Node::Call(call), Some(_)) if call.name == "!_" => {
                let operands = call.arguments.iter();
                return operands.for_each(|operand| self.explain(operand, locals, places, out));
            }
            (Node::Conditional(operands), Some(_)) => {
                let [condition, then, otherwise] = &**operands;
                let is_met = self.test(condition, locals) == Ok(true);
                self.explain(condition, locals, places, out);
                return self.explain(if is_met { then } else { otherwise }, locals, places, out);
            }
            (Node::Variable(position), Some(holds)) => {
                let inner = self.environment.variable(*position);
                if let Some(inner) = inner.filter(|inner| self.test(inner, None) == Ok(holds)) {
                    return self.explain(inner, None, &[], out);
                }
            }
            (Node::Constant(_), _) => return,
            (Node::Loop(repeat), Some(holds))
                if matches!(
                    (repeat.fold, holds),
                    (Fold::All, false) | (Fold::Exists, true)
                ) && self
                    .explain_iteration(repeat, holds, locals, places, out)
                    .is_some() =>
            {
                return;
            }
            _ => {}
        }
        let mut printer = Printer::new(self.environment, places);
        let text = printer.print(node);
        let read = |(node, place): (&'a Node, ValuePath)| {
            let value = match node {
                Node::Select(operand, field, Access::Test) => {
                    self.select(operand, field, Access::Required, locals)
                }
                _ => self.evaluate(node, locals),
            };
            let value = value
                .ok()
                .filter(|value| !matches!(value, Val::Optional(None)));
            Reading {
                path: place.text,
                keys: place.keys,
                value: value.and_then(|value| to_json(&value, self.budget).ok()),
            }
        };
        let readings = printer.paths.into_iter().map(read).collect();
        out.push(Reason {
            text,
            holds,
            readings,
        });
    }

    /// Goes into the first iteration that decided an `all` or an `exists`.
    fn explain_iteration(
        &self,
        repeat: &'a Loop,
        holds: bool,
        locals: Locals<'_, 'a>,
        places: &[ValuePath],
        out: &mut Vec<Reason>,
    ) -> Option<()> {
        let range = Printer::new(self.environment, places).place(&repeat.range);
        let (members, is_list): (Vec<_>, _) = match self.evaluate(&repeat.range, locals).ok()? {
            Val::Map(entries) => (entries.iter().collect(), false),
            Val::List(items) => ((0_usize..).map(Val::from).zip(items.iter()).collect(), true),
            _ => return None,
        };
        for (index, (key, value)) in members.iter().enumerate() {
            let outer = Local::ready(if is_list && !repeat.pairs { value } else { key }, locals);
            let inner = Local::ready(value, Some(&outer));
            let locals = Some(if repeat.pairs { &inner } else { &outer });
            if self.test(&repeat.step, locals) == Ok(holds) {
                let [of_key, of_value] = range.iteration(index, is_list);
                let mut places = places.to_vec();
                places.extend((repeat.pairs || !is_list).then_some(of_key));
                places.extend((repeat.pairs || is_list).then_some(of_value));
                self.explain(&repeat.step, locals, &places, out);
                return Some(());
            }
        }
        None
    }
}

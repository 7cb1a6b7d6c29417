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
use crate::expr::cel::{Expression, Global, Host, ResourceCall};
use crate::expr::{Budget, EvalError};
use crate::k8s::allowed_calls::ServiceCall;

const MAX_REASONS: usize = 12;
const MAX_ALL_REASONS: usize = 1000;

/// Gives the path in `object` of a value that is a part of it.
type Locate<'l> = &'l dyn Fn(&Value) -> Option<Vec<String>>;

struct Search<'l> {
    reasons: Vec<Reason>,
    /// Set where every reason is wanted, and not only the first that suffices.
    locate: Option<Locate<'l>>,
}

impl Search<'_> {
    fn mark_alternative(&mut self, position: usize) {
        if let Some(reason) = self.reasons.get_mut(position) {
            reason.is_alternative = true;
        }
    }
}

/// A part of an expression, with each macro's variable written as the place that it stood for.
pub(crate) struct Reason {
    pub(crate) text: String,
    pub(crate) holds: Option<bool>,
    pub(crate) readings: Vec<Reading>,
    /// Whether to undo this one would do instead of the one before.
    pub(crate) is_alternative: bool,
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

    fn http(&self, _: ServiceCall) -> Result<Value, EvalError> {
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
        let (reasons, locate) = (Vec::new(), None);
        let mut search = Search { reasons, locate };
        // An expression that reads the clock may be true this time.
        if again.test(&expression.root, None) != Ok(true) {
            again.explain(&expression.root, None, &[], &mut search);
        }
        search.reasons
    }

    /// Every reason that `expression` is not true. This spends the evaluator's own budget.
    pub(crate) fn all_reasons(&self, expression: &'a Expression, locate: Locate) -> Vec<Reason> {
        let (reasons, locate) = (Vec::new(), Some(locate));
        let mut search = Search { reasons, locate };
        self.explain(&expression.root, None, &[], &mut search);
        search.reasons
    }

    /// Goes down to the parts that gave `node` its truth value. `places` are those of `locals`.
    fn explain(
        &self,
        node: &'a Node,
        locals: Locals<'_, 'a>,
        places: &[ValuePath],
        out: &mut Search,
    ) {
        let wants_all = out.locate.is_some();
        let limit = if wants_all {
            MAX_ALL_REASONS
        } else {
            MAX_REASONS
        };
        if out.reasons.len() >= limit {
            return;
        }
        let holds = self.test(node, locals).ok();
        match (node, holds) {
            (Node::Logic { decisive, operands }, Some(holds)) => {
                let agrees = |operand: &&'a Node| self.test(operand, locals) == Ok(holds);
                let (start, needs_both) = (out.reasons.len(), holds != *decisive);
                let count = if needs_both || wants_all { 2 } else { 1 };
                for operand in operands.iter().filter(agrees).take(count) {
                    let position = out.reasons.len();
                    self.explain(operand, locals, places, out);
                    if needs_both && position > start {
                        out.mark_alternative(position);
                    }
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
                let position = out.reasons.len();
                self.explain(if is_met { then } else { otherwise }, locals, places, out);
                return out.mark_alternative(position);
            }
            (Node::Variable(position), Some(holds)) => {
                let inner = self.environment.variable(*position);
                if let Some(inner) = inner.filter(|inner| self.test(inner, None) == Ok(holds)) {
                    return self.explain(inner, None, &[], out);
                }
            }
            (Node::Constant(_), _) => return,
            (Node::Loop(repeat), _)
                if match (repeat.fold, holds) {
                    (Fold::All, Some(false)) | (Fold::Exists, Some(true)) => true,
                    (Fold::All, None) => wants_all,
                    _ => false,
                } && self
                    .explain_iteration(repeat, holds == Some(true), locals, places, out)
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
        out.reasons.push(Reason {
            text,
            holds,
            readings,
            is_alternative: false,
        });
    }

    /// Goes into the first iteration that decided an `all` or an `exists`, or into each that would.
    fn explain_iteration(
        &self,
        repeat: &'a Loop,
        holds: bool,
        locals: Locals<'_, 'a>,
        places: &[ValuePath],
        out: &mut Search,
    ) -> Option<()> {
        let range = Printer::new(self.environment, places).place(&repeat.range);
        let (members, is_list): (Vec<_>, _) = match self.evaluate(&repeat.range, locals).ok()? {
            Val::Map(entries) => (entries.iter().collect(), false),
            Val::List(items) => ((0_usize..).map(Val::from).zip(items.iter()).collect(), true),
            _ => return None,
        };
        let mut found = None;
        for (index, (key, value)) in members.iter().enumerate() {
            let outer = Local::ready(if is_list && !repeat.pairs { value } else { key }, locals);
            let inner = Local::ready(value, Some(&outer));
            let locals = Some(if repeat.pairs { &inner } else { &outer });
            let outcome = self.test(&repeat.step, locals);
            if outcome == Ok(holds) || outcome.is_err() && !holds && out.locate.is_some() {
                self.budget.spend(1).ok()?;
                let [of_key, mut of_value] = range.iteration(index, is_list);
                // A list that is joined from several hides where its elements are.
                if let Some(locate) = out.locate
                    && range.keys.first().is_none_or(|root| root != "object")
                    && let Some(path) = to_json(value, self.budget).ok().and_then(|it| locate(&it))
                {
                    of_value = ValuePath::in_object(path);
                }
                let mut places = places.to_vec();
                places.extend((repeat.pairs || !is_list).then_some(of_key));
                places.extend((repeat.pairs || is_list).then_some(of_value));
                self.explain(&repeat.step, locals, &places, out);
                found = Some(());
                if out.locate.is_none() {
                    break;
                }
            }
        }
        found
    }
}

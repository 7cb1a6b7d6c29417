//! Walks the compiled tree.

mod loops;
mod reasons;

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;

use serde_json::Value;

pub(crate) use self::reasons::{Reading, Reason};
use super::json::to_json;
use super::library::Arguments;
use super::tree::{Access, Call, Node};
use super::types::no_overload;
use super::value::{ELEMENT_STEPS, MapKey, Text, Val, ValResult, error, no_such_key};
use super::{Environment, Expression, Global, Host};
use crate::expr::{Budget, EvalError};

/// What visiting a node costs. With the budget's size, this sets how soon a runaway stops.
const NODE_STEPS: u64 = 5;
/// Making an error's text costs far more than a node.
const ERROR_STEPS: u64 = 40;

/// Evaluates expressions of one environment for one request. Each variable is evaluated once.
pub(crate) struct Evaluator<'a> {
    environment: &'a Environment,
    host: &'a dyn Host,
    budget: &'a Budget,
    variables: Vec<OnceCell<ValResult<'a>>>,
    object: Cell<Option<&'a Value>>,
}

/// The variables of the enclosing macros, innermost first.
type Locals<'l, 'a> = Option<&'l Local<'l, 'a>>;

struct Local<'l, 'a> {
    binding: LocalValue<'l, 'a>,
    outer: Locals<'l, 'a>,
}

enum LocalValue<'l, 'a> {
    Ready(&'l Val<'a>),
    Lazy(&'a Node, &'l OnceCell<ValResult<'a>>),
}

impl<'l, 'a> Local<'l, 'a> {
    fn ready(value: &'l Val<'a>, outer: Locals<'l, 'a>) -> Self {
        let binding = LocalValue::Ready(value);
        Self { binding, outer }
    }
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(
        environment: &'a Environment,
        host: &'a dyn Host,
        budget: &'a Budget,
    ) -> Self {
        Self {
            environment,
            host,
            budget,
            variables: vec![OnceCell::new(); environment.variables.len()],
            object: Cell::new(None),
        }
    }

    /// Another one like it, for an expression that lives less long.
    pub(crate) fn fresh<'s>(&self) -> Evaluator<'s>
    where
        'a: 's,
    {
        Evaluator::new(self.environment, self.host, self.budget)
    }

    /// Makes this `object` from now on. Variables that were already evaluated keep their values.
    pub(crate) fn set_object(&self, object: &'a Value) {
        self.object.set(Some(object));
    }

    pub(crate) fn holds(&self, expression: &'a Expression) -> Result<bool, EvalError> {
        self.test(&expression.root, None)
    }

    pub(crate) fn json(&self, expression: &'a Expression) -> Result<Value, EvalError> {
        to_json(&self.evaluate(&expression.root, None)?, self.budget)
    }

    fn test(&self, node: &'a Node, locals: Locals<'_, 'a>) -> Result<bool, EvalError> {
        self.evaluate(node, locals)?.as_bool()
    }

    fn evaluate(&self, node: &'a Node, locals: Locals<'_, 'a>) -> ValResult<'a> {
        self.budget.spend(NODE_STEPS)?;
        match node {
            Node::Constant(value) => Ok(Val::from(value)),
            Node::Uint(number) => Ok(Val::Uint(*number)),
            Node::Bytes(bytes) => (self.budget.spend_bytes(32 + bytes.len()))
                .map(|()| Val::Bytes(bytes.as_ref().into())),
            Node::Type(kind) => Ok(Val::Type(*kind)),
            Node::Global(name) => self.global(*name),
            Node::Variable(position) => self.variable(*position),
            Node::Local(distance) => self.local(*distance, locals),
            Node::Select(operand, field, access) => self.select(operand, field, *access, locals),
            Node::Index(operands, access) => self.index(operands, *access, locals),
            Node::List(items) => self.list(items, locals),
            Node::Map(entries) => self.map(entries, locals),
            Node::Logic { decisive, operands } => {
                let tests = operands.iter().map(|operand| self.test(operand, locals));
                self.any_is(*decisive, tests)
            }
            Node::Conditional(operands) => self.conditional(operands, locals),
            Node::Fallback { unwrap, operands } => self.fallback(*unwrap, operands, locals),
            Node::Bind(operands) => self.bind(operands, locals),
            Node::OptMap { flat, operands } => self.opt_map(*flat, operands, locals),
            Node::Loop(repeat) => self.run_loop(repeat, locals),
            Node::Call(call) => self.call(call, locals),
        }
    }

    fn global(&self, name: Global) -> ValResult<'a> {
        match self.object.get() {
            Some(object) if name == Global::Object => Ok(Val::from(object)),
            _ => self.host.global(name).map(Val::from),
        }
    }

    fn variable(&self, position: usize) -> ValResult<'a> {
        let declared = self.environment.variables.get(position);
        let ((_, variable), cell) = (declared.zip(self.variables.get(position)))
            .ok_or_else(|| error("the variable is not available here"))?;
        (cell.get_or_init(|| self.evaluate(&variable.node, None))).clone()
    }

    fn local(&self, distance: usize, locals: Locals<'_, 'a>) -> ValResult<'a> {
        self.budget.spend_items(distance / 4)?;
        let local = std::iter::successors(locals, |local| local.outer)
            .nth(distance)
            .ok_or_else(|| error("the variable is not available here"))?;
        match local.binding {
            LocalValue::Ready(value) => Ok(value.clone()),
            LocalValue::Lazy(node, cell) => {
                (cell.get_or_init(|| self.evaluate(node, local.outer))).clone()
            }
        }
    }

    fn select(
        &self,
        operand: &'a Node,
        field: &'a str,
        access: Access,
        locals: Locals<'_, 'a>,
    ) -> ValResult<'a> {
        let key = Val::String(Text::Borrowed(field));
        self.member(&self.evaluate(operand, locals)?, &key, access)
    }

    fn index(
        &self,
        [operand, key]: &'a [Node; 2],
        access: Access,
        locals: Locals<'_, 'a>,
    ) -> ValResult<'a> {
        let container = self.evaluate(operand, locals)?;
        if matches!(container, Val::Optional(None)) {
            return Ok(container);
        }
        self.member(&container, &self.evaluate(key, locals)?, access)
    }

    /// Once a path has met an optional, every later step is optional too.
    fn member(&self, container: &Val<'a>, key: &Val<'_>, access: Access) -> ValResult<'a> {
        let found = match container {
            Val::Map(entries) => entries.get(key, self.budget)?,
            Val::List(items) => {
                let unsupported = || error(format!("a list has no index of type {}", key.kind()));
                let position = key.whole().ok_or_else(unsupported)?;
                let found = usize::try_from(position).ok().and_then(|at| items.get(at));
                if found.is_none() && access == Access::Required {
                    return Err(error(format!("index out of bounds: {position}")));
                }
                found
            }
            Val::Optional(_) if access == Access::Required => {
                return self.member(container, key, Access::Optional);
            }
            Val::Optional(Some(built)) => return self.member(&built.contents, key, access),
            _ => None,
        };
        match access {
            Access::Required => found.ok_or_else(|| no_such_key(key)),
            Access::Optional => self.budget.spend(4).and_then(|()| Val::optional(found)),
            Access::Test => Ok(Val::Bool(found.is_some())),
        }
    }

    /// The value of an element; `None` for an optional one that is empty.
    fn element(
        &self,
        node: &'a Node,
        optional: bool,
        locals: Locals<'_, 'a>,
    ) -> Result<Option<Val<'a>>, EvalError> {
        let value = self.evaluate(node, locals)?;
        Ok(if optional {
            value.as_optional()?.cloned()
        } else {
            Some(value)
        })
    }

    fn list(&self, items: &'a [(Node, bool)], locals: Locals<'_, 'a>) -> ValResult<'a> {
        self.budget.spend_items((items.len() + 2) * ELEMENT_STEPS)?;
        let mut values = Vec::with_capacity(items.len());
        for (item, optional) in items {
            values.extend(self.element(item, *optional, locals)?);
        }
        Val::list(values)
    }

    fn map(&self, entries: &'a [(Node, Node, bool)], locals: Locals<'_, 'a>) -> ValResult<'a> {
        let mut values = BTreeMap::new();
        for (key, value, optional) in entries {
            let key = MapKey::new(self.evaluate(key, locals)?, self.budget)?;
            match self.element(value, *optional, locals)? {
                Some(value) => values.insert(key, value),
                None => values.remove(&key),
            };
        }
        Val::map(values, self.budget)
    }

    /// `&&`, `||`, `all` and `exists`: one decisive test outweighs errors in the others, but
    /// nothing outweighs a limit.
    fn any_is(
        &self,
        decisive: bool,
        tests: impl Iterator<Item = Result<bool, EvalError>>,
    ) -> ValResult<'a> {
        let mut first_error = None;
        for test in tests {
            match test {
                Ok(value) if value == decisive => return Ok(Val::Bool(decisive)),
                Ok(_) => {}
                Err(limit @ EvalError::Limit(_)) => return Err(limit),
                Err(other) => {
                    self.budget.spend(ERROR_STEPS)?;
                    first_error.get_or_insert(other);
                }
            }
        }
        first_error.map_or(Ok(Val::Bool(!decisive)), Err)
    }

    fn conditional(
        &self,
        [condition, then, otherwise]: &'a [Node; 3],
        locals: Locals<'_, 'a>,
    ) -> ValResult<'a> {
        let branch = if self.test(condition, locals)? {
            then
        } else {
            otherwise
        };
        self.evaluate(branch, locals)
    }

    fn fallback(
        &self,
        unwrap: bool,
        [subject, fallback]: &'a [Node; 2],
        locals: Locals<'_, 'a>,
    ) -> ValResult<'a> {
        match self.evaluate(subject, locals)? {
            Val::Optional(None) => self.evaluate(fallback, locals),
            Val::Optional(Some(built)) if unwrap => Ok(built.contents.clone()),
            // Policies rely on a value that is not optional passing through.
            other => Ok(other),
        }
    }

    fn bind(&self, [value, body]: &'a [Node; 2], outer: Locals<'_, 'a>) -> ValResult<'a> {
        let cell = OnceCell::new();
        let binding = LocalValue::Lazy(value, &cell);
        self.evaluate(body, Some(&Local { binding, outer }))
    }

    fn opt_map(
        &self,
        flat: bool,
        [subject, body]: &'a [Node; 2],
        locals: Locals<'_, 'a>,
    ) -> ValResult<'a> {
        let subject = self.evaluate(subject, locals)?;
        let Some(value) = subject.as_optional()? else {
            return Ok(Val::NONE);
        };
        let mapped = self.evaluate(body, Some(&Local::ready(value, locals)))?;
        if flat {
            Ok(mapped)
        } else {
            Val::optional(Some(mapped))
        }
    }

    fn call(&self, call: &'a Call, locals: Locals<'_, 'a>) -> ValResult<'a> {
        let value = |node| self.evaluate(node, locals);
        match call.arguments.as_slice() {
            [only] => self.dispatch(call, &[value(only)?]),
            [left, right] => self.dispatch(call, &[value(left)?, value(right)?]),
            all => self.dispatch(call, &all.iter().map(value).collect::<Result<Vec<_>, _>>()?),
        }
    }

    fn dispatch(&self, call: &Call, values: &[Val<'a>]) -> ValResult<'a> {
        let types = || values.iter().map(Val::kind);
        let function = (call
            .overloads
            .iter()
            .find(|function| function.accepts(types())))
        .ok_or_else(|| error(no_overload(call.name, types())))?;
        function.call(&Arguments {
            values,
            pattern: call.pattern.as_ref(),
            budget: self.budget,
            host: self.host,
        })
    }
}

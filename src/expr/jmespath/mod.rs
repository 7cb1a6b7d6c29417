//! JMESPath with Kyverno's functions and its treatment of missing keys.
//!
//! At load, `prepare` rewrites the text for the `jmespath` crate's parser and `lower` turns that
//! parser's tree into ours. `evaluate` walks it over borrowed values. Nothing is parsed as an
//! expression during a request: a nested `{{ }}` is a `slot` in the tree, filled with a value.

mod data;
mod evaluate;
mod functions;
mod json;
mod lex;
mod lower;
mod prepare;
mod roots;
mod slot;
#[cfg(test)]
mod tests;
mod tree;

use std::sync::Arc;

use serde_json::Value;

pub(crate) use data::Data;
pub(crate) use roots::rewrite_root;
pub(crate) use slot::Slot;
pub(crate) use tree::{Call, Key, Node, Position, Projection};

use super::{Budget, EvalError, ParseError, Scope, template::MAX_NESTING};
use evaluate::Evaluator;
use prepare::Dialect;

/// A compiled expression. It may hold `{{ }}` variables, which always read the scope.
#[derive(Clone, Debug)]
pub(crate) struct Expression(Arc<CompiledExpression>);

#[derive(Debug)]
struct CompiledExpression {
    source: String,
    tree: tree::Node,
    slots: Vec<slot::Slot>,
}

impl Expression {
    pub(crate) fn parse(source: &str) -> Result<Self, ParseError> {
        Self::parse_nested(source, 0)
    }

    /// An expression of an assertion tree, where `$name` reads the scope.
    pub(super) fn parse_assertion(source: &str) -> Result<Self, ParseError> {
        Self::compile(source, 0, Dialect::Assertion)
    }

    pub(super) fn parse_nested(source: &str, nesting: usize) -> Result<Self, ParseError> {
        Self::compile(source, nesting, Dialect::Policy)
    }

    fn compile(source: &str, nesting: usize, dialect: Dialect) -> Result<Self, ParseError> {
        if nesting > MAX_NESTING {
            let cause = format!("variables nest deeper than the limit of {MAX_NESTING}");
            return Err(ParseError::new(source, cause));
        }
        let prepared = prepare::prepare(source, nesting, dialect)?;
        let tree = lower::parse(&prepared).map_err(|cause| ParseError::new(source, cause))?;
        Ok(Self(Arc::new(CompiledExpression {
            source: source.to_owned(),
            tree,
            slots: prepared.slots,
        })))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0.source
    }

    pub(crate) fn tree(&self) -> &Node {
        &self.0.tree
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        &self.0.slots
    }

    /// Evaluates with the scope's variables as the root. The result's copy is already paid for,
    /// unless it is [`Data::Borrowed`].
    pub(crate) fn evaluate<'a>(
        &'a self,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Data<'a>, EvalError> {
        paid_for(self.run(None, scope, budget)?, budget)
    }

    /// The same for a caller that goes through the result's elements and copies no borrowed one.
    pub(crate) fn evaluate_elements<'a>(
        &'a self,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Data<'a>, EvalError> {
        let result = self.run(None, scope, budget)?;
        let is_borrowed = |item: &Data| matches!(item, Data::Borrowed(_));
        match &result {
            Data::List(items) if items.iter().all(is_borrowed) => {
                budget.spend_items(items.len()).map(|()| result)
            }
            _ => paid_for(result, budget),
        }
    }

    /// Evaluates with `value` as the root, for nested variables too.
    pub(crate) fn search<'a>(
        &'a self,
        value: &'a Value,
        budget: &Budget,
    ) -> Result<Data<'a>, EvalError> {
        self.search_in(value, value, budget)
    }

    /// Evaluates with `value` as the root, while nested variables read `scope`. This is how to run a
    /// context entry's `jmesPath`: rendering it as a template first would let data become syntax.
    pub(crate) fn search_in<'a>(
        &'a self,
        value: &'a Value,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Data<'a>, EvalError> {
        paid_for(self.run(Some(&value.into()), scope, budget)?, budget)
    }

    fn run<'a>(
        &'a self,
        root: Option<&Data<'a>>,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Data<'a>, EvalError> {
        // Inner variables go first, so their missing keys are errors whatever surrounds them.
        let mut slots = Vec::new();
        for slot in &self.0.slots {
            slots.push(slot.fill(scope, budget)?);
        }
        let evaluator = Evaluator {
            scope,
            slots: &slots,
            budget,
        };
        Ok(evaluator.evaluate(&self.0.tree, root)?)
    }

    /// The field paths under which lies everything that [`Self::evaluate`] reads from the scope.
    /// An empty path means that it may read any variable.
    pub(crate) fn root_paths(&self) -> Vec<Vec<String>> {
        let mut paths = self.nested_root_paths();
        roots::collect(&self.0.tree, &mut paths);
        paths
    }

    /// The same for [`Self::search_in`], where only nested variables read the scope.
    pub(crate) fn nested_root_paths(&self) -> Vec<Vec<String>> {
        self.0
            .slots
            .iter()
            .flat_map(slot::Slot::root_paths)
            .collect()
    }
}

fn paid_for<'a>(result: Data<'a>, budget: &Budget) -> Result<Data<'a>, EvalError> {
    if !matches!(result, Data::Borrowed(_)) {
        result.spend_copy(budget, 0)?;
    }
    Ok(result)
}

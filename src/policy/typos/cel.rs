//! The fields that CEL selects from `object` and `oldObject`. An optional counts as its value.

use cel::common::ast::operators;

use super::{Finder, Place};
use crate::expr::cel::{Expression, Fold, Global, Loop, Node};
use crate::policy::{CelValidation, Check, Mutation, Rule, reader};

impl Finder<'_> {
    /// `node` is the rule, or the `spec` of a CEL policy.
    pub(super) fn cel(&mut self, node: &reader::Node, rule: &Rule, object: &Place) {
        let [parent, conditions, validations] = match self.key.kind.is_cel() {
            true => ["", "matchConditions", "validations"],
            false => [
                "validate.cel.",
                "celPreconditions",
                "validate.cel.expressions",
            ],
        };
        let mut expressions: Vec<(String, &Expression)> = Vec::new();
        let program = match (
            rule.body.validation().map(|it| &it.check),
            rule.body.mutation(),
        ) {
            (Some(Check::Cel(check)), _) => {
                for (index, it) in check.validations.iter().enumerate() {
                    let CelValidation {
                        expression,
                        message_expression,
                        ..
                    } = it;
                    let all = [expression].into_iter().chain(message_expression);
                    expressions.extend(all.map(|it| (format!("{validations}[{index}]"), it)));
                }
                &check.program
            }
            (_, Some(Mutation::Cel(mutation))) => {
                let patches = mutation.patches.iter().enumerate();
                expressions.extend(patches.map(|(at, it)| (format!("mutations[{at}]"), &it.1)));
                &mutation.program
            }
            _ => return,
        };
        let all = program.conditions.iter().enumerate();
        expressions.extend(all.map(|(index, it)| (format!("{conditions}[{index}]"), &it.1)));
        let mut walk = CelWalk {
            finder: self,
            object,
            at: String::new(),
            variables: Vec::new(),
            locals: Vec::new(),
        };
        while let Some(variable) = program.environment.variable(walk.variables.len()) {
            walk.at = node.path_to(&format!("{parent}variables[{}]", walk.variables.len()));
            let value = walk.node(variable);
            walk.variables.push(value);
        }
        for (at, expression) in expressions {
            walk.at = node.path_to(&at);
            walk.node(expression.tree());
        }
    }
}

struct CelWalk<'w, 'f, 'a> {
    finder: &'w mut Finder<'f>,
    object: &'w Place<'a>,
    /// Where the expression is in the policy.
    at: String,
    variables: Vec<Place<'a>>,
    /// The innermost comes last.
    locals: Vec<Place<'a>>,
}

impl<'a> CelWalk<'_, '_, 'a> {
    fn any_of<'n>(&mut self, nodes: impl IntoIterator<Item = &'n Node>) -> Place<'a> {
        let places = nodes.into_iter().map(|node| self.node(node));
        places.fold(Place::default(), Place::or)
    }

    fn node(&mut self, node: &Node) -> Place<'a> {
        let bound = |it: Option<&Place<'a>>| it.cloned().unwrap_or_else(Place::open);
        match node {
            // An empty fallback, as in `orValue([])`, adds no type.
            Node::Constant(value)
                if value.is_null()
                    || value.as_array().is_some_and(Vec::is_empty)
                    || value.as_object().is_some_and(|it| it.is_empty()) =>
            {
                Place::default()
            }
            Node::Global(Global::Object | Global::OldObject) => self.object.clone(),
            Node::Variable(position) => bound(self.variables.get(*position)),
            Node::Local(distance) => bound(self.locals.iter().nth_back(*distance)),
            Node::Select(operand, name, _) => self.select(operand, name),
            Node::Index(operands, _) => match &**operands {
                [operand, Node::Constant(serde_json::Value::String(name))] => {
                    self.select(operand, name)
                }
                [operand, key] => {
                    self.node(key);
                    self.node(operand).item()
                }
            },
            Node::Conditional(operands) => {
                let [condition, branches @ ..] = &**operands;
                self.node(condition);
                self.any_of(branches)
            }
            Node::Fallback { operands, .. } => self.any_of(&**operands),
            Node::Bind(operands) | Node::OptMap { operands, .. } => {
                let [value, body] = &**operands;
                let value = self.node(value);
                self.locals.push(value);
                let result = self.node(body);
                self.locals.pop();
                result
            }
            Node::Loop(each) => self.each(each),
            Node::Call(call) if [operators::ADD, "dyn", "value"].contains(&call.name) => {
                self.any_of(&call.arguments)
            }
            other => {
                self.any_of(other.operands());
                Place::open()
            }
        }
    }

    fn select(&mut self, operand: &Node, name: &str) -> Place<'a> {
        let parent = self.node(operand);
        // Kubernetes escapes some names, as in `__namespace__`.
        match name.contains("__") {
            true => Place::open(),
            false => self.finder.field(&parent, name, &self.at),
        }
    }

    fn each(&mut self, each: &Loop) -> Place<'a> {
        let (range, outer) = (self.node(&each.range), self.locals.len());
        self.locals.extend(each.pairs.then(Place::open));
        self.locals.push(range.item());
        self.any_of(each.filter.iter().chain([&each.step]));
        self.locals.truncate(outer);
        match each.fold {
            Fold::Filter | Fold::SortBy => range,
            _ => Place::open(),
        }
    }
}

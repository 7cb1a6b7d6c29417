//! Turns the `jmespath` crate's syntax tree into ours.

use std::{mem, sync::Arc};

use jmespath::{ErrorReason, JmespathError, ast::Ast};
use serde_json::Value;

use super::functions::{self, Takes};
use super::prepare::{Prepared, slot_of_index, slot_of_name};
use super::slot::Slot;
use super::tree::{Call, Key, Node, Position, Projection};
use crate::expr::re2;
use crate::k8s::support::excerpt;

pub(super) fn parse(prepared: &Prepared) -> Result<Node, String> {
    let ast = jmespath::parse(&prepared.text).map_err(|error| describe(&error))?;
    Lowering(prepared).node(ast)
}

/// Names the place by its text, and leaves out the parser's own terms.
fn describe(error: &JmespathError) -> String {
    let rest = excerpt(error.expression.get(error.offset..).unwrap_or_default(), 20);
    let hint = match &error.reason {
        ErrorReason::Parse(reason) if rest.starts_with(['-', '/']) && !reason.contains("JSON") => {
            "; put a name that has - or / in double quotes"
        }
        _ if rest.starts_with(|first: char| first.is_ascii_digit()) => {
            "; put a number in backticks"
        }
        _ if rest.starts_with('`') => "; backticks must hold JSON",
        _ if rest.starts_with('=') && !rest.starts_with("==") => "; compare with ==",
        _ => "",
    };
    match rest.as_str() {
        "" => "it ends too early".to_owned(),
        _ => format!("syntax error at `{rest}`{hint}"),
    }
}

struct Lowering<'p>(&'p Prepared);

impl Lowering<'_> {
    fn node(&self, ast: Ast) -> Result<Node, String> {
        Ok(match ast {
            Ast::Identity { .. } => Node::Current,
            Ast::Literal { value, .. } => {
                Node::Literal(serde_json::to_value(&*value).map_err(|error| error.to_string())?)
            }
            Ast::Field { name, .. } => self.field(name),
            Ast::Index { idx, .. } => Node::Index(position(idx)),
            Ast::Slice { step: 0, .. } => return Err("a slice's step cannot be 0".to_owned()),
            Ast::Slice {
                start, stop, step, ..
            } => Node::Slice(Box::new(
                [start, stop, Some(step)].map(|bound| bound.map(position)),
            )),
            Ast::Subexpr { offset, lhs, rhs } if self.symbol(offset) == b'|' => {
                Node::Pipe(self.pair(*lhs, *rhs)?)
            }
            Ast::Subexpr { lhs, rhs, .. } => chain(self.node(*lhs)?, self.node(*rhs)?),
            Ast::Or { lhs, rhs, .. } => Node::Or(self.pair(*lhs, *rhs)?),
            Ast::And { lhs, rhs, .. } => Node::And(self.pair(*lhs, *rhs)?),
            Ast::Comparison {
                comparator,
                lhs,
                rhs,
                ..
            } => Node::Compare(comparator, self.pair(*lhs, *rhs)?),
            Ast::Not { node, .. } => Node::Not(self.node(*node)?.into()),
            Ast::Flatten { node, .. } => Node::Flatten(self.node(*node)?.into()),
            Ast::ObjectValues { node, .. } => Node::Values(self.node(*node)?.into()),
            Ast::Projection { lhs, rhs, .. } => return self.projection(*lhs, *rhs),
            Ast::MultiList { elements, .. } => return self.list(elements),
            Ast::MultiHash { elements, .. } => {
                let entries = elements.into_iter().map(|entry| {
                    let key = slot_of_name(&entry.key).map_or(Key::Written(entry.key), Key::Slot);
                    Ok((key, self.node(entry.value)?))
                });
                Node::Map(entries.collect::<Result<_, String>>()?)
            }
            Ast::Function { name, args, .. } => return self.call(&name, args),
            Ast::Expref { .. } | Ast::Condition { .. } => {
                return Err(
                    "& belongs only in an argument of map, sort_by, min_by or max_by".to_owned(),
                );
            }
        })
    }

    fn symbol(&self, offset: usize) -> u8 {
        self.0
            .text
            .as_bytes()
            .get(offset)
            .copied()
            .unwrap_or_default()
    }

    fn pair(&self, left: Ast, right: Ast) -> Result<Box<[Node; 2]>, String> {
        Ok(Box::new([self.node(left)?, self.node(right)?]))
    }

    fn list(&self, mut elements: Vec<Ast>) -> Result<Node, String> {
        if let [Ast::Expref { ast, .. }] = elements.as_mut_slice()
            && matches!(**ast, Ast::MultiHash { .. })
        {
            return self.node(take(ast));
        }
        let items = elements.into_iter().map(|item| self.node(item));
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn field(&self, name: String) -> Node {
        let Some(slot) = slot_of_name(&name) else {
            return Node::Field(name);
        };
        match self.0.slots.get(slot) {
            Some(Slot::Text(_) | Slot::Json(_) | Slot::Binding(_)) => Node::Slot(slot),
            _ => Node::Follow(slot),
        }
    }

    fn projection(&self, list: Ast, mut each: Ast) -> Result<Node, String> {
        // Go ends the projection of `a.*.b` at the next dot or filter, which then applies to the
        // whole list. The crate carries it on, so those steps are moved back outside.
        if matches!(&list, Ast::ObjectValues { node, .. } if self.is_written(node))
            && let Some(first_step) = self.before_first_dot(&mut each)
        {
            let rhs = Box::new(take(first_step));
            *first_step = Ast::Projection {
                offset: 0,
                lhs: list.into(),
                rhs,
            };
            return self.node(each);
        }
        let (filter, each) = match each {
            Ast::Condition {
                predicate, then, ..
            } => (Some(self.node(*predicate)?), *then),
            each => (None, each),
        };
        Ok(Node::Project(Box::new(Projection {
            list: self.node(list)?,
            filter,
            each: self.node(each)?,
        })))
    }

    /// The operand of the first dot or filter in a run of steps.
    fn before_first_dot<'t>(&self, mut ast: &'t mut Ast) -> Option<&'t mut Ast> {
        let mut distance = None;
        let mut probe = &mut *ast;
        for depth in 1.. {
            let Some((operand, is_dot)) = self.operand(probe) else {
                break;
            };
            distance = if is_dot { Some(depth) } else { distance };
            probe = operand;
        }
        for _ in 0..distance? {
            ast = self.operand(ast)?.0;
        }
        Some(ast)
    }

    /// What the last step of `ast` applies to, and whether that step is a dot or filter.
    fn operand<'t>(&self, ast: &'t mut Ast) -> Option<(&'t mut Ast, bool)> {
        let (operand, is_dot) = match ast {
            Ast::Subexpr { offset, lhs, .. } => (&mut **lhs, self.symbol(*offset) == b'.'),
            Ast::Projection { lhs, rhs, .. } => match &mut **lhs {
                Ast::ObjectValues { node, .. } => (&mut **node, true),
                list => (list, matches!(**rhs, Ast::Condition { .. })),
            },
            _ => return None,
        };
        self.is_written(operand).then_some((operand, is_dot))
    }

    /// False for the `@` that the parser supplies before a leading `*` or bracket.
    fn is_written(&self, ast: &Ast) -> bool {
        !matches!(ast, Ast::Identity { offset } if self.symbol(*offset) != b'@')
    }

    fn call(&self, name: &str, written: Vec<Ast>) -> Result<Node, String> {
        let function = functions::find(name, written.len())?;
        let mut call = Call {
            function,
            arguments: Vec::new(),
            expression: None,
            regex: None,
        };
        for (index, argument) in written.into_iter().enumerate() {
            if function.takes != Takes::ExpressionAt(index) {
                call.arguments.push(self.node(argument)?);
            } else if let Ast::Expref { ast, .. } = argument {
                call.expression = Some(self.node(*ast)?);
                call.arguments.push(Node::Literal(Value::Null));
            } else {
                return Err(format!(
                    "argument {} of {name} must start with &",
                    index + 1
                ));
            }
        }
        if function.takes == Takes::Regex
            && let Some(Node::Literal(Value::String(pattern))) = call.arguments.first()
        {
            call.regex = Some(Arc::new(re2::compile(pattern)?));
        }
        Ok(Node::Call(call.into()))
    }
}

fn take(ast: &mut Ast) -> Ast {
    mem::replace(ast, Ast::Identity { offset: 0 })
}

fn position(index: i32) -> Position {
    slot_of_index(index).map_or(Position::Written(index), Position::Slot)
}

fn chain(left: Node, right: Node) -> Node {
    let steps = |node| match node {
        Node::Chain(steps) => steps,
        Node::Current => Vec::new(),
        step => vec![step],
    };
    match right {
        // What is sliced belongs to the projection, which reads a missing key in it as null.
        Node::Project(mut projection) if matches!(projection.list, Node::Slice(_)) => {
            projection.list = chain(left, projection.list);
            Node::Project(projection)
        }
        right => Node::Chain(steps(left).into_iter().chain(steps(right)).collect()),
    }
}

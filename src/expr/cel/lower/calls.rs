//! Operators, macros and function calls.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr, LiteralValue, operators};
use serde_json::Value;

use super::{LocalName, Lowered, Lowering, combine, depth_above, selected, suggestion};
use crate::expr::cel::Global;
use crate::expr::cel::library::{self, CompiledRegex, Function};
use crate::expr::cel::macros::{Macro, MacroKind};
use crate::expr::cel::reads::plain_path;
use crate::expr::cel::tree::{Access, Call, Fold, Loop, Node, Typed};
use crate::expr::cel::types::{Type, no_overload};

impl<'t> Lowering<'t> {
    pub(super) fn call(&mut self, at: &'t IdedExpr, call: &'t CallExpr) -> Lowered {
        if let Some(found) = Macro::of(call) {
            let not_a_name = |at| self.error(at, "the argument must be a simple name");
            return self.expand(at, &found.map_err(not_a_name)?);
        }
        let name = call.func_name.trim_start_matches('.');
        match (call.target.as_deref(), name, call.args.as_slice()) {
            (None, "has", [argument]) => match &argument.expr {
                Expr::Select(select) => {
                    self.select(argument, &select.operand, &select.field, Access::Test)
                }
                _ => Err(self.error(at, "has() needs a field selection, as in has(a.b)")),
            },
            (None, operators::OPT_SELECT, [operand, field]) => match &field.expr {
                Expr::Literal(LiteralValue::String(field)) => {
                    self.select(at, operand, field.inner(), Access::Optional)
                }
                _ => Err(self.error(at, "syntax error")),
            },
            (None, operators::INDEX, [operand, key]) => {
                self.index(at, operand, key, Access::Required)
            }
            (None, operators::OPT_INDEX, [operand, key]) => {
                self.index(at, operand, key, Access::Optional)
            }
            (None, operators::LOGICAL_AND | operators::LOGICAL_OR, [left, right]) => {
                let decisive = name == operators::LOGICAL_OR;
                let operands = [
                    self.expecting(left, Type::Bool)?,
                    self.expecting(right, Type::Bool)?,
                ];
                Ok(combine(operands, Type::Bool, |operands| Node::Logic {
                    decisive,
                    operands,
                }))
            }
            (None, operators::CONDITIONAL, [condition, then, otherwise]) => {
                let condition = self.expecting(condition, Type::Bool)?;
                let (then, otherwise) = (self.lower(then)?, self.lower(otherwise)?);
                let kind = then.kind.or(otherwise.kind);
                Ok(combine(
                    [condition, then, otherwise],
                    kind,
                    Node::Conditional,
                ))
            }
            (Some(target), "or" | "orValue", [fallback]) => {
                let unwrap = name == "orValue";
                let kind = if unwrap { Type::Dyn } else { Type::Optional };
                let operands = [
                    self.expecting(target, kind)?,
                    self.expecting(fallback, kind)?,
                ];
                Ok(combine(operands, kind, |operands| Node::Fallback {
                    unwrap,
                    operands,
                }))
            }
            (target, _, arguments) => self.plain_call(at, target, name, arguments),
        }
    }

    fn index(
        &mut self,
        at: &IdedExpr,
        operand: &'t IdedExpr,
        key: &'t IdedExpr,
        access: Access,
    ) -> Lowered {
        let (operand, key) = (self.lower(operand)?, self.lower(key)?);
        if !matches!(
            operand.kind,
            Type::Dyn | Type::List | Type::Map | Type::Optional
        ) {
            let cause = no_overload("[]", [operand.kind, key.kind]);
            return Err(self.error(at, cause));
        }
        let kind = selected(operand.kind, access);
        Ok(combine([operand, key], kind, |operands| {
            Node::Index(operands, access)
        }))
    }

    fn plain_call(
        &mut self,
        at: &IdedExpr,
        target: Option<&'t IdedExpr>,
        name: &str,
        arguments: &'t [IdedExpr],
    ) -> Lowered {
        // In `sets.contains(a, b)` the target is part of the function's name.
        let qualified = (target.and_then(plain_path))
            .map(|(_, path)| format!("{}.{name}", path.join(".")))
            .filter(|name| library::is_known(name));
        let target = target.filter(|_| qualified.is_none());
        let name = qualified.as_deref().unwrap_or(name);
        if name.starts_with("generator.") && !self.environment.has_generator {
            let cause = format!("'{name}' is available only in a GeneratingPolicy's generate");
            return Err(self.error(at, cause));
        }
        if library::verifies(name) && self.environment.offered != Some(Global::Images) {
            let cause =
                format!("'{name}' is available only in an ImageValidatingPolicy's validations");
            return Err(self.error(at, cause));
        }
        if let Some(cause) = library::refusal(name, self.environment.dialect) {
            return Err(self.error(at, cause));
        }
        if !library::is_known(name) {
            let hint = suggestion(name, library::names(self.environment.dialect));
            return Err(self.error(at, format!("unknown function '{name}'{hint}")));
        }
        let receiver = target.map(|target| self.lower(target)).transpose()?;
        let arguments = arguments.iter().map(|argument| self.lower(argument));
        let mut arguments = arguments.collect::<Result<Vec<_>, _>>()?;
        if matches!(name, "math.greatest" | "math.least") && arguments.len() > 1 {
            arguments = vec![Typed {
                kind: Type::List,
                depth: depth_above(&arguments),
                node: Node::List(
                    arguments
                        .into_iter()
                        .map(|item| (item.node, false))
                        .collect(),
                ),
            }];
        }
        self.function(at, name, receiver, arguments)
    }

    pub(super) fn function(
        &self,
        at: &IdedExpr,
        name: &str,
        receiver: Option<Typed>,
        arguments: Vec<Typed>,
    ) -> Lowered {
        let method = receiver.is_some();
        let arguments: Vec<Typed> = receiver.into_iter().chain(arguments).collect();
        let types = || arguments.iter().map(|argument| argument.kind);
        let overloads: Vec<&Function> = library::overloads(name, self.environment.dialect)
            .filter(|function| function.method == method && function.accepts(types()))
            .collect();
        let Some(first) = overloads.first() else {
            return Err(self.error(at, no_overload(name, types())));
        };
        let pattern = match first.pattern.and_then(|position| arguments.get(position)) {
            Some(Typed {
                node: Node::Constant(Value::String(source)),
                ..
            }) => Some(
                CompiledRegex::new(source, &self.environment.regexes)
                    .map_err(|cause| self.error(at, cause))?,
            ),
            _ => None,
        };
        Ok(Typed {
            kind: (overloads.iter()).fold(first.result, |kind, other| kind.or(other.result)),
            depth: depth_above(&arguments),
            node: Node::Call(Box::new(Call {
                name: first.name,
                arguments: arguments
                    .into_iter()
                    .map(|argument| argument.node)
                    .collect(),
                overloads,
                pattern,
            })),
        })
    }

    fn expand(&mut self, at: &IdedExpr, call: &Macro<'t>) -> Lowered {
        let subject = self.lower(call.subject)?;
        let (allowed, step, result): (&[Type], _, _) = match call.form {
            MacroKind::Bind => (&[Type::Dyn], Type::Dyn, Type::Dyn),
            MacroKind::OptMap { flat: false } => (&[Type::Optional], Type::Dyn, Type::Optional),
            MacroKind::OptMap { flat: true } => (&[Type::Optional], Type::Optional, Type::Optional),
            MacroKind::Fold(fold) => {
                let (step, result) = signature(fold);
                (&[Type::List, Type::Map], step, result)
            }
        };
        if !allowed.iter().any(|kind| subject.kind.fits(*kind)) {
            let cause = format!("this macro cannot be applied to type {}", subject.kind);
            return Err(self.error(at, cause));
        }
        let (kind, depth) = match call.form {
            MacroKind::Bind => (subject.kind, subject.depth + 1),
            _ => (Type::Dyn, 0),
        };
        let outer = self.locals.len();
        (self.locals).extend(
            call.names
                .iter()
                .map(|&name| LocalName { name, kind, depth }),
        );
        let (last, filter) =
            (call.body.split_last()).ok_or_else(|| self.error(at, "the macro needs a body"))?;
        let filter = filter
            .first()
            .map(|filter| self.expecting(filter, Type::Bool));
        let (filter, step) = (filter.transpose()?, self.expecting(last, step)?);
        self.locals.truncate(outer);
        Ok(match call.form {
            MacroKind::Bind => {
                let kind = step.kind;
                combine([subject, step], kind, Node::Bind)
            }
            MacroKind::OptMap { flat } => combine([subject, step], result, |operands| {
                Node::OptMap { flat, operands }
            }),
            MacroKind::Fold(fold) => Typed {
                kind: result,
                depth: depth_above([&subject, &step].into_iter().chain(&filter)) + 1,
                node: Node::Loop(Box::new(Loop {
                    fold,
                    pairs: call.names.len() == 2,
                    range: subject.node,
                    filter: filter.map(|filter| filter.node),
                    step: step.node,
                })),
            },
        })
    }
}

/// The types of a loop's step and of its result.
fn signature(fold: Fold) -> (Type, Type) {
    match fold {
        Fold::All | Fold::Exists | Fold::ExistsOne => (Type::Bool, Type::Bool),
        Fold::Filter => (Type::Bool, Type::List),
        Fold::List | Fold::SortBy => (Type::Dyn, Type::List),
        Fold::Map => (Type::Dyn, Type::Map),
        Fold::Entries => (Type::Map, Type::Map),
    }
}

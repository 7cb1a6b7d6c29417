//! From the parser's tree to ours: names and overloads are resolved, and plain type errors found.

mod calls;
mod literals;

use cel::IdedExpr;
use cel::common::ast::Expr;
use serde_json::Value;

use super::Global::{Exceptions, NamespaceObject, Object, OldObject, Params, Request};
use super::parse::{MAX_DEPTH, Parsed, too_deep, with_tree};
use super::reads::plain_path;
use super::tree::{Access, Node, Typed};
use super::types::Type;
use super::{CompileError, Dialect, Environment, Global};
use crate::k8s::support::nearest;

type Lowered = Result<Typed, CompileError>;

pub(super) fn lower(environment: &Environment, source: &str, result: Type) -> Lowered {
    with_tree(source, |parsed| {
        let mut lowering = Lowering {
            environment,
            parsed,
            locals: Vec::new(),
        };
        lowering.expecting(&parsed.root, result)
    })
}

struct Lowering<'t> {
    environment: &'t Environment,
    parsed: &'t Parsed,
    locals: Vec<LocalName<'t>>,
}

struct LocalName<'t> {
    name: &'t str,
    kind: Type,
    /// `cel.bind` is lazy, so its value is evaluated at the depth where it is first used.
    depth: usize,
}

impl<'t> Lowering<'t> {
    fn lower(&mut self, at: &'t IdedExpr) -> Lowered {
        let typed = match &at.expr {
            Expr::Literal(literal) => self.literal(at, literal),
            Expr::Ident(name) => self.identifier(at, name),
            Expr::Select(select) => {
                self.select(at, &select.operand, &select.field, Access::Required)
            }
            Expr::List(list) => self.list(list),
            Expr::Map(map) => self.entries(&map.entries),
            Expr::Struct(object) => self.object(at, object),
            Expr::Call(call) => self.call(at, call),
            Expr::Unspecified | Expr::Comprehension(_) => Err(self.error(at, "syntax error")),
        }?;
        if typed.depth > MAX_DEPTH {
            return Err(self.error(at, too_deep()));
        }
        Ok(typed)
    }

    fn expecting(&mut self, at: &'t IdedExpr, wanted: Type) -> Lowered {
        let typed = self.lower(at)?;
        if !typed.kind.fits(wanted) {
            let cause = format!("expected type {wanted}, found {}", typed.kind);
            return Err(self.error(at, cause));
        }
        Ok(typed)
    }

    fn error(&self, at: &IdedExpr, cause: impl Into<String>) -> CompileError {
        self.parsed.error(at, cause)
    }

    fn is_local(&self, name: &str) -> bool {
        self.locals.iter().any(|local| local.name == name)
    }

    fn identifier(&self, at: &IdedExpr, name: &str) -> Lowered {
        let mut locals = self.locals.iter().rev().enumerate();
        if let Some((distance, local)) = locals.find(|(_, local)| local.name == name) {
            return Ok(Typed {
                node: Node::Local(distance),
                kind: local.kind,
                depth: local.depth + 1,
            });
        }
        let name = name.trim_start_matches('.');
        let is_kubernetes = self.environment.dialect == Dialect::Kubernetes;
        let common = [Object, OldObject, Request, NamespaceObject];
        let own = if is_kubernetes { Params } else { Exceptions };
        let mut globals = (common.into_iter().chain([own])).chain(self.environment.offered);
        if let Some(global) = globals.find(|it| it.name() == name) {
            return Ok(Typed::leaf(Node::Global(global), Type::Dyn));
        }
        if let Some((_, value)) = self
            .environment
            .constants
            .iter()
            .find(|(it, _)| *it == name)
        {
            return Ok(Typed::leaf(Node::Constant(value.clone()), Type::Map));
        }
        let cause = match name {
            "authorizer" if is_kubernetes => {
                return self.function(at, "@authorizer", None, Vec::new());
            }
            "variables" => "`variables` needs a name: variables.<name>".to_owned(),
            _ => {
                let known = common.map(Global::name).into_iter().chain(["variables"]);
                let hint = suggestion(name, known.chain(self.locals.iter().map(|it| it.name)));
                format!("undeclared reference to '{name}'{hint}")
            }
        };
        type_name(name).ok_or_else(|| self.error(at, cause))
    }

    fn select(
        &mut self,
        at: &IdedExpr,
        operand: &'t IdedExpr,
        field: &str,
        access: Access,
    ) -> Lowered {
        if let Some((_, path)) = plain_path(operand)
            && path.first().is_some_and(|root| !self.is_local(root))
        {
            match (path.as_slice(), field) {
                (["variables"], _) => return self.variable(at, field, access),
                (["authorizer"], "requestResource") => {
                    self.lower(operand)?;
                    return self.function(at, "@requestResource", None, Vec::new());
                }
                (["google", "protobuf"] | ["net"], _) => {
                    if let Some(found) = type_name(&format!("{}.{field}", path.join("."))) {
                        return Ok(found);
                    }
                }
                _ => {}
            }
        }
        let operand = self.lower(operand)?;
        if !matches!(operand.kind, Type::Dyn | Type::Map | Type::Optional) {
            let cause = format!("type {} has no field '{field}'", operand.kind);
            return Err(self.error(at, cause));
        }
        Ok(Typed {
            kind: selected(operand.kind, access),
            depth: operand.depth + 1,
            node: Node::Select(Box::new(operand.node), field.into(), access),
        })
    }

    fn variable(&self, at: &IdedExpr, name: &str, access: Access) -> Lowered {
        let declared = &self.environment.variables;
        let mut variables = declared.iter().enumerate();
        let Some((position, (_, variable))) = variables.rfind(|(_, (known, _))| known == name)
        else {
            let hint = suggestion(name, declared.iter().map(|(known, _)| known.as_str()));
            let cause = format!("no variable '{name}' is declared before this point{hint}");
            return Err(self.error(at, cause));
        };
        let value = Node::Variable(position);
        let (node, kind) = match access {
            Access::Required => (value, variable.kind),
            // A declared variable is always present, but testing for it still raises its error.
            _ => {
                let holder = Node::Map(vec![(Node::Constant(Value::from(name)), value, false)]);
                let node = Node::Select(Box::new(holder), name.into(), access);
                (node, selected(Type::Map, access))
            }
        };
        let depth = variable.depth + 3;
        Ok(Typed { node, kind, depth })
    }
}

fn type_name(name: &str) -> Option<Typed> {
    Type::named(name).map(|kind| Typed::leaf(Node::Type(kind), Type::Kind))
}

/// The type of a field or element of a `container`.
fn selected(container: Type, access: Access) -> Type {
    match (container, access) {
        (_, Access::Test) => Type::Bool,
        (Type::Optional, _) | (_, Access::Optional) => Type::Optional,
        _ => Type::Dyn,
    }
}

/// A node over `operands`.
fn combine<const N: usize>(
    operands: [Typed; N],
    kind: Type,
    node: impl FnOnce(Box<[Node; N]>) -> Node,
) -> Typed {
    Typed {
        kind,
        depth: depth_above(&operands),
        node: node(Box::new(operands.map(|operand| operand.node))),
    }
}

fn depth_above<'n>(operands: impl IntoIterator<Item = &'n Typed>) -> usize {
    let depths = operands.into_iter().map(|operand| operand.depth);
    depths.max().unwrap_or(0) + 1
}

/// The end of a message that names the likeliest of `known`, if one is close.
fn suggestion<'k>(name: &str, known: impl Iterator<Item = &'k str>) -> String {
    let others = known.filter(|known| *known != name && (3..100).contains(&known.len()));
    nearest(name, others, 2)
        .map(|known| format!("; did you mean '{known}'?"))
        .unwrap_or_default()
}

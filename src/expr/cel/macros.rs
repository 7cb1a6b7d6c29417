//! Recognises the calls that bind variables.

use cel::IdedExpr;
use cel::common::ast::{CallExpr, Expr};

use super::tree::Fold;

#[derive(Clone, Copy)]
pub(super) enum MacroKind {
    Fold(Fold),
    Bind,
    OptMap { flat: bool },
}

pub(super) struct Macro<'t> {
    pub(super) form: MacroKind,
    /// What the names are bound from: a range, an optional, or the value in `cel.bind`.
    pub(super) subject: &'t IdedExpr,
    pub(super) names: Vec<&'t str>,
    /// The arguments that see the names: an optional filter, then the step.
    pub(super) body: &'t [IdedExpr],
}

impl<'t> Macro<'t> {
    /// `None` for an ordinary call. An error is the argument that should have been a name.
    pub(super) fn of(call: &'t CallExpr) -> Option<Result<Self, &'t IdedExpr>> {
        let target = call.target.as_deref()?;
        let count = call.args.len();
        let (form, names) = match (call.func_name.as_str(), count) {
            ("all", 2 | 3) => (MacroKind::Fold(Fold::All), count - 1),
            ("exists", 2 | 3) => (MacroKind::Fold(Fold::Exists), count - 1),
            ("exists_one" | "existsOne", 2 | 3) => (MacroKind::Fold(Fold::ExistsOne), count - 1),
            ("filter", 2) => (MacroKind::Fold(Fold::Filter), 1),
            ("map", 2 | 3) => (MacroKind::Fold(Fold::List), 1),
            ("sortBy", 2) => (MacroKind::Fold(Fold::SortBy), 1),
            ("transformList", 3 | 4) => (MacroKind::Fold(Fold::List), 2),
            ("transformMap", 3 | 4) => (MacroKind::Fold(Fold::Map), 2),
            ("transformMapEntry", 3 | 4) => (MacroKind::Fold(Fold::Entries), 2),
            ("optMap", 2) => (MacroKind::OptMap { flat: false }, 1),
            ("optFlatMap", 2) => (MacroKind::OptMap { flat: true }, 1),
            ("bind", 3) if matches!(&target.expr, Expr::Ident(name) if name == "cel") => {
                (MacroKind::Bind, 1)
            }
            _ => return None,
        };
        let (names, rest) = call.args.split_at_checked(names)?;
        let (subject, body) = match form {
            MacroKind::Bind => rest.split_first()?,
            _ => (target, rest),
        };
        let names = names.iter().map(|argument| match &argument.expr {
            Expr::Ident(name) => Ok(name.as_str()),
            _ => Err(argument),
        });
        Some(names.collect::<Result<_, _>>().map(|names| Self {
            form,
            subject,
            names,
            body,
        }))
    }
}

//! The paths that an expression reads, and moving them into a pod template.

use cel::IdedExpr;
use cel::common::ast::{EntryExpr, Expr, IdedEntryExpr};

use super::CompileError;
use super::macros::Macro;
use super::parse::{Parsed, with_tree};

/// A variable and the plain field selections that follow it.
#[derive(Debug, PartialEq)]
pub(super) struct VariableRead {
    pub(super) path: Vec<String>,
    /// Where the variable's name ends in the source, in bytes.
    end_of_root: usize,
}

/// Every read of a variable that no macro binds, in source order.
pub(super) fn reads(source: &str) -> Result<Vec<VariableRead>, CompileError> {
    with_tree(source, |parsed| {
        let mut found = Vec::new();
        visit(parsed, &parsed.root, &[], &mut found);
        found.sort_by_key(|read| read.end_of_root);
        Ok(found)
    })
}

/// `source` with the `spec` and `metadata` of `object` and `oldObject` read from under `template`,
/// bar the paths that start with `keep`. As in Kyverno, `object.?spec` and `object['spec']` stay.
/// Source that does not parse is returned as it is, to be reported when it is compiled.
pub(crate) fn move_into_template(source: &str, template: &[&str], keep: Option<&[&str]>) -> String {
    let mut moved = source.to_owned();
    let infix: String = template.iter().map(|field| format!(".{field}")).collect();
    for read in reads(source).unwrap_or_default().iter().rev() {
        let path: Vec<&str> = read.path.iter().map(String::as_str).collect();
        if let ["object" | "oldObject", fields @ ..] = path.as_slice()
            && matches!(fields, ["spec" | "metadata", ..])
            && !keep.is_some_and(|keep| fields.starts_with(keep))
            && moved.is_char_boundary(read.end_of_root)
        {
            moved.insert_str(read.end_of_root, &infix);
        }
    }
    moved
}

/// The identifier that `node` starts from, and its name followed by the fields selected.
pub(super) fn plain_path(node: &IdedExpr) -> Option<(&IdedExpr, Vec<&str>)> {
    match &node.expr {
        Expr::Ident(name) => Some((node, vec![name])),
        Expr::Select(select) => plain_path(&select.operand).map(|(root, mut path)| {
            path.push(&select.field);
            (root, path)
        }),
        _ => None,
    }
}

fn visit(parsed: &Parsed, node: &IdedExpr, bound: &[&str], found: &mut Vec<VariableRead>) {
    if let Some((root, path)) = plain_path(node) {
        if let Some(name) = path.first().filter(|name| !bound.contains(name)) {
            found.push(VariableRead {
                end_of_root: parsed.offset(root) + name.len(),
                path: path.iter().map(|&field| field.to_owned()).collect(),
            });
        }
        return;
    }
    let children: Vec<&IdedExpr> = match &node.expr {
        Expr::Select(select) => vec![&select.operand],
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => map.entries.iter().flat_map(parts).collect(),
        Expr::Struct(object) => object.entries.iter().flat_map(parts).collect(),
        Expr::Call(call) => match Macro::of(call) {
            Some(Ok(call)) => {
                let inner = [bound, &call.names].concat();
                for node in call.body {
                    visit(parsed, node, &inner, found);
                }
                vec![call.subject]
            }
            _ => call
                .target
                .as_deref()
                .into_iter()
                .chain(&call.args)
                .collect(),
        },
        _ => Vec::new(),
    };
    for child in children {
        visit(parsed, child, bound, found);
    }
}

fn parts(entry: &IdedEntryExpr) -> Vec<&IdedExpr> {
    match &entry.expr {
        EntryExpr::StructField(field) => vec![&field.value],
        EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
    }
}

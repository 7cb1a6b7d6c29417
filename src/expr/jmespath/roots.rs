//! The paths that an expression reads from its root: listing them, and redirecting them.

use super::lex::{self, TokenKind};
use super::tree::Node;
use crate::expr::template::{self, MAX_NESTING};

/// Adds the leading field paths of `node`, whose current value is the root.
pub(super) fn collect(node: &Node, paths: &mut Vec<Vec<String>>) {
    match node {
        Node::Literal(_) | Node::Slot(_) | Node::Index(_) | Node::Slice(_) => {}
        Node::Current | Node::Follow(_) => paths.push(Vec::new()),
        Node::Field(name) => paths.push(vec![name.clone()]),
        Node::Chain(steps) => {
            let fields = steps.iter().map_while(|step| match step {
                Node::Field(name) => Some(name.clone()),
                _ => None,
            });
            match steps.first() {
                Some(Node::Field(_)) | None => paths.push(fields.collect()),
                Some(first) => collect(first, paths),
            }
        }
        Node::Pipe(sides) => sides.iter().take(1).for_each(|left| collect(left, paths)),
        Node::Or(sides) | Node::And(sides) | Node::Compare(_, sides) => {
            sides.iter().for_each(|side| collect(side, paths));
        }
        Node::Not(inner) | Node::Flatten(inner) | Node::Values(inner) => collect(inner, paths),
        Node::Project(projection) => collect(&projection.list, paths),
        Node::List(items) => items.iter().for_each(|item| collect(item, paths)),
        Node::Map(entries) => entries.iter().for_each(|(_, item)| collect(item, paths)),
        Node::Call(call) => call.arguments.iter().for_each(|item| collect(item, paths)),
    }
}

/// Replaces the path `from` with `to` wherever a path starts with it, in nested variables too.
///
/// Literals are left alone. So is a path with a quoted name, such as `request."object".spec`,
/// which is how a policy opts out of the rewrite.
pub(crate) fn rewrite_root(source: &str, from: &[&str], to: &[&str]) -> String {
    let quoted = |name: &&str| match name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        true => (*name).to_owned(),
        false => super::json::quoted(name),
    };
    let to: Vec<String> = to.iter().map(quoted).collect();
    rewrite(source, &from.join("."), &to.join("."), 0)
}

fn rewrite(source: &str, from: &str, to: &str, nesting: usize) -> String {
    if nesting > MAX_NESTING || !source.contains(from) {
        return source.to_owned();
    }
    let tokens = lex::tokens(source);
    let mut out = String::new();
    let (mut done, mut previous) = (0, "");
    for token in &tokens {
        let (start, end) = (token.range.start, token.range.start + from.len());
        if start >= done {
            out.extend(source.get(done..start));
            if token.kind == TokenKind::Word
                && !matches!(previous, "." | "$")
                && source.get(start..end) == Some(from)
                && tokens
                    .binary_search_by_key(&end, |token| token.range.end)
                    .is_ok()
            {
                // `!` binds tighter than a dot, so a name that becomes a path needs parentheses.
                let is_negated = previous == "!" && !from.contains('.') && to.contains('.');
                out.extend(if is_negated {
                    ["(", to, ")"]
                } else {
                    ["", to, ""]
                });
                done = end;
            } else {
                out.push_str(&template::rewrite_variables(token.text, &|inner| {
                    rewrite(inner, from, to, nesting + 1)
                }));
                done = token.range.end;
            }
        }
        previous = token.text;
    }
    out.extend(source.get(done..));
    out
}

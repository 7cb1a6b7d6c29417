//! `validate.assert`: an assertion tree over the request.

use super::reader::{Node, PolicyReader};
use super::variables::holds_variable;
use crate::expr::assertion::{Branch, Projection, Tree};

/// What a tree can read at its top. The request has each of them under the same name.
const ROOTS: [&str; 3] = ["object", "oldObject", "operation"];

pub(crate) struct AssertionTree {
    pub(crate) tree: Tree,
    /// The positions of the branches that ask about the new object alone, which a deletion lacks.
    new_only: Vec<usize>,
}

impl AssertionTree {
    pub(crate) fn branches(&self, is_deletion: bool) -> impl Iterator<Item = &Branch> {
        let applies = move |(at, _): &(usize, &Branch)| !is_deletion || !self.new_only.contains(at);
        (top(&self.tree).iter().enumerate().filter(applies)).map(|(_, branch)| branch)
    }
}

fn top(tree: &Tree) -> &[Branch] {
    match tree {
        Tree::Map(branches) => branches,
        _ => &[],
    }
}

/// The fields of the request that a branch reads. `@` is all of them.
fn roots(branch: &Branch) -> Vec<String> {
    match &branch.projection {
        Projection::Field(name) => vec![name.clone()],
        Projection::Expression(expression) => (expression.root_paths().into_iter())
            .map(|path| path.into_iter().next().unwrap_or_else(|| "@".to_owned()))
            .collect(),
    }
}

impl PolicyReader {
    pub(super) fn as_assertion_tree(&mut self, node: &Node) -> Option<AssertionTree> {
        if !node.value.is_object() {
            self.mistyped(node, "a map");
            return None;
        }
        if holds_variable(node.value) {
            let fix = "put the variable in a context entry, and read it as `($name)`";
            let message = format!("`{{{{ }}}}` is not expanded in an assertion tree; {fix}");
            return self.invalid(node, message);
        }
        let bound: Vec<&str> = self.rule.context_names.iter().map(String::as_str).collect();
        let tree = Tree::parse(node.value, &bound)
            .map_err(|error| self.broken(&node.path_within(&error.place), error.cause))
            .ok()?;
        let mut new_only = Vec::new();
        for (position, roots) in top(&tree).iter().map(roots).enumerate() {
            if let Some(other) = roots.iter().find(|root| !ROOTS.contains(&root.as_str())) {
                let fix = "start at `object`, `oldObject` or `operation`, or read a context entry as `($name)`";
                self.broken(
                    &node.path,
                    format!("kubegate cannot run an assertion on `{other}`; {fix}"),
                );
            } else if !roots.is_empty() && roots.iter().all(|root| root == "object") {
                new_only.push(position);
            }
        }
        Some(AssertionTree { tree, new_only })
    }
}

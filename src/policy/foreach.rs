//! What the `foreach` entries of validation and mutation have in common.

use super::condition::Conditions;
use super::context::ContextEntry;
use super::reader::{Node, PolicyReader};
use super::variables::{Input, Query};

/// The deepest nesting of `foreach`.
pub(crate) const MAX_DEPTH: usize = 8;

pub(crate) struct ForEach {
    pub(crate) list: Query,
    /// Loaded afresh for each element.
    pub(crate) context: Vec<ContextEntry>,
    pub(crate) preconditions: Conditions,
}

impl PolicyReader {
    /// Reads a `foreach` entry with the further fields `own`; `body` sees its `element`.
    pub(super) fn as_loop<T>(
        &mut self,
        node: &Node,
        own: &[&str],
        body: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<(ForEach, T)> {
        self.fields(node, &[own, &["list", "context", "preconditions"]].concat());
        if self.rule.foreach_depth >= MAX_DEPTH {
            return self.invalid(
                node,
                format!("foreach is nested more than {MAX_DEPTH} deep"),
            );
        }
        let list = self.required(node, "list");
        let list = list.and_then(|list| self.as_query(&list, Input::Variables));
        self.rule.foreach_depth += 1;
        let context = self.context(node);
        let preconditions = self.conditions(node, "preconditions");
        let body = body(self);
        self.rule.foreach_depth -= 1;
        let each = ForEach {
            list: list?,
            context,
            preconditions,
        };
        Some((each, body?))
    }
}

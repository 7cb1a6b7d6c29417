//! Warns of text that is valid as it stands, but was very likely meant as something else.

use serde_json::Value;

use super::diagnostic::suggestion;
use super::pattern::Anchor;
use super::reader::{Node, PolicyReader};
use super::variables::{Piece, has_variable, split};

const METADATA: [&str; 15] = [
    "name",
    "namespace",
    "labels",
    "annotations",
    "generateName",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "ownerReferences",
    "finalizers",
    "managedFields",
    "selfLink",
];

/// The part of a rule that a key is in, which decides the anchors that it can have.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RuleSection {
    Pattern,
    MergePatch,
    Other,
}

impl PolicyReader {
    pub(super) fn warn_of_metadata(&mut self, root: &Node) {
        let Some(metadata) = root.get("metadata") else {
            return;
        };
        for (key, _) in metadata.value.as_object().into_iter().flatten() {
            if !METADATA.contains(&key.as_str()) {
                let fix = suggestion(key, &METADATA);
                self.warn(
                    &metadata.path_to(key),
                    format!("unknown field `{key}` is ignored; {fix}"),
                );
            }
        }
    }

    pub(super) fn lint(&mut self, rule: &Node) {
        self.lint_node(rule, RuleSection::Other);
    }

    fn lint_node(&mut self, node: &Node, part: RuleSection) {
        match node.value {
            Value::String(text) if has_unclosed_variable(text) => self.warn(
                &node.path,
                "the braces after `{{` do not balance, so this is plain text; close them, or write `\\{{`",
            ),
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.lint_node(&node.item(index, item), part);
                }
            }
            Value::Object(fields) => {
                for (key, value) in fields {
                    let child = node.child(key, value);
                    if let Some(anchors) = part.anchors_if_mistaken(key) {
                        self.warn(&child.path, format!("`{key}` is read as a plain key; the anchors here are {anchors}"));
                    }
                    let inner = match (part, key.as_str()) {
                        (RuleSection::Other, "cel" | "celPreconditions" | "assert") => continue,
                        (RuleSection::Other, "pattern" | "anyPattern") => RuleSection::Pattern,
                        (RuleSection::Other, "patchStrategicMerge") => RuleSection::MergePatch,
                        _ => part,
                    };
                    self.lint_node(&child, inner);
                }
            }
            _ => {}
        }
    }
}

impl RuleSection {
    /// The anchors that work here, if `key` looks like an anchor and is none of them.
    fn anchors_if_mistaken(self, key: &str) -> Option<&'static str> {
        let anchor = Anchor::parse(key).map(|(anchor, _)| anchor);
        let (works, anchors) = match self {
            Self::Other => return None,
            Self::Pattern => (
                !matches!(anchor, None | Some(Anchor::AddIfAbsent)),
                "(k), <(k), =(k), X(k) and ^(k)",
            ),
            Self::MergePatch => (
                matches!(
                    anchor,
                    Some(Anchor::Conditional | Anchor::Global | Anchor::AddIfAbsent)
                ),
                "(k), <(k) and +(k)",
            ),
        };
        (!works && key.contains(['(', ')']) && !has_variable(key)).then_some(anchors)
    }
}

fn has_unclosed_variable(text: &str) -> bool {
    let is_open =
        |piece| matches!(piece, Piece::Plain(plain) if plain.replace("\\{{", "").contains("{{"));
    text.contains("{{") && split(text).into_iter().any(is_open)
}

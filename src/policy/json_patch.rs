//! `patchesJson6902`, parsed at load so that no variable can change its structure.

use serde_json::Value;

use super::mutation::{Fill, PatchTemplate};
use super::reader::{Node, PolicyReader};
use super::variables::{Piece, Text, has_variable, is_one_variable, split, unescape_references};
use crate::k8s::yaml;

const MAX_VARIABLES: usize = 256;

pub(crate) enum JsonPatch {
    Operations(Vec<PatchOperation>),
    /// One variable, whose expression builds the whole list.
    Computed(Text),
}

pub(crate) struct PatchOperation {
    pub(crate) op: PatchTemplate,
    pub(crate) path: Vec<PointerPart>,
    pub(crate) from: Option<Vec<PointerPart>>,
    pub(crate) value: Option<PatchTemplate>,
}

pub(crate) enum PointerPart {
    Fixed(String),
    Variable(Text),
}

/// A patch's text with each variable swapped for a placeholder that YAML reads as a scalar.
///
/// A variable that stands alone becomes a number, which shows after parsing whether it was
/// quoted. Any other becomes a word.
pub(super) struct Masked {
    pub(super) text: String,
    variables: Vec<Mask>,
}

struct Mask {
    placeholder: String,
    source: String,
    is_double_quoted: bool,
}

impl Masked {
    pub(super) fn new(source: &str) -> Self {
        const STEMS: std::ops::Range<u32> = 73_190_000..73_191_000;
        let mut stems = STEMS.map(|stem| stem.to_string());
        let stem = stems
            .find(|stem| !source.contains(stem))
            .unwrap_or_default();
        let (mut text, mut variables) = (String::new(), Vec::new());
        let mut pieces = split(source).into_iter().peekable();
        while let Some(piece) = pieces.next() {
            let variable = match piece {
                Piece::Plain(plain) => {
                    text.push_str(plain);
                    continue;
                }
                Piece::Variable(variable) => variable,
            };
            let ends_scalar = pieces.peek().is_none_or(|next| {
                matches!(next, Piece::Plain(rest) if rest.starts_with([' ', '\t', '\r', '\n', ',', ']', '}']))
            });
            let stands_alone = ends_scalar && text.ends_with([' ', '\t', '\n', ':', '[', ',']);
            let edge = if stands_alone { "" } else { "z" };
            let mask = Mask {
                placeholder: format!("{edge}{stem}{:06}{edge}", variables.len()),
                source: variable.to_owned(),
                is_double_quoted: text.ends_with('"'),
            };
            text.push_str(&mask.placeholder);
            variables.push(mask);
        }
        Self { text, variables }
    }

    pub(super) fn parse(&self) -> Result<Value, String> {
        if self.variables.len() > MAX_VARIABLES {
            return Err(format!(
                "it has more than the limit of {MAX_VARIABLES} variables"
            ));
        }
        // JSON allows tabs and escapes that YAML does not.
        serde_json::from_str(&self.text)
            .or_else(|_| yaml::parse(&self.text))
            .map_err(|error| self.unmask(&error.to_string()))
    }

    /// `text` with its variables back in place.
    pub(super) fn unmask(&self, text: &str) -> String {
        (self.variables.iter()).fold(text.to_owned(), |text, mask| {
            text.replace(&mask.placeholder, &mask.source)
        })
    }

    /// Parsed `operations` as the text of a patch again, in which each variable is quoted as it
    /// was before.
    pub(super) fn to_source(&self, operations: &[Value]) -> String {
        let lines: Vec<String> = operations.iter().map(|op| format!("- {op}")).collect();
        let mut text = lines.join("\n");
        for mask in self.variables.iter().filter(|mask| !mask.is_double_quoted) {
            let placeholder = &mask.placeholder;
            text = text.replace(&format!("\"{placeholder}\""), &format!("'{placeholder}'"));
        }
        self.unmask(&text)
    }

    fn unmask_scalar(&self, value: &Value) -> Option<(String, Fill)> {
        let masked = match value {
            Value::String(text) => text.clone(),
            Value::Number(number) => number.to_string(),
            _ => return None,
        };
        let whole = self
            .variables
            .iter()
            .find(|mask| mask.placeholder == masked);
        let fill = match whole {
            Some(_) if value.is_number() => Fill::Bare,
            Some(mask) if mask.is_double_quoted => Fill::DoubleQuoted,
            _ => Fill::Text,
        };
        Some((self.unmask(&masked), fill)).filter(|(text, _)| text.contains("{{"))
    }
}

impl PolicyReader {
    pub(super) fn as_json_patch(&mut self, node: &Node) -> Option<JsonPatch> {
        if node.value.is_array() {
            self.broken(
                &node.path,
                "expected a string, found a list; write `patchesJson6902: |-` above it",
            );
            return None;
        }
        let source = unescape_references(self.as_text(node)?);
        if is_one_variable(&source) {
            return self
                .template(&node.path, source.trim())
                .map(JsonPatch::Computed);
        }
        let masked = Masked::new(&source);
        let parsed = masked.parse().map_err(|error| {
            self.broken(&node.path, format!("the patch cannot be read: {error}"));
        });
        let parsed = parsed.ok()?;
        let items = self.as_list(&node.with(&parsed));
        let operations = items
            .iter()
            .filter_map(|item| self.as_operation(item, &masked));
        Some(JsonPatch::Operations(operations.collect()))
    }

    fn as_operation(&mut self, node: &Node, masked: &Masked) -> Option<PatchOperation> {
        const OPS: [&str; 6] = ["add", "remove", "replace", "move", "copy", "test"];
        if !node.value.is_object() {
            self.mistyped(node, "a map with `op` and `path`");
            return None;
        }
        let unmask = |value: &Value| masked.unmask_scalar(value);
        let op = self.required(node, "op")?;
        let name = match unmask(op.value) {
            Some(_) => "",
            None => self.as_choice(&op, &OPS.map(|name| (name, name)))?,
        };
        let needed = match name {
            "add" | "replace" => "value",
            "move" | "copy" => "from",
            _ => "path",
        };
        let missing = ["path", needed]
            .into_iter()
            .find(|key| node.value.get(key).is_none());
        if let Some(key) = missing {
            self.broken(&node.path_to(key), format!("`{key}` is required"));
        }
        let value = node
            .value
            .get("value")
            .map(|value| node.child("value", value));
        Some(PatchOperation {
            op: self.as_patch_template(&op, &unmask),
            value: value.map(|value| self.as_patch_template(&value, &unmask)),
            from: node
                .get("from")
                .and_then(|from| self.as_pointer(&from, masked)),
            path: self.as_pointer(&node.get("path")?, masked)?,
        })
    }

    fn as_pointer(&mut self, node: &Node, masked: &Masked) -> Option<Vec<PointerPart>> {
        let source = match masked.unmask_scalar(node.value) {
            Some((source, _)) => source,
            None => self.as_text(node)?.to_owned(),
        };
        if has_variable(&source) && self.rule.foreach_depth == 0 && node.path.ends_with("path") {
            self.refuse(
                &node.path,
                "variables in a patch's path are allowed only inside foreach",
            );
        }
        if !(source.is_empty() || source.starts_with('/') || source.starts_with("{{")) {
            self.broken(
                &node.path,
                format!("a path starts with a slash; did you mean `/{source}`?"),
            );
        }
        let part = |piece| match piece {
            Piece::Plain(text) => Some(PointerPart::Fixed(text.to_owned())),
            Piece::Variable(text) => self.template(&node.path, text).map(PointerPart::Variable),
        };
        split(&source).into_iter().map(part).collect()
    }
}

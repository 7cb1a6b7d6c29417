//! Resolves what a pattern or merge patch says about its own layout: `$(path)` and `{{ @ }}`.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::pattern::Anchor;
use super::reader::{Node, PolicyReader};
use super::variables::unescape_references;

static REFERENCE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(\\?)\$\((>=|<=|>|<|!)?((?:[^ ()]|\([^ ()]*\))+)\)").ok());
static CURRENT: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"(\\?)\{\{\s*@\s*\}\}").ok());

const MAX_REFERENCED_BYTES: usize = 1 << 20;

/// One step from a fragment's root. Keys are held without their anchors.
#[derive(Clone)]
enum Segment {
    Key(String),
    Index(usize),
}

impl PolicyReader {
    /// The fragment at `node`, with each reference replaced by what it refers to.
    pub(super) fn resolve_references(&mut self, node: &Node) -> Value {
        self.resolve(node.value, node, &mut Vec::new())
    }

    fn resolve(&mut self, root: &Value, node: &Node, steps: &mut Vec<Segment>) -> Value {
        let mut descend = |reader: &mut Self, step, child: Node| {
            steps.push(step);
            let resolved = reader.resolve(root, &child, steps);
            steps.pop();
            resolved
        };
        match node.value {
            Value::Array(items) => (items.iter().enumerate())
                .map(|(index, item)| descend(self, Segment::Index(index), node.item(index, item)))
                .collect(),
            Value::Object(fields) => (fields.iter())
                .map(|(key, field)| {
                    let step = Segment::Key(Anchor::bare_name(key).to_owned());
                    (key.clone(), descend(self, step, node.child(key, field)))
                })
                .collect(),
            Value::String(text) => {
                let text = self.replace_references(root, &node.path, text, steps);
                unescape_references(&self.replace_current(&node.path, &text, steps)).into()
            }
            other => other.clone(),
        }
    }

    fn replace_references(
        &mut self,
        root: &Value,
        field: &str,
        text: &str,
        at: &[Segment],
    ) -> String {
        let Some(reference) = REFERENCE.as_ref().filter(|_| text.contains("$(")) else {
            return text.to_owned();
        };
        let replace = |found: &Captures| {
            let group = |index| found.get(index).map_or("", |group| group.as_str());
            let (written, operator) = (group(0), group(2));
            if !group(1).is_empty() {
                return written.to_owned();
            }
            match follow(root, group(3), at, &self.rule.pod_template) {
                Some(Value::String(target)) => operator.to_owned() + self.copy(field, target),
                Some(Value::Number(target)) if !operator.is_empty() => {
                    format!("{operator}{target}")
                }
                _ => {
                    let fix = format!("write `\\{written}` if it is meant as text");
                    self.broken(
                        field,
                        format!("`{written}` refers to no string in this block; {fix}"),
                    );
                    written.to_owned()
                }
            }
        };
        reference.replace_all(text, replace).into_owned()
    }

    /// `{{ @ }}` is the resource's value at the same position.
    fn replace_current(&mut self, field: &str, text: &str, at: &[Segment]) -> String {
        let may_occur = text.contains('@') && text.contains("{{");
        let Some(current) = CURRENT.as_ref().filter(|_| may_occur) else {
            return text.to_owned();
        };
        let step = |step: &Segment| match step {
            Segment::Key(key) => format!(".{}", Value::from(key.as_str())),
            Segment::Index(index) => format!("[{index}]"),
        };
        let position: String = at.iter().map(step).collect();
        let root = match self.rule.sees_target {
            true => "target",
            false => "request.object",
        };
        let replace = |found: &Captures| match found.get(0).map_or("", |all| all.as_str()) {
            escaped if escaped.starts_with('\\') => escaped.to_owned(),
            _ => format!("{{{{ {root}{} }}}}", self.copy(field, &position)),
        };
        current.replace_all(text, replace).into_owned()
    }

    /// `text`, while references stay within their limit.
    fn copy<'t>(&mut self, field: &str, text: &'t str) -> &'t str {
        self.referenced_bytes = self.referenced_bytes.saturating_add(text.len());
        if self.referenced_bytes <= MAX_REFERENCED_BYTES {
            return text;
        }
        self.broken(
            field,
            "references add more than the limit of 1 MiB to the policy",
        );
        ""
    }
}

fn follow<'v>(
    root: &'v Value,
    path: &str,
    at: &[Segment],
    template: &[String],
) -> Option<&'v Value> {
    let name = |step: &Segment| match step {
        Segment::Key(key) => key.clone(),
        Segment::Index(index) => index.to_string(),
    };
    let (mut names, path) = if path.starts_with('/') {
        let inside = path.strip_prefix("/mutate/patchStrategicMerge");
        (template.to_vec(), inside.unwrap_or(path))
    } else {
        (at.iter().map(name).collect(), path)
    };
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(names.pop()?),
            name => names.push(Anchor::bare_name(name).to_owned()),
        }
    }
    names.iter().try_fold(root, |value, name| match value {
        Value::Array(items) => items.get(name.parse::<usize>().ok()?),
        Value::Object(fields) => (fields.iter())
            .find(|(key, _)| Anchor::bare_name(key) == name)
            .map(|(_, field)| field),
        _ => None,
    })
}

//! Warns of kinds and fields that a policy names and that do not exist.
//!
//! Such a policy is valid, and its kind may be defined later. So these are only warnings, and in
//! doubt there is none.

mod cel;
mod kinds;
mod patterns;
mod place;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub(crate) use self::kinds::{KnownKind, KnownKinds};
use self::place::Place;
use super::reader::Node;
use super::{Compiled, Diagnostic, Key};

/// More would only bury the first.
const MAX_WARNINGS: usize = 20;
/// How many of a policy's rules, and of its kinds, are checked. Each is compared with every known kind.
const MAX_NAMES: usize = 500;

/// `compiled` is what `document` compiles to.
pub(crate) fn find(document: &Value, compiled: &Compiled, known: &KnownKinds) -> Vec<Diagnostic> {
    let mut finder = Finder {
        known,
        key: compiled.key(),
        rule: None,
        names_left: MAX_NAMES,
        found: Vec::new(),
    };
    let Some(spec) = Node::root(document).get("spec") else {
        return Vec::new();
    };
    let rules = match compiled {
        Compiled::Policy(policy) => policy.rules(),
        Compiled::Exception(_) => &[],
    };
    finder.kinds(&spec);
    if let Some(rule) = rules.first().filter(|_| finder.key.kind.is_cel()) {
        finder.cel(&spec, rule, &Place::object(known, rule));
    }
    for node in list(&spec, "rules").into_iter().take(MAX_NAMES) {
        finder.rule = node.value.get("name").and_then(Value::as_str);
        finder.kinds(&node);
        let mut written = rules.iter().filter(|it| it.pod_template.is_empty());
        if let Some(rule) = written.find(|it| Some(&*it.name) == finder.rule) {
            let object = Place::object(known, rule);
            finder.patterns(&node, &object);
            finder.cel(&node, rule, &object);
        }
    }
    finder.found
}

struct Finder<'a> {
    known: &'a KnownKinds,
    key: &'a Key,
    rule: Option<&'a str>,
    names_left: usize,
    found: Vec<Diagnostic>,
}

impl Finder<'_> {
    fn is_full(&self) -> bool {
        self.found.len() >= MAX_WARNINGS
    }

    /// A rule gets each message once.
    fn warn(&mut self, field: &str, message: String) {
        let is_same = |it: &Diagnostic| it.message == message && it.rule.as_deref() == self.rule;
        if !self.is_full() && !self.found.iter().any(is_same) {
            self.found.push(Diagnostic {
                policy: self.key.clone(),
                rule: self.rule.map(str::to_owned),
                field: field.to_owned(),
                message,
            });
        }
    }
}

/// The items of the list at `key`.
fn list<'v>(parent: &Node<'v>, key: &str) -> Vec<Node<'v>> {
    let Some(node) = parent.get(key) else {
        return Vec::new();
    };
    let items = node.value.as_array().into_iter().flatten().enumerate();
    items.map(|(index, it)| node.item(index, it)).collect()
}

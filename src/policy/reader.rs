//! Typed access to a document that notes each problem and carries on, so all are reported at once.

use std::fmt::Display;

use serde_json::Value;

use super::Options;
use super::background::{Background, SpecSwitches};
use super::diagnostic::{Diagnostic, suggestion};
use super::key::Key;
use crate::expr::glob::Glob;
use crate::expr::re2;

/// For the problems of one document, and for its warnings. More would only bury the first.
const MAX_DIAGNOSTICS: usize = 100;
const MAX_PATH_BYTES: usize = 512;

/// A place in a document.
#[derive(Clone)]
pub(super) struct Node<'v> {
    pub(super) value: &'v Value,
    pub(super) path: String,
}

impl<'v> Node<'v> {
    pub(super) fn root(value: &'v Value) -> Self {
        let path = String::new();
        Self { value, path }
    }

    /// The field `key`. Null counts as absent, as it does for the API server.
    pub(super) fn get(&self, key: &str) -> Option<Self> {
        let value = self.value.get(key).filter(|value| !value.is_null())?;
        Some(self.child(key, value))
    }

    /// The field `key`, unless it is the empty value that some tools write for an unset one.
    pub(super) fn filled(&self, key: &str) -> Option<Self> {
        self.get(key).filter(|node| !is_blank(node.value))
    }

    pub(super) fn child<'c>(&self, key: &str, value: &'c Value) -> Node<'c> {
        let path = self.path_to(key);
        Node { value, path }
    }

    pub(super) fn item<'c>(&self, index: usize, value: &'c Value) -> Node<'c> {
        let path = format!("{}[{index}]", self.path);
        Node { value, path }
    }

    /// The same place, holding a rewritten value.
    pub(super) fn with<'c>(&self, value: &'c Value) -> Node<'c> {
        let path = self.path.clone();
        Node { value, path }
    }

    /// The path of a place that another parser names relative to this one.
    pub(super) fn path_within(&self, inner: &str) -> String {
        if inner.is_empty() || inner.starts_with(['[', '.']) {
            format!("{}{inner}", self.path)
        } else {
            self.path_to(inner)
        }
    }

    pub(super) fn path_to(&self, key: &str) -> String {
        let dot = if self.path.is_empty() { "" } else { "." };
        let mut path = format!("{}{dot}{key}", self.path);
        path.truncate(path.floor_char_boundary(MAX_PATH_BYTES));
        path
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        // `deny: {}` always denies, and in a patch even null says something.
        Value::Object(fields) => fields
            .iter()
            .all(|(key, field)| key != "deny" && field.is_object() && is_blank(field)),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Where a document came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LoadedFrom {
    Cluster,
    File,
}

/// What the rule being read may refer to, and what it turned out to need.
#[derive(Default)]
pub(super) struct RuleNotes {
    pub(super) name: Option<String>,
    pub(super) context_names: Vec<String>,
    pub(super) foreach_depth: usize,
    /// Where the Pod template is, in a rule generated for a controller.
    pub(super) pod_template: Vec<String>,
    /// Whether variables that are not declared here may exist all the same.
    pub(super) takes_any_variable: bool,
    /// Whether the variable `target` exists at the place being read.
    pub(super) sees_target: bool,
    /// Whether it mutates existing resources, which no scan does.
    pub(super) has_targets: bool,
    pub(super) background: Background,
    pub(super) reads_roles: bool,
    pub(super) reads_user: bool,
    pub(super) barred_call: Option<String>,
    /// Why the rule cannot run. Empty if it can.
    pub(super) faults: Vec<String>,
}

/// The state of compiling one document.
pub(super) struct PolicyReader {
    pub(super) key: Key,
    pub(super) source: LoadedFrom,
    /// Whether the document asks for scans and nothing so far rules them out.
    pub(super) background: bool,
    asks_for_background: bool,
    pub(super) switches: SpecSwitches,
    pub(super) options: Options,
    pub(super) cel_regexes: re2::RegexBudget,
    pub(super) rule: RuleNotes,
    /// How much text references have added to the document.
    pub(super) referenced_bytes: usize,
    pub(super) problems: Vec<Diagnostic>,
    pub(super) warnings: Vec<Diagnostic>,
}

impl PolicyReader {
    pub(super) fn new(key: Key, source: LoadedFrom, options: Options) -> Self {
        Self {
            key,
            source,
            background: false,
            asks_for_background: false,
            switches: SpecSwitches::default(),
            options,
            cel_regexes: re2::RegexBudget::default(),
            rule: RuleNotes::default(),
            referenced_bytes: 0,
            problems: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub(super) fn read_background(&mut self, spec: &Node) {
        self.background = self.flag(spec, "background").unwrap_or(true);
        self.asks_for_background = self.background;
    }

    fn diagnostic(&self, field: &str, message: String) -> Diagnostic {
        Diagnostic {
            policy: self.key.clone(),
            rule: self.rule.name.clone(),
            field: field.to_owned(),
            message,
        }
    }

    /// A problem that keeps the rule from running.
    pub(super) fn broken(&mut self, field: &str, message: impl Into<String>) {
        let message = message.into();
        self.rule.faults.push(format!("{field}: {message}"));
        self.refuse(field, message);
    }

    /// A problem for which the policy is refused, although the rule runs if it is found stored.
    pub(super) fn refuse(&mut self, field: &str, message: impl Into<String>) {
        if self.problems.len() < MAX_DIAGNOSTICS {
            self.problems.push(self.diagnostic(field, message.into()));
        }
    }

    pub(super) fn warn(&mut self, field: &str, message: impl Into<String>) {
        if self.warnings.len() < MAX_DIAGNOSTICS {
            self.warnings.push(self.diagnostic(field, message.into()));
        }
    }

    /// A problem in a cluster, but not in a file, where Kyverno's command line allows it.
    pub(super) fn refuse_in_cluster(&mut self, field: &str, message: impl Into<String>) {
        match self.source {
            LoadedFrom::Cluster => self.refuse(field, message),
            LoadedFrom::File => self.warn(field, message),
        }
    }

    /// Turns scans off, for a rule that needs something that only a live request has.
    pub(super) fn rules_out_scans(&mut self, field: &str, cause: &str) {
        if self.asks_for_background && !self.rule.has_targets {
            self.background = false;
            self.refuse_in_cluster(field, format!("{cause}; set spec.background to false"));
        }
    }

    /// Runs `read`, and says whether it found no fault that keeps the rule from running.
    pub(super) fn checked<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        let faults = self.rule.faults.len();
        let value = read(self);
        (value, self.rule.faults.len() == faults)
    }

    /// Reads a rule generated for controllers, without repeating the diagnostics of its original.
    pub(super) fn generated<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let (problems, warnings) = (self.problems.len(), self.warnings.len());
        let value = read(self);
        self.warnings.truncate(warnings);
        if problems > 0 {
            self.problems.truncate(problems);
        }
        value
    }

    /// Reports a missing part, unless an earlier fault, such as a misspelt key, may explain it.
    pub(super) fn missing<T>(&mut self, node: &Node, message: impl Into<String>) -> Option<T> {
        if self.rule.faults.is_empty() {
            self.broken(&node.path, message);
        }
        None
    }

    /// Reports a fault at `node`, for a reader that then gives up on it.
    pub(super) fn invalid<T>(&mut self, node: &Node, message: impl Into<String>) -> Option<T> {
        self.broken(&node.path, message);
        None
    }

    /// What another parser made of `field`. Its error is reported as a fault there.
    pub(super) fn parsed<T>(&mut self, field: &str, result: Result<T, impl Display>) -> Option<T> {
        result
            .map_err(|error| self.broken(field, error.to_string()))
            .ok()
    }

    /// The map at `key`, checked to have only `known` fields.
    pub(super) fn section<'v>(
        &mut self,
        node: &Node<'v>,
        key: &str,
        known: &[&str],
    ) -> Option<Node<'v>> {
        node.get(key).inspect(|found| self.fields(found, known))
    }

    /// Checks that `node` is a map of `known` fields.
    pub(super) fn fields(&mut self, node: &Node, known: &[&str]) {
        let Some(fields) = node.value.as_object() else {
            return self.mistyped(node, "a map");
        };
        for key in fields.keys().filter(|key| !known.contains(&key.as_str())) {
            let message = format!("unknown field `{key}`; {}", suggestion(key, known));
            self.broken(&node.path_to(key), message);
        }
    }

    pub(super) fn mistyped(&mut self, node: &Node, expected: &str) {
        let found = match node.value {
            Value::Null => "nothing",
            Value::Bool(_) => "true or false",
            Value::Number(_) => "a number",
            Value::String(_) => "a string",
            Value::Array(_) => "a list",
            Value::Object(_) => "a map",
        };
        let fix = match (expected, node.value) {
            ("a string", Value::Bool(_) | Value::Number(_)) => "; put it in quotes",
            ("a list", _) => "; start each entry with `- `",
            ("true or false", Value::String(_)) => "; remove the quotes",
            _ => "",
        };
        let message = format!("expected {expected}, found {found}{fix}");
        self.broken(&node.path, message);
    }

    pub(super) fn required<'v>(&mut self, node: &Node<'v>, key: &str) -> Option<Node<'v>> {
        let found = node.get(key).filter(|found| found.value != "");
        if found.is_none() && node.value.is_object() {
            self.broken(&node.path_to(key), format!("`{key}` is required"));
        }
        found
    }

    pub(super) fn as_text<'v>(&mut self, node: &Node<'v>) -> Option<&'v str> {
        let text = node.value.as_str();
        if text.is_none() {
            self.mistyped(node, "a string");
        }
        text
    }

    /// The string at `key`, unless it is absent or empty.
    pub(super) fn text<'v>(&mut self, node: &Node<'v>, key: &str) -> Option<&'v str> {
        self.as_text(&node.get(key)?)
            .filter(|text| !text.is_empty())
    }

    pub(super) fn required_text<'v>(&mut self, node: &Node<'v>, key: &str) -> Option<&'v str> {
        let found = self.required(node, key)?;
        self.as_text(&found)
    }

    pub(super) fn flag(&mut self, node: &Node, key: &str) -> Option<bool> {
        let found = node.get(key)?;
        let flag = found.value.as_bool();
        if flag.is_none() {
            self.mistyped(&found, "true or false");
        }
        flag
    }

    pub(super) fn as_list<'v>(&mut self, node: &Node<'v>) -> Vec<Node<'v>> {
        let Some(items) = node.value.as_array() else {
            self.mistyped(node, "a list");
            return Vec::new();
        };
        let nodes = items.iter().enumerate();
        nodes.map(|(index, item)| node.item(index, item)).collect()
    }

    /// Reads each entry of the list at `key`, leaving out those that `read` gives up on.
    pub(super) fn each<'v, T>(
        &mut self,
        node: &Node<'v>,
        key: &str,
        mut read: impl FnMut(&mut Self, &Node<'v>) -> Option<T>,
    ) -> Vec<T> {
        let items = node.get(key).map(|list| self.as_list(&list));
        let items = items.iter().flatten();
        let mut all: Vec<T> = items.filter_map(|item| read(self, item)).collect();
        // Most lists have one item, and would keep room for four as long as the policy lives.
        all.shrink_to_fit();
        all
    }

    /// The fields of the map at `key`, whose names are the author's.
    pub(super) fn entries<'v>(&mut self, node: &Node<'v>, key: &str) -> Vec<(&'v str, Node<'v>)> {
        let Some(map) = node.get(key) else {
            return Vec::new();
        };
        if !map.value.is_object() {
            self.mistyped(&map, "a map");
        }
        let fields = map.value.as_object().into_iter().flatten();
        fields
            .map(|(name, value)| (name.as_str(), map.child(name, value)))
            .collect()
    }

    pub(super) fn texts(&mut self, node: &Node, key: &str) -> Vec<String> {
        self.each(node, key, |reader, item| {
            reader.as_text(item).map(str::to_owned)
        })
    }

    pub(super) fn globs(&mut self, node: &Node, key: &str) -> Vec<Glob> {
        self.each(node, key, |reader, item| {
            reader.as_text(item).map(Glob::new)
        })
    }

    pub(super) fn as_choice<T: Copy>(&mut self, node: &Node, choices: &[(&str, T)]) -> Option<T> {
        let text = self.as_text(node)?;
        let found = choices.iter().find(|(name, _)| *name == text);
        if found.is_none() {
            let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
            let fix = suggestion(text, &names);
            self.broken(&node.path, format!("unknown value `{text}`; {fix}"));
        }
        found.map(|(_, choice)| *choice)
    }

    pub(super) fn choice<T: Copy>(
        &mut self,
        node: &Node,
        key: &str,
        choices: &[(&str, T)],
    ) -> Option<T> {
        self.as_choice(&node.filled(key)?, choices)
    }

    pub(super) fn required_choice<T: Copy>(
        &mut self,
        node: &Node,
        key: &str,
        choices: &[(&str, T)],
    ) -> Option<T> {
        let found = self.required(node, key)?;
        self.as_choice(&found, choices)
    }

    /// The one of `keys` that `node` has, beside any of its `other` fields.
    pub(super) fn one_of<'v, 'k>(
        &mut self,
        node: &Node<'v>,
        keys: &[&'k str],
        other: &[&str],
    ) -> Option<(&'k str, Node<'v>)> {
        self.fields(node, &[keys, other].concat());
        let mut present = keys
            .iter()
            .filter_map(|key| Some((*key, node.filled(key)?)));
        match (present.next(), present.next()) {
            (Some(found), None) => Some(found),
            _ => self.missing(node, format!("give exactly one of {}", keys.join(", "))),
        }
    }

    /// Notes a part of the language that this version does not run.
    pub(super) fn unsupported(&mut self, node: &Node, what: &str) {
        let fix = "remove it, or leave this policy to Kyverno";
        self.broken(&node.path, format!("kubegate cannot run {what}; {fix}"));
    }
}

//! Reads the maps of Kyverno's CLI files strictly, so that a misspelt field cannot go unnoticed.

use std::path::Path;

use serde_json::{Map, Value};

use crate::k8s::documents::{self, Document, InputError};
use crate::k8s::support::nearest;

/// What every such file may have at its top.
const HEADER: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// A map whose keys are all known. As in Go, their case does not matter and null means absent.
pub(super) struct Fields<'v> {
    entries: &'v Map<String, Value>,
    /// `file:line: ` and the path to this map, ready for a field's name.
    prefix: String,
}

/// The only document of a file.
pub(super) fn one_document(path: &Path) -> Result<Document, InputError> {
    match <[Document; 1]>::try_from(documents::read(&[path.to_owned()])?) {
        Ok([document]) => Ok(document),
        Err(found) => Err(InputError(format!(
            "{}: expected one document, found {}",
            path.display(),
            found.len()
        ))),
    }
}

impl<'v> Fields<'v> {
    pub(super) fn root(document: &'v Document, known: &[&str]) -> Result<Self, InputError> {
        Self::new(
            &document.value,
            format!("{}: ", document.origin),
            &[known, &HEADER].concat(),
        )
    }

    fn new(value: &'v Value, prefix: String, known: &[&str]) -> Result<Self, InputError> {
        let Some(entries) = value.as_object() else {
            return Err(InputError(format!(
                "{}: expected a map",
                prefix.trim_end_matches(['.', ':', ' '])
            )));
        };
        let fields = Self { entries, prefix };
        match entries
            .keys()
            .find(|key| !known.iter().any(|name| name.eq_ignore_ascii_case(key)))
        {
            None => Ok(fields),
            Some(key) => Err(fields.error(
                key,
                format!("unknown field{}", suggestion(key, known.iter().copied())),
            )),
        }
    }

    pub(super) fn error(&self, name: &str, cause: impl AsRef<str>) -> InputError {
        InputError(format!("{}{name}: {}", self.prefix, cause.as_ref()))
    }

    pub(super) fn get(&self, name: &str) -> Option<&'v Value> {
        let entry = self
            .entries
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name));
        entry
            .map(|(_, value)| value)
            .filter(|value| !value.is_null())
    }

    /// Empty when absent.
    pub(super) fn text(&self, name: &str) -> Result<String, InputError> {
        self.get(name)
            .map_or(Ok(String::new()), |value| self.scalar(name, value))
    }

    pub(super) fn required_text(&self, name: &str) -> Result<String, InputError> {
        Some(self.text(name)?)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| self.error(name, "is required"))
    }

    pub(super) fn texts(&self, name: &str) -> Result<Vec<String>, InputError> {
        self.list(name)?
            .iter()
            .map(|item| self.scalar(name, item))
            .collect()
    }

    /// A name such as `123` is a number to YAML, and text to Kyverno.
    pub(super) fn scalar(&self, name: &str, value: &Value) -> Result<String, InputError> {
        match value {
            Value::String(text) => Ok(text.clone()),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => Err(self.error(name, "expected a string")),
        }
    }

    pub(super) fn list(&self, name: &str) -> Result<&'v [Value], InputError> {
        match self.get(name) {
            None => Ok(&[]),
            Some(Value::Array(items)) => Ok(items),
            Some(_) => Err(self.error(name, "expected a list; start each item with `- `")),
        }
    }

    /// The entries of a map whose keys are the user's own.
    pub(super) fn entries(&self, name: &str) -> Result<Vec<(&'v String, &'v Value)>, InputError> {
        match self.get(name) {
            None => Ok(Vec::new()),
            Some(Value::Object(entries)) => Ok(entries.iter().collect()),
            Some(_) => Err(self.error(name, "expected a map")),
        }
    }

    pub(super) fn child(&self, name: &str, known: &[&str]) -> Result<Option<Self>, InputError> {
        let child = |value| Self::new(value, format!("{}{name}.", self.prefix), known);
        self.get(name).map(child).transpose()
    }

    pub(super) fn required_child(&self, name: &str, known: &[&str]) -> Result<Self, InputError> {
        self.child(name, known)?
            .ok_or_else(|| self.error(name, "is required"))
    }

    pub(super) fn children(&self, name: &str, known: &[&str]) -> Result<Vec<Self>, InputError> {
        let child =
            |(index, value)| Self::new(value, format!("{}{name}[{index}].", self.prefix), known);
        self.list(name)?.iter().enumerate().map(child).collect()
    }
}

/// `; did you mean X?` when one of `known` is near `written`, and otherwise nothing.
pub(super) fn suggestion<'k>(written: &str, known: impl Iterator<Item = &'k str>) -> String {
    let found = nearest(written, known, 1 + written.len() / 4);
    found.map_or_else(String::new, |name| format!("; did you mean {name}?"))
}

//! One thing that a rule tested, worked out or changed.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::k8s::support::one_line;

/// A value whose JSON is longer is cut, and becomes a string.
const MAX_VALUE: usize = 2000;
const MAX_SHOWN: usize = 200;
const MAX_TEXT: usize = 1000;
const WITHHELD: &str = "(withheld)";

#[derive(Clone, Serialize)]
pub(crate) struct TraceStep {
    #[serde(rename = "step")]
    pub(crate) kind: &'static str,
    /// A place in the policy or the object, or a name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) at: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) holds: Option<bool>,
    #[serde(flatten, serialize_with = "as_fields")]
    values: Vec<(&'static str, Value)>,
    /// How many steps enclose this one, for indentation.
    pub(crate) depth: usize,
}

fn as_fields<S: Serializer>(values: &[(&str, Value)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(values.iter().map(|(name, value)| (name, value)))
}

/// Reads no more of `value` than it keeps, since a loop may meet a large one on every turn.
fn cut(value: &Value) -> Value {
    let mut start = [0; MAX_VALUE];
    match serde_json::to_writer(start.as_mut_slice(), value) {
        Ok(()) => value.clone(),
        Err(_) => format!("{}...", String::from_utf8_lossy(&start)).into(),
    }
}

impl TraceStep {
    pub(super) fn new(kind: &'static str, at: impl Into<String>, text: &str) -> Self {
        let words: Vec<&str> = text.split_whitespace().collect();
        Self {
            kind,
            at: at.into(),
            text: one_line(&words.join(" "), MAX_TEXT),
            holds: None,
            values: Vec::new(),
            depth: 0,
        }
    }

    pub(super) fn note(text: impl AsRef<str>) -> Self {
        Self::new("note", "", text.as_ref())
    }

    pub(super) fn holding(self, holds: Option<bool>) -> Self {
        Self { holds, ..self }
    }

    pub(super) fn nested(mut self) -> Self {
        self.depth += 1;
        self
    }

    /// The only way to add a value, so that each caller must say whether it may be shown.
    pub(super) fn with(mut self, name: &'static str, value: &Value, is_public: bool) -> Self {
        let shown = if is_public {
            cut(value)
        } else {
            WITHHELD.into()
        };
        self.values.push((name, shown));
        self
    }

    pub(super) fn repeats(&self, other: &Self) -> bool {
        (self.kind, &self.at, &self.text) == (other.kind, &other.at, &other.text)
            && self.values == other.values
    }
}

/// One line, as in `no  match any[0] kind: expected ["Pod"], actual "v1/Service"`.
impl fmt::Display for TraceStep {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match self.holds {
            Some(true) => "yes",
            Some(false) => "no",
            None => "",
        };
        let shown = |(name, value): &(&str, Value)| match value {
            Value::String(text) if text == WITHHELD => format!("{name} {text}"),
            _ => format!("{name} {}", one_line(&value.to_string(), MAX_SHOWN)),
        };
        let values: Vec<String> = self.values.iter().map(shown).collect();
        let details = [self.text.clone(), values.join(", ")];
        let details: Vec<String> = details.into_iter().filter(|t| !t.is_empty()).collect();
        let head = format!("{} {}", self.kind, one_line(&self.at, MAX_TEXT));
        let colon = if details.is_empty() { "" } else { ": " };
        let (indent, head) = (2 * self.depth, head.trim_end());
        write!(
            out,
            "{mark:4}{:indent$}{head}{colon}{}",
            "",
            details.join("; ")
        )
    }
}

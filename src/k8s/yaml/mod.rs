//! YAML as Kubernetes reads and writes it: version 1.1 scalars, merge keys, JSON's data model.
//!
//! The syntax is parsed by the parser beneath `serde-saphyr`. Values are built here, because that
//! crate's scalars and merge order differ from Kubernetes'.

mod read;
mod repair;
mod scalar;
#[cfg(test)]
mod tests;
mod write;

use serde_json::Value;

pub(crate) use repair::parse_all;
pub(crate) use write::{as_json, to_string};

/// Where and why a text is not YAML. It never quotes the text, which may be a Secret's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {cause}")]
pub(crate) struct YamlError {
    pub(crate) line: usize,
    pub(crate) column: usize,
    pub(crate) cause: String,
    /// For text that Kubernetes reads although YAML 1.2 forbids it.
    repair: Option<repair::Repair>,
}

/// The first document that is not empty, or null.
pub(crate) fn parse(text: &str) -> Result<Value, YamlError> {
    let first = read::documents(text)?.into_iter().next();
    Ok(first.map_or(Value::Null, |(_, value)| value))
}

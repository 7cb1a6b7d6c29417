//! Why a protobuf body cannot be read. No message quotes a value, since it may be a Secret's.

use std::fmt;

#[derive(Debug)]
pub(crate) struct ProtobufError {
    cause: DecodeError,
    /// Field names, innermost first.
    path: Vec<&'static str>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum DecodeError {
    #[error("it does not start with the Kubernetes protobuf prefix")]
    NoMagic,
    #[error("it names no apiVersion and kind")]
    NoType,
    #[error("this version of kubegate does not know {kind:?} in {api_version:?}; {ADVICE}")]
    UnknownKind { api_version: String, kind: String },
    #[error("this version of kubegate does not know field {number} of {message}; {ADVICE}")]
    UnknownField { message: &'static str, number: u32 },
    #[error("a field is cut short or malformed")]
    Malformed,
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("it nests more than {0} messages deep")]
    TooDeep(usize),
    #[error("it holds more than {0} values")]
    TooLarge(usize),
    #[error("kubegate's field table has no usable entry for {0}")]
    BrokenTable(&'static str),
}

const ADVICE: &str = "send the request as JSON, or upgrade kubegate";

impl ProtobufError {
    pub(super) fn within(mut self, field: Option<&'static str>) -> Self {
        self.path.extend(field);
        self
    }
}

impl From<DecodeError> for ProtobufError {
    fn from(cause: DecodeError) -> Self {
        let path = Vec::new();
        Self { cause, path }
    }
}

impl fmt::Display for ProtobufError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("cannot read the protobuf body")?;
        for (index, name) in self.path.iter().rev().enumerate() {
            write!(out, "{}{name}", if index == 0 { " at " } else { "." })?;
        }
        write!(out, ": {}", self.cause)
    }
}

impl std::error::Error for ProtobufError {}

/// As much of a caller's text as belongs in a message.
pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}

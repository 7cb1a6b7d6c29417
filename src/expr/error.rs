//! What goes wrong when an expression is read or evaluated.

use crate::k8s::support::excerpt;
/// Why an expression has no value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum EvalError {
    /// A plain path named a key that its map does not have.
    #[error("Unknown key \"{0}\" in path")]
    MissingKey(String),
    /// A limit on work, size or depth was reached. No default or `||` may hide this.
    #[error("{0}")]
    Limit(String),
    /// Its cause has been censored already.
    #[error("failed to load context entry {name}: {cause}")]
    Load { name: String, cause: String },
    #[error("{0}")]
    Other(String),
}

/// Why the text of an expression or template cannot be compiled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid expression `{excerpt}`: {cause}")]
pub(crate) struct ParseError {
    excerpt: String,
    cause: String,
}

impl ParseError {
    pub(super) fn new(source: &str, cause: impl Into<String>) -> Self {
        Self {
            excerpt: excerpt(source, 120),
            cause: cause.into(),
        }
    }
}

//! The expression languages and value formats that policies are written in.

pub(crate) mod assertion;
mod budget;
pub(crate) mod cel;
mod error;
pub(crate) mod glob;
pub(crate) mod jmespath;
pub(crate) mod re2;
mod scope;
pub(crate) mod template;
pub(crate) mod time;

pub(crate) use budget::Budget;
pub(crate) use error::{EvalError, ParseError};
pub(crate) use scope::Scope;

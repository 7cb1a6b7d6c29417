//! The expression languages and value formats that policies are written in.

pub(crate) mod assertion;
mod budget;
pub(crate) mod cel;
pub(crate) mod duration;
mod error;
pub(crate) mod glob;
pub(crate) mod image;
pub(crate) mod jmespath;
mod member;
pub(crate) mod number;
pub(crate) mod quantity;
pub(crate) mod re2;
mod scope;
pub(crate) mod template;
pub(crate) mod time;
pub(crate) mod yaml;

pub(crate) use budget::Budget;
pub(crate) use error::{EvalError, ParseError};
pub(crate) use member::member;
pub(crate) use scope::Scope;

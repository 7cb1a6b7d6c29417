//! What the controllers that write users' objects share.

pub(crate) mod hold;
pub(crate) mod outcomes;
pub(crate) mod requests;
pub(crate) mod rights;
mod triggered;
pub(crate) mod writer;

pub(crate) use self::triggered::{Reconciler, plan, start};

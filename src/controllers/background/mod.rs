//! What the controllers that write users' objects share.

pub(crate) mod hold;
pub(crate) mod outcomes;
mod triggered;
pub(crate) mod writer;

pub(crate) use self::triggered::{Reconciler, plan, start};

//! What the controllers that write users' objects share.

pub(crate) mod hold;
pub(crate) mod outcomes;
pub(crate) mod writer;

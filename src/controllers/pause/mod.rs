//! Holds a pause to its ConfigMap, and takes our registrations out for as long as it lasts.

pub(crate) mod registrations;
pub(crate) mod state;

//! The controllers, which keep objects in the cluster as they should be. No request waits for them.

pub(crate) mod background;
pub(crate) mod certificates;
pub(crate) mod cleanup;
pub(crate) mod coverage;
pub(crate) mod denials;
pub(crate) mod discovery;
pub(crate) mod events;
pub(crate) mod global_context;
pub(crate) mod heartbeat;
pub(crate) mod migration;
pub(crate) mod native_policies;
pub(crate) mod pause;
pub(crate) mod policies;
pub(crate) mod registration;
pub(crate) mod relay;
pub(crate) mod reports;
pub(crate) mod runtime;
pub(crate) mod verified_images;

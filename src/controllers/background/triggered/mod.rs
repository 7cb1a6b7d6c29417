//! Runs generate and mutate-existing rules, from watches on their triggers.
//!
//! Nothing is stored for a request. Each downstream carries the record of what made it
//! (`ownership`), and one ConfigMap says how far each rule has got (`progress`). From those two a
//! new leader finds what it has missed.

mod content;
mod controller;
mod downstream;
mod evaluation;
mod feed;
mod firing;
mod following;
mod index;
mod items;
mod lifecycle;
mod ownership;
mod plan;
mod progress;
mod reconciler;
mod removal;
mod retries;
mod revisits;
mod rules;
mod supervision;
mod triggers;

pub(crate) use self::controller::start;
pub(crate) use self::plan::plan;
pub(crate) use self::reconciler::Reconciler;

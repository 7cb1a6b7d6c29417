//! A proxy in front of kube-apiserver that enforces Kyverno policies inline.
//!
//! The product is the `kubegate` program; `docs/architecture.md` maps the modules.

mod admin;
mod adoption;
mod backstop;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
mod built_in;
mod cli;
mod cluster;
mod compare;
mod credential;
mod doctor;
mod documents;
mod engine;
mod expr;
mod forecast;
mod judge;
mod kubeconfig;
mod laptop;
mod limits;
mod merge_patch;
mod metrics;
mod net;
mod offline;
mod pause;
mod policy;
mod proxy;
mod report;
mod server;
mod shards;
mod support;
mod tls;
mod warnings;
mod webhook;

pub use cli::run;

//! A proxy in front of kube-apiserver that enforces Kyverno policies inline.
//!
//! The product is the `kubegate` program; `docs/architecture.md` maps the modules.

mod admission;
mod cli;
mod cluster;
mod controllers;
mod engine;
mod expr;
mod images;
mod k8s;
mod net;
mod policy;
mod proxy;

#[cfg(feature = "bench")]
#[doc(hidden)]
pub use cli::bench;
pub use cli::run;

//! Reads images from registries, and verifies their signatures and attestations.

mod cache;
mod cosign;
mod download;
mod findings;
mod notary;
mod registry;
mod verifier;

pub(crate) use cosign::SigstoreRoot;
pub(crate) use registry::InsecureRegistry;
pub(crate) use verifier::Verifier;

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) insecure: Vec<InsecureRegistry>,
    /// PEM certificates of CAs that count beside the system's.
    pub(crate) authorities: Option<Vec<u8>>,
    pub(crate) root: SigstoreRoot,
}

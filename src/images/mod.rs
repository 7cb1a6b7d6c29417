//! Reads images from registries, and verifies their signatures and attestations.

mod cosign;
mod notary;

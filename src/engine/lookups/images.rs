//! What the engine asks of registries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::k8s::image::Image;
use crate::k8s::image::registries::{Contents, Logins, Registries, RegistryError};
use crate::k8s::image::signatures::{Findings, Verification};

/// Answers synchronously, for one request. Every image is canonical.
pub(crate) trait ImageLookups {
    /// A tag is resolved once.
    fn digest(&self, image: &Image, logins: &Logins) -> Result<String, RegistryError>;

    fn contents(&self, image: &Image, logins: &Logins) -> Result<Arc<Contents>, RegistryError>;

    /// `max_age` is counted back from [`ImageLookups::started`]. Without one, any cached answer does.
    fn findings(
        &self,
        verification: &Verification,
        logins: &Logins,
        max_age: Option<Duration>,
    ) -> Result<Arc<Findings>, RegistryError>;

    /// When the request first needed a registry.
    fn started(&self) -> Instant;

    /// For what needs no request to one.
    fn registries(&self) -> &dyn Registries;

    fn defaults(&self) -> &RegistryDefaults;
}

/// The credentials that are tried after those of the policy and the Pod.
#[derive(Default)]
pub(crate) struct RegistryDefaults {
    /// kubegate's own, where a cluster-wide policy's Secrets are.
    pub(crate) namespace: String,
    /// Pull Secrets in that namespace.
    pub(crate) secrets: Vec<String>,
    /// A person's Docker configuration.
    pub(crate) logins: Logins,
}

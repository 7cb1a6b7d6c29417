//! What rules ask of registries. `images` answers.

use std::sync::Arc;
use std::time::Instant;

use futures::future::BoxFuture;
use serde_json::Value;

use super::Image;
use super::signatures::{CosignTrust, DetachedSignature, Findings, Identity, Verification};

pub(crate) type Answer<'a, T> = BoxFuture<'a, Result<T, RegistryError>>;

/// Every image is canonical. An implementation bounds the time and size of each answer.
pub(crate) trait Registries: Send + Sync {
    /// The digest of what a tag names now. It is never remembered.
    fn resolve<'a>(&'a self, image: &'a Image, logins: &'a Logins) -> Answer<'a, String>;

    /// Of an image that has a digest.
    fn contents<'a>(&'a self, image: &'a Image, logins: &'a Logins) -> Answer<'a, Arc<Contents>>;

    /// Findings may be up to an hour old, unless they must have been read `since` some moment.
    fn verify<'a>(
        &'a self,
        verification: &'a Verification,
        logins: &'a Logins,
        since: Option<Instant>,
    ) -> Answer<'a, Arc<Findings>>;

    /// What `verify` would answer with no request.
    fn cached(
        &self,
        verification: &Verification,
        logins: &Logins,
        since: Option<Instant>,
    ) -> Option<Arc<Findings>>;

    /// Asks no registry. The error says why the signature does not count.
    fn verify_blob(
        &self,
        blob: &[u8],
        signature: DetachedSignature<'_>,
        trust: &CosignTrust,
    ) -> Result<Identity, String>;

    /// Changes with the operator's trusted root, so that what passed under another can be dropped.
    fn root_fingerprint(&self) -> String;
}

/// Docker configurations, each the bytes of a `.dockerconfigjson` or `.dockercfg`. Those that name
/// the registry are tried in order.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Logins(pub(crate) Vec<Arc<[u8]>>);

#[derive(Debug)]
pub(crate) struct Contents {
    /// Of an index, the one for linux/amd64.
    pub(crate) manifest: Value,
    pub(crate) config: Value,
    /// Null unless the digest is that of an index.
    pub(crate) index: Value,
}

/// No text quotes a credential or the body of a reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum RegistryError {
    /// No connection, no answer in time, a 429 or a 5xx. `failurePolicy` decides.
    #[error("{0}")]
    Unavailable(String),
    /// A 401 or 403, with every login tried.
    #[error("{0}")]
    Unauthorized(String),
    /// Anything else, such as an absent image, a barred address, a limit or an unreadable key.
    #[error("{0}")]
    Failed(String),
}

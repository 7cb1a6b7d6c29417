//! The one person whom a temporary proxy serves. Our credential is theirs, so a caller must show
//! this run's secret before it is lent.

use std::sync::atomic::{AtomicBool, Ordering};

use http::HeaderMap;
use sha2::{Digest, Sha256};

use super::identity::{impersonation, token};
use super::refusal::Refusal;
use crate::k8s::attributes::UserInfo;

pub(crate) struct Owner {
    /// Digests are compared, so that timing tells nothing of the secret.
    digest: [u8; 32],
    /// Whom their kubeconfig says to impersonate.
    acts_as: Option<UserInfo>,
    has_called: AtomicBool,
}

/// Proof that a request held the secret. Only this module can make one.
#[derive(Clone)]
pub(super) struct OwnerProof(());

impl Owner {
    /// With the secret, which the owner sends as a bearer token.
    pub(crate) fn new(acts_as: Option<UserInfo>) -> (Self, String) {
        let secret = hex::encode(rand::random::<[u8; 32]>());
        let owner = Self {
            digest: Sha256::digest(&secret).into(),
            acts_as,
            has_called: AtomicBool::new(false),
        };
        (owner, secret)
    }

    pub(crate) fn has_called(&self) -> bool {
        self.has_called.load(Ordering::Relaxed)
    }

    /// Takes the secret out of `headers`. The server itself decides on an `--as`.
    pub(super) fn recognize(&self, headers: &mut HeaderMap) -> Result<OwnerProof, Refusal> {
        let shown = token::bearer(headers).ok_or(Refusal::Token)?;
        if <[u8; 32]>::from(Sha256::digest(shown)) != self.digest {
            return Err(Refusal::Token);
        }
        self.has_called.store(true, Ordering::Relaxed);
        token::remove(headers);
        if let Some(user) = &self.acts_as
            && impersonation::requested(headers)?.is_none()
        {
            impersonation::write(headers, user)?;
        }
        Ok(OwnerProof(()))
    }
}

//! The paths that the API server calls: `PREFIX/SECRET/ROUTE`.
//!
//! The secret shows that a caller has read the registration. The server quotes a URL to the writer
//! whose call failed, so secrets are replaced often, and each route has its own: the canary's, which
//! is quoted most, opens no other.

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::k8s::pointer::text;

pub(crate) const MUTATE: &str = "/mutate";
pub(crate) const VALIDATE: &str = "/validate";
pub(crate) const CHECK_POLICY: &str = "/policy";
/// It only warns: of what a link's source will lead to, and of a partial pause.
pub(crate) const LINKS: &str = "/links";
pub(crate) const TRIGGERS: &str = "/triggers";
pub(crate) const CANARY: &str = "/canary";
const ALL: [&str; 6] = [MUTATE, VALIDATE, CHECK_POLICY, LINKS, TRIGGERS, CANARY];
/// In hexadecimal digits.
const SECRET_LENGTH: usize = 40;

/// What the leader makes each route's secret from. It is kept nowhere else.
#[derive(Clone)]
pub(crate) struct Seed([u8; 32]);

impl Seed {
    pub(crate) fn random() -> Self {
        Self(rand::random())
    }

    pub(crate) fn path(&self, route: &str) -> String {
        let digest = Sha256::new().chain_update(self.0).chain_update(route);
        let mut secret = hex::encode(digest.finalize());
        secret.truncate(SECRET_LENGTH);
        format!("/{secret}{route}")
    }
}

/// The end of a path. What comes before it is `--webhook-url`'s, and a load balancer may change that.
#[derive(Clone, Copy)]
pub(crate) struct HookPath<'a> {
    pub(super) secret: Option<&'a str>,
    pub(crate) route: &'static str,
}

impl<'a> HookPath<'a> {
    pub(super) fn of(path: &'a str) -> Option<Self> {
        split(path).map(|(_, target)| target)
    }

    pub(crate) fn of_hook(hook: &'a Value) -> Option<Self> {
        Self::of(text(hook, "/clientConfig/url"))
            .or_else(|| Self::of(text(hook, "/clientConfig/service/path")))
    }

    /// Digests are compared, so that timing tells nothing of the secret.
    pub(super) fn digest(self) -> [u8; 32] {
        let digest = Sha256::new().chain_update(self.secret.unwrap_or_default());
        digest.chain_update(self.route).finalize().into()
    }
}

/// What comes before the target, and the target.
pub(super) fn split(path: &str) -> Option<(&str, HookPath<'_>)> {
    let (rest, route) = (ALL.iter()).find_map(|route| Some((path.strip_suffix(route)?, *route)))?;
    let (prefix, secret) = match rest.rsplit_once('/') {
        Some((prefix, secret)) if is_secret(secret) => (prefix, Some(secret)),
        _ => (rest, None),
    };
    Some((prefix, HookPath { secret, route }))
}

fn is_secret(segment: &str) -> bool {
    segment.len() == SECRET_LENGTH && segment.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(path: &str) -> [u8; 32] {
        HookPath::of(path).unwrap().digest()
    }

    #[test]
    fn a_secret_opens_one_route_behind_any_prefix() {
        let seed = Seed::random();
        let path = seed.path(VALIDATE);
        assert_eq!(digest(&path), digest(&format!("https://a.example/b{path}")));
        for other in [
            VALIDATE.to_owned(),
            Seed::random().path(VALIDATE),
            seed.path(CANARY).replace(CANARY, VALIDATE),
            path.replace(VALIDATE, MUTATE),
        ] {
            assert_ne!(digest(&path), digest(&other), "{other}");
        }
        assert!(HookPath::of("/").is_none());
    }
}

//! Tells the API server from a stranger on the webhook's port.
//!
//! The API server is whoever calls a path that the registration names. The registration is the only
//! place where the secrets are stored, so replicas cannot disagree with it or with each other.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use futures::future::try_join_all;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::canary;
use super::route::HookPath;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::owned::name_prefix;
use crate::k8s::admission::{MUTATING, VALIDATING};
use crate::k8s::pointer::items;
use crate::k8s::support::{Reminder, locked};
use crate::net::server::Peer;

/// A write keeps the registration that it began with, and the server gives a write 34 s.
const GRACE: Duration = Duration::from_secs(35);
/// Anybody can call a path that has no secret, so it lasts only until the server has the next.
const GRACE_WITHOUT_SECRET: Duration = Duration::from_secs(3);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(600);
/// In each refusal, for the canary to recognize.
pub(super) const REFUSED: &str = "kubegate does not know this caller";

#[derive(Debug, thiserror::Error)]
pub(super) enum CallerError {
    #[error("{REFUSED}: a client certificate is required")]
    NoCertificate,
    #[error("{REFUSED}: the client certificate was not accepted: {0}")]
    Certificate(String),
    #[error("{REFUSED}: the path is not a registered one")]
    Path,
    #[error("{REFUSED}: it cannot read its registration, and its log says why")]
    Registration,
}

pub(crate) struct Callers {
    api: Api,
    namespace: String,
    /// Whether a client certificate is the proof, in place of the path.
    needs_certificate: bool,
    paths: Mutex<KnownPaths>,
    wanted: watch::Sender<()>,
    last_read: watch::Sender<Option<LastRead>>,
    refusals: Mutex<Reminder<()>>,
}

#[derive(Clone, Copy)]
struct LastRead {
    began: Instant,
    succeeded: bool,
}

impl Callers {
    pub(crate) fn new(api: Api, namespace: &str, needs_certificate: bool) -> Self {
        Self {
            api,
            namespace: namespace.to_owned(),
            needs_certificate,
            paths: Mutex::default(),
            wanted: watch::Sender::new(()),
            last_read: watch::Sender::default(),
            refusals: Mutex::new(Reminder::new(BETWEEN_WARNINGS)),
        }
    }

    /// Ticks when a request waits for `refresh`.
    pub(crate) fn refreshes_wanted(&self) -> watch::Receiver<()> {
        self.wanted.subscribe()
    }

    /// Reads the registered paths again.
    pub(crate) async fn refresh(&self) -> Result<(), ApiError> {
        let (began, outcome) = (Instant::now(), self.read().await);
        let succeeded = outcome.is_ok();
        self.last_read
            .send_replace(Some(LastRead { began, succeeded }));
        outcome
    }

    /// `target` is `None` for a path that is no route's.
    pub(super) async fn authenticate(
        &self,
        peer: &Peer,
        target: Option<HookPath<'_>>,
    ) -> Result<(), CallerError> {
        if self.needs_certificate {
            return match peer.certificate.user() {
                Ok(Some(_)) => Ok(()),
                Ok(None) => Err(CallerError::NoCertificate),
                Err(reason) => Err(CallerError::Certificate(reason.to_string())),
            };
        }
        let (target, arrived) = (target.ok_or(CallerError::Path)?, Instant::now());
        let is_known = || locked(&self.paths).has(target, arrived);
        if is_known() {
            return Ok(());
        }
        // The server may have a new registration before we do.
        let is_current = self.read_after(arrived).await;
        match (is_known(), is_current) {
            (true, _) => Ok(()),
            (false, true) => Err(CallerError::Path),
            (false, false) => Err(CallerError::Registration),
        }
    }

    /// Strangers must not be able to fill the log.
    pub(super) fn log_refusal(&self, peer: &Peer, error: &CallerError) {
        if locked(&self.refusals).is_due(()) {
            warn!(address = %peer.address, %error, "refused a caller on the webhook's port; more are not logged for {BETWEEN_WARNINGS:?}");
        }
    }

    /// Whether the paths are now at least as new as `moment`. Callers that wait share one read.
    async fn read_after(&self, moment: Instant) -> bool {
        let mut reads = self.last_read.subscribe();
        self.wanted.send_replace(());
        let read = reads.wait_for(|read| read.is_some_and(|read| read.began >= moment));
        (read.await).is_ok_and(|read| read.is_some_and(|read| read.succeeded))
    }

    async fn read(&self) -> Result<(), ApiError> {
        let name = name_prefix(&self.namespace);
        let paths = [
            MUTATING.item(&name),
            VALIDATING.item(&name),
            VALIDATING.item(&canary::configuration_name(&self.namespace)),
        ];
        let found = try_join_all(paths.iter().map(|path| self.api.find::<Value>(path))).await?;
        let hooks = (found.iter().flatten()).flat_map(|found| items(found, "/webhooks"));
        locked(&self.paths).replace(hooks.filter_map(HookPath::of_hook), Instant::now());
        Ok(())
    }
}

/// The registered paths and those just withdrawn, by digest.
#[derive(Default)]
struct KnownPaths(HashMap<[u8; 32], Validity>);

struct Validity {
    grace: Duration,
    withdrawn: Option<Instant>,
}

impl Validity {
    fn holds(&self, now: Instant) -> bool {
        self.withdrawn.is_none_or(|since| now < since + self.grace)
    }
}

impl KnownPaths {
    fn has(&self, target: HookPath<'_>, now: Instant) -> bool {
        (self.0.get(&target.digest())).is_some_and(|validity| validity.holds(now))
    }

    fn replace<'a>(&mut self, registered: impl Iterator<Item = HookPath<'a>>, now: Instant) {
        self.0.retain(|_, validity| {
            validity.withdrawn.get_or_insert(now);
            validity.holds(now)
        });
        for target in registered {
            let validity = Validity {
                grace: target.secret.map_or(GRACE_WITHOUT_SECRET, |_| GRACE),
                withdrawn: None,
            };
            self.0.insert(target.digest(), validity);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::route::{Seed, VALIDATE};
    use super::*;

    #[test]
    fn a_withdrawn_path_lasts_for_its_grace_and_a_registered_one_for_ever() {
        let (old, new) = (Seed::random().path(VALIDATE), Seed::random().path(VALIDATE));
        let [plain, old, new] = [VALIDATE, &old, &new].map(|path| HookPath::of(path).unwrap());
        let (mut paths, start) = (KnownPaths::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let known =
            |paths: &KnownPaths, seconds| [plain, old, new].map(|it| paths.has(it, at(seconds)));
        paths.replace([plain, old].into_iter(), at(0));
        assert_eq!(known(&paths, 1000), [true, true, false]);
        paths.replace([new].into_iter(), at(1000));
        assert_eq!(known(&paths, 1002), [true, true, true]);
        paths.replace([new].into_iter(), at(1030));
        assert_eq!(known(&paths, 1034), [false, true, true]);
        assert_eq!(known(&paths, 1036), [false, false, true]);
    }
}

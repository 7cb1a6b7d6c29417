//! Tells an upgrade from a release without background work from a first install, and remembers it.
//!
//! Every release leaves ConfigMaps in its namespace. This one creates its record before any of
//! those, so finding them without the record means that an earlier release ran. Of two replicas
//! that start together, the first to create the record decides.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Holds, PolicyOrigin};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::heartbeat;
use crate::cluster::owned::MANAGED_BY;
use crate::controllers::coverage;
use crate::controllers::migration::Migration;
use crate::controllers::runtime::{Controller, Reconciled, Trigger, Work, triggers};
use crate::k8s::pointer::text;
use crate::k8s::reference::created;
use crate::k8s::support::locked;
use crate::policy::{Key, ttl};

const NAME: &str = "kubegate-upgrade";
/// Approves everything.
pub(crate) const ALL: &str = "*";
/// Stands for the label's deletions among the names of policies.
pub(crate) const TTL: &str = ttl::LABEL;
const NEVER: &str = "never";
const ATTEMPTS: usize = 5;

/// Other releases read this, so a key may be added but never changed.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Upgrade {
    /// `None` on a first install.
    pub(crate) at: Option<Timestamp>,
    /// The policies that `--policies` gave then, since those have no creation time.
    pub(crate) files: BTreeSet<String>,
    pub(crate) approved: BTreeSet<String>,
}

/// As in `ClusterPolicy/quotas` or `Policy/shop/quotas`.
pub(crate) fn full_name(key: &Key) -> String {
    format!("{}/{key}", key.kind.kind())
}

fn lines(all: &BTreeSet<String>) -> String {
    all.iter().map(|line| format!("{line}\n")).collect()
}

impl Upgrade {
    pub(crate) fn is_pending(&self) -> bool {
        self.at.is_some() && !self.approved.contains(ALL)
    }

    /// A policy that is gone may have been dormant. One that deletes is approved only with its kind.
    pub(crate) fn holds(&self, key: &Key, origin: PolicyOrigin) -> bool {
        self.is_pending()
            && !self.approved.contains(&full_name(key))
            && (key.kind.deletes() || !self.approved.contains(&key.to_string()))
            && match origin {
                PolicyOrigin::File => self.files.contains(&full_name(key)),
                PolicyOrigin::Cluster(created) => created <= self.at,
                PolicyOrigin::Gone => true,
            }
    }

    /// Nothing records when a label was set, so any object from before the upgrade may have had it.
    pub(crate) fn holds_ttl(&self, created: Option<Timestamp>) -> bool {
        self.is_pending() && !self.approved.contains(TTL) && created <= self.at
    }

    /// A record that has been damaged holds what is older than itself.
    fn of(stored: &Value) -> Self {
        let set = |pointer| text(stored, pointer).lines().map(str::to_owned).collect();
        Self {
            at: match text(stored, "/data/upgraded") {
                NEVER => None,
                time => time.parse().ok().or_else(|| created(stored)),
            },
            files: set("/data/files"),
            approved: set("/data/approved"),
        }
    }

    pub(crate) async fn read(api: &Api, namespace: &str) -> Result<Option<Self>, ApiError> {
        let stored = api.find(&CONFIG_MAPS.within(namespace).item(NAME)).await?;
        Ok(stored.as_ref().map(Self::of))
    }

    async fn create(&self, api: &Api, namespace: &str) -> Result<(), ApiError> {
        let upgraded = self.at.map_or(NEVER.to_owned(), |at| at.to_string());
        let object = json!({
            "metadata": {"name": NAME, "labels": {MANAGED_BY: "kubegate"}},
            "data": {"upgraded": upgraded, "files": lines(&self.files), "approved": lines(&self.approved)},
        });
        let path = CONFIG_MAPS.within(namespace).path();
        api.post(&path, &object).await.map(drop)
    }

    /// Adds to what is approved already.
    pub(crate) async fn approve(
        api: &Api,
        namespace: &str,
        names: &[String],
    ) -> Result<(), ApiError> {
        let (path, mut attempts) = (CONFIG_MAPS.within(namespace).item(NAME), 1..ATTEMPTS);
        loop {
            let stored: Value = api.get(&path).await?;
            let mut approved = Self::of(&stored).approved;
            approved.extend(names.iter().cloned());
            let patch = json!({
                "metadata": {"resourceVersion": text(&stored, "/metadata/resourceVersion")},
                "data": {"approved": lines(&approved)},
            });
            match (api.send::<IgnoredAny>(Method::PATCH, &path, Some(&patch))).await {
                Err(error) if error.code() == Some(409) && attempts.next().is_some() => {}
                outcome => return outcome.map(drop),
            }
        }
    }
}

/// Follows the record on every replica, and restores it if it is deleted.
pub(super) struct UpgradeKeeper {
    holds: Arc<Holds>,
    migration: Arc<Migration>,
}

impl UpgradeKeeper {
    /// A failure is left for the controller to report. Until it is mended, everything is held.
    pub(super) async fn start(holds: Arc<Holds>, migration: Arc<Migration>) -> Self {
        let this = Self { holds, migration };
        for _ in 0..ATTEMPTS {
            match this.sync().await {
                Err(error) if error.is_transient() => tokio::time::sleep(Self::BACK_OFF.0).await,
                _ => break,
            }
        }
        this
    }

    fn know(&self, mut upgrade: Upgrade) {
        (upgrade.approved).extend(self.migration.settings.approved.iter().cloned());
        self.holds.update(|state| state.upgrade = Ok(upgrade));
    }

    async fn sync(&self) -> Result<(), ApiError> {
        let (api, namespace) = (&self.migration.cluster.api, &self.migration.namespace);
        let approved = &self.migration.settings.approved;
        if let Some(stored) = Upgrade::read(api, namespace).await? {
            let is_news =
                stored.is_pending() && !approved.iter().all(|it| stored.approved.contains(it));
            self.know(stored);
            if is_news && !self.migration.observes {
                Upgrade::approve(api, namespace, approved).await?;
            }
            return Ok(());
        }
        let known = locked(&self.holds.state).upgrade.clone();
        let upgrade = match known {
            Ok(known) => known,
            Err(_) => self.decide().await?,
        };
        // Policies go on lying dormant under an observer, so the first enforcer sets the time.
        if self.migration.observes && upgrade.at.is_some() {
            return Ok(());
        }
        let outcome = upgrade.create(api, namespace).await;
        if !matches!(&outcome, Err(error) if error.code() == Some(409)) {
            self.know(upgrade);
        }
        outcome
    }

    async fn decide(&self) -> Result<Upgrade, ApiError> {
        let own = CONFIG_MAPS.within(&self.migration.namespace);
        for name in [heartbeat::NAME, coverage::NAME] {
            let found: Option<IgnoredAny> =
                self.migration.cluster.api.find(&own.item(name)).await?;
            if found.is_some() {
                let store = locked(&self.migration.policies.state);
                return Ok(Upgrade {
                    at: Some(Timestamp::now()),
                    files: store.files.keys().map(full_name).collect(),
                    approved: self.migration.settings.approved.iter().cloned().collect(),
                });
            }
        }
        Ok(Upgrade::default())
    }
}

impl Controller for UpgradeKeeper {
    const NAME: &str = "upgrade";
    const JOB: &str = "keep the ConfigMap kubegate-upgrade";
    const BACK_OFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(5));

    fn triggers(&self) -> Vec<Trigger> {
        let own = CONFIG_MAPS.within(&self.migration.namespace);
        let api = &self.migration.cluster.api;
        vec![triggers::objects(api, own, |name| name == NAME)]
    }

    async fn reconcile(&mut self, _: &mut Work) -> Reconciled {
        let Err(error) = self.sync().await else {
            return Ok(None);
        };
        if locked(&self.holds.state).upgrade.is_err() {
            let cause = format!("whether this is an upgrade: {error}");
            self.holds.update(|state| state.upgrade = Err(cause));
        }
        Err(error.into())
    }
}

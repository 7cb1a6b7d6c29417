//! The resources that hold objects, each with all its versions, remembered until they change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::admission::report::admission_record::{Reference, is_one_segment};
use crate::cluster::api::ApiError;
use crate::cluster::{Cluster, catalog};
use crate::k8s::attributes::Target;
use crate::k8s::collection::Collection;

const LIFETIME: Duration = Duration::from_secs(300);
/// Discovery follows a definition by a moment, so what is read right after a change is not kept.
const LAG: Duration = Duration::from_secs(2);

pub(super) struct Served {
    pub(super) group: String,
    /// The preferred one first.
    pub(super) versions: Vec<String>,
    pub(super) resource: String,
    pub(super) kind: String,
    pub(super) is_namespaced: bool,
}

impl Served {
    pub(super) fn of(target: &Target) -> Self {
        Self {
            group: target.group.clone(),
            versions: vec![target.version.clone()],
            resource: target.resource.clone(),
            kind: target.kind.clone(),
            is_namespaced: !target.object_namespace().is_empty(),
        }
    }

    /// As kubectl names it: `pods`, `deployments.apps`.
    pub(super) fn title(&self) -> String {
        let title = format!("{}.{}", self.resource, self.group);
        title.trim_end_matches('.').to_owned()
    }

    /// The whole cluster's objects at the preferred version.
    pub(super) fn collection(&self) -> Collection<'_> {
        let version = self.versions.first().map_or("", String::as_str);
        Collection::new(&self.group, version, &self.resource)
    }
}

pub(super) struct Resources(pub(super) Vec<Served>);

impl Resources {
    pub(super) fn named(&self, group: &str, resource: &str) -> Option<&Served> {
        (self.0.iter()).find(|served| served.group == group && served.resource == resource)
    }

    pub(super) fn of_kind(&self, api_version: &str, kind: &str) -> Option<&Served> {
        let group = api_version.split_once('/').map_or("", |(group, _)| group);
        (self.0.iter()).find(|served| served.group == group && served.kind == kind)
    }

    /// `None` also for an object that cannot be where it is said to be.
    pub(super) fn of(&self, object: &Reference) -> Option<&Served> {
        let served = self.of_kind(&object.api_version, &object.kind)?;
        let fits = served.is_namespaced != object.namespace.is_empty();
        (fits && is_one_segment(&object.name)).then_some(served)
    }

    fn new(catalog: Vec<catalog::Served>) -> Self {
        let mut found: BTreeMap<(String, String), Served> = BTreeMap::new();
        for entry in catalog {
            if entry.subresource.is_empty() && entry.verbs.iter().any(|verb| verb == "list") {
                let key = (entry.group.clone(), entry.resource.clone());
                let served = found.entry(key).or_insert(Served {
                    group: entry.group,
                    versions: Vec::new(),
                    resource: entry.resource,
                    kind: entry.kind,
                    is_namespaced: entry.namespaced,
                });
                served.versions.push(entry.version);
            }
        }
        Self(found.into_values().collect())
    }
}

pub(crate) struct Catalog {
    cluster: Arc<Cluster>,
    remembered: Mutex<Option<Remembered>>,
}

struct Remembered {
    resources: Arc<Resources>,
    changes: watch::Receiver<()>,
    expires: Instant,
}

impl Catalog {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        let remembered = Mutex::default();
        Self {
            cluster,
            remembered,
        }
    }

    pub(super) async fn read(&self) -> Result<Arc<Resources>, ApiError> {
        let (cluster, mut slot) = (&self.cluster, self.remembered.lock().await);
        let unchanged = (slot.as_ref()).filter(|old| old.changes.has_changed().is_ok_and(|c| !c));
        if let Some(old) = unchanged.filter(|old| Instant::now() < old.expires) {
            return Ok(Arc::clone(&old.resources));
        }
        let is_settled = unchanged.is_some();
        let changes = cluster.discovery.changes();
        let resources = Arc::new(Resources::new(catalog::fetch(&cluster.api).await?));
        *slot = Some(Remembered {
            resources: Arc::clone(&resources),
            changes,
            expires: Instant::now() + if is_settled { LIFETIME } else { LAG },
        });
        Ok(resources)
    }
}

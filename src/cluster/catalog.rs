//! Every resource that the server serves, from aggregated discovery.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Cluster;
use super::api::{Api, ApiError};
use crate::k8s::attributes::{Operation, Target, connects};
use crate::k8s::pointer::{items, text};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

/// Discovery lists a new definition a little after it appears.
const DISCOVERY_LAG: Duration = Duration::from_secs(3);
const DISCOVERY_POLL: Duration = Duration::from_millis(300);
/// An upgrade of the server changes its resources without any event.
const REFRESH: Duration = Duration::from_secs(60);

/// A copy of the catalog, for a task that must act when it changes.
pub(crate) struct Followed {
    api: Api,
    definitions: watch::Receiver<()>,
    served: Vec<Served>,
    fetched: Instant,
    moving_until: Instant,
}

impl Followed {
    pub(crate) fn new(cluster: &Cluster) -> Self {
        Self {
            api: cluster.api.clone(),
            definitions: cluster.discovery.changes(),
            served: Vec::new(),
            fetched: Instant::now(),
            moving_until: Instant::now() + DISCOVERY_LAG,
        }
    }

    pub(crate) async fn get(&mut self) -> Result<&[Served], ApiError> {
        if self.served.is_empty() {
            self.served = fetch(&self.api).await?;
        }
        Ok(&self.served)
    }

    /// Returns once `get` has something new. It may be cancelled and called again.
    pub(crate) async fn changed(&mut self) {
        loop {
            let pause = if self.fetched < self.moving_until {
                DISCOVERY_POLL
            } else {
                REFRESH
            };
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(self.fetched + pause) => {}
                Ok(()) = self.definitions.changed() => {
                    self.moving_until = Instant::now() + DISCOVERY_LAG;
                    continue;
                }
            }
            let fresh = fetch(&self.api).await;
            self.fetched = Instant::now();
            if let Some(fresh) = fresh.ok().filter(|fresh| *fresh != self.served) {
                self.served = fresh;
                return;
            }
        }
    }
}

/// A resource or a subresource at one version.
#[derive(Clone, PartialEq)]
pub(crate) struct Served {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) resource: String,
    /// Empty for the resource itself.
    pub(crate) subresource: String,
    /// The resource's kind, also for a subresource.
    pub(crate) kind: String,
    pub(crate) namespaced: bool,
    pub(crate) verbs: Vec<String>,
}

impl Served {
    /// The operations under which admission can meet it.
    pub(crate) fn operations(&self) -> Vec<Operation> {
        if connects(&self.group, &self.resource, &self.subresource) {
            return vec![Operation::Connect];
        }
        let verbs: [(Operation, &[&str]); 3] = [
            (Operation::Create, &["create"]),
            (Operation::Update, &["update", "patch"]),
            (Operation::Delete, &["delete", "deletecollection"]),
        ];
        let is_served = |wanted: &[&str]| {
            self.verbs
                .iter()
                .any(|verb| wanted.contains(&verb.as_str()))
        };
        verbs
            .into_iter()
            .filter(|(_, wanted)| is_served(wanted))
            .map(|(operation, _)| operation)
            .collect()
    }

    /// Stands for a request in whichever namespace.
    pub(crate) fn target(&self, operation: Operation) -> Target {
        let namespace = if self.namespaced {
            Target::ANY_NAMESPACE
        } else {
            ""
        };
        Target {
            group: self.group.clone(),
            version: self.version.clone(),
            kind: self.kind.clone(),
            resource: self.resource.clone(),
            subresource: self.subresource.clone(),
            namespace: namespace.to_owned(),
            operation,
        }
    }
}

/// Within a group, the preferred version comes first.
pub(crate) async fn fetch(api: &Api) -> Result<Vec<Served>, ApiError> {
    let mut found = Vec::new();
    for root in ["/api", "/apis"] {
        let document: Value = api.get_as(root, AGGREGATED).await?;
        for group in items(&document, "/items") {
            for version in items(group, "/versions") {
                for resource in items(version, "/resources") {
                    let entry = |part: &Value| Served {
                        group: text(group, "/metadata/name").to_owned(),
                        version: text(version, "/version").to_owned(),
                        resource: text(resource, "/resource").to_owned(),
                        subresource: text(part, "/subresource").to_owned(),
                        kind: text(resource, "/responseKind/kind").to_owned(),
                        namespaced: text(resource, "/scope") == "Namespaced",
                        verbs: items(part, "/verbs")
                            .iter()
                            .filter_map(Value::as_str)
                            .map(str::to_owned)
                            .collect(),
                    };
                    found.extend(
                        std::iter::once(resource)
                            .chain(items(resource, "/subresources"))
                            .map(entry),
                    );
                }
            }
        }
    }
    Ok(found)
}

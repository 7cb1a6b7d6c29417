//! Every resource that the server serves, from aggregated discovery.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use tokio::sync::watch;

use super::api::{Api, ApiError};
use crate::k8s::attributes::{Operation, Target, connects};
use crate::k8s::collection::Collection;
use crate::k8s::kinds::group_version;
use crate::k8s::pointer::{items, text};
use crate::k8s::reference::{ObjectReference, is_one_segment};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

/// The one copy that the controllers share. The `discovery` controller keeps it fresh.
#[derive(Clone)]
pub(crate) struct SharedCatalog {
    api: Api,
    latest: watch::Sender<Option<Arc<Catalog>>>,
}

impl SharedCatalog {
    pub(super) fn new(api: Api) -> Self {
        let latest = watch::Sender::new(None);
        Self { api, latest }
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Option<Arc<Catalog>>> {
        self.latest.subscribe()
    }

    pub(crate) async fn get(&self) -> Result<Arc<Catalog>, ApiError> {
        let known = self.latest.borrow().clone();
        match known {
            Some(catalog) => Ok(catalog),
            None => Ok(Arc::new(Catalog::new(fetch(&self.api).await?))),
        }
    }

    pub(crate) async fn refresh(&self) -> Result<(), ApiError> {
        let served = fetch(&self.api).await?;
        if (self.latest.borrow().as_ref()).is_none_or(|known| known.served != served) {
            (self.latest).send_replace(Some(Arc::new(Catalog::new(served))));
        }
        Ok(())
    }
}

pub(crate) struct Catalog {
    pub(crate) served: Vec<ApiResource>,
    pub(crate) listable: Vec<ListableResource>,
}

impl Catalog {
    fn new(served: Vec<ApiResource>) -> Self {
        let mut listable: BTreeMap<(&str, &str), ListableResource> = BTreeMap::new();
        for entry in &served {
            if entry.subresource.is_empty() && entry.verbs.iter().any(|verb| verb == "list") {
                (listable.entry((&entry.group, &entry.resource)))
                    .and_modify(|known| known.versions.push(entry.version.clone()))
                    .or_insert_with(|| ListableResource::of(&entry.target(Operation::Create)));
            }
        }
        let listable = listable.into_values().collect();
        Self { served, listable }
    }

    pub(crate) fn named(&self, group: &str, resource: &str) -> Option<&ListableResource> {
        (self.listable.iter()).find(|it| it.group == group && it.resource == resource)
    }

    pub(crate) fn of_kind(&self, api_version: &str, kind: &str) -> Option<&ListableResource> {
        let (group, _) = group_version(api_version);
        (self.listable.iter()).find(|it| it.group == group && it.kind == kind)
    }

    /// `None` also for an object that cannot be where it is said to be.
    pub(crate) fn of(&self, object: &ObjectReference) -> Option<&ListableResource> {
        let found = self.of_kind(&object.api_version, &object.kind)?;
        let fits = found.is_namespaced != object.namespace.is_empty();
        (fits && is_one_segment(&object.name)).then_some(found)
    }
}

/// A resource that holds objects, with all its versions.
pub(crate) struct ListableResource {
    pub(crate) group: String,
    /// The preferred one first.
    pub(crate) versions: Vec<String>,
    pub(crate) resource: String,
    pub(crate) kind: String,
    pub(crate) is_namespaced: bool,
}

impl ListableResource {
    pub(crate) fn of(target: &Target) -> Self {
        Self {
            group: target.group.clone(),
            versions: vec![target.version.clone()],
            resource: target.resource.clone(),
            kind: target.kind.clone(),
            is_namespaced: !target.object_namespace().is_empty(),
        }
    }

    /// As kubectl names it: `pods`, `deployments.apps`.
    pub(crate) fn title(&self) -> String {
        let title = format!("{}.{}", self.resource, self.group);
        title.trim_end_matches('.').to_owned()
    }

    /// The whole cluster's objects at the preferred version.
    pub(crate) fn collection(&self) -> Collection<'_> {
        let version = self.versions.first().map_or("", String::as_str);
        Collection::new(&self.group, version, &self.resource)
    }
}

/// A resource or a subresource at one version.
#[derive(Clone, PartialEq)]
pub(crate) struct ApiResource {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) resource: String,
    /// Empty for the resource itself.
    pub(crate) subresource: String,
    /// The resource's kind, also for a subresource.
    pub(crate) kind: String,
    pub(crate) namespaced: bool,
    pub(crate) verbs: Vec<String>,
    /// Such as `deploy`. Empty for a subresource.
    pub(crate) short_names: Vec<String>,
}

impl ApiResource {
    /// The whole cluster's objects.
    pub(crate) fn collection(&self) -> Collection<'_> {
        Collection::new(&self.group, &self.version, &self.resource)
    }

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
pub(crate) async fn fetch(api: &Api) -> Result<Vec<ApiResource>, ApiError> {
    let words = |part: &Value, pointer: &str| {
        let words = items(part, pointer).iter().filter_map(Value::as_str);
        Vec::from_iter(words.map(str::to_owned))
    };
    let mut found = Vec::new();
    for root in ["/api", "/apis"] {
        let document: Value = api.get_as(root, AGGREGATED).await?;
        for group in items(&document, "/items") {
            for version in items(group, "/versions") {
                for resource in items(version, "/resources") {
                    let entry = |part: &Value| ApiResource {
                        group: text(group, "/metadata/name").to_owned(),
                        version: text(version, "/version").to_owned(),
                        resource: text(resource, "/resource").to_owned(),
                        subresource: text(part, "/subresource").to_owned(),
                        kind: text(resource, "/responseKind/kind").to_owned(),
                        namespaced: text(resource, "/scope") == "Namespaced",
                        verbs: words(part, "/verbs"),
                        short_names: words(part, "/shortNames"),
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

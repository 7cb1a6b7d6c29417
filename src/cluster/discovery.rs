//! What the server says a resource is: its kind, scope, subresources and versions.

mod conversion_webhook;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{OnceCell, watch};

use super::api::{Api, ApiError};
use super::cache::{Stale, WatchedCache};
use crate::k8s::attributes::Gvk;
use crate::k8s::collection::{Collection, escape, group_version_path};
use crate::k8s::forecast::Definition;
use crate::k8s::pointer::{items, text};
use conversion_webhook::ConversionWebhook;

pub(crate) const DEFINITIONS: Collection<'static> =
    Collection::new("apiextensions.k8s.io", "v1", "customresourcedefinitions");
const API_SERVICES: Collection<'static> =
    Collection::new("apiregistration.k8s.io", "v1", "apiservices");

/// The groups under `k8s.io` that kube-apiserver itself serves.
const BUILT_IN_GROUPS: [&str; 17] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "internal.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];
const BARE_GROUPS: [&str; 5] = ["", "apps", "autoscaling", "batch", "policy"];
/// What the server calls the OpenAPI document that it makes from definitions.
const DEFINED_TITLE: &str = "Kubernetes CRD Swagger";
/// Without the right to watch definitions, only time can outdate what is known of them.
const INFERENCE_LIFETIME: Duration = Duration::from_secs(10);

/// Which server stores a resource.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResourceOrigin {
    BuiltIn,
    /// `relabels`: its versions differ in `apiVersion` alone, with no conversion webhook.
    Custom {
        relabels: bool,
    },
    Aggregated,
}

/// One resource at one version.
pub(crate) struct Resource {
    pub(crate) kind: String,
    pub(crate) origin: ResourceOrigin,
    /// The kind that each subresource takes.
    pub(crate) subresources: BTreeMap<String, Gvk>,
    /// The other versions under which the same objects are served.
    pub(crate) other_versions: Vec<String>,
    pub(crate) conversion_webhook: Option<ConversionWebhook>,
    /// Read on first use: most schemas are large, and never needed.
    model: OnceCell<Option<Definition>>,
}

pub(crate) struct Discovery {
    api: Api,
    resources: WatchedCache<Arc<Resource>>,
    /// When each OpenAPI path last proved to describe custom resources.
    inferred: Cache<String, Instant>,
}

/// A definition less its schemas, which can take megabytes once parsed.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Outline {
    spec: OutlineSpec,
    status: Value,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct OutlineSpec {
    names: Value,
    conversion: Value,
    versions: Vec<OutlineVersion>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct OutlineVersion {
    name: String,
    served: bool,
    storage: bool,
}

/// An OpenAPI document less its schemas.
#[derive(Deserialize)]
struct DocumentHead {
    info: Value,
}

/// Keeps "not served" out of the cache.
enum Miss {
    NotServed,
    Failed(ApiError),
}

impl From<ApiError> for Miss {
    fn from(error: ApiError) -> Self {
        Self::Failed(error)
    }
}

fn key(served: Collection<'_>) -> String {
    format!("{}/{}/{}", served.group, served.version, served.resource)
}

impl Discovery {
    pub(crate) fn new(api: Api) -> Self {
        let sources = &[DEFINITIONS, API_SERVICES];
        let resources = WatchedCache::new(api.clone(), sources, Stale::Everything, 2048);
        Self {
            api,
            resources,
            inferred: Cache::new(256),
        }
    }

    /// Ticks when the set of served resources may have changed.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.resources.changes()
    }

    pub(super) fn forget(&self, written: Collection<'_>, name: Option<&str>) {
        self.resources.forget(written, name);
    }

    /// `None` where the server does not serve it.
    pub(crate) async fn resource(
        &self,
        wanted: Collection<'_>,
    ) -> Result<Option<Arc<Resource>>, ApiError> {
        let fetch = async { Box::pin(self.fetch(wanted)).await.map(Arc::new) };
        match self.resources.get(&key(wanted), fetch).await {
            Ok(resource) => Ok(Some(resource)),
            Err(Miss::NotServed) => Ok(None),
            Err(Miss::Failed(error)) => Err(error),
        }
    }

    /// What the server does to the objects of a custom resource, while that is surely known.
    pub(crate) async fn model<'r>(
        &self,
        resource: &'r Resource,
        served: Collection<'_>,
    ) -> Option<&'r Definition> {
        if !self.resources.is_steady() {
            return None;
        }
        let read = || async {
            let definition: Option<Value> =
                Box::pin(self.definition(served.group, served.resource)).await?;
            Ok::<_, ApiError>(
                definition.and_then(|definition| modelled(&definition, served.version)),
            )
        };
        let model = resource.model.get_or_try_init(read).await.ok()?.as_ref();
        // The definition may have changed while the request's body was on its way.
        let current = self.resources.cached(&key(served))?;
        model.filter(|_| std::ptr::eq(&*current, resource))
    }

    /// The version in which a custom resource loses no field. `None` without a usable definition.
    pub(crate) async fn stored_version(
        &self,
        group: &str,
        resource: &str,
    ) -> Result<Option<String>, ApiError> {
        let Some(definition) = self.outline(group, resource).await? else {
            return Ok(None);
        };
        let established = items(&definition, "/status/conditions")
            .iter()
            .any(|c| text(c, "/type") == "Established" && text(c, "/status") == "True");
        let best = served_versions(&definition).max_by_key(|version| is_set(version, "storage"));
        Ok(best
            .filter(|_| established)
            .map(|version| text(version, "/name").to_owned()))
    }

    async fn definition<T: DeserializeOwned>(
        &self,
        group: &str,
        resource: &str,
    ) -> Result<Option<T>, ApiError> {
        if !group.contains('.') {
            return Ok(None);
        }
        self.api
            .find(&DEFINITIONS.item(&format!("{resource}.{group}")))
            .await
    }

    async fn outline(&self, group: &str, resource: &str) -> Result<Option<Value>, ApiError> {
        let outline: Option<Outline> = self.definition(group, resource).await?;
        Ok(outline.map(|outline| json!(outline)))
    }

    async fn fetch(&self, wanted: Collection<'_>) -> Result<Resource, Miss> {
        match self.registered(wanted).await {
            Err(Miss::Failed(error)) if error.code() == Some(403) => {
                self.listed(wanted, self.infer_origin(wanted).await?).await
            }
            found => found,
        }
    }

    /// From what every user may read. In doubt an API counts as aggregated, and gets no dry run.
    async fn infer_origin(&self, wanted: Collection<'_>) -> Result<ResourceOrigin, ApiError> {
        let stem = wanted.group.strip_suffix(".k8s.io");
        if BARE_GROUPS.contains(&wanted.group)
            || stem.is_some_and(|stem| BUILT_IN_GROUPS.contains(&stem))
        {
            return Ok(ResourceOrigin::BuiltIn);
        }
        let path = format!(
            "/openapi/v3{}",
            group_version_path(wanted.group, wanted.version)
        );
        if self
            .inferred
            .get(&path)
            .is_none_or(|proved| proved.elapsed() > INFERENCE_LIFETIME)
        {
            match self.api.get::<DocumentHead>(&path).await {
                Ok(document) if text(&document.info, "/title") == DEFINED_TITLE => {
                    self.inferred.insert(path, Instant::now());
                }
                Err(error @ (ApiError::Unreachable(_) | ApiError::Busy { .. })) => {
                    return Err(error);
                }
                _ => return Ok(ResourceOrigin::Aggregated),
            }
        }
        Ok(ResourceOrigin::Custom { relabels: false })
    }

    /// From the APIService and the definition, which take cluster rights to read.
    async fn registered(&self, wanted: Collection<'_>) -> Result<Resource, Miss> {
        let name = format!("{}.{}", wanted.version, wanted.group);
        let service: Option<Value> = self.api.find(&API_SERVICES.item(&name)).await?;
        if service.is_some_and(|service| !text(&service, "/spec/service/name").is_empty()) {
            return self.listed(wanted, ResourceOrigin::Aggregated).await;
        }
        // A definition is served a moment before discovery lists it, so it is asked first.
        match self.outline(wanted.group, wanted.resource).await? {
            Some(definition)
                if served_versions(&definition).any(|v| text(v, "/name") == wanted.version) =>
            {
                Ok(defined(&definition, wanted))
            }
            _ => self.listed(wanted, ResourceOrigin::BuiltIn).await,
        }
    }

    async fn entries(&self, group: &str, version: &str) -> Result<Value, ApiError> {
        let list = self.api.find(&group_version_path(group, version)).await?;
        Ok(list.unwrap_or_default())
    }

    async fn listed(
        &self,
        wanted: Collection<'_>,
        origin: ResourceOrigin,
    ) -> Result<Resource, Miss> {
        let list = self.entries(wanted.group, wanted.version).await?;
        let mut kind = None;
        let mut subresources = BTreeMap::new();
        for entry in items(&list, "/resources") {
            let name = text(entry, "/name");
            if name == wanted.resource {
                kind = Some(text(entry, "/kind").to_owned());
            } else if let Some((_, sub)) = name.split_once('/').filter(|p| p.0 == wanted.resource) {
                subresources.insert(sub.to_owned(), listed_kind(entry, wanted));
            }
        }
        // Some aggregated APIs list subresources of a resource that they do not serve.
        let kind = kind.or_else(|| subresources.values().next().map(|gvk| gvk.kind.clone()));
        let kind = kind.ok_or(Miss::NotServed)?;
        let other_versions = self.other_versions(wanted).await?;
        Ok(Resource {
            kind,
            origin,
            subresources,
            other_versions,
            conversion_webhook: None,
            model: OnceCell::new(),
        })
    }

    async fn other_versions(&self, wanted: Collection<'_>) -> Result<Vec<String>, ApiError> {
        let mut found = Vec::new();
        if wanted.group.is_empty() {
            return Ok(found);
        }
        let group: Value = self
            .api
            .get(&format!("/apis/{}", escape(wanted.group)))
            .await?;
        let versions = items(&group, "/versions")
            .iter()
            .map(|v| text(v, "/version"));
        for version in versions.filter(|version| *version != wanted.version) {
            let lists = |list: Value| {
                items(&list, "/resources")
                    .iter()
                    .any(|e| text(e, "/name") == wanted.resource)
            };
            // A version whose server is down may serve it too, and must not take this one with it.
            if self
                .entries(wanted.group, version)
                .await
                .map_or(true, lists)
            {
                found.push(version.to_owned());
            }
        }
        Ok(found)
    }
}

fn is_set(value: &Value, flag: &str) -> bool {
    value.get(flag) == Some(&Value::Bool(true))
}

fn served_versions(definition: &Value) -> impl Iterator<Item = &Value> {
    items(definition, "/spec/versions")
        .iter()
        .filter(|version| is_set(version, "served"))
}

fn gvk(group: &str, version: &str, kind: &str) -> Gvk {
    Gvk {
        group: group.to_owned(),
        version: version.to_owned(),
        kind: kind.to_owned(),
    }
}

fn listed_kind(entry: &Value, parent: Collection<'_>) -> Gvk {
    match text(entry, "/version") {
        "" => gvk(parent.group, parent.version, text(entry, "/kind")),
        version => gvk(text(entry, "/group"), version, text(entry, "/kind")),
    }
}

fn defined(definition: &Value, wanted: Collection<'_>) -> Resource {
    let kind = text(definition, "/spec/names/kind");
    let names = served_versions(definition).map(|version| text(version, "/name"));
    Resource {
        kind: kind.to_owned(),
        origin: ResourceOrigin::Custom {
            relabels: text(definition, "/spec/conversion/strategy") != "Webhook",
        },
        subresources: BTreeMap::from([
            ("status".to_owned(), gvk(wanted.group, wanted.version, kind)),
            ("scale".to_owned(), gvk("autoscaling", "v1", "Scale")),
        ]),
        other_versions: names
            .filter(|name| *name != wanted.version)
            .map(str::to_owned)
            .collect(),
        conversion_webhook: (definition.pointer("/spec/conversion/webhook"))
            .and_then(ConversionWebhook::of),
        model: OnceCell::new(),
    }
}

/// `None` where storing an object may do more to it than the schema of `version` says.
fn modelled(definition: &Value, version: &str) -> Option<Definition> {
    let versions = items(definition, "/spec/versions");
    let served = versions.iter().find(|v| text(v, "/name") == version)?;
    let stored = versions.iter().find(|v| is_set(v, "storage"))?;
    let converts = text(definition, "/spec/conversion/strategy") == "Webhook" && served != stored;
    let prunes = definition.pointer("/spec/preserveUnknownFields") != Some(&Value::Bool(true));
    if converts || !prunes || served.get("schema") != stored.get("schema") {
        return None;
    }
    Definition::of_version(served)
}

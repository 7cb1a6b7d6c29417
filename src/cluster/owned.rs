//! Keeps cluster-scoped objects that we own as we want them: created, restored and removed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use http::Method;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::api::{Api, ApiError};
use super::pages::Pages;
use super::shared_watches::METADATA_LIST;
use crate::k8s::admission::{is_optional, without_defaults};
use crate::k8s::collection::{Collection, escape};
use crate::k8s::pointer::text;

pub(crate) const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const INSTANCE: &str = "app.kubernetes.io/instance";
pub(crate) const CLUSTER_ROLES: Collection<'static> =
    Collection::new("rbac.authorization.k8s.io", "v1", "clusterroles");
/// Marks the ClusterRole of an installation, so that an uninstall takes our objects with it.
const OWNS: &str = "/metadata/annotations/kubegate.io~1owns-registrations";

/// The start of the name of every object that the installation in `namespace` owns.
pub(crate) fn name_prefix(namespace: &str) -> String {
    match namespace {
        "kubegate" => "kubegate".to_owned(),
        other => format!("kubegate-{other}"),
    }
}

/// Whether an object of this name may be ours.
pub(crate) fn may_be_ours(name: &str) -> bool {
    name.contains("kubegate")
}

/// Everything in `collection` that the installation in `namespace` owns.
pub(crate) async fn list(
    api: &Api,
    collection: Collection<'_>,
    namespace: &str,
) -> Result<Vec<Value>, ApiError> {
    list_reduced(api, collection, namespace, |object| object).await
}

/// The same, each reduced by `keep` as its page arrives.
pub(crate) async fn list_reduced<T>(
    api: &Api,
    collection: Collection<'_>,
    namespace: &str,
    keep: impl Fn(Value) -> T,
) -> Result<Vec<T>, ApiError> {
    read(pages(api, collection, namespace), collection, keep).await
}

fn pages<'a>(api: &'a Api, collection: Collection<'_>, namespace: &str) -> Pages<'a> {
    let selector = format!("{MANAGED_BY}=kubegate,{INSTANCE}={namespace}");
    api.pages(format!(
        "{}?labelSelector={}",
        collection.path(),
        escape(&selector)
    ))
}

async fn read<T>(
    pages: Pages<'_>,
    collection: Collection<'_>,
    keep: impl Fn(Value) -> T,
) -> Result<Vec<T>, ApiError> {
    match pages.all(keep).await {
        Err(error) if matches!(error.code(), Some(403 | 404)) && is_optional(collection) => {
            Ok(Vec::new())
        }
        found => found,
    }
}

/// False only if the ClusterRole of an installation in `namespace` is known not to exist.
pub(crate) async fn may_have_owner(api: &Api, namespace: &str) -> Result<bool, ApiError> {
    let path = CLUSTER_ROLES.item(&name_prefix(namespace));
    match api.find::<Value>(&path).await {
        Err(error) if error.code() == Some(403) => Ok(true),
        found => Ok(found?.is_some_and(|role| text(&role, OWNS) == "true")),
    }
}

/// All of our objects in one collection.
#[derive(Clone)]
pub(crate) struct Owned {
    api: Api,
    collection: Collection<'static>,
    namespace: String,
    /// A digest of what we last wrote, and its `revision` then. The server's defaults rule out
    /// comparing content.
    written: BTreeMap<String, ([u8; 32], Value)>,
    has_had_owner: bool,
    /// How many objects it has tried to write.
    pub(crate) writes: u64,
    /// How long the server has taken over them, in all.
    pub(crate) write_time: Duration,
}

impl Owned {
    pub(crate) fn new(api: Api, collection: Collection<'static>, namespace: &str) -> Self {
        Self {
            api,
            collection,
            namespace: namespace.to_owned(),
            written: BTreeMap::new(),
            has_had_owner: false,
            writes: 0,
            write_time: Duration::ZERO,
        }
    }

    pub(crate) async fn list(&self) -> Result<Vec<Value>, ApiError> {
        list(&self.api, self.collection, &self.namespace).await
    }

    /// Like `list`, with no more than `sync` needs of those whose name is not in `whole`.
    pub(crate) async fn outlines(&self, whole: &BTreeSet<&str>) -> Result<Vec<Value>, ApiError> {
        let keep = |object: Value| {
            if whole.contains(text(&object, "/metadata/name")) {
                return object;
            }
            let fields = ["name", "uid", "generation"]
                .map(|it| (it, object.pointer(&format!("/metadata/{it}")).cloned()));
            json!({"metadata": Value::from_iter(fields)})
        };
        let mut pages = pages(&self.api, self.collection, &self.namespace);
        if whole.is_empty() {
            pages.accept = METADATA_LIST;
        }
        read(pages, self.collection, keep).await
    }

    /// Turns `found`, a fresh `list`, into `wanted`. Returns the names that it could not put right.
    pub(crate) async fn sync(
        &mut self,
        found: &[Value],
        wanted: impl IntoIterator<Item = Value, IntoIter: Send>,
    ) -> Vec<(String, ApiError)> {
        let name_of = |object: &Value| text(object, "/metadata/name").to_owned();
        let mut found: BTreeMap<String, &Value> = found
            .iter()
            .map(|object| (name_of(object), object))
            .collect();
        let mut before = std::mem::take(&mut self.written);
        let mut failures = Vec::new();
        for object in wanted {
            let name = name_of(&object);
            let digest: [u8; 32] = Sha256::digest(object.to_string()).into();
            let live = found.remove(&name).map(revision);
            let outcome = match before.remove(&name) {
                Some((last, revision)) if last == digest && live.as_ref() == Some(&revision) => {
                    Ok(revision)
                }
                _ => self
                    .write(&name, object)
                    .await
                    .map(|stored| revision(&stored)),
            };
            match outcome {
                Ok(revision) => drop(self.written.insert(name, (digest, revision))),
                Err(error) => failures.push((name, error)),
            }
        }
        for name in found.into_keys() {
            let outcome = self.api.delete(&self.collection.item(&name), None).await;
            failures.extend(outcome.err().map(|error| (name, error)));
        }
        failures
    }

    /// Fails once the owner is gone: what we restored then would outlive the uninstall.
    async fn owners(&mut self) -> Result<Option<Value>, ApiError> {
        let name = name_prefix(&self.namespace);
        let role: Value = match self.api.get(&CLUSTER_ROLES.item(&name)).await {
            Err(error) if matches!(error.code(), Some(403 | 404)) && !self.has_had_owner => {
                return Ok(None);
            }
            found => found?,
        };
        self.has_had_owner = text(&role, OWNS) == "true";
        let owner = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "name": name, "uid": text(&role, "/metadata/uid"),
        });
        Ok(self.has_had_owner.then(|| json!([owner])))
    }

    /// Looks the name up, since somebody may have taken our labels off it.
    async fn write(&mut self, name: &str, mut object: Value) -> Result<Value, ApiError> {
        self.writes += 1;
        let path = self.collection.item(name);
        let live: Option<Value> = self.api.find(&path).await?;
        let metadata = json!({"metadata": {
            "labels": {MANAGED_BY: "kubegate", INSTANCE: self.namespace},
            "ownerReferences": self.owners().await?,
            "resourceVersion": live.as_ref().map(|live| text(live, "/metadata/resourceVersion")),
        }});
        json_patch::merge(&mut object, &metadata);
        let started = Instant::now();
        let stored = match live {
            // The server would compile it again, for each of hundreds, whenever the leader changes.
            Some(live) if is_as_wanted(&live, &object) => Ok(live),
            Some(_) => self.api.send(Method::PUT, &path, Some(&object)).await,
            None => self.api.post(&self.collection.path(), &object).await,
        };
        self.write_time += started.elapsed();
        stored
    }
}

/// Only for an admission policy or a binding, which has all its content in `spec`.
fn is_as_wanted(live: &Value, wanted: &Value) -> bool {
    let parts = [
        "/metadata/labels",
        "/metadata/annotations",
        "/metadata/ownerReferences",
        "/metadata/finalizers",
        "/spec",
    ];
    let content = |object: &Value| parts.map(|it| object.pointer(it).map(without_defaults));
    wanted.get("spec").is_some() && content(live) == content(wanted)
}

/// Changes with every edit of the content, but not with the status.
fn revision(object: &Value) -> Value {
    json!([
        object.pointer("/metadata/uid"),
        object.pointer("/metadata/generation")
    ])
}

//! Files that stand in for a cluster: objects to look up, and canned replies.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::fields::Fields;
use super::global_context::GlobalContext;
use super::resource::is_cluster_wide;
use super::suite::paths;
use super::{Defaults, FileResource};
use crate::engine::{LookupError, ServedKind};
use crate::k8s::collection::api_version;
use crate::k8s::documents::{self, Document, InputError};
use crate::k8s::json::{at_path, unquoted};
use crate::k8s::kinds::{group_of, plural};
use crate::k8s::label_selector::LabelSelector;
use crate::k8s::pointer::text;

#[derive(Default)]
pub(crate) struct FileCluster {
    /// `None` if no objects were given. A list call then fails, rather than finding none.
    objects: Option<Vec<FileResource>>,
    replies: Vec<CannedReply>,
    pub(super) global_context: GlobalContext,
    /// Notes on the answers so far that a real cluster might have given differently.
    pub(crate) assumptions: RefCell<BTreeSet<String>>,
}

/// An entry of `apiCallResponses`.
struct CannedReply {
    url: String,
    /// Empty for any.
    method: String,
    status: u64,
    body: Value,
}

impl FileCluster {
    /// Adds the objects in files: plain manifests, or those of a `Context` or `ClusterResource`.
    pub(crate) fn read(
        &mut self,
        paths: &[PathBuf],
        notes: &mut Vec<String>,
    ) -> Result<(), InputError> {
        for document in documents::read(paths)? {
            self.add(FileResource::all(unwrapped(document)?, "default", notes)?);
        }
        Ok(())
    }

    /// An object that an earlier call added is kept as it is.
    pub(crate) fn add(&mut self, mut objects: Vec<FileResource>) {
        let known = self.objects.get_or_insert_default();
        objects.retain(|object| !known.iter().any(|known| known.is_same_object(object)));
        known.extend(objects);
    }

    pub(super) fn resources(&self) -> impl Iterator<Item = &FileResource> {
        self.objects.iter().flatten()
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &Value> {
        self.resources().map(|it| &it.object)
    }

    pub(crate) fn fill_defaults(&mut self, defaults: &Defaults) {
        for resource in self.objects.iter_mut().flatten() {
            defaults.fill(&mut resource.object);
        }
    }

    pub(super) fn read_replies(&mut self, test: &Fields<'_>) -> Result<(), InputError> {
        let known = ["url", "urlPath", "method", "response"];
        for entry in test.children("apiCallResponses", &known)? {
            let response = entry.required_child("response", &["statusCode", "body"])?;
            let status = response.get("statusCode").map_or(Some(200), Value::as_u64);
            let url_field = entry.get("urlPath").map_or("url", |_| "urlPath");
            self.replies.push(CannedReply {
                url: entry.required_text(url_field)?,
                method: entry.text("method")?,
                status: status.ok_or_else(|| response.error("statusCode", "expected a number"))?,
                body: response.get("body").cloned().unwrap_or_default(),
            });
        }
        Ok(())
    }

    pub(super) fn assume(&self, note: String) {
        self.assumptions.borrow_mut().insert(note);
    }

    /// An object of the core group.
    pub(super) fn find(&self, kind: &str, namespace: &str, name: &str) -> Option<&Value> {
        let found = self.resources().find(|object| {
            object.group_version().0.is_empty()
                && (object.kind(), object.namespace(), object.name()) == (kind, namespace, name)
        });
        found.map(|resource| &resource.object)
    }

    /// Infers a kind's resource from its name, and its scope from the given objects.
    pub(super) fn served(&self, kind: &str) -> ServedKind {
        let example = || self.resources().find(|object| object.kind() == kind);
        ServedKind {
            resource: plural(kind),
            is_namespaced: (self.is_namespaced(kind))
                .unwrap_or_else(|| example().is_none_or(|object| !object.may_be_cluster_wide())),
        }
    }

    /// `None` for a custom kind whose definition is not given.
    pub(super) fn is_namespaced(&self, kind: &str) -> Option<bool> {
        let defines = |it: &&Value| {
            text(it, "/kind") == "CustomResourceDefinition" && text(it, "/spec/names/kind") == kind
        };
        match self.objects().find(defines) {
            Some(definition) => Some(text(definition, "/spec/scope") != "Cluster"),
            None if is_cluster_wide(kind) => Some(false),
            None => group_of(kind).map(|_| true),
        }
    }

    /// Those of the given objects of a kind, and that of a built-in kind.
    pub(super) fn api_versions(&self, kind: &str, further: &[&FileResource]) -> Vec<String> {
        let given = further.iter().copied().chain(self.resources());
        let given = given.filter(|object| kind.is_empty() || object.kind() == kind);
        let given = given.map(|it| text(&it.object, "/apiVersion").to_owned());
        (given.chain(group_of(kind).map(|group| api_version(group, "v1")))).collect()
    }

    /// The CustomResourceDefinition of a resource, if it is among the objects.
    pub(super) fn definition(&self, name: &str) -> Result<Value, LookupError> {
        let is_wanted =
            |it: &&FileResource| it.kind() == "CustomResourceDefinition" && it.name() == name;
        if let Some(found) = self.resources().find(is_wanted) {
            return Ok(found.object.clone());
        }
        self.assume(format!(
            "the lists of {name} are taken to have no merge keys; give its definition"
        ));
        let absent = format!("{name} is not among the given definitions");
        Err(LookupError::NotFound(absent))
    }

    /// The canned reply to a call, or else what the API server would say of the objects.
    pub(super) fn call(&self, url: &str, is_post: bool) -> Result<Value, LookupError> {
        self.call_among(None, url, is_post)
    }

    /// With `further` objects, even none, the cluster counts as given.
    pub(super) fn call_among(
        &self,
        further: Option<&[&FileResource]>,
        url: &str,
        is_post: bool,
    ) -> Result<Value, LookupError> {
        let method = if is_post { "POST" } else { "GET" };
        let replies = || self.replies.iter().filter(|reply| reply.url == url);
        let reply = replies().find(|reply| reply.method.eq_ignore_ascii_case(method));
        if let Some(reply) = reply.or_else(|| replies().find(|reply| reply.method.is_empty())) {
            return match reply.status {
                200..300 => Ok(reply.body.clone()),
                status => Err(LookupError::Failed(format!(
                    "{url} answered with status {status}"
                ))),
            };
        }
        let is_answered = !is_post && (self.objects.is_some() || further.is_some());
        let further = further.unwrap_or_default().iter().copied();
        let others =
            (self.resources()).filter(|it| !further.clone().any(|own| own.is_same_object(it)));
        let answer = is_answered
            .then(|| self.get(further.clone().chain(others), url))
            .flatten();
        answer.unwrap_or_else(|| {
            Err(LookupError::Failed(format!(
                "there is no cluster to answer {method} {url}; give the variable in a values file"
            )))
        })
    }

    /// `None` for a path or selector that objects cannot answer.
    fn get<'o>(
        &self,
        objects: impl Iterator<Item = &'o FileResource>,
        url: &str,
    ) -> Option<Result<Value, LookupError>> {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let segments: Vec<&str> = path.trim_matches('/').split('/').collect();
        let (group_version, rest) = match segments.as_slice() {
            ["api", version, rest @ ..] => (("", *version), rest),
            ["apis", group, version, rest @ ..] => ((*group, *version), rest),
            _ => return None,
        };
        let (namespace, plural, name) = match *rest {
            ["namespaces", namespace, plural] => (Some(namespace), plural, None),
            ["namespaces", namespace, plural, name] => (Some(namespace), plural, Some(name)),
            [plural] => (None, plural, None),
            [plural, name] => (Some(""), plural, Some(name)),
            _ => return None,
        };
        let mut found = objects.filter(|object| {
            object.group_version() == group_version
                && object.plural() == plural
                && namespace.is_none_or(|namespace| {
                    namespace == object.namespace()
                        || namespace.is_empty() && object.may_be_cluster_wide()
                })
        });
        if let Some(name) = name {
            let absent = || LookupError::NotFound(format!("{path} is not among the given objects"));
            let found = found.find(|object| object.name() == name);
            return Some(found.map(|it| it.object.clone()).ok_or_else(absent));
        }
        let mut items = Vec::new();
        for resource in found {
            if is_selected(&resource.object, query)? {
                items.push(&resource.object);
            }
        }
        self.assume(format!(
            "the list of {plural} holds only the given objects; a cluster's may differ"
        ));
        let list = json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items});
        Some(Ok(list))
    }
}

/// The objects that a `Context` or `ClusterResource` holds, or else the document itself.
fn unwrapped(document: Document) -> Result<Vec<Document>, InputError> {
    if !text(&document.value, "/apiVersion").starts_with("cli.kyverno.io/") {
        return Ok(vec![document]);
    }
    let root = Fields::root(&document, &["spec"])?;
    let spec = root.required_child("spec", &["resources", "images", "crds"])?;
    let file = Path::new(&*document.origin.file);
    let folder = file.parent().unwrap_or(Path::new(""));
    let definitions = documents::read(&paths(&spec, "crds", folder)?)?;
    let held = spec.list("resources")?.iter().map(|value| Document {
        value: value.clone(),
        origin: document.origin.clone(),
    });
    Ok(held.chain(definitions).collect())
}

/// Applies a query's label and field selectors. `None` if one cannot be read.
fn is_selected(object: &Value, query: &str) -> Option<bool> {
    let mut selected = true;
    for (parameter, selector) in form_urlencoded::parse(query.as_bytes()) {
        match &*parameter {
            "labelSelector" => selected &= selector.parse::<LabelSelector>().ok()?.matches(object),
            "fieldSelector" => {
                for term in selector.split(',').filter(|term| !term.is_empty()) {
                    selected &= has_field(object, term)?;
                }
            }
            _ => {}
        }
    }
    Some(selected)
}

/// For one term of a field selector. An absent field counts as empty, as in `spec.nodeName=`.
fn has_field(object: &Value, term: &str) -> Option<bool> {
    let split = |operator| Some((operator, term.split_once(operator)?));
    let (operator, (path, wanted)) = ["!=", "==", "="].into_iter().find_map(split)?;
    let found = at_path(object, path.trim().split('.'));
    let found = found.map(unquoted).unwrap_or_default();
    Some((found == wanted.trim()) != (operator == "!="))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_answer_gets_and_selected_lists() {
        let text = "
            [{apiVersion: v1, kind: Pod, metadata: {name: a, labels: {app: web}}, spec: {nodeName: n1}},
             {apiVersion: v1, kind: Pod, metadata: {name: b, namespace: x, labels: {app: db}}},
             {apiVersion: v1, kind: Namespace, metadata: {name: x}},
             {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: c}}]";
        let documents = documents::parse("f", text.as_bytes()).unwrap();
        let mut cluster = FileCluster::default();
        assert!(cluster.call("/api/v1/pods", false).is_err());
        cluster.add(FileResource::all(documents, "default", &mut Vec::new()).unwrap());
        for (url, expected) in [
            ("/api/v1/pods?limit=5", "ab"),
            ("/api/v1/namespaces/x/pods/", "b"),
            (
                "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies",
                "c",
            ),
            ("/api/v1/pods?labelSelector=app%3Dweb", "a"),
            (
                "/api/v1/pods?labelSelector=app in (web, db),app!=web,!tier",
                "b",
            ),
            ("/api/v1/pods?fieldSelector=spec.nodeName=n1", "a"),
            ("/api/v1/pods?fieldSelector=spec.nodeName=", "b"),
            ("/api/v1/pods?labelSelector=app in(db)", "b"),
            ("/api/v1/pods?labelSelector=size>1", ""),
            ("/api/v1/services", ""),
        ] {
            let list = cluster.call(url, false).unwrap();
            let names = list["items"]
                .as_array()
                .unwrap()
                .iter()
                .map(|item| item["metadata"]["name"].as_str().unwrap());
            assert_eq!(names.collect::<String>(), expected, "{url}");
        }
        assert_eq!(
            cluster.call("/api/v1/namespaces/x", false).unwrap()["kind"],
            "Namespace"
        );
        assert!(matches!(
            cluster.call("/api/v1/namespaces/x/pods/a", false),
            Err(LookupError::NotFound(_))
        ));
        for url in [
            "/version",
            "/api/v1/pods?labelSelector=size>big",
            "https://example.test/api/v1/pods",
        ] {
            assert!(
                matches!(cluster.call(url, false), Err(LookupError::Failed(_))),
                "{url}"
            );
        }
    }
}

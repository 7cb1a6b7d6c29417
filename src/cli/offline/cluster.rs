//! Files that stand in for a cluster: objects to look up, and canned replies.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::fields::Fields;
use super::global_context::GlobalContext;
use super::resource::plural;
use super::{Defaults, Resource};
use crate::engine::{LookupError, Served};
use crate::k8s::documents::InputError;
use crate::k8s::documents::{self, Document};

#[derive(Default)]
pub(crate) struct Cluster {
    /// `None` when nothing says what the cluster holds, so that not even an empty list is known.
    objects: Option<Vec<Resource>>,
    replies: Vec<Reply>,
    pub(super) global_context: GlobalContext,
    guesses: RefCell<BTreeSet<String>>,
}

/// An entry of `apiCallResponses`.
struct Reply {
    url: String,
    /// Empty for any.
    method: String,
    status: u64,
    body: Value,
}

impl Cluster {
    /// Adds the objects in files: plain manifests, or those of a `Context` or `ClusterResource`.
    pub(crate) fn read(
        &mut self,
        paths: &[PathBuf],
        notes: &mut Vec<String>,
    ) -> Result<(), InputError> {
        for document in documents::read(paths)? {
            let api_version = document.value.get("apiVersion").and_then(Value::as_str);
            let documents =
                if api_version.is_some_and(|version| version.starts_with("cli.kyverno.io/")) {
                    let spec = Fields::root(&document, &["spec"])?
                        .required_child("spec", &["resources", "images", "crds"])?;
                    let held = |value: &Value| Document {
                        value: value.clone(),
                        origin: document.origin.clone(),
                    };
                    let folder = Path::new(&*document.origin.file)
                        .parent()
                        .unwrap_or(Path::new(""));
                    let files =
                        Vec::from_iter(spec.texts("crds")?.iter().map(|file| folder.join(file)));
                    let definitions = documents::read(&files)?;
                    spec.list("resources")?
                        .iter()
                        .map(held)
                        .chain(definitions)
                        .collect()
                } else {
                    vec![document]
                };
            self.add(Resource::all(documents, "default", notes)?);
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, objects: Vec<Resource>) {
        let known = self.objects.get_or_insert_default();
        let earlier = known.len();
        for object in objects {
            if !known
                .iter()
                .take(earlier)
                .any(|known| known.is_same_object(&object))
            {
                known.push(object);
            }
        }
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().flatten().map(|it| &it.object)
    }

    pub(crate) fn fill_defaults(&mut self, defaults: &Defaults) {
        for resource in self.objects.iter_mut().flatten() {
            defaults.fill(&mut resource.object);
        }
    }

    pub(super) fn read_replies(&mut self, test: &Fields<'_>) -> Result<(), InputError> {
        for entry in test.children(
            "apiCallResponses",
            &["url", "urlPath", "method", "response"],
        )? {
            let response = entry.required_child("response", &["statusCode", "body"])?;
            let status = response.get("statusCode").map_or(Some(200), Value::as_u64);
            self.replies.push(Reply {
                url: entry.required_text(if entry.get("urlPath").is_some() {
                    "urlPath"
                } else {
                    "url"
                })?,
                method: entry.text("method")?,
                status: status.ok_or_else(|| response.error("statusCode", "expected a number"))?,
                body: response.get("body").cloned().unwrap_or_default(),
            });
        }
        Ok(())
    }

    /// The answers so far that a real cluster might have given differently.
    pub(crate) fn guesses(&self) -> BTreeSet<String> {
        self.guesses.borrow().clone()
    }

    pub(super) fn guess(&self, note: String) {
        self.guesses.borrow_mut().insert(note);
    }

    /// An object of the core group.
    pub(super) fn find(&self, kind: &str, namespace: &str, name: &str) -> Option<&Value> {
        let mut objects = self.objects.iter().flatten();
        let found = objects.find(|object| {
            object.group_version().0.is_empty()
                && (object.kind(), object.namespace(), object.name()) == (kind, namespace, name)
        });
        found.map(|resource| &resource.object)
    }

    /// As the given objects of that kind show it. With none, a lookup finds none whatever this says.
    pub(super) fn served(&self, kind: &str) -> Served {
        let mut objects = self.objects.iter().flatten();
        Served {
            resource: plural(kind),
            is_namespaced: (objects.find(|object| object.kind() == kind))
                .is_none_or(|object| !object.may_be_cluster_wide()),
        }
    }

    /// The CustomResourceDefinition of a resource, if it is among the objects.
    pub(super) fn definition(&self, name: &str) -> Result<Value, LookupError> {
        let mut objects = self.objects.iter().flatten();
        let found = objects
            .find(|object| object.kind() == "CustomResourceDefinition" && object.name() == name);
        found
            .map(|resource| resource.object.clone())
            .ok_or_else(|| {
                self.guess(format!(
                    "the lists of {name} are taken to have no merge keys; give its definition"
                ));
                LookupError::NotFound(format!("{name} is not among the given definitions"))
            })
    }

    /// The canned reply to a call, or else what the API server would say of the objects.
    pub(super) fn call(&self, url: &str, is_post: bool) -> Result<Value, LookupError> {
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
        let answer = self
            .objects
            .as_ref()
            .filter(|_| !is_post)
            .and_then(|objects| self.get(objects, url));
        answer.unwrap_or_else(|| {
            Err(LookupError::Failed(format!(
                "there is no cluster to answer {method} {url}; give the variable in a values file"
            )))
        })
    }

    /// `None` for a path or selector that objects cannot answer.
    fn get(&self, objects: &[Resource], url: &str) -> Option<Result<Value, LookupError>> {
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
        let mut found = objects.iter().filter(|object| {
            object.group_version() == group_version
                && object.plural() == plural
                && namespace.is_none_or(|namespace| {
                    namespace == object.namespace()
                        || namespace.is_empty() && object.may_be_cluster_wide()
                })
        });
        if let Some(name) = name {
            let object = found
                .find(|object| object.name() == name)
                .map(|found| found.object.clone());
            return Some(object.ok_or_else(|| {
                LookupError::NotFound(format!("{path} is not among the given objects"))
            }));
        }
        let mut items = Vec::new();
        for resource in found {
            if is_selected(&resource.object, query)? {
                items.push(&resource.object);
            }
        }
        self.guess(format!(
            "the list of {plural} holds only the given objects; a cluster's may differ"
        ));
        Some(Ok(
            json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items}),
        ))
    }
}

/// Applies a query's label and field selectors. `None` if one cannot be read.
fn is_selected(object: &Value, query: &str) -> Option<bool> {
    let mut selected = true;
    for (parameter, selector) in form_urlencoded::parse(query.as_bytes()) {
        let find = |key: &str| match &*parameter {
            "labelSelector" => object.pointer("/metadata/labels")?.get(key),
            _ => key
                .split('.')
                .try_fold(object, |value, field| value.get(field)),
        };
        if !matches!(&*parameter, "labelSelector" | "fieldSelector") {
            continue;
        }
        let mut in_set = false;
        let terms = selector.split(|character| {
            in_set = character == '(' || (in_set && character != ')');
            character == ',' && !in_set
        });
        for term in terms.map(str::trim).filter(|term| !term.is_empty()) {
            let (key, negated, wanted) = requirement(term)?;
            let found = find(key.trim()).map(|value| {
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned)
            });
            let listed = found.is_some_and(|found| {
                wanted.is_none_or(|wanted| wanted.split(',').any(|one| one.trim() == found))
            });
            selected &= listed != negated;
        }
    }
    Some(selected)
}

/// A term's key, whether it is negated, and its comma-separated values unless any will do.
fn requirement(term: &str) -> Option<(&str, bool, Option<&str>)> {
    for (operator, negated) in [
        ("!=", true),
        ("==", false),
        ("=", false),
        (" notin ", true),
        (" in ", false),
    ] {
        if let Some((key, values)) = term.split_once(operator) {
            return Some((key, negated, Some(values.trim_matches([' ', '(', ')']))));
        }
    }
    let is_key = !term.contains([' ', '<', '>', '(']);
    is_key.then(|| (term.trim_start_matches('!'), term.starts_with('!'), None))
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
        let mut cluster = Cluster::default();
        assert!(cluster.call("/api/v1/pods", false).is_err());
        cluster.add(Resource::all(documents, "default", &mut Vec::new()).unwrap());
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
            "/api/v1/pods?labelSelector=size>1",
            "https://example.test/api/v1/pods",
        ] {
            assert!(
                matches!(cluster.call(url, false), Err(LookupError::Failed(_))),
                "{url}"
            );
        }
    }
}

//! Reads the stored objects that a rule clones or mutates, named by kind.

use serde_json::Value;

use super::confined::fill_in_kinds;
use super::paths::{segment, version_path};
use super::{Confined, LookupError};
use crate::expr::glob::{self, Glob, has_wildcard};
use crate::k8s::names::{is_label_value, is_qualified_name};
use crate::k8s::pointer::{items, text};

const PAGE_SIZE: usize = 500;
/// The most objects that one list of targets or sources may select.
pub(in crate::engine) const MAX_LISTED: usize = 10_000;
/// The most pages that are read to find them.
const MAX_PAGES: usize = 400;

/// A kind as the server has it.
pub(in crate::engine) struct StoredKind {
    pub(in crate::engine) api_version: String,
    pub(in crate::engine) kind: String,
    pub(in crate::engine) is_namespaced: bool,
    pub(in crate::engine) resource: String,
}

impl StoredKind {
    fn path(&self, namespace: &str) -> Result<String, LookupError> {
        let mut path = version_path(&self.api_version)?;
        if self.is_namespaced && !namespace.is_empty() {
            path += &format!("/namespaces{}", segment(namespace, "namespace")?);
        }
        Ok(path + &segment(&self.resource, "resource")?)
    }
}

impl Confined<'_> {
    /// `api_version` may be a glob, or empty for any. A namespaced policy gets no cluster-wide kind.
    pub(in crate::engine) fn stored_kind(
        self,
        api_version: &str,
        kind: &str,
    ) -> Result<StoredKind, LookupError> {
        let mut candidates = vec![api_version.to_owned()];
        if api_version.is_empty() || has_wildcard(api_version) {
            candidates = self.source.api_versions(kind)?;
            candidates.retain(|it| api_version.is_empty() || glob::matches(api_version, it));
        }
        let mut failure = LookupError::NotFound(format!("the cluster has no kind {kind}"));
        let is_only = candidates.len() == 1;
        for api_version in candidates {
            match self.served(&api_version, kind) {
                Ok(served) => {
                    if !served.is_namespaced {
                        self.require_within(None)?;
                    }
                    return Ok(StoredKind {
                        api_version,
                        kind: kind.to_owned(),
                        is_namespaced: served.is_namespaced,
                        resource: served.resource,
                    });
                }
                Err(LookupError::NotFound(_)) if !is_only => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// The namespace of an object of `kind` for which a rule wrote `namespace`.
    pub(in crate::engine) fn place<'n>(
        self,
        kind: &StoredKind,
        namespace: &'n str,
    ) -> Result<&'n str, LookupError> {
        if !kind.is_namespaced {
            return Ok("");
        }
        self.require_within(Some(namespace))?;
        if namespace.is_empty() && self.source.knows_scope(&kind.kind) {
            return Err(LookupError::Failed(format!(
                "the kind {} is namespaced, but the namespace is empty",
                kind.kind
            )));
        }
        Ok(namespace)
    }

    /// It is not among the rule's variables, so a Secret does not make its messages secret.
    pub(in crate::engine) fn stored(
        self,
        kind: &StoredKind,
        namespace: &str,
        name: &str,
        subresource: &str,
    ) -> Result<Value, LookupError> {
        let mut path = kind.path(self.place(kind, namespace)?)? + &segment(name, "name")?;
        if !subresource.is_empty() {
            path += &segment(subresource, "subresource")?;
        }
        self.source.api_call(&path, None)
    }

    /// All that match, or an error. `selector` is a LabelSelector, or null.
    pub(in crate::engine) fn list_stored(
        self,
        kind: &StoredKind,
        namespace: &Glob,
        name: &Glob,
        selector: &Value,
    ) -> Result<Vec<Value>, LookupError> {
        let literal = namespace.is_literal().then(|| namespace.as_str());
        let within = literal.or(self.namespace()).unwrap_or_default();
        self.require_within(Some(within))?;
        let (path, labels) = (kind.path(within)?, label_selector(selector)?);
        let is_wanted = |item: &Value| {
            name.matches(text(item, "/metadata/name"))
                && (!kind.is_namespaced || namespace.matches(text(item, "/metadata/namespace")))
        };
        let (mut found, mut token) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.append_pair("limit", &PAGE_SIZE.to_string());
            if !labels.is_empty() {
                query.append_pair("labelSelector", &labels);
            }
            if name.is_literal() && !name.as_str().contains([',', '=', '\\']) {
                query.append_pair("fieldSelector", &format!("metadata.name={}", name.as_str()));
            }
            if !token.is_empty() {
                query.append_pair("continue", &token);
            }
            let mut page = (self.source).api_call(&format!("{path}?{}", query.finish()), None)?;
            fill_in_kinds(&mut page, &kind.api_version);
            token = text(&page, "/metadata/continue").to_owned();
            if let Some(Value::Array(items)) = page.get_mut("items") {
                found.extend(items.drain(..).filter(is_wanted));
            }
            if found.len() > MAX_LISTED {
                break;
            } else if token.is_empty() {
                return Ok(found);
            }
        }
        Err(LookupError::Failed(format!(
            "a rule may select at most {MAX_LISTED} objects of kind {}, from among {}; narrow it by namespace or labels",
            kind.kind,
            MAX_PAGES * PAGE_SIZE
        )))
    }
}

/// As a query writes it. A key or a value may come from the request, and must not add a term.
fn label_selector(selector: &Value) -> Result<String, LookupError> {
    fn values<'v>(all: impl IntoIterator<Item = &'v Value>) -> Option<String> {
        let checked = |value: &'v Value| value.as_str().filter(|it| is_label_value(it));
        let all: Option<Vec<&str>> = all.into_iter().map(checked).collect();
        Some(all.filter(|all| !all.is_empty())?.join(","))
    }
    let pair = |(key, value): (&String, &Value)| {
        is_qualified_name(key).then_some(format!("{key}={}", values([value])?))
    };
    let requirement = |it: &Value| {
        let key = Some(text(it, "/key")).filter(|key| is_qualified_name(key))?;
        Some(match text(it, "/operator") {
            "In" => format!("{key} in ({})", values(items(it, "/values"))?),
            "NotIn" => format!("{key} notin ({})", values(items(it, "/values"))?),
            "Exists" => key.to_owned(),
            "DoesNotExist" => format!("!{key}"),
            _ => return None,
        })
    };
    let labels = selector.get("matchLabels").and_then(Value::as_object);
    let requirements = items(selector, "/matchExpressions").iter().map(requirement);
    let terms: Option<Vec<String>> =
        (labels.into_iter().flatten().map(pair).chain(requirements)).collect();
    let invalid = "the selector has a key, an operator or a value that is not valid for labels";
    Ok((terms.ok_or_else(|| LookupError::Failed(invalid.to_owned()))?).join(","))
}

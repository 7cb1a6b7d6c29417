//! Reads as many of a cluster's policies as the user may, and says what they could not see.

use std::collections::BTreeSet;

use serde_json::Value;

use super::judging::JudgingArgs;
use crate::admission::policies::ExceptionScope;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::ApiResource;
use crate::k8s::collection::Collection;
use crate::k8s::names::is_dns_label;
use crate::policy::{self, Compiled, PolicyKind};

#[derive(Default)]
pub(super) struct StoredPolicies {
    /// Broken ones too, as a running proxy has them.
    pub(super) compiled: Vec<Compiled>,
    /// Whether one that may judge a write could not be seen.
    pub(super) is_partial: bool,
}

impl StoredPolicies {
    /// For a user who may not list a kind everywhere, `namespaces` are those that matter.
    pub(super) async fn read(
        (api, served): (&Api, &[ApiResource]),
        judging: &JudgingArgs,
        exceptions: Option<&ExceptionScope>,
        namespaces: &BTreeSet<&str>,
        notes: &mut Vec<String>,
    ) -> Result<Self, ApiError> {
        let exceptions = exceptions.unwrap_or(&ExceptionScope::Nowhere);
        let (mut documents, mut unseen) = (Vec::new(), BTreeSet::new());
        for kind in PolicyKind::ALL {
            let is_kind =
                |it: &&ApiResource| it.group == kind.group() && it.resource == kind.plural();
            let Some(all) = served.iter().find(is_kind).map(ApiResource::collection) else {
                continue;
            };
            if let Some(found) = list(api, all).await? {
                documents.extend(found);
                continue;
            }
            let places = match exceptions {
                ExceptionScope::Nowhere if kind.is_exception() => Vec::new(),
                ExceptionScope::Namespace(name) if kind.is_exception() => vec![name.as_str()],
                _ if kind.namespaced() => {
                    Vec::from_iter(namespaces.iter().copied().filter(|it| is_dns_label(it)))
                }
                _ => Vec::new(),
            };
            // An exception in any namespace may then cover an object in another.
            let is_anywhere =
                kind.is_exception() && matches!(exceptions, ExceptionScope::Everywhere);
            if !kind.namespaced() || is_anywhere {
                unseen.insert(("", kind));
            }
            for namespace in places {
                match list(api, all.within(namespace)).await? {
                    Some(found) => documents.extend(found),
                    None => drop(unseen.insert((namespace, kind))),
                }
            }
        }
        let unseen = Vec::from_iter(unseen);
        notes.extend(unseen.chunk_by(|a, b| a.0 == b.0).map(note));
        let (options, selector) = (judging.options(), judging.selector());
        let compiled: Vec<_> = (documents.iter().filter(|document| selector.takes(document)))
            .map(|document| policy::compile(document, &options))
            .filter(|compiled| exceptions.ignores(compiled).is_none())
            .collect();
        notes.extend((compiled.iter().flat_map(Compiled::problems)).map(ToString::to_string));
        Ok(Self {
            compiled,
            is_partial: unseen.iter().any(|(_, kind)| !kind.deletes()),
        })
    }
}

/// `None` if the user may not.
async fn list(api: &Api, collection: Collection<'_>) -> Result<Option<Vec<Value>>, ApiError> {
    match api.list(collection.path(), |it| it).await {
        Err(error) if error.code() == Some(403) => Ok(None),
        found => found.map(Some),
    }
}

/// For the kinds that are unseen in one namespace, or in the cluster as a whole.
fn note(unseen: &[(&str, PolicyKind)]) -> String {
    let mut kinds = Vec::from_iter(unseen.iter().map(|(_, kind)| kind.plural()));
    kinds.dedup();
    let (place, role) = match unseen.first() {
        Some(("", _)) | None => (
            "across the cluster".to_owned(),
            "kubegate:view-cluster-policies",
        ),
        Some((namespace, _)) => (format!("in the namespace {namespace}"), "view"),
    };
    format!(
        "could not see {} {place}, since you may not list them; they show only in the server's own verdict. An administrator can bind you the ClusterRole {role}",
        kinds.join(", ")
    )
}

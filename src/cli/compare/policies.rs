//! The cluster's policies, read once.

use serde_json::Value;

use crate::admission::policies::{ExceptionScope, PolicySelector};
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::Served;
use crate::k8s::collection::Collection;
use crate::policy::{self, Compiled, Options, PolicyKind};

/// A policy with problems stays in, to act as it does in a running proxy.
pub(crate) async fn fetch(
    api: &Api,
    catalog: &[Served],
    options: &Options,
    exceptions: &ExceptionScope,
    selector: &PolicySelector,
) -> Result<Vec<Compiled>, ApiError> {
    let mut documents: Vec<Value> = Vec::new();
    for kind in PolicyKind::ALL.iter() {
        let mut versions = catalog.iter();
        let Some(served) = versions
            .find(|served| served.group == kind.group() && served.resource == kind.plural())
        else {
            continue;
        };
        let mut pages =
            api.pages(Collection::new(&served.group, &served.version, &served.resource).path());
        while let Some(page) = pages.next().await? {
            documents.extend(page);
        }
    }
    let compiled = documents
        .iter()
        .filter(|document| selector.takes(document))
        .map(|document| policy::compile(document, options));
    Ok(compiled
        .filter(|each| exceptions.ignores(each).is_none())
        .collect())
}

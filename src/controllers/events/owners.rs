//! Finds the object that a person made, behind a controller's write.
//!
//! The writer of a denied object chose its references freely, so none is believed: each must lead
//! to a live object, in the writer's own namespace or in none, that has the uid named.

use serde_json::Value;

use super::EventWriter;
use crate::admission::report::events::claimed_owner;
use crate::admission::report::links::Source;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::ListableResource;
use crate::k8s::pointer::text;
use crate::k8s::reference::{ObjectReference, is_one_segment};

/// Also ends a cycle.
const MAX_OWNERS: usize = 8;

/// The highest owner that can be verified, and each source that exists.
pub(super) async fn find(
    writer: &EventWriter,
    owner: Option<ObjectReference>,
    sources: &[Source],
) -> Vec<ObjectReference> {
    let mut owners = Vec::from_iter(chain(writer, owner).await.pop());
    for source in sources {
        let found = logged(writer, existing(writer, source).await)
            .map(|source| ObjectReference::to(&source));
        owners.extend(found.filter(|found| !owners.contains(found)));
    }
    owners
}

/// The highest that can be verified without leaving the namespace, which may be `object` itself.
pub(super) async fn top_in_namespace(
    writer: &EventWriter,
    object: ObjectReference,
) -> Option<ObjectReference> {
    let namespace = object.namespace.clone();
    let owners = chain(writer, Some(object)).await;
    owners.into_iter().rfind(|it| it.namespace == namespace)
}

/// `claimed` and its owners, lowest first, as far as they can be verified.
async fn chain(writer: &EventWriter, mut claimed: Option<ObjectReference>) -> Vec<ObjectReference> {
    let mut owners = Vec::new();
    for _ in 0..MAX_OWNERS {
        let Some(claim) = claimed.take() else { break };
        if let Some(owner) = logged(writer, verified(writer, &claim).await) {
            let reference = ObjectReference::to(&owner);
            claimed = claimed_owner(&owner, &reference.namespace);
            owners.push(reference);
        }
    }
    owners
}

fn logged(writer: &EventWriter, outcome: Result<Option<Value>, ApiError>) -> Option<Value> {
    let log = |error: ApiError| {
        (writer.failures).failed("read the owner of a denied object", &error.into());
    };
    outcome.map_err(log).ok().flatten()
}

async fn verified(
    writer: &EventWriter,
    claim: &ObjectReference,
) -> Result<Option<Value>, ApiError> {
    let resources = writer.catalog.get().await?;
    let served = resources.of_kind(&claim.api_version, &claim.kind);
    let found = read(writer, served, &claim.namespace, &claim.name).await?;
    Ok(found.filter(|owner| text(owner, "/metadata/uid") == claim.uid))
}

async fn existing(writer: &EventWriter, source: &Source) -> Result<Option<Value>, ApiError> {
    let resources = writer.catalog.get().await?;
    let served = resources.named(&source.group, &source.resource);
    read(writer, served, &source.namespace, &source.name).await
}

async fn read(
    writer: &EventWriter,
    served: Option<&ListableResource>,
    namespace: &str,
    name: &str,
) -> Result<Option<Value>, ApiError> {
    let collection = match served {
        Some(served) if !served.is_namespaced => served.collection(),
        Some(served) if is_one_segment(namespace) => served.collection().within(namespace),
        _ => return Ok(None),
    };
    if !is_one_segment(name) {
        return Ok(None);
    }
    writer.api.find(&collection.item(name)).await
}

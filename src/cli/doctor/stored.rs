//! Reads what the cluster holds of a custom resource.

use serde_json::Value;

use crate::cluster::api::{Api, ApiError};
use crate::k8s::collection::{Collection, group_version_path};
use crate::k8s::pointer::{items, text};

/// The objects of a custom resource, or none if it is not installed. It needs only `list` rights.
pub(crate) async fn custom(api: &Api, group: &str, plural: &str) -> Result<Vec<Value>, ApiError> {
    let Some(version) = served_version(api, group, plural).await? else {
        return Ok(Vec::new());
    };
    let path = Collection::new(group, &version, plural).path();
    api.list(path, |it| it).await
}

/// The preferred version of a resource, from discovery.
pub(super) async fn served_version(
    api: &Api,
    group: &str,
    plural: &str,
) -> Result<Option<String>, ApiError> {
    let versions: Value = (api.find(&format!("/apis/{group}")).await?).unwrap_or_default();
    for version in items(&versions, "/versions") {
        let version = text(version, "/version");
        let served: Value = api.get(&group_version_path(group, version)).await?;
        if (items(&served, "/resources").iter()).any(|each| text(each, "/name") == plural) {
            return Ok(Some(version.to_owned()));
        }
    }
    Ok(None)
}

//! ConfigMaps in our own namespace, where replicas leave word for each other and for our commands.

use http::Method;
use serde_json::{Value, json};

use super::api::{Api, ApiError};
use super::owned::MANAGED_BY;
use crate::k8s::collection::Collection;

pub(crate) const CONFIG_MAPS: Collection<'static> = Collection::new("", "v1", "configmaps");
/// The ConfigMap that pauses enforcement.
pub(crate) const PAUSE: &str = "kubegate-pause";

/// One key of one ConfigMap.
#[derive(Clone, Copy)]
pub(crate) struct ConfigMapKey<'a> {
    pub(crate) namespace: &'a str,
    pub(crate) name: &'a str,
    pub(crate) key: &'a str,
}

impl ConfigMapKey<'_> {
    pub(crate) async fn read(self, api: &Api) -> Result<Option<String>, ApiError> {
        let path = CONFIG_MAPS.within(self.namespace).item(self.name);
        let stored: Value = api.find(&path).await?.unwrap_or_default();
        let found = stored.get("data").and_then(|data| data.get(self.key));
        Ok(found.and_then(Value::as_str).map(str::to_owned))
    }

    /// Writes only if it says something else. `None` removes the key.
    pub(crate) async fn keep(self, api: &Api, text: Option<&str>) -> Result<(), ApiError> {
        if self.read(api).await?.as_deref() == text {
            return Ok(());
        }
        merge_data(api, self.namespace, self.name, &json!({self.key: text})).await
    }
}

/// Merges `data` into one of our ConfigMaps, creating it if need be.
pub(crate) async fn merge_data(
    api: &Api,
    namespace: &str,
    name: &str,
    data: &Value,
) -> Result<(), ApiError> {
    let collection = CONFIG_MAPS.within(namespace);
    let patch =
        json!({"metadata": {"name": name, "labels": {MANAGED_BY: "kubegate"}}, "data": data});
    let path = collection.item(name);
    let merge = async || {
        api.send::<Value>(Method::PATCH, &path, Some(&patch))
            .await
            .map(drop)
    };
    match merge().await {
        Err(error) if error.code() == Some(404) => {}
        outcome => return outcome,
    }
    let mut object = json!({});
    json_patch::merge(&mut object, &patch);
    match api.post(&collection.path(), &object).await {
        // Another replica has created it meanwhile.
        Err(error) if error.code() == Some(409) => merge().await,
        outcome => outcome.map(drop),
    }
}

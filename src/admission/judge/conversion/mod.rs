//! Converts an object to the version that a rule names, as admission does.

use serde_json::{Value, json};

use super::RequestScope;
use crate::cluster::discovery::ResourceOrigin;
use crate::k8s::collection::api_version;
use crate::k8s::pointer::text;
use crate::k8s::{autoscaling, built_in};

#[derive(Debug, thiserror::Error)]
pub(super) enum ConversionError {
    #[error("their fields differ")]
    Unknown,
    #[error("the conversion webhook failed: {0}")]
    Webhook(String),
}

impl RequestScope<'_> {
    /// `object` is in any version of the resource, or null.
    pub(super) fn convert(&self, object: &Value, version: &str) -> Result<Value, ConversionError> {
        let (group, kind) = (self.collection.group, self.resource.kind.as_str());
        let (from, to) = (text(object, "/apiVersion"), api_version(group, version));
        if object.is_null() || from == to || !self.has_own_kind() {
            return Ok(object.clone());
        }
        let converted = match (self.resource.origin, &self.resource.conversion_webhook) {
            (_, Some(webhook)) => {
                (webhook.convert(object, &to)).map_err(ConversionError::Webhook)?
            }
            (ResourceOrigin::Custom { relabels: true }, _) => object.clone(),
            (ResourceOrigin::BuiltIn, _) => match (from, to.as_str()) {
                ("autoscaling/v1", "autoscaling/v2") => autoscaling::to_v2(object.clone()),
                ("autoscaling/v2", "autoscaling/v1") => autoscaling::to_v1(object.clone()),
                _ if built_in::have_same_fields([from, &to], kind) => object.clone(),
                _ => return Err(ConversionError::Unknown),
            },
            (ResourceOrigin::Custom { .. } | ResourceOrigin::Aggregated, _) => {
                return Err(ConversionError::Unknown);
            }
        };
        Ok(self.relabel(converted, version))
    }

    /// Changes only `apiVersion`. That is conversion enough for a rule that reads only `metadata`.
    pub(super) fn relabel(&self, mut object: Value, version: &str) -> Value {
        if let Some(fields) = object.as_object_mut().filter(|_| self.has_own_kind()) {
            let named = api_version(self.collection.group, version);
            fields.insert("apiVersion".to_owned(), json!(named));
        }
        object
    }
}

//! Asks a custom resource's conversion webhook for another version of an object, as the API server does.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::cluster::lookups::wait;
use crate::cluster::service_calls::Services;
use crate::engine::ServiceCall;
use crate::k8s::pointer::{items, text};

pub(crate) struct ConversionWebhook {
    url: String,
    ca_bundle: Option<String>,
    review_version: &'static str,
    /// Allows that URL alone.
    client: Services,
}

impl ConversionWebhook {
    /// From a definition's `spec.conversion.webhook`.
    pub(super) fn of(webhook: &Value) -> Option<Self> {
        let config = webhook.get("clientConfig")?;
        let url = match config.get("service") {
            Some(service) => format!(
                "https://{}.{}.svc:{}{}",
                text(service, "/name"),
                text(service, "/namespace"),
                service.get("port").and_then(Value::as_u64).unwrap_or(443),
                text(service, "/path")
            ),
            None => text(config, "/url").to_owned(),
        };
        let bundle = BASE64_STANDARD.decode(text(config, "/caBundle")).ok()?;
        let speaks_v1 = items(webhook, "/conversionReviewVersions").contains(&json!("v1"));
        Some(Self {
            client: Services::new(vec![url.parse().ok()?]),
            url,
            ca_bundle: String::from_utf8(bundle).ok(),
            review_version: if speaks_v1 { "v1" } else { "v1beta1" },
        })
    }

    pub(crate) fn convert(&self, object: &Value, api_version: &str) -> Result<Value, String> {
        let review = json!({
            "apiVersion": format!("apiextensions.k8s.io/{}", self.review_version),
            "kind": "ConversionReview",
            "request": {"uid": format!("{:032x}", fastrand::u128(..)), "desiredAPIVersion": api_version, "objects": [object]},
        });
        let mut reply = wait(self.client.call(&ServiceCall {
            url: self.url.clone(),
            ca_bundle: self.ca_bundle.clone(),
            headers: Vec::new(),
            body: Some(review),
        }))?;
        let has_succeeded = text(&reply, "/response/result/status") == "Success";
        let converted = reply.pointer_mut("/response/convertedObjects/0");
        // Its message is not passed on, since it may quote the object.
        let mut converted = (converted.map(Value::take))
            .filter(|converted| has_succeeded && text(converted, "/apiVersion") == api_version)
            .ok_or("it gave no converted object")?;
        // Of the metadata, the server lets it change only these.
        let mut metadata = object.get("metadata").cloned().unwrap_or_default();
        if let Some(fields) = metadata.as_object_mut() {
            for name in ["labels", "annotations"] {
                fields.remove(name);
                let changed = converted.pointer(&format!("/metadata/{name}")).cloned();
                fields.extend(changed.map(|changed| (name.to_owned(), changed)));
            }
        }
        if let Some(fields) = converted.as_object_mut() {
            fields.insert("metadata".to_owned(), metadata);
        }
        Ok(converted)
    }
}

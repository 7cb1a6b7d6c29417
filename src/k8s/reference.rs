//! Names one object.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::kinds::group_version;
use super::pointer::text;

/// Whether its deletion has begun.
pub(crate) fn is_terminating(object: &Value) -> bool {
    !text(object, "/metadata/deletionTimestamp").is_empty()
}

pub(crate) fn created(object: &Value) -> Option<Timestamp> {
    text(object, "/metadata/creationTimestamp").parse().ok()
}

/// An empty `namespace` is the cluster, and an empty `uid` is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObjectReference {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) namespace: String,
    pub(crate) name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) uid: String,
}

impl ObjectReference {
    pub(crate) fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        Self {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            uid: String::new(),
        }
    }

    pub(crate) fn with_uid(self, uid: &str) -> Self {
        let uid = uid.to_owned();
        Self { uid, ..self }
    }

    pub(crate) fn to(object: &Value) -> Self {
        let field = |pointer| text(object, pointer);
        let (namespace, name) = (field("/metadata/namespace"), field("/metadata/name"));
        Self::new(field("/apiVersion"), field("/kind"), namespace, name)
            .with_uid(field("/metadata/uid"))
    }

    /// As Kyverno names an object in the properties of a report.
    pub(crate) fn described(&self) -> String {
        let ((group, version), kind) = (group_version(&self.api_version), &self.kind);
        let described = format!("{group}/{version}, Kind={kind} Name={}", self.name);
        match self.namespace.as_str() {
            "" => described,
            namespace => format!("{described} Namespace={namespace}"),
        }
    }

    /// `namespace/name`, or the name alone.
    pub(crate) fn path(&self) -> String {
        match self.namespace.as_str() {
            "" => self.name.clone(),
            namespace => format!("{namespace}/{}", self.name),
        }
    }
}

/// Any other name would address a list, a subresource or another object.
pub(crate) fn is_one_segment(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '%'])
}

//! Manifests, and what can be known about their kinds with no cluster to ask.

use std::{fmt, path::PathBuf};

use serde_json::Value;

use crate::k8s::documents::{self, Document, InputError, Origin};
use crate::k8s::kinds::{group_version, plural};
use crate::k8s::pointer::text;
use crate::k8s::reference::ObjectReference;

/// Kinds that live outside namespaces, beside those whose name starts with `Cluster`.
const CLUSTER_KINDS: [&str; 34] = [
    "APIService",
    "CSIDriver",
    "CSINode",
    "CertificateSigningRequest",
    "ComponentStatus",
    "CustomResourceDefinition",
    "DeviceClass",
    "FlowSchema",
    "GatewayClass",
    "IPAddress",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PodSecurityPolicy",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "ResourceSlice",
    "RuntimeClass",
    "SelfSubjectAccessReview",
    "SelfSubjectReview",
    "SelfSubjectRulesReview",
    "ServiceCIDR",
    "StorageClass",
    "SubjectAccessReview",
    "TokenReview",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
    "VolumeAttachment",
    "VolumeAttributesClass",
];
/// Groups whose documents configure a tool and never reach a cluster.
const TOOL_GROUPS: [&str; 3] = [
    "cli.kyverno.io",
    "kustomize.config.k8s.io",
    "chainsaw.kyverno.io",
];

pub(super) fn is_cluster_wide(kind: &str) -> bool {
    CLUSTER_KINDS.contains(&kind) || kind.starts_with("Cluster") && kind != "Cluster"
}

/// A Kubernetes object from a file, with its namespace filled in.
#[derive(Clone)]
pub(crate) struct FileResource {
    pub(crate) object: Value,
    pub(crate) origin: Origin,
    /// Whether we filled in the namespace.
    defaulted: bool,
    /// The file name of a document that is no Kubernetes object, for `evaluation.mode: JSON`.
    payload: Option<String>,
}

impl FileResource {
    fn new(document: Document, payload: Option<String>) -> Self {
        Self {
            object: document.value,
            origin: document.origin,
            defaulted: false,
            payload,
        }
    }

    fn error(&self, cause: impl fmt::Display) -> InputError {
        InputError(format!("{}: {cause}", self.origin))
    }

    /// The objects among `documents`. Others, such as a chart's values, are noted and passed over.
    pub(crate) fn all(
        documents: Vec<Document>,
        namespace: &str,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Self>, InputError> {
        let mut resources = Vec::new();
        for document in documents {
            let resource = Self::new(document, None);
            let lacks = |field| resource.error(format!("the object has no {field}"));
            match (resource.text("/apiVersion"), resource.kind()) {
                _ if TOOL_GROUPS.contains(&resource.group_version().0) => {}
                (_, "") if resource.object.get("metadata").is_some() => return Err(lacks("kind")),
                (_, "") => notes.push(format!(
                    "{}: passed over, since it is not a Kubernetes object",
                    resource.origin
                )),
                ("", _) => return Err(lacks("apiVersion")),
                _ => resources.push(resource.placed_in(namespace)?),
            }
        }
        Ok(resources)
    }

    /// Every document in `paths`, whatever its shape.
    pub(crate) fn payloads(paths: &[PathBuf]) -> Result<Vec<Self>, InputError> {
        let mut payloads = Vec::new();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            for document in documents::read_whole(path)? {
                payloads.push(Self::new(document, Some(name.to_string())));
            }
        }
        Ok(payloads)
    }

    /// A custom resource that names no namespace may be of a kind that has none.
    pub(super) fn may_be_cluster_wide(&self) -> bool {
        self.namespace().is_empty() || self.defaulted && self.group_version().0.contains('.')
    }

    pub(super) fn is_payload(&self) -> bool {
        self.payload.is_some()
    }

    fn placed_in(mut self, namespace: &str) -> Result<Self, InputError> {
        for field in ["name", "namespace"] {
            let value = self.object.pointer(&format!("/metadata/{field}"));
            if value.is_some_and(|value| !value.is_string() && !value.is_null()) {
                return Err(self.error(format!("metadata.{field} must be a string; quote it")));
            }
        }
        let kind = self.kind();
        if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return Err(self.error(format!("{kind:?} cannot be the name of a kind")));
        }
        if !is_cluster_wide(kind)
            && self.namespace().is_empty()
            && let Some(Value::Object(metadata)) = self.object.get_mut("metadata")
        {
            metadata.insert("namespace".to_owned(), namespace.into());
            self.defaulted = true;
        }
        Ok(self)
    }

    /// Removes the namespace that we filled in from `changed`, a later version of this object.
    pub(crate) fn as_written(&self, mut changed: Value) -> Value {
        if self.defaulted
            && text(&changed, "/metadata/namespace") == self.namespace()
            && let Some(Value::Object(metadata)) = changed.get_mut("metadata")
        {
            metadata.remove("namespace");
        }
        changed
    }

    fn text(&self, pointer: &str) -> &str {
        match self.payload {
            Some(_) => "",
            None => text(&self.object, pointer),
        }
    }

    pub(super) fn group_version(&self) -> (&str, &str) {
        group_version(self.text("/apiVersion"))
    }

    pub(super) fn kind(&self) -> &str {
        self.text("/kind")
    }

    pub(super) fn name(&self) -> &str {
        self.payload
            .as_deref()
            .unwrap_or(self.text("/metadata/name"))
    }

    pub(super) fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    pub(super) fn plural(&self) -> String {
        plural(self.kind())
    }

    pub(super) fn is(&self, named: &ObjectReference) -> bool {
        (self.text("/apiVersion"), self.kind(), self.name())
            == (&named.api_version, &named.kind, &named.name)
            && (self.namespace() == named.namespace || self.defaulted && named.namespace.is_empty())
    }

    pub(super) fn is_same_object(&self, other: &Self) -> bool {
        let is_same = |field| self.text(field) == other.text(field);
        is_same("/apiVersion")
            && is_same("/kind")
            && is_same("/metadata/namespace")
            && is_same("/metadata/name")
    }
}

/// `Kind/namespace/name`, or `Kind/name` outside namespaces.
impl fmt::Display for FileResource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.name() {
            "" => self.text("/metadata/generateName"),
            name => name,
        };
        match self.namespace() {
            _ if self.is_payload() => out.write_str(name),
            "" => write!(out, "{}/{name}", self.kind()),
            namespace => write!(out, "{}/{namespace}/{name}", self.kind()),
        }
    }
}

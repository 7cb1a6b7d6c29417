//! Manifests, and what can be known about their kinds with no cluster to ask.

use std::{fmt, path::PathBuf};

use serde_json::Value;

use crate::k8s::documents::InputError;
use crate::k8s::documents::{self, Document, Origin};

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

/// A Kubernetes object from a file, with its namespace filled in.
#[derive(Clone)]
pub(crate) struct Resource {
    pub(crate) object: Value,
    pub(crate) origin: Origin,
    /// Whether the namespace is ours rather than the file's.
    defaulted: bool,
    /// The file name of a document that is no Kubernetes object, for `evaluation.mode: JSON`.
    payload: Option<String>,
}

impl Resource {
    /// The objects among `documents`. Others, such as a chart's values, are noted and passed over.
    pub(crate) fn all(
        documents: Vec<Document>,
        namespace: &str,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Self>, InputError> {
        let mut resources = Vec::new();
        for Document { value, origin } in documents {
            let resource = Self {
                object: value,
                origin,
                defaulted: false,
                payload: None,
            };
            let lacks =
                |field| InputError(format!("{}: the object has no {field}", resource.origin));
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
            let documents = documents::read_whole(path)?;
            payloads.extend(
                documents
                    .into_iter()
                    .map(|Document { value, origin }| Self {
                        object: value,
                        origin,
                        defaulted: false,
                        payload: Some(name.to_string()),
                    }),
            );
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
        for (pointer, field) in [
            ("/metadata/name", "name"),
            ("/metadata/namespace", "namespace"),
        ] {
            if self
                .object
                .pointer(pointer)
                .is_some_and(|value| !value.is_string() && !value.is_null())
            {
                return Err(InputError(format!(
                    "{}: metadata.{field} must be a string; quote it",
                    self.origin
                )));
            }
        }
        let kind = self.kind();
        if !kind
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        {
            return Err(InputError(format!(
                "{}: {kind:?} cannot be the name of a kind",
                self.origin
            )));
        }
        let is_cluster_wide = CLUSTER_KINDS.contains(&kind)
            || kind
                .strip_prefix("Cluster")
                .is_some_and(|rest| !rest.is_empty());
        if !is_cluster_wide
            && self.namespace().is_empty()
            && let Some(Value::Object(metadata)) = self.object.get_mut("metadata")
        {
            metadata.insert("namespace".to_owned(), namespace.into());
            self.defaulted = true;
        }
        Ok(self)
    }

    /// `changed`, a later state of this object, without a namespace that only we gave it.
    pub(crate) fn as_written(&self, mut changed: Value) -> Value {
        if self.defaulted
            && let Some(Value::Object(metadata)) = changed.get_mut("metadata")
            && metadata
                .get("namespace")
                .is_some_and(|namespace| namespace == self.namespace())
        {
            metadata.remove("namespace");
        }
        changed
    }

    fn text(&self, pointer: &str) -> &str {
        self.object
            .pointer(pointer)
            .filter(|_| !self.is_payload())
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    pub(super) fn group_version(&self) -> (&str, &str) {
        let api_version = self.text("/apiVersion");
        api_version.split_once('/').unwrap_or(("", api_version))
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

    pub(super) fn is_same_object(&self, other: &Self) -> bool {
        [
            "/metadata/name",
            "/metadata/namespace",
            "/kind",
            "/apiVersion",
        ]
        .iter()
        .all(|field| self.text(field) == other.text(field))
    }
}

/// The usual English plural, which is what nearly every kind's resource is called.
pub(super) fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    match kind.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o', 'u']) => format!("{stem}ies"),
        _ if kind == "endpoints" || kind.is_empty() => kind,
        _ if ["s", "x", "ch", "sh"].iter().any(|end| kind.ends_with(end)) => kind + "es",
        _ => kind + "s",
    }
}

/// `Kind/namespace/name`, or `Kind/name` outside namespaces.
impl fmt::Display for Resource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.name().is_empty() {
            self.text("/metadata/generateName")
        } else {
            self.name()
        };
        match self.namespace() {
            _ if self.is_payload() => out.write_str(name),
            "" => write!(out, "{}/{name}", self.kind()),
            namespace => write!(out, "{}/{namespace}/{name}", self.kind()),
        }
    }
}

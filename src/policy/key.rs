//! The kinds of policy document, and the identity of one.

use std::fmt;

use serde_json::Value;

use crate::k8s::pointer::text;

/// A kind of document that holds rules or exemptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum PolicyKind {
    ClusterPolicy,
    Policy,
    PolicyException,
    MutatingPolicy,
    NamespacedMutatingPolicy,
    ValidatingPolicy,
    NamespacedValidatingPolicy,
    /// The PolicyException of policies.kyverno.io.
    CelException,
    ClusterCleanupPolicy,
    CleanupPolicy,
    DeletingPolicy,
    NamespacedDeletingPolicy,
    GeneratingPolicy,
    NamespacedGeneratingPolicy,
    ImageValidatingPolicy,
    NamespacedImageValidatingPolicy,
}

/// What the documents of a kind do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It depends on the rule.
    Any,
    Exempt,
    Mutate,
    Validate,
    Generate,
    Delete,
    VerifyImages,
}

impl PolicyKind {
    pub(crate) const ALL: [Self; 16] = [
        Self::ClusterPolicy,
        Self::Policy,
        Self::PolicyException,
        Self::MutatingPolicy,
        Self::NamespacedMutatingPolicy,
        Self::ValidatingPolicy,
        Self::NamespacedValidatingPolicy,
        Self::CelException,
        Self::GeneratingPolicy,
        Self::NamespacedGeneratingPolicy,
        Self::ClusterCleanupPolicy,
        Self::CleanupPolicy,
        Self::DeletingPolicy,
        Self::NamespacedDeletingPolicy,
        Self::ImageValidatingPolicy,
        Self::NamespacedImageValidatingPolicy,
    ];

    /// The kind of `document`, by its `apiVersion` and `kind`.
    pub(crate) fn of(document: &Value) -> Option<Self> {
        let (group, _) = text(document, "/apiVersion").split_once('/')?;
        let kind = text(document, "/kind");
        Self::ALL
            .into_iter()
            .find(|known| known.group() == group && known.kind() == kind)
    }

    #[rustfmt::skip]
    fn describe(self) -> (&'static str, &'static str, Purpose) {
        use Purpose::*;
        match self {
            Self::ClusterPolicy => ("ClusterPolicy", "clusterpolicies", Any),
            Self::Policy => ("Policy", "policies", Any),
            Self::PolicyException | Self::CelException => ("PolicyException", "policyexceptions", Exempt),
            Self::MutatingPolicy => ("MutatingPolicy", "mutatingpolicies", Mutate),
            Self::NamespacedMutatingPolicy => ("NamespacedMutatingPolicy", "namespacedmutatingpolicies", Mutate),
            Self::ValidatingPolicy => ("ValidatingPolicy", "validatingpolicies", Validate),
            Self::NamespacedValidatingPolicy => ("NamespacedValidatingPolicy", "namespacedvalidatingpolicies", Validate),
            Self::GeneratingPolicy => ("GeneratingPolicy", "generatingpolicies", Generate),
            Self::NamespacedGeneratingPolicy => ("NamespacedGeneratingPolicy", "namespacedgeneratingpolicies", Generate),
            Self::ClusterCleanupPolicy => ("ClusterCleanupPolicy", "clustercleanuppolicies", Delete),
            Self::CleanupPolicy => ("CleanupPolicy", "cleanuppolicies", Delete),
            Self::DeletingPolicy => ("DeletingPolicy", "deletingpolicies", Delete),
            Self::NamespacedDeletingPolicy => ("NamespacedDeletingPolicy", "namespaceddeletingpolicies", Delete),
            Self::ImageValidatingPolicy => ("ImageValidatingPolicy", "imagevalidatingpolicies", VerifyImages),
            Self::NamespacedImageValidatingPolicy => ("NamespacedImageValidatingPolicy", "namespacedimagevalidatingpolicies", VerifyImages),
        }
    }

    /// Whether it is one of the kinds that are written in CEL.
    pub(crate) fn is_cel(self) -> bool {
        !matches!(
            self,
            Self::ClusterPolicy
                | Self::Policy
                | Self::PolicyException
                | Self::ClusterCleanupPolicy
                | Self::CleanupPolicy
        )
    }

    pub(crate) fn group(self) -> &'static str {
        if self.is_cel() {
            "policies.kyverno.io"
        } else {
            "kyverno.io"
        }
    }

    pub(crate) fn kind(self) -> &'static str {
        self.describe().0
    }

    pub(crate) fn plural(self) -> &'static str {
        self.describe().1
    }

    pub(super) fn purpose(self) -> Purpose {
        self.describe().2
    }

    pub(crate) fn is_exception(self) -> bool {
        self.purpose() == Purpose::Exempt
    }

    /// Whether it deletes objects on a schedule.
    pub(crate) fn deletes(self) -> bool {
        self.purpose() == Purpose::Delete
    }

    pub(crate) fn namespaced(self) -> bool {
        matches!(self, Self::Policy | Self::CleanupPolicy)
            || self.is_exception()
            || self.kind().starts_with("Namespaced")
    }
}

/// Identifies a document. Policies run in the order of their keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub(crate) kind: PolicyKind,
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl Key {
    /// Whether `text` is its `NAME` or `NAMESPACE/NAME`, which may follow `KIND/`.
    pub(crate) fn is_named(&self, text: &str) -> bool {
        let own = self.to_string();
        let is_own =
            |(kind, rest): (&str, &str)| rest == own && kind.eq_ignore_ascii_case(self.kind.kind());
        text == own || text.split_once('/').is_some_and(is_own)
    }

    /// A namespaced document that names no namespace is in `default`, as kubectl would put it.
    pub(super) fn of(kind: PolicyKind, document: &Value) -> Self {
        let field = |pointer| Some(text(document, pointer)).filter(|text| !text.is_empty());
        let namespace = || field("/metadata/namespace").unwrap_or("default").to_owned();
        let name = field("/metadata/name").or_else(|| field("/metadata/generateName"));
        Self {
            kind,
            namespace: kind.namespaced().then(namespace),
            name: name.unwrap_or_default().to_owned(),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

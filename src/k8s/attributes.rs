//! The attributes by which admission knows a request.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pointer::text;

/// The groups of the access and token reviews.
pub(crate) const REVIEW_GROUPS: [&str; 2] = ["authorization.k8s.io", "authentication.k8s.io"];

/// An admission operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

impl Operation {
    pub(crate) const ALL: [Self; 4] = [Self::Create, Self::Update, Self::Delete, Self::Connect];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Connect => "CONNECT",
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.as_str() == text)
    }
}

/// All that is known of a request before its body is read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) group: String,
    pub(crate) version: String,
    /// The kind of the parent resource: `Pod` for `pods/exec`.
    pub(crate) kind: String,
    pub(crate) resource: String,
    /// Empty if there is none.
    pub(crate) subresource: String,
    pub(crate) namespace: String,
    pub(crate) operation: Operation,
}

impl Target {
    /// As `namespace`, asks what could match in some namespace.
    pub(crate) const ANY_NAMESPACE: &str = "*";

    /// The create of a Pod.
    pub(crate) fn pod(namespace: &str) -> Self {
        Self {
            group: String::new(),
            version: "v1".to_owned(),
            kind: "Pod".to_owned(),
            resource: "pods".to_owned(),
            subresource: String::new(),
            namespace: namespace.to_owned(),
            operation: Operation::Create,
        }
    }

    /// For the object with this namespace and name. Admission puts a Namespace inside itself.
    pub(crate) fn at(mut self, namespace: &str, name: &str) -> Self {
        let own = if self.is_namespace() { name } else { namespace };
        own.clone_into(&mut self.namespace);
        self
    }

    pub(crate) fn of_object(self, object: &Value) -> Self {
        self.at(
            text(object, "/metadata/namespace"),
            text(object, "/metadata/name"),
        )
    }

    /// Whether namespace globs can be tested only once there is an object.
    pub(crate) fn leaves_namespace_open(&self) -> bool {
        self.is_namespace() || self.namespace == Self::ANY_NAMESPACE
    }

    pub(crate) fn is_namespace(&self) -> bool {
        self.group.is_empty() && self.kind == "Namespace"
    }

    /// The namespace that holds the object. Admission gives a Namespace its own name instead.
    pub(crate) fn object_namespace(&self) -> &str {
        if self.is_namespace() {
            ""
        } else {
            &self.namespace
        }
    }

    /// Access and token reviews are questions sent as writes: they store nothing.
    pub(crate) fn is_review(&self) -> bool {
        REVIEW_GROUPS.contains(&self.group.as_str()) && self.kind.ends_with("Review")
    }
}

/// Whether admission sees every request to this subresource as a CONNECT.
pub(crate) fn connects(group: &str, resource: &str, subresource: &str) -> bool {
    matches!(
        (group, resource, subresource),
        (_, _, "proxy") | ("", "pods", "exec" | "attach" | "portforward")
    )
}

pub(crate) const AUTHENTICATED: &str = "system:authenticated";
pub(crate) const UNAUTHENTICATED: &str = "system:unauthenticated";
pub(crate) const ANONYMOUS: &str = "system:anonymous";

/// Who sent a request, as the API server knows them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct UserInfo {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) username: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) uid: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) groups: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) extra: BTreeMap<String, Vec<String>>,
}

impl UserInfo {
    /// The namespace and name of the service account, if the user is one.
    pub(crate) fn service_account(&self) -> Option<(&str, &str)> {
        service_account(&self.username)
    }
}

/// The server puts everybody in one of these two groups.
pub(crate) fn add_implied_group(username: &str, groups: &mut Vec<String>) {
    let has = |name: &str| groups.iter().any(|group| group == name);
    if username == ANONYMOUS && !has(UNAUTHENTICATED) {
        groups.push(UNAUTHENTICATED.to_owned());
    } else if !has(AUTHENTICATED) && !has(UNAUTHENTICATED) {
        groups.push(AUTHENTICATED.to_owned());
    }
}

const SERVICE_ACCOUNT: &str = "system:serviceaccount:";

pub(crate) fn service_account_username(namespace: &str, name: &str) -> String {
    format!("{SERVICE_ACCOUNT}{namespace}:{name}")
}

/// The groups of every service account in `namespace`, beside `system:authenticated`.
pub(crate) fn service_account_groups(namespace: &str) -> [String; 2] {
    [
        "system:serviceaccounts".to_owned(),
        format!("system:serviceaccounts:{namespace}"),
    ]
}

/// The namespace and name in a service account's username.
pub(crate) fn service_account(username: &str) -> Option<(&str, &str)> {
    let account = username.strip_prefix(SERVICE_ACCOUNT)?;
    account.split_once(':')
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Gvk {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
}

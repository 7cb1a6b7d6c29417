//! Whom a RoleBinding or a ClusterRoleBinding gives a role.

use serde_json::Value;

use super::attributes::UserInfo;
use super::pointer::{items, text};

pub(crate) const API_VERSION: &str = "rbac.authorization.k8s.io/v1";

pub(crate) struct RoleBinding {
    /// Empty for a ClusterRoleBinding.
    pub(crate) namespace: String,
    role: String,
    pub(crate) is_cluster_role: bool,
    pub(crate) users: Vec<String>,
    pub(crate) groups: Vec<String>,
}

impl RoleBinding {
    pub(crate) fn read(object: &Value) -> Self {
        let namespace = text(object, "/metadata/namespace");
        let (mut users, mut groups) = (Vec::new(), Vec::new());
        for subject in items(object, "/subjects") {
            let name = text(subject, "/name");
            match (text(subject, "/kind"), text(subject, "/namespace")) {
                ("Group", _) => groups.push(name.to_owned()),
                ("User", _) => users.push(name.to_owned()),
                (_, "") => users.push(format!("system:serviceaccount:{namespace}:{name}")),
                (_, home) => users.push(format!("system:serviceaccount:{home}:{name}")),
            }
        }
        Self {
            namespace: namespace.to_owned(),
            role: text(object, "/roleRef/name").to_owned(),
            is_cluster_role: text(object, "/roleRef/kind") == "ClusterRole",
            users,
            groups,
        }
    }

    /// As a policy writes it: a Role as `<namespace>:<name>`.
    pub(crate) fn role_name(&self) -> String {
        match self.is_cluster_role {
            true => self.role.clone(),
            false => format!("{}:{}", self.namespace, self.role),
        }
    }

    pub(crate) fn names(&self, user: &UserInfo) -> bool {
        self.users.contains(&user.username) || user.groups.iter().any(|g| self.groups.contains(g))
    }
}

//! The roles that RBAC bindings give a user.

use serde_json::Value;

use super::api::{Api, ApiError};
use crate::engine::Roles;
use crate::k8s::attributes::UserInfo;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};

pub(super) const BINDINGS: &[Collection<'static>] = &[
    Collection::new("rbac.authorization.k8s.io", "v1", "rolebindings"),
    Collection::new("rbac.authorization.k8s.io", "v1", "clusterrolebindings"),
];

#[derive(Default)]
pub(super) struct Bindings(Vec<Binding>);

struct Binding {
    /// Empty for a ClusterRoleBinding.
    namespace: String,
    role: String,
    is_cluster_role: bool,
    users: Vec<String>,
    groups: Vec<String>,
}

impl Bindings {
    pub(super) async fn fetch(api: &Api) -> Result<Self, ApiError> {
        let mut bindings = Vec::new();
        for collection in BINDINGS {
            let mut pages = api.pages(collection.path());
            while let Some(page) = pages.next().await? {
                bindings.extend(page.iter().map(Binding::read));
            }
        }
        Ok(Self(bindings))
    }

    pub(super) fn roles(&self, user: &UserInfo, namespace: &str) -> Roles {
        let (mut roles, mut cluster_roles) = (Vec::new(), Vec::new());
        for binding in self.0.iter().filter(|binding| binding.names(user)) {
            if !binding.is_cluster_role {
                roles.push(format!("{}:{}", binding.namespace, binding.role));
            } else if binding.namespace.is_empty() || binding.namespace == namespace {
                cluster_roles.push(binding.role.clone());
            }
        }
        for names in [&mut roles, &mut cluster_roles] {
            names.sort();
            names.dedup();
        }
        Roles {
            roles,
            cluster_roles,
        }
    }
}

impl Binding {
    fn read(object: &Value) -> Self {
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

    fn names(&self, user: &UserInfo) -> bool {
        self.users.contains(&user.username) || user.groups.iter().any(|g| self.groups.contains(g))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_role_bound_in_a_namespace_counts_only_there() {
        let bind = |namespace: &str, kind: &str, role: &str, subject: Value| {
            Binding::read(&json!({
                "metadata": {"namespace": namespace},
                "roleRef": {"kind": kind, "name": role},
                "subjects": [subject],
            }))
        };
        let bindings = Bindings(vec![
            bind(
                "a",
                "Role",
                "reader",
                json!({"kind": "ServiceAccount", "name": "ci"}),
            ),
            bind(
                "b",
                "Role",
                "other",
                json!({"kind": "ServiceAccount", "name": "ci"}),
            ),
            bind(
                "b",
                "ClusterRole",
                "edit",
                json!({"kind": "Group", "name": "dev"}),
            ),
            bind(
                "",
                "ClusterRole",
                "view",
                json!({"kind": "Group", "name": "dev"}),
            ),
            bind(
                "",
                "ClusterRole",
                "admin",
                json!({"kind": "User", "name": "dev"}),
            ),
        ]);
        let user = UserInfo {
            username: "system:serviceaccount:a:ci".to_owned(),
            groups: vec!["dev".to_owned()],
            ..UserInfo::default()
        };
        assert_eq!(bindings.roles(&user, "b").roles, ["a:reader"]);
        assert_eq!(bindings.roles(&user, "b").cluster_roles, ["edit", "view"]);
        assert_eq!(bindings.roles(&user, "a").cluster_roles, ["view"]);
    }
}

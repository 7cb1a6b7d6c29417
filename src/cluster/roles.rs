//! The roles that RBAC bindings give a user.

use super::api::{Api, ApiError};
use crate::engine::Roles;
use crate::k8s::attributes::UserInfo;
use crate::k8s::collection::Collection;
use crate::k8s::rbac::RoleBinding;

pub(super) const BINDINGS: &[Collection<'static>] = &[
    Collection::new("rbac.authorization.k8s.io", "v1", "rolebindings"),
    Collection::new("rbac.authorization.k8s.io", "v1", "clusterrolebindings"),
];

#[derive(Default)]
pub(super) struct Bindings(Vec<RoleBinding>);

impl Bindings {
    pub(super) async fn fetch(api: &Api) -> Result<Self, ApiError> {
        let mut bindings = Vec::new();
        for collection in BINDINGS {
            let mut pages = api.pages(collection.path());
            while let Some(page) = pages.next().await? {
                bindings.extend(page.iter().map(RoleBinding::read));
            }
        }
        Ok(Self(bindings))
    }

    pub(super) fn roles(&self, user: &UserInfo, namespace: &str) -> Roles {
        let (mut roles, mut cluster_roles) = (Vec::new(), Vec::new());
        for binding in self.0.iter().filter(|binding| binding.names(user)) {
            if !binding.is_cluster_role {
                roles.push(binding.role_name());
            } else if binding.namespace.is_empty() || binding.namespace == namespace {
                cluster_roles.push(binding.role_name());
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_cluster_role_bound_in_a_namespace_counts_only_there() {
        let bind = |namespace: &str, kind: &str, role: &str, subject: Value| {
            RoleBinding::read(&json!({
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

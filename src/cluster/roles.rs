//! The roles that RBAC bindings give a user, and their rules.

use std::sync::Arc;

use serde_json::Value;

use super::api::{Api, ApiError};
use super::cache::{Stale, WatchedCache, object_key};
use super::lookups::ClusterLookups;
use super::owned::{CLUSTER_ROLES, name_prefix};
use crate::engine::Roles;
use crate::k8s::attributes::{AUTHENTICATED, UserInfo, service_account_groups};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::items;
use crate::k8s::rbac::{Permission, RoleBinding};

const ROLES: Collection<'static> = Collection::new(CLUSTER_ROLES.group, "v1", "roles");
/// After our name, in the chart's roles that are not for a tenant's lookups: the one for pull
/// Secrets, and those that Kubernetes fills by Kyverno's labels.
const RESERVED: [&str; 4] = [
    ":pull-secrets",
    ":background-controller",
    ":cleanup-controller",
    ":admission-controller",
];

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

pub(crate) struct RoleRules {
    api: Api,
    cluster_roles: WatchedCache<Arc<Value>>,
    roles: WatchedCache<Arc<Value>>,
}

impl RoleRules {
    pub(super) fn new(api: Api) -> Self {
        Self {
            cluster_roles: WatchedCache::new(api.clone(), &[CLUSTER_ROLES], Stale::ItsEntry, 256),
            roles: WatchedCache::new(api.clone(), &[ROLES], Stale::ItsEntry, 256),
            api,
        }
    }

    /// Null if there is no such role. An empty `namespace` names a ClusterRole.
    pub(crate) async fn of(&self, namespace: &str, name: &str) -> Result<Arc<Value>, ApiError> {
        let (cache, collection) = match namespace {
            "" => (&self.cluster_roles, CLUSTER_ROLES),
            _ => (&self.roles, ROLES.within(namespace)),
        };
        let fetch = async {
            let role = Box::pin(self.api.find::<Value>(&collection.item(name))).await?;
            let rules = role.map(|role| Value::from(items(&role, "/rules")));
            Ok(Arc::new(rules.unwrap_or_default()))
        };
        cache.get(&object_key(namespace, name), fetch).await
    }

    pub(crate) async fn of_binding(&self, binding: &RoleBinding) -> Result<Arc<Value>, ApiError> {
        let namespace = if binding.is_cluster_role {
            ""
        } else {
            &binding.namespace
        };
        self.of(namespace, &binding.role).await
    }
}

impl ClusterLookups {
    /// Those that grant anything in `namespace`.
    pub(crate) async fn bindings_in(&self, namespace: &str) -> Result<Vec<RoleBinding>, ApiError> {
        let all = self.bindings().await?;
        let applies = |it: &&RoleBinding| it.namespace.is_empty() || it.namespace == namespace;
        Ok(all.0.iter().filter(applies).cloned().collect())
    }

    /// Whether the installation in `home` has `read` only by way of a reserved role.
    pub(super) async fn is_only_reserved(
        &self,
        home: &str,
        read: &Permission,
    ) -> Result<bool, ApiError> {
        let reserved = RESERVED.map(|suffix| name_prefix(home) + suffix);
        let mut is_reserved = false;
        for name in &reserved {
            is_reserved |= read.is_in(Some(&*self.roles.of("", name).await?));
        }
        if !is_reserved || read.is_in(Some(&*self.roles.of("", "view").await?)) {
            return Ok(false);
        }
        let own = UserInfo {
            username: format!("system:serviceaccount:{home}:kubegate"),
            groups: [
                &service_account_groups(home)[..],
                &[AUTHENTICATED.to_owned()],
            ]
            .concat(),
            ..UserInfo::default()
        };
        let mut is_granted = false;
        for binding in self.bindings_in(&read.namespace).await? {
            if binding.names(&own) && read.is_in(Some(&*self.roles.of_binding(&binding).await?)) {
                if !reserved.contains(&binding.role) {
                    return Ok(false);
                }
                is_granted = true;
            }
        }
        Ok(is_granted)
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

//! Whom a binding gives a role, and what a role allows.

use std::fmt;

use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::Value;

use super::attributes::UserInfo;
use super::collection::ResourcePath;
use super::pointer::{items, text};
use crate::k8s::attributes::service_account_username;

pub(crate) const API_VERSION: &str = "rbac.authorization.k8s.io/v1";

#[derive(Clone)]
pub(crate) struct RoleBinding {
    /// Empty for a ClusterRoleBinding.
    pub(crate) namespace: String,
    pub(crate) role: String,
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
                (_, "") => users.push(service_account_username(namespace, name)),
                (_, home) => users.push(service_account_username(home, name)),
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

/// The `resourceAttributes` of an access review. An empty namespace or name means all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub(crate) struct Permission {
    pub(crate) group: String,
    pub(crate) resource: String,
    pub(crate) subresource: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) verb: String,
}

impl Permission {
    /// `resource` may have a subresource, as in `pods/log`.
    pub(crate) fn new(verb: &str, group: &str, resource: &str, namespace: &str) -> Self {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        Self {
            group: group.to_owned(),
            resource: resource.to_owned(),
            subresource: subresource.to_owned(),
            namespace: namespace.to_owned(),
            name: String::new(),
            verb: verb.to_owned(),
        }
    }

    pub(crate) fn named(self, name: &str) -> Self {
        let name = name.to_owned();
        Self { name, ..self }
    }

    pub(crate) fn of_subresource(self, subresource: &str) -> Self {
        let subresource = subresource.to_owned();
        Self {
            subresource,
            ..self
        }
    }

    pub(crate) fn with_verb(&self, verb: &str) -> Self {
        let verb = verb.to_owned();
        Self {
            verb,
            ..self.clone()
        }
    }

    /// What a GET of `path` needs. `None` outside the resource API.
    pub(crate) fn to_read(path: &str) -> Option<Self> {
        let path = percent_decode_str(path.split('?').next()?).decode_utf8_lossy();
        let segments = Vec::from_iter(path.split('/').filter(|it| !it.is_empty()));
        let ResourcePath {
            collection,
            name,
            subresource,
            ..
        } = ResourcePath::of(&segments)?;
        // RBAC puts a Namespace inside itself.
        let namespace = match (collection.resource, collection.namespace) {
            ("namespaces", "") => name,
            (_, namespace) => namespace,
        };
        let verb = if name.is_empty() { "list" } else { "get" };
        let on = Self::new(verb, collection.group, collection.resource, namespace);
        Some(on.named(name).of_subresource(subresource))
    }

    /// As a role writes it.
    pub(crate) fn whole_resource(&self) -> String {
        match self.subresource.as_str() {
            "" => self.resource.clone(),
            subresource => format!("{}/{subresource}", self.resource),
        }
    }

    /// Whether a role's `rules` allow it.
    pub(crate) fn is_in(&self, rules: Option<&Value>) -> bool {
        let (whole, of_any) = (self.whole_resource(), format!("*/{}", self.subresource));
        rules.into_iter().flat_map(|it| items(it, "")).any(|rule| {
            let has = |list, wanted: &[&str]| texts(rule, list).any(|it| wanted.contains(&it));
            has("/verbs", &["*", &self.verb])
                && has("/apiGroups", &["*", &self.group])
                && has("/resources", &["*", &whole, &of_any])
                && (items(rule, "/resourceNames").is_empty()
                    || has("/resourceNames", &[&self.name]))
        })
    }

    /// All that a role's `rules` allow in `namespace`. Wildcards stay as they are.
    pub(crate) fn each_in<'r>(rules: &'r Value, namespace: &'r str) -> impl Iterator<Item = Self> {
        items(rules, "").iter().flat_map(move |rule| {
            let any = items(rule, "/resourceNames").is_empty().then_some("");
            let resources = texts(rule, "/apiGroups").flat_map(move |group| {
                texts(rule, "/resources").map(move |it| Self::new("", group, it, namespace))
            });
            resources
                .flat_map(move |on| texts(rule, "/verbs").map(move |verb| on.with_verb(verb)))
                .flat_map(move |on| {
                    texts(rule, "/resourceNames")
                        .chain(any)
                        .map(move |name| on.clone().named(name))
                })
        })
    }
}

fn texts<'r>(rule: &'r Value, list: &'static str) -> impl Iterator<Item = &'r str> {
    items(rule, list).iter().filter_map(Value::as_str)
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        for (joint, part) in [
            (".", &self.group),
            ("/", &self.subresource),
            (" ", &self.name),
            (" in ", &self.namespace),
        ] {
            if !part.is_empty() {
                write!(f, "{joint}{part}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_and_a_role_come_to_the_same_permissions() {
        let rules = json!([
            {"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["s"], "verbs": ["get", "list"]},
            {"apiGroups": ["*"], "resources": ["*/scale"], "verbs": ["*"]},
        ]);
        for (path, shown, is_allowed) in [
            (
                "api/v1/namespaces/a/%73ecrets/s?x=/y",
                "get secrets s in a",
                true,
            ),
            ("/api/v1/namespaces/a/secrets/", "list secrets in a", false),
            ("/api/v1/namespaces/a", "get namespaces a in a", false),
            (
                "/apis/apps/v1/namespaces/a/deployments/d/scale",
                "get deployments.apps/scale d in a",
                true,
            ),
        ] {
            let read = Permission::to_read(path).unwrap();
            assert_eq!(
                (&*read.to_string(), read.is_in(Some(&rules))),
                (shown, is_allowed)
            );
        }
        assert_eq!(Permission::to_read("/apis/apps/v1"), None);
        let all = Vec::from_iter(Permission::each_in(&rules, "a").map(|it| it.to_string()));
        assert_eq!(
            all,
            [
                "get secrets s in a",
                "list secrets s in a",
                "* *.*/scale in a"
            ]
        );
    }
}

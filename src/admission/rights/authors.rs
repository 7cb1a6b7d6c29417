//! Holds a namespaced policy to what its author could do without it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::records::{self, Record};
use super::{CONCURRENT_REVIEWS, Rights, forbidden};
use crate::cluster::api::ApiError;
use crate::cluster::owned::{CLUSTER_ROLES, name_prefix};
use crate::k8s::attributes::{AUTHENTICATED, UserInfo, service_account, service_account_groups};
use crate::k8s::pointer::text;
use crate::k8s::rbac::{Permission, RoleBinding};
use crate::policy::Key;

const LIFETIME: Duration = Duration::from_secs(2);
/// The proxy records an author once the policy is stored, so the watch can bring the policy first.
const RECORD_LAG: Duration = Duration::from_millis(600);
const POLL: Duration = Duration::from_millis(50);
const MAX_SUBJECTS: usize = 256;
/// Each costs an access review.
const MAX_GRANTED: usize = 1024;
/// The roles of controllers that may write any object, or any policy, and compose none.
const CONTROLLER_ROLES: [&str; 6] = [
    "system:controller:",
    "system:kube-controller-manager",
    "kyverno:admission-controller",
    "kyverno:background-controller",
    "kyverno:cleanup-controller",
    "kyverno:reports-controller",
];

/// Who wrote a namespaced policy, or else everybody who could have.
#[derive(Clone)]
pub(crate) struct Authors {
    pub(super) policy: Key,
    users: Vec<Arc<UserInfo>>,
    is_known: bool,
}

impl Authors {
    pub(super) fn known(policy: &Key, author: Arc<UserInfo>) -> Self {
        Self {
            policy: policy.clone(),
            users: vec![author],
            is_known: true,
        }
    }

    pub(crate) fn author(&self) -> Option<&Arc<UserInfo>> {
        self.users.first().filter(|_| self.is_known)
    }

    fn refusal(&self, user: &UserInfo, action: &str) -> ApiError {
        let name = match (user.username.as_str(), user.groups.first()) {
            ("", Some(group)) => format!("the group {group}"),
            (name, _) => name.to_owned(),
        };
        match self.is_known {
            true => forbidden(format!(
                "a namespaced policy may do only what its author may, and {name} may not {action}"
            )),
            false => self.unknown(&format!(
                "{name}, who could have written it, may not {action}"
            )),
        }
    }

    fn unknown(&self, obstacle: &str) -> ApiError {
        let Key { kind, name, .. } = &self.policy;
        let namespace = self.policy.namespace.as_deref().unwrap_or_default();
        forbidden(format!(
            "kubegate did not see who wrote this policy, and {obstacle}. Write the policy through \
             kubegate, or make it yours there with `kubectl annotate --overwrite --namespace \
             {namespace} {}.{} {name} {}=\"$(date)\"`",
            kind.plural(),
            kind.group(),
            records::ADOPTED
        ))
    }
}

impl Rights {
    /// `None` for a policy that is the operator's: a cluster-wide one, or one from a file.
    pub(crate) async fn authors(&self, key: &Key) -> Result<Option<Authors>, ApiError> {
        if key.namespace.is_none() || self.policies.is_from_file(key) {
            return Ok(None);
        }
        let gone = || forbidden(format!("the policy {key} has been deleted"));
        let (_, stored) = self.policies.stored_policy(key).ok_or_else(gone)?;
        if let Some(authors) = self.authors.get(&stored.version) {
            return Ok(Some(authors));
        }
        let (api, home) = (&self.cluster.api, self.namespace.as_str());
        let record = Record {
            api,
            home,
            key,
            version: &stored.version,
        };
        let authors = loop {
            match record.read().await? {
                (Some(author), _) => break Authors::known(key, author),
                _ if stored.loaded.elapsed() < RECORD_LAG => tokio::time::sleep(POLL).await,
                (None, earlier) => break self.possible_authors(&record, earlier).await?,
            }
        };
        (self.authors).insert(stored.version.clone(), authors.clone(), LIFETIME);
        Ok(Some(authors))
    }

    /// The subjects whose bindings let them write the policy. Those of its namespace are remembered
    /// from the first look, or an author could drop out of them by deleting their own binding.
    async fn possible_authors(
        &self,
        record: &Record<'_>,
        earlier: Option<Vec<Arc<UserInfo>>>,
    ) -> Result<Authors, ApiError> {
        let (key, lookups) = (record.key, &self.cluster.lookups);
        let namespace = key.namespace.as_deref().unwrap_or_default();
        let write =
            Permission::new("", key.kind.group(), key.kind.plural(), namespace).named(&key.name);
        let writes = ["create", "update", "patch"].map(|verb| write.with_verb(verb));
        let own_roles = format!("{}:", name_prefix(&self.namespace));
        let (mut local, mut global) = (Vec::new(), Vec::new());
        for binding in lookups.bindings_in(namespace).await? {
            let starts = |prefix: &str| binding.role.starts_with(prefix);
            let is_global = binding.namespace.is_empty();
            if is_global && (CONTROLLER_ROLES.into_iter().any(starts) || starts(&own_roles)) {
                continue;
            }
            let rules = lookups.roles.of_binding(&binding).await?;
            if writes.iter().any(|write| write.is_in(Some(&rules))) {
                if is_global { &mut global } else { &mut local }.extend(subjects(&binding));
            }
        }
        let mut authors = Authors {
            policy: key.clone(),
            users: Vec::new(),
            is_known: false,
        };
        if local.len() + global.len() > MAX_SUBJECTS {
            return Err(authors.unknown(&format!("more than {MAX_SUBJECTS} subjects could have")));
        }
        if earlier.is_none() {
            record.write_possible(&local).await?;
        }
        for user in local
            .into_iter()
            .chain(earlier.into_iter().flatten())
            .chain(global)
        {
            if !authors.users.contains(&user) {
                authors.users.push(user);
            }
        }
        Ok(authors)
    }

    pub(crate) async fn require(
        &self,
        authors: &Authors,
        permission: &Permission,
    ) -> Result<(), ApiError> {
        for user in &authors.users {
            if !self.may(user, permission).await? {
                return Err(authors.refusal(user, &permission.to_string()));
            }
        }
        Ok(())
    }

    /// Whether any right of the user's has the same effect.
    async fn may(&self, user: &Arc<UserInfo>, permission: &Permission) -> Result<bool, ApiError> {
        let verbs: &[&str] = match permission.verb.as_str() {
            "update" | "patch" => &["update", "patch"],
            "get" => &["get", "list"],
            verb => &[verb],
        };
        // The answer for every name serves the next object too.
        for name in BTreeSet::from(["", &permission.name]) {
            for verb in verbs {
                if self
                    .is_allowed(user, permission.with_verb(verb).named(name))
                    .await?
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The API server lets nobody grant more than they hold, but it asks that about us.
    pub(crate) async fn require_grantable(
        &self,
        authors: &Authors,
        resource: &str,
        object: &Value,
    ) -> Result<(), ApiError> {
        let Some(author) = authors.author() else {
            // Whoever deleted their binding before our first look could otherwise get it back.
            return Err(authors.unknown(&format!("it writes {resource}")));
        };
        let namespace = authors.policy.namespace.as_deref().unwrap_or_default();
        let on = |verb, resource| Permission::new(verb, CLUSTER_ROLES.group, resource, namespace);
        let binding = RoleBinding {
            namespace: namespace.to_owned(),
            ..RoleBinding::read(object)
        };
        let is_binding = resource == "rolebindings";
        let waiver = match (is_binding, binding.is_cluster_role) {
            (true, true) => on("bind", "clusterroles").named(&binding.role),
            (true, false) => on("bind", "roles").named(&binding.role),
            (false, _) => on("escalate", "roles").named(text(object, "/metadata/name")),
        };
        if self.may(author, &waiver).await? {
            return Ok(());
        }
        let lookups = &self.cluster.lookups;
        let rules = if is_binding {
            let is_held = |own: &RoleBinding| {
                own.role_name() == binding.role_name()
                    && own.is_cluster_role == binding.is_cluster_role
                    && own.names(author)
            };
            if lookups.bindings_in(namespace).await?.iter().any(is_held) {
                return Ok(());
            }
            lookups.roles.of_binding(&binding).await?
        } else {
            Arc::new(object.get("rules").cloned().unwrap_or_default())
        };
        let granted = Vec::from_iter(Permission::each_in(&rules, namespace).take(MAX_GRANTED + 1));
        // A role that is missing may yet be made, with any rules.
        if is_binding && rules.is_null() || granted.len() > MAX_GRANTED {
            return Err(authors.refusal(author, &waiver.to_string()));
        }
        let waiver = &waiver;
        let reviews = stream::iter(granted).map(|permission| async move {
            match self.is_allowed(author, permission.clone()).await? {
                true => Ok(()),
                false => Err(authors.refusal(author, &format!("{waiver}, nor {permission}"))),
            }
        });
        reviews.buffered(CONCURRENT_REVIEWS).try_collect().await
    }
}

/// Each with no more rights than every user for whom it stands.
fn subjects(binding: &RoleBinding) -> impl Iterator<Item = Arc<UserInfo>> {
    let users = binding.users.iter().map(|name| {
        let groups = service_account(name).map(|(namespace, _)| service_account_groups(namespace));
        (name.clone(), Vec::from_iter(groups.into_iter().flatten()))
    });
    let groups = (binding.groups.iter()).map(|name| (String::new(), vec![name.clone()]));
    users.chain(groups).map(|(username, mut groups)| {
        groups.push(AUTHENTICATED.to_owned());
        Arc::new(UserInfo {
            username,
            groups,
            ..UserInfo::default()
        })
    })
}

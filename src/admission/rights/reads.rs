//! Asks whether the author of a namespaced background rule may make a call, before it is made.
//! Afterwards is too late: the answer may have shaped a result, or left in a service call.

use serde_json::Value;

use super::Rights;
use crate::cluster::api::ApiError;
use crate::cluster::discovery::DEFINITIONS;
use crate::cluster::lookups::wait;
use crate::engine::LookupError;
use crate::k8s::rbac::Permission;
use crate::policy::Key;

#[derive(Clone, Copy)]
pub(crate) struct AuthorCheck<'a> {
    /// A plan has none, since it reads with the rights of the person who asks for it.
    pub(crate) rights: Option<&'a Rights>,
    pub(crate) policy: &'a Key,
    pub(crate) rule: &'a str,
}

impl AuthorCheck<'_> {
    /// A POST if there is a body.
    pub(crate) fn api_call(self, path: &str, body: Option<&Value>) -> Result<(), LookupError> {
        self.require(needed(self.policy, path, body.is_some()))
    }

    /// It can carry the trigger away.
    pub(crate) fn service_call(self) -> Result<(), LookupError> {
        self.require(None)
    }

    fn require(self, permission: Option<Permission>) -> Result<(), LookupError> {
        let Some(rights) = self.rights.filter(|_| self.policy.namespace.is_some()) else {
            return Ok(());
        };
        wait(rights.require_reads(self.policy, self.rule, Vec::from_iter(permission)))
            .map_err(|error| LookupError::OutsideNamespace(error.to_string()))
    }
}

/// `None` for discovery, and for what the engine reads for itself, to match and to merge.
pub(crate) fn needed(policy: &Key, path: &str, is_post: bool) -> Option<Permission> {
    let read = Permission::to_read(path).filter(|it| it.group != "authorization.k8s.io")?;
    if is_post {
        return Some(read.with_verb("create"));
    }
    let is_own_namespace =
        read.resource == "namespaces" && Some(&read.name) == policy.namespace.as_ref();
    (!is_own_namespace && read.group != DEFINITIONS.group).then_some(read)
}

impl Rights {
    /// Refuses a namespaced policy whose author may not read the rule's triggers, or lacks one of these.
    pub(crate) async fn require_reads(
        &self,
        policy: &Key,
        rule: &str,
        permissions: Vec<Permission>,
    ) -> Result<(), ApiError> {
        let Some(authors) = self.authors(policy).await? else {
            return Ok(());
        };
        if !policy.kind.deletes() {
            self.require_triggers(&authors, rule).await?;
        }
        for permission in &permissions {
            self.require(&authors, permission).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::PolicyKind;

    #[test]
    fn a_get_takes_the_right_to_read_and_a_post_the_right_to_create() {
        let key = Key {
            kind: PolicyKind::Policy,
            namespace: Some("a".to_owned()),
            name: "p".to_owned(),
        };
        for (rest, is_post, expected) in [
            ("", false, None),
            ("/secrets/s", false, Some("get secrets s in a")),
            (
                "/serviceaccounts/s/token",
                true,
                Some("create serviceaccounts/token s in a"),
            ),
        ] {
            let found = needed(&key, &format!("/api/v1/namespaces/a{rest}"), is_post);
            assert_eq!(found.map(|it| it.to_string()).as_deref(), expected);
        }
    }
}

//! The one way in which a policy changes an object. It holds a namespaced policy to its namespace
//! and to its author's rights, and has the other policies judge the write.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::{Method, Request, header};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::admission::policies::kind_served_as;
pub(crate) use crate::admission::rights::MANAGERS;
use crate::admission::rights::{
    APPLY_MANAGER, Authors, BackgroundWriter, BackgroundWrites, MANAGER, Rights, forbidden, needs,
    reads,
};
use crate::cluster::api::{self, ApiError};
use crate::cluster::owned::{CLUSTER_ROLES, may_be_ours, name_prefix};
use crate::k8s::attributes::{
    AUTHENTICATED, UserInfo, service_account_groups, service_account_username,
};
use crate::k8s::collection::{Collection, escape};
use crate::k8s::pointer::text;
use crate::k8s::rbac::Permission;
use crate::k8s::reference::{ObjectReference, is_one_segment};
use crate::k8s::support::locked;
use crate::k8s::{admission, yaml};
use crate::policy::{Key, ttl};

/// Whom rules see when a namespaced policy of an unknown author writes.
const UNKNOWN_AUTHOR: &str = "kubegate:unknown-author";
/// Judging may take 30 s for lookups.
const DEADLINE: Duration = Duration::from_secs(45);

/// On whose behalf a write is made.
#[derive(Clone, Copy)]
pub(crate) struct Cause<'a> {
    /// `None` for the TTL label. The policy may have been deleted.
    pub(crate) policy: Option<&'a Key>,
    pub(crate) rule: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Create,
    Update,
    Delete,
}

/// A write that a dry run left out.
pub(crate) struct PlannedWrite {
    pub(crate) policy: Option<Key>,
    pub(crate) rule: String,
    pub(crate) verb: Verb,
    pub(crate) object: ObjectReference,
}

pub(crate) struct Writer(Mode);

enum Mode {
    Live(BackgroundWrites, Arc<Rights>),
    /// Sends nothing, and knows no authors.
    DryRun(Mutex<Vec<PlannedWrite>>),
}

struct Write<'a> {
    cause: Cause<'a>,
    verb: Verb,
    collection: Collection<'a>,
    subresource: &'a str,
    object: &'a Value,
}

impl Writer {
    pub(crate) fn new(pipeline: BackgroundWrites, rights: Arc<Rights>) -> Self {
        Self(Mode::Live(pipeline, rights))
    }

    pub(crate) fn dry_run() -> Self {
        Self(Mode::DryRun(Mutex::default()))
    }

    pub(crate) fn rights(&self) -> Option<&Rights> {
        match &self.0 {
            Mode::Live(_, rights) => Some(rights),
            Mode::DryRun(_) => None,
        }
    }

    pub(crate) fn take_planned(&self) -> Vec<PlannedWrite> {
        match &self.0 {
            Mode::Live(..) => Vec::new(),
            Mode::DryRun(planned) => std::mem::take(&mut locked(planned)),
        }
    }

    /// Refuses a namespaced policy whose author may not read the rule's triggers, or GET one of the
    /// API `paths` that it read.
    pub(crate) async fn check_reads(
        &self,
        cause: Cause<'_>,
        paths: &[String],
    ) -> Result<(), ApiError> {
        let (Mode::Live(_, rights), Some(key)) = (&self.0, cause.policy) else {
            return Ok(());
        };
        let needed = paths.iter().filter_map(|it| reads::needed(key, it, false));
        let needed = Vec::from_iter(needed);
        rights.require_reads(key, cause.rule, needed).await
    }

    /// `collection` is within the object's namespace, here and below.
    pub(crate) async fn create(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        object: &Value,
    ) -> Result<Value, ApiError> {
        let write = Write {
            cause,
            verb: Verb::Create,
            collection,
            subresource: "",
            object,
        };
        let path = format!("{}?fieldManager={MANAGER}", collection.path());
        self.send(write, Method::POST, &path, object.to_string())
            .await
    }

    /// `object` has the uid and the resourceVersion that were read.
    pub(crate) async fn update(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        subresource: &str,
        object: &Value,
    ) -> Result<Value, ApiError> {
        let write = Write {
            cause,
            verb: Verb::Update,
            collection,
            subresource,
            object,
        };
        let slash = if subresource.is_empty() { "" } else { "/" };
        let path = format!(
            "{}{slash}{}?fieldManager={MANAGER}",
            write.item(),
            escape(subresource)
        );
        self.send(write, Method::PUT, &path, object.to_string())
            .await
    }

    /// A forced server-side apply. `object` has a uid if it exists.
    pub(crate) async fn apply(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        object: &Value,
    ) -> Result<Value, ApiError> {
        let exists = !text(object, "/metadata/uid").is_empty();
        let verb = if exists { Verb::Update } else { Verb::Create };
        let write = Write {
            cause,
            verb,
            collection,
            subresource: "",
            object,
        };
        let path = format!("{}?fieldManager={APPLY_MANAGER}&force=true", write.item());
        self.send(write, Method::PATCH, &path, yaml::as_json(object))
            .await
    }

    /// Deletes `object` only if it is still as it was read. One that is gone is no error.
    pub(crate) async fn delete(
        &self,
        cause: Cause<'_>,
        collection: Collection<'_>,
        object: &Value,
        propagation: Option<&str>,
    ) -> Result<(), ApiError> {
        let write = Write {
            cause,
            verb: Verb::Delete,
            collection,
            subresource: "",
            object,
        };
        let options = json!({"propagationPolicy": propagation, "preconditions": {
            "uid": text(object, "/metadata/uid"),
            "resourceVersion": text(object, "/metadata/resourceVersion"),
        }});
        let path = write.item();
        match self
            .send(write, Method::DELETE, &path, options.to_string())
            .await
        {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    async fn send(
        &self,
        write: Write<'_>,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<Value, ApiError> {
        write.confine(&method)?;
        let Write {
            cause,
            verb,
            object,
            ..
        } = write;
        let (pipeline, rights) = match &self.0 {
            Mode::Live(pipeline, rights) => (pipeline.clone(), rights),
            Mode::DryRun(planned) => {
                locked(planned).push(PlannedWrite {
                    policy: cause.policy.cloned(),
                    rule: cause.rule.to_owned(),
                    verb,
                    object: ObjectReference::to(object),
                });
                return Ok(object.clone());
            }
        };
        write.check_pause(rights)?;
        let writer = write.authorize(rights, &method).boxed().await?;
        let content_type = match method {
            Method::PATCH => "application/apply-patch+yaml",
            _ => "application/json",
        };
        let request = (Request::builder().method(method).uri(path))
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, content_type)
            .header(header::USER_AGENT, api::USER_AGENT)
            .body(Bytes::from(body))
            .map_err(|error| ApiError::Unreadable {
                path: path.to_owned(),
                cause: error.to_string(),
            })?;
        let late = |_| ApiError::Unreachable(format!("no answer within {DEADLINE:?}"));
        let sent = tokio::time::timeout(DEADLINE, pipeline.oneshot((request, writer)).boxed());
        let response = sent.await.map_err(late)??;
        api::read_reply(path, &response).map_err(|error| needs::with_advice(error, cause.policy))
    }
}

impl Write<'_> {
    fn name(&self) -> &str {
        text(self.object, "/metadata/name")
    }

    fn item(&self) -> String {
        self.collection.item(self.name())
    }

    /// Checks the path that will be sent.
    fn confine(&self, method: &Method) -> Result<(), ApiError> {
        let Collection {
            group,
            resource,
            namespace,
            ..
        } = self.collection;
        let is_addressed = (method == Method::POST || is_one_segment(self.name()))
            && [namespace, self.subresource]
                .iter()
                .all(|it| it.is_empty() || is_one_segment(it));
        let holds_rules = kind_served_as(group, resource).is_some_and(|kind| !kind.is_exception());
        let own = self.cause.policy.and_then(|key| key.namespace.as_deref());
        Err(forbidden(match own {
            _ if !is_addressed => format!(
                "{namespace:?} and {:?} are not the namespace and name of one object",
                self.name()
            ),
            Some(own) if own != namespace => {
                format!("a namespaced policy may write only in its own namespace, {own}")
            }
            // We would pass for the author of the new one.
            Some(_) if holds_rules && self.verb != Verb::Delete => {
                "a namespaced policy may not write a policy".to_owned()
            }
            _ => return Ok(()),
        }))
    }

    /// Its callers try again, as after any failure that may pass.
    fn check_pause(&self, rights: &Rights) -> Result<(), ApiError> {
        let namespace = match (self.collection.group, self.collection.resource) {
            ("", "namespaces") => self.name(),
            _ => self.collection.namespace,
        };
        let snapshot = rights.policies.current();
        let pause = (snapshot.as_ref()).and_then(|it| it.pause_of(self.cause.policy, namespace));
        pause.map_or(Ok(()), |pause| {
            let message = format!("it waits, since enforcement is {pause}");
            Err(ApiError::Refused { code: 503, message })
        })
    }

    async fn authorize(
        &self,
        rights: &Rights,
        method: &Method,
    ) -> Result<BackgroundWriter, ApiError> {
        let Collection { namespace, .. } = self.collection;
        // The pause, the keys and the records of authors are among these.
        // So are the native policies, which hold the verified images.
        let is_native = self.collection.group == admission::GROUP
            && (self.name()).starts_with(&format!("{}.", name_prefix(&rights.namespace)));
        if namespace == rights.namespace && may_be_ours(self.name()) || is_native {
            return Err(forbidden(format!(
                "a policy may not write kubegate's own {}",
                self.name()
            )));
        }
        let (user, authors) = match self.cause.policy {
            Some(key) if self.is_left_behind(key, rights) => (unknown_author(), None),
            Some(key) => match rights.authors(key).await? {
                Some(authors) => {
                    self.require_of(&authors, rights, method).await?;
                    (
                        authors.author().cloned().unwrap_or_else(unknown_author),
                        Some(authors),
                    )
                }
                None => (self.controller(), None),
            },
            None => (self.controller(), None),
        };
        Ok(BackgroundWriter { user, authors })
    }

    /// Whether it deletes what a namespaced policy generated, now that the policy and its author are gone.
    fn is_left_behind(&self, key: &Key, rights: &Rights) -> bool {
        self.verb == Verb::Delete
            && key.namespace.is_some()
            && !key.kind.deletes()
            && !rights.is_in_force(key)
    }

    async fn require_of(
        &self,
        authors: &Authors,
        rights: &Rights,
        method: &Method,
    ) -> Result<(), ApiError> {
        let Collection {
            group,
            resource,
            namespace,
            ..
        } = self.collection;
        let on = |verb| {
            Permission::new(verb, group, resource, namespace).of_subresource(self.subresource)
        };
        if self.verb == Verb::Delete {
            return rights
                .require(authors, &on("delete").named(self.name()))
                .await;
        }
        rights.require_triggers(authors, self.cause.rule).await?;
        if self.verb == Verb::Create {
            rights.require(authors, &on("create")).await?;
        }
        // An apply changes an object that has come since the read.
        if method != Method::POST {
            rights
                .require(authors, &on("update").named(self.name()))
                .await?;
        }
        // The guard of this label sees our credential, and not the author's.
        if self.verb == Verb::Update && ttl::label(self.object).is_some() {
            let delete = Permission::new("delete", group, resource, namespace);
            rights.require(authors, &delete.named(self.name())).await?;
        }
        if group == CLUSTER_ROLES.group {
            rights
                .require_grantable(authors, resource, self.object)
                .await?;
        }
        Ok(())
    }

    /// Users' policies already exempt this name where they mean to let generated objects pass.
    fn controller(&self) -> Arc<UserInfo> {
        let controller = needs::controller(self.cause.policy);
        user(
            service_account_username("kyverno", &format!("kyverno-{controller}")),
            &service_account_groups("kyverno"),
        )
    }
}

fn unknown_author() -> Arc<UserInfo> {
    user(UNKNOWN_AUTHOR.to_owned(), &[])
}

fn user(username: String, groups: &[String]) -> Arc<UserInfo> {
    let groups = [groups, &[AUTHENTICATED.to_owned()]].concat();
    Arc::new(UserInfo {
        username,
        groups,
        ..UserInfo::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::PolicyKind;

    #[tokio::test]
    async fn a_namespaced_policy_writes_one_object_of_its_own_namespace() {
        let key = Key {
            kind: PolicyKind::Policy,
            namespace: Some("team".to_owned()),
            name: "p".to_owned(),
        };
        let cause = Cause {
            policy: Some(&key),
            rule: "r",
        };
        let writer = Writer::dry_run();
        for (group, resource, namespace, name, refusal) in [
            ("", "secrets", "team", "s", ""),
            ("", "secrets", "other", "s", "only in its own namespace"),
            ("", "namespaces", "", "team", "only in its own namespace"),
            ("", "secrets", "team", "", "of one object"),
            ("", "secrets", "team", "..", "of one object"),
            (
                "",
                "secrets",
                "team",
                "../../other/secrets/s",
                "of one object",
            ),
            (
                "kyverno.io",
                "policies",
                "team",
                "p",
                "may not write a policy",
            ),
        ] {
            let collection = Collection::new(group, "v1", resource).within(namespace);
            let object = json!({"metadata": {"name": name, "uid": "1"}});
            match writer.update(cause, collection, "", &object).await {
                Ok(_) => assert_eq!(refusal, ""),
                Err(error) => assert!(
                    !refusal.is_empty() && error.to_string().contains(refusal),
                    "{error}"
                ),
            }
        }
        assert_eq!(writer.take_planned().len(), 1);
    }
}

//! Whether kubegate, and the author of a namespaced policy, may do what its background rules do.

mod authors;
pub(crate) mod needs;
pub(crate) mod reads;
pub(crate) mod records;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, Response};
use serde_json::Value;
use tokio::sync::OnceCell;
use tower::util::BoxCloneSyncService;

use super::expiring_cache::ExpiringCache;
use super::policies::Policies;
use crate::cluster::api::ApiError;
use crate::cluster::owned::CLUSTER_ROLES;
use crate::cluster::{Cluster, access};
use crate::k8s::attributes::UserInfo;
use crate::k8s::pointer::text;
use crate::k8s::rbac::Permission;
use crate::policy::{Key, Phase, Policy};
pub(crate) use authors::Authors;
use needs::Need;

/// The field manager of every background write but an apply.
pub(crate) const MANAGER: &str = "kubegate-background";
/// Kyverno's, so that a field which it applied goes once the rule no longer has it.
pub(crate) const APPLY_MANAGER: &str = "kyverno-generate";
pub(crate) const MANAGERS: [&str; 2] = [MANAGER, APPLY_MANAGER];
const CONCURRENT_REVIEWS: usize = 8;
/// How long an author's right may be used after it is taken away.
const GRANT_LIFETIME: Duration = Duration::from_secs(5);
/// The time that the server's authorizer may take to see a new binding.
const AUTHORIZER_LAG: Duration = Duration::from_millis(300);

/// On whose behalf kubegate makes a write that the policies are to judge.
pub(crate) struct BackgroundWriter {
    /// Whom the rules see.
    pub(crate) user: Arc<UserInfo>,
    /// Set for a namespaced policy from the cluster.
    pub(crate) authors: Option<Authors>,
}

/// Judges a write as the proxy does, and sends it with our credential.
pub(crate) type BackgroundWrites =
    BoxCloneSyncService<(Request<Bytes>, BackgroundWriter), Response<Bytes>, ApiError>;

pub(crate) struct Rights {
    cluster: Arc<Cluster>,
    pub(crate) policies: Arc<Policies>,
    /// Our own.
    pub(crate) namespace: String,
    identity: OnceCell<Arc<UserInfo>>,
    /// Refusals are not remembered, so that a right works as soon as it is granted.
    grants: ExpiringCache<(Arc<UserInfo>, Permission), ()>,
    /// By the version of the policy.
    authors: ExpiringCache<String, Authors>,
}

pub(crate) fn forbidden(message: String) -> ApiError {
    ApiError::Refused { code: 403, message }
}

impl Rights {
    pub(crate) fn new(cluster: Arc<Cluster>, policies: Arc<Policies>, namespace: &str) -> Self {
        Self {
            cluster,
            policies,
            namespace: namespace.to_owned(),
            identity: OnceCell::new(),
            grants: ExpiringCache::new(1024),
            authors: ExpiringCache::new(256),
        }
    }

    /// Whom the API server takes us for.
    pub(crate) async fn identity(&self) -> Result<&Arc<UserInfo>, ApiError> {
        let ask = || async { access::own_user(&self.cluster.api).await.map(Arc::new) };
        self.identity.get_or_try_init(ask).await
    }

    /// Whether a request that the webhook is asked about is a background write of ours. The identity
    /// alone does not tell, since a kubegate that is run by hand shares it with a person.
    pub(crate) async fn is_own_write(&self, user: &UserInfo, options: &Value) -> bool {
        MANAGERS.contains(&text(options, "/fieldManager"))
            && (self.identity().await).is_ok_and(|own| own.username == user.username)
    }

    /// Warnings for a policy that `writer` is about to store, or the message that refuses it.
    pub(crate) async fn review(
        &self,
        document: &Value,
        old: &Value,
        writer: &Arc<UserInfo>,
    ) -> Result<Vec<String>, String> {
        // A label or a finalizer's removal must not be held up.
        let policy = records::changes_author(document, old).then(|| self.compiled(document));
        let Some(policy) = policy.flatten() else {
            return Ok(Vec::new());
        };
        match self.objection(&policy, writer).await {
            Ok(warnings) => Ok(warnings),
            Err(ApiError::Refused { code: 403, message }) => {
                let key = policy.key();
                Err(format!("{} {key} is refused: {message}", key.kind.kind()))
            }
            // Every write is checked again when it is made.
            Err(error) => Ok(vec![format!(
                "kubegate cannot check the policy's rights: {error}"
            )]),
        }
    }

    /// `None` unless the document is ours, and has background rules.
    fn compiled(&self, document: &Value) -> Option<Arc<Policy>> {
        let policy = self.policies.compile_if_ours(document)?;
        let mut rules = policy.rules().iter();
        (rules.any(|rule| rule.phase == Phase::Background)).then_some(policy)
    }

    async fn objection(
        &self,
        policy: &Policy,
        writer: &Arc<UserInfo>,
    ) -> Result<Vec<String>, ApiError> {
        if policy.key().namespace.is_some() {
            let authors = Authors::known(policy.key(), Arc::clone(writer));
            self.require_for_policy(&authors, policy).await?;
        }
        if self.missing(policy).await?.is_empty() {
            return Ok(Vec::new());
        }
        // A role and a policy are often applied together.
        tokio::time::sleep(AUTHORIZER_LAG).await;
        let keep = |role: Value| Some(role).filter(needs::is_aggregated);
        let labelled = self.cluster.api.list(CLUSTER_ROLES.path(), keep).await;
        let labelled = Vec::from_iter(labelled.unwrap_or_default().into_iter().flatten());
        let mut missing = self.missing(policy).await?;
        let mut warnings = Vec::new();
        missing.retain(|need| {
            let role = (labelled.iter()).find(|role| need.permission.is_in(role.get("rules")));
            let name = role.map(|role| text(role, "/metadata/name"));
            warnings.extend(name.map(|name| {
                format!(
                    "the policy will work once Kubernetes has aggregated the ClusterRole {name}"
                )
            }));
            role.is_none()
        });
        warnings.dedup();
        needs::advice(&missing, policy.key()).map_or(Ok(warnings), |it| Err(forbidden(it)))
    }

    /// What the policy's rules need, and kubegate may not do.
    async fn missing(&self, policy: &Policy) -> Result<Vec<Need>, ApiError> {
        let needed = needs::of_kubegate(policy, &*self.cluster.catalog.get().await?);
        let reviews = stream::iter(needed).map(|need| async move {
            let is_allowed = access::allows_us(&self.cluster.api, &need.permission).await?;
            Ok::<_, ApiError>(Some(need).filter(|_| !is_allowed))
        });
        let found: Vec<_> = reviews.buffered(CONCURRENT_REVIEWS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Fails with 403, and what to do about it, if a policy in force lacks a right.
    pub(crate) async fn check(&self, policy: &Policy) -> Result<(), ApiError> {
        if let Some(authors) = self.authors(policy.key()).await? {
            self.require_for_policy(&authors, policy).await?;
        }
        let missing = self.missing(policy).await?;
        needs::advice(&missing, policy.key()).map_or(Ok(()), |it| Err(forbidden(it)))
    }

    async fn require_for_policy(&self, authors: &Authors, policy: &Policy) -> Result<(), ApiError> {
        let needed = needs::of_author(policy, &*self.cluster.catalog.get().await?);
        for Need { permission, place } in needed {
            self.require(authors, &permission)
                .await
                .map_err(|error| match error.code() {
                    Some(403) => forbidden(format!("{place}: {error}")),
                    _ => error,
                })?;
        }
        Ok(())
    }

    /// A rule sees its triggers whole, so its author must be able to read them.
    pub(crate) async fn require_triggers(
        &self,
        authors: &Authors,
        rule: &str,
    ) -> Result<(), ApiError> {
        let (key, catalog) = (&authors.policy, self.cluster.catalog.get().await?);
        let reads = self.policies.stored_policy(key).and_then(|(policy, _)| {
            let rule = policy.rules().iter().find(|it| *it.name == *rule)?;
            Some(needs::trigger_reads(key, rule, &catalog))
        });
        let gone = || forbidden(format!("the policy no longer has the rule {rule}"));
        for permission in reads.ok_or_else(gone)? {
            self.require(authors, &permission).await?;
        }
        Ok(())
    }

    /// Whether a policy of this name is in force, from the cluster or from a file.
    pub(crate) fn is_in_force(&self, key: &Key) -> bool {
        self.policies.has(key)
    }

    async fn is_allowed(
        &self,
        user: &Arc<UserInfo>,
        permission: Permission,
    ) -> Result<bool, ApiError> {
        let key = (Arc::clone(user), permission);
        if self.grants.get(&key).is_some() {
            return Ok(true);
        }
        let is_allowed = access::allows(&self.cluster.api, user, &key.1).await?;
        if is_allowed {
            self.grants.insert(key, (), GRANT_LIFETIME);
        }
        Ok(is_allowed)
    }
}

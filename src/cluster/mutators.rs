//! Who else may change an object on its way through admission.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tracing::debug;

use super::api::{Api, ApiError};
use super::cache::{Stale, WatchedCache};
use super::discovery::Discovery;
use super::version;
use crate::k8s::admission::{GROUP, MUTATING};
use crate::k8s::attributes::Operation;
use crate::k8s::collection::Collection;
use crate::k8s::forecast::NEWEST_KNOWN;
use crate::k8s::pointer::{items, text};

const NATIVE: &str = "mutatingadmissionpolicies";
pub(crate) const SOURCES: [&str; 2] = [MUTATING.resource, NATIVE];
/// Each version lists them all, and most servers serve none.
static NATIVE_POLICIES: [Collection<'static>; 3] = [
    Collection::new(GROUP, "v1", NATIVE),
    Collection::new(GROUP, "v1beta1", NATIVE),
    Collection::new(GROUP, "v1alpha1", NATIVE),
];
/// OpenShift's server has admission plugins of its own, which no API lists.
const VENDOR_GROUP: &str = "security.openshift.io";
const RECHECK: Duration = Duration::from_secs(60);

pub(crate) struct Mutators {
    api: Api,
    /// An upgrade mostly breaks this watch, so what depends on the release is kept with the webhooks.
    server: WatchedCache<Arc<Server>>,
    native: [WatchedCache<Arc<[Mutator]>>; 3],
}

struct Server {
    webhooks: Vec<Mutator>,
    /// An index into `NATIVE_POLICIES`.
    native_version: Option<usize>,
    is_newer: bool,
    has_vendor_plugins: bool,
}

/// Selectors and match conditions are left out, which errs towards a preview.
struct Mutator {
    name: String,
    rules: Vec<Value>,
}

/// What admission would do to a write.
pub(crate) enum Prediction {
    /// Nothing but the server's own plugins.
    Clear {
        is_newer: bool,
    },
    Mutated,
    /// A watch is down or forbidden, or the server may not have caught up with a change.
    Unknown,
}

impl Mutators {
    pub(super) fn new(api: Api) -> Self {
        let native = |source| {
            WatchedCache::new(
                api.clone(),
                std::slice::from_ref(source),
                Stale::Everything,
                4,
            )
        };
        Self {
            server: WatchedCache::new(api.clone(), &[MUTATING], Stale::Everything, 4),
            native: NATIVE_POLICIES.each_ref().map(native),
            api,
        }
    }

    pub(super) fn forget(&self, written: Collection<'_>, name: Option<&str>) {
        self.server.forget(written, name);
        self.native
            .iter()
            .for_each(|cache| cache.forget(written, name));
    }

    /// Starts to watch ahead of the first write.
    pub(crate) fn follow(&self) {
        self.server.start();
    }

    /// Notices an upgrade that reaches the server's replicas one by one. Never returns.
    pub(super) async fn recheck(&self, discovery: &Discovery) {
        loop {
            tokio::time::sleep(RECHECK).await;
            if self.server.cached("").is_some()
                && let Err(error) = self.server.renew("", self.read_server(discovery)).await
            {
                debug!(%error, "cannot check the server's release again");
            }
        }
    }

    /// `skipped` names a webhook configuration that the server will not call for this write.
    pub(crate) async fn predict(
        &self,
        discovery: &Discovery,
        written: Collection<'_>,
        operations: &[Operation],
        skipped: Option<&str>,
    ) -> Prediction {
        let fetch = async { Box::pin(self.read_server(discovery)).await };
        let Some(server) = self.server.if_steady("", fetch).await else {
            return Prediction::Unknown;
        };
        let mut native = None;
        if let Some((cache, source)) = server
            .native_version
            .and_then(|index| self.native.get(index).zip(NATIVE_POLICIES.get(index)))
        {
            let fetch = async { Box::pin(self.list(*source)).await.map(Arc::from) };
            native = cache.if_steady("", fetch).await;
            if native.is_none() {
                return Prediction::Unknown;
            }
        }
        let called = server
            .webhooks
            .iter()
            .filter(|hook| Some(hook.name.as_str()) != skipped);
        let mut rules = called
            .chain(native.iter().flat_map(|all| all.iter()))
            .flat_map(|mutator| &mutator.rules);
        if server.has_vendor_plugins || rules.any(|rule| matches(rule, written, operations)) {
            Prediction::Mutated
        } else {
            Prediction::Clear {
                is_newer: server.is_newer,
            }
        }
    }

    async fn read_server(&self, discovery: &Discovery) -> Result<Arc<Server>, ApiError> {
        let release: Value = self.api.get("/version").await?;
        let mut native_version = None;
        for (index, source) in NATIVE_POLICIES.iter().enumerate().rev() {
            if discovery.resource(*source).await?.is_some() {
                native_version = Some(index);
            }
        }
        let groups: Value = self.api.get("/apis").await?;
        Ok(Arc::new(Server {
            webhooks: self.list(MUTATING).await?,
            native_version,
            is_newer: version::parse(text(&release, "/gitVersion"))
                .is_none_or(|release| release > (1, NEWEST_KNOWN)),
            has_vendor_plugins: items(&groups, "/groups")
                .iter()
                .any(|group| text(group, "/name") == VENDOR_GROUP),
        }))
    }

    async fn list(&self, source: Collection<'_>) -> Result<Vec<Mutator>, ApiError> {
        let read = |object: Value| {
            let hooks = items(&object, "/webhooks").iter();
            let rules = (hooks.flat_map(|hook| items(hook, "/rules")))
                .chain(items(&object, "/spec/matchConstraints/resourceRules"));
            Mutator {
                name: text(&object, "/metadata/name").to_owned(),
                rules: rules.cloned().collect(),
            }
        };
        self.api.list(source.path(), read).await
    }
}

/// Any version counts, since the server converts to the one that a rule names.
fn matches(rule: &Value, written: Collection<'_>, operations: &[Operation]) -> bool {
    let listed = |field: &str| {
        rule.get(field)
            .map_or(&[][..], |list| items(list, ""))
            .iter()
            .filter_map(Value::as_str)
    };
    let is_resource = |pattern: &str| {
        let (resource, subresource) = pattern.split_once('/').unwrap_or((pattern, ""));
        ["*", written.resource].contains(&resource) && matches!(subresource, "" | "*")
    };
    listed("apiGroups").any(|group| group == "*" || group == written.group)
        && listed("resources").any(is_resource)
        && listed("operations")
            .any(|name| name == "*" || operations.iter().any(|op| op.as_str() == name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_matches_as_the_server_matches_it() {
        let pods = Collection::new("", "v1", "pods");
        for (group, resource, operation, expected) in [
            ("", "pods", "CREATE", true),
            ("*", "*", "*", true),
            ("", "*/*", "CREATE", true),
            ("", "pods/*", "CREATE", true),
            ("", "pods/status", "CREATE", false),
            ("", "services", "CREATE", false),
            ("apps", "pods", "CREATE", false),
            ("", "pods", "UPDATE", false),
        ] {
            let rule = json!({"apiGroups": [group], "apiVersions": ["v9"], "resources": [resource], "operations": [operation]});
            assert_eq!(
                matches(&rule, pods, &[Operation::Create]),
                expected,
                "{rule}"
            );
        }
    }
}

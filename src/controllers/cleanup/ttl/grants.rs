//! The kinds on which the TTL label works.
//!
//! An installation's one service account may delete much that nobody has opened to the label, such
//! as what it generates. So only its cleanup role counts. Any other identity goes by its own rights.

use serde_json::{Value, json};

use crate::cluster::access::allows_us;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::{Catalog, ListableResource};
use crate::cluster::owned::{CLUSTER_ROLES, may_have_owner, name_prefix};
use crate::k8s::admission::VALIDATING;
use crate::k8s::pointer::items;
use crate::k8s::rbac::Permission;
use crate::policy::PolicyKind;

const RULES_REVIEW: &str = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
const VERBS: [&str; 3] = ["list", "watch", "delete"];
/// Where the label is mostly found. Of what only a wildcard grants, the rest is not worth a watch.
const COMMON: &str = "configmaps deployments jobs namespaces pods secrets";

/// The rules of a role.
pub(super) struct Grants(Value);

impl Grants {
    pub(super) async fn read(api: &Api, namespace: &str) -> Result<Self, ApiError> {
        let role = format!("{}:cleanup-controller", name_prefix(namespace));
        let role: Option<Value> = match api.find(&CLUSTER_ROLES.item(&role)).await {
            Err(error) if error.code() == Some(403) => None,
            found => found?,
        };
        if role.is_none() && !may_have_owner(api, namespace).await? {
            return Self::of_identity(api).await;
        }
        let mut rules = items(&role.unwrap_or_default(), "/rules").to_vec();
        // The installation's own role has this right, so that it needs no aggregation.
        let exceptions = [PolicyKind::PolicyException, PolicyKind::CelException];
        rules.extend(exceptions.map(
            |kind| json!({"apiGroups": [kind.group()], "resources": [kind.plural()], "verbs": VERBS}),
        ));
        Ok(Self(rules.into()))
    }

    async fn of_identity(api: &Api) -> Result<Self, ApiError> {
        // No namespace can have this name, so only cluster-wide rights are listed.
        let asked = json!({"spec": {"namespace": "-"}});
        let review = (api.post(RULES_REVIEW, &asked)).await?;
        let mut rules = items(&review, "/status/resourceRules").to_vec();
        // An authorizer other than RBAC cannot list what it allows.
        if review.pointer("/status/incomplete") == Some(&Value::Bool(true)) {
            let all = json!({"verb": "*", "group": "*", "resource": "*"});
            let everything = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]});
            rules.extend(allows_us(api, &all).await?.then_some(everything));
        }
        Ok(Self(rules.into()))
    }

    /// Each with whether it is worth a watch before any of its objects is seen to have the label.
    pub(super) fn kinds<'c>(&self, catalog: &'c Catalog) -> Vec<(&'c ListableResource, bool)> {
        let deletable = catalog.served.iter().filter(|it| {
            it.subresource.is_empty()
                && VERBS
                    .iter()
                    .all(|verb| it.verbs.iter().any(|it| it == verb))
        });
        let granted = deletable.filter_map(|it| {
            let listable = catalog.named(&it.group, &it.resource)?;
            let is_preferred = listable.versions.first() == Some(&it.version);
            Some((
                listable,
                self.covers(&it.group, &it.resource)
                    .filter(|_| is_preferred)?,
            ))
        });
        granted.collect()
    }

    fn covers(&self, group: &str, resource: &str) -> Option<bool> {
        // The API server runs no admission policy on these, so nothing guards their label.
        if group == VALIDATING.group {
            return None;
        }
        let on = |verb: &str| Permission::new(verb, group, resource, "");
        let is_named = items(&self.0, "").iter().any(|rule| {
            items(rule, "/resources").iter().any(|it| it == resource)
                && on("delete").is_in(Some(&json!([rule])))
        });
        let is_common =
            resource == "policyexceptions" || COMMON.split(' ').any(|it| it == resource);
        // Events expire by themselves, and no cache spares etcd a list of them.
        (VERBS.iter().all(|verb| on(verb).is_in(Some(&self.0)))
            && (is_named || resource != "events"))
            .then_some(is_named || is_common)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_needs_all_three_verbs_on_every_name() {
        let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
        let mut by_name = rule("", "secrets", &VERBS);
        by_name["resourceNames"] = json!(["a"]);
        let grants = Grants(json!([
            rule("", "services", &["list", "watch"]),
            rule("", "services", &["delete"]),
            rule("", "pods", &["list", "delete"]),
            rule("apps", "*", &["*"]),
            rule("events.k8s.io", "*", &["*"]),
            rule(VALIDATING.group, "validatingadmissionpolicies", &VERBS),
            by_name,
        ]));
        for (group, resource, expected) in [
            ("", "services", Some(true)),
            ("", "pods", None),
            (VALIDATING.group, "validatingadmissionpolicies", None),
            ("", "secrets", None),
            ("apps", "deployments", Some(true)),
            ("apps", "daemonsets", Some(false)),
            ("events.k8s.io", "events", None),
        ] {
            assert_eq!(grants.covers(group, resource), expected, "{resource}");
        }
    }
}

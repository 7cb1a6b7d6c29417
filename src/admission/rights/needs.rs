//! The rights that background rules call for, and the ClusterRole that grants them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::forbidden;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::{ApiResource, Catalog};
use crate::expr::glob::{self, has_wildcard};
use crate::k8s::attributes::Operation;
use crate::k8s::kinds::group_version;
use crate::k8s::rbac::{API_VERSION, Permission};
use crate::policy::{BackgroundAccess, Key, KindSelector, Policy, Rule};

const AGGREGATE_TO: &str = "rbac.kyverno.io/aggregate-to-";
const MAX_SHOWN: usize = 5;

pub(super) struct Need {
    pub(super) permission: Permission,
    /// Where the policy calls for it.
    pub(super) place: String,
}

/// A kind that a variable gives, or that is not served yet, shows its needs only when the rule runs.
pub(super) fn of_kubegate(policy: &Policy, catalog: &Catalog) -> Vec<Need> {
    let namespace = policy.key().namespace.as_deref().unwrap_or_default();
    needs(policy, catalog, |rule| {
        let synchronizes = rule.body.generation().is_some_and(|it| it.synchronize);
        let mut found = Vec::new();
        for kind in rule.matches.kinds() {
            let is_watched = !kind.is_subresource_only() && (synchronizes || !rule.needs_request());
            for it in triggers(policy.key(), kind, catalog) {
                let on = |verb, within| Permission::new(verb, &it.group, &it.resource, within);
                if is_watched {
                    found.extend([on("list", ""), on("watch", "")]);
                }
                // A write that the webhook was asked about is confirmed by a read.
                found.extend(rule.takes_requests().then(|| on("get", namespace)));
            }
        }
        found
    })
}

pub(super) fn of_author(policy: &Policy, catalog: &Catalog) -> Vec<Need> {
    needs(policy, catalog, |rule| {
        trigger_reads(policy.key(), rule, catalog)
    })
}

fn needs(
    policy: &Policy,
    catalog: &Catalog,
    of_triggers: impl Fn(&Rule) -> Vec<Permission>,
) -> Vec<Need> {
    let mut found = BTreeMap::new();
    for rule in policy.rules() {
        for access in &rule.background.access {
            for permission in of_access(policy.key(), access, catalog) {
                found
                    .entry(permission)
                    .or_insert_with(|| access.field.clone());
            }
        }
        if rule.body.has_triggers() {
            for permission in of_triggers(rule) {
                found
                    .entry(permission)
                    .or_insert_with(|| format!("the triggers of {}", rule.name));
            }
        }
    }
    Vec::from_iter(
        found
            .into_iter()
            .map(|(permission, place)| Need { permission, place }),
    )
}

fn of_access(key: &Key, access: &BackgroundAccess, catalog: &Catalog) -> Vec<Permission> {
    let (group, _) = group_version(&access.api_version);
    let is_any_group = matches!(access.api_version.as_str(), "" | "*");
    let namespace = key.namespace.as_deref().or(access.namespace.as_deref());
    let namespace = namespace.filter(|it| !has_wildcard(it)).unwrap_or_default();
    let mut found = Vec::new();
    // A DeletingPolicy names resources.
    for it in catalog
        .listable
        .iter()
        .filter(|it| [&it.kind, &it.resource].contains(&&access.kind))
    {
        if (is_any_group || glob::matches(group, &it.group))
            && (it.is_namespaced || key.namespace.is_none())
        {
            let within = if it.is_namespaced { namespace } else { "" };
            found.extend(access.verbs.iter().map(|verb| {
                let on = Permission::new(verb, &it.group, &it.resource, within);
                // Only the resource itself can be listed.
                on.of_subresource(if matches!(*verb, "list" | "watch") {
                    ""
                } else {
                    &access.subresource
                })
            }));
        }
    }
    found
}

/// The entries of the catalog that `kind` names, if their resource holds objects that the policy can see.
fn triggers<'c>(
    key: &'c Key,
    kind: &'c KindSelector,
    catalog: &'c Catalog,
) -> impl Iterator<Item = &'c ApiResource> {
    catalog.served.iter().filter(move |it| {
        kind.name()
            .is_some_and(|name| name == it.kind || name == it.resource)
            && kind.matches(&it.target(Operation::Create))
            && (it.namespaced || key.namespace.is_none())
            && catalog.named(&it.group, &it.resource).is_some()
    })
}

/// What shows a rule's triggers to the author of a namespaced policy.
pub(super) fn trigger_reads(key: &Key, rule: &Rule, catalog: &Catalog) -> Vec<Permission> {
    let namespace = key.namespace.as_deref().unwrap_or_default();
    let get = |group: &str, resource: &str| Permission::new("get", group, resource, namespace);
    let mut found = BTreeSet::new();
    for kind in rule.matches.kinds().filter(|_| rule.body.has_triggers()) {
        found.extend(triggers(key, kind, catalog).map(|it| get(&it.group, &it.resource)));
        let group = if kind.group.is_literal() {
            kind.group.as_str()
        } else {
            "*"
        };
        found.extend(kind.name().is_none().then(|| get(group, "*")));
    }
    found.into_iter().collect()
}

/// Whether the chart's roles take in the rules of this ClusterRole.
pub(super) fn is_aggregated(role: &Value) -> bool {
    let label = |name: &str| role.pointer("/metadata/labels")?.get(name)?.as_str();
    let of_kyverno = |name| label(&format!("app.kubernetes.io/{name}")) == Some("kyverno");
    let component = label("app.kubernetes.io/component");
    (["background", "cleanup", "admission", "reports"].iter())
        .any(|name| label(&format!("{AGGREGATE_TO}{name}-controller")) == Some("true"))
        || matches!(
            component,
            Some("background-controller" | "cleanup-controller")
        ) && of_kyverno("instance")
            && of_kyverno("part-of")
}

/// Kyverno's name for the controller that acts for `policy`. `None` is the TTL label.
pub(crate) fn controller(policy: Option<&Key>) -> &'static str {
    match policy.is_none_or(|key| key.kind.deletes()) {
        true => "cleanup-controller",
        false => "background-controller",
    }
}

/// `None` if nothing is missing.
pub(super) fn advice(missing: &[Need], policy: &Key) -> Option<String> {
    let shown = missing.iter().take(MAX_SHOWN);
    let shown =
        Vec::from_iter(shown.map(|it| format!("{} ({})", it.permission, it.place))).join(", ");
    let more = if missing.len() > MAX_SHOWN {
        ", and more"
    } else {
        ""
    };
    let role = cluster_role(missing.iter().map(|it| &it.permission), Some(policy));
    (!missing.is_empty())
        .then(|| format!("kubegate may not {shown}{more}. Add this ClusterRole: {role}"))
}

/// Adds to the server's refusal of a request of ours the ClusterRole that would allow it. Any other
/// error stays as it is. `policy` is `None` for the TTL label.
pub(crate) fn with_advice(error: ApiError, policy: Option<&Key>) -> ApiError {
    static REFUSAL: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r#"^[^:]* is forbidden: User "[^"]*" cannot (\w+) resource "([^"]*)" in API group "([^"]*)""#).ok()
    });
    let ApiError::Refused { code: 403, message } = &error else {
        return error;
    };
    if message.contains(AGGREGATE_TO) {
        return error;
    }
    // The server goes on to list every rule that we lack.
    if let Some((start, _)) = message.split_once(" RBAC permissions not currently held") {
        let label = format!("{AGGREGATE_TO}{}", controller(policy));
        return forbidden(format!(
            "{start} rights that kubegate lacks. Give it those, or `bind` or `escalate` on the role, in a ClusterRole with the label {label}=true"
        ));
    }
    let Some(found) = REFUSAL.as_ref().and_then(|it| it.captures(message)) else {
        return error;
    };
    let (_, [verb, resource, group]) = found.extract();
    let role = cluster_role(
        [&Permission::new(verb, group, resource, "")].into_iter(),
        policy,
    );
    forbidden(format!("{message}. Add this ClusterRole: {role}"))
}

/// On one line. Its name follows its rules, so that applying it replaces no other.
fn cluster_role<'p>(
    permissions: impl Iterator<Item = &'p Permission>,
    policy: Option<&Key>,
) -> Value {
    let mut verbs: BTreeMap<(&str, String), BTreeSet<&str>> = BTreeMap::new();
    for it in permissions {
        verbs
            .entry((&it.group, it.whole_resource()))
            .or_default()
            .insert(&it.verb);
    }
    let rule = |((group, resource), verbs)| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let rules = Value::from_iter(verbs.into_iter().map(rule));
    let controller = controller(policy);
    let name = format!(
        "kubegate:{controller}:{:.8}",
        hex::encode(Sha256::digest(rules.to_string()))
    );
    let labels = json!({format!("{AGGREGATE_TO}{controller}"): "true"});
    json!({"apiVersion": API_VERSION, "kind": "ClusterRole", "metadata": {"name": name, "labels": labels}, "rules": rules})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_by_rbac_gains_a_role_and_only_once() {
        let advised = |message: &str| with_advice(forbidden(message.to_owned()), None).to_string();
        let refusal = r#"pods "p" is forbidden: User "k" cannot update resource "pods/resize" in API group "" in the namespace "a""#;
        let once = advised(refusal);
        let role: Value =
            serde_json::from_str(once.split_once("ClusterRole: ").unwrap().1).unwrap();
        assert_eq!(
            role["rules"],
            json!([{"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["update"]}])
        );
        assert!(is_aggregated(&role) && once.contains("cleanup-controller"));
        assert_eq!(advised(&once), once);
        let denial = format!("kubegate denied the request: {refusal}");
        assert_eq!(advised(&denial), denial);
    }
}

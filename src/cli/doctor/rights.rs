//! Whether kubegate's own identity may do what its flags and policies call for.
//!
//! `manifests/kubegate/rbac.yaml` grants the same rights. Change the two together.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::policies::REPORTS;
use super::{Findings, Health};
use crate::admission::webhook::canary;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::heartbeat::Instance;
use crate::cluster::leader::{self, LEASES};
use crate::cluster::owned::{CLUSTER_ROLES, name_prefix};
use crate::cluster::{access, mutators};
use crate::controllers::certificates::{SECRET, SECRETS};
use crate::controllers::coverage::Coverage;
use crate::k8s::admission::{BINDINGS, MUTATING, POLICIES, VALIDATING};
use crate::k8s::attributes::UserInfo;
use crate::k8s::collection::Collection;
use crate::policy::PolicyKind;

const AT_ONCE: usize = 8;
const READ: &[&str] = &["get", "list", "watch"];
const OWN: &[&str] = &["get", "list", "watch", "create", "update", "delete"];

struct Need<'a> {
    verbs: &'static [&'static str],
    group: &'a str,
    /// With its subresource, if any.
    resource: String,
    namespace: &'a str,
    /// Empty for every object.
    name: String,
    /// What stops working without it.
    purpose: &'static str,
    without: Health,
}

fn needs<'a>(instance: &Instance, namespace: &'a str, coverage: &'a Coverage) -> Vec<Need<'a>> {
    let need = |verbs, group, resource: &str, purpose| Need {
        verbs,
        group,
        resource: resource.to_owned(),
        namespace: "",
        name: String::new(),
        purpose,
        without: Health::Broken,
    };
    let wish = |verbs, group, resource: &str, purpose| Need {
        without: Health::Warning,
        ..need(verbs, group, resource, purpose)
    };
    let mut needs = vec![
        need(
            READ,
            "apiextensions.k8s.io",
            "customresourcedefinitions",
            "know each resource's kind",
        ),
        need(
            READ,
            "apiregistration.k8s.io",
            "apiservices",
            "know which APIs are aggregated",
        ),
        need(READ, "", "namespaces", "match namespace selectors"),
        need(
            &["create"],
            "authorization.k8s.io",
            "subjectaccessreviews",
            "check callers' rights",
        ),
        wish(READ, "", "configmaps", "load configMap context"),
        wish(
            &["list", "watch"],
            "rbac.authorization.k8s.io",
            "rolebindings",
            "match roles",
        ),
        wish(
            &["list", "watch"],
            "rbac.authorization.k8s.io",
            "clusterrolebindings",
            "match roles",
        ),
        wish(
            &["create", "patch"],
            "events.k8s.io",
            "events",
            "write Events",
        ),
    ];
    needs.extend(mutators::SOURCES.map(|resource| {
        wish(
            &["list", "watch"],
            MUTATING.group,
            resource,
            "decide without a preview",
        )
    }));
    for kind in PolicyKind::ALL.iter() {
        needs.push(need(READ, kind.group(), kind.plural(), "load policies"));
        if !kind.plural().ends_with("exceptions") {
            needs.push(wish(
                &["patch"],
                kind.group(),
                &format!("{}/status", kind.plural()),
                "write policy status",
            ));
        }
    }
    if instance.impersonates {
        let parts = [
            ("", "users"),
            ("", "groups"),
            ("", "serviceaccounts"),
            ("authentication.k8s.io", "uids"),
            (
                "authentication.k8s.io",
                "userextras/authentication.kubernetes.io/credential-id",
            ),
        ];
        let marker = instance
            .webhook_port
            .map(|_| ("authentication.k8s.io", "userextras/kubegate.io/judged"));
        let parts = parts.into_iter().chain(marker);
        needs.extend(parts.map(|(group, resource)| {
            need(&["impersonate"], group, resource, "serve certificate users")
        }));
    }
    let named = |name: &str, need| Need {
        name: name.to_owned(),
        ..need
    };
    let at_home = |need| Need { namespace, ..need };
    let prefix = name_prefix(namespace);
    if instance.webhook_port.is_some() {
        let canary = canary::configuration_name(namespace);
        let register = |verbs, it: Collection<'static>| {
            need(verbs, it.group, it.resource, "register the webhook")
        };
        needs.extend(
            [VALIDATING, MUTATING].map(|it| register(&["get", "list", "watch", "create"], it)),
        );
        let ours = [
            (VALIDATING, &prefix),
            (MUTATING, &prefix),
            (VALIDATING, &canary),
        ];
        needs.extend(ours.map(|(it, name)| named(name, register(&["update", "delete"], it))));
        needs.push(at_home(need(
            &["create"],
            LEASES.group,
            LEASES.resource,
            "send the canary",
        )));
    }
    let mut keep = |collection: Collection<'static>, name, purpose| {
        let wish = |verbs| at_home(wish(verbs, collection.group, collection.resource, purpose));
        needs.extend([wish(&["create"]), named(name, wish(&["get", "update"]))]);
    };
    if !instance.is_alone {
        keep(LEASES, leader::NAME, "elect a leader");
    }
    if instance.generates_certificate {
        keep(SECRETS, SECRET, "renew its certificate");
    }
    needs.push(at_home(wish(
        &["create", "patch"],
        "",
        "configmaps",
        "publish its CA and its state",
    )));
    needs.push(named(
        &prefix,
        wish(
            &["get"],
            CLUSTER_ROLES.group,
            CLUSTER_ROLES.resource,
            "have an uninstall remove what it registered",
        ),
    ));
    if instance.reports {
        let verbs = &["get", "list", "create", "update", "delete"];
        needs.extend(
            REPORTS
                .1
                .map(|resource| wish(verbs, REPORTS.0, resource, "write policy reports")),
        );
    }
    if instance.scans {
        let scanned = coverage.lists.iter();
        needs.extend(scanned.map(|(group, resource)| {
            wish(&["get", "list"], group, resource, "scan stored objects")
        }));
    }
    if instance.has_backstop {
        needs.extend(
            [POLICIES, BINDINGS].map(|it| need(OWN, it.group, it.resource, "install the backstop")),
        );
    }
    needs
}

pub(super) async fn check(
    api: &Api,
    namespace: &str,
    instances: &[Instance],
    coverage: Option<&Coverage>,
    findings: &mut Findings,
) {
    let no_rules = Coverage::default();
    let mut checked = BTreeSet::new();
    for instance in instances
        .iter()
        .filter(|instance| checked.insert(&instance.user.username))
    {
        let (user, needs) = (
            &instance.user,
            needs(instance, namespace, coverage.unwrap_or(&no_rules)),
        );
        let reviews = stream::iter(&needs)
            .map(|need| lacking(api, user, need))
            .buffered(AT_ONCE);
        let lacks: Vec<Vec<&str>> = match reviews.try_collect().await {
            Ok(lacks) => lacks,
            Err(error) => return findings.cannot_see("rbac", "kubegate's rights", &error),
        };
        for (need, verbs) in needs
            .iter()
            .zip(&lacks)
            .filter(|(_, verbs)| !verbs.is_empty())
        {
            let Need {
                group,
                resource,
                purpose,
                ..
            } = need;
            let (name, verbs) = (&user.username, verbs.join(", "));
            findings.add("rbac", need.without, format!("{name} may not {verbs} {resource} in API group {group:?}, so it cannot {purpose}"));
        }
        if coverage.is_none() {
            let message = "cannot see which rights the loaded rules need";
            findings.add("rbac", Health::Unknown, message);
        } else if lacks.iter().all(Vec::is_empty) {
            findings.add(
                "rbac",
                Health::Ok,
                format!("{} has the rights that it needs", user.username),
            );
        }
    }
}

async fn lacking(
    api: &Api,
    user: &UserInfo,
    need: &Need<'_>,
) -> Result<Vec<&'static str>, ApiError> {
    let (resource, subresource) = need
        .resource
        .split_once('/')
        .unwrap_or((&need.resource, ""));
    let mut lacks = Vec::new();
    for verb in need.verbs {
        let attributes = json!({
            "verb": verb, "group": need.group, "resource": resource, "subresource": subresource, "namespace": need.namespace, "name": need.name,
        });
        if !access::allows(api, user, &attributes).await? {
            lacks.push(*verb);
        }
    }
    Ok(lacks)
}

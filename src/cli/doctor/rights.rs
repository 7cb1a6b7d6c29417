//! Whether kubegate's own identity may do what its flags and policies call for.
//!
//! The roles in `manifests/kubegate` grant the same rights. Change them together.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::{CheckResults, Health, Installation};
use crate::admission::webhook::canary;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::config_maps::CONFIG_MAPS;
use crate::cluster::heartbeat::Instance;
use crate::cluster::leader::{self, LEASES};
use crate::cluster::owned::{CLUSTER_ROLES, name_prefix};
use crate::cluster::pod_inputs::{LIMIT_RANGES, SERVICE_ACCOUNTS};
use crate::cluster::{access, catalog, mutators};
use crate::controllers::certificates::SECRET;
use crate::controllers::coverage::Coverage;
use crate::controllers::reports::ReportApi;
use crate::k8s::admission::{BINDINGS, MUTATING, MUTATIONS, POLICIES, VALIDATING};
use crate::k8s::attributes::UserInfo;
use crate::k8s::collection::{Collection, SECRETS};
use crate::policy::{GlobalEntry, PolicyKind};

const CONCURRENT_REVIEWS: usize = 8;
const READ: &str = "get list watch";
const WATCH: &str = "list watch";
const AUTHENTICATION: &str = "authentication.k8s.io";
const RBAC: &str = CLUSTER_ROLES.group;

/// How bad it is to lack a right, and what kubegate then cannot do.
type Impact = (Health, &'static str);

const fn required(purpose: &'static str) -> Impact {
    (Health::Broken, purpose)
}

const fn optional(purpose: &'static str) -> Impact {
    (Health::Warning, purpose)
}

/// One rule of a Role. An empty namespace or name means all.
struct Right {
    purpose: Impact,
    /// Separated by spaces.
    verbs: &'static str,
    group: String,
    /// With its subresource, if any.
    resource: String,
    namespace: String,
    name: String,
}

impl Right {
    fn named(&mut self, name: &str) {
        self.name = name.to_owned();
    }
}

#[derive(Default)]
struct Rights(Vec<Right>);

impl Rights {
    fn add(
        &mut self,
        purpose: Impact,
        verbs: &'static str,
        group: &str,
        resource: &str,
    ) -> &mut Right {
        self.0.push_mut(Right {
            purpose,
            verbs,
            group: group.to_owned(),
            resource: resource.to_owned(),
            namespace: String::new(),
            name: String::new(),
        })
    }

    fn add_on(&mut self, purpose: Impact, verbs: &'static str, on: Collection<'_>) -> &mut Right {
        let right = self.add(purpose, verbs, on.group, on.resource);
        right.namespace = on.namespace.to_owned();
        right
    }

    /// For an object that kubegate creates and keeps. RBAC cannot restrict `create` to a name.
    fn add_owned(&mut self, purpose: Impact, on: Collection<'_>, name: &str) {
        self.add_on(purpose, "create", on);
        self.add_on(purpose, "get update", on).named(name);
    }
}

fn needed(
    replica: &Instance,
    namespace: &str,
    coverage: Option<&Coverage>,
    report_apis: &[ReportApi],
) -> Vec<Right> {
    let mut rights = Rights::default();
    let purpose = required("know each resource's kind");
    rights.add(
        purpose,
        READ,
        "apiextensions.k8s.io",
        "customresourcedefinitions",
    );
    let purpose = required("know which APIs are aggregated");
    rights.add(purpose, READ, "apiregistration.k8s.io", "apiservices");
    let purpose = required("match namespace selectors");
    rights.add(purpose, READ, "", "namespaces");
    let purpose = required("check callers' rights");
    rights.add(
        purpose,
        "create",
        "authorization.k8s.io",
        "subjectaccessreviews",
    );
    rights.add_on(optional("load configMap context"), READ, CONFIG_MAPS);
    rights.add(optional("match roles"), WATCH, RBAC, "rolebindings");
    rights.add(optional("match roles"), WATCH, RBAC, "clusterrolebindings");
    let purpose = optional("write Events");
    rights.add(purpose, "create patch", "events.k8s.io", "events");
    for resource in mutators::SOURCES {
        let purpose = optional("decide without a preview");
        rights.add(purpose, WATCH, MUTATING.group, resource);
    }
    for collection in [SERVICE_ACCOUNTS, LIMIT_RANGES] {
        rights.add_on(optional("judge a Pod without a preview"), READ, collection);
    }
    for kind in PolicyKind::ALL {
        let (group, plural) = (kind.group(), kind.plural());
        let purpose = match kind.deletes() {
            true => optional("run the policies of that kind"),
            false => required("load policies"),
        };
        rights.add(purpose, READ, group, plural);
        if !kind.is_exception() {
            let status = format!("{plural}/status");
            rights.add(optional("write policy status"), "patch", group, &status);
        }
    }
    let (purpose, entries) = (optional("keep global context"), GlobalEntry::ALL);
    rights.add_on(purpose, READ, entries);
    rights.add(
        purpose,
        "patch",
        entries.group,
        "globalcontextentries/status",
    );
    if replica.impersonates {
        let purpose = required("serve certificate users");
        let mut impersonate = |group, resource| {
            rights.add(purpose, "impersonate", group, resource);
        };
        for resource in ["users", "groups", "serviceaccounts"] {
            impersonate("", resource);
        }
        impersonate(AUTHENTICATION, "uids");
        impersonate(
            AUTHENTICATION,
            "userextras/authentication.kubernetes.io/credential-id",
        );
        if replica.webhook_port.is_some() {
            impersonate(AUTHENTICATION, "userextras/kubegate.io/judged");
        }
    }
    let (prefix, leases) = (name_prefix(namespace), LEASES.within(namespace));
    if replica.webhook_port.is_some() {
        let purpose = required("register the webhook");
        rights.add_on(purpose, "get list watch create", VALIDATING);
        rights.add_on(purpose, "get list watch create", MUTATING);
        let canary = canary::configuration_name(namespace);
        for (on, name) in [
            (VALIDATING, &prefix),
            (MUTATING, &prefix),
            (VALIDATING, &canary),
        ] {
            rights.add_on(purpose, "update delete", on).named(name);
        }
        rights.add_on(required("send the canary"), "create", leases);
    }
    if !replica.is_alone {
        rights.add_owned(optional("elect a leader"), leases, leader::NAME);
    }
    if replica.generates_certificate {
        let purpose = optional("renew its certificate");
        rights.add_owned(purpose, SECRETS.within(namespace), SECRET);
    }
    if !replica.observes {
        let (purpose, secrets) = (
            optional("run generate and mutate-existing rules"),
            SECRETS.within(namespace),
        );
        rights.add_on(purpose, "create", secrets);
        rights
            .add_on(purpose, "get", secrets)
            .named("kubegate-background");
        let purpose = optional("tell who could have written a namespaced policy");
        rights.add_on(purpose, "get", CLUSTER_ROLES);
        rights.add(purpose, "get", RBAC, "roles");
        let purpose = optional("forget the authors of deleted policies");
        rights.add_on(purpose, "delete", CONFIG_MAPS.within(namespace));
    }
    let purpose = optional("publish its CA and its state");
    rights.add_on(purpose, "create patch", CONFIG_MAPS.within(namespace));
    let purpose = optional("have an uninstall remove what it registered");
    rights.add_on(purpose, "get", CLUSTER_ROLES).named(&prefix);
    let report_apis = report_apis.iter().filter(|_| replica.reports);
    for reports in report_apis.flat_map(|it| it.collections()) {
        let purpose = optional("write policy reports");
        rights.add_on(purpose, "get list create update delete", reports);
        rights.add_on(optional("count current violations"), "watch", reports);
    }
    if let Some(coverage) = coverage.filter(|_| replica.scans) {
        for (group, resource) in &coverage.lists {
            rights.add(optional("scan stored objects"), "get list", group, resource);
        }
    }
    if replica.has_backstop {
        let verbs = "get list watch create update delete";
        rights.add_on(required("install the backstop"), verbs, POLICIES);
        rights.add_on(required("install the backstop"), verbs, BINDINGS);
        let [mutations, _] = MUTATIONS;
        for collection in mutations {
            rights.add_on(optional("mutate natively"), verbs, collection);
        }
        let purpose = optional("relay the backstop's denials");
        rights.add(purpose, WATCH, "", "events");
        for (group, resource) in &replica.link_sources {
            rights.add(purpose, READ, group, resource);
        }
    }
    rights.0
}

pub(super) async fn check(
    install: &Installation<'_>,
    coverage: Option<&Coverage>,
    results: &mut CheckResults,
) {
    let served = catalog::fetch(install.api).await.unwrap_or_default();
    let is_used = |it: &ReportApi| *it == ReportApi::WgPolicy || it.is_served(&served);
    let report_apis = Vec::from_iter(ReportApi::ALL.into_iter().filter(is_used));
    let mut checked = BTreeSet::new();
    for replica in install.running() {
        let (user, name) = (&replica.user, &replica.user.username);
        if !checked.insert(name) {
            continue;
        }
        let rights = needed(replica, install.namespace, coverage, &report_apis);
        let reviews = stream::iter(&rights).map(|right| denied_verbs(install.api, user, right));
        let denied: Vec<String> = match reviews.buffered(CONCURRENT_REVIEWS).try_collect().await {
            Ok(denied) => denied,
            Err(error) => return results.cannot_see("rbac", "kubegate's rights", &error),
        };
        for (right, verbs) in rights.iter().zip(&denied).filter(|it| !it.1.is_empty()) {
            let (group, resource, (health, purpose)) =
                (&right.group, &right.resource, right.purpose);
            let message = format!(
                "{name} may not {verbs} {resource} in API group {group:?}, so it cannot {purpose}"
            );
            results.add("rbac", health, message);
        }
        if coverage.is_none() {
            let message = "cannot see which rights the loaded rules need";
            results.add("rbac", Health::Unknown, message);
        } else if denied.iter().all(String::is_empty) {
            let message = format!("{name} has the rights that it needs");
            results.add("rbac", Health::Ok, message);
        }
    }
}

/// Joined by commas. Empty if the user has the right.
async fn denied_verbs(api: &Api, user: &UserInfo, right: &Right) -> Result<String, ApiError> {
    let whole = right.resource.as_str();
    let (resource, subresource) = whole.split_once('/').unwrap_or((whole, ""));
    let mut denied = Vec::new();
    for verb in right.verbs.split(' ') {
        let attributes = json!({
            "verb": verb, "group": right.group, "resource": resource, "subresource": subresource,
            "namespace": right.namespace, "name": right.name,
        });
        if !access::allows(api, user, &attributes).await? {
            denied.push(verb);
        }
    }
    Ok(denied.join(", "))
}

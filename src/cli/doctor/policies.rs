//! The cluster's policies, their definitions, and whether the replicas have loaded them.

use std::sync::Arc;

use super::{CheckResults, Health, Installation, poll_until, stored};
use crate::admission::policies::PolicySelector;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::discovery::Discovery;
use crate::controllers::coverage::Coverage;
use crate::controllers::reports::ReportApi;
use crate::k8s::collection::Collection;
use crate::k8s::pointer::{items, text};
use crate::policy::{self, Compiled, Exception, GlobalEntry, Options, Policy, PolicyKind};

/// The conditions in which the leader says that background rules fail.
const BACKGROUND: [&str; 4] = [
    "Reconciled",
    "Executed",
    "RBACPermissionsGranted",
    "RequestsSeen",
];

pub(super) struct StoredPolicies {
    pub(super) policies: Vec<Arc<Policy>>,
    pub(super) exceptions: Vec<Arc<Exception>>,
    /// Whether every kind could be read.
    pub(super) is_whole: bool,
    /// Whether every kind could be read, and nothing is wrong with any policy.
    is_valid: bool,
}

/// `selector` is the replicas', if they can be seen.
pub(super) async fn read(
    api: &Api,
    selector: Option<&PolicySelector>,
    results: &mut CheckResults,
) -> StoredPolicies {
    let (mut documents, mut is_valid) = (Vec::new(), true);
    let mut unread: Vec<(&str, ApiError)> = Vec::new();
    match served_kinds(api, results).await {
        Ok(collections) => {
            for (kind, version) in collections {
                let collection = Collection::new(kind.group(), &version, kind.plural());
                match api.list(collection.path(), |it| it).await {
                    Ok(found) => documents.extend(found),
                    Err(error) => unread.push((kind.plural(), error)),
                }
            }
        }
        Err(error) => {
            results.cannot_see("crds", "which are installed", &error);
            unread.push(("any policy", error));
        }
    }
    if let Some((_, error)) = unread.first() {
        let kinds = Vec::from_iter(unread.iter().map(|(kind, _)| *kind));
        results.cannot_see("policies", &kinds.join(", "), error);
        is_valid = false;
    }
    if let Some(selector) = selector.filter(|selector| !selector.takes_all()) {
        let left = documents.extract_if(.., |it| !selector.takes(it)).count();
        let message = format!("--policy-selector `{selector}` leaves out {left} of the cluster's");
        results.add("policies", Health::Ok, message);
    }
    let (mut policies, mut exceptions) = (Vec::new(), Vec::new());
    for document in &documents {
        let compiled = policy::compile(document, &Options::default());
        for problem in compiled.problems() {
            is_valid = false;
            let (health, summary) = match selector {
                Some(_) => (Health::Broken, "not Ready"),
                None => (
                    Health::Unknown,
                    "cannot see whether kubegate takes one that it cannot run",
                ),
            };
            results.add("policies", health, format!("{summary}: {problem}"));
        }
        let conditions = ["/status/conditions", "/status/conditionStatus/conditions"];
        for condition in conditions.iter().flat_map(|it| items(document, it)) {
            if BACKGROUND.contains(&text(condition, "/type"))
                && text(condition, "/status") == "False"
            {
                let message = format!("{}: {}", compiled.key(), text(condition, "/message"));
                results.add("background", Health::Warning, message);
            }
        }
        match compiled {
            Compiled::Policy(policy) => policies.push(policy),
            Compiled::Exception(exception) => exceptions.push(exception),
        }
    }
    StoredPolicies {
        policies,
        exceptions,
        is_whole: unread.is_empty(),
        is_valid,
    }
}

/// Says nothing where there are no entries, or none that may be seen.
pub(super) async fn check_global_context(api: &Api, results: &mut CheckResults) {
    let entries = stored::custom(api, GlobalEntry::ALL.group, GlobalEntry::ALL.resource).await;
    for entry in entries.unwrap_or_default() {
        for condition in items(&entry, "/status/conditions") {
            if (text(condition, "/type"), text(condition, "/status")) == ("Ready", "False") {
                let (name, cause) = (text(&entry, "/metadata/name"), text(condition, "/message"));
                let message = format!("{} {name} fails: {cause}", GlobalEntry::KIND);
                results.add("global context", Health::Warning, message);
            }
        }
    }
}

/// Each kind of policy that is installed, with a version in which to read it.
async fn served_kinds(
    api: &Api,
    results: &mut CheckResults,
) -> Result<Vec<(PolicyKind, String)>, ApiError> {
    let discovery = Discovery::new(api.clone());
    // Reading CRDs takes rights that few users have, but anybody may read discovery.
    let version = async |group, plural| match discovery.stored_version(group, plural).await {
        Err(error) if error.code() == Some(403) => stored::served_version(api, group, plural).await,
        outcome => outcome,
    };
    let (mut missing, mut served) = (Vec::new(), Vec::new());
    let policies = (PolicyKind::ALL.iter()).map(|kind| (kind.group(), kind.plural(), Some(*kind)));
    let others = ReportApi::WgPolicy
        .collections()
        .into_iter()
        .chain([GlobalEntry::ALL]);
    for (group, plural, kind) in policies.chain(others.map(|it| (it.group, it.resource, None))) {
        match version(group, plural).await? {
            None => missing.push(format!("{plural}.{group}")),
            Some(version) => served.extend(kind.map(|kind| (kind, version))),
        }
    }
    if missing.is_empty() {
        let message = "the policy and report definitions are installed";
        results.add("crds", Health::Ok, message);
    } else {
        let message = format!(
            "not installed: {}; `kubectl create --filename manifests/crds` adds them and replaces none",
            missing.join(", ")
        );
        results.add("crds", Health::Warning, message);
    }
    Ok(served)
}

impl StoredPolicies {
    /// The rules of the stored policies, when no replica is known to run them.
    pub(super) fn unserved(&self, results: &mut CheckResults) -> Coverage {
        self.report_if_valid("valid", results);
        Coverage::unserved(&self.policies)
    }

    /// What the replicas have loaded, if that can be seen.
    pub(super) async fn coverage(
        &self,
        install: &Installation<'_>,
        results: &mut CheckResults,
    ) -> Option<Coverage> {
        let unloaded = |coverage: &Coverage| -> Vec<Arc<Policy>> {
            let is_loaded = |policy: &Policy| coverage.policies.contains(&policy.key().to_string());
            (self.policies.iter().filter(|it| !is_loaded(it)).cloned()).collect()
        };
        let is_settled =
            |found: &Option<_>| found.as_ref().is_some_and(|it| unloaded(it).is_empty());
        let read = async || Coverage::read(install.api, install.namespace).await;
        let found = poll_until(read, is_settled).await;
        let mut coverage = (found.map_err(|error| error.to_string()))
            .and_then(|found| found.ok_or_else(|| "no leader has published that".to_owned()))
            .inspect_err(|cause| results.cannot_see("policies", "which rules are loaded", cause))
            .ok()?;
        let unloaded = unloaded(&coverage);
        for policy in &unloaded {
            let message = format!("kubegate has not loaded {}", policy.key());
            results.add("policies", Health::Broken, message);
        }
        if unloaded.is_empty() {
            self.report_if_valid(if coverage.observes { "valid" } else { "Ready" }, results);
        }
        coverage.rules.extend(Coverage::unserved(&unloaded).rules);
        if coverage.rules.is_empty() {
            let message = "no rule is loaded, so nothing is enforced";
            results.add("policies", Health::Warning, message);
        }
        if coverage.rules_left_out > 0 {
            let message = format!("{} rules do not fit in the list", coverage.rules_left_out);
            results.add("policies", Health::Warning, message);
        }
        Some(coverage)
    }

    fn report_if_valid(&self, quality: &str, results: &mut CheckResults) {
        if self.is_valid {
            let message = format!("{} in the cluster, all {quality}", self.policies.len());
            results.add("policies", Health::Ok, message);
        }
    }
}

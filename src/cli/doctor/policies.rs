//! The cluster's policies, their definitions, and whether the replicas have loaded them.

use std::sync::Arc;

use super::{Findings, Health, patiently, stored};
use crate::admission::policies::PolicySelector;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::discovery::Discovery;
use crate::controllers::coverage::Coverage;
use crate::k8s::collection::Collection;
use crate::policy::{self, Compiled, Options, Policy, PolicyKind};

pub(super) const REPORTS: (&str, [&str; 2]) =
    ("wgpolicyk8s.io", ["policyreports", "clusterpolicyreports"]);

pub(super) struct Stored {
    pub(super) policies: Vec<Arc<Policy>>,
    /// Whether every kind could be read, and nothing is wrong with any policy.
    is_sound: bool,
}

/// `selector` is the replicas', if they can be seen.
pub(super) async fn read(
    api: &Api,
    selector: Option<&PolicySelector>,
    findings: &mut Findings,
) -> Stored {
    let (mut documents, mut is_sound) = (Vec::new(), true);
    let mut unread: Vec<(&str, ApiError)> = Vec::new();
    match served_kinds(api, findings).await {
        Ok(collections) => {
            for (kind, version) in collections {
                let collection = Collection::new(kind.group(), &version, kind.plural());
                match stored::list(api, collection).await {
                    Ok(found) => documents.extend(found),
                    Err(error) => unread.push((kind.plural(), error)),
                }
            }
        }
        Err(error) => {
            findings.cannot_see("crds", "which are installed", &error);
            unread.push(("any policy", error));
        }
    }
    if let Some((_, error)) = unread.first() {
        let kinds = Vec::from_iter(unread.iter().map(|(kind, _)| *kind));
        findings.cannot_see("policies", &kinds.join(", "), error);
        is_sound = false;
    }
    if let Some(selector) = selector.filter(|selector| !selector.takes_all()) {
        let left = documents.extract_if(.., |it| !selector.takes(it)).count();
        let message = format!("--policy-selector `{selector}` leaves out {left} of the cluster's");
        findings.add("policies", Health::Ok, message);
    }
    let mut policies = Vec::new();
    for document in &documents {
        let compiled = policy::compile(document, &Options::default());
        for problem in compiled.problems() {
            is_sound = false;
            match selector {
                Some(_) => {
                    findings.add("policies", Health::Broken, format!("not Ready: {problem}"))
                }
                None => findings.cannot_see(
                    "policies",
                    "whether kubegate takes one that it cannot run",
                    problem,
                ),
            }
        }
        if let Compiled::Policy(policy) = compiled {
            policies.push(policy);
        }
    }
    Stored { policies, is_sound }
}

/// Each kind of policy that is installed, with a version in which to read it.
async fn served_kinds(
    api: &Api,
    findings: &mut Findings,
) -> Result<Vec<(PolicyKind, String)>, ApiError> {
    let discovery = Discovery::new(api.clone());
    // Few may read definitions, and everybody may read discovery.
    let version = async |group, plural| match discovery.stored_version(group, plural).await {
        Err(error) if error.code() == Some(403) => stored::served_version(api, group, plural).await,
        outcome => outcome,
    };
    let (mut missing, mut served) = (Vec::new(), Vec::new());
    let policies = (PolicyKind::ALL.iter()).map(|kind| (kind.group(), kind.plural(), Some(*kind)));
    for (group, plural, kind) in policies.chain(REPORTS.1.map(|plural| (REPORTS.0, plural, None))) {
        match version(group, plural).await? {
            None if kind.is_some_and(|kind| !kind.is_supported()) => {}
            None => missing.push(format!("{plural}.{group}")),
            Some(version) => served.extend(kind.map(|kind| (kind, version))),
        }
    }
    let (health, message) = match missing.join(", ").as_str() {
        "" => (
            Health::Ok,
            "the policy and report definitions are installed".to_owned(),
        ),
        missing => (
            Health::Warning,
            format!(
                "not installed: {missing}; `kubectl create --filename manifests/crds` adds them and replaces none"
            ),
        ),
    };
    findings.add("crds", health, message);
    Ok(served)
}

impl Stored {
    /// For when no replica is known to run them.
    pub(super) fn unserved(&self, findings: &mut Findings) -> Coverage {
        self.approve("valid", findings);
        Coverage::unserved(&self.policies)
    }

    /// What the replicas have loaded, if that can be seen.
    pub(super) async fn coverage(
        &self,
        api: &Api,
        namespace: &str,
        findings: &mut Findings,
    ) -> Option<Coverage> {
        let unloaded = |coverage: &Coverage| -> Vec<Arc<Policy>> {
            let is_loaded = |policy: &Policy| coverage.policies.contains(&policy.key().to_string());
            (self.policies.iter().filter(|it| !is_loaded(it)).cloned()).collect()
        };
        let is_final = |found: &Result<Option<Coverage>, ApiError>| match found {
            Ok(found) => found.as_ref().is_some_and(|it| unloaded(it).is_empty()),
            Err(_) => true,
        };
        let found = patiently(async || Coverage::read(api, namespace).await, is_final).await;
        let mut coverage = (found.map_err(|error| error.to_string()))
            .and_then(|found| found.ok_or_else(|| "no leader has published that".to_owned()))
            .inspect_err(|cause| findings.cannot_see("policies", "which rules are loaded", cause))
            .ok()?;
        let unloaded = unloaded(&coverage);
        for policy in &unloaded {
            let message = format!("kubegate has not loaded {}", policy.key());
            findings.add("policies", Health::Broken, message);
        }
        if unloaded.is_empty() {
            self.approve(if coverage.observes { "valid" } else { "Ready" }, findings);
        }
        coverage.rules.extend(Coverage::unserved(&unloaded).rules);
        if coverage.rules.is_empty() {
            let message = "no rule is loaded, so nothing is enforced";
            findings.add("policies", Health::Warning, message);
        }
        if coverage.rules_left_out > 0 {
            let message = format!("{} rules do not fit in the list", coverage.rules_left_out);
            findings.add("policies", Health::Warning, message);
        }
        Some(coverage)
    }

    fn approve(&self, quality: &str, findings: &mut Findings) {
        if self.is_sound {
            let message = format!("{} in the cluster, all {quality}", self.policies.len());
            findings.add("policies", Health::Ok, message);
        }
    }
}

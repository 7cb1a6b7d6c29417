//! The native objects for a set of policies.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::cluster::owned::name_prefix;
use crate::engine::Exclusions;
use crate::engine::native::coverage::RuleCover;
use crate::engine::native::{Plurals, Translation, translate};
use crate::k8s::names::is_dns_label;
use crate::policy::{Key, PolicySet};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const SOURCE: &str = "kubegate.io/policy";
/// Of the `spec`, which the server's defaults rule out comparing.
pub(super) const DIGEST: &str = "kubegate.io/digest";
const MAX_NAME: usize = 253;

/// A ValidatingAdmissionPolicy and its binding, which share a name.
pub(crate) struct Native {
    pub(crate) key: Key,
    pub(crate) policy: Value,
    pub(crate) binding: Value,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// By name.
    pub(crate) natives: BTreeMap<String, Native>,
    /// For each policy with an enforcing validate rule.
    pub(crate) coverage: BTreeMap<Key, Vec<RuleCover>>,
}

impl Plan {
    /// `namespace` is kubegate's own, which tells one installation's objects from another's.
    pub(crate) fn new(
        set: &PolicySet,
        exclusions: &Exclusions,
        namespace: &str,
        plurals: Option<&Plurals>,
    ) -> Self {
        let mut plan = Self::default();
        for Translation { key, spec, rules } in translate(set, exclusions, plurals) {
            plan.coverage.insert(key.clone(), rules);
            let Some(spec) = spec else { continue };
            let name = name(&key, namespace);
            let object = |kind, spec: Value| {
                let source = format!("{} {key}", key.kind.kind());
                json!({
                    "apiVersion": API_VERSION,
                    "kind": kind,
                    "metadata": {"name": name, "annotations": {SOURCE: source, DIGEST: digest(&spec.to_string())}},
                    "spec": spec,
                })
            };
            let binding = json!({"policyName": name, "validationActions": ["Deny"]});
            let native = Native {
                policy: object("ValidatingAdmissionPolicy", spec),
                binding: object("ValidatingAdmissionPolicyBinding", binding),
                key,
            };
            plan.natives.insert(name, native);
        }
        plan
    }

    pub(crate) fn cover(&self, policy: &Key, rule: &str) -> Option<&RuleCover> {
        self.coverage
            .get(policy)?
            .iter()
            .find(|cover| cover.rule == rule)
    }

    pub(crate) fn name_of(&self, policy: &Key) -> Option<&str> {
        let found = self
            .natives
            .iter()
            .find(|(_, native)| native.key == *policy);
        found.map(|(name, _)| name.as_str())
    }
}

fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text).split_at(8).0)
}

/// Such as `kubegate.policy.shop.require-owner`. A name from a file need not be a valid one.
fn name(key: &Key, namespace: &str) -> String {
    let start = format!(
        "{}.{}",
        name_prefix(namespace),
        key.kind.kind().to_lowercase()
    );
    let own = key
        .namespace
        .iter()
        .fold(key.name.clone(), |name, namespace| {
            format!("{namespace}.{name}")
        });
    let is_valid =
        own.split('.').all(is_dns_label) && key.namespace.as_deref().is_none_or(is_dns_label);
    match format!("{start}.{own}") {
        whole if is_valid && whole.len() <= MAX_NAME => whole,
        _ => format!("{start}-{}", digest(&key.to_string())),
    }
}

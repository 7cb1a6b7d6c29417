//! The native objects for a set of policies.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::sync::Arc;

use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::images::ListId;
use crate::admission::webhook::handover::{NOT_A_PREVIEW, not_marked};
use crate::cluster::owned::name_prefix;
use crate::engine::Exclusions;
use crate::engine::native::coverage::RuleCover;
use crate::engine::native::inputs::Inputs;
use crate::engine::native::match_conditions::is_translated;
use crate::engine::native::verified_images::has_list;
use crate::engine::native::{Plurals, Translation, Translator};
use crate::k8s::admission::GROUP;
use crate::k8s::attributes::Target;
use crate::k8s::names::is_dns_label;
use crate::policy::{Key, Phase, PolicySet, Selected};

const SOURCE: &str = "kubegate.io/policy";
/// Of the `spec`, which the server's defaults rule out comparing.
pub(crate) const DIGEST: &str = "kubegate.io/digest";
const MAX_NAME: usize = 253;

/// What is known of the API server. The default is for printing, with no server to ask.
#[derive(Clone, Default)]
pub(crate) struct ServerFacts {
    pub(crate) plurals: Option<Plurals>,
    pub(crate) served: Arc<[Target]>,
    /// The version in which it serves MutatingAdmissionPolicies, if we can write them.
    pub(crate) mutation_version: Option<&'static str>,
    pub(crate) inputs: Arc<Inputs>,
}

/// An admission policy and its binding, which share a name.
pub(crate) struct Native {
    pub(crate) key: Key,
    /// As in the policy's `DIGEST`.
    pub(super) digest: String,
    /// Deflated JSON. Parsed, one for Pods and their controllers takes about 60 KiB.
    policy: Box<[u8]>,
    pub(crate) binding: Value,
}

impl Native {
    /// The server would refuse the null that stands for an error, which memory cannot give.
    pub(crate) fn policy(&self) -> Value {
        let text = BufReader::new(DeflateDecoder::new(&*self.policy));
        serde_json::from_reader(text).unwrap_or_default()
    }
}

fn deflated(object: &Value) -> Box<[u8]> {
    let (text, mut bytes) = (object.to_string(), Vec::new());
    (DeflateEncoder::new(text.as_bytes(), Compression::fast()).read_to_end(&mut bytes)).ok();
    bytes.into()
}

/// The native form of the rules of one phase.
#[derive(Default)]
pub(crate) struct PhasePlan {
    /// By name.
    pub(crate) natives: BTreeMap<String, Native>,
    /// For each policy with a rule that enforces in this phase.
    pub(crate) coverage: BTreeMap<Key, Vec<RuleCover>>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) validating: PhasePlan,
    /// It has coverage even where the server would not run it, and then no natives.
    pub(crate) mutating: PhasePlan,
    pub(crate) facts: ServerFacts,
    /// The lists of verified images, each with the name of the native policy that holds it.
    pub(crate) image_lists: BTreeMap<ListId, String>,
    /// The validate rules, Audit ones too, for which a write that passes calls no webhook.
    translated: BTreeSet<RuleId>,
}

impl Plan {
    /// `namespace` is kubegate's own, which tells one installation's objects from another's.
    pub(crate) fn new(
        set: &PolicySet,
        exclusions: &Exclusions,
        namespace: &str,
        facts: &ServerFacts,
    ) -> Self {
        let inputs = Arc::new(Inputs::new(facts.inputs.found.clone()));
        // The proxy judges a preview itself, and has judged a marked write.
        let conditions = [
            json!({"name": "not-a-preview", "expression": NOT_A_PREVIEW}),
            json!({"name": "not-judged-by-the-proxy", "expression": not_marked()}),
        ];
        let translator = Translator {
            exclusions,
            plurals: facts.plurals.as_ref(),
            served: &facts.served,
            inputs: &inputs,
            conditions: &conditions,
            mutates: facts.mutation_version.is_some(),
        };
        let mut plan = Self {
            facts: ServerFacts {
                inputs: Arc::clone(&inputs),
                ..facts.clone()
            },
            ..Self::default()
        };
        translator.translate(set, |phase, translation| {
            let (own, version) = match phase {
                Phase::Mutate => (&mut plan.mutating, facts.mutation_version),
                Phase::Validate | Phase::Background => (&mut plan.validating, Some("v1")),
            };
            own.add(translation, phase, version, namespace);
        });
        let list = |it: Selected| Some((ListId::of(it)?, plan.native_of(it)?.to_owned()));
        plan.image_lists = set
            .rules()
            .filter(|it| has_list(it.rule))
            .filter_map(list)
            .collect();
        let translated = set.rules().filter(|it| {
            (it.policy.admission() && it.rule.phase == Phase::Validate)
                && (!has_list(it.rule) || plan.list_of(*it).is_some())
                && is_translated(*it, &inputs)
        });
        plan.translated = translated.map(rule_id).collect();
        plan
    }

    pub(crate) fn list_of(&self, selected: Selected) -> Option<ListId> {
        ListId::of(selected).filter(|it| self.image_lists.contains_key(it))
    }

    pub(crate) fn of_phase(&self, phase: Phase) -> &PhasePlan {
        match phase {
            Phase::Mutate => &self.mutating,
            Phase::Validate | Phase::Background => &self.validating,
        }
    }

    pub(crate) fn cover(&self, Selected { policy, rule, .. }: Selected) -> Option<&RuleCover> {
        let rules = self.of_phase(rule.phase).coverage.get(policy.key())?;
        rules.iter().find(|cover| *cover.rule == *rule.name)
    }

    /// The name of the native policy that runs the rule, if only in places.
    pub(crate) fn native_of(&self, selected: Selected) -> Option<&str> {
        self.cover(selected).filter(|cover| cover.is_enforced())?;
        let mut natives = self.of_phase(selected.rule.phase).natives.iter();
        let found = natives.find(|(_, native)| native.key == *selected.policy.key());
        found.map(|(name, _)| name.as_str())
    }

    /// Whether a write that the rule lets through as it is calls no webhook. Such a mutate rule is
    /// harmless to run twice.
    pub(crate) fn is_translated(&self, selected: Selected) -> bool {
        match selected.rule.phase {
            Phase::Mutate if selected.rule.body.image_pinning().is_some() => true,
            Phase::Mutate => self.cover(selected).is_some_and(RuleCover::is_complete),
            Phase::Validate | Phase::Background => self.translated.contains(&rule_id(selected)),
        }
    }
}

/// A policy, and the name of one of its rules.
pub(crate) type RuleId = (Key, Arc<str>);

pub(crate) fn rule_id(Selected { policy, rule, .. }: Selected) -> RuleId {
    (policy.key().clone(), Arc::clone(&rule.name))
}

impl PhasePlan {
    fn add(
        &mut self,
        Translation { key, spec, rules }: Translation,
        phase: Phase,
        version: Option<&str>,
        namespace: &str,
    ) {
        self.coverage.insert(key.clone(), rules);
        let Some((spec, version)) = spec.zip(version) else {
            return;
        };
        let name = name(&key, namespace);
        let (kind, binding) = match phase {
            Phase::Mutate => ("MutatingAdmissionPolicy", json!({"policyName": name})),
            Phase::Validate | Phase::Background => (
                "ValidatingAdmissionPolicy",
                json!({"policyName": name, "validationActions": ["Deny"]}),
            ),
        };
        let object = |kind: &str, spec: Value| {
            let (source, digest) = (
                format!("{} {key}", key.kind.kind()),
                digest(&spec.to_string()),
            );
            let object = json!({
                "apiVersion": format!("{GROUP}/{version}"),
                "kind": kind,
                "metadata": {"name": name, "annotations": {SOURCE: source, DIGEST: digest}},
                "spec": spec,
            });
            (object, digest)
        };
        let (policy, digest) = object(kind, spec);
        let (binding, _) = object(&format!("{kind}Binding"), binding);
        let native = Native {
            key,
            digest,
            policy: deflated(&policy),
            binding,
        };
        self.natives.insert(name, native);
    }
}

/// The `DIGEST` annotation of a native policy.
pub(crate) fn noted_digest(object: &Value) -> Option<&Value> {
    object.pointer("/metadata/annotations")?.get(DIGEST)
}

pub(crate) fn digest(text: &str) -> String {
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

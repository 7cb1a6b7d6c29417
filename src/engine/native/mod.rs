//! Translates compiled rules into the CEL of Kubernetes 1.30.
//!
//! A translation gives the engine's answer or says that it cannot tell, never another answer. The
//! engine's own errors are ordinary conditions here, and deny as they do there.
//!
//! | Layer | Files |
//! |---|---|
//! | What the API server is given | this one, `validating`, `mutating`, `match_conditions`, `coverage` |
//! | One rule | `rule`, `exception`, `validation`, `verified_images`, `patch`, `cel_patch` |
//! | The parts of a rule | `filter`, `kinds`, `check`, `pattern`, `scalar`, `condition`, `sets`, `pod_security`, `waivers`, `pod` |
//! | Variables and JMESPath | `scope`, `lookups`, `inputs`, `images`, `jmespath`, `functions`, `arithmetic` |
//! | CEL rules | `cel`, `term`, `cel_image`, `cel_lookups` |
//! | The images that a rule verifies | `image_text` |
//! | JSON values and strings as CEL | `value`, `lists`, `text`, `schema`, `long_lists` |
//! | CEL source | `code` (drafts), `logic` (conditions), `source` (the final text) |
//! | Whether a mutation can change what a rule reads | `reads`, `writes` |
//! | Whether a mutation is safe to run natively | `writable`, `rerun`, `symbolic` |

mod arithmetic;
mod cel;
mod cel_image;
mod cel_lookups;
mod cel_patch;
mod check;
mod code;
mod condition;
pub(crate) mod coverage;
mod exception;
mod filter;
mod functions;
mod image_text;
mod images;
pub(crate) mod inputs;
mod jmespath;
mod kinds;
mod lists;
mod logic;
mod long_lists;
mod lookups;
pub(crate) mod match_conditions;
mod mutating;
mod patch;
mod pattern;
mod pod;
mod pod_security;
mod reads;
mod rerun;
mod rule;
mod scalar;
mod schema;
mod scope;
mod sets;
mod source;
mod symbolic;
mod term;
mod text;
mod validating;
mod validation;
mod value;
pub(crate) mod verified_images;
mod waivers;
mod writable;
mod writes;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value as Json, json};

use self::coverage::RuleCover;
use self::filter::MatchTranslator;
use self::inputs::{Host, Inputs, NamespaceAccess};
pub(crate) use self::kinds::Plurals;
use self::kinds::{KindSet, ResourceRule};
use self::logic::FALSE;
use self::reads::ReadSet;
use self::scope::{RuleInput, Scope};
use self::source::finish;
use crate::engine::Exclusions;
use crate::k8s::admission::NAMESPACE_NAME;
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::names::is_dns_label;
use crate::policy::{Filters, Key, Phase, PolicySet, Requirement, Selected, Selector};

/// Why a rule has no native form, in words that follow "because".
type Untranslatable = Cow<'static, str>;

/// The API server also converts between groups, as with Events. The engine does not.
const SAME_GROUP: &str = "request.resource.group == request.requestResource.group";

/// What native policies are made for.
pub(crate) struct Translator<'a> {
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) plurals: Option<&'a Plurals>,
    /// Every request that the server serves. Empty where there is none to ask.
    pub(crate) served: &'a [Target],
    pub(crate) inputs: &'a Inputs,
    /// Match conditions for every native policy.
    pub(crate) conditions: &'a [Json],
    /// Whether the API server runs MutatingAdmissionPolicies.
    pub(crate) mutates: bool,
}

/// What the API server can do of one policy, in one phase.
pub(crate) struct Translation {
    pub(crate) key: Key,
    /// That of the native policy, unless no rule was translated.
    pub(crate) spec: Option<Json>,
    pub(crate) rules: Vec<RuleCover>,
}

impl Translator<'_> {
    /// Gives `take` one for each policy that has a mutate rule, whether or not the server `mutates`,
    /// and one for each that has an enforcing validate rule. All at once they would take much memory.
    pub(crate) fn translate(&self, set: &PolicySet, mut take: impl FnMut(Phase, Translation)) {
        let mutate_rules = mutating::rules(set);
        let mutating = mutate_rules
            .chunk_by(|(a, _), (b, _)| Arc::ptr_eq(a.selected.policy, b.selected.policy))
            .filter_map(|rules| mutating::policy(rules, self));
        let mut enforced = Vec::new();
        for translation in mutating {
            enforced.extend(translation.rules.iter().map(RuleCover::is_enforced));
            take(Phase::Mutate, translation);
        }
        let mutators = mutate_rules.into_iter().zip(enforced);
        let mutators = mutators.map(|((mut mutator, _), is_enforced)| {
            (mutator.native_unless).take_if(|_| !self.mutates || !is_enforced);
            mutator
        });
        let mutators = Vec::from_iter(mutators);
        let is_enforcing = |Selected { policy, rule, .. }: &Selected| {
            policy.admission() && rule.phase == Phase::Validate && policy.can_intervene(rule)
        };
        let rules = Vec::from_iter(set.rules().filter(is_enforcing));
        (rules.chunk_by(|a, b| Arc::ptr_eq(a.policy, b.policy)))
            .filter_map(|rules| validating::policy(rules, &mutators, self))
            .for_each(|translation| take(Phase::Validate, translation));
    }

    fn policy_host(&self) -> Host<'_> {
        Host {
            served: self.served,
            ..Host::new(self.inputs, NamespaceAccess::Object, Vec::new())
        }
    }

    /// Completes the `own` part of a spec with what brings the requests of `translated` to it.
    fn translation(
        &self,
        key: &Key,
        translated: &[Selected],
        own: &Json,
        mut rules: Vec<RuleCover>,
    ) -> Translation {
        let mut spec = self.matching(key, translated).unwrap_or_else(|reason| {
            rules.iter_mut().for_each(|rule| rule.leave_out(&reason));
            None
        });
        spec.iter_mut()
            .for_each(|spec| json_patch::merge(spec, own));
        let key = key.clone();
        Translation { key, spec, rules }
    }

    fn matching(&self, key: &Key, rules: &[Selected]) -> Result<Option<Json>, Untranslatable> {
        let mut resources: BTreeMap<ResourceRule, BTreeSet<Operation>> = BTreeMap::new();
        for Selected { rule, .. } in rules {
            for resource in KindSet::of([*rule]).resources(self.plurals) {
                (resources.entry(resource).or_default()).extend(rule::operations(rule));
            }
        }
        resources.retain(|_, operations| !operations.is_empty());
        if resources.is_empty() {
            return Ok(None);
        }
        let targets = KindSet::of(rules.iter().map(|selected| selected.rule));
        let (reads, host) = (ReadSet::default(), self.policy_host());
        let scope = Scope::new(RuleInput::Request { may_delete: true }, &reads, &host);
        let is_excluded = MatchTranslator::new(&targets, &scope).is_excluded(self.exclusions);
        let mut conditions = self.conditions.to_vec();
        if is_excluded != FALSE {
            let expression = finish(&(!is_excluded).possibly())?;
            conditions.push(json!({"name": "not-excluded", "expression": expression}));
        }
        if resources.keys().any(ResourceRule::is_versioned) {
            conditions.push(json!({"name": "same-group", "expression": SAME_GROUP}));
        }
        let is_exact = rules
            .iter()
            .any(|selected| selected.rule.matches.is_exact());
        let mut constraints = json!({
            "matchPolicy": if is_exact { "Exact" } else { "Equivalent" },
            "resourceRules": Vec::from_iter(resources.iter().map(|(it, operations)| it.rule(operations))),
        });
        // The expressions test this too. Here it spares other namespaces the work.
        let namespaces = (rules
            .iter()
            .filter(|_| targets.is_namespace() == FALSE || key.namespace.is_some()))
        .map(Selected::namespaces)
        .reduce(|all, own| Some(&all? | &own?));
        let names = (namespaces.flatten()).filter(|all| all.iter().all(|it| is_dns_label(it)));
        let mut required = Vec::from_iter(names.map(|names| Requirement {
            key: NAMESPACE_NAME.to_owned(),
            values: Vec::from_iter(names),
            is_negated: false,
        }));
        // The API server would test a Namespace's own labels, which a classic rule does not.
        if targets.is_namespace() == FALSE {
            let each = rules
                .iter()
                .map(|it| namespace_requirements(&it.rule.matches));
            required.extend(in_common(each));
        }
        if !required.is_empty() {
            let expressions = Vec::from_iter(required.iter().map(Requirement::expression));
            let selector = json!({"namespaceSelector": {"matchExpressions": expressions}});
            json_patch::merge(&mut constraints, &selector);
        }
        Ok(Some(
            json!({"matchConstraints": constraints, "matchConditions": conditions}),
        ))
    }
}

/// What the labels of a request's Namespace must meet for `block` to hold.
fn namespace_requirements(block: &Filters) -> Vec<Requirement> {
    let each = block.filters.iter().map(|filter| {
        let all = (filter.namespace_selector.iter()).flat_map(Selector::all_requirements);
        Vec::from_iter(all.flatten().filter(Requirement::is_valid))
    });
    match block.needs_all {
        true => each.flatten().collect(),
        false => in_common(each),
    }
}

fn in_common(lists: impl Iterator<Item = Vec<Requirement>>) -> Vec<Requirement> {
    let shared = lists.reduce(|mut shared, own| {
        shared.retain(|it| own.contains(it));
        shared
    });
    shared.unwrap_or_default()
}

fn name_of(Selected { policy, rule, .. }: Selected) -> String {
    match &*rule.name {
        "" => format!("policy {}", policy.key()),
        name => format!("policy {} rule {name}", policy.key()),
    }
}

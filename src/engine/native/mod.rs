//! Translates compiled rules into the CEL of Kubernetes 1.30.
//!
//! Every expression gives the engine's answer or an error, never another answer. An error stands
//! for "unknown": CEL's `&&` and `||` get past it only where it cannot matter, and the native policy
//! ignores failures. So the API server denies only what the engine denies, also when it runs out
//! of budget. The engine's own errors are ordinary conditions here, and deny as they do there.
//!
//! | Layer | Files |
//! |---|---|
//! | A policy's spec, and one rule's validations | this one, `rule`, `coverage` |
//! | The parts of a rule | `filter`, `kinds`, `check`, `pattern`, `scalar`, `condition`, `sets` |
//! | Expressions | `scope` (variables), `jmespath`, `functions`, `cel`, `term` |
//! | JSON values and strings as CEL | `value`, `lists`, `text` |
//! | CEL source | `code` (drafts), `source` (the final text) |
//! | Whether a mutation can change what a rule reads | `reads`, `writes` |

mod cel;
mod check;
mod code;
mod condition;
pub(crate) mod coverage;
mod filter;
mod functions;
mod jmespath;
mod kinds;
mod lists;
mod pattern;
mod reads;
mod rule;
mod scalar;
mod scope;
mod sets;
mod source;
mod term;
mod text;
mod value;
mod writes;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value as Json, json};

use self::code::{FALSE, Test};
use self::filter::MatchTranslator;
pub(crate) use self::kinds::Plurals;
use self::kinds::{KindSet, ResourceRule};
use self::reads::ReadSet;
use self::rule::{NativeRule, Violation};
use self::scope::{RuleInput, Scope};
use self::source::{Variables, finish};
use self::writes::MutateRule;
use crate::engine::Exclusions;
use crate::k8s::attributes::Operation;
use crate::policy::{Key, Phase, PolicySet, Selected};
use coverage::{Cover, RuleCover};

/// Why a rule has no native form, in words that follow "because".
type Untranslatable = Cow<'static, str>;

/// A preview stores nothing, and the proxy judges it with a better message and an Event.
const NOT_A_PREVIEW: &str = "!(request.?dryRun.orValue(false) && dyn(request).?options.?dryRun.orValue([]) == ['All', 'All'])";
/// The API server also converts between groups, as with Events. The engine does not.
const SAME_GROUP: &str = "request.resource.group == request.requestResource.group";
/// Well within what etcd stores as one object.
const MAX_POLICY_BYTES: usize = 600_000;

/// What the API server can enforce of one policy.
pub(crate) struct Translation {
    pub(crate) key: Key,
    /// That of a ValidatingAdmissionPolicy, unless no rule was translated.
    pub(crate) spec: Option<Json>,
    pub(crate) rules: Vec<RuleCover>,
}

/// One for each policy that has an enforcing validate rule.
pub(crate) fn translate(
    set: &PolicySet,
    exclusions: &Exclusions,
    plurals: Option<&Plurals>,
) -> Vec<Translation> {
    let mutators: Vec<MutateRule> = set.rules().filter_map(MutateRule::of).collect();
    let is_enforcing = |Selected { policy, rule, .. }: &Selected| {
        policy.admission() && rule.phase == Phase::Validate && policy.can_intervene(rule)
    };
    let rules: Vec<Selected> = set.rules().filter(is_enforcing).collect();
    (rules.chunk_by(|a, b| Arc::ptr_eq(a.policy, b.policy)))
        .filter_map(|rules| policy(rules, &mutators, exclusions, plurals))
        .collect()
}

fn name_of(Selected { policy, rule, .. }: Selected) -> String {
    match &*rule.name {
        "" => format!("policy {}", policy.key()),
        name => format!("policy {} rule {name}", policy.key()),
    }
}

fn policy(
    rules: &[Selected],
    mutators: &[MutateRule],
    exclusions: &Exclusions,
    plurals: Option<&Plurals>,
) -> Option<Translation> {
    let policy = rules.first()?.policy;
    let (mut covers, mut natives) = (Vec::new(), Vec::<(Selected, NativeRule)>::new());
    let (mut left_out, mut body) = (Vec::<Selected>::new(), PolicyExpressions::default());
    for &selected in rules {
        let targets = KindSet::of([selected.rule]);
        let precedes = |earlier: &Selected| {
            policy.stops_at_first_rule()
                && earlier
                    .rule
                    .matches
                    .kinds()
                    .any(|kind| targets.overlaps(kind))
        };
        let earlier = natives.iter().filter(|(earlier, _)| precedes(earlier));
        let is_stopped = Test::any(earlier.map(|(_, native)| native.may_stop.clone()));
        let translated = match left_out.iter().find(|earlier| precedes(earlier)) {
            Some(earlier) => Err(format!(
                "under `applyRules: One` it depends on rule {}",
                earlier.rule.name
            )
            .into()),
            None => rule::translate(selected, mutators, &is_stopped),
        };
        let cover = match translated.and_then(|native| Ok((body.with(&native.violations)?, native)))
        {
            Ok((longer, native)) => {
                let gaps = native.gaps.clone();
                body = longer;
                natives.push((selected, native));
                Cover::Enforced { gaps }
            }
            Err(reason) => {
                left_out.push(selected);
                Cover::LeftOut {
                    reason: reason.into_owned(),
                }
            }
        };
        covers.push(RuleCover {
            rule: selected.rule.name.to_string(),
            cover,
        });
    }
    let spec = spec(&natives, &body, policy.key(), exclusions, plurals).unwrap_or_else(|reason| {
        covers.iter_mut().for_each(|rule| rule.leave_out(&reason));
        None
    });
    Some(Translation {
        key: policy.key().clone(),
        spec,
        rules: covers,
    })
}

fn spec(
    natives: &[(Selected, NativeRule)],
    body: &PolicyExpressions,
    key: &Key,
    exclusions: &Exclusions,
    plurals: Option<&Plurals>,
) -> Result<Option<Json>, Untranslatable> {
    let mut resources: BTreeMap<ResourceRule, BTreeSet<Operation>> = BTreeMap::new();
    for (Selected { rule, .. }, _) in natives {
        for resource in KindSet::of([*rule]).resources(plurals) {
            resources
                .entry(resource)
                .or_default()
                .extend(rule::operations(rule));
        }
    }
    resources.retain(|_, operations| !operations.is_empty());
    if resources.is_empty() || body.validations.is_empty() {
        return Ok(None);
    }
    let targets = KindSet::of(natives.iter().map(|(selected, _)| selected.rule));
    let reads = ReadSet::default();
    let scope = Scope::new(RuleInput::Request { may_delete: true }, &reads);
    let is_excluded = MatchTranslator::new(&targets, &scope).is_excluded(exclusions);
    let mut conditions = vec![json!({"name": "not-a-preview", "expression": NOT_A_PREVIEW})];
    if is_excluded != FALSE {
        conditions.push(json!({"name": "not-excluded", "expression": finish(&!is_excluded)?}));
    }
    if resources.keys().any(ResourceRule::is_versioned) {
        conditions.push(json!({"name": "same-group", "expression": SAME_GROUP}));
    }
    let rules = resources
        .iter()
        .map(|(resource, operations)| resource.rule(operations));
    let is_exact = (natives.iter()).any(|(selected, _)| selected.rule.matches.is_exact());
    let mut spec = json!({
        "failurePolicy": "Ignore",
        "matchConstraints": {"matchPolicy": if is_exact { "Exact" } else { "Equivalent" }, "resourceRules": Vec::from_iter(rules)},
        "matchConditions": conditions,
        "variables": Vec::from_iter(body.variables.iter().map(|(name, source)| json!({"name": name, "expression": source}))),
        "validations": body.validations,
    });
    if let Some(namespace) = &key.namespace {
        // The validations test this too. Here it spares other namespaces the work.
        let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
        json_patch::merge(
            &mut spec,
            &json!({"matchConstraints": {"namespaceSelector": selector}}),
        );
    }
    Ok(Some(spec))
}

/// The expressions of one native policy.
#[derive(Clone, Default)]
struct PolicyExpressions {
    variables: Variables,
    validations: Vec<Json>,
}

impl PolicyExpressions {
    fn with(&self, violations: &[Violation]) -> Result<Self, Untranslatable> {
        let mut body = self.clone();
        for violation in violations {
            // The `!` also shows the server's type check that this is a boolean.
            let expression = body.variables.finish(&format!("!({})", violation.holds))?;
            let mut validation = json!({"expression": expression, "reason": "Forbidden"});
            let messages = json!({"message": violation.message, "messageExpression": violation.message_expression});
            json_patch::merge(&mut validation, &messages);
            body.validations.push(validation);
        }
        let variables = body.variables.iter().map(|(_, source)| source.len());
        let validations = body.validations.iter().map(|it| it.to_string().len());
        match variables.chain(validations).sum::<usize>() > MAX_POLICY_BYTES {
            true => Err("its policy is too large for one native policy".into()),
            false => Ok(body),
        }
    }
}

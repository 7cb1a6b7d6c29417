//! Mutate rules, as a MutatingAdmissionPolicy.
//!
//! The proxy, the native policy and the webhook may each meet one write. So a rule is translated
//! only if running it twice, or ahead of the other mutate rules, gives the same object.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::code::{Code, code};
use super::coverage::{Cover, RuleCover};
use super::filter::request_namespace;
use super::inputs::{Host, Inputs, NamespaceAccess};
use super::kinds::KindSet;
use super::logic::Test;
use super::lookups::check_namespace_reads;
use super::patch::PatchTranslator;
use super::reads::{Extent, FieldPath, ReadSet};
use super::rule::{RuleTranslator, operations};
use super::source::finish;
use super::writes::MutateRule;
use super::{Translation, Translator, Untranslatable, name_of};
use crate::expr::glob::Glob;
use crate::k8s::attributes::Operation;
use crate::k8s::pod_controllers::{CONTAINER_LISTS, JOB_TEMPLATE, TEMPLATE};
use crate::policy::{Mutation, PolicySet, Selected};

/// Unlike `[]`, this has the type that the API server demands.
const NO_OPERATIONS: &str = "[JSONPatch{op: 'test', path: ''}].filter(none, false)";

pub(super) struct NativeMutation {
    /// Where the rule changes the object, or gives an error.
    pub(super) changes: Test,
    /// Lists of JSONPatch operations, each of which is empty where its result is unknown.
    pub(super) patches: Vec<Code>,
    pub(super) reads: BTreeSet<(FieldPath, Extent)>,
}

/// Every mutate rule of `set`, each with its `native_unless`, or else why it is left out.
pub(super) fn rules(set: &PolicySet) -> Vec<(MutateRule<'_>, Option<Untranslatable>)> {
    // No values of the cluster are compiled in, so that every replica comes to the same answer.
    let inputs = Inputs::default();
    let host = Host::new(&inputs, NamespaceAccess::Object, Vec::new());
    let mut all = Vec::from_iter(set.rules().filter_map(MutateRule::of));
    let translated = Vec::from_iter(all.iter().map(|it| translate(it, &host)));
    let clashes = |position: usize, own: &MutateRule, native: &NativeMutation| {
        let (targets, operations) = (
            KindSet::of([own.selected.rule]),
            operations(own.selected.rule),
        );
        let is_pinned_after = set.rules().any(|Selected { rule, .. }| {
            rule.body.image_pinning().is_some()
                && rule.matches.kinds().any(|it| targets.overlaps(it))
        });
        if is_pinned_after && own.touches(&image_fields()) {
            return Err("a second run could take the digest off a pinned image".into());
        }
        let mut namespaces = Vec::<Glob>::new();
        for (at, (other, theirs)) in all.iter().zip(&translated).enumerate() {
            let sees_ours = match theirs {
                Ok(theirs) => own.touches(&theirs.reads),
                Err(_) => at < position,
            };
            let is_apart =
                (own.selected.namespaces().zip(other.namespaces())).is_some_and(|(own, theirs)| {
                    !own.iter()
                        .any(|own| theirs.iter().any(|it| it.matches(own)))
                });
            if at != position
                && !is_apart
                && other.may_run_at(&targets, &operations)
                && (sees_ours || other.touches(&native.reads) || other.overwrites(own))
            {
                let why = || format!("its result may depend on {}", name_of(other.selected));
                namespaces.extend(other.namespaces_at(&targets).ok_or_else(why)?);
            }
        }
        Ok::<_, Untranslatable>(namespaces)
    };
    let verdicts = (all.iter().zip(&translated).enumerate()).map(|(position, (own, native))| {
        clashes(position, own, native.as_ref().map_err(Clone::clone)?)
    });
    let verdicts = Vec::from_iter(verdicts);
    let reasons = Vec::from_iter(all.iter_mut().zip(verdicts).map(|(rule, verdict)| {
        rule.native_unless = verdict.as_ref().ok().cloned();
        verdict.err()
    }));
    all.into_iter().zip(reasons).collect()
}

fn image_fields() -> BTreeSet<(FieldPath, Extent)> {
    let fields = [&[], TEMPLATE, JOB_TEMPLATE]
        .into_iter()
        .flat_map(|pod| CONTAINER_LISTS.map(|list| [pod, &["spec", list, "image"]].concat()));
    let read = |keys: Vec<&str>| FieldPath(keys.into_iter().map(str::to_owned).collect());
    fields.map(|keys| (read(keys), Extent::Content)).collect()
}

pub(super) fn translate(
    mutator: &MutateRule,
    host: &Host,
) -> Result<NativeMutation, Untranslatable> {
    let Selected { policy, rule, .. } = mutator.selected;
    if let Some(Mutation::Cel(mutation)) = rule.body.mutation() {
        return super::cel_patch::translate(mutation, mutator, host);
    }
    let Some(Mutation::Merge(template)) = rule.body.mutation() else {
        return Err("it is not a single `patchStrategicMerge`".into());
    };
    if policy.stops_at_first_rule() || operations(rule).contains(&Operation::Connect) {
        return Err("it runs under `applyRules: One`, or on a CONNECT".into());
    }
    if !rule.context.is_empty() {
        return Err("it has a `context`".into());
    }
    let (reads, patch_reads) = (ReadSet::default(), ReadSet::default());
    let translator = RuleTranslator::new(mutator.selected, &reads, host)?;
    if let Some(gap) = translator.exceptions().into_iter().find_map(|it| it.gap) {
        return Err(format!("it could not be applied {gap}").into());
    }
    let (applies, own_host) = (translator.applies()?, host.of_rule(rule));
    let translator =
        RuleTranslator::new(mutator.selected, &reads, own_host.as_ref().unwrap_or(host))?;
    let conditions = translator.conditions()?;
    let scope = translator
        .scope
        .beside(translator.scope.rule_input, &patch_reads);
    let patch = PatchTranslator::translate(template, &scope, mutator.has_pods)?;
    if mutator.touches(&patch_reads.all()) {
        return Err("it reads what it writes, so a second run could change more".into());
    }
    check_namespace_reads(&reads)?;
    // Kyverno expands every variable of the rule first, also those that nothing uses.
    let mut errs = conditions.errs.clone() | patch.errs;
    for condition in rule.preconditions.any.iter().chain(&rule.preconditions.all) {
        for side in [&condition.key, &condition.value] {
            errs = errs | translator.scope.tree(side)?.errors.any();
        }
    }
    let is_reached = conditions.is_met() & !translator.is_excepted();
    let is_beyond = Test::from(own_host.is_some()) & translator.is_beyond_schema();
    let runs = applies.clone() & !is_beyond & !errs.clone() & is_reached.clone();
    Ok(NativeMutation {
        changes: applies & (errs | is_reached & patch.changes),
        patches: vec![runs.surely().pick(patch.operations, code!("[]"))],
        reads: &reads.all() | &patch_reads.all(),
    })
}

/// `rules` are those of one policy.
pub(super) fn policy(
    rules: &[(MutateRule, Option<Untranslatable>)],
    translator: &Translator,
) -> Option<Translation> {
    let (policy, host) = (rules.first()?.0.selected.policy, translator.policy_host());
    let (mut covers, mut translated, mut mutations) = (Vec::new(), Vec::new(), Vec::<Json>::new());
    for (mutator, reason) in rules {
        let unless = mutator.native_unless.as_deref().unwrap_or_default();
        let expressions = || {
            let is_left = request_namespace().fits_any(unless);
            let expression = |patch| {
                finish(&code!(
                    "{NO_OPERATIONS} + {}",
                    is_left.pick(code!("[]"), patch)
                ))
            };
            let patches = translate(mutator, &host)?.patches.into_iter();
            patches.map(expression).collect::<Result<Vec<_>, _>>()
        };
        let cover = match reason.clone().map_or_else(expressions, Err) {
            Ok(expressions) => {
                mutations.extend(
                    expressions.iter().map(
                        |it| json!({"patchType": "JSONPatch", "jsonPatch": {"expression": it}}),
                    ),
                );
                translated.push(mutator.selected);
                let gap = "in the namespaces where another mutate rule may bear on it".to_owned();
                let gaps = Vec::from_iter((!unless.is_empty()).then_some(gap));
                Cover::Enforced { gaps }
            }
            Err(reason) => Cover::LeftOut {
                reason: reason.into_owned(),
            },
        };
        let rule = mutator.selected.rule.name.to_string();
        covers.push(RuleCover { rule, cover });
    }
    // What it leaves undone, the webhook's match condition still sees.
    let own =
        json!({"failurePolicy": "Ignore", "reinvocationPolicy": "Never", "mutations": mutations});
    Some(translator.translation(policy.key(), &translated, &own, covers))
}

//! Rules as the match conditions of webhooks, so that a write which surely passes calls nobody.
//!
//! A write that a rule may refuse meets a webhook that fails closed. One that a rule may only report
//! on, or whose policy has `failurePolicy: Ignore` and may not refuse it, meets one that fails open.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::code::LIST_LIMITS;
use super::filter::MatchTranslator;
use super::inputs::{Host, Inputs, NamespaceAccess};
use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::reads::ReadSet;
use super::rule::RuleTranslator;
use super::scope::{RuleInput, Scope};
use super::source::finish;
use super::writes::MutateRule;
use super::{Untranslatable, mutating};
use crate::engine::Exclusions;
use crate::k8s::attributes::Operation;
use crate::policy::{FailurePolicy, Phase, Requirement, Selected};

/// The time that the API server takes to compile an expression grows with the square of its length.
const MAX_BYTES: usize = 24_000;
/// For one group of resources. The API server converts the object anew for each.
const MAX_PARTS: usize = 8;
/// Each requirement on the Namespace's labels can double the number of webhooks.
const MAX_REQUIREMENTS: usize = 3;
/// The longest innermost list, and the longest list of lists, that a condition looks through. All
/// rules share one cost limit here, past which the API server would refuse a good write.
const LONGEST_LISTS: [&str; 2] = ["1000", "100"];

/// When the API server is to call one webhook.
#[derive(Clone)]
pub(crate) struct MatchCondition {
    pub(crate) fails_closed: bool,
    /// Whether all of its rules only report, and look nothing up.
    pub(crate) only_reports: bool,
    /// Its `namespaceSelector` must demand these, and may demand one of `namespaces`.
    pub(crate) requirements: Vec<Requirement>,
    pub(crate) namespaces: Option<BTreeSet<String>>,
    /// `None` for every write.
    pub(crate) expression: Option<String>,
}

/// The rules that the webhook runs on one group of resources.
pub(crate) struct WebhookRules<'a> {
    /// Each with whether it is called for whatever the object is.
    pub(crate) rules: Vec<(Selected<'a>, bool)>,
    pub(crate) is_namespaced: bool,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) inputs: &'a Inputs,
    /// Whether a rule that passes has something to say, as with `--events successes`.
    pub(crate) reports_passes: bool,
}

/// One rule's share of the conditions.
struct RuleCondition {
    applies: Test,
    /// Where, if it applies, the webhook that fails closed is called, and where the other is.
    closed: Test,
    open: Test,
    is_translated: bool,
}

impl WebhookRules<'_> {
    pub(crate) fn conditions(&self) -> Vec<MatchCondition> {
        let (host, mut parts, mut size) = (self.host(Vec::new()), vec![Vec::new()], 0);
        for &(selected, is_opaque) in &self.rules {
            let found = self.rule(selected, is_opaque, &host);
            let own = source(&(found.applies & (found.closed | found.open)))
                .map_or(usize::MAX, |it| it.len());
            if size > 0 && own <= MAX_BYTES && size + own > MAX_BYTES && parts.len() < MAX_PARTS {
                parts.push(Vec::new());
                size = 0;
            }
            let fits = size.saturating_add(own) <= MAX_BYTES;
            size += if fits { own } else { 0 };
            parts
                .last_mut()
                .into_iter()
                .for_each(|part| part.push((selected, is_opaque || !fits)));
        }
        (parts.iter())
            .flat_map(|part| self.within(part, Vec::new()))
            .collect()
    }

    fn host(&self, met: Vec<Requirement>) -> Host<'_> {
        let (inputs, asked) = (self.inputs, RefCell::default());
        let namespace = match self.is_namespaced {
            true => NamespaceAccess::Selected { met, asked },
            false => NamespaceAccess::Absent,
        };
        Host { inputs, namespace }
    }

    /// For the namespaces that meet `met`.
    fn within(&self, rules: &[(Selected, bool)], met: Vec<Requirement>) -> Vec<MatchCondition> {
        let host = self.host(met.clone());
        let each = Vec::from_iter(
            rules
                .iter()
                .map(|(it, is_opaque)| self.rule(*it, *is_opaque, &host)),
        );
        if let NamespaceAccess::Selected { asked, .. } = &host.namespace
            && let Some(asked) = asked.take().filter(|_| met.len() < MAX_REQUIREMENTS)
        {
            let side = |is_negated| {
                let requirement = Requirement {
                    is_negated,
                    ..asked.clone()
                };
                self.within(rules, [met.clone(), vec![requirement]].concat())
            };
            return [side(false), side(true)].concat();
        }
        let (targets, reads) = (
            KindSet::of(rules.iter().map(|(it, _)| it.rule)),
            ReadSet::default(),
        );
        let scope = Scope::new(RuleInput::Request { may_delete: true }, &reads, &host);
        let is_excluded = MatchTranslator::new(&targets, &scope).is_excluded(self.exclusions);
        let (closed, open) = (any(&each, |it| &it.closed), any(&each, |it| &it.open));
        let condition = |fails_closed: bool, test: Test| {
            let is_called =
                |it: &RuleCondition| *(if fails_closed { &it.closed } else { &it.open }) != FALSE;
            let own = Vec::from_iter(rules.iter().zip(&each).filter(|(_, it)| is_called(it)));
            let mut namespaces = own.iter().map(|((selected, _), _)| selected.namespaces());
            let namespaces = namespaces.try_fold(BTreeSet::new(), |all, own| Some(&all | &own?));
            let test = (test & !is_excluded.clone()).possibly();
            (test != FALSE).then(|| MatchCondition {
                fails_closed,
                only_reports: (own.iter())
                    .all(|((it, _), own)| own.is_translated && !it.policy.can_intervene(it.rule)),
                requirements: met.clone(),
                namespaces: namespaces.filter(|_| self.is_namespaced),
                expression: source(&test).ok().filter(|_| test != TRUE),
            })
        };
        // One call runs every rule, so a second would only repeat it.
        let both = [
            condition(false, open & !closed.clone()),
            condition(true, closed),
        ];
        both.into_iter().flatten().collect()
    }

    fn rule(&self, selected: Selected, is_opaque: bool, host: &Host) -> RuleCondition {
        let Selected { policy, rule, .. } = selected;
        let fails_closed = policy.failure_policy() == FailurePolicy::Fail;
        let reads = ReadSet::default();
        let translator = RuleTranslator::new(selected, &reads, host).ok();
        let translator = translator.as_ref().filter(|_| !is_opaque);
        let enforces = Test::from(policy.can_intervene(rule))
            & match translator {
                Some(it) if rule.phase == Phase::Validate => it.matcher().enforces(policy, rule),
                _ => TRUE,
            };
        let translated = translator.and_then(|it| objections(it, host).ok());
        let is_translated = translated.is_some();
        let (may_object, denies) = translated.unwrap_or((TRUE, FALSE));
        let (closed, mut open) = match fails_closed {
            true => (
                enforces.clone() & may_object.clone(),
                !enforces.clone() & may_object,
            ),
            false => ((enforces.clone() & denies).surely(), may_object),
        };
        if let Some(translator) = translator.filter(|_| !policy.background()) {
            // No scan will tell that an update has mended what a report says.
            let is_update = translator
                .scope
                .operation()
                .equals(&Operation::Update.as_str().into());
            open = !enforces & is_update | open;
        }
        RuleCondition {
            applies: translator
                .and_then(|it| it.applies().ok())
                .unwrap_or(TRUE)
                .possibly(),
            closed: closed.possibly(),
            open: Test::from(self.reports_passes) | open.possibly(),
            is_translated,
        }
    }
}

/// Where a rule that applies may do anything but pass or skip, and where it denies if it enforces.
fn objections(rule: &RuleTranslator, host: &Host) -> Result<(Test, Test), Untranslatable> {
    if let Some(mutator) = MutateRule::of(rule.selected) {
        return Ok((mutating::translate(&mutator, host)?.changes, FALSE));
    }
    let (applies, conditions, body) = (rule.applies()?, rule.conditions()?, rule.body()?);
    let (is_met, is_excepted) = (conditions.is_met(), rule.is_excepted());
    let denies = Test::any(body.violations.into_iter().flatten().map(|it| it.holds));
    // Under `applyRules: One` an earlier rule may have ended the policy.
    let is_sure = Test::from(applies.is_exact() && !rule.selected.policy.stops_at_first_rule());
    Ok((
        conditions.errs | conditions.holds & body.may_object & !is_excepted.clone(),
        is_sure & is_met & denies & !is_excepted,
    ))
}

/// Whether the webhook need not be called for a write that passes this validate rule.
pub(crate) fn is_translated(selected: Selected, inputs: &Inputs) -> bool {
    let (reads, met, asked) = (ReadSet::default(), Vec::new(), RefCell::default());
    let namespace = NamespaceAccess::Selected { met, asked };
    let host = Host { inputs, namespace };
    let found = RuleTranslator::new(selected, &reads, &host).and_then(|it| objections(&it, &host));
    found.is_ok_and(|(may_object, _)| may_object.is_exact() || may_object.possibly() != TRUE)
}

/// Rules that match alike test that once.
fn any(rules: &[RuleCondition], test: fn(&RuleCondition) -> &Test) -> Test {
    let mut groups: Vec<(&Test, Test)> = Vec::new();
    for rule in rules {
        match groups
            .iter_mut()
            .find(|(applies, _)| **applies == rule.applies)
        {
            Some((_, all)) => *all = all.clone() | test(rule).clone(),
            None => groups.push((&rule.applies, test(rule).clone())),
        }
    }
    Test::any(
        groups
            .into_iter()
            .map(|(applies, all)| applies.clone() & all),
    )
}

fn source(test: &Test) -> Result<String, Untranslatable> {
    let limits = LIST_LIMITS.into_iter().zip(LONGEST_LISTS);
    // The `!` shows the server's type check that this is a boolean.
    finish(&limits.fold(format!("!!({test})"), |text, (mark, limit)| {
        text.replace(mark, limit)
    }))
}

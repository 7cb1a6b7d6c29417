//! Rules as the match conditions of webhooks, so that a write which surely passes calls nobody.
//!
//! A write that a rule may refuse meets a webhook that fails closed. One that a rule may only report
//! on, or whose policy has `failurePolicy: Ignore` and may not refuse it, meets one that fails open.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use super::code::LIST_LIMITS;
use super::filter::MatchTranslator;
use super::inputs::{Host, Inputs, NamespaceAccess};
use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::reads::ReadSet;
use super::rule::RuleTranslator;
use super::schema::Schema;
use super::scope::{RuleInput, Scope};
use super::source::{Size, finish};
use super::writes::MutateRule;
use super::{Untranslatable, mutating};
use crate::engine::Exclusions;
use crate::k8s::attributes::{Operation, Target};
use crate::policy::{FailurePolicy, Phase, Requirement, Selected};

/// The longest that the API server should take to compile one condition. A write waits for that
/// after each change of the registration.
const MAX_COMPILE_TIME: Duration = Duration::from_millis(500);
/// For one group of resources. The API server converts the object anew for each.
const MAX_PARTS: usize = 6;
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
    pub(crate) compile_time: Duration,
}

/// The rules that the webhook runs on one group of resources.
pub(crate) struct WebhookRules<'a> {
    /// Each with whether it is called for whatever the object is.
    pub(crate) rules: Vec<(Selected<'a>, bool)>,
    /// Every request that the webhooks are registered for.
    pub(crate) requests: &'a [Target],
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

impl<'a> WebhookRules<'a> {
    /// Also gives the rules for which there was no room, and which therefore call for every write.
    pub(crate) fn conditions(&self) -> (Vec<MatchCondition>, Vec<Selected<'a>>) {
        let in_one_part = |rules: &[(Selected, bool)]| {
            let all = self.within(rules, Vec::new());
            (all.iter().all(|it| it.compile_time <= MAX_COMPILE_TIME)).then_some(all)
        };
        if let Some(conditions) = in_one_part(&self.rules) {
            return (conditions, Vec::new());
        }
        let (host, mut left_out) = (self.host(Vec::new()), Vec::new());
        let (mut parts, mut part, mut size) = (Vec::new(), Vec::new(), Size::default());
        for &(selected, is_opaque) in &self.rules {
            let found = self.rule(selected, is_opaque, &host);
            let own = source(&(found.applies & (found.closed | found.open)));
            let own = own.as_deref().map(Size::of).ok();
            let fitting =
                |size: Size| Some(size + own?).filter(|it| it.compile_time() <= MAX_COMPILE_TIME);
            match (fitting(size), fitting(Size::default())) {
                (Some(sum), _) => size = sum,
                (_, Some(own)) if parts.len() + 1 < MAX_PARTS => {
                    parts.push(std::mem::take(&mut part));
                    size = own;
                }
                _ => {
                    left_out.push(selected);
                    part.push((selected, true));
                    continue;
                }
            }
            part.push((selected, is_opaque));
        }
        parts.push(part);
        // A rule that calls for every write makes the other conditions needless.
        let conditions = in_one_part(&parts.concat()).unwrap_or_else(|| {
            let each = parts.iter().map(|part| self.within(part, Vec::new()));
            each.flatten().collect()
        });
        (conditions, left_out)
    }

    fn host(&self, met: Vec<Requirement>) -> Host<'_> {
        let asked = RefCell::default();
        let namespace = match self.is_namespaced {
            true => NamespaceAccess::Selected { met, asked },
            false => NamespaceAccess::Absent,
        };
        Host::new(self.inputs, namespace, self.requests)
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
            KindSet::of(rules.iter().map(|(it, _)| it.rule)).among(self.requests),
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
            let expression = source(&test).ok();
            let compile_time = expression.as_deref().map(|it| Size::of(it).compile_time());
            (test != FALSE).then(|| MatchCondition {
                compile_time: compile_time.unwrap_or(Duration::MAX),
                fails_closed,
                only_reports: (own.iter())
                    .all(|((it, _), own)| own.is_translated && !it.policy.can_intervene(it.rule)),
                requirements: met.clone(),
                namespaces: namespaces.filter(|_| self.is_namespaced),
                expression: expression.filter(|_| test != TRUE),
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
            let is_update = translator.scope.is_operation(&[Operation::Update]);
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

/// Whether conditions for this request can rely on a schema, which makes them far shorter.
pub(crate) fn has_schema(request: &Target) -> bool {
    Schema::of_requests(std::slice::from_ref(request)).is_some()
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
    let host = Host::new(inputs, namespace, &[]);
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

//! Rules as the match conditions of webhooks, so that a write which surely passes calls nobody.
//!
//! A write that a rule may refuse meets a webhook that fails closed. One that a rule may only report
//! on, or whose policy has `failurePolicy: Ignore` and may not refuse it, meets one that fails open.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use super::code::LIST_LIMITS;
use super::filter::{MatchTranslator, request_namespace};
use super::inputs::{Host, Inputs, NamespaceAccess};
use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::reads::{Extent, FieldPath, ReadSet};
use super::rule::RuleTranslator;
use super::schema::Schema;
use super::scope::{RuleInput, Scope};
use super::source::{Size, finish};
use super::verified_images::has_list;
use super::writes::MutateRule;
use super::{Untranslatable, mutating};
use crate::engine::Exclusions;
use crate::k8s::attributes::{Operation, Target};
use crate::policy::{FailurePolicy, Phase, Requirement, Selected};

/// The longest that the API server should take to compile one condition. A write waits for that
/// after each change of the registration.
const MAX_COMPILE_TIME: Duration = Duration::from_millis(500);
/// For one group of resources. The API server converts the object anew for each.
const MAX_PARTS: usize = 8;
/// Each requirement on the Namespace's labels can double the number of webhooks.
const MAX_REQUIREMENTS: usize = 3;
/// The longest innermost list, and the longest list of lists, that a condition looks through. All
/// rules share one cost limit here, past which the API server would refuse a good write.
const LONGEST_LISTS: [&str; 2] = ["1000", "100"];

/// When the API server is to call one webhook.
#[derive(Clone, PartialEq)]
pub(crate) struct WebhookCondition {
    pub(crate) fails_closed: bool,
    /// Whether all of its rules only report, and look nothing up.
    pub(crate) only_reports: bool,
    /// Its `namespaceSelector` must demand these, and may demand one of `namespaces`.
    pub(crate) requirements: Vec<Requirement>,
    pub(crate) namespaces: Option<BTreeSet<String>>,
    /// `None` for every write.
    pub(crate) expression: Option<String>,
    /// Whether it holds for every write that is not excluded.
    is_constant: bool,
    compile_time: Duration,
}

/// The rules that the webhook runs on one group of resources.
pub(crate) struct WebhookRules<'a> {
    /// Each with whether it is called for whatever the object is.
    pub(crate) rules: Vec<(Selected<'a>, bool)>,
    /// Every request that the webhooks are registered for.
    pub(crate) requests: Vec<Target>,
    pub(crate) is_namespaced: bool,
    pub(crate) exclusions: &'a Exclusions,
    pub(crate) inputs: &'a Inputs,
    /// Whether a rule that passes has something to say, as with `--events successes`.
    pub(crate) reports_passes: bool,
    /// Whether the conditions will be given the list of verified images that the rules share.
    pub(crate) has_list: bool,
}

/// One rule's share of the conditions.
struct RuleCondition {
    applies: Test,
    /// Where, if it applies, the webhook that fails closed is called, and where the other is.
    closed: Test,
    open: Test,
    /// Whether that webhook is called wherever the rule may deny, or only where it surely does.
    fails_closed: bool,
    reads: BTreeSet<(FieldPath, Extent)>,
    is_translated: bool,
}

impl WebhookCondition {
    /// Whether no other webhook need be called beside this one.
    pub(crate) fn covers_all(&self) -> bool {
        self.fails_closed
            && self.is_constant
            && self.requirements.is_empty()
            && self.namespaces.is_none()
    }
}

impl<'a> WebhookRules<'a> {
    /// Longer conditions for all the rules, which cost a write that passes less, if `time` allows.
    pub(crate) fn quicker(&self, time: Duration) -> Option<Vec<WebhookCondition>> {
        self.within(&self.rules, Vec::new(), true, time.min(MAX_COMPILE_TIME))
    }

    /// Conditions that take about `time` at most to compile. Also gives the rules for which there
    /// was no room, and which therefore call for every write.
    pub(crate) fn conditions(&self, time: Duration) -> (Vec<WebhookCondition>, Vec<Selected<'a>>) {
        let in_one_part = |rules: &[(Selected, bool)]| {
            self.within(rules, Vec::new(), false, time.min(MAX_COMPILE_TIME * 2))
        };
        if let Some(conditions) = in_one_part(&self.rules) {
            return (conditions, Vec::new());
        }
        let (mut kept, mut left_out, mut conditions) = (Vec::new(), Vec::new(), Vec::new());
        let mut count = 0;
        for part in self.parts() {
            let room = time.saturating_sub(compile_time(&conditions));
            if count < MAX_PARTS
                && let Some(own) = self.within(&part, Vec::new(), false, room)
            {
                count += 1;
                conditions.extend(own);
                kept.extend(part);
            } else {
                left_out.extend(part.into_iter().map(|(selected, _)| (selected, true)));
            }
        }
        let always = self.within(&left_out, Vec::new(), false, Duration::MAX);
        conditions.extend(always.into_iter().flatten());
        kept.extend(&left_out);
        // A rule that calls for every write makes the other conditions needless.
        let conditions = match conditions.iter().find(|it| it.covers_all()) {
            Some(whole) => vec![whole.clone()],
            None => in_one_part(&kept).unwrap_or(conditions),
        };
        (conditions, left_out.into_iter().map(|(it, _)| it).collect())
    }

    /// The shortest rules come first. Those that ask for a Namespace's labels stay apart, since
    /// their conditions are repeated for each answer.
    fn parts(&self) -> Vec<Vec<(Selected<'a>, bool)>> {
        let sized = self.rules.iter().map(|&(selected, is_opaque)| {
            let host = self.host(Vec::new());
            let found = self.rule(selected, is_opaque, &host);
            let own = source(&(found.applies & (found.closed | found.open)));
            let size = own.map_or(Size::TOO_LARGE, |it| Size::of(&it));
            (
                host.namespace.asked().is_some(),
                size,
                (selected, is_opaque),
            )
        });
        let mut sized = Vec::from_iter(sized);
        sized.sort_by_key(|(asks, size, _)| (*asks, size.compile_time()));
        let mut parts: Vec<(bool, Size, Vec<_>)> = Vec::new();
        for (asks, own, rule) in sized {
            match parts.last_mut() {
                Some((kind, size, rules))
                    if *kind == asks && (*size + own).compile_time() <= MAX_COMPILE_TIME =>
                {
                    *size = *size + own;
                    rules.push(rule);
                }
                _ => parts.push((asks, own, vec![rule])),
            }
        }
        parts.into_iter().map(|(.., rules)| rules).collect()
    }

    fn host(&self, met: Vec<Requirement>) -> Host<'_> {
        let asked = RefCell::default();
        let namespace = match self.is_namespaced {
            true => NamespaceAccess::Selected { met, asked },
            false => NamespaceAccess::Absent,
        };
        Host::new(self.inputs, namespace, self.requests.clone())
    }

    /// For the namespaces that meet `met`. `None` once they would take over `limit` to compile.
    fn within(
        &self,
        rules: &[(Selected, bool)],
        met: Vec<Requirement>,
        repeats_checks: bool,
        limit: Duration,
    ) -> Option<Vec<WebhookCondition>> {
        let host = Host {
            repeats_checks,
            ..self.host(met.clone())
        };
        let mut each = Vec::new();
        for (selected, is_opaque) in rules {
            each.push(self.rule(*selected, *is_opaque, &host));
            if let Some(asked) = (host.namespace.asked()).filter(|_| met.len() < MAX_REQUIREMENTS) {
                let side = |is_negated, limit| {
                    let requirement = Requirement {
                        is_negated,
                        ..asked.clone()
                    };
                    let met = [met.clone(), vec![requirement]].concat();
                    self.within(rules, met, repeats_checks, limit)
                };
                let first = side(false, limit)?;
                let second = side(true, limit.saturating_sub(compile_time(&first)))?;
                return Some([first, second].concat());
            }
        }
        let (targets, reads) = (
            KindSet::of(rules.iter().map(|(it, _)| it.rule)).among(&self.requests),
            ReadSet::default(),
        );
        let scope = Scope::new(RuleInput::Request { may_delete: true }, &reads, &host);
        let is_excluded = MatchTranslator::new(&targets, &scope).is_excluded(self.exclusions);
        let reads_of_all = each.iter().flat_map(|it| &it.reads);
        let is_too_large = scope.has_long_list(reads_of_all.map(|(path, _)| path));
        // In an object that large, a rule may object wherever it applies.
        let large_closed = any(&each, |it| (it.fails_closed && it.closed != FALSE).into());
        let large_open = any(&each, |it| (it.closed != FALSE || it.open != FALSE).into());
        let (closed, open) = (
            any(&each, |it| it.closed.clone()),
            any(&each, |it| it.open.clone()),
        );
        // One call runs every rule, so a second would only repeat it.
        let open = (is_too_large.clone()).choose(
            Test::from(large_open != large_closed) & large_open & !large_closed.clone(),
            open & !closed.clone(),
        );
        let closed = is_too_large.choose(large_closed, closed);
        let condition = |fails_closed: bool, test: Test| {
            let is_called =
                |it: &RuleCondition| it.closed != FALSE || !fails_closed && it.open != FALSE;
            let own = Vec::from_iter(rules.iter().zip(&each).filter(|(_, it)| is_called(it)));
            let mut namespaces = own.iter().map(|((selected, _), _)| selected.namespaces());
            let namespaces = namespaces.try_fold(BTreeSet::new(), |all, own| Some(&all | &own?));
            let is_constant = test == TRUE;
            let test = (test & !is_excluded.clone()).possibly();
            let expression = source(&test).ok();
            let compile_time = expression.as_deref().map(|it| Size::of(it).compile_time());
            (test != FALSE).then(|| WebhookCondition {
                compile_time: compile_time.unwrap_or(Duration::MAX),
                fails_closed,
                is_constant,
                only_reports: (own.iter())
                    .filter(|(_, it)| fails_closed || !it.fails_closed || it.open != FALSE)
                    .all(|((it, _), own)| own.is_translated && !it.policy.can_intervene(it.rule)),
                requirements: met.clone(),
                namespaces: namespaces.filter(|_| self.is_namespaced),
                expression: expression.filter(|_| test != TRUE),
            })
        };
        let both = [condition(false, open), condition(true, closed)];
        Some(Vec::from_iter(both.into_iter().flatten())).filter(|it| compile_time(it) <= limit)
    }

    fn rule(&self, selected: Selected, is_opaque: bool, host: &Host) -> RuleCondition {
        let Selected { policy, rule, .. } = selected;
        // Validation decides what becomes of an image that was not pinned.
        let fails_closed =
            policy.failure_policy() == FailurePolicy::Fail && rule.body.image_pinning().is_none();
        let is_opaque = is_opaque || has_list(rule) && !self.has_list;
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
        if open == closed {
            open = FALSE;
        }
        if let Some(translator) = translator.filter(|_| !policy.background()) {
            // No scan will tell that an update has mended what a report says.
            let is_update = translator.scope.is_operation(&[Operation::Update]);
            open = !enforces & is_update | open;
        }
        let names = selected.namespaces().filter(|_| self.is_namespaced);
        let in_namespace =
            |all: BTreeSet<String>| request_namespace().is_among(all.iter().map(String::as_str));
        RuleCondition {
            applies: translator
                .and_then(|it| it.applies().ok())
                .unwrap_or_else(|| names.map_or(TRUE, in_namespace))
                .possibly(),
            closed: closed.possibly(),
            open: Test::from(self.reports_passes) | open.possibly(),
            fails_closed,
            reads: reads.all(),
            is_translated,
        }
    }
}

/// An estimate of what the API server takes for them all.
pub(crate) fn compile_time(conditions: &[WebhookCondition]) -> Duration {
    (conditions.iter()).fold(Duration::ZERO, |sum, it| {
        sum.saturating_add(it.compile_time)
    })
}

/// Whether a validate rule's condition would hold values of the cluster.
pub(crate) fn reads_inputs(selected: Selected) -> bool {
    let inputs = Inputs::default();
    is_translated(selected, &inputs);
    !inputs.wanted().is_empty()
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
    if let Some(verification) = rule.selected.rule.body.image_pinning() {
        let is_reached = rule.conditions()?.is_met() & !rule.is_excepted();
        return Ok((is_reached & rule.may_pin(verification)?, FALSE));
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
    let host = Host::new(inputs, namespace, Vec::new());
    let found = RuleTranslator::new(selected, &reads, &host).and_then(|it| objections(&it, &host));
    found.is_ok_and(|(may_object, _)| may_object.is_exact() || may_object.possibly() != TRUE)
}

/// Rules that match alike test that once.
fn any(rules: &[RuleCondition], test: fn(&RuleCondition) -> Test) -> Test {
    let mut groups: Vec<(&Test, Test)> = Vec::new();
    for rule in rules {
        match groups
            .iter_mut()
            .find(|(applies, _)| **applies == rule.applies)
        {
            Some((_, all)) => *all = all.clone() | test(rule),
            None => groups.push((&rule.applies, test(rule))),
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::{Options, PolicySet, compile};

    #[test]
    fn a_kind_is_tested_only_if_a_request_may_be_of_another() {
        let rule = json!({"name": "r", "match": {"resources": {"kinds": ["Deployment", "StatefulSet"]}}, "validate": {"pattern": {"spec": {"replicas": 2}}}});
        let spec = json!({"validationFailureAction": "Enforce", "rules": [rule]});
        let policy = json!({"apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": spec});
        let set = PolicySet::new([compile(&policy, &Options::default())]);
        let expression = |kinds: &[&str]| {
            let request = |kind: &&str| Target {
                group: "apps".to_owned(),
                kind: kind.to_string(),
                resource: crate::k8s::kinds::plural(kind),
                ..Target::pod(Target::ANY_NAMESPACE)
            };
            let rules = WebhookRules {
                rules: set.rules().map(|it| (it, false)).collect(),
                requests: kinds.iter().map(request).collect(),
                is_namespaced: true,
                exclusions: &Exclusions::new("kubegate", true, &[], &[], &[]),
                inputs: &Inputs::default(),
                reports_passes: false,
                has_list: false,
            };
            let (mut conditions, _) = rules.conditions(Duration::MAX);
            conditions.pop().unwrap().expression.unwrap()
        };
        assert!(!expression(&["Deployment", "StatefulSet"]).contains("request.kind"));
        assert!(
            expression(&["Deployment", "ReplicaSet"]).contains("request.kind.kind == 'Deployment'")
        );
    }
}

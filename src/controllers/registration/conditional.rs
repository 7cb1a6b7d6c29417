//! Works out the webhooks that are called only for a write that some rule may object to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::interest::{self, Interest};
use crate::admission::backstop::Plan;
use crate::admission::backstop::duty::Duty;
use crate::admission::backstop::plan::{RuleId, rule_id};
use crate::cluster::catalog::ApiResource;
use crate::engine::Exclusions;
use crate::engine::native::coverage::RuleCover;
use crate::engine::native::match_conditions::{
    MatchCondition, WebhookRules, compile_time, has_schema,
};
use crate::k8s::attributes::Operation;
use crate::policy::{Phase, PolicySet, Selected};

/// For all the conditions of one configuration. The API server compiles them before it stores one,
/// and we wait only so long. This also keeps them to 1 MB, within what etcd stores as one object.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(4);

/// Requests that meet the same rules.
#[derive(Clone)]
pub(super) struct Group {
    pub(super) interests: Vec<Interest>,
    pub(super) conditions: Vec<MatchCondition>,
}

#[derive(Clone, Default)]
pub(super) struct Calls {
    /// The requests that call the webhook whatever their object.
    pub(super) always: Vec<Interest>,
    pub(super) conditional: Vec<Group>,
    /// The rules that call it, for some resource, even if the write passes them.
    pub(super) unconditional: BTreeSet<RuleId>,
}

impl Calls {
    pub(super) fn retain(&mut self, keep: impl Fn(&Interest) -> bool) {
        self.always.retain(&keep);
        (self.conditional.iter_mut()).for_each(|group| group.interests.retain(&keep));
        self.conditional.retain(|group| !group.interests.is_empty());
    }
}

pub(super) struct Planner<'a> {
    pub(super) set: &'a PolicySet,
    pub(super) exclusions: &'a Exclusions,
    pub(super) catalog: &'a [ApiResource],
    /// `None` where the backstop is off, or the server has refused the conditions.
    pub(super) plan: Option<&'a Plan>,
    /// Set while the webhook is out of reach and the native policies deny.
    pub(super) relieved_by: Option<&'a Duty>,
    pub(super) reports_passes: bool,
}

impl Planner<'_> {
    pub(super) fn calls(&self, phase: Phase) -> Calls {
        let is_needed = |it: &Selected| match self.plan.zip(self.relieved_by) {
            Some((plan, duty)) if phase == Phase::Validate => {
                let is_native = plan.cover(*it).is_some_and(RuleCover::is_complete)
                    && !duty.not_installed.contains(it.policy.key());
                it.policy.can_intervene(it.rule) && !is_native
            }
            _ => true,
        };
        let (mut calls, mut groups) = (Calls::default(), BTreeMap::new());
        for (interest, rules) in
            interest::of(self.set, self.exclusions, self.catalog, phase, is_needed)
        {
            // The proxy waits to hear from the webhook of any mutate rule that is not translated.
            let is_conditional = |plan: &Plan| {
                phase == Phase::Validate
                    || !self.reports_passes && rules.iter().all(|(it, _)| plan.is_translated(*it))
            };
            if !self.plan.is_some_and(is_conditional) {
                calls
                    .unconditional
                    .extend(rules.iter().map(|(it, _)| rule_id(*it)));
                calls.always.push(interest);
                continue;
            }
            let names = rules
                .iter()
                .map(|(it, is_opaque)| (it.policy.key(), &it.rule.name, *is_opaque));
            // Requests that differ in these would each make the other's condition longer.
            let is_deletion = interest.operation == Operation::Delete;
            let traits = (is_deletion, interest.requests.iter().all(has_schema));
            let key = (Vec::from_iter(names), interest.is_namespaced, traits);
            let (interests, _) = groups.entry(key).or_insert((Vec::new(), rules));
            interests.push(interest);
        }
        let Some(plan) = self.plan else {
            return calls;
        };
        let planned = groups
            .into_iter()
            .map(|((_, is_namespaced, _), (interests, rules))| {
                let rules = WebhookRules {
                    rules,
                    requests: interests
                        .iter()
                        .flat_map(|it| it.requests.clone())
                        .collect(),
                    is_namespaced,
                    exclusions: self.exclusions,
                    inputs: &plan.facts.inputs,
                    reports_passes: self.reports_passes,
                };
                (rules.conditions(MAX_COMPILE_TIME), rules, interests)
            });
        // Where time is short, as many resources as possible get all of theirs.
        let mut planned = Vec::from_iter(planned);
        planned.sort_by_key(|((conditions, _), ..)| compile_time(conditions));
        let mut time = MAX_COMPILE_TIME;
        for (found, rules, interests) in planned {
            let (conditions, left_out) = match compile_time(&found.0) <= time {
                true => found,
                false => rules.conditions(time),
            };
            time = time.saturating_sub(compile_time(&conditions));
            (calls.unconditional).extend(left_out.into_iter().map(rule_id));
            calls.conditional.push(Group {
                interests,
                conditions,
            });
        }
        calls
    }
}

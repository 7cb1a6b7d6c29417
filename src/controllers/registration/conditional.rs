//! Works out the webhooks that are called only for a write that some rule may object to.

use std::collections::BTreeMap;

use super::interest::{self, Interest};
use crate::admission::backstop::Plan;
use crate::admission::backstop::duty::Duty;
use crate::cluster::catalog::ApiResource;
use crate::engine::Exclusions;
use crate::engine::native::coverage::RuleCover;
use crate::engine::native::match_conditions::{MatchCondition, WebhookRules};
use crate::policy::{Phase, PolicySet, Selected};

/// Of all the conditions of one configuration. Well within what etcd stores as one object.
const MAX_BYTES: usize = 600_000;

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
                calls.always.push(interest);
                continue;
            }
            let names = rules
                .iter()
                .map(|(it, is_opaque)| (it.policy.key(), &it.rule.name, *is_opaque));
            let key = (Vec::from_iter(names), interest.is_namespaced);
            let (interests, _) = groups.entry(key).or_insert((Vec::new(), rules));
            interests.push(interest);
        }
        let mut size = 0;
        for (((_, is_namespaced), (interests, rules)), plan) in
            groups.into_iter().zip(self.plan.iter().cycle())
        {
            let rules = WebhookRules {
                rules,
                is_namespaced,
                exclusions: self.exclusions,
                inputs: &plan.facts.inputs,
                reports_passes: self.reports_passes,
            };
            let conditions = rules.conditions();
            let own: usize = conditions
                .iter()
                .flat_map(|it| &it.expression)
                .map(String::len)
                .sum();
            if size + own > MAX_BYTES {
                calls.always.extend(interests);
            } else {
                size += own;
                calls.conditional.push(Group {
                    interests,
                    conditions,
                });
            }
        }
        calls
    }
}

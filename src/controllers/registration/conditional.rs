//! Works out the webhooks that are called only for a write that some rule may object to.
//!
//! The API server quotes a condition to a writer for whom it raises an error, and makes writes wait
//! while it compiles one. So each namespace's own Policies get conditions apart, from what is left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::interest::{self, Interest, Rules};
use crate::admission::backstop::Plan;
use crate::admission::backstop::duty::Duty;
use crate::admission::backstop::images::ListId;
use crate::admission::backstop::plan::{RuleId, rule_id};
use crate::cluster::catalog::ApiResource;
use crate::engine::Exclusions;
use crate::engine::native::coverage::RuleCover;
use crate::engine::native::match_conditions::{
    WebhookCondition, WebhookRules, compile_time, has_schema, reads_inputs,
};
use crate::engine::native::verified_images::has_list;
use crate::k8s::attributes::Operation;
use crate::policy::{Check, ImageVerification, Phase, PolicySet, Selected};

/// For all the conditions of one configuration. The API server compiles them before it stores one.
/// This also keeps them to 1.2 MB, within what etcd stores as one object.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(7);
/// For one group of resources. The API server tests each webhook's selector on every write.
const MAX_NAMESPACES: usize = 16;

/// The lists of verified images that get webhooks of their own.
const MAX_LISTS: usize = 32;

/// Requests that meet the same rules.
#[derive(Clone)]
pub(super) struct Group {
    pub(super) interests: Vec<Interest>,
    pub(super) conditions: Vec<WebhookCondition>,
    /// Where these requests call the webhook always, and so not under these conditions too.
    pub(super) outside: BTreeSet<String>,
    /// Set where the conditions have yet to be given a list of verified images.
    pub(super) listed: Option<Listed>,
}

#[derive(Clone)]
pub(super) struct Listed {
    pub(super) id: ListId,
    pub(super) rules: Vec<RuleId>,
    /// False under `useCache: false`, which asks that every write be verified anew.
    pub(super) may_skip: bool,
}

#[derive(Clone, Default)]
pub(super) struct Calls {
    /// The requests that call the webhook whatever their object.
    pub(super) always: Vec<Interest>,
    pub(super) conditional: Vec<Group>,
    /// The rules that call it, for some resource, even if the write passes them.
    pub(super) unconditional: BTreeSet<RuleId>,
}

impl Group {
    /// Replaces `short`, the conditions of `rules`, if they are still here and `time` allows.
    fn quicken(&mut self, rules: &WebhookRules, short: &[WebhookCondition], time: &mut Duration) {
        let all = &mut self.conditions;
        let start = short
            .first()
            .and_then(|it| all.iter().position(|own| own == it));
        let range = start.map(|start| start..start + short.len());
        let room = time.saturating_add(compile_time(short));
        if let Some(range) = range.filter(|it| all.get(it.clone()) == Some(short))
            && let Some(quick) = rules.quicker(room)
        {
            *time = room.saturating_sub(compile_time(&quick));
            all.splice(range, quick);
        }
    }
}

impl Calls {
    pub(super) fn retain(&mut self, keep: impl Fn(&Interest) -> bool) {
        self.always.retain(&keep);
        (self.conditional.iter_mut()).for_each(|group| group.interests.retain(&keep));
        self.conditional.retain(|group| !group.interests.is_empty());
    }

    fn note_unconditional<'s>(&mut self, rules: impl IntoIterator<Item = Selected<'s>>) {
        self.unconditional.extend(rules.into_iter().map(rule_id));
    }
}

pub(super) struct Planner<'a> {
    pub(super) set: &'a PolicySet,
    pub(super) exclusions: &'a Exclusions,
    pub(super) catalog: &'a [ApiResource],
    /// `None` where the backstop is off, or the server has refused the conditions.
    pub(super) plan: Option<&'a Plan>,
    /// Whether namespaced Policies get conditions.
    pub(super) includes_namespaced: bool,
    /// Set while the webhook is out of reach and the native policies deny.
    pub(super) relieved_by: Option<&'a Duty>,
    pub(super) reports_passes: bool,
}

impl<'a> Planner<'a> {
    pub(super) fn calls(&self, phase: Phase) -> Calls {
        let mut calls = Calls::default();
        let mut groups = self.groups(phase, &mut calls);
        let Some(plan) = self.plan else {
            return calls;
        };
        let mut planned = Vec::new();
        for (position, (group, rules)) in groups.iter().enumerate() {
            for rules in cluster_wide(rules) {
                let rules = self.webhook_rules(plan, group, rules);
                planned.push((rules.conditions(MAX_COMPILE_TIME), rules, position));
            }
        }
        // Where time is short, as many resources as possible get all of theirs.
        planned.sort_by_key(|((conditions, _), ..)| compile_time(conditions));
        let mut time = MAX_COMPILE_TIME;
        for id in self.lists().filter(|_| phase == Phase::Validate) {
            self.add_listed(plan, id, &mut time, &mut calls);
        }
        let (first, mut placed) = (calls.conditional.len(), Vec::new());
        for (found, rules, position) in planned {
            let (conditions, left_out) = match compile_time(&found.0) <= time {
                true => found,
                false => rules.conditions(time),
            };
            time = time.saturating_sub(compile_time(&conditions));
            calls.note_unconditional(left_out);
            if let Some((group, _)) = groups.get_mut(position) {
                group.conditions.extend(conditions.iter().cloned());
            }
            placed.push((first + position, rules, conditions));
        }
        for (mut group, rules) in groups {
            let (own, always) = self.by_namespace(rules);
            calls.note_unconditional(always.iter().map(|(it, _)| *it));
            if let Some(whole) = group.conditions.iter().find(|it| it.covers_all()) {
                group.conditions = vec![whole.clone()];
            } else {
                for rules in own.into_iter().chain([always]) {
                    let rules = self.webhook_rules(plan, &group, rules);
                    let (conditions, left_out) = rules.conditions(time);
                    time = time.saturating_sub(compile_time(&conditions));
                    calls.note_unconditional(left_out);
                    group.conditions.extend(conditions.iter().cloned());
                    placed.push((calls.conditional.len(), rules, conditions));
                }
            }
            calls.conditional.push(group);
        }
        // Last, so that a quicker form takes no other rule's room.
        for (position, rules, short) in placed {
            if let Some(group) = calls.conditional.get_mut(position) {
                group.quicken(&rules, &short, &mut time);
            }
        }
        calls
    }

    /// Those of cluster-wide policies come first.
    fn lists(&self) -> impl Iterator<Item = &'a ListId> + use<'a> {
        let mut all = Vec::from_iter(self.plan.iter().flat_map(|it| it.image_lists.keys()));
        all.retain(|it| self.includes_namespaced || it.key.namespace.is_none());
        all.sort_by_key(|it| it.key.namespace.is_some());
        all.into_iter().take(MAX_LISTS)
    }

    /// A rule and its copies share conditions, so that their list is written out only once.
    fn add_listed(&self, plan: &'a Plan, id: &ListId, time: &mut Duration, calls: &mut Calls) {
        let is_own = |it: &Selected| ListId::of(*it).as_ref() == Some(id) && self.is_needed(it);
        let all = interest::of(
            self.set,
            self.exclusions,
            self.catalog,
            Phase::Validate,
            is_own,
        );
        for is_namespaced in [true, false] {
            let own = all
                .iter()
                .filter(|(it, _)| it.is_namespaced == is_namespaced);
            let mut rules = Rules::from_iter(own.clone().flat_map(|(_, it)| it.iter().copied()));
            rules.sort_by_key(|(it, is_opaque)| (rule_id(*it), !is_opaque));
            rules.dedup_by_key(|(it, _)| rule_id(*it));
            let may_skip = |(it, _): &(Selected, bool)| match it.rule.body.image_verification() {
                Some(ImageVerification::Entries(all)) => all.iter().all(|it| it.uses_cache),
                _ => true,
            };
            let mut group = Group {
                interests: own.map(|(it, _)| it.clone()).collect(),
                conditions: Vec::new(),
                outside: BTreeSet::new(),
                listed: Some(Listed {
                    id: id.clone(),
                    rules: rules.iter().map(|(it, _)| rule_id(*it)).collect(),
                    may_skip: rules.iter().all(may_skip),
                }),
            };
            if !rules.is_empty() {
                let (conditions, left_out) =
                    self.webhook_rules(plan, &group, rules).conditions(*time);
                *time = time.saturating_sub(compile_time(&conditions));
                calls.note_unconditional(left_out);
                group.conditions = conditions;
                calls.conditional.push(group);
            }
        }
    }

    /// False for a rule that is left to the native policies, while the webhook is out of reach.
    fn is_needed(&self, selected: &Selected) -> bool {
        let Some((plan, duty)) = self.plan.zip(self.relieved_by) else {
            return true;
        };
        let Selected { policy, rule, .. } = *selected;
        let mut covers = plan
            .validating
            .coverage
            .get(policy.key())
            .into_iter()
            .flatten();
        let is_native = covers
            .find(|it| *it.rule == *rule.name)
            .is_some_and(RuleCover::is_complete)
            && !duty.not_installed.contains(policy.key());
        match rule.phase {
            Phase::Validate => policy.can_intervene(rule) && !is_native,
            // A tag then gets the native policy's answer at once.
            _ => !(is_native && rule.body.image_pinning().is_some()),
        }
    }

    /// The requests that may have conditions. The others are added to `calls`.
    fn groups(&self, phase: Phase, calls: &mut Calls) -> Vec<(Group, Rules<'a>)> {
        let lists = BTreeSet::from_iter(self.lists());
        let is_needed = |it: &Selected| {
            self.is_needed(it) && !ListId::of(*it).is_some_and(|id| lists.contains(&id))
        };
        // The proxy waits to hear from the webhook of any mutate rule that is not translated.
        let is_conditional = |(it, _): &(Selected, bool)| {
            self.plan.is_some_and(|plan| {
                phase == Phase::Validate || !self.reports_passes && plan.is_translated(*it)
            })
        };
        let mut groups = BTreeMap::new();
        for (interest, rules) in
            interest::of(self.set, self.exclusions, self.catalog, phase, is_needed)
        {
            let (rules, always): (Rules, Rules) = rules.into_iter().partition(is_conditional);
            let unlisted = rules.iter().filter(|(it, _)| has_list(it.rule));
            calls.note_unconditional(always.iter().chain(unlisted).map(|(it, _)| *it));
            let mut namespaces = always
                .iter()
                .map(|(it, _)| it.namespaces().filter(|_| interest.is_namespaced));
            let outside = namespaces.try_fold(BTreeSet::new(), |all, own| Some(&all | &own?));
            let Some(outside) = outside.filter(|_| !rules.is_empty()) else {
                calls.note_unconditional(rules.iter().map(|(it, _)| *it));
                calls.always.push(interest);
                continue;
            };
            calls
                .always
                .extend((!always.is_empty()).then(|| interest.within(&outside)));
            let names = (rules.iter()).map(|(it, is_opaque)| (rule_id(*it), *is_opaque));
            // Requests that differ in these would each make the other's condition longer.
            let is_deletion = interest.operation == Operation::Delete;
            let traits = (is_deletion, interest.requests.iter().all(has_schema));
            let key = (
                Vec::from_iter(names),
                interest.is_namespaced,
                traits,
                outside.clone(),
            );
            let (interests, conditions) = Default::default();
            let (group, _) = (groups.entry(key)).or_insert((
                Group {
                    interests,
                    conditions,
                    outside,
                    listed: None,
                },
                rules,
            ));
            group.interests.push(interest);
        }
        groups.into_values().collect()
    }

    /// The rules of each namespace's Policies, and those that are to call for every write there.
    fn by_namespace(&self, rules: Rules<'a>) -> (Vec<Rules<'a>>, Rules<'a>) {
        let (mut own, mut always) = (BTreeMap::<_, Rules>::new(), Rules::new());
        for (selected, is_opaque) in rules {
            let Some(namespace) = &selected.policy.key().namespace else {
                continue;
            };
            let has_room = own.len() < MAX_NAMESPACES || own.contains_key(namespace);
            // Each edit of such an input would have every condition compiled again.
            match self.includes_namespaced && has_room && !reads_inputs(selected) {
                true => own
                    .entry(namespace)
                    .or_default()
                    .push((selected, is_opaque)),
                false => always.push((selected, true)),
            }
        }
        (own.into_values().collect(), always)
    }

    fn webhook_rules(&self, plan: &'a Plan, group: &Group, rules: Rules<'a>) -> WebhookRules<'a> {
        let interests = group.interests.iter();
        WebhookRules {
            rules,
            requests: interests
                .clone()
                .flat_map(|it| it.requests.clone())
                .collect(),
            is_namespaced: interests.clone().all(|it| it.is_namespaced),
            exclusions: self.exclusions,
            inputs: &plan.facts.inputs,
            reports_passes: self.reports_passes,
            has_list: group.listed.is_some(),
        }
    }
}

/// Rules that hold values of the cluster stay apart from CEL rules, in which a writer can raise an error.
fn cluster_wide<'s>(rules: &Rules<'s>) -> [Rules<'s>; 2] {
    let all = (rules.iter().copied()).filter(|(it, _)| it.policy.key().namespace.is_none());
    let is_cel = |(it, _): (Selected, bool)| {
        (it.rule.body.validation()).is_some_and(|it| matches!(it.check, Check::Cel(_)))
    };
    let has_cel = all.clone().any(is_cel);
    let (apart, others): (Rules, Rules) = all.partition(|(it, _)| has_cel && reads_inputs(*it));
    [apart, others]
}

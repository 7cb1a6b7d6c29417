//! All the policies in force, indexed so that those for other kinds cost a request nothing.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::reads::{Footprint, Footprints, KindFamily};
use super::{Compiled, Exception, Filter, KindSelector, PauseScope, Paused, Phase, Policy, Rule};
use crate::expr::glob::Glob;
use crate::k8s::attributes::{Operation, Target};

#[derive(Default)]
pub(crate) struct PolicySet {
    policies: Vec<Arc<Policy>>,
    /// Every rule, in the order in which they run.
    indexed: Vec<IndexedRule>,
    /// Keyed by kind, or by resource for the rules that name one.
    by_kind: HashMap<String, Vec<usize>>,
    /// The rules that name no kind, or one with wildcards.
    any_kind: Vec<usize>,
    takes_requests: bool,
}

struct IndexedRule {
    policy: Arc<Policy>,
    rule: usize,
    exceptions: Vec<Arc<Exception>>,
    paused: Paused,
    footprints: Footprints,
}

/// The rules that could match a target, in the order in which they run.
#[derive(Clone, Default)]
pub(crate) struct Selection<'s> {
    rules: Vec<Selected<'s>>,
    is_scan: bool,
    family: KindFamily,
}

#[derive(Clone, Copy)]
pub(crate) struct Selected<'s> {
    pub(crate) policy: &'s Arc<Policy>,
    pub(crate) rule: &'s Rule,
    /// The exceptions that name this rule.
    pub(crate) exceptions: &'s [Arc<Exception>],
    pub(crate) paused: &'s Paused,
    footprints: &'s Footprints,
}

impl IndexedRule {
    fn selected(&self) -> Option<Selected<'_>> {
        Some(Selected {
            policy: &self.policy,
            rule: self.policy.rules().get(self.rule)?,
            exceptions: &self.exceptions,
            paused: &self.paused,
            footprints: &self.footprints,
        })
    }
}

impl PolicySet {
    pub(crate) fn new(documents: impl IntoIterator<Item = Compiled>) -> Self {
        let (mut set, mut exceptions) = (Self::default(), Vec::new());
        let mut documents: Vec<Compiled> = documents.into_iter().collect();
        documents.sort_by(|a, b| a.key().cmp(b.key()));
        for document in documents {
            match document {
                Compiled::Policy(policy) => set.policies.push(policy),
                Compiled::Exception(exception) => exceptions.push(exception),
            }
        }
        for policy in set.policies.clone() {
            set.index(&policy, &exceptions);
        }
        set
    }

    /// Takes the rules that `scope` covers out of admission. Scans still run them.
    pub(crate) fn pausing(mut self, scope: Option<&PauseScope>) -> Self {
        for rule in &mut self.indexed {
            rule.paused = scope.map_or(Paused::Nowhere, |it| it.of(rule.policy.key()));
        }
        self
    }

    fn index(&mut self, policy: &Arc<Policy>, exceptions: &[Arc<Exception>]) {
        for (position, rule) in policy.rules().iter().enumerate() {
            let index = self.indexed.len();
            self.takes_requests |= rule.takes_requests();
            let names: Option<Vec<&str>> = rule.matches.kinds().map(KindSelector::name).collect();
            let names = names.unwrap_or_default();
            if names.is_empty() {
                self.any_kind.push(index);
            }
            for name in names {
                let indexed = self.by_kind.entry(name.to_owned()).or_default();
                if indexed.last() != Some(&index) {
                    indexed.push(index);
                }
            }
            let covering = exceptions
                .iter()
                .filter(|exception| exception.covers(policy.key(), &rule.name));
            self.indexed.push(IndexedRule {
                policy: Arc::clone(policy),
                rule: position,
                exceptions: covering.cloned().collect(),
                paused: Paused::Nowhere,
                footprints: Footprints::default(),
            });
        }
    }

    pub(crate) fn policies(&self) -> &[Arc<Policy>] {
        &self.policies
    }

    /// The mutate and validate rules that are in force somewhere, in the order in which they run.
    pub(crate) fn rules(&self) -> impl Iterator<Item = Selected<'_>> {
        (self.all_rules())
            .filter(|it| it.rule.phase != Phase::Background && *it.paused != Paused::Everywhere)
    }

    pub(crate) fn background_rules(&self) -> impl Iterator<Item = Selected<'_>> {
        (self.all_rules()).filter(|it| it.rule.phase == Phase::Background)
    }

    pub(crate) fn all_rules(&self) -> impl Iterator<Item = Selected<'_>> {
        self.indexed.iter().filter_map(IndexedRule::selected)
    }

    /// The rules that admission must consult for `target`.
    pub(crate) fn select(&self, target: &Target) -> Selection<'_> {
        (self.select_with_paused(target)).only(|it| !it.paused.is_in(&target.namespace))
    }

    /// The same as if nothing were paused.
    pub(crate) fn select_with_paused(&self, target: &Target) -> Selection<'_> {
        self.select_where(target, |policy, rule| {
            policy.admission()
                && rule.phase != Phase::Background
                && rule.matches.kinds().any(|kind| kind.selects(target))
                && is_called_for(rule, target)
        })
    }

    /// The rules that a scan of stored objects runs.
    pub(crate) fn select_for_scan(&self, target: &Target) -> Selection<'_> {
        (self.select_for_stored(target)).only(|it| it.policy.background())
    }

    /// The same, also of the policies that turn scans off.
    pub(crate) fn select_for_stored(&self, target: &Target) -> Selection<'_> {
        let selection = self.select_where(target, |_, rule| {
            rule.phase != Phase::Background
                && rule.body.image_pinning().is_none()
                && rule.matches.kinds().any(|kind| kind.selects(target))
        });
        Selection {
            is_scan: true,
            ..selection
        }
    }

    /// The background rules for which `target` could be a trigger or a candidate.
    pub(crate) fn select_background(&self, target: &Target) -> Selection<'_> {
        self.select_where(target, |_, rule| {
            rule.phase == Phase::Background && rule.matches.kinds().any(|kind| kind.selects(target))
        })
    }

    /// Whether a request fires any background rule by way of the proxy or the webhook.
    pub(crate) fn takes_requests(&self) -> bool {
        self.takes_requests
    }

    /// The rules that a request to `target` fires in that way.
    pub(crate) fn select_by_request(&self, target: &Target) -> Selection<'_> {
        self.select_where(target, |_, rule| rule.takes_request(target))
    }

    /// The rules that Kyverno's command line runs. It ignores `admission: false`, and runs a rule
    /// on every operation that its `match` allows.
    pub(crate) fn select_offline(&self, target: &Target) -> Selection<'_> {
        // A payload has no kind, and is for the policies that ask for payloads, not for wildcards.
        self.select_where(target, |_, rule| {
            !target.kind.is_empty() || rule.matches.kinds().any(|kind| kind.name() == Some(""))
        })
    }

    fn select_where(
        &self,
        target: &Target,
        is_wanted: impl Fn(&Policy, &Rule) -> bool,
    ) -> Selection<'_> {
        let named = |name| self.by_kind.get(name).map_or(&[][..], Vec::as_slice);
        let mut positions = [named(&target.kind), named(&target.resource), &self.any_kind].concat();
        positions.sort_unstable();
        positions.dedup();
        let select = |position: usize| {
            let selected = self.indexed.get(position)?.selected()?;
            let Selected { policy, rule, .. } = selected;
            let own_namespace = policy.key().namespace.as_deref();
            let could_match = own_namespace.is_none_or(|own| {
                [own, Target::ANY_NAMESPACE].contains(&target.object_namespace())
            }) && rule.matches.holds(|filter| filter.admits(target))
                && !rule.excludes.always_holds(target);
            (could_match && is_wanted(policy, rule)).then_some(selected)
        };
        let mut rules = Vec::with_capacity(positions.len());
        rules.extend(positions.into_iter().filter_map(select));
        Selection {
            rules,
            is_scan: false,
            family: KindFamily::of(target),
        }
    }
}

/// Whether `rule` has anything to do on the target's operation.
fn is_called_for(rule: &Rule, target: &Target) -> bool {
    let lists_operation = |filter: &Filter| filter.operations.contains(&target.operation);
    match target.operation {
        Operation::Connect if rule.body.image_verification().is_some() => false,
        Operation::Connect if rule.phase == Phase::Mutate => {
            rule.matches.filters.iter().any(lists_operation)
        }
        Operation::Delete => rule.runs_on_deletion(),
        _ => true,
    }
}

impl Selected<'_> {
    /// The only namespaces in which the rule can match, if it names them without wildcards.
    pub(crate) fn namespaces(&self) -> Option<BTreeSet<String>> {
        if let Some(own) = &self.policy.key().namespace {
            return Some(BTreeSet::from([own.clone()]));
        }
        let literal = |filter: &Filter| -> Option<BTreeSet<String>> {
            let name = |glob: &Glob| glob.is_literal().then(|| glob.as_str().to_owned());
            let globs = Some(&filter.namespaces).filter(|globs| !globs.is_empty())?;
            globs.iter().map(name).collect()
        };
        let mut filters = self.rule.matches.filters.iter();
        if self.rule.matches.needs_all {
            return filters.find_map(literal);
        }
        filters.try_fold(BTreeSet::new(), |all, filter| {
            Some(&all | &literal(filter)?)
        })
    }
}

impl<'s> Selection<'s> {
    pub(crate) fn rules(&self) -> &[Selected<'s>] {
        &self.rules
    }

    /// What each rule depends on in an object of the target's kind.
    pub(crate) fn footprints(&self) -> impl Iterator<Item = &'s Arc<Footprint>> {
        (self.rules.iter()).map(|selected| selected.footprints.of(*selected, self.family))
    }

    pub(crate) fn footprint(&self, selected: Selected<'s>) -> &'s Footprint {
        selected.footprints.of(selected, self.family)
    }

    pub(crate) fn is_scan(&self) -> bool {
        self.is_scan
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn mutates(&self) -> bool {
        self.rules.iter().any(|it| it.rule.phase == Phase::Mutate)
    }

    pub(crate) fn validates(&self) -> bool {
        self.rules.iter().any(|it| it.rule.phase == Phase::Validate)
    }

    pub(crate) fn of_phase(self, phase: Phase) -> Self {
        self.only(|selected| selected.rule.phase == phase)
    }

    pub(crate) fn only(mut self, is_wanted: impl Fn(&Selected<'s>) -> bool) -> Self {
        self.rules.retain(is_wanted);
        self
    }

    /// The rules of this selection that `other` lacks.
    pub(crate) fn without(&self, other: &Selection<'_>) -> Self {
        let is_shared = |rule| other.rules.iter().any(|it| std::ptr::eq(it.rule, rule));
        self.clone().only(|own| !is_shared(own.rule))
    }
}

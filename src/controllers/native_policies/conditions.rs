//! What a policy's status says of its native form, and of who judges each of its rules.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::admission::backstop::Plan;
use crate::admission::backstop::images::ListStates;
use crate::admission::backstop::plan::{RuleId, rule_id};
use crate::admission::policies::StatusCondition;
use crate::engine::native::coverage::RuleCover;
use crate::policy::{FailurePolicy, Key, Phase, PolicySet, Selected};

const BACKSTOP: &str = "Backstop";
const NO_NATIVE_MUTATION: &str = "the API server runs no MutatingAdmissionPolicy for kubegate, which takes \
    --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true \
    on Kubernetes 1.34, and the chart's rights";

/// What is in force for writers that go around the proxy.
#[derive(Clone)]
pub(crate) struct ActivePaths {
    pub(crate) webhook: bool,
    /// Whether the validating native policies deny, rather than stand by.
    pub(crate) natives: bool,
    /// The rules that call the webhook even for a write that passes them.
    pub(crate) unconditional: Arc<BTreeSet<RuleId>>,
    pub(crate) lists: ListStates,
}

impl ActivePaths {
    /// Whether the rule's native form waits for what is running to be verified.
    fn is_verifying(&self, selected: Selected, plan: &Plan) -> bool {
        (plan.list_of(selected)).is_some_and(|id| !self.lists.get(&id).is_some_and(|it| it.0))
    }

    /// What is amiss with the rule's list of verified images, as a reason and a message.
    pub(crate) fn list_problem(
        &self,
        selected: Selected,
        plan: &Plan,
    ) -> Option<(&'static str, String)> {
        if self.is_verifying(selected, plan) {
            let message = "it does not deny yet, since what is running is being verified";
            return Some(("Verifying", message.to_owned()));
        }
        self.lists.get(&plan.list_of(selected)?)?.1.clone()
    }
}

/// For an image rule that the API server runs: what becomes of an image that it cannot judge.
pub(crate) fn unpinned_note(selected: Selected, plan: &Plan) -> Option<&'static str> {
    (selected.rule.body.image_verification()).and(plan.native_of(selected))?;
    Some(match selected.policy.failure_policy() {
        FailurePolicy::Fail => "it denies an image without a digest, under failurePolicy: Fail",
        FailurePolicy::Ignore => {
            "it admits an image without a digest unverified, under failurePolicy: Ignore"
        }
    })
}

/// Who judges one rule for a writer that goes around the proxy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Judges {
    pub(crate) now: &'static str,
    /// What happens with every replica down.
    pub(crate) outage: &'static str,
}

impl Judges {
    const NOBODY: &str = "nobody";

    /// `None` for a rule that only reports, or only pins images for another to verify.
    pub(crate) fn of(selected: Selected, plan: &Plan, paths: &ActivePaths) -> Option<Self> {
        let Selected { policy, rule, .. } = selected;
        let is_native = plan.native_of(selected).is_some()
            && (paths.natives || rule.phase == Phase::Mutate)
            && !paths.is_verifying(selected, plan);
        let is_complete = plan.cover(selected).is_some_and(RuleCover::is_complete);
        let fails_closed = policy.failure_policy() == FailurePolicy::Fail;
        let calls_always = paths.unconditional.contains(&rule_id(selected));
        let is_conditional = rule.phase == Phase::Validate && plan.is_translated(selected) && !calls_always
            // The webhook is called for a digest that is not listed, and may then fail open.
            && (fails_closed || rule.body.image_verification().is_none());
        let (now, outage) = match (is_native, paths.webhook) {
            (true, true) if fails_closed && calls_always => ("webhook", "fails writes"),
            (true, _) if is_complete => ("backstop", "holds"),
            (true, false) => ("backstop in places", "holds in places"),
            (false, false) => (Self::NOBODY, "is not enforced"),
            _ if is_conditional => ("webhook", "holds"),
            _ if fails_closed => ("webhook", "fails writes"),
            _ => ("webhook", "is not enforced"),
        };
        (policy.admission() && policy.can_intervene(rule) && rule.body.image_pinning().is_none())
            .then_some(Self { now, outage })
    }
}

/// Why the API server does not run all of a rule by itself, if it does not.
pub(crate) fn shortfall(selected: Selected, plan: &Plan) -> Option<String> {
    match plan.cover(selected) {
        Some(cover) if !cover.is_enforced() => Some(cover.cover.to_string()),
        Some(_)
            if selected.rule.phase == Phase::Mutate && plan.facts.mutation_version.is_none() =>
        {
            Some(format!("left out because {NO_NATIVE_MUTATION}"))
        }
        cover => cover
            .filter(|it| !it.is_complete())
            .map(|it| it.cover.to_string()),
    }
}

fn title(selected: Selected) -> String {
    match &*selected.rule.name {
        "" => "the policy".to_owned(),
        name => format!("rule {name}"),
    }
}

fn by_policy<'s>(
    set: &'s PolicySet,
    keep: impl Fn(&Selected) -> bool,
) -> BTreeMap<Key, Vec<Selected<'s>>> {
    let mut all: BTreeMap<Key, Vec<Selected>> = BTreeMap::new();
    for selected in set.rules().filter(keep) {
        all.entry(selected.policy.key().clone())
            .or_default()
            .push(selected);
    }
    all
}

/// `failures` says why a policy's native form could not be written.
pub(super) fn backstop(
    set: &PolicySet,
    plan: &Plan,
    paths: &ActivePaths,
    failures: &BTreeMap<Key, String>,
) -> BTreeMap<Key, StatusCondition> {
    let condition = |key: &Key, rules: Vec<Selected>| {
        let problem = rules.iter().find_map(|it| {
            let (reason, message) = paths.list_problem(*it, plan)?;
            Some((reason, format!("{}: {message}", title(*it))))
        });
        let lacking = (rules.iter())
            .filter_map(|it| Some(format!("{} is {}", title(*it), shortfall(*it, plan)?)));
        let lacking = Vec::from_iter(lacking).join("; ");
        let (reason, mut message) = match failures.get(key) {
            Some(cause) => (
                "NotInstalled",
                format!("the native policy cannot be written: {cause}"),
            ),
            None if let Some(problem) = problem => problem,
            None if lacking.is_empty() => (
                "Enforced",
                "The API server enforces every enforcing rule by itself".to_owned(),
            ),
            None if rules.iter().any(|it| plan.native_of(*it).is_some()) => {
                ("PartlyEnforced", lacking)
            }
            None => ("NotTranslated", lacking),
        };
        if let Some(note) = rules.iter().find_map(|it| unpinned_note(*it, plan)) {
            message += &format!(
                ". By itself it admits only digests that kubegate has verified, and {note}"
            );
        }
        StatusCondition {
            kind: BACKSTOP,
            holds: reason == "Enforced",
            reason,
            message,
        }
    };
    let policies = by_policy(set, |it| plan.cover(*it).is_some()).into_iter();
    policies
        .map(|(key, rules)| (key.clone(), condition(&key, rules)))
        .collect()
}

pub(super) fn direct_writes(
    set: &PolicySet,
    plan: &Plan,
    paths: &ActivePaths,
    failures: &BTreeMap<Key, String>,
) -> BTreeMap<Key, StatusCondition> {
    let condition = |key: &Key, rules: Vec<Selected>| {
        let paths = &ActivePaths {
            natives: paths.natives && !failures.contains_key(key),
            ..paths.clone()
        };
        let mut groups: BTreeMap<Judges, Vec<String>> = BTreeMap::new();
        for selected in rules {
            (Judges::of(selected, plan, paths).into_iter())
                .for_each(|it| groups.entry(it).or_default().push(title(selected)));
        }
        let holds = groups
            .keys()
            .all(|it| ["backstop", "webhook"].contains(&it.now));
        let lines = groups.iter().map(|(Judges { now, outage }, titles)| {
            format!(
                "{}: judged by {now} around the proxy, and {outage} while kubegate is down",
                titles.join(", ")
            )
        });
        StatusCondition {
            kind: "DirectWritesJudged",
            holds,
            reason: if holds { "Judged" } else { "OnlyThroughProxy" },
            message: format!(
                "The proxy judges every write through it. {}",
                Vec::from_iter(lines).join("; ")
            ),
        }
    };
    let policies = by_policy(set, |it| Judges::of(*it, plan, paths).is_some()).into_iter();
    policies
        .map(|(key, rules)| (key.clone(), condition(&key, rules)))
        .collect()
}

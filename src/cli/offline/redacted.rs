//! A request's results and explanations, without anything that could quote a Secret.

use serde_json::Value;

use super::diff;
use crate::admission::report::publishable;
use crate::engine::{Effect, Explainer, Explanation, RuleResult, Status};
use crate::k8s::attributes::Target;
use crate::k8s::credential::WITHHELD;
use crate::k8s::reference::ObjectReference;
use crate::policy::Selected;

/// An object that a generate or mutate-existing rule would write.
pub(crate) struct OtherObject {
    /// The name of the rule's policy.
    pub(crate) policy: String,
    /// `None` for a downstream.
    pub(crate) before: Option<Value>,
    pub(crate) after: Value,
    /// Whether the rule may have copied a Secret's data to any place in it.
    is_tainted: bool,
}

impl OtherObject {
    fn of(result: &RuleResult, effect: &Effect, is_tainted: bool) -> Option<Self> {
        let (before, after) = match effect {
            Effect::Generate(downstream) => (None, &downstream.object),
            Effect::Patch {
                stored, patched, ..
            } => (Some(stored.clone()), patched),
            Effect::PatchAdmitted(_) => return None,
        };
        Some(Self {
            policy: result.policy.key().name.clone(),
            before,
            after: after.clone(),
            is_tainted: is_tainted || result.may_have_copied_credential_elsewhere(),
        })
    }

    pub(crate) fn diff(&self) -> String {
        let object = ObjectReference::to(&self.after);
        let name = format!("{}/{}", object.kind, object.path());
        match (&self.before, self.is_tainted) {
            (None, true) => format!("{name} is generated; {WITHHELD}\n"),
            (Some(_), true) => format!("{name} is mutated; {WITHHELD}\n"),
            (None, false) => diff([&name, "generated"], &Value::Null, &self.after),
            (Some(before), false) => diff([&name, "mutated"], before, &self.after),
        }
    }
}

#[derive(Default)]
pub(crate) struct RedactedResults {
    pub(crate) results: Vec<RuleResult>,
    pub(crate) explanations: Vec<Explanation>,
    /// The object before and after its mutations.
    pub(crate) mutation: Option<[Value; 2]>,
    pub(crate) others: Vec<OtherObject>,
    /// Whether a mutation may have copied a Secret's data into the object.
    pub(crate) is_tainted: bool,
}

impl RedactedResults {
    pub(crate) fn new(
        explainer: Option<&Explainer>,
        target: &Target,
        results: &[RuleResult],
    ) -> Self {
        let is_tainted = explainer.is_some_and(Explainer::is_tainted)
            || results.iter().any(RuleResult::may_have_copied_credential);
        let others = results.iter().flat_map(|result| {
            (result.effects.iter()).filter_map(move |it| OtherObject::of(result, it, is_tainted))
        });
        let redacted = |result| redact(result, is_tainted, target);
        Self {
            results: results.iter().map(redacted).collect(),
            explanations: Vec::new(),
            mutation: explainer.and_then(|it| it.mutation(target.operation)),
            others: others.collect(),
            is_tainted,
        }
    }

    /// `not_run` gives the caller's own reason, if it has one, for not running a rule.
    pub(crate) fn explain<'s>(
        &mut self,
        explainer: &Explainer,
        rules: impl Iterator<Item = Selected<'s>>,
        target: &Target,
        not_run: impl Fn(&Selected) -> Option<&'static str>,
    ) {
        let explanations = explainer.explain(rules, target, &self.results, not_run);
        self.explanations.extend(explanations);
    }
}

/// `is_tainted` says that the object itself may hold a credential, which any result could quote.
pub(super) fn redact(result: &RuleResult, is_tainted: bool, target: &Target) -> RuleResult {
    let mut result = result.clone();
    result.saw_credential |= is_tainted;
    let fit = with_reason(publishable(&result, target));
    match result.saw_credential {
        true => fit,
        false => RuleResult {
            offenders: result.offenders,
            ..fit
        },
    }
}

/// Kyverno's message for a CEL policy whose conditions do not hold is the bare word.
pub(crate) fn with_reason(mut result: RuleResult) -> RuleResult {
    if result.status == Status::Skip && &*result.message == "skip" {
        result.message = "matchConditions not met".into();
    }
    result
}

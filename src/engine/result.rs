//! What rules found, and the messages that carry it to the caller.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cel::FAILED_CONDITION;
use super::effect::Effect;
use super::request::Request;
use super::validate::PRE_EXISTING;
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::one_line;
use crate::policy::{Key, Mutation, Phase, Policy, Rule};

/// The line of a denial that ends Kyverno's words.
pub(crate) const OFFENDERS_HEADING: &str = "What to change:";
const MAX_OFFENDER_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Status {
    Pass,
    Fail,
    Error,
    Skip,
}

impl Status {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Error => "error",
            Self::Skip => "skip",
        }
    }
}

/// The result of one rule. A rule that did not match, or had nothing to examine, has none.
#[derive(Clone)]
pub(crate) struct RuleResult {
    pub(crate) policy: Arc<Policy>,
    pub(crate) rule: Arc<str>,
    pub(crate) phase: Phase,
    pub(crate) status: Status,
    pub(crate) message: Arc<str>,
    /// A line for each place that breaks the rule, once `find_offenders` has been asked. They are
    /// for the writer alone, and rest on more of the object than the verdict does.
    pub(crate) offenders: Vec<String>,
    /// Whether the request must be refused.
    pub(crate) blocks: bool,
    /// The exceptions that caused a skip.
    pub(crate) exceptions: Vec<Key>,
    /// For a policy report: the rule's `reportProperties`, `exceptions`, and of a failed
    /// `podSecurity` rule `standard`, `version`, `controls` and `controlsJSON`.
    pub(crate) properties: BTreeMap<String, String>,
    /// Whether the rule had a Secret or a token among its variables, which its texts may then quote.
    pub(crate) saw_credential: bool,
    /// What the caller is to write to other objects, and only once the request is stored.
    pub(crate) effects: Vec<Effect>,
    /// The target of a mutate-existing rule that this result is about.
    pub(crate) target: Option<Box<ObjectReference>>,
}

impl RuleResult {
    /// Whether the object got by on an exception, or because it broke the rule already.
    pub(crate) fn is_excused(&self) -> bool {
        !self.exceptions.is_empty() || self.is_pre_existing()
    }

    pub(crate) fn is_pre_existing(&self) -> bool {
        &*self.message == PRE_EXISTING
    }

    /// Whether it only says that tags were pinned. The rule's verdict is another result.
    pub(crate) fn is_pinning(&self) -> bool {
        let pins = |rule: &Rule| rule.name == self.rule && rule.body.image_pinning().is_some();
        self.phase == Phase::Mutate && self.policy.rules().iter().any(pins)
    }

    /// Whether the rule may have put a credential at any place in the object.
    pub(crate) fn may_have_copied_credential(&self) -> bool {
        let is_fixed = |rule: &Rule| {
            rule.name == self.rule && rule.body.mutation().is_some_and(Mutation::is_fixed)
        };
        self.saw_credential
            && (self.phase, self.status) == (Phase::Mutate, Status::Pass)
            && !self.policy.rules().iter().any(is_fixed)
    }

    /// The same for the objects of its effects.
    pub(crate) fn may_have_copied_credential_elsewhere(&self) -> bool {
        let is_fixed = |rule: &Rule| {
            rule.name == self.rule
                && (rule.body.existing_mutation()).is_some_and(|it| it.is_fixed())
        };
        self.saw_credential && !self.policy.rules().iter().any(is_fixed)
    }
}

/// The whole message of a denial: Kyverno's, and then any offenders. `None` when nothing blocks.
pub(crate) fn denial(request: &Request, results: &[RuleResult]) -> Option<String> {
    if let Some(result) = failed_conditions(results).first() {
        return Some(condition_error(request, result));
    }
    let blocking = results.iter().filter(|result| result.blocks);
    let (cel, classic): (Vec<_>, Vec<_>) =
        blocking.partition(|result| result.policy.key().kind.is_cel());
    if cel.is_empty() && classic.is_empty() {
        return None;
    }
    let parts = [classic_denial(request, &classic), cel_denial(request, &cel)];
    let message = Vec::from_iter(parts.into_iter().flatten()).join("\n");
    Some(match offenders(classic.iter().chain(&cel).copied()) {
        listed if listed.is_empty() => message,
        listed => format!(
            "{}\n\n{OFFENDERS_HEADING}\n{listed}",
            message.trim_end_matches('\n')
        ),
    })
}

fn offenders<'r>(results: impl Iterator<Item = &'r RuleResult>) -> String {
    let (mut text, mut left_out) = (String::new(), 0);
    for result in results.filter(|result| !result.offenders.is_empty()) {
        let name = one_line(
            &format!("{}/{}", result.policy.key().name, result.rule),
            400,
        );
        let mut heading = format!("{}:\n", name.trim_end_matches('/'));
        for line in &result.offenders {
            match text.len() < MAX_OFFENDER_BYTES {
                true => text += &format!("{}  - {line}\n", std::mem::take(&mut heading)),
                false => left_out += 1,
            }
        }
    }
    match left_out {
        0 => text,
        count => format!("{text}and {count} more lines\n"),
    }
}

/// The results that block, if all of them are errors in match conditions.
pub(crate) fn failed_conditions(results: &[RuleResult]) -> Vec<&RuleResult> {
    let blocking = results.iter().filter(|result| result.blocks);
    let is_condition = |result: &RuleResult| result.properties.contains_key(FAILED_CONDITION);
    if blocking.clone().all(is_condition) {
        blocking.collect()
    } else {
        Vec::new()
    }
}

/// Kyverno hands match conditions to the API server, so their errors come in its words.
fn condition_error(request: &Request, result: &RuleResult) -> String {
    let (group, resource) = (&request.target().group, &request.target().resource);
    let dot = if group.is_empty() { "" } else { "." };
    let (name, message) = (request.subject_name(), &result.message);
    format!("{resource}{dot}{group} \"{name}\" is forbidden: {message}")
}

fn cel_denial(request: &Request, results: &[&RuleResult]) -> Option<String> {
    let lines = results.iter().map(|result| cel_line(result));
    let lines = lines.collect::<Vec<_>>().join("; ");
    Some(match results.last()?.phase {
        Phase::Validate | Phase::Background => lines,
        Phase::Mutate => format!(
            "Resource: {}/{}, Kind: {}, Errors: [{lines}]",
            request.target().object_namespace(),
            request.subject_name(),
            request.object_kind()
        ),
    })
}

fn cel_line(result: &RuleResult) -> String {
    let verdict = match (result.phase, result.status) {
        (Phase::Mutate, _) => "",
        (Phase::Validate | Phase::Background, Status::Error) => " error",
        (Phase::Validate | Phase::Background, _) => " failed",
    };
    let (policy, message) = (&result.policy.key().name, &result.message);
    format!("Policy {policy}{verdict}: {message}")
}

fn classic_denial(request: &Request, results: &[&RuleResult]) -> Option<String> {
    let mut policies: BTreeMap<&str, Vec<&RuleResult>> = BTreeMap::new();
    for result in results {
        let name = &result.policy.key().name;
        policies.entry(name).or_default().push(result);
    }
    if policies.is_empty() {
        return None;
    }
    if results.iter().all(|result| result.phase == Phase::Mutate) {
        let errors = policies.iter().map(|(name, all)| mutation_error(name, all));
        return Some(Vec::from_iter(errors).join("\n"));
    }
    let name = Some(request.name())
        .filter(|name| !name.is_empty())
        .unwrap_or(request.subject_name());
    let (kind, namespace) = (request.object_kind(), request.target().object_namespace());
    let mut text = format!(
        "\n\nresource {kind}/{namespace}/{name} was blocked due to the following policies \n\n"
    );
    for (policy, mut results) in policies {
        results.sort_by_key(|result| &result.rule);
        text += &format!("{}:\n", yaml_scalar(policy));
        for result in results {
            let (rule, message) = (yaml_scalar(&result.rule), yaml_scalar(&result.message));
            text += &format!("  {rule}: {message}\n");
        }
    }
    Some(text)
}

fn mutation_error(policy: &str, results: &[&RuleResult]) -> String {
    let line = |result: &&RuleResult| format!("{}: {}", result.rule, result.message);
    let rules = Vec::from_iter(results.iter().map(line)).join("; ");
    format!("mutation policy {policy} error: failed to apply policy {policy} rules [{rules}]")
}

/// Quotes as Kyverno's messages do, but never folds a line, so that a message can be searched for.
fn yaml_scalar(text: &str) -> String {
    let text = text
        .trim_end()
        .replace(|c: char| c.is_control() && c != '\n', " ");
    if text.contains('\n') {
        let lines = text.trim_start().lines();
        return lines.fold("|-".to_owned(), |block, line| block + "\n    " + line);
    }
    let is_plain = text.starts_with(char::is_alphanumeric)
        && !text.ends_with(':')
        && !text.contains(": ")
        && !text.contains(" #");
    if is_plain {
        text
    } else {
        format!("'{}'", text.replace('\'', "''"))
    }
}

/// Every failure and error that does not block, and the mutations of `emitWarning` policies.
pub(crate) fn warnings(results: &[RuleResult]) -> Vec<String> {
    let warns = |result: &&RuleResult| match result.status {
        Status::Fail | Status::Error => !result.blocks,
        Status::Pass => result.phase == Phase::Mutate && result.policy.emits_warnings(),
        Status::Skip => false,
    };
    let line = |result: &RuleResult| {
        if result.policy.key().kind.is_cel() {
            return cel_line(result);
        }
        let (policy, rule) = (&result.policy.key().name, &result.rule);
        format!("policy {policy}.{rule}: {}", result.message)
    };
    results.iter().filter(warns).map(line).collect()
}

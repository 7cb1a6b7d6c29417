//! One enforcing rule, as the validations that deny what it denies.

use std::collections::BTreeSet;

use super::Untranslatable;
use super::cel::CelTranslator;
use super::check::may_fail_as_error;
use super::code::{Code, FALSE, TRUE, Test, code};
use super::condition::{ConditionResult, Effect};
use super::filter::{MatchOwner, MatchTranslator, names_roles, request_namespace};
use super::kinds::KindSet;
use super::reads::ReadSet;
use super::scope::{RuleInput, Scope};
use super::source::finish;
use super::text::Str;
use super::writes::{Conflict, MutateRule};
use crate::k8s::attributes::Operation;
use crate::k8s::pod_controllers::JOB_TEMPLATE;
use crate::policy::{
    Action, CelCheck, Check, Exception, Exemption, FailurePolicy, Rule, Selected, Validation,
};

pub(super) struct NativeRule {
    pub(super) violations: Vec<Violation>,
    /// Where the rule is enforced less than the engine enforces it.
    pub(super) gaps: Vec<String>,
    /// Holds at least where the rule ends its policy under `applyRules: One`.
    pub(super) may_stop: Test,
}

/// One of the native policy's `validations`.
pub(super) struct Violation {
    pub(super) holds: Test,
    pub(super) message: String,
    /// The API server falls back on `message` if this fails.
    pub(super) message_expression: Option<String>,
}

impl Violation {
    /// Puts the message on one line, as the API server requires.
    fn of(selected: Selected, holds: Test, text: &str) -> Self {
        let text = if text.trim().is_empty() {
            "validation failed"
        } else {
            text
        };
        let whole = format!("{}: {text}", super::name_of(selected));
        Self {
            holds,
            message: Vec::from_iter(whole.split_whitespace()).join(" "),
            message_expression: None,
        }
    }

    fn with_expression(mut self, selected: Selected, text: Option<Code>) -> Self {
        let name = Code::string(&format!("{}: ", super::name_of(selected)));
        let draft = text.map(|text| format!(r"({name} + string({text})).replace('\n', ' ')"));
        self.message_expression = draft.and_then(|draft| finish(&draft).ok());
        self
    }
}

/// The operations that a rule applies to.
pub(super) fn operations(rule: &Rule) -> BTreeSet<Operation> {
    let (block, all) = (&rule.matches, Operation::ALL);
    let allows = |operation: &Operation| {
        let mut lists = block.filters.iter().map(|filter| &filter.operations);
        let has = |list: &Vec<Operation>| list.is_empty() || list.contains(operation);
        let is_ignored = *operation == Operation::Delete
            && rule
                .body
                .validation()
                .is_some_and(|it| it.check.ignores_deletion());
        !is_ignored
            && if block.needs_all {
                lists.all(has)
            } else {
                lists.any(has)
            }
    };
    all.into_iter().filter(allows).collect()
}

/// `is_stopped` holds where an earlier rule may have ended the policy.
pub(super) fn translate(
    selected: Selected,
    mutators: &[MutateRule],
    is_stopped: &Test,
) -> Result<NativeRule, Untranslatable> {
    let Selected {
        policy,
        rule,
        exceptions,
        ..
    } = selected;
    let Some(validation) = rule.body.validation() else {
        return Err("kubegate cannot run it".into());
    };
    let (targets, operations, reads) = (KindSet::of([rule]), operations(rule), ReadSet::default());
    targets.check()?;
    let may_delete = operations.contains(&Operation::Delete);
    let scope =
        Scope::new(RuleInput::Request { may_delete }, &reads).with_context(&rule.context)?;
    let matcher = MatchTranslator::new(&targets, &scope);
    let mut gaps = Vec::new();

    let own_namespace = policy.key().namespace.as_deref();
    let applies = Test::from(!operations.is_empty())
        & own_namespace.map_or(TRUE, |own| matcher.object_namespace().equals(&own.into()))
        & matcher.rule(rule)?
        & matcher.is_selected(rule)
        & match may_delete {
            true => TRUE,
            false => !scope.operation().equals(&Operation::Delete.as_str().into()),
        }
        & matcher.enforces(policy, rule);
    let gate = policy
        .match_conditions()
        .map(|gate| CelTranslator::conditions(gate, &reads));
    let gate = gate.transpose()?.unwrap_or(ConditionResult {
        holds: TRUE,
        errs: FALSE,
    });
    let preconditions = scope.decide(&rule.preconditions, Effect::Restricts)?;
    let is_excepted = Test::any(
        exceptions
            .iter()
            .map(|exception| exception_applies(exception, &matcher, &mut gaps)),
    );
    let (mut violations, may_pass) = match &validation.check {
        Check::Cel(check) => (cel_violations(selected, check, &reads)?, TRUE),
        _ => violation(selected, validation, &matcher)
            .map(|(only, may_pass)| (vec![only], may_pass))?,
    };
    let is_unmutated = unaffected_by_mutation(selected, mutators, &matcher, &mut gaps)?;
    let may_stop = !is_unmutated.clone()
        | applies.clone()
            & gate.holds.clone()
            & preconditions.holds.clone()
            & !is_excepted.clone()
            & may_pass;
    let is_judged = applies & !is_stopped.clone() & is_unmutated;
    let is_reached = is_judged.clone() & gate.is_met() & preconditions.is_met() & !is_excepted;
    for violation in &mut violations {
        violation.holds = is_reached.clone() & violation.holds.clone();
    }
    if policy.failure_policy() == FailurePolicy::Fail {
        let holds = is_judged & (gate.errs | gate.holds & preconditions.errs);
        let text = "its preconditions or match conditions cannot be evaluated";
        violations.push(Violation::of(selected, holds, text));
    }
    violations.retain(|violation| violation.holds != FALSE);
    Ok(NativeRule {
        violations,
        gaps,
        may_stop,
    })
}

/// Also gives a test that holds at least where the check passes.
fn violation(
    selected: Selected,
    validation: &Validation,
    matcher: &MatchTranslator,
) -> Result<(Violation, Test), Untranslatable> {
    let outcome = matcher
        .scope
        .check(&validation.check, &matcher.scope.object())?;
    let blocks = match selected.policy.failure_policy() {
        FailurePolicy::Fail => outcome.fails_or_errs,
        FailurePolicy::Ignore if may_fail_as_error(&validation.check) => {
            return Err("under `failurePolicy: Ignore`, a pattern with `(key)` or `^(key)` may fail and yet admit".into());
        }
        FailurePolicy::Ignore => outcome.fails & !outcome.may_err,
    };
    let holds = blocks & !is_existing_violation(selected, validation, matcher.targets)?;
    let (text, filled) = message(selected, validation, matcher.scope.rule_input);
    Ok((
        Violation::of(selected, holds, &text).with_expression(selected, filled),
        outcome.may_pass,
    ))
}

/// An error in an expression denies under either failure policy.
fn cel_violations(
    selected: Selected,
    check: &CelCheck,
    reads: &ReadSet,
) -> Result<Vec<Violation>, Untranslatable> {
    if check.params.is_some() {
        return Err("it takes `params`".into());
    }
    let conditions = CelTranslator::conditions(&check.program, reads)?;
    let (mut violations, unread) = (Vec::new(), ReadSet::default());
    let mut translator = CelTranslator::new(&check.program, reads);
    // What only a message reads does not affect the verdict.
    let mut of_messages = CelTranslator::new(&check.program, &unread);
    for assertion in &check.validations {
        let holds =
            conditions.holds.clone() & translator.expression(&assertion.expression)?.not_true();
        let filled = (assertion.message_expression.as_ref())
            .and_then(|text| of_messages.expression(text).ok());
        let violation = Violation::of(selected, holds, &assertion.message);
        violations.push(violation.with_expression(selected, filled.map(|text| text.value.code)));
    }
    let policy = selected.policy;
    if !policy.key().kind.is_cel() || policy.failure_policy() == FailurePolicy::Fail {
        let text = "its conditions cannot be evaluated";
        violations.push(Violation::of(selected, conditions.errs, text));
    }
    Ok(violations)
}

const EXPIRES: &str = "the API server cannot tell when it expires";

/// Where an exception applies. A part that cannot be translated is assumed to hold, so the rule
/// goes unenforced at most where the exception's `match` holds.
fn exception_applies(
    exception: &Exception,
    matcher: &MatchTranslator,
    gaps: &mut Vec<String>,
) -> Test {
    if exception.has_expired() {
        return FALSE;
    }
    if let Some(exemption) = &exception.exemption {
        return cel_exception(exception, exemption, matcher.scope.reads, gaps);
    }
    let matches = matcher.block(&exception.matches, MatchOwner::Exception);
    let mut gap = |reason: &dyn std::fmt::Display| {
        gaps.push(format!(
            "where the exception {} may apply, since {reason}",
            exception.key
        ))
    };
    if matches != FALSE && exception.matches.filters.iter().any(names_roles) {
        gap(&"it names roles");
    }
    if matches != FALSE && exception.expires.is_some() {
        gap(&EXPIRES);
    }
    match matcher.scope.decide(&exception.conditions, Effect::Exempts) {
        Ok(decision) => matches & decision.is_met(),
        Err(_) if matches == FALSE => FALSE,
        Err(reason) => {
            gap(&reason);
            matches
        }
    }
}

/// The same for an exception to a CEL policy.
fn cel_exception(
    exception: &Exception,
    exemption: &Exemption,
    reads: &ReadSet,
    gaps: &mut Vec<String>,
) -> Test {
    let Exception { key, expires, .. } = exception;
    if exemption.is_for_payloads == Some(true) {
        return FALSE;
    }
    let conditions = CelTranslator::conditions(&exemption.program, reads);
    let reason = match &conditions {
        Err(reason) => Some(reason.as_ref()),
        Ok(_) if !exemption.is_total() => Some("it allows only some images or values"),
        Ok(_) => expires.map(|_| EXPIRES),
    };
    gaps.extend(
        reason.map(|reason| format!("where the exception {key} may apply, since {reason}")),
    );
    conditions.map_or(TRUE, |conditions| conditions.holds)
}

/// `allowExistingViolations`: an update of an object that fails the rule already.
fn is_existing_violation(
    selected: Selected,
    validation: &Validation,
    targets: &KindSet,
) -> Result<Test, Untranslatable> {
    let Selected { policy, rule, .. } = selected;
    if !validation.allows_existing_violations
        || policy.base_action(rule) != Action::Enforce
        || !operations(rule).contains(&Operation::Update)
    {
        return Ok(FALSE);
    }
    let reads = ReadSet::default();
    let scope = Scope::new(RuleInput::OldObject, &reads).with_context(&rule.context)?;
    let matches = MatchTranslator::new(targets, &scope).rule(rule)?;
    let preconditions = scope.decide(&rule.preconditions, Effect::Restricts)?;
    let fails = scope.check(&validation.check, &scope.object())?.fails;
    Ok(code!("request.operation").is("==", "'UPDATE'") & matches & preconditions.is_met() & fails)
}

/// Where no mutate rule can change what the rule has read.
fn unaffected_by_mutation(
    selected: Selected,
    mutators: &[MutateRule],
    matcher: &MatchTranslator,
    gaps: &mut Vec<String>,
) -> Result<Test, Untranslatable> {
    let (reads, operations) = (matcher.scope.reads.all(), operations(selected.rule));
    let own_namespace = selected.policy.key().namespace.as_deref();
    let mut is_safe = TRUE;
    for mutator in mutators
        .iter()
        .filter(|it| it.may_run_at(matcher.targets, &operations))
    {
        let namespaces = mutator.namespaces().filter(|_| {
            matcher.targets.is_namespace() == FALSE
                || mutator.selected.policy.key().namespace.is_some()
        });
        let place = own_namespace.map_or_else(request_namespace, Str::from);
        let may_run = namespaces
            .as_ref()
            .map_or(TRUE, |globs| place.fits_any(globs));
        let name = super::name_of(mutator.selected);
        match mutator.conflict(&reads, &matcher.scope.object()) {
            _ if may_run == FALSE => {}
            Conflict::Field(field) if may_run == TRUE => {
                return Err(format!(
                    "{name} may mutate {field}, and the API server sees the object before that"
                )
                .into());
            }
            Conflict::Field(field) => {
                gaps.push(format!("in the namespaces where {name} may mutate {field}"));
                is_safe = is_safe & !may_run;
            }
            Conflict::Parents(parents) => {
                for (path, exists) in parents {
                    // No valid object lacks these.
                    if path != "metadata" && !JOB_TEMPLATE.iter().any(|key| path.ends_with(key)) {
                        gaps.push(format!(
                            "on an object without `{path}`, which {name} may add"
                        ));
                    }
                    is_safe = is_safe & (!may_run.clone() | exists);
                }
            }
        }
    }
    Ok(is_safe)
}

/// The message as written, and an expression that fills in its variables if that can be done.
fn message(
    selected: Selected,
    validation: &Validation,
    rule_input: RuleInput,
) -> (String, Option<Code>) {
    let conditions = match &validation.check {
        Check::Deny(conditions) => conditions.any.iter().chain(&conditions.all).collect(),
        _ => Vec::new(),
    };
    let own = validation.message.as_ref();
    let sources = conditions
        .iter()
        .filter_map(|condition| Some(condition.message.as_ref()?.source.as_str()));
    let text = own.map_or_else(
        || Vec::from_iter(sources).join("; "),
        |message| message.source.clone(),
    );
    let filled = || {
        let template = own?
            .template
            .as_ref()
            .filter(|template| template.as_literal().is_none())?;
        let reads = ReadSet::default();
        let scope = Scope::new(rule_input, &reads)
            .with_context(&selected.rule.context)
            .ok()?;
        let found = scope.template(template).ok()?;
        Some((found.errors.any()).pick(Code::string(&text), found.value.as_text("null").code()))
    };
    let filled = filled();
    (text, filled)
}

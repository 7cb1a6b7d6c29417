//! The body of a validate rule, as the ways in which it denies.

use super::Untranslatable;
use super::cel::CelTranslator;
use super::check::may_fail_as_error;
use super::code::{Code, code};
use super::filter::MatchTranslator;
use super::logic::{FALSE, TRUE, Test};
use super::lookups::check_namespace_reads;
use super::reads::ReadSet;
use super::rule::{RuleTranslator, operations};
use super::scope::{RuleInput, Scope};
use super::source::finish;
use crate::k8s::attributes::Operation;
use crate::policy::{Action, CelCheck, Check, ConditionUse, FailurePolicy, Selected, Validation};

/// One of a native policy's `validations`.
pub(super) struct Violation {
    pub(super) holds: Test,
    pub(super) text: String,
    /// The same with its variables filled in. The API server falls back on `text` if this fails.
    pub(super) filled: Option<Code>,
}

impl Violation {
    pub(super) fn new(holds: Test, text: &str) -> Self {
        let (text, filled) = (text.to_owned(), None);
        Self {
            holds,
            text,
            filled,
        }
    }
}

pub(super) struct TranslatedBody {
    /// Where the rule denies if it enforces. An error says why that cannot be told from `may_object`.
    pub(super) violations: Result<Vec<Violation>, Untranslatable>,
    /// Holds at least where the result is a failure or an error.
    pub(super) may_object: Test,
    /// Holds at least where the rule passes.
    pub(super) may_pass: Test,
}

impl RuleTranslator<'_> {
    pub(super) fn body(&self) -> Result<TranslatedBody, Untranslatable> {
        let validation = (self.selected.rule.body.validation()).ok_or("kubegate cannot run it")?;
        let body = match &validation.check {
            Check::Cel(check) => self.cel_body(check)?,
            _ => self.classic_body(validation)?,
        };
        check_namespace_reads(self.scope.reads)?;
        Ok(body)
    }

    fn classic_body(&self, validation: &Validation) -> Result<TranslatedBody, Untranslatable> {
        let can_err = may_fail_as_error(&validation.check)
            && self.selected.policy.failure_policy() == FailurePolicy::Ignore;
        if !can_err && let Some(fails) = self.fails_newly(validation) {
            return Ok(TranslatedBody {
                violations: Ok(vec![self.worded(validation, fails.clone())]),
                may_object: fails,
                may_pass: TRUE,
            });
        }
        let result = self.scope.check(&validation.check, &self.scope.object())?;
        let is_new = !self.is_existing_violation(validation)?;
        let blocks = match self.selected.policy.failure_policy() {
            FailurePolicy::Fail => Ok(result.fails_or_errs.clone()),
            FailurePolicy::Ignore if may_fail_as_error(&validation.check) => Err(
                "under `failurePolicy: Ignore`, a pattern with `(key)` or `^(key)` may fail and yet admit".into(),
            ),
            FailurePolicy::Ignore => Ok(result.fails & !result.may_err),
        };
        let violation = |blocks: Test| self.worded(validation, blocks & is_new.clone());
        Ok(TranslatedBody {
            violations: blocks.map(|blocks| vec![violation(blocks)]),
            may_object: result.fails_or_errs & is_new.clone() | result.may_lack_list,
            may_pass: result.may_pass,
        })
    }

    /// An error in an expression denies under either failure policy.
    fn cel_body(&self, check: &CelCheck) -> Result<TranslatedBody, Untranslatable> {
        let policy = self.selected.policy;
        let fails_closed = policy.failure_policy() == FailurePolicy::Fail;
        let (mut violations, mut may_err, unread) = (Vec::new(), FALSE, ReadSet::default());
        // What only a message reads does not affect the verdict.
        let message_scope = self.scope.beside(self.scope.rule_input, &unread);
        let each_params = match &check.params {
            Some(params) => self.scope.params(params)?.into_iter().map(Some).collect(),
            None => vec![None],
        };
        if each_params.is_empty() && check.params.as_ref().is_some_and(|it| it.are_required) {
            may_err = TRUE;
            violations.push(Violation::new(fails_closed.into(), "no params found"));
        }
        for params in each_params {
            let translator = |scope| CelTranslator::new(&check.program, scope).with_params(params);
            let (mut of_checks, mut of_messages) =
                (translator(&self.scope), translator(&message_scope));
            let conditions = of_checks.all_hold(&check.program)?;
            for assertion in &check.validations {
                let fails = of_checks.expression(&assertion.expression)?.not_true();
                let filled = (assertion.message_expression.as_ref())
                    .and_then(|text| of_messages.expression(text).ok());
                violations.push(Violation {
                    filled: filled.map(|text| text.value.code),
                    ..Violation::new(conditions.holds.clone() & fails, &assertion.message)
                });
            }
            if !policy.key().kind.is_cel() || fails_closed {
                let text = "its conditions cannot be evaluated";
                violations.push(Violation::new(conditions.errs, text));
            } else {
                may_err = may_err | conditions.errs;
            }
        }
        Ok(TranslatedBody {
            may_object: Test::any(violations.iter().map(|it| it.holds.clone())) | may_err,
            violations: Ok(violations),
            may_pass: TRUE,
        })
    }

    /// `allowExistingViolations`: where the request is an update that may keep a violation.
    fn allows_existing(&self, validation: &Validation) -> Test {
        let Selected { policy, rule, .. } = self.selected;
        let allows = validation.allows_existing_violations
            && policy.base_action(rule) == Action::Enforce
            && operations(rule).contains(&Operation::Update);
        Test::from(allows) & self.scope.is_operation(&[Operation::Update])
    }

    /// Where the rule applied to the old object.
    fn applied(&self, old: &Scope) -> Result<Test, Untranslatable> {
        let rule = self.selected.rule;
        let preconditions = old.decide(&rule.preconditions, ConditionUse::Restrict)?;
        Ok(MatchTranslator::new(&self.targets, old).rule(rule)? & preconditions.is_met())
    }

    fn is_existing_violation(&self, validation: &Validation) -> Result<Test, Untranslatable> {
        let (is_update, reads) = (self.allows_existing(validation), ReadSet::default());
        if is_update == FALSE {
            return Ok(FALSE);
        }
        let old = self.scope.beside(RuleInput::OldObject, &reads);
        let old = old.with_context(&self.selected.rule.context)?;
        let fails = old.check(&validation.check, &old.object())?.fails;
        Ok(is_update & self.applied(&old)? & fails)
    }

    /// Where the new object fails and the old one did not, with the check written out only once.
    /// `None` unless it is the same exact test for both.
    fn fails_newly(&self, validation: &Validation) -> Option<Test> {
        let is_update = self.allows_existing(validation);
        let may_delete = self.scope.is_operation(&[Operation::Delete]) != FALSE;
        if self.scope.host.schema.is_none() || is_update == FALSE || may_delete {
            return None;
        }
        let (is_new, object) = (Code::fresh(), Code::fresh());
        let fails = |input| {
            let mut scope = self.scope.beside(input, self.scope.reads);
            scope.object_variable = Some(object.clone());
            let scope = scope.with_context(&self.selected.rule.context).ok()?;
            let result = scope.check(&validation.check, &scope.object()).ok()?;
            let is_plain = result.may_err == FALSE && result.fails.is_exact();
            let source = finish(&code!("[0].map({object}, {})", result.fails)).ok()?;
            is_plain.then_some((scope, result.fails, source))
        };
        let (_, test, source) = fails(self.scope.rule_input)?;
        let (old, _, old_source) = fails(RuleInput::OldObject)?;
        let counts = Test::of(is_new.clone()) | is_update & self.applied(&old).ok()?;
        let is_wanted = code!("({})", counts.clone() & test).is("==", &is_new);
        let each = code!("[{is_new} ? object : oldObject]").exists(&object, is_wanted);
        (source == old_source && counts.is_exact())
            .then(|| !code!("[true, false]").exists(&is_new, !each))
    }

    fn worded(&self, validation: &Validation, holds: Test) -> Violation {
        let conditions = match &validation.check {
            Check::Deny(conditions) => conditions.any.iter().chain(&conditions.all).collect(),
            _ => Vec::new(),
        };
        let own = validation.message.as_ref();
        let sources =
            (conditions.iter()).filter_map(|it| Some(it.message.as_ref()?.source.as_str()));
        let text = own.map_or_else(
            || Vec::from_iter(sources).join("; "),
            |it| it.source.clone(),
        );
        let filled = || {
            let template = (own?.template.as_ref()).filter(|it| it.as_literal().is_none())?;
            let reads = ReadSet::default();
            let scope = self.scope.beside(self.scope.rule_input, &reads);
            let scope = scope.with_context(&self.selected.rule.context).ok()?;
            let found = scope.template(template).ok()?;
            Some((found.errors.any()).pick(Code::string(&text), found.value.as_text("null").code()))
        };
        Violation {
            filled: filled(),
            ..Violation::new(holds, &text)
        }
    }
}

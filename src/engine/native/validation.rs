//! The body of a validate rule, as the ways in which it denies.

use super::Untranslatable;
use super::cel::CelTranslator;
use super::check::may_fail_as_error;
use super::code::{Code, code};
use super::filter::MatchTranslator;
use super::logic::{FALSE, TRUE, Test};
use super::lookups::check_namespace_reads;
use super::pod_security::Excuses;
use super::reads::ReadSet;
use super::rule::{RuleTranslator, operations};
use super::scope::{RuleInput, Scope};
use super::source::finish;
use crate::k8s::attributes::Operation;
use crate::k8s::pod_controllers::TEMPLATE;
use crate::policy::pod_security::PodSecurity;
use crate::policy::{Action, CelCheck, Check, ConditionUse, FailurePolicy, Selected, Validation};

/// A longer test of the old object could make a match condition too long, so that every write calls
/// the webhook. Without it, only those call that keep a violation.
const MAX_OLD_OBJECT_BYTES: usize = 12_000;
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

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
        if let Some(verification) = self.selected.rule.body.image_verification() {
            let body = self.image_body(verification)?;
            return check_namespace_reads(self.scope.reads).map(|()| body);
        }
        let validation = (self.selected.rule.body.validation()).ok_or("kubegate cannot run it")?;
        let body = match &validation.check {
            Check::Cel(check) => self.cel_body(check)?,
            Check::PodSecurity(standard) => self.pod_security_body(validation, standard)?,
            _ => self.classic_body(validation)?,
        };
        check_namespace_reads(self.scope.reads)?;
        Ok(body)
    }

    fn classic_body(&self, validation: &Validation) -> Result<TranslatedBody, Untranslatable> {
        let can_err = may_fail_as_error(&validation.check)
            && self.selected.policy.failure_policy() == FailurePolicy::Ignore;
        if !can_err && let Some([fails, may_object]) = self.fails_newly(validation) {
            return Ok(TranslatedBody {
                violations: Ok(vec![self.worded(validation, fails)]),
                may_object,
                may_pass: TRUE,
            });
        }
        let result = self.scope.check(&validation.check, &self.scope.object())?;
        let fails = |old: &Scope| Ok(old.check(&validation.check, &old.object())?.fails);
        let is_new = !self.is_existing_violation(validation, fails)?;
        // An old violation excuses no error. In a `foreach`, the first failure or error decides.
        let errs = match validation.check {
            Check::ForEach(_) => result.may_err.clone() & Test::unknown(),
            _ => result.may_err.clone(),
        };
        let blocks = match self.selected.policy.failure_policy() {
            FailurePolicy::Fail => Ok(result.fails_or_errs.clone() & (is_new.clone() | errs.clone())),
            FailurePolicy::Ignore if may_fail_as_error(&validation.check) => Err(
                "under `failurePolicy: Ignore`, a pattern with `(key)` or `^(key)` may fail and yet admit".into(),
            ),
            FailurePolicy::Ignore => Ok(result.fails & !result.may_err & is_new.clone()),
        };
        let may_be_new = match is_new.possibly().to_string().len() > MAX_OLD_OBJECT_BYTES {
            true => TRUE,
            false => is_new | errs | self.is_restart(),
        };
        Ok(TranslatedBody {
            violations: blocks.map(|blocks| vec![self.worded(validation, blocks)]),
            may_object: result.fails_or_errs & may_be_new | result.may_lack_list,
            may_pass: result.may_pass,
        })
    }

    fn pod_security_body(
        &self,
        validation: &Validation,
        standard: &PodSecurity,
    ) -> Result<TranslatedBody, Untranslatable> {
        let waivers = &Vec::from_iter(self.exceptions().into_iter().flat_map(|it| it.waivers));
        let by_old_object = self.is_existing_violation(validation, |_| Ok(TRUE))?;
        let check = |is_lenient| {
            let by_old_object = match is_lenient {
                true => by_old_object.clone(),
                false => by_old_object.clone() & !self.is_restart(),
            };
            (self.scope).pod_security(
                standard,
                &Excuses {
                    waivers,
                    by_old_object,
                    is_lenient,
                },
            )
        };
        let (lenient, strict) = (check(true)?, check(false)?);
        let blocks = match self.selected.policy.failure_policy() {
            FailurePolicy::Fail => lenient.fails_or_errs,
            FailurePolicy::Ignore => lenient.fails,
        };
        let PodSecurity { level, version, .. } = standard;
        let text = format!("it violates PodSecurity \"{level}:{version}\"");
        Ok(TranslatedBody {
            violations: Ok(vec![Violation::new(blocks, &text)]),
            may_object: strict.fails_or_errs,
            may_pass: lenient.may_pass,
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

    /// Where an update is a `kubectl rollout restart`. That of an existing violator is excused, but
    /// calls the webhook, which warns that the new Pods will be denied.
    fn is_restart(&self) -> Test {
        let time = |root: &str| {
            let template = code!("dyn({root}).?spec.?template");
            let time = (template.maybe("metadata").maybe("annotations")).maybe(RESTARTED_AT);
            code!("{time}.orValue('')")
        };
        Test::from(self.selected.rule.pod_template == TEMPLATE)
            & self.scope.is_operation(&[Operation::Update])
            & time("object").is("!=", time("oldObject"))
    }

    fn is_existing_violation(
        &self,
        validation: &Validation,
        check_fails: impl Fn(&Scope) -> Result<Test, Untranslatable>,
    ) -> Result<Test, Untranslatable> {
        let (rule, is_update) = (self.selected.rule, self.allows_existing(validation));
        if is_update == FALSE {
            return Ok(FALSE);
        }
        let reads = ReadSet::default();
        let mut scope = self.scope.beside(RuleInput::OldObject, &reads);
        let matches = MatchTranslator::new(&self.targets, &scope).rule(rule)?;
        let mut fails = |has_new_images| {
            scope.has_new_images = has_new_images;
            let scope = scope.clone().with_context(&rule.context)?;
            let preconditions = scope.decide(&rule.preconditions, ConditionUse::Restrict)?;
            let fails = check_fails(&scope)?;
            Ok::<_, Untranslatable>(preconditions.is_met() & fails)
        };
        // The engine replays the old object with the new one's images, and with its own.
        let with_new_images = fails(true)?;
        let reads_images =
            (reads.all().iter()).any(|(path, _)| path.0.last().is_some_and(|key| key == "image"));
        let with_own = match reads_images.then(|| fails(false)).transpose()? {
            // They differ only for a rule that reads the variable `images`.
            Some(own) if !is_same(&own, &with_new_images) => own,
            _ => TRUE,
        };
        Ok(is_update & matches & with_new_images & with_own)
    }

    /// Where the new object fails and the old one did not, with the check written out only once.
    /// `None` unless it is the same exact test for both. The second also holds for a restart that fails.
    fn fails_newly(&self, validation: &Validation) -> Option<[Test; 2]> {
        let may_delete = self.scope.is_operation(&[Operation::Delete]) != FALSE;
        if self.scope.host.schema.is_none()
            || self.scope.host.repeats_checks
            || self.allows_existing(validation) == FALSE
            || may_delete
        {
            return None;
        }
        let (is_new, object) = (Code::fresh(), Code::fresh());
        let fails = |input| {
            let mut scope = self.scope.beside(input, self.scope.reads);
            scope.object_variable = Some(object.clone());
            scope.has_new_images = input == RuleInput::OldObject;
            let scope = scope.with_context(&self.selected.rule.context).ok()?;
            let result = scope.check(&validation.check, &scope.object()).ok()?;
            let is_plain = result.may_err == FALSE && result.fails.is_exact();
            let source = finish(&code!("[0].map({object}, {})", result.fails)).ok()?;
            is_plain.then_some((result.fails, source))
        };
        let ((test, source), (_, old_source)) =
            (fails(self.scope.rule_input)?, fails(RuleInput::OldObject)?);
        let may_excuse = self.is_existing_violation(validation, |_| Ok(TRUE)).ok()?;
        let unless = |may_excuse: Test| {
            let counts = Test::of(is_new.clone()) | may_excuse;
            let is_wanted = code!("({})", counts & test.clone()).is("==", &is_new);
            let each = code!("[{is_new} ? object : oldObject]").exists(&object, is_wanted);
            !code!("[true, false]").exists(&is_new, !each)
        };
        (source == old_source && may_excuse.is_exact())
            .then(|| [may_excuse.clone(), may_excuse & !self.is_restart()].map(unless))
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

/// Whether two tests differ at most in their loop variables.
fn is_same(one: &Test, other: &Test) -> bool {
    finish(one).is_ok_and(|source| Ok(source) == finish(other))
}

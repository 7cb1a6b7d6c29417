//! The body of a validate rule.

use std::rc::Rc;

use super::code::{Code, LIST_LIMITS, code};
use super::logic::{FALSE, TRUE, Test};
use super::pod_security::Excuses;
use super::reads::Extent;
use super::scope::Scope;
use super::value::{INT, LIST, Layout, MAP, NULL, Value};
use super::{Untranslatable, pattern};
use crate::policy::{Check, CheckLoop, ConditionUse, Pattern};

/// When a check has each result. In a `foreach`, one element may fail while another has an error.
pub(super) struct CheckResult {
    pub(super) fails: Test,
    /// Holds at least where an error is the result.
    pub(super) may_err: Test,
    pub(super) fails_or_errs: Test,
    /// Where a `foreach` has no list, for an error that may be the result or may not.
    pub(super) may_lack_list: Test,
    /// Holds at least where the check passes.
    pub(super) may_pass: Test,
}

impl CheckResult {
    pub(super) fn new(errs: Test, fails: Test, skips: Test) -> Self {
        Self {
            fails_or_errs: errs.clone() | fails.clone(),
            fails: !errs.clone() & fails,
            may_err: errs,
            may_lack_list: FALSE,
            may_pass: !skips,
        }
    }

    fn nothing() -> Self {
        Self::new(FALSE, FALSE, TRUE)
    }

    pub(super) fn map(self, change: impl Fn(Test) -> Test) -> Self {
        Self {
            fails: change(self.fails),
            may_err: change(self.may_err),
            fails_or_errs: change(self.fails_or_errs),
            may_lack_list: change(self.may_lack_list),
            may_pass: change(self.may_pass),
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            fails: self.fails | other.fails,
            may_err: self.may_err | other.may_err,
            fails_or_errs: self.fails_or_errs | other.fails_or_errs,
            may_lack_list: self.may_lack_list | other.may_lack_list,
            may_pass: self.may_pass | other.may_pass,
        }
    }
}

/// Whether a failure may be reported as an error, for a reason that is not translated.
pub(super) fn may_fail_as_error(check: &Check) -> bool {
    match check {
        Check::Pattern(pattern) => pattern::may_fail_as_error(pattern),
        Check::ForEach(loops) => loops.iter().any(|entry| may_fail_as_error(&entry.check)),
        _ => false,
    }
}

impl Scope<'_> {
    /// Patterns apply to `subject`, which in a deletion is null.
    pub(super) fn check(
        &self,
        check: &Check,
        subject: &Value,
    ) -> Result<CheckResult, Untranslatable> {
        match check {
            Check::Pattern(pattern) => self.patterns(std::slice::from_ref(pattern), subject),
            Check::AnyPattern(patterns) => self.patterns(patterns, subject),
            Check::Deny(conditions) => {
                let decision = self.decide(conditions, ConditionUse::Restrict)?;
                Ok(CheckResult::new(decision.errs, decision.holds, FALSE))
            }
            Check::ForEach(loops) => {
                let mut all = CheckResult::nothing();
                for entry in loops {
                    all = all.or(self.for_each(entry, subject, loops.len() == 1)?);
                }
                // The error of a list is the result unless an element of another passes.
                let errs =
                    Test::from(loops.len() > 1) & all.may_lack_list.clone() & !all.may_pass.clone();
                all.fails_or_errs = all.fails_or_errs | errs;
                Ok(all)
            }
            Check::PodSecurity(standard) => self.pod_security(standard, &Excuses::NONE),
            Check::Manifests(_) => Err("it verifies a signed manifest".into()),
            Check::Assert(_) => Err("it uses `assert`".into()),
            // It is no part of a `foreach`, and a rule translates its own.
            Check::Cel(_) => Ok(CheckResult::nothing()),
        }
    }

    /// Passes if any pattern does. Otherwise it fails if any pattern does, and else it skips.
    fn patterns(
        &self,
        patterns: &[Pattern],
        subject: &Value,
    ) -> Result<CheckResult, Untranslatable> {
        let mut map = subject.non_null();
        map.types = MAP;
        let (mut errs, mut passes, mut fails, mut skips) = (FALSE, FALSE, FALSE, TRUE);
        let mut none_skips = true;
        for pattern in patterns {
            let (verdict, own_errs) = pattern::check(pattern, &map, self)?;
            errs = errs | own_errs;
            passes = passes | verdict.passes();
            none_skips &= verdict.skips == FALSE;
            (fails, skips) = (fails | verdict.fails, skips & verdict.skips);
        }
        let fails = match patterns.len() {
            0 | 1 => fails,
            _ if none_skips => !passes,
            _ => !passes & fails,
        };
        Ok(CheckResult::new(errs, fails, skips).map(|test| !subject.is(NULL) & test))
    }

    fn for_each(
        &self,
        entry: &CheckLoop,
        enclosing: &Value,
        is_only: bool,
    ) -> Result<CheckResult, Untranslatable> {
        let found = self.query(&entry.each.list)?;
        self.reads.note(&found.value, Extent::Presence);
        let list = found.value.then(|value| {
            if value.types == NULL {
                return Value::literal(&serde_json::json!([]));
            }
            let mut single = value.with_code(code!("dyn([{}])", value.code));
            single.layout = Layout::default();
            single.types = LIST;
            Value::choose(&value.is(LIST), value, &single)
        });
        let element = list.element();
        let index = Code::fresh();
        let position = match list.layout.depth == 0 && !list.layout.is_unordered {
            true => Ok(Value::typed(&index, INT).into()),
            false => Err("it reads `elementIndex` of a flattened list or a map".into()),
        };
        let mut scope = (self.with_index(&position)).with_element(&element, &entry.each.list);
        let reads_images = Rc::clone(scope.loop_reads_images.get_or_insert_default());
        let scope = scope.with_context(&entry.each.context)?;
        let subject = match entry.element_scope {
            Some(false) => enclosing.clone(),
            _ if element.types == MAP => element.clone(),
            _ => {
                let mut subject = Value::choose(&element.is(MAP), &element, enclosing);
                (subject.types, subject.layout) = (enclosing.types | MAP, Layout::default());
                subject
            }
        };
        // The subject gets a name of its own, since a pattern mentions it at every step.
        let named = subject.with_code(subject.element().code);
        let is_met = scope
            .decide(&entry.each.preconditions, ConditionUse::Restrict)?
            .is_met();
        let is_misfit = Test::from(entry.element_scope == Some(true)) & !element.is(MAP);
        let checked = match entry.check {
            Check::Deny(_) => scope.check(&entry.check, &subject)?,
            _ if subject.is_path() => scope.check(&entry.check, &subject)?,
            _ => (scope.check(&entry.check, &named)?)
                .map(|test| subject.code.named(&named.code, test)),
        };
        let each = (checked.map(|test| !is_misfit.clone() & is_met.clone() & test))
            .or(CheckResult::new(is_misfit, FALSE, TRUE));
        // A list that is missing is null here, so it has no elements.
        let has_no_list = found.errors.refused | found.errors.fatal;
        let is_unknown = match self.loop_reads_images.is_none() && reads_images.get() {
            true => self.has_unusual_images(),
            false => FALSE,
        };
        let mut outcome = each.map(|test| {
            let test = !element.is(NULL) & test;
            let of_some = match test.to_string().contains(&index.to_string()) {
                true => list
                    .code
                    .bind(|list| exists_at(list, &element.code, &index, test)),
                false => list.exists_if_short(&element, test),
            };
            !has_no_list.clone() & of_some.unknown_if(is_unknown.clone())
        });
        outcome.fails_or_errs = Test::from(is_only) & has_no_list.clone() | outcome.fails_or_errs;
        outcome.may_err = outcome.may_err | has_no_list.clone();
        outcome.may_lack_list = outcome.may_lack_list | has_no_list;
        Ok(outcome)
    }
}

/// Whether `test` holds for some `element` of `list` and its `index`. CEL's loops do not count, so
/// this one goes through the digits of the index.
fn exists_at(list: &Code, element: &Code, index: &Code, test: Test) -> Test {
    let (digits, size) = (
        Code::list((0..10).map(|it| code!("{it}"))),
        code!("size({list})"),
    );
    let digit = |start: &Code, unit: usize, inner: &dyn Fn(&Code) -> Test| {
        digits.any(|digit| {
            let next = code!("({start} + {digit} * {unit})");
            next.is("<", &size) & inner(&next)
        })
    };
    let test = code!("{list}[{index}]").named(element, test);
    let found = digit(&code!("0"), 100, &|hundreds| {
        digit(hundreds, 10, &|tens| {
            digit(tens, 1, &|at| at.named(index, test.clone()))
        })
    });
    let [_, limit] = LIST_LIMITS;
    found.unknown_if(size.is(">", 1000) | size.is(">", limit))
}

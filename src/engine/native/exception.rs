//! Where a PolicyException lifts a rule.

use super::Untranslatable;
use super::cel::CelTranslator;
use super::filter::{MatchOwner, MatchTranslator};
use super::logic::{FALSE, TRUE, Test};
use super::waivers::{BY_POSITION, Waiver, names_position};
use crate::policy::{ConditionUse, Exception};

pub(super) struct TranslatedException<'e> {
    /// Holds at least where the exception lifts the whole rule.
    pub(super) may_apply: Test,
    /// The controls that it lifts instead, of a `podSecurity` rule.
    pub(super) waivers: Vec<Waiver<'e>>,
    /// If it may lift more than it does in the engine, in words that complete "it is not enforced".
    pub(super) gap: Option<String>,
}

impl MatchTranslator<'_> {
    /// A part that cannot be translated is assumed to hold. One that expires is translated again then.
    pub(super) fn exception<'e>(
        &self,
        exception: &'e Exception,
        rule_has_controls: bool,
    ) -> TranslatedException<'e> {
        let mut reason: Option<Untranslatable> = None;
        let mut or_assumed = |translated: Result<Test, _>| {
            translated.unwrap_or_else(|why| {
                reason = Some(why);
                TRUE
            })
        };
        let may_apply = match &exception.exemption {
            _ if exception.has_expired() => FALSE,
            Some(exemption) if exemption.is_for_payloads == Some(true) => FALSE,
            Some(exemption) => {
                if !exemption.is_total() {
                    or_assumed(Err("it allows only some images or values".into()));
                }
                let conditions = CelTranslator::conditions(&exemption.program, self.scope);
                or_assumed(conditions.map(|it| it.holds))
            }
            None => {
                let matches = self.block(&exception.matches, MatchOwner::Exception);
                let conditions = self
                    .scope
                    .decide(&exception.conditions, ConditionUse::Exempt);
                match or_assumed(
                    self.check_roles(&exception.matches)
                        .map(|()| matches.clone()),
                ) {
                    // With its roles unknown, the rest of its `match` still bounds it.
                    TRUE => matches.possibly() & or_assumed(conditions.map(|it| it.is_met())),
                    matches => matches & or_assumed(conditions.map(|it| it.is_met())),
                }
            }
        };
        let controls = Vec::from_iter(exception.pod_security.iter().filter(|_| rule_has_controls));
        if controls.iter().any(|it| names_position(it)) {
            reason = Some(BY_POSITION.into());
        }
        let waiver = |exclusion| Waiver {
            exclusion,
            applies: may_apply.clone(),
            is_exact: reason.is_none(),
        };
        let waivers = Vec::from_iter(controls.into_iter().map(waiver));
        let key = &exception.key;
        let gap = (reason.filter(|_| may_apply != FALSE))
            .map(|reason| format!("where the exception {key} may apply, since {reason}"));
        TranslatedException {
            may_apply: Test::from(waivers.is_empty()) & may_apply,
            waivers,
            gap,
        }
    }
}

//! The steps that every rule takes before its body: match, preconditions and exceptions.

use std::collections::BTreeSet;

use super::Untranslatable;
use super::cel::CelTranslator;
use super::condition::ConditionResult;
use super::exception::TranslatedException;
use super::filter::{MatchTranslator, request_namespace};
use super::inputs::Host;
use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::reads::ReadSet;
use super::scope::{RuleInput, Scope, request_text};
use super::verified_images::own_conditions;
use crate::k8s::attributes::Operation;
use crate::policy::{Check, Paused, Phase, Rule, Selected};

pub(super) struct RuleTranslator<'a> {
    pub(super) selected: Selected<'a>,
    pub(super) targets: KindSet<'a>,
    pub(super) scope: Scope<'a>,
}

/// The operations that a rule applies to.
pub(super) fn operations(rule: &Rule) -> BTreeSet<Operation> {
    let block = &rule.matches;
    let allows = |operation: &Operation| {
        let mut lists = block.filters.iter().map(|filter| &filter.operations);
        let is_ignored = match (rule.phase, operation) {
            (Phase::Mutate, Operation::Delete) => true,
            (Phase::Mutate, Operation::Connect) => !lists.clone().any(|it| it.contains(operation)),
            // Preconditions can still raise an error.
            (Phase::Validate, Operation::Delete) => {
                rule.body.ignores_deletion() && rule.preconditions.is_empty()
            }
            _ => false,
        };
        let has = |list: &Vec<Operation>| list.is_empty() || list.contains(operation);
        !is_ignored
            && if block.needs_all {
                lists.all(has)
            } else {
                lists.any(has)
            }
    };
    Operation::ALL.into_iter().filter(allows).collect()
}

impl<'a> RuleTranslator<'a> {
    pub(super) fn new(
        selected: Selected<'a>,
        reads: &'a ReadSet,
        host: &'a Host<'a>,
    ) -> Result<Self, Untranslatable> {
        let Selected { policy, rule, .. } = selected;
        let targets = KindSet::of([rule]).among(&host.requests);
        targets.check()?;
        let may_delete = operations(rule).contains(&Operation::Delete);
        let mut scope = Scope::new(RuleInput::Request { may_delete }, reads, host);
        scope.own_namespace = policy.key().namespace.as_deref();
        scope.rule = Some(rule);
        Ok(Self {
            selected,
            targets,
            scope: scope.with_context(&rule.context)?,
        })
    }

    pub(super) fn matcher(&self) -> MatchTranslator<'_> {
        MatchTranslator::new(&self.targets, &self.scope)
    }

    /// Where `match` holds and `exclude` does not.
    pub(super) fn applies(&self) -> Result<Test, Untranslatable> {
        let (rule, matcher) = (self.selected.rule, self.matcher());
        let operations = operations(rule);
        let is_deletion = self.scope.is_operation(&[Operation::Delete]);
        let own_namespace = self.scope.own_namespace;
        let is_paused = match self.selected.paused {
            Paused::Nowhere => FALSE,
            Paused::In(names) => request_namespace().is_among(names.iter().map(String::as_str)),
            Paused::Everywhere => TRUE,
        };
        Ok(Test::from(!operations.is_empty())
            & !is_paused
            & own_namespace.map_or(TRUE, |own| matcher.object_namespace().equals(&own.into()))
            & matcher.rule(rule)?
            & matcher.is_selected(rule)
            & (Test::from(operations.contains(&Operation::Delete)) | !is_deletion))
    }

    /// For a host made by [`Host::of_rule`]: where tests built on its schema must not run. That
    /// includes a custom resource of the same kind's name that has been defined since.
    pub(super) fn is_beyond_schema(&self) -> Test {
        let (host, reads) = (self.scope.host, self.scope.reads.all());
        let groups = BTreeSet::from_iter(host.requests.iter().map(|it| it.group.as_str()));
        Test::from(host.schema.is_some())
            & (!request_text(&["resource", "group"]).is_among(groups)
                | self.scope.has_long_list(reads.iter().map(|(path, _)| path)))
    }

    /// The policy's match conditions, and then the rule's preconditions.
    pub(super) fn conditions(&self) -> Result<ConditionResult, Untranslatable> {
        let Selected { policy, rule, .. } = self.selected;
        let (holds, errs) = (TRUE, FALSE);
        let shared = policy
            .match_conditions()
            .map(|shared| CelTranslator::conditions(shared, &self.scope));
        let shared = shared
            .transpose()?
            .or(own_conditions(rule, &self.scope)?)
            .unwrap_or(ConditionResult { holds, errs });
        let Some(usage) = rule.body.precondition_use() else {
            return Ok(shared);
        };
        let own = self.scope.decide(&rule.preconditions, usage)?;
        Ok(ConditionResult {
            errs: shared.errs | shared.holds.clone() & own.errs,
            holds: shared.holds & own.holds,
        })
    }

    pub(super) fn exceptions(&self) -> Vec<TranslatedException<'a>> {
        let (matcher, all) = (self.matcher(), self.selected.exceptions.iter());
        let check = self.selected.rule.body.validation().map(|it| &it.check);
        let has_controls = matches!(check, Some(Check::PodSecurity(_)));
        all.map(|it| matcher.exception(it, has_controls)).collect()
    }

    /// Unknown where an exception that is not fully translated may lift the rule.
    pub(super) fn is_excepted(&self) -> Test {
        Test::any(self.exceptions().into_iter().map(|it| match it.gap {
            Some(_) => it.may_apply & Test::unknown(),
            None => it.may_apply,
        }))
    }
}

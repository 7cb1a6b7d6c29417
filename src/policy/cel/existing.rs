//! A MutatingPolicy under `mutateExisting`.
//!
//! It has one rule for the writes of its triggers, and one for passes. Unless an expression finds
//! the targets, the second matches the targets themselves, so that a pass visits each of them once.

use serde_json::json;

use super::constraints::on_any_operation;
use super::mutation::CelMutation;
use super::needs::{Needs, literal};
use crate::expr::cel::{Expression, Type};
use crate::expr::glob::Glob;
use crate::k8s::attributes::Operation;
use crate::k8s::collection::api_version;
use crate::k8s::kinds::kind_of;
use crate::policy::background::Background;
use crate::policy::filter::Filters;
use crate::policy::reader::{Node, PolicyReader};

pub(crate) struct CelTargets {
    /// Its program's conditions are the `matchConditions`.
    pub(crate) mutation: CelMutation,
    pub(crate) expression: Option<Expression>,
    /// What a target must match, and must not, on any operation.
    pub(crate) matches: Filters,
    pub(crate) excludes: Filters,
    /// `targetMatchConditions`.
    pub(crate) conditions: Vec<(String, Expression)>,
    /// Whether the targets are those of `matchConstraints`, and so must meet `matchConditions`.
    pub(crate) are_triggers: bool,
    /// Whether, besides, each one's result depends on it alone. A write then leaves nothing to do
    /// to the others that their own writes and the passes have not done.
    pub(crate) is_self_contained: bool,
    pub(crate) is_for_passes: bool,
}

impl PolicyReader {
    pub(super) fn cel_targets(&mut self, spec: &Node, is_for_passes: bool) -> CelTargets {
        let mut mutation = self.mutating_policy(spec);
        let program = &mut mutation.program;
        let own = std::mem::take(&mut program.conditions);
        self.cel_conditions(program, spec, "targetMatchConditions");
        let conditions = std::mem::replace(&mut program.conditions, own);
        let written = spec.filled("targetMatchConstraints");
        let expression =
            (written.as_ref()).and_then(|it| self.cel(program, it, "expression", Type::Dyn));
        let (matches, excludes) = self.target_constraints(spec);
        CelTargets {
            mutation,
            expression,
            matches,
            excludes,
            conditions,
            are_triggers: written.is_none(),
            is_self_contained: false,
            is_for_passes,
        }
    }

    fn target_constraints(&mut self, spec: &Node) -> (Filters, Filters) {
        let Some(node) = spec.filled("targetMatchConstraints") else {
            let Some(node) = spec.get("matchConstraints") else {
                return Default::default();
            };
            // Its problems have been told already.
            let copy = on_any_operation(node.value);
            return self.generated(|reader| reader.as_constraints(&node.with(&copy)));
        };
        let mut copy = node.value.clone();
        if let Some(fields) = copy.as_object_mut() {
            fields.remove("expression");
            match (node.filled("resourceRules"), node.filled("expression")) {
                (Some(_), _) => {}
                (None, Some(_)) => {
                    let any =
                        json!([{"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}]);
                    fields.insert("resourceRules".to_owned(), any);
                }
                (None, None) => {
                    self.broken(
                        &node.path,
                        "no target is named; add `resourceRules` or `expression`",
                    );
                }
            }
        }
        self.as_constraints(&node.with(&on_any_operation(&copy)))
    }

    /// What the rule for passes matches and excludes, given those of the triggers.
    pub(super) fn pass_filters(
        &mut self,
        spec: &Node,
        targets: &CelTargets,
        (mut matches, excludes): (Filters, Filters),
    ) -> (Filters, Filters) {
        if targets.expression.is_none() {
            let (mut matches, excludes) = self.target_constraints(spec);
            for kind in matches.filters.iter_mut().flat_map(|it| &mut it.kinds) {
                kind.subresource = Glob::new("");
            }
            return (matches, excludes);
        }
        // An object that exists is not a deletion, nor a request to a subresource.
        matches.filters.retain_mut(|filter| {
            let listed = std::mem::take(&mut filter.operations);
            let stores = |it: &Operation| matches!(it, Operation::Create | Operation::Update);
            filter.kinds.retain(|kind| kind.subresource.matches(""));
            !filter.kinds.is_empty() && (listed.is_empty() || listed.iter().any(stores))
        });
        (matches, excludes)
    }

    pub(super) fn target_needs(&self, spec: &Node, targets: &mut CelTargets) -> Background {
        let mutation = &targets.mutation;
        let mut needs = Needs::new(&mutation.program, self.key.namespace.as_deref());
        if !targets.is_for_passes || targets.are_triggers || targets.expression.is_some() {
            needs.of_named(spec, "matchConditions", &mutation.program.conditions);
        }
        needs.of_named(spec, "targetMatchConditions", &targets.conditions);
        needs.of_named(spec, "mutations", &mutation.patches);
        needs.of_named(spec, "auditAnnotations", &mutation.annotations);
        needs.field = spec.path_to(match targets.are_triggers {
            true => "matchConstraints",
            false => "targetMatchConstraints",
        });
        if let Some(expression) = &targets.expression {
            let calls = needs.of(expression);
            let get = calls.iter().find(|call| call.name.starts_with("resource."));
            let namespace = get.and_then(|call| literal(call.arguments.get(2)?));
            needs.of_objects(expression.tree(), namespace, &["update"]);
        }
        for kind in targets
            .matches
            .kinds()
            .filter(|_| targets.expression.is_none())
        {
            let (group, resource) = (kind.group.as_str(), kind.name().unwrap_or_default());
            let version = api_version(group, kind.version.as_str());
            let version = if kind.version.is_literal() {
                &*version
            } else {
                ""
            };
            let named = kind_of(group, resource).map(|name| (version, name));
            let subresource = Some(&kind.subresource).filter(|it| it.is_literal());
            needs.access(named, "", None, &["get", "list"]);
            needs.access(
                named,
                subresource.map_or("", Glob::as_str),
                None,
                &["update"],
            );
        }
        // A pass has no user and no old object, so it could only fail on every target.
        let can_pass = !needs.found.reads_user && !needs.reads_old_request;
        let (found, looks_beyond_object) = (needs.found, needs.looks_beyond_object);
        let mut filters = targets.matches.filters.iter();
        targets.is_self_contained = targets.are_triggers
            && !looks_beyond_object
            && filters.all(|it| it.namespace_selector.is_none());
        Background {
            fires_on_existing: targets.is_for_passes && can_pass,
            ..found
        }
    }
}

//! Whom and what a rule applies to: `match`, `exclude`, action overrides and the operator's exclusions.

use super::Untranslatable;
use super::code::code;
use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::scope::{RuleInput, Scope, request_name, request_text, username};
use super::text::Str;
use super::value::{LIST, MAP, NULL, STRING, Value};
use crate::engine::Exclusions;
use crate::expr::glob::Glob;
use crate::policy::{Action, Filter, Filters, Override, Policy, Rule, Selector, Subject};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MatchOwner {
    Rule,
    Exception,
}

pub(super) struct MatchTranslator<'m> {
    pub(super) targets: &'m KindSet<'m>,
    pub(super) scope: &'m Scope<'m>,
}

impl<'m> MatchTranslator<'m> {
    pub(super) fn new(targets: &'m KindSet<'m>, scope: &'m Scope<'m>) -> Self {
        Self { targets, scope }
    }

    pub(super) fn rule(&self, rule: &Rule) -> Result<Test, Untranslatable> {
        (self.check_roles(&rule.matches)).and(self.check_roles(&rule.excludes))?;
        Ok(self.block(&rule.matches, MatchOwner::Rule)
            & !self.block(&rule.excludes, MatchOwner::Rule))
    }

    /// Fails if `block` would be unknown for want of the role bindings.
    pub(super) fn check_roles(&self, block: &Filters) -> Result<(), Untranslatable> {
        // Every filter asks, so that all their bindings are read in one round.
        let each = Vec::from_iter(block.filters.iter().map(|it| self.scope.has_roles(it)));
        each.into_iter().try_for_each(|it| it.map(drop))
    }

    /// Whether the engine selects the rule at all. A wildcard or a subresource in its kinds selects
    /// less than it matches.
    pub(super) fn is_selected(&self, rule: &Rule) -> Test {
        let is_implied = rule
            .matches
            .filters
            .iter()
            .all(|filter| !filter.kinds.is_empty())
            && (rule.matches.kinds())
                .all(|kind| kind.name().is_some() && !kind.names_subresource());
        match is_implied {
            true => TRUE,
            false => Test::any(
                rule.matches
                    .kinds()
                    .map(|kind| self.targets.selects(kind, self.scope.rule_input)),
            ),
        }
    }

    pub(super) fn block(&self, block: &Filters, role: MatchOwner) -> Test {
        let tests = block.filters.iter().map(|filter| self.filter(filter, role));
        match block.needs_all && !block.filters.is_empty() {
            true => Test::all(tests),
            false => Test::any(tests),
        }
    }

    fn filter(&self, filter: &Filter, role: MatchOwner) -> Test {
        let is_kind = Test::from(filter.kinds.is_empty())
            | self.targets.is_any(&filter.kinds, self.scope.rule_input);
        if filter.is_empty() || is_kind == FALSE {
            return FALSE;
        }
        let is_aimed = is_kind
            & (Test::from(filter.operations.is_empty())
                | self.scope.is_operation(&filter.operations));
        if filter.is_resource_rule {
            return is_aimed & self.resource_rule(filter);
        }
        let (subject, is_namespace) = (self.scope.subject(), self.targets.is_namespace());
        let in_namespace = || {
            let of_request = request_namespace().fits_any(&filter.namespaces);
            match is_namespace.clone() {
                FALSE => of_request,
                test => test.choose(self.name().fits_any(&filter.namespaces), of_request),
            }
        };
        let selects_namespace = |selector| {
            let of_own_labels = match role {
                MatchOwner::Exception => self.selects(selector, &subject),
                MatchOwner::Rule => FALSE,
            };
            (is_namespace.clone()).choose(of_own_labels, self.selects_namespace(selector))
        };
        let unless_empty =
            |is_empty: bool, test: &dyn Fn() -> Test| if is_empty { TRUE } else { test() };
        is_aimed
            & unless_empty(filter.namespaces.is_empty(), &in_namespace)
            & unless_empty(filter.names.is_empty(), &|| {
                self.name().bind(|name| name.fits_any(&filter.names))
            })
            & self.has_pairs(
                &subject.field("metadata").field("annotations"),
                &filter.annotations,
            )
            & filter
                .selector
                .as_ref()
                .map_or(TRUE, |selector| self.selects(selector, &subject))
            & filter
                .namespace_selector
                .as_ref()
                .map_or(TRUE, selects_namespace)
            & self.identity(filter)
    }

    /// A `resourceRules` entry of a CEL policy. Either object may satisfy the selector, a Namespace
    /// is tested by its own labels, and any other cluster-wide object passes the namespace selector.
    fn resource_rule(&self, filter: &Filter) -> Test {
        let is_cluster_wide = self.object_namespace().fits("");
        let in_scope = |is_namespaced| is_cluster_wide.clone().negated_if(is_namespaced);
        let picks = |selector| {
            let objects = [self.scope.object(), Value::typed(&"oldObject", MAP | NULL)];
            Test::any(
                objects.map(|object| object.has("metadata") & self.selects(selector, &object)),
            )
        };
        let picks_namespace = |selector| {
            let of_object = is_cluster_wide.clone() | self.selects_namespace(selector);
            match self.targets.is_namespace() {
                FALSE => of_object,
                test => test.choose(self.selects(selector, &self.scope.subject()), of_object),
            }
        };
        let name = Str::Computed(request_name());
        filter.is_namespaced.map_or(TRUE, in_scope)
            & (Test::from(filter.names.is_empty()) | name.fits_any(&filter.names))
            & filter.selector.as_ref().map_or(TRUE, picks)
            & filter
                .namespace_selector
                .as_ref()
                .map_or(TRUE, picks_namespace)
    }

    /// The subject's name, or else the prefix from which one will be generated.
    fn name(&self) -> Str {
        let metadata = self.scope.subject().field("metadata");
        let [name, prefix] = ["name", "generateName"].map(|key| metadata.field(key));
        self.scope.reads.content(&name);
        let prefix = Value::choose(&prefix.is(STRING), &prefix, &Value::of_text(&"".into()));
        Str::Computed(Value::choose(&name.is(STRING), &name, &prefix).code)
    }

    fn has_pairs(&self, map: &Value, pairs: &[(Glob, Glob)]) -> Test {
        Test::all(pairs.iter().map(|(key, wanted)| {
            let fits = |value: &Value| match wanted.is_literal() {
                true => value.text().fits(wanted.as_str()),
                false => value.is(STRING) & value.text().fits(wanted.as_str()),
            };
            if key.is_literal() {
                let value = map.field(key.as_str());
                self.scope.reads.content(&value);
                return fits(&value);
            }
            self.scope.reads.content(map);
            map.bind(|map| {
                map.is(MAP) & map.any_entry(|name, value| name.fits(key.as_str()) & fits(value))
            })
        }))
    }

    pub(super) fn selects(&self, selector: &Selector, object: &Value) -> Test {
        let labels = object.field("metadata").field("labels");
        let requirements = selector.requirements.iter().map(|requirement| {
            let label = labels.field(&requirement.key);
            self.scope.reads.content(&label);
            let is_listed = match requirement.values.as_slice() {
                [] => labels.has(&requirement.key),
                values => label.text().is_among(values.iter().map(String::as_str)),
            };
            is_listed.negated_if(requirement.is_negated)
        });
        Test::all(requirements) & self.has_pairs(&labels, &selector.labels)
    }

    fn selects_namespace(&self, selector: &Selector) -> Test {
        let all = selector.all_requirements();
        let tests: Option<Vec<Test>> = all.map(|it| self.scope.namespace_meets(&it?)).collect();
        tests.map_or_else(
            || self.selects(selector, &self.scope.namespace_object()),
            Test::all,
        )
    }

    fn identity(&self, filter: &Filter) -> Test {
        if !filter.names_identity() || self.scope.rule_input == RuleInput::OldObject {
            return (!filter.names_identity()).into();
        }
        let subjects = filter.subjects.iter().map(|subject| match subject {
            Subject::User(name) => username().fits(name.as_str()),
            Subject::Group(name) => in_group(std::slice::from_ref(name)),
        });
        let has_roles = self
            .scope
            .has_roles(filter)
            .unwrap_or_else(|_| Test::unknown());
        (Test::from(filter.subjects.is_empty()) | Test::any(subjects)) & has_roles
    }

    /// The namespace that holds the object, which a Namespace has none of.
    pub(super) fn object_namespace(&self) -> Str {
        Str::Computed((self.targets.is_namespace()).pick(code!("''"), request_namespace().code()))
    }

    /// The engine resolves the action in two ways, and blocks only if both say Enforce.
    pub(super) fn enforces(&self, policy: &Policy, rule: &Rule) -> Test {
        let first = |overrides: &[Override], needs_both: bool, otherwise: Test| {
            overrides.iter().rfold(otherwise, |rest, entry| {
                self.applies(entry, needs_both)
                    .choose((entry.action == Action::Enforce).into(), rest)
            })
        };
        let or = |action: Option<Action>, otherwise: Test| {
            action.map_or(otherwise, |action| (action == Action::Enforce).into())
        };
        let (own, inherited) = (&rule.actions, policy.actions());
        let base = or(inherited.action, FALSE);
        let nearest = if own.overrides.is_empty() {
            inherited
        } else {
            own
        };
        first(&nearest.overrides, false, or(own.action, base.clone()))
            & first(
                &own.overrides,
                true,
                or(own.action, first(&inherited.overrides, true, base)),
            )
    }

    fn applies(&self, entry: &Override, needs_both: bool) -> Test {
        let is_listed = self.object_namespace().fits_any(&entry.namespaces);
        let is_selected = entry
            .selector
            .as_ref()
            .map(|selector| self.selects_namespace(selector));
        match is_selected {
            _ if entry.namespaces.is_empty() => is_selected.unwrap_or(TRUE),
            None => is_listed,
            Some(is_selected) if needs_both => is_listed & is_selected,
            Some(is_selected) => is_listed | is_selected,
        }
    }

    /// Whether the operator keeps the request away from every policy.
    pub(super) fn is_excluded(&self, exclusions: &Exclusions) -> Test {
        let is_named = |glob: &Glob| {
            request_text(&["name"]).fits(glob.as_str()) | self.name().fits(glob.as_str())
        };
        let resources = exclusions.filters.iter().map(|filter| {
            let in_namespace = self.object_namespace().fits(filter.namespace.as_str())
                | self.targets.is_namespace() & is_named(&filter.namespace);
            self.targets
                .is(&filter.kind, "requestResource", self.scope.rule_input)
                & in_namespace
                & is_named(&filter.name)
        });
        let (users, groups) = (&exclusions.usernames, &exclusions.groups);
        let is_listed = |users: &[Glob], groups| username().fits_any(users) | in_group(groups);
        Test::any(resources)
            | is_listed(&users.excluded, &groups.excluded)
                & !is_listed(&users.included, &groups.included)
    }
}

pub(super) fn request_namespace() -> Str {
    request_text(&["namespace"])
}

pub(super) fn groups() -> Value {
    Value::new(code!("dyn(request).?userInfo.?groups.orValue([])"), LIST)
}

fn in_group(globs: &[Glob]) -> Test {
    groups().any(|group| group.text().fits_any(globs))
}

//! Names the clause of `match` or `exclude` that decided.
//!
//! A filter holds if all of its clauses do, so the engine's own matcher is run on each in turn.

use serde_json::{Value, json};

use super::redaction::Visibility;
use super::{StepWriter, TraceStep};
use crate::engine::filter::{FilterMatcher, Requester};
use crate::engine::lookups::Facts;
use crate::engine::request::Request;
use crate::engine::rule::Invocation;
use crate::engine::run::Run;
use crate::expr::glob::Glob;
use crate::k8s::attributes::{Operation, Target};
use crate::policy::{
    Exception, Filter, FilterRole, Filters, KindSelector, Phase, Selected, Selector, Subject,
};

/// In the order in which the matcher tests them, so that no further lookup is made.
const CLAUSES: [Clause; 11] = [
    Clause::Kind,
    Clause::Scope,
    Clause::Operation,
    Clause::Namespace,
    Clause::Name,
    Clause::Annotations,
    Clause::Selector,
    Clause::NamespaceSelector,
    Clause::Subjects,
    Clause::Roles,
    Clause::ClusterRoles,
];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Clause {
    Kind,
    Scope,
    Operation,
    Namespace,
    Name,
    Annotations,
    Selector,
    NamespaceSelector,
    Subjects,
    Roles,
    ClusterRoles,
}

impl Clause {
    /// A filter of this clause alone, its name and what it asks for. `None` if `whole` lacks it.
    fn isolate(self, whole: &Filter) -> Option<(Filter, &'static str, Value)> {
        let mut only = Filter {
            operations: Operation::ALL.to_vec(),
            is_resource_rule: whole.is_resource_rule,
            ..Filter::default()
        };
        let globs = |globs: &[Glob]| globs.iter().map(Glob::as_str).collect();
        let (name, expected): (_, Value) = match self {
            Self::Kind => {
                only.kinds.clone_from(&whole.kinds);
                ("kind", whole.kinds.iter().map(kind_text).collect())
            }
            Self::Scope => {
                only.is_namespaced = whole.is_namespaced;
                ("scope", scope_text(whole.is_namespaced?).into())
            }
            Self::Operation => {
                only.operations.clone_from(&whole.operations);
                let names = whole.operations.iter().map(|each| each.as_str());
                ("operation", names.collect())
            }
            Self::Namespace => {
                only.namespaces.clone_from(&whole.namespaces);
                ("namespace", globs(&whole.namespaces))
            }
            Self::Name => {
                only.names.clone_from(&whole.names);
                ("name", globs(&whole.names))
            }
            Self::Annotations => {
                only.annotations.clone_from(&whole.annotations);
                ("annotations", pairs(&whole.annotations).collect())
            }
            Self::Selector => {
                only.selector.clone_from(&whole.selector);
                ("selector", selector_text(whole.selector.as_ref()?))
            }
            Self::NamespaceSelector => {
                only.namespace_selector = whole.namespace_selector.clone();
                let selector = whole.namespace_selector.as_ref()?;
                ("namespaceSelector", selector_text(selector))
            }
            Self::Subjects => {
                only.subjects.clone_from(&whole.subjects);
                let texts = whole.subjects.iter().map(|subject| match subject {
                    Subject::User(name) => format!("user {}", name.as_str()),
                    Subject::Group(name) => format!("group {}", name.as_str()),
                });
                ("subjects", texts.collect())
            }
            Self::Roles => {
                only.roles.clone_from(&whole.roles);
                ("roles", json!(whole.roles))
            }
            Self::ClusterRoles => {
                only.cluster_roles.clone_from(&whole.cluster_roles);
                ("clusterRoles", json!(whole.cluster_roles))
            }
        };
        (expected != json!([])).then_some((only, name, expected))
    }
}

fn kind_text(kind: &KindSelector) -> String {
    let name = kind.resource.as_ref().unwrap_or(&kind.kind);
    let prefix = [&kind.group, &kind.version].map(Glob::as_str);
    let prefix = prefix.into_iter().skip_while(|part| *part == "*");
    let parts = prefix.chain([name.as_str(), kind.subresource.as_str()]);
    Vec::from_iter(parts.filter(|part| !part.is_empty())).join("/")
}

fn scope_text(is_namespaced: bool) -> &'static str {
    if is_namespaced {
        "Namespaced"
    } else {
        "Cluster"
    }
}

fn pairs(pairs: &[(Glob, Glob)]) -> impl Iterator<Item = String> {
    (pairs.iter()).map(|(key, value)| format!("{}={}", key.as_str(), value.as_str()))
}

/// As kubectl writes a selector.
fn selector_text(selector: &Selector) -> Value {
    let requirements = selector.requirements.iter().map(|each| {
        let (key, values) = (&each.key, each.values.join(","));
        match (each.values.is_empty(), each.is_negated) {
            (true, false) => key.clone(),
            (true, true) => format!("!{key}"),
            (false, false) => format!("{key} in ({values})"),
            (false, true) => format!("{key} notin ({values})"),
        }
    });
    Vec::from_iter(pairs(&selector.labels).chain(requirements))
        .join(",")
        .into()
}

/// What the clauses are tested against: a whole request, or a target alone.
struct ClauseTester<'a> {
    target: &'a Target,
    matcher: Option<(FilterMatcher<'a>, Visibility)>,
}

impl ClauseTester<'_> {
    /// Adds the clauses that were tested, and returns whether the block holds. `None` if that is
    /// not known, for a failed lookup or for want of the request.
    fn block(&self, block: &Filters, role: FilterRole, steps: &mut Vec<TraceStep>) -> Option<bool> {
        let mut is_known = true;
        for (index, filter) in block.filters.iter().enumerate() {
            let place = match (block.filters.len(), block.needs_all) {
                (1, _) => String::new(),
                (_, true) => format!("all[{index}] "),
                (_, false) => format!("any[{index}] "),
            };
            match self.filter(filter, role, &place, steps) {
                Some(holds) if holds != block.needs_all => return Some(holds),
                Some(_) => {}
                None if self.matcher.is_some() => return None,
                None => is_known = false,
            }
        }
        is_known.then_some(block.needs_all && !block.filters.is_empty())
    }

    fn filter(
        &self,
        all: &Filter,
        role: FilterRole,
        at: &str,
        steps: &mut Vec<TraceStep>,
    ) -> Option<bool> {
        if all.is_empty() {
            steps.push(TraceStep::new("match", at, "an empty filter").holding(Some(false)));
            return Some(false);
        }
        for clause in CLAUSES {
            let Some((only, name, expected)) = clause.isolate(all) else {
                continue;
            };
            let needs_name = clause == Clause::Namespace && self.target.is_namespace();
            let holds = match &self.matcher {
                Some((matcher, _)) => matcher.filter(&only, role),
                None if clause > Clause::Namespace || needs_name => return None,
                None => Ok(only.admits(self.target)),
            };
            let is_nobody = clause >= Clause::Subjects
                && (self.matcher.iter()).any(|(matcher, _)| matcher.request.user().is_none());
            let text = match &holds {
                Err(cause) => cause,
                Ok(_) if is_nobody => "no user is given",
                Ok(_) => "",
            };
            let mut step = TraceStep::new("match", format!("{at}{name}"), text)
                .holding(holds.as_ref().ok().copied())
                .with("expected", &expected, true);
            if text.is_empty() {
                let (actual, is_public) = self.actual(clause, all);
                step = step.with("actual", &actual, is_public);
            }
            steps.push(step);
            if holds != Ok(true) {
                return holds.ok();
            }
        }
        Some(true)
    }

    fn actual(&self, clause: Clause, filter: &Filter) -> (Value, bool) {
        let target = self.target;
        let of_target = match clause {
            Clause::Kind => {
                let name = match filter.is_resource_rule {
                    true => &target.resource,
                    false => &target.kind,
                };
                let parts = [&target.group, &target.version, name, &target.subresource];
                let parts = parts.into_iter().filter(|part| !part.is_empty()).cloned();
                Vec::from_iter(parts).join("/")
            }
            Clause::Scope => scope_text(!target.object_namespace().is_empty()).to_owned(),
            Clause::Operation => target.operation.as_str().to_owned(),
            _ => target.namespace.clone(),
        };
        let Some((FilterMatcher { request, facts, .. }, visibility)) = &self.matcher else {
            return (of_target.into(), true);
        };
        let map = |object: &Value, key: &str| {
            let found = object.get("metadata").and_then(|all| all.get(key));
            found.cloned().unwrap_or_else(|| json!({}))
        };
        let shows = |key| visibility.shows(&["metadata", key]);
        let own = |key| (map(request.subject(), key), shows(key));
        let name = (request.subject_name().into(), shows("name"));
        let roles = || facts.roles(request).cloned().unwrap_or_default();
        match clause {
            Clause::Name => name,
            Clause::Namespace if target.is_namespace() => name,
            Clause::Annotations => own("annotations"),
            Clause::Selector => own("labels"),
            Clause::NamespaceSelector if target.is_namespace() => own("labels"),
            Clause::NamespaceSelector => {
                let namespace = facts.namespace(request).unwrap_or(&Value::Null);
                (map(namespace, "labels"), true)
            }
            Clause::Subjects => {
                let user = request.user().cloned().unwrap_or_default();
                (json!({"user": user.username, "groups": user.groups}), true)
            }
            Clause::Roles => (json!(roles().roles), true),
            Clause::ClusterRoles => (json!(roles().cluster_roles), true),
            _ => (of_target.into(), true),
        }
    }

    /// Whether the rule matches, with the steps that show it.
    fn rule(&self, selected: &Selected) -> (Option<bool>, Vec<TraceStep>) {
        let (rule, mut steps) = (selected.rule, Vec::new());
        let [matching, excluding] = rule.filter_roles();
        let matches = self.block(&rule.matches, matching, &mut steps);
        if rule.matches.filters.is_empty() {
            steps.push(TraceStep::new("match", "", "it names nothing").holding(Some(false)));
        }
        if matches == Some(false) || matches.is_none() && self.matcher.is_some() {
            return (matches, steps);
        }
        let first = steps.len();
        let excludes = self.block(&rule.excludes, excluding, &mut steps);
        for step in steps.iter_mut().skip(first) {
            step.kind = "exclude";
        }
        let verdict = match excludes {
            Some(true) => Some(false),
            _ => excludes.and(matches),
        };
        (verdict, steps)
    }
}

fn tester<'a>(
    request: &'a Request,
    facts: &'a Facts<'a>,
    visibility: Visibility,
) -> ClauseTester<'a> {
    let matcher = FilterMatcher {
        request,
        facts,
        requester: Requester::Actual,
    };
    ClauseTester {
        target: request.target(),
        matcher: Some((matcher, visibility)),
    }
}

pub(super) fn of_rule(invocation: &Invocation, visibility: Visibility) -> Vec<TraceStep> {
    let tester = tester(invocation.request, invocation.facts, visibility);
    tester.rule(&invocation.selected).1
}

/// Why the rule was not run. `otherwise` is the reason to give if its `match` does not explain it.
pub(super) fn of_unselected(
    selected: &Selected,
    target: &Target,
    otherwise: Option<&str>,
) -> Vec<TraceStep> {
    let Selected { policy, rule, .. } = selected;
    let (own, actual) = (&policy.key().namespace, target.object_namespace());
    if let Some(own) = own.as_deref().filter(|own| *own != actual) {
        let step = TraceStep::new("match", "namespace", "the policy's own")
            .holding(Some(false))
            .with("expected", &own.into(), true);
        return vec![step.with("actual", &actual.into(), true)];
    }
    let tester = ClauseTester {
        target,
        matcher: None,
    };
    let (matches, mut steps) = tester.rule(selected);
    if matches != Some(false) {
        let is_deletion = target.operation == Operation::Delete;
        let reason = if let Some(reason) = otherwise {
            reason
        } else if is_deletion && rule.phase == Phase::Mutate {
            "nothing is mutated on DELETE"
        } else if rule.matches.kinds().next().is_none() {
            "its match names no kind"
        } else if policy.stops_at_first_rule() {
            "an earlier rule applied, and applyRules is One"
        } else {
            "it is not called for on this kind and operation"
        };
        steps.push(TraceStep::note(format!("not run: {reason}")));
    }
    steps
}

impl Run<'_> {
    /// The hook around the test of an exception.
    #[inline(always)]
    pub(in crate::engine) fn explain_exception(
        &self,
        exception: &Exception,
        test: impl FnOnce() -> bool,
    ) -> bool {
        self.explain(|writer| writer.begin_exception());
        let applies = test();
        self.explain(|writer| writer.exception(exception, applies));
        applies
    }
}

impl StepWriter<'_> {
    /// Comes after the exception's conditions, and gathers them beneath it.
    fn exception(self, exception: &Exception, applies: bool) {
        let (mut within, mut text) = (Vec::new(), String::new());
        match &exception.exemption {
            None => {
                let tester = tester(self.run.request, self.run.facts, self.visibility());
                tester.block(&exception.matches, FilterRole::Exception, &mut within);
                if !exception.pod_security.is_empty() {
                    text += "it lifts only some Pod Security controls";
                }
            }
            Some(exemption) if !exemption.is_total() => {
                text += "it allows only some images or values"
            }
            Some(_) => {}
        }
        if let Some(end) = (exception.expires).filter(|_| !applies && exception.has_expired()) {
            text = format!("it expired at {end}");
        }
        let head =
            TraceStep::new("exception", exception.key.to_string(), &text).holding(Some(applies));
        self.explainer.with_record(|record| {
            let start = record.exception_start.take().unwrap_or(usize::MAX);
            within.extend(record.steps.drain(start.min(record.steps.len())..));
            record.push(head);
            within
                .into_iter()
                .for_each(|step| record.push(step.nested()));
        });
    }

    fn begin_exception(self) {
        (self.explainer).with_record(|record| record.exception_start = Some(record.steps.len()));
    }
}

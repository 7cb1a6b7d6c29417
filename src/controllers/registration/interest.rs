//! Which requests the API server should call the webhook for.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::catalog::ApiResource;
use crate::engine::Exclusions;
use crate::k8s::attributes::{Operation, Target};
use crate::policy::{FailurePolicy, Phase, PolicySet, Selected, Selection};

/// The namespaces in which some rule can match.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Namespaces {
    #[default]
    None,
    Only(BTreeSet<String>),
    All,
}

impl Namespaces {
    fn add(&mut self, selected: &Selected<'_>, is_namespaced: bool) {
        let names = selected.namespaces().filter(|_| is_namespaced);
        *self = match (std::mem::take(self), names) {
            (Self::All, _) | (_, None) => Self::All,
            (Self::None, Some(names)) => Self::Only(names),
            (Self::Only(mut known), Some(names)) => {
                known.extend(names);
                Self::Only(known)
            }
        };
    }
}

/// One operation on one resource or subresource.
#[derive(Clone, Debug)]
pub(super) struct Interest {
    pub(super) group: String,
    /// As a registration writes it: `pods` or `pods/exec`.
    pub(super) resource: String,
    pub(super) operation: Operation,
    /// One for each version.
    pub(super) requests: Vec<Target>,
    pub(super) is_namespaced: bool,
    /// Where a policy with `failurePolicy: Fail` can match.
    pub(super) strict: Namespaces,
    pub(super) lenient: Namespaces,
    pub(super) timeout_seconds: u8,
}

impl Interest {
    pub(super) fn versions(&self) -> Vec<&str> {
        self.requests.iter().map(|it| it.version.as_str()).collect()
    }

    pub(super) fn within(&self, names: &BTreeSet<String>) -> Self {
        let narrowed = |own: &Namespaces| match own {
            Namespaces::All => Namespaces::Only(names.clone()),
            Namespaces::Only(own) if !own.is_disjoint(names) => Namespaces::Only(own & names),
            _ => Namespaces::None,
        };
        Self {
            strict: narrowed(&self.strict),
            lenient: narrowed(&self.lenient),
            ..self.clone()
        }
    }
}

/// Its rules, each with whether the server may send a version that the rule does not name.
pub(super) type Rules<'s> = Vec<(Selected<'s>, bool)>;

pub(super) fn of<'s>(
    set: &'s PolicySet,
    exclusions: &Exclusions,
    catalog: &[ApiResource],
    phase: Phase,
    is_needed: impl Fn(&Selected) -> bool,
) -> Vec<(Interest, Rules<'s>)> {
    let mut by_resource: BTreeMap<(&str, &str, &str), Vec<&ApiResource>> = BTreeMap::new();
    for served in catalog
        .iter()
        .filter(|served| crate::admission::webhook::is_called_for(&served.group))
    {
        by_resource
            .entry((&served.group, &served.resource, &served.subresource))
            .or_default()
            .push(served);
    }
    let mut interests = Vec::new();
    for versions in by_resource.values() {
        for operation in versions
            .first()
            .map(|served| served.operations())
            .unwrap_or_default()
        {
            let select = |served: &&'_ ApiResource| {
                let target = served.target(operation);
                let selection = match phase {
                    Phase::Background => set.select_by_request(&target),
                    Phase::Mutate | Phase::Validate => set.select(&target).of_phase(phase),
                };
                let selection = selection.only(&is_needed);
                (!selection.is_empty() && !exclusions.covers(&target, None)).then_some(selection)
            };
            let selections: Vec<(&ApiResource, Selection<'_>)> = versions
                .iter()
                .filter_map(|served| Some((*served, select(served)?)))
                .collect();
            interests.extend(interest(&selections, operation));
        }
    }
    interests
}

fn interest<'s>(
    selections: &[(&ApiResource, Selection<'s>)],
    operation: Operation,
) -> Option<(Interest, Rules<'s>)> {
    let (served, _) = selections.first()?;
    // The server converts only to a version that is registered when the request's own is not.
    let has_every_rule = |own: &Selection<'_>| {
        selections
            .iter()
            .all(|(_, other)| other.without(own).is_empty())
    };
    let complete: Vec<_> = selections
        .iter()
        .filter(|(_, selection)| has_every_rule(selection))
        .collect();
    let chosen = if complete.is_empty() {
        selections.iter().collect()
    } else {
        complete
    };
    let mut interest = Interest {
        group: served.group.clone(),
        resource: format!("{}/{}", served.resource, served.subresource)
            .trim_end_matches('/')
            .to_owned(),
        operation,
        requests: Vec::from_iter(chosen.iter().map(|(it, _)| it.target(operation))),
        is_namespaced: served.namespaced,
        strict: Namespaces::None,
        lenient: Namespaces::None,
        timeout_seconds: 1,
    };
    let mut rules = Rules::new();
    for selected in selections
        .iter()
        .flat_map(|(_, selection)| selection.rules())
    {
        let is_same = |other: &Selected| std::ptr::eq(other.rule, selected.rule);
        if !rules.iter().any(|(known, _)| is_same(known)) {
            rules.push((
                *selected,
                !chosen.iter().all(|(_, it)| it.rules().iter().any(is_same)),
            ));
        }
        let namespaces = match selected.policy.failure_policy() {
            FailurePolicy::Fail if selected.rule.phase != Phase::Background => &mut interest.strict,
            FailurePolicy::Fail | FailurePolicy::Ignore => &mut interest.lenient,
        };
        namespaces.add(selected, served.namespaced);
        interest.timeout_seconds = interest
            .timeout_seconds
            .max(selected.policy.timeout_seconds());
    }
    Some((interest, rules))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::{Options, compile};

    fn served(line: &str) -> ApiResource {
        let parts: Vec<String> = line.split('|').map(str::to_owned).collect();
        let [group, version, resource, subresource, kind, verbs] = parts.try_into().unwrap();
        let verbs = verbs.split(',').map(str::to_owned).collect();
        ApiResource {
            group,
            version,
            resource,
            subresource,
            kind,
            namespaced: true,
            verbs,
            short_names: Vec::new(),
        }
    }

    fn interests(policies: &[(&str, serde_json::Value)]) -> Vec<Interest> {
        let compiled = policies.iter().enumerate().map(|(number, (failure, resources))| {
            let rule = json!({"name": "r", "match": {"resources": resources}, "validate": {"pattern": {"metadata": {}}}});
            let document = json!({
                "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": format!("p{number}")},
                "spec": {"background": false, "failurePolicy": failure, "rules": [rule]},
            });
            compile(&document, &Options::default())
        });
        let catalog = [
            "|v1|configmaps||ConfigMap|create,patch,delete",
            "|v1|events||Event|create",
            "authorization.k8s.io|v1|selfsubjectrulesreviews||SelfSubjectRulesReview|create",
            "autoscaling|v2|scalers||Scaler|create",
            "autoscaling|v1|scalers||Scaler|create",
        ];
        let exclusions = Exclusions::new("kubegate", true, &[], &[], &[]);
        let set = PolicySet::new(compiled);
        let found = of(
            &set,
            &exclusions,
            &catalog.map(served),
            Phase::Validate,
            |_| true,
        );
        found.into_iter().map(|(interest, _)| interest).collect()
    }

    #[test]
    fn a_wildcard_leaves_out_reviews_and_exclusions() {
        let found = interests(&[("Fail", json!({"kinds": ["*"]}))]);
        let shown: Vec<String> = found
            .iter()
            .map(|i| format!("{} {}", i.operation.as_str(), i.resource))
            .collect();
        assert_eq!(
            shown,
            ["CREATE configmaps", "UPDATE configmaps", "CREATE scalers"]
        );
    }

    #[test]
    fn only_a_version_that_meets_every_rule_is_registered() {
        let found = interests(&[
            ("Fail", json!({"kinds": ["Scaler"], "namespaces": ["a"]})),
            (
                "Ignore",
                json!({"kinds": ["autoscaling/v2/Scaler"], "namespaces": ["b-*"]}),
            ),
        ]);
        assert_eq!(found[0].versions(), ["v2"]);
        assert_eq!(found[0].strict, Namespaces::Only(["a".to_owned()].into()));
        assert_eq!(found[0].lenient, Namespaces::All);
    }
}

//! The generate and mutate-existing rules in force, and the resources that hold their triggers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::admission::report::is_record;
use crate::cluster::catalog::Catalog;
use crate::engine::Exclusions;
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::collection::{Collection, api_version};
use crate::k8s::kinds::group_version;
use crate::k8s::reference::ObjectReference;
use crate::policy::{Generation, Key, Policy, PolicyKind, PolicySet, Rule};

/// `<kind>/<namespace>/<policy>/<rule>`, as it is stored.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct RuleId(Arc<str>);

impl RuleId {
    pub(super) fn new(policy: &Key, rule: &str) -> Self {
        let namespace = policy.namespace.as_deref().unwrap_or_default();
        Self(format!("{}/{namespace}/{}/{rule}", policy.kind.kind(), policy.name).into())
    }

    pub(super) fn parts(&self) -> Option<(Key, &str)> {
        let mut parts = self.0.splitn(4, '/');
        let kind = parts.next()?;
        let key = Key {
            kind: PolicyKind::ALL.into_iter().find(|it| it.kind() == kind)?,
            namespace: Some(parts.next()?.to_owned()).filter(|it| !it.is_empty()),
            name: parts.next()?.to_owned(),
        };
        Some((key, parts.next()?))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RuleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            Some((key, rule)) if key.kind.is_cel() || rule.is_empty() => {
                write!(f, "{} {key}", key.kind.kind())
            }
            Some((key, rule)) => write!(f, "{} {key}, rule {rule}", key.kind.kind()),
            None => f.write_str(&self.0),
        }
    }
}

#[derive(Clone)]
pub(super) struct TriggeredRule {
    pub(super) id: RuleId,
    pub(super) policy: Arc<Policy>,
    pub(super) position: usize,
}

pub(super) type Rules = BTreeMap<RuleId, TriggeredRule>;

impl TriggeredRule {
    pub(super) fn all(set: &PolicySet) -> Rules {
        let mut all = Rules::new();
        for policy in set.policies() {
            let rules = policy.rules().iter().enumerate();
            for (position, rule) in rules.filter(|(_, rule)| rule.body.has_triggers()) {
                let mut id = RuleId::new(policy.key(), &rule.name);
                // The rules of one CEL policy can share a name.
                if all.contains_key(&id) {
                    id = RuleId::new(policy.key(), &format!("{}#{position}", rule.name));
                }
                let policy = Arc::clone(policy);
                all.insert(
                    id.clone(),
                    Self {
                        id,
                        policy,
                        position,
                    },
                );
            }
        }
        all
    }

    #[expect(
        clippy::indexing_slicing,
        reason = "`all` took the position from these rules"
    )]
    pub(super) fn rule(&self) -> &Rule {
        &self.policy.rules()[self.position]
    }

    pub(super) fn is_cel(&self) -> bool {
        self.policy.key().kind.is_cel()
    }

    /// Kyverno's labels do not tell the two forms of a GeneratingPolicy apart.
    pub(super) fn id_in_labels(&self) -> RuleId {
        if !self.is_cel() {
            return self.id.clone();
        }
        let (kind, name) = (PolicyKind::GeneratingPolicy, self.policy.key().name.clone());
        RuleId::new(
            &Key {
                kind,
                namespace: None,
                name,
            },
            "",
        )
    }

    pub(super) fn generation(&self) -> Option<&Generation> {
        self.rule().body.generation()
    }

    pub(super) fn synchronizes(&self) -> bool {
        self.generation().is_some_and(|it| it.synchronize)
    }

    pub(super) fn lists(&self, operation: Operation) -> bool {
        let mut filters = self.rule().matches.filters.iter();
        filters.any(|filter| filter.operations.contains(&operation))
    }

    pub(super) fn lists_or_omits(&self, operation: Operation) -> bool {
        self.lists(operation) || !Operation::ALL.into_iter().any(|it| self.lists(it))
    }

    /// A rule that lists no operations fires on CREATE and UPDATE.
    pub(super) fn fires_on(&self, operation: Operation) -> bool {
        self.rule().background.fires_on_write
            && (matches!(operation, Operation::Create | Operation::Update) || self.lists(operation))
    }

    /// Whether a watch is what fires it.
    pub(super) fn watches(&self, operation: Operation) -> bool {
        self.fires_on(operation) && !self.rule().needs_request()
    }

    pub(super) fn deletes_with_trigger(&self) -> bool {
        let spares = |operation: Operation| !self.is_cel() || operation == Operation::Delete;
        self.synchronizes()
            && !Operation::ALL
                .into_iter()
                .any(|it| spares(it) && self.lists(it))
    }

    pub(super) fn trigger_resources(
        &self,
        catalog: &Catalog,
        exclusions: &Exclusions,
    ) -> Vec<Resource> {
        let (mut found, matches) = (Vec::<Resource>::new(), &self.rule().matches);
        if self.rule().needs_request() && !self.synchronizes() {
            return found;
        }
        let names_kinds = matches.kinds().all(|kind| kind.name().is_some());
        for served in &catalog.served {
            let target = served.target(Operation::Create);
            let is_known =
                |it: &Resource| (&it.group, &it.resource) == (&served.group, &served.resource);
            if served.subresource.is_empty()
                && served.verbs.iter().any(|verb| verb == "watch")
                && (served.namespaced || self.policy.key().namespace.is_none())
                && matches.kinds().any(|kind| kind.selects(&target))
                && (names_kinds || !is_record(&served.group, &served.resource))
                && !exclusions.covers(&target, None)
                && !found.iter().any(is_known)
            {
                found.push(Resource::new(&target));
            }
        }
        found
    }
}

/// A resource at one version.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Resource {
    pub(super) group: String,
    pub(super) version: String,
    pub(super) resource: String,
    pub(super) kind: String,
}

impl Resource {
    pub(super) fn new(target: &Target) -> Self {
        Self {
            group: target.group.clone(),
            version: target.version.clone(),
            resource: target.resource.clone(),
            kind: target.kind.clone(),
        }
    }

    /// At the version given, or else at the preferred one.
    pub(super) fn of_kind(catalog: &Catalog, api_version: &str, kind: &str) -> Option<Self> {
        let (group, version) = group_version(api_version);
        let served = catalog.served.iter().find(|it| {
            (it.kind == kind && it.subresource.is_empty())
                && (api_version.is_empty() || it.group == group && it.version == version)
        });
        Some(Self::new(&served?.target(Operation::Create)))
    }

    /// The version in which downstreams of its kind are followed.
    pub(super) fn preferred(&self, catalog: &Catalog) -> Option<Self> {
        let version = catalog
            .named(&self.group, &self.resource)?
            .versions
            .first()?
            .clone();
        Some(Self {
            version,
            ..self.clone()
        })
    }

    pub(super) fn api_version(&self) -> String {
        api_version(&self.group, &self.version)
    }

    pub(super) fn within<'a>(&'a self, namespace: &'a str) -> Collection<'a> {
        Collection::new(&self.group, &self.version, &self.resource).within(namespace)
    }

    pub(super) fn holds(&self, object: &ObjectReference) -> bool {
        object.kind == self.kind && group_version(&object.api_version).0 == self.group
    }

    /// As kubectl names it.
    pub(super) fn title(&self) -> String {
        format!("{}.{}", self.resource, self.group)
            .trim_end_matches('.')
            .to_owned()
    }

    pub(super) fn target(&self, namespace: &str, operation: Operation) -> Target {
        Target {
            group: self.group.clone(),
            version: self.version.clone(),
            kind: self.kind.clone(),
            resource: self.resource.clone(),
            subresource: String::new(),
            namespace: namespace.to_owned(),
            operation,
        }
    }
}

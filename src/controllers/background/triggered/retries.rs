//! The triggers for which a rule has failed, and those that wait on a source.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use percent_encoding::percent_decode_str;

use super::lifecycle::{Attempt, Event};
use super::rules::{Resource, RuleId};
use crate::k8s::reference::ObjectReference;
use crate::k8s::support::clipped;

/// A deletion keeps its object in memory, and nothing else would ever end its retries.
const MAX_DELETION_ATTEMPTS: u32 = 12;
const MAX_MESSAGE: usize = 1024;

/// One rule and one trigger.
pub(super) type Pair = (RuleId, ObjectReference);

pub(super) struct Failure {
    pub(super) attempt: Attempt,
    pub(super) count: u32,
    pub(super) message: String,
}

#[derive(Default)]
pub(super) struct Failures(pub(super) BTreeMap<RuleId, HashMap<ObjectReference, Failure>>);

impl Failures {
    pub(super) fn take(&mut self, (rule, trigger): &Pair) -> Option<Failure> {
        self.0.get_mut(rule)?.remove(trigger)
    }

    /// False if it is given up.
    pub(super) fn insert(
        &mut self,
        (rule, trigger): Pair,
        attempt: Attempt,
        count: u32,
        message: &str,
    ) -> bool {
        let is_kept = count < MAX_DELETION_ATTEMPTS || !matches!(attempt.event, Event::Deleted(_));
        if is_kept {
            let message = clipped(message, MAX_MESSAGE);
            (self.0.entry(rule).or_default()).insert(
                trigger,
                Failure {
                    attempt,
                    count,
                    message,
                },
            );
        }
        is_kept
    }

    pub(super) fn of(
        &self,
        rule: &RuleId,
    ) -> impl Iterator<Item = (&ObjectReference, &Failure)> + Clone {
        self.0.get(rule).into_iter().flatten()
    }
}

/// An object or, without a name, a list. An empty namespace is every one.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SourceKey {
    /// As kubectl names it.
    pub(super) resource: String,
    pub(super) namespace: String,
    pub(super) name: String,
}

impl SourceKey {
    /// What `path` reads, if that is in `resource`.
    pub(super) fn read_by(path: &str, resource: &Resource) -> Option<Self> {
        let path = percent_decode_str(path.split('?').next()?)
            .decode_utf8()
            .ok()?;
        let parts = Vec::from_iter(path.split('/').filter(|it| !it.is_empty()));
        let rest = match *parts {
            ["api", _, ref rest @ ..] if resource.group.is_empty() => rest,
            ["apis", group, _, ref rest @ ..] if group == resource.group => rest,
            _ => return None,
        };
        let (namespace, plural, name) = match *rest {
            ["namespaces", namespace, plural, name] => (namespace, plural, name),
            ["namespaces", namespace, plural] => (namespace, plural, ""),
            [plural, name] => ("", plural, name),
            [plural] => ("", plural, ""),
            _ => return None,
        };
        (plural == resource.resource).then(|| Self {
            resource: resource.title(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        })
    }

    /// The reads that a change of this object can alter.
    fn and_its_lists(&self) -> [Self; 3] {
        let list = Self {
            name: String::new(),
            ..self.clone()
        };
        let everywhere = Self {
            namespace: String::new(),
            ..list.clone()
        };
        [self.clone(), list, everywhere]
    }
}

/// Which pairs have read which possible sources.
#[derive(Default)]
pub(super) struct Dependents {
    by_source: BTreeMap<SourceKey, HashSet<Pair>>,
    by_pair: HashMap<Pair, BTreeSet<SourceKey>>,
}

impl Dependents {
    pub(super) fn set(&mut self, pair: &Pair, sources: BTreeSet<SourceKey>) {
        for old in self.by_pair.remove(pair).into_iter().flatten() {
            let is_last = |pairs: &mut HashSet<Pair>| pairs.remove(pair) && pairs.is_empty();
            if self.by_source.get_mut(&old).is_some_and(is_last) {
                self.by_source.remove(&old);
            }
        }
        for source in &sources {
            (self.by_source.entry(source.clone()).or_default()).insert(pair.clone());
        }
        if !sources.is_empty() {
            self.by_pair.insert(pair.clone(), sources);
        }
    }

    pub(super) fn retain(&mut self, is_wanted: impl Fn(&RuleId) -> bool) {
        let gone = Vec::from_iter(self.by_pair.keys().filter(|it| !is_wanted(&it.0)).cloned());
        gone.iter().for_each(|pair| self.set(pair, BTreeSet::new()));
    }

    /// A key without a name stands for the whole resource.
    pub(super) fn of(&self, changed: &SourceKey) -> Vec<Pair> {
        let sets: Vec<&HashSet<Pair>> = match changed.name.as_str() {
            "" => (self
                .by_source
                .iter()
                .filter(|(key, _)| key.resource == changed.resource))
            .map(|it| it.1)
            .collect(),
            _ => (changed.and_its_lists().iter())
                .filter_map(|key| self.by_source.get(key))
                .collect(),
        };
        sets.into_iter().flatten().cloned().collect()
    }

    pub(super) fn reads(&self, resource: &str) -> bool {
        self.by_source.keys().any(|key| key.resource == resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Key, PolicyKind};

    #[test]
    fn a_change_wakes_those_who_read_the_object_or_a_list_that_holds_it() {
        let secrets = Resource {
            group: String::new(),
            version: "v1".into(),
            resource: "secrets".into(),
            kind: "Secret".into(),
        };
        let policy = Key {
            kind: PolicyKind::ClusterPolicy,
            namespace: None,
            name: "p".into(),
        };
        let mut dependents = Dependents::default();
        for (rule, path) in [
            ("named", "/api/v1/namespaces/a/secrets/s"),
            ("listed", "/api/v1/namespaces/a/secrets?labelSelector=x"),
            ("everywhere", "/api/v1/secrets"),
            ("elsewhere", "/api/v1/namespaces/b/secrets/s"),
            ("other-kind", "/api/v1/namespaces/a/configmaps/s"),
        ] {
            let pair = (RuleId::new(&policy, rule), ObjectReference::default());
            dependents.set(
                &pair,
                SourceKey::read_by(path, &secrets).into_iter().collect(),
            );
        }
        let changed = SourceKey::read_by("/api/v1/namespaces/a/secrets/s", &secrets).unwrap();
        let woken = dependents.of(&changed);
        let woken = Vec::from_iter(woken.iter().map(|(rule, _)| rule.parts().unwrap().1));
        assert_eq!(woken, ["named", "listed", "everywhere"]);
        dependents.retain(|_| false);
        assert!(!dependents.reads("secrets"));
    }
}

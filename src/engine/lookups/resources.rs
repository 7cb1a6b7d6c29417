//! Finds the kinds that a resource rule names.

use std::collections::HashSet;

use super::{Confined, LookupError, StoredKind};
use crate::k8s::collection::api_version;
use crate::k8s::kinds::{group_version, kind_of};
use crate::policy::KindSelector;

impl Confined<'_> {
    /// Each in one version. A namespaced policy gets no cluster-wide kind.
    pub(in crate::engine) fn stored_kinds(
        self,
        selector: &KindSelector,
    ) -> Result<Vec<StoredKind>, LookupError> {
        let (group, version) = (&selector.group, &selector.version);
        let written = api_version(group.as_str(), version.as_str());
        let mut named = Vec::new();
        if let Some(kind) = selector.name().and_then(|it| kind_of(group.as_str(), it)) {
            named.push((written, kind.to_owned()));
        } else {
            let mut versions = match group.is_literal() && version.is_literal() {
                true => vec![written],
                false => [vec!["v1".to_owned()], self.source.api_versions("")?].concat(),
            };
            let mut listed = HashSet::new();
            versions.retain(|it| listed.insert(it.clone()));
            let mut seen = HashSet::new();
            for served in versions {
                let (own_group, own_version) = group_version(&served);
                if !group.matches(own_group) || !version.matches(own_version) {
                    continue;
                }
                let resources = match self.source.resources(&served) {
                    Err(LookupError::NotFound(_)) => continue,
                    resources => resources?,
                };
                for (resource, kind) in resources {
                    if selector.resource.iter().all(|it| it.matches(&resource))
                        && seen.insert((own_group.to_owned(), resource))
                    {
                        named.push((served.clone(), kind));
                    }
                }
            }
        }
        let kinds = named
            .iter()
            .map(|(version, kind)| self.stored_kind(version, kind));
        let is_absent = |kind: &Result<_, _>| {
            matches!(
                kind,
                Err(LookupError::NotFound(_) | LookupError::OutsideNamespace(_))
            )
        };
        kinds.filter(|kind| !is_absent(kind)).collect()
    }
}

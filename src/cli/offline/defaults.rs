//! Brings a manifest into the form in which the server hands it to admission, and says where a
//! cluster may add more.

use serde_json::Value;

use super::{FileResource, OfflineJudge, OfflineVerdict};
use crate::engine::RuleResult;
use crate::k8s::forecast::{self, Definition, UncertainFields};
use crate::k8s::pointer::{items, text};
use crate::policy::Selected;

/// No caveat is given for these: the server adds only its own bookkeeping to them.
const BOOKKEEPING: [&str; 3] = ["metadata.annotations", "metadata.finalizers", "status"];

/// The definitions of the custom resources, by `apiVersion` and kind.
pub(crate) struct Defaults(Vec<([String; 2], Definition)>);

impl Defaults {
    /// Takes the CustomResourceDefinitions among `objects`.
    pub(crate) fn new<'o>(objects: impl Iterator<Item = &'o Value>) -> Self {
        let mut known = Vec::new();
        for definition in objects.filter(|it| text(it, "/kind") == "CustomResourceDefinition") {
            let [group, kind] = ["/spec/group", "/spec/names/kind"].map(|at| text(definition, at));
            for version in items(definition, "/spec/versions") {
                let key = [
                    format!("{group}/{}", text(version, "/name")),
                    kind.to_owned(),
                ];
                known.extend(Definition::of_version(version).map(|it| (key, it)));
            }
        }
        Self(known)
    }

    /// Returns the fields that a cluster may still change.
    pub(super) fn fill(&self, object: &mut Value) -> Option<UncertainFields> {
        let key = [text(object, "/apiVersion"), text(object, "/kind")];
        let definition = self.0.iter().find(|(own, _)| *own == key);
        forecast::fill_defaults(object, definition.map(|(_, it)| it))
    }
}

impl OfflineJudge {
    /// The fields that decided `verdict` by being unset, and that only a cluster could fill in.
    pub(crate) fn caveats(&self, resource: &FileResource, verdict: &OfflineVerdict) -> Vec<String> {
        let mut object = verdict.object.clone();
        let Some(uncertain) = self.fill_defaults(resource, &mut object) else {
            return Vec::new();
        };
        let selections = self.selections(resource);
        let rules = (selections.iter())
            .flat_map(|each| each.rules().iter().zip(each.footprints()))
            // Their own messages say when a login is missing.
            .filter(|(it, _)| {
                it.rule
                    .body
                    .image_verification()
                    .or(it.rule.body.image_pinning())
                    .is_none()
            });
        let mut caveats = Vec::new();
        for (Selected { policy, rule, .. }, footprint) in rules {
            let is_own = |result: &RuleResult| {
                result.policy.key() == policy.key() && result.rule == rule.name
            };
            let mut places = uncertain.unfilled(&object, &footprint.object);
            let place = places.find(|place| !BOOKKEEPING.iter().any(|it| place.starts_with(it)));
            if let Some(place) = place.filter(|_| verdict.results.iter().any(is_own)) {
                caveats.push(format!(
                    "{} reads {place}, which a {} leaves unset and the server may fill in; --cluster would tell",
                    format!("{}/{}", policy.key(), rule.name).trim_end_matches('/'),
                    resource.kind()
                ));
            }
        }
        caveats
    }
}

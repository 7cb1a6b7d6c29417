//! Label selectors, in which `matchLabels` may hold wildcards.

use serde_json::Value;

use super::reader::{Node, PolicyReader};
use crate::expr::glob::Glob;

#[derive(Clone)]
pub(crate) struct Selector {
    pub(crate) labels: Vec<(Glob, Glob)>,
    pub(crate) requirements: Vec<Requirement>,
}

#[derive(Clone)]
pub(crate) struct Requirement {
    pub(crate) key: String,
    /// Empty for `Exists` and `DoesNotExist`.
    pub(crate) values: Vec<String>,
    pub(crate) is_negated: bool,
}

impl Selector {
    pub(super) fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.requirements.is_empty()
    }

    /// Whether the labels of `object` satisfy this.
    pub(crate) fn matches(&self, object: &Value) -> bool {
        let labels = object
            .get("metadata")
            .and_then(|metadata| metadata.get("labels"));
        let meets = |requirement: &Requirement| {
            let value = labels.and_then(|labels| labels.get(&requirement.key));
            let is_listed = |value: &Value| {
                requirement.values.is_empty() || requirement.values.iter().any(|v| value == v)
            };
            value.is_some_and(is_listed) != requirement.is_negated
        };
        has_pairs(labels, &self.labels) && self.requirements.iter().all(meets)
    }
}

/// Whether each pair of globs is satisfied by some entry of a map of labels or annotations.
pub(crate) fn has_pairs(map: Option<&Value>, pairs: &[(Glob, Glob)]) -> bool {
    pairs.iter().all(|(key, value)| {
        let mut entries = map.and_then(Value::as_object).into_iter().flatten();
        entries.any(|(k, v)| key.matches(k) && v.as_str().is_some_and(|v| value.matches(v)))
    })
}

impl PolicyReader {
    pub(super) fn selector(&mut self, parent: &Node, key: &str) -> Option<Selector> {
        let node = parent.get(key)?;
        self.fields(&node, &["matchLabels", "matchExpressions"]);
        Some(Selector {
            labels: self.glob_pairs(&node, "matchLabels"),
            requirements: self.each(&node, "matchExpressions", Self::as_requirement),
        })
    }

    fn as_requirement(&mut self, node: &Node) -> Option<Requirement> {
        const OPERATORS: [(&str, (bool, bool)); 4] = [
            ("In", (true, false)),
            ("NotIn", (true, true)),
            ("Exists", (false, false)),
            ("DoesNotExist", (false, true)),
        ];
        self.fields(node, &["key", "operator", "values"]);
        let key = self.required_text(node, "key");
        let values = self.texts(node, "values");
        let (takes_values, is_negated) = self.required_choice(node, "operator", &OPERATORS)?;
        if takes_values == values.is_empty() {
            let message = "In and NotIn need `values`; Exists and DoesNotExist take none";
            self.broken(&node.path_to("values"), message);
        }
        let key = key?.to_owned();
        Some(Requirement {
            key,
            values,
            is_negated,
        })
    }
}

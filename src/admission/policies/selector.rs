//! Which policies are ours to run, by the label selectors of `kubectl --selector`.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::k8s::documents::Document;
use crate::k8s::label_selector::LabelSelector;
use crate::k8s::pointer::text;
use crate::policy::PolicyKind;

/// The default takes every policy.
#[derive(Clone, Debug, Default)]
pub(crate) struct PolicySelector(LabelSelector);

impl PolicySelector {
    pub(crate) fn takes_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Only a policy can be left out. An exception counts whatever its labels.
    pub(crate) fn takes(&self, document: &Value) -> bool {
        self.takes_all()
            || PolicyKind::of(document).is_some_and(PolicyKind::is_exception)
            || self.0.matches(document)
    }

    /// Drops a file's policies that are not taken, with a note for each: nobody else reads the file.
    pub(crate) fn narrow(&self, documents: &mut Vec<Document>) -> Vec<String> {
        let is_left = |document: &mut Document| {
            PolicyKind::of(&document.value).is_some() && !self.takes(&document.value)
        };
        let note = |Document { value, origin }| {
            let (kind, name) = (text(&value, "/kind"), text(&value, "/metadata/name"));
            format!("{origin}: --policy-selector leaves out {kind} {name}")
        };
        documents.extract_if(.., is_left).map(note).collect()
    }
}

impl fmt::Display for PolicySelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for PolicySelector {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        written.parse().map(Self)
    }
}

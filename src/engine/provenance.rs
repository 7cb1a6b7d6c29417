//! Tells text that came with the request from text that the policy's author controls.
//!
//! Only the author may write anchors, patch directives, expressions and the wildcards of an allow
//! list. What a ConfigMap or an API call supplies counts as the author's.

use serde_json::Value;

use super::scope::{VariableRef, View};
use crate::expr::{Budget, Scope, glob};
use crate::k8s::json::at_path;
use crate::policy::{EntrySource, Sources};

/// Where the inputs of an expression came from, through any chain of variables and elements.
#[derive(Clone, Copy, Default)]
pub(super) struct Provenance {
    pub(super) request: bool,
    request_wildcard: bool,
    author_wildcard: bool,
}

impl Provenance {
    /// What is assumed when a limit cuts the search short.
    const UNKNOWN: Self = Self {
        request: true,
        request_wildcard: true,
        author_wildcard: false,
    };

    /// Whether a wildcard in the result can only be the author's.
    pub(super) fn has_only_authored_wildcards(self) -> bool {
        !self.request || self.author_wildcard && !self.request_wildcard
    }

    fn and(self, other: Self) -> Self {
        Self {
            request: self.request || other.request,
            request_wildcard: self.request_wildcard || other.request_wildcard,
            author_wildcard: self.author_wildcard || other.author_wildcard,
        }
    }
}

impl View<'_> {
    pub(super) fn provenance(&self, reads: &Sources) -> Provenance {
        let run = self.run();
        let (Ok(_depth), Ok(())) = (run.meter.descend(), run.budget.spend(1)) else {
            return Provenance::UNKNOWN;
        };
        let written = Provenance {
            author_wildcard: !reads.wildcards.is_empty(),
            ..Provenance::default()
        };
        let of_paths = reads.paths.iter().map(|path| self.provenance_of_path(path));
        of_paths.fold(written, Provenance::and)
    }

    fn provenance_of_path(&self, path: &[String]) -> Provenance {
        let Some((root, fields)) = path.split_first() else {
            return Provenance::UNKNOWN;
        };
        let holds_wildcard = || {
            let value = self.variable(root).ok().flatten();
            let value = value.and_then(|value| at_path(value, fields));
            value.is_some_and(|value| has_wildcard(value, &self.run().budget))
        };
        let authored = Provenance {
            author_wildcard: true,
            ..Provenance::default()
        };
        let source = match self.binding(root) {
            None => return Provenance::default(),
            Some(VariableRef::Given(value)) if value.is_number() => return Provenance::default(),
            Some(VariableRef::Given(_)) => return authored,
            Some(VariableRef::BuiltIn) => Provenance::UNKNOWN,
            Some(VariableRef::Element(_, list, view)) => view.provenance(list),
            Some(VariableRef::Entry(entry, _, view)) => match &entry.source {
                EntrySource::Variable(variable) => {
                    let all = variable.reads().map(|reads| view.provenance(reads));
                    return all.fold(Provenance::default(), Provenance::and);
                }
                // Whoever chooses the image chooses what it says.
                EntrySource::ImageRegistry { .. } => Provenance::UNKNOWN,
                EntrySource::ConfigMap { .. }
                | EntrySource::ApiCall(_)
                | EntrySource::Global { .. } => return authored,
            },
        };
        Provenance {
            request_wildcard: source.request_wildcard && holds_wildcard(),
            ..source
        }
    }
}

fn has_wildcard(value: &Value, budget: &Budget) -> bool {
    let in_text = |text: &str| budget.spend_bytes(text.len()).is_err() || glob::has_wildcard(text);
    budget.spend(1).is_err()
        || match value {
            Value::String(text) => in_text(text),
            Value::Array(items) => items.iter().any(|item| has_wildcard(item, budget)),
            Value::Object(fields) => fields
                .iter()
                .any(|(key, field)| in_text(key) || has_wildcard(field, budget)),
            _ => false,
        }
}

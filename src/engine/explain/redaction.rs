//! Decides which values may be shown. If a rule can read a Secret, only those that cannot
//! derive from its data are.

use super::{Explainer, StepWriter};
use crate::engine::request::Request;
use crate::engine::scope::{VariableRef, View};
use crate::k8s::credential;
use crate::k8s::support::locked;
use crate::policy::{ContextEntry, EntrySource, Mutation};

pub(super) const WITHHELD_MESSAGE: &str = "withheld, as it may quote a Secret";
/// How many variables are followed in search of a value's sources.
const MAX_VISITS: u32 = 200;

/// How much of the request's objects may be shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visibility {
    Whole,
    /// The object holds a credential, so only its public fields are shown.
    PublicFields,
    /// A rule may have copied a Secret's data to any place.
    Nothing,
}

impl Visibility {
    pub(super) fn shows(self, path: &[&str]) -> bool {
        match self {
            Self::Whole => true,
            Self::PublicFields => credential::is_public(path),
            Self::Nothing => false,
        }
    }

    /// The same for a path within `request`.
    pub(super) fn shows_of_request(self, path: &[&str]) -> bool {
        match path {
            [] => self == Self::Whole,
            ["object" | "oldObject", rest @ ..] => self.shows(rest),
            _ => true,
        }
    }
}

impl Explainer {
    pub(super) fn visibility_of(&self, request: &Request) -> Visibility {
        if locked(&self.0).is_tainted {
            Visibility::Nothing
        } else if request.holds_credential() {
            Visibility::PublicFields
        } else {
            Visibility::Whole
        }
    }
}

impl StepWriter<'_> {
    pub(super) fn visibility(self) -> Visibility {
        let may_have_copied = self
            .run
            .rule
            .body
            .mutation()
            .is_some_and(Mutation::sees_own_patches);
        match may_have_copied && self.run.holds_credential.get() {
            true => Visibility::Nothing,
            false => self.explainer.visibility_of(self.run.request),
        }
    }

    /// Whether no Secret is within the rule's reach.
    pub(super) fn sees_no_secret(self) -> bool {
        self.visibility() == Visibility::Whole && !self.run.holds_credential.get()
    }

    /// Whether the value of an expression that reads `paths` may be shown.
    pub(super) fn is_public(self, view: &View, paths: &[Vec<String>]) -> bool {
        self.sees_no_secret() || self.are_public(view, paths, &mut MAX_VISITS.clone())
    }

    pub(super) fn is_public_entry(self, view: &View, entry: &ContextEntry) -> bool {
        self.sees_no_secret() || self.entry_is_public(view, entry, &mut MAX_VISITS.clone())
    }

    fn are_public(self, view: &View, paths: &[Vec<String>], visits: &mut u32) -> bool {
        let visibility = self.visibility();
        paths.iter().all(|path| {
            let path: Vec<&str> = path.iter().map(String::as_str).collect();
            *visits = visits.saturating_sub(1);
            let Some((root, rest)) = path.split_first().filter(|_| *visits > 0) else {
                return false;
            };
            match view.binding(root) {
                None => true,
                Some(VariableRef::BuiltIn) if *root == "request" => {
                    visibility.shows_of_request(rest)
                }
                Some(VariableRef::BuiltIn) if *root == "target" => credential::is_public(rest),
                Some(VariableRef::BuiltIn) => *root != "images" || visibility == Visibility::Whole,
                Some(VariableRef::Given(value)) => value.is_number() && root.starts_with("element"),
                Some(VariableRef::Element(_, list, view)) => {
                    self.are_public(&view, &list.paths, visits)
                }
                Some(VariableRef::Entry(entry, _, view)) => {
                    self.entry_is_public(&view, entry, visits)
                }
            }
        })
    }

    fn entry_is_public(self, view: &View, entry: &ContextEntry, visits: &mut u32) -> bool {
        match &entry.source {
            EntrySource::Variable(variable) => {
                (variable.reads()).all(|reads| self.are_public(view, &reads.paths, visits))
            }
            EntrySource::ConfigMap { name, namespace } => (namespace.iter().chain([name]))
                .all(|text| self.are_public(view, &text.reads.paths, visits)),
            EntrySource::ApiCall(_)
            | EntrySource::Global { .. }
            | EntrySource::ImageRegistry { .. } => false,
        }
    }
}

//! Decides which values may be shown. Near a Secret, only what cannot be drawn from its data is.

use super::{Explainer, Scribe};
use crate::engine::request::Request;
use crate::engine::scope::{Binding, View};
use crate::k8s::credential;
use crate::k8s::support::locked;
use crate::policy::{Body, Entry, EntrySource, Mutation};

pub(super) const WITHHELD_MESSAGE: &str = "withheld, as it may quote a Secret";
/// How many variables are followed in search of a value's sources.
const MAX_VISITS: u32 = 200;

/// How much of the request's objects may be shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sight {
    Whole,
    /// The object holds a credential.
    Outline,
    /// A rule may have copied a Secret's data to any place.
    Nothing,
}

impl Sight {
    pub(super) fn shows(self, path: &[&str]) -> bool {
        match self {
            Self::Whole => true,
            Self::Outline => credential::is_public(path),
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
    pub(super) fn sight_of(&self, request: &Request) -> Sight {
        if locked(&self.0).is_tainted {
            Sight::Nothing
        } else if request.holds_credential() {
            Sight::Outline
        } else {
            Sight::Whole
        }
    }
}

impl Scribe<'_> {
    pub(super) fn sight(self) -> Sight {
        // These see their own patches as they go.
        let may_have_copied = matches!(
            self.run.rule.body,
            Body::Mutate {
                mutation: Mutation::ForEach(_) | Mutation::Cel(_),
                ..
            }
        );
        match may_have_copied && self.run.holds_credential.get() {
            true => Sight::Nothing,
            false => self.explainer.sight_of(self.run.request),
        }
    }

    /// Whether no Secret is within the rule's reach.
    pub(super) fn is_clear(self) -> bool {
        self.sight() == Sight::Whole && !self.run.holds_credential.get()
    }

    /// Whether the value of an expression that reads `paths` may be shown.
    pub(super) fn is_public(self, view: &View, paths: &[Vec<String>]) -> bool {
        self.is_clear() || self.are_public(view, paths, &mut MAX_VISITS.clone())
    }

    pub(super) fn is_public_entry(self, view: &View, entry: &Entry) -> bool {
        self.is_clear() || self.entry_is_public(view, entry, &mut MAX_VISITS.clone())
    }

    fn are_public(self, view: &View, paths: &[Vec<String>], visits: &mut u32) -> bool {
        paths.iter().all(|path| {
            let path: Vec<&str> = path.iter().map(String::as_str).collect();
            *visits = visits.saturating_sub(1);
            let Some((root, rest)) = path.split_first().filter(|_| *visits > 0) else {
                return false;
            };
            match view.binding(root) {
                None => true,
                Some(Binding::BuiltIn) if *root == "request" => self.sight().shows_of_request(rest),
                Some(Binding::BuiltIn) => *root != "images" || self.sight() == Sight::Whole,
                Some(Binding::Given(value)) => value.is_number() && root.starts_with("element"),
                Some(Binding::Element(_, list, view)) => {
                    self.are_public(&view, &list.paths, visits)
                }
                Some(Binding::Entry(entry, _, view)) => self.entry_is_public(&view, entry, visits),
            }
        })
    }

    fn entry_is_public(self, view: &View, entry: &Entry, visits: &mut u32) -> bool {
        match &entry.source {
            EntrySource::Variable(variable) => {
                (variable.reads()).all(|reads| self.are_public(view, &reads.paths, visits))
            }
            EntrySource::ConfigMap { name, namespace } => (namespace.iter().chain([name]))
                .all(|text| self.are_public(view, &text.reads.paths, visits)),
            EntrySource::ApiCall(_) | EntrySource::Global { .. } => false,
        }
    }
}

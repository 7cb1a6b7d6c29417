//! Which fields of the new object a rule depends on.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::value::Value;

/// As the first key of a path, this stands for any field at all.
pub(super) const ANYWHERE: &str = "";

/// The keys that lead to a field. A list's elements have the path of the list.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FieldPath(pub(super) Vec<String>);

impl FieldPath {
    pub(super) fn child(&self, key: &str) -> Self {
        Self([self.0.as_slice(), &[key.to_owned()]].concat())
    }

    /// The paths of all `values`, or [`ANYWHERE`] if there are too many.
    pub(super) fn union<'v>(values: impl IntoIterator<Item = &'v Value>) -> Vec<Self> {
        const MOST: usize = 64;
        let paths: BTreeSet<&Self> = values.into_iter().flat_map(|value| &value.paths).collect();
        match paths.len() > MOST {
            true => vec![Self(vec![ANYWHERE.to_owned()])],
            false => paths.into_iter().cloned().collect(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Extent {
    /// Whether the field is there, and how many elements it has.
    Presence,
    /// The entries of a map whose keys start with this.
    Entries(&'static str),
    Content,
}

#[derive(Default)]
pub(super) struct ReadSet(RefCell<BTreeSet<(FieldPath, Extent)>>);

impl ReadSet {
    pub(super) fn note(&self, value: &Value, extent: Extent) {
        let paths = value.paths.iter().map(|path| (path.clone(), extent));
        self.0.borrow_mut().extend(paths);
    }

    pub(super) fn content(&self, value: &Value) {
        self.note(value, Extent::Content);
    }

    pub(super) fn all(&self) -> BTreeSet<(FieldPath, Extent)> {
        self.0.borrow().clone()
    }
}

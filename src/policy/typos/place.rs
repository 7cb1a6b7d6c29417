//! Follows a path through the schemas of all the kinds that a rule matches.

use super::{Finder, KnownKinds};
use crate::k8s::field_type::FieldType;
use crate::k8s::support::one_line;
use crate::policy::Rule;
use crate::policy::diagnostic::closest;

/// Beyond so many types, a place is taken to hold anything.
const MAX_TYPES: usize = 64;
const MAX_SHOWN: usize = 120;

/// A value that has one of several types. A field exists if any of them has it.
#[derive(Clone, Default)]
pub(super) struct Place<'a> {
    /// The kind to name, and the path within it.
    kind: &'a str,
    path: String,
    types: Vec<FieldType<'a>>,
}

impl<'a> Place<'a> {
    pub(super) fn open() -> Self {
        Self {
            types: vec![FieldType::Open],
            ..Self::default()
        }
    }

    /// The object that `rule` judges.
    pub(super) fn object(known: &'a KnownKinds, rule: &Rule) -> Self {
        let Some(kinds) = known.matched_by(rule).filter(|it| it.len() <= MAX_TYPES) else {
            return Self::open();
        };
        Self {
            kind: kinds.first().map_or("", |it| &it.kind),
            path: String::new(),
            types: kinds.iter().map(|it| it.root()).collect(),
        }
    }

    pub(super) fn or(mut self, other: Self) -> Self {
        if self.types.is_empty() {
            return other;
        }
        self.types.extend(other.types);
        match self.types.len() > MAX_TYPES {
            true => Self::open(),
            false => self,
        }
    }

    /// The items of a list. `otherwise` says what to make of any other type.
    pub(super) fn items(&self, otherwise: fn(FieldType<'a>) -> FieldType<'a>) -> Self {
        let types = self.types.iter();
        let is_list = types.clone().any(|it| it.item().is_some());
        Self {
            kind: self.kind,
            path: format!("{}{}", self.path, if is_list { "[]" } else { "" }),
            types: types
                .map(|it| it.item().unwrap_or(otherwise(*it)))
                .collect(),
        }
    }

    pub(super) fn item(&self) -> Self {
        self.items(|_| FieldType::Open)
    }
}

impl Finder<'_> {
    /// The field `name` of `parent`. If there is none, warns of the policy's field `at`.
    pub(super) fn field<'a>(&mut self, parent: &Place<'a>, name: &str, at: &str) -> Place<'a> {
        if self.is_full() {
            return Place::open();
        }
        let (kind, path) = (parent.kind, format!("{}.{name}", parent.path));
        let path = one_line(path.trim_start_matches('.'), MAX_SHOWN);
        let types = Vec::from_iter(parent.types.iter().filter_map(|it| it.field(name)));
        if !types.is_empty() || parent.types.is_empty() {
            return Place { kind, path, types };
        }
        let fields = parent.types.iter().flat_map(|it| it.fields());
        let mut names = Vec::from_iter(fields.map(|(name, _)| name));
        // A published schema has no order, and the proxy and the webhook must say the same.
        names.sort_unstable();
        let fix = closest(name, &names).map(|it| format!("; did you mean `{it}`?"));
        let fix = fix.unwrap_or_default();
        self.warn(at, format!("{kind} has no field `{path}`{fix}"));
        Place::open()
    }
}

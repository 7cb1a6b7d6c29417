//! The test for an object whose lists are too long for the API server to look through.
//!
//! With a schema, it is made once for a rule or a match condition, and not at each loop.

use std::collections::BTreeMap;

use super::code::{LIST_LIMITS, code};
use super::logic::{FALSE, Test};
use super::reads::FieldPath;
use super::scope::Scope;
use super::value::{LIST, MAP, NULL, Value};

impl Scope<'_> {
    /// Whether a list on the way to one of `paths` is too long, in the new object or the old.
    pub(super) fn has_long_list<'p>(&self, paths: impl Iterator<Item = &'p FieldPath>) -> Test {
        let paths = Vec::from_iter(paths.map(|it| it.0.as_slice()));
        let objects = [self.object(), self.root(&code!("oldObject"), MAP | NULL)];
        Test::any(objects.iter().map(|it| below(it, &paths)))
    }
}

fn below(value: &Value, paths: &[&[String]]) -> Test {
    if value.schema.is_none() {
        return FALSE;
    }
    value.bind(|value| {
        if value.types == LIST {
            let inside = value.any(|element| below(element, paths));
            let [inner, outer] = LIST_LIMITS;
            let limit = if inside == FALSE { inner } else { outer };
            return code!("size({})", value.code).is(">", limit) | inside;
        }
        let mut by_key: BTreeMap<&str, Vec<&[String]>> = BTreeMap::new();
        for (key, rest) in paths.iter().filter_map(|it| it.split_first()) {
            by_key.entry(key).or_default().push(rest);
        }
        Test::any((by_key.iter()).map(|(key, rest)| below(&value.field(key), rest)))
    })
}

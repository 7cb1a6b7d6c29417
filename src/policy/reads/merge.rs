//! What merging a patch reads: each place that it tests or writes, and the keys that lead there.
//!
//! A written place is read whole, since a rule passes only if it changes something.

use serde_json::{Map, Value};

use super::KindFamily;
use super::tracer::{Flow, Tracer};
use crate::k8s::merge_schema::MergeSchema;
use crate::policy::{Anchor, Keys, PatternShape};

/// Stands for a value that is not known at load. Null deletes, so its whole place counts as read.
pub(super) const UNKNOWN_VALUE: Value = Value::Null;
/// The same for a key. This directive may replace its map, so the whole map counts as read.
pub(super) const UNKNOWN_KEY: &str = "$patch";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MergeType {
    Strategic { is_in_loop: bool },
    ApplyConfiguration,
}

impl Tracer {
    pub(super) fn merge(
        &mut self,
        patch: &Value,
        at: &Flow,
        schema: MergeSchema,
        merge_type: MergeType,
    ) {
        match patch {
            Value::Object(fields) => self.merge_map(fields, at, schema, merge_type),
            Value::Array(entries) => {
                let Some(item) = self.keyed_item(at, schema, merge_type) else {
                    return;
                };
                let is_repeated =
                    entries.len() > 1 || merge_type == MergeType::Strategic { is_in_loop: true };
                for entry in entries {
                    // Patched items move to the front, which can swap two items of one name.
                    // Whether that changes the object depends on all of their fields.
                    if entry.is_array() || is_repeated && has_condition(entry, "name") {
                        self.whole(&item);
                    }
                    self.merge(entry, &item, schema, merge_type);
                }
            }
            Value::Null => self.merge_unknown(at, merge_type),
            Value::Bool(_) | Value::Number(_) | Value::String(_) => self.whole(at),
        }
    }

    pub(super) fn merge_unknown(&mut self, at: &Flow, merge_type: MergeType) {
        self.choose_schema(merge_type);
        self.whole(at);
    }

    /// How a list merges depends on the object's kind, and on a custom resource's definition.
    fn choose_schema(&mut self, merge_type: MergeType) {
        self.field(&Flow::object(), "apiVersion");
        self.field(&Flow::object(), "kind");
        self.looks_up |=
            merge_type == MergeType::ApplyConfiguration && self.family == KindFamily::Other;
    }

    /// Any item of a list that merges by key. Another list is read whole, and gives `None`.
    pub(super) fn keyed_item(
        &mut self,
        at: &Flow,
        schema: MergeSchema,
        by: MergeType,
    ) -> Option<Flow> {
        let MergeSchema::Keyed(keys, _) = schema else {
            self.merge_unknown(at, by);
            return None;
        };
        self.choose_schema(by);
        let item = self.items(at);
        // An entry with anchors patches only items that have a name.
        for key in keys.iter().chain(&["name"]) {
            let key = self.field(&item, key);
            self.whole(&key);
        }
        Some(item)
    }

    fn merge_map(
        &mut self,
        fields: &Map<String, Value>,
        at: &Flow,
        schema: MergeSchema,
        by: MergeType,
    ) {
        for (key, patch) in fields {
            if key == UNKNOWN_KEY {
                self.merge_unknown(at, by);
            }
            let (is_condition, name) = match Anchor::parse(key) {
                _ if by == MergeType::ApplyConfiguration => (false, key.as_str()),
                Some((Anchor::Conditional | Anchor::Global, name)) => (true, name),
                Some((Anchor::AddIfAbsent, name)) => (false, name),
                Some((Anchor::Equality | Anchor::Existence | Anchor::Negation, _)) | None => {
                    (false, key.as_str())
                }
            };
            let field = self.field(at, name);
            if !is_condition {
                self.merge(patch, &field, schema.field(name), by);
            } else if is_known_test(patch) {
                self.shape(&PatternShape::of(patch, Keys::Markup), &field);
            } else {
                self.merge_unknown(&field, by);
            }
        }
    }
}

/// Whether the value of a condition has no variable and no `+(key)`.
fn is_known_test(condition: &Value) -> bool {
    match condition {
        Value::Null => false,
        Value::Array(items) => items.iter().all(is_known_test),
        Value::Object(fields) => fields.iter().all(|(key, field)| {
            let adds = matches!(Anchor::parse(key), Some((Anchor::AddIfAbsent, _)));
            key != UNKNOWN_KEY && !adds && is_known_test(field)
        }),
        Value::Bool(_) | Value::Number(_) | Value::String(_) => true,
    }
}

/// Whether `patch` has a condition on anything but its own key `except`.
fn has_condition(patch: &Value, except: &str) -> bool {
    match patch {
        Value::Array(items) => items.iter().any(|item| has_condition(item, "")),
        Value::Object(fields) => fields.iter().any(|(key, field)| {
            matches!(Anchor::parse(key), Some((Anchor::Conditional, name)) if name != except)
                || has_condition(field, "")
        }),
        _ => false,
    }
}

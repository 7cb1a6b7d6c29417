//! The fields that the engine changed, or on which the paths differ.
//!
//! The proxy's and the server's objects must be equal. The engine's object has no defaults, so
//! it agrees if its changes appear in theirs.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

use super::comparison::PerPath;
use crate::cli::dry_run::DryRunResult;
use crate::expr::glob::Glob;
use crate::k8s::diff::{Place, drop_bookkeeping, includes, is_zero};
use crate::k8s::server_generated::TOKEN_VOLUME;

#[derive(Serialize)]
pub(super) struct FieldComparison {
    pub(super) field: String,
    pub(super) agrees: bool,
    pub(super) manifest: Value,
    #[serde(flatten)]
    pub(super) values: PerPath<Value>,
}

/// The object as sent, and as each path would store it: null if that path rejects the write.
pub(super) struct Objects {
    sent: Value,
    paths: PerPath<Value>,
    /// The engine's object after a dry run, which drops some zero values and restores defaults.
    pub(super) normalized: Value,
}

impl Objects {
    pub(super) fn new(sent: Value, results: &PerPath<DryRunResult>) -> Self {
        Self {
            sent: comparable(sent),
            paths: results.map(|result| comparable(result.object.clone())),
            normalized: Value::Null,
        }
    }

    /// Whether `normalized` is needed to tell if the engine agrees.
    pub(super) fn needs_normalized(&self) -> bool {
        let mut changes = self.changes().into_iter();
        changes
            .any(|place| is_zero(place.within(&self.paths.offline)) && !self.engine_agrees(&place))
    }

    fn changes(&self) -> BTreeSet<Place<'_>> {
        match &self.paths.offline {
            Value::Null => BTreeSet::new(),
            mutated => Place::differing(&self.sent, mutated),
        }
    }

    fn engine_agrees(&self, place: &Place<'_>) -> bool {
        let allowed = [&self.paths.proxy, &self.paths.server];
        let Some(stored) = allowed.into_iter().find(|object| !object.is_null()) else {
            return true;
        };
        let [before, wanted, found] =
            [&self.sent, &self.paths.offline, stored].map(|object| place.within(object));
        let items = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
        let (kept, present) = (items(wanted), items(found));
        let has_removed_item = items(before)
            .iter()
            .any(|item| !kept.contains(item) && present.contains(item));
        let is_normalized = is_zero(wanted)
            && !self.normalized.is_null()
            && place.within(&self.normalized) == found;
        let is_there = match wanted {
            Value::Null => found.is_null(),
            _ => includes(found, wanted),
        };
        is_normalized || (is_there && !has_removed_item)
    }

    pub(super) fn fields(&self, ignored: &[Glob], is_secret: bool) -> Vec<FieldComparison> {
        let PerPath { proxy, server, .. } = &self.paths;
        let split = match proxy.is_null() || server.is_null() {
            true => BTreeSet::new(),
            false => Place::differing(proxy, server),
        };
        let changes = self.changes();
        let field = |place: &Place<'_>| {
            let shown = |object: &Value| match place.within(object) {
                value if is_secret && !value.is_null() => json!("(hidden)"),
                value => value.clone(),
            };
            FieldComparison {
                field: place.to_string(),
                agrees: !split.contains(place) && self.engine_agrees(place),
                manifest: shown(&self.sent),
                values: self.paths.map(shown),
            }
        };
        let fields = split.union(&changes).map(field);
        fields
            .filter(|field| !ignored.iter().any(|glob| glob.matches(&field.field)))
            .collect()
    }
}

/// Drops what differs between two dry runs, and moves a Secret's `stringData` into `data`.
fn comparable(mut object: Value) -> Value {
    drop_bookkeeping(&mut object);
    let Some(fields) = object.as_object_mut() else {
        return object;
    };
    fields.remove("status");
    match fields.get("kind").and_then(Value::as_str) {
        Some("Secret") => {
            let plain = fields.remove("stringData").unwrap_or_default();
            for (key, value) in plain.as_object().into_iter().flatten() {
                let encoded = value.as_str().map(|text| BASE64_STANDARD.encode(text));
                json_patch::merge(&mut object, &json!({"data": {key: encoded}}));
            }
        }
        Some("Pod") => rename_token_volume(&mut object),
        _ => {}
    }
    object
}

fn rename_token_volume(value: &mut Value) {
    match value {
        Value::String(name) if name.starts_with(TOKEN_VOLUME) => *name = format!("{TOKEN_VOLUME}*"),
        Value::Array(items) => items.iter_mut().for_each(rename_token_volume),
        Value::Object(fields) => fields.values_mut().for_each(rename_token_volume),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_engine_agrees_only_when_its_changes_are_in_the_stored_object() {
        let disputed = |sent: Value, offline: Value, stored: Value| {
            let paths = PerPath {
                proxy: stored.clone(),
                server: stored,
                offline,
            };
            let fields = Objects {
                sent,
                paths,
                normalized: Value::Null,
            }
            .fields(&[], false);
            let names = fields
                .into_iter()
                .filter(|field| !field.agrees)
                .map(|field| field.field);
            names.collect::<Vec<_>>().join(" ")
        };
        let named = |cpu: Value| json!({"c": [{"name": "other"}, {"name": "a", "cpu": cpu}]});
        let bare = || json!({"c": [{"name": "other"}, {"name": "a"}]});
        assert_eq!(
            disputed(bare(), named(json!("1000m")), named(json!("1"))),
            ""
        );
        assert_eq!(
            disputed(bare(), named(json!(2)), named(json!("1"))),
            "c[a].cpu"
        );
        assert_eq!(disputed(bare(), named(json!(false)), bare()), "c[a].cpu");
        assert_eq!(
            disputed(named(json!(1)), bare(), named(json!(1))),
            "c[a].cpu"
        );
        let list = |items: Value| json!({"t": items});
        let added = || list(json!([{"key": "x"}]));
        assert_eq!(
            disputed(
                json!({}),
                added(),
                list(json!([{"key": "d"}, {"key": "x", "op": "Equal"}]))
            ),
            ""
        );
        assert_eq!(
            disputed(json!({}), added(), list(json!([{"key": "d"}]))),
            "t"
        );
        assert_eq!(
            disputed(
                list(json!(["a", "b"])),
                list(json!(["a"])),
                list(json!(["a", "b"]))
            ),
            "t"
        );
    }
}

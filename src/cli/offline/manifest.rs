//! Applies to a manifest the changes that mutations made to its defaulted form, so that the
//! output has no defaults in it.
//!
//! There is no schema to match list items by. But defaults only add to the end of a list, so an
//! item of the manifest has the same position in the defaulted form.

use serde_json::{Map, Value};

use crate::k8s::forecast::token_volume;

/// The fields that identify a list item, in order of preference.
const MERGE_KEYS: [&str; 5] = ["mountPath", "name", "containerPort", "port", "key"];

/// An item of a list, with its position.
type Indexed<'v> = (usize, &'v Value);

/// `before` is `written` with its defaults, and `after` is that mutated.
pub(crate) fn mutated_manifest(written: &Value, before: &Value, after: &Value) -> Value {
    let mut manifest = carried(written, before, after);
    // The server would lay `stringData` over a value that a rule has changed in `data`.
    if let Some(Value::Object(plain)) = manifest.get_mut("stringData")
        && before.get("stringData").is_none()
    {
        let at = |object: &Value, part, key: &str| object.get(part)?.get(key).cloned();
        plain.retain(|key, _| {
            at(before, "data", key) == at(after, "data", key)
                || at(after, "stringData", key).is_some()
        });
    }
    manifest
}

/// A part that is absent is null.
fn carried(written: &Value, before: &Value, after: &Value) -> Value {
    match after {
        _ if before == after => written.clone(),
        Value::Object(after) if before.is_object() || before.is_null() => {
            map(written, before, after)
        }
        Value::Array(after) => list(items(written), items(before), after),
        _ => after.clone(),
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn map(written: &Value, before: &Value, after: &Map<String, Value>) -> Value {
    let mut fields = written.as_object().cloned().unwrap_or_default();
    fields.retain(|key, _| after.contains_key(key) || before.get(key).is_none());
    for (key, new) in after {
        if before.get(key) == Some(new) {
            continue;
        }
        let [own, old] = [written, before].map(|it| it.get(key).unwrap_or(&Value::Null));
        let value = carried(own, old, new);
        // The list holds only what the server adds.
        match items(&value).is_empty() && !items(new).is_empty() {
            true => fields.remove(key),
            false => fields.insert(key.clone(), value),
        };
    }
    fields.into()
}

fn list(written: &[Value], before: &[Value], after: &[Value]) -> Value {
    let mut origins: Vec<Option<usize>> = vec![None; after.len()];
    let mut unclaimed: Vec<Indexed> = before.iter().enumerate().collect();
    let mut pair = |is_same: &dyn Fn(Indexed, Indexed) -> bool| {
        for (origin, new) in origins.iter_mut().zip(after.iter().enumerate()) {
            if origin.is_none() {
                let found = unclaimed.iter().position(|old| is_same(*old, new));
                *origin = found.map(|at| unclaimed.remove(at).0);
            }
        }
    };
    pair(&|(_, old), (_, new)| old == new);
    pair(&|(_, old), (_, new)| merge_key(old).is_some() && merge_key(old) == merge_key(new));
    pair(&|(old, _), (new, _)| old == new && before.len() == after.len());
    let token_volume = Value::from(token_volume());
    let item = |(origin, new): (Option<usize>, &Value)| match origin
        .map(|at| (written.get(at), before.get(at)))
    {
        _ if new.get("name") == Some(&token_volume) => None,
        Some((Some(own), Some(old))) => Some(carried(own, old, new)),
        Some((None, old)) if old == Some(new) => None,
        _ => Some(carried(&Value::Null, &Value::Null, new)),
    };
    origins.into_iter().zip(after).filter_map(item).collect()
}

fn merge_key(item: &Value) -> Option<&Value> {
    MERGE_KEYS.iter().find_map(|key| item.get(key))
}

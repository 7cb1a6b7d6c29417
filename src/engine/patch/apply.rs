//! Merges an apply configuration into an object, by the rules of server-side apply.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::{Allowance, PatchError, describe};
use crate::k8s::merge_schema::{Schema, UNKNOWN};

pub(crate) struct Options<'o> {
    /// Whether a list with no merge key may lose the elements that it has.
    pub(crate) replaces_lists: bool,
    /// The OpenAPI schema of a custom resource. Asked for only when one of its lists is patched.
    pub(crate) custom_schema: &'o dyn Fn() -> Result<&'o Value, PatchError>,
}

pub(crate) fn merge(object: &Value, patch: &Value, options: &Options) -> Result<Value, PatchError> {
    Allowance::new().place(patch, 0)?;
    let built_in = Schema::built_in(object);
    let mut merger = Merger {
        options,
        is_custom: built_in.is_none(),
        path: Vec::new(),
    };
    let mut merged = object.clone();
    merger.value(&mut merged, patch, built_in.unwrap_or(UNKNOWN))?;
    Ok(merged)
}

/// How the elements of a list are told apart.
enum Identity<'s> {
    /// They are not: the list is one value.
    None,
    Itself,
    /// Each field, with the value that it has when it is left out.
    Keys(Vec<(&'s str, Option<Value>)>),
}

struct Merger<'m, 'o> {
    options: &'m Options<'o>,
    is_custom: bool,
    /// The fields above the value being merged. `None` is an element of a list.
    path: Vec<Option<&'m str>>,
}

impl<'m, 'o> Merger<'m, 'o> {
    fn value(
        &mut self,
        current: &mut Value,
        patch: &'m Value,
        schema: Schema,
    ) -> Result<(), PatchError> {
        match (current, patch) {
            (Value::Object(current), Value::Object(fields)) => self.map(current, fields, schema),
            (Value::Array(current), Value::Array(entries)) => self.list(current, entries, schema),
            (current @ Value::Null, Value::Object(_)) => {
                *current = Map::new().into();
                self.value(current, patch, schema)
            }
            (current, _) if current.is_null() || is_scalar(current) && is_scalar(patch) => {
                current.clone_from(patch);
                Ok(())
            }
            (current, _) => Err(PatchError::Mismatch {
                path: self.place(),
                patch: describe(patch),
                resource: describe(current),
            }),
        }
    }

    fn map(
        &mut self,
        current: &mut Map<String, Value>,
        fields: &'m Map<String, Value>,
        schema: Schema,
    ) -> Result<(), PatchError> {
        for (name, patch) in fields {
            if patch.is_null() {
                current.remove(name);
                continue;
            }
            self.path.push(Some(name));
            self.value(
                current.entry(name).or_insert(Value::Null),
                patch,
                schema.field(name),
            )?;
            self.path.pop();
        }
        Ok(())
    }

    fn list(
        &mut self,
        current: &mut Vec<Value>,
        entries: &'m [Value],
        schema: Schema,
    ) -> Result<(), PatchError> {
        let identity = self.identity(schema)?;
        if matches!(identity, Identity::None) {
            if !(self.options.replaces_lists || current.is_empty() || current == entries) {
                return Err(PatchError::Malformed(format!(
                    "the list at {} is atomic, so its elements would be lost; use a JSONPatch, or set \
                     evaluation.useServerSideApply",
                    self.place()
                )));
            }
            *current = entries.to_vec();
            return Ok(());
        }
        let mut positions: HashMap<String, Vec<usize>> = HashMap::new();
        for (position, element) in current.iter().enumerate() {
            if let Some(key) = identity.of(element) {
                positions.entry(key).or_default().push(position);
            }
        }
        let (held, mut named) = (current.len(), Vec::new());
        self.path.push(None);
        for entry in entries {
            let keyless = || {
                PatchError::Malformed(format!("the entry at {} lacks its merge key", self.place()))
            };
            let found = positions
                .entry(identity.of(entry).ok_or_else(keyless)?)
                .or_default();
            if found.is_empty() {
                found.push(current.len());
                current.push(Value::Null);
            }
            // Where the object repeats a key, as `env` may, every repeat is patched.
            for &position in &*found {
                if let Some(element) = current.get_mut(position) {
                    self.value(element, entry, schema)?;
                }
            }
            named.extend_from_slice(found);
            if named.len() > 2 * (held + entries.len()) {
                return Err(PatchError::TooLarge);
            }
        }
        self.path.pop();
        *current = reordered(std::mem::take(current), held, &named);
        Ok(())
    }

    fn identity(&self, schema: Schema) -> Result<Identity<'o>, PatchError> {
        Ok(match (schema, self.path.as_slice()) {
            (Schema::Set, _) | (_, [Some("metadata"), Some("finalizers")]) => Identity::Itself,
            (_, [Some("metadata"), Some("ownerReferences")]) => Identity::Keys(vec![("uid", None)]),
            (Schema::Keyed(keys, _), _) => {
                let default = |key| (key == "protocol").then(|| Value::from("TCP"));
                Identity::Keys(keys.iter().map(|&key| (key, default(key))).collect())
            }
            _ if self.is_custom => {
                let list = self
                    .path
                    .iter()
                    .try_fold((self.options.custom_schema)()?, beneath);
                list.map_or(Identity::None, declared_identity)
            }
            _ => Identity::None,
        })
    }

    fn place(&self) -> String {
        self.path
            .iter()
            .map(|step| format!("/{}", step.unwrap_or("*")))
            .collect()
    }
}

impl Identity<'_> {
    fn of(&self, element: &Value) -> Option<String> {
        let Self::Keys(keys) = self else {
            return Some(element.to_string());
        };
        let parts = keys
            .iter()
            .map(|(key, default)| element.get(key).or(default.as_ref()).cloned());
        parts
            .collect::<Option<Value>>()
            .map(|parts| parts.to_string())
    }
}

fn is_scalar(value: &Value) -> bool {
    !value.is_object() && !value.is_array()
}

fn beneath<'s>(schema: &'s Value, step: &Option<&str>) -> Option<&'s Value> {
    let Some(field) = step else {
        return schema.get("items");
    };
    let declared = schema
        .get("properties")
        .and_then(|fields| fields.get(field));
    declared.or_else(|| schema.get("additionalProperties"))
}

fn declared_identity(list: &Value) -> Identity<'_> {
    let keys = list
        .get("x-kubernetes-list-map-keys")
        .and_then(Value::as_array);
    let keys = keys.into_iter().flatten().filter_map(Value::as_str);
    let default = |key| {
        list.pointer("/items/properties")?
            .get(key)?
            .get("default")
            .cloned()
    };
    match list.get("x-kubernetes-list-type").and_then(Value::as_str) {
        Some("map") => Identity::Keys(keys.map(|key| (key, default(key))).collect()),
        Some("set") => Identity::Itself,
        _ => Identity::None,
    }
}

/// The elements that the patch `named` take its order, and the others keep their places. So a new
/// element comes last, unless the patch puts it before one of the first `held`.
fn reordered(elements: Vec<Value>, held: usize, named: &[usize]) -> Vec<Value> {
    let mut is_named = vec![false; elements.len()];
    for &position in named {
        is_named
            .get_mut(position)
            .into_iter()
            .for_each(|flag| *flag = true);
    }
    let (mut order, mut waiting) = (Vec::new(), named.iter().copied());
    for (position, is_named) in is_named.into_iter().enumerate().take(held) {
        if !is_named {
            order.push(position);
            continue;
        }
        for next in waiting.by_ref() {
            order.push(next);
            if next < held {
                break;
            }
        }
    }
    let mut slots: Vec<_> = elements.into_iter().map(Some).collect();
    let order = order.into_iter().chain(waiting);
    order
        .filter_map(|position| slots.get_mut(position)?.take())
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn merged(
        object: &Value,
        patch: &Value,
        schema: &Value,
        replaces_lists: bool,
    ) -> Result<Value, String> {
        let custom_schema = &|| Ok(schema);
        merge(
            object,
            patch,
            &Options {
                replaces_lists,
                custom_schema,
            },
        )
        .map_err(|error| error.to_string())
    }

    fn pod(containers: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": containers}})
    }

    #[test]
    fn keyed_lists_keep_their_order_and_gain_at_the_end() {
        let named = |names: &str| pod(names.chars().map(|name| json!({"name": name})).collect());
        for (patch, expected) in [
            ("x", "abcx"),
            ("b", "abc"),
            ("xb", "axbc"),
            ("ca", "cba"),
            ("bxx", "abcx"),
        ] {
            let found = merged(&named("abc"), &named(patch), &Value::Null, false);
            assert_eq!(found, Ok(named(expected)), "{patch}");
        }
    }

    #[test]
    fn elements_merge_by_all_their_keys() {
        let object = pod(
            json!([{"name": "a", "tty": true, "ports": [{"containerPort": 53, "protocol": "TCP"}]}]),
        );
        let ports =
            json!([{"containerPort": 53, "name": "dns"}, {"containerPort": 53, "protocol": "UDP"}]);
        let patch = pod(json!([{"name": "a", "tty": null, "ports": ports}]));
        let expected = json!([{"containerPort": 53, "protocol": "TCP", "name": "dns"}, ports[1]]);
        let found = merged(&object, &patch, &Value::Null, false);
        assert_eq!(found, Ok(pod(json!([{"name": "a", "ports": expected}]))));
        let keyless = merged(&object, &pod(json!([{"image": "b"}])), &Value::Null, false);
        assert_eq!(
            keyless.unwrap_err(),
            "the entry at /spec/containers/* lacks its merge key"
        );
    }

    #[test]
    fn an_atomic_list_is_replaced_only_on_request() {
        let [object, patch] =
            ["old", "new"].map(|word| pod(json!([{"name": "a", "args": [word]}])));
        let refusal = merged(&object, &patch, &Value::Null, false).unwrap_err();
        assert!(refusal.starts_with("the list at /spec/containers/*/args is atomic"));
        assert_eq!(merged(&object, &patch, &Value::Null, true), Ok(patch));
    }

    #[test]
    fn a_custom_resource_merges_as_its_schema_says() {
        let schema = json!({"properties": {
            "tags": {"x-kubernetes-list-type": "set"},
            "parts": {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["id"]},
        }});
        let object = json!({"tags": ["a"], "parts": [{"id": 1, "x": 1}, {"id": 2}]});
        let patch = json!({"tags": ["a", "b"], "parts": [{"id": 1, "y": 2}]});
        let expected = json!({"tags": ["a", "b"], "parts": [{"id": 1, "x": 1, "y": 2}, {"id": 2}]});
        assert_eq!(merged(&object, &patch, &schema, false), Ok(expected));
    }
}

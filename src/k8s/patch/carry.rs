//! Repeats the change between two objects on a third, matching list items by their merge keys.
//!
//! The third is the caller's body, which lacks the defaults and generated values of the other two.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value};

use crate::k8s::forecast::DERIVED_DEFAULTS;
use crate::k8s::openapi::Shape;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// The target is a whole object.
    Whole,
    /// The target is an apply's configuration, and should gain no field that it need not own.
    Apply,
}

#[derive(Clone)]
enum KeyedStep {
    Field(String),
    /// The fields that identify a list item, or the item itself in a set.
    Item(Value),
}

/// The parts of a change that could not be repeated.
#[derive(Default)]
pub(crate) struct Carried {
    /// Fields that the change removes, and that an apply's configuration never named.
    unowned_removals: Vec<Vec<KeyedStep>>,
}

impl Carried {
    /// A stored field that should have gone, and is still in `result`.
    pub(crate) fn not_removed(&self, stored: &Value, result: &Value) -> Option<String> {
        let mut removals = self.unowned_removals.iter();
        let kept =
            removals.find(|path| find(stored, path).is_some() && find(result, path).is_some())?;
        let shown = kept.iter().map(|step| match step {
            KeyedStep::Field(name) => format!(".{name}"),
            KeyedStep::Item(identity) => format!("[{identity}]"),
        });
        Some(shown.collect())
    }
}

fn find<'a>(root: &'a Value, path: &[KeyedStep]) -> Option<&'a Value> {
    path.iter().try_fold(root, |value, step| match step {
        KeyedStep::Field(name) => value.get(name),
        KeyedStep::Item(Value::Object(keys)) => value.as_array()?.iter().find(|item| {
            keys.iter()
                .all(|(key, wanted)| item.get(key) == Some(wanted))
        }),
        KeyedStep::Item(member) => value.as_array()?.iter().find(|item| *item == member),
    })
}

/// For a manifest, which should gain no more than an apply's configuration would.
pub(crate) fn into_manifest(before: &Value, after: &Value, manifest: &mut Value, shape: Shape<'_>) {
    carry(before, after, manifest, shape, Mode::Apply);
}

pub(crate) fn carry(
    before: &Value,
    after: &Value,
    onto: &mut Value,
    shape: Shape<'_>,
    mode: Mode,
) -> Carried {
    let mut carrier = Carrier {
        mode,
        path: Vec::new(),
        carried: Carried::default(),
    };
    carrier.value(before, after, onto, shape);
    carrier.carried
}

/// The key fields of a list item, with the defaults that a body may leave out.
pub(crate) fn identity(item: &Value, keys: &[String], list: Shape<'_>) -> Value {
    if keys.is_empty() {
        return item.clone();
    }
    let field = |key: &String| {
        let given = item.get(key).filter(|value| !value.is_null());
        Some((
            key.clone(),
            given
                .or_else(|| list.item().field(key).default_value())?
                .clone(),
        ))
    };
    Value::Object(keys.iter().filter_map(field).collect())
}

/// A list's items by identity. Items that share one are taken in their order.
struct ItemsByKey<T>(HashMap<String, VecDeque<(usize, T)>>);

impl<T: std::borrow::Borrow<Value>> ItemsByKey<T> {
    fn new(items: impl IntoIterator<Item = T>, keys: &[String], list: Shape<'_>) -> Self {
        let mut index: HashMap<String, VecDeque<(usize, T)>> = HashMap::new();
        for (position, item) in items.into_iter().enumerate() {
            index
                .entry(identity(item.borrow(), keys, list).to_string())
                .or_default()
                .push_back((position, item));
        }
        Self(index)
    }

    fn take(&mut self, identity: &Value) -> Option<T> {
        Some(self.0.get_mut(&identity.to_string())?.pop_front()?.1)
    }

    fn rest(self) -> impl Iterator<Item = T> {
        let mut rest: Vec<(usize, T)> = self.0.into_values().flatten().collect();
        rest.sort_by_key(|(position, _)| *position);
        rest.into_iter().map(|(_, item)| item)
    }
}

struct Carrier {
    mode: Mode,
    path: Vec<KeyedStep>,
    carried: Carried,
}

impl Carrier {
    fn value(&mut self, before: &Value, after: &Value, onto: &mut Value, shape: Shape<'_>) {
        if before == after {
            return;
        }
        *onto = match (before, after, onto.take()) {
            (Value::Object(before), Value::Object(after), Value::Object(onto)) => {
                self.map(before, after, onto, shape)
            }
            (Value::Object(before), Value::Object(after), _) if !shape.is_atomic() => {
                self.map(before, after, Map::new(), shape)
            }
            (Value::Array(before), Value::Array(after), Value::Array(onto)) => {
                self.list(before, after, onto, shape).into()
            }
            (Value::Array(before), Value::Array(after), _) => {
                self.list(before, after, Vec::new(), shape).into()
            }
            _ => after.clone(),
        };
    }

    fn map(
        &mut self,
        before: &Map<String, Value>,
        after: &Map<String, Value>,
        mut onto: Map<String, Value>,
        shape: Shape<'_>,
    ) -> Value {
        for key in before.keys().filter(|key| !after.contains_key(*key)) {
            let was_named = onto.remove(key).is_some();
            self.note_removal(KeyedStep::Field(key.clone()), was_named);
        }
        for (key, new) in after
            .iter()
            .filter(|(key, new)| before.get(*key) != Some(new))
        {
            let target = onto.entry(key).or_insert(Value::Null);
            match before.get(key) {
                Some(old) => self.beneath(
                    KeyedStep::Field(key.clone()),
                    old,
                    new,
                    target,
                    shape.field(key),
                ),
                None => new.clone_into(target),
            }
        }
        // A webhook runs after defaulting, so its change to a source field leaves the derived one.
        for (source, derived) in DERIVED_DEFAULTS {
            if let Some(value) = after
                .get(derived)
                .filter(|_| before.get(source) != after.get(source))
            {
                onto.insert(derived.to_owned(), value.clone());
            }
        }
        Value::Object(onto)
    }

    fn list(
        &mut self,
        before: &[Value],
        after: &[Value],
        mut onto: Vec<Value>,
        shape: Shape<'_>,
    ) -> Vec<Value> {
        let Some(keys) = shape.list_keys() else {
            if before.len() != after.len() || before.len() != onto.len() {
                return after.to_vec();
            }
            // An atomic list is sent whole, so nothing in it is unowned.
            for ((old, new), target) in before.iter().zip(after).zip(&mut onto) {
                carry(old, new, target, shape.item(), Mode::Whole);
            }
            return onto;
        };
        let mut olds = ItemsByKey::new(before, keys, shape);
        let mut targets = ItemsByKey::new(onto, keys, shape);
        let mut merged = Vec::new();
        for new in after {
            let identity = identity(new, keys, shape);
            let (old, mut target) = match (olds.take(&identity), targets.take(&identity)) {
                (Some(old), Some(target)) => (old, target),
                // The server added it, or another manager did.
                (Some(old), None) if old == new => continue,
                (Some(old), None) if self.mode == Mode::Apply => (old, identity.clone()),
                _ => (new, new.clone()),
            };
            self.beneath(
                KeyedStep::Item(identity),
                old,
                new,
                &mut target,
                shape.item(),
            );
            merged.push(target);
        }
        for old in olds.rest() {
            let identity = identity(old, keys, shape);
            let was_named = targets.take(&identity).is_some();
            self.note_removal(KeyedStep::Item(identity), was_named);
        }
        merged.extend(targets.rest());
        merged
    }

    fn beneath(
        &mut self,
        step: KeyedStep,
        before: &Value,
        after: &Value,
        onto: &mut Value,
        shape: Shape<'_>,
    ) {
        self.path.push(step);
        self.value(before, after, onto, shape);
        self.path.pop();
    }

    fn note_removal(&mut self, step: KeyedStep, was_named: bool) {
        if self.mode == Mode::Apply && !was_named {
            self.carried
                .unowned_removals
                .push(self.path.iter().cloned().chain([step]).collect());
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::openapi::Schema;

    pub(crate) fn schema() -> Schema {
        let ports = json!({
            "x-kubernetes-patch-strategy": "merge",
            "x-kubernetes-patch-merge-key": "port",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["port", "protocol"],
            "items": {"properties": {"protocol": {"default": "TCP"}}},
        });
        Schema::inline(&json!({"properties": {
            "ports": ports,
            "containers": {"x-kubernetes-patch-strategy": "merge", "x-kubernetes-patch-merge-key": "name"},
            "finalizers": {"x-kubernetes-patch-strategy": "merge", "x-kubernetes-list-type": "set"},
            "selector": {"x-kubernetes-map-type": "atomic"},
        }})).unwrap()
    }

    fn carried(before: Value, after: Value, mut onto: Value, mode: Mode) -> Value {
        carry(&before, &after, &mut onto, schema().root(), mode);
        onto
    }

    #[test]
    fn defaults_and_allocations_stay_out_of_the_body() {
        let port = |name| json!({"port": 80, "protocol": "TCP", "nodePort": 30000, "name": name});
        assert_eq!(
            carried(
                json!({"type": "NodePort", "ports": [port("a")]}),
                json!({"type": "NodePort", "ports": [{"port": 53, "protocol": "UDP"}, port("b")]}),
                json!({"ports": [{"port": 80, "name": "a"}]}),
                Mode::Whole,
            ),
            json!({"ports": [{"port": 53, "protocol": "UDP"}, {"port": 80, "name": "b"}]})
        );
    }

    #[test]
    fn a_new_image_keeps_the_pull_policy_of_the_old() {
        let with = |image| json!({"containers": [{"name": "a", "image": image, "imagePullPolicy": "Always"}]});
        let body = json!({"containers": [{"name": "a", "image": "app"}]});
        assert_eq!(
            carried(with("app"), with("app:1"), body, Mode::Whole),
            with("app:1")
        );
    }

    #[test]
    fn an_apply_gains_only_keys_and_changed_fields() {
        let object = |tty, zone| {
            json!({
                "containers": [{"name": "a", "tty": tty, "stdin": true}, {"name": "b"}],
                "selector": {"app": "x", "zone": zone},
            })
        };
        assert_eq!(
            carried(
                object(false, "1"),
                object(true, "2"),
                json!({}),
                Mode::Apply
            ),
            json!({"containers": [{"name": "a", "tty": true}], "selector": {"app": "x", "zone": "2"}})
        );
    }

    #[test]
    fn an_apply_cannot_remove_what_it_never_named() {
        let before = json!({"finalizers": ["mine", "theirs"]});
        let mut configuration = json!({"finalizers": ["mine"]});
        let outcome = carry(
            &before,
            &json!({"finalizers": []}),
            &mut configuration,
            schema().root(),
            Mode::Apply,
        );
        assert_eq!(configuration, json!({"finalizers": []}));
        let result = json!({"finalizers": ["theirs"]});
        assert_eq!(
            outcome.not_removed(&before, &result).as_deref(),
            Some(r#".finalizers["theirs"]"#)
        );
        assert_eq!(outcome.not_removed(&before, &json!({})), None);
    }
}

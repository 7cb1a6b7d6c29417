//! Brings JSON into the form in which the server writes a built-in type back, with its defaults.

use serde_json::{Map, Value};

use super::field_defaults::{self, FieldBehavior};
use super::uncertain_fields::{FIELD_COST, FieldMarker};
use super::{CannotForecast, scalars, special_cases};
use crate::k8s::built_in::{Field, Item, Leaf, Message, Wrapper};
use crate::k8s::member::member;

pub(super) struct Defaulter<'a> {
    marker: &'a mut FieldMarker,
    is_newer: bool,
    /// Whether to skip what is not modelled instead of failing, as offline commands need.
    is_lenient: bool,
}

impl<'a> Defaulter<'a> {
    pub(super) fn new(marker: &'a mut FieldMarker, is_newer: bool) -> Self {
        Self {
            marker,
            is_newer,
            is_lenient: false,
        }
    }

    pub(super) fn lenient(marker: &'a mut FieldMarker) -> Self {
        Self {
            marker,
            is_newer: false,
            is_lenient: true,
        }
    }

    fn tolerate<T: Default>(
        &self,
        outcome: Result<T, CannotForecast>,
    ) -> Result<T, CannotForecast> {
        outcome.or_else(|cause| self.is_lenient.then(T::default).ok_or(cause))
    }

    fn spend(&mut self) -> Result<(), CannotForecast> {
        let spent = self.marker.spend(FIELD_COST);
        self.tolerate(spent)
    }

    /// A whole object, less its type, metadata and status.
    pub(super) fn body(
        &mut self,
        object: &mut Map<String, Value>,
        kind: &'static Message,
    ) -> Result<(), CannotForecast> {
        self.members(object, kind, &["metadata", "status"])?;
        self.mark_unknown(kind, &["apiVersion", "kind"]);
        Ok(())
    }

    pub(super) fn fields(
        &mut self,
        object: &mut Map<String, Value>,
        message: &'static Message,
    ) -> Result<(), CannotForecast> {
        self.members(object, message, &[])?;
        self.mark_unknown(message, &[]);
        Ok(())
    }

    fn members(
        &mut self,
        object: &mut Map<String, Value>,
        message: &'static Message,
        skipped: &[&str],
    ) -> Result<(), CannotForecast> {
        self.spend()?;
        let prepared = special_cases::prepare(message.name, object, self.marker);
        self.tolerate(prepared)?;
        if self.is_lenient {
            special_cases::guess(message.name, object);
        }
        let mut known = 0;
        each_field(message, &mut |name, field, behavior| {
            if !skipped.contains(&name) {
                self.marker.enter(name);
                let is_there = self.field(object, name, field, behavior);
                known += usize::from(self.tolerate(is_there)?);
                self.marker.leave();
            }
            Ok(())
        })?;
        if known < object.len() && !self.is_lenient {
            return Err(CannotForecast);
        }
        Ok(())
    }

    /// A newer server may default fields that our table lacks.
    fn mark_unknown(&mut self, message: &'static Message, also: &[&'static str]) {
        if self.is_newer {
            let mut known = also.to_vec();
            // A broken table names fewer fields, and so more are uncertain.
            let _ = each_field(message, &mut |name, _, _| {
                known.push(name);
                Ok(())
            });
            self.marker.mark_all_but(known);
        }
    }

    /// Whether the field is in `object` afterwards.
    fn field(
        &mut self,
        object: &mut Map<String, Value>,
        name: &'static str,
        field: &Field,
        behavior: Option<FieldBehavior>,
    ) -> Result<bool, CannotForecast> {
        let sent = member(object, name);
        let is_set = sent.is_some_and(|value| !is_unset(value, field));
        // Where JSON always shows the field, what was sent is a better guess than nothing.
        if !is_set && sent.is_some() && (field.omit_zero || !self.is_lenient) {
            object.remove(name);
        }
        let start = match (behavior, is_set) {
            (_, true) if self.is_lenient => None,
            (Some(FieldBehavior::Unmodelled), true) => return Err(CannotForecast),
            (Some(FieldBehavior::ServerManaged), _)
            | (Some(FieldBehavior::Gated), true)
            | (Some(FieldBehavior::Filled), false) => {
                self.marker.mark_uncertain();
                return Ok(is_set);
            }
            // What is gated today may be given a default once it is not.
            (Some(FieldBehavior::Gated | FieldBehavior::Unmodelled), false) if self.is_newer => {
                self.marker.mark_uncertain();
                return Ok(false);
            }
            (_, true) => None,
            (Some(FieldBehavior::Default(json)), false) => {
                Some(serde_json::from_str(json).map_err(|_| CannotForecast)?)
            }
            (_, false) => self.zero(field),
        };
        if let Some(start) = start {
            self.spend()?;
            object.insert(name.to_owned(), start);
        } else if !is_set {
            return Ok(false);
        }
        let value = object.get_mut(name).ok_or(CannotForecast)?;
        match (field.wrapper, value) {
            (Wrapper::Plain | Wrapper::Pointer, value) => self.item(value, field.item)?,
            (Wrapper::List, Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.marker.enter(index);
                    self.item(item, field.item)?;
                    self.marker.leave();
                }
            }
            (Wrapper::Map, Value::Object(members)) => {
                for (key, value) in members {
                    let Item::Leaf(leaf) = field.item else {
                        return Err(CannotForecast);
                    };
                    if !self.leaf(value, leaf)? {
                        self.marker
                            .beneath(key.clone(), FieldMarker::mark_uncertain);
                    }
                }
            }
            _ => return Err(CannotForecast),
        }
        Ok(true)
    }

    /// What JSON shows for a field that is not set.
    fn zero(&mut self, field: &Field) -> Option<Value> {
        match (field.wrapper, field.item) {
            // Null before 1.34, and left out since.
            (Wrapper::Plain, Item::Leaf(Leaf::Time)) => {}
            _ if field.omit_zero => return None,
            (Wrapper::Plain, Item::Message(_)) => return Some(Map::new().into()),
            (Wrapper::Plain, Item::Leaf(Leaf::String)) => return Some("".into()),
            (Wrapper::Plain, Item::Leaf(Leaf::Quantity)) => return Some("0".into()),
            (Wrapper::Plain, Item::Leaf(Leaf::Int32 | Leaf::Int64 | Leaf::IntOrString)) => {
                return Some(0.into());
            }
            // Null or empty, by how it was sent and stored.
            _ => {}
        }
        self.marker.mark_uncertain();
        None
    }

    fn item(&mut self, value: &mut Value, item: Item) -> Result<(), CannotForecast> {
        match item {
            Item::Message(message) => match value {
                Value::Object(fields) => self.fields(fields, message),
                _ => self.tolerate(Err(CannotForecast)),
            },
            Item::Leaf(leaf) => {
                if !self.leaf(value, leaf)? {
                    self.marker.mark_uncertain();
                }
                Ok(())
            }
        }
    }

    /// Whether the result is certain.
    fn leaf(&self, value: &mut Value, leaf: Leaf) -> Result<bool, CannotForecast> {
        let is_certain = self.tolerate(scalars::canonicalize(value, leaf))?;
        if !is_certain && self.is_lenient && leaf == Leaf::Quantity {
            scalars::guess_quantity(value);
        }
        Ok(is_certain)
    }
}

type Visit<'v> = dyn FnMut(&'static str, &'static Field, Option<FieldBehavior>) -> Result<(), CannotForecast>
    + 'v;

/// Visits the fields as JSON shows them.
fn each_field(message: &'static Message, visit: &mut Visit<'_>) -> Result<(), CannotForecast> {
    let field_defaults = field_defaults::of(message.name);
    for field in message.fields().ok_or(CannotForecast)? {
        match (field.name, field.item) {
            (Some(name), _) => {
                let behavior = field_defaults.iter().find(|(of, _)| *of == name);
                visit(name, field, behavior.map(|(_, behavior)| *behavior))?;
            }
            (None, Item::Message(inline)) => each_field(inline, visit)?,
            (None, Item::Leaf(_)) => return Err(CannotForecast),
        }
    }
    Ok(())
}

/// Whether the server cannot tell `value` from a field that was left out.
fn is_unset(value: &Value, field: &Field) -> bool {
    match (field.wrapper, field.item, value) {
        (_, _, Value::Null) => true,
        (Wrapper::List, _, Value::Array(items)) => items.is_empty(),
        (Wrapper::Map, _, Value::Object(members)) => members.is_empty(),
        (Wrapper::Plain, Item::Leaf(Leaf::String), _) => value == "",
        (Wrapper::Plain, Item::Leaf(Leaf::Bool), _) => value == false,
        (Wrapper::Plain, Item::Leaf(Leaf::Int32 | Leaf::Int64), _) => value.as_i64() == Some(0),
        _ => false,
    }
}

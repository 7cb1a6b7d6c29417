//! Prunes and defaults a custom resource by its definition's schema.

use serde_json::{Map, Value};

use super::uncertain_fields::{FIELD_COST, FieldMarker};
use super::{CannotForecast, Definition};
use crate::k8s::openapi::Shape;

/// The object, less its type and metadata.
pub(super) fn body(
    object: &mut Map<String, Value>,
    definition: &Definition,
    marker: &mut FieldMarker,
) -> Result<(), CannotForecast> {
    let root = definition.schema.root();
    let has_default = |(_, field): (&str, Shape<'_>)| field.default_value().is_some();
    if root.is_special() || root.field("metadata").properties().any(has_default) {
        return Err(CannotForecast);
    }
    map(object, root, marker, false)?;
    if definition.has_status_subresource {
        object.remove("status");
        marker.mark_field("status");
    }
    Ok(())
}

/// The same for a whole object, without failing where the result is uncertain.
pub(super) fn fill_defaults(object: &mut Map<String, Value>, definition: &Definition) {
    let status = definition.has_status_subresource.then_some("status");
    let untouched = ["apiVersion", "kind", "metadata"].into_iter().chain(status);
    let kept: Vec<_> = untouched.map(|name| (name, object.remove(name))).collect();
    let root = definition.schema.root();
    if !root.is_special() {
        // It does not fail when it is lenient.
        let _ = map(object, root, &mut FieldMarker::default(), true);
    }
    for (name, value) in kept {
        object.remove(name);
        object.extend(value.map(|value| (name.to_owned(), value)));
    }
}

/// `shape` is undeclared beneath a field with `x-kubernetes-preserve-unknown-fields`.
fn map(
    members: &mut Map<String, Value>,
    shape: Shape<'_>,
    marker: &mut FieldMarker,
    is_lenient: bool,
) -> Result<(), CannotForecast> {
    if is_lenient {
        members.retain(|name, held| !held.is_null() || shape.field(name).keeps_null());
    }
    if shape.is_declared() && !shape.keeps_unknown() {
        members.retain(|name, _| shape.field(name).is_declared());
    }
    for (name, field) in shape.properties() {
        if let Some(default) = field
            .default_value()
            .filter(|_| !members.contains_key(name))
        {
            if !is_lenient {
                marker.spend(FIELD_COST + 8 * default.to_string().len())?;
            }
            members.insert(name.to_owned(), default.clone());
        }
    }
    members.iter_mut().try_for_each(|(name, member)| {
        marker.beneath(name.clone(), |marker| {
            value(member, shape.field(name), marker, is_lenient)
        })
    })
}

fn value(
    held: &mut Value,
    shape: Shape<'_>,
    marker: &mut FieldMarker,
    is_lenient: bool,
) -> Result<(), CannotForecast> {
    match held {
        _ if !is_certain(held, shape) => marker.mark_uncertain(),
        Value::Object(members) => map(members, shape, marker, is_lenient)?,
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                marker.beneath(index, |marker| {
                    value(item, shape.item(), marker, is_lenient)
                })?;
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => {}
    }
    Ok(())
}

fn is_certain(held: &Value, shape: Shape<'_>) -> bool {
    !shape.is_special()
        && match held {
            // Kept, dropped or defaulted, by the schema and by how the request was written.
            Value::Null => false,
            // The server reads a whole number that is not an int64 as a float, and respells it.
            Value::Number(number) => {
                number.is_i64() || number.as_f64().is_some_and(|n| n.fract() != 0.0)
            }
            // Items inherit `x-kubernetes-preserve-unknown-fields`, which is not modelled.
            Value::Array(_) => {
                !shape.is_declared() || shape.keeps_unknown() != shape.item().is_declared()
            }
            Value::Bool(_) | Value::String(_) | Value::Object(_) => true,
        }
}

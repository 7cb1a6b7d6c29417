//! The defaults that are known for an object, whatever else it holds.
//!
//! A forecast gives up on a field that it does not know, and a preview takes over. Offline there
//! is no preview, so here such a field stays as it is and the rest is filled in around it.

use serde_json::Value;

use super::typed::Walk;
use super::uncertain_fields::{Notes, UncertainFields};
use super::{Definition, custom, kinds};
use crate::k8s::built_in;
use crate::k8s::pointer::text;

/// Kinds that are not modelled as a whole, but that hold a Pod template, which is.
const TEMPLATE_HOLDERS: [&str; 2] = ["v1.PodTemplate", "v1.ReplicationController"];

/// Its status, and what storage adds to its metadata, stay as they are. Returns the places that
/// the server may still change, if they are known.
pub(crate) fn fill_defaults(
    object: &mut Value,
    definition: Option<&Definition>,
) -> Option<UncertainFields> {
    let kind = built_in::kind(text(object, "/apiVersion"), text(object, "/kind")).filter(|kind| {
        (kinds::MODELLED.iter().chain(&TEMPLATE_HOLDERS)).any(|it| *it == kind.name)
    });
    let (fields, mut notes) = (object.as_object_mut()?, Notes::default());
    // None of these fails when it is lenient, except by leaving undone what does not apply.
    match (kind, definition) {
        (Some(kind), _) => drop(Walk::lenient(&mut notes).body(fields, kind)),
        (None, Some(definition)) => custom::fill_defaults(fields, definition),
        (None, None) => return None,
    }
    if let Some(Value::Object(metadata)) = fields.get_mut("metadata")
        && let Some(message) = built_in::message("meta.k8s.io/v1", "ObjectMeta")
    {
        let _ = Walk::lenient(&mut Notes::default()).fields(metadata, message);
    }
    let _ = kinds::finish(kind?.name, object, &mut notes);
    notes.into_uncertain().ok()
}

//! What the API server would make of an object, worked out without asking it.
//!
//! A forecast is exact except at its uncertain fields. Rules that read none of those judge it
//! as they would judge the server's preview.

mod custom;
mod defaults;
mod field_defaults;
mod kinds;
mod leaves;
#[cfg(test)]
mod tests;
mod typed;
mod uncertain_fields;

use serde_json::{Map, Value};

use super::built_in;
use crate::k8s::built_in::Message;
use crate::k8s::openapi::Schema;
use crate::k8s::pointer::text;
pub(crate) use defaults::fill_defaults;
pub(crate) use kinds::JOB_LABELS;
use uncertain_fields::{Notes, Step};
pub(crate) use uncertain_fields::{UncertainFields, first_difference};

/// The newest Kubernetes 1.x whose defaults were compared with ours.
pub(crate) const NEWEST_KNOWN: u32 = 34;

pub(crate) struct Forecast {
    pub(crate) object: Value,
    pub(crate) uncertain: UncertainFields,
}

/// How the server treats one kind.
#[derive(Clone, Copy)]
pub(crate) enum Model<'a> {
    BuiltIn {
        message: &'static Message,
        /// A server past `NEWEST_KNOWN` may default fields that we have never heard of.
        is_newer: bool,
    },
    Custom(&'a Definition),
}

/// One version of a custom resource.
pub(crate) struct Definition {
    pub(crate) schema: Schema,
    pub(crate) has_status_subresource: bool,
}

impl Definition {
    /// `version` is an entry of a CustomResourceDefinition's `versions`.
    pub(crate) fn of_version(version: &Value) -> Option<Self> {
        Some(Self {
            schema: Schema::inline(version.pointer("/schema/openAPIV3Schema")?)?,
            has_status_subresource: version.pointer("/subresources/status").is_some(),
        })
    }
}

/// The object holds something that is not modelled, or that the server would refuse.
#[derive(Debug, PartialEq)]
pub(crate) struct Unforeseen;

impl Model<'_> {
    pub(crate) fn built_in(api_version: &str, kind: &str, is_newer: bool) -> Option<Self> {
        let message = built_in::kind(api_version, kind)?;
        kinds::MODELLED
            .contains(&message.name)
            .then_some(Self::BuiltIn { message, is_newer })
    }

    fn is_newer(self) -> bool {
        matches!(self, Self::BuiltIn { is_newer: true, .. })
    }

    /// Whether the server takes an update that names no `resourceVersion`.
    pub(crate) fn updates_unconditionally(self) -> bool {
        matches!(self, Self::BuiltIn { message, .. } if message.name != "policy/v1.PodDisruptionBudget")
    }

    /// `object` is what the server decodes: the body of a create or an update, or `stored` patched.
    pub(crate) fn forecast(
        self,
        mut object: Value,
        stored: Option<&Value>,
    ) -> Result<Forecast, Unforeseen> {
        let fields = object.as_object_mut().ok_or(Unforeseen)?;
        let (mut notes, is_newer) = (Notes::default(), self.is_newer());
        let types = ["apiVersion", "kind"].map(|name| fields.remove_entry(name));
        let mut metadata = fields.remove("metadata").ok_or(Unforeseen)?;
        notes.beneath("metadata", |notes| {
            own_metadata(&mut metadata, stored, is_newer, notes)
        })?;
        match self {
            Self::BuiltIn { message, .. } => {
                fields.remove("status");
                notes.mark_field("status");
                typed::Walk::new(&mut notes, is_newer).body(fields, message)?;
            }
            Self::Custom(definition) => custom::body(fields, definition, &mut notes)?,
        }
        fields.extend(types.into_iter().flatten());
        fields.insert("metadata".to_owned(), metadata);
        if let Self::BuiltIn { message, .. } = self {
            kinds::finish(message.name, &mut object, &mut notes)?;
        }
        Ok(Forecast {
            object,
            uncertain: notes.into_uncertain()?,
        })
    }
}

/// For a built-in kind that is modelled.
fn of_created(object: Value) -> Option<Forecast> {
    let model = Model::built_in(text(&object, "/apiVersion"), text(&object, "/kind"), false)?;
    model.forecast(object, None).ok()
}

/// `object` with the defaults that are known for it. Its metadata and status stay as they are.
pub(crate) fn with_defaults(mut object: Value) -> Value {
    if let Some(Value::Object(mut defaulted)) =
        of_created(object.clone()).map(|forecast| forecast.object)
    {
        for name in ["metadata", "status"] {
            defaulted.extend(
                object
                    .get_mut(name)
                    .map(|kept| (name.to_owned(), kept.take())),
            );
        }
        return defaulted.into();
    }
    object
}

fn own_metadata(
    metadata: &mut Value,
    stored: Option<&Value>,
    is_newer: bool,
    notes: &mut Notes,
) -> Result<(), Unforeseen> {
    const FIXED: [&str; 3] = ["uid", "creationTimestamp", "resourceVersion"];
    const CHANGING: [&str; 3] = ["generation", "managedFields", "selfLink"];
    const DELETION: [&str; 2] = ["deletionTimestamp", "deletionGracePeriodSeconds"];

    let fields: &mut Map<String, Value> = metadata.as_object_mut().ok_or(Unforeseen)?;
    let old = |name: &str| stored?.get("metadata")?.get(name);
    // An update of an object that is being deleted may finish the deletion.
    if (DELETION.iter()).any(|name| fields.contains_key(*name) || old(name).is_some()) {
        return Err(Unforeseen);
    }
    for name in FIXED.into_iter().chain(CHANGING) {
        fields.remove(name);
    }
    let message = built_in::message("meta.k8s.io/v1", "ObjectMeta").ok_or(Unforeseen)?;
    typed::Walk::new(notes, is_newer).fields(fields, message)?;
    // The walk marks it as in a template, where its absence depends on the release.
    notes.acquit(&Step::from("creationTimestamp"));
    for name in FIXED {
        match old(name) {
            Some(value) => drop(fields.insert(name.to_owned(), value.clone())),
            None => notes.mark_field(name),
        }
    }
    for name in CHANGING {
        notes.mark_field(name);
    }
    if !fields.contains_key("name") {
        notes.mark_field("name");
    }
    // The server drops repeated owners.
    if fields
        .get("ownerReferences")
        .and_then(|owners| owners.get(1))
        .is_some()
    {
        notes.mark_field("ownerReferences");
    }
    Ok(())
}

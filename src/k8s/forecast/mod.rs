//! What the API server would make of an object, worked out without asking it.
//!
//! A forecast is exact except at its uncertain fields. Rules that read none of those judge it
//! as they would judge the server's preview.
//!
//! Constant defaults are in `field_defaults`, those that depend on other fields in `special_cases`
//! and `pod`, and a custom resource's in its own schema (`custom`).

mod custom;
mod defaulter;
mod field_defaults;
mod offline;
mod pod;
mod pod_admission;
mod scalars;
mod special_cases;
#[cfg(test)]
mod tests;
mod uncertain_fields;

use serde_json::{Map, Value, json};

use super::built_in;
use crate::k8s::built_in::Message;
use crate::k8s::openapi::Schema;
use crate::k8s::pointer::{self, text};
use crate::k8s::server_generated::{
    CHANGING_METADATA, DELETION_METADATA, FIXED_METADATA, generate_name,
};
pub(crate) use field_defaults::{DEFAULTING_INPUTS, DERIVED_DEFAULTS};
pub(crate) use offline::fill_defaults;
pub(crate) use pod::token_volume;
pub(crate) use pod_admission::{PodInputs, service_account_of};
use uncertain_fields::FieldMarker;
pub(crate) use uncertain_fields::{UncertainFields, first_difference};

/// The newest Kubernetes 1.x whose defaults were compared with ours.
const NEWEST_KNOWN: u32 = 34;

/// The minor version of an API server.
#[derive(Clone, Copy)]
pub(crate) struct Release(pub(crate) u32);

impl Release {
    pub(crate) const UNKNOWN: Self = Self(u32::MAX);
    const OLDEST: Self = Self(30);

    /// Such a server may default fields that we have never heard of.
    fn is_newer(self) -> bool {
        self.0 > NEWEST_KNOWN
    }

    fn may_default_resize_policy(self) -> bool {
        self.0 < 33 || self.is_newer()
    }
}

pub(crate) struct Forecast {
    pub(crate) object: Value,
    pub(crate) uncertain: UncertainFields,
    /// Whether the name is made up from `generateName`, as a preview's is.
    pub(crate) is_name_generated: bool,
}

impl Forecast {
    /// The object as mutating admission sees it, which is before a name is generated.
    pub(crate) fn before_naming(&self) -> Value {
        let mut object = self.object.clone();
        if self.is_name_generated {
            pointer::remove(&mut object, "/metadata/name");
        }
        object
    }
}

/// How the server treats one kind.
#[derive(Clone, Copy)]
pub(crate) enum Model<'a> {
    BuiltIn {
        message: &'static Message,
        release: Release,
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
pub(crate) struct CannotForecast;

impl Model<'_> {
    pub(crate) fn built_in(api_version: &str, kind: &str, release: Release) -> Option<Self> {
        let message = built_in::kind(api_version, kind)?;
        special_cases::MODELLED
            .contains(&message.name)
            .then_some(Self::BuiltIn { message, release })
    }

    fn is_newer(self) -> bool {
        matches!(self, Self::BuiltIn { release, .. } if release.is_newer())
    }

    /// Whether the server takes an update that names no `resourceVersion`.
    pub(crate) fn updates_unconditionally(self) -> bool {
        matches!(self, Self::BuiltIn { message, .. } if message.name != "policy/v1.PodDisruptionBudget")
    }

    /// `object` is what the server decodes: the body of a create or an update, or `stored` patched.
    /// `pod_inputs` make more of a new Pod certain.
    pub(crate) fn forecast(
        self,
        mut object: Value,
        stored: Option<&Value>,
        pod_inputs: Option<PodInputs<'_>>,
    ) -> Result<Forecast, CannotForecast> {
        let fields = object.as_object_mut().ok_or(CannotForecast)?;
        let (mut marker, is_newer) = (FieldMarker::default(), self.is_newer());
        let types = ["apiVersion", "kind"].map(|name| fields.remove_entry(name));
        let mut metadata = fields.remove("metadata").ok_or(CannotForecast)?;
        let prefix = text(&metadata, "/generateName");
        let is_name_generated = text(&metadata, "/name").is_empty() && !prefix.is_empty();
        if is_name_generated {
            let name = json!({"name": generate_name(prefix)});
            json_patch::merge(&mut metadata, &name);
        }
        marker.beneath("metadata", |marker| {
            forecast_metadata(&mut metadata, stored, is_newer, marker)
        })?;
        match self {
            Self::BuiltIn { message, .. } => {
                fields.remove("status");
                marker.mark_field("status");
                defaulter::Defaulter::new(&mut marker, is_newer).body(fields, message)?;
            }
            Self::Custom(definition) => custom::body(fields, definition, &mut marker)?,
        }
        fields.extend(types.into_iter().flatten());
        fields.insert("metadata".to_owned(), metadata);
        if let Self::BuiltIn { message, release } = self {
            // A Namespace's name is one of its labels too.
            if is_name_generated && message.name == "v1.Namespace" {
                return Err(CannotForecast);
            }
            let admission = match (stored, pod_inputs) {
                (Some(_), _) => pod::Admission::Update,
                (None, Some(inputs)) => pod::Admission::Create(inputs),
                (None, None) => pod::Admission::Unknown,
            };
            special_cases::finish(message.name, &mut object, (admission, release), &mut marker)?;
        }
        Ok(Forecast {
            object,
            uncertain: marker.into_uncertain()?,
            is_name_generated,
        })
    }
}

/// The forecast for a create, if the object is of a built-in kind that is modelled.
fn of_created(object: Value) -> Option<Forecast> {
    let model = Model::built_in(
        text(&object, "/apiVersion"),
        text(&object, "/kind"),
        Release::OLDEST,
    )?;
    model.forecast(object, None, None).ok()
}

/// `object` with the defaults that are known for it. Its metadata and status stay as they are.
pub(crate) fn with_defaults(mut object: Value) -> Value {
    let Some(Value::Object(mut defaulted)) = of_created(object.clone()).map(|it| it.object) else {
        return object;
    };
    for name in ["metadata", "status"] {
        if let Some(kept) = object.get_mut(name) {
            defaulted.insert(name.to_owned(), kept.take());
        }
    }
    defaulted.into()
}

fn forecast_metadata(
    metadata: &mut Value,
    stored: Option<&Value>,
    is_newer: bool,
    marker: &mut FieldMarker,
) -> Result<(), CannotForecast> {
    let fields: &mut Map<String, Value> = metadata.as_object_mut().ok_or(CannotForecast)?;
    let old = |name: &str| stored?.get("metadata")?.get(name);
    // An update of an object that is being deleted may finish the deletion.
    if (DELETION_METADATA.iter()).any(|name| fields.contains_key(*name) || old(name).is_some()) {
        return Err(CannotForecast);
    }
    for name in FIXED_METADATA.into_iter().chain(CHANGING_METADATA) {
        fields.remove(name);
    }
    let message = built_in::message("meta.k8s.io/v1", "ObjectMeta").ok_or(CannotForecast)?;
    defaulter::Defaulter::new(marker, is_newer).fields(fields, message)?;
    // The walk marks this for a template's sake, where releases differ on null or absent.
    marker.mark_certain("creationTimestamp");
    for name in FIXED_METADATA {
        match old(name) {
            Some(value) => drop(fields.insert(name.to_owned(), value.clone())),
            None => marker.mark_field(name),
        }
    }
    for name in CHANGING_METADATA {
        marker.mark_field(name);
    }
    if !fields.contains_key("name") {
        marker.mark_field("name");
    }
    // The server drops repeated owners.
    if fields
        .get("ownerReferences")
        .and_then(|owners| owners.get(1))
        .is_some()
    {
        marker.mark_field("ownerReferences");
    }
    Ok(())
}

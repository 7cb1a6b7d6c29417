//! A view of a Pod for the checks to walk, and what they find in it.

use std::fmt;

use serde_json::Value;

use super::standards::PodParts;
use crate::k8s::json::{at_path, unquoted};
use crate::k8s::pointer::text;
use crate::policy::pod_security::Version;

pub(super) type FieldErrors<'a> = Vec<FieldError<'a>>;

pub(super) struct Pod<'a> {
    template: &'a Value,
    pub(super) version: Version,
    pub(super) spec: PodPart<'a>,
    pub(super) containers: Vec<PodPart<'a>>,
}

/// The Pod's spec or one of its containers. Both have a `securityContext`.
#[derive(Clone, Copy)]
pub(super) struct PodPart<'a> {
    value: &'a Value,
    /// A container's list and position.
    place: Option<(&'static str, usize)>,
}

pub(super) struct FieldError<'a> {
    pub(super) field: String,
    /// Present for a container's field.
    pub(super) image: Option<&'a str>,
    pub(super) cause: FieldCause,
}

pub(super) enum FieldCause {
    Missing,
    Present,
    Value(String),
    Values(Vec<String>),
}

impl<'a> Pod<'a> {
    pub(super) fn new(template: &'a Value, version: Version) -> Self {
        let spec = PodPart {
            value: template.get("spec").unwrap_or(&Value::Null),
            place: None,
        };
        // In the order in which Kubernetes reports on them.
        let containers = ["initContainers", "containers", "ephemeralContainers"]
            .into_iter()
            .flat_map(|list| {
                spec.items(list).map(move |(index, value)| PodPart {
                    value,
                    place: Some((list, index)),
                })
            })
            .collect();
        Self {
            template,
            version,
            spec,
            containers,
        }
    }

    pub(super) fn parts(&self, parts: PodParts) -> impl Iterator<Item = PodPart<'a>> {
        let spec = (parts != PodParts::Containers).then_some(self.spec);
        let containers = self
            .containers
            .iter()
            .filter(move |_| parts != PodParts::Spec);
        spec.into_iter().chain(containers.copied())
    }

    pub(super) fn annotations(&self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        let annotations = get(self.template, "metadata.annotations").and_then(Value::as_object);
        annotations.into_iter().flatten()
    }
}

impl<'a> PodPart<'a> {
    pub(super) fn get(self, path: &str) -> Option<&'a Value> {
        get(self.value, path)
    }

    pub(super) fn items(self, path: &str) -> impl Iterator<Item = (usize, &'a Value)> + use<'a> {
        let list = self.get(path).and_then(Value::as_array);
        list.into_iter().flatten().enumerate()
    }

    pub(super) fn error(self, path: impl fmt::Display, cause: FieldCause) -> FieldError<'a> {
        let (field, image) = match self.place {
            None => (format!("spec.{path}"), None),
            Some((list, index)) => {
                let image = text(self.value, "/image");
                (format!("spec.{list}[{index}].{path}"), Some(image))
            }
        };
        FieldError {
            field,
            image,
            cause,
        }
    }

    /// An error if `path` is set to a value that is not `allowed`.
    pub(super) fn unless(
        self,
        path: &str,
        allowed: impl Fn(&Value) -> bool,
    ) -> Option<FieldError<'a>> {
        let value = self.get(path).filter(|value| !allowed(value))?;
        Some(self.error(path, FieldCause::Value(unquoted(value))))
    }
}

impl FieldError<'_> {
    pub(super) fn annotation(key: &str, value: &Value) -> Self {
        Self {
            field: format!("metadata.annotations[{key}]"),
            image: None,
            cause: FieldCause::Value(unquoted(value)),
        }
    }

    pub(super) fn values(&self) -> &[String] {
        match &self.cause {
            FieldCause::Missing | FieldCause::Present => &[],
            FieldCause::Value(value) => std::slice::from_ref(value),
            FieldCause::Values(values) => values,
        }
    }
}

/// The value at a dotted path. Null counts as unset.
pub(super) fn get<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    at_path(value, path.split('.')).filter(|value| !value.is_null())
}

//! Where an exclusion from the Pod Security Standards waives a violation.

use serde_json::Value as Json;

use super::code::Code;
use super::logic::{FALSE, TRUE, Test};
use super::reads::ReadSet;
use super::text::Str;
use super::value::{STRING, Value};
use crate::expr::glob::{self, Glob};
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::policy::pod_security::{Control, Exclusion};

pub(super) const BY_POSITION: &str = "a `restrictedField` may depend on a position in a list";

/// An exclusion of a rule, or of an exception.
#[derive(Clone)]
pub(super) struct Waiver<'e> {
    pub(super) exclusion: &'e Exclusion,
    pub(super) applies: Test,
    /// Otherwise it may waive more here than in the engine.
    pub(super) is_exact: bool,
}

/// CEL's loops do not count. Only `*` matches an index in any other pattern, so one index stands for all.
pub(super) fn names_position(exclusion: &Exclusion) -> bool {
    let is_positional = |field: &String| {
        !field.starts_with("metadata.")
            && field.contains(|it: char| it == '?' || it.is_ascii_digit())
    };
    exclusion
        .restricted_field
        .as_ref()
        .is_some_and(is_positional)
}

/// The Pod's spec or one of its containers, which is a map.
pub(super) struct PodPart {
    pub(super) value: Value,
    /// For a container, the name of its list.
    pub(super) list: Option<Code>,
}

/// The field that violates a control, with 0 for each index.
pub(super) enum FieldName<'n> {
    InPart(&'n str),
    /// From the Pod's root.
    Computed(Str),
}

/// Given the test for one value, whether it holds for all that violate the control.
pub(super) type AllValues<'v> = &'v dyn Fn(&dyn Fn(&Value) -> Test) -> Test;

/// The waivers of one control in one part of a Pod.
pub(super) struct PartWaivers<'a> {
    pub(super) all: &'a [Waiver<'a>],
    pub(super) control: Control,
    pub(super) part: &'a PodPart,
    pub(super) reads: &'a ReadSet,
    /// Where a waiver that is unknown counts as none.
    pub(super) doubt_violates: &'a Test,
}

impl PartWaivers<'_> {
    pub(super) fn waive(&self, field: &FieldName, values: AllValues) -> Test {
        let own = (self.all.iter()).filter(|it| it.exclusion.control == self.control);
        let is_waived = Test::any(own.map(
            |Waiver {
                 exclusion, applies, ..
             }| {
                let covers = match &exclusion.restricted_field {
                    Some(pattern) if !names_position(exclusion) => self.names(pattern, field),
                    _ => TRUE,
                };
                let are_listed =
                    match exclusion.restricted_field.is_none() || has_any(&exclusion.values) {
                        true => TRUE,
                        false => values(&|value| is_listed(value, &exclusion.values)),
                    };
                covers & self.reaches(&exclusion.images) & are_listed & applies.clone()
            },
        ));
        (self.doubt_violates.clone()).choose(is_waived.surely(), is_waived.possibly())
    }

    /// The same for a violation with one value.
    pub(super) fn waive_value(&self, field: &FieldName, value: &Value) -> Test {
        self.waive(field, &|is_listed| is_listed(value))
    }

    fn reaches(&self, images: &[Glob]) -> Test {
        match (&self.part.list, images) {
            (None, _) => images.is_empty().into(),
            (_, []) => FALSE,
            _ if has_any(images) => TRUE,
            _ => {
                let image = self.part.value.field("image");
                self.reads.content(&image);
                let takes_none = Test::from(images.iter().any(|it| it.matches("")));
                is_listed_text(&image, images) | takes_none & !image.is(STRING)
            }
        }
    }

    fn names(&self, pattern: &str, field: &FieldName) -> Test {
        match (field, &self.part.list) {
            (FieldName::Computed(name), _) => name.fits(pattern),
            (FieldName::InPart(path), None) => {
                glob::matches(pattern, &format!("spec.{path}")).into()
            }
            (FieldName::InPart(path), Some(list)) => {
                let is_named =
                    |name: &&str| glob::matches(pattern, &format!("spec.{name}[0].{path}"));
                let named = Vec::from_iter(CONTAINER_LISTS.into_iter().filter(is_named));
                Test::from(named == CONTAINER_LISTS) | Str::Computed(list.clone()).is_among(named)
            }
        }
    }
}

fn has_any(globs: &[Glob]) -> bool {
    globs.iter().any(|glob| glob.as_str() == "*")
}

fn is_listed_text(value: &Value, globs: &[Glob]) -> Test {
    let needs_text = Test::from(!globs.iter().all(Glob::is_literal));
    (!needs_text | value.is(STRING)) & value.text().fits_any(globs)
}

/// Anything but a string is matched as JSON. Few globs can match that, so few need the conversion.
fn is_listed(value: &Value, globs: &[Glob]) -> Test {
    if value.known.is_some() {
        return value.as_text("null").fits_any(globs);
    }
    let mut others = vec![Json::Null, true.into(), false.into()];
    for glob in globs {
        match glob.as_str().parse::<i64>() {
            Ok(number) => others.push(number.into()),
            _ if glob
                .as_str()
                .starts_with(|it: char| it.is_ascii_digit() || "*?[{-".contains(it)) =>
            {
                return value.as_text("null").bind(|text| text.fits_any(globs));
            }
            _ => {}
        }
    }
    others.retain(|other| globs.iter().any(|glob| glob.matches(&other.to_string())));
    is_listed_text(value, globs) | Test::any(others.iter().map(|other| value.code.is("==", other)))
}

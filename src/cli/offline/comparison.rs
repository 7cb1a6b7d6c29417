//! Compares the objects that rules made with those that a test expects.

use std::path::Path;

use serde_json::Value;

use super::judge::OfflineVerdict;
use super::{FileResource, diff};
use crate::engine::{Effect, RuleResult};
use crate::k8s::credential::WITHHELD;
use crate::k8s::documents::{self, InputError};
use crate::k8s::number;
use crate::k8s::reference::ObjectReference;

/// The objects in the files that a result names.
pub(super) struct ExpectedObjects {
    files: String,
    objects: Vec<FileResource>,
}

/// How what was made differs from what is expected.
pub(super) enum Mismatch {
    /// A test may expect `fail` for this, to show that a rule does not give the object.
    Differs { message: String, diff: String },
    /// The file has nothing to compare with.
    Absent(String),
}

impl Mismatch {
    fn of(message: String) -> Self {
        let diff = String::new();
        Self::Differs { message, diff }
    }
}

impl ExpectedObjects {
    /// `None` if no file is named.
    pub(super) fn read(
        mut files: Vec<String>,
        folder: &Path,
        notes: &mut Vec<String>,
    ) -> Result<Option<Self>, InputError> {
        files.retain(|file| !file.is_empty());
        let documents = documents::read(&Vec::from_iter(files.iter().map(|it| folder.join(it))))?;
        let objects = FileResource::all(documents, "default", notes)?;
        Ok((!files.is_empty()).then(|| Self {
            files: files.join(", "),
            objects,
        }))
    }

    /// `mutated` is what `resource` became. A mutation may change the name, so equality comes
    /// before identity.
    pub(super) fn compare_mutated(
        &self,
        resource: &ObjectReference,
        mutated: &Value,
        is_tainted: bool,
    ) -> Result<(), Mismatch> {
        let actual = without_empty(mutated);
        let find = |fits: &dyn Fn(&FileResource) -> bool| self.objects.iter().find(|it| fits(it));
        if find(&|it| without_empty(&it.object) == actual).is_some() {
            return Ok(());
        }
        let expected = find(&|it| it.is(resource))
            .or_else(|| find(&|it| it.kind() == resource.kind && it.name() == resource.name))
            .or_else(|| find(&|_| self.objects.len() == 1))
            .ok_or_else(|| {
                Mismatch::Absent(format!("{} does not hold this resource", self.files))
            })?;
        let objects = [&without_empty(&expected.object), &actual];
        Err(difference("mutated", expected, objects, is_tainted))
    }

    /// Several triggers or rules may share a file, so any of `all` may make an expected object.
    pub(super) fn compare_generated(
        &self,
        own: &[&RuleResult],
        all: &[(&FileResource, OfflineVerdict)],
    ) -> Result<(), Mismatch> {
        for (result, object) in generated(own.iter().copied()) {
            let (identity, actual) = (ObjectReference::to(object), comparable(object));
            let as_expected = |it: &FileResource| match identity.namespace.is_empty() {
                true => comparable(&it.as_written(it.object.clone())),
                false => comparable(&it.object),
            };
            let mut same = self.objects.iter().filter(|it| it.is(&identity));
            if same.clone().any(|it| as_expected(it) == actual) {
                continue;
            }
            let Some(expected) = same.next() else {
                let (kind, path, files) = (&identity.kind, identity.path(), &self.files);
                let message = format!("{kind}/{path} is generated, but is not in {files}");
                return Err(Mismatch::of(message));
            };
            let (objects, is_tainted) = (
                [&as_expected(expected), &actual],
                result.may_have_copied_credential_elsewhere(),
            );
            return Err(difference("generated", expected, objects, is_tainted));
        }
        let made_any = generated(own.iter().copied()).next().is_some();
        let made = generated(all.iter().flat_map(|(_, verdict)| &verdict.results));
        let made = Vec::from_iter(made.map(|(_, object)| ObjectReference::to(object)));
        let is_missing = |it: &&FileResource| !made_any || !made.iter().any(|made| it.is(made));
        match self.objects.iter().find(is_missing) {
            Some(missing) => Err(Mismatch::of(format!(
                "{missing}, at {}, is not generated",
                missing.origin
            ))),
            None => Ok(()),
        }
    }
}

fn generated<'r>(
    results: impl Iterator<Item = &'r RuleResult>,
) -> impl Iterator<Item = (&'r RuleResult, &'r Value)> {
    results.flat_map(|result| {
        (result.effects.iter()).filter_map(move |effect| match effect {
            Effect::Generate(downstream) => Some((result, &downstream.object)),
            Effect::Patch { .. } | Effect::PatchAdmitted(_) => None,
        })
    })
}

fn difference(how: &str, expected: &FileResource, pair: [&Value; 2], is_tainted: bool) -> Mismatch {
    Mismatch::Differs {
        message: format!(
            "the {how} resource differs from the one at {}",
            expected.origin
        ),
        diff: match is_tainted {
            true => WITHHELD.to_owned(),
            false => diff(["expected", "actual"], pair[0], pair[1]),
        },
    }
}

/// A generated object, less the labels that record what made it.
fn comparable(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(Value::Object(labels)) = object.pointer_mut("/metadata/labels") {
        labels.retain(|key, value| {
            !(key.starts_with("generate.kyverno.io/")
                || key == "app.kubernetes.io/managed-by" && value == "kyverno")
        });
    }
    without_empty(&object)
}

/// Kyverno's comparison overlooks nulls and empty maps and lists.
fn without_empty(value: &Value) -> Value {
    let is_filled = |value: &Value| match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    match value {
        Value::Array(items) => items.iter().map(without_empty).filter(is_filled).collect(),
        Value::Object(entries) => entries
            .iter()
            .map(|(key, item)| (key, without_empty(item)))
            .filter(|(_, item)| is_filled(item))
            .collect(),
        Value::Number(written) if written.is_f64() => {
            written.as_f64().and_then(number::from_f64).into()
        }
        scalar => scalar.clone(),
    }
}

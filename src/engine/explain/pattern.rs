//! The place at which a pattern failed, with what it wanted and what it found there.

use serde_json::Value;

use super::redaction::WITHHELD_MESSAGE;
use super::{StepWriter, TraceStep};
use crate::engine::pattern::{BoundPattern, PatternResult};
use crate::engine::scope::Frame;
use crate::policy::{FieldName, MAX_FOREACH_DEPTH, Pattern, PatternField, PatternShape, Scalar};

/// What the failing part of a pattern asks for.
pub(in crate::engine) enum ExpectedField<'a> {
    Shape(&'a PatternShape),
    /// `X(key)`.
    Absence,
    /// A bare `*` for this key, which the engine reports at the path of its map.
    Presence(&'a str),
}

#[derive(Default)]
pub(in crate::engine) struct FailedField {
    key: Option<String>,
    expected: Value,
    actual: Value,
}

impl FailedField {
    #[cold]
    pub(in crate::engine) fn new(expected: &ExpectedField, actual: Option<&Value>) -> Self {
        let (key, expected) = match expected {
            ExpectedField::Shape(shape) => (None, written(shape)),
            ExpectedField::Absence => (None, "no such key".into()),
            ExpectedField::Presence(key) => (Some((*key).to_owned()), "*".into()),
        };
        Self {
            key,
            expected,
            actual: actual.cloned().unwrap_or_default(),
        }
    }
}

pub(in crate::engine) fn written(shape: &PatternShape) -> Value {
    match shape {
        PatternShape::Map(fields) => fields.iter().map(written_field).collect(),
        PatternShape::Each(shape) => vec![written(shape)].into(),
        PatternShape::Positions(shapes) | PatternShape::Exists(shapes) => {
            shapes.iter().map(written).collect()
        }
        PatternShape::Nothing => Value::Array(Vec::new()),
        PatternShape::Scalar(Scalar::Null) => Value::Null,
        PatternShape::Scalar(Scalar::Bool(value)) => (*value).into(),
        PatternShape::Scalar(Scalar::Number(value)) => value.clone().into(),
        PatternShape::Scalar(Scalar::Text { source, .. }) => source.as_str().into(),
        PatternShape::Variable(_) => "{{ }}".into(),
    }
}

fn written_field(field: &PatternField) -> (String, Value) {
    let name = match &field.name {
        FieldName::Literal(name) => name,
        FieldName::Glob(glob) => glob.as_str(),
        FieldName::Variable { .. } => "{{ }}",
    };
    let key = field
        .anchor
        .map_or_else(|| name.to_owned(), |anchor| anchor.around(name));
    (key, written(&field.shape))
}

impl StepWriter<'_> {
    pub(in crate::engine) fn pattern(
        self,
        frame: &Frame,
        (pattern, bound): (&Pattern, &BoundPattern),
        subject: &Value,
    ) {
        let view = frame.all();
        // A variable may be a key, and so be part of the path.
        let is_plain =
            (pattern.variables.iter()).all(|text| self.is_public(&view, &text.reads.paths));
        let (verdict, trace) = bound.trace_in_full(subject);
        let (unmet, failed) = (trace.unmet_anchors(), trace.failed.unwrap_or_default());
        let path = Vec::from_iter(trace.steps.into_iter().rev().chain(failed.key));
        let is_shown = if std::ptr::eq(subject, self.run.request.object()) {
            let path: Vec<&str> = path.iter().map(String::as_str).collect();
            self.visibility().shows(&path)
        } else {
            // The subject is this element or one that encloses it.
            let depths = (0..MAX_FOREACH_DEPTH).map(|depth| vec![format!("element{depth}")]);
            self.is_public(&view, &Vec::from_iter(depths))
        };
        self.write(match verdict {
            PatternResult::Pass => TraceStep::new("pattern", "", "").holding(Some(true)),
            PatternResult::Skip if self.sees_no_secret() => {
                TraceStep::new("pattern", "", &format!("skipped: {unmet}"))
            }
            PatternResult::Skip => {
                let text = format!("skipped for an anchor that is {WITHHELD_MESSAGE}");
                TraceStep::new("pattern", "", &text)
            }
            PatternResult::Fail => {
                let at = is_plain.then(|| path.iter().map(|key| format!("/{key}")).collect());
                TraceStep::new("pattern", at.unwrap_or_else(String::new), "")
                    .holding(Some(false))
                    .with("expected", &failed.expected, is_plain)
                    .with("actual", &failed.actual, is_plain && is_shown)
            }
        });
    }
}

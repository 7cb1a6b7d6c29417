//! Matches a value against a compiled pattern.

mod offenders;

use std::collections::BTreeMap;
use std::fmt::Display;

use serde_json::{Map, Value};

use self::PatternResult::{Fail, Pass, Skip};
use super::explain::{ExpectedField, FailedField};
use super::scalar;
use super::scope::View;
use crate::expr::glob::has_wildcard;
use crate::expr::{Budget, EvalError, glob};
use crate::k8s::json::{is_scalar, unquoted};
use crate::k8s::member::member;
use crate::policy::{Anchor, FieldName, Keys, Pattern, PatternField, PatternShape, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PatternResult {
    Pass,
    /// A conditional or global anchor says that the pattern is not meant for this value.
    Skip,
    Fail,
}

/// A pattern with its variables expanded for one request.
pub(super) struct BoundPattern<'p> {
    root: &'p PatternShape,
    variables: Vec<Expanded>,
    budget: &'p Budget,
}

struct Expanded {
    /// For a variable that is a key.
    text: Option<String>,
    shape: PatternShape,
}

impl<'p> BoundPattern<'p> {
    pub(super) fn new(pattern: &'p Pattern, view: &View<'p>) -> Result<Self, EvalError> {
        let budget = &view.run().budget;
        let expand = |variable| {
            let value = view.value(variable)?;
            budget.spend_copy(&value)?;
            let has_keys = value.is_object() || value.is_array();
            let keys = if has_keys && view.provenance(&variable.reads).request {
                Keys::Literal
            } else {
                Keys::Markup
            };
            Ok(Expanded {
                text: value.as_str().map(str::to_owned),
                shape: PatternShape::of(&value, keys),
            })
        };
        let variables: Result<_, EvalError> = pattern.variables.iter().map(expand).collect();
        Ok(Self {
            root: &pattern.root,
            variables: variables?,
            budget,
        })
    }

    pub(super) fn check(&self, value: &Value) -> Result<PatternResult, EvalError> {
        let mut walk = PatternWalker::new(&self.variables, self.budget);
        let result = walk.value(self.root, value);
        if walk.met_bad_key {
            return Err(EvalError::Other(
                "a variable in a key of the pattern must be a string".to_owned(),
            ));
        }
        // A walk that ran out of steps proves nothing, whatever it returned.
        self.budget.spend(1)?;
        Ok(result)
    }

    /// Matches a value once more, to learn why it failed or was skipped.
    pub(super) fn trace(&self, value: &Value) -> Trace {
        self.walk_with(Trace::default(), value, self.budget).1
    }

    /// The same for `--explain`, which keeps the failed field and leaves the rule's budget alone.
    pub(super) fn trace_in_full(&self, value: &Value) -> (PatternResult, Trace) {
        let mut trace = Trace::default();
        trace.failed.get_or_insert_default();
        self.walk_with(trace, value, &Budget::default())
    }

    fn walk_with(&self, trace: Trace, value: &Value, budget: &Budget) -> (PatternResult, Trace) {
        let mut walk = PatternWalker::new(&self.variables, budget);
        walk.trace = Some(trace);
        (walk.value(self.root, value), walk.trace.unwrap_or_default())
    }
}

/// Whether `value` passes `pattern`, in which braces are plain text. The caller checks the budget.
pub(super) fn passes(pattern: &Value, value: &Value, budget: &Budget) -> bool {
    budget.spend_copy(pattern).is_ok()
        && PatternWalker::new(&[], budget).value(&PatternShape::of(pattern, Keys::Markup), value)
            == Pass
}

#[derive(Default)]
pub(super) struct Trace {
    /// The path of the failure, innermost step first.
    pub(super) steps: Vec<String>,
    /// Each `(key)` and `^(key)` that was visited, and whether its key was ever there.
    anchors: BTreeMap<String, bool>,
    is_negation: bool,
    /// The anchors behind a skip, each with its path, innermost step first.
    unmet: Vec<(String, Vec<String>)>,
    /// What failed last. Kept only for an explanation.
    pub(super) failed: Option<FailedField>,
}

impl Trace {
    #[cold]
    fn step(&mut self, step: &dyn Display, result: PatternResult, known: usize) {
        match result {
            Fail => self.steps.push(step.to_string()),
            Pass => self.unmet.truncate(known),
            Skip => {
                self.unmet.truncate(MAX_UNMET);
                for (_, steps) in self.unmet.iter_mut().skip(known) {
                    steps.push(step.to_string());
                }
            }
        }
    }

    /// Where the pattern failed, such as `/spec/containers/0/image/`.
    pub(super) fn path(&self) -> String {
        path(&self.steps)
    }

    /// An anchor whose key was looked for and found nowhere, which makes the failure an error.
    pub(super) fn missing_anchor(&self) -> Option<&String> {
        let missing = self.anchors.iter().find(|(_, was_found)| !**was_found);
        missing.filter(|_| !self.is_negation).map(|(key, _)| key)
    }

    /// The anchors behind a skip, in Kyverno's words.
    pub(super) fn unmet_anchors(&self) -> String {
        let describe =
            |(cause, steps): &(String, Vec<String>)| format!("{cause} at path {}", path(steps));
        Vec::from_iter(self.unmet.iter().map(describe)).join("; ")
    }
}

const MAX_UNMET: usize = 20;

fn path(steps: &[String]) -> String {
    (steps.iter().rev()).fold("/".to_owned(), |path, step| path + step + "/")
}

fn unmet_anchor(anchor: Anchor, shape: &PatternShape, value: Option<&Value>) -> String {
    let sort = match anchor {
        Anchor::Global => "global",
        _ => "conditional",
    };
    let cause = match (shape, value) {
        (_, None) => "the key is not in the resource".to_owned(),
        (PatternShape::Scalar(Scalar::Text { source, .. }), Some(value)) if is_scalar(value) => {
            format!(
                "resource value '{}' does not match '{source}'",
                unquoted(value)
            )
        }
        _ => "the resource does not match".to_owned(),
    };
    format!("{sort} anchor mismatch: {cause}")
}

struct PatternWalker<'p> {
    variables: &'p [Expanded],
    budget: &'p Budget,
    trace: Option<Trace>,
    met_bad_key: bool,
}

impl<'p> PatternWalker<'p> {
    fn new(variables: &'p [Expanded], budget: &'p Budget) -> Self {
        Self {
            variables,
            budget,
            trace: None,
            met_bad_key: false,
        }
    }

    fn resolve(&self, shape: &'p PatternShape) -> &'p PatternShape {
        match shape {
            PatternShape::Variable(index) => self
                .variables
                .get(*index)
                .map_or(&PatternShape::Nothing, |found| &found.shape),
            other => other,
        }
    }

    fn value(&mut self, shape: &'p PatternShape, value: &Value) -> PatternResult {
        if self.budget.spend(1).is_err() {
            return Fail;
        }
        let holds = match (self.resolve(shape), value) {
            (PatternShape::Map(fields), Value::Object(map)) => return self.map(fields, map),
            (PatternShape::Each(shape), Value::Array(items)) => match self.resolve(shape) {
                PatternShape::Scalar(_) => return self.value(shape, value),
                _ => return self.list(items.iter().map(|item| (&**shape, item))),
            },
            (PatternShape::Positions(shapes), Value::Array(items))
                if items.len() >= shapes.len() =>
            {
                return self.list(shapes.iter().zip(items));
            }
            (PatternShape::Exists(shapes), Value::Array(items)) => {
                let mut is_found =
                    |shape| items.iter().any(|item| self.quietly(shape, item) == Pass);
                shapes.iter().all(&mut is_found)
            }
            (PatternShape::Scalar(leaf), Value::Array(items)) => {
                items.iter().all(|item| self.leaf(leaf, item))
            }
            (PatternShape::Scalar(leaf), _) => self.leaf(leaf, value),
            _ => false,
        };
        if holds {
            Pass
        } else {
            self.fail(&ExpectedField::Shape(self.resolve(shape)), Some(value))
        }
    }

    fn fail(&mut self, expected: &ExpectedField, actual: Option<&Value>) -> PatternResult {
        if let Some(failed) = self.trace.as_mut().and_then(|trace| trace.failed.as_mut()) {
            *failed = FailedField::new(expected, actual);
        }
        Fail
    }

    fn leaf(&self, leaf: &Scalar, value: &Value) -> bool {
        // Both sides can come from the request, so the work is paid for by their product.
        let weight = |text: &str| 1 + text.len() / 64;
        let pattern_weight = match leaf {
            Scalar::Text {
                source,
                alternatives,
            } => weight(source) + alternatives.len(),
            _ => 1,
        };
        let steps = pattern_weight.saturating_mul(value.as_str().map_or(1, weight));
        self.budget.spend_items(steps).is_ok() && scalar::matches(leaf, value)
    }

    /// Matches without recording a path, where a failure does not fail the whole pattern.
    fn quietly(&mut self, shape: &'p PatternShape, value: &Value) -> PatternResult {
        let known = self.unmet_count();
        let result = self.value(shape, value);
        if let Some(trace) = &mut self.trace {
            trace.unmet.truncate(known);
            trace.steps.clear();
            trace.is_negation = false;
        }
        result
    }

    fn unmet_count(&self) -> usize {
        self.trace.as_ref().map_or(0, |trace| trace.unmet.len())
    }

    /// `known` is how many anchors were unmet before the step was taken.
    #[inline]
    fn through(
        &mut self,
        step: &dyn Display,
        result: PatternResult,
        known: usize,
    ) -> PatternResult {
        if let Some(trace) = &mut self.trace {
            trace.step(step, result, known);
        }
        result
    }

    fn list<'v>(
        &mut self,
        pairs: impl Iterator<Item = (&'p PatternShape, &'v Value)>,
    ) -> PatternResult {
        let mut tally = ResultTally::default();
        for (index, (shape, item)) in pairs.enumerate() {
            let known = self.unmet_count();
            let result = self.value(shape, item);
            match self.through(&index, result, known) {
                Fail => return Fail,
                result => tally.add(result),
            }
        }
        tally.result()
    }

    fn map(&mut self, fields: &'p [PatternField], map: &Map<String, Value>) -> PatternResult {
        if self.trace.is_some() {
            self.note_anchors(fields, map);
        }
        let mut tally = ResultTally::default();
        let mut fields = fields.iter().peekable();
        while let Some(field) = fields.next_if(|field| field.is_leading()) {
            match self.field(field, map) {
                Fail => return Fail,
                Skip if field.anchor == Some(Anchor::Conditional) => {
                    return Skip;
                }
                result => tally.add(result),
            }
        }
        if tally.result() == Skip {
            return Skip;
        }
        let mut results = fields.map(|field| self.field(field, map));
        results.find(|result| *result != Pass).unwrap_or(Pass)
    }

    #[cold]
    fn note_anchors(&mut self, fields: &'p [PatternField], map: &Map<String, Value>) {
        for field in fields {
            let Some(anchor @ (Anchor::Conditional | Anchor::Existence)) = field.anchor else {
                continue;
            };
            let (name, is_glob) = self.name(field);
            let is_present =
                map.contains_key(name) || is_glob && map.keys().any(|key| glob::matches(name, key));
            if let Some(trace) = &mut self.trace {
                *trace.anchors.entry(anchor.around(name)).or_default() |= is_present;
            }
        }
    }

    /// The field's key, and whether it has wildcards.
    #[inline]
    fn name(&mut self, field: &'p PatternField) -> (&'p str, bool) {
        match &field.name {
            FieldName::Literal(name) => (name, false),
            FieldName::Glob(glob) => (glob.as_str(), true),
            FieldName::Variable { index, may_be_glob } => {
                let name = self
                    .variables
                    .get(*index)
                    .and_then(|found| found.text.as_deref());
                self.met_bad_key |= name.is_none();
                let name = name.unwrap_or_default();
                (name, *may_be_glob && has_wildcard(name))
            }
        }
    }

    fn field(&mut self, field: &'p PatternField, map: &Map<String, Value>) -> PatternResult {
        let (name, is_glob) = self.name(field);
        if !is_glob {
            return match (member(map, name), field.anchor) {
                // The commonest case by far, and one that leaves nothing in a trace.
                (None, Some(Anchor::Equality | Anchor::Negation)) => Pass,
                (value, _) => self.entry(field, name, value),
            };
        }
        self.each_matching(field, name, map)
    }

    /// A key with wildcards stands for every key that it matches, where Kyverno picks one at random.
    #[inline(never)]
    fn each_matching(
        &mut self,
        field: &'p PatternField,
        name: &str,
        map: &Map<String, Value>,
    ) -> PatternResult {
        let mut tally = ResultTally::default();
        for (key, value) in map.iter().filter(|(key, _)| glob::matches(name, key)) {
            match self.entry(field, key, Some(value)) {
                Fail => return Fail,
                result => tally.add(result),
            }
        }
        if tally.passed || tally.skipped {
            tally.result()
        } else {
            self.entry(field, name, None)
        }
    }

    fn entry(
        &mut self,
        field: &'p PatternField,
        key: &str,
        value: Option<&Value>,
    ) -> PatternResult {
        let (shape, known) = (self.resolve(&field.shape), self.unmet_count());
        let result = match (field.anchor, value) {
            (Some(Anchor::Conditional), None) => Skip,
            (Some(_), None) => Pass,
            (Some(Anchor::Conditional | Anchor::Global), Some(value)) => {
                match self.quietly(shape, value) {
                    Pass => Pass,
                    Skip | Fail => Skip,
                }
            }
            (Some(Anchor::Negation), Some(_)) => {
                self.trace
                    .iter_mut()
                    .for_each(|trace| trace.is_negation = true);
                self.fail(&ExpectedField::Absence, value)
            }
            // A bare `*` asks only that the key be there, and fails at the path of the map.
            (None, _) if matches!(shape, PatternShape::Scalar(Scalar::Text { source, .. }) if source == "*") =>
            {
                return if value.is_some_and(|value| !value.is_null()) {
                    Pass
                } else {
                    self.fail(&ExpectedField::Presence(key), value)
                };
            }
            (_, value) => self.value(shape, value.unwrap_or(&Value::Null)),
        };
        if let (Skip, Some(trace)) = (result, &mut self.trace)
            && let Some(anchor @ (Anchor::Conditional | Anchor::Global)) = field.anchor
        {
            (trace.unmet).push((unmet_anchor(anchor, shape, value), Vec::new()));
        }
        self.through(&key, result, known)
    }
}

/// Several parts skip as a whole only if one skipped and none passed.
#[derive(Default)]
struct ResultTally {
    passed: bool,
    skipped: bool,
}

impl ResultTally {
    fn add(&mut self, result: PatternResult) {
        self.passed |= result == Pass;
        self.skipped |= result == Skip;
    }

    fn result(&self) -> PatternResult {
        if self.skipped && !self.passed {
            Skip
        } else {
            Pass
        }
    }
}

//! Matches a value against a compiled pattern.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::explain::{Culprit, Expected};
use super::scalar;
use super::scope::View;
use crate::expr::{Budget, EvalError, glob};
use crate::k8s::member::member;
use crate::policy::{Anchor, Field, FieldName, Keys, Pattern, Scalar, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Pass,
    /// A conditional or global anchor says that the pattern is not meant for this value.
    Skip,
    Fail,
}

/// Where a pattern failed.
pub(super) struct Mismatch {
    /// Such as `/spec/containers/0/image/`.
    pub(super) path: String,
    /// An anchor's key that was looked for and found nowhere, which makes the failure an error.
    pub(super) missing_anchor: Option<String>,
}

/// A pattern with its variables expanded for one request.
pub(super) struct Bound<'p> {
    root: &'p Shape,
    variables: Vec<Expanded>,
    budget: &'p Budget,
}

struct Expanded {
    /// For a variable that is a key.
    text: Option<String>,
    shape: Shape,
}

impl<'p> Bound<'p> {
    pub(super) fn new(pattern: &'p Pattern, view: &View<'p>) -> Result<Self, EvalError> {
        let budget = &view.run().budget;
        let expand = |variable| {
            let value = view.value(variable)?;
            budget.spend_copy(&value)?;
            let has_keys = value.is_object() || value.is_array();
            let keys = if has_keys && view.origins(&variable.reads).request {
                Keys::Literal
            } else {
                Keys::Markup
            };
            Ok(Expanded {
                text: value.as_str().map(str::to_owned),
                shape: Shape::of(&value, keys),
            })
        };
        let variables = pattern
            .variables
            .iter()
            .map(expand)
            .collect::<Result<_, EvalError>>()?;
        Ok(Self {
            root: &pattern.root,
            variables,
            budget,
        })
    }

    pub(super) fn check(&self, value: &Value) -> Result<Verdict, EvalError> {
        let mut walk = self.walk(None);
        let verdict = walk.value(self.root, value);
        if walk.met_bad_key {
            return Err(EvalError::Other(
                "a variable in a key of the pattern must be a string".to_owned(),
            ));
        }
        // A walk that ran out of steps proves nothing, whatever it returned.
        self.budget.spend(1)?;
        Ok(verdict)
    }

    /// Walks a value that failed once more, this time keeping track of the way.
    pub(super) fn explain(&self, value: &Value) -> Mismatch {
        let mut walk = self.walk(Some(Trace::default()));
        walk.value(self.root, value);
        let Trace {
            steps,
            anchors,
            is_negation,
            ..
        } = walk.trace.unwrap_or_default();
        let mut missing = anchors
            .into_iter()
            .filter(|(_, was_found)| !was_found && !is_negation);
        Mismatch {
            path: path(&steps),
            missing_anchor: missing.next().map(|(key, _)| key),
        }
    }

    /// The same for a value that was skipped: the anchors that did not hold, in Kyverno's words.
    pub(super) fn explain_skip(&self, value: &Value) -> Option<String> {
        let mut walk = self.walk(Some(Trace::default()));
        walk.value(self.root, value);
        Some(walk.trace?.unmet_anchors()).filter(|causes| !causes.is_empty())
    }

    /// For an explanation, at no cost to the rule: the verdict, the path of a failure with what
    /// failed there, and the anchors behind a skip.
    pub(super) fn dissect(&self, value: &Value) -> (Verdict, Vec<String>, Culprit, String) {
        let (budget, mut trace) = (Budget::default(), Trace::default());
        trace.culprit = Some(Culprit::default());
        let mut walk = self.walk(Some(trace));
        walk.budget = &budget;
        let verdict = walk.value(self.root, value);
        let mut trace = walk.trace.unwrap_or_default();
        let unmet = trace.unmet_anchors();
        trace.steps.reverse();
        (
            verdict,
            trace.steps,
            trace.culprit.unwrap_or_default(),
            unmet,
        )
    }

    fn walk(&self, trace: Option<Trace>) -> Walk<'_> {
        Walk {
            variables: &self.variables,
            budget: self.budget,
            trace,
            met_bad_key: false,
        }
    }
}

/// Whether `value` passes `pattern`, in which braces are plain text. The caller checks the budget.
pub(super) fn passes(pattern: &Value, value: &Value, budget: &Budget) -> bool {
    let mut walk = Walk {
        variables: &[],
        budget,
        trace: None,
        met_bad_key: false,
    };
    budget.spend_copy(pattern).is_ok()
        && walk.value(&Shape::of(pattern, Keys::Markup), value) == Verdict::Pass
}

#[derive(Default)]
struct Trace {
    /// The path of the failure, innermost step first.
    steps: Vec<String>,
    /// Each `(key)` and `^(key)` that was visited, and whether its key was ever there.
    anchors: BTreeMap<String, bool>,
    is_negation: bool,
    /// The anchors behind a skip, each with its path, innermost step first.
    unmet: Vec<(String, Vec<String>)>,
    /// What failed last. Kept only for an explanation.
    culprit: Option<Culprit>,
}

impl Trace {
    #[cold]
    fn step(&mut self, step: &dyn std::fmt::Display, verdict: Verdict, known: usize) {
        match verdict {
            Verdict::Fail => self.steps.push(step.to_string()),
            Verdict::Pass => self.unmet.truncate(known),
            Verdict::Skip => {
                self.unmet.truncate(MAX_UNMET);
                for (_, steps) in self.unmet.iter_mut().skip(known) {
                    steps.push(step.to_string());
                }
            }
        }
    }

    fn unmet_anchors(&self) -> String {
        let describe =
            |(cause, steps): &(String, Vec<String>)| format!("{cause} at path {}", path(steps));
        Vec::from_iter(self.unmet.iter().map(describe)).join("; ")
    }
}

const MAX_UNMET: usize = 20;

fn path(steps: &[String]) -> String {
    (steps.iter().rev()).fold("/".to_owned(), |path, step| path + step + "/")
}

fn unmet_anchor(anchor: Anchor, shape: &Shape, value: Option<&Value>) -> String {
    let sort = if anchor == Anchor::Global {
        "global"
    } else {
        "conditional"
    };
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let cause = match (shape, value) {
        (_, None) => "the key is not in the resource".to_owned(),
        (Shape::Scalar(Scalar::Text { source, .. }), Some(value))
            if !value.is_object() && !value.is_array() =>
        {
            format!("resource value '{}' does not match '{source}'", text(value))
        }
        _ => "the resource does not match".to_owned(),
    };
    format!("{sort} anchor mismatch: {cause}")
}

struct Walk<'p> {
    variables: &'p [Expanded],
    budget: &'p Budget,
    trace: Option<Trace>,
    met_bad_key: bool,
}

impl<'p> Walk<'p> {
    fn resolve(&self, shape: &'p Shape) -> &'p Shape {
        match shape {
            Shape::Variable(index) => self
                .variables
                .get(*index)
                .map_or(&Shape::Nothing, |found| &found.shape),
            other => other,
        }
    }

    fn value(&mut self, shape: &'p Shape, value: &Value) -> Verdict {
        if self.budget.spend(1).is_err() {
            return Verdict::Fail;
        }
        let holds = match (self.resolve(shape), value) {
            (Shape::Map(fields), Value::Object(map)) => return self.map(fields, map),
            (Shape::Each(shape), Value::Array(items)) => match self.resolve(shape) {
                Shape::Scalar(_) => return self.value(shape, value),
                _ => return self.list(items.iter().map(|item| (&**shape, item))),
            },
            (Shape::Positions(shapes), Value::Array(items)) if items.len() >= shapes.len() => {
                return self.list(shapes.iter().zip(items));
            }
            (Shape::Exists(shapes), Value::Array(items)) => {
                let mut is_found = |shape| {
                    items
                        .iter()
                        .any(|item| self.quietly(shape, item) == Verdict::Pass)
                };
                shapes.iter().all(&mut is_found)
            }
            (Shape::Scalar(leaf), Value::Array(items)) => {
                items.iter().all(|item| self.leaf(leaf, item))
            }
            (Shape::Scalar(leaf), _) => self.leaf(leaf, value),
            _ => false,
        };
        if holds {
            Verdict::Pass
        } else {
            self.fail(&Expected::Shape(self.resolve(shape)), Some(value))
        }
    }

    fn fail(&mut self, expected: &Expected, actual: Option<&Value>) -> Verdict {
        if let Some(culprit) = self.trace.as_mut().and_then(|trace| trace.culprit.as_mut()) {
            *culprit = Culprit::new(expected, actual);
        }
        Verdict::Fail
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

    /// Matches where a failure is not the pattern's, and so leaves no path behind.
    fn quietly(&mut self, shape: &'p Shape, value: &Value) -> Verdict {
        let known = self.unmet_count();
        let verdict = self.value(shape, value);
        if let Some(trace) = &mut self.trace {
            trace.unmet.truncate(known);
            trace.steps.clear();
            trace.is_negation = false;
        }
        verdict
    }

    fn unmet_count(&self) -> usize {
        self.trace.as_ref().map_or(0, |trace| trace.unmet.len())
    }

    /// `known` is how many anchors were unmet before the step was taken.
    #[inline]
    fn through(&mut self, step: &dyn std::fmt::Display, verdict: Verdict, known: usize) -> Verdict {
        if let Some(trace) = &mut self.trace {
            trace.step(step, verdict, known);
        }
        verdict
    }

    fn list<'v>(&mut self, pairs: impl Iterator<Item = (&'p Shape, &'v Value)>) -> Verdict {
        let mut tally = Tally::default();
        for (index, (shape, item)) in pairs.enumerate() {
            let known = self.unmet_count();
            let verdict = self.value(shape, item);
            match self.through(&index, verdict, known) {
                Verdict::Fail => return Verdict::Fail,
                verdict => tally.add(verdict),
            }
        }
        tally.verdict()
    }

    fn map(&mut self, fields: &'p [Field], map: &Map<String, Value>) -> Verdict {
        if self.trace.is_some() {
            self.note_anchors(fields, map);
        }
        let mut tally = Tally::default();
        let mut fields = fields.iter().peekable();
        while let Some(field) = fields.next_if(|field| field.is_leading()) {
            match self.field(field, map) {
                Verdict::Fail => return Verdict::Fail,
                Verdict::Skip if field.anchor == Some(Anchor::Conditional) => return Verdict::Skip,
                verdict => tally.add(verdict),
            }
        }
        if tally.verdict() == Verdict::Skip {
            return Verdict::Skip;
        }
        let mut verdicts = fields.map(|field| self.field(field, map));
        verdicts
            .find(|verdict| *verdict != Verdict::Pass)
            .unwrap_or(Verdict::Pass)
    }

    #[cold]
    fn note_anchors(&mut self, fields: &'p [Field], map: &Map<String, Value>) {
        for field in fields {
            let mark = match field.anchor {
                Some(Anchor::Conditional) => "",
                Some(Anchor::Existence) => "^",
                _ => continue,
            };
            let (name, is_glob) = self.name(field);
            let is_present =
                map.contains_key(name) || is_glob && map.keys().any(|key| glob::matches(name, key));
            if let Some(trace) = &mut self.trace {
                *trace.anchors.entry(format!("{mark}({name})")).or_default() |= is_present;
            }
        }
    }

    /// The field's key, and whether it has wildcards.
    #[inline]
    fn name(&mut self, field: &'p Field) -> (&'p str, bool) {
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
                (name, *may_be_glob && name.contains(['*', '?']))
            }
        }
    }

    fn field(&mut self, field: &'p Field, map: &Map<String, Value>) -> Verdict {
        let (name, is_glob) = self.name(field);
        if !is_glob {
            return match (member(map, name), field.anchor) {
                // The commonest case by far, and one that leaves nothing in a trace.
                (None, Some(Anchor::Equality | Anchor::Negation)) => Verdict::Pass,
                (value, _) => self.entry(field, name, value),
            };
        }
        self.each_matching(field, name, map)
    }

    /// A key with wildcards stands for every key that it matches, where Kyverno picks one at random.
    #[inline(never)]
    fn each_matching(&mut self, field: &'p Field, name: &str, map: &Map<String, Value>) -> Verdict {
        let mut tally = Tally::default();
        for (key, value) in map.iter().filter(|(key, _)| glob::matches(name, key)) {
            match self.entry(field, key, Some(value)) {
                Verdict::Fail => return Verdict::Fail,
                verdict => tally.add(verdict),
            }
        }
        if tally.passed || tally.skipped {
            tally.verdict()
        } else {
            self.entry(field, name, None)
        }
    }

    fn entry(&mut self, field: &'p Field, key: &str, value: Option<&Value>) -> Verdict {
        let (shape, known) = (self.resolve(&field.shape), self.unmet_count());
        let verdict = match (field.anchor, value) {
            (Some(Anchor::Conditional), None) => Verdict::Skip,
            (Some(_), None) => Verdict::Pass,
            (Some(Anchor::Conditional | Anchor::Global), Some(value)) => {
                match self.quietly(shape, value) {
                    Verdict::Pass => Verdict::Pass,
                    Verdict::Skip | Verdict::Fail => Verdict::Skip,
                }
            }
            (Some(Anchor::Negation), Some(_)) => {
                self.trace
                    .iter_mut()
                    .for_each(|trace| trace.is_negation = true);
                self.fail(&Expected::Absence, value)
            }
            // A bare `*` asks only that the key be there, and fails at the path of the map.
            (None, _) if matches!(shape, Shape::Scalar(Scalar::Text { source, .. }) if source == "*") =>
            {
                return if value.is_some_and(|value| !value.is_null()) {
                    Verdict::Pass
                } else {
                    self.fail(&Expected::Presence(key), value)
                };
            }
            (_, value) => self.value(shape, value.unwrap_or(&Value::Null)),
        };
        if let (Verdict::Skip, Some(trace)) = (verdict, &mut self.trace)
            && let Some(anchor @ (Anchor::Conditional | Anchor::Global)) = field.anchor
        {
            (trace.unmet).push((unmet_anchor(anchor, shape, value), Vec::new()));
        }
        self.through(&key, verdict, known)
    }
}

/// Several parts skip as a whole only if one skipped and none passed.
#[derive(Default)]
struct Tally {
    passed: bool,
    skipped: bool,
}

impl Tally {
    fn add(&mut self, verdict: Verdict) {
        self.passed |= verdict == Verdict::Pass;
        self.skipped |= verdict == Verdict::Skip;
    }

    fn verdict(&self) -> Verdict {
        if self.skipped && !self.passed {
            Verdict::Skip
        } else {
            Verdict::Pass
        }
    }
}

//! Goes on past a pattern's first failure, to every field that does not match.

use serde_json::{Map, Value};

use super::PatternResult::{Fail, Pass, Skip};
use super::{BoundPattern, PatternWalker};
use crate::engine::explain::written_shape;
use crate::expr::glob;
use crate::policy::{Anchor, FieldName, PatternField, PatternShape};

/// Takes a path, what is there, and what is expected.
type Tell<'t> = &'t mut dyn FnMut(&[String], &Value, &str);

impl BoundPattern<'_> {
    /// `value` must fail the pattern. `variables` are what to show for the pattern's.
    pub(in crate::engine) fn offenders(&self, value: &Value, variables: &[Value], tell: Tell) {
        let mut search = Search {
            walker: PatternWalker::new(&self.variables, self.budget),
            variables,
            path: Vec::new(),
            count: 0,
            tell,
        };
        search.failure(self.root, value);
    }
}

struct Search<'p, 't> {
    walker: PatternWalker<'p>,
    variables: &'p [Value],
    path: Vec<String>,
    count: usize,
    tell: Tell<'t>,
}

impl<'p> Search<'p, '_> {
    /// A variable is never entered, since it may hold what the writer may not read.
    fn failure(&mut self, shape: &'p PatternShape, value: &Value) {
        let before = self.count;
        match (shape, value) {
            (PatternShape::Map(fields), Value::Object(map)) => self.map(fields, map),
            // It helps more to hear what the missing map must hold.
            (PatternShape::Map(fields), Value::Null) => self.map(fields, &Map::new()),
            (PatternShape::Each(each), Value::Array(items)) => {
                self.list(std::iter::repeat(&**each), items)
            }
            (PatternShape::Positions(shapes), Value::Array(items)) => {
                self.list(shapes.iter(), items)
            }
            (PatternShape::Scalar(_), Value::Array(items)) => {
                self.list(std::iter::repeat(shape), items)
            }
            _ => {}
        }
        if self.count == before {
            let written = match shape {
                PatternShape::Variable(index) => {
                    self.variables.get(*index).cloned().unwrap_or_default()
                }
                _ => written_shape(shape),
            };
            let expected = match shape {
                PatternShape::Exists(_) => format!("an element that matches each of {written}"),
                _ if written == "?*" || written == "*" => format!("{written} (any value)"),
                _ => written.to_string(),
            };
            self.offender(value, &expected);
        }
    }

    fn offender(&mut self, found: &Value, expected: &str) {
        self.count += 1;
        (self.tell)(&self.path, found, expected);
    }

    fn list(&mut self, shapes: impl Iterator<Item = &'p PatternShape>, items: &[Value]) {
        for (index, (shape, item)) in shapes.zip(items).enumerate() {
            if self.walker.value(shape, item) == Fail {
                if self.walker.budget.spend(1).is_err() {
                    return;
                }
                self.path.push(index.to_string());
                self.failure(shape, item);
                self.path.pop();
            }
        }
    }

    fn map(&mut self, fields: &'p [PatternField], map: &Map<String, Value>) {
        for field in fields {
            match self.walker.field(field, map) {
                // As in matching, the fields after such a one do not count.
                Skip if field.anchor == Some(Anchor::Conditional) || !field.is_leading() => return,
                Skip | Pass => continue,
                Fail => {}
            }
            let (name, is_glob) = self.walker.name(field);
            let matching = map.keys().filter(|key| is_glob && glob::matches(name, key));
            let mut keys = Vec::from_iter(matching.map(String::as_str));
            if keys.is_empty() {
                keys.push(name);
            }
            for key in keys {
                if self.walker.entry(field, key, map.get(key)) == Fail {
                    let value = map.get(key).unwrap_or(&Value::Null);
                    self.path.push(match field.name {
                        // A key that the object lacks would give the variable away.
                        FieldName::Variable { index, .. } if !map.contains_key(key) => {
                            let shown = self.variables.get(index).and_then(Value::as_str);
                            shown.unwrap_or_default().to_owned()
                        }
                        _ => key.to_owned(),
                    });
                    match field.anchor {
                        Some(Anchor::Negation) => self.offender(value, "no such field"),
                        _ => self.failure(&field.shape, value),
                    }
                    self.path.pop();
                }
            }
        }
    }
}

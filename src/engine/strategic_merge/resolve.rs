//! Decides a patch's anchors against the resource.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Map, Value};

use super::{Edit, PatternTest};
use crate::k8s::patch::strategic::DIRECTIVE;
use crate::k8s::patch::{PatchBudget, PatchError};
use crate::policy::Anchor;

/// In a patch, the anchors that only validation has are part of a plain key.
fn anchor(key: &str) -> Option<(Anchor, &str)> {
    use Anchor::{AddIfAbsent, Conditional, Global};
    Anchor::parse(key).filter(|(anchor, _)| matches!(anchor, Conditional | Global | AddIfAbsent))
}

fn anchored(map: &Map<String, Value>, wanted: Anchor) -> impl Iterator<Item = (&str, &Value)> {
    map.iter().filter_map(move |(key, value)| {
        let (found, name) = anchor(key)?;
        (found == wanted).then_some((name, value))
    })
}

fn holds_anchor(patch: &Value, wanted: fn(Anchor) -> bool) -> bool {
    match patch {
        Value::Object(map) => map.iter().any(|(key, value)| {
            anchor(key).is_some_and(|(found, _)| wanted(found)) || holds_anchor(value, wanted)
        }),
        Value::Array(items) => items.iter().any(|item| holds_anchor(item, wanted)),
        _ => false,
    }
}

/// The additions directly inside a condition, which turn it into a test for its key alone.
fn additions_in(condition: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let map = condition.as_object().into_iter();
    map.flat_map(|map| anchored(map, Anchor::AddIfAbsent))
}

fn as_text(value: &Value) -> Cow<'_, Value> {
    match value {
        Value::Null | Value::Bool(_) | Value::Number(_) => Cow::Owned(value.to_string().into()),
        _ => Cow::Borrowed(value),
    }
}

/// Why a part of the patch is not applied.
enum Abort {
    ConditionFalse,
    GlobalFalse,
    Failed(PatchError),
}

impl From<PatchError> for Abort {
    fn from(error: PatchError) -> Self {
        Self::Failed(error)
    }
}

/// `None` is a part of the patch that has nothing to write.
type Resolved<'a> = Result<Option<Edit<'a>>, Abort>;

pub(super) fn resolve<'a>(
    patch: &'a Value,
    resource: &Value,
    matches: PatternTest,
) -> Result<Option<Edit<'a>>, PatchError> {
    let mut budget = PatchBudget::new();
    budget.place(patch, 0)?;
    let mut resolver = Resolver {
        matches,
        budget,
        additions: HashMap::new(),
    };
    match resolver.value(patch, Some(resource)) {
        Ok(edit) => Ok(edit),
        Err(Abort::ConditionFalse | Abort::GlobalFalse) => Ok(None),
        Err(Abort::Failed(error)) => Err(error),
    }
}

struct Resolver<'m> {
    matches: PatternTest<'m>,
    budget: PatchBudget,
    /// Whether each `+()` adds, by its place in the patch. Kyverno decides that on the first
    /// element that a template examines, and reuses the answer for the rest.
    additions: HashMap<*const Value, bool>,
}

impl Resolver<'_> {
    fn value<'a>(&mut self, patch: &'a Value, resource: Option<&Value>) -> Resolved<'a> {
        match patch {
            Value::Null => Ok(Some(Edit::Delete)),
            Value::Object(map) => self.map(map, resource),
            Value::Array(items) => self.list(items, resource),
            scalar => Ok(Some(Edit::Scalar(scalar))),
        }
    }

    fn map<'a>(&mut self, patch: &'a Map<String, Value>, resource: Option<&Value>) -> Resolved<'a> {
        let field = |name: &str| resource.and_then(|resource| resource.get(name));
        let mut written: Vec<_> = anchored(patch, Anchor::AddIfAbsent)
            .filter(|(name, value)| {
                let decision = self.additions.entry(std::ptr::from_ref(*value));
                *decision.or_insert_with(|| field(name).is_none())
            })
            .collect();
        let mut fields = Vec::new();
        for (kind, stop) in [
            (Anchor::Global, Abort::GlobalFalse),
            (Anchor::Conditional, Abort::ConditionFalse),
        ] {
            for (name, pattern) in anchored(patch, kind) {
                let Some(found) = field(name).filter(|found| self.satisfies(pattern, found)) else {
                    return Err(stop);
                };
                let missing = additions_in(pattern).filter(|(name, _)| found.get(name).is_none());
                let added = self.fields(missing, Some(found))?;
                fields.extend(non_empty(added).map(|edit| (name, edit)));
            }
        }
        let plain = patch.iter().map(|(key, value)| (key.as_str(), value));
        written.extend(plain.filter(|(key, _)| *key != DIRECTIVE && anchor(key).is_none()));
        fields.extend(self.fields(written.into_iter(), resource)?);
        Ok(match directive(patch)? {
            Directive::Merge => non_empty(fields),
            Directive::Delete => Some(Edit::Delete),
            Directive::Replace => Some(Edit::Map {
                fields,
                replace: true,
            }),
        })
    }

    fn satisfies(&self, condition: &Value, found: &Value) -> bool {
        additions_in(condition).next().is_some()
            || (self.matches)(&as_text(condition), &as_text(found))
    }

    fn fields<'a>(
        &mut self,
        written: impl Iterator<Item = (&'a str, &'a Value)>,
        resource: Option<&Value>,
    ) -> Result<Vec<(&'a str, Edit<'a>)>, Abort> {
        let mut fields = Vec::new();
        for (name, value) in written {
            let edit = self.value(value, resource.and_then(|resource| resource.get(name)))?;
            fields.extend(edit.map(|edit| (name, edit)));
        }
        Ok(fields)
    }

    fn list<'a>(&mut self, patch: &'a [Value], resource: Option<&Value>) -> Resolved<'a> {
        let existing = resource.and_then(Value::as_array).map(Vec::as_slice);
        let (mut entries, mut elements, mut replace) = (Vec::new(), Vec::new(), false);
        for entry in patch {
            if let Some(alone) = entry
                .as_object()
                .filter(|map| map.len() == 1 && map.contains_key(DIRECTIVE))
            {
                match directive(alone)? {
                    Directive::Merge => {}
                    Directive::Replace => replace = true,
                    Directive::Delete => return Ok(Some(Edit::Delete)),
                }
            } else if holds_anchor(entry, |anchor| anchor == Anchor::Global) {
                self.require_some_element(entry, existing)?;
            } else if holds_anchor(entry, |_| true) {
                elements.extend(self.template(entry, existing.unwrap_or_default())?);
            } else if entry.is_null() {
                entries.push((entry, Edit::Scalar(entry)));
            } else {
                entries.extend(self.value(entry, None)?.map(|edit| (entry, edit)));
            }
        }
        let emptied = !patch.is_empty() && entries.is_empty() && elements.is_empty() && !replace;
        Ok((!emptied).then_some(Edit::List {
            entries,
            elements,
            replace,
        }))
    }

    /// An entry with a global anchor only tests. An empty list passes; a missing one does not.
    fn require_some_element(&mut self, entry: &Value, list: Option<&[Value]>) -> Result<(), Abort> {
        let mut verdict = Ok(());
        for element in list.ok_or(Abort::GlobalFalse)? {
            match self.value(entry, Some(element)) {
                Ok(_) => return Ok(()),
                Err(Abort::ConditionFalse) => {}
                Err(Abort::GlobalFalse) => verdict = Err(Abort::GlobalFalse),
                Err(failed) => return Err(failed),
            }
        }
        verdict
    }

    fn template<'a>(
        &mut self,
        template: &'a Value,
        list: &[Value],
    ) -> Result<Vec<(usize, Edit<'a>)>, Abort> {
        let mut edits = Vec::new();
        for (index, element) in list.iter().enumerate() {
            let mut edit = match self.value(template, Some(element)) {
                Ok(Some(edit)) if element.get("name").is_some() => edit,
                Ok(_) | Err(Abort::ConditionFalse) => continue,
                Err(stop) => return Err(stop),
            };
            self.budget.place(template, 0)?;
            if let Edit::Map { fields, replace } = &mut edit {
                // The element keeps its own name, whatever the template says.
                fields.retain(|(key, _)| *key != "name");
                if *replace {
                    return Err(Abort::Failed(PatchError::Malformed(
                        "`$patch: replace` cannot be used in a list entry that has anchors; name the element instead".to_owned(),
                    )));
                }
            }
            edits.push((index, edit));
        }
        Ok(edits)
    }
}

/// Kyverno prunes every empty map from a patch, even one written as `{}`.
fn non_empty<'a>(fields: Vec<(&'a str, Edit<'a>)>) -> Option<Edit<'a>> {
    (!fields.is_empty()).then_some(Edit::Map {
        fields,
        replace: false,
    })
}

enum Directive {
    Merge,
    Replace,
    Delete,
}

fn directive(patch: &Map<String, Value>) -> Result<Directive, PatchError> {
    let Some(directive) = patch.get(DIRECTIVE) else {
        return Ok(Directive::Merge);
    };
    match directive.as_str() {
        Some("merge") => Ok(Directive::Merge),
        Some("replace") => Ok(Directive::Replace),
        Some("delete") => Ok(Directive::Delete),
        _ => Err(PatchError::Malformed(
            "`$patch` must be merge, replace or delete".to_owned(),
        )),
    }
}

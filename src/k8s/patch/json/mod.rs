//! JSON patches (RFC 6902) as Kyverno applies them: a negative index counts from the end, and `test`
//! takes a missing value for null. [`server`] has the API server's departures from the standard.
//!
//! Each operation is rewritten into a strict one, which the `json-patch` crate applies.

pub(crate) mod server;
#[cfg(test)]
mod tests;

use json_patch::jsonptr::{Pointer, PointerBuf};
use json_patch::{AddOperation, PatchOperation, RemoveOperation, ReplaceOperation};
use serde_json::{Map, Value};

use super::PatchError::Malformed;
use super::{MAX_DEPTH, PatchBudget, PatchError, describe};

/// How many nulls `add` may put in a list to reach the index of a missing parent.
const MAX_PADDING: usize = 1024;

/// Applies a rule's `patchesJson6902`, whose variables are already expanded: all of it or none.
/// Here `add` creates missing parents, and `remove` of something absent succeeds.
pub(crate) fn apply(resource: &Value, operations: &Value) -> Result<Value, PatchError> {
    let operations = operations.as_array().ok_or_else(|| {
        let found = describe(operations);
        Malformed(format!(
            "patchesJson6902 must be a list of operations, not {found}"
        ))
    })?;
    patch(resource, operations, true)
}

/// Applies a MutatingPolicy's patch, which has neither of those leniencies. `None` when a `test` fails.
pub(crate) fn apply_strictly(
    resource: &Value,
    operations: &[Value],
) -> Result<Option<Value>, PatchError> {
    let is_test = |operation: &Value| {
        text(operation, "op") == Ok("test") && pointer(operation, "path").is_ok()
    };
    match patch(resource, operations, false) {
        Err(PatchError::Operation { index, .. }) if operations.get(index).is_some_and(is_test) => {
            Ok(None)
        }
        patched => patched.map(Some),
    }
}

fn patch(resource: &Value, operations: &[Value], is_lenient: bool) -> Result<Value, PatchError> {
    let mut patcher = Patcher {
        is_lenient,
        document: resource.clone(),
        budget: PatchBudget::new(),
    };
    for (index, operation) in operations.iter().enumerate() {
        let failed = |error: PatchError| PatchError::Operation {
            index,
            problem: error.to_string(),
        };
        patcher.apply(operation).map_err(failed)?;
    }
    if !patcher.document.is_object() {
        let found = describe(&patcher.document);
        return Err(Malformed(format!(
            "the patch replaces the whole resource with {found}"
        )));
    }
    Ok(patcher.document)
}

struct Patcher {
    is_lenient: bool,
    document: Value,
    budget: PatchBudget,
}

impl Patcher {
    fn apply(&mut self, operation: &Value) -> Result<(), PatchError> {
        let name = text(operation, "op")?;
        let path = pointer(operation, "path")?;
        let value = || {
            operation
                .get("value")
                .ok_or_else(|| Malformed(format!("{name} needs a `value`")))
        };
        match name {
            "add" if self.is_lenient => {
                let path = self.create_parents(path)?;
                self.add(&path, value()?.clone())
            }
            "add" => self.add(path, value()?.clone()),
            "remove" => match require(&self.document, path) {
                Ok((path, _)) => self.strict(PatchOperation::Remove(RemoveOperation { path })),
                Err(_) if self.is_lenient => Ok(()),
                Err(absent) => Err(absent),
            },
            "replace" => {
                let (path, _) = require(&self.document, path)?;
                let value = value()?.clone();
                self.budget.place(&value, path.count())?;
                self.strict(PatchOperation::Replace(ReplaceOperation { path, value }))
            }
            "copy" | "move" => {
                let (from, value) = require(&self.document, pointer(operation, "from")?)?;
                let value = value.clone();
                if name == "move" {
                    if path.starts_with(&from) && *path != *from {
                        return Err(Malformed(format!("cannot move {from} into itself")));
                    }
                    self.strict(PatchOperation::Remove(RemoveOperation { path: from }))?;
                }
                self.add(path, value)
            }
            "test" => {
                let found = find(&self.document, path).map_or(&Value::Null, |(_, found)| found);
                // The values stay out of the message: they may be a Secret's.
                (found == value()?)
                    .then_some(())
                    .ok_or_else(|| Malformed(format!("the test of {path} failed")))
            }
            other => Err(Malformed(format!(
                "unknown op {other:?}; use add, remove, replace, move, copy or test"
            ))),
        }
    }

    fn add(&mut self, path: &Pointer, value: Value) -> Result<(), PatchError> {
        self.budget.place(&value, path.count())?;
        let Some((parent, last)) = path.split_back() else {
            return self.strict(PatchOperation::Add(AddOperation {
                path: PointerBuf::new(),
                value,
            }));
        };
        let (mut strict, container) = require(&self.document, parent)?;
        match container {
            Value::Object(_) => strict.push_back(last),
            Value::Array(items) => {
                // There is one more place to insert at than there are elements, so -1 appends.
                let index = match last.encoded() {
                    "-" => Some(items.len()),
                    index => position(index, items.len() + 1),
                };
                strict.push_back(index.ok_or_else(|| {
                    Malformed(format!(
                        "cannot add at {path}: the list's length is {}",
                        items.len()
                    ))
                })?);
            }
            other => return Err(not_a_parent(path, other)),
        }
        self.strict(PatchOperation::Add(AddOperation {
            path: strict,
            value,
        }))
    }

    /// Returns `path` with the position of each parent that is in a list.
    fn create_parents(&mut self, path: &Pointer) -> Result<PointerBuf, PatchError> {
        let (mut node, mut reached) = (&mut self.document, PointerBuf::new());
        for (segment, next) in path.tokens().zip(path.tokens().skip(1)) {
            node = match node {
                Value::Object(map) => {
                    reached.push_back(segment.clone());
                    map.entry(segment.decoded()).or_insert(Value::Null)
                }
                Value::Array(items) => {
                    let index = match segment.encoded() {
                        "-" => Some(items.len()),
                        // An empty list is given the last element that -1 asks for.
                        index => position(index, items.len().max(1)).or_else(|| index.parse().ok()),
                    };
                    let missing = || {
                        Malformed(format!(
                            "cannot add at {path}: the list has no element {segment}"
                        ))
                    };
                    let index = index.ok_or_else(missing)?;
                    pad(items, index.saturating_add(1), &mut self.budget)?;
                    reached.push_back(index);
                    items.get_mut(index).ok_or_else(missing)?
                }
                other => return Err(not_a_parent(path, other)),
            };
            if node.is_null() {
                self.budget
                    .spend(size_of::<Value>() + segment.encoded().len())?;
                *node = if next.encoded() == "-" || next.encoded().parse::<i64>().is_ok() {
                    let mut items = Vec::new();
                    pad(
                        &mut items,
                        next.encoded().parse().unwrap_or(0),
                        &mut self.budget,
                    )?;
                    Value::Array(items)
                } else {
                    Value::Object(Map::new())
                };
            }
        }
        if let Some(last) = path.last() {
            reached.push_back(last);
        }
        Ok(reached)
    }

    fn strict(&mut self, operation: PatchOperation) -> Result<(), PatchError> {
        // No undo is needed: after a failure the whole copy is dropped.
        json_patch::patch_unsafe(&mut self.document, &[operation])
            .map_err(|error| Malformed(format!("{:?}: {}", error.path.as_str(), error.kind)))
    }
}

fn pad(items: &mut Vec<Value>, length: usize, budget: &mut PatchBudget) -> Result<(), PatchError> {
    let missing = length.saturating_sub(items.len());
    if missing > MAX_PADDING {
        return Err(Malformed(format!(
            "the index is more than {MAX_PADDING} past the end of its list"
        )));
    }
    budget.spend(missing * size_of::<Value>())?;
    items.resize(items.len() + missing, Value::Null);
    Ok(())
}

/// The position that `index` names among `length` places, counting from the end if negative.
fn position(index: &str, length: usize) -> Option<usize> {
    let index: isize = index.parse().ok()?;
    let position = usize::try_from(index)
        .ok()
        .or_else(|| length.checked_add_signed(index))?;
    (position < length).then_some(position)
}

/// The value at `path`, with that path free of negative indexes.
fn find<'a>(document: &'a Value, path: &Pointer) -> Option<(PointerBuf, &'a Value)> {
    let (mut strict, mut node) = (PointerBuf::new(), document);
    for segment in path.tokens() {
        if let Value::Array(items) = node {
            let index = position(segment.encoded(), items.len())?;
            node = items.get(index)?;
            strict.push_back(index);
        } else {
            node = node.get(segment.decoded().as_ref())?;
            strict.push_back(segment);
        }
    }
    Some((strict, node))
}

fn require<'a>(document: &'a Value, path: &Pointer) -> Result<(PointerBuf, &'a Value), PatchError> {
    find(document, path).ok_or_else(|| Malformed(format!("the resource has nothing at {path}")))
}

fn not_a_parent(path: &Pointer, found: &Value) -> PatchError {
    Malformed(format!(
        "cannot add at {path}: the path leads through {}",
        describe(found)
    ))
}

fn text<'a>(operation: &'a Value, field: &str) -> Result<&'a str, PatchError> {
    let found = operation.get(field).and_then(Value::as_str);
    found.ok_or_else(|| Malformed(format!("`{field}` must be given, as a string")))
}

fn pointer<'a>(operation: &'a Value, field: &str) -> Result<&'a Pointer, PatchError> {
    let written = text(operation, field)?;
    let pointer = Pointer::parse(written).map_err(|_| {
        Malformed(format!(
            "`{field}` {written:?} must start with / and spell a key's ~ as ~0 and its / as ~1"
        ))
    })?;
    if pointer.count() > MAX_DEPTH {
        return Err(PatchError::TooDeep);
    }
    Ok(pointer)
}

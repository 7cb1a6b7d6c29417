//! Merges a resolved patch into the resource.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::Edit;
use crate::k8s::merge_schema::{MergeSchema, key_default};
use crate::k8s::patch::{PatchBudget, PatchError, describe};

/// The value that `edit` leaves in place of `current`; `None` is absence.
pub(super) fn merge(
    current: Option<Value>,
    edit: &Edit,
    schema: MergeSchema,
) -> Result<Option<Value>, PatchError> {
    EditMerger(PatchBudget::new()).value(current, edit, schema)
}

struct EditMerger(PatchBudget);

impl EditMerger {
    fn value(
        &mut self,
        current: Option<Value>,
        edit: &Edit,
        schema: MergeSchema,
    ) -> Result<Option<Value>, PatchError> {
        self.0.spend(size_of::<Value>())?;
        match edit {
            Edit::Delete => Ok(None),
            Edit::Scalar(value) => {
                self.0.spend(value.as_str().map_or(0, str::len))?;
                Ok(Some((*value).clone()))
            }
            Edit::Map { fields, replace } => {
                let (map, kept) = match current {
                    _ if *replace => (Map::new(), true),
                    Some(Value::Object(map)) => (map, true),
                    None | Some(Value::Null) => (Map::new(), false),
                    Some(other) => return Err(mismatch("a map", &other)),
                };
                let map = self.map(map, fields, schema)?;
                // As in Kyverno, a patch creates the map that it deletes from, which is a change.
                let deletes = fields.iter().any(|(_, edit)| matches!(edit, Edit::Delete));
                Ok((kept || deletes || !map.is_empty()).then_some(Value::Object(map)))
            }
            Edit::List {
                entries,
                elements,
                replace,
            } => {
                let (list, kept) = match current {
                    _ if *replace => (Vec::new(), true),
                    Some(Value::Array(list)) => (list, true),
                    None | Some(Value::Null) => (Vec::new(), entries.is_empty()),
                    Some(other) => return Err(mismatch("a list", &other)),
                };
                let list = match schema {
                    MergeSchema::Keyed(keys, _) => {
                        self.keyed(list, entries, elements, keys, schema)?
                    }
                    MergeSchema::Set => set(self.created(entries, schema)?, list),
                    _ if entries.is_empty() && !elements.is_empty() => {
                        self.in_place(list, elements, schema)?
                    }
                    _ if elements.is_empty() => self.created(entries, schema)?,
                    _ => [
                        self.created(entries, schema)?,
                        self.in_place(list, elements, schema)?,
                    ]
                    .concat(),
                };
                Ok((kept || !list.is_empty()).then_some(Value::Array(list)))
            }
        }
    }

    fn map(
        &mut self,
        mut map: Map<String, Value>,
        fields: &[(&str, Edit)],
        schema: MergeSchema,
    ) -> Result<Map<String, Value>, PatchError> {
        for (name, edit) in fields {
            self.0.spend(name.len())?;
            let merged = self.value(map.remove(*name), edit, schema.field(name));
            if let Some(value) = merged.map_err(|error| beneath(name, error))? {
                map.insert((*name).to_owned(), value);
            }
        }
        Ok(map)
    }

    fn created(
        &mut self,
        entries: &[(&Value, Edit)],
        schema: MergeSchema,
    ) -> Result<Vec<Value>, PatchError> {
        entries
            .iter()
            .filter_map(|(_, edit)| self.element(None, edit, schema).transpose())
            .collect()
    }

    /// A list directly inside a list has no merge keys of its own.
    fn element(
        &mut self,
        current: Option<Value>,
        edit: &Edit,
        list: MergeSchema,
    ) -> Result<Option<Value>, PatchError> {
        let fields = match list {
            MergeSchema::Keyed(_, fields) => fields,
            _ => &[],
        };
        self.value(current, edit, MergeSchema::Map(fields))
    }

    fn edit_slot(
        &mut self,
        slots: &mut [Option<Value>],
        index: usize,
        edit: &Edit,
        schema: MergeSchema,
    ) -> Result<(), PatchError> {
        if let Some(slot) = slots.get_mut(index).filter(|slot| slot.is_some()) {
            *slot = self
                .element(slot.take(), edit, schema)
                .map_err(|error| beneath(&index.to_string(), error))?;
        }
        Ok(())
    }

    /// Templates on a list with no merge key. Replacing the list with the template's copies, as
    /// for written entries, would throw away every field that the template does not mention.
    fn in_place(
        &mut self,
        list: Vec<Value>,
        elements: &[(usize, Edit)],
        schema: MergeSchema,
    ) -> Result<Vec<Value>, PatchError> {
        let mut slots: Vec<_> = list.into_iter().map(Some).collect();
        for (index, edit) in elements {
            self.edit_slot(&mut slots, *index, edit, schema)?;
        }
        Ok(slots.into_iter().flatten().collect())
    }

    /// What the patch names comes first, in its order; the rest keeps its old order.
    fn keyed(
        &mut self,
        list: Vec<Value>,
        entries: &[(&Value, Edit)],
        elements: &[(usize, Edit)],
        keys: &[&str],
        schema: MergeSchema,
    ) -> Result<Vec<Value>, PatchError> {
        let mut positions: HashMap<String, Vec<usize>> = HashMap::new();
        if !entries.is_empty() {
            for (index, element) in list.iter().enumerate() {
                if let Some(key) = first_key(element, keys) {
                    positions.entry(key).or_default().push(index);
                }
            }
        }
        let mut slots: Vec<_> = list.into_iter().map(Some).collect();
        let mut named = Vec::new();
        for (entry, edit) in entries {
            let mut keyless = Vec::new();
            let candidates = match first_key(entry, keys) {
                Some(key) => positions.entry(key).or_default(),
                None => &mut keyless,
            };
            self.0.spend(candidates.len())?;
            let before = named.len();
            // Every duplicate is patched: of two variables with one name, the last one counts.
            for &index in candidates.iter() {
                let element = slots.get(index).and_then(Option::as_ref);
                if element.is_some_and(|element| other_keys_agree(entry, element, keys)) {
                    self.edit_slot(&mut slots, index, edit, schema)?;
                    named.push(index);
                }
            }
            if named.len() == before {
                candidates.push(slots.len());
                named.push(slots.len());
                slots.push(self.element(None, edit, schema)?);
            }
        }
        for (index, edit) in elements {
            self.edit_slot(&mut slots, *index, edit, schema)?;
            named.push(*index);
        }
        let order = named.into_iter().chain(0..slots.len());
        Ok(order
            .filter_map(|index| slots.get_mut(index)?.take())
            .collect())
    }
}

fn first_key(element: &Value, keys: &[&str]) -> Option<String> {
    match element.get(keys.first()?)? {
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

fn other_keys_agree(entry: &Value, element: &Value, keys: &[&str]) -> bool {
    keys.iter().skip(1).all(|key| {
        let default = key_default(key).and_then(Value::as_str);
        let [ours, theirs] =
            [entry, element].map(|side| side.get(key).and_then(Value::as_str).or(default));
        ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs)
    })
}

fn set(mut members: Vec<Value>, existing: Vec<Value>) -> Vec<Value> {
    let mut seen = HashSet::new();
    members.extend(existing);
    members.retain(|member| seen.insert(member.to_string()));
    members
}

fn mismatch(patch: &'static str, resource: &Value) -> PatchError {
    PatchError::Mismatch {
        path: "/".to_owned(),
        patch,
        resource: describe(resource),
    }
}

fn beneath(segment: &str, mut error: PatchError) -> PatchError {
    if let PatchError::Mismatch { path, .. } = &mut error {
        *path = format!("/{segment}{path}");
    }
    error
}

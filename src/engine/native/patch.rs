//! A `patchStrategicMerge`, as JSONPatch operations that each have a condition.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::code::{Code, code};
use super::logic::{FALSE, TRUE, Test};
use super::reads::Extent;
use super::scope::Scope;
use super::value::{ANY, LIST, MAP, NULL, Value};
use super::writable::{self, FieldType};
use super::writes::WriteStep;
use super::{Untranslatable, scalar};
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::k8s::pointer::escape;
use crate::policy::{Anchor, PatchKey, PatchTemplate, Scalar};

/// The index and the element in a loop over containers. No such loop is inside another.
const INDEX: &str = "i";
const ELEMENT: &str = "c";

pub(super) struct TranslatedPatch {
    pub(super) operations: Code,
    pub(super) changes: Test,
    /// Where a variable raises an error.
    pub(super) errs: Test,
}

/// A patch, reduced to the forms that are translated.
enum Edit {
    Set(Value),
    Map(MapEdit),
    /// An entry with anchors in a list of containers.
    Each(MapEdit),
}

#[derive(Default)]
struct MapEdit {
    /// `(key): pattern`
    conditions: Vec<(String, Scalar)>,
    /// Each with whether it is `+(key)`.
    fields: Vec<(String, bool, Edit)>,
}

/// `add` of `value` at `path`, where `test` holds.
struct Operation {
    test: Test,
    path: Code,
    value: Code,
    /// The list that it is repeated for.
    each: Option<Code>,
}

/// A place in the object.
#[derive(Clone)]
struct Place {
    value: Value,
    path: Code,
    /// The same place in the element that decides whether a `+(key)` adds: in a list, Kyverno asks
    /// only the first that it examines.
    deciding: Value,
}

pub(super) struct PatchTranslator<'a> {
    scope: &'a Scope<'a>,
    has_pods: bool,
    errs: Test,
}

impl<'a> PatchTranslator<'a> {
    pub(super) fn translate(
        template: &PatchTemplate,
        scope: &'a Scope<'a>,
        has_pods: bool,
    ) -> Result<TranslatedPatch, Untranslatable> {
        let mut this = Self {
            scope,
            has_pods,
            errs: FALSE,
        };
        let Edit::Map(edit) = this.edit("", template, Position::Top)? else {
            return Err("its whole patch is a variable".into());
        };
        let mut kinds = scope.rule.into_iter().flat_map(writable::kinds);
        if let Some(name) = kinds.find_map(|(_, fields)| unknown_field(&edit, fields)) {
            return Err(
                format!("its patch writes `{name}`, which one of its kinds may lack").into(),
            );
        }
        let object = scope.object();
        let root = Place {
            value: object.clone(),
            path: code!("''"),
            deciding: object.clone(),
        };
        let (mut changes, mut lists, holds) = (FALSE, Vec::new(), this.holds(&edit, &object));
        for Operation {
            test,
            path,
            value,
            each,
        } in this.fields(&edit.fields, &root, &TRUE)
        {
            let (value, is_unknown) = value.split();
            let test = test.unknown_if(is_unknown);
            let add = code!("JSONPatch{{op: 'add', path: {path}, value: {value}}}");
            lists.push(match &each {
                Some(list) => code!(
                    "{list}.transformList({INDEX}, {ELEMENT}, {}, {add})",
                    test.surely()
                ),
                None => test.surely().pick(code!("[{add}]"), code!("[]")),
            });
            changes =
                changes | each.map_or(test.clone(), |list| list.exists(&code!("{ELEMENT}"), test));
        }
        let operations = code!(
            "({})",
            Code::join(lists.into_iter().chain([code!("[]")]), " + ")
        );
        Ok(TranslatedPatch {
            operations: holds.surely().pick(operations, code!("[]")),
            changes: holds & changes,
            errs: this.errs,
        })
    }

    fn edit(
        &mut self,
        key: &str,
        template: &PatchTemplate,
        position: Position,
    ) -> Result<Edit, Untranslatable> {
        let fixed = |json: &Json| PatchTemplate::Fixed(json.clone());
        match template {
            PatchTemplate::Variable(text, _) => {
                let found = self.scope.template(&text.template)?;
                self.errs = self.errs.clone() | found.errors.any();
                let is_merged = found.value.bind(|it| it.is(MAP | LIST | NULL));
                Ok(Edit::Set(
                    found
                        .value
                        .with_code(found.value.code.unknown_if(is_merged)),
                ))
            }
            PatchTemplate::Fixed(Json::Object(fields)) => {
                let fields =
                    Vec::from_iter(fields.iter().map(|(key, it)| (key.as_str(), fixed(it))));
                self.map(fields.iter().map(|(key, it)| (*key, it)), position)
                    .map(Edit::Map)
            }
            PatchTemplate::Map(fields) => {
                let named = fields.iter().map(|(key, field)| match key {
                    PatchKey::Fixed(key) => Ok((key.as_str(), field)),
                    PatchKey::Variable(..) => Err("a key of its patch is a variable"),
                });
                let named = named.collect::<Result<Vec<_>, _>>()?;
                self.map(named.into_iter(), position).map(Edit::Map)
            }
            PatchTemplate::Fixed(list @ Json::Array(_))
                if position == Position::Added && is_plain(list) =>
            {
                Ok(Edit::Set(Value::literal(list)))
            }
            PatchTemplate::Fixed(Json::Array(items)) => {
                self.list(key, &Vec::from_iter(items.iter().map(fixed)), position)
            }
            PatchTemplate::List(items) => self.list(key, items, position),
            PatchTemplate::Fixed(Json::Null) => Err("its patch removes a field".into()),
            PatchTemplate::Fixed(scalar) => Ok(Edit::Set(Value::literal(scalar))),
        }
    }

    fn list(
        &mut self,
        key: &str,
        items: &[PatchTemplate],
        position: Position,
    ) -> Result<Edit, Untranslatable> {
        let is_containers =
            self.has_pods && CONTAINER_LISTS.contains(&key) && position == Position::Top;
        if let ([entry], true) = (items, is_containers)
            && let Edit::Map(mut edit) = self.edit(key, entry, Position::Entry)?
            && !edit.conditions.is_empty()
        {
            // An element keeps its own name.
            edit.fields.retain(|(name, ..)| name != "name");
            return Ok(Edit::Each(edit));
        }
        Err(format!("its patch merges the list `{key}`").into())
    }

    fn map<'d>(
        &mut self,
        fields: impl Iterator<Item = (&'d str, &'d PatchTemplate)>,
        position: Position,
    ) -> Result<MapEdit, Untranslatable> {
        let mut edit = MapEdit::default();
        let inner = if position == Position::Entry {
            Position::InEntry
        } else {
            position
        };
        for (key, field) in fields {
            match (Anchor::parse(key), field) {
                (
                    Some((Anchor::Conditional, name)),
                    PatchTemplate::Fixed(Json::String(pattern)),
                ) if matches!(position, Position::Top | Position::Entry) => {
                    edit.conditions
                        .push((name.to_owned(), Scalar::text(pattern)));
                }
                (Some((Anchor::AddIfAbsent, name)), _) => {
                    let inner = if inner == Position::InEntry {
                        inner
                    } else {
                        Position::Added
                    };
                    edit.fields
                        .push((name.to_owned(), true, self.edit(name, field, inner)?));
                }
                (None, _) if !key.contains(['$', '(']) => {
                    edit.fields
                        .push((key.to_owned(), false, self.edit(key, field, inner)?));
                }
                _ => return Err(format!("its patch has `{key}`").into()),
            }
        }
        let names = BTreeSet::from_iter(edit.fields.iter().map(|(name, ..)| name));
        match names.len() == edit.fields.len() {
            true => Ok(edit),
            false => Err("its patch has one key both with `+()` and without".into()),
        }
    }

    /// A condition that fails cancels the whole patch, or in a list the element's part of it.
    fn holds(&self, edit: &MapEdit, map: &Value) -> Test {
        let own = edit.conditions.iter().map(|(name, pattern)| {
            let found = map.select(name);
            self.scope.reads.content(&found);
            let text = Value::of_text(&found.as_text("null"));
            map.is(MAP) & map.has(name) & scalar::matches(pattern, &text)
        });
        let nested = edit.fields.iter().map(|(name, _, edit)| match edit {
            Edit::Map(edit) => self.holds(edit, &map.select(name)),
            Edit::Set(_) | Edit::Each(_) => TRUE,
        });
        Test::all(own.chain(nested))
    }

    fn fields(&self, fields: &[(String, bool, Edit)], at: &Place, test: &Test) -> Vec<Operation> {
        let mut operations = Vec::new();
        for (name, is_addition, edit) in fields {
            let is_there = at.deciding.is(MAP) & at.deciding.has(name);
            let test = test.clone() & (Test::from(!is_addition) | !is_there);
            let place = Place {
                value: at.value.select(name),
                path: code!(
                    "{} + {}",
                    at.path,
                    Code::string(&format!("/{}", escape(name)))
                ),
                deciding: at.deciding.select(name),
            };
            let add = |test, value| Operation {
                test,
                path: place.path.clone(),
                value,
                each: None,
            };
            match edit {
                Edit::Set(value) => {
                    operations.push(add(
                        test & place.value.code.is("!=", &value.code),
                        value.code.clone(),
                    ));
                }
                Edit::Map(edit) => {
                    // What a merge makes of anything else depends on the schema.
                    let test = test & TRUE.unknown_if(!place.value.is(MAP | NULL));
                    let inner = self.fields(&edit.fields, &place, &test);
                    let writes = inner
                        .iter()
                        .filter(|it| it.each.is_none())
                        .map(|it| it.test.clone());
                    operations.push(add(place.value.is(NULL) & Test::any(writes), code!("{{}}")));
                    operations.extend(inner);
                }
                Edit::Each(edit) => operations.extend(self.each(edit, &place, &test)),
            }
        }
        operations.retain(|operation| operation.test != FALSE);
        operations
    }

    fn each(&self, edit: &MapEdit, at: &Place, test: &Test) -> Vec<Operation> {
        self.scope.reads.note(&at.value, Extent::Presence);
        let list = at
            .value
            .is(LIST)
            .pick(at.value.code.clone(), code!("dyn([])"));
        let (mut element, first) = (Value::new(code!("{ELEMENT}"), MAP), Code::fresh());
        element.paths.clone_from(&at.value.paths);
        let is_examined = self.holds(edit, &Value::new(first.clone(), MAP)).possibly();
        let mut operations = Vec::new();
        // The entry's own additions are decided before its conditions are.
        for (is_own, deciding) in [
            (true, code!("{list}[0]")),
            (false, code!("{list}.filter({first}, {is_examined})[0]")),
        ] {
            let place = Place {
                value: element.clone(),
                path: code!("{} + '/' + string({INDEX})", at.path),
                deciding: Value::new(deciding, ANY),
            };
            let test = test.clone() & element.has("name") & self.holds(edit, &element);
            for field in edit
                .fields
                .iter()
                .filter(|(_, is_addition, _)| *is_addition == is_own)
            {
                operations.extend(self.fields(std::slice::from_ref(field), &place, &test));
            }
        }
        operations
            .iter_mut()
            .for_each(|it| it.each = Some(list.clone()));
        operations
    }
}

/// Where in a patch a value stands.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Top,
    /// Under a `+(key)`, outside any list.
    Added,
    /// The entry of a list of containers, and anything under it.
    Entry,
    InEntry,
}

fn unknown_field(edit: &MapEdit, fields: FieldType) -> Option<String> {
    edit.fields.iter().find_map(|(name, _, edit)| {
        let Some(field) = fields.child(&WriteStep::Key(name.clone())) else {
            return Some(name.clone());
        };
        match edit {
            Edit::Map(inner) => unknown_field(inner, field),
            Edit::Each(inner) => unknown_field(inner, field.element()),
            Edit::Set(value) => unknown_key(value.known.as_deref()?, field),
        }
    })
}

fn unknown_key(json: &Json, fields: FieldType) -> Option<String> {
    match json {
        Json::Array(items) => items
            .iter()
            .find_map(|it| unknown_key(it, fields.element())),
        Json::Object(entries) => entries.iter().find_map(|(name, value)| {
            let field = fields.child(&WriteStep::Key(name.clone()));
            field.map_or_else(|| Some(name.clone()), |field| unknown_key(value, field))
        }),
        _ => None,
    }
}

/// Whether a merge into nothing would write it as it is.
fn is_plain(json: &Json) -> bool {
    match json {
        Json::Null => false,
        Json::Array(items) => items.iter().all(is_plain),
        Json::Object(fields) => {
            let is_kept = |(key, field): (&String, _)| !key.contains(['$', '(']) && is_plain(field);
            !fields.is_empty() && fields.iter().all(is_kept)
        }
        _ => true,
    }
}

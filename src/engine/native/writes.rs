//! Which fields mutate rules may write. The API server judges an object that they have not seen.

use std::collections::BTreeSet;

use serde_json::{Map, Value as Json};

use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::reads::{ANYWHERE, Extent, FieldPath};
use super::text::Str;
use super::value::{LIST, MAP, Value};
use crate::expr::cel::{Fold, Node};
use crate::expr::glob::Glob;
use crate::expr::template::Form;
use crate::k8s::attributes::Operation;
use crate::k8s::forecast::DEFAULTING_INPUTS;
use crate::k8s::pod_controllers::{CONTAINER_LISTS, pod_path};
use crate::k8s::pointer::unescape;
use crate::policy::{
    Anchor, ForEach, JsonPatch, Mutation, PatchKey, PatchOperation, PatchTemplate, PatchType,
    PointerPart, Selected, Text,
};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WriteStep {
    Key(String),
    /// Any element that a list has already.
    Each,
}

/// A field that may be set, changed or removed, with all beneath it.
#[derive(Clone, Default)]
pub(super) struct FieldWrite(Vec<WriteStep>);

impl FieldWrite {
    pub(super) fn key(&self, key: &str) -> Self {
        self.and(WriteStep::Key(key.to_owned()))
    }

    fn and(&self, step: WriteStep) -> Self {
        Self([self.0.as_slice(), &[step]].concat())
    }

    fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|step| match step {
            WriteStep::Key(key) => Some(key.as_str()),
            WriteStep::Each => None,
        })
    }

    /// Widens to the enclosing map if the server derives other fields from this one.
    fn widened(mut self) -> Self {
        let keys: Vec<&str> = self.keys().collect();
        let is_data = |key: &&str| matches!(*key, "labels" | "annotations" | "data");
        let is_service_type = keys == ["spec", "type"];
        let first = keys
            .iter()
            .take_while(|key| !is_data(key))
            .position(|key| DEFAULTING_INPUTS.contains(key));
        if let Some(kept) = first.or(is_service_type.then_some(1)) {
            self.0.truncate(self.length_of(kept + 1) - 1);
        }
        self
    }

    /// How many steps hold the first `count` keys.
    fn length_of(&self, count: usize) -> usize {
        let ends = (1..)
            .zip(&self.0)
            .filter(|(_, step)| **step != WriteStep::Each);
        ends.take(count).last().map_or(0, |(end, _)| end)
    }

    fn show(&self) -> String {
        match Vec::from_iter(self.keys()).join(".") {
            path if path.is_empty() => "any field".to_owned(),
            path => format!("`{path}`"),
        }
    }
}

/// A mutate rule.
pub(super) struct MutateRule<'s> {
    pub(super) selected: Selected<'s>,
    writes: Vec<FieldWrite>,
    /// Whether lists of containers merge by name, rather than being replaced.
    pub(super) has_pods: bool,
    /// If the API server runs it too: the namespaces in which it does not.
    pub(super) native_unless: Option<Vec<Glob>>,
}

/// How a mutate rule can affect what a validate rule reads.
pub(super) enum Conflict {
    /// It may write this field, which the other reads.
    Field(String),
    /// It may only create these maps, each given with the test that it exists already.
    Parents(Vec<(String, Test)>),
}

impl<'s> MutateRule<'s> {
    pub(super) fn of(selected: Selected<'s>) -> Option<Self> {
        let Selected { policy, rule, .. } = selected;
        let mutation = rule.body.mutation()?;
        let mut finder = WriteFinder {
            has_pods: !rule.pod_template.is_empty()
                || rule
                    .matches
                    .kinds()
                    .all(|kind| pod_path(kind.kind.as_str()).is_some()),
            writes: Vec::new(),
        };
        finder.mutation(mutation, None);
        if matches!(mutation, Mutation::Cel(_)) {
            // Its patches are moved into the template as they are applied.
            for FieldWrite(steps) in &mut finder.writes {
                steps.splice(..0, rule.pod_template.iter().cloned().map(WriteStep::Key));
            }
        }
        let writes = finder.writes.into_iter().map(FieldWrite::widened).collect();
        policy.admission().then_some(Self {
            selected,
            writes,
            has_pods: finder.has_pods,
            native_unless: None,
        })
    }

    pub(super) fn may_run_at(&self, targets: &KindSet, operations: &BTreeSet<Operation>) -> bool {
        let rule = self.selected.rule;
        let own = super::rule::operations(rule);
        own.intersection(operations)
            .any(|it| *it != Operation::Delete)
            && rule.matches.kinds().any(|kind| targets.overlaps(kind))
    }

    /// The only namespaces in which it runs, if it names any.
    pub(super) fn namespaces(&self) -> Option<Vec<Glob>> {
        if let Some(own) = &self.selected.policy.key().namespace {
            return Some(vec![Glob::new(own)]);
        }
        let block = &self.selected.rule.matches;
        let mut lists = block.filters.iter().map(|filter| &filter.namespaces);
        match block.needs_all {
            true => lists.find(|list| !list.is_empty()).cloned(),
            false => lists
                .clone()
                .all(|list| !list.is_empty())
                .then(|| lists.flatten().cloned().collect()),
        }
    }

    /// The same where `request.namespace` is what they are compared with.
    pub(super) fn namespaces_at(&self, targets: &KindSet) -> Option<Vec<Glob>> {
        let is_namespaced = self.selected.policy.key().namespace.is_some();
        (self.namespaces()).filter(|_| is_namespaced || targets.is_namespace() == FALSE)
    }

    pub(super) fn may_run_in(&self, namespace: &Str, targets: &KindSet) -> Test {
        (self.namespaces_at(targets)).map_or(TRUE, |globs| namespace.fits_any(&globs))
    }

    /// Whether it may change anything in `reads`.
    pub(super) fn touches(&self, reads: &BTreeSet<(FieldPath, Extent)>) -> bool {
        !matches!(self.conflict(reads, &Value::null()), Conflict::Parents(all) if all.is_empty())
    }

    /// Whether the two may write the same field.
    pub(super) fn overwrites(&self, other: &Self) -> bool {
        let overlap = |a: &FieldWrite, b: &FieldWrite| a.keys().zip(b.keys()).all(|(a, b)| a == b);
        (self.writes.iter()).any(|own| other.writes.iter().any(|theirs| overlap(own, theirs)))
    }

    pub(super) fn conflict(
        &self,
        reads: &BTreeSet<(FieldPath, Extent)>,
        object: &Value,
    ) -> Conflict {
        let mut parents = Vec::new();
        for write in &self.writes {
            for (FieldPath(read), extent) in reads {
                let is_anywhere = read.first().is_some_and(|key| key == ANYWHERE);
                let overlaps = write.keys().zip(read).all(|(a, b)| a == b);
                if !is_anywhere && !overlaps {
                    continue;
                }
                if let (Extent::Entries(start), Some(key)) = (extent, write.keys().nth(read.len()))
                    && !key.starts_with(start)
                    && !is_anywhere
                {
                    continue;
                }
                if is_anywhere || *extent != Extent::Presence || write.keys().count() <= read.len()
                {
                    return Conflict::Field(write.show());
                }
                let (parent, rest) = write.0.split_at(write.length_of(read.len()));
                let shown = read.join(".");
                if !read.is_empty()
                    && rest.first() != Some(&WriteStep::Each)
                    && parents.iter().all(|(seen, _)| *seen != shown)
                {
                    parents.push((shown, exists(object, parent)));
                }
            }
        }
        Conflict::Parents(parents)
    }
}

fn exists(value: &Value, steps: &[WriteStep]) -> Test {
    match steps.split_first() {
        None => value.is(MAP),
        Some((WriteStep::Key(key), rest)) => exists(&value.field(key), rest),
        Some((WriteStep::Each, rest)) => {
            !value.is(LIST) | value.all(|element| exists(element, rest))
        }
    }
}

struct WriteFinder {
    /// Whether lists of containers merge by name, rather than being replaced.
    has_pods: bool,
    writes: Vec<FieldWrite>,
}

impl WriteFinder {
    fn mutation(&mut self, mutation: &Mutation, each: Option<&ForEach>) {
        match mutation {
            Mutation::ForEach(loops) => {
                loops
                    .iter()
                    .for_each(|entry| self.mutation(&entry.mutation, Some(&entry.each)));
            }
            Mutation::Merge(patch) => self.merge(&outline(patch), FieldWrite::default(), each),
            Mutation::Cel(mutation) => {
                for (kind, patch) in &mutation.patches {
                    match kind {
                        PatchType::ApplyConfiguration => {
                            self.configuration(patch.tree(), FieldWrite::default())
                        }
                        PatchType::Json => self.operations(patch.tree()),
                    }
                }
            }
            Mutation::Json(JsonPatch::Computed(_)) => self.writes.push(FieldWrite::default()),
            Mutation::Json(JsonPatch::Operations(operations)) => {
                for PatchOperation { op, path, from, .. } in operations {
                    let op = outline(op);
                    let from = from.as_ref().filter(|_| op != "copy");
                    let pointers = [path].into_iter().chain(from).filter(|_| op != "test");
                    self.writes
                        .extend(pointers.map(|pointer| self::pointer(pointer, each)));
                }
            }
        }
    }

    fn configuration(&mut self, node: &Node, at: FieldWrite) {
        match node {
            Node::Constant(Json::Object(fields)) if !fields.is_empty() => {
                fields.iter().for_each(|(key, field)| {
                    self.configuration(&Node::Constant(field.clone()), at.key(key))
                });
            }
            Node::Constant(Json::Object(_)) if at.0.is_empty() => {}
            Node::Conditional(operands) => {
                operands
                    .iter()
                    .skip(1)
                    .for_each(|side| self.configuration(side, at.clone()));
            }
            Node::Map(entries) => {
                for entry in entries {
                    match entry {
                        (Node::Constant(Json::String(key)), field, _) => {
                            self.configuration(field, at.key(key))
                        }
                        _ => self.writes.push(at.clone()),
                    }
                }
            }
            _ => self.writes.push(at),
        }
    }

    /// `node` gives a JSONPatch, or a list of them.
    fn operations(&mut self, node: &Node) {
        let is_pointer = |key: &str| matches!(key, "path" | "from");
        match node {
            Node::Constant(Json::Array(items)) => {
                let fields = items.iter().filter_map(Json::as_object).flatten();
                let pointers = fields
                    .filter(|(key, _)| is_pointer(key))
                    .filter_map(|(_, path)| path.as_str());
                self.writes
                    .extend(pointers.map(|path| written_by(path, |_, _| false)));
            }
            Node::Constant(only @ Json::Object(_)) => {
                self.operations(&Node::Constant(vec![only.clone()].into()))
            }
            Node::Map(entries) => {
                let may_be_pointer = |key: &Node| !matches!(key, Node::Constant(Json::String(key)) if !is_pointer(key));
                let pointers = entries.iter().filter(|(key, ..)| may_be_pointer(key));
                self.writes.extend(
                    pointers.map(|(_, path, _)| written_by(&known_text(path), |_, _| false)),
                );
            }
            Node::List(items) => items.iter().for_each(|(item, _)| self.operations(item)),
            Node::Conditional(operands) => operands
                .iter()
                .skip(1)
                .for_each(|side| self.operations(side)),
            Node::Call(call) if call.name == "_+_" => {
                call.arguments.iter().for_each(|side| self.operations(side))
            }
            Node::Loop(repeat) if repeat.fold == Fold::List => self.operations(&repeat.step),
            _ => self.writes.push(FieldWrite::default()),
        }
    }

    fn merge(&mut self, patch: &Json, at: FieldWrite, each: Option<&ForEach>) {
        match patch {
            Json::Object(fields) if fields.keys().all(|key| !key.contains(['*', '?', '$'])) => {
                for (key, field) in fields {
                    match Anchor::parse(key) {
                        Some((Anchor::Conditional | Anchor::Global, _))
                            if !field.to_string().contains("\"+(") => {}
                        Some((Anchor::Conditional | Anchor::Global, name)) => {
                            self.merge(field, at.key(name), each)
                        }
                        Some((_, name)) => self.writes.push(at.key(name)),
                        None => self.merge(field, at.key(key), each),
                    }
                }
            }
            Json::Array(entries) if self.edits_containers(entries, &at, each) => {
                for mut entry in entries.iter().cloned() {
                    entry.as_object_mut().map(|fields| fields.remove("name"));
                    self.merge(&entry, at.and(WriteStep::Each), each);
                }
            }
            _ => self.writes.push(at),
        }
    }

    /// Whether `entries` patch containers that are there, and add none.
    fn edits_containers(&self, entries: &[Json], at: &FieldWrite, each: Option<&ForEach>) -> bool {
        let names_one = |entry: &Json| {
            let mut keys = entry.as_object().into_iter().flat_map(Map::keys);
            keys.any(|key| Anchor::parse(key).is_some())
                || entry.get("name").is_some_and(|name| name == ELEMENT_NAME)
                    && iterates_over(each, at)
        };
        let list = at.keys().last().unwrap_or_default();
        self.has_pods
            && CONTAINER_LISTS.contains(&list)
            && !entries.is_empty()
            && entries.iter().all(names_one)
    }
}

/// The text of a string expression, with NUL for each part that is computed.
fn known_text(node: &Node) -> String {
    match node {
        Node::Constant(Json::String(text)) => text.clone(),
        Node::Call(call) if call.name == "_+_" => call.arguments.iter().map(known_text).collect(),
        _ => "\0".to_owned(),
    }
}

/// Whether the loop is over the list at `at`.
fn iterates_over(each: Option<&ForEach>, at: &FieldWrite) -> bool {
    let wanted = || ["request", "object"].into_iter().chain(at.keys());
    each.is_some_and(
        |each| matches!(each.list.reads().paths.as_slice(), [path] if path.iter().eq(wanted())),
    )
}

const ELEMENT_NAME: &str = "{{element.name}}";

fn reads_only(text: &Text, path: &[&str]) -> bool {
    matches!(text.template.form(), Form::Whole(whole) if whole.as_str() == path.join("."))
}

/// The shape of a patch, in which a key with a variable is a wildcard.
fn outline(patch: &PatchTemplate) -> Json {
    match patch {
        PatchTemplate::Fixed(value) => value.clone(),
        PatchTemplate::Variable(text, _) if reads_only(text, &["element", "name"]) => {
            ELEMENT_NAME.into()
        }
        PatchTemplate::Variable(..) => Json::Null,
        PatchTemplate::List(items) => items.iter().map(outline).collect(),
        PatchTemplate::Map(fields) => (fields.iter())
            .map(|(key, field)| match key {
                PatchKey::Fixed(key) => (key.as_str(), outline(field)),
                PatchKey::Variable(..) => ("*", Json::Null),
            })
            .collect(),
    }
}

fn pointer(parts: &[PointerPart], each: Option<&ForEach>) -> FieldWrite {
    const INDEX: &str = "\u{1}";
    let text = |part: &PointerPart| match part {
        PointerPart::Fixed(text) => text.clone(),
        PointerPart::Variable(text) if reads_only(text, &["elementIndex"]) => INDEX.to_owned(),
        PointerPart::Variable(_) => "\0".to_owned(),
    };
    let whole: String = parts.iter().map(text).collect();
    written_by(&whole, |at, segment| {
        segment == INDEX && iterates_over(each, at)
    })
}

/// What a JSON pointer may write. At an index or a computed segment, that is the whole parent.
fn written_by(pointer: &str, is_element: impl Fn(&FieldWrite, &str) -> bool) -> FieldWrite {
    let mut at = FieldWrite::default();
    let Some(rest) = pointer.strip_prefix('/') else {
        return at;
    };
    let mut segments = rest.split('/').peekable();
    while let Some(segment) = segments.next() {
        if is_element(&at, segment) && segments.peek().is_some() {
            at = at.and(WriteStep::Each);
        } else if segment == "-"
            || segment.parse::<i64>().is_ok()
            || segment.contains(char::is_control)
        {
            break;
        } else {
            at = at.key(&unescape(segment));
        }
    }
    at
}

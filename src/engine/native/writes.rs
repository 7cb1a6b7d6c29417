//! Which fields mutate rules may write. The API server judges an object that they have not seen.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::code::Test;
use super::kinds::Site;
use super::reads::{ANYWHERE, Extent, Path};
use super::value::{LIST, MAP, Value};
use crate::expr::cel::{Fold, Node};
use crate::expr::glob::Glob;
use crate::expr::template::Form;
use crate::k8s::attributes::Operation;
use crate::k8s::pod_controllers::pod_path;
use crate::policy::{
    Anchor, Draft, DraftKey, JsonPatch, Loop, Mutation, PatchOperation, PatchType, PointerPart,
    Selected, Text,
};

pub(super) const CONTAINERS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];
/// Fields from which the server derives others in the same map.
#[rustfmt::skip]
const DERIVING: [&str; 11] = [
    "limits", "requests", "hostNetwork", "serviceAccount", "serviceAccountName", "priorityClassName",
    "automountServiceAccountToken", "runtimeClassName", "stringData", "clusterIP", "sessionAffinity",
];

#[derive(Clone, PartialEq)]
pub(super) enum Step {
    Key(String),
    /// Any element that a list has already.
    Each,
}

/// A field that may be set, changed or removed, with all beneath it.
#[derive(Clone, Default)]
pub(super) struct Write(Vec<Step>);

impl Write {
    pub(super) fn key(&self, key: &str) -> Self {
        self.and(Step::Key(key.to_owned()))
    }

    fn and(&self, step: Step) -> Self {
        Self([self.0.as_slice(), &[step]].concat())
    }

    fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|step| match step {
            Step::Key(key) => Some(key.as_str()),
            Step::Each => None,
        })
    }

    /// With what the server derives from the field.
    fn widened(mut self) -> Self {
        let keys: Vec<&str> = self.keys().collect();
        let is_data = |key: &&str| matches!(*key, "labels" | "annotations" | "data");
        let is_service_type = keys == ["spec", "type"];
        let first = keys
            .iter()
            .take_while(|key| !is_data(key))
            .position(|key| DERIVING.contains(key));
        if let Some(kept) = first.or(is_service_type.then_some(1)) {
            self.0.truncate(self.length_of(kept + 1) - 1);
        }
        self
    }

    /// How many steps hold the first `count` keys.
    fn length_of(&self, count: usize) -> usize {
        let keys = self
            .0
            .iter()
            .enumerate()
            .filter(|(_, step)| **step != Step::Each);
        keys.take(count)
            .last()
            .map_or(0, |(position, _)| position + 1)
    }

    fn show(&self) -> String {
        match Vec::from_iter(self.keys()).join(".") {
            path if path.is_empty() => "any field".to_owned(),
            path => format!("`{path}`"),
        }
    }
}

/// A mutate rule.
pub(super) struct Mutator<'s> {
    pub(super) selected: Selected<'s>,
    writes: Vec<Write>,
}

/// How a mutate rule bears on a validate rule.
pub(super) enum Clash {
    /// It may write this field, which the other reads.
    Field(String),
    /// It may only create maps whose absence matters: so not where they all exist.
    Parents(Vec<(String, Test)>),
}

impl<'s> Mutator<'s> {
    pub(super) fn of(selected: Selected<'s>) -> Option<Self> {
        let Selected { policy, rule, .. } = selected;
        let mutation = rule.body.mutation()?;
        let mut finder = Finder {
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
            let template = rule.pod_template.iter().cloned().map(Step::Key);
            finder
                .writes
                .iter_mut()
                .for_each(|write| drop(write.0.splice(..0, template.clone())));
        }
        let writes = finder.writes.into_iter().map(Write::widened).collect();
        policy.admission().then_some(Self { selected, writes })
    }

    pub(super) fn may_run_at(&self, site: &Site, operations: &BTreeSet<Operation>) -> bool {
        let own = super::rule::operations(self.selected.rule);
        own.intersection(operations)
            .any(|operation| *operation != Operation::Delete)
            && self
                .selected
                .rule
                .matches
                .kinds()
                .any(|kind| site.meets(kind))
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

    pub(super) fn clash(&self, reads: &BTreeSet<(Path, Extent)>, object: &Value) -> Clash {
        let mut parents = Vec::new();
        for write in &self.writes {
            for (Path(read), extent) in reads {
                let is_anywhere = read.first().is_some_and(|key| key == ANYWHERE);
                if !is_anywhere
                    && !write
                        .keys()
                        .zip(read)
                        .all(|(written, read)| written == read)
                {
                    continue;
                }
                if is_anywhere || *extent == Extent::Content || write.keys().count() <= read.len() {
                    return Clash::Field(write.show());
                }
                let (parent, rest) = write.0.split_at(write.length_of(read.len()));
                let shown = read.join(".");
                if !read.is_empty()
                    && rest.first() != Some(&Step::Each)
                    && parents.iter().all(|(seen, _)| *seen != shown)
                {
                    parents.push((shown, exists(object, parent)));
                }
            }
        }
        Clash::Parents(parents)
    }
}

fn exists(value: &Value, steps: &[Step]) -> Test {
    match steps.split_first() {
        None => value.is(MAP),
        Some((Step::Key(key), rest)) => exists(&value.field(key), rest),
        Some((Step::Each, rest)) => !value.is(LIST) | value.all(|element| exists(element, rest)),
    }
}

struct Finder {
    /// Whether lists of containers merge by name, rather than being replaced.
    has_pods: bool,
    writes: Vec<Write>,
}

impl Finder {
    fn mutation(&mut self, mutation: &Mutation, each: Option<&Loop>) {
        match mutation {
            Mutation::ForEach(loops) => {
                loops
                    .iter()
                    .for_each(|entry| self.mutation(&entry.mutation, Some(&entry.each)));
            }
            Mutation::Merge(draft) => self.merge(&sketch(draft), Write::default(), each),
            Mutation::Cel(mutation) => {
                for (kind, patch) in &mutation.patches {
                    match kind {
                        PatchType::ApplyConfiguration => {
                            self.configuration(patch.tree(), Write::default())
                        }
                        PatchType::Json => self.operations(patch.tree()),
                    }
                }
            }
            Mutation::Json(JsonPatch::Computed(_)) => self.writes.push(Write::default()),
            Mutation::Json(JsonPatch::Operations(operations)) => {
                for PatchOperation { op, path, from, .. } in operations {
                    let op = sketch(op);
                    let from = from.as_ref().filter(|_| op != "copy");
                    let pointers = [path].into_iter().chain(from).filter(|_| op != "test");
                    self.writes
                        .extend(pointers.map(|pointer| self::pointer(pointer, each)));
                }
            }
        }
    }

    fn configuration(&mut self, node: &Node, at: Write) {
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
                self.writes
                    .extend(pointers.map(|(_, path, _)| written_by(&spelling(path), |_, _| false)));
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
            _ => self.writes.push(Write::default()),
        }
    }

    fn merge(&mut self, patch: &Json, at: Write, each: Option<&Loop>) {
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
                    self.merge(&entry, at.and(Step::Each), each);
                }
            }
            _ => self.writes.push(at),
        }
    }

    /// Whether `entries` patch containers that are there, and add none.
    fn edits_containers(&self, entries: &[Json], at: &Write, each: Option<&Loop>) -> bool {
        let names_one = |entry: &Json| {
            let mut keys = entry
                .as_object()
                .into_iter()
                .flat_map(|fields| fields.keys());
            keys.any(|key| Anchor::parse(key).is_some())
                || entry.get("name").is_some_and(|name| name == ELEMENT_NAME) && walks(each, at)
        };
        self.has_pods
            && at
                .keys()
                .last()
                .is_some_and(|key| CONTAINERS.contains(&key))
            && !entries.is_empty()
            && entries.iter().all(names_one)
    }
}

/// A string, with a control character for each part that is computed.
fn spelling(node: &Node) -> String {
    match node {
        Node::Constant(Json::String(text)) => text.clone(),
        Node::Call(call) if call.name == "_+_" => call.arguments.iter().map(spelling).collect(),
        _ => "\0".to_owned(),
    }
}

/// Whether the loop is over the list at `at`.
fn walks(each: Option<&Loop>, at: &Write) -> bool {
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
fn sketch(draft: &Draft) -> Json {
    match draft {
        Draft::Fixed(value) => value.clone(),
        Draft::Variable(text, _) if reads_only(text, &["element", "name"]) => ELEMENT_NAME.into(),
        Draft::Variable(..) => Json::Null,
        Draft::List(items) => items.iter().map(sketch).collect(),
        Draft::Map(fields) => (fields.iter())
            .map(|(key, field)| match key {
                DraftKey::Fixed(key) => (key.as_str(), sketch(field)),
                DraftKey::Variable(..) => ("*", Json::Null),
            })
            .collect(),
    }
}

fn pointer(parts: &[PointerPart], each: Option<&Loop>) -> Write {
    const INDEX: &str = "\u{1}";
    let text = |part: &PointerPart| match part {
        PointerPart::Fixed(text) => text.clone(),
        PointerPart::Variable(text) if reads_only(text, &["elementIndex"]) => INDEX.to_owned(),
        PointerPart::Variable(_) => "\0".to_owned(),
    };
    let whole: String = parts.iter().map(text).collect();
    written_by(&whole, |at, segment| segment == INDEX && walks(each, at))
}

/// What a JSON pointer may write. From a segment that is not plain on, that is all of its parent.
fn written_by(pointer: &str, is_element: impl Fn(&Write, &str) -> bool) -> Write {
    let mut at = Write::default();
    let mut segments = pointer
        .strip_prefix('/')
        .into_iter()
        .flat_map(|rest| rest.split('/'))
        .peekable();
    while let Some(segment) = segments.next() {
        if is_element(&at, segment) && segments.peek().is_some() {
            at = at.and(Step::Each);
        } else if segment == "-"
            || segment.parse::<i64>().is_ok()
            || segment.contains(char::is_control)
        {
            break;
        } else {
            at = at.key(&segment.replace("~1", "/").replace("~0", "~"));
        }
    }
    at
}

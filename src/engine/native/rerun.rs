//! Shows that a MutatingPolicy may run natively: the API server would write what the engine writes,
//! and a second run would change nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use quick_cache::sync::Cache;
use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use super::symbolic::{ERROR, Formula, Found, POSITION, Symbol, SymbolicEvaluator};
use super::writable::{self, FieldType, Kind};
use super::writes::WriteStep;
use crate::expr::cel::{Fold, Node};
use crate::k8s::pod_controllers::{CONTAINER_LISTS, pod_path};
use crate::k8s::pointer::unescape;
use crate::policy::{CelMutation, PatchType, Program, Rule, is_in_pod_template};

const COMPUTED_PATCH: &str = "the request decides which fields it patches";
const MERGES: &str = "it merges a list, or a map that is computed";
/// A computed value for one of these is a map, whose keys are not known.
#[rustfmt::skip]
const MAPS: [&str; 9] = [
    "metadata", "spec", "labels", "annotations", "nodeSelector", "securityContext", "resources", "limits", "requests",
];

/// The places that one patch may set.
#[derive(Default)]
pub(super) struct Places {
    /// The maps that an apply configuration makes where they are missing.
    pub(super) maps: BTreeSet<Vec<WriteStep>>,
    pub(super) values: BTreeSet<Vec<WriteStep>>,
    /// The fields that a JSON patch sets in a kind that lacks them. The API server drops those
    /// from what the engine writes.
    pub(super) unknown: BTreeSet<(&'static str, Vec<WriteStep>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Set(Symbol),
    /// The same, where a list that is there already would be merged.
    SetList(Symbol),
    Remove,
    Insert(Symbol),
    MakeMap,
    /// A loop may have patched any of these containers.
    Visit,
}

type Write = (Vec<WriteStep>, Change);

/// An element of a list, and the containers for each of which it is repeated.
type Item = (Symbol, Option<Symbol>);

type Checked = Found<Arc<[Places]>>;

/// Every change to any policy has all of them translated anew, several times.
static RECENT: LazyLock<Cache<[u8; 32], Checked>> = LazyLock::new(|| Cache::new(1024));

/// The places of each patch.
pub(super) fn check(mutation: &CelMutation, rule: &Rule) -> Checked {
    let Program {
        environment,
        conditions,
    } = &mutation.program;
    let variables = Vec::from_iter((0..).map_while(|position| environment.variable(position)));
    let conditions = Vec::from_iter(conditions.iter().map(|(_, it)| it.as_str()));
    let patches =
        (mutation.patches.iter()).map(|(kind, it)| (*kind == PatchType::Json, it.as_str()));
    let mut kinds = writable::kinds(rule);
    let patches = Vec::from_iter(patches);
    let program = format!("{variables:?} {conditions:?} {patches:?}");
    // The controllers of one rule have the same template.
    if !rule.pod_template.is_empty() && !program.contains("kind") {
        kinds.truncate(1);
    }
    let all = (program, &rule.pod_template, &kinds);
    let key: [u8; 32] = Sha256::digest(format!("{all:?}")).into();
    RECENT.get(&key).unwrap_or_else(|| {
        let found = try_cases(mutation, rule, &kinds).map(Arc::from);
        RECENT.insert(key, found.clone());
        found
    })
}

fn try_cases(mutation: &CelMutation, rule: &Rule, kinds: &[Kind]) -> Found<Vec<Places>> {
    let mut run = Run {
        mutation,
        cel: SymbolicEvaluator::new(&mutation.program.environment),
        template: (rule.pod_template.iter().cloned().map(WriteStep::Key)).collect(),
        kind: None,
        root: FieldType::Any,
        places: (mutation.patches.iter().map(|_| Places::default())).collect(),
        writes: Vec::new(),
        followed: None,
        version: 0,
    };
    for &(kind, root) in kinds {
        (run.kind, run.root) = (kind, root);
        run.case()?;
        while run.cel.next_case() {
            run.case()?;
        }
    }
    match (run.places.iter()).all(|it| it.maps.is_disjoint(&it.values)) {
        true => Ok(run.places),
        false => Err(MERGES.into()),
    }
}

struct Run<'a> {
    mutation: &'a CelMutation,
    cel: SymbolicEvaluator<'a>,
    template: Vec<WriteStep>,
    /// The kind that is being tried, if it is built in, and its fields.
    kind: Option<&'static str>,
    root: FieldType,
    places: Vec<Places>,
    /// Those of the patch that is being evaluated.
    writes: Vec<Write>,
    /// A case follows one container only, since a patch of one does not bear on another.
    followed: Option<Symbol>,
    version: usize,
}

impl Run<'_> {
    fn case(&mut self) -> Found<()> {
        self.followed = None;
        self.kind.inspect(|kind| self.cel.assume_kind(kind));
        (self.cel.object, self.version) = (SymbolicEvaluator::SENT, 0);
        let by_engine = self.patches(false)?;
        let has_erred = self.cel.has_erred;
        (self.cel.object, self.version) = (SymbolicEvaluator::SENT, 0);
        if self.patches(true)? != by_engine {
            return Err("one of its mutations changes a variable or condition of the next".into());
        }
        match self.patches(false)?.is_empty() && (has_erred || !self.cel.has_erred) {
            true => Ok(()),
            false => Err("it reads what it writes, so a second run could change more".into()),
        }
    }

    /// The writes that change something. The engine evaluates conditions and variables once, and
    /// the API server anew for each patch.
    fn patches(&mut self, is_native: bool) -> Found<Vec<Write>> {
        let (mutation, mut changes) = (self.mutation, Vec::new());
        self.cel.has_erred = false;
        for (position, (kind, patch)) in mutation.patches.iter().enumerate() {
            if is_native || position == 0 {
                self.cel.variables.clear();
                if !self.conditions_hold()? {
                    break;
                }
            }
            self.version += 1;
            match kind {
                PatchType::Json => self.operations(patch.tree())?,
                PatchType::ApplyConfiguration => {
                    self.configuration(patch.tree(), &self.template.clone())?;
                }
            }
            for (path, change) in std::mem::take(&mut self.writes) {
                let is_kept = self.note(position, *kind, &path, change)?;
                let before = self.cel.object;
                if is_kept || !is_native {
                    self.cel.object = self.write(before, &path, change)?;
                }
                if is_kept && self.cel.object != before && change != Change::Visit {
                    changes.push((path, change));
                }
            }
        }
        Ok(changes)
    }

    /// Adds a write to the places of its patch. False if the API server would drop it.
    fn note(
        &mut self,
        patch: usize,
        kind: PatchType,
        path: &[WriteStep],
        change: Change,
    ) -> Found<bool> {
        let field = self.root.at(path);
        let fits = match (field, change) {
            (Some(field), Change::Set(value) | Change::SetList(value)) => {
                self.fits(value, field)?
            }
            (Some(list), Change::Insert(item)) => match list.child(&WriteStep::Each) {
                Some(element) => self.fits(item, element)?,
                None => false,
            },
            (field, _) => field.is_some() || change == Change::Visit,
        };
        let places = self.places.get_mut(patch).ok_or(COMPUTED_PATCH)?;
        let is_droppable = kind == PatchType::Json
            && self.template.is_empty()
            && matches!(
                (field, self.root, change),
                (None, FieldType::Struct(_), Change::Set(_))
            )
            && !path.contains(&WriteStep::Each);
        match (self.kind, change) {
            (Some(kind), _) if is_droppable => places.unknown.insert((kind, path.to_vec())),
            _ if !fits => return Err("it may write a field that the kind does not have".into()),
            (_, Change::MakeMap) => places.maps.insert(path.to_vec()),
            (_, Change::Set(_) | Change::SetList(_)) => places.values.insert(path.to_vec()),
            _ => false,
        };
        Ok(fits)
    }

    /// Whether every key that the policy spells out in `value` is a field.
    fn fits(&mut self, value: Symbol, field: FieldType) -> Found<bool> {
        self.cel.spend()?;
        let parts = match &*self.cel.formula(value) {
            Formula::Map(_, fields) => Vec::from_iter(
                (fields.iter()).filter_map(|(key, it)| Some((WriteStep::Key(key.clone()), (*it)?))),
            ),
            Formula::List(items) => Vec::from_iter(items.iter().map(|it| (WriteStep::Each, *it))),
            _ => Vec::new(),
        };
        for (step, part) in parts {
            if !(field.child(&step)).map_or(Ok(false), |inner| self.fits(part, inner))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn conditions_hold(&mut self) -> Found<bool> {
        for (_, condition) in &self.mutation.program.conditions {
            if !self.cel.holds(condition.tree())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn items(&mut self, node: &Node) -> Found<Vec<Item>> {
        match node {
            Node::Conditional(operands) => {
                let [test, then, otherwise] = &**operands;
                let holds = self.cel.holds(test)?;
                self.items(if holds { then } else { otherwise })
            }
            Node::Call(call) if matches!(call.name, "_+_" | "dyn") => {
                let parts = call.arguments.iter().map(|part| self.items(part));
                Ok(parts.collect::<Found<Vec<_>>>()?.concat())
            }
            Node::Loop(each) if matches!(each.fold, Fold::List | Fold::Filter) => {
                let mut items = Vec::new();
                let (test, step) = match each.fold {
                    Fold::Filter => (Some(&each.step), None),
                    _ => (each.filter.as_ref(), Some(&each.step)),
                };
                for (item, list) in self.items(&each.range)? {
                    let test = test.map(|it| self.cel.with_local(item, it)).transpose()?;
                    if test.is_none_or(|test| self.cel.decide(test)) {
                        let made = step.map_or(Ok(item), |it| self.cel.with_local(item, it))?;
                        items.push((made, list));
                    }
                }
                Ok(items)
            }
            _ => {
                let list = self.cel.value(node)?;
                if let Formula::List(items) = &*self.cel.formula(list) {
                    return Ok(items.iter().map(|item| (*item, None)).collect());
                }
                if list == self.cel.apply(ERROR, &[]) {
                    return Ok(Vec::new());
                }
                // Only in these kinds are the names of containers sure to differ.
                let has_pods = self.kind.and_then(pod_path).is_some();
                let containers = self.cel.containers(list).filter(|_| has_pods);
                let (list, element) = containers.ok_or(COMPUTED_PATCH)?;
                self.writes.push((self.path(list)?, Change::Visit));
                let choice = self.cel.apply("followed", &[list]);
                if self.followed.is_none() && self.cel.decide(choice) {
                    self.followed = Some(list);
                }
                let is_followed = self.followed == Some(list);
                Ok(Vec::from_iter(is_followed.then_some((element, Some(list)))))
            }
        }
    }

    fn path(&self, list: Symbol) -> Found<Vec<WriteStep>> {
        let keys = self.cel.path(list).ok_or(COMPUTED_PATCH)?;
        Ok(keys.into_iter().map(WriteStep::Key).collect())
    }

    fn operations(&mut self, node: &Node) -> Found<()> {
        for (operation, list) in self.items(node)? {
            let [op, pointer, value] =
                ["op", "path", "value"].map(|key| self.cel.field(operation, key));
            let pointer = self.pointer(pointer.ok_or(COMPUTED_PATCH)?, list)?;
            let is_placed = self.template.is_empty() || is_in_pod_template(&pointer);
            let rest = (pointer.strip_prefix('/').filter(|_| is_placed)).ok_or(COMPUTED_PATCH)?;
            let is_position = |segment: &str| segment == "-" || segment.parse::<i64>().is_ok();
            let mut segments = Vec::from_iter(rest.split('/'));
            let inserts = segments.pop_if(|last| is_position(last)).is_some();
            let mut path = self.template.clone();
            for segment in segments {
                path.push(match segment {
                    "\0" => WriteStep::Each,
                    _ if is_position(segment) || segment.contains('\0') => {
                        return Err("it patches a list by position".into());
                    }
                    key => WriteStep::Key(unescape(key).to_string()),
                });
            }
            if let Some(list) = list
                && !path.starts_with(&[self.path(list)?, vec![WriteStep::Each]].concat())
            {
                return Err(COMPUTED_PATCH.into());
            }
            let op = op.and_then(|op| self.cel.text(op));
            let change = match (op.as_deref(), value, inserts) {
                (Some("add"), Some(value), true) => Change::Insert(value),
                (Some("add" | "replace"), Some(value), false) => Change::Set(value),
                (Some("remove"), _, false) => Change::Remove,
                _ => return Err("it tests, copies or moves, or patches a list by position".into()),
            };
            self.writes.push((path, change));
        }
        Ok(())
    }

    /// With NUL for the position of the element of `list`.
    fn pointer(&mut self, text: Symbol, list: Option<Symbol>) -> Found<String> {
        self.cel.spend()?;
        match &*self.cel.formula(text) {
            Formula::Scalar(Json::String(text)) if !text.contains('\0') => Ok(text.clone()),
            Formula::Call("_+_" | "string", parts) => {
                parts.iter().map(|it| self.pointer(*it, list)).collect()
            }
            Formula::Call(POSITION, of) if of.first() == list.as_ref() => Ok("\0".to_owned()),
            _ => Err(COMPUTED_PATCH.into()),
        }
    }

    fn configuration(&mut self, node: &Node, path: &[WriteStep]) -> Found<()> {
        let is_containers = matches!(path.last(), Some(WriteStep::Key(key)) if CONTAINER_LISTS.contains(&key.as_str()));
        match node {
            _ if is_containers => {
                for (entry, list) in self.items(node)? {
                    self.container(entry, list.ok_or(MERGES)?, path)?;
                }
            }
            Node::Conditional(operands) => {
                let [test, then, otherwise] = &**operands;
                let holds = self.cel.holds(test)?;
                self.configuration(if holds { then } else { otherwise }, path)?;
            }
            Node::Map(entries) => {
                self.make_map(path);
                for (key, field, _) in entries {
                    let key = self.cel.value(key)?;
                    let key = self.cel.text(key).ok_or(COMPUTED_PATCH)?;
                    self.configuration(field, &child(path, key))?;
                }
            }
            _ => {
                let value = self.cel.value(node)?;
                self.merge(value, path)?;
            }
        }
        Ok(())
    }

    /// An entry that names the container for which it was made.
    fn container(&mut self, entry: Symbol, list: Symbol, path: &[WriteStep]) -> Found<()> {
        let (_, element) = self.cel.containers(list).ok_or(MERGES)?;
        let (formula, name) = (self.cel.formula(entry), self.cel.field(element, "name"));
        match &*formula {
            Formula::Map(None, fields)
                if fields.get("name") == Some(&name) && self.path(list)? == path =>
            {
                let mut fields = fields.clone();
                fields.remove("name");
                self.merge_fields(&fields, &[path, &[WriteStep::Each]].concat())
            }
            _ => Err(MERGES.into()),
        }
    }

    fn make_map(&mut self, path: &[WriteStep]) {
        if path != self.template {
            self.writes.push((path.to_vec(), Change::MakeMap));
        }
    }

    fn merge_fields(
        &mut self,
        fields: &BTreeMap<String, Option<Symbol>>,
        path: &[WriteStep],
    ) -> Found<()> {
        (fields.iter())
            .try_for_each(|(key, it)| self.merge(it.ok_or(MERGES)?, &child(path, key.clone())))
    }

    fn merge(&mut self, value: Symbol, path: &[WriteStep]) -> Found<()> {
        self.cel.spend()?;
        let is_map = path == self.template
            || matches!(path.last(), Some(WriteStep::Key(key)) if MAPS.contains(&key.as_str()));
        let is_list = |it: &Symbol| matches!(*self.cel.formula(*it), Formula::List(_));
        let change = match &*self.cel.formula(value) {
            Formula::Map(None, fields) => {
                self.make_map(path);
                return self.merge_fields(fields, path);
            }
            Formula::Scalar(Json::Null) => return Err("its patch removes a field".into()),
            Formula::Call("map" | "filter", _) => return Err(MERGES.into()),
            Formula::Call("_+_", parts) if parts.iter().any(is_list) => return Err(MERGES.into()),
            Formula::Scalar(_) | Formula::Call(..) if !is_map => Change::Set(value),
            Formula::List(_) => Change::SetList(value),
            _ => return Err(MERGES.into()),
        };
        self.writes.push((path.to_vec(), change));
        Ok(())
    }

    /// What `holder` becomes.
    fn write(&mut self, holder: Symbol, path: &[WriteStep], change: Change) -> Found {
        self.cel.spend()?;
        let (key, rest) = match (path.split_first(), change) {
            (Some((WriteStep::Key(key), rest)), _) => (key, rest),
            (None, Change::Insert(item)) => {
                return Ok(self.cel.symbol(Formula::Grown(holder, item)));
            }
            (Some((WriteStep::Each, rest)), _) => {
                return self.write_container(holder, rest, change);
            }
            (None, Change::Visit) => return self.write_container(holder, path, change),
            _ => return Err(COMPUTED_PATCH.into()),
        };
        let old = self.cel.field(holder, key);
        let mut is_there = || {
            let has = self.cel.has(holder, key);
            self.cel.decide(has)
        };
        let new = match (rest, change) {
            ([], Change::SetList(list)) if old != Some(list) && is_there() => {
                return Err(MERGES.into());
            }
            ([], Change::Set(value) | Change::SetList(value)) => Some(value),
            ([], Change::MakeMap) if is_there() => old,
            ([], Change::MakeMap) => Some(self.cel.symbol(Formula::Map(None, BTreeMap::new()))),
            _ => match old.filter(|_| !self.cel.lacks(holder, key)) {
                Some(_) if rest.is_empty() && change == Change::Remove => None,
                Some(old) => Some(self.write(old, rest, change)?),
                None => {
                    self.cel.has_erred = true;
                    old
                }
            },
        };
        if new == old {
            return Ok(holder);
        }
        let (base, mut fields) = match &*self.cel.formula(holder) {
            Formula::Map(base, fields) => (*base, fields.clone()),
            _ => (Some(holder), BTreeMap::new()),
        };
        fields.insert(key.clone(), new);
        Ok(self.cel.symbol(Formula::Map(base, fields)))
    }

    /// `path` leads on from one of the containers.
    fn write_container(&mut self, holder: Symbol, path: &[WriteStep], change: Change) -> Found {
        let (list, mut element) = self.cel.containers(holder).ok_or(COMPUTED_PATCH)?;
        if change != Change::Visit {
            element = self.write(element, path, change)?;
        }
        let version = self.version;
        Ok(self.cel.symbol(Formula::Containers {
            list,
            element,
            version,
        }))
    }
}

fn child(path: &[WriteStep], key: String) -> Vec<WriteStep> {
    [path, &[WriteStep::Key(key)]].concat()
}

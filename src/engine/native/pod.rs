//! Where an object keeps its Pod, and tests on fields of it that are cheap where those are unset.

use super::code::{Code, call, code};
use super::logic::Test;
use super::reads::FieldPath;
use super::schema::carries_own_kind;
use super::scope::{Scope, request_text};
use super::value::{ANY, LIST, MAP, NULL, Value};
use crate::k8s::pod_controllers::{CONTAINER_LISTS, POD_CONTROLLERS, pod_path};
use crate::policy::KindSelector;

type PodPath = Option<&'static [&'static str]>;

impl Scope<'_> {
    /// The Pod or Pod template in `object`, or null. `otherwise` gives its path in a kind that is
    /// neither a Pod nor a controller.
    pub(super) fn pod_in(&self, object: &Value, otherwise: fn(&str) -> PodPath) -> Value {
        self.by_pod_path(otherwise, |path| value_at(object, path))
    }

    /// The same, in words that a rule shares with its copies for the built-in controllers.
    pub(super) fn shared_pod_in(&self, object: &Value, otherwise: fn(&str) -> PodPath) -> Value {
        let own = self.pod_in(object, otherwise);
        if self
            .object_kinds()
            .into_iter()
            .any(|kind| pod_path(kind).is_none())
        {
            return own;
        }
        let mut shared = self.by_kind(built_in_kinds(), otherwise, |path| value_at(object, path));
        shared.paths = own.paths;
        shared
    }

    /// What `at` makes of the path to the Pod in the request's kind.
    pub(super) fn by_pod_path(
        &self,
        otherwise: fn(&str) -> PodPath,
        at: impl Fn(Option<&[&str]>) -> Value,
    ) -> Value {
        self.by_kind(self.object_kinds(), otherwise, at)
    }

    fn by_kind(
        &self,
        kinds: Vec<&str>,
        otherwise: fn(&str) -> PodPath,
        at: impl Fn(Option<&[&str]>) -> Value,
    ) -> Value {
        let of_rule = self.rule.iter().flat_map(|rule| &rule.pod_template);
        let of_rule = Vec::from_iter(of_rule.map(String::as_str));
        let mut groups: Vec<(Option<&[&str]>, Vec<&str>)> = Vec::new();
        for kind in kinds {
            let path = match pod_path(kind) {
                None if of_rule.is_empty() => otherwise(kind),
                None => Some(of_rule.as_slice()),
                built_in => built_in,
            };
            push_to(&mut groups, path, kind);
        }
        let mut groups = groups.into_iter();
        let first = at(groups.next().and_then(|(path, _)| path));
        groups.fold(first, |rest, (path, kinds)| {
            let is_own = request_text(&["kind", "kind"]).is_among(kinds);
            Value::choose(&is_own, &at(path), &rest)
        })
    }

    /// The kinds that the object may have. If it may have any, the first stands for those not listed.
    fn object_kinds(&self) -> Vec<&str> {
        let selectors = || self.rule.iter().flat_map(|rule| rule.matches.kinds());
        let names_object =
            |it: &KindSelector| it.kind.is_literal() && carries_own_kind(it.subresource.as_str());
        if selectors().all(names_object) {
            return selectors().map(|it| it.kind.as_str()).collect();
        }
        [vec!["", "PodTemplate"], built_in_kinds()].concat()
    }
}

fn built_in_kinds() -> Vec<&'static str> {
    let controllers = POD_CONTROLLERS.iter().map(|it| it.kind);
    controllers.chain(["Pod"]).collect()
}

fn value_at(object: &Value, path: Option<&[&str]>) -> Value {
    match path {
        Some(path) => (path.iter()).fold(object.clone(), |map, key| map.select(key)),
        None => Value::null(),
    }
}

/// Whether `test` holds for one of the lists of containers in the map `spec`, given its name and it.
pub(super) fn any_container_list(spec: &Value, test: impl FnOnce(&Code, &Value) -> Test) -> Test {
    Code::list(CONTAINER_LISTS.map(Code::string)).any(|name| {
        let list = container_list(spec, name);
        name.is("in", &spec.code) & list.is(LIST) & test(name, &list)
    })
}

/// An error where `spec` lacks it.
pub(super) fn container_list(spec: &Value, name: &Code) -> Value {
    let mut list = Value::new(code!("{}[{name}]", spec.code), ANY);
    list.paths = FieldPath::union(&CONTAINER_LISTS.map(|it| spec.field(it)));
    list
}

/// The field at a dotted path of fixed names. Its code is an error where it is missing.
pub(super) fn field_at(map: &Value, path: &str) -> Value {
    let mut field = Value::new(code!("{}.{path}", map.code), ANY);
    let below = |start: &FieldPath| path.split('.').fold(start.clone(), |at, key| at.child(key));
    field.paths = map.paths.iter().map(below).collect();
    field
}

/// Whether the map has a field at one of these paths of which `test` holds, given what goes with
/// the path. Each map on the way is looked for once, and fields that are tested alike share a loop.
pub(super) fn any_field<T: Clone + PartialEq>(
    map: &Value,
    fields: &[(&str, T)],
    test: &dyn Fn(&T, &Value) -> Test,
) -> Test {
    let mut by_key: Vec<(&str, Vec<(&str, T)>)> = Vec::new();
    for (path, each) in fields {
        let (key, rest) = path.split_once('.').unwrap_or((path, ""));
        push_to(&mut by_key, key, (rest, each.clone()));
    }
    let mut alike = Vec::new();
    (by_key.into_iter()).for_each(|(key, inside)| push_to(&mut alike, inside, key));
    Test::any(alike.into_iter().map(|(inside, keys)| {
        let (own, below): (Vec<_>, Vec<_>) = inside.into_iter().partition(|it| it.0.is_empty());
        let holds = |field: &Value| {
            Test::any(own.iter().map(|(_, each)| test(each, field)))
                | field.is(MAP) & any_field(field, &below, test)
        };
        if let [key] = keys.as_slice() {
            let field = field_at(map, key);
            return call!("has({})", field.code) & holds(&field);
        }
        Code::list(keys.into_iter().map(Code::string)).any(|key| {
            key.is("in", &map.code) & holds(&Value::new(code!("{}[{key}]", map.code), ANY))
        })
    }))
}

/// Whether the map has a field at `path` of which `test` holds.
pub(super) fn has_field(map: &Value, path: &str, test: impl Fn(&Value) -> Test) -> Test {
    any_field(map, &[(path, ())], &|(), field| test(field))
}

/// Whether the map has a field at `path` that is not null.
pub(super) fn is_set(map: &Value, path: &str) -> Test {
    has_field(map, path, |field| !field.is(NULL))
}

/// Groups stay in the order of their first items.
fn push_to<K: PartialEq, T>(groups: &mut Vec<(K, Vec<T>)>, key: K, item: T) {
    match groups.iter_mut().find(|(known, _)| *known == key) {
        Some((_, items)) => items.push(item),
        None => groups.push((key, vec![item])),
    }
}

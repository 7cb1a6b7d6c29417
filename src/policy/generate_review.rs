//! The checks of generate rules that need more than the document: its old form, or discovery.

use serde_json::Value;

use super::generate::split_kind;
use super::reader::Node;
use super::variables::has_variable;
use super::{Diagnostic, Key};
use crate::k8s::pointer::{items, text};

const IMMUTABLE: &str =
    "changes of immutable fields of a rule spec in a generate rule is disallowed";
const REPLACE: &str = "remove the rule and add it anew, after setting \
                       orphanDownstreamOnPolicyDelete if its objects are to stay";
const STALE: &str = "no synchronization will be performed to the old target resource upon policy \
                     updates: changes in the generate rule pattern could result in stale targets";
/// What names a rule's downstreams and their sources.
const IDENTITY: [&str; 6] = [
    "apiVersion",
    "kind",
    "name",
    "namespace",
    "clone",
    "cloneList",
];

/// Whether a kind is namespaced, as discovery has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KindScope {
    Namespaced,
    Cluster,
    /// The cluster has no such kind.
    Unknown,
}

fn rules(document: &Value) -> impl Iterator<Item = Node<'_>> {
    let list = Node::root(document).child("spec.rules", &Value::Null);
    let all = items(document, "/spec/rules").iter().enumerate();
    all.map(move |(index, rule)| list.item(index, rule))
}

fn generating(document: &Value) -> impl Iterator<Item = Node<'_>> {
    rules(document).filter(|rule| rule.filled("generate").is_some())
}

fn diagnostic(key: &Key, rule: &Node, field: String, message: String) -> Diagnostic {
    Diagnostic {
        policy: key.clone(),
        rule: Some(text(rule.value, "/name").to_owned()),
        field,
        message,
    }
}

/// The problems and the warnings of replacing `old` by `new`.
pub(crate) fn check_update(key: &Key, new: &Value, old: &Value) -> [Vec<Diagnostic>; 2] {
    let (mut problems, mut warnings) = (Vec::new(), Vec::new());
    let synchronizes =
        |rule: Node| rule.value.pointer("/generate/synchronize") == Some(&true.into());
    let fixed: &[&str] = match generating(old).any(synchronizes) {
        true => &["name", "match", "exclude", "context", "preconditions"],
        false => &["name", "exclude", "context", "preconditions"],
    };

    for before in generating(old) {
        let is_renamed = |rule: &Node| {
            identity(rule) == identity(&before) && !rules(old).any(|it| is_named(&it, rule))
        };
        let after = generating(new).find(|rule| is_named(rule, &before));
        match after.or_else(|| generating(new).find(is_renamed)) {
            Some(after) if identity(&after) == identity(&before) => {
                let at = |rule: &Node, field: &str| rule.value.get(field).and_then(as_meant);
                for field in fixed.iter().filter(|it| at(&before, it) != at(&after, it)) {
                    let message = format!("{IMMUTABLE}; {REPLACE}");
                    problems.push(diagnostic(key, &after, after.path_to(field), message));
                }
            }
            // Its old downstreams are no longer its own, so nothing ties it to their triggers.
            _ => {
                let field = before.path_to("generate");
                warnings.push(diagnostic(key, &before, field, STALE.to_owned()));
            }
        }
    }
    [problems, warnings]
}

fn is_named(rule: &Node, other: &Node) -> bool {
    rule.value.get("name") == other.value.get("name")
}

fn identity(rule: &Node) -> [Option<Value>; 6] {
    IDENTITY.map(|field| as_meant(rule.value.get("generate")?.get(field)?))
}

/// Without the empty values that tools write for unset fields, and the default that a CRD adds.
fn as_meant(value: &Value) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::String(text) if text.is_empty() => None,
        Value::Array(all) if all.is_empty() => None,
        Value::Array(all) => Some(all.iter().map(as_meant).collect()),
        Value::Object(fields) => {
            let kept = (fields.iter())
                .filter(|(key, field)| *key != "method" || *field != "GET")
                .filter_map(|(key, field)| Some((key.clone(), as_meant(field)?)));
            let kept = serde_json::Map::from_iter(kept);
            (!kept.is_empty()).then(|| kept.into())
        }
        other => Some(other.clone()),
    }
}

/// The namespaces that do not fit their kinds. `scope_of` takes an `apiVersion` and a kind, and
/// gives `None` if it cannot tell.
pub(crate) fn check_scopes(
    key: &Key,
    document: &Value,
    scope_of: &dyn Fn(&str, &str) -> Option<KindScope>,
) -> Vec<Diagnostic> {
    let scope_of = |(api_version, kind): (&str, &str)| {
        let is_written = |text: &str| !text.is_empty() && !has_variable(text);
        (is_written(api_version) && is_written(kind)).then(|| scope_of(api_version, kind))?
    };
    let mut problems = Vec::new();
    for rule in generating(document) {
        let Some(generate) = rule.get("generate") else {
            continue;
        };
        let list = generate.child("foreach", &Value::Null);
        let entries = items(generate.value, "/foreach").iter().enumerate();
        for pattern in (entries.map(|(index, it)| list.item(index, it))).chain([generate.clone()]) {
            let found = misplaced(&pattern, &scope_of).into_iter();
            problems.extend(found.map(|(field, cause)| diagnostic(key, &rule, field, cause)));
        }
    }
    problems
}

/// Each field at fault, with the cause.
fn misplaced(
    pattern: &Node,
    scope_of: &dyn Fn((&str, &str)) -> Option<KindScope>,
) -> Vec<(String, String)> {
    let check = |parent: &Node, kind: &str, scope| {
        let cause = match (scope, parent.filled("namespace")) {
            (KindScope::Namespaced, None) => format!("the kind {kind} needs a `namespace`"),
            (KindScope::Unknown, None) => format!(
                "the cluster has no kind {kind}, so it is taken to need a `namespace`; install its definition first"
            ),
            (KindScope::Cluster, Some(_)) => {
                format!("the kind {kind} is cluster-wide, and takes no `namespace`")
            }
            _ => return None,
        };
        Some((parent.path_to("namespace"), cause))
    };
    let Some(list) = pattern.filled("cloneList") else {
        let kind = text(pattern.value, "/kind");
        let scope = scope_of((text(pattern.value, "/apiVersion"), kind));
        let places = [Some(pattern.clone()), pattern.filled("clone")];
        return Vec::from_iter(
            places
                .iter()
                .filter_map(|it| check(it.as_ref()?, kind, scope?)),
        );
    };
    let kinds = items(list.value, "/kinds").iter().filter_map(Value::as_str);
    let kinds = Vec::from_iter(kinds.filter_map(|it| Some((it, scope_of(split_kind(it))?))));
    let Some(&(kind, scope)) = kinds.first() else {
        return Vec::new();
    };
    if (kinds.iter()).any(|it| (it.1 == KindScope::Cluster) != (scope == KindScope::Cluster)) {
        let cause = "namespaced and cluster-wide kinds cannot be mixed; give each a rule";
        return vec![(list.path_to("kinds"), cause.to_owned())];
    }
    let downstreams = check(pattern, kind, scope).filter(|_| scope != KindScope::Cluster);
    Vec::from_iter(check(&list, kind, scope).into_iter().chain(downstreams))
}

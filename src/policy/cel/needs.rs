//! What the expressions of a background rule need: parts of the request, and rights.

use std::collections::HashSet;

use serde_json::Value;

use super::Program;
use crate::expr::cel::{Call, Expression, Fold, Global, Node};
use crate::k8s::kinds::{group_version, kind_of};
use crate::policy::background::{Background, BackgroundAccess};
use crate::policy::reader::Node as Place;

/// The start of the name of each function whose result its arguments do not settle.
const OUTSIDE: [&str; 6] = [
    "image.",
    "resource.",
    "http.",
    "globalContext.",
    "time.now",
    "random",
];

pub(super) struct Needs<'p> {
    program: &'p Program,
    /// The policy's.
    namespace: Option<&'p str>,
    /// The variables that were followed for what they read, and for the objects that they give.
    followed: [HashSet<usize>; 2],
    /// The place that is being examined.
    pub(super) field: String,
    /// `request.oldObject`, as opposed to `oldObject`.
    pub(super) reads_old_request: bool,
    /// Whether a value can depend on anything but `object`.
    pub(super) looks_beyond_object: bool,
    pub(super) found: Background,
}

impl<'p> Needs<'p> {
    pub(super) fn new(program: &'p Program, namespace: Option<&'p str>) -> Self {
        Self {
            program,
            namespace,
            followed: Default::default(),
            field: String::new(),
            reads_old_request: false,
            looks_beyond_object: false,
            found: Background::default(),
        }
    }

    pub(super) fn of_named<T>(&mut self, spec: &Place, key: &str, all: &'p [(T, Expression)]) {
        for (index, (_, expression)) in all.iter().enumerate() {
            self.field = spec.path_to(&format!("{key}[{index}]"));
            self.of(expression);
        }
    }

    /// Gives the calls that `expression` makes, with those of variables that it is the first to use.
    pub(super) fn of(&mut self, expression: &'p Expression) -> Vec<&'p Call> {
        let (mut unseen, mut calls) = (vec![expression.tree()], Vec::new());
        while let Some(node) = unseen.pop() {
            self.looks_beyond_object |= match node {
                Node::Global(name) => !matches!(name, Global::Object | Global::Exceptions),
                Node::Call(call) => OUTSIDE.iter().any(|it| call.name.starts_with(it)),
                _ => request_field(node).is_some(),
            };
            match (node, request_field(node)) {
                (_, Some(field)) => {
                    self.found.reads_user |= field == "userInfo";
                    self.reads_old_request |= field == "oldObject";
                    continue;
                }
                (Node::Global(Global::Request), _) => {
                    (self.found.reads_user, self.reads_old_request) = (true, true);
                }
                (Node::Global(Global::OldObject), _) => self.found.reads_old_object = true,
                (Node::Variable(position), _) if self.followed[0].insert(*position) => {
                    unseen.extend(self.program.environment.variable(*position));
                }
                (Node::Call(call), _) => {
                    let verb = if call.name == "resource.Get" {
                        "get"
                    } else {
                        "list"
                    };
                    // A namespaced policy has no such argument, and `access` knows its namespace.
                    let namespace = call.arguments.get(2).and_then(literal);
                    self.access(looked_up(call), "", namespace, &[verb]);
                    calls.push(&**call);
                }
                _ => {}
            }
            unseen.extend(node.operands());
        }
        self.found.reads_old_object |= self.reads_old_request;
        calls
    }

    /// Notes `verbs` on the kinds of the objects that `node` gives, where those are spelt out.
    pub(super) fn of_objects(
        &mut self,
        node: &'p Node,
        namespace: Option<&str>,
        verbs: &[&'static str],
    ) {
        self.followed[1].clear();
        let mut unseen = vec![node];
        while let Some(node) = unseen.pop() {
            match node {
                Node::Constant(value) => {
                    for object in value
                        .as_array()
                        .map_or(std::slice::from_ref(value), Vec::as_slice)
                    {
                        let field = |key| object.get(key).and_then(Value::as_str);
                        self.access(field("apiVersion").zip(field("kind")), "", namespace, verbs);
                    }
                }
                Node::Map(entries) => {
                    let field = |name| {
                        let entry = entries.iter().find(|(key, ..)| literal(key) == Some(name));
                        literal(&entry?.1)
                    };
                    self.access(field("apiVersion").zip(field("kind")), "", namespace, verbs);
                }
                Node::Variable(position) if self.followed[1].insert(*position) => {
                    unseen.extend(self.program.environment.variable(*position));
                }
                Node::Call(call) if matches!(call.name, "dyn" | "_+_") => {
                    unseen.extend(&call.arguments)
                }
                Node::Call(call) => self.access(looked_up(call), "", namespace, verbs),
                Node::Select(list, field, _) if &**field == "items" => unseen.push(list),
                Node::Loop(each) if each.fold == Fold::Filter => unseen.push(&each.range),
                Node::Loop(each) if each.fold == Fold::List => unseen.push(&each.step),
                Node::List(_) | Node::Fallback { .. } => unseen.extend(node.operands()),
                Node::Conditional(_) | Node::Bind(_) => {
                    unseen.extend(node.operands().into_iter().skip(1))
                }
                _ => {}
            }
        }
    }

    /// `kind` is an API version and a kind.
    pub(super) fn access(
        &mut self,
        kind: Option<(&str, &str)>,
        subresource: &str,
        namespace: Option<&str>,
        verbs: &[&'static str],
    ) {
        let Some((api_version, kind)) = kind else {
            return;
        };
        let namespace = self.namespace.or(namespace).filter(|it| !it.is_empty());
        let access = BackgroundAccess {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            subresource: subresource.to_owned(),
            namespace: namespace.map(str::to_owned),
            verbs: verbs.to_vec(),
            field: self.field.clone(),
        };
        if !self.found.access.contains(&access) {
            self.found.access.push(access);
        }
    }
}

/// A string that is written out.
pub(super) fn literal(node: &Node) -> Option<&str> {
    match node {
        Node::Constant(value) => value.as_str(),
        Node::Call(call) if matches!(call.name, "dyn" | "string") => {
            literal(call.arguments.first()?)
        }
        _ => None,
    }
}

/// The API version and kind that a call reads. Only discovery knows the kind of a custom resource.
fn looked_up(call: &Call) -> Option<(&str, &str)> {
    let ("resource.Get" | "resource.List", [version, resource, ..]) = (call.name, &*call.arguments)
    else {
        return None;
    };
    let version = literal(version)?;
    Some((
        version,
        kind_of(group_version(version).0, literal(resource)?)?,
    ))
}

fn request_field(node: &Node) -> Option<&str> {
    let (operand, field) = match node {
        Node::Select(operand, field, _) => (&**operand, &**field),
        Node::Index(operands, _) => (operands.first()?, literal(operands.last()?)?),
        _ => return None,
    };
    matches!(operand, Node::Global(Global::Request)).then_some(field)
}

//! Writes a compiled expression as text again, for an explanation.

use super::Environment;
use super::tree::{Access, Call, Loop, Node};
use crate::k8s::json::unquoted;

const MAX_PATHS: usize = 8;

/// The path to a value, as an explanation shows it.
#[derive(Clone, Default)]
pub(super) struct ValuePath {
    pub(super) text: String,
    /// The variable and the fields that lead to it. Empty if the value is computed.
    pub(super) keys: Vec<String>,
}

impl ValuePath {
    fn computed(text: String) -> Self {
        Self {
            text,
            keys: Vec::new(),
        }
    }

    pub(super) fn in_object(mut keys: Vec<String>) -> Self {
        let step = |key: &String| match key.parse::<usize>() {
            Ok(index) => format!("[{index}]"),
            Err(_) => format!(".{key}"),
        };
        let text = format!("object{}", String::from_iter(keys.iter().map(step)));
        keys.insert(0, "object".to_owned());
        Self { text, keys }
    }

    fn child(&self, suffix: &str, key: &str) -> Self {
        let mut keys = self.keys.clone();
        keys.extend((!keys.is_empty()).then(|| key.to_owned()));
        Self {
            text: format!("{}{suffix}", self.text),
            keys,
        }
    }

    /// The places of the key and the value of one member. A key is data, so it is not quoted.
    pub(super) fn iteration(&self, index: usize, is_list: bool) -> [Self; 2] {
        if is_list {
            let item = self.child(&format!("[{index}]"), &index.to_string());
            return [Self::computed(index.to_string()), item];
        }
        ["keys", "values"].map(|part| self.child(&format!(".{part}()[{index}]"), ""))
    }
}

pub(super) struct Printer<'a> {
    environment: &'a Environment,
    /// The macros' variables, outermost first.
    locals: Vec<ValuePath>,
    /// How many of them have a value. The others are bound within what is being printed.
    bound: usize,
    /// The complete paths printed so far whose values can be read for the explanation.
    pub(super) paths: Vec<(&'a Node, ValuePath)>,
}

impl<'a> Printer<'a> {
    pub(super) fn new(environment: &'a Environment, locals: &[ValuePath]) -> Self {
        Self {
            environment,
            locals: locals.to_vec(),
            bound: locals.len(),
            paths: Vec::new(),
        }
    }

    pub(super) fn place(&mut self, node: &'a Node) -> ValuePath {
        match node {
            Node::Fallback { operands, .. } => operands.first().and_then(|it| self.path(it)),
            _ => self.path(node),
        }
        .unwrap_or_else(|| ValuePath::computed(self.operand(node)))
    }

    fn path(&self, node: &Node) -> Option<ValuePath> {
        let root = |name: &str| ValuePath {
            text: name.to_owned(),
            keys: vec![name.to_owned()],
        };
        Some(match node {
            Node::Global(global) => root(global.name()),
            Node::Variable(position) => {
                let (name, _) = self.environment.variables.get(*position)?;
                root("variables").child(&format!(".{name}"), name)
            }
            Node::Local(distance) => {
                let position = self.locals.len().checked_sub(distance + 1)?;
                self.locals
                    .get(position)
                    .filter(|_| position < self.bound)?
                    .clone()
            }
            Node::Select(operand, field, _) => {
                self.path(operand)?.child(&format!(".{field}"), field)
            }
            Node::Index(operands, _) => match &**operands {
                [operand, Node::Constant(key)] => {
                    (self.path(operand)?).child(&format!("[{key}]"), &unquoted(key))
                }
                [operand, key] => {
                    let suffix = format!("[{}]", self.path(key)?.text);
                    self.path(operand)?.child(&suffix, "")
                }
            },
            _ => return None,
        })
    }

    pub(super) fn print(&mut self, node: &'a Node) -> String {
        if let Some(place) = self.path(node) {
            let text = match node {
                Node::Select(.., Access::Test) => format!("has({})", place.text),
                _ => place.text.clone(),
            };
            // Inside a macro that is being printed, a local's index is not the evaluator's.
            let can_be_read = self.locals.len() == self.bound || !uses_local(node);
            let is_new = self.paths.iter().all(|(_, known)| known.text != place.text);
            if can_be_read && is_new && self.paths.len() < MAX_PATHS {
                self.paths.push((node, place));
            }
            return text;
        }
        match node {
            Node::Constant(value) => value.to_string(),
            Node::Uint(number) => format!("{number}u"),
            Node::Bytes(bytes) => format!("b\"{}\"", bytes.escape_ascii()),
            Node::Type(kind) => kind.to_string(),
            Node::Local(distance) => {
                let local = self.locals.iter().rev().nth(*distance);
                local.map(|local| local.text.clone()).unwrap_or_default()
            }
            // These are always paths.
            Node::Global(_) | Node::Variable(_) => String::new(),
            Node::Select(operand, field, Access::Test) => {
                format!("has({}.{field})", self.operand(operand))
            }
            Node::Select(operand, field, _) => format!("{}.{field}", self.operand(operand)),
            Node::Index(operands, _) => {
                let [operand, key] = &**operands;
                format!("{}[{}]", self.operand(operand), self.print(key))
            }
            Node::List(items) => format!("[{}]", self.list(items.iter().map(|(item, _)| item))),
            Node::Map(entries) => {
                let entry = |(key, value, _): &'a (Node, Node, bool)| {
                    format!("{}: {}", self.print(key), self.print(value))
                };
                let entries = Vec::from_iter(entries.iter().map(entry));
                format!("{{{}}}", entries.join(", "))
            }
            Node::Logic { decisive, operands } => {
                let [left, right] = operands.each_ref().map(|side| self.operand(side));
                format!("{left} {} {right}", if *decisive { "||" } else { "&&" })
            }
            Node::Conditional(operands) => {
                let [condition, then, otherwise] =
                    operands.each_ref().map(|part| self.operand(part));
                format!("{condition} ? {then} : {otherwise}")
            }
            Node::Fallback { unwrap, operands } => {
                let [subject, fallback] = &**operands;
                let name = if *unwrap { "orValue" } else { "or" };
                format!("{}.{name}({})", self.operand(subject), self.print(fallback))
            }
            Node::Bind(operands) => {
                let [value, body] = &**operands;
                self.with_locals("bind", value, 1, &[body])
            }
            Node::OptMap { flat, operands } => {
                let [subject, body] = &**operands;
                let name = if *flat { "optFlatMap" } else { "optMap" };
                self.with_locals(name, subject, 1, &[body])
            }
            Node::Loop(repeat) => self.repeat(repeat),
            Node::Call(call) => self.call(call),
        }
    }

    fn operand(&mut self, node: &'a Node) -> String {
        let is_infix = match node {
            Node::Call(call) => call.infix().is_some(),
            _ => matches!(node, Node::Logic { .. } | Node::Conditional(_)),
        };
        let text = self.print(node);
        if is_infix { format!("({text})") } else { text }
    }

    fn list(&mut self, nodes: impl Iterator<Item = &'a Node>) -> String {
        Vec::from_iter(nodes.map(|node| self.print(node))).join(", ")
    }

    fn repeat(&mut self, repeat: &'a Loop) -> String {
        let name = repeat.fold.name();
        let body: Vec<&Node> = repeat.filter.iter().chain([&repeat.step]).collect();
        self.with_locals(name, &repeat.range, 1 + usize::from(repeat.pairs), &body)
    }

    /// The names of a macro's variables are not kept, so they become `x0`, `x1` and so on.
    fn with_locals(&mut self, name: &str, of: &'a Node, count: usize, body: &[&'a Node]) -> String {
        let (subject, outer) = (self.operand(of), self.locals.len());
        let names: Vec<String> = (outer..outer + count).map(|n| format!("x{n}")).collect();
        self.locals
            .extend(names.iter().cloned().map(ValuePath::computed));
        let body = self.list(body.iter().copied());
        self.locals.truncate(outer);
        format!("{subject}.{name}({}, {body})", names.join(", "))
    }

    fn call(&mut self, call: &'a Call) -> String {
        match (call.infix(), call.arguments.as_slice()) {
            (Some(sign), [left, right]) => {
                format!("{} {sign} {}", self.operand(left), self.operand(right))
            }
            (_, [only]) if call.name.ends_with('_') => {
                format!("{}{}", call.name.trim_matches('_'), self.operand(only))
            }
            (_, [receiver, rest @ ..]) if call.is_method() => {
                let receiver = self.operand(receiver);
                format!("{receiver}.{}({})", call.name, self.list(rest.iter()))
            }
            (_, []) if call.name.starts_with('@') => call.name.replace('@', ""),
            (_, all) => format!("{}({})", call.name, self.list(all.iter())),
        }
    }
}

/// Whether the path `node` mentions a macro's variable.
fn uses_local(node: &Node) -> bool {
    match node {
        Node::Select(operand, ..) => uses_local(operand),
        Node::Index(operands, _) => operands.iter().any(uses_local),
        _ => matches!(node, Node::Local(_)),
    }
}

//! Expressions that are CEL already, written out again for the API server.
//!
//! An error in one denies. The usual error, a missing field, becomes a condition like any other, so
//! that the denial has the rule's message, and a webhook's match condition calls the webhook.

use std::collections::HashMap;
use std::ops::{BitAnd, BitOr};

use serde_json::json;

use super::code::{Code, call, code};
use super::condition::ConditionResult;
use super::logic::{FALSE, TRUE, Test};
use super::reads::{Extent, FieldPath, ReadSet};
use super::scope::{Scope, request_name};
use super::term::Term;
use super::value::{INT, LIST, STRING, Value};
use super::{Untranslatable, cel_image, cel_lookups};
use crate::expr::cel::{Access, Call, Environment, Expression, Fold, Global, Loop, Node};
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::policy::Program;

/// What Kubernetes 1.30 takes in a new policy, beside operators.
#[rustfmt::skip]
const FUNCTIONS: [&str; 54] = [
    "size", "type", "dyn", "string", "int", "uint", "double", "bool", "bytes", "duration", "timestamp",
    "contains", "startsWith", "endsWith", "matches", "find", "findAll", "charAt", "indexOf", "lastIndexOf",
    "lowerAscii", "upperAscii", "replace", "split", "substring", "trim", "join", "isSorted", "sum", "min",
    "max", "sets.contains", "sets.equivalent", "sets.intersects", "quantity", "isQuantity", "compareTo",
    "isLessThan", "isGreaterThan", "isInteger", "asInteger", "asApproximateFloat", "add", "sub", "url",
    "isURL", "getScheme", "getHost", "getHostname", "getPort", "hasValue", "value", "optional.of",
    "optional.none",
];
/// How the names of the functions that ask the cluster or a service start.
const LOOKUPS: [&str; 4] = ["resource.", "http.", "globalContext.", "@"];
/// The functions whose result depends on the order of a list.
const ORDER_MATTERS: [&str; 6] = ["_==_", "_!=_", "indexOf", "lastIndexOf", "join", "isSorted"];

pub(super) struct CelTranslator<'a> {
    environment: &'a Environment,
    reads: &'a ReadSet,
    scope: &'a Scope<'a>,
    params: Option<&'a serde_json::Value>,
    /// The variable `ref`.
    reference: Option<Code>,
    variables: HashMap<usize, Term>,
    locals: Vec<Term>,
}

type TermResult = Result<Term, Untranslatable>;
type Join = fn(Test, Test) -> Test;

impl<'a> CelTranslator<'a> {
    pub(super) fn new(program: &'a Program, scope: &'a Scope<'a>) -> Self {
        Self {
            environment: &program.environment,
            reads: scope.reads,
            scope,
            params: None,
            reference: None,
            variables: HashMap::new(),
            locals: Vec::new(),
        }
    }

    pub(super) fn with_params(self, params: Option<&'a serde_json::Value>) -> Self {
        Self { params, ..self }
    }

    pub(super) fn with_reference(self, image: Code) -> Self {
        let reference = Some(image);
        Self { reference, ..self }
    }

    pub(super) fn conditions(
        program: &'a Program,
        scope: &'a Scope<'a>,
    ) -> Result<ConditionResult, Untranslatable> {
        Self::new(program, scope).all_hold(program)
    }

    /// One condition that is false outweighs an error in another.
    pub(super) fn all_hold(
        &mut self,
        program: &Program,
    ) -> Result<ConditionResult, Untranslatable> {
        let (mut holds, mut none_is_false) = (TRUE, TRUE);
        for (_, condition) in &program.conditions {
            let term = self.expression(condition)?;
            (holds, none_is_false) = (holds & !term.not_true(), none_is_false & term.not_false());
        }
        let errs = if program.conditions.is_empty() {
            FALSE
        } else {
            none_is_false & !holds.clone()
        };
        Ok(ConditionResult { holds, errs })
    }

    pub(super) fn expression(&mut self, expression: &Expression) -> TermResult {
        self.content(expression.tree())
    }

    /// Translates `node`, and notes that the rule reads its whole value.
    fn content(&mut self, node: &Node) -> TermResult {
        self.node(node)
            .inspect(|term| self.reads.content(&term.value))
    }

    fn node(&mut self, node: &Node) -> TermResult {
        if let Some(term) = self.request_part(node) {
            return Ok(term);
        }
        Ok(match node {
            Node::Constant(json) => Term::constant(json),
            Node::Uint(number) => Term::typed(&format_args!("{number}u"), FALSE),
            Node::Type(kind) if super::value::TYPE_NAMES.contains(&kind.to_string().as_str()) => {
                Term::typed(kind, FALSE)
            }
            Node::Bytes(_) | Node::Type(_) => {
                return Err("it names bytes or a library's type".into());
            }
            Node::Global(Global::Params) if let Some(params) = self.params => {
                Term::new(Value::literal(params).code.part(), FALSE)
            }
            Node::Global(Global::Ref) if let Some(image) = &self.reference => {
                Term::typed(image, FALSE)
            }
            Node::Global(name) => global(*name)?,
            Node::Variable(position) => self.variable(*position)?,
            Node::Local(distance) => {
                let local = self.locals.iter().nth_back(*distance);
                local.ok_or("it cannot be read")?.clone()
            }
            Node::Select(operand, field, access) => {
                let holder = self.node(operand)?;
                self.member(&holder, |map| map.maybe(field), Some(field), *access)
            }
            Node::Index(operands, access) => self.index(operands, *access)?,
            Node::List(items) if items.iter().all(|(_, is_optional)| !is_optional) => {
                let items = items.iter().map(|(item, _)| self.node(item)?.plain());
                let items = items.collect::<Result<Vec<_>, _>>()?;
                let list = Code::list(items.iter().map(|item| item.value.code.clone()));
                Term::typed(&list, Test::any(items.iter().map(|item| item.errs.clone())))
                    .made_of(&items)
            }
            Node::Map(entries) if entries.iter().all(|(.., is_optional)| !is_optional) => {
                let (mut written, mut errs) = (Vec::new(), FALSE);
                for (key, value, _) in entries {
                    let (key, value) = (self.content(key)?, self.content(value)?.plain()?);
                    written.push(code!("{}: {}", key.value.code, value.in_order()));
                    errs = errs | key.errs | value.errs;
                }
                Term::typed(&code!("{{{}}}", Code::join(written, ", ")), errs)
            }
            Node::List(_) | Node::Map(_) => return Err("it has an optional element".into()),
            Node::Logic { decisive, operands } => {
                let [first, second] = &**operands;
                let (left, right) = (self.content(first)?, self.content(second)?);
                let [own, other] = [&left, &right].map(|side| Test::of(side.value.code.clone()));
                let (and, or): (Join, Join) = (Test::bitand, Test::bitor);
                let (join, dual) = if *decisive { (or, and) } else { (and, or) };
                let not_true = dual(left.not_true(), right.not_true());
                let not_false = join(left.not_false(), right.not_false());
                Term::boolean(&join(own, other), not_true, not_false)
            }
            Node::Conditional(operands) => self.conditional(operands)?,
            Node::Fallback { unwrap, operands } => self.fallback(*unwrap, operands)?,
            Node::Bind(operands) => {
                let [first, second] = &**operands;
                let value = self.node(first)?;
                self.with_local(value, |this| this.node(second))?
            }
            Node::OptMap {
                flat: false,
                operands,
            } => {
                let [first, second] = &**operands;
                let (subject, local) = (self.content(first)?, Term::new(Code::fresh(), FALSE));
                let name = local.value.code.clone();
                let body = self.with_local(local, |this| this.content(second)?.plain())?;
                let (optional, (body, guard)) = (&subject.value.code, body.in_order().split());
                let guard = match guard {
                    FALSE => FALSE,
                    _ => call!("{optional}.optMap({name}, {guard}).orValue(false)"),
                };
                let mapped = code!("{optional}.optMap({name}, {body})").unknown_if(guard);
                Term {
                    is_optional: true,
                    ..Term::typed(&mapped, subject.errs)
                }
            }
            Node::OptMap { .. } => return Err(too_new("optFlatMap")),
            Node::Loop(each) => self.comprehension(each)?,
            Node::Call(call) => self.call(call)?,
        })
    }

    /// A path into `request` or `namespaceObject` that gives the API server the same value as the
    /// engine. For any other path, translation reaches the bare variable and fails there.
    fn request_part(&self, node: &Node) -> Option<Term> {
        let (mut steps, mut root) = (Vec::new(), node);
        while let Node::Select(operand, field, access) = root {
            steps.insert(0, (&**field, *access));
            root = operand;
        }
        let keys: Vec<&str> = steps.iter().map(|(key, _)| *key).collect();
        let name = match (root, keys.as_slice()) {
            (Node::Global(Global::Request), ["name"])
                if matches!(node, Node::Select(.., Access::Required)) =>
            {
                return Some(Term::new(request_name(), FALSE));
            }
            (
                Node::Global(Global::Request),
                ["operation" | "namespace" | "subResource" | "kind" | "resource"]
                | ["userInfo", "username" | "groups"],
            ) => code!("dyn(request)"),
            (
                Node::Global(Global::NamespaceObject),
                ["metadata", "name" | "labels" | "annotations"],
            ) => self.scope.namespace_object().code,
            _ => return None,
        };
        let select = |holder, (key, access): (&str, Access)| {
            self.member(&holder, |map| map.maybe(key), Some(key), access)
        };
        Some(steps.into_iter().fold(Term::new(name, FALSE), select))
    }

    fn with_local<T>(&mut self, local: Term, body: impl FnOnce(&mut Self) -> T) -> T {
        self.locals.push(local);
        let outcome = body(self);
        self.locals.pop();
        outcome
    }

    fn variable(&mut self, position: usize) -> TermResult {
        if let Some(term) = self.variables.get(&position) {
            return Ok(term.clone());
        }
        let declared = self.environment.variable(position);
        let mut term = self.node(declared.ok_or("it cannot be read")?)?;
        term.value.code = term.value.code.part();
        self.variables.insert(position, term.clone());
        Ok(term)
    }

    /// `select` gives the member of a map or a list as an optional.
    fn member(
        &self,
        holder: &Term,
        select: impl Fn(&Code) -> Code,
        key: Option<&str>,
        access: Access,
    ) -> Term {
        let optional = select(&holder.value.code);
        let mut term = match access {
            Access::Test => Term::typed(&call!("{optional}.hasValue()"), holder.errs.clone()),
            Access::Required if !holder.is_optional => {
                let (start, run) = holder
                    .run
                    .clone()
                    .unwrap_or((holder.errs.clone(), holder.value.code.clone()));
                let run = select(&run);
                let errs = start.clone() | !call!("{run}.hasValue()");
                Term {
                    run: Some((start, run.clone())),
                    ..Term::new(code!("dyn({run}.value())"), errs)
                }
            }
            _ => Term {
                is_optional: true,
                ..Term::typed(&optional, holder.errs.clone())
            },
        };
        let child = |path: &FieldPath| key.map_or_else(|| path.clone(), |key| path.child(key));
        term.value.paths = holder.value.paths.iter().map(child).collect();
        if key.is_some() && access != Access::Test && is_pod_list(&term.value.paths) {
            term.value.types = LIST;
        }
        if key.is_none() {
            self.reads.content(&holder.value);
        }
        if access != Access::Required && !holder.is_optional {
            self.reads.note(&holder.value, Extent::Presence);
        }
        if access == Access::Test {
            self.reads.note(&term.value, Extent::Presence);
            term.value.paths.clear();
        }
        term
    }

    fn index(&mut self, [holder, key]: &[Node; 2], access: Access) -> TermResult {
        let mut holder = self.node(holder)?;
        if let Node::Constant(serde_json::Value::String(key)) = key {
            return Ok(self.member(&holder, |map| map.maybe(key), Some(key), access));
        }
        let key = self.content(key)?;
        (holder.value.code, holder.run) = (holder.in_order(), None);
        if !holder.is_optional {
            holder.errs = holder.errs | key.errs;
        }
        let select = |holder: &Code| code!("{holder}[?{}]", key.value.code);
        Ok(self.member(&holder, select, None, access))
    }

    fn conditional(&mut self, [test, then, otherwise]: &[Node; 3]) -> TermResult {
        let (test, then, otherwise) =
            (self.content(test)?, self.node(then)?, self.node(otherwise)?);
        if then.is_optional != otherwise.is_optional {
            return then.plain().and(otherwise.plain());
        }
        let holds = Test::of(test.value.code.clone());
        let either = |pick: fn(&Term) -> Test| {
            test.errs.clone() | holds.clone().choose(pick(&then), pick(&otherwise))
        };
        let code = holds.pick(then.value.code.clone(), otherwise.value.code.clone());
        let mut term = Term {
            is_optional: then.is_optional,
            verdicts: Some((either(Term::not_true), either(Term::not_false))),
            ..Term::new(code, either(|side| side.errs.clone()))
        };
        term.value.types = then.value.types | otherwise.value.types;
        Ok(term.made_of([&then, &otherwise]))
    }

    /// Kyverno's `orValue` also takes a value that is not optional, and gives it back.
    fn fallback(&mut self, unwraps: bool, [subject, fallback]: &[Node; 2]) -> TermResult {
        let subject = self.node(subject)?;
        if !subject.is_optional {
            return Ok(subject);
        }
        let fallback = self.node(fallback)?;
        if fallback.is_optional == unwraps {
            return Err("it falls back on a value that may or may not be optional".into());
        }
        self.reads.note(&subject.value, Extent::Presence);
        let (own, method) = (&subject.value.code, if unwraps { "orValue" } else { "or" });
        let errs = subject.errs.clone() | !call!("{own}.hasValue()") & fallback.errs.clone();
        let mut term = Term::typed(&code!("{own}.{method}({})", fallback.value.code), errs);
        term.value.types = subject.value.types | fallback.value.types;
        Ok(Term {
            is_optional: !unwraps,
            ..term
        }
        .made_of([&subject, &fallback]))
    }

    fn comprehension(&mut self, each: &Loop) -> TermResult {
        match each.fold {
            _ if each.pairs => return Err(too_new("a macro with two variables")),
            Fold::SortBy | Fold::Map | Fold::Entries => return Err(too_new("sortBy")),
            Fold::All | Fold::Exists | Fold::ExistsOne | Fold::Filter | Fold::List => {}
        }
        let range = self.node(&each.range)?.plain()?;
        // Any other range may be a map, to which a mutation could add keys.
        let is_list = |path: &FieldPath| {
            path.0
                .last()
                .is_some_and(|key| CONTAINER_LISTS.contains(&key.as_str()))
        };
        let extent = if range.value.paths.iter().all(is_list) {
            Extent::Presence
        } else {
            Extent::Content
        };
        self.reads.note(&range.value, extent);
        let local = Term::new(Code::fresh(), FALSE).made_of([&range]);
        let (list, variable) = (&range.value.code, local.value.code.clone());
        let (filter, step) = self.with_local(local, |this| {
            let filter = each.filter.as_ref().map(|filter| this.content(filter));
            Ok::<_, Untranslatable>((filter.transpose()?, this.content(&each.step)?.plain()?))
        })?;
        let test = filter.iter().map(|filter| filter.value.code.clone());
        let body = Code::join(test.chain([step.in_order()]), ", ");
        let write = |body: &Code| code!("{list}.{}({variable}, {body})", each.fold.name());
        let code = list.each(&variable, &body, write);
        let some = |test| range.errs.clone() | list.exists_if_short(&variable, test);
        let every = |test: Test| range.errs.clone() | !list.exists_if_short(&variable, !test);
        let mut term = match (each.fold, filter) {
            (Fold::All, _) => Term::boolean(&code, some(step.not_true()), every(step.not_false())),
            (Fold::Exists, _) => {
                Term::boolean(&code, every(step.not_true()), some(step.not_false()))
            }
            (_, None) => Term::typed(&code, some(step.errs)),
            (_, Some(filter)) => {
                let errs = filter.errs.clone() | !filter.not_true() & step.errs;
                Term::typed(&code, some(errs))
            }
        };
        if matches!(each.fold, Fold::Filter | Fold::List) {
            term = term.made_of([&range].into_iter().filter(|_| each.fold == Fold::Filter));
            term.is_ordered = range.is_ordered.clone() & range.value.is(LIST);
            term.value.types = LIST;
        }
        Ok(term)
    }

    fn call(&mut self, call: &Call) -> TermResult {
        let name = call.name;
        let passes_through = matches!(name, "_+_" | "dyn");
        let mut arguments = Vec::new();
        for argument in &call.arguments {
            arguments.push(if passes_through {
                self.node(argument)?
            } else {
                self.content(argument)?
            });
        }
        if let Some(term) = cel_image::call(name, &arguments) {
            return Ok(term);
        }
        let is_in_loop = !self.locals.is_empty();
        if let Some(found) = cel_lookups::call(self.scope, name, &arguments, is_in_loop) {
            return found;
        }
        // No order of a list makes it equal to these.
        let is_emptiness = matches!(name, "_==_" | "_!=_")
            && (arguments.iter().filter_map(|it| it.constant.as_deref()))
                .any(|json| json.as_array().map_or(!json.is_object(), Vec::is_empty));
        let written = |argument: &Term| match ORDER_MATTERS.contains(&name) && !is_emptiness {
            true => argument.in_order(),
            false => argument.value.code.clone(),
        };
        let codes: Vec<Code> = arguments.iter().map(written).collect();
        let code = match (name, call.infix(), arguments.as_slice(), codes.as_slice()) {
            ("dyn", _, [only], _) => return Ok(only.clone()),
            ("!_", _, [only], [code]) => {
                return Ok(Term::boolean(
                    &code!("!{code}"),
                    only.not_false(),
                    only.not_true(),
                ));
            }
            ("jsonpatch.escapeKey", .., [key]) => {
                code!("{key}.replace('~', '~0').replace('/', '~1')")
            }
            ("-_", .., [code]) => code!("-{code}"),
            (_, Some(operator), _, [left, right]) => code!("{left} {operator} {right}"),
            _ if LOOKUPS.iter().any(|start| name.starts_with(start)) => {
                return Err("it looks something up".into());
            }
            _ if !FUNCTIONS.contains(&name) => return Err(too_new(&format!("`{name}`"))),
            (.., [receiver, rest @ ..]) if call.is_method() => {
                code!("{receiver}.{name}({})", Code::join(rest.to_vec(), ", "))
            }
            _ => code!("{name}({})", Code::join(codes, ", ")),
        };
        let errs = Test::any(arguments.iter().map(|argument| argument.errs.clone()));
        let term = Term::typed(&code, errs | is_mistyped(call, &arguments));
        Ok(match name {
            "_+_" => term.made_of(&arguments),
            "optional.of" | "optional.none" => Term {
                is_optional: true,
                ..term.made_of(&arguments)
            },
            _ => term,
        })
    }
}

/// Whether each of `paths` leads to one of the lists of a Pod or of a container.
fn is_pod_list(paths: &[FieldPath]) -> bool {
    let is_list = |FieldPath(keys): &FieldPath| match keys.as_slice() {
        [.., parent, key] if parent == "spec" => {
            CONTAINER_LISTS.contains(&key.as_str()) || key == "volumes"
        }
        [.., parent, key] if CONTAINER_LISTS.contains(&parent.as_str()) => {
            matches!(key.as_str(), "env" | "ports" | "volumeMounts")
        }
        _ => false,
    };
    !paths.is_empty() && paths.iter().all(is_list)
}

/// The type errors of a field that holds an integer or a string, such as `maxUnavailable`.
fn is_mistyped(call: &Call, arguments: &[Term]) -> Test {
    match (call.name, call.arguments.as_slice(), arguments) {
        ("_<_" | "_<=_" | "_>_" | "_>=_", [_, Node::Constant(bound)], [own, _])
            if bound.is_number() =>
        {
            own.value.is(STRING)
        }
        ("startsWith" | "endsWith" | "matches", _, [own, _]) => own.value.is(INT),
        ("jsonpatch.escapeKey", _, [key]) => !key.value.is(STRING),
        _ => FALSE,
    }
}

fn too_new(what: &str) -> Untranslatable {
    format!("it uses {what}, which the CEL of Kubernetes 1.30 lacks or reads otherwise").into()
}

fn global(name: Global) -> TermResult {
    Ok(match name {
        Global::Object => {
            let mut object = Term::typed(&"object", FALSE);
            object.value.paths.push(FieldPath::default());
            object
        }
        Global::OldObject => Term::typed(&"oldObject", FALSE),
        // Where an exception that fills these may apply, the rule is not enforced.
        Global::Exceptions => Term::new(
            Value::literal(&json!({"allowedImages": [], "allowedValues": []})).code,
            FALSE,
        ),
        Global::Images | Global::Ref => return Err("it verifies images".into()),
        Global::Params => return Err("it takes `params`".into()),
        Global::Request | Global::NamespaceObject => {
            return Err("it reads a part of `request` or `namespaceObject` that the API server shows otherwise".into());
        }
    })
}

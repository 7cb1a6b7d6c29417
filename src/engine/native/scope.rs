//! The variables of a rule, and its strings and trees with `{{ }}`.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use super::Untranslatable;
use super::code::{Code, call, code};
use super::inputs::{Host, NamespaceAccess};
use super::logic::{FALSE, TRUE, Test};
use super::reads::{FieldPath, ReadSet};
use super::text::Str;
use super::value::{ANY, MAP, NULL, STRING, Types, Value};
use crate::expr::template::{Form, Part, Template, ValueNode};
use crate::k8s::attributes::Operation;
use crate::policy::{self, BUILT_IN, ContextEntry, EntrySource, Query, Rule, Tree, element_depth};

/// The conditions under which the engine raises each sort of error instead of giving a value.
#[derive(Clone)]
pub(super) struct ErrorTests {
    /// A key is missing, which most of JMESPath turns into null. So the value is null too.
    pub(super) missing: Test,
    /// A function refuses its arguments.
    pub(super) refused: Test,
    /// A variable cannot be loaded.
    pub(super) fatal: Test,
}

impl ErrorTests {
    pub(super) const NONE: Self = Self {
        missing: FALSE,
        refused: FALSE,
        fatal: FALSE,
    };

    pub(super) fn any(&self) -> Test {
        self.missing.clone() | self.refused.clone() | self.fatal.clone()
    }

    pub(super) fn map(self, change: impl Fn(Test) -> Test) -> Self {
        Self {
            missing: change(self.missing),
            refused: change(self.refused),
            fatal: change(self.fatal),
        }
    }

    /// These, or else those of what is evaluated next.
    pub(super) fn then(self, next: Self) -> Self {
        let goes_on = !self.any();
        Self {
            missing: self.missing | goes_on.clone() & next.missing,
            refused: self.refused | goes_on.clone() & next.refused,
            fatal: self.fatal | goes_on & next.fatal,
        }
    }
}

/// The result of an expression. Its value is meaningless where one of its errors is raised.
#[derive(Clone)]
pub(super) struct Evaluated {
    pub(super) value: Value,
    pub(super) errors: ErrorTests,
}

impl Evaluated {
    pub(super) fn missing_if(mut self, missing: Test) -> Self {
        self.errors.missing = missing;
        self
    }

    pub(super) fn refused_if(mut self, refused: Test) -> Self {
        self.errors.refused = refused;
        self
    }

    pub(super) fn fatal_if(mut self, fatal: Test) -> Self {
        self.errors.fatal = fatal;
        self
    }

    /// With the errors of what was evaluated before it.
    pub(super) fn after(self, earlier: ErrorTests) -> Self {
        let errors = earlier.then(self.errors);
        Self { errors, ..self }
    }
}

impl From<Value> for Evaluated {
    fn from(value: Value) -> Self {
        let errors = ErrorTests::NONE;
        Self { value, errors }
    }
}

pub(super) type Translated = Result<Evaluated, Untranslatable>;

/// Where the text of a value may come from, which decides whether `*` in it is a wildcard.
#[derive(Clone, Copy, Default)]
pub(super) struct Origins {
    pub(super) request: bool,
    pub(super) author_wildcard: bool,
}

impl Origins {
    fn and(self, other: Self) -> Self {
        Self {
            request: self.request || other.request,
            author_wildcard: self.author_wildcard || other.author_wildcard,
        }
    }
}

/// Which request a rule is judging.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RuleInput {
    Request {
        may_delete: bool,
    },
    /// For `allowExistingViolations`: the old object of an update, as if no user were creating it.
    OldObject,
}

struct ScopeEntry {
    name: String,
    /// An error matters only once the name is used.
    found: Translated,
    origins: Origins,
    outer: Option<Rc<Self>>,
}

#[derive(Clone)]
pub(super) struct Scope<'a> {
    pub(super) rule_input: RuleInput,
    pub(super) reads: &'a ReadSet,
    pub(super) host: &'a Host<'a>,
    /// That of a namespaced policy.
    pub(super) own_namespace: Option<&'a str>,
    /// Set to ask what a condition gives under one operation.
    pub(super) assumed_operation: Option<Operation>,
    /// Set where one expression is to serve for the new object and the old.
    pub(super) object_variable: Option<Code>,
    pub(super) rule: Option<&'a Rule>,
    /// For [`RuleInput::OldObject`]: whether `images` describes the new object all the same.
    pub(super) has_new_images: bool,
    /// Set inside a `foreach`, which checks the images once and not for each element.
    pub(super) loop_reads_images: Option<Rc<Cell<bool>>>,
    bindings: Option<Rc<ScopeEntry>>,
    depth: usize,
    /// Inside `{{ }}`, the `request.object` of a deletion is the old object.
    in_braces: bool,
}

/// The most context entries in one list. Each is translated, used or not.
const MAX_ENTRIES: usize = 100;

impl<'a> Scope<'a> {
    pub(super) fn new(rule_input: RuleInput, reads: &'a ReadSet, host: &'a Host<'a>) -> Self {
        Self {
            rule_input,
            reads,
            host,
            own_namespace: None,
            assumed_operation: None,
            object_variable: None,
            rule: None,
            has_new_images: false,
            loop_reads_images: None,
            bindings: None,
            depth: 0,
            in_braces: true,
        }
    }

    /// A scope of the same rule, with none of its variables.
    pub(super) fn beside(&self, rule_input: RuleInput, reads: &'a ReadSet) -> Self {
        Self {
            own_namespace: self.own_namespace,
            rule: self.rule,
            ..Self::new(rule_input, reads, self.host)
        }
    }

    pub(super) fn object(&self) -> Value {
        let RuleInput::Request { may_delete } = self.rule_input else {
            return self.root(
                self.object_variable.as_ref().unwrap_or(&code!("oldObject")),
                MAP,
            );
        };
        let mut object = match self.is_operation(&[Operation::Delete]) {
            TRUE => Value::null(),
            FALSE => self.root(
                self.object_variable.as_ref().unwrap_or(&code!("object")),
                MAP,
            ),
            _ => self.root(&code!("object"), if may_delete { MAP | NULL } else { MAP }),
        };
        object.paths = vec![FieldPath::default()];
        object
    }

    pub(super) fn root(&self, name: &Code, types: Types) -> Value {
        let Some(schema) = self.host.schema.clone() else {
            return Value::typed(name, types);
        };
        // A policy's status would have warnings for the fields of its other kinds.
        let name = match self.host.namespace {
            NamespaceAccess::Object => code!("dyn({name})"),
            _ => name.clone(),
        };
        let mut root = Value::of_path(name, Some(&schema.with_types(types)));
        // For the old object too, since what is read tells which lists to measure.
        root.paths.push(FieldPath::default());
        root
    }

    /// The object that `images` describes.
    pub(super) fn images_object(&self) -> Value {
        match self.has_new_images {
            true => (self.beside(RuleInput::Request { may_delete: false }, self.reads)).object(),
            false => self.object(),
        }
    }

    /// The object that `match` looks at.
    pub(super) fn subject(&self) -> Value {
        let mut subject = self.object();
        if subject.types == NULL {
            return self.root(&code!("oldObject"), MAP);
        }
        if subject.may_be(NULL) {
            let either = self.root(&code!("(object == null ? oldObject : object)"), MAP);
            let paths = std::mem::replace(&mut subject, either).paths;
            subject.paths = paths;
        }
        subject
    }

    /// The operations that the request may have.
    pub(super) fn operations(&self) -> BTreeSet<Operation> {
        match (
            self.rule_input,
            self.assumed_operation,
            self.host.requests.as_slice(),
        ) {
            (RuleInput::OldObject, ..) => [Operation::Create].into(),
            (_, Some(operation), _) => [operation].into(),
            (.., []) => Operation::ALL.into(),
            (.., requests) => requests.iter().map(|it| it.operation).collect(),
        }
    }

    pub(super) fn operation(&self) -> Str {
        match Vec::from_iter(self.operations()).as_slice() {
            [only] => only.as_str().into(),
            _ => Str::Computed(code!("request.operation")),
        }
    }

    pub(super) fn is_operation(&self, wanted: &[Operation]) -> Test {
        let (found, others): (Vec<_>, Vec<_>) =
            (self.operations().into_iter()).partition(|it| wanted.contains(it));
        Test::from(others.is_empty())
            | self
                .operation()
                .is_among(found.iter().map(|it| it.as_str()))
    }

    fn bind(&mut self, name: String, found: Translated, origins: Origins) {
        let outer = self.bindings.take();
        self.bindings = Some(Rc::new(ScopeEntry {
            name,
            found,
            origins,
            outer,
        }));
    }

    fn binding(&self, name: &str) -> Option<&ScopeEntry> {
        std::iter::successors(self.bindings.as_deref(), |binding| binding.outer.as_deref())
            .find(|binding| binding.name == name)
    }

    pub(super) fn with_context(mut self, entries: &[ContextEntry]) -> Result<Self, Untranslatable> {
        if entries.len() > MAX_ENTRIES {
            return Err(format!("it has more than {MAX_ENTRIES} context entries").into());
        }
        for ContextEntry { name, source } in entries {
            let looks_up = || Err(format!("it looks `{name}` up").into());
            // What a lookup gives counts as the author's.
            let mut origins = Origins {
                request: false,
                author_wildcard: true,
            };
            let found = match source {
                EntrySource::Variable(variable) => {
                    let each = variable.reads().map(|reads| self.origins(reads));
                    origins = each.fold(Origins::default(), Origins::and);
                    self.entry(variable)
                }
                EntrySource::ConfigMap { name, namespace } => {
                    self.config_map(name, namespace.as_ref())
                }
                EntrySource::ApiCall(call) => self.namespace_call(call).unwrap_or_else(looks_up),
                EntrySource::Global { .. } | EntrySource::ImageRegistry { .. } => looks_up(),
            };
            self.bind(name.clone(), found, origins);
        }
        Ok(self)
    }

    /// Comes before [`Self::with_element`].
    pub(super) fn with_index(&self, index: &Translated) -> Self {
        let mut inner = self.clone();
        for name in [
            "elementIndex".to_owned(),
            format!("elementIndex{}", self.depth),
        ] {
            inner.bind(name, index.clone(), Origins::default());
        }
        inner
    }

    pub(super) fn with_element(&self, element: &Value, list: &Query) -> Self {
        let mut inner = self.clone();
        for name in ["element".to_owned(), format!("element{}", self.depth)] {
            inner.bind(name, Ok(element.clone().into()), self.origins(list.reads()));
        }
        inner.depth += 1;
        inner
    }

    pub(super) fn origins(&self, reads: &policy::Sources) -> Origins {
        let written = Origins {
            request: false,
            author_wildcard: !reads.wildcards.is_empty(),
        };
        let of_path = |path: &Vec<String>| match path.first().and_then(|root| self.binding(root)) {
            Some(binding) => binding.origins,
            None => Origins {
                request: path
                    .first()
                    .is_none_or(|root| BUILT_IN.contains(&root.as_str())),
                author_wildcard: false,
            },
        };
        reads.paths.iter().map(of_path).fold(written, Origins::and)
    }

    fn entry(&self, variable: &policy::Variable) -> Translated {
        let Evaluated { mut value, errors } = match (&variable.value, &variable.query) {
            (Some(tree), Some(Query::Fixed(expression, _))) => {
                let input = self.tree(tree)?;
                self.expression(expression, Some(&input.value))?
                    .after(input.errors)
            }
            (Some(tree), None) => self.tree(tree)?,
            (None, Some(query)) => self.query(query)?,
            _ => return Err(COMPUTED.into()),
        };
        self.reads.content(&value);
        let mut fatal = errors.any();
        if let Some(default) = &variable.default {
            let default = self.tree(default)?;
            let is_replaced = fatal | Test::from(variable.value.is_none()) & value.is(NULL);
            value = super::jmespath::either(&is_replaced, &default.value, &value)?;
            fatal = default.errors.any();
        }
        let mut errors = ErrorTests::NONE;
        errors.fatal = fatal | value.is(NULL);
        Ok(Evaluated { value, errors })
    }

    /// A variable other than `request`.
    pub(super) fn variable(&self, name: &str) -> Translated {
        if matches!(name, "images" | "request") {
            return Err(format!("it reads `{name}` in a way that CEL cannot follow").into());
        }
        if let Some(binding) = self.binding(name) {
            return binding.found.clone();
        }
        let account = |part: usize| {
            let username = username().code();
            let is_account = call!("{username}.matches('^system:serviceaccount:[^:]*:')");
            let text = is_account.pick(code!("{username}.split(':', 4)[{part}]"), code!("''"));
            Ok(Value::typed(&text, STRING).into())
        };
        match name {
            "serviceAccountNamespace" => account(2),
            "serviceAccountName" => account(3),
            _ if element_depth(name, "elementIndex").is_some() => {
                Err(format!("it reads `{name}`").into())
            }
            _ => Ok(Evaluated::from(Value::null()).missing_if(TRUE)),
        }
    }

    /// The field of `request` that `path` starts with, and how many of its keys that took.
    pub(super) fn request(&self, path: &[&str]) -> Result<(Evaluated, usize), Untranslatable> {
        let request = Value::typed(&"request", MAP);
        let optional = |holder: &Value, name| {
            Evaluated::from(holder.field(name)).missing_if(!holder.has(name))
        };
        let found = match *path {
            ["userInfo", name @ ("username" | "groups"), ..] => {
                return Ok((optional(&request.field("userInfo"), name), 2));
            }
            ["object", ..] if self.in_braces => self.subject().into(),
            ["object", ..] => self.object().into(),
            ["oldObject", ..] if self.rule_input == RuleInput::OldObject => Value::null().into(),
            ["oldObject", ..] => self.root(&code!("oldObject"), MAP | NULL).into(),
            ["operation", ..] => Value::of_text(&self.operation()).into(),
            ["name", ..] => Value::new(request_name(), ANY).into(),
            [
                name @ ("namespace" | "subResource" | "kind" | "resource"),
                ..,
            ] => optional(&request, name),
            _ => {
                let keys: String = path.iter().take(2).map(|key| format!(".{key}")).collect();
                return Err(format!("it reads `request{keys}`").into());
            }
        };
        Ok((found, 1))
    }

    pub(super) fn query(&self, query: &Query) -> Translated {
        let Query::Fixed(expression, _) = query else {
            return Err(COMPUTED.into());
        };
        let mut scope = self.clone();
        scope.in_braces = expression.as_str().contains("{{");
        scope.expression(expression, None)
    }

    pub(super) fn template(&self, template: &Template) -> Translated {
        let found = match template.form() {
            Form::Literal(text) => Value::literal(text).into(),
            Form::Whole(expression) => self.expression(expression, None)?,
            Form::Joined(parts) => self.joined(parts)?,
        };
        self.reads.content(&found.value);
        Ok(found)
    }

    pub(super) fn joined(&self, parts: &[Part]) -> Translated {
        let (mut texts, mut errors) = (Vec::new(), ErrorTests::NONE);
        for part in parts {
            texts.push(match part {
                Part::Text(text) => text.as_str().into(),
                Part::Variable(expression) => {
                    let found = self.expression(expression, None)?;
                    self.reads.content(&found.value);
                    errors = errors.then(found.errors);
                    found.value.as_text("null")
                }
            });
        }
        let value = Value::of_text(&Str::join(texts));
        Ok(Evaluated { value, errors })
    }

    pub(super) fn tree(&self, tree: &Tree) -> Translated {
        self.tree_node(tree.template.root())
    }

    fn tree_node(&self, node: &ValueNode) -> Translated {
        match node {
            ValueNode::Literal(json) => Ok(Value::literal(json).into()),
            ValueNode::Text(template) => self.template(template),
            ValueNode::List(items) => {
                let (items, errors) = gather(items.iter().map(|item| self.tree_node(item)))?;
                let value = Value::list(&items)?;
                Ok(Evaluated { value, errors })
            }
            ValueNode::Map(_) => Err("it builds a map from variables".into()),
        }
    }
}

const COMPUTED: &str = "it takes a JMESPath expression from a variable";

/// Values that are evaluated in turn, and the errors of them all.
pub(super) fn gather(
    each: impl Iterator<Item = Translated>,
) -> Result<(Vec<Value>, ErrorTests), Untranslatable> {
    let (mut values, mut errors) = (Vec::new(), ErrorTests::NONE);
    for found in each {
        let found = found?;
        values.push(found.value);
        errors = errors.then(found.errors);
    }
    Ok((values, errors))
}

/// A string field of the request. The API server leaves some out when they are empty.
pub(super) fn request_text(path: &[&str]) -> Str {
    if let [parent @ ("kind" | "resource" | "requestResource"), key] = path {
        return Str::Computed(code!("request.{parent}.{key}"));
    }
    let optional = path
        .iter()
        .fold(code!("dyn(request)"), |map, key| Code::maybe(&map, key));
    Str::Computed(code!("{optional}.orValue('')"))
}

/// Unknown where the request has none, since the engine may then take the object's.
pub(super) fn request_name() -> Code {
    code!("dyn(request).name").unknown_if(!call!("dyn(request).?name.hasValue()"))
}

pub(super) fn username() -> Str {
    request_text(&["userInfo", "username"])
}

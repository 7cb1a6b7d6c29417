//! The variables of a rule, and its strings and trees with `{{ }}`.

use std::rc::Rc;

use serde_json::Value as Json;

use super::Untranslatable;
use super::code::{Code, FALSE, TRUE, Test, call, code};
use super::reads::{Path, Reads};
use super::text::Str;
use super::value::{ANY, MAP, NULL, STRING, Value};
use crate::expr::template::{Form, Part, Template, ValueNode};
use crate::k8s::attributes::Operation;
use crate::policy::{self, BUILT_IN, Entry, EntrySource, Query, Tree, element_depth};

/// When the engine would stop instead of yielding a value.
#[derive(Clone)]
pub(super) struct Faults {
    /// A key is missing, which much of JMESPath forgives. The value is then null.
    pub(super) missing: Test,
    /// A function refuses its arguments.
    pub(super) refused: Test,
    /// A variable cannot be loaded.
    pub(super) fatal: Test,
}

impl Faults {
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

/// A value that means something only where there is no fault.
#[derive(Clone)]
pub(super) struct Found {
    pub(super) value: Value,
    pub(super) faults: Faults,
}

impl From<Value> for Found {
    fn from(value: Value) -> Self {
        let faults = Faults::NONE;
        Self { value, faults }
    }
}

pub(super) type Translated = Result<Found, Untranslatable>;

/// Whose text a value may hold, which decides whether its wildcards count.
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
pub(super) enum Moment {
    Now {
        may_delete: bool,
    },
    /// The old object of an update, as if nobody in particular were creating it.
    Replay,
}

struct Binding {
    name: String,
    /// An error matters only once the name is used.
    found: Translated,
    origins: Origins,
    outer: Option<Rc<Self>>,
}

#[derive(Clone)]
pub(super) struct Scope<'a> {
    pub(super) moment: Moment,
    pub(super) reads: &'a Reads,
    bindings: Option<Rc<Binding>>,
    depth: usize,
    /// Inside `{{ }}`, the `request.object` of a deletion is the old object.
    in_braces: bool,
}

/// The most context entries in one list. Each is translated, used or not.
const MAX_ENTRIES: usize = 100;

impl<'a> Scope<'a> {
    pub(super) fn new(moment: Moment, reads: &'a Reads) -> Self {
        Self {
            moment,
            reads,
            bindings: None,
            depth: 0,
            in_braces: true,
        }
    }

    pub(super) fn object(&self) -> Value {
        let Moment::Now { may_delete } = self.moment else {
            return Value::typed(&"oldObject", MAP);
        };
        let mut object = Value::typed(&"object", if may_delete { MAP | NULL } else { MAP });
        object.paths.push(Path::default());
        object
    }

    /// The object that `match` looks at.
    pub(super) fn subject(&self) -> Value {
        let mut subject = self.object();
        if subject.may_be(NULL) {
            subject = subject.spelt(code!("dyn(object == null ? oldObject : object)"));
            subject.types = MAP;
        }
        subject
    }

    pub(super) fn operation(&self) -> Str {
        match self.moment {
            Moment::Now { .. } => Str::Computed(code!("request.operation")),
            Moment::Replay => Operation::Create.as_str().into(),
        }
    }

    fn bind(&mut self, name: String, found: Translated, origins: Origins) {
        let outer = self.bindings.take();
        self.bindings = Some(Rc::new(Binding {
            name,
            found,
            origins,
            outer,
        }));
    }

    fn binding(&self, name: &str) -> Option<&Binding> {
        std::iter::successors(self.bindings.as_deref(), |binding| binding.outer.as_deref())
            .find(|binding| binding.name == name)
    }

    pub(super) fn with_context(mut self, entries: &[Entry]) -> Result<Self, Untranslatable> {
        if entries.len() > MAX_ENTRIES {
            return Err(format!("it has more than {MAX_ENTRIES} context entries").into());
        }
        for Entry { name, source } in entries {
            let (found, origins) = match source {
                EntrySource::Variable(variable) => {
                    let origins = variable.reads().map(|reads| self.origins(reads));
                    (
                        self.entry(variable),
                        origins.fold(Origins::default(), Origins::and),
                    )
                }
                _ => (
                    Err(format!("it looks `{name}` up").into()),
                    Origins::default(),
                ),
            };
            self.bind(name.clone(), found, origins);
        }
        Ok(self)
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
        let Found { mut value, faults } = match (&variable.value, &variable.query) {
            (Some(tree), Some(Query::Fixed(expression, _))) => {
                let input = self.tree(tree)?;
                let found = self.expression(expression, Some(&input.value))?;
                Found {
                    faults: input.faults.then(found.faults),
                    ..found
                }
            }
            (Some(tree), None) => self.tree(tree)?,
            (None, Some(query)) => self.query(query)?,
            _ => return Err(COMPUTED.into()),
        };
        self.reads.content(&value);
        let mut fatal = faults.any();
        if let Some(default) = &variable.default {
            let default = self.tree(default)?;
            let is_replaced = fatal | Test::from(variable.value.is_none()) & value.is(NULL);
            value = super::jmespath::either(&is_replaced, &default.value, &value)?;
            fatal = default.faults.any();
        }
        let fatal = fatal | value.is(NULL);
        Ok(Found {
            value,
            faults: Faults {
                fatal,
                ..Faults::NONE
            },
        })
    }

    /// A variable other than `request`.
    pub(super) fn variable(&self, name: &str) -> Translated {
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
            _ if element_depth(name, "elementIndex").is_some()
                || name == "images"
                || name == "request" =>
            {
                Err(format!("it reads `{name}`").into())
            }
            _ => Ok(Found {
                value: Value::null(),
                faults: Faults {
                    missing: TRUE,
                    ..Faults::NONE
                },
            }),
        }
    }

    /// The field of `request` that `path` starts with, and how many of its keys that took.
    pub(super) fn request(&self, path: &[&str]) -> Result<(Found, usize), Untranslatable> {
        let request = Value::typed(&"request", MAP);
        let optional = |holder: &Value, name| Found {
            value: holder.field(name),
            faults: Faults {
                missing: !holder.has(name),
                ..Faults::NONE
            },
        };
        let found = match *path {
            ["userInfo", name @ ("username" | "groups"), ..] => {
                return Ok((optional(&request.field("userInfo"), name), 2));
            }
            ["object", ..] if self.in_braces => self.subject().into(),
            ["object", ..] => self.object().into(),
            ["oldObject", ..] if self.moment == Moment::Replay => Value::null().into(),
            ["oldObject", ..] => Value::typed(&"oldObject", MAP | NULL).into(),
            ["operation", ..] => Value::of_text(&self.operation()).into(),
            // The proxy may know a generated name, and the API server does not tell it.
            ["name", ..] => Value::new(code!("dyn(request).name"), ANY).into(),
            [
                name @ ("namespace" | "subResource" | "kind" | "resource"),
                ..,
            ] => optional(&request, name),
            _ => {
                let shown = path
                    .iter()
                    .take(2)
                    .fold("request".to_owned(), |all, key| all + "." + key);
                return Err(format!("it reads `{shown}`").into());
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
        let (mut texts, mut faults) = (Vec::new(), Faults::NONE);
        for part in parts {
            texts.push(match part {
                Part::Text(text) => text.as_str().into(),
                Part::Variable(expression) => {
                    let found = self.expression(expression, None)?;
                    self.reads.content(&found.value);
                    faults = faults.then(found.faults);
                    found.value.as_text("null")
                }
            });
        }
        let value = Value::of_text(&Str::join(texts));
        Ok(Found { value, faults })
    }

    pub(super) fn tree(&self, tree: &Tree) -> Translated {
        self.tree_node(tree.template.root())
    }

    fn tree_node(&self, node: &ValueNode) -> Translated {
        match node {
            ValueNode::Literal(json) => literal(json),
            ValueNode::Text(template) => self.template(template),
            ValueNode::List(items) => gather(items.iter().map(|item| self.tree_node(item)))
                .and_then(|(items, faults)| {
                    Ok(Found {
                        value: Value::list(&items)?,
                        faults,
                    })
                }),
            ValueNode::Map(_) => Err("it builds a map from variables".into()),
        }
    }
}

const COMPUTED: &str = "it takes a JMESPath expression from a variable";

pub(super) fn literal(json: &Json) -> Translated {
    Ok(Value::literal(json).into())
}

/// Values that are evaluated in turn, and the faults of them all.
pub(super) fn gather(
    each: impl Iterator<Item = Translated>,
) -> Result<(Vec<Value>, Faults), Untranslatable> {
    let (mut values, mut faults) = (Vec::new(), Faults::NONE);
    for found in each {
        let found = found?;
        values.push(found.value);
        faults = faults.then(found.faults);
    }
    Ok((values, faults))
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

pub(super) fn username() -> Str {
    request_text(&["userInfo", "username"])
}

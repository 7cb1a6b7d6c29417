//! The variables that an expression can see: built-ins, context entries and `foreach` elements.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use serde_json::Value;

use super::context::Loaded;
use super::request::with_field;
use super::run::{Cached, Run, cached};
use crate::expr::jmespath::{Data, Expression};
use crate::expr::{Budget, EvalError, Scope};
use crate::policy::{
    BUILT_IN, ContextEntry, ForEach, Query, RuleMessage, Sources, Text, Tree, element_depth,
};

/// One level of variables: the rule's own, or those of a `foreach` element.
pub(super) struct Frame<'a> {
    pub(super) run: &'a Run<'a>,
    parent: Option<&'a Frame<'a>>,
    entries: &'a [ContextEntry],
    values: Vec<Cached<Loaded>>,
    element: Option<Element<'a>>,
    /// The variable `target`.
    target: Option<&'a Value>,
    /// What an attestation says. Every other variable outranks these, and the first of a name counts.
    data: Vec<(&'a str, &'a Value)>,
    /// The object as patched so far, and `request` made anew around it.
    patched: Option<(&'a Value, Cached<Value>)>,
}

struct Element<'a> {
    value: &'a Value,
    index: Value,
    /// 0 for the outermost `foreach`.
    depth: usize,
    list: &'a Sources,
    preset: Option<&'a Value>,
}

/// What a name stands for.
pub(super) enum VariableRef<'a> {
    BuiltIn,
    /// A preset or an element's index.
    Given(&'a Value),
    /// An element, with what its list was read from and where.
    Element(&'a Value, &'a Sources, View<'a>),
    /// An entry, with its value once loaded and the variables that it can see.
    Entry(&'a ContextEntry, &'a Cached<Loaded>, View<'a>),
}

impl<'a> Frame<'a> {
    pub(super) fn root(run: &'a Run<'a>) -> Self {
        Self::new(run, None, &run.rule.context)
    }

    fn new(run: &'a Run<'a>, parent: Option<&'a Frame<'a>>, entries: &'a [ContextEntry]) -> Self {
        Self {
            run,
            parent,
            entries,
            values: entries.iter().map(|_| OnceCell::new()).collect(),
            element: None,
            target: None,
            data: Vec::new(),
            patched: None,
        }
    }

    /// A root frame for `run` that starts with the entries that this one has loaded.
    pub(super) fn carried_over<'r>(&self, run: &'r Run<'r>) -> Frame<'r> {
        Frame {
            values: self.values.clone(),
            ..Frame::root(run)
        }
    }

    pub(super) fn for_element(&'a self, each: &'a ForEach, index: usize, value: &'a Value) -> Self {
        let run = self.run;
        run.explain(|steps| steps.element(self, each, index, value));
        let element = Element {
            value,
            index: index.into(),
            depth: self.chain().filter(|frame| frame.element.is_some()).count(),
            list: each.list.reads(),
            preset: run
                .facts
                .element_preset(run.policy.key(), &run.rule.name, index),
        };
        Self {
            element: Some(element),
            ..Self::new(run, Some(self), &each.context)
        }
    }

    /// A frame with the variable `target`, and `entries` that can read it.
    pub(super) fn for_target(&'a self, target: &'a Value, entries: &'a [ContextEntry]) -> Self {
        Self {
            target: Some(target),
            ..Self::new(self.run, Some(self), entries)
        }
    }

    pub(super) fn with_data(&'a self, data: Vec<(&'a str, &'a Value)>) -> Self {
        Self {
            data,
            ..Self::new(self.run, Some(self), &[])
        }
    }

    fn datum(&self, name: &str) -> Option<&'a Value> {
        let found = self.data.iter().find(|(own, _)| *own == name);
        found
            .filter(|_| !BUILT_IN.contains(&name))
            .map(|(_, value)| *value)
    }

    pub(super) fn target(&self) -> Option<&'a Value> {
        self.chain().find_map(|frame| frame.target)
    }

    /// A frame in which `request.object` is `object`, if there is one.
    pub(super) fn with_object(&'a self, object: Option<&'a Value>) -> Self {
        let patched = object.map(|object| (object, OnceCell::new()));
        Self {
            patched,
            ..Self::new(self.run, Some(self), &[])
        }
    }

    fn chain(&self) -> impl Iterator<Item = &Frame<'a>> {
        std::iter::successors(Some(self), |frame| frame.parent)
    }

    /// The variables as the entry at `position` sees them: it can use only those before it.
    pub(super) fn view(&self, position: usize) -> View<'_> {
        View {
            frame: self,
            visible: position,
            in_braces: true,
        }
    }

    pub(super) fn all(&self) -> View<'_> {
        self.view(self.entries.len())
    }
}

/// The variables that one expression can see.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    frame: &'a Frame<'a>,
    visible: usize,
    in_braces: bool,
}

impl<'a> View<'a> {
    pub(super) fn run(&self) -> &'a Run<'a> {
        self.frame.run
    }

    /// The variables as `query` sees them. In a deletion, `request.object` is the old object only
    /// inside `{{ }}`.
    pub(super) fn for_query(self, query: &Query) -> Self {
        let in_braces = match query {
            Query::Fixed(expression, _) => {
                self.run().request.is_deletion() && expression.as_str().contains("{{")
            }
            Query::Computed(_) => true,
        };
        Self { in_braces, ..self }
    }

    pub(super) fn binding(&self, name: &str) -> Option<VariableRef<'a>> {
        if name == "request" || name == "images" {
            return Some(VariableRef::BuiltIn);
        }
        let element_preset = self
            .frame
            .chain()
            .find_map(|it| it.element.as_ref()?.preset?.get(name));
        let preset = element_preset.or_else(|| self.run().preset(name));
        let mut visible = self.visible;
        for frame in self.frame.chain() {
            let entries = frame.entries.iter().zip(&frame.values).enumerate();
            let found = entries.take(visible).rfind(|(_, (it, _))| it.name == name);
            if let Some((position, (entry, value))) = found {
                let entry = VariableRef::Entry(entry, value, frame.view(position));
                return Some(preset.map_or(entry, VariableRef::Given));
            }
            if let (Some(element), Some(parent)) = (&frame.element, frame.parent) {
                let is_named = |stem| {
                    element_depth(name, stem)
                        .is_some_and(|depth| depth.is_none_or(|d| d == element.depth))
                };
                if is_named("element") {
                    return Some(VariableRef::Element(
                        element.value,
                        element.list,
                        parent.all(),
                    ));
                } else if is_named("elementIndex") {
                    return Some(VariableRef::Given(&element.index));
                }
            }
            // Others write targets, so their text counts as the request's.
            if frame.target.is_some() && name == "target" {
                return Some(VariableRef::BuiltIn);
            }
            visible = usize::MAX;
        }
        // A signer writes a predicate, so its text counts as the request's too.
        let is_sent = || BUILT_IN.contains(&name) || self.frame.datum(name).is_some();
        (preset.map(VariableRef::Given)).or_else(|| is_sent().then_some(VariableRef::BuiltIn))
    }

    fn built_in(&self, name: &str) -> Result<Option<&'a Value>, EvalError> {
        let run = self.run();
        if let Some(value) = self.frame.datum(name) {
            return Ok(Some(value));
        }
        match name {
            "images" => run.images(),
            "target" => Ok(self.frame.target()),
            "serviceAccountName" => Ok(Some(run.request.service_account_name())),
            "serviceAccountNamespace" => Ok(Some(run.request.service_account_namespace())),
            _ => {
                let request = run.request_variable(self.in_braces)?;
                let Some((object, remade)) =
                    self.frame.chain().find_map(|frame| frame.patched.as_ref())
                else {
                    return Ok(Some(request));
                };
                let remake = || {
                    run.budget.spend_copy(object)?;
                    Ok(with_field(request, "object", (*object).clone()))
                };
                cached(remade, remake).map(Some)
            }
        }
    }

    pub(super) fn value<'s>(&'s self, text: &'s Text) -> Result<Cow<'s, Value>, EvalError> {
        let run = self.run();
        text.template
            .evaluate(self, &run.budget)
            .inspect(|value| run.explain(|steps| steps.expansion(self, text, value)))
            .map_err(|error| run.censor(error))
    }

    pub(super) fn text<'s>(&'s self, text: &'s Text) -> Result<Cow<'s, str>, EvalError> {
        let run = self.run();
        text.template
            .render(self, &run.budget)
            .inspect(|it| run.explain(|steps| steps.expansion(self, text, &it.as_ref().into())))
            .map_err(|error| run.censor(error))
    }

    pub(super) fn tree<'s>(&'s self, tree: &'s Tree) -> Result<Cow<'s, Value>, EvalError> {
        let run = self.run();
        tree.template
            .evaluate(self, &run.budget)
            .map_err(|error| run.censor(error))
    }

    /// A message whose variables fail is given as written.
    pub(super) fn message<'s>(&'s self, message: &'s RuleMessage) -> Cow<'s, str> {
        let template = message.template.as_ref();
        let rendered = template.and_then(|it| it.render(self, &self.run().budget).ok());
        rendered.unwrap_or(Cow::Borrowed(&message.source))
    }

    /// Runs a query on the variables.
    pub(super) fn query<'s>(&'s self, query: &'s Query) -> Result<Data<'s>, EvalError> {
        self.query_by(query, Expression::evaluate)
    }

    /// The same for the list of a `foreach`, whose elements are looked at and not kept.
    pub(super) fn list<'s>(&'s self, query: &'s Query) -> Result<Data<'s>, EvalError> {
        self.query_by(query, Expression::evaluate_elements)
    }

    fn query_by<'s>(
        &'s self,
        query: &'s Query,
        evaluate: impl Fn(&'s Expression, &'s dyn Scope, &Budget) -> Result<Data<'s>, EvalError>,
    ) -> Result<Data<'s>, EvalError> {
        let run = self.run();
        let found = match query {
            Query::Fixed(expression, _) => evaluate(expression, self, &run.budget),
            Query::Computed(text) => {
                let expression = self.computed(text)?;
                expression
                    .evaluate(self, &run.budget)
                    .map(|found| found.into_value().into())
            }
        };
        run.explain(|steps| steps.query(query, &found));
        found.map_err(|error| run.censor(error))
    }

    /// Runs a query on `input`.
    pub(super) fn search(&self, query: &Query, input: &Value) -> Result<Value, EvalError> {
        let run = self.run();
        let search = |expression: &Expression| {
            let found = expression.search_in(input, self, &run.budget);
            found
                .map(Data::into_value)
                .map_err(|error| run.censor(error))
        };
        match query {
            Query::Fixed(expression, _) => search(expression),
            Query::Computed(text) => search(&self.computed(text)?),
        }
    }

    fn computed(&self, text: &Text) -> Result<Expression, EvalError> {
        let source = self.value(text)?;
        let refusal = |cause: &str| EvalError::Other(cause.to_owned());
        let source = source
            .as_str()
            .ok_or_else(|| refusal("jmespath value must be a string"))?;
        if self.provenance(&text.reads).request {
            return Err(refusal(
                "text from the request is never run as an expression; use lookup()",
            ));
        }
        self.run().budget.spend_items(source.len())?;
        Expression::parse(source).map_err(|error| self.run().censor(refusal(&error.to_string())))
    }
}

impl Scope for View<'_> {
    fn variable(&self, name: &str) -> Result<Option<&Value>, EvalError> {
        match self.binding(name) {
            None => Ok(None),
            Some(VariableRef::BuiltIn) => self.built_in(name),
            Some(VariableRef::Given(value) | VariableRef::Element(value, ..)) => Ok(Some(value)),
            Some(VariableRef::Entry(entry, value, earlier)) => {
                cached(value, || earlier.load(entry)).map(|loaded| Some(Arc::as_ref(loaded)))
            }
        }
    }

    /// Entries count only once loaded, since one that is never mentioned must not be fetched.
    fn names(&self) -> Vec<String> {
        let entries = self
            .frame
            .chain()
            .flat_map(|it| it.entries.iter().zip(&it.values));
        let loaded = entries.filter_map(|(entry, value)| value.get().map(|_| entry.name.as_str()));
        let built_in = BUILT_IN
            .into_iter()
            .chain(["element", "elementIndex", "target"]);
        let bound = built_in
            .chain(loaded)
            .chain(self.frame.data.iter().map(|(name, _)| *name))
            .filter(|name| self.binding(name).is_some());
        bound.map(str::to_owned).collect()
    }
}

/// The elements of a `foreach` list, with their indexes. Null ones are passed over, and anything
/// but a list is one element.
pub(super) fn elements<'d>(list: &Data<'d>) -> impl Iterator<Item = (usize, Cow<'d, Value>)> {
    let items = list.elements();
    let single = items.is_none().then(|| list.clone());
    let all = items.into_iter().flatten().chain(single).enumerate();
    all.filter(|(_, item)| !item.is_null())
        .map(|(index, item)| (index, item.into_cow()))
}

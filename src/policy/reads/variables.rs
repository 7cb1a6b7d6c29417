//! What a rule's variables stand for, and what its conditions read through them.

use super::tracer::{Flow, Tracer};
use crate::k8s::json;
use crate::policy::{
    ApiCall, Condition, ConditionUse, Conditions, ContextEntry, Endpoint, EntrySource, ForEach,
    Operator, Query, Rule, RuleMessage, Sources, Text, Tree, Variable, element_depth,
};

/// The analysis of one rule.
pub(super) struct Analysis<'a> {
    pub(super) rule: &'a Rule,
    pub(super) tracer: Tracer,
    pub(super) loop_depth: usize,
    /// The innermost comes last.
    bindings: Vec<TracedVariable<'a>>,
    has_read_images: bool,
}

struct TracedVariable<'a> {
    name: Name<'a>,
    value: Flow,
    origin: WildcardSearch,
}

#[derive(Clone, Copy)]
enum Name<'a> {
    Entry(&'a str),
    /// With the depth of its `foreach`.
    Element(usize),
    Index(usize),
}

/// What the engine reads to learn whether a wildcard came from the request: see `engine/provenance.rs`.
#[derive(Default)]
struct WildcardSearch {
    /// Whether the policy may have supplied a wildcard. If not, `searched` cannot change the result.
    may_be_authored: bool,
    searched: Flow,
}

impl<'a> Analysis<'a> {
    pub(super) fn new(rule: &'a Rule, tracer: Tracer) -> Self {
        Self {
            rule,
            tracer,
            loop_depth: 0,
            bindings: Vec::new(),
            has_read_images: false,
        }
    }

    fn position(&mut self, name: &str) -> Option<usize> {
        let is_at = |stem, own| element_depth(name, stem).is_some_and(|d| d.unwrap_or(own) == own);
        let is_named = |binding: &TracedVariable| match binding.name {
            Name::Entry(own) => own == name,
            Name::Element(depth) => is_at("element", depth),
            Name::Index(depth) => is_at("elementIndex", depth),
        };
        let is_affordable = self.tracer.spend(self.bindings.len() / 16);
        is_affordable.then(|| self.bindings.iter().rposition(is_named))?
    }

    pub(super) fn variable(&mut self, name: &str) -> Flow {
        match name {
            "request" => return Flow::request(),
            "images" if !self.has_read_images => {
                self.has_read_images = true;
                // An extractor sees only the built-in variables.
                let hidden = std::mem::take(&mut self.bindings);
                self.images();
                self.bindings = hidden;
            }
            _ => {}
        }
        self.bound(name)
    }

    /// A context entry, an element, or a binding of an assertion tree.
    pub(super) fn bound(&mut self, name: &str) -> Flow {
        let binding = self.position(name).and_then(|at| self.bindings.get(at));
        binding.map_or_else(Flow::default, |binding| self.tracer.copy(&binding.value))
    }

    pub(super) fn with_binding(
        &mut self,
        name: Option<&'a str>,
        value: Flow,
        work: impl FnOnce(&mut Self),
    ) {
        let outer = self.bindings.len();
        self.bindings.extend(name.map(|name| TracedVariable {
            name: Name::Entry(name),
            value,
            origin: WildcardSearch::default(),
        }));
        work(self);
        self.bindings.truncate(outer);
    }

    /// Any variable at all. Each derives from the request, or from a lookup that is already noted.
    pub(super) fn any_variable(&mut self) -> Flow {
        self.tracer.whole(&Flow::request());
        Flow::default()
    }

    pub(super) fn is_element_index(&mut self, name: &str) -> bool {
        let binding = self.position(name).and_then(|at| self.bindings.get(at));
        binding.is_some_and(|binding| matches!(binding.name, Name::Index(_)))
    }

    pub(super) fn text(&mut self, Text { template, reads: _ }: &Text) {
        self.render(template);
    }

    pub(super) fn tree(&mut self, Tree { template, reads: _ }: &Tree) -> Flow {
        self.value_template(template.root())
    }

    pub(super) fn message(
        &mut self,
        RuleMessage {
            source: _,
            template,
        }: &RuleMessage,
    ) {
        template.iter().for_each(|template| self.render(template));
    }

    /// Without `input`, the query runs on the variables.
    pub(super) fn query(&mut self, query: &Query, input: Option<&Flow>) -> Flow {
        match query {
            Query::Fixed(expression, _) => self.expression(expression, input),
            Query::Computed(text) => {
                self.text(text);
                self.any_variable()
            }
        }
    }

    pub(super) fn context(&mut self, entries: &'a [ContextEntry]) {
        for ContextEntry { name, source } in entries {
            let mut origin = WildcardSearch {
                may_be_authored: true,
                searched: Flow::default(),
            };
            let value = match source {
                EntrySource::Variable(variable) => {
                    origin = self.origin(variable.reads());
                    self.variable_entry(variable)
                }
                EntrySource::ConfigMap { name, namespace } => {
                    namespace.iter().chain([name]).for_each(|it| self.text(it));
                    Flow::default()
                }
                EntrySource::ApiCall(call) => self.api_call(call),
                EntrySource::Global { name, query }
                | EntrySource::ImageRegistry {
                    reference: name,
                    query,
                    secrets: _,
                } => {
                    self.text(name);
                    self.lookup_result(query.as_ref())
                }
            };
            self.bindings.push(TracedVariable {
                name: Name::Entry(name),
                value,
                origin,
            });
        }
    }

    fn variable_entry(&mut self, variable: &Variable) -> Flow {
        let Variable {
            value,
            query,
            default,
        } = variable;
        let value = value.as_ref().map(|tree| self.tree(tree));
        let found = match query {
            Some(query) => self.query(query, value.as_ref()),
            None => value.unwrap_or_default(),
        };
        found.or(default.iter().map(|tree| self.tree(tree)).collect())
    }

    fn api_call(&mut self, call: &ApiCall) -> Flow {
        let ApiCall {
            endpoint,
            body,
            query,
            default,
        } = call;
        match endpoint {
            Endpoint::ApiServer(path) => self.text(path),
            Endpoint::Service {
                url,
                ca_bundle,
                headers,
            } => {
                let values = headers.iter().map(|(_, value)| value);
                (values.chain(ca_bundle).chain([url])).for_each(|text| self.text(text));
            }
        }
        let body = body.iter().map(|tree| self.tree(tree)).collect();
        self.tracer.whole(&body);
        let default = default.iter().map(|tree| self.tree(tree)).collect();
        self.lookup_result(query.as_ref()).or(default)
    }

    /// The result of a lookup, which holds no part of the object.
    fn lookup_result(&mut self, query: Option<&Query>) -> Flow {
        self.tracer.looks_up = true;
        query.map_or_else(Flow::default, |it| self.query(it, Some(&Flow::default())))
    }

    /// Runs `body` with the variables of a `foreach` entry, and gives it the element.
    pub(super) fn for_each(
        &mut self,
        each: &'a ForEach,
        usage: ConditionUse,
        body: impl FnOnce(&mut Self, Flow),
    ) {
        let ForEach {
            list,
            context,
            preconditions,
        } = each;
        let listed = self.query(list, None);
        // Anything but a list is one element.
        let element = self.tracer.items(&listed).or(listed.unless_list());
        let origin = self.origin([list.reads()]);
        let (outer, depth) = (self.bindings.len(), self.loop_depth);
        self.loop_depth += 1;
        self.bindings.push(TracedVariable {
            name: Name::Element(depth),
            value: element.clone(),
            origin,
        });
        self.bindings.push(TracedVariable {
            name: Name::Index(depth),
            value: Flow::default(),
            origin: WildcardSearch::default(),
        });
        self.context(context);
        self.conditions(preconditions, usage);
        body(self, element);
        self.bindings.truncate(outer);
        self.loop_depth = depth;
    }

    pub(super) fn conditions(&mut self, Conditions { any, all }: &Conditions, by: ConditionUse) {
        for condition in any.iter().chain(all) {
            self.condition(condition, by);
        }
    }

    pub(super) fn condition(&mut self, condition: &Condition, usage: ConditionUse) {
        let Condition {
            key,
            operator,
            value,
            message,
        } = condition;
        let is_scalar = |side: &Tree| side.template.as_literal().is_some_and(json::is_scalar);
        let is_shallow = matches!(operator, Operator::Equals | Operator::NotEquals)
            && (is_scalar(key) || is_scalar(value));
        let is_honoured = usage.honours_request_wildcards(*operator);
        for side in [key, value] {
            let compared = self.tree(side);
            if !is_shallow {
                self.tracer.whole(&compared);
            }
            let origin = self.origin([&side.reads]);
            if origin.may_be_authored && !is_honoured {
                self.tracer.whole(&origin.searched);
            }
        }
        message.iter().for_each(|message| self.message(message));
    }

    fn origin<'s>(&mut self, all: impl IntoIterator<Item = &'s Sources>) -> WildcardSearch {
        let (mut may_be_authored, mut searched) = (false, Vec::new());
        for Sources { paths, wildcards } in all {
            may_be_authored |= !wildcards.is_empty();
            for (root, fields) in paths.iter().filter_map(|path| path.split_first()) {
                let binding = self.position(root).and_then(|at| self.bindings.get(at));
                if let Some(TracedVariable { name, origin, .. }) = binding {
                    may_be_authored |= origin.may_be_authored;
                    searched.push(self.tracer.copy(&origin.searched));
                    // The engine searches an entry's inputs, and not its value.
                    if matches!(name, Name::Entry(_)) {
                        continue;
                    }
                }
                let value = self.variable(root);
                searched.push(self.tracer.path(&value, fields));
            }
        }
        WildcardSearch {
            may_be_authored,
            searched: searched.into_iter().collect(),
        }
    }
}

//! What a mutation reads: all that it copies, and the places that its patches may touch.

use cel::common::ast::operators;
use serde_json::Value;

use super::cel::{as_text, program};
use super::merge::{MergeType, UNKNOWN_KEY, UNKNOWN_VALUE};
use super::tracer::{Flow, Tracer};
use super::variables::Analysis;
use crate::expr::cel::{Environment, Fold, Node};
use crate::expr::{jmespath, template::Form};
use crate::k8s::merge_schema::MergeSchema;
use crate::k8s::pointer::unescape;
use crate::policy::{
    CelMutation, ConditionUse, JsonPatch, Mutation, MutationLoop, PatchKey, PatchOperation,
    PatchTemplate, PatchType, PointerPart,
};

/// A run of a JSON pointer.
enum PointerRun<'p> {
    Text(&'p str),
    /// Unknown, but with no slash in it.
    Segment,
    Unknown,
}

impl<'a> Analysis<'a> {
    pub(super) fn mutation(&mut self, mutation: &'a Mutation) {
        match mutation {
            Mutation::Merge(written) => {
                let (patch, schema) = (self.patch_template(written), self.tracer.family.schema());
                let is_in_loop = self.loop_depth > 0;
                let merge_type = MergeType::Strategic { is_in_loop };
                self.tracer
                    .merge(&patch, &Flow::object(), schema, merge_type);
            }
            Mutation::Json(JsonPatch::Operations(operations)) => {
                operations.iter().for_each(|it| self.operation(it));
            }
            Mutation::Json(JsonPatch::Computed(text)) => {
                self.text(text);
                self.tracer.whole(&Flow::object());
            }
            Mutation::ForEach(loops) => {
                for MutationLoop {
                    each,
                    is_descending: _,
                    mutation,
                } in loops
                {
                    self.for_each(each, ConditionUse::Mutate, |it, _| it.mutation(mutation));
                }
            }
            Mutation::Cel(mutation) => self.cel_mutation(mutation),
        }
    }

    /// Accounts for a written's variables, and gives as much of the patch as is known without them.
    fn patch_template(&mut self, written: &PatchTemplate) -> Value {
        match written {
            PatchTemplate::Fixed(value) => value.clone(),
            PatchTemplate::Variable(text, _) => {
                self.text(text);
                UNKNOWN_VALUE
            }
            PatchTemplate::List(items) => {
                items.iter().map(|item| self.patch_template(item)).collect()
            }
            PatchTemplate::Map(fields) => {
                let field = |(key, field): &(PatchKey, PatchTemplate)| match key {
                    PatchKey::Fixed(key) => (key.clone(), self.patch_template(field)),
                    PatchKey::Variable(text, _) => {
                        self.text(text);
                        (UNKNOWN_KEY.to_owned(), self.patch_template(field))
                    }
                };
                fields.iter().map(field).collect()
            }
        }
    }

    fn operation(&mut self, operation: &PatchOperation) {
        let PatchOperation {
            op,
            path,
            from,
            value,
        } = operation;
        for written in value.iter().chain([op]) {
            self.patch_template(written);
        }
        for pointer in from.iter().chain([path]) {
            let pieces: Vec<_> = pointer.iter().map(|part| self.piece(part)).collect();
            self.tracer.pointer(&Flow::object(), &pieces);
        }
    }

    fn piece<'p>(&mut self, part: &'p PointerPart) -> PointerRun<'p> {
        let text = match part {
            PointerPart::Fixed(text) => return PointerRun::Text(text),
            PointerPart::Variable(text) => text,
        };
        self.text(text);
        if let Form::Whole(expression) = text.template.form()
            && let jmespath::Node::Field(name) = expression.tree()
            && self.is_element_index(name)
        {
            return PointerRun::Segment;
        }
        PointerRun::Unknown
    }

    fn cel_mutation(&mut self, mutation: &CelMutation) {
        let CelMutation {
            program: shared,
            patches,
            annotations,
            replaces_lists: _,
            is_reinvoked: _,
        } = mutation;
        let expressions = patches.iter().map(|(_, patch)| patch);
        let expressions = expressions.chain(annotations.iter().map(|(_, value)| value));
        program(&mut self.tracer, shared, expressions);
        let template = &self.rule.pod_template;
        let root = self.tracer.path(&Flow::object(), template);
        let schema = (template.iter()).fold(self.tracer.family.schema(), |it, key| it.field(key));
        let mut walk = CelPatchTracer {
            tracer: &mut self.tracer,
            environment: &shared.environment,
        };
        for (kind, patch) in patches {
            match kind {
                PatchType::ApplyConfiguration => walk.configuration(patch.tree(), &root, schema),
                PatchType::Json => walk.operations(patch.tree(), &root),
            }
        }
    }
}

impl Tracer {
    /// Whatever the operation, its place is read whole, and of its parents their type and length.
    fn pointer(&mut self, root: &Flow, pieces: &[PointerRun]) {
        // The first is what stands before the first slash. `None` is one that is not spelt out.
        let mut segments = vec![Some(String::new())];
        for piece in pieces {
            let last = segments.pop().flatten();
            match piece {
                PointerRun::Unknown => break,
                PointerRun::Segment => segments.push(None),
                PointerRun::Text(text) => {
                    let mut runs = text.split('/');
                    segments.push(last.zip(runs.next()).map(|(start, end)| start + end));
                    segments.extend(runs.map(|run| Some(run.to_owned())));
                }
            }
        }
        let is_name = |segment: &&String| *segment != "-" && segment.parse::<i128>().is_err();
        let mut place = self.copy(root);
        for segment in segments.iter().skip(1) {
            place = match segment.as_ref().filter(is_name) {
                Some(name) => self.field(&place, &unescape(name)),
                None => self.members(&place),
            };
        }
        self.whole(&place);
    }
}

/// Finds where a patch written in CEL may land. What it does not know may land anywhere.
struct CelPatchTracer<'w> {
    tracer: &'w mut Tracer,
    environment: &'w Environment,
}

impl<'w> CelPatchTracer<'w> {
    /// Visits the expressions whose value `node` passes on as it is, or joins with `+`.
    fn alternatives(&mut self, node: &'w Node, visit: &mut dyn FnMut(&mut Self, &'w Node)) {
        if !self.tracer.enter() {
            return;
        }
        let inner: Option<Vec<&Node>> = match node {
            Node::Variable(position) => self.environment.variable(*position).map(|it| vec![it]),
            Node::Conditional(operands) => Some(operands.iter().skip(1).collect()),
            Node::Bind(operands) => Some(operands.iter().skip(1).collect()),
            Node::Call(call) if matches!(call.name, operators::ADD | "dyn") => {
                Some(call.arguments.iter().collect())
            }
            _ => None,
        };
        match inner {
            Some(nodes) => (nodes.into_iter()).for_each(|node| self.alternatives(node, visit)),
            None => visit(self, node),
        }
        self.tracer.leave();
    }

    fn configuration(&mut self, node: &'w Node, at: &Flow, schema: MergeSchema) {
        const MERGE_TYPE: MergeType = MergeType::ApplyConfiguration;
        self.alternatives(node, &mut |walk, node| match (node, items_of(node)) {
            (Node::Constant(patch), _) => walk.tracer.merge(patch, at, schema, MERGE_TYPE),
            (Node::Map(entries), _) => {
                for (key, value, _) in entries {
                    let Some(name) = as_text(key) else {
                        return walk.tracer.merge_unknown(at, MERGE_TYPE);
                    };
                    let field = walk.tracer.field(at, name);
                    walk.configuration(value, &field, schema.field(name));
                }
            }
            (_, Some(entries)) => {
                if let Some(item) = walk.tracer.keyed_item(at, schema, MERGE_TYPE) {
                    (entries.into_iter()).for_each(|it| walk.configuration(it, &item, schema));
                }
            }
            (_, None) => walk.tracer.merge_unknown(at, MERGE_TYPE),
        });
    }

    /// `node` gives one operation, or a list of them.
    fn operations(&mut self, node: &'w Node, root: &Flow) {
        self.alternatives(node, &mut |walk, node| match (node, items_of(node)) {
            (Node::Constant(operations), _) => walk.fixed_operations(operations, root),
            (Node::Map(entries), _) => {
                for (key, value, _) in entries {
                    match as_text(key) {
                        Some("path" | "from") => walk.tracer.pointer(root, &pieces(value)),
                        Some(_) => {}
                        None => walk.tracer.whole(root),
                    }
                }
            }
            (Node::Call(call), _) if call.name == "flatten" => {
                (call.arguments.iter().take(1)).for_each(|list| walk.operations(list, root));
            }
            (_, Some(items)) => items.into_iter().for_each(|it| walk.operations(it, root)),
            (_, None) => walk.tracer.whole(root),
        });
    }

    fn fixed_operations(&mut self, operations: &Value, root: &Flow) {
        for operation in operations.as_array().into_iter().flatten() {
            self.fixed_operations(operation, root);
        }
        let written = |key| operations.get(key)?.as_str();
        for text in ["path", "from"].into_iter().filter_map(written) {
            self.tracer.pointer(root, &[PointerRun::Text(text)]);
        }
    }
}

/// The expressions that give the items of a list.
fn items_of(node: &Node) -> Option<Vec<&Node>> {
    match node {
        Node::List(items) => Some(items.iter().map(|(item, _)| item).collect()),
        Node::Loop(repeat) if repeat.fold == Fold::List => Some(vec![&repeat.step]),
        _ => None,
    }
}

fn pieces(pointer: &Node) -> Vec<PointerRun<'_>> {
    match pointer {
        Node::Call(call) if call.name == operators::ADD => {
            call.arguments.iter().flat_map(pieces).collect()
        }
        Node::Call(call) if call.name == "jsonpatch.escapeKey" => vec![PointerRun::Segment],
        other => vec![as_text(other).map_or(PointerRun::Unknown, PointerRun::Text)],
    }
}

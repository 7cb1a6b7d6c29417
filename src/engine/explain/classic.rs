//! The steps of a ClusterPolicy or Policy: variables, conditions, loops and changes.

use std::ptr;

use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::redaction::{Visibility, WITHHELD_MESSAGE};
use super::{Explainer, StepWriter, TraceStep};
use crate::engine::context::Loaded;
use crate::engine::pod_security::FailedCheck;
use crate::engine::request::Request;
use crate::engine::result::RuleResult;
use crate::engine::rule::Invocation;
use crate::engine::scope::{Frame, View, elements};
use crate::expr::EvalError;
use crate::expr::jmespath::Data;
use crate::expr::template::{Form, Part, Template, ValueNode};
use crate::k8s::support::locked;
use crate::policy::{Check, Condition, Conditions, ContextEntry, ForEach, Query, Rule, Text, Tree};

/// The variables that a values file gives in place of the rule's own.
pub(super) fn presets(invocation: &Invocation, visibility: Visibility) -> Vec<TraceStep> {
    let (policy, rule) = (invocation.selected.policy, invocation.selected.rule);
    let given = invocation.facts.preset(policy.key(), &rule.name);
    let given = given.and_then(Value::as_object).into_iter().flatten();
    let is_public = visibility == Visibility::Whole;
    let step = |(name, value): (&String, &Value)| {
        TraceStep::new("variable", name, "given").with("value", value, is_public)
    };
    let given = given.filter(|(_, value)| **value != json!({}));
    given.map(step).collect()
}

pub(super) fn unused_variables(rule: &Rule, steps: &[TraceStep]) -> Vec<TraceStep> {
    let has_step = |entry: &ContextEntry| {
        (steps.iter()).any(|step| step.kind == "variable" && step.at == entry.name)
    };
    let unused = rule.context.iter().filter(|entry| !has_step(entry));
    let step = |name| TraceStep::new("variable", name, "not loaded, as nothing asked for it");
    unused.map(|entry| step(&entry.name)).collect()
}

/// The text as it was written, give or take spaces.
fn source(template: &Template) -> String {
    let part = |part: &Part| match part {
        Part::Text(text) => text.clone(),
        Part::Variable(expression) => format!("{{{{ {} }}}}", expression.as_str()),
    };
    match template.form() {
        Form::Literal(text) => text.to_string(),
        Form::Whole(expression) => format!("{{{{ {} }}}}", expression.as_str()),
        Form::Joined(parts) => parts.iter().map(part).collect(),
    }
}

fn operand(tree: &Tree) -> String {
    fn text(node: &ValueNode) -> String {
        match node {
            ValueNode::Literal(value) => value.to_string(),
            ValueNode::Text(template) => source(template),
            ValueNode::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(text)).join(", "))
            }
            ValueNode::Map(_) => "{...}".to_owned(),
        }
    }
    text(tree.template.root())
}

fn list_source(list: &Query) -> String {
    match list {
        Query::Fixed(expression, _) => expression.as_str().to_owned(),
        Query::Computed(text) => source(&text.template),
    }
}

/// The kind of step for one of `rule`'s conditions, and its place. `None` for an exception's.
fn place_of(rule: &Rule, condition: &Condition) -> Option<(&'static str, String)> {
    let within = |block: &Conditions| {
        let lists = [("any", &block.any), ("all", &block.all)];
        lists.into_iter().find_map(|(name, list)| {
            let index = list.iter().position(|each| ptr::eq(each, condition))?;
            Some(format!("{name}[{index}]"))
        })
    };
    let loops = rule.body.loops().into_iter();
    let targets = rule.body.existing_mutation().into_iter();
    let mut preconditions = (loops.map(|(each, _)| &each.preconditions))
        .chain(
            targets
                .flat_map(|it| it.targets())
                .map(|it| &it.preconditions),
        )
        .chain([&rule.preconditions]);
    let found = preconditions
        .find_map(within)
        .map(|at| ("precondition", at));
    found.or_else(|| {
        let denials = deny_blocks(&rule.body.validation()?.check);
        Some(("deny", denials.into_iter().find_map(within)?))
    })
}

fn deny_blocks(check: &Check) -> Vec<&Conditions> {
    match check {
        Check::Deny(conditions) => vec![conditions],
        Check::ForEach(loops) => loops.iter().flat_map(|it| deny_blocks(&it.check)).collect(),
        _ => Vec::new(),
    }
}

/// How many loops enclose the one over `list`. `None` if no loop of `rule` is over it.
fn depth_of(rule: &Rule, list: &Query) -> Option<usize> {
    let mut loops = rule.body.loops().into_iter();
    loops.find_map(|(each, depth)| ptr::eq(&each.list, list).then_some(depth))
}

impl StepWriter<'_> {
    pub(in crate::engine) fn condition(
        self,
        view: &View,
        condition: &Condition,
        [key, value]: [&Value; 2],
        holds: bool,
    ) {
        let place = place_of(self.run.rule, condition);
        let (kind, at) = place.unwrap_or(("condition", String::new()));
        let [left, right] = [&condition.key, &condition.value].map(operand);
        let text = format!("{left} {} {right}", condition.operator.name());
        let is_public = |tree: &Tree| self.is_public(view, &tree.reads.paths);
        let step = TraceStep::new(kind, at, &text).holding(Some(holds));
        let step = step.with("key", key, is_public(&condition.key));
        self.write(step.with("value", value, is_public(&condition.value)));
    }

    pub(in crate::engine) fn entry(
        self,
        view: &View,
        entry: &ContextEntry,
        loaded: &Result<Loaded, EvalError>,
    ) {
        let step = |text: &str| TraceStep::new("variable", &entry.name, text);
        self.write(match loaded {
            // The rest of a ConfigMap would crowd out what a rule reads.
            Ok(value) if value.get("kind").is_some_and(|kind| kind == "ConfigMap") => {
                let data = json!({"data": value.get("data")});
                step("").with("value", &data, self.is_public_entry(view, entry))
            }
            Ok(value) => step("").with("value", value, self.is_public_entry(view, entry)),
            Err(error) => step(&format!("failed: {}", self.cause(error))),
        });
    }

    /// A string of a pattern, a patch or a lookup, with its variables filled in.
    pub(in crate::engine) fn expansion(self, view: &View, text: &Text, value: &Value) {
        if text.template.as_literal().is_none() {
            let step = TraceStep::new("variable", source(&text.template), "");
            self.write_once(step.with("value", value, self.is_public(view, &text.reads.paths)));
        }
    }

    /// Also shows errors that do not end the rule, such as one in an element's precondition.
    pub(in crate::engine) fn error(self, error: &EvalError) {
        self.write_once(TraceStep::new("error", "", &self.cause(error)));
    }

    pub(super) fn cause(self, error: &EvalError) -> String {
        match error {
            EvalError::Limit(text) => text.clone(),
            _ if self.sees_no_secret() => error.to_string(),
            _ => format!("the cause is {WITHHELD_MESSAGE}"),
        }
    }

    pub(in crate::engine) fn query(self, query: &Query, found: &Result<Data, EvalError>) {
        if let Some(depth) = depth_of(self.run.rule, query) {
            let count = found.as_ref().map_or(0, |list| elements(list).count());
            let text = format!("{count} element{}", if count == 1 { "" } else { "s" });
            self.set_depth(depth);
            self.write(TraceStep::new("foreach", list_source(query), &text));
        }
    }

    /// `frame` is that of the loop, not of the element.
    pub(in crate::engine) fn element(
        self,
        frame: &Frame,
        each: &ForEach,
        index: usize,
        of: &Value,
    ) {
        let depth = depth_of(self.run.rule, &each.list).unwrap_or(0);
        let is_public = self.is_public(&frame.all(), &each.list.reads().paths);
        self.set_depth(depth);
        self.write(TraceStep::new("element", index.to_string(), "").with("value", of, is_public));
        self.set_depth(depth + 1);
    }

    pub(in crate::engine) fn violations(self, violations: &[FailedCheck]) {
        for (control, error) in violations.iter().flat_map(FailedCheck::errors) {
            let text = if self.sees_no_secret() {
                error
            } else {
                WITHHELD_MESSAGE
            };
            self.write(TraceStep::new("podSecurity", control, text).holding(Some(false)));
        }
    }
}

pub(super) fn changes(visibility: Visibility, from: &Value, to: &Value) -> Vec<TraceStep> {
    let step = |operation: &PatchOperation| {
        let path = operation.path().to_string();
        let is_public = visibility.shows(&Vec::from_iter(path.split('/').skip(1)));
        let mut step = TraceStep::new("change", &path, "");
        let is_insertion = matches!(operation, PatchOperation::Add(_));
        if let Some(old) = from.pointer(&path).filter(|_| !is_insertion) {
            step = step.with("from", old, is_public);
        }
        match operation {
            PatchOperation::Add(add) => step.with("to", &add.value, is_public),
            PatchOperation::Replace(new) => step.with("to", &new.value, is_public),
            _ => step.with("to", &Value::Null, true),
        }
    };
    // Even a path may hold a Secret's data, as a key.
    match visibility {
        Visibility::Nothing => vec![TraceStep::new("change", "", WITHHELD_MESSAGE)],
        _ => json_patch::diff(from, to).0.iter().map(step).collect(),
    }
}

impl Explainer {
    #[cold]
    pub(in crate::engine) fn patched(&self, request: &Request, result: &RuleResult, to: &Value) {
        locked(&self.0).is_tainted |= result.may_have_copied_credential();
        let steps = changes(self.visibility_of(request), request.object(), to);
        self.with_record(|record| {
            record.depth = 0;
            steps.into_iter().for_each(|step| record.push(step));
        });
    }
}

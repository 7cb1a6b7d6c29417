//! The steps of a ClusterPolicy or Policy: variables, conditions, loops and changes.

use std::ptr;

use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::secrecy::{Sight, WITHHELD_MESSAGE};
use super::{Explainer, Scribe, Step};
use crate::engine::context::Loaded;
use crate::engine::pod_security::Violation;
use crate::engine::result::RuleResult;
use crate::engine::rule::Trial;
use crate::engine::scope::{Frame, View, elements};
use crate::expr::EvalError;
use crate::expr::jmespath::Data;
use crate::expr::template::{Form, Part, Template, ValueNode};
use crate::k8s::support::locked;
use crate::policy::{
    Body, Check, Condition, Conditions, Entry, Loop, Mutation, Query, Rule, Text, Tree,
};

/// The variables that a values file gives in place of the rule's own.
pub(super) fn presets(trial: &Trial, sight: Sight) -> Vec<Step> {
    let (policy, rule) = (trial.selected.policy, trial.selected.rule);
    let given = trial.facts.lookups.preset(policy.key(), &rule.name);
    let given = given.and_then(Value::as_object).into_iter().flatten();
    let step = |(name, value): (&String, &Value)| {
        Step::new("variable", name, "given").with("value", value, sight == Sight::Whole)
    };
    let given = given.filter(|(_, value)| **value != json!({}));
    given.map(step).collect()
}

pub(super) fn unused_variables(rule: &Rule, steps: &[Step]) -> Vec<Step> {
    let is_told =
        |entry: &Entry| (steps.iter()).any(|step| step.kind == "variable" && step.at == entry.name);
    let unused = rule.context.iter().filter(|entry| !is_told(entry));
    unused
        .map(|entry| {
            Step::new(
                "variable",
                &entry.name,
                "not loaded, as nothing asked for it",
            )
        })
        .collect()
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

/// A rule's loops, each with how many others enclose it, and its blocks of conditions.
#[derive(Default)]
struct Outline<'r> {
    loops: Vec<(&'r Loop, usize)>,
    blocks: Vec<(&'static str, &'r Conditions)>,
}

impl<'r> Outline<'r> {
    fn of(rule: &'r Rule) -> Self {
        let mut outline = Self::default();
        outline.blocks.push(("precondition", &rule.preconditions));
        match &rule.body {
            Body::Validate(validation) => outline.check(&validation.check, 0),
            Body::Mutate { mutation, .. } => outline.mutation(mutation, 0),
            Body::Unrunnable { .. } => {}
        }
        outline
    }

    fn add(&mut self, each: &'r Loop, depth: usize) {
        self.loops.push((each, depth));
        (self.blocks).push(("precondition", &each.preconditions));
    }

    fn check(&mut self, check: &'r Check, depth: usize) {
        match check {
            Check::Deny(conditions) => self.blocks.push(("deny", conditions)),
            Check::ForEach(loops) => loops.iter().for_each(|entry| {
                self.add(&entry.each, depth);
                self.check(&entry.check, depth + 1);
            }),
            _ => {}
        }
    }

    fn mutation(&mut self, mutation: &'r Mutation, depth: usize) {
        if let Mutation::ForEach(loops) = mutation {
            for entry in loops {
                self.add(&entry.each, depth);
                self.mutation(&entry.mutation, depth + 1);
            }
        }
    }

    /// `None` for the condition of an exception.
    fn place(&self, condition: &Condition) -> Option<(&'static str, String)> {
        self.blocks.iter().find_map(|(kind, block)| {
            let within = |name, list: &[Condition]| {
                let index = list.iter().position(|each| ptr::eq(each, condition))?;
                Some((*kind, format!("{name}[{index}]")))
            };
            within("any", &block.any).or_else(|| within("all", &block.all))
        })
    }

    fn depth_of(&self, list: &Query) -> Option<usize> {
        let mut loops = self.loops.iter();
        let found = loops.find(|(each, _)| ptr::eq(&each.list, list));
        found.map(|(_, depth)| *depth)
    }
}

impl Scribe<'_> {
    pub(in crate::engine) fn condition(
        self,
        view: &View,
        condition: &Condition,
        [key, value]: [&Value; 2],
        holds: bool,
    ) {
        let place = Outline::of(self.run.rule).place(condition);
        let (kind, at) = place.unwrap_or(("condition", String::new()));
        let [left, right] = [&condition.key, &condition.value].map(operand);
        let text = format!("{left} {} {right}", condition.operator.name());
        let is_public = |tree: &Tree| self.is_public(view, &tree.reads.paths);
        let step = Step::new(kind, at, &text).holding(Some(holds)).with(
            "key",
            key,
            is_public(&condition.key),
        );
        self.write(step.with("value", value, is_public(&condition.value)));
    }

    pub(in crate::engine) fn entry(
        self,
        view: &View,
        entry: &Entry,
        loaded: &Result<Loaded, EvalError>,
    ) {
        let step = |text: &str| Step::new("variable", &entry.name, text);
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
            let step = Step::new("variable", source(&text.template), "");
            self.write_once(step.with("value", value, self.is_public(view, &text.reads.paths)));
        }
    }

    /// Some errors end nothing, such as that in the precondition of an element.
    pub(in crate::engine) fn error(self, error: &EvalError) {
        self.write_once(Step::new("error", "", &self.cause(error)));
    }

    pub(super) fn cause(self, error: &EvalError) -> String {
        match error {
            EvalError::Limit(text) => text.clone(),
            _ if self.is_clear() => error.to_string(),
            _ => format!("the cause is {WITHHELD_MESSAGE}"),
        }
    }

    pub(in crate::engine) fn query(self, query: &Query, found: &Result<Data, EvalError>) {
        if let Some(depth) = Outline::of(self.run.rule).depth_of(query) {
            let count = found.as_ref().map_or(0, |list| elements(list).count());
            let text = format!("{count} element{}", if count == 1 { "" } else { "s" });
            self.stand_at(depth);
            self.write(Step::new("foreach", list_source(query), &text));
        }
    }

    /// `frame` is that of the loop, not of the element.
    pub(in crate::engine) fn element(self, frame: &Frame, each: &Loop, index: usize, of: &Value) {
        let depth = Outline::of(self.run.rule).depth_of(&each.list).unwrap_or(0);
        let is_public = self.is_public(&frame.all(), &each.list.reads().paths);
        self.stand_at(depth);
        self.write(Step::new("element", index.to_string(), "").with("value", of, is_public));
        self.stand_at(depth + 1);
    }

    pub(in crate::engine) fn violations(self, violations: &[Violation]) {
        for (control, error) in violations.iter().flat_map(Violation::errors) {
            let text = if self.is_clear() {
                error
            } else {
                WITHHELD_MESSAGE
            };
            self.write(Step::new("podSecurity", control, text).holding(Some(false)));
        }
    }
}

impl Explainer {
    #[cold]
    pub(in crate::engine) fn patched(&self, trial: &Trial, result: &RuleResult, to: &Value) {
        locked(&self.0).is_tainted |= result.may_have_copied_credential();
        let (sight, from) = (self.sight_of(trial.request), trial.request.object());
        let step = |operation: &PatchOperation| {
            let path = operation.path().to_string();
            let is_public = sight.shows(&Vec::from_iter(path.split('/').skip(1)));
            let mut step = Step::new("change", &path, "");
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
        let steps = match sight {
            Sight::Nothing => vec![Step::new("change", "", WITHHELD_MESSAGE)],
            _ => json_patch::diff(from, to).0.iter().map(step).collect(),
        };
        self.with_record(|record| {
            record.depth = 0;
            steps.into_iter().for_each(|step| record.push(step));
        });
    }
}

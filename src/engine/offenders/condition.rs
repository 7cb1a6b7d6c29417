//! The offenders of a `deny`: what each condition that holds has read, and what would not be denied.

use serde_json::Value;

use super::list::{OffenderList, Place};
use crate::engine::scope::View;
use crate::expr::template::{Form, Part, Template, ValueNode};
use crate::k8s::json::unquoted;
use crate::policy::{Condition, ConditionUse, Conditions, Operator, Relation, Tree};

impl OffenderList<'_> {
    pub(super) fn denied(&mut self, conditions: &Conditions, view: &View, element: Option<&Place>) {
        if !(view.decide(conditions, ConditionUse::Restrict)).is_ok_and(|it| it.holds) {
            return;
        }
        let holds = |it: &&Condition| view.holds(it, ConditionUse::Restrict) == Ok(true);
        let root = Place::root();
        let place = element.unwrap_or(&root);
        let mut has_line = false;
        for condition in conditions.any.iter().filter(holds) {
            has_line |= self.condition(condition, view, place).is_some();
        }
        for condition in &conditions.all {
            // To undo one of these is enough.
            self.prefix = if has_line { "or else " } else { "" }.to_owned();
            has_line |= self.condition(condition, view, place).is_some();
        }
        self.prefix.clear();
        if !has_line && element.is_some() {
            self.within(
                place,
                &[],
                &Value::Object(Default::default()),
                "no such element",
            );
        }
    }

    /// `None` for one that no change to the object can undo, such as a test of the user.
    fn condition(&mut self, condition: &Condition, view: &View, place: &Place) -> Option<()> {
        let Condition { key, value, .. } = condition;
        let reads = |tree: &Tree, wanted: fn(&[String]) -> bool| {
            tree.reads.paths.iter().any(|path| wanted(path))
        };
        let is_direct: fn(&[String]) -> bool = |path| match path {
            [root, field, ..] if root == "request" => field == "object",
            [root, ..] => root.starts_with("element") || root == "images",
            [] => false,
        };
        let is_variable: fn(&[String]) -> bool =
            |path| (path.first()).is_some_and(|it| it != "request" && !it.starts_with("service"));
        let is_key = [is_direct, is_variable].into_iter().find_map(|wanted| {
            (reads(key, wanted).then_some(true)).or(reads(value, wanted).then_some(false))
        })?;
        let (subject, other) = if is_key { (key, value) } else { (value, key) };
        let is_shown = |tree: &Tree| {
            let source = written_tree(tree).to_string();
            tree.reads.paths.is_empty()
                || place.is_shown && self.may_show(&source, &tree.reads, view)
        };
        let operand = match view.tree(other) {
            Ok(it) if is_shown(other) && !self.quotes_env(&it) => it.into_owned(),
            _ => written_tree(other),
        };
        let expected = format!("{} {operand}", opposite(condition.operator, is_key));
        let (found, source) = (view.tree(subject).ok()?, unquoted(&written_tree(subject)));
        let near = Place {
            path: place.path.clone(),
            computed: None,
            is_shown: is_shown(subject),
        };
        match plain_path(subject, &source) {
            Some([root, steps @ ..]) if root == "element" => {
                self.within(place, steps, &found, expected.trim());
            }
            Some([root, field, path @ ..]) if root == "request" && field == "object" => {
                self.field(path, expected.trim());
            }
            _ => self.computed(&near, &source, &found, expected.trim()),
        }
        Some(())
    }
}

/// The path that `source` is, if it is no more than that and a fallback.
fn plain_path<'t>(tree: &'t Tree, source: &str) -> Option<&'t [String]> {
    let [path] = tree.reads.paths.as_slice() else {
        return None;
    };
    let inner = source.strip_prefix("{{")?.strip_suffix("}}")?;
    let start = inner.split("||").next()?.trim().replace('"', "");
    (start == path.join(".")).then_some(path)
}

/// What one side must be, to the other, for the condition not to hold.
fn opposite(operator: Operator, is_key: bool) -> &'static str {
    use Operator::*;
    match (operator, is_key) {
        (Equals, _) => "anything but",
        (NotEquals, _) => "",
        (AnyIn, _) => "none of",
        (AllIn | In, true) => "something outside",
        (AllIn | In, false) => "a list without",
        (AnyNotIn | NotIn, true) => "only",
        (AnyNotIn | NotIn, false) => "a list with",
        (AllNotIn, _) => "at least one of",
        (Order(relation) | DurationOrder(relation), _) => match (relation, is_key) {
            (Relation::Greater, true) | (Relation::Less, false) => "at most",
            (Relation::Less, true) | (Relation::Greater, false) => "at least",
            (Relation::GreaterOrEqual, true) | (Relation::LessOrEqual, false) => "less than",
            (Relation::LessOrEqual, true) | (Relation::GreaterOrEqual, false) => "more than",
            (Relation::Equal, _) => "anything but",
            (Relation::NotEqual, _) => "",
        },
    }
}

/// As the policy has it.
pub(super) fn written(template: &Template) -> String {
    let variable = |source: &str| format!("{{{{ {} }}}}", source.trim());
    let part = |part: &Part| match part {
        Part::Text(text) => text.clone(),
        Part::Variable(expression) => variable(expression.as_str()),
    };
    match template.form() {
        Form::Literal(text) => unquoted(text),
        Form::Whole(expression) => variable(expression.as_str()),
        Form::Joined(parts) => parts.iter().map(part).collect(),
    }
}

pub(super) fn written_tree(tree: &Tree) -> Value {
    written_node(tree.template.root())
}

fn written_node(node: &ValueNode) -> Value {
    match node {
        ValueNode::Literal(value) => value.clone(),
        ValueNode::Text(template) => written(template).into(),
        ValueNode::List(items) => items.iter().map(written_node).collect(),
        ValueNode::Map(entries) => (entries.iter())
            .map(|entry| (written(&entry.key), written_node(&entry.value)))
            .collect(),
    }
}

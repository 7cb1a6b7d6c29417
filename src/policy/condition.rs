//! Preconditions, deny conditions and the conditions of an exception.

use serde_json::Value;

use self::Operator::{DurationOrder, Order};
use super::diagnostic::suggestion;
use super::reader::{Node, PolicyReader};
use super::scalar::Relation::{self, Greater, GreaterOrEqual, Less, LessOrEqual};
use super::variables::{RuleMessage, Tree};

/// Holds when some condition of `any` (if it has any) and every one of `all` does.
#[derive(Default)]
pub(crate) struct Conditions {
    pub(crate) any: Vec<Condition>,
    pub(crate) all: Vec<Condition>,
}

impl Conditions {
    pub(crate) fn is_empty(&self) -> bool {
        self.any.is_empty() && self.all.is_empty()
    }
}

pub(crate) struct Condition {
    pub(crate) key: Tree,
    pub(crate) operator: Operator,
    pub(crate) value: Tree,
    pub(crate) message: Option<RuleMessage>,
}

/// What follows when conditions hold, which decides whether a request's wildcards count.
///
/// In Kyverno a `*` sent with a request is "in" every list. That lets it through an allow list,
/// but also lets a deny list of RBAC resources catch `*`. So it counts only against the sender.
#[derive(Clone, Copy)]
pub(crate) enum ConditionUse {
    Restrict,
    Mutate,
    Exempt,
}

impl ConditionUse {
    pub(crate) fn honours_request_wildcards(self, operator: Operator) -> bool {
        match self {
            Self::Restrict => !operator.is_negative(),
            Self::Mutate => false,
            Self::Exempt => operator.is_negative(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Equals,
    NotEquals,
    AnyIn,
    AllIn,
    AnyNotIn,
    AllNotIn,
    In,
    NotIn,
    Order(Relation),
    DurationOrder(Relation),
}

impl Operator {
    pub(crate) fn name(self) -> &'static str {
        let found = OPERATORS.iter().rfind(|(_, known)| *known == self);
        found.map_or("", |(name, _)| name)
    }

    pub(crate) fn is_deprecated(self) -> bool {
        matches!(self, Self::In | Self::NotIn)
    }

    /// Whether a match between key and value counts against the condition.
    pub(crate) fn is_negative(self) -> bool {
        matches!(
            self,
            Self::NotEquals | Self::AnyNotIn | Self::AllNotIn | Self::NotIn
        )
    }
}

const OPERATORS: [(&str, Operator); 18] = [
    ("Equal", Operator::Equals),
    ("Equals", Operator::Equals),
    ("NotEqual", Operator::NotEquals),
    ("NotEquals", Operator::NotEquals),
    ("AnyIn", Operator::AnyIn),
    ("AllIn", Operator::AllIn),
    ("AnyNotIn", Operator::AnyNotIn),
    ("AllNotIn", Operator::AllNotIn),
    ("In", Operator::In),
    ("NotIn", Operator::NotIn),
    ("GreaterThan", Order(Greater)),
    ("GreaterThanOrEquals", Order(GreaterOrEqual)),
    ("LessThan", Order(Less)),
    ("LessThanOrEquals", Order(LessOrEqual)),
    ("DurationGreaterThan", DurationOrder(Greater)),
    ("DurationGreaterThanOrEquals", DurationOrder(GreaterOrEqual)),
    ("DurationLessThan", DurationOrder(Less)),
    ("DurationLessThanOrEquals", DurationOrder(LessOrEqual)),
];

impl PolicyReader {
    pub(super) fn conditions(&mut self, parent: &Node, key: &str) -> Conditions {
        (parent.get(key).map(|node| self.as_conditions(&node))).unwrap_or_default()
    }

    pub(super) fn as_conditions(&mut self, node: &Node) -> Conditions {
        if node.value.is_array() {
            let items = self.as_list(node).into_iter();
            let all = items.filter_map(|it| self.as_condition(&it)).collect();
            return Conditions {
                any: Vec::new(),
                all,
            };
        }
        self.fields(node, &["any", "all"]);
        Conditions {
            any: self.each(node, "any", Self::as_condition),
            all: self.each(node, "all", Self::as_condition),
        }
    }

    fn as_condition(&mut self, node: &Node) -> Option<Condition> {
        self.fields(node, &["key", "operator", "value", "message"]);
        let [key, value] = ["key", "value"].map(|name| {
            self.as_tree(&node.child(name, node.value.get(name).unwrap_or(&Value::Null)))
        });
        let message = self.message(node, "message");
        let operator = self.operator(node)?;
        Some(Condition {
            key: key?,
            operator,
            value: value?,
            message,
        })
    }

    fn operator(&mut self, node: &Node) -> Option<Operator> {
        let name = self.required_text(node, "operator")?;
        let field = node.path_to("operator");
        let found = OPERATORS
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name));
        let Some((_, operator)) = found else {
            let fix = suggestion(name, &OPERATORS.map(|(known, _)| known));
            let message = format!("entered value of `operator` is invalid: `{name}`; {fix}");
            return self.invalid(&node.get("operator")?, message);
        };
        let successors = match operator {
            Operator::In => "AllIn or AnyIn",
            Operator::NotIn => "AllNotIn or AnyNotIn",
            _ => return Some(*operator),
        };
        let notice = format!("Operator {name} has been deprecated and will be removed soon.");
        self.warn(&field, format!("{notice} Use {successors} instead"));
        Some(*operator)
    }
}

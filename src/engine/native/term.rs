//! A translated CEL expression, with what is known of its errors.

use std::rc::Rc;

use super::Untranslatable;
use super::code::{Code, code};
use super::logic::{FALSE, TRUE, Test};
use super::reads::FieldPath;
use super::value::{ANY, LIST, STRING, Value};

#[derive(Clone)]
pub(super) struct Term {
    /// Its code has the type `dyn`.
    pub(super) value: Value,
    pub(super) is_optional: bool,
    /// Holds only where the engine raises an error. Where it misses one, the code raises it.
    pub(super) errs: Test,
    /// For a boolean made of others: when it is not true, and when it is not false.
    pub(super) verdicts: Option<(Test, Test)>,
    /// For a path such as `a.b.c`: the errors of `a`, and the optional `a.?b.?c`.
    pub(super) run: Option<(Test, Code)>,
    /// Whether, if it is a list, its order is the engine's. That of a map's keys is not.
    pub(super) is_ordered: Test,
    /// The value, if it is a literal.
    pub(super) constant: Option<Rc<serde_json::Value>>,
}

impl Term {
    pub(super) fn new(code: Code, errs: Test) -> Self {
        let value = Value::new(code, ANY);
        Self {
            value,
            is_optional: false,
            errs,
            verdicts: None,
            run: None,
            is_ordered: TRUE,
            constant: None,
        }
    }

    pub(super) fn constant(json: &serde_json::Value) -> Self {
        let mut term = Self::new(Value::literal(json).code, FALSE);
        match json {
            serde_json::Value::Array(_) => term.value.types = LIST,
            serde_json::Value::String(_) => term.value.types = STRING,
            _ => {}
        }
        term.constant = Some(Rc::new(json.clone()));
        term
    }

    pub(super) fn typed(code: &impl std::fmt::Display, errs: Test) -> Self {
        Self::new(code!("dyn({code})"), errs)
    }

    pub(super) fn boolean(code: &impl std::fmt::Display, not_true: Test, not_false: Test) -> Self {
        let errs = not_true.clone() & not_false.clone();
        Self {
            verdicts: Some((not_true, not_false)),
            ..Self::typed(code, errs)
        }
    }

    /// False, or an error, which anything but a boolean is.
    pub(super) fn not_true(&self) -> Test {
        let plainly = || self.errs.clone() | self.value.code.is("!=", true);
        self.verdicts
            .clone()
            .map_or_else(plainly, |verdicts| verdicts.0)
    }

    pub(super) fn not_false(&self) -> Test {
        let plainly = || self.errs.clone() | self.value.code.is("!=", false);
        self.verdicts
            .clone()
            .map_or_else(plainly, |verdicts| verdicts.1)
    }

    /// For a value that is or holds any of `parts`: it takes over their paths and their order.
    pub(super) fn made_of<'t>(mut self, parts: impl IntoIterator<Item = &'t Self> + Clone) -> Self {
        self.value.paths = FieldPath::union(parts.clone().into_iter().map(|part| &part.value));
        self.is_ordered = Test::all(parts.into_iter().map(|part| part.is_ordered.clone()));
        self
    }

    /// The code, or unknown where the order of the list may differ from the engine's.
    pub(super) fn in_order(&self) -> Code {
        let is_unordered = !self.is_ordered.clone() & self.value.is(LIST);
        self.value.code.unknown_if(is_unordered)
    }

    /// Fails for an optional.
    pub(super) fn plain(self) -> Result<Self, Untranslatable> {
        match self.is_optional {
            true => Err("it keeps an optional value in a list, a map or one branch".into()),
            false => Ok(self),
        }
    }
}

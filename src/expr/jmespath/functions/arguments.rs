//! A call's arguments, by the type that the function needs. Reading one pays for its size.

use std::{borrow::Cow, sync::Arc};

use regex::Regex;

use super::{CallResult, refusal};
use crate::expr::jmespath::data::{Data, List, Map};
use crate::expr::{Budget, EvalError, re2};
use crate::k8s::number;

pub(in crate::expr::jmespath) struct Arguments<'c, 'a> {
    pub(in crate::expr::jmespath) values: &'c [Data<'a>],
    /// Applies the `&expression` argument, or gives the value itself if the function has none.
    pub(in crate::expr::jmespath) expression: &'c dyn Fn(&Data<'a>) -> CallResult<'a>,
    pub(in crate::expr::jmespath) regex: Option<&'c Arc<Regex>>,
    pub(in crate::expr::jmespath) budget: &'c Budget,
}

impl<'c, 'a> Arguments<'c, 'a> {
    pub(super) fn any(&self, index: usize) -> &'c Data<'a> {
        self.values.get(index).unwrap_or(&Data::NULL)
    }

    pub(super) fn mismatch(&self, index: usize, wanted: &str) -> EvalError {
        let found = self.any(index).type_name();
        refusal(format!(
            "argument {} must be {wanted} (found {found})",
            index + 1
        ))
    }

    pub(super) fn string(&self, index: usize) -> Result<&'c str, EvalError> {
        let text = self
            .any(index)
            .as_str()
            .ok_or_else(|| self.mismatch(index, "a string"))?;
        self.budget.spend_bytes(text.len())?;
        Ok(text)
    }

    /// A string, or a number at the precision of a 32-bit float.
    pub(super) fn text(&self, index: usize) -> Result<Cow<'c, str>, EvalError> {
        match self.any(index).as_f64() {
            Some(number) => Ok((number as f32).to_string().into()),
            None => self.string(index).map(Cow::Borrowed),
        }
    }

    pub(super) fn number(&self, index: usize) -> Result<f64, EvalError> {
        self.any(index)
            .as_f64()
            .ok_or_else(|| self.mismatch(index, "a number"))
    }

    pub(super) fn integer(&self, index: usize) -> Result<i64, EvalError> {
        number::as_integer(self.number(index)?).ok_or_else(|| self.mismatch(index, "an integer"))
    }

    pub(super) fn list(&self, index: usize) -> Result<List<'c, 'a>, EvalError> {
        let list = self
            .any(index)
            .as_list()
            .ok_or_else(|| self.mismatch(index, "an array"))?;
        self.budget.spend_items(list.len())?;
        Ok(list)
    }

    pub(super) fn map(&self, index: usize) -> Result<Map<'c, 'a>, EvalError> {
        let map = self
            .any(index)
            .as_map()
            .ok_or_else(|| self.mismatch(index, "an object"))?;
        self.budget.spend_items(map.len())?;
        Ok(map)
    }

    /// The first argument.
    pub(super) fn regex(&self) -> Result<Arc<Regex>, EvalError> {
        match self.regex {
            Some(regex) => Ok(regex.clone()),
            None => re2::compile_within(self.string(0)?, self.budget),
        }
    }

    /// A string result that is at most a few times the size of the arguments.
    pub(super) fn output(&self, text: impl ToString) -> CallResult<'a> {
        let text = text.to_string();
        self.budget.spend_text(size_of::<String>() + text.len())?;
        Ok(text.into())
    }
}

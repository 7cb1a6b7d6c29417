//! Fills the variables of a patch. What they yield is data: it never adds to the patch's structure.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::scope::View;
use crate::expr::EvalError;
use crate::k8s::yaml;
use crate::policy::{
    Anchor, Fill, JsonPatch, PatchKey, PatchOperation, PatchTemplate, PointerPart, Text,
};

/// Whether keys such as `(name)` and `$patch` mean something in the patch being filled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Markup {
    Interpreted,
    Ignored,
}

impl View<'_> {
    pub(super) fn merge_patch<'d>(
        &self,
        template: &'d PatchTemplate,
    ) -> Result<Cow<'d, Value>, EvalError> {
        match template {
            PatchTemplate::Fixed(patch) => Ok(Cow::Borrowed(patch)),
            _ => self.fill(template, Markup::Interpreted).map(Cow::Owned),
        }
    }

    pub(super) fn json_patch(&self, patch: &JsonPatch) -> Result<Value, EvalError> {
        match patch {
            JsonPatch::Operations(operations) => {
                operations.iter().map(|op| self.operation(op)).collect()
            }
            JsonPatch::Computed(text) => match self.value(text)?.into_owned() {
                Value::String(source) => {
                    self.run().budget.spend_items(source.len())?;
                    // The parser's own error would quote the text.
                    yaml::parse(&source).map_err(|_| {
                        EvalError::Other("the computed patch is neither YAML nor JSON".to_owned())
                    })
                }
                operations => Ok(operations),
            },
        }
    }

    fn operation(&self, operation: &PatchOperation) -> Result<Value, EvalError> {
        let mut filled = Map::new();
        filled.insert("op".to_owned(), self.fill(&operation.op, Markup::Ignored)?);
        filled.insert("path".to_owned(), self.pointer(&operation.path)?);
        if let Some(from) = &operation.from {
            filled.insert("from".to_owned(), self.pointer(from)?);
        }
        if let Some(value) = &operation.value {
            filled.insert("value".to_owned(), self.fill(value, Markup::Ignored)?);
        }
        Ok(filled.into())
    }

    /// A slash from the request stays inside its segment, unless the variable is written as the
    /// start of the pointer. `~` is left alone, since authors write `~1` themselves.
    fn pointer(&self, parts: &[PointerPart]) -> Result<Value, EvalError> {
        let mut pointer = String::new();
        for (position, part) in parts.iter().enumerate() {
            let piece = match part {
                PointerPart::Fixed(text) => Cow::Borrowed(text.as_str()),
                PointerPart::Variable(variable) => match self.text(variable)? {
                    text if position > 0
                        && text.contains('/')
                        && self.is_request_text(variable) =>
                    {
                        text.replace('/', "~1").into()
                    }
                    text => text,
                },
            };
            self.run().budget.append(&mut pointer, &piece)?;
        }
        Ok(pointer.into())
    }

    fn is_request_text(&self, text: &Text) -> bool {
        self.provenance(&text.reads).request
    }

    fn fill(&self, template: &PatchTemplate, markup: Markup) -> Result<Value, EvalError> {
        match template {
            PatchTemplate::Fixed(value) => Ok(value.clone()),
            PatchTemplate::List(items) => {
                items.iter().map(|item| self.fill(item, markup)).collect()
            }
            PatchTemplate::Map(fields) => {
                let field =
                    |(key, field): &(_, _)| Ok((self.key(key, markup)?, self.fill(field, markup)?));
                fields.iter().map(field).collect()
            }
            PatchTemplate::Variable(text, fill) => {
                let value = self.value(text)?;
                self.run().budget.spend_copy(&value)?;
                if markup == Markup::Interpreted
                    && holds_markup(&value)
                    && self.is_request_text(text)
                {
                    return Err(markup_refusal());
                }
                Ok(convert(value.into_owned(), *fill))
            }
        }
    }

    fn key(&self, key: &PatchKey, markup: Markup) -> Result<String, EvalError> {
        let (text, written) = match key {
            PatchKey::Fixed(key) => return Ok(key.clone()),
            PatchKey::Variable(text, written) => (text, written),
        };
        let key = match self.value(text)?.into_owned() {
            Value::String(key) => key,
            Value::Null => return Ok(written.clone()),
            number @ Value::Number(_) if markup == Markup::Ignored => number.to_string(),
            _ => {
                let message = format!("the key {written} must be a string");
                return Err(EvalError::Other(message));
            }
        };
        if markup == Markup::Interpreted
            && is_markup(&key)
            && !is_markup(written)
            && self.is_request_text(text)
        {
            return Err(markup_refusal());
        }
        Ok(key)
    }
}

/// Gives a result the type that it would have had as text in the patch's source.
fn convert(value: Value, fill: Fill) -> Value {
    match (fill, &value) {
        (Fill::Bare, Value::String(text)) => match serde_json::from_str(text) {
            Ok(scalar @ (Value::Number(_) | Value::Bool(_))) => scalar,
            _ => value,
        },
        (Fill::Typed | Fill::Bare, _) | (_, Value::String(_)) => value,
        (Fill::DoubleQuoted, Value::Array(_) | Value::Object(_)) => value,
        (Fill::DoubleQuoted | Fill::Text, _) => value.to_string().into(),
    }
}

fn is_markup(key: &str) -> bool {
    key == "$patch" || Anchor::parse(key).is_some()
}

fn holds_markup(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(holds_markup),
        Value::Object(fields) => fields
            .iter()
            .any(|(key, field)| is_markup(key) || holds_markup(field)),
        _ => false,
    }
}

fn markup_refusal() -> EvalError {
    EvalError::Other(
        "a key from the request has the form of an anchor or of `$patch`, so it cannot be merged"
            .to_owned(),
    )
}

//! Variables nested in an expression. Each fills one place in the tree with a value, so whatever
//! it holds, it cannot change the expression around it.

use serde_json::Value;

use super::{data::Data, json};
use crate::expr::template::{Part, join};
use crate::expr::{Budget, EvalError, Scope};

/// A token with variables in it, by where it stands.
#[derive(Debug)]
pub(crate) enum Slot {
    /// `'a-{{ x }}'` gives a string.
    Text(Vec<Part>),
    /// `` `{{ x }}` `` gives any value.
    Json(Vec<Part>),
    /// `labels."{{ x }}"` gives a field name.
    Field(Vec<Part>),
    /// `map.{{ x }}` gives a field name, or a list of names and indexes.
    Path(Vec<Part>),
    /// `list[{{ x }}]` gives an integer.
    Index(Vec<Part>),
    /// `$x` in an assertion tree gives any value.
    Binding(String),
}

impl Slot {
    /// Its text and its `{{ }}` variables, of which a binding has none.
    pub(crate) fn parts(&self) -> &[Part] {
        match self {
            Self::Text(parts)
            | Self::Json(parts)
            | Self::Field(parts)
            | Self::Path(parts)
            | Self::Index(parts) => parts,
            Self::Binding(_) => &[],
        }
    }

    pub(super) fn root_paths(&self) -> Vec<Vec<String>> {
        self.parts().iter().flat_map(Part::root_paths).collect()
    }

    pub(super) fn fill<'a>(
        &'a self,
        scope: &'a dyn Scope,
        budget: &Budget,
    ) -> Result<Data<'a>, EvalError> {
        let misfit = |cause: &str| EvalError::Other(format!("a nested variable {cause}"));
        match self {
            Self::Text(parts) | Self::Field(parts) => match parts.as_slice() {
                [Part::Variable(only)] => Ok(only.evaluate(scope, budget)?.to_text(budget)?.into()),
                _ => Ok(join(parts, scope, budget)?.into()),
            },
            Self::Json(parts) => literal(parts, scope, budget)?
                .ok_or_else(|| misfit("in backticks must give one JSON value")),
            Self::Path(parts) => {
                let text = join(parts, scope, budget)?;
                budget.spend_items(text.len())?;
                path(text.trim())
                    .ok_or_else(|| misfit("outside quotes must give a plain path, such as a.b[0]"))
            }
            Self::Index(parts) => index(join(parts, scope, budget)?.trim())
                .ok_or_else(|| misfit("in brackets must give an integer")),
            Self::Binding(name) => Ok(scope.variable(name)?.map_or(Data::NULL, Data::Borrowed)),
        }
    }
}

fn index(text: &str) -> Option<Data<'static>> {
    Some(Data::Number(text.parse::<i32>().ok()?.into()))
}

/// Reads names, quoted names and indexes, and nothing that computes.
fn path(mut rest: &str) -> Option<Data<'static>> {
    let mut steps = Vec::new();
    while steps.is_empty() || !rest.is_empty() {
        if let Some(inside) = rest.strip_prefix('[') {
            let number;
            (number, rest) = inside.split_once(']')?;
            steps.push(index(number)?);
            continue;
        }
        if !steps.is_empty() {
            rest = rest.strip_prefix('.')?;
        }
        let name;
        (name, rest) = match rest.strip_prefix('"') {
            Some(inside) => inside
                .split_once('"')
                .filter(|(name, _)| !name.contains('\\'))?,
            None => {
                let plain = rest
                    .bytes()
                    .take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
                Some(rest.split_at(plain.count())).filter(|(name, _)| !name.is_empty())?
            }
        };
        steps.push(name.to_owned().into());
    }
    Some(match <[Data<'_>; 1]>::try_from(steps) {
        Ok([only]) => only,
        Err(steps) => steps.into_iter().collect(),
    })
}

/// A variable inside one of the literal's strings is escaped; elsewhere it must be a whole value.
fn literal<'a>(
    parts: &'a [Part],
    scope: &'a dyn Scope,
    budget: &Budget,
) -> Result<Option<Data<'a>>, EvalError> {
    let mut source = String::new();
    let mut in_string = false;
    for part in parts {
        let variable = match part {
            Part::Text(text) => {
                let quotes = text
                    .replace("\\\\", "")
                    .replace("\\\"", "")
                    .matches('"')
                    .count();
                in_string ^= quotes % 2 == 1;
                budget.append(&mut source, text)?;
                continue;
            }
            Part::Variable(variable) => variable.evaluate(scope, budget)?,
        };
        if parts.len() == 1 && variable.as_str().is_none() {
            return Ok(Some(variable));
        }
        let text = variable.to_text(budget)?;
        if in_string {
            let quoted = json::quoted(&text);
            budget.append(
                &mut source,
                quoted.get(1..quoted.len() - 1).unwrap_or_default(),
            )?;
        } else if serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok() {
            budget.append(&mut source, &text)?;
        } else {
            return Ok(None);
        }
    }
    budget.spend_items(source.len())?;
    let Ok(value) = serde_json::from_str::<Value>(&source) else {
        return Ok(None);
    };
    budget.spend_copy(&value)?;
    Ok(Some(value.into()))
}

//! A label selector as it is written in a query, or for `kubectl --selector`.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use super::names::{is_label_value, is_qualified_name};

const FORMS: &str = "expected KEY, !KEY, KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B), \
                     KEY>NUMBER or KEY<NUMBER, joined by commas";

/// The default matches everything.
#[derive(Clone, Debug, Default)]
pub(crate) struct LabelSelector {
    written: String,
    requirements: Vec<SelectorRequirement>,
}

#[derive(Clone, Debug)]
struct SelectorRequirement {
    key: String,
    test: Operator,
    is_negated: bool,
}

#[derive(Clone, Debug)]
enum Operator {
    Exists,
    In(Vec<String>),
    Above(i64),
    Below(i64),
}

impl LabelSelector {
    pub(crate) fn is_empty(&self) -> bool {
        self.requirements.is_empty()
    }

    pub(crate) fn matches(&self, object: &Value) -> bool {
        let labels = object.pointer("/metadata/labels");
        self.requirements.iter().all(|requirement| {
            let value = labels.and_then(|labels| labels.get(&requirement.key)?.as_str());
            let holds = value.is_some_and(|value| match &requirement.test {
                Operator::Exists => true,
                Operator::In(values) => values.iter().any(|listed| listed == value),
                Operator::Above(bound) => value.parse().is_ok_and(|number: i64| number > *bound),
                Operator::Below(bound) => value.parse().is_ok_and(|number: i64| number < *bound),
            });
            holds != requirement.is_negated
        })
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

impl FromStr for LabelSelector {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let written = written.trim();
        let mut is_in_set = false;
        let parts = written.split(|c| {
            is_in_set = (is_in_set || c == '(') && c != ')';
            c == ',' && !is_in_set
        });
        let requirement = |part: &str| match part.trim() {
            "" => Err(format!("a comma has nothing beside it; {FORMS}")),
            part => {
                SelectorRequirement::parse(part).map_err(|cause| format!("in `{part}`: {cause}"))
            }
        };
        let parts = parts.filter(|_| !written.is_empty());
        Ok(Self {
            written: written.to_owned(),
            requirements: parts.map(requirement).collect::<Result<_, _>>()?,
        })
    }
}

impl SelectorRequirement {
    fn parse(text: &str) -> Result<Self, String> {
        if let Some(name) = text.strip_prefix('!') {
            return Self::new(name.trim_start(), Operator::Exists, true);
        }
        let end = text.find(|c: char| c.is_whitespace() || "=!<>()".contains(c));
        let (name, rest) = text.split_at(end.unwrap_or(text.len()));
        let rest = rest.trim_start();
        let one = |text: &str| value(text).map(|value| Operator::In(vec![value]));
        let (test, is_negated) = if rest.is_empty() {
            (Operator::Exists, false)
        } else if let Some(text) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
            (one(text)?, false)
        } else if let Some(text) = rest.strip_prefix("!=") {
            (one(text)?, true)
        } else if let Some(text) = rest.strip_prefix("in") {
            (set(text)?, false)
        } else if let Some(text) = rest.strip_prefix("notin") {
            (set(text)?, true)
        } else if let Some(text) = rest.strip_prefix('>') {
            (Operator::Above(number(text)?), false)
        } else if let Some(text) = rest.strip_prefix('<') {
            (Operator::Below(number(text)?), false)
        } else {
            return Err(FORMS.to_owned());
        };
        Self::new(name, test, is_negated)
    }

    fn new(key: &str, test: Operator, is_negated: bool) -> Result<Self, String> {
        if !is_qualified_name(key) {
            return Err(format!(
                "`{key}` is not a label's key, such as team or example.com/team"
            ));
        }
        Ok(Self {
            key: key.to_owned(),
            test,
            is_negated,
        })
    }
}

fn value(text: &str) -> Result<String, String> {
    match text.trim() {
        text if is_label_value(text) => Ok(text.to_owned()),
        text => Err(format!(
            "`{text}` is not a label's value: up to 63 letters and digits, with - _ . between them"
        )),
    }
}

fn set(text: &str) -> Result<Operator, String> {
    let inner = (text.trim_start().strip_prefix('('))
        .and_then(|rest| rest.strip_suffix(')'))
        .ok_or("expected values in brackets, as in `team in (red,blue)`")?;
    let values: Result<_, _> = inner.split(',').map(value).collect();
    values.map(Operator::In)
}

fn number(text: &str) -> Result<i64, String> {
    let digits = value(text).ok().and_then(|digits| digits.parse().ok());
    digits.ok_or_else(|| format!("`{}` is not a whole number from 0 up", text.trim()))
}

//! The operators that look a key up in a set.

use serde_json::Value as Json;

use super::code::Code;
use super::condition::Comparison;
use super::logic::{FALSE, Test};
use super::scalar::satisfies;
use super::text::Str;
use super::value::{BOOL, LIST, NUMBER, STRING, Value};
use crate::expr::glob::has_wildcard;
use crate::policy::{Operator, ScalarTerm};

/// The start of a string that may be a range or JSON.
const STRUCTURED: &str = r#"^\s*([\[{"0-9+-]|(true|false|null)\s*$)"#;
const NULL_MEMBER: &str = "<nil>";

enum ValueSet<'v> {
    Known(Vec<String>),
    Members(&'v Value),
    Single(Str),
    Range(Box<ScalarTerm>),
}

impl Comparison {
    pub(super) fn set(&self, key: &Value, operator: Operator, value: &Value) -> Test {
        key.by_type(&[
            (LIST, &|keys| self.list_in(keys, operator, value)),
            (STRING | NUMBER | BOOL, &|key| {
                key.as_text(NULL_MEMBER)
                    .bind(|key| self.scalar_in(key, operator, value))
            }),
        ])
    }

    fn scalar_in(&self, key: &Str, operator: Operator, value: &Value) -> Test {
        let is_negative = operator.is_negative();
        let answer = |set: &ValueSet, exact| self.contains(set, key, exact).negated_if(is_negative);
        let in_text = |text: &Value| {
            let parsed = with_parsed(&text.text(), operator, &|set| answer(set, true));
            (self.value_covers(key, &text.text())).choose((!is_negative).into(), parsed)
        };
        value.by_type(&[
            (LIST, &|list| answer(&members(list), false)),
            (STRING, &in_text),
        ])
    }

    fn list_in(&self, keys: &Value, operator: Operator, value: &Value) -> Test {
        let answer = |set: &ValueSet| {
            let some = |wanted: bool| {
                let is_exact = operator.is_deprecated();
                let test = |key: &Str| self.contains(set, key, is_exact).negated_if(!wanted);
                match members(keys) {
                    ValueSet::Known(keys) => {
                        Test::any(keys.into_iter().map(|key| test(&Str::Known(key))))
                    }
                    _ => keys.any_if_short(|key| key.as_text(NULL_MEMBER).bind(test)),
                }
            };
            match operator {
                Operator::AnyIn => some(true),
                Operator::AnyNotIn | Operator::NotIn => some(false),
                Operator::AllNotIn => !some(true),
                _ => !some(false),
            }
        };
        let in_text = |text: &Value| {
            let is_itself = keys.length().code.is("==", 1)
                & keys.any(|key| key.as_text(NULL_MEMBER).equals(&text.text()));
            is_itself.choose(
                (!operator.is_negative()).into(),
                with_parsed(&text.text(), operator, &answer),
            )
        };
        let in_scalar = |scalar: &Value| match operator {
            Operator::AnyIn | Operator::AnyNotIn => {
                answer(&ValueSet::Single(scalar.as_text(NULL_MEMBER)))
            }
            _ => FALSE,
        };
        value.by_type(&[
            (LIST, &|list| answer(&members(list))),
            (STRING, &in_text),
            (NUMBER | BOOL, &in_scalar),
        ])
    }

    fn contains(&self, set: &ValueSet, key: &Str, is_exact: bool) -> Test {
        let loosely = Test::from(!is_exact);
        let key_is_glob = loosely.clone() & self.key_wildcards.clone() & key.has_wildcard();
        let is_same = |member: &Str| match is_exact {
            true => key.equals(member),
            false => self.value_covers(key, member) | key_is_glob.clone() & key.covers(member),
        };
        match set {
            ValueSet::Known(members) => {
                let wild = members.iter().filter(|member| has_wildcard(member));
                let listed = Code::list(members.iter().map(|member| Code::string(member)));
                let covers_one = match key {
                    Str::Computed(_) if members.len() > 1 => {
                        listed.any(|member| key.covers(&Str::Computed(member.clone())))
                    }
                    _ => Test::any(
                        members
                            .iter()
                            .map(|member| key.covers(&member.as_str().into())),
                    ),
                };
                key.is_among(members.iter().map(String::as_str))
                    | loosely
                        & self.value_wildcards.clone()
                        & Test::any(wild.map(|member| key.fits(member)))
                    | key_is_glob & covers_one
            }
            ValueSet::Members(list) => {
                list.any_if_short(|member| member.as_text(NULL_MEMBER).bind(is_same))
            }
            ValueSet::Single(member) => is_same(member),
            ValueSet::Range(range) => satisfies(range, key),
        }
    }
}

fn members(list: &Value) -> ValueSet<'_> {
    let text = |member: &Json| match Value::literal(member).as_text(NULL_MEMBER) {
        Str::Known(text) => Some(text),
        Str::Computed(_) => (!member.is_number()).then(|| member.to_string()),
    };
    list.known_list()
        .and_then(|all| all.iter().map(text).collect())
        .map_or(ValueSet::Members(list), ValueSet::Known)
}

/// Reads a string as a range, a JSON list or one member, and gives `answer` of that set. Every
/// operator is false for a string that is none of them.
fn with_parsed(text: &Str, operator: Operator, answer: &dyn Fn(&ValueSet) -> Test) -> Test {
    let Str::Known(source) = text else {
        let single =
            Test::from(!operator.is_deprecated()) & answer(&ValueSet::Single(text.clone()));
        return text.matches(STRUCTURED).choose(Test::unknown(), single);
    };
    let listed = || serde_json::from_str(source).ok().map(ValueSet::Known);
    let set = match ScalarTerm::range(source) {
        _ if operator.is_deprecated() => listed(),
        Some(range) => Some(ValueSet::Range(Box::new(range))),
        None if serde_json::from_str::<serde::de::IgnoredAny>(source).is_ok() => listed(),
        None => Some(ValueSet::Single(text.clone())),
    };
    set.map_or(FALSE, |set| answer(&set))
}

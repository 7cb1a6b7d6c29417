//! Blocks of conditions, and the operators that compare two single values.

use semver::Version;

use super::Untranslatable;
use super::code::{Code, code};
use super::logic::{FALSE, TRUE, Test};
use super::scalar::compare_as_number;
use super::scope::{Evaluated, Scope};
use super::text::{Str, symbol};
use super::value::{BOOL, LIST, MAP, NULL, NUMBER, STRING, Value};
use crate::policy::{Condition, ConditionUse, Conditions, Operator, Relation, Tree};

pub(super) struct ConditionResult {
    /// Means something only where there is no error.
    pub(super) holds: Test,
    pub(super) errs: Test,
}

impl ConditionResult {
    pub(super) fn is_met(&self) -> Test {
        !self.errs.clone() & self.holds.clone()
    }
}

impl Scope<'_> {
    pub(super) fn decide(
        &self,
        conditions: &Conditions,
        usage: ConditionUse,
    ) -> Result<ConditionResult, Untranslatable> {
        // Each list stops at the first condition that is `decisive`.
        let short_circuit = |list: &[Condition], decisive: bool| {
            let (mut found, mut errs) = (FALSE, FALSE);
            for condition in list.iter().rev() {
                let ConditionResult { holds, errs: own } = self.condition(condition, usage)?;
                let decides = holds.negated_if(!decisive);
                errs = own | !decides.clone() & errs;
                found = decides | found;
            }
            Ok::<_, Untranslatable>((found, errs))
        };
        let (any_holds, any_errs) = short_circuit(&conditions.any, true)?;
        let (some_fails, all_errs) = short_circuit(&conditions.all, false)?;
        Ok(ConditionResult {
            holds: (Test::from(conditions.any.is_empty()) | any_holds) & !some_fails,
            errs: any_errs | all_errs,
        })
    }

    /// One on the operation alone becomes a list of operations.
    fn condition(
        &self,
        condition: &Condition,
        usage: ConditionUse,
    ) -> Result<ConditionResult, Untranslatable> {
        let mut paths = condition.key.reads.paths.iter();
        if !paths.any(|path| *path == ["request", "operation"]) {
            return self.comparison(condition, usage);
        }
        let mut operations = Vec::new();
        for operation in self.operations() {
            let mut scope = self.clone();
            scope.assumed_operation = Some(operation);
            match scope.comparison(condition, usage)? {
                ConditionResult {
                    holds: Test::Fixed(holds),
                    errs: FALSE,
                } => {
                    operations.extend(holds.then_some(operation));
                }
                _ => return self.comparison(condition, usage),
            }
        }
        let (holds, errs) = (self.is_operation(&operations), FALSE);
        Ok(ConditionResult { holds, errs })
    }

    /// Where a wildcard may come with the request, which would make the author's own plain too.
    fn may_bring_wildcard(&self, path: &[String]) -> Test {
        let keys = Vec::from_iter(path.iter().map(String::as_str));
        let found = match keys.as_slice() {
            ["request", rest @ ..] => (self.request(rest)).map(|(it, taken)| (it, taken + 1)),
            [
                "element" | "serviceAccountName" | "serviceAccountNamespace",
                ..,
            ] => (self.variable(keys.first().unwrap_or(&""))).map(|it| (it, 1)),
            _ => return TRUE,
        };
        let Ok((Evaluated { mut value, .. }, taken)) = found else {
            return TRUE;
        };
        let mut meets_list = FALSE;
        for key in keys.iter().skip(taken) {
            meets_list = meets_list | value.is(LIST);
            value = value.select(key);
        }
        meets_list
            | value.by_type(&[
                (STRING, &|it| it.text().has_wildcard()),
                (MAP | LIST, &|_| TRUE),
            ])
    }

    fn comparison(
        &self,
        condition: &Condition,
        usage: ConditionUse,
    ) -> Result<ConditionResult, Untranslatable> {
        let operator = condition.operator;
        if matches!(operator, Operator::Equals | Operator::NotEquals)
            && let Some(key) = self.overlay(&condition.key)
            && let Some(value) = self.overlay(&condition.value)
        {
            let holds = (key.equals(&value)).negated_if(matches!(operator, Operator::NotEquals));
            let errs = key.errs | value.errs;
            return Ok(ConditionResult { holds, errs });
        }
        let (key, value) = (self.tree(&condition.key)?, self.tree(&condition.value)?);
        let wildcards = |tree: &Tree| {
            let origins = self.origins(&tree.reads);
            match (
                usage.honours_request_wildcards(operator) || !origins.request,
                origins.author_wildcard,
            ) {
                (true, _) => TRUE,
                (false, true) => {
                    let paths = tree.reads.paths.iter();
                    TRUE.unknown_if(Test::any(paths.map(|it| self.may_bring_wildcard(it))))
                }
                (false, false) => FALSE,
            }
        };
        let comparison = Comparison {
            key_wildcards: wildcards(&condition.key),
            value_wildcards: wildcards(&condition.value),
        };
        let holds = key.value.bind(|key| {
            value.value.bind(|value| {
                !key.is(NULL)
                    & match operator {
                        Operator::Equals => comparison.equals(key, value),
                        Operator::NotEquals => !comparison.equals(key, value),
                        Operator::Order(relation) => order(key, relation, value),
                        Operator::DurationOrder(relation) => duration_order(key, relation, value),
                        _ => comparison.set(key, operator, value),
                    }
            })
        });
        let mut texts = key
            .value
            .known_str()
            .into_iter()
            .chain(value.value.known_str());
        if matches!(operator, Operator::Order(_)) && texts.any(|it| Version::parse(it).is_ok()) {
            return Err("it compares versions".into());
        }
        if matches!(operator, Operator::Equals | Operator::NotEquals)
            && key.value.types == LIST
            && !key.value.is_comparable_to(&value.value)
        {
            return Err("it compares flattened lists, or the keys or values of a map".into());
        }
        let errs = key.errors.any() | value.errors.any();
        Ok(ConditionResult { holds, errs })
    }
}

/// For each side, whether `*` and `?` in it are wildcards or plain characters.
pub(super) struct Comparison {
    pub(super) key_wildcards: Test,
    pub(super) value_wildcards: Test,
}

impl Comparison {
    pub(super) fn value_covers(&self, key: &Str, value: &Str) -> Test {
        key.equals(value) | value.has_wildcard() & self.value_wildcards.clone() & value.covers(key)
    }

    fn equals(&self, key: &Value, value: &Value) -> Test {
        let same = |key: &Value| match key.is_comparable_to(value) {
            _ if !value.may_be(key.types) => FALSE,
            true => key.code.is("==", &value.code),
            false => value.is(LIST) & Test::unknown(),
        };
        let of_number = |key: &Value| {
            value.by_type(&[
                (NUMBER, &|value| key.code.is("==", &value.code)),
                (STRING, &|value| {
                    compare_as_number(&value.text(), Relation::Equal, key)
                }),
            ])
        };
        let of_text = |key: &Value| {
            let of_texts = |value: &Value| self.texts_equal(&key.text(), &value.text());
            let of_seconds = |value: &Value| {
                has_duration_unit(&key.text()) & key.text().duration().is("==", seconds(value))
            };
            value.by_type(&[(STRING, &of_texts), (NUMBER, &of_seconds)])
        };
        key.by_type(&[
            (STRING, &of_text),
            (NUMBER, &of_number),
            (LIST, &same),
            (BOOL | MAP, &same),
        ])
    }

    fn texts_equal(&self, key: &Str, value: &Str) -> Test {
        let plainly = match value.is_quantity() | value.has_wildcard() {
            FALSE => key.equals(value),
            _ => {
                let quantities =
                    value.is_quantity() & key.compare_quantities(Relation::Equal, value);
                key.is_quantity()
                    .choose(quantities, self.value_covers(key, value))
            }
        };
        (has_duration_unit(key) & has_duration_unit(value))
            .choose(key.duration().is("==", value.duration()), plainly)
    }
}

/// Whether `text` is written as a duration, which a bare zero is not.
fn has_duration_unit(text: &Str) -> Test {
    text.is_duration() & !text.equals(&"0".into())
}

fn seconds(number: &Value) -> Code {
    let is_huge = number.code.is(">", "1e9") | number.code.is("<", "-1e9");
    code!("duration(string(int({})) + 's')", number.code).unknown_if(is_huge)
}

fn order(key: &Value, relation: Relation, value: &Value) -> Test {
    let mixed = |text: &Value, relation, number: &Value| {
        let (text, operator) = (text.text(), symbol(relation));
        has_duration_unit(&text).choose(
            text.duration().is(operator, seconds(number)),
            compare_as_number(&text, relation, number),
        )
    };
    let of_number = |key: &Value| {
        value.by_type(&[
            (NUMBER, &|value| key.compare_numbers(relation, value)),
            (STRING, &|value| mixed(value, mirrored(relation), key)),
        ])
    };
    let of_texts = |key: &Str, value: &Str| {
        let quantities = (key.is_quantity() & value.is_quantity())
            .choose(key.compare_quantities(relation, value), Test::unknown());
        (has_duration_unit(key) & has_duration_unit(value)).choose(
            key.duration().is(symbol(relation), value.duration()),
            quantities,
        )
    };
    let of_text = |key: &Value| {
        value.by_type(&[
            (NUMBER, &|value| mixed(key, relation, value)),
            (STRING, &|value| of_texts(&key.text(), &value.text())),
        ])
    };
    key.by_type(&[(NUMBER, &of_number), (STRING, &of_text)])
}

fn mirrored(relation: Relation) -> Relation {
    match relation {
        Relation::Greater => Relation::Less,
        Relation::GreaterOrEqual => Relation::LessOrEqual,
        Relation::Less => Relation::Greater,
        Relation::LessOrEqual => Relation::GreaterOrEqual,
        Relation::Equal | Relation::NotEqual => relation,
    }
}

fn duration_order(key: &Value, relation: Relation, value: &Value) -> Test {
    let with_length = |side: &Value, test: &dyn Fn(Code) -> Test| {
        side.by_type(&[
            (NUMBER, &|number| test(seconds(number))),
            (STRING, &|text| {
                text.text().is_duration() & test(text.text().duration())
            }),
        ])
    };
    with_length(key, &|key| {
        with_length(value, &|value| key.is(symbol(relation), value))
    })
}

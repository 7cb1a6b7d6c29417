//! Patterns, with their anchors.

use serde_json::json;

use super::code::code;
use super::logic::{FALSE, TRUE, Test};
use super::reads::{Extent, ReadSet};
use super::scope::{Scope, gather};
use super::value::{LIST, MAP, NULL, Value};
use super::{Untranslatable, scalar};
use crate::policy::{Anchor, FieldName, Pattern, PatternField, PatternShape, Scalar};

#[derive(Clone, PartialEq)]
pub(super) struct PatternResult {
    pub(super) fails: Test,
    /// Means something only where the pattern does not fail.
    pub(super) skips: Test,
}

const PASS: PatternResult = PatternResult::failing(FALSE);

impl PatternResult {
    const fn failing(fails: Test) -> Self {
        Self {
            fails,
            skips: FALSE,
        }
    }

    fn skipping(skips: Test) -> Self {
        Self {
            fails: FALSE,
            skips,
        }
    }

    pub(super) fn passes(&self) -> Test {
        !self.fails.clone() & !self.skips.clone()
    }

    /// This, or if it passes, `next`.
    fn then(self, next: Self) -> Self {
        Self {
            fails: self.fails | !self.skips.clone() & next.fails,
            skips: self.skips | next.skips,
        }
    }

    fn choose(test: &Test, then: Self, otherwise: Self) -> Self {
        Self {
            fails: test.clone().choose(then.fails, otherwise.fails),
            skips: test.clone().choose(then.skips, otherwise.skips),
        }
    }
}

/// The verdict on `subject`, and when a variable of the pattern raises an error instead.
pub(super) fn check(
    pattern: &Pattern,
    subject: &Value,
    scope: &Scope,
) -> Result<(PatternResult, Test), Untranslatable> {
    let has_variable_key = |field: &PatternField| matches!(field.name, FieldName::Variable { .. });
    if any_field(&pattern.root, &has_variable_key) {
        return Err("a key of its pattern is a variable".into());
    }
    let texts = pattern.variables.iter();
    let (variables, errors) = gather(texts.map(|text| scope.template(&text.template)))?;
    let translator = PatternTranslator {
        variables: &variables,
        reads: scope.reads,
    };
    Ok((translator.value(&pattern.root, subject), errors.any()))
}

/// Whether a failure may count as an error, as it does when an anchor's key is nowhere.
pub(super) fn may_fail_as_error(pattern: &Pattern) -> bool {
    any_field(&pattern.root, &|field| {
        matches!(field.anchor, Some(Anchor::Conditional | Anchor::Existence))
    })
}

fn any_field(shape: &PatternShape, test: &dyn Fn(&PatternField) -> bool) -> bool {
    match shape {
        PatternShape::Map(fields) => fields
            .iter()
            .any(|field| test(field) || any_field(&field.shape, test)),
        PatternShape::Each(shape) => any_field(shape, test),
        PatternShape::Positions(shapes) | PatternShape::Exists(shapes) => {
            shapes.iter().any(|shape| any_field(shape, test))
        }
        PatternShape::Nothing | PatternShape::Scalar(_) | PatternShape::Variable(_) => false,
    }
}

struct PatternTranslator<'w> {
    variables: &'w [Value],
    reads: &'w ReadSet,
}

impl PatternTranslator<'_> {
    fn value(&self, shape: &PatternShape, value: &Value) -> PatternResult {
        let wanted = match shape {
            PatternShape::Map(_) => MAP,
            PatternShape::Each(_) | PatternShape::Positions(_) | PatternShape::Exists(_) => LIST,
            PatternShape::Nothing => return PatternResult::failing(TRUE),
            PatternShape::Scalar(leaf) => {
                return self.leaf(value, &|scalar| scalar::matches(leaf, scalar));
            }
            PatternShape::Variable(index) => return self.variable(*index, value),
        };
        if !value.may_be(wanted) {
            return PatternResult::failing(TRUE);
        }
        let (is_wanted, value) = (value.is(wanted), &value.non_null());
        let inner = match shape {
            PatternShape::Map(fields) => self.map(fields, value),
            PatternShape::Positions(shapes) => self.positions(shapes, value),
            PatternShape::Exists(shapes) => {
                self.reads.note(value, Extent::Presence);
                let is_found =
                    |shape| value.any_if_short(|element| self.value(shape, element).passes());
                PatternResult::failing(!Test::all(shapes.iter().map(is_found)))
            }
            PatternShape::Each(shape) => self.each(shape, value),
            _ => PASS,
        };
        PatternResult {
            fails: !is_wanted | inner.fails,
            ..inner
        }
    }

    /// A scalar pattern holds for a list if it does for every element.
    fn leaf(&self, value: &Value, holds: &dyn Fn(&Value) -> Test) -> PatternResult {
        self.reads.content(value);
        if !value.may_be(LIST) {
            return PatternResult::failing(!holds(value));
        }
        if value.schema.is_some() && value.types == LIST {
            return PatternResult::failing(!value.all(holds));
        }
        let all = value
            .is(LIST)
            .pick(value.code.clone(), code!("dyn([{}])", value.code));
        PatternResult::failing(!Value::new(all, LIST).all(holds))
    }

    fn variable(&self, index: usize, value: &Value) -> PatternResult {
        let Some(pattern) = self.variables.get(index) else {
            return PatternResult::failing(Test::unknown());
        };
        let holds =
            |scalar: &Value| pattern.bind(|pattern| scalar::matches_computed(pattern, scalar));
        // A bare `*`, a map or a list would change how the value is walked, and may make it skip.
        let is_leaf = pattern.bind(|it| !it.is(MAP | LIST) & it.code.is("!=", "'*'"));
        let unknown = PatternResult {
            fails: Test::unknown(),
            skips: Test::unknown(),
        };
        PatternResult::choose(&is_leaf, self.leaf(value, &holds), unknown)
    }

    fn each(&self, shape: &PatternShape, list: &Value) -> PatternResult {
        if matches!(shape, PatternShape::Scalar(_) | PatternShape::Variable(_)) {
            return self.value(shape, list);
        }
        self.reads.note(list, Extent::Presence);
        let element = list.element();
        let PatternResult { fails, skips } = self.value(shape, &element);
        PatternResult {
            fails: list.exists_if_short(&element, fails),
            skips: match skips {
                FALSE => FALSE,
                _ => list.any(|_| TRUE) & !list.exists_if_short(&element, !skips),
            },
        }
    }

    fn positions(&self, shapes: &[PatternShape], list: &Value) -> PatternResult {
        self.reads.content(list);
        let (mut fails, mut skips) = (FALSE, TRUE);
        for (index, shape) in shapes.iter().enumerate() {
            let element = list.element().with_code(code!("{}[{index}]", list.code));
            let own = self.value(shape, &element);
            (fails, skips) = (fails | own.fails, skips & own.skips);
        }
        let fails = code!("size({})", list.code).is("<", shapes.len()) | fails;
        PatternResult { fails, skips }
    }

    fn map(&self, fields: &[PatternField], map: &Value) -> PatternResult {
        let verdicts = fields.iter().map(|field| (field, self.field(field, map)));
        let (leading, others): (Vec<_>, Vec<_>) =
            verdicts.partition(|(field, _)| field.is_leading());
        // The leading anchors skip if a conditional one does, or if all do.
        let mut all_skip = Test::from(!leading.is_empty());
        let mut first = PASS;
        for (field, verdict) in leading.into_iter().rev() {
            if field.anchor == Some(Anchor::Conditional) {
                all_skip = FALSE;
                first = verdict.then(first);
            } else {
                all_skip = verdict.skips & all_skip;
                first.fails = verdict.fails | first.fails;
            }
        }
        first.skips = first.skips | all_skip;
        let others = others.into_iter().map(|(_, verdict)| verdict);
        first.then(others.rfold(PASS, |rest, verdict| verdict.then(rest)))
    }

    fn field(&self, field: &PatternField, map: &Value) -> PatternResult {
        let absent = self.entry(field, None);
        let name = match &field.name {
            FieldName::Literal(name) => name,
            FieldName::Variable { .. } => return PatternResult::failing(Test::unknown()),
            FieldName::Glob(glob) => {
                self.reads.content(map);
                let some = |test: &dyn Fn(PatternResult) -> Test| {
                    map.any_entry(|key, value| {
                        key.fits(glob.as_str()) & test(self.entry(field, Some(value)))
                    })
                };
                let present = PatternResult {
                    fails: some(&|verdict| verdict.fails),
                    skips: !some(&|verdict| !verdict.skips),
                };
                return PatternResult::choose(&some(&|_| TRUE), present, absent);
            }
        };
        let (value, is_present) = (map.field(name), map.has(name));
        if is_present == FALSE {
            return absent;
        }
        if self.entry(field, Some(&Value::literal(&json!({})))) != absent {
            self.reads.note(&value, Extent::Presence);
        }
        match field.anchor {
            None => self.entry(field, Some(&value)),
            Some(_) => {
                let is_set = is_present == !value.is(NULL);
                let value = if is_set { value.non_null() } else { value };
                PatternResult::choose(&is_present, self.entry(field, Some(&value)), absent)
            }
        }
    }

    fn entry(&self, field: &PatternField, value: Option<&Value>) -> PatternResult {
        let is_star = matches!(&field.shape, PatternShape::Scalar(Scalar::Text { source, .. }) if source == "*");
        match (field.anchor, value) {
            (Some(Anchor::Conditional), None) => PatternResult::skipping(TRUE),
            (Some(_), None) => PASS,
            (None, None) => self.entry(field, Some(&Value::null())),
            (Some(Anchor::Conditional | Anchor::Global), Some(value)) => {
                PatternResult::skipping(!self.value(&field.shape, value).passes())
            }
            (Some(Anchor::Negation), Some(value)) => {
                self.reads.content(value);
                PatternResult::failing(TRUE)
            }
            (None, Some(value)) if is_star => {
                self.reads.content(value);
                PatternResult::failing(value.is(NULL))
            }
            (_, Some(value)) => self.value(&field.shape, value),
        }
    }
}

//! The leaves of a pattern.

use serde_json::Value as Json;

use super::code::code;
use super::logic::{FALSE, TRUE, Test};
use super::text::{Str, symbol};
use super::value::{BOOL, DOUBLE, INT, NULL, NUMBER, STRING, Value};
use crate::engine::scalar_matches;
use crate::policy::{Operand, Relation, Scalar, ScalarTerm};

/// Text that a pattern takes as it is: no operator, wildcard, range or space to trim.
const PLAIN: &str = r"^([A-Za-z_][A-Za-z0-9_./:@-]*|[0-9][A-Za-z0-9_./:@]*)$";
pub(super) const DECIMAL: &str = "^[+-]?[0-9]{1,15}([.][0-9]{1,15})?$";
/// What else may be a number to the engine's parser.
pub(super) const NUMERIC: &str = "^[+-]?([0-9.][0-9.eE+-]*|(?i:inf|infinity|nan))$";

/// Whether one value that is not a list satisfies `leaf`.
pub(super) fn matches(leaf: &Scalar, value: &Value) -> Test {
    if let Some(known) = &value.known {
        return scalar_matches(leaf, known).into();
    }
    let (source, alternatives) = match leaf {
        Scalar::Null => {
            return value
                .code
                .is("in", "[dyn(null), dyn(false), dyn(''), dyn(0)]");
        }
        Scalar::Bool(wanted) => return value.code.is("==", wanted),
        Scalar::Number(wanted) => {
            let wanted = Value::literal(&Json::Number(wanted.clone()));
            return value.by_type(&[
                (NUMBER, &|number| number.code.is("==", &wanted.code)),
                (STRING, &|text| {
                    compare_as_number(&text.text(), Relation::Equal, &wanted)
                }),
            ]);
        }
        Scalar::Text {
            source,
            alternatives,
        } => (source, alternatives),
    };
    let any_alternative = |holds: &dyn Fn(&ScalarTerm) -> Test| {
        Test::any((alternatives.iter()).map(|terms| Test::all(terms.iter().map(holds))))
    };
    let of_text = |text: &Str| {
        let by_terms = |text: &Str| any_alternative(&|term| satisfies(term, text));
        // A value that is spelt like the whole pattern matches it.
        let source = Str::from(source.as_str());
        Test::from(by_terms(&source) != TRUE) & text.equals(&source) | by_terms(text)
    };
    let mut terms = alternatives.iter().flatten();
    if value.non_null().types == INT && terms.all(|it| as_integer(it, value).is_some()) {
        let of_integer =
            |value: &Value| any_alternative(&|it| as_integer(it, value).unwrap_or(FALSE));
        let of_null = |_: &Value| scalar_matches(leaf, &Json::Null).into();
        return value.by_type(&[(NULL, &of_null), (INT, &of_integer)]);
    }
    // A float is spelt differently here, which matters only to a glob that looks at it.
    let ignores_spelling = |term: &ScalarTerm| match term {
        ScalarTerm::Compare(Relation::Equal | Relation::NotEqual, operand) => {
            operand.quantity.is_some() || matches!(operand.glob.as_str(), "*" | "?*")
        }
        _ => true,
    };
    let mut scalars = BOOL | INT | STRING;
    if alternatives.iter().flatten().all(ignores_spelling) {
        scalars = scalars | DOUBLE;
    }
    value.by_type(&[
        (NULL, &|_| scalar_matches(leaf, &Json::Null).into()),
        (scalars, &|scalar| match scalar.types {
            BOOL => {
                let [then, otherwise] = ["true", "false"].map(|it| of_text(&it.into()));
                Test::of(scalar.code.clone()).choose(then, otherwise)
            }
            _ => of_text(&scalar.scalar_text()),
        }),
        (DOUBLE, &|_| Test::unknown()),
    ])
}

/// Whether a string, read as a float, stands in `relation` to `number`. Other text does not.
pub(super) fn compare_as_number(text: &Str, relation: Relation, number: &Value) -> Test {
    let holds = |own| code!("double({own})").is(symbol(relation), code!("double({})", number.code));
    match text {
        Str::Known(text) => match text.parse::<f64>() {
            Ok(own) if own.is_finite() => holds(code!("{own:?}")),
            Ok(_) => Test::unknown(),
            Err(_) => FALSE,
        },
        Str::Computed(own) => text
            .matches(DECIMAL)
            .choose(holds(own.clone()), text.matches(NUMERIC) & Test::unknown()),
    }
}

/// The same as [`satisfies`] for an integer, if the term's operands are plain integers too.
fn as_integer(term: &ScalarTerm, value: &Value) -> Option<Test> {
    let compare = |relation, operand: &Operand| {
        let bound: i32 = operand.glob.as_str().parse().ok()?;
        (bound.to_string() == operand.glob.as_str()).then(|| value.code.is(symbol(relation), bound))
    };
    Some(match term {
        ScalarTerm::Compare(relation, operand) => compare(*relation, operand)?,
        ScalarTerm::Within(low, high) => {
            compare(Relation::GreaterOrEqual, low)? & compare(Relation::LessOrEqual, high)?
        }
        ScalarTerm::Outside(low, high) => {
            compare(Relation::Less, low)? | compare(Relation::Greater, high)?
        }
    })
}

pub(super) fn satisfies(term: &ScalarTerm, text: &Str) -> Test {
    let compare = |relation, operand| compare(text, relation, operand);
    match term {
        ScalarTerm::Compare(relation, operand) => compare(*relation, operand),
        ScalarTerm::Within(low, high) => {
            compare(Relation::GreaterOrEqual, low) & compare(Relation::LessOrEqual, high)
        }
        ScalarTerm::Outside(low, high) => {
            compare(Relation::Less, low) | compare(Relation::Greater, high)
        }
    }
}

fn compare(text: &Str, relation: Relation, operand: &Operand) -> Test {
    let as_glob = match relation {
        Relation::Equal => text.fits(operand.glob.as_str()),
        Relation::NotEqual => !text.fits(operand.glob.as_str()),
        _ => FALSE,
    };
    compare_amounts(text, relation, &operand.glob.as_str().into(), as_glob)
}

/// Compares as durations or else as quantities, if both sides are such.
fn compare_amounts(text: &Str, relation: Relation, wanted: &Str, otherwise: Test) -> Test {
    let durations = text.duration().is(symbol(relation), wanted.duration());
    let quantities = text.compare_quantities(relation, wanted);
    (wanted.is_duration() & text.is_duration()).choose(
        durations,
        (wanted.is_quantity() & text.is_quantity()).choose(quantities, otherwise),
    )
}

/// Whether a scalar satisfies the pattern that a variable yields. Only plain values are followed.
pub(super) fn matches_computed(pattern: &Value, value: &Value) -> Test {
    let same = || value.code.is("==", &pattern.code);
    let of_text = |pattern: &Value| {
        let wanted = pattern.text();
        let is_zero = compare_amounts(&"0".into(), Relation::Equal, &wanted, FALSE);
        let plainly = value.by_type(&[
            (NULL, &|_| is_zero.clone()),
            (BOOL | INT | STRING, &|scalar| {
                let text = scalar.scalar_text();
                compare_amounts(&text, Relation::Equal, &wanted, text.equals(&wanted))
            }),
            (DOUBLE, &|_| Test::unknown()),
        ]);
        same().choose(TRUE, wanted.matches(PLAIN).choose(plainly, Test::unknown()))
    };
    pattern.by_type(&[
        (STRING, &of_text),
        (BOOL, &|_| same()),
        (NUMBER, &|number| {
            value.by_type(&[
                (NUMBER, &|_| same()),
                (STRING, &|text| {
                    compare_as_number(&text.text(), Relation::Equal, number)
                }),
            ])
        }),
        (NULL, &|_| matches(&Scalar::Null, value)),
    ])
}
